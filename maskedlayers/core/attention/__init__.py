"""The attention kernel, its buckets, and which keys a query sees."""
