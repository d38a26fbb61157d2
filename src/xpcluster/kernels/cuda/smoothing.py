"""Smoothing labels in one launch. A 2-D image is processed as a volume of depth 1."""

import math
from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, get_numpy_dtype
from xpcluster.formulas.postprocessing import vote_score
from xpcluster.kernels.contracts import MembershipFunction, MembershipTable
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    get_block_range,
    get_thread_index,
    launch_kernel,
    rawkernel,
)
from xpcluster.kernels.cuda.intrinsics import allocate_local
from xpcluster.kernels.portable import smoothing as portable
from xpcluster.kernels.portable.windows import SlidingWindow

#: Larger windows use the portable form, whose cost is logarithmic, not linear, in the window size.
_MAX_VOTE_WINDOW_PIXELS = 1024
_PIXELS_PER_BLOCK = 4 * THREADS_PER_BLOCK

_TILE_WIDTH, _TILE_HEIGHT = 32, 16
#: A thread block's threads form a (_N_THREAD_ROWS, _TILE_WIDTH) grid.
_N_THREAD_ROWS = THREADS_PER_BLOCK // _TILE_WIDTH
_PIXELS_PER_THREAD = _TILE_HEIGHT // _N_THREAD_ROWS
#: A float64 tile padded by this radius fits in shared memory together with its row sums.
_MAX_TILE_RADIUS = 16

_compute_vote_score = compile_for_cuda(vote_score)


def smooth_by_vote(labels: Array, precedence: list[int], window_width: int) -> Array:
    """Apply a majority filter. `Primitives.smooth_by_vote` defines how ties are broken."""
    window, k = SlidingWindow(labels, window_width), len(precedence)
    if math.prod(window.widths) > _MAX_VOTE_WINDOW_PIXELS:
        return portable.smooth_by_vote(labels, precedence, window_width)
    context = window.context
    out = context.xp.empty(labels.shape, dtype=labels.dtype, device=context.device)
    priorities = context.transfer(np.argsort(precedence[::-1]).astype(np.int32))
    shape = map(np.int64, (1, *labels.shape)[-3:])
    args = labels, *shape, np.int64(max(window.radii)), priorities, np.int32(k), out
    launch_kernel(_select_by_vote, context, labels.size, _PIXELS_PER_BLOCK, args)
    return out


