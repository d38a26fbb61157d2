"""Gaussian mixtures, as a `SoftRule` for the kernels of `soft_partition`."""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array
from xpcluster.formulas import density
from xpcluster.kernels.contracts import MixtureComponents, MixtureStats, RowBlock
from xpcluster.kernels.cuda.compiler import compile_for_cuda, device_rawkernel
from xpcluster.kernels.cuda.soft_partition import SoftRule, compute_soft_sums, score_rows
from xpcluster.kernels.portable import PORTABLE

#: With more features, a full covariance's sums do not fit in a thread's registers.
_MAX_FULL_COVARIANCE_FEATURES = 8
_MAX_FLOAT = np.finfo(np.float64).max

_compute_neg_log_density = compile_for_cuda(density.neg_log_density)
_compute_relative_density = compile_for_cuda(density.relative_density)
_compute_log_density = compile_for_cuda(density.log_density)


def compute_mixture_stats(block: RowBlock, components: MixtureComponents) -> MixtureStats:
    n_features = block.data.shape[1]
    fits_registers = components.is_diagonal or n_features <= _MAX_FULL_COVARIANCE_FEATURES
    if not (result := fits_registers and compute_soft_sums(block, *_pack_components(components))):
        return PORTABLE.compute_mixture_stats(block, components)
    sums, log_likelihood, _ = result
    moments = np.empty(components.factors.shape)
    if components.is_diagonal:
        moments[:, 0] = sums[:, n_features + 1 :]
    else:
        row_indices, column_indices = _get_tril_indices(n_features)
        moments[:, row_indices, column_indices] = moments[:, column_indices, row_indices] = sums[
            :, n_features + 1 :
        ]
    return MixtureStats(sums[:, n_features], sums[:, :n_features], moments, log_likelihood)


def predict_components(block: RowBlock, components: MixtureComponents) -> tuple[Array, Array]:
    if result := score_rows(block, *_pack_components(components), return_memberships=False):
        return result[0], result[1]
    return PORTABLE.predict_components(block, components)


def compute_responsibilities(block: RowBlock, components: MixtureComponents) -> Array:
    if result := score_rows(block, *_pack_components(components), return_memberships=True):
        return result[2]
    return PORTABLE.compute_responsibilities(block, components)


_get_tril_indices = cache(np.tril_indices)


def _pack_components(components: MixtureComponents) -> tuple[Array, SoftRule]:
    """Return the kernel parameters, one row per component, and the `SoftRule` that reads them.

    A row holds the center, the log constant, and the whitening factor: its diagonal, or its upper
    triangle in column-major order.
    """
    n_features, factors = components.centers.shape[1], components.factors
    factors = (
        factors[:, 0] if components.is_diagonal else factors.mT[:, *_get_tril_indices(n_features)]
    )
    parameters = np.column_stack([components.centers, components.log_constants, factors])
    return parameters, _build_rule(n_features, components.is_diagonal, parameters.shape[1])


@cache
def _build_rule(n_features: int, is_diagonal: bool, n_parameters: int) -> SoftRule:
    @device_rawkernel
    def compute_score(row_values: Any, component: Any) -> Any:
        factor, squared_distance = component + (n_features + 1), np.float64(0)
        for j in jit.range(n_features, unroll=True):
            whitened = np.float64(0)
            if is_diagonal:
                whitened = (row_values[j] - component[j]) * factor[j]
            else:
                for i in jit.range(n_features, unroll=True):
                    if i <= j:
                        whitened += (row_values[i] - component[i]) * factor[
                            ((j * (j + 1)) >> 1) + i
                        ]
            squared_distance += whitened * whitened
        return _compute_neg_log_density(squared_distance, component[n_features], _MAX_FLOAT)

    moment_layout = "diagonal" if is_diagonal else "lower"
    return SoftRule(
        compute_score, _compute_center_weight, _compute_row_normalizer, n_parameters, moment_layout
    )


@device_rawkernel
def _compute_center_weight(min_score: Any, score: Any, exponent: Any) -> Any:
    relative_density = _compute_relative_density(min_score, score)
    return relative_density, relative_density


@device_rawkernel
def _compute_row_normalizer(min_score: Any, density_sum: Any, m: Any) -> Any:
    return 1 / density_sum, _compute_log_density(min_score, density_sum)
