# Fine-tunes the Qwen3-TTS in --pretrained. The published weights have not run, so the settings are not tuned.
# The rate, the decay and the clipping are those of its own script. docs/qwen3-tts.md shows how to use it.
format_version: 1

model:
  name: qwen3_tts

data:
  max_frames: 4000  # Batches are cut by the audio's length in mel frames: 43 seconds.
  max_seconds: 30

train_conf:
  max_epoch: 3
  batches_per_step: 1
  precision: bf16
  optim: adamw
  # From a checkpoint or an export of Lockstep's, the rate is this share of that run's.
  source_lr_share: 0.333
  optim_conf: {lr: 2e-5, weight_decay: 0.01, decay_vectors: false}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 10}
  grad_clip: 1.0
  log_interval: 10
