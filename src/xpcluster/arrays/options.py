"""Validation of the arguments that are not arrays."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from xpcluster.exceptions import ParameterTypeError, ParameterValueError

Seed: TypeAlias = "int | np.random.Generator | None"


def check_count(name: str, value: Any, *, min_value: int = 1) -> int:
    """Return `value` as an int, or raise if it is not an integer of at least `min_value`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ParameterTypeError(name, f"must be an integer, got {value!r}")
    if int(value) < min_value:
        raise ParameterValueError(name, f"must be at least {min_value}, got {value}")
    return int(value)


def check_non_negative(name: str, value: Any) -> float:
    """Return `value` as a float, or raise if it is not a finite, non-negative number."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ParameterTypeError(name, f"must be a number, got {value!r}")
    if not math.isfinite(value) or value < 0:
        raise ParameterValueError(name, f"must be finite and not negative, got {value}")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, or raise if it is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        formatted_choices = ", ".join(map(repr, choices))
        raise ParameterValueError(name, f"must be one of {formatted_choices}, got {value!r}")
    return value


def check_metric_params(metric: str, metric_params: Any, valid_names: Collection[str]) -> None:
    """Raise unless `metric_params` is None or a mapping whose keys are in `valid_names`."""
    if metric_params is not None and not isinstance(metric_params, Mapping):
        raise ParameterTypeError("metric_params", f"must be a dict, got {metric_params!r}")
    if unknown_names := [name for name in metric_params or () if name not in valid_names]:
        accepted = f"only {' and '.join(valid_names)}" if valid_names else "no parameters"
        raise ParameterTypeError(
            "metric", f"{metric!r} takes {accepted}, but was given {unknown_names[0]!r}"
        )


def create_generator(rng: Seed) -> "np.random.Generator":
    """Return a NumPy generator. A seed therefore gives the same draws on every backend."""
    if rng is None or isinstance(rng, np.random.Generator):
        return np.random.default_rng(rng)
    if isinstance(rng, Integral):
        return np.random.default_rng(check_count("rng", rng, min_value=0))
    raise ParameterTypeError("rng", f"must be an integer, a NumPy Generator or None, got {rng!r}")
