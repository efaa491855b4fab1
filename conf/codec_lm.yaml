# Teaches a pretrained language model to speak through a codec, on GPUs. The settings are not tuned.
# docs/codec-lm.md shows how to use it.
format_version: 1

model:
  name: codec_lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # Any causal language model of transformers, by id or folder.

codec:
  name: mimi  # With 8 codebooks, unless codec.codebooks says otherwise: 100 tokens a second.

data:
  max_frames: 6000  # Batches are cut by the audio's length in mel frames: 64 seconds.

train_conf:
  max_epoch: 10
  batches_per_step: 8
  precision: bf16
  optim: adamw
  optim_conf: {lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.01, decay_vectors: false}
  scheduler: cosine
  scheduler_conf: {warmup_steps: 100}
  grad_clip: 1.0
  save_per_step: 2000
