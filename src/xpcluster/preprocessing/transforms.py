"""Row transforms that reduce a metric to the Euclidean one. They compute in the widest dtype."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType, to_numpy
from xpcluster.arrays.validation import (
    as_matrix,
    build_element_error,
    check_finite_range,
    count_effective_rows,
)
from xpcluster.exceptions import ParameterError, ParameterValueError
from xpcluster.preprocessing.chunking import map_row_chunks
from xpcluster.preprocessing.moments import compute_moments

#: An eigenvalue below ``_TOLERANCE_IN_EPS * eps * max_eigenvalue`` is treated as zero.
_TOLERANCE_IN_EPS = 16
#: If a column's estimated rounding error exceeds this fraction of its standard deviation, the
#: collinearity test assumes that the column is exact.
_MAX_RELATIVE_ROUNDING_ERROR = 0.1


def normalize_rows(
    context: ArrayContext,
    x: Array,
    name: str,
    dtype: DType,
    *,
    centered: bool = False,
    weights: Array = None,
) -> Array:
    """Return the rows of `x` (n, d) with unit length, for the cosine distance.

    If `centered`, subtract each row's mean first, for the correlation distance. `weights` (d,)
    are feature weights. Features of weight 0 are dropped.
    """
    xp = context.xp
    if weights is not None:
        (feature_indices,) = xp.nonzero(weights > 0)
        x = xp.take(x, feature_indices, axis=1)
        weights = xp.take(weights, feature_indices) / xp.sum(weights)
    # A squared norm in this range did not overflow, and lost no precision to underflow.
    min_safe, max_safe = (
        float(xp.finfo(context.widest_float).max) ** exponent for exponent in (-0.6, 0.9)
    )

    def center_and_weight(rows: Array) -> Array:
        if centered:
            rows = rows - rows[:, :1]
            weighted_rows = rows if weights is None else rows * (weights * rows.shape[1])
            rows -= xp.mean(weighted_rows, axis=1, keepdims=True)
        return rows if weights is None else rows * xp.sqrt(weights)

    @np.errstate(over="ignore", invalid="ignore")
    def normalize_chunk(rows: Array) -> Array:
        input_rows = context.transfer(rows, context.widest_float)
        rows = center_and_weight(input_rows)
        squared_norms = context.compute_squared_norms(rows)
        if not bool(xp.all(is_safe := (squared_norms > min_safe) & (squared_norms < max_safe))):
            # Divide each unsafe row by its maximum magnitude, before and after centering.
            input_max_abs = xp.max(xp.abs(input_rows), axis=1)
            rows = center_and_weight(
                input_rows / xp.where(is_safe | (input_max_abs == 0), 1.0, input_max_abs)[:, None]
            )
            max_abs = xp.max(xp.abs(rows), axis=1)
            if not bool(xp.all(max_abs > 0)):
                raise _build_zero_norm_error(
                    xp.all(x == (x[:, :1] if centered else 0), axis=1), name, centered
                )
            rows = rows / xp.where(is_safe, 1.0, max_abs)[:, None]
            squared_norms = context.compute_squared_norms(rows)
        return rows / xp.sqrt(squared_norms)[:, None]

    return map_row_chunks(context, x, normalize_chunk, dtype)


def _build_zero_norm_error(has_zero_norm: Array, name: str, centered: bool) -> ParameterError:
    problem, metric = ("is constant", "correlation") if centered else ("is all zeros", "cosine")
    return build_element_error(
        name, problem, has_zero_norm, f", so its {metric} distance is undefined"
    )


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map ``(x - origin) @ matrix`` of a Mahalanobis distance. The arrays are on the host."""

    origin: Array
    matrix: Array
    #: The inverse of `matrix`, or None if `matrix` is singular.
    inverse: Array | None

    def transform(self, context: ArrayContext, x: Array, dtype: DType) -> Array:
        """Return the whitened rows of `x` (n, d), clipped to the range of `dtype`."""
        origin, matrix = (
            context.transfer(array, context.widest_float) for array in (self.origin, self.matrix)
        )
        limit = float(context.xp.finfo(dtype).max)

        def whiten_chunk(rows: Array) -> Array:
            whitened = (context.transfer(rows, context.widest_float) - origin) @ matrix
            return (
                whitened if dtype == context.widest_float else context.clip(whitened, -limit, limit)
            )

        with context.use_exact_matmul():
            return map_row_chunks(context, x, whiten_chunk, dtype)

    def inverse_transform(self, context: ArrayContext, x: Array) -> Array:
        """Return the whitened rows `x` (n, d) in the original coordinates."""
        origin, inverse = (
            context.transfer(array, context.widest_float) for array in (self.origin, self.inverse)
        )
        with context.use_exact_matmul():
            return context.transfer(x, context.widest_float) @ inverse + origin


