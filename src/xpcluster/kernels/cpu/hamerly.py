"""Lloyd steps that use Hamerly's bound to skip rows, once few labels change per step.

Each row stores a margin: a lower bound on d(row, second-nearest center) - d(row, assigned center).
Each step decreases the margin by the shift of the assigned center plus the maximum shift of the
other centers. Rows with ``margin <= 0`` are active: they are gathered into batches and reassigned.
"""

from functools import partial

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import squared_difference
from xpcluster.kernels.contracts import LloydStats, RowBlock
from xpcluster.kernels.cpu.batches import (
    estimate_distance_cost,
    find_two_nearest,
    load_batch,
    make_batch_scratch,
    split_scratch,
)
from xpcluster.kernels.cpu.bounded_lloyd import BoundedAssignment, append_masked_rows, move_row
from xpcluster.kernels.cpu.panels import prefetch_row
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import (
    In,
    Kernel,
    Out,
    Scratch,
    compile_for_simd,
    compile_inline,
)
from xpcluster.kernels.jit.simd import WIDTH

#: A step is stable if at most this fraction of the rows changes label.
_MAX_REASSIGNED_FRACTION = 0.03
_STABLE_STEPS_BEFORE_SKIPPING = 3

_squared_difference = compile_for_simd(squared_difference)


def is_hamerly_faster(block: RowBlock, k: int) -> bool:
    """Return whether Hamerly's bound is faster than plain Lloyd steps for `k` centers."""
    work_per_row = estimate_distance_cost(block) * (k + 12)
    return (
        block.is_euclidean
        and k > 1
        and work_per_row >= 300
        and work_per_row * len(block.data) >= 2**24
    )


class HamerlyAssignment(BoundedAssignment):
    """An assignment that starts with plain Lloyd steps, and then keeps one margin per row."""

    _n_stable_steps = 0

    def update(self, centers: Array) -> LloydStats:
        if self._n_stable_steps == _STABLE_STEPS_BEFORE_SKIPPING and self._anchor_sse is None:
            self._margins = np.zeros(len(self.labels), centers.dtype)
            self._recompute_anchor_sse()
        stats = super().update(centers)
        self._n_stable_steps += stats.n_reassigned <= _MAX_REASSIGNED_FRACTION * len(self.labels)
        return stats

    def _reassign_rows(self, centers: Array) -> Array:
        if self._anchor_sse is None:
            return super()._reassign_rows(centers)
        block, (k, n_features) = self._block, centers.shape
        rtol = (n_features + 8) * float(np.finfo(block.dtype).eps)
        shifts = self._compute_center_shifts(centers, 2 * rtol)
        second_largest_shift, max_shift = np.partition(shifts, -2)[-2:]
        max_other_shifts = np.where(shifts < max_shift, max_shift, second_largest_shift)
        margin_decrements = (shifts + max_other_shifts).astype(block.dtype)
        inputs = block.data, self._weights, centers, margin_decrements, rtol
        state = self._anchors, self.labels, self._margins
        scratch_args = (  # The kernel's `active_indices`, `gathered_rows` and `scratch` arguments.
            Scratch(3 * WIDTH, np.int64),
            make_batch_scratch(block, n_vectors=1),
            make_batch_scratch(block, n_vectors=2),
        )
        kernel = partial(_run_hamerly_step, *inputs, *state, *scratch_args)
        return threads.sum_ranges(kernel, (k + 1, n_features + 1), self._row_ranges)


@compile_inline
def _gather_rows(data: In, row_indices: In, out: Out) -> None:
    """Copy ``data[row_indices[:WIDTH]]`` to the flat `out`.

    A row's last vector store may write past that row's end; the next row overwrites the excess.
    """
    n_features, zeros = data.shape[1], simd.make_short_zero_vector(out)
    for lane in range(WIDTH):
        for feature in range(0, n_features, simd.get_width(zeros)):
            values = simd.load(data, row_indices[lane] * n_features + feature, zeros)
            simd.store_unchecked(out, lane * n_features + feature, values)


@Kernel
def _run_hamerly_step(
    data: In,
    weights: In,
    centers: In,
    margin_decrements: In,
    rtol: float,
    anchors: In,
    labels: Out,
    margins: Out,
    active_indices: Out,
    gathered_rows: Out,
    scratch: Out,
    deltas: Out,
    start: int,
    stop: int,
) -> None:
    batch, buffer = split_scratch(data, scratch)
    n_active = 0
    for first_row in range(start, stop, WIDTH):
        n_rows = min(WIDTH, stop - first_row)
        for lane in range(np.uint64(n_rows)):
            buffer[0, lane] = margin_decrements[np.uint32(labels[np.uint64(first_row) + lane])]
        margin = simd.load(margins, first_row, centers) - simd.load_row(buffer, 0)
        simd.store(margins, first_row, margin * (1 - 2 * np.finfo(margins.dtype).eps))
        active_mask = simd.mask_to_bits(margin <= 0) & simd.mask_to_bits(
            simd.get_lane_indices(batch) < n_rows
        )
        n_previously_active = n_active
        n_active = append_masked_rows(active_mask, first_row, active_indices, n_active)
        for i in range(n_previously_active, n_active):
            prefetch_row(data, active_indices[np.uint64(i)])
        # Until the range ends, process only full batches, and defer the newest rows so that their
        # prefetches can complete.
        while n_active >= 2 * WIDTH or (n_active and first_row + WIDTH >= stop):
            batch_size = min(n_active, WIDTH)
            active_indices[n_active:WIDTH] = active_indices[0]  # Pad a partial batch.
            _gather_rows(data, active_indices, gathered_rows)
            load_batch(gathered_rows[: batch.size].reshape(WIDTH, -1), 0, batch)
            label, min_distance, second_distance = find_two_nearest(
                batch, centers, _squared_difference
            )
            simd.store_row(buffer, 0, label)
            simd.store_row(
                buffer,
                1,
                simd.sqrt(second_distance) * (1 - rtol) - simd.sqrt(min_distance) * (1 + rtol),
            )
            for lane in range(np.uint64(batch_size)):
                row = np.uint64(active_indices[lane])
                margins[row] = buffer[1, lane]
                move_row(data, weights, row, np.int64(buffer[0, lane]), anchors, labels, deltas)
            n_active -= batch_size
            for i in range(n_active):
                active_indices[i] = active_indices[i + WIDTH]
