"""Fuzzy c-means, as a `SoftRule` for the kernels of `soft_partition`."""

from functools import cache
from typing import Any

from xpcluster.arrays.context import Array
from xpcluster.formulas import membership
from xpcluster.kernels.contracts import FuzzyStats, RowBlock
from xpcluster.kernels.cuda.compiler import compile_for_cuda, device_rawkernel
from xpcluster.kernels.cuda.planning import KernelSpec
from xpcluster.kernels.cuda.rows import build_row_functions
from xpcluster.kernels.cuda.soft_partition import SoftRule, compute_soft_sums, score_rows
from xpcluster.kernels.portable import PORTABLE

_compute_distance_ratio = compile_for_cuda(membership.distance_ratio)
_compute_affinity = compile_for_cuda(membership.affinity)
_compute_normalizer = compile_for_cuda(membership.normalizer)


def compute_fuzzy_stats(block: RowBlock, centers: Array, m: float) -> FuzzyStats:
    if result := compute_soft_sums(block, centers, _get_rule(block, m), m):
        return FuzzyStats(*result)
    return PORTABLE.compute_fuzzy_stats(block, centers, m)


def compute_memberships(block: RowBlock, centers: Array, m: float) -> Array:
    if result := score_rows(block, centers, _get_rule(block, m), m, return_memberships=True):
        return result[2]
    return PORTABLE.compute_memberships(block, centers, m)


def _get_rule(block: RowBlock, m: float) -> SoftRule:
    return _build_rule(KernelSpec(block.host_dtype, block.data.shape[1], 1, block.term), m == 2)


@cache
def _build_rule(spec: KernelSpec, is_m_two: bool) -> SoftRule:
    """If `is_m_two`, the fuzzifier m is a compile-time constant, so no kernel calls `pow`."""
    one, two = spec.float_type(1), spec.float_type(2)

    @device_rawkernel
    def compute_center_weight(min_distance: Any, distance: Any, exponent: Any) -> Any:
        if is_m_two:
            exponent = one
        ratio = _compute_distance_ratio(min_distance, distance)
        affinity = _compute_affinity(ratio, exponent)
        return affinity, affinity * ratio

    @device_rawkernel
    def compute_row_normalizer(min_distance: Any, affinity_sum: Any, m: Any) -> Any:
        if is_m_two:
            m = two
        normalizer = _compute_normalizer(affinity_sum, m)
        return normalizer, min_distance * affinity_sum * normalizer

    compute_distance = build_row_functions(spec).compute_distance
    return SoftRule(
        compute_distance, compute_center_weight, compute_row_normalizer, spec.n_features
    )
