"""Run the same k-means fit, with the same seed, on every available backend."""

from time import perf_counter

import numpy as np

import xpcluster as xc

rng = np.random.default_rng(0)
rows = (rng.normal(size=(50_000, 3)) + 8 * rng.integers(2, size=(50_000, 3))).astype(np.float32)
expected = xc.kmeans(rows, 8, refine=False).labels

for backend in xc.backends():
    X = xc.asarray(rows, backend)
    for kernels in "auto", "portable":
        with xc.config(kernels=kernels):
            xc.kmeans(X, 8, refine=False)  # The first run compiles.
            start = perf_counter()
            fit = xc.kmeans(X, 8, refine=False)
            seconds = perf_counter() - start
        agreement = np.mean(xc.to_numpy(fit.labels) == expected)
        print(f"{backend:<12}{kernels:<10}{seconds:8.4f} s{fit.inertia:12.6g}{agreement:10.3%}")
