"""scikit-learn estimators that wrap the clustering functions."""

from xpcluster.extras import require_extra

with require_extra("sklearn"):
    import sklearn  # noqa: F401
