"""The ``xpcluster tree`` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import xpcluster as xc
from xpcluster.cli import figures, table_options
from xpcluster.cli.terminal import print_note

#: The largest number of clusters that is considered if -k is omitted.
_MAX_DEFAULT_K = 8


def build_tree(
    input_path: table_options.InputPath,
    k: Annotated[
        int | None,
        Option(
            "-k",
            min=1,
            help="The number of clusters. Default: cut at the largest increase in merge height.",
        ),
    ] = None,
    output_path: table_options.OutputPath = None,
    method: Annotated[
        str,
        Option(
            "--method",
            help="The linkage: ward, single, complete, average, weighted, centroid or median.",
        ),
    ] = "ward",
    metric: Annotated[
        str,
        Option(
            "--metric", help="The distance metric, such as euclidean, manhattan or correlation."
        ),
    ] = "euclidean",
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
            "Default: standard, or none for jaccard, hamming and precomputed.",
        ),
    ] = None,
    sep: table_options.Separator = None,
    decimal: table_options.Decimal = None,
    encoding: table_options.Encoding = None,
    header: table_options.Header = None,
    plot_path: Annotated[
        Path | None, Option("--plot", help="Save a dendrogram.", metavar="FILE")
    ] = None,
    heatmap_path: Annotated[
        Path | None,
        Option("--heatmap", help="Save a heatmap with row and column dendrograms.", metavar="FILE"),
    ] = None,
    device: table_options.Device = "cpu",
    as_json: table_options.Json = False,
) -> None:
    """Cluster the rows of a table hierarchically."""
    from xpcluster.preprocessing.metrics import METRICS
    from xpcluster.table.read import get_row_names

    table_options.check_paths(
        input_path, output_path, {"--plot": plot_path, "--heatmap": heatmap_path}
    )
    # Standardizing would shift the zeros, which metrics such as jaccard depend on.
    requires_unscaled_rows = metric in METRICS and METRICS[metric].requires_unscaled_rows
    scaled_table, X = table_options.load_table(
        input_path,
        scale=scale or ("none" if requires_unscaled_rows else "standard"),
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
    table, tree = (
        scaled_table.table,
        xc.linkage(X, method, metric=metric, progress=sys.stderr.isatty()),
    )
    if k is None:
        last_merge_heights = tree.matrix[::-1, 2][:_MAX_DEFAULT_K]
        k = (
            int((last_merge_heights[:-1] - last_merge_heights[1:]).argmax()) + 2
            if len(last_merge_heights) > 1
            else len(table)
        )
        print_note(
            f"note: cut into {k} clusters, at the largest increase in height among the last merges"
        )
    labels, row_names = xc.to_numpy(tree.cut(k)), get_row_names(table)

    if output_path:
        from xpcluster.table.write import write_table

        write_table(output_path, table, {"cluster": labels})
    if plot_path:
        figures.save_figure(xc.plot.dendrogram(tree, k, names=row_names), plot_path)
    if heatmap_path:
        figure = xc.plot.heatmap(
            scaled_table.values, k, row_tree=tree, names=row_names, columns=table.columns
        )
        figures.save_figure(figure, heatmap_path)
    if as_json:
        table_options.print_json(table, k, labels)
    else:
        table_options.print_clusters(table, labels, k)
