"""Dendrograms and clustered heatmaps."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from xpcluster.algorithms.hierarchy import Tree, linkage
from xpcluster.arrays.context import Array, to_numpy
from xpcluster.arrays.options import check_count
from xpcluster.arrays.validation import as_matrix, check_finite_range
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.plot.colors import NEUTRAL_COLOR, cluster_colors
from xpcluster.plot.dendrogram_layout import DendrogramLayout, compute_dendrogram_layout
from xpcluster.plot.fonts import FontFallback
from xpcluster.plot.inputs import (
    check_names,
    get_or_create_axes,
    resolve_column_names,
    resolve_row_names,
)

_INCHES_PER_LEAF = 0.19
_MAX_NAMED_LEAVES, _MAX_UNTRUNCATED_LEAVES = 300, 2000
#: The default leaf count of a truncated tree, and the maximum for labeling leaves by row index.
_N_LEAVES_AFTER_TRUNCATION = 40


def dendrogram(
    tree: Tree,
    k: int | None = None,
    *,
    height: float | None = None,
    names: Iterable[Any] | None = None,
    max_leaves: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a horizontal dendrogram, with the leaves on the left.

    Parameters
    ----------
    tree : Tree
    k, height : optional
        Color the branches by the labels of ``tree.cut``, and draw a line at the cut.
    names : iterable, optional
        The name of each row. The default is its index. Leaf labels are omitted above 300 leaves,
        or above 40 leaves if `names` is None.
    max_leaves : int, optional
        Truncate the tree to this number of leaves by drawing only the last merges. By default, a
        tree of more than 2,000 rows is truncated to 40 leaves.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure whose height depends on the number of leaves.

    Examples
    --------
    >>> ax = xc.plot.dendrogram(xc.linkage([[0], [9], [1]]), 2, names="abc")
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['b', 'a', 'c']
    """
    n_rows = _count_leaves(tree, "tree")
    row_names = check_names(names, n_rows, "names")
    is_cut = k is not None or height is not None
    n_clusters = int(to_numpy(tree.cut(k, height=height)).max()) + 1 if is_cut else 1
    if max_leaves is None:
        max_leaves = (
            n_rows
            if n_rows <= _MAX_UNTRUNCATED_LEAVES
            else max(_N_LEAVES_AFTER_TRUNCATION, n_clusters)
        )
    if check_count("max_leaves", max_leaves) < n_clusters:
        raise ParameterValueError(
            "max_leaves",
            f"must be at least the number of clusters in the cut, {n_clusters}, got {max_leaves}",
        )
    layout = compute_dendrogram_layout(tree, k, height, min(max_leaves, n_rows))
    figsize = (
        7 + _compute_label_margin_inches(row_names),
        _compute_leaf_axis_inches(len(layout.leaf_row_indices), row_names) + 1,
    )
    ax = get_or_create_axes(ax, figsize)
    _draw_branches(ax, layout, is_horizontal=True)
    _set_leaf_ticks((ax.yaxis, layout, row_names))
    if layout.cut_height is not None:
        ax.axvline(layout.cut_height, color=NEUTRAL_COLOR, linestyle="--", linewidth=1)
    ax.set_xlabel(f"Height ({tree.method} linkage)")
    ax.spines[["top", "right", "left"]].set_visible(False)
    return ax