def fit_whitening(
    context: ArrayContext, x: Array, VI: Any = None, weights: Array = None
) -> Whitening:
    """Return the whitening for the inverse covariance `VI` (d, d), by default that of `x` (n, d).

    The (n,) row `weights` apply to the mean and covariance of `x`.
    """
    xp, n_features = context.xp, x.shape[1]
    origin_index = 0 if weights is None else int(xp.argmax(weights))
    origin = context.transfer(x[origin_index, :], context.widest_float)
    if VI is not None:
        return Whitening(to_numpy(origin).astype(np.float64), *_factorize_vi(VI, n_features))
    mean, column_scales, covariance = compute_moments(
        context, x, origin, weights, lambda offsets: offsets @ offsets.T
    )
    n_rows = x.shape[0] if weights is None else count_effective_rows(weights)
    return build_whitening_from_moments(context, mean, column_scales, covariance, n_rows, x.dtype)


def build_whitening_from_moments(
    context: ArrayContext,
    mean: Array,
    column_scales: Array,
    covariance: Array,
    n_rows: float,
    dtype: DType,
) -> Whitening:
    """Return the whitening of `n_rows` rows of `dtype` with the given `mean` (d,).

    `covariance` (d, d) is the biased covariance of ``rows / column_scales``, and is overwritten.
    """
    xp = context.xp
    covariance *= n_rows / max(n_rows - 1, 1)
    stds = np.sqrt(covariance.diagonal())
    if not stds.all():
        raise _build_singular_error(f"column {int(stds.argmin())} is constant")
    eigenvalues, eigenvectors = _compute_eigh(covariance / stds / stds[:, None])
    stds *= column_scales
    # Rounding errors in the rows and in the sums give collinear columns a nonzero eigenvalue.
    relative_errors = float(xp.finfo(dtype).eps) / 2 * (1 + np.abs(mean / stds))
    relative_errors[relative_errors > _MAX_RELATIVE_ROUNDING_ERROR] = 0
    tolerance = _TOLERANCE_IN_EPS * float(xp.finfo(context.widest_float).eps) * eigenvalues[-1]
    if (eigenvalues <= relative_errors**2 @ eigenvectors**2 + tolerance).any():
        if n_rows <= len(mean):
            raise _build_singular_error(f"there are too few rows for {len(mean)} columns")
        raise _build_singular_error("a column is a linear combination of the other columns")
    sqrt_eigenvalues = np.sqrt(eigenvalues)
    return Whitening(
        mean,
        eigenvectors / sqrt_eigenvalues / stds[:, None],
        (eigenvectors * sqrt_eigenvalues * stds[:, None]).T,
    )


def _build_singular_error(cause: str) -> ValueError:
    return ValueError(
        f"the covariance matrix is singular, because {cause}: "
        "drop the redundant columns, or pass VI to the Mahalanobis metric"
    )


def _compute_eigh(matrix: Array) -> tuple[Array, Array]:
    with HOST.use_exact_matmul():
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues, eigenvectors


def _factorize_vi(VI: Any, n_features: int) -> tuple[Array, Array | None]:
    """Return W with ``W @ W.T == VI``, and its inverse, which is None if `VI` is singular."""
    input_matrix = to_numpy(as_matrix(VI, "VI"))
    if input_matrix.shape != (n_features, n_features):
        raise ParameterValueError(
            "VI", f"must have shape ({n_features}, {n_features}), got {input_matrix.shape}"
        )
    matrix = input_matrix.astype(np.float64)
    check_finite_range(matrix, "VI")
    sqrt_diagonal = np.sqrt(np.abs(matrix.diagonal()))
    # Scaling by the diagonal removes the columns' units. If the diagonal contains the rounding
    # noise of a pseudo-inverse, scaling amplifies it, so try again without scaling.
    for scales in np.where(sqrt_diagonal > 0, sqrt_diagonal, 1), np.ones(n_features):
        eigenvalues, eigenvectors = _compute_eigh(
            (matrix + matrix.T) / 2 / scales / scales[:, None]
        )
        tolerance_per_eps = _TOLERANCE_IN_EPS * np.abs(eigenvalues).max()
        if (
            eigenvalues[0]
            >= -tolerance_per_eps * np.finfo(np.result_type(input_matrix, np.float32)).eps
        ):
            break
    else:
        raise ParameterValueError(
            "VI", "is not positive semi-definite, as an inverse covariance matrix must be"
        )
    sqrt_eigenvalues = np.sqrt(np.maximum(eigenvalues, 0))
    is_singular = eigenvalues[0] <= tolerance_per_eps * np.finfo(np.float64).eps
    inverse = None if is_singular else (eigenvectors / sqrt_eigenvalues / scales[:, None]).T
    return eigenvectors * sqrt_eigenvalues * scales[:, None], inverse
