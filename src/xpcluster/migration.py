"""Loading the pickles of release 0.1.0, which name private modules, classes and fields."""

import importlib
import io
import os
import pickle
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import xpcluster as xc
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.pickling import State, encode_pixel_data, legacy_state_converter


class _LegacyObject:
    """A placeholder class that an instance of a private 0.1.0 class is unpickled as."""


class _LegacyReadOptions(NamedTuple):
    nodata: Any
    channel_axis: Any


#: Qualified name in 0.1.0, without "xpcluster." -> its public name, or a placeholder class.
_LEGACY_GLOBALS: dict[str, str | type] = {
    "algorithms.choice.Choice": "Choice",
    "algorithms.choice.choose_k": "choose_k",
    "algorithms.dbscan.DBSCANFit": "DBSCANFit",
    "algorithms.dbscan.dbscan": "dbscan",
    "algorithms.distances.nearest": "nearest",
    "algorithms.distances.pairwise_distances": "pairwise_distances",
    "algorithms.distances.pdist": "pdist",
    "algorithms.fuzzy.FuzzyFit": "FuzzyFit",
    "algorithms.fuzzy.fuzzy_cmeans": "fuzzy_cmeans",
    "algorithms.gaussians.Gaussians": _LegacyObject,
    "algorithms.hierarchy.Tree": "Tree",
    "algorithms.hierarchy.linkage": "linkage",
    "algorithms.kmeans.KMeansFit": "KMeansFit",
    "algorithms.kmeans.kmeans": "kmeans",
    "algorithms.kshape.KShapeFit": "KShapeFit",
    "algorithms.kshape.kshape": "kshape",
    "algorithms.mixture.MixtureFit": "MixtureFit",
    "algorithms.mixture.gaussian_mixture": "gaussian_mixture",
    "algorithms.notices.ClusterWarning": "ClusterWarning",
    "algorithms.progress.Progress": "Progress",
    "algorithms.scores.calinski_harabasz": "calinski_harabasz",
    "algorithms.scores.davies_bouldin": "davies_bouldin",
    "algorithms.scores.silhouette": "silhouette",
    "algorithms.seeding.kmeans_plusplus": "kmeans_plusplus",
    "arrays.backends.asarray": "asarray",
    "arrays.backends.backends": "backends",
    "arrays.place.BackendError": "BackendError",
    "arrays.place.to_numpy": "to_numpy",
    "arrays.settings.config": "config",
    "estimators.centers.FuzzyCMeans": "FuzzyCMeans",
    "estimators.centers.KMeans": "KMeans",
    "estimators.dbscan.DBSCAN": "DBSCAN",
    "estimators.hierarchy.AgglomerativeClustering": "AgglomerativeClustering",
    "estimators.kshape.KShape": "KShape",
    "estimators.mixture.GaussianMixture": "GaussianMixture",
    "image.features.Features": _LegacyObject,
    "image.files.read.read_image": "read_image",
    "image.files.record.ImageFile": "ImageFile",
    "image.model.Model": "Model",
    "image.model.load_model": "load_model",
    "image.picture.Picture": _LegacyObject,
    "image.picture.Reading": _LegacyReadOptions,
    "image.pool.fit_model": "fit_model",
    "image.result.Segmentation": "Segmentation",
    "image.segment.segment": "segment",
    "plot.colors.cluster_colors": "plot.cluster_colors",
    "plot.curves.convergence": "plot.convergence",
    "plot.curves.profiles": "plot.profiles",
    "plot.curves.scores": "plot.scores",
    "plot.galleries.center_images": "plot.center_images",
    "plot.galleries.member_images": "plot.member_images",
    "plot.images.segmentation": "plot.segmentation",
    "plot.points.clusters": "plot.clusters",
    "plot.trees.dendrogram": "plot.dendrogram",
    "plot.trees.heatmap": "plot.heatmap",
    "rows.geometry.Geometry": _LegacyObject,
    "rows.transforms.Whitening": _LegacyObject,
    "table.layout.Grid": _LegacyObject,
    "table.read.Table": "Table",
    "table.read.read_table": "read_table",
}
#: Field of 0.1.0 -> key of state version 1. Unlisted fields lose a leading underscore.
_LEGACY_FIELDS = {
    "_bare": "raw_array",
    "_is_named": "has_name_column",
    "_kept": "kept_row_mask",
    "_like": "array_template",
    "_n_copies": "n_effective_rows",
    "_numeric": "numeric_column_indices",
    "_source": "image",
    "is_blank": "is_fully_excluded",
    "opaque": "max_opacity",
    "shapes": "norm_factors",
    "sources": "input_paths",
}
#: File signature -> the standard library module that decompresses the file.
_COMPRESSION_MODULES = {
    b"\x78": "zlib",
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"\x5d\x00": "lzma",
}
_LZ4_SIGNATURE, _ZIP_SIGNATURE = b"\x04\x22\x4d\x18", b"PK\x03\x04"


