"""Layout detection: a table's encoding, separator, title, header and footer."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.extras import require_extra
from xpcluster.table.cells import DEFAULT_NA_MARKERS, is_missing, is_number

with require_extra("table"):
    import charset_normalizer
    import pandas

#: If two separators have equal scores, the earlier one is selected. The comma is last because it
#: may also be a decimal separator.
_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", ",": "commas"}
_CANDIDATE_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp932", "euc_jp"]
_ZIP_SIGNATURE, _OLE_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_N_SAMPLE_ROWS, _N_SAMPLE_CHARACTERS = 200, 2**22
#: The maximum number of rows in a title above the header, and in a footer below an empty row.
_MAX_METADATA_ROWS = 30
_PLAUSIBLE_YEARS = range(1800, 2201)
#: Matches a bracketed unit such as "(kg)", and the empty string.
_UNIT_PATTERN = re.compile(r"[(\[].*[)\]]|")

Row = list[str]


@dataclass(frozen=True, eq=False)
class Grid:
    """A table's column names and unparsed data cells."""

    headers: list[str]
    #: For each column, its non-empty cells in the header rows, which also identify it by name.
    aliases: list[list[str]]
    #: An object array of str, of shape (n_rows, n_columns), with the text from the file.
    cells: Array
    #: The one-based row numbers that a spreadsheet shows, of shape (n_rows,).
    row_numbers: Array
    #: The column separator, or None for a workbook.
    sep: str | None
    #: Messages for the user that report the inferred layout.
    notes: list[str]


def read_grid(
    path: Path,
    na_markers: Collection[str],
    sep: str | None,
    encoding: str | None,
    header: bool | None,
) -> Grid:
    """Read a text or xlsx file, and infer each of `sep`, `encoding` and `header` that is None."""
    content, notes = path.read_bytes(), list[str]()
    if content.startswith(_ZIP_SIGNATURE):
        cells, sep = _read_workbook_cells(path, content, notes), None
    elif content.startswith(_OLE_SIGNATURE):
        raise ValueError(f"{path} is a legacy or encrypted Excel file: save it as .xlsx or CSV")
    else:
        cells, sep = _read_text_cells(
            path, _decode_text(path, content, encoding, notes), sep, notes
        )
    nonempty_row_indices = np.flatnonzero(_compute_nonempty_mask(cells))
    if not len(nonempty_row_indices):
        raise ValueError(f"{path} is empty")
    leading_rows = [
        [cell.strip() for cell in row] for row in cells[nonempty_row_indices[:_N_SAMPLE_ROWS]]
    ]
    header_rows, data_start = _detect_header(
        leading_rows, np.diff(nonempty_row_indices[:_N_SAMPLE_ROWS]) > 1, na_markers, header
    )
    if data_start > len(header_rows):
        first_row_number = nonempty_row_indices[data_start - len(header_rows)] + 1
        notes.append(f"skipped the title above row {first_row_number}")
    if not header_rows:
        notes.append("found no header: if the first row is a header, set header")
    elif header_rows[1:]:
        notes.append(f"the header has {len(header_rows)} rows")
    data_row_indices = _remove_footer(cells, nonempty_row_indices[data_start:], notes)
    if not len(data_row_indices):
        raise ValueError(f"{path} has a header, but no rows")
    return _build_grid(path, cells[data_row_indices], data_row_indices + 1, header_rows, sep, notes)


def _decode_text(path: Path, content: bytes, encoding: str | None, notes: list[str]) -> str:
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"{path} cannot be read as {encoding}: {error}") from error
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_CANDIDATE_ENCODINGS, threshold=np.inf
    )
    best_match = min(
        matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None
    )
    if best_match is None or "\0" in (text := str(best_match)):
        raise ValueError(f"{path} is not text in a common encoding: if it is text, set encoding")
    if "utf_8" not in best_match.could_be_from_charset:
        notes.append(f"decoded as {best_match.encoding}: if characters are wrong, set encoding")
    return text


