"""Scatter plots of rows, colored by cluster."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D

from xpcluster.arrays.context import Array, to_numpy
from xpcluster.arrays.validation import as_matrix
from xpcluster.exceptions import ParameterValueError
from xpcluster.extras import require_extra
from xpcluster.plot.colors import NEUTRAL_COLOR, cluster_colors, get_cluster_marker
from xpcluster.plot.fonts import FontFallback
from xpcluster.plot.inputs import (
    check_names,
    get_centers,
    get_or_create_axes,
    prepare_rows_and_labels,
    resolve_column_names,
    resolve_row_names,
)
from xpcluster.preprocessing.moments import compute_cluster_means

_MAX_MARKERS, _MAX_ANNOTATIONS, _MAX_LEGEND_ENTRIES = 30_000, 300, 21
_N_BINS_PER_AXIS = 600
_CENTER_MARKER_RADIUS = 6  # In typographic points


def clusters(
    X: Any,
    labels: Any,
    *,
    centers: Any = None,
    names: Iterable[Any] | None = None,
    columns: Iterable[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a scatter plot of the rows, with star markers at the centers.

    Parameters
    ----------
    X : array_like of shape (n, d)
        If d > 2, the rows are projected onto their first two principal components. Above 30,000
        rows they are binned: each bin has the color of its most frequent cluster, and its opacity
        increases with its row count.
    labels : array_like of shape (n,), or a fit
    centers : array_like of shape (k, d), optional
        The default is the centers of the fit, or else the cluster means.
    names, columns : iterable, optional
        The row and feature names. The default is those of `X`, if it is a table. With up to 300
        rows, the points are annotated, the most isolated first; a name that would overlap another
        is omitted.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> X = [[0, 0], [0, 1], [5, 5]]
    >>> xc.plot.clusters(X, xc.kmeans(X, 2), columns=["x", "y"]).get_xlabel()
    'x'
    """
    names, columns = resolve_row_names(X, names), resolve_column_names(X, columns)
    rows, row_labels = prepare_rows_and_labels(X, labels)
    centers = get_centers(labels) if centers is None else to_numpy(as_matrix(centers, "centers"))
    centers = compute_cluster_means(rows, row_labels) if centers is None else centers
    if centers.shape[1] != rows.shape[1]:
        raise ParameterValueError(
            "centers", f"must have as many columns as X, {rows.shape[1]}, got {centers.shape[1]}"
        )
    row_names = check_names(names, len(rows), "names") if len(rows) <= _MAX_ANNOTATIONS else None
    column_names = check_names(columns, rows.shape[1], "columns") or [
        f"Feature {i}" for i in range(rows.shape[1])
    ]
    points, centers, axis_labels = _project_to_2d(rows, row_labels, centers, column_names)
    fonts = FontFallback([*axis_labels, *(row_names or ())])

    height_inches = 6.0 if not row_names else float(np.clip(0.85 * len(row_names) ** 0.5, 6, 13))
    ax = get_or_create_axes(ax, (1.35 * height_inches, height_inches))
    (_draw_markers if len(rows) <= _MAX_MARKERS else _draw_density_image)(ax, points, row_labels)
    colors = cluster_colors(np.arange(len(centers)))
    ax.scatter(
        centers[:, 0],
        centers[:, 1],
        s=260,
        marker="*",
        c=colors,
        edgecolors="black",
        linewidths=0.9,
        zorder=3,
    )
    ax.set_xlabel(fonts.sanitize_text(axis_labels[0]), **fonts.text_properties)
    ax.set_ylabel(fonts.sanitize_text(axis_labels[1]), **fonts.text_properties)
    ax.spines[["top", "right"]].set_visible(False)
    if rows.shape[1] == 1:
        ax.set_yticks(np.unique(row_labels))
    _add_legend(ax, row_labels)
    if row_names:
        _annotate_points(
            ax, points, centers, [fonts.sanitize_text(name) for name in row_names], fonts
        )
    return ax


def _project_to_2d(
    rows: Array, labels: Array, centers: Array, column_names: list[str]
) -> tuple[Array, Array, list[str]]:
    """Return the rows as shape (n, 2), the centers as shape (k, 2), and the two axis labels."""
    if rows.shape[1] == 1:
        axis_labels = [*column_names, "Cluster"]
        return np.c_[rows, labels], np.c_[centers, np.arange(len(centers))], axis_labels
    if rows.shape[1] == 2:
        return rows, centers, column_names
    mean = rows.mean(axis=0, dtype=np.float64)
    centered = rows - mean
    has_more_features_than_rows = rows.shape[1] > len(rows)
    _, singular_values, components = np.linalg.svd(
        centered if has_more_features_than_rows else centered.T @ centered, full_matrices=False
    )
    # Append a zero component, because the SVD of a single row has only one component.
    variances = np.r_[singular_values ** (1 + has_more_features_than_rows), 0]
    components = np.vstack([components, 0 * components[:1]])[:2]
    components *= np.where(components.sum(axis=1, keepdims=True) < 0, -1, 1)
    variance_ratios = variances / (variances.sum() or 1)
    axis_labels = [
        f"Principal component {i + 1} ({variance_ratios[i]:.0%} of the variance)" for i in range(2)
    ]
    return centered @ components.T, (centers - mean) @ components.T, axis_labels


