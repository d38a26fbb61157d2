"""Vote smoothing of 2-D labels in cache-sized tiles. Labels absent from a tile are skipped."""

import math
from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.postprocessing import vote_score
from xpcluster.kernels.jit import threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, Scratch, compile_inline
from xpcluster.kernels.portable import smoothing as portable
from xpcluster.kernels.portable.windows import SlidingWindow

_TILE_HEIGHT, _TILE_WIDTH = 16, 512
#: Larger radii use the portable form, whose run time is logarithmic in the radius, not linear.
_MAX_RADIUS = 16
#: In narrower images, the loops along a row are too short to vectorize.
_MIN_IMAGE_WIDTH = 64

_compute_vote_score = compile_inline(vote_score(np))


def smooth_by_vote(labels: Array, precedence: list[int], width: int) -> Array:
    """Return the most frequent label in each pixel's window, whose side length is `width`.

    See `Primitives.smooth_by_vote` for how `precedence`, a permutation of the labels, breaks ties.
    """
    window, k = SlidingWindow(labels, width), len(precedence)
    radius, (image_height, image_width) = max(window.radii), labels.shape[-2:]
    if labels.ndim > 2 or radius > _MAX_RADIUS or image_width < _MIN_IMAGE_WIDTH:
        return portable.smooth_by_vote(labels, precedence, width, threads.map_slices)
    n_priorities = 1 << (k - 1).bit_length()  # A power of two, so that the modulo is a bit mask.
    score_dtype = portable.select_score_dtype(np, math.prod(window.widths), n_priorities)
    out = np.empty(labels.shape, labels.dtype)
    smooth_tiles = partial(
        _smooth_tiles,
        np.ascontiguousarray(labels),
        radius,
        np.array(precedence[::-1], labels.dtype),
        n_priorities,
        out,
        Scratch(k + 1, np.bool_),
        Scratch(_TILE_WIDTH + 2 * radius, score_dtype),
        Scratch(_TILE_WIDTH, score_dtype),
        Scratch(_TILE_HEIGHT * _TILE_WIDTH, score_dtype),
    )
    n_tile_rows = -(-image_height // _TILE_HEIGHT)
    work_per_tile_row = _TILE_HEIGHT * image_width * k * sum(window.widths)
    threads.run_ranges(smooth_tiles, threads.split_rows(n_tile_rows, work_per_tile_row, 1))
    return out


@compile_inline
def _add_label_votes(counts: Out, labels: In, label: int, sign: int) -> None:
    for x in range(np.uint64(labels.size)):
        counts[x] += sign if labels[x] == label else 0


@compile_inline
def _sum_windows(values: In, radius: int, sums: Out, n_sums: Any) -> None:
    for x in range(n_sums):
        sums[x] = values[x]
    for offset in range(1, 2 * radius, 2):
        shifted = values[offset:]
        for x in range(n_sums):
            sums[x] += shifted[x] + shifted[x + np.uint64(1)]


@Kernel
def _smooth_tiles(
    labels: In,
    radius: int,
    labels_by_priority: In,
    n_priorities: int,
    out: Out,
    is_label_present: Out,
    column_votes: Out,
    scores: Out,
    best_scores: Out,
    start: int,
    stop: int,
) -> None:
    """Smooth the tile rows ``start:stop``, each of which spans `_TILE_HEIGHT` image rows.

    The ``halo_*`` bounds extend a tile by `radius` on each side, clipped to the image.
    """
    (image_height, image_width), k = labels.shape, labels_by_priority.size
    for top in range(start * _TILE_HEIGHT, stop * _TILE_HEIGHT, _TILE_HEIGHT):
        bottom = min(top + _TILE_HEIGHT, image_height)
        halo_top, halo_bottom = max(top - radius, 0), min(bottom + radius, image_height)
        for left in range(0, image_width, _TILE_WIDTH):
            right = min(left + _TILE_WIDTH, image_width)
            halo_left, halo_right = max(left - radius, 0), min(right + radius, image_width)
            n_columns = np.uint64(right - left)
            is_label_present[:], best_scores[:] = False, 0
            for y in range(halo_top, halo_bottom):
                halo_row_labels = labels[y][halo_left:halo_right]
                for x in range(np.uint64(halo_row_labels.size)):
                    is_label_present[np.uint64(halo_row_labels[x])] = True
            for priority in range(k):
                label = labels_by_priority[priority]
                if not is_label_present[label]:
                    continue
                column_votes[:] = 0
                in_bounds_votes = column_votes[halo_left - left + radius :]
                for y in range(halo_top - radius, bottom):
                    # One row enters the window, and one leaves it.
                    for row, sign in (y + radius, 1), (y - radius - 1, -1):
                        if halo_top <= row < halo_bottom:
                            _add_label_votes(
                                in_bounds_votes, labels[row][halo_left:halo_right], label, sign
                            )
                    if y >= top:
                        _sum_windows(column_votes, radius, scores, n_columns)
                        tile_row_labels, best_row_scores = (
                            labels[y][left:],
                            best_scores[(y - top) * _TILE_WIDTH :],
                        )
                        for x in range(n_columns):
                            scores[x] = _compute_vote_score(
                                scores[x], tile_row_labels[x] == label, priority, n_priorities
                            )
                            best_row_scores[x] = max(best_row_scores[x], scores[x])
            for y in range(top, bottom):
                tile_row_labels, out_row = labels[y][left:], out[y][left:]
                best_row_scores = best_scores[(y - top) * _TILE_WIDTH :]
                for x in range(n_columns):
                    best_label = labels_by_priority[
                        np.uint64(best_row_scores[x] & (n_priorities - 1))
                    ]
                    out_row[x] = tile_row_labels[x] if tile_row_labels[x] == k else best_label
