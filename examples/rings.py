"""Separate two concentric rings from noise with DBSCAN, which needs no cluster centers."""

import numpy as np

import xpcluster as xc

rng = np.random.default_rng(0)
true_labels = np.arange(1500) % 2
points = (1 + 2 * true_labels + rng.normal(0, 0.1, 1500)) * np.exp(2j * np.pi * rng.random(1500))
X = np.r_[np.c_[points.real, points.imag], rng.uniform(-4, 4, (150, 2))]

fit = xc.dbscan(X, 0.3, min_samples=8)

xc.plot.clusters(X, fit).figure.savefig("rings.png")
