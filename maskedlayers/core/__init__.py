"""What the layers stand on: checks, modes, masks, the layout, the attention kernel, the cache."""
