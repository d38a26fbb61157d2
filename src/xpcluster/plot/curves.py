"""Line plots: cluster profiles, scores against k, and the objective against the iteration."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xpcluster.algorithms.choose_k import Choice
from xpcluster.algorithms.kshape import KShapeFit
from xpcluster.arrays.context import to_numpy
from xpcluster.exceptions import ParameterTypeError
from xpcluster.plot.colors import cluster_colors, get_cluster_marker
from xpcluster.plot.fonts import FontFallback
from xpcluster.plot.inputs import (
    check_names,
    get_or_create_axes,
    prepare_rows_and_labels,
    resolve_column_names,
)
from xpcluster.preprocessing.moments import compute_cluster_means

_MAX_TICKS = 40


@runtime_checkable
class _IterativeFit(Protocol):
    history: Sequence[float]
    converged: bool


def profiles(
    X: Any, labels: Any, *, columns: Iterable[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the mean of each cluster against the columns of `X`. `labels` may be a fit.

    For a `kshape` fit, plot its centers instead, because the mean of unaligned series is blurred.

    Examples
    --------
    >>> xc.plot.profiles([[1, 2], [3, 6]], [0, 0]).lines[0].get_ydata().tolist()
    [2.0, 4.0]
    """
    columns = resolve_column_names(X, columns)
    rows, row_labels = prepare_rows_and_labels(X, labels)
    is_kshape, n_columns = isinstance(labels, KShapeFit), rows.shape[1]
    centers = to_numpy(labels.centers) if is_kshape else compute_cluster_means(rows, row_labels)
    ax = get_or_create_axes(ax, (float(np.clip(0.3 * n_columns + 3, 7, 13)), 5))
    tick_step = -(-n_columns // _MAX_TICKS)
    for label, (center, color) in enumerate(
        zip(centers, cluster_colors(np.arange(len(centers))), strict=True)
    ):
        ax.plot(
            center,
            color=color,
            marker=get_cluster_marker(label),
            markersize=4,
            markevery=tick_step,
            label=f"{label} ({np.count_nonzero(row_labels == label):,})",
        )
    if column_names := check_names(columns, n_columns, "columns"):
        ticks = range(0, n_columns, tick_step)
        fonts = FontFallback(column_names[i] for i in ticks)
        rotation_options: dict[str, Any] = (
            {"rotation": 45, "ha": "right"} if max(map(len, column_names)) > 3 else {}
        )
        tick_labels = [fonts.sanitize_text(column_names[i]) for i in ticks]
        ax.set_xticks(ticks, tick_labels, **rotation_options, **fonts.text_properties)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel("Column")
    ax.set_ylabel("Shape (z-normalised)" if is_kshape else "Mean")
    ax.legend(title="Cluster (rows)", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def scores(choice: Choice) -> Figure:
    """Plot each score of a `choose_k` result against k, and mark the chosen k.

    Examples
    --------
    >>> choice = xc.choose_k([[0], [1], [10], [11], [20], [21]], range(2, 5))
    >>> xc.plot.scores(choice).axes[0].get_title()
    'silhouette (chose k = 3)'
    """
    if not isinstance(choice, Choice):
        raise ParameterTypeError(
            "choice", f"must be the result of xc.choose_k, got {type(choice).__name__}"
        )
    n_scores, (score_color, choice_color) = len(choice.scores), cluster_colors([0, 5])
    figure, axes = pyplot.subplots(
        2, -(-n_scores // 2), figsize=(2 * n_scores + 1, 6), layout="constrained"
    )
    for ax, (name, scores_by_k) in zip(axes.flat, choice.scores.items(), strict=False):
        ax.plot(list(scores_by_k), list(scores_by_k.values()), color=score_color, marker="o")
        ax.axvline(choice.k, color=choice_color, linestyle="--", linewidth=1)
        ax.set(title=name + f" (chose k = {choice.k})" * (name == choice.by), xlabel="k")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes.flat[n_scores:]:
        ax.remove()
    return figure


def convergence(fit: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the objective after each iteration of a fit's final run.

    Examples
    --------
    >>> fit = xc.kmeans([[0], [1], [2], [9]], 2, init=[[0], [1]])
    >>> xc.plot.convergence(fit).lines[0].get_ydata().tolist() == list(fit.history)
    True
    """
    if not isinstance(fit, _IterativeFit):
        raise ParameterTypeError(
            "fit", f"must have a history, like the result of xc.kmeans, got {type(fit).__name__}"
        )
    ax = get_or_create_axes(ax, (6, 4))
    steps = np.arange(1, len(fit.history) + 1)
    ax.plot(steps, np.array(fit.history), color=cluster_colors([0])[0], marker="o", markersize=3)
    ax.set(
        xlabel="Step", ylabel="Objective", title="Converged" if fit.converged else "Not converged"
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
