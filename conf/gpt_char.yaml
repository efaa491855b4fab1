# A small character-level GPT on running text. It trains on a CPU; on a GPU add train_conf.precision=bf16.
format_version: 1

model:
  name: gpt
  context: 64
  width: 128
  layers: 4
  heads: 4

dataset:
  batch_size: 12
  holdout: 0.1  # Without --cv_data, the last tenth of the text is the CV data.

train_conf:
  max_steps: 2000
  batches_per_step: 1  # On several ranks, raise this and lower batch_size, or all but one stand idle.
  optim: adamw
  optim_conf: {lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0.1, decay_vectors: false}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 100, min_lr: 1e-4}
  grad_clip: 1.0
  save_per_step: 1000
  cv_per_step: 500
  save_per_epoch: 0
