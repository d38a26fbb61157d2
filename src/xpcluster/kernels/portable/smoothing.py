"""Smoothing labels over a sliding window, by votes or by memberships."""

import math
from typing import Any

from xpcluster.arrays.context import Array, DType
from xpcluster.formulas.postprocessing import vote_score
from xpcluster.kernels.contracts import MembershipFunction, SliceMapper, map_slices_serially
from xpcluster.kernels.portable.windows import SlidingWindow


def select_score_dtype(xp: Any, n_window_pixels: int, n_priorities: int) -> DType:
    """Return the smallest signed dtype, of at least 16 bits, that holds every `vote_score`."""
    score_bound = vote_score(xp)(n_window_pixels, 1, n_priorities, n_priorities)
    return xp.int16 if score_bound < 2**15 else xp.int32 if score_bound < 2**31 else xp.int64


def smooth_by_vote(
    labels: Array,
    precedence: list[int],
    window_width: int,
    map_slices: SliceMapper = map_slices_serially,
) -> Array:
    window, k = SlidingWindow(labels, window_width, map_slices), len(precedence)
    context, xp = window.context, window.context.xp
    score_dtype, compute_score = select_score_dtype(xp, math.prod(window.widths), k), vote_score(xp)
    labels_by_priority = context.transfer(precedence[::-1], score_dtype)

    def smooth_slab(slab: slice) -> Array:
        padded_labels = window.pad_slab(
            slab, lambda row_slice: xp.astype(labels[row_slice, ...], score_dtype), k
        )
        slab_labels = xp.astype(labels[slab, ...], score_dtype)
        best_scores = xp.zeros_like(slab_labels)
        for priority, label in enumerate(reversed(precedence)):
            n_votes = window.sum_windows(xp.astype(padded_labels == label, score_dtype))
            is_center = xp.astype(slab_labels == label, score_dtype)
            best_scores = xp.maximum(best_scores, compute_score(n_votes, is_center, priority, k))
        best_priorities = xp.reshape(xp.astype(best_scores % k, context.index_dtype), (-1,))
        best_labels = xp.reshape(xp.take(labels_by_priority, best_priorities), slab_labels.shape)
        return xp.where(slab_labels == k, slab_labels, best_labels)

    return window.map_slabs(smooth_slab, labels.dtype, 1)


def smooth_by_memberships(
    labels: Array,
    k: int,
    window_width: int,
    get_memberships: MembershipFunction,
    map_slices: SliceMapper = map_slices_serially,
) -> Array:
    window = SlidingWindow(labels, window_width, map_slices)
    xp = window.context.xp

    def smooth_slab(slab: slice) -> Array:
        best_labels = xp.argmax(window.sum_memberships(get_memberships, slab), axis=-1)
        return xp.where(xp.astype(labels[slab, ...], xp.int32) == k, k, best_labels)

    return window.map_slabs(smooth_slab, labels.dtype, k)
