"""The standardization of a pixel's channels."""

from typing import Any


def standard_score(xp: Any) -> Any:
    """Return the z-score function, clipped to [-max_value, max_value].

    An excluded pixel's score could overflow, because its value did not affect `scale`.
    """

    def evaluate(value: Any, offset: Any, scale: Any, max_value: Any) -> Any:
        score = (value - offset) / scale
        upper_clipped = xp.where(score > max_value, max_value, score)
        return xp.where(score < -max_value, -max_value, upper_clipped)

    return evaluate