def smooth_by_memberships(
    labels: Array, k: int, window_width: int, get_memberships: MembershipFunction
) -> Array:
    """Launch one kernel if `get_memberships` is a `MembershipTable`, and otherwise one per slab."""
    window = SlidingWindow(labels, window_width)
    context, radius = window.context, max(window.radii)
    if radius > _MAX_TILE_RADIUS:
        return portable.smooth_by_memberships(labels, k, window_width, get_memberships)
    xp, device = context.xp, context.device

    def smooth_volume(volume: Array, memberships: Array, color_indices: Array) -> Array:
        shape = (1, *volume.shape)[-3:]
        n_tiles = shape[0] * -(-shape[1] // _TILE_HEIGHT) * -(-shape[2] // _TILE_WIDTH)
        out = xp.empty(volume.shape, dtype=volume.dtype, device=device)
        args = (
            volume,
            *map(np.int64, shape),
            np.int32(radius),
            memberships,
            color_indices,
            np.int32(k),
        )
        dtype: Any = get_numpy_dtype(memberships.dtype)
        shared_bytes = (_TILE_HEIGHT + 2 * radius) * 2 * (_TILE_WIDTH + radius) * dtype.itemsize
        kernel = _build_membership_kernel(dtype.type)
        launch_kernel(kernel, context, n_tiles, 1, (*args, out), shared_bytes)
        return out

    def smooth_slab(slab: slice) -> Array:
        slab_with_halo, no_color_indices = (
            window.extend_slab(slab),
            xp.empty(0, dtype=xp.int32, device=device),
        )
        memberships = get_memberships(window.get_pixel_slice(slab_with_halo))
        smoothed = smooth_volume(labels[slab_with_halo, ...], memberships, no_color_indices)
        return smoothed[slab.start - slab_with_halo.start : slab.stop - slab_with_halo.start, ...]

    if isinstance(get_memberships, MembershipTable):
        return smooth_volume(labels, get_memberships.memberships, get_memberships.indices)
    return window.map_slabs(smooth_slab, labels.dtype, k)


@rawkernel
def _select_by_vote(
    labels: Any,
    image_depth: Any,
    image_height: Any,
    image_width: Any,
    radius: Any,
    priorities: Any,
    k: Any,
    out: Any,
    n_pixels: Any,
    pixels_per_block: Any,
) -> None:
    """Scan each window once per distinct label in it, so that no thread needs k counters.

    The first scan counts the center pixel's label. Each scan also finds the next label in ascending
    order. The scans stop when too few pixels are uncounted for a label to exceed `best_score`.
    """
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for pixel in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        image_row = pixel // image_width
        z = image_row // image_height
        y, x = image_row - z * image_height, pixel - image_row * image_width
        window_front, window_top, window_left = (
            max(z - radius, 0),
            max(y - radius, 0),
            max(x - radius, 0),
        )
        window_depth = np.int32(min(z + radius + 1, image_depth) - window_front)
        window_height = np.int32(min(y + radius + 1, image_height) - window_top)
        window_width = np.int32(min(x + radius + 1, image_width) - window_left)
        center_label, n_uncounted = (
            np.int32(labels[pixel]),
            np.int64(window_depth * window_height * window_width),
        )
        best_label, best_score = center_label, np.int64(0)
        candidate, last_scanned_label = center_label, np.int32(-1)
        while candidate < k and _compute_vote_score(n_uncounted, 0, k - 1, k) > best_score:
            n_votes, next_label = np.int32(0), k
            for plane in range(window_depth):
                row_start = (
                    (window_front + plane) * image_height + window_top
                ) * image_width + window_left
                for _row in range(window_height):
                    for column in range(window_width):
                        label = np.int32(labels[row_start + column])
                        n_votes += np.int32(label == candidate)
                        if label > last_scanned_label and label != center_label:
                            next_label = min(next_label, label)
                    row_start += image_width
            is_center = np.int32(candidate == center_label)
            score = _compute_vote_score(np.int64(n_votes), is_center, priorities[candidate], k)
            if score > best_score:
                best_label, best_score = candidate, score
            n_uncounted -= n_votes
            candidate, last_scanned_label = next_label, next_label
        out[pixel] = np.uint32(best_label)  # cupyx.jit rejects implicit casts to unsigned types.


@cache
def _build_membership_kernel(float_type: Any) -> Any:
    @rawkernel
    def select_by_memberships(
        labels: Any,
        depth: Any,
        height: Any,
        width: Any,
        radius: Any,
        memberships: Any,
        color_indices: Any,
        k: Any,
        out: Any,
        n_tiles: Any,
        tiles_per_block: Any,
    ) -> None:
        """Label one tile of a plane by the argmax of the memberships' separable box filter.

        `color_indices` maps each pixel to a row of `memberships`. If empty, pixel i uses row i.
        """
        padded_height, padded_width = _TILE_HEIGHT + 2 * radius, _TILE_WIDTH + 2 * radius
        padded_tile = jit.shared_memory(float_type, None)
        row_sums = padded_tile + padded_height * padded_width
        n_tile_columns = (width + _TILE_WIDTH - 1) // _TILE_WIDTH
        n_tile_rows = (height + _TILE_HEIGHT - 1) // _TILE_HEIGHT
        tile_row = np.int64(jit.blockIdx.x) // n_tile_columns
        z, tile_top = tile_row // n_tile_rows, tile_row % n_tile_rows * _TILE_HEIGHT
        tile_left = np.int64(jit.blockIdx.x) % n_tile_columns * _TILE_WIDTH
        thread_row, thread_column = (
            get_thread_index() // _TILE_WIDTH,
            get_thread_index() % _TILE_WIDTH,
        )
        best_sums = allocate_local(float_type, _PIXELS_PER_THREAD)
        best_labels = allocate_local(np.int32, _PIXELS_PER_THREAD)
        for cluster in range(k):
            for padded_row in range(thread_row, padded_height, _N_THREAD_ROWS):
                for padded_column in range(thread_column, padded_width, _TILE_WIDTH):
                    y, x = tile_top + padded_row - radius, tile_left + padded_column - radius
                    total = float_type(0)
                    if y >= 0 and y < height and x >= 0 and x < width:
                        for plane in range(max(z - radius, 0), min(z + radius + 1, depth)):
                            pixel = (plane * height + y) * width + x
                            membership_row = (
                                np.int64(color_indices[pixel]) if color_indices.size > 0 else pixel
                            )
                            total += memberships[membership_row * k + cluster]
                    padded_tile[padded_row * padded_width + padded_column] = total
            jit.syncthreads()
            for padded_row in range(thread_row, padded_height, _N_THREAD_ROWS):
                total = float_type(0)
                for offset in range(2 * radius + 1):
                    total += padded_tile[padded_row * padded_width + thread_column + offset]
                row_sums[padded_row * _TILE_WIDTH + thread_column] = total
            jit.syncthreads()
            for i in jit.range(_PIXELS_PER_THREAD, unroll=True):
                total = float_type(0)
                for offset in range(2 * radius + 1):
                    total += row_sums[
                        (thread_row + i * _N_THREAD_ROWS + offset) * _TILE_WIDTH + thread_column
                    ]
                if cluster == 0 or total > best_sums[i]:
                    best_sums[i], best_labels[i] = total, cluster
        for i in jit.range(_PIXELS_PER_THREAD, unroll=True):
            y, x = tile_top + thread_row + i * _N_THREAD_ROWS, tile_left + thread_column
            if y < height and x < width:
                pixel = (z * height + y) * width + x
                out[pixel] = np.uint32(k if np.int32(labels[pixel]) == k else best_labels[i])

    return select_by_memberships