def _draw_markers(ax: Axes, points: Array, labels: Array) -> None:
    marker_size = float(np.clip(12_000 / len(points), 2, 30))
    markers = np.array([get_cluster_marker(label) for label in labels.tolist()])
    for marker in np.unique(markers).tolist():
        has_marker = markers == marker
        ax.scatter(
            points[has_marker, 0],
            points[has_marker, 1],
            s=marker_size,
            c=cluster_colors(labels[has_marker]),
            marker=marker,
            linewidths=0,
        )


def _draw_density_image(ax: Axes, points: Array, labels: Array) -> None:
    minima, maxima = points.min(axis=0), points.max(axis=0)
    ranges = np.where(maxima > minima, maxima - minima, 1)
    x_bins, y_bins = (
        ((points - minima) / ranges * (_N_BINS_PER_AXIS - 1)).round().astype(np.int64).T
    )
    # `n_labels` includes the noise label, -1.
    bin_indices, n_labels = y_bins * _N_BINS_PER_AXIS + x_bins, labels.max() + 2
    bin_label_keys, counts = np.unique(
        bin_indices * n_labels + np.maximum(labels, -1) + 1, return_counts=True
    )
    # Sort by count, so that a bin's most frequent label is written last.
    bin_label_keys = bin_label_keys[counts.argsort(kind="stable")]
    colors = to_rgba_array(cluster_colors(np.arange(-1, n_labels - 1)))
    pixels = np.zeros((_N_BINS_PER_AXIS**2, 4))
    pixels[bin_label_keys // n_labels] = colors[bin_label_keys % n_labels]
    log_counts = np.log1p(np.bincount(bin_indices, minlength=_N_BINS_PER_AXIS**2))
    pixels[:, 3] *= 0.45 + 0.55 * log_counts / log_counts.max()
    extent = minima[0], minima[0] + ranges[0], minima[1], minima[1] + ranges[1]
    image = pixels.reshape(_N_BINS_PER_AXIS, _N_BINS_PER_AXIS, 4)
    ax.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="nearest")


def _add_legend(ax: Axes, labels: Array) -> None:
    unique_labels, counts = np.unique(np.maximum(labels, -1), return_counts=True)
    if len(unique_labels) > _MAX_LEGEND_ENTRIES:
        return
    handles = [
        Line2D(
            [],
            [],
            linestyle="",
            marker=get_cluster_marker(label),
            color=color,
            label=f"{'none' if label < 0 else label} ({count:,})",
        )
        for label, count, color in zip(
            unique_labels.tolist(), counts, cluster_colors(unique_labels), strict=True
        )
    ]
    ax.legend(
        handles=handles,
        title="Cluster (rows)",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
    )


def _annotate_points(
    ax: Axes, points: Array, centers: Array, names: list[str], fonts: FontFallback
) -> None:
    with require_extra("plot"):
        import textalloc
    ax.margins(0.08)
    ax.figure.draw_without_rendering()  # type: ignore[union-attr]
    display_points = ax.transData.transform(points)
    sorted_distances = np.sort(
        np.linalg.norm(display_points[:, None] - display_points, axis=2), axis=1
    )
    isolation_order = (-sorted_distances[:, : min(6, len(points))].sum(axis=1)).argsort(
        kind="stable"
    )
    # textalloc keeps text away from points, so represent each center marker by 3 x 3 points.
    marker_offsets = (
        np.mgrid[-1:2, -1:2].reshape(2, -1).T * _CENTER_MARKER_RADIUS * ax.figure.dpi / 72
    )
    display_centers = ax.transData.transform(centers[np.isfinite(centers[:, 0])])
    center_obstacles = (display_centers[:, None] + marker_offsets).reshape(-1, 2)
    obstacles = np.vstack([points, ax.transData.inverted().transform(center_obstacles)])
    *_, annotations, _ = textalloc.allocate(
        ax,
        *points[isolation_order].T,
        [names[i] or " " for i in isolation_order],
        x_scatter=obstacles[:, 0],
        y_scatter=obstacles[:, 1],
        textsize=8 if len(names) > 40 else 9,
        margin=0.002,
        min_distance=0.005,
        max_distance=0.08,
        linecolor="0.7",
        linewidth=0.5,
        draw_all=False,
        **fonts.text_properties,
    )
    if n_omitted := len(names) - sum(annotation is not None for annotation in annotations):
        title = f"{n_omitted} names omitted to avoid overlap"
        ax.set_title(title, loc="right", fontsize=8, color=NEUTRAL_COLOR)
