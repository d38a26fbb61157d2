"""The pickled state of each public class.

A state is a dict with a "version" key. Its other keys are hard-coded here rather than derived from
field names, and its values are built-in types, arrays and public objects, so the format does not
depend on any private name. The keys of a released version are frozen: to change them, increment
`STATE_VERSION`, convert the earlier states in `decode_state`, and add golden files to
tests/pickles.

The image and table modules are imported lazily, so that unpickling a result such as `KMeansFit`
does not require their dependencies.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any, TypeAlias

import xpcluster as xc
from xpcluster.algorithms.gaussians import Gaussians
from xpcluster.preprocessing.geometry import Geometry
from xpcluster.preprocessing.transforms import Whitening

if TYPE_CHECKING:
    from xpcluster.algorithms.fits import Fit
    from xpcluster.image.pixel_data import PixelData

STATE_VERSION = 1

State: TypeAlias = dict[str, Any]

#: Set by `migrate_pickle`: maps a public class name and an unversioned state to a versioned state.
legacy_state_converter: ContextVar[Callable[[str, State], State] | None] = ContextVar(
    "legacy_state_converter", default=None
)


def encode_state(instance: Any) -> State:
    """Return the versioned state of an instance of a public class, or of a subclass of one."""
    class_name = _get_public_class_name(type(instance))
    encode = _encode_estimator if class_name in _ESTIMATOR_NAMES else _CODECS[class_name][0]
    return {"version": STATE_VERSION, **encode(instance)}


def decode_state(cls: type, state: State) -> dict[str, Any]:
    """Return the instance attributes that `state` describes."""
    class_name = _get_public_class_name(cls)
    if class_name in _ESTIMATOR_NAMES:
        if not {"version", "attributes"} <= state.keys():
            return state  # The instance dictionary, from 0.1.0 or a subclass's `__getstate__`.
        _check_version(class_name, state["version"])
        return _decode_estimator(state)
    if "version" not in state:
        if (convert_legacy_state := legacy_state_converter.get()) is None:
            raise UnpicklingError(
                f"this {class_name} was pickled by xpcluster 0.1.0: "
                "load it with xpcluster.migrate_pickle"
            )
        state = convert_legacy_state(class_name, state)
    _check_version(class_name, state["version"])
    return dict(vars(_CODECS[class_name][1](state)))


def _get_public_class_name(cls: type) -> str:
    return next(base.__name__ for base in cls.__mro__ if base.__module__ == "xpcluster")


def _check_version(class_name: str, version: int) -> None:
    if version > STATE_VERSION:
        raise UnpicklingError(
            f"this {class_name} was pickled with state version {version}, but xpcluster "
            f"{xc.__version__} reads versions up to {STATE_VERSION}: upgrade xpcluster"
        )


def _encode_geometry(geometry: Geometry) -> State:
    whitening = geometry.whitening
    return {
        "metric": geometry.metric,
        "whitening": whitening
        and {"origin": whitening.origin, "matrix": whitening.matrix, "inverse": whitening.inverse},
        "norm_factors": geometry.norm_factors,
    }


def _decode_geometry(state: State) -> Geometry:
    whitening = state["whitening"]
    return Geometry(
        metric=state["metric"],
        whitening=whitening
        and Whitening(
            origin=whitening["origin"], matrix=whitening["matrix"], inverse=whitening["inverse"]
        ),
        norm_factors=state["norm_factors"],
    )


def _encode_gaussians(gaussians: Gaussians) -> State:
    return {
        "covariance": gaussians.covariance,
        "proportions": gaussians.proportions,
        "factors": gaussians.factors,
    }


def _decode_gaussians(state: State) -> Gaussians:
    return Gaussians(
        covariance=state["covariance"], proportions=state["proportions"], factors=state["factors"]
    )


def _encode_base_fit(fit: Fit) -> State:
    return {
        "labels": fit.labels,
        "centers": fit.centers,
        "converged": fit.converged,
        "history": fit.history,
    }


def _decode_base_fit(state: State) -> dict[str, Any]:
    """Return the constructor arguments that every `Fit` has."""
    return {key: state[key] for key in ("labels", "centers", "converged", "history")}


def _encode_kmeans_fit(fit: xc.KMeansFit) -> State:
    return {
        **_encode_base_fit(fit),
        "geometry": _encode_geometry(fit._geometry),
        "inertia": fit.inertia,
    }


def _decode_kmeans_fit(state: State) -> xc.KMeansFit:
    return xc.KMeansFit(
        **_decode_base_fit(state),
        _geometry=_decode_geometry(state["geometry"]),
        inertia=state["inertia"],
    )


def _encode_fuzzy_fit(fit: xc.FuzzyFit) -> State:
    return {
        **_encode_base_fit(fit),
        "geometry": _encode_geometry(fit._geometry),
        "objective": fit.objective,
        "m": fit.m,
        "partition_coefficient": fit.partition_coefficient,
        "xie_beni": fit.xie_beni,
    }


def _decode_fuzzy_fit(state: State) -> xc.FuzzyFit:
    return xc.FuzzyFit(
        **_decode_base_fit(state),
        _geometry=_decode_geometry(state["geometry"]),
        objective=state["objective"],
        m=state["m"],
        partition_coefficient=state["partition_coefficient"],
        xie_beni=state["xie_beni"],
    )


def _encode_mixture_fit(fit: xc.MixtureFit) -> State:
    return {
        **_encode_base_fit(fit),
        "log_likelihood": fit.log_likelihood,
        "bic": fit.bic,
        "aic": fit.aic,
        "gaussians": _encode_gaussians(fit._gaussians),
        "total_weight": fit._total_weight,
        "n_effective_rows": fit._n_effective_rows,
    }


def _decode_mixture_fit(state: State) -> xc.MixtureFit:
    return xc.MixtureFit(
        **_decode_base_fit(state),
        log_likelihood=state["log_likelihood"],
        bic=state["bic"],
        aic=state["aic"],
        _gaussians=_decode_gaussians(state["gaussians"]),
        _total_weight=state["total_weight"],
        _n_effective_rows=state["n_effective_rows"],
    )


def _encode_kshape_fit(fit: xc.KShapeFit) -> State:
    return {**_encode_base_fit(fit), "inertia": fit.inertia}


def _decode_kshape_fit(state: State) -> xc.KShapeFit:
    return xc.KShapeFit(**_decode_base_fit(state), inertia=state["inertia"])


def _encode_dbscan_fit(fit: xc.DBSCANFit) -> State:
    return {"labels": fit.labels, "core": fit.core, "k": fit.k, "n_noise": fit._n_noise}


def _decode_dbscan_fit(state: State) -> xc.DBSCANFit:
    return xc.DBSCANFit(
        labels=state["labels"], core=state["core"], k=state["k"], _n_noise=state["n_noise"]
    )


def _encode_tree(tree: xc.Tree) -> State:
    return {"matrix": tree.matrix, "method": tree.method, "array_template": tree._array_template}


def _decode_tree(state: State) -> xc.Tree:
    return xc.Tree(
        matrix=state["matrix"], method=state["method"], _array_template=state["array_template"]
    )


def _encode_choice(choice: xc.Choice) -> State:
    return {
        "k": choice.k,
        "fit": choice.fit,
        "scores": choice.scores,
        "by": choice.by,
        "silhouette_sample": choice.silhouette_sample,
    }


def _decode_choice(state: State) -> xc.Choice:
    return xc.Choice(
        k=state["k"],
        fit=state["fit"],
        scores=state["scores"],
        by=state["by"],
        silhouette_sample=state["silhouette_sample"],
    )


def _encode_progress(progress: xc.Progress) -> State:
    return {
        "stage": progress.stage,
        "step": progress.step,
        "total": progress.total,
        "objective": progress.objective,
    }


def _decode_progress(state: State) -> xc.Progress:
    return xc.Progress(
        stage=state["stage"], step=state["step"], total=state["total"], objective=state["objective"]
    )


def _encode_model(model: xc.Model) -> State:
    parameters = model._parameters
    transform = parameters.feature_transform
    return {
        "palette": parameters.palette,
        "centers": parameters.centers,
        "space": transform.space,
        "offsets": transform.offsets,
        "scales": transform.scales,
        "spatial": transform.spatial,
        "position_weight": transform.position_weight,
        "geometry": _encode_geometry(parameters.geometry),
        "m": parameters.m,
        "gaussians": parameters.gaussians and _encode_gaussians(parameters.gaussians),
        "smooth": parameters.smooth,
        "min_size": parameters.min_size,
        "converged": parameters.converged,
        "nodata": parameters.read_options.nodata,
        "channel_axis": parameters.read_options.channel_axis,
    }


def _decode_model(state: State) -> xc.Model:
    from xpcluster.image.features import FeatureTransform
    from xpcluster.image.parameters import ModelParameters
    from xpcluster.image.pixel_data import ReadOptions

    parameters = ModelParameters(
        palette=state["palette"],
        centers=state["centers"],
        feature_transform=FeatureTransform(
            space=state["space"],
            offsets=state["offsets"],
            scales=state["scales"],
            spatial=state["spatial"],
            position_weight=state["position_weight"],
        ),
        geometry=_decode_geometry(state["geometry"]),
        m=state["m"],
        gaussians=state["gaussians"] and _decode_gaussians(state["gaussians"]),
        smooth=state["smooth"],
        min_size=state["min_size"],
        converged=state["converged"],
        read_options=ReadOptions(nodata=state["nodata"], channel_axis=state["channel_axis"]),
    )
    return xc.Model(parameters)


def encode_pixel_data(pixel_data: PixelData) -> State:
    """Return the "image" entry of a segmentation's state.

    `origin` and `longest_side` are omitted, because they are set only for a tile.
    """
    return {
        "pixels": pixel_data.pixels,
        "shape": pixel_data.shape,
        "channel_axis": pixel_data.channel_axis,
        "opacity": pixel_data.opacity,
        "max_opacity": pixel_data.max_opacity,
        "georeferencing": pixel_data.georeferencing,
        "nodata": pixel_data.nodata,
        "input_paths": [os.fspath(path) for path in pixel_data.input_paths],
        "is_fully_excluded": pixel_data.is_fully_excluded,
    }


def _decode_pixel_data(state: State) -> PixelData:
    from xpcluster.image.pixel_data import PixelData

    return PixelData(
        pixels=state["pixels"],
        shape=state["shape"],
        channel_axis=state["channel_axis"],
        opacity=state["opacity"],
        max_opacity=state["max_opacity"],
        georeferencing=state["georeferencing"],
        nodata=state["nodata"],
        input_paths=tuple(map(Path, state["input_paths"])),
        is_fully_excluded=state["is_fully_excluded"],
    )


def _encode_segmentation(segmentation: xc.Segmentation) -> State:
    from xpcluster.image.memory_source import MemorySource

    source = segmentation._source
    return {
        "labels": segmentation.labels,
        "palette": segmentation.palette,
        "centers": segmentation.centers,
        "shares": segmentation.shares,
        "inertia": segmentation.inertia,
        "model": segmentation.model,
        # A Dask-backed source is stored as is. As with Dask labels, the pickle can be sent
        # to a worker, but another release of xpcluster cannot load it.
        "image": encode_pixel_data(source.pixel_data)
        if isinstance(source, MemorySource)
        else source,
    }


def _decode_segmentation(state: State) -> xc.Segmentation:
    from xpcluster.image.memory_source import MemorySource

    image = state["image"]
    return xc.Segmentation(
        labels=state["labels"],
        palette=state["palette"],
        centers=state["centers"],
        shares=state["shares"],
        inertia=state["inertia"],
        model=state["model"],
        _source=MemorySource(_decode_pixel_data(image)) if isinstance(image, dict) else image,
    )


def _encode_image_file(file: xc.ImageFile) -> State:
    return {
        "pixels": file.pixels,
        "alpha": file.alpha,
        "nodata": file.nodata,
        "georeferencing": file.georeferencing,
        "path": file.path and os.fspath(file.path),
        "raw_array": file._raw_array,
    }


def _decode_image_file(state: State) -> xc.ImageFile:
    return xc.ImageFile(
        pixels=state["pixels"],
        alpha=state["alpha"],
        nodata=state["nodata"],
        georeferencing=state["georeferencing"],
        path=state["path"] and Path(state["path"]),
        _raw_array=state["raw_array"],
    )


def _encode_table(table: xc.Table) -> State:
    grid = table._grid
    return {
        "values": table.values,
        "columns": table.columns,
        "names": table.names,
        "dropped": table.dropped,
        "notes": table.notes,
        "grid": {
            "headers": grid.headers,
            "aliases": grid.aliases,
            "cells": grid.cells,
            "row_numbers": grid.row_numbers,
            "sep": grid.sep,
            "notes": grid.notes,
        },
        "kept_row_mask": table._kept_row_mask,
        "numeric_column_indices": sorted(table._numeric_column_indices),
        "has_name_column": table._has_name_column,
    }


def _decode_table(state: State) -> xc.Table:
    from xpcluster.table.layout import Grid

    grid = state["grid"]
    return xc.Table(
        values=state["values"],
        columns=state["columns"],
        names=state["names"],
        dropped=state["dropped"],
        notes=state["notes"],
        _grid=Grid(
            headers=grid["headers"],
            aliases=grid["aliases"],
            cells=grid["cells"],
            row_numbers=grid["row_numbers"],
            sep=grid["sep"],
            notes=grid["notes"],
        ),
        _kept_row_mask=state["kept_row_mask"],
        _numeric_column_indices=frozenset(state["numeric_column_indices"]),
        _has_name_column=state["has_name_column"],
    )


def _encode_estimator(estimator: Any) -> State:
    """Nest the instance dictionary, so that a user's "version" attribute cannot collide."""
    attributes = dict(vars(estimator))
    return {
        "fit": attributes.pop("_result", None),
        "n_features_out": attributes.pop("_n_features_out", None),
        "attributes": attributes,
    }


