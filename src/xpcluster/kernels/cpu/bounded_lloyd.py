"""Code shared by the Hamerly and Yinyang assignments, which skip rows using distance bounds."""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.cpu import lloyd
from xpcluster.kernels.cpu.lloyd import add_row
from xpcluster.kernels.cpu.panels import compute_squared_distance
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, compile_inline


class BoundedAssignment(lloyd.Assignment):
    """Base class of the assignments that skip rows whose label cannot change.

    The anchors are float64 copies of the centers at an earlier step. Skipped rows are not read, so
    the objective is derived from ``sum(weight * |row - anchors[label]|²)``, the sum of squared
    errors (SSE) about the anchors, which changes only when a row changes label.
    """

    #: The SSE about the anchors, or None until the assignment starts to skip rows.
    _anchor_sse: float | None = None

    def _compute_center_shifts(self, centers: Array, rtol: float) -> Array:
        """Return a (k,) upper bound on the distance that each center moved since the last step."""
        offsets = np.subtract(centers, self._centers, dtype=np.float64)
        return np.sqrt(np.einsum("ij,ij->i", offsets, offsets)) * (1 + rtol)

    def _compute_objective(self, objective_or_delta: float) -> float:
        """Return the objective for the current centers.

        `objective_or_delta` is the objective if `_anchor_sse` is None, and otherwise the change in
        `_anchor_sse`.
        """
        if self._anchor_sse is None:
            return objective_or_delta
        self._anchor_sse += objective_or_delta
        center_offsets, sums = self._centers - self._anchors, self._sums
        sse_decrease = float(
            (center_offsets * (2 * sums[:, :-1] - sums[:, -1:] * center_offsets)).sum()
        )
        objective = self._anchor_sse - sse_decrease
        if objective < lloyd.REANCHOR_RATIO * max(self._anchor_sse, self._reference_objective):
            self._reset_anchors()
            return self._objective
        return objective

    def _reset_anchors(self) -> None:
        super()._reset_anchors()
        if self._anchor_sse is not None:
            self._recompute_anchor_sse()
            self._reference_objective = self._objective = self._anchor_sse

    def _recompute_anchor_sse(self) -> None:
        kernel = partial(_compute_sse, self._block.data, self._weights, self.labels, self._anchors)
        self._anchor_sse = sum(threads.run_ranges(kernel, self._row_ranges))


@compile_inline
def append_masked_rows(lane_mask: int, first_row: int, row_indices: Out, count: int) -> int:
    """Append ``first_row + lane`` to ``row_indices[:count]`` per set bit. Return the new count."""
    while lane_mask:
        row_indices[np.uint64(count)] = first_row + simd.find_lowest_bit(lane_mask)
        lane_mask &= lane_mask - 1
        count += 1
    return count


@compile_inline
def move_row(
    data: In, weights: In, row: Any, new_label: Any, anchors: In, labels: Out, deltas: Out
) -> None:
    """Assign `row` to `new_label`, and update the (k + 1, n_features + 1) `deltas`.

    ``deltas[:k]`` accumulates the changes to the cluster sums, and ``deltas[k, 0]`` the change in
    SSE about the anchors. ``deltas[k, 1]`` counts the rows that changed label.
    """
    old_label, weight = np.int64(labels[row]), weights[row] if weights.size else 1.0
    labels[row] = new_label
    if new_label != old_label and weight > 0:
        deltas[-1, 1] += 1
        for label, signed_weight in (old_label, -weight), (np.int64(new_label), weight):
            if label >= 0:
                add_row(data, row, signed_weight, label, anchors, deltas)
                deltas[-1, 0] += signed_weight * compute_squared_distance(data, row, anchors, label)


@Kernel
def _compute_sse(data: In, weights: In, labels: In, anchors: In, start: int, stop: int) -> float:
    sse = 0.0
    for row in range(start, stop):
        weight = weights[row] if weights.size else 1.0
        sse += weight * compute_squared_distance(data, row, anchors, labels[row])
    return sse
