"""Cluster three pulse shapes with k-Shape, despite random time shifts, offsets and amplitudes."""

import numpy as np
from matplotlib import pyplot

import xpcluster as xc

rng = np.random.default_rng(0)
true_labels = np.arange(60) % 3
t = np.arange(128) - rng.integers(40, 90, size=(60, 1))
envelope = np.exp(-((t / 8) ** 2))
X = np.choose(true_labels[:, None], [envelope, envelope * t / 4, envelope * np.cos(0.7 * t)])
X = (X + rng.normal(0, 0.04, X.shape)) * rng.uniform(1, 3, (60, 1)) + rng.normal(size=(60, 1))

fit = xc.kshape(X, 3)

figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 3.5), layout="constrained")
for series, color in zip(X[:15], xc.plot.cluster_colors(fit.labels), strict=False):
    left.plot(series, color=color, linewidth=0.8)
left.set_title("Some of the series")
xc.plot.profiles(X, fit, ax=right).set_title("Their shapes")
figure.savefig("pulses.png")