def _read_workbook_cells(path: Path, content: bytes, notes: list[str]) -> Array:
    with require_extra("table"):
        import openpyxl  # noqa: F401
    try:
        with pandas.ExcelFile(io.BytesIO(content), engine="openpyxl") as file:
            sheet_names = [
                sheet.title for sheet in file.book.worksheets if sheet.sheet_state == "visible"
            ]
            frame = pandas.read_excel(
                file, sheet_names[0], header=None, dtype=object, na_filter=False
            )
    except Exception as error:  # The reader's exceptions have no common base class.
        raise ValueError(f"{path} is not a workbook, or is corrupt: {error}") from error
    if len(sheet_names) > 1:
        notes.append(f"read only the first of {len(sheet_names)} sheets, {sheet_names[0]!r}")
    return frame.map(str).to_numpy(object)


def _read_text_cells(path: Path, text: str, sep: str | None, notes: list[str]) -> tuple[Array, str]:
    """Return the cells of all rows, including empty ones, and the separator."""
    if directive := re.match(r"sep=(.)(?=[\r\n])", text):  # Excel's separator directive
        text, sep = text[directive.end() :], sep or directive[1]
    leading_text = text[:_N_SAMPLE_CHARACTERS]
    if sep is None:
        scores = {
            candidate: _score_separator(_parse_sample_rows(leading_text, candidate))
            for candidate in _SEPARATOR_NAMES
        }
        sep = max(scores, key=scores.__getitem__) if any(scores.values()) else ","
        if sep == ",":
            _check_comma_is_unambiguous(path, leading_text)
    n_columns = max(map(len, _parse_sample_rows(leading_text, sep)), default=0)
    if n_columns > 1 and sep != ",":
        notes.append(f"the columns are separated by {_SEPARATOR_NAMES.get(sep, repr(sep))}")
    try:
        frame = pandas.read_csv(
            io.StringIO(text),
            sep=sep,
            names=range(n_columns + 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pandas.errors.ParserError as error:
        cause = str(error).strip().rpartition("error: ")[2]
        raise ValueError(f"{path} has a stray separator or quote: {cause}") from error
    cells = frame.to_numpy()
    if '"' in text and text.count("\n") > len(cells):
        _check_no_merged_rows(path, cells, sep, n_columns)
    return cells, sep


def _check_no_merged_rows(path: Path, cells: Array, sep: str, n_columns: int) -> None:
    """Raise if two stray quotes, such as ditto marks, merged the rows between them into a cell."""
    for row_number, row in enumerate(cells.tolist(), 1):
        if any(
            "\n" in cell and 0 < cell.count(sep) == (n_columns - 1) * cell.count("\n")
            for cell in row
        ):
            raise ValueError(
                f"{path} has a stray quote in row {row_number}, which merges it with the next row"
            )


def _parse_sample_rows(text: str, sep: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=sep, skipinitialspace=True)
    try:
        return list(islice(filter(None, reader), _N_SAMPLE_ROWS))
    except csv.Error:
        return []


def _score_separator(rows: list[Row]) -> int:
    """Return the number of `rows` with the most common cell count, ignoring single-cell rows.

    Return 0 if that is at most half of `rows`, or if the separator splits many quoted cells.
    """
    n_consistent_rows = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
    n_unbalanced_quotes = sum(cell.count('"') % 2 for row in rows for cell in row)
    return n_consistent_rows if 2 * n_consistent_rows > len(rows) > n_unbalanced_quotes else 0


def _check_comma_is_unambiguous(path: Path, text: str) -> None:
    """Raise if the separator may be a space, or if the commas may be decimal separators.

    A single cell above rows such as ``1,5`` may be the header of one column with decimal commas,
    or a title above two columns.
    """
    nonempty_lines = [line for line in text.splitlines()[:_N_SAMPLE_ROWS] if line.strip()]
    first_line, *later_lines = nonempty_lines or [""]
    comma_lines = [line for line in later_lines if "," in line and '"' not in line]
    word_counts = {len(line.split()) for line in (first_line, *later_lines)}
    if (
        later_lines
        and len(word_counts) == 1 < min(word_counts)
        and not comma_lines
        and "," not in first_line
        and later_lines[0][-1:].isdigit()
    ):
        raise ValueError(
            f"{path} has rows such as {later_lines[0]!r:.40}: set sep to ' ' if that is several "
            "cells, or to ',' if it is one"
        )
    if comma_lines and "," not in first_line and all(map(is_number, later_lines)):
        raise ValueError(
            f"{path} has one header cell, but rows such as {comma_lines[0]!r:.40}: "
            "set sep to ';' if that is one number, or to ',' if it is several"
        )


def _compute_nonempty_mask(cells: Array) -> Array:
    """Return whether each row has a non-blank cell, with an early exit per row."""
    is_nonempty, pending_indices = np.zeros(len(cells), bool), np.arange(len(cells))
    for column in cells.T:
        is_nonempty[pending_indices] = np.fromiter(
            map(str.strip, column[pending_indices]), bool, len(pending_indices)
        )
        pending_indices = pending_indices[~is_nonempty[pending_indices]]
    return is_nonempty


def _detect_header(
    rows: list[Row], precedes_empty_row: Array, na_markers: Collection[str], has_header: bool | None
) -> tuple[list[Row], int]:
    """Return the header rows among the non-empty `rows`, and the index of the first data row.

    `precedes_empty_row[i]` is whether an empty row follows ``rows[i]`` in the file. If
    `has_header` is None, it is inferred.
    """
    # For each cell: True for a number, False for text, None for a missing value.
    is_numeric = [
        [None if is_missing(cell, na_markers) else is_number(cell) for cell in row] for row in rows
    ]
    # The second half of `rows` is assumed to be data.
    numeric_column_indices = [
        j
        for j, column in enumerate(zip(*is_numeric[len(is_numeric) // 2 :], strict=True))
        if column.count(True) > column.count(False)
    ]
    n_nonempty_cells = [sum(map(bool, row)) for row in rows]
    n_columns = max(n_nonempty_cells[len(rows) // 2 :])

    def is_header_or_data_row(i: int) -> bool:
        """Return whether row `i` has too many non-empty cells to be a title."""
        return 2 * n_nonempty_cells[i] > n_columns or n_nonempty_cells[i] >= 2 <= sum(
            is_numeric[i][j] is not None for j in numeric_column_indices
        )

    def count_text_cells(i: int) -> int:
        """Count the text cells in numeric columns. A cell such as 12x is a typo, not text."""
        return sum(
            is_numeric[i][j] is False and not rows[i][j][0].isdigit()
            for j in numeric_column_indices
        )

    def is_mostly_text(i: int) -> bool:
        return count_text_cells(i) > sum(is_numeric[i][j] is True for j in numeric_column_indices)

    header_start = next((i for i in range(len(rows)) if is_header_or_data_row(i)), 0)
    # Metadata rows such as "Year, 2024" may precede the header. They have fewer cells than the
    # header, or an empty row separates them from it.
    for i in range(1, min(len(rows) - 1, _MAX_METADATA_ROWS)):
        starts_section = precedes_empty_row[i - 1] or n_nonempty_cells[i] > max(
            n_nonempty_cells[:i]
        )
        is_all_text = n_nonempty_cells[i] >= n_columns - 1 and True not in is_numeric[i]
        if (
            starts_section
            and is_all_text
            and is_mostly_text(i)
            and max(n_nonempty_cells[:i]) <= max(2, n_columns // 2)
        ):
            header_start = i
    if has_header is None:
        has_text = count_text_cells(header_start) > 0
        has_only_text = all(
            is_cell_numeric is False or not cell
            for cell, is_cell_numeric in zip(
                rows[header_start], is_numeric[header_start], strict=True
            )
        )
        has_header = (
            not numeric_column_indices
            or has_text
            or has_only_text
            or _has_numeric_header(rows[header_start:], numeric_column_indices)
        )
    if not has_header:
        return [], next(
            (
                i
                for i in range(header_start)
                if any(is_numeric[i][j] for j in numeric_column_indices)
            ),
            header_start,
        )

    def is_header_continuation(row: Row) -> bool:
        """Return whether `row` holds units or column names, not data such as repeated "unknown"."""
        numeric_column_cells = [row[j] for j in numeric_column_indices if row[j]]
        text_column_cells = [
            cell
            for j, cell in enumerate(row)
            if j not in numeric_column_indices and rows[header_start][j]
        ]
        lacks_row_name = bool(text_column_cells) and not any(text_column_cells)
        return (
            lacks_row_name
            or all(map(_UNIT_PATTERN.fullmatch, numeric_column_cells))
            or len(set(numeric_column_cells)) == len(numeric_column_cells) > 2
        )

    header_end = header_start + 1
    while (
        header_end < min(len(rows) - 1, header_start + 3)
        and is_mostly_text(header_end)
        and is_header_continuation(rows[header_end])
    ):
        header_end += 1
    return rows[header_start:header_end], header_end


def _has_numeric_header(rows: list[Row], numeric_column_indices: list[int]) -> bool:
    """Return whether the first row is a header of years, hours or pandas' default column labels."""

    def is_column_label_sequence(row: Row) -> bool:
        cells = [row[j] for j in numeric_column_indices if row[j]]
        if len(cells) < 2 or not all(cell.isascii() and cell.isdecimal() for cell in cells):
            return False
        values = list(map(int, cells))
        differences = {b - a for a, b in pairwise(values)}
        if all(value in _PLAUSIBLE_YEARS for value in values):
            return min(differences) > 0 or max(differences) < 0
        has_non_integer_data = any(
            not data_row[j].isdecimal()
            for data_row in rows[1:]
            for j in numeric_column_indices
            if data_row[j]
        )
        return differences == {1} and (
            (values[0] == 0 and has_non_integer_data) or (values[0] <= 1 and len(values) >= 6)
        )

    def is_ambiguous_header(row: Row) -> bool:
        """Return whether `row` has text, and either one year or evenly spaced integers."""
        cells = [row[j] for j in numeric_column_indices]
        if len(cells) == sum(map(bool, row)) or not all(
            cell.isascii() and cell.isdecimal() for cell in cells
        ):
            return False
        differences = {int(b) - int(a) for a, b in pairwise(cells)}
        return (
            int(cells[0]) in _PLAUSIBLE_YEARS
            if not differences
            else len(cells) > 2 and len(differences) == 1 and 0 not in differences
        )

    if is_column_label_sequence(rows[0]) and not any(map(is_column_label_sequence, rows[1:])):
        return True
    # Evenly spaced integers are ambiguous: they may be column labels, such as wavelengths, or data.
    if rows[1:] and is_ambiguous_header(rows[0]) and not any(map(is_ambiguous_header, rows[1:])):
        first_row = ", ".join(filter(None, rows[0]))
        raise ValueError(f"the first row, {first_row!r:.60}, may be a header or data: set header")
    return False


def _remove_footer(cells: Array, row_indices: Array, notes: list[str]) -> Array:
    """Return `row_indices` without the trailing footnotes.

    A footnote is a single text cell, in a table of several columns, that looks like a sentence or
    a comment, or is at most `_MAX_METADATA_ROWS` rows below an empty row.
    """
    end = len(row_indices)
    n_columns = sum(bool(cell.strip()) for cell in cells[row_indices[0]]) if end else 0
    while end > 1:
        nonempty_cells = [cell.strip() for cell in cells[row_indices[end - 1]] if cell.strip()]
        n_preceding_rows = min(end - 1, _MAX_METADATA_ROWS)
        follows_empty_row = (
            row_indices[end - 1] - row_indices[end - 1 - n_preceding_rows] > n_preceding_rows
        )
        is_comment = (
            nonempty_cells[0][0] in "*#※"
            or ": " in nonempty_cells[0]
            or len(nonempty_cells[0].split()) > 6
        )
        is_single_text_cell = len(nonempty_cells) == 1 < n_columns and not is_number(
            nonempty_cells[0]
        )
        if not (is_single_text_cell and (follows_empty_row or is_comment)):
            break
        end -= 1
        notes.append(f"skipped footer row {row_indices[end] + 1}, {nonempty_cells[0]!r:.40}")
    return row_indices[:end]


def _build_grid(
    path: Path,
    cells: Array,
    row_numbers: Array,
    header_rows: list[Row],
    sep: str | None,
    notes: list[str],
) -> Grid:
    """Assign unique column names, and drop the columns that have neither a header nor data."""
    column_indices = range(cells.shape[1])
    aliases = [[" ".join(row[j].split()) for row in header_rows if row[j]] for j in column_indices]
    used_indices = [j for j in column_indices if aliases[j] or any(map(str.strip, cells[:, j]))]
    last_named_index = max((j for j in column_indices if aliases[j]), default=used_indices[-1])
    if sep and last_named_index < used_indices[-1]:
        cells = _repair_long_rows(path, cells, row_numbers, last_named_index + 1, sep, notes)
        used_indices = [j for j in used_indices if j <= last_named_index]
    # If the last header row has an empty first cell, a column's name joins all of its header
    # cells. Otherwise the name is the last header cell. Units are omitted in both cases.
    joins_header_rows = len(header_rows) > 1 and not header_rows[-1][used_indices[0]]
    headers: list[str] = []
    for column_number, j in enumerate(used_indices, 1):
        name_parts = [alias for alias in aliases[j] if not _UNIT_PATTERN.fullmatch(alias)]
        name = (
            " ".join(name_parts if joins_header_rows else name_parts[-1:])
            or f"column {column_number}"
        )
        headers.append(f"{name} (column {column_number})" if name in headers else name)
    return Grid(
        headers, [aliases[j] for j in used_indices], cells[:, used_indices], row_numbers, sep, notes
    )


def _repair_long_rows(
    path: Path, cells: Array, row_numbers: Array, n_columns: int, sep: str, notes: list[str]
) -> Array:
    """Return a copy of `cells` in which the rows with more than `n_columns` cells are repaired.

    Such a row is assumed to have a text cell that was split at an unquoted `sep`.
    """
    long_row_indices = np.flatnonzero(_compute_nonempty_mask(cells[:, n_columns:]))
    cells = cells.copy()
    valid_rows = np.delete(
        cells[:_N_SAMPLE_ROWS, :n_columns],
        long_row_indices[long_row_indices < _N_SAMPLE_ROWS],
        axis=0,
    )
    for i in long_row_indices:
        if not _rejoin_split_cell(cells[i], valid_rows, sep):
            raise ValueError(
                f"{path} has more cells in row {row_numbers[i]} than in its header: "
                f"quote any cell that contains {sep!r}"
            )
    notes.append(
        f"rejoined text that was split at {sep!r}, first in row {row_numbers[long_row_indices[0]]}"
    )
    return cells


def _rejoin_split_cell(row: Array, valid_rows: Array, sep: str) -> bool:
    """Repair a row such as ``Korea, South,5`` in place, and return whether that succeeded.

    A repair must give each cell the type, number or text, that its column has in `valid_rows`.
    """
    n_columns = valid_rows.shape[1]
    n_extra_cells = max(j for j, cell in enumerate(row) if cell.strip()) + 1 - n_columns
    column_has_numbers = [any(map(is_number, column)) for column in valid_rows.T]

    def merge_cells(start: int) -> Row:
        text = f"{sep} ".join(row[start : start + n_extra_cells + 1])
        return [*row[:start], text, *row[start + n_extra_cells + 1 : n_columns + n_extra_cells]]

    def is_valid_merge(start: int) -> bool:
        is_text = all(
            cell.strip() and not is_number(cell) for cell in row[start : start + n_extra_cells + 1]
        )
        cells_and_types = zip(merge_cells(start), column_has_numbers, strict=True)
        return is_text and all(
            is_missing(cell, DEFAULT_NA_MARKERS) or is_number(cell) == is_numeric_column
            for cell, is_numeric_column in cells_and_types
        )

    def count_cells_found_in_valid_rows(candidate: Row) -> int:
        return sum(cell in column for cell, column in zip(candidate, valid_rows.T, strict=True))

    if candidates := [merge_cells(start) for start in range(n_columns) if is_valid_merge(start)]:
        row[:n_columns] = max(candidates, key=count_cells_found_in_valid_rows)
    return bool(candidates)
