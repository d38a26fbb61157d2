"""Benchmarks of xpcluster against peer libraries. Run ``python -m benchmarks --help``."""
