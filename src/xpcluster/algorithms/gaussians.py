"""The proportions and covariances of a mixture. They are small, so they stay on the host.

Per-component matrices use the *factor layout*: (k, d, d) for full and tied covariances, and
(k, 1, d) diagonals for diagonal and spherical ones.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.dataset.base import Dataset
from xpcluster.exceptions import ParameterValueError
from xpcluster.kernels.contracts import MixtureComponents, MixtureStats

COVARIANCE_TYPES = ("full", "diag", "tied", "spherical")
_TINY = float(np.finfo(np.float64).tiny)


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The parameters of a Gaussian mixture, except its means."""

    #: One of `COVARIANCE_TYPES`.
    covariance: str
    #: (k,).
    proportions: Array
    #: The Cholesky factors of the precision matrices, in the factor layout.
    factors: Array

    @classmethod
    def from_covariances(
        cls, covariance: str, proportions: Array, covariances: Array
    ) -> "Gaussians":
        """Factorize `covariances`, in the factor layout. Raise `LinAlgError` if one is singular."""
        variances = get_diagonals(covariances)
        if not (variances > 0).all():
            raise np.linalg.LinAlgError
        stds = np.sqrt(variances)
        if covariances.shape[1] == 1:
            return cls(covariance, proportions, 1 / stds)
        cholesky = np.linalg.cholesky(covariances / stds / stds.mT)
        return cls(covariance, proportions, np.triu(np.linalg.inv(cholesky).mT) / stds.mT)

    @property
    def covariances(self) -> Array:
        """The covariances, in the factor layout."""
        if self.factors.shape[1] == 1:
            return self.factors**-2
        diagonals = get_diagonals(self.factors)
        inverse_factors = np.linalg.inv(self.factors / diagonals.mT) / diagonals
        return inverse_factors.mT @ inverse_factors

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, including the means."""
        k, _, d = self.factors.shape
        n_per_matrix = d * (d + 1) // 2
        n_covariance_parameters = {
            "full": k * n_per_matrix,
            "diag": k * d,
            "tied": n_per_matrix,
            "spherical": k,
        }
        return int(n_covariance_parameters[self.covariance] + k * d + k - 1)

    def get_underdetermined_fraction(self, n_rows: float) -> float:
        """Return the fraction of `n_rows` in components too small to estimate a covariance."""
        k, _, d = self.factors.shape
        if self.covariance == "tied":
            return float(n_rows < k + d)
        min_rows = d + 1 if self.covariance == "full" else 2
        return float(self.proportions[self.proportions * n_rows < min_rows - 0.5].sum())

    def convert_units(self, scale: float) -> "Gaussians":
        """Return the parameters for data that is multiplied by `scale`."""
        return replace(self, factors=self.factors / scale)

    def reorder_components(self, order: Array) -> "Gaussians":
        """Return the components permuted by the (k,) indices `order`."""
        return replace(self, proportions=self.proportions[order], factors=self.factors[order])

    def to_components(self, centers: Array) -> MixtureComponents:
        """Return the kernel input for the mixture with the (k, d) means `centers`."""
        log_constants = np.log(get_diagonals(self.factors)).sum(axis=(1, 2))
        log_constants += np.log(np.maximum(self.proportions, _TINY))
        log_constants -= centers.shape[1] / 2 * math.log(2 * math.pi)
        arrays = centers, self.factors, log_constants
        return MixtureComponents(*(np.ascontiguousarray(x, np.float64) for x in arrays))

    def to_dataset_components(self, dataset: Dataset, centers: Array) -> MixtureComponents:
        """Return `to_components` in the units of `dataset`. `centers` must already be scaled."""
        return self.convert_units(dataset.scaling.scale).to_components(centers)


def get_diagonals(matrices: Array) -> Array:
    """Return the (k, 1, d) diagonals of `matrices` in the factor layout."""
    return matrices if matrices.shape[1] == 1 else matrices.diagonal(0, 1, 2)[:, None, :]


def create_unit_gaussians(covariance: str, k: int, n_features: int) -> Gaussians:
    """Return k components with equal proportions and identity covariances."""
    identity = np.eye(n_features) if covariance in ("full", "tied") else np.ones((1, n_features))
    return Gaussians(covariance, np.full(k, 1 / k), np.tile(identity, (k, 1, 1)))


def compact_covariances(covariance: str, matrices: Array) -> Array:
    """Convert from the factor layout to scikit-learn's: (k, d, d), (k, d), (d, d) or (k,)."""
    index_by_type = {"full": ..., "diag": np.s_[:, 0], "tied": 0, "spherical": np.s_[:, 0, 0]}
    return matrices[index_by_type[covariance]]


def expand_covariances(
    covariance: str, compact: Array, k: int, n_features: int, name: str
) -> Array:
    """Convert `compact` to the factor layout. `name` is its parameter name in error messages."""
    template = create_unit_gaussians(covariance, k, n_features).factors
    if compact.shape != (shape := compact_covariances(covariance, template).shape):
        raise ParameterValueError(name, f"must have shape {shape}, got {compact.shape}")
    return np.broadcast_to(
        compact.reshape(1 if covariance == "tied" else k, template.shape[1], -1), template.shape
    )


def estimate_gaussians(
    covariance: str, stats: MixtureStats, shifts: Array, reg_covar: Array, rounding_rtol: float
) -> Gaussians:
    """Return the M-step's proportions and covariances.

    `stats` are relative to the old centers, and the (k, d) `shifts` are the new centers minus the
    old. Each variance is increased by the (d,) `reg_covar`, and by `rounding_rtol` times its second
    moment, so that cancellation cannot make the variance negative.
    """
    masses = np.maximum(stats.masses, _TINY)[:, None, None]
    moments, shifts = stats.moments / masses, shifts[:, None, :]
    mean_offsets = stats.sums[:, None, :] / masses
    ridge = reg_covar + rounding_rtol * get_diagonals(moments)
    residuals = mean_offsets - shifts  # Each component's weighted mean minus its new center.
    if moments.shape[1] == 1:
        covariances = moments - mean_offsets * mean_offsets + residuals * residuals + ridge
    else:
        identity = np.eye(len(reg_covar))
        covariances = (
            moments - mean_offsets.mT * mean_offsets + residuals.mT * residuals + ridge * identity
        )
    proportions = masses / masses.sum()
    if covariance == "tied":
        covariances[:] = (covariances * proportions).sum(axis=0)
    elif covariance == "spherical":
        covariances[:] = covariances.mean(axis=2, keepdims=True)
    try:
        return Gaussians.from_covariances(covariance, proportions[:, 0, 0], covariances)
    except np.linalg.LinAlgError:
        raise ValueError(
            "a component has collapsed, so its covariance is singular: raise reg, or lower k"
        ) from None
