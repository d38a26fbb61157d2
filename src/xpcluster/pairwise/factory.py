"""Validate the inputs of a distance matrix, and select its `Distances` implementation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.options import check_metric_params
from xpcluster.arrays.validation import as_matrix, check_finite_range, get_result_dtype
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.formulas.metrics import SQEUCLIDEAN
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.callable_metric import CallableDistances
from xpcluster.pairwise.computed import MetricDistances
from xpcluster.pairwise.extreme_range import create_rescaled_minkowski
from xpcluster.pairwise.precomputed import PrecomputedDistances
from xpcluster.pairwise.problem import prepare_problem
from xpcluster.pairwise.sets import build_indicator_matrices, contains_sets
from xpcluster.pairwise.shape_based import compute_shape_distances
from xpcluster.preprocessing.metrics import METRICS, get_pairwise_spec


def prepare_distances(
    X: Any,
    Y: Any,
    metric: Any,
    params: dict[str, Any] | None,
    weights: Any = None,
    *,
    use_widest_float: bool = False,
    names: tuple[str, str] = ("X", "Y"),
) -> Distances:
    """Return the lazy distances between `X` (n, d) and `Y` (m, d), or within `X` if `Y` is None.

    The (n,) row `weights` affect only the covariance of the Mahalanobis metric. With
    `use_widest_float`, the result has the widest float dtype. Errors refer to X and Y by `names`.
    """
    spec = get_pairwise_spec(metric)
    if not callable(metric):
        check_metric_params(metric, params, spec.parameters)
    params = dict(params or {})
    if spec.is_precomputed:
        if Y is not None:
            raise ParameterValueError(
                "Y", "must be None with metric='precomputed', because X holds the distances"
            )
        return PrecomputedDistances(X, use_widest_float=use_widest_float)
    matrices = _validate_matrices({"X": X} if Y is None else {"X": X, "Y": Y}, metric, params)
    X, Y = matrices["X"], matrices.get("Y", matrices["X"])
    matrices, input_context = dict(zip(names, matrices.values(), strict=False)), get_context(X)
    context = input_context if callable(metric) else select_compute_context(input_context)
    dtype = context.xp.result_type(*(get_result_dtype(x, context) for x in matrices.values()))
    dtype = context.widest_float if use_widest_float else dtype
    shape = X.shape[0], Y.shape[0]
    if 0 in shape:
        return Distances(input_context, context, dtype, shape)
    matrices = {name: context.transfer(x) for name, x in matrices.items()}
    distance_function: Callable[..., Any]
    if callable(metric):
        distance_function = partial(metric, **params)
    elif spec.compares_series:
        distance_function = partial(compute_shape_distances, context)
    else:
        problem = prepare_problem(context, matrices, dtype, spec, params, weights)
        if isinstance(problem, DistanceProblem):
            return MetricDistances(input_context, problem, matrices[names[0]])
        distance_function = create_rescaled_minkowski(
            context, problem.p, problem.weights, squared=spec.formula is SQEUCLIDEAN
        )
    float_matrices = [context.transfer(x, dtype) for x in matrices.values()]
    for name, x in zip(matrices, float_matrices, strict=True):
        check_finite_range(x, name)
    return CallableDistances(input_context, context, float_matrices, distance_function)


def create_dataset_distances(dataset: ArrayDataset) -> MetricDistances:
    """Return the lazy (n, n) distances of `dataset` under its metric, up to a constant factor."""
    spec, data = dataset.scaling.geometry.spec, dataset.block.data
    if spec.whitens_rows or spec.has_norm_factors:
        spec = METRICS["euclidean"]
    problem = prepare_problem(dataset.context, {"X": data}, dataset.dtype, spec, {})
    if not isinstance(problem, DistanceProblem):
        # Only rows of weight 0 can exceed the range that is safe from overflow. The dataset clips
        # them to 2**10 times that range (see `get_clip_limit`), so 2**-11 scales them into it.
        problem = prepare_problem(dataset.context, {"X": data * 2.0**-11}, dataset.dtype, spec, {})
    assert isinstance(problem, DistanceProblem)
    return MetricDistances(dataset.scaling.input_context, problem)


def _validate_matrices(
    inputs: dict[str, Any], metric: Any, params: dict[str, Any]
) -> dict[str, Array]:
    """Return `inputs` as 2-D arrays. Collections of sets become indicator matrices."""
    if any(map(contains_sets, inputs.values())):
        if not get_pairwise_spec(metric).accepts_sets:
            raise TypeError(f"rows that are sets need metric='jaccard', got {metric!r}")
        if params.get("w") is not None:
            raise ParameterTypeError(
                "w", "is not supported for sets, which have no columns: pass rows of 0 and 1"
            )
        return dict(zip(inputs, build_indicator_matrices(inputs), strict=True))
    matrices = {name: as_matrix(x, name) for name, x in inputs.items()}
    X, Y = matrices["X"], matrices.get("Y", matrices["X"])
    if get_context(X) != get_context(Y):
        raise TypeError(
            f"X and Y must have the same backend, got {get_context(X)} and {get_context(Y)}: "
            "move one of them with xc.asarray"
        )
    if X.shape[1] != Y.shape[1]:
        raise ValueError(f"X has {X.shape[1]} columns, but Y has {Y.shape[1]}")
    return matrices
