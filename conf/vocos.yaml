# A small Vocos, trained as a GAN on crops of a speech corpus. docs/models.md has the
# settings for a GPU. Give it the `mel` section of the model that it is to serve.
format_version: 1

model:
  name: vocoder
  width: 192
  hidden: 512
  layers: 5
  periods: [2, 3, 5]
  period_channels: 2
  spectrum_channels: 8
  judged_share: 0.25  # The discriminators cost most, so they see 2 crops of 8.

mel:
  preset: 16k

dataset:
  crop_frames: 32

data:
  max_frames: 256  # per batch: 8 crops
  max_seconds: 30

train_conf:
  max_steps: 4000
  batches_per_step: 2
  optim: adamw
  optim_conf: {lr: 2e-3, betas: [0.8, 0.95], weight_decay: 0.01}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 50}
  grad_clip: 100
  phases:
    discriminator: {parameters: [discriminator], optim_conf: {lr: 5e-4}}
    generator: {parameters: [generator]}
  # An epoch takes one crop of each clip, which is a few steps; so count in steps.
  save_per_epoch: 0
  save_per_step: 1000
  log_interval: 100
