"""Colorblind-safe colors and markers for clusters."""

from typing import Any

from xpcluster.arrays.context import to_numpy

#: The Okabe-Ito palette, without black, and with yellow darkened for a white background.
_PALETTE: tuple[str, ...] = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#b8a800",
)
# Darker variants of the same hues. A difference in lightness is visible with any color blindness.
_PALETTE += "#002f4d", "#7a5200", "#004a36", "#7a2f58", "#1d6a96", "#6b2a00", "#5c5400"
NEUTRAL_COLOR = "#595959"


def get_cluster_marker(label: int) -> str:
    """Return the marker for `label`. It changes each time that the palette repeats."""
    return "os^DvPX"[max(label, 0) // len(_PALETTE) % 7]


def cluster_colors(labels: Any) -> list[str]:
    """Return the hex color that the figures use for each label.

    The colors repeat after 14 clusters. Negative labels are gray.

    Examples
    --------
    >>> xc.plot.cluster_colors([0, 1, 0])
    ['#0072b2', '#e69f00', '#0072b2']
    """
    return [
        NEUTRAL_COLOR if label < 0 else _PALETTE[label % len(_PALETTE)]
        for label in to_numpy(labels).tolist()
    ]
