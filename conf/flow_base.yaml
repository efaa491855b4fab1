# Flow-matching TTS for a corpus the size of LibriTTS, on 8 GPUs. The settings are not tuned on such a run.
format_version: 1

model:
  name: flow_tts
  embedding_noise: 0.3
  time_power: 2  # The words are decided near the noise.
  encoder: {width: 384, layers: 6, heads: 6, ffn_ratio: 2.67, dropout: 0.1}
  decoder: {width: 512, layers: 12, heads: 8, ffn_ratio: 2.75}

mel:
  preset: vocos

text:
  kind: phonemes

synthesis:
  temperature: 0.5

data:
  max_frames: 16000  # per batch: 170 seconds
  max_seconds: 30
  frame_shapes: 64

loader:
  feature_cache_gb: 100  # 740 hours

train_conf:
  max_epoch: 200
  batches_per_step: 8
  precision: bf16
  optim: adamw
  optim_conf: {lr: 5e-4, betas: [0.9, 0.98], weight_decay: 0.01, decay_vectors: false}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 2000, min_lr: 1e-5}
  grad_clip: 1.0
  ema_decay: 0.999
  save_per_step: 5000
  log_interval: 100
