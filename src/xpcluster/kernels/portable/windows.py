"""Sums over a sliding window of an image or a volume."""

import math
from collections.abc import Callable
from typing import Any

from xpcluster.arrays.context import Array, ArrayContext, get_context
from xpcluster.kernels.contracts import MembershipFunction, SliceMapper, map_slices_serially

#: The minimum slab height in window radii (halved for a volume), which limits the padding cost.
_MIN_SLAB_RADII = 8


class SlidingWindow:
    """Window sums over slabs (slices of the first axis). Image edges truncate a window."""

    def __init__(
        self, labels: Array, window_width: int, map_slices: SliceMapper = map_slices_serially
    ) -> None:
        self._map_slices = map_slices
        self.context: ArrayContext = get_context(labels)
        self._shape = tuple(labels.shape)
        self.radii = [min(window_width // 2, length - 1) for length in self._shape]
        self.widths = [2 * radius + 1 for radius in self.radii]

    def map_slabs(
        self,
        compute_slab: Callable[[slice], Array],
        dtype: Any,
        n_values_per_pixel: int,
        trailing_shape: tuple[int, ...] = (),
    ) -> Array:
        """Return ``compute_slab(slab)`` for all slabs, joined along the first axis.

        Each pixel of the result has `trailing_shape`. `n_values_per_pixel` is the size of the
        temporary arrays per pixel, which determines the slab height.
        """
        context, height = self.context, self._shape[0]
        out = context.xp.empty((*self._shape, *trailing_shape), dtype=dtype, device=context.device)
        row_size = math.prod(self._shape[1:]) * n_values_per_pixel
        chunk_height = next(context.split_rows(height, row_size)).stop
        min_height = min(_MIN_SLAB_RADII, 2 ** (5 - len(self._shape))) * self.radii[0]
        slab_height = max(chunk_height, min_height)

        def fill_slab(slab: slice) -> None:
            nonlocal out
            slab_values = context.xp.astype(compute_slab(slab), dtype, copy=False)
            out = context.set_item(out, (slab, ...), slab_values)

        slabs = [
            slice(top, min(top + slab_height, height)) for top in range(0, height, slab_height)
        ]
        self._map_slices(fill_slab, slabs)
        return out

    def extend_slab(self, slab: slice) -> slice:
        """Return `slab` extended by one window radius on each side, within the image."""
        radius = self.radii[0]
        return slice(max(slab.start - radius, 0), min(slab.stop + radius, self._shape[0]))

    def get_pixel_slice(self, row_slice: slice) -> slice:
        """Return the slice of the flattened pixels in `row_slice`."""
        row_size = math.prod(self._shape[1:])
        return slice(row_slice.start * row_size, row_slice.stop * row_size)

    def pad_slab(self, slab: slice, get_rows: Callable[[slice], Array], fill_value: int) -> Array:
        """Return the slab's values padded by one radius, with `fill_value` outside the image."""
        context, row_radius, n_axes = self.context, self.radii[0], len(self._shape)
        row_slice = self.extend_slab(slab)
        values = get_rows(row_slice)
        slab_shape = slab.stop - slab.start, *self._shape[1:]
        shape = [n + 2 * radius for n, radius in zip(slab_shape, self.radii, strict=True)]
        interior_starts = row_slice.start - slab.start + row_radius, *self.radii[1:]
        interior = (
            slice(start, start + n) for start, n in zip(interior_starts, values.shape, strict=False)
        )
        out = context.xp.full(
            (*shape, *values.shape[n_axes:]), fill_value, dtype=values.dtype, device=context.device
        )
        return context.set_item(out, (*interior, ...), values)

    def sum_memberships(self, get_memberships: MembershipFunction, slab: slice) -> Array:
        def get_rows(row_slice: slice) -> Array:
            flat_memberships = get_memberships(self.get_pixel_slice(row_slice))
            return self.context.xp.reshape(
                flat_memberships, (-1, *self._shape[1:], flat_memberships.shape[1])
            )

        return self.sum_windows(self.pad_slab(slab, get_rows, 0))

    def sum_windows(self, padded: Array) -> Array:
        for axis, window_width in enumerate(self.widths):
            padded = _compute_moving_sums(padded, axis, window_width)
        return padded


def _compute_moving_sums(x: Array, axis: int, window_width: int) -> Array:
    """Return moving sums of odd `window_width` along `axis`, from sums of 1, 2, 4, ... values."""

    def slice_axis(x: Array, start: int, length: int) -> Array:
        return x[*[slice(None)] * axis, start : start + length, ...]

    n_windows = x.shape[axis] - window_width + 1
    sums, n_summed, run_length = slice_axis(x, 0, n_windows), 1, 1
    while n_summed < window_width:
        n_runs = x.shape[axis] - run_length
        x = slice_axis(x, 0, n_runs) + slice_axis(x, run_length, n_runs)
        run_length *= 2
        if window_width & run_length:
            sums, n_summed = sums + slice_axis(x, n_summed, n_windows), n_summed + run_length
    return sums
