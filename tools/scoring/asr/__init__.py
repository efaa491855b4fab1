"""These are the kinds of speech recogniser: Whisper, CTC models, and other sequence-to-sequence models."""
