"""The ``xpcluster table`` command."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import xpcluster as xc
from xpcluster.cli import figures, table_options
from xpcluster.cli.terminal import print_note
from xpcluster.exceptions import ParameterValueError

if TYPE_CHECKING:
    from xpcluster.algorithms.registry import MethodSpec
    from xpcluster.table.scaling import ScaledTable

_MAX_K_RANGE_LENGTH = 200


def cluster_table(
    input_path: table_options.InputPath,
    k: Annotated[
        str | None,
        Option("-k", help="The number of clusters, or a range to select it from. Default: 2..8."),
    ] = None,
    output_path: table_options.OutputPath = None,
    method: Annotated[
        str, Option("--method", help="The algorithm: kmeans, fuzzy, gmm, kshape or dbscan.")
    ] = "kmeans",
    covariance: Annotated[
        str | None,
        Option(
            "--covariance",
            help="For gmm, the covariance type: full (default), diag, tied or spherical.",
        ),
    ] = None,
    eps: Annotated[
        float | None,
        Option("--eps", min=0, help="For dbscan, the neighborhood radius after scaling."),
    ] = None,
    min_samples: Annotated[
        int | None,
        Option(
            "--min-samples",
            min=1,
            help="For dbscan, the minimum neighborhood size of a core row. Default: 5.",
        ),
    ] = None,
    names: table_options.Names = None,
    columns: table_options.Columns = None,
    ratios: table_options.Ratios = None,
    exclude: table_options.Exclude = None,
    na: table_options.NaMarkers = None,
    scale: Annotated[
        str | None,
        Option(
            "--scale",
            help="The feature scaling: standard, log, share or none. "
            "Default: standard, or none for kshape.",
        ),
    ] = None,
    sep: table_options.Separator = None,
    decimal: table_options.Decimal = None,
    encoding: table_options.Encoding = None,
    header: table_options.Header = None,
    plot_path: Annotated[
        Path | None, Option("--plot", help="Save a plot of the clusters.", metavar="FILE")
    ] = None,
    device: table_options.Device = "cpu",
    seed: Annotated[int, Option("--seed", min=0, help="The random seed.")] = 0,
    as_json: table_options.Json = False,
) -> None:
    """Cluster the rows of a table."""
    from xpcluster.algorithms.registry import METHODS
    from xpcluster.arrays.options import check_choice
    from xpcluster.preprocessing.moments import compute_cluster_means

    # DBSCAN takes no number of clusters, so it is not in the registry and its spec is None.
    method_spec = METHODS.get(check_choice("--method", method, (*METHODS, "dbscan")))
    for flag, value, supporting_methods in (
        ("-k", k, tuple(METHODS)),
        ("--covariance", covariance, ("gmm",)),
        ("--eps", eps, ("dbscan",)),
        ("--min-samples", min_samples, ("dbscan",)),
    ):
        if value is not None and method not in supporting_methods:
            raise ParameterValueError(flag, f"cannot be used with --method {method}")
    k_range = parse_k_range("2..8" if k is None else k)
    table_options.check_paths(input_path, output_path, {"--plot": plot_path})
    is_time_series_method = method_spec is not None and method_spec.is_time_series_method
    scaled_table, X = table_options.load_table(
        input_path,
        # Standardizing each time step separately would distort the series.
        scale=scale or ("none" if is_time_series_method else "standard"),
        device=device,
        names=names,
        columns=columns,
        ratios=ratios,
        exclude=exclude,
        na=na,
        sep=sep,
        decimal=decimal,
        encoding=encoding,
        header=header,
    )
    table = scaled_table.table

    if method_spec is None:
        fit, choice = _fit_dbscan(X, scaled_table.values, eps, min_samples or 5, seed), None
    else:
        method_options = {"covariance": covariance} if covariance else {}
        fit, choice = _fit_best_k(X, k_range, method_spec, rng=seed, **method_options)
    labels = xc.to_numpy(fit.labels)
    centers = (
        compute_cluster_means(scaled_table.values, labels)
        if method_spec is None
        else xc.to_numpy(fit.centers)
    )
    unscaled_centers = (
        centers if is_time_series_method else scaled_table.unscale_centers(centers, labels)
    )

    if output_path:
        from xpcluster.table.write import write_table

        memberships = (
            xc.to_numpy(fit.memberships(X)).T if method_spec and method_spec.has_memberships else ()
        )
        membership_columns = {f"membership {i}": column for i, column in enumerate(memberships)}
        write_table(output_path, table, {"cluster": labels, **membership_columns})
    if plot_path:
        ax = (
            xc.plot.profiles(scaled_table.values, fit, columns=table.columns)
            if is_time_series_method
            else _plot_clusters(scaled_table, labels, centers, unscaled_centers)
        )
        figures.save_figure(ax, plot_path)
    if as_json:
        table_options.print_json(table, len(centers), labels, unscaled_centers)
        return
    if choice:
        typer.echo(f"{choice}\n")
    table_options.print_clusters(table, labels, len(centers))
    table_options.print_centers(table, unscaled_centers)


def _fit_best_k(
    X: Any, k_range: range, method_spec: "MethodSpec", **options: Any
) -> tuple[Any, "xc.Choice | None"]:
    """Return the fit, and the result of `choose_k` if `k_range` has more than one value."""
    options["progress"] = sys.stderr.isatty()
    if len(k_range) == 1:
        return method_spec.fit(X, k_range[0], **options), None
    candidates = [k for k in k_range if k < len(X)] or k_range[:1]
    choice = xc.choose_k(X, candidates, method=method_spec.name, **options)
    return choice.fit, choice


def _fit_dbscan(X: Any, host_values: Any, eps: float | None, min_samples: int, seed: int) -> Any:
    from xpcluster.table.radius import estimate_eps

    eps = estimate_eps(host_values, min_samples, seed) if eps is None else eps
    fit = xc.dbscan(X, eps, min_samples=min_samples, progress=sys.stderr.isatty())
    core_fraction = xc.to_numpy(fit.core).mean()
    print_note(
        f"note: at --eps {eps:g}, {core_fraction:.0%} of the rows have "
        f"at least {min_samples} neighbors"
    )
    return fit


def _plot_clusters(
    scaled_table: "ScaledTable", labels: Any, centers: Any, unscaled_centers: Any
) -> Any:
    """Return the axes of a scatter plot.

    The plot uses the file's units if there are at most two columns and the scaling is linear.
    """
    from xpcluster.table.read import get_row_names

    table = scaled_table.table
    if len(table.columns) <= 2 and scaled_table.scale in ("standard", "none"):
        rows, centers, columns = table.values, unscaled_centers, table.columns
    else:
        rows, columns = (
            scaled_table.values,
            [f"{name} ({scaled_table.scale} scale)" for name in table.columns],
        )
    return xc.plot.clusters(
        rows, labels, centers=centers, names=get_row_names(table), columns=columns
    )


def parse_k_range(text: str) -> range:
    """Parse the value of ``-k``: an integer, or an inclusive range such as ``2..8`` or ``2-8``."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:(?:\.\.|-)\s*([0-9]{1,9})\s*)?", text)
    k_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not k_range or not k_range[0]:
        raise ParameterValueError(
            "-k", f"must be a positive integer or a range such as 2..8, got {text!r:.40}"
        )
    if len(k_range) > _MAX_K_RANGE_LENGTH:
        raise ParameterValueError(
            "-k",
            f"must have at most {_MAX_K_RANGE_LENGTH} values, "
            f"got {len(k_range):,} in {text.strip()}",
        )
    return k_range
