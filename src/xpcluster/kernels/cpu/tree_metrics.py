"""Distances from a batch of one k-d tree's points to a point or a bounding box of any k-d tree.

The batch is ``columns[:, batch_start : batch_start + width]``, where `columns` is a
`KDTree.columns`. Results are SIMD vectors of `width` lanes. `term`, `accumulate` and `finalize` are
the metric's formulas: see `formulas.metrics`.
"""

from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas import metrics
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.kernels.jit import simd
from xpcluster.kernels.jit.compiler import In, compile_inline

#: Scales box distances down so that they remain lower bounds: `simd.pow` is not exactly monotonic.
_LOWER_BOUND_FACTOR = 1 - 1e-9


class MetricParams(NamedTuple):
    """The run-time arguments of a metric's formulas. See `formulas.metrics`."""

    weights: Array
    p: float
    inverse_scale: float


def prepare_metric(problem: DistanceProblem) -> tuple[MetricParams, dict[str, metrics.Formula]]:
    """Return the metric's parameters, and its formulas as keywords for `Kernel.bind_formulas`."""
    metric, is_weighted = problem.metric, problem.weights is not None
    weights = (
        np.ones(problem.x.data.shape[1]) if problem.weights is None else problem.weights.copy()
    )
    accumulator = metrics.make_accumulator(metric.uses_max, metric.uses_power, is_weighted)
    formulas = {"term": metric.term, "accumulate": accumulator, "finalize": metric.finalize}
    return MetricParams(weights, problem.p, problem.inverse_scale), formulas


@compile_inline
def _load_feature(columns: In, feature: int, batch_start: int) -> Any:
    return simd.load_unchecked(
        columns, feature * columns.shape[1] + batch_start, simd.make_short_zero_vector(columns)
    )


@compile_inline
def compute_point_distances(
    columns: In,
    batch_start: int,
    tree: Any,
    point: int,
    params: Any,
    term: Any,
    accumulate: Any,
    finalize: Any,
) -> Any:
    """Return the distance from each point of the batch to `point` of `tree`."""
    reduced_terms = simd.make_short_zero_vector(columns)
    for feature in range(columns.shape[0]):
        terms = term(
            _load_feature(columns, feature, batch_start), tree.columns[feature, np.uint64(point)]
        )
        # `maximum` prevents FMA contraction, so a distance at the radius rounds like a plain sum.
        reduced_terms = accumulate(
            reduced_terms, simd.maximum(terms, 0), params.weights[feature], params.p
        )
    return finalize(reduced_terms, 0, params.p, params.inverse_scale)


@compile_inline
def compute_box_distances(
    columns: In,
    batch_start: int,
    tree: Any,
    node: int,
    params: Any,
    term: Any,
    accumulate: Any,
    finalize: Any,
) -> Any:
    """Return a lower bound on the distance from each point of the batch to the points of `node`."""
    reduced_terms, box = simd.make_short_zero_vector(columns), tree.boxes[np.uint64(node)]
    for feature in range(columns.shape[0]):
        values = _load_feature(columns, feature, batch_start)
        nearest_in_box = simd.minimum(simd.maximum(values, box[feature, 0]), box[feature, 1])
        reduced_terms = accumulate(
            reduced_terms,
            term(values, nearest_in_box),
            params.weights[feature],
            params.p,
        )
    return finalize(reduced_terms, 0, params.p, params.inverse_scale) * _LOWER_BOUND_FACTOR
