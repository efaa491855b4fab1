# Text with speaker, language and emotion labels to a mel in one pass. Sized for 8 kHz speech on a CPU.
format_version: 1

model:
  name: mel_regression
  frames_per_position: 2
  encoder: {width: 128, layers: 1, heads: 2, qk_norm: false}
  decoder: {width: 128, layers: 2, heads: 2, qk_norm: false}

mel:
  preset: 8k

data:
  max_frames: 150
  max_seconds: 15

train_conf:
  max_epoch: 8
  batches_per_step: 16  # One process accumulates 16 batches.
  optim: adamw
  optim_conf: {lr: 4e-3, betas: [0.9, 0.98], weight_decay: 0.01}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 30}
  grad_clip: 1.0
  log_interval: 20
