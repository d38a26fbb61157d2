"""Create a dataset from the arguments of a public function."""

from typing import Any

import numpy as np

from xpcluster.arrays.context import HOST, Array, get_context, to_numpy
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.lazy import is_lazy, needs_blockwise
from xpcluster.arrays.validation import (
    as_matrix,
    as_weights,
    check_columns,
    check_finite_range,
    get_result_dtype,
)
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.conversion import build_dataset, convert_for_kernels, validate_rows
from xpcluster.exceptions import ParameterValueError
from xpcluster.preprocessing.geometry import EUCLIDEAN, Geometry, create_mahalanobis_geometry
from xpcluster.preprocessing.magnitude import check_max_abs
from xpcluster.preprocessing.metrics import METRICS
from xpcluster.preprocessing.transforms import fit_whitening


def create_fit_dataset(X: Any, weights: Any, metric: str, metric_params: Any) -> Dataset:
    """Return the dataset to cluster under a validated `metric`. A `Dataset` is returned as is."""
    if isinstance(X, Dataset):
        return X
    spec = METRICS[metric]
    if is_lazy(X) or (
        spec.supports_dask and needs_blockwise(X, is_transformed=spec.transforms_rows)
    ):
        from xpcluster.blockwise.collection import split_row_blocks
        from xpcluster.dataset.dask_factory import prepare_dask_dataset

        return prepare_dask_dataset(split_row_blocks(X, weights), metric, metric_params)
    return create_in_memory_fit_dataset(X, weights, metric, metric_params)


def create_in_memory_fit_dataset(
    X: Any, weights: Any, metric: str, metric_params: Any
) -> ArrayDataset:
    """Return the dataset of `create_fit_dataset`, for callers that need all rows in one array."""
    if not METRICS[metric].whitens_rows:
        return prepare_dataset(X, weights, geometry=Geometry(metric))
    X = as_matrix(X, "X")
    context = select_compute_context(get_context(X))
    if not X.shape[0]:
        raise ParameterValueError("X", "has no rows")
    data = context.transfer(convert_for_kernels(X, context), get_result_dtype(X, context))
    check_finite_range(data, "X")
    row_weights = None if weights is None else as_weights(weights, X.shape[0], context)[0]
    whitening = fit_whitening(context, data, (metric_params or {}).get("VI"), row_weights)
    return prepare_dataset(X, weights, geometry=create_mahalanobis_geometry(whitening))


def prepare_dataset(
    X: Any,
    weights: Any = None,
    *,
    centers: Array = None,
    geometry: Geometry = EUCLIDEAN,
    name: str = "X",
    allow_fortran_order: bool = False,
) -> ArrayDataset:
    """Validate and scale (n, d) rows. If `centers` are given, they determine the scale.

    With `allow_fortran_order`, a column-major `X` is not copied, and the returned dataset supports
    only `predict_labels`.
    """
    X = as_matrix(X, name)
    input_context = get_context(X)
    context = select_compute_context(input_context)
    result_dtype, centers_max_abs = get_result_dtype(X, context), 0.0
    if centers is not None:
        check_columns(X, name, centers)
        if input_context.widest_float != input_context.xp.float32:
            result_dtype = context.xp.result_type(result_dtype, get_result_dtype(centers, context))
        centers = geometry.transform(
            HOST, HOST.transfer(centers, np.float64), "centers", np.float64
        )
        centers_max_abs = check_max_abs(centers, "centers")
    data, weights, value_range = validate_rows(
        X, weights, geometry, result_dtype, name, allow_fortran_order=allow_fortran_order
    )
    if centers_max_abs:
        value_range = value_range._replace(max_abs_for_scaling=centers_max_abs)
    return build_dataset(value_range, data, weights, input_context, result_dtype, geometry)


def create_query_dataset(
    Y: Any,
    centers: Array,
    geometry: Geometry,
    weights: Any = None,
    *,
    allow_fortran_order: bool = False,
) -> tuple[ArrayDataset, Array]:
    """Return a dataset of new rows `Y`, and a fit's (k, d) `centers` in the dataset's units."""
    centers = to_numpy(centers)
    dataset = prepare_dataset(
        Y,
        weights,
        centers=centers,
        geometry=geometry,
        name="Y",
        allow_fortran_order=allow_fortran_order,
    )
    return dataset, dataset.transform_centers(centers)
