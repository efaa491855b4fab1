# Fine-tunes Orpheus, so that the export goes back into its own inference. Its published weights have not run.
format_version: 1

model:
  name: codec_lm
  pretrained: canopylabs/orpheus-tts-0.1-pretrained
  layout: orpheus
  prompt_share: 0
  activation_checkpointing: true

codec:
  name: snac

text:
  normalize: false  # Its inference takes a text as it is written, with tags such as <laugh>.

data:
  max_frames: 3000  # per batch: 32 seconds

synthesis:
  temperature: 0.6

train_conf:
  max_epoch: 3
  batches_per_step: 1
  precision: bf16
  optim: adamw
  optim_conf: {lr: 5e-5, weight_decay: 0.0}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 10}
  grad_clip: 1.0
  log_interval: 10
