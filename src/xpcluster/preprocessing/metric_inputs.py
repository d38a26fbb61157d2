"""The input transforms that some metrics apply before their distance formula."""

from typing import Any, NamedTuple

from xpcluster.arrays.context import Array, ArrayContext, DType
from xpcluster.arrays.validation import as_weights
from xpcluster.kernels import select_primitives
from xpcluster.preprocessing.magnitude import check_max_abs
from xpcluster.preprocessing.transforms import fit_whitening, normalize_rows


class MetricInputs(NamedTuple):
    """The validated inputs of a distance matrix."""

    context: ArrayContext
    #: One or two finite float matrices, keyed by their names in error messages.
    matrices: dict[str, Array]
    #: An upper bound on the absolute values in `matrices`.
    max_abs: float
    result_dtype: DType
    feature_weights: Array | None
    #: The Minkowski exponent, or the divisor of the Hamming distance.
    p: float
    #: The caller's inverse covariance matrix for the Mahalanobis metric, or None.
    VI: Any
    #: Used only to estimate the covariance for the Mahalanobis metric, if `VI` is None.
    row_weights: Any


def convert_matrices(
    context: ArrayContext, matrices: dict[str, Array], dtype: DType
) -> tuple[dict[str, Array], float]:
    """Return `matrices` as finite, C-ordered arrays of `dtype`, and their maximum magnitude."""
    convert = select_primitives(context).convert_to_c_order
    converted = {name: convert(context, x, dtype) for name, x in matrices.items()}
    return converted, max(check_max_abs(x, name) for name, x in converted.items())


def normalize_inputs(inputs: MetricInputs, *, centered: bool = False) -> MetricInputs:
    """Scale rows to unit length, after subtracting their means if `centered`."""
    context, weights = inputs.context, inputs.feature_weights
    matrices = {
        name: normalize_rows(
            context, x, name, context.widest_float, centered=centered, weights=weights
        )
        for name, x in inputs.matrices.items()
    }
    return inputs._replace(matrices=matrices, max_abs=1, feature_weights=None)


def whiten_inputs(inputs: MetricInputs) -> MetricInputs:
    """Whiten rows with `VI`, or with the covariance of all the matrices together."""
    context, arrays, row_weights = inputs.context, [*inputs.matrices.values()], inputs.row_weights
    if row_weights is not None:
        row_weights = as_weights(row_weights, arrays[0].shape[0], context)[0]
    whitening = fit_whitening(context, context.xp.concat(arrays), inputs.VI, row_weights)
    dtype = context.widest_float
    whitened = {name: whitening.transform(context, x, dtype) for name, x in inputs.matrices.items()}
    matrices, max_abs = convert_matrices(context, whitened, dtype)
    return inputs._replace(matrices=matrices, max_abs=max_abs)


def widen_inputs(inputs: MetricInputs) -> MetricInputs:
    """Convert rows to the widest float dtype."""
    context, dtype = inputs.context, inputs.context.widest_float
    matrices = {name: context.transfer(x, dtype) for name, x in inputs.matrices.items()}
    return inputs._replace(matrices=matrices)


def binarize_inputs(inputs: MetricInputs) -> MetricInputs:
    """Replace nonzero values with 1."""
    xp, dtype = inputs.context.xp, inputs.result_dtype
    matrices = {name: xp.astype(x != 0, dtype) for name, x in inputs.matrices.items()}
    return inputs._replace(matrices=matrices, max_abs=1)


def binarize_feature_weights(inputs: MetricInputs) -> MetricInputs:
    """Replace positive feature weights with 1, as SciPy's Chebyshev distance does."""
    context, weights = inputs.context, inputs.feature_weights
    if weights is None:
        return inputs
    return inputs._replace(feature_weights=context.xp.astype(weights > 0, context.widest_float))


def set_hamming_divisor(inputs: MetricInputs) -> MetricInputs:
    """Set `p`, the divisor of the Hamming distance, to the feature count or total weight."""
    if inputs.feature_weights is None:
        return inputs._replace(p=next(iter(inputs.matrices.values())).shape[1])
    return inputs._replace(p=float(inputs.context.xp.sum(inputs.feature_weights)))