def _decode_estimator(state: State) -> dict[str, Any]:
    private_attributes = {"_result": state["fit"], "_n_features_out": state["n_features_out"]}
    attributes: dict[str, Any] = state["attributes"]
    return attributes | {
        name: value for name, value in private_attributes.items() if value is not None
    }


_ESTIMATOR_NAMES = {
    "AgglomerativeClustering",
    "DBSCAN",
    "FuzzyCMeans",
    "GaussianMixture",
    "KMeans",
    "KShape",
}
#: Public class name -> (encoder, decoder).
_CODECS: dict[str, tuple[Callable[[Any], State], Callable[[State], Any]]] = {
    "Choice": (_encode_choice, _decode_choice),
    "DBSCANFit": (_encode_dbscan_fit, _decode_dbscan_fit),
    "FuzzyFit": (_encode_fuzzy_fit, _decode_fuzzy_fit),
    "ImageFile": (_encode_image_file, _decode_image_file),
    "KMeansFit": (_encode_kmeans_fit, _decode_kmeans_fit),
    "KShapeFit": (_encode_kshape_fit, _decode_kshape_fit),
    "MixtureFit": (_encode_mixture_fit, _decode_mixture_fit),
    "Model": (_encode_model, _decode_model),
    "Progress": (_encode_progress, _decode_progress),
    "Segmentation": (_encode_segmentation, _decode_segmentation),
    "Table": (_encode_table, _decode_table),
    "Tree": (_encode_tree, _decode_tree),
}
