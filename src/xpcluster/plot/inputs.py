"""Validation of the plot functions' arguments, and their conversion to NumPy."""

import sys
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from xpcluster.arrays.context import Array, to_numpy
from xpcluster.arrays.validation import as_matrix, as_numeric_array, check_finite_range
from xpcluster.exceptions import ParameterValueError

# These types are structural, so that objects from scikit-learn and pandas match without an import.


@runtime_checkable
class _FitWithLabels(Protocol):
    labels: Array


@runtime_checkable
class _FitWithCenters(Protocol):
    centers: Array


@runtime_checkable
class _EstimatorWithLabels(Protocol):
    labels_: Array


@runtime_checkable
class _EstimatorWithCenters(Protocol):
    cluster_centers_: Array


@runtime_checkable
class _MixtureEstimator(Protocol):
    means_: Array

    def predict(self, X: Any) -> Array: ...


@runtime_checkable
class _TableWithColumns(Protocol):
    columns: Iterable[Any]


def prepare_rows_and_labels(X: Any, labels: Any) -> tuple[Array, Array]:
    """Return `X` as floats of shape (n, d), and `labels` as int64 of shape (n,), on the host.

    `labels` may be an array, a fit or a fitted estimator.
    """
    rows = to_numpy(as_matrix(X, "X"))
    rows = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
    check_finite_range(rows, "X")
    if isinstance(labels, _MixtureEstimator):  # A mixture estimator has no `labels_`.
        labels = labels.predict(X)
    elif isinstance(labels, _FitWithLabels):
        labels = labels.labels
    elif isinstance(labels, _EstimatorWithLabels):
        labels = labels.labels_
    labels = to_numpy(as_numeric_array(labels, "labels"))
    if labels.shape != (len(rows),) or not len(rows):
        raise ParameterValueError(
            "labels", f"must have shape ({len(rows)},), one per row of X, got {labels.shape}"
        )
    label_limit = max(len(rows), 2**10)
    if (is_invalid := (labels != labels.astype(np.int64)) | (labels >= label_limit)).any():
        raise ParameterValueError(
            "labels",
            f"must be integer cluster indices below {label_limit}, got {labels[is_invalid][0]}",
        )
    return rows, labels.astype(np.int64)


def get_centers(fit: Any) -> Array | None:
    """Return the centers, of shape (k, d), of a fit or a fitted estimator; otherwise None."""
    if isinstance(fit, _FitWithCenters):
        centers = fit.centers
    elif isinstance(fit, _EstimatorWithCenters):
        centers = fit.cluster_centers_
    else:
        centers = fit.means_ if isinstance(fit, _MixtureEstimator) else None
    return None if centers is None else to_numpy(centers)


def resolve_row_names(X: Any, names: Iterable[Any] | None) -> Iterable[Any] | None:
    """Return `names`, or by default the row names of `X` if it is a `Table` with a name column."""
    # The table module needs pandas. If it has not been imported, `X` cannot be a Table.
    if names is not None or "xpcluster.table.read" not in sys.modules:
        return names
    from xpcluster.table.read import Table, get_row_names

    return get_row_names(X) if isinstance(X, Table) else None


def resolve_column_names(X: Any, columns: Iterable[Any] | None) -> Iterable[Any] | None:
    """Return `columns`, or by default the column names of `X` if it is a table or a data frame."""
    return X.columns if columns is None and isinstance(X, _TableWithColumns) else columns


def check_names(names: Iterable[Any] | None, n_expected: int, parameter: str) -> list[str] | None:
    """Return `names` as a list of `n_expected` strings, or None if it is None."""
    strings = None if names is None else [str(name) for name in names]
    if strings is not None and len(strings) != n_expected:
        raise ParameterValueError(parameter, f"must have {n_expected} entries, got {len(strings)}")
    return strings


def get_or_create_axes(ax: Axes | None, figsize: tuple[float, float]) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure of `figsize` inches."""
    return ax or pyplot.figure(figsize=figsize, layout="constrained").add_subplot()
