"""Base classes for the results of center-based methods."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from xpcluster.algorithms.distances import compute_distance_matrix
from xpcluster.arrays.context import Array, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.lazy import needs_blockwise
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_matrix, check_columns
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.factory import create_query_dataset
from xpcluster.pairwise.factory import prepare_distances
from xpcluster.picklable import Picklable
from xpcluster.preprocessing.geometry import EUCLIDEAN, Geometry

Method = TypeVar("Method", bound=Callable[..., Any])


def map_over_blocks(method: Method) -> Method:
    """Decorate ``method(fit, Y) -> array`` to map over the row blocks of a chunked `Y`.

    The result is lazy for a Dask array.
    """

    @wraps(method)
    def call_method(self: "Fit", Y: Any) -> Array:
        if not needs_blockwise(Y):
            return method(self, Y)
        from xpcluster.blockwise import queries

        bound_method = _bind_for_dask_tasks(method, self)
        return queries.map_row_blocks(lambda block: [bound_method(block)], Y, "Y")[0]

    return cast(Method, call_method)


def sum_over_blocks(method: Method) -> Method:
    """Decorate ``method(fit, Y, weights) -> float`` to sum over the row blocks of a chunked `Y`."""

    @wraps(method)
    def call_method(self: "Fit", Y: Any, weights: Any = None) -> Any:
        if not needs_blockwise(Y):
            return method(self, Y, weights)
        from xpcluster.blockwise import queries

        return queries.sum_row_blocks(_bind_for_dask_tasks(method, self), Y, weights, "Y")

    return cast(Method, call_method)


def _bind_for_dask_tasks(method: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
    """Bind `method` to a copy of `fit` that is cheap to serialize: no labels, and host centers."""
    return partial(method, replace(fit, labels=None, centers=to_numpy(fit.centers)))


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Picklable):
    """The fields that the results of all methods with k centers share."""

    labels: Array
    centers: Array
    converged: bool
    history: tuple[float, ...]

    @property
    def n_iter(self) -> int:
        """The number of iterations in the final run over all rows."""
        return len(self.history)

    def _format_repr(self, extra_fields: str) -> str:
        k, n_features = self.centers.shape
        return (
            f"{type(self).__name__}(k={k}, rows={self.labels.shape[0]}, features={n_features}, "
            f"{extra_fields}, n_iter={self.n_iter}, converged={self.converged})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class CenterFit(Fit):
    """A fit that assigns each row to its nearest center."""

    _geometry: Geometry

    @property
    def metric(self) -> str:
        return self._geometry.metric

    @map_over_blocks
    @release_memory_on_error
    def predict(self, Y: Any) -> Array:
        """Return the index of the nearest center for each row of `Y`, in the array type of `Y`."""
        with use_compute_context(Y):
            dataset, centers = create_query_dataset(
                Y, self.centers, self._geometry, allow_fortran_order=True
            )
            return dataset.predict_labels(centers) if dataset.n_rows else dataset.export_labels([])

    @map_over_blocks
    @release_memory_on_error
    def distances(self, Y: Any) -> Array:
        """Return the (n, k) unsquared distances from `Y` to the centers, under the fit's metric."""
        geometry = self._geometry
        with use_compute_context(Y):
            if geometry.norm_factors is None and geometry.whitening is None:
                Y = as_matrix(Y, "Y")
                check_columns(Y, "Y", self.centers)
                centers, parameter_names = get_context(Y).transfer(self.centers), ("Y", "centers")
                return compute_distance_matrix(
                    prepare_distances(Y, centers, geometry.metric, None, names=parameter_names)
                )
            dataset, centers = create_query_dataset(Y, self.centers, geometry)
            if not dataset.n_rows:
                return dataset.scaling.export_floats(np.empty((0, centers.shape[0])))
            return dataset.scaling.export_floats(
                dataset.xp.sqrt(dataset.compute_distances(centers)) / dataset.scaling.scale
            )

    @sum_over_blocks
    @release_memory_on_error
    def objective_on(self, Y: Any, weights: Any = None) -> float:
        """Return the objective that the fit minimized, evaluated on the rows of `Y`."""
        with use_compute_context(Y):
            dataset, centers = create_query_dataset(Y, self.centers, self._geometry, weights)
            return self._compute_objective(dataset, centers) if dataset.n_rows else 0.0

    def _compute_objective(self, dataset: ArrayDataset, centers: Array) -> float:
        return dataset.compute_objective(dataset.find_nearest(centers)[1])


def get_geometry(fit: Fit) -> Geometry:
    """Return the geometry of `fit`, or `EUCLIDEAN` if its method has no metric parameter."""
    return fit._geometry if isinstance(fit, CenterFit) else EUCLIDEAN  # noqa: SLF001
