"""The options, input loading and printing shared by ``xpcluster table`` and ``xpcluster tree``."""

import json
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import xpcluster as xc
from xpcluster.cli import figures
from xpcluster.cli.terminal import escape_control_characters, print_note
from xpcluster.files import check_distinct_paths, check_output_path

if TYPE_CHECKING:
    from xpcluster.table.scaling import ScaledTable

InputPath = Annotated[Path, Argument(help="A CSV, TSV or xlsx file.", metavar="FILE")]
OutputPath = Annotated[
    Path | None,
    Option("-o", "--output", help="Write the input rows with a cluster column.", metavar="OUT.csv"),
]
Names = Annotated[str | None, Option("--names", help="The column that contains the row names.")]
Columns = Annotated[
    list[str] | None, Option("--columns", help="The columns to cluster, separated by commas.")
]
Ratios = Annotated[
    list[str] | None, Option("--ratio", help="Add the ratio of two columns, as A/B. Repeatable.")
]
Exclude = Annotated[
    list[str] | None, Option("--exclude", help="The name of a row to drop. Repeatable.")
]
NaMarkers = Annotated[
    list[str] | None, Option("--na", help="An additional missing-value marker. Repeatable.")
]
Separator = Annotated[
    str | None, Option("--sep", help="The column separator: one character, or 'tab'.")
]
Decimal = Annotated[str | None, Option("--decimal", help="The decimal separator: '.' or ','.")]
Encoding = Annotated[
    str | None, Option("--encoding", help="The text encoding, such as cp1252 or cp932.")
]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the table has a header row.")
]
Device = Annotated[str, Option("--device", help="The compute device: cpu, cuda or cuda:N.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

_MAX_PRINTED_NAMES, _MAX_PRINTED_COLUMNS = 5, 12


def check_paths(
    input_path: Path, output_path: Path | None, figure_paths: dict[str, Path | None]
) -> None:
    """Raise if an output cannot be written or would overwrite another path of the command.

    `figure_paths` is keyed by command-line flag.
    """
    outputs = {"--output": output_path, **figure_paths}
    check_distinct_paths(
        [("the input", input_path)], [(flag, path) for flag, path in outputs.items() if path]
    )
    figures.check_figure_paths(*figure_paths.values())
    if output_path:
        check_output_path(output_path, (".csv", ".tsv"))


def load_table(
    input_path: Path, *, scale: str, device: str, sep: str | None, **read_options: Any
) -> tuple["ScaledTable", Any]:
    """Return the scaled table, and its values on `device`, of shape (n_rows, n_columns).

    `read_options` are passed to `read_table`. The table's notes are printed to standard error.
    """
    from xpcluster.arrays.context import HOST
    from xpcluster.arrays.dispatch import select_compute_context
    from xpcluster.arrays.options import check_choice
    from xpcluster.table.read import format_names
    from xpcluster.table.scaling import SCALES, scale_table

    check_choice("--scale", scale, SCALES)
    select_compute_context(HOST, device)  # Reject an unavailable device before reading the file.
    sep = "\t" if sep in ("tab", r"\t") else sep
    scaled_table = scale_table(xc.read_table(input_path, sep=sep, **read_options), scale)
    table = scaled_table.table
    for note in table.notes:
        print_note(f"note: {note}")
    print_note(f"note: {len(table):,} rows of {format_names(table.columns)}; scale: {scale}")
    if device == "cpu":
        return scaled_table, scaled_table.values
    return scaled_table, xc.asarray(scaled_table.values, device.replace("cuda", "cupy"))


def print_json(table: "xc.Table", k: int, labels: Any, centers: Any = None) -> None:
    """Print `labels`, of shape (n_rows,), and `centers`, of shape (k, n_columns), as JSON."""
    document = {
        "k": k,
        "columns": table.columns,
        "names": table.names,
        "labels": labels.tolist(),
        "dropped": table.dropped,
    }
    if centers is not None:
        document["centers"] = centers.tolist()
    typer.echo(json.dumps(document, allow_nan=False))


def print_clusters(table: "xc.Table", labels: Any, k: int) -> None:
    """Print the size and the first row names of each cluster in `labels`, of shape (n_rows,)."""
    from xpcluster.table.read import get_row_names

    row_names = get_row_names(table)
    for label in [*range(k), *[-1] * bool((labels < 0).any())]:
        (member_indices,) = (labels == label).nonzero()
        names = (
            [row_names[index] for index in member_indices[:_MAX_PRINTED_NAMES]] if row_names else []
        )
        preview = ", ".join(names) + ", ..." * (len(member_indices) > len(names) > 0)
        size_text = f"{len(member_indices):,} row{'s' * (len(member_indices) != 1)}"
        title = "noise" if label < 0 else f"cluster {label}"
        typer.echo(
            escape_control_characters(f"{title}: {size_text}" + f": {preview}" * bool(preview))
        )


def print_centers(table: "xc.Table", centers: Any) -> None:
    """Print `centers`, of shape (k, n_columns), with one line per table column."""
    if not len(centers):
        return
    column_names = [
        escape_control_characters(name) for name in table.columns[:_MAX_PRINTED_COLUMNS]
    ]
    name_width = max(map(_compute_display_width, [*column_names, "centers"]))
    typer.echo(
        "\n" + "centers".ljust(name_width) + "".join(f"{i:>12}" for i in range(len(centers)))
    )
    for name, values in zip(column_names, centers.T, strict=False):
        padding = " " * (name_width - _compute_display_width(name))
        cells = (
            f"{value:12,.0f}" if 1e4 <= abs(value) < 1e8 else f"{value:12.4g}" for value in values
        )
        typer.echo(name + padding + "".join(cells))
    if len(table.columns) > len(column_names):
        typer.echo(f"and {len(table.columns) - len(column_names)} more columns; --json prints all")


def _compute_display_width(text: str) -> int:
    """Return the number of terminal columns. A wide East Asian character occupies two."""
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)
