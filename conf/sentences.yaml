# Flow-matching TTS for a few hours of sentences, from plain text. It trains on a CPU or one GPU.
format_version: 1

model:
  name: flow_tts
  embedding_noise: 1.0
  frames_per_position: 2
  encoder: {width: 128, layers: 3, heads: 2, qk_norm: false}
  decoder: {width: 160, layers: 3, heads: 2, qk_norm: false}

mel:
  preset: 16k

text:
  kind: phonemes

data:
  max_frames: 1600  # per batch: 26 seconds
  max_seconds: 20

synthesis:
  temperature: 0.5

train_conf:
  max_steps: 6000
  batches_per_step: 2
  optim: adamw
  optim_conf: {lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.05, decay_vectors: false}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 100}
  grad_clip: 1.0
  save_per_epoch: 0
  save_per_step: 1000
  log_interval: 100
