"""The `smooth` argument, and smoothed memberships. The label k marks excluded pixels."""

from typing import Any

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.options import check_count
from xpcluster.exceptions import ParameterValueError
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import MembershipFunction
from xpcluster.kernels.portable.windows import SlidingWindow


def check_smooth(window_width: Any) -> int:
    """Return the `smooth` argument as a positive odd integer."""
    if check_count("smooth", window_width) % 2 == 0:
        raise ParameterValueError(
            "smooth", f"must be odd, to center the window, got {window_width}"
        )
    return int(window_width)


def average_memberships(
    labels: Array, k: int, window_width: int, get_memberships: MembershipFunction, dtype: Any
) -> Array:
    """Return the (*labels.shape, k) mean memberships of the valid pixels in each window."""
    window = SlidingWindow(labels, window_width, select_primitives(get_context(labels)).map_slices)
    xp = window.context.xp

    def average_slab(slab: slice) -> Array:
        sums = window.sum_memberships(get_memberships, slab)
        is_excluded = xp.astype(labels[slab, ..., None], xp.int32) == k
        normalizers = xp.where(is_excluded, 1.0, xp.sum(sums, axis=-1, keepdims=True))
        return xp.where(is_excluded, 0.0, sums / normalizers)

    return window.map_slabs(average_slab, dtype, k, trailing_shape=(k,))
