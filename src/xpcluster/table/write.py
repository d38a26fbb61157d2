"""CSV and TSV output: the rows of the input table, with result columns appended."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.files import FilePath, open_atomic
from xpcluster.table.layout import Grid
from xpcluster.table.read import Table, get_grid, get_kept_row_mask, get_numeric_column_indices

#: Matches the prefixes that make a spreadsheet evaluate a cell as a formula.
_FORMULA_PATTERN = re.compile(r"^\s*[=+\-@\t\r]", re.MULTILINE)
#: Matches a signed number or a bare sign, which need no escaping.
_SIGNED_NUMBER_PATTERN = re.compile(r"\s*[+-](\d[\d.,]*)?\s*")
_ROWS_PER_CHUNK = 2**14


def write_table(path: FilePath, table: Table, new_columns: dict[str, Array]) -> None:
    """Write every data row of the table's file, followed by `new_columns`.

    Each new column has shape (len(table),). Its cells are empty in the rows that were dropped.
    """
    grid, numeric_column_indices = get_grid(table), get_numeric_column_indices(table)
    sep = "\t" if str(path).lower().endswith(".tsv") else ";" if grid.sep == ";" else ","
    columns: list[Any] = [
        column if index in numeric_column_indices else _escape_formulas(column)
        for index, column in enumerate(grid.cells.T)
    ]
    headers = list(grid.headers)
    decimal_separator = "," if sep == ";" and _has_decimal_commas(grid) else "."
    for name, values in new_columns.items():
        while name in headers:
            name += " (new)"
        headers.append(name)
        columns.append(np.full(len(grid.cells), "", object))
        columns[-1][get_kept_row_mask(table)] = _format_numbers(values, decimal_separator)
    text_columns = (
        column
        for index, column in enumerate(columns[: len(grid.headers)])
        if index not in numeric_column_indices
    )
    is_ascii = all("".join(cells).isascii() for cells in (headers, *text_columns))
    with open_atomic(path) as file:
        # Without a byte order mark, Excel decodes UTF-8 with the local code page.
        stream = io.TextIOWrapper(file, "utf-8" if is_ascii else "utf-8-sig", newline="")
        writer = csv.writer(stream, delimiter=sep, lineterminator="\r\n")
        writer.writerow(_escape_formulas(headers))
        for start in range(0, len(grid.cells), _ROWS_PER_CHUNK):
            chunks = (column[start : start + _ROWS_PER_CHUNK] for column in columns)
            writer.writerows(zip(*chunks, strict=True))
        stream.detach()


def _escape_formulas(cells: Iterable[str]) -> Iterable[str]:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate as a formula."""
    if not _FORMULA_PATTERN.search("\n".join(cells)):
        return cells
    return [
        f"'{cell}"
        if _FORMULA_PATTERN.match(cell) and not _SIGNED_NUMBER_PATTERN.fullmatch(cell)
        else cell
        for cell in cells
    ]


def _format_numbers(values: Array, decimal_separator: str) -> list[str]:
    if values.dtype.kind != "f":
        return list(map(str, values.tolist()))
    return [f"{value:.6g}".replace(".", decimal_separator) for value in values.tolist()]


def _has_decimal_commas(grid: Grid) -> bool:
    return bool(re.search(r"\d,\d", ";".join(grid.cells[:1000].ravel())))
