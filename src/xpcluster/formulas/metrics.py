"""Each metric as a per-feature term, a reduction of the terms, and a finalizer.

distance = finalize(reduce(term(x[f], y[f]) for each feature f)). A finalizer takes the reduced
`total`, the `size_sum` of the two rows' set sizes (for Jaccard), the metric's parameter `p`, and
`inverse_scale`, the reciprocal of the factor by which the rows were scaled to prevent overflow.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

#: Takes a namespace `xp`, and returns an elementwise function for it.
Formula: TypeAlias = Callable[[Any], Any]


class MetricFormula(NamedTuple):
    term: Formula
    finalize: Formula
    #: Whether the terms are reduced by their maximum instead of their sum.
    uses_max: bool = False
    #: Whether the terms are raised to the power `p`.
    uses_power: bool = False


@cache
def make_accumulator(uses_max: bool, uses_power: bool, is_weighted: bool) -> Formula:
    """Return the formula that adds one feature's term to a running total."""

    def accumulator(xp: Any) -> Any:
        def accumulate_term(total: Any, term: Any, weight: Any, p: Any) -> Any:
            if uses_power:
                term = xp.pow(term, p)
            if is_weighted:
                term = term * weight
            if uses_max:  # noqa: SIM108  cupyx.jit rejects a constant condition in `a if c else b`.
                total = xp.where(term > total, term, total)
            else:
                total = total + term
            return total

        return accumulate_term

    # The name is part of a Numba cache key, so each variant needs its own.
    accumulator.__name__ = f"accumulator{uses_max:d}{uses_power:d}{is_weighted:d}"
    return accumulator


def squared_difference(xp: Any) -> Any:
    def compute_term(a: Any, b: Any) -> Any:
        difference = a - b
        return difference * difference

    return compute_term


def absolute_difference(xp: Any) -> Any:
    def compute_term(a: Any, b: Any) -> Any:
        return xp.abs(a - b)

    return compute_term


def mismatch(xp: Any) -> Any:
    def compute_term(a: Any, b: Any) -> Any:
        difference = a - b
        return xp.where(difference == 0, difference, 1.0)

    return compute_term


def _linear_distance(xp: Any) -> Any:
    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        return total * inverse_scale

    return finalize_total


def _squared_distance(xp: Any) -> Any:
    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        return total * inverse_scale * inverse_scale

    return finalize_total


def _euclidean_distance(xp: Any) -> Any:
    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        return xp.sqrt(total) * inverse_scale

    return finalize_total


def _minkowski_distance(xp: Any) -> Any:
    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        return xp.pow(total, 1 / p) * inverse_scale

    return finalize_total


def _cosine_distance(xp: Any) -> Any:
    """For unit vectors, 1 - cos is half the squared distance, which avoids cancellation."""

    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        return xp.where(total < 4, total, 4.0) / 2

    return finalize_total


def _hamming_distance(xp: Any) -> Any:
    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        return total / p

    return finalize_total


def _jaccard_distance(xp: Any) -> Any:
    """With ``total`` the size of the symmetric difference, ``2 |A or B| = |A| + |B| + total``."""

    def finalize_total(total: Any, size_sum: Any, p: Any, inverse_scale: Any) -> Any:
        twice_union = xp.where(size_sum > total, size_sum, total) + total
        return (total + total) / xp.where(total > 0, twice_union, 1.0)

    return finalize_total


EUCLIDEAN = MetricFormula(squared_difference, _euclidean_distance)
SQEUCLIDEAN = MetricFormula(squared_difference, _squared_distance)
MANHATTAN = MetricFormula(absolute_difference, _linear_distance)
CHEBYSHEV = MetricFormula(absolute_difference, _linear_distance, uses_max=True)
MINKOWSKI = MetricFormula(absolute_difference, _minkowski_distance, uses_power=True)
#: Requires rows of unit length.
COSINE = MetricFormula(squared_difference, _cosine_distance)
#: `p` is the number of features, or their total weight.
HAMMING = MetricFormula(mismatch, _hamming_distance)
#: `BINARY_HAMMING` and `JACCARD` require 0/1 values, for which a mismatch is a squared difference.
BINARY_HAMMING = MetricFormula(squared_difference, _hamming_distance)
JACCARD = MetricFormula(squared_difference, _jaccard_distance)
