"""From an index to batches: the plan of an epoch, loaders and their workers."""
