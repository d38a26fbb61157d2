"""Conversion of scikit-learn's parameters and inputs to those of the xpcluster functions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from xpcluster.arrays.context import HOST, Array, get_context
from xpcluster.arrays.lazy import needs_blockwise, reject_lazy
from xpcluster.arrays.options import Seed, check_count
from xpcluster.arrays.validation import as_matrix
from xpcluster.exceptions import ParameterError, ParameterValueError
from xpcluster.preprocessing.metrics import METRICS

#: The metric names that only scikit-learn uses.
METRIC_ALIASES = {"l1": "manhattan", "l2": "euclidean"}
#: Function parameter -> estimator parameter.
_SKLEARN_PARAMETER_NAMES = {"rng": "random_state", "weights": "sample_weight"}


def validate_input(estimator: Any, X: Any, *, reset: bool, **check_params: Any) -> Array:
    """Apply `validate_data` to the (n, d) `X`, without converting other libraries' arrays."""
    if needs_blockwise(X):
        return validate_data(estimator, X, reset=reset, skip_check_array=True)
    reject_lazy(X, "X")
    if get_context(X) is HOST and not np.ma.is_masked(X):
        # Query input keeps its dtype, which is later promoted with the dtype of the centers.
        # The clustering functions do their own check for NaN.
        check_params |= {"dtype": [np.float64, np.float32] if reset else "numeric"}
        return validate_data(estimator, X, reset=reset, ensure_all_finite=False, **check_params)
    return validate_data(estimator, as_matrix(X, "X"), reset=reset, skip_check_array=True)


def check_n_clusters(X: Array, name: str, k: Any) -> None:
    """Raise scikit-learn's error if `k`, the value of parameter `name`, exceeds the row count."""
    if X.shape[0] < check_count(name, k):
        raise ValueError(f"n_samples={X.shape[0]} should be >= {name}={k}")


def broadcast_weights(sample_weight: Any, X: Array) -> Any:
    """Expand a scalar `sample_weight` to shape (n,). Return any other value unchanged."""
    return np.full(X.shape[0], sample_weight) if np.isscalar(sample_weight) else sample_weight


def convert_random_state(random_state: Any) -> Seed:
    """Return the `rng` argument. None draws from NumPy's global state, as in scikit-learn."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int((random_state or np.random).randint(2**31 - 1))
    return random_state  # type: ignore[no-any-return]


def is_precomputed(metric: Any) -> bool:
    """Return whether `metric` is "precomputed". Never raises, because estimator tags call it."""
    return isinstance(metric, str) and metric in METRICS and METRICS[metric].is_precomputed


@contextmanager
def translate_parameter_names(**sklearn_names: str) -> Iterator[None]:
    """Replace the function's parameter name in a `ParameterError` with the estimator's.

    `sklearn_names` maps further function parameters to estimator parameters.
    """
    try:
        yield
    except ParameterError as error:
        if name := (_SKLEARN_PARAMETER_NAMES | sklearn_names).get(error.parameter):
            error.update_fields(parameter=name)
        raise


def reject_unsupported(estimator: Any, **parameters: Any) -> None:
    """Raise an error for the first of `parameters` that is not None."""
    for name, value in parameters.items():
        if value is not None:
            raise ParameterValueError(
                name,
                f"must be None: xpcluster's {type(estimator).__name__} does not support {name}",
            )
