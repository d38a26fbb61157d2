"""Estimation of a default `eps` for DBSCAN."""

import numpy as np

from xpcluster.algorithms.distances import pairwise_distances
from xpcluster.arrays.context import Array

_CORE_FRACTION = 0.9
_MIN_QUERY_ROWS, _MAX_QUERY_ROWS = 100, 1000
_MAX_PAIRS, _PAIRS_PER_CHUNK = 2**27, 2**22


def estimate_eps(values: Array, min_samples: int, seed: int) -> float:
    """Return a radius at which about `_CORE_FRACTION` of the rows are core rows.

    `values` has shape (n_rows, n_features). A row is a core row if the radius is at least its core
    distance: the distance to its `min_samples`-th nearest row, counting itself. The result has
    three significant digits.
    """
    n_rows, kth = len(values), min(min_samples, len(values)) - 1
    n_queries = min(n_rows, _MAX_QUERY_ROWS, max(_MAX_PAIRS // n_rows, _MIN_QUERY_ROWS))
    queries = values[np.random.default_rng(seed).choice(n_rows, n_queries, replace=False)]
    core_distances = [
        np.partition(pairwise_distances(chunk, values), kth, axis=1)[:, kth].copy()
        for chunk in np.array_split(
            queries, min(-(-n_queries * n_rows // _PAIRS_PER_CHUNK), n_queries)
        )
    ]
    # Add 1%, so that rounding cannot put the radius below a core distance that many rows share.
    return float(f"{1.01 * np.quantile(np.concatenate(core_distances), _CORE_FRACTION):.3g}")
