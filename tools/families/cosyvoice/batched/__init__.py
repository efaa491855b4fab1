"""These modules run the inference of versions 2 and 3 on many requests at once, with the same results."""
