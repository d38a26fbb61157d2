"""Errors and warnings. They carry fields, so that no caller has to parse a message."""

import inspect
import warnings
from typing import Any


class ClusterWarning(UserWarning):
    """The result is valid but differs from the request, for example in having fewer clusters."""

    __module__ = "xpcluster"


class TooFewClustersWarning(ClusterWarning):
    """The input has fewer than `k` distinct rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterWarning, self.args, vars(self)  # Pickles name only public classes.


class ParameterError(Exception):
    """An invalid argument: ``<parameter> <problem>[ at row R, column C][<suffix>]``.

    The fields are mutable: an estimator substitutes its own parameter name, and a Dask task
    offsets `row` by the start of its block.
    """

    def __init__(
        self,
        parameter: str,
        problem: str,
        row: int | None = None,
        column: int | None = None,
        suffix: str = "",
    ) -> None:
        self.parameter, self.problem, self.suffix = parameter, problem, suffix
        self.row, self.column = row, column
        self.update_fields()

    def update_fields(self, **fields: Any) -> None:
        """Set the named fields and rebuild the message."""
        vars(self).update(fields)
        indices = {"row": self.row, "column": self.column}
        location = ", ".join(f"{axis} {i}" for axis, i in indices.items() if i is not None)
        location = f" at {location}" if location else ""
        self.args = (f"{self.parameter} {self.problem}{location}{self.suffix}",)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.parameter, self.problem, self.row, self.column, self.suffix
        return type(self), fields, vars(self)


class ParameterValueError(ParameterError, ValueError):
    """An argument has an invalid value."""


class ParameterTypeError(ParameterError, TypeError):
    """An argument has an invalid type."""


def emit_warning(message: str, category: type[ClusterWarning] = ClusterWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    frame, stack_level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("xpcluster."):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)


def warn_if_too_few_clusters(k: int, n_clusters: int, row_noun: str) -> None:
    """Warn if `n_clusters` is below `k`. `row_noun` is the noun for a row, such as "color"."""
    if n_clusters < k:
        verb, plural = ("are", "s") if n_clusters > 1 else ("is", "")
        emit_warning(
            f"k is {k}, but there {verb} only {n_clusters} distinct {row_noun}{plural}, "
            f"so the result has {n_clusters} cluster{plural}",
            TooFewClustersWarning,
        )
