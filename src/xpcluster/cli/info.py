"""The ``xpcluster info`` command."""

import platform
from importlib import metadata

import typer

import xpcluster as xc

_PACKAGES = ("numpy", "numba", "array-api-compat", "pillow", "imagecodecs", "tifffile")


def print_info() -> None:
    """Show versions, backends, the GPU and the number of threads."""
    from xpcluster.arrays.settings import get_thread_count

    fields = {
        "xpcluster": xc.__version__,
        "python": platform.python_version(),
        **{package: _get_package_version(package) for package in _PACKAGES},
        "backends": ", ".join(xc.backends()),
        "gpu": _format_gpu_list(),
        "threads": get_thread_count(),
    }
    for name, value in fields.items():
        typer.echo(f"{name:<18}{value}")


def _get_package_version(package: str) -> str:
    distributions = metadata.distributions(name=package)
    return next((distribution.version for distribution in distributions), "missing")


def _format_gpu_list() -> str:
    from xpcluster.arrays.cuda import describe_gpus

    try:
        return ", ".join(describe_gpus())
    except xc.BackendError as error:
        return f"none: {error}"
