"""The membership formula of fuzzy c-means, in a form that cannot overflow.

For one row, with squared distances ``d`` to the centers::

    q = min(d) / d            distance_ratio, in [0, 1]
    r = q ** (1 / (m - 1))    affinity: the unnormalized membership
    u = r / sum(r)            membership
    z = sum(r) ** -m          normalizer
    u ** m = r * q * z        the row's weight in the center update

The row adds ``min(d) * sum(r) * z`` to the objective.
"""

from typing import Any


def distance_ratio(xp: Any) -> Any:
    def evaluate(min_distance: Any, distance: Any) -> Any:
        # A row that coincides with a center must give 1, not 0 / 0.
        is_farther = distance > min_distance
        return xp.divide(
            xp.where(is_farther, min_distance, 1.0), xp.where(is_farther, distance, 1.0)
        )

    return evaluate


def affinity(xp: Any) -> Any:
    def evaluate(ratio: Any, exponent: Any) -> Any:
        return ratio if exponent == 1 else xp.pow(ratio, exponent)

    return evaluate


def normalizer(xp: Any) -> Any:
    def evaluate(affinity_sum: Any, m: Any) -> Any:
        return 1 / (affinity_sum * affinity_sum) if m == 2 else xp.pow(affinity_sum, -m)

    return evaluate
