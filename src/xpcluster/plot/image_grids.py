"""Image grids for rows that are flattened images, such as handwritten digits."""

import math
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from xpcluster.arrays.context import Array, to_numpy
from xpcluster.arrays.options import check_count
from xpcluster.arrays.validation import as_matrix
from xpcluster.exceptions import ParameterValueError
from xpcluster.plot.inputs import get_centers, prepare_rows_and_labels
from xpcluster.preprocessing.moments import compute_cluster_means

_MAX_GRID_COLUMNS = 10


def center_images(fit: Any, shape: tuple[int, ...] | None = None) -> Figure:
    """Draw each center as an image.

    Parameters
    ----------
    fit : a fit, or array_like of shape (k, d)
        The source of the centers.
    shape : tuple, optional
        The image shape, (H, W) or (H, W, 3). The default is a square.

    Examples
    --------
    >>> len(xc.plot.center_images(np.eye(3, 16)).axes)
    3
    """
    centers = get_centers(fit)
    images = _convert_to_images(
        to_numpy(as_matrix(fit, "centers")) if centers is None else centers, shape
    )
    n_columns = min(len(images), _MAX_GRID_COLUMNS)
    figure = _create_grid(-(-len(images) // n_columns), n_columns, 1.4)
    for label, ax in enumerate(figure.axes):
        if label < len(images):
            ax.imshow(images[label], cmap="gray_r", vmin=0, vmax=1)
            ax.set_title(f"Cluster {label}", fontsize=10)
        else:
            ax.set_axis_off()
    return figure


def member_images(
    X: Any, labels: Any, shape: tuple[int, ...] | None = None, *, count: int = 10
) -> Figure:
    """Draw a row of member images for each cluster, by increasing distance from its mean.

    Parameters
    ----------
    X : array_like of shape (n, d)
    labels : array_like of shape (n,), or a fit
    shape : tuple, optional
        The image shape, (H, W) or (H, W, 3). The default is a square.
    count : int
        The number of members to show per cluster, at evenly spaced distance quantiles.

    Examples
    --------
    >>> len(xc.plot.member_images(np.eye(4), [0, 0, 1, 1], count=2).axes)
    4
    """
    rows, row_labels = prepare_rows_and_labels(X, labels)
    images, means = _convert_to_images(rows, shape), compute_cluster_means(rows, row_labels)
    figure = _create_grid(len(means), check_count("count", count), 0.7)
    for label, cluster_axes in enumerate(np.array(figure.axes, object).reshape(-1, count)):
        (member_indices,) = np.nonzero(row_labels == label)
        member_indices = member_indices[
            np.square(rows[member_indices] - means[label]).sum(axis=1).argsort(kind="stable")
        ]
        shown_ranks = (
            np.linspace(0, len(member_indices) - 1, min(count, len(member_indices)))
            .round()
            .astype(int)
        )
        for ax, member_index in zip(cluster_axes, member_indices[shown_ranks], strict=False):
            ax.imshow(images[member_index], cmap="gray_r", vmin=0, vmax=1)
        for ax in cluster_axes[len(shown_ranks) :]:
            ax.set_frame_on(False)
        cluster_axes[0].set_ylabel(
            f"{label} ({len(member_indices):,})", rotation=0, ha="right", va="center"
        )
    figure.suptitle("From the most typical to the least", fontsize=10)
    return figure


def _convert_to_images(rows: Array, shape: tuple[int, ...] | None) -> Array:
    """Return `rows` with shape (n, *shape), scaled to [0, 1] by their common range."""
    n_features = rows.shape[1]
    shape = (math.isqrt(n_features),) * 2 if shape is None else tuple(shape)
    if math.prod(shape) != n_features or len(shape) < 2 or shape[2:] not in ((), (3,)):
        raise ParameterValueError(
            "shape", f"must be (H, W) or (H, W, 3) with {n_features} elements, got {shape}"
        )
    min_value, max_value = float(rows.min()), float(rows.max())
    return ((rows - min_value) / (max_value - min_value or 1)).reshape(-1, *shape)


def _create_grid(n_rows: int, n_columns: int, cell_inches: float) -> Figure:
    figsize = max(n_columns * cell_inches, 2.4) + 0.6, n_rows * cell_inches + 0.4
    figure = pyplot.figure(figsize=figsize, layout="constrained")
    figure.subplots(n_rows, n_columns, subplot_kw={"xticks": [], "yticks": []})
    return figure
