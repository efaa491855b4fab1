"""Long recordings: their pauses, their scripts, and where to cut them."""
