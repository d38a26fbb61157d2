"""Reading, scaling and writing tables."""
