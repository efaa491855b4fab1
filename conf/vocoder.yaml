# A small network that corrects the spectrum which Griffin-Lim makes of a mel. It trains on a CPU.
# Give it the `mel` section of the model that it is to serve.
format_version: 1

model:
  name: vocoder
  kind: griffin_lim
  width: 256
  hidden: 768
  layers: 6

mel:
  preset: 16k

dataset:
  crop_frames: 64

data:
  max_frames: 512  # per batch: 8 crops
  max_seconds: 30

train_conf:
  max_steps: 1500
  batches_per_step: 2
  optim: adamw
  optim_conf: {lr: 2e-3, betas: [0.9, 0.98], weight_decay: 0.01, decay_vectors: false}
  param_groups:
    - parameters: ["*.pwconv?"]
      ndim: 2
      optim: muon
      lr: 4e-3
      args: {ns_steps: 3, momentum: 0.9}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 30}
  grad_clip: 1.0
  # Step 0 is Griffin-Lim itself, so best.pt holds a trained vocoder only if that sounds better.
  cv_at_start: true
  monitor: mos
  # An epoch takes one crop of each clip, which is a few steps; so count in steps.
  save_per_epoch: 0
  save_per_step: 500
  log_interval: 100
