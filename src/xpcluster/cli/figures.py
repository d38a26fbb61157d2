"""Validation and saving of the commands' figure files."""

from importlib import import_module
from pathlib import Path
from typing import Any

from xpcluster.files import check_output_path, open_atomic

SUFFIXES = (".png", ".jpg", ".pdf", ".svg")


def check_figure_paths(*paths: Path | None) -> None:
    """Raise if a figure cannot be written to one of `paths`, or Matplotlib is not installed."""
    for path in filter(None, paths):
        check_output_path(path, SUFFIXES)
        import_plot_module()


def import_plot_module() -> None:
    """Import `xpcluster.plot`, and select Matplotlib's non-interactive backend."""
    import_module("xpcluster.plot")  # Its ImportError names the extra to install.
    import_module("matplotlib").use("agg")


def save_figure(figure_or_axes: Any, path: Path) -> None:
    """Write the figure to `path` atomically, and close it."""
    with open_atomic(path) as file:
        figure_or_axes.figure.savefig(file, format=path.suffix[1:], dpi=130)
    import_module("matplotlib.pyplot").close(figure_or_axes.figure)
