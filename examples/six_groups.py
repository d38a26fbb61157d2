"""Compare k-means and fuzzy c-means on six Gaussian clusters."""

import numpy as np
from matplotlib import pyplot

import xpcluster as xc

rng = np.random.default_rng(1)
angles = np.arange(6) * np.pi / 3
true_labels = np.arange(900) % 6
X = 6 * np.c_[np.cos(angles), np.sin(angles)][true_labels] + rng.normal(size=(900, 2))

kmeans_fit, fuzzy_fit = xc.kmeans(X, 6), xc.fuzzy_cmeans(X, 6)
# Rows with no membership above 0.6 get the label -1, which is drawn in gray.
confident_labels = np.where(fuzzy_fit.memberships(X).max(axis=1) > 0.6, fuzzy_fit.labels, -1)

figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
xc.plot.clusters(X, kmeans_fit, ax=left).set_title("k-means")
xc.plot.clusters(X, confident_labels, centers=fuzzy_fit.centers, ax=right)
right.set_title("Fuzzy c-means")
figure.savefig("six_groups.png")
