"""From files to batches: corpora, audio, mel, text, batch planning and the frozen speaker encoder."""
