"""Where the real tokens of a batch are: masks, layouts, and sums over sequences."""
