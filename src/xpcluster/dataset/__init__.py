"""Weighted rows and the primitives that run on them."""
