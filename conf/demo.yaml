# A narrower digits model on the bundled synthetic voices, with a speaker encoder that needs no download.
format_version: 1
extends: digits

model:
  encoder: {width: 96}
  decoder: {width: 128}

speaker_encoder:
  weights: untrained

train_conf:
  max_epoch: 32
  batches_per_step: 2
  save_per_epoch: 8
  log_interval: 100
