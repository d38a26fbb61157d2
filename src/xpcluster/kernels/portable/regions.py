"""Region merging for backends without a fused form. The array API cannot express union-find."""

from xpcluster.arrays.context import Array, get_context, to_numpy


def merge_small_regions(labels: Array, excluded_label: int, min_size: int) -> Array:
    """Merge on the host, and return the labels in their original context."""
    from xpcluster.kernels.host import regions  # Deferred, because it imports Numba.

    merged = regions.merge_small_regions(to_numpy(labels), excluded_label, min_size)
    return get_context(labels).transfer(merged)
