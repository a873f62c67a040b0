"""What the layers stand on: the batch, attention and the cache."""
