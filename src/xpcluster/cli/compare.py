"""``xpcluster compare``"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import xpcluster as xc


def print_comparison(
    image: Annotated[
        Path | None,
        Argument(help="An image file; by default, a synthetic image.", metavar="[IMAGE]"),
    ] = None,
    k: Annotated[int, Option("-k", min=1, help="The number of colors.")] = 8,
    seed: Annotated[int, Option("--seed", min=0, help="The seed for every backend.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Segment one image on every available backend, and show time, inertia and agreement."""
    from xpcluster.comparison import compare_backends, create_synthetic_image

    image_file = xc.read_image(image) if image else create_synthetic_image()
    if not as_json:
        typer.echo(f"{'backend':<12}{'kernels':<10}{'seconds':>9}{'inertia':>14}{'agreement':>11}")
    for result in compare_backends(image_file, k, seed):
        record = {
            "backend": result.backend,
            "kernels": result.kernels,
            "seconds": result.seconds,
            "inertia": result.inertia,
            "agreement": result.agreement,
        }
        line = (
            f"{result.backend:<12}{result.kernels:<10}{result.seconds:9.4f}"
            f"{result.inertia:14.6g}{result.agreement:11.3%}"
        )
        typer.echo(json.dumps(record) if as_json else line)
