# A small language model that learns to speak through Mimi from scratch, on a CPU.
# It is sized for about a thousand short clips with few distinct words. docs/codec-lm.md shows how to use it.
format_version: 1

model:
  name: codec_lm
  config:
    model_type: qwen3
    hidden_size: 192
    intermediate_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 48
    max_position_embeddings: 4096
    tie_word_embeddings: true
  loss_over: valid  # A quarter of the work in the head.
  code_noise: 0.15  # So that it relies on the text, and less on the codes before.

codec:
  name: mimi
  codebooks: 4
  variants: 4  # So few clips are soon learnt by heart.

data:
  max_frames: 2400  # per batch: 26 seconds
  max_seconds: 20

synthesis:
  temperature: 0.5

train_conf:
  max_steps: 1500
  batches_per_step: 2
  optim: adamw
  optim_conf: {lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.1, decay_vectors: false}
  param_groups:
    - parameters: ["*_proj"]
      ndim: 2
      optim: muon
      lr: 5e-3
      args: {ns_steps: 3, momentum: 0.9}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 30}
  grad_clip: 1.0
  save_per_epoch: 0
  save_per_step: 250
  log_interval: 50
