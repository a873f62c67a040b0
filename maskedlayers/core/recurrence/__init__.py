"""Running torch's RNNs over sequences of different lengths."""
