"""What we ask of torch itself: how it runs us, its devices, its compiler and its hooks."""
