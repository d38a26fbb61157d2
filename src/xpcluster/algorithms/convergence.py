"""Stopping criteria, and the result of one run of an iterative method."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from xpcluster.arrays.context import Array
from xpcluster.arrays.options import check_count, check_non_negative

#: The relative tolerance on the objective is this multiple of `tol`, which applies to the centers.
_OBJECTIVE_TOL_FACTOR = 10


class RunResult(NamedTuple):
    """The result of iterating from one initialization."""

    #: (k, d), in the dataset's scaled units.
    centers: Array
    #: The final objective, in the dataset's scaled units.
    objective: float
    #: The objective after each iteration, in the caller's units.
    history: tuple[float, ...]
    converged: bool


@dataclass(frozen=True)
class StoppingCriteria:
    max_iter: int = 300
    tol: float = 1e-4

    def is_decrease_negligible(self, decrease: float, objective: float) -> bool:
        """Return whether the `decrease` of `objective` in one step is within tolerance.

        Testing only the center shift is insufficient: the shift's tolerance is relative to the
        data's variance, which one distant outlier can inflate.
        """
        return self.tol > 0 and decrease <= _OBJECTIVE_TOL_FACTOR * self.tol * objective


def check_stopping_criteria(max_iter: Any, tol: Any) -> StoppingCriteria:
    """Validate a public function's `max_iter` and `tol`."""
    return StoppingCriteria(check_count("max_iter", max_iter), check_non_negative("tol", tol))
