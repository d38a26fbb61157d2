"""Minkowski distances, including Euclidean ones, for values or exponents of extreme range.

For such inputs, no common scale factor keeps every ``|x - y| ** p`` from overflowing or
underflowing, so the differences of each pair of rows are divided by their maximum. That is slow,
and rarely needed.
"""

from collections.abc import Callable

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext


def create_rescaled_minkowski(
    context: ArrayContext, p: float, weights: Array | None, *, squared: bool
) -> Callable[[Array, Array], Array]:
    """Return a function from (a, d) and (b, d) rows to their (a, b) Minkowski distances."""
    xp = context.xp

    @np.errstate(over="ignore", invalid="ignore")
    def compute_distances(x: Array, y: Array) -> Array:
        differences = xp.abs(
            context.transfer(x, context.widest_float)[:, None, :]
            - context.transfer(y, context.widest_float)
        )
        if weights is not None:
            differences = xp.where(context.transfer(weights) > 0, differences, 0.0)
        max_differences = xp.max(differences, axis=2)
        terms = (differences / xp.where(max_differences > 0, max_differences, 1.0)[..., None]) ** p
        term_sums = xp.sum(terms if weights is None else terms * context.transfer(weights), axis=2)
        distances = xp.where(
            xp.isinf(max_differences), max_differences, max_differences * term_sums ** (1 / p)
        )
        return xp.astype(distances * distances if squared else distances, x.dtype)

    return compute_distances
