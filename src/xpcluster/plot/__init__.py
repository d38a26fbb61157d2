"""Matplotlib figures of clustering results. No function calls ``pyplot.show``."""

from xpcluster.extras import require_extra

with require_extra("plot"):
    import matplotlib  # noqa: F401

from xpcluster.plot.colors import cluster_colors
from xpcluster.plot.curves import convergence, profiles, scores
from xpcluster.plot.image_grids import center_images, member_images
from xpcluster.plot.images import segmentation
from xpcluster.plot.points import clusters
from xpcluster.plot.trees import dendrogram, heatmap

__all__ = [
    "center_images",
    "cluster_colors",
    "clusters",
    "convergence",
    "dendrogram",
    "heatmap",
    "member_images",
    "profiles",
    "scores",
    "segmentation",
]

# Set `__module__`, so that pickles refer to each function by its public name.
for _name in __all__:
    globals()[_name].__module__ = __name__
