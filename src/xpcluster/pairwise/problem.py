"""Build a `DistanceProblem` from validated matrices, scaled so that no term overflows."""

import math
from typing import Any, NamedTuple

from xpcluster.arrays.context import Array, ArrayContext, DType
from xpcluster.arrays.options import check_non_negative
from xpcluster.arrays.validation import as_numeric_array, check_finite_range
from xpcluster.exceptions import ParameterValueError
from xpcluster.formulas.metrics import JACCARD, MetricFormula
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import DistanceProblem, Operand
from xpcluster.kernels.portable.products import MAX_DIRECT_PAIRWISE_FEATURES, choose_origin
from xpcluster.preprocessing.chunking import map_row_chunks
from xpcluster.preprocessing.magnitude import check_max_abs, choose_safe_scale
from xpcluster.preprocessing.metric_inputs import MetricInputs, convert_matrices, widen_inputs
from xpcluster.preprocessing.metrics import METRICS, MetricSpec

#: If X or Y has at most this many rows, direct differences are faster than a GEMM, which
#: requires centering both matrices.
MAX_ROWS_WITHOUT_GEMM = 6
#: The Minkowski exponents that have a faster formula.
_METRIC_NAMES_BY_P = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


class PerPairScaledNorm(NamedTuple):
    """A p-norm whose powers overflow unless each pair of rows is scaled: see `extreme_range`."""

    p: float
    weights: Array | None


def prepare_problem(
    context: ArrayContext,
    matrices: dict[str, Array],
    result_dtype: DType,
    spec: MetricSpec,
    params: dict[str, Any],
    row_weights: Any = None,
) -> DistanceProblem | PerPairScaledNorm:
    """Return the distance problem of one or two (n, d) `matrices`, keyed by their names.

    Return a `PerPairScaledNorm` instead if no single scale prevents overflow and underflow.
    """
    n_features = next(iter(matrices.values())).shape[1]
    feature_weights = _check_feature_weights(context, params.get("w"), n_features)
    p = params.get("p", 2)
    if "p" in spec.parameters and (p == math.inf or _check_p(p) in _METRIC_NAMES_BY_P):
        spec = METRICS[_METRIC_NAMES_BY_P[p]]
    formula = spec.formula
    if spec.boolean_formula and all(x.dtype == context.xp.bool for x in matrices.values()):
        formula = spec.boolean_formula
    assert formula is not None
    matrices, max_abs = convert_matrices(context, matrices, result_dtype)
    inputs = MetricInputs(
        context, matrices, max_abs, result_dtype, feature_weights, p, params.get("VI"), row_weights
    )
    if spec.is_p_norm and _needs_per_pair_scaling(inputs):
        return PerPairScaledNorm(float(p), feature_weights)
    if spec.transform:
        inputs = spec.transform(inputs)
    feature_weights, p = inputs.feature_weights, float(inputs.p)
    # Use the widest dtype if feature weights would add rounding error to the terms, or if the
    # terms could overflow or underflow in `result_dtype`.
    if feature_weights is not None or choose_safe_scale(context, result_dtype, inputs.max_abs) != 1:
        inputs = widen_inputs(inputs)
    scale = 1.0 if spec.requires_unscaled_rows else _choose_scale(inputs, formula)
    scaled_matrices = [
        context.make_contiguous(x if scale == 1 else x * scale) for x in inputs.matrices.values()
    ]
    operands = [
        Operand(x, _compute_set_sizes(context, x, formula, feature_weights))
        for x in scaled_matrices
    ]
    x, y = operands[0], operands[-1]
    return DistanceProblem(
        x, y, formula, feature_weights, p, 1 / scale, result_dtype, context, spec.supports_kdtree
    )


def prepare_gemm(problem: DistanceProblem) -> DistanceProblem:
    """Add centered rows and their squared norms to the operands, if a GEMM is faster."""
    context, xp, dtype = problem.context, problem.context.xp, problem.dtype
    n_rows, n_features = problem.x.data.shape
    if (
        not problem.is_sum_of_squares
        or n_features <= MAX_DIRECT_PAIRWISE_FEATURES
        or min(n_rows, problem.y.data.shape[0]) <= MAX_ROWS_WITHOUT_GEMM
    ):
        return problem
    origin = choose_origin(context, problem.y.data)

    def center_operand(operand: Operand) -> Operand:
        centered = map_row_chunks(context, operand.data, lambda rows: rows - origin, dtype)
        chunk_squared_norms = select_primitives(context).map_slices(
            lambda chunk: xp.sum(xp.square(centered[chunk, :]), axis=1),
            list(context.split_rows(centered.shape[0], 2 * n_features)),
        )
        return operand._replace(centered=centered, squared_norms=xp.concat(chunk_squared_norms))

    # If the GEMM's dtype is narrower than the data's, use it only if the data needs no scaling.
    if problem.x.data.dtype != dtype:
        max_abs = max(check_max_abs(operand.data, "X") for operand in (problem.x, problem.y))
        if problem.inverse_scale != 1 or choose_safe_scale(context, dtype, max_abs) != 1:
            return problem
    x = center_operand(problem.x)
    return problem._replace(x=x, y=x if problem.y is problem.x else center_operand(problem.y))


def _needs_per_pair_scaling(inputs: MetricInputs) -> bool:
    context, weights, p = inputs.context, inputs.feature_weights, inputs.p
    min_p, max_p = (1, 4) if context.widest_float == context.xp.float32 else (0.25, 16)
    has_extreme_weights = (
        weights is not None and not 2**-20 < float(context.xp.sum(weights)) < 2**20
    )
    return (
        not min_p <= p <= max_p
        or choose_safe_scale(context, context.widest_float, inputs.max_abs) < 1
        or (has_extreme_weights and p != 2)
    )


def _choose_scale(inputs: MetricInputs, formula: MetricFormula) -> float:
    dtype = next(iter(inputs.matrices.values())).dtype
    if not formula.uses_power:
        return choose_safe_scale(inputs.context, dtype, inputs.max_abs)
    # Scale ``max_abs ** p`` to near the dtype's maximum, so that small terms do not underflow.
    max_log2 = 96 if dtype == inputs.context.xp.float32 else 960
    log2_scale = int(max_log2 / max(inputs.p, 2)) - 1 - math.frexp(inputs.max_abs)[1]
    return 2.0 ** min(log2_scale, max_log2)


def _compute_set_sizes(
    context: ArrayContext, x: Array, formula: MetricFormula, weights: Array | None
) -> Array:
    if formula is not JACCARD:
        return context.xp.zeros(x.shape[0], dtype=x.dtype, device=context.device)
    return context.xp.sum(x if weights is None else x * weights, axis=1)


def _check_p(p: Any) -> float:
    if not check_non_negative("p", p):
        raise ParameterValueError("p", f"must be above 0, got {p}")
    return float(p)


def _check_feature_weights(context: ArrayContext, w: Any, n_features: int) -> Array | None:
    if w is None:
        return None
    w = context.make_contiguous(as_numeric_array(w, "w"), context.widest_float)
    if tuple(w.shape) != (n_features,):
        raise ParameterValueError(
            "w", f"must have shape ({n_features},), one per column, not {tuple(w.shape)}"
        )
    min_weight, max_weight = check_finite_range(w, "w")
    if min_weight < 0:
        column = int(context.xp.nonzero(w < 0)[0][0])
        raise ParameterValueError("w", "has a negative value", column=column)
    if not max_weight:
        raise ParameterValueError("w", "is all zeros: at least one column must have a weight")
    return w
