"""Fast clustering and color segmentation, written once against the array API."""

import lazy_loader

__version__ = "0.2.0.dev0"

# The exports are listed in __init__.pyi and load on first use, which keeps the import fast.
_load_export, _, _exports = lazy_loader.attach_stub(__name__, __file__)

# These exports import optional dependencies, so `from xpcluster import *` omits them.
_OPTIONAL_EXPORTS = {
    "AgglomerativeClustering",
    "DBSCAN",
    "FuzzyCMeans",
    "GaussianMixture",
    "KMeans",
    "KShape",
    "Table",
    "plot",
    "read_table",
}
__all__ = [name for name in _exports if name not in _OPTIONAL_EXPORTS]


def __getattr__(name: str) -> object:
    export = _load_export(name)
    if callable(export):
        export.__module__ = __name__  # Pickles then refer to a function by its public name.
    return export


def __dir__() -> list[str]:
    return [*__all__, "__version__", "plot"]