def heatmap(
    X: Any,
    k: int | None = None,
    *,
    method: str = "ward",
    metric: Any = "euclidean",
    row_tree: Tree | None = None,
    column_tree: Tree | None = None,
    names: Iterable[Any] | None = None,
    columns: Iterable[Any] | None = None,
) -> Figure:
    """Draw a heatmap of `X`, with the rows and the columns ordered by their dendrograms.

    Parameters
    ----------
    X : array_like of shape (n, d)
        If it has both negative and positive values, the color map diverges from 0.
    k : int, optional
        Color the row dendrogram by the labels of ``row_tree.cut(k)``.
    method, metric
        Passed to `linkage` to compute the default `row_tree` and `column_tree`.
    row_tree, column_tree : Tree, optional
    names, columns : iterable, optional
        The row and column names. An axis is labeled if it has at most 300 names.

    Examples
    --------
    >>> figure = xc.plot.heatmap([[0, 1], [9, 9], [1, 1]])
    >>> figure.axes[0].images[0].get_array().tolist()
    [[9.0, 9.0], [0.0, 1.0], [1.0, 1.0]]
    """
    names, columns = resolve_row_names(X, names), resolve_column_names(X, columns)
    X = as_matrix(X, "X")
    values = to_numpy(X).astype(np.float64)
    (n_rows, n_columns), (min_value, max_value) = values.shape, check_finite_range(values, "X")
    row_names = check_names(names, n_rows, "names")
    column_names = check_names(columns, n_columns, "columns")
    if row_tree is None:
        row_tree = linkage(X, method, metric=metric)
    if column_tree is None:
        try:
            column_tree = linkage(X.T, method, metric=metric)
        except ValueError as error:
            raise ValueError(
                f"cannot cluster the columns of X, the rows of X.T: {error}"
            ) from error
    for parameter_name, tree, n_expected in (
        ("row_tree", row_tree, n_rows),
        ("column_tree", column_tree, n_columns),
    ):
        if (n_leaves := _count_leaves(tree, parameter_name)) != n_expected:
            raise ParameterValueError(
                parameter_name, f"must have {n_expected} leaves, got {n_leaves}"
            )
    row_layout = compute_dendrogram_layout(row_tree, k, None, n_rows)
    column_layout = compute_dendrogram_layout(column_tree, None, None, n_columns)

    width_inches = max(_compute_leaf_axis_inches(n_columns, column_names), 3)
    height_inches = _compute_leaf_axis_inches(n_rows, row_names)
    figsize = (
        width_inches + 2.6 + _compute_label_margin_inches(row_names),
        height_inches + 1.4 + _compute_label_margin_inches(column_names),
    )
    figure = pyplot.figure(figsize=figsize, layout="constrained")
    grid = figure.add_gridspec(
        2, 2, width_ratios=(1.5, width_inches), height_ratios=(1, height_inches)
    )
    heatmap_ax, row_tree_ax, column_tree_ax, colorbar_ax = (
        figure.add_subplot(grid[index]) for index in ((1, 1), (1, 0), (0, 1), (0, 0))
    )
    max_abs = max(-min_value, max_value)
    color_options: dict[str, Any] = (
        {"cmap": "RdBu_r", "vmin": -max_abs, "vmax": max_abs} if min_value < 0 < max_value else {}
    )
    image = heatmap_ax.imshow(
        values[np.ix_(row_layout.leaf_row_indices, column_layout.leaf_row_indices)],
        aspect="auto",
        interpolation="nearest",
        **color_options,
    )
    for boundary in np.flatnonzero(
        np.diff(to_numpy(row_tree.cut(k or 1))[row_layout.leaf_row_indices])
    ):
        heatmap_ax.axhline(boundary + 0.5, color="white", linewidth=1.5)
    heatmap_ax.yaxis.tick_right()
    _set_leaf_ticks(
        (heatmap_ax.yaxis, row_layout, row_names), (heatmap_ax.xaxis, column_layout, column_names)
    )
    heatmap_ax.tick_params(axis="x", labelrotation=90)
    _draw_branches(row_tree_ax, row_layout, is_horizontal=True)
    _draw_branches(column_tree_ax, column_layout, is_horizontal=False)
    row_tree_ax.invert_xaxis()
    for ax in row_tree_ax, column_tree_ax, colorbar_ax:
        ax.set_axis_off()
    figure.colorbar(image, cax=colorbar_ax.inset_axes((0.3, 0.1, 0.15, 0.85)))
    return figure


def _count_leaves(tree: Any, parameter_name: str) -> int:
    if not isinstance(tree, Tree):
        raise ParameterTypeError(
            parameter_name,
            f"must be the result of xc.linkage or an estimator's tree_, got {type(tree).__name__}",
        )
    return len(tree.matrix) + 1


def _has_leaf_labels(n_leaves: int, names: list[str] | None) -> bool:
    return n_leaves <= (_MAX_NAMED_LEAVES if names else _N_LEAVES_AFTER_TRUNCATION)


def _compute_leaf_axis_inches(n_leaves: int, names: list[str] | None) -> float:
    return max(n_leaves * _INCHES_PER_LEAF, 1.5) if _has_leaf_labels(n_leaves, names) else 8


def _compute_label_margin_inches(names: list[str] | None) -> float:
    return 0.08 * max(map(len, names)) if names else 0.3


def _draw_branches(ax: Axes, layout: DendrogramLayout, *, is_horizontal: bool) -> None:
    n_leaves, lines = len(layout.leaf_row_indices), layout.lines
    colors = cluster_colors(layout.line_labels)
    segments: Array = lines[..., ::-1] if is_horizontal else lines
    linewidth = 1.3 if n_leaves <= _MAX_NAMED_LEAVES else 0.6
    ax.add_collection(LineCollection(segments, colors=colors, linewidths=linewidth, clip_on=False))
    height_limits = 0, 1.03 * max(lines[..., 1].max(initial=0), layout.cut_height or 0) or 1
    leaf_limits = -0.5, n_leaves - 0.5
    ax.set(
        xlim=height_limits if is_horizontal else leaf_limits,
        ylim=leaf_limits[::-1] if is_horizontal else height_limits,
    )


def _set_leaf_ticks(*leaf_axes: tuple[Any, DendrogramLayout, list[str] | None]) -> None:
    """Label the leaves for each (axis, layout, names), with one font lookup for all of them."""
    labels_by_axis = [_format_leaf_labels(layout, names) for _, layout, names in leaf_axes]
    fonts = FontFallback(label for labels in labels_by_axis for label in labels)
    for (axis, *_), labels in zip(leaf_axes, labels_by_axis, strict=True):
        axis.set_ticks(
            range(len(labels)),
            list(map(fonts.sanitize_text, labels)),
            fontsize=9,
            **fonts.text_properties,
        )
        axis.set_tick_params(length=0)


def _format_leaf_labels(layout: DendrogramLayout, names: list[str] | None) -> list[str]:
    if not _has_leaf_labels(len(layout.leaf_row_indices), names):
        return []
    leaves = zip(layout.leaf_row_indices.tolist(), layout.leaf_sizes.tolist(), strict=True)
    return [
        f"({size:,} rows)" if size > 1 else names[row_index] if names else str(row_index)
        for row_index, size in leaves
    ]
