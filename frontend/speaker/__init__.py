"""The frozen speaker encoder, its weights, and the cache of its embeddings."""
