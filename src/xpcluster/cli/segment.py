"""``xpcluster segment``"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import xpcluster as xc
from xpcluster.cli.palette import print_palette_json, print_palette_table
from xpcluster.cli.terminal import (
    escape_control_characters,
    format_error,
    get_user_error_types,
    print_note,
)

#: The flags that configure a fit, and so conflict with --model.
_FIT_FLAGS = (
    "-k",
    "--method",
    "--space",
    "--scale",
    "--spatial",
    "--smooth",
    "--min-size",
    "--seed",
    "--shared-palette",
    "--save-model",
)


def segment_images(
    context: typer.Context,
    images: Annotated[
        list[Path],
        Argument(help="PNG, JPEG, WebP, GIF, BMP, TIFF, .npy or Zarr.", metavar="IMAGE..."),
    ],
    k: Annotated[int, Option("-k", min=1, help="The number of colors.")] = 6,
    output_path: Annotated[
        Path | None,
        Option("-o", "--output", help="The recolored image, or a directory.", metavar="OUT"),
    ] = None,
    method: Annotated[str, Option("--method", help="kmeans, fuzzy or gmm.")] = "kmeans",
    space: Annotated[str, Option("--space", help="raw, lab, ab, lightness or oklab.")] = "raw",
    mask_path: Annotated[
        Path | None, Option("--mask", help="An image in which white keeps a pixel.", metavar="FILE")
    ] = None,
    nodata: Annotated[
        str,
        Option(
            "--nodata",
            help="auto (the file's tag), none, a number, or a color: 0,0,255 or #0000ff.",
        ),
    ] = "auto",
    channel_axis: Annotated[
        str,
        Option(
            "--channel-axis",
            help="For .npy and TIFF stacks: auto, an axis, or none for a gray volume.",
        ),
    ] = "auto",
    scale: Annotated[
        str, Option("--scale", help="none, or standard to put all bands on one scale.")
    ] = "none",
    spatial: Annotated[
        float, Option("--spatial", min=0, help="The weight of pixel positions.")
    ] = 0,
    smooth: Annotated[
        int, Option("--smooth", min=1, help="The odd width of a smoothing window.")
    ] = 1,
    min_size: Annotated[
        int, Option("--min-size", min=0, help="Merge regions of fewer pixels.")
    ] = 1,
    shared_palette: Annotated[
        bool, Option("--shared-palette", help="Fit one palette to all the images.")
    ] = False,
    labels_path: Annotated[
        Path | None, Option("--labels", help="Each pixel's cluster number.", metavar="FILE")
    ] = None,
    mask_directory: Annotated[
        Path | None,
        Option("--masks", help="A directory for a mask of each cluster.", metavar="DIR"),
    ] = None,
    membership_directory: Annotated[
        Path | None, Option("--memberships", help="A directory for membership maps.", metavar="DIR")
    ] = None,
    plot_path: Annotated[
        Path | None, Option("--plot", help="A figure of the image and the result.", metavar="FILE")
    ] = None,
    save_model_path: Annotated[
        Path | None, Option("--save-model", help="Save the model as JSON.", metavar="FILE")
    ] = None,
    model_path: Annotated[
        Path | None, Option("--model", help="Label with a saved model.", metavar="FILE")
    ] = None,
    device: Annotated[str, Option("--device", help="cpu, cuda or cuda:N.")] = "cpu",
    stream: Annotated[
        bool | None, Option("--stream/--no-stream", help="Work tile by tile; by default, if large.")
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(
            "--scheduler", help="Stream on the Dask cluster at this address.", metavar="ADDRESS"
        ),
    ] = None,
    seed: Annotated[int, Option("--seed", min=0, help="The same seed gives the same result.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each image.")] = False,
) -> None:
    """Cluster each image's pixels by color, and print the palette."""
    # Imported here, so that --help does not import NumPy.
    from xpcluster.arrays.context import HOST
    from xpcluster.arrays.dispatch import select_compute_context
    from xpcluster.cli.outputs import OutputPaths, resolve_output_paths
    from xpcluster.cli.streaming import SourceOpener, connect_to_scheduler
    from xpcluster.files import check_distinct_paths, check_output_path
    from xpcluster.image.fit_model import ColorAccumulator
    from xpcluster.image.fitting import SegmentOptions
    from xpcluster.image.model import apply_model, get_parameters
    from xpcluster.image.pixel_data import ReadOptions, check_read_options
    from xpcluster.image.segment import segment_source

    read_options = check_read_options(_parse_nodata(nodata), _parse_channel_axis(channel_axis))
    explicit_flags, has_multiple_images = _get_explicit_flags(context), len(images) > 1
    if model_path and (conflicts := [flag for flag in _FIT_FLAGS if flag in explicit_flags]):
        raise ValueError(f"--model has its own settings, so it conflicts with {conflicts[0]}")
    if scheduler and stream is False:
        raise ValueError("--scheduler implies --stream, so it conflicts with --no-stream")
    if save_model_path and has_multiple_images and not shared_palette:
        raise ValueError("--save-model saves one model, so several images need --shared-palette")
    model = xc.load_model(model_path) if model_path else None
    if model:
        saved_options = get_parameters(model).read_options
        read_options = ReadOptions(
            (read_options if "--nodata" in explicit_flags else saved_options).nodata,
            (read_options if "--channel-axis" in explicit_flags else saved_options).channel_axis,
        )
    options = SegmentOptions(
        k, read_options, method, space, scale, spatial, smooth, min_size, seed, sys.stderr.isatty()
    )
    if not scheduler:  # Validates the device. With a scheduler, only workers may have it.
        select_compute_context(HOST, device)

    outputs_per_image = resolve_output_paths(
        images,
        OutputPaths(output_path, labels_path, plot_path, mask_directory, membership_directory),
    )
    output_files = [
        flag_and_path
        for outputs in outputs_per_image
        for flag_and_path in outputs.iterate_files(model.k if model else k)
    ]
    if save_model_path:
        check_output_path(save_model_path)
        output_files.append(("--save-model", save_model_path))
    input_files = [("the input", image_path) for image_path in images]
    input_files += [("--mask", mask_path)] if mask_path else []
    input_files += [("--model", model_path)] if model_path else []
    check_distinct_paths(input_files, output_files)
    opener = SourceOpener(
        mask=xc.read_image(mask_path) if mask_path else None,
        read_options=read_options,
        device=device,
        min_size=model.min_size if model else min_size,
        spatial=model.spatial if model else spatial,
        stream=True if scheduler else stream,
    )
    if scheduler:
        context.with_resource(connect_to_scheduler(scheduler))

    failures = _FailureLog(has_multiple_images)
    if shared_palette and has_multiple_images:
        accumulator = ColorAccumulator(options, device)
        for image_path, outputs in zip(images, outputs_per_image, strict=True):
            with failures.catch_errors(image_path):
                accumulator.add_image(
                    opener.open_source(image_path, outputs, for_shared_palette=True)
                )
        model = accumulator.fit_model()
    for image_path, outputs in zip(images, outputs_per_image, strict=True):
        if image_path in failures.image_paths:
            continue
        with failures.catch_errors(image_path):
            source = opener.open_source(image_path, outputs)
            outputs.create_directories()
            outputs.check_formats(source)
            result = apply_model(model, source) if model else segment_source(source, options)
            outputs.write_files(result)
            if save_model_path:
                result.model.save(save_model_path)
        if image_path in failures.image_paths:
            continue
        if as_json:
            print_palette_json(image_path, result, outputs.image)
            continue
        if has_multiple_images:
            heading = f"{image_path} -> {outputs.image}" if output_path else str(image_path)
            typer.echo(escape_control_characters(heading))
        print_palette_table(result)
    if failures.image_paths:
        print_note(f"error: {len(failures.image_paths)} of {len(images)} images failed")
        raise typer.Exit(1)


