"""Neighbor searches for linkage and DBSCAN."""
