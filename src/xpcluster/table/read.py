"""`read_table`, which converts a file to a numeric matrix, and its result `Table`."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.arrays.options import check_choice
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.picklable import Picklable
from xpcluster.table.cells import DEFAULT_NA_MARKERS, NumberFormat
from xpcluster.table.columns import ColumnList, TableColumn, format_suggestion, normalize_name
from xpcluster.table.layout import Grid, read_grid

_MAX_LISTED_NAMES = 8
_AGGREGATE_ROW_NAMES = {"", "total", "totals", "total:", "grand total", "sum", "summe"}
_AGGREGATE_ROW_NAMES |= {"average", "mean", "合計", "総計", "平均"}
#: Matches the columns that the CLI commands append to their output file.
_OUTPUT_COLUMN_PATTERN = re.compile(r"(cluster|membership \d+)( \(new\))*")


@dataclass(frozen=True, eq=False, repr=False)
class Table(Picklable):
    """The result of `read_table`. Every function that accepts an array also accepts a table.

    Attributes
    ----------
    values : numpy.ndarray of shape (n_rows, n_columns)
        The float64 data, without missing values.
    columns : list of str
        The name of each column of `values`.
    names : list of str
        The name of each row of `values`: its cell in the name column, or else its row number in
        the file.
    dropped : list of str
        The names of the rows that were excluded, had a missing value or held column totals.
    notes : list of str
        Messages that report the inferred layout, the skipped columns and the dropped rows.
    """

    __module__ = "xpcluster"

    values: Array
    columns: list[str]
    names: list[str]
    dropped: list[str]
    notes: list[str]
    # Other modules read these fields through the accessor functions below.
    _grid: Grid
    _kept_row_mask: Array
    _numeric_column_indices: frozenset[int]
    _has_name_column: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), len(self.columns)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Table(rows={len(self)}, columns={len(self.columns)}, dropped={len(self.dropped)})"

    def without(self, rows: Array, reason: str) -> "Table":
        """Return the table without the rows where the mask `rows`, of shape (n_rows,), is True.

        Their names are appended to `dropped`, and a message with `reason` to `notes`.
        """
        if not rows.any():
            return self
        dropped_names, kept_row_mask = list(compress(self.names, rows)), self._kept_row_mask.copy()
        kept_row_mask[np.flatnonzero(kept_row_mask)[rows]] = False
        row_count_text = f"{len(dropped_names):,} row{'s' * (len(dropped_names) > 1)}"
        note = f"dropped {row_count_text} {reason}: {format_names(dropped_names)}"
        if rows.all():
            raise ValueError(f"no rows remain: {note}")
        return replace(
            self,
            values=self.values[~rows],
            names=list(compress(self.names, ~rows)),
            dropped=self.dropped + dropped_names,
            notes=[*self.notes, note],
            _kept_row_mask=kept_row_mask,
        )


def get_grid(table: Table) -> Grid:
    """Return the unparsed cells of the file, including dropped rows and unused columns."""
    return table._grid  # noqa: SLF001


def get_kept_row_mask(table: Table) -> Array:
    """Return the mask, of shape (n_grid_rows,), of the grid rows that are in `table.values`."""
    return table._kept_row_mask  # noqa: SLF001


def get_numeric_column_indices(table: Table) -> frozenset[int]:
    """Return the indices of the grid columns in which every cell was parsed as a number."""
    return table._numeric_column_indices  # noqa: SLF001


def get_row_names(table: Table) -> list[str] | None:
    """Return `table.names` if they come from a name column, or None if they are row numbers."""
    return table.names if table._has_name_column else None  # noqa: SLF001


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: str | Iterable[str] | None = None,
    ratios: str | Iterable[str] = (),
    names: str | None = None,
    exclude: str | Iterable[str] = (),
    na: Any = (),
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> Table:
    """Read the numeric columns of a CSV, TSV or xlsx file, and infer its layout.

    Parameters
    ----------
    path : str or path-like
    columns : str or iterable of str, optional
        The columns to read; case and spacing are ignored. The default is the numeric columns, or
        no column if `ratios` is set.
    ratios : str or iterable of str
        Additional columns to compute, each written as ``"numerator/denominator"``.
    names : str, optional
        The column that contains the row names. The default is the first text column.
    exclude : str or iterable of str
        The names of the rows to drop.
    na : scalar or iterable
        Missing-value markers, in addition to defaults such as the empty cell and ``N/A``.
    sep, decimal, encoding : str, optional
        The column separator, the decimal separator and the text encoding. Inferred by default.
    header : bool, optional
        Whether the table has a header. Inferred by default.

    Returns
    -------
    Table

    Examples
    --------
    >>> _ = open("prices.csv", "w").write("Fruit;Price\\nfig;1,50\\nplum;N/A\\n")
    >>> table = xc.read_table("prices.csv")
    >>> table.values.tolist(), table.names, table.dropped
    ([[1.5]], ['fig'], ['plum'])
    """
    number_format = (
        None if decimal is None else NumberFormat(check_choice("decimal", decimal, (".", ",")))
    )
    if sep is not None and (not isinstance(sep, str) or len(sep.encode()) != 1 or sep in '"\r\n'):
        raise ParameterValueError(
            "sep", f"must be one ASCII character other than a quote or a newline, got {sep!r}"
        )
    if header is not None and not isinstance(header, bool):
        raise ParameterTypeError("header", f"must be True, False or None, got {header!r}")
    na_markers = DEFAULT_NA_MARKERS | {marker.strip().lower() for marker in _as_string_list(na)}
    grid = read_grid(Path(path), na_markers, sep, encoding, header)
    all_columns = ColumnList(TableColumn(grid, i, na_markers) for i in range(len(grid.headers)))
    notes = list(grid.notes)
    selected_columns = [
        column
        for selection in _as_string_list(columns)
        for column in all_columns.parse_selection(selection)
    ]

    name_column = (
        _choose_name_column(all_columns, selected_columns)
        if names is None
        else all_columns.get_column(str(names))
    )
    if name_column and names is None:
        notes.append(f"the row names are from column {name_column.name!r}")
    row_names = (
        name_column.stripped_cells if name_column else list(map(str, grid.row_numbers.tolist()))
    )
    if "" in row_names:
        row_names = [
            name or f"row {number}"
            for name, number in zip(row_names, grid.row_numbers, strict=True)
        ]
    is_excluded = _compute_exclusion_mask(row_names, _as_string_list(exclude))

    values_by_column_index: dict[int, Array] = {}
    numeric_na_markers = [
        float(marker) for marker in na_markers if re.fullmatch(r"[+-]?[0-9]+(\.[0-9]*)?", marker)
    ]

    def parse_column(column: TableColumn) -> Array:
        if column.index not in values_by_column_index:
            values = column.parse_numbers(number_format, all_columns)
            values_by_column_index[column.index] = (
                np.where(np.isin(values, numeric_na_markers), np.nan, values)
                if numeric_na_markers
                else values
            )
        return values_by_column_index[column.index]

    if columns is None and not ratios:
        selected_columns = _select_default_columns(
            [column for column in all_columns if column is not name_column], parse_column, notes
        )
    values_by_feature_name = {column.name: parse_column(column) for column in selected_columns}
    for numerator, denominator in map(all_columns.parse_ratio, _as_string_list(ratios)):
        with np.errstate(all="ignore"):
            ratio = parse_column(numerator) / parse_column(denominator)
        values_by_feature_name[f"{numerator.name}/{denominator.name}"] = ratio
    if not values_by_feature_name:
        raise ValueError(f"{path} has no numeric column" + "".join(f"; {note}" for note in notes))
    table = Table(
        values=np.stack(list(values_by_feature_name.values()), axis=1),
        columns=list(values_by_feature_name),
        names=row_names,
        dropped=[],
        notes=notes,
        _grid=grid,
        _kept_row_mask=np.ones(len(row_names), bool),
        _numeric_column_indices=frozenset(
            i for i in values_by_column_index if all_columns[i].is_present.all()
        ),
        _has_name_column=bool(name_column),
    )

    is_aggregate_row = np.zeros(len(row_names), bool)
    if (
        not is_excluded[-1]
        and name_column
        and name_column.stripped_cells[-1].lower() in _AGGREGATE_ROW_NAMES
    ):
        n_columns_with_aggregate = sum(map(_ends_with_sum_or_mean, values_by_column_index.values()))
        is_aggregate_row[-1] = 2 * n_columns_with_aggregate >= len(values_by_column_index)
    table = table.without(is_aggregate_row, "with column totals or means")
    table = table.without(is_excluded[~is_aggregate_row], "listed in exclude")
    is_missing = ~np.isfinite(table.values)
    incomplete_column_names = format_names(list(compress(table.columns, is_missing.any(axis=0))))
    return table.without(
        is_missing.any(axis=1), f"with a missing value in {incomplete_column_names}"
    )


def format_names(names: list[str]) -> str:
    """Return the first `_MAX_LISTED_NAMES` names in quotes, and the count of omitted names."""
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" * (len(names) > _MAX_LISTED_NAMES)
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + suffix


def _as_string_list(argument: Any) -> list[str]:
    if argument is None:
        return []
    is_scalar = isinstance(argument, str) or not isinstance(argument, Iterable)
    return [str(item) for item in ([argument] if is_scalar else argument)]


def _choose_name_column(
    all_columns: ColumnList, selected_columns: list[TableColumn]
) -> TableColumn | None:
    """Return the unselected text column that should supply the row names, or None.

    Prefer a column with at least 90% distinct values, then one in which some cell has no digit,
    then the leftmost one.
    """
    text_columns = [
        column
        for column in all_columns
        if column not in selected_columns
        and (not column.is_numeric or column.has_zero_padded_codes)
        and column.is_present.any()
    ]

    def compute_priority(column: TableColumn) -> tuple[bool, bool]:
        leading_cells = column.stripped_cells[:1000]
        all_cells_have_digits = all(any(map(str.isdigit, cell)) for cell in leading_cells)
        return 10 * len(set(leading_cells)) >= 9 * len(leading_cells), not all_cells_have_digits

    return max(text_columns, key=compute_priority, default=None)


def _compute_exclusion_mask(row_names: list[str], excluded_names: list[str]) -> Array:
    if not excluded_names:
        return np.zeros(len(row_names), bool)
    row_keys = list(map(normalize_name, row_names))
    excluded_keys = set(map(normalize_name, excluded_names))
    for name in excluded_names:
        if normalize_name(name) not in row_keys:
            raise ValueError(
                f"there is no row {name!r} to exclude{format_suggestion(name, row_names[:10_000])}"
            )
    return np.fromiter(map(excluded_keys.__contains__, row_keys), bool)


def _ends_with_sum_or_mean(values: Array) -> bool:
    """Return whether the last value is within 1% of the sum or mean of the preceding values."""
    preceding = values[:-1][~np.isnan(values[:-1])]
    return len(preceding) > 1 and bool(
        np.isclose([preceding.sum(), preceding.mean()], values[-1], rtol=0.01, atol=0).any()
    )


def _select_default_columns(
    columns: list[TableColumn], parse_column: Callable[[TableColumn], Array], notes: list[str]
) -> list[TableColumn]:
    """Return the columns that are usable as features, and list the skipped ones in `notes`."""

    def find_skip_reason(column: TableColumn) -> str | None:
        if 2 * column.is_present.sum() < len(column.cells):
            return "mostly empty"
        if not column.is_numeric or column.has_zero_padded_codes:
            return "text"
        if _OUTPUT_COLUMN_PATTERN.fullmatch(column.name):
            return "previous output"
        return "row index" if column.is_row_index(parse_column(column)) else None

    skip_reasons = {column: find_skip_reason(column) for column in columns}
    # If every column would be skipped, keep the columns that look like a row index.
    if None not in skip_reasons.values():
        skip_reasons = {
            column: None if reason == "row index" else reason
            for column, reason in skip_reasons.items()
        }
    for reason in dict.fromkeys(filter(None, skip_reasons.values())):
        skipped_names = [column.name for column in skip_reasons if skip_reasons[column] == reason]
        notes.append(f"skipped {reason} columns: {format_names(skipped_names)}")
    return [column for column, reason in skip_reasons.items() if not reason]
