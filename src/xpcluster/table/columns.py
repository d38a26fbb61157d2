"""Table columns: lookup by name, type inference and number parsing."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.exceptions import ParameterValueError
from xpcluster.table import cells
from xpcluster.table.cells import NumberFormat
from xpcluster.table.layout import Grid

_MAX_SAMPLE_CELLS = 500
_MAX_LISTED_COLUMNS = 12
_ID_COLUMN_NAME_PATTERN = re.compile(r"#|(?i:no\.|nr\.?|index|row|id|.*[ _.]id)|.*[a-z]I[Dd]")
_ZERO_PADDED_PATTERN = re.compile(r"0\d\d+")


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spaces and underscores."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return an error suffix that suggests the known name closest to `name`, or ""."""
    names_by_key = {normalize_name(known_name): known_name for known_name in known_names}
    matches = difflib.get_close_matches(normalize_name(name), names_by_key, 1)
    return f"; did you mean {names_by_key[matches[0]]!r}?" if matches else ""


class TableColumn:
    """One column of a `Grid`. Its type and number format are inferred on first use."""

    def __init__(self, grid: Grid, index: int, na_markers: Collection[str]) -> None:
        self.name, self.aliases, self.index = grid.headers[index], grid.aliases[index], index
        self.cells = grid.cells[:, index]
        self._row_numbers, self._na_markers = grid.row_numbers, na_markers
        # In a semicolon- or tab-separated file, the point in 1.234 may be a thousands separator.
        self._sep, self._assumes_decimal_point = grid.sep, grid.sep in (",", None)

    @cached_property
    def stripped_cells(self) -> list[str]:
        return list(map(str.strip, self.cells))

    @cached_property
    def is_present(self) -> Array:
        """The mask, of shape (n_rows,), of the cells that are not missing."""
        if self._float_literal_values is not None:
            return np.ones(len(self.cells), bool)
        lowercase_cells = map(str.lower, self.stripped_cells)
        return ~np.fromiter(map(self._na_markers.__contains__, lowercase_cells), bool)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether at least half of the sampled non-missing cells are numbers; some may be typos."""
        if self._float_literal_values is not None:
            return True
        sample = self._sampled_cells
        return bool(sample) and 2 * sum(map(cells.is_number, sample)) >= len(sample)

    @property
    def has_zero_padded_codes(self) -> bool:
        """Whether the cells are alphanumeric identifiers, some with leading zeros as in 007."""
        sample = self._sampled_cells
        return any(map(_ZERO_PADDED_PATTERN.fullmatch, sample)) and all(map(str.isalnum, sample))

    @cached_property
    def matching_formats(self) -> set[NumberFormat]:
        return cells.find_matching_formats(self._joined_cells)

    def is_row_index(self, values: Array) -> bool:
        """Return whether the column's parsed `values`, of shape (n_rows,), are row IDs."""
        values = values[~np.isnan(values)]
        if len(values) < 3 or (values != values.round()).any():
            return False
        if _ID_COLUMN_NAME_PATTERN.fullmatch(self.name):
            return self.index == 0 or len(np.unique(values)) == len(values)
        return self.index == 0 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())

    def parse_numbers(
        self, requested_format: NumberFormat | None, all_columns: Iterable["TableColumn"]
    ) -> Array:
        """Return the float64 values, of shape (n_rows,), with NaN for missing cells.

        If `requested_format` is None and the cells are valid with both a decimal point and a
        decimal comma, the format is inferred from the other columns in `all_columns`.
        """
        if self._sep == "," and any(column.has_decimal_commas for column in all_columns):
            self._assumes_decimal_point = False
        uses_decimal_point = requested_format is NumberFormat.DECIMAL_POINT or (
            requested_format is None and self._assumes_decimal_point
        )
        if uses_decimal_point and self._float_literal_values is not None:
            return self._float_literal_values
        values = np.full(len(self.cells), np.nan)
        if self.is_present.any():
            values[self.is_present] = cells.parse_numbers(
                self._joined_cells, self._infer_format(requested_format, all_columns)
            )
        if np.isinf(values).any():
            line_index = int(np.isinf(values[self.is_present]).argmax())
            raise ValueError(f"{self._describe_cell(line_index)} is too large for float64")
        return values

    def _infer_format(
        self, requested_format: NumberFormat | None, all_columns: Iterable["TableColumn"]
    ) -> NumberFormat:
        allowed_formats = {requested_format} if requested_format else set(NumberFormat)
        candidate_formats = self.matching_formats & allowed_formats
        if not candidate_formats:
            line_index = max(
                cells.find_first_mismatch(self._joined_cells, number_format) or 0
                for number_format in allowed_formats
            )
            raise ValueError(
                f"{self._describe_cell(line_index)} is not a number in the column's format: "
                "correct it, add it to na as a missing value, or select other columns"
            )
        sep_match = re.search(r"[.,]", self._joined_cells)
        if len(candidate_formats) == 1 or not sep_match:
            return next(iter(candidate_formats))
        if sep_match[0] == "." and self._assumes_decimal_point:
            return NumberFormat.DECIMAL_POINT
        unambiguous_formats = {
            next(iter(column.matching_formats))
            for column in all_columns
            if column.is_numeric and len(column.matching_formats) == 1
        }
        if len(unambiguous_formats) == 1:
            return unambiguous_formats.pop()
        line_index = self._joined_cells.count("\n", 0, sep_match.start())
        raise ValueError(
            f"{self._describe_cell(line_index)} is ambiguous, as {sep_match[0]!r} may be a "
            "decimal or a thousands separator: set decimal to '.' or ','"
        )

    @property
    def has_decimal_commas(self) -> bool:
        return (
            self._float_literal_values is None
            and self.is_numeric
            and self.matching_formats == {NumberFormat.DECIMAL_COMMA}
        )

    def _describe_cell(self, line_index: int) -> str:
        """Return the text and location of the cell on line `line_index` of `_joined_cells`."""
        row_index = np.flatnonzero(self.is_present)[line_index]
        location = f"row {self._row_numbers[row_index]} of column {self.name!r}"
        return f"{self.stripped_cells[row_index]!r:.40} in {location}"

    @cached_property
    def _float_literal_values(self) -> Array | None:
        """The values if every cell is a finite float literal without underscores, else None."""
        if cells.is_number(self.cells[0]):
            with suppress(ValueError):
                values = self.cells.astype(np.float64)
                if np.isfinite(values).all() and "_" not in "".join(self.cells):
                    return values
        return None

    @cached_property
    def _joined_cells(self) -> str:
        """The non-missing cells, one per line."""
        return cells.join_cells(np.array(self.stripped_cells, object)[self.is_present].tolist())

    @cached_property
    def _sampled_cells(self) -> list[str]:
        """An evenly spaced sample of the non-missing cells."""
        (row_indices,) = np.nonzero(self.is_present)
        return [
            cell.strip()
            for cell in self.cells[row_indices[:: len(row_indices) // _MAX_SAMPLE_CELLS + 1]]
        ]


class ColumnList(list[TableColumn]):
    """The columns of a table, with lookup by name."""

    def find_column(self, name: str) -> TableColumn | None:
        """Return the column named `name`, or None. An exact match wins over a normalized match."""
        matches = [column for column in self if column.name == name] or [
            column
            for column in self
            if normalize_name(name) in map(normalize_name, (column.name, *column.aliases))
        ]
        if len(matches) > 1:
            raise ValueError(
                f"column name {name!r} is ambiguous: "
                f"it matches {matches[0].name!r} and {matches[1].name!r}"
            )
        return matches[0] if matches else None

    def get_column(self, name: str) -> TableColumn:
        """Return the column that matches `name`, or raise ValueError."""
        if (match := self.find_column(name)) is None:
            names = [column.name for column in self]
            listed_names = ", ".join(map(repr, names[:_MAX_LISTED_COLUMNS]))
            listed_names += ", ..." * (len(names) > _MAX_LISTED_COLUMNS)
            hint = format_suggestion(name, names) or f"; the columns are {listed_names}"
            raise ValueError(f"there is no column {name!r}{hint}")
        return match

    def parse_selection(self, selection: str) -> list[TableColumn]:
        """Return the columns named in the comma-separated `selection`. Names may contain commas."""
        parts, columns = selection.split(","), []
        while parts:
            matching_part_counts = (
                n for n in range(len(parts), 1, -1) if self.find_column(",".join(parts[:n]))
            )
            n_parts = next(matching_part_counts, 1)
            columns.append(self.get_column(",".join(parts[:n_parts]).strip()))
            del parts[:n_parts]
        return columns

    def parse_ratio(self, ratio: str) -> tuple[TableColumn, TableColumn]:
        """Return the columns in ``"numerator/denominator"``. A name may itself contain slashes."""
        splits = [(ratio[:i], ratio[i + 1 :]) for i, char in enumerate(ratio) if char == "/"]
        if not splits:
            raise ParameterValueError(
                "ratios", f"must have the form 'numerator/denominator', got {ratio!r}"
            )
        numerator, denominator = max(
            splits, key=lambda names: sum(self.find_column(name) is not None for name in names)
        )
        return self.get_column(numerator.strip()), self.get_column(denominator.strip())
