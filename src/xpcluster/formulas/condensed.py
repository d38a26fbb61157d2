"""SciPy's condensed order: the strict upper triangle of a square matrix, row by row."""

from typing import Any


def get_condensed_index(row: Any, column: Any, n: int) -> Any:
    """Return the condensed index of an entry of an (n, n) matrix, for ``row < column``."""
    return row * (2 * n - row - 3) // 2 + column - 1