def migrate_pickle(source: str | os.PathLike[str] | bytes | BinaryIO) -> Any:
    """Load a pickle that any release of xpcluster wrote, including 0.1.0.

    Use it where ``pickle.load`` raises an error such as "No module named 'xpcluster.rows'". Pickle
    the result again to get a file that ``pickle.load`` reads in every later release.

    The pickle must be trusted: like ``pickle.load``, this function can run arbitrary code.

    Parameters
    ----------
    source : path, bytes or binary file object
        The output of ``pickle.dump``, ``joblib.dump`` or ``torch.save``. It may be compressed with
        zlib, gzip, bz2 or lzma. It is not modified.

    Returns
    -------
    object
        The pickled object, which may be a container of several results.

    Examples
    --------
    >>> import pickle
    >>> content = pickle.dumps(xc.kmeans([[0], [1], [10], [11]], 2))
    >>> xc.migrate_pickle(content).inertia
    1.0
    """
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            return migrate_pickle(file)
    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise ParameterTypeError(
            "source", f"must be a path, bytes or a binary file object, got {type(source).__name__}"
        )
    token = legacy_state_converter.set(_convert_state)
    try:
        return _load_file(source if source.seekable() else io.BytesIO(source.read()))
    finally:
        legacy_state_converter.reset(token)


class _JoblibFormatError(Exception):
    """The pickle contains arrays that only joblib's unpickler can read."""


class _LegacyNamesMixin:
    def find_class(self, module: str, name: str) -> Any:
        package, _, submodule = module.partition(".")
        if package == "xpcluster" and (target := _LEGACY_GLOBALS.get(f"{submodule}.{name}")):
            return attrgetter(target)(xc) if isinstance(target, str) else target
        try:
            return super().find_class(module, name)  # type: ignore[misc]
        except (AttributeError, ModuleNotFoundError) as error:
            if package != "xpcluster":
                raise
            raise pickle.UnpicklingError(
                f"xpcluster {xc.__version__} has no {module}.{name}: the pickle is from a later "
                "release, or holds Dask arrays, which only the release that wrote it can load"
            ) from error


class _Unpickler(_LegacyNamesMixin, pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "joblib.numpy_pickle":
            raise _JoblibFormatError
        return super().find_class(module, name)


def _load_file(file: BinaryIO) -> Any:
    start, header = file.tell(), file.read(8)
    file.seek(start)
    for signature, module_name in _COMPRESSION_MODULES.items():
        if header.startswith(signature):
            return _load_file(
                io.BytesIO(importlib.import_module(module_name).decompress(file.read()))
            )
    if header.startswith(_LZ4_SIGNATURE):
        raise ParameterValueError("source", "is compressed with LZ4: pass lz4.frame.open(source)")
    if header.startswith(_ZIP_SIGNATURE):
        import torch

        pickle_module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
        return torch.load(file, pickle_module=pickle_module, weights_only=False)
    try:
        return _Unpickler(file).load()
    except _JoblibFormatError:
        file.seek(start)
    return _load_joblib_file(file)


def _load_joblib_file(file: BinaryIO) -> Any:
    from joblib.numpy_pickle import NumpyUnpickler

    class JoblibUnpickler(_LegacyNamesMixin, NumpyUnpickler):  # type: ignore[misc]
        pass

    # The third parameter is `mmap_mode` before joblib 1.5, and `ensure_native_byte_order` since.
    return JoblibUnpickler("", file, None).load()


def _convert_state(class_name: str, legacy_state: State) -> State:
    """Return state version 1 for the instance dictionary of a public class of 0.1.0."""
    state = _convert_fields(legacy_state)
    if class_name == "Model":
        state |= state.pop("features") | state.pop("reading")._asdict()
    elif class_name == "Segmentation" and isinstance(state["image"], tuple):
        state["image"] = _load_deferred_image(*state["image"])
    return {"version": 1, **state}


def _convert_fields(fields: State) -> State:
    return {
        _LEGACY_FIELDS.get(name, name.removeprefix("_")): (
            _convert_fields(vars(value)) if isinstance(value, _LegacyObject) else value
        )
        for name, value in fields.items()
    }


def _load_deferred_image(
    image_file: Any, mask: Any, options: _LegacyReadOptions, expands_to_rgb: bool
) -> State:
    """Return the "image" entry for a large NumPy image, which 0.1.0 pickled as loader arguments."""
    from xpcluster.image.pixel_data import ReadOptions, as_pixel_data

    read_options = ReadOptions(nodata=options.nodata, channel_axis=options.channel_axis)
    pixel_data = as_pixel_data(image_file, mask, read_options)
    return encode_pixel_data(pixel_data.expand_to_rgb() if expands_to_rgb else pixel_data)
