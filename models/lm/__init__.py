"""Language models over text and over speech tokens."""
