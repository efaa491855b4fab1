"""Text to mel."""
