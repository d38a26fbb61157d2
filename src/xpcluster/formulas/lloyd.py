"""The stopping rule and the center update of the accelerated Lloyd runs in refinement."""

from typing import Any

#: The maximum number of Lloyd steps in one run.
MAX_STEPS = 100
#: A run is abandoned if, at its current rate, it needs more steps than this to reach
#: `target_objective`.
_MAX_STEPS_TO_TARGET = 30
_OVERRELAXATION_FACTOR = 3.0


def stopping_rule(xp: Any) -> Any:
    def evaluate(objective: Any, decrease: Any, rtol: Any, target_objective: Any) -> Any:
        is_target_unreachable = objective - _MAX_STEPS_TO_TARGET * decrease > target_objective
        return decrease <= rtol * objective or is_target_unreachable

    return evaluate


def accelerated_center(xp: Any) -> Any:
    """Return the center update, which over-relaxes on odd steps.

    Odd steps move past the mean, which accelerates centers that drift in one direction. Even steps
    move to the mean, which corrects the overshoot of centers that had converged.
    """

    def evaluate(center: Any, mean: Any, step: int) -> Any:
        return center + _OVERRELAXATION_FACTOR * (mean - center) if step % 2 else mean

    return evaluate
