"""Compare k-means and a Gaussian mixture on elongated clusters, which only the mixture recovers."""

import numpy as np
from matplotlib import pyplot

import xpcluster as xc

rng = np.random.default_rng(0)
true_labels = np.arange(1200) % 3
major_axis, minor_axis = rng.normal(size=(2, 1200)) * [[2.5], [0.35]]
X = (major_axis + 1j * minor_axis) * np.exp(1j * np.array([0.6, -0.2, 1.6]))[true_labels]
X = np.c_[X.real, X.imag] + np.array([[0, 3], [1, -1], [8, 1]])[true_labels]

choice = xc.choose_k(X, range(1, 7), method="gmm")  # The default score is the BIC.

figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
xc.plot.clusters(X, xc.kmeans(X, choice.k), ax=left).set_title("k-means")
xc.plot.clusters(X, choice.fit, ax=right).set_title("Gaussian mixture")
figure.savefig("stretched_groups.png")
