# Flow-matching TTS for a few hours of sentences, from plain text. It trains on a CPU or one GPU.
# docs/your-voice.md shows how to use it.
format_version: 1

model:
  name: flow_tts
  embedding_noise: 1.0
  time_power: 2  # The words are decided near the noise.
  frames_per_position: 2
  # A sound depends mostly on its neighbours, so only the encoder's last block pays for attention.
  encoder: {width: 128, layers: 4, local_layers: 3, heads: 2, qk_norm: false, dropout: 0.1}
  decoder: {width: 192, layers: 4, local_layers: 4, ffn_ratio: 1.33}

mel:
  preset: 16k

text:
  kind: phonemes

data:
  max_frames: 2400  # per batch: 38 seconds
  max_seconds: 20

synthesis:
  temperature: 0.5

train_conf:
  max_steps: 3600
  batches_per_step: 2
  optim: adamw
  optim_conf: {lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.05, decay_vectors: false}
  param_groups:
    - parameters: ["*.ffn_in", "*.ffn_out", "*.qkv", "*.attention_out", decoder.frames_in, decoder.text_in]
      ndim: 2
      optim: muon
      lr: 8e-3
      args: {ns_steps: 3, momentum: 0.9}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 50}
  grad_clip: 1.0
  save_per_epoch: 0
  save_per_step: 600
  log_interval: 100
