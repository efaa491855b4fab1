# Adapts the checkpoint in --init_from to a new voice. The model, its inputs and its synthesis settings come from there.
format_version: 1

data:
  max_frames: 2000
  max_seconds: 30

train_conf:
  max_steps: 1000
  batches_per_step: 2
  optim: adamw
  # The rate is two thirds of the source run's. optim_conf.lr is for a source that does not tell its own.
  source_lr_share: 0.667
  optim_conf: {lr: 2e-4, betas: [0.9, 0.98], weight_decay: 0.0}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 20}
  grad_clip: 1.0
  # Parts to leave as they are, by name or pattern, such as [aligner.encoder].
  freeze: []
  # An epoch of one voice is a few steps, so count in steps.
  save_per_epoch: 0
  save_per_step: 100
  log_interval: 20
