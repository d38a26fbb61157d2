"""The formulas of importance sampling: see `kernels.contracts.SamplingPlan`."""

from typing import Any


def row_uniform(xp: Any) -> Any:
    """Return a function that adds the variates of a row's bucket and in-bucket offset, modulo 1."""

    def evaluate(bucket_uniform: Any, offset_uniform: Any) -> Any:
        total = bucket_uniform + offset_uniform
        return total - xp.floor(total)

    return evaluate


def inclusion_probability(xp: Any) -> Any:
    def evaluate(weight: Any, cluster_rate: Any, distance: Any, distance_scale: Any) -> Any:
        probability = cluster_rate * weight + weight * distance / distance_scale
        return xp.where(probability < 1, probability, 1.0)

    return evaluate