class _FailureLog:
    """With several images, prints and records each image's error instead of raising it."""

    def __init__(self, has_multiple_images: bool) -> None:
        self._has_multiple_images = has_multiple_images
        self.image_paths: set[Path] = set()

    @contextmanager
    def catch_errors(self, image_path: Path) -> Iterator[None]:
        try:
            yield
        except get_user_error_types() as error:
            if not self._has_multiple_images:
                raise
            message = format_error(error)
            prefix = "" if message.startswith(str(image_path)) else f"{image_path}: "
            print_note(f"error: {prefix}{message}")
            self.image_paths.add(image_path)


def _get_explicit_flags(context: typer.Context) -> set[str]:
    """Return the flags that the user set, even if to their default values."""
    flags = set()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source is not None and source.name != "DEFAULT":
            flags.update(parameter.opts)
    return flags


def _parse_nodata(text: str) -> Any:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    try:
        values = tuple(bytes.fromhex(text[1:]) if text[:1] == "#" else map(float, text.split(",")))
        return values if values[1:] else values[0]
    except (ValueError, IndexError):
        raise ValueError(
            f"--nodata must be auto, none, a number or a color, got {text!r}"
        ) from None


def _parse_channel_axis(text: str) -> int | str | None:
    if text.removeprefix("-").isdecimal():
        return int(text)
    if text.lower() not in ("auto", "none"):
        raise ValueError(f"--channel-axis must be auto, none or a number, got {text!r}")
    return "auto" if text.lower() == "auto" else None
