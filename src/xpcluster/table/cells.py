"""Cell parsing: missing-value markers, and numbers with a decimal point or a decimal comma."""

import re
from collections.abc import Collection
from enum import Enum

import numpy as np

from xpcluster.arrays.context import Array

#: The default missing-value markers, in lower case.
DEFAULT_NA_MARKERS = frozenset(
    {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "...", "?", "$-", "$ -"}
    | {"na", "n/a", "n.a.", "nan", "null", "none", "#n/a", "#div/0!"}
)
_UNIT_SYMBOLS = "%$€£¥円"
#: A `str.translate` table from Unicode variants to their ASCII equivalents.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # Full-width forms
_TO_ASCII |= dict.fromkeys((0xA0, 0x2009, 0x202F, 0x3000), ord(" "))
_TO_ASCII |= {ord("\N{MINUS SIGN}"): ord("-"), ord("\N{RIGHT SINGLE QUOTATION MARK}"): ord("'")}
_UNIT_SYMBOL_PATTERN = re.compile(rf" ?[{_UNIT_SYMBOLS}] ?")
_ACCOUNTING_NEGATIVE_PATTERN = re.compile(r"^\((.*)\)$", re.MULTILINE)


class NumberFormat(Enum):
    """A number format, identified by its decimal separator."""

    DECIMAL_POINT = "."
    DECIMAL_COMMA = ","

    @property
    def thousands_separators(self) -> str:
        return ",' " if self is NumberFormat.DECIMAL_POINT else ".' "


def _compile_number_pattern(number_format: NumberFormat) -> re.Pattern[str]:
    """Return a pattern that matches consecutive lines with one number on each."""
    decimal_sep = re.escape(number_format.value)
    thousands_sep = f"[{number_format.thousands_separators}]"
    grouped_digits = rf"\d{{0,2}}(?:{thousands_sep}\d{{3}})+"
    if number_format is NumberFormat.DECIMAL_POINT:
        grouped_digits += r"|\d?(?:,\d\d)+,\d{3}"  # Indian digit grouping, as in 12,34,567
    integer = rf"[1-9](?:{grouped_digits})|\d+"
    number = rf"[+-]?(?:(?:{integer})(?:{decimal_sep}\d*)?|{decimal_sep}\d+)(?:[eE][+-]?\d+)?"
    return re.compile(rf"(?:{number}\n)*+", re.ASCII)


_NUMBER_PATTERNS = {
    number_format: _compile_number_pattern(number_format) for number_format in NumberFormat
}


def is_missing(cell: str, na_markers: Collection[str]) -> bool:
    """Return whether `cell` is one of the lower-case `na_markers`, ignoring case and padding."""
    return cell.strip().lower() in na_markers


def join_cells(cells: Collection[str]) -> str:
    """Join stripped cells into one string, with a line per cell.

    One string is much faster to validate and parse than separate cells. Unit symbols are
    removed, Unicode variants become ASCII, and ``(1.5)`` becomes ``-1.5``.
    """
    text = "\n".join(cells) + "\n"
    if text.count("\n") > len(cells):
        text = "".join(cell.replace("\n", "\\n") + "\n" for cell in cells)
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    if any(symbol in text for symbol in _UNIT_SYMBOLS):
        text = _UNIT_SYMBOL_PATTERN.sub("", text)
    return _ACCOUNTING_NEGATIVE_PATTERN.sub(r"-\1", text) if "(" in text else text


def find_first_mismatch(lines: str, number_format: NumberFormat) -> int | None:
    """Return the index of the first line that is not a number in `number_format`, or None."""
    match = _NUMBER_PATTERNS[number_format].match(lines)
    end = match.end() if match else 0
    return None if end == len(lines) else lines.count("\n", 0, end)


def find_matching_formats(lines: str) -> set[NumberFormat]:
    """Return the formats in which every line is a number."""
    return {
        number_format
        for number_format in NumberFormat
        if find_first_mismatch(lines, number_format) is None
    }


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number in either format."""
    return bool(find_matching_formats(join_cells([cell.strip()])))


def parse_numbers(lines: str, number_format: NumberFormat) -> Array:
    """Return the (n_lines,) float64 values of `lines`, which must match `number_format`."""
    for separator in number_format.thousands_separators:
        lines = lines.replace(separator, "")
    return np.fromiter(map(float, lines.replace(",", ".").split()), np.float64)
