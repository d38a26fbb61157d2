"""Fit land-cover classes on one scene, and apply them to another with the same bands.

python examples/land_cover.py FIRST.tif SECOND.tif
"""

import sys

import numpy as np
from matplotlib import pyplot

import xpcluster as xc

first_scene, second_scene = sys.argv[1:]

first = xc.segment(first_scene, 4, scale="standard", smooth=3, min_size=10)
first.model.save("land_cover.json")

second = xc.load_model("land_cover.json").apply(second_scene)
second.save_labels("land_cover.tif")  # It has the second scene's georeferencing.

figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
colormap = pyplot.get_cmap("viridis", 4)
for ax, segmentation, title in zip(axes, (first, second), ("Fitted", "Applied"), strict=True):
    classes = np.ma.masked_array(segmentation.labels, ~segmentation.valid)
    mappable = ax.imshow(classes, cmap=colormap, vmin=-0.5, vmax=3.5, interpolation="nearest")
    ax.set_title(title)
    ax.set_axis_off()
figure.colorbar(mappable, ticks=range(4), label="Class")
figure.savefig("land_cover.jpg")
