"""The output files of ``xpcluster segment``, which are named and checked before any computation."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xpcluster as xc
from xpcluster.cli import figures
from xpcluster.files import check_output_directory, check_output_path
from xpcluster.image.output import formats
from xpcluster.image.source import ImageSource

#: The maximum number of clusters whose mask and membership paths are checked for collisions.
_MAX_CHECKED_MAPS = 2**16


class OutputPaths(NamedTuple):
    """The paths as given on the command line, or as resolved for one image."""

    #: The rendered image (--output).
    image: Path | None
    labels: Path | None
    plot: Path | None
    mask_directory: Path | None
    membership_directory: Path | None
    #: The prefix of the file names of masks and membership maps.
    map_prefix: str = ""

    @property
    def mask_name(self) -> str:
        return f"{self.map_prefix}mask"

    @property
    def membership_name(self) -> str:
        return f"{self.map_prefix}membership"

    def create_directories(self) -> None:
        """Create the directories of the image, the labels and the plot."""
        for path in filter(None, (self.image, self.labels, self.plot)):
            path.parent.mkdir(exist_ok=True)

    def check_formats(self, source: ImageSource) -> None:
        """Raise if the file formats cannot store the results for `source`."""
        # The source that writes the results: tiled for a lazy image, and otherwise in memory.
        result_source = source.result_source
        if self.image:
            result_source.check_image_path(self.image, source.pixel_prototype)
        if self.labels:
            result_source.check_band_path(self.labels)

    def write_files(self, result: "xc.Segmentation") -> None:
        """Write every requested output."""
        if self.image:
            result.save(self.image)
        if self.labels:
            result.save_labels(self.labels)
        if self.mask_directory:
            result.save_masks(self.mask_directory, self.mask_name)
        if self.membership_directory:
            result.save_memberships(self.membership_directory, self.membership_name)
        if self.plot:
            figures.save_figure(xc.plot.segmentation(result), self.plot)

    def iterate_files(self, k: int) -> Iterator[tuple[str, Path]]:
        """Yield (flag, path) for each file that may be written."""
        for flag, path in (
            ("--output", self.image),
            ("--labels", self.labels),
            ("--plot", self.plot),
        ):
            if path:
                yield flag, path
        for flag, directory, name in (
            ("--masks", self.mask_directory, self.mask_name),
            ("--memberships", self.membership_directory, self.membership_name),
        ):
            if directory:
                for suffix in ".png", ".tif":
                    paths = formats.get_map_paths(
                        directory, name, min(k, _MAX_CHECKED_MAPS), suffix
                    )
                    yield from ((flag, path) for path in paths)


def resolve_output_paths(input_paths: list[Path], requested: OutputPaths) -> list[OutputPaths]:
    """Return each image's output paths. Files in an output directory are named after the image."""
    has_multiple_images = len(input_paths) > 1
    image_directory = _resolve_directory(
        "--output", requested.image, formats.IMAGE_SUFFIXES, has_multiple_images
    )
    label_directory = _resolve_directory(
        "--labels", requested.labels, formats.LABEL_SUFFIXES, has_multiple_images
    )
    plot_directory = _resolve_directory(
        "--plot", requested.plot, figures.SUFFIXES, has_multiple_images
    )
    for directory in filter(None, (requested.mask_directory, requested.membership_directory)):
        check_output_directory(directory)
    if requested.plot:
        figures.import_plot_module()

    def resolve_paths(input_path: Path, stem: str) -> OutputPaths:
        suffix = ".tif" if formats.is_array_format(input_path) or input_path.is_dir() else ".png"
        paths = requested._replace(map_prefix=f"{stem}-" if has_multiple_images else "")
        if image_directory:
            _check_no_sibling_overwrite(
                output_path := image_directory / f"{stem}{suffix}", input_path
            )
            paths = paths._replace(image=output_path)
        if label_directory:
            paths = paths._replace(labels=label_directory / f"{stem}-labels{suffix}")
        if plot_directory:
            paths = paths._replace(plot=plot_directory / f"{stem}-plot.png")
        return paths

    return list(map(resolve_paths, input_paths, _iterate_unique_stems(input_paths)))


def _resolve_directory(
    flag: str, path: Path | None, suffixes: tuple[str, ...], has_multiple_images: bool
) -> Path | None:
    """Validate the `path` of `flag`. Return it if it names a directory, and None for a file."""
    if not path:
        return None
    if (
        path.is_dir()
        or not path.suffix
        or (has_multiple_images and path.suffix.lower() not in suffixes)
    ):
        check_output_directory(path)
        return path
    if has_multiple_images:
        raise ValueError(f"with several images, {flag} must name a directory, got {path}")
    check_output_path(path, suffixes)
    return None


def _check_no_sibling_overwrite(output_path: Path, input_path: Path) -> None:
    """Raise if `output_path` would overwrite another file in the directory of `input_path`.

    For example, the output for a.jpg is named a.png, which may be an unrelated image.
    """
    if (
        output_path.exists()
        and output_path.parent.samefile(input_path.parent)
        and output_path.name != input_path.name
    ):
        raise ValueError(
            f"--output would overwrite {output_path} in the input's directory: specify another one"
        )


def _iterate_unique_stems(input_paths: list[Path]) -> Iterator[str]:
    """Yield each image's stem, with "-2", "-3" and so on appended to duplicates.

    Stems are compared ignoring case, because some file systems are case-insensitive.
    """
    used_stems, last_numbers = {path.stem.casefold() for path in input_paths}, Counter[str]()
    for path in input_paths:
        stem, folded_stem = path.stem, path.stem.casefold()
        while last_numbers[folded_stem] and stem.casefold() in used_stems:
            last_numbers[folded_stem] += 1
            stem = f"{path.stem}-{last_numbers[folded_stem]}"
        last_numbers[folded_stem] = last_numbers[folded_stem] or 1
        used_stems.add(stem.casefold())
        yield stem
