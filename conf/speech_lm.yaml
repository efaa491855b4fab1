# From text and a speaker embedding to the speech tokens in CosyVoice's shards. The settings are not tuned.
format_version: 1

model:
  name: speech_lm
  speech_vocab_size: 6561  # CosyVoice 2's tokenizer; CosyVoice 1's has 4096.
  width: 512
  layers: 12
  heads: 8
  dropout: 0.1

speaker_encoder:
  stored: true  # Take utt_embedding from the shards. With false, CAM++ computes it.

data:
  max_frames: 40000  # Batches are cut by the audio's length in mel frames: 430 seconds.

train_conf:
  max_epoch: 50
  batches_per_step: 8
  precision: bf16
  optim: adamw
  optim_conf: {lr: 5e-4, betas: [0.9, 0.95], weight_decay: 0.1, decay_vectors: false}
  scheduler: warmuplr
  scheduler_conf: {warmup_steps: 2500}
  grad_clip: 1.0
  save_per_step: 5000
