"""Printing a segmentation's palette."""

import json
import sys
from pathlib import Path
from typing import Any

import typer

import xpcluster as xc

#: The characters that a share of 100% adds to a cluster's bar.
_BAR_WIDTH = 40


def print_palette_json(
    input_path: Path, result: "xc.Segmentation", output_path: Path | None
) -> None:
    """Print one line of JSON. `output_path` is the path of the rendered image, if any."""
    record = {
        "image": str(input_path),
        "k": len(result.palette),
        "palette": [_encode_color(color) for color in result.palette],
        "shares": result.shares.tolist(),
        "inertia": result.inertia,
    }
    if output_path:
        record["output"] = str(output_path)
    typer.echo(json.dumps(record))


def print_palette_table(result: "xc.Segmentation") -> None:
    """Print each cluster's number, color and share, with a colored bar in a terminal."""
    color_texts = [_format_value(_encode_color(color)) for color in result.palette]
    column_width = max(7, *map(len, color_texts))
    for cluster, (color, share) in enumerate(zip(result.palette, result.shares, strict=True)):
        line = f"{cluster:>3}  {color_texts[cluster]:>{column_width}}  {share:6.1%}"
        if sys.stdout.isatty():
            bar_length, rgb = 2 + round(share * _BAR_WIDTH), _convert_to_rgb(color)
            line += "  " + (typer.style(" " * bar_length, bg=rgb) if rgb else "#" * bar_length)
        typer.echo(line)


def _encode_color(color: Any) -> Any:
    """Return a number for gray, a hex string for 8- or 16-bit RGB, and otherwise a list."""
    if len(color) == 1:
        return color.item()
    return "#" + bytes(rgb).hex() if (rgb := _convert_to_rgb(color)) else color.tolist()


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(f"{_format_value(item):>6}" for item in value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _convert_to_rgb(color: Any) -> tuple[int, int, int] | None:
    if len(color) not in (1, 3) or color.dtype.name not in ("uint8", "uint16"):
        return None
    white_level = 256**color.itemsize - 1
    red, green, blue = (
        round(255 * value / white_level) for value in color.tolist() * (3 // len(color))
    )
    return red, green, blue
