# A small flow-matching model for 8 kHz speech, such as the Free Spoken Digit Dataset. It trains on a CPU.
format_version: 1

model:
  name: flow_tts
  embedding_noise: 1.0
  frames_per_position: 2
  encoder: {width: 128, layers: 1, heads: 2, qk_norm: false}
  decoder: {width: 160, layers: 3, heads: 2, qk_norm: false}

mel:
  preset: 8k

data:
  max_frames: 300
  max_seconds: 15

synthesis:
  temperature: 0.5

train_conf:
  max_epoch: 30
  batches_per_step: 8
  optim: adamw
  optim_conf: {lr: 4e-3, betas: [0.9, 0.98], weight_decay: 0.01}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 30}
  grad_clip: 1.0
  log_interval: 20
