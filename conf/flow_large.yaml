# flow_base at about 300 million parameters, for GPUs with 80 GB. The settings are not tuned on such a run.
format_version: 1
extends: flow_base

model:
  encoder: {width: 512, layers: 6, heads: 8, ffn_ratio: 2.75}
  decoder: {width: 1024, layers: 22, heads: 16}

train_conf:
  optim_conf: {lr: 2e-4}
  scheduler_conf: {warmup_steps: 5000}
