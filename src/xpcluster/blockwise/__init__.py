"""Scheduling of per-block tasks on Dask arrays."""
