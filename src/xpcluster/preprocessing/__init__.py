"""The metric registry, scaling and row transforms."""
