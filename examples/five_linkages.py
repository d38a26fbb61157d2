"""Compare five linkage methods on two clusters that a chain of points joins, plus an outlier."""

import numpy as np
from matplotlib import pyplot

import xpcluster as xc

rng = np.random.default_rng(3)
clusters = rng.normal(size=(2, 12, 2)) * 0.7 + [[[0, 0]], [[6, 0]]]
X = np.vstack([*clusters, np.linspace([1.8, 0], [4.2, 0], 4), [[3, 3.5]]])

methods = "single", "complete", "average", "centroid", "ward"
figure, axes = pyplot.subplots(2, 5, figsize=(13, 6.5), height_ratios=(1, 3), layout="constrained")
for method, scatter_ax, dendrogram_ax in zip(methods, *axes, strict=True):
    tree = xc.linkage(X, method)
    scatter_ax.scatter(*X.T, c=xc.plot.cluster_colors(tree.cut(2)), s=18)
    scatter_ax.set(title=method, xticks=[], yticks=[])
    xc.plot.dendrogram(tree, 2, ax=dendrogram_ax)
figure.savefig("five_linkages.png")
