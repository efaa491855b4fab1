"""From a checkpoint to speech or text."""
