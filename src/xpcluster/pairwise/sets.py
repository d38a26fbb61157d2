"""Conversion of Python sets to Boolean indicator rows."""

from collections.abc import Collection, Set
from typing import Any

import numpy as np

from xpcluster.arrays.context import HOST, Array
from xpcluster.arrays.memory import check_memory
from xpcluster.exceptions import ParameterTypeError


def contains_sets(x: Any) -> bool:
    """Return whether `x` is a 1-D collection whose first item is a set."""
    is_1d_collection = getattr(x, "ndim", 1) == 1 and isinstance(x, Collection)
    return is_1d_collection and isinstance(next(iter(x), None), Set)


def build_indicator_matrices(sets_by_name: dict[str, Any]) -> list[Array]:
    """Return one Boolean matrix per collection: a row per set, and a column per distinct member.

    A member has the same column in every matrix.
    """
    column_by_member: dict[Any, int] = {}
    for name, sets in sets_by_name.items():
        for row_index, members in enumerate(sets):
            if not isinstance(members, Set):
                raise ParameterTypeError(
                    name, f"must contain only sets, but has {members!r:.60}", row=row_index
                )
            for member in members:
                column_by_member.setdefault(member, len(column_by_member))
    matrices = []
    for sets in sets_by_name.values():
        shape = len(sets), max(len(column_by_member), 1)
        check_memory(
            HOST, shape, np.float32, "a set indicator matrix", "remove rare members", n_copies=4
        )
        matrices.append(np.zeros(shape, bool))
        for row_index, members in enumerate(sets):
            matrices[-1][row_index, [column_by_member[member] for member in members]] = True
    return matrices
