"""What causal layers remember between the chunks of a sequence."""
