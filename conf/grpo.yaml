# Teaches the model in --init_from by listening to its own speech. The flag --grpo lays these settings over
# any other recipe, and over a CosyVoice YAML. docs/grpo.md shows how to use it.
format_version: 1

train_conf:
  grpo: {holdout: 0.1, kl_target: 0.05}
  max_epoch: 1
  max_steps: null
  batches_per_step: 8
  optim: adamw
  # Unless you set the rate, it goes by the model's size, and this is its least.
  source_lr_share: null
  optim_conf: {lr: 1e-6, betas: [0.5, 0.98], weight_decay: 0.0}
  param_groups: []
  scheduler: constantlr
  scheduler_conf: {warmup_steps: 0}
  grad_clip: 1.0
  ema_decay: null
  early_stop_patience: 4
  estimate_train_loss: false
  monitor: loss
  save_per_epoch: 0
  save_per_step: 25
  cv_per_step: null
  cv_per_epoch: null
  keep_last: 5
  keep_best: 5
  log_interval: 5
  state_minutes: 10
