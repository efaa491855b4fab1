model:
  name: tests.executor.gan:Gan
dataset:
  name: tests.executor.gan:Points
  batch_size: 4
train_conf:
  max_epoch: 2
  batches_per_step: 3
  optim: adamw
  optim_conf: {lr: 0.01, eps: 1.0e-5}
  phases:
    discriminator:
      parameters: [discriminator]
      optim_conf: {lr: 0.02}
      grad_clip: 0.2
    generator:
      parameters: [generator]
      scheduler: torch.optim.lr_scheduler.ExponentialLR
      scheduler_conf: {args: {gamma: 0.95}}
