# A small Qwen3-TTS that learns to speak from scratch on a CPU, with Mimi in place of its codec.
# It is sized for about a thousand short clips with few distinct words. docs/qwen3-tts.md shows how to use it.
format_version: 1

model:
  name: qwen3_tts
  config:
    hidden_size: 192
    text_hidden_size: 192
    intermediate_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 48
    rope_theta: 10000
    code_predictor_config:
      hidden_size: 192
      intermediate_size: 384
      num_hidden_layers: 1
      num_attention_heads: 4
      num_key_value_heads: 4
      head_dim: 48
      rope_theta: 10000
  prompt_share: 0.5
  streaming_share: 0.1
  code_noise: 0.15  # So that it relies on the text, and less on the codes before.
  predictor_weight: 1.0  # Of so few codebooks, each bears on the words.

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
  max_steps: 1800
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
