"""Model parameters as JSON. docs/models.md describes the format.

Every release must open the files of all earlier ones: a change to the format needs a new version,
a migration here, and a golden file in tests/models. Keys are hard-coded, not derived from field
names.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from xpcluster.algorithms.gaussians import COVARIANCE_TYPES, Gaussians, get_diagonals
from xpcluster.algorithms.registry import check_method
from xpcluster.arrays.context import Array
from xpcluster.arrays.options import check_choice, check_count, check_non_negative
from xpcluster.files import FilePath, check_output_path, open_atomic
from xpcluster.image.features import FeatureTransform
from xpcluster.image.output.formats import IMAGE_SUFFIXES
from xpcluster.image.parameters import ModelParameters
from xpcluster.image.pixel_data import check_read_options
from xpcluster.image.smoothing import check_smooth
from xpcluster.image.spaces import SPACES, count_space_features
from xpcluster.preprocessing.geometry import Geometry
from xpcluster.preprocessing.metrics import METRICS
from xpcluster.preprocessing.transforms import Whitening

FORMAT_NAME, FORMAT_VERSION = "xpcluster model", 2

_CENTER_DTYPES = ("float32", "float64")
_PIXEL_DTYPES = (
    "bool",
    "float16",
    *_CENTER_DTYPES,
    *(f"{prefix}int{n_bits}" for prefix in ("u", "") for n_bits in (8, 16, 32, 64)),
)


def write_parameters(path: FilePath, parameters: ModelParameters) -> None:
    """Write `parameters` to `path` atomically, with one key per line."""
    if check_output_path(path) in (*IMAGE_SUFFIXES, ".gif", ".bmp"):
        raise ValueError(f"cannot write {path}: a model is not an image; use .json")
    lines = (
        f'  "{key}": {json.dumps(value, default=np.ndarray.tolist, allow_nan=False)}'
        for key, value in _build_document(parameters).items()
    )
    with open_atomic(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_parameters(path: FilePath) -> ModelParameters:
    """Read and validate a model file of any supported version."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a model: it is not JSON, or is truncated") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise ValueError(f"{path} is not a model that xpcluster saved")
    if (version := document.get("version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}, but this xpcluster reads only up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    try:
        return _parse_document(document | {"mixture": None} if version == 1 else document)
    except KeyError as error:
        raise ValueError(f"{path} is a damaged model: it has no {error}") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is a damaged model: {error}") from error


def _build_document(parameters: ModelParameters) -> dict[str, Any]:
    geometry, transform = parameters.geometry, parameters.feature_transform
    whitening, gaussians = geometry.whitening, parameters.gaussians
    scaling = {"offsets": transform.offsets, "scales": transform.scales}
    mixture = gaussians and {
        "covariance": gaussians.covariance,
        "proportions": gaussians.proportions,
        "factors": gaussians.factors,
    }
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "method": parameters.method,
        "m": parameters.m,
        "converged": parameters.converged,
        "metric": geometry.metric,
        "whitening": whitening and {"origin": whitening.origin, "matrix": whitening.matrix},
        "shapes": geometry.norm_factors,
        "mixture": mixture,
        "space": transform.space,
        "scaling": None if transform.scales is None else scaling,
        "spatial": transform.spatial,
        "position_weight": transform.position_weight,
        "smooth": parameters.smooth,
        "min_size": parameters.min_size,
        "nodata": parameters.read_options.nodata,
        "channel_axis": parameters.read_options.channel_axis,
        "center_type": parameters.centers.dtype.name,
        "centers": parameters.centers,
        "pixel_type": parameters.palette.dtype.name,
        "palette": parameters.palette,
    }


def _parse_document(document: dict[str, Any]) -> ModelParameters:
    method_spec, metric = check_method(document["method"], {}, "a model")
    is_mixture, m = method_spec.fits_gaussians, None
    if not is_mixture:
        _, metric = check_method(method_spec.name, {"metric": document["metric"]}, "a model")
        m = check_non_negative("m", document["m"]) if method_spec.has_fuzzy_exponent else None
    if m is not None and m <= 1:
        raise ValueError(f"m must be above 1, got {m}")
    pixel_dtype = check_choice("pixel_type", document["pixel_type"], _PIXEL_DTYPES)
    palette = _parse_array(document, "palette", (None, None), pixel_dtype)
    space = check_choice("space", document["space"], SPACES)
    k, n_color_features = len(palette), count_space_features(space, palette.shape[1])
    center_dtype = check_choice("center_type", document["center_type"], _CENTER_DTYPES)
    centers = _parse_array(document, "centers", (k, None), center_dtype)
    spatial, n_features = check_non_negative("spatial", document["spatial"]), centers.shape[1]
    if n_features - n_color_features not in ((2, 3) if spatial else (0,)):
        raise ValueError(f"centers cannot have {n_features} columns")
    offsets, scales = _parse_scaling(document["scaling"], n_color_features)
    position_weight = check_non_negative("position_weight", document["position_weight"])
    return ModelParameters(
        palette=palette,
        centers=centers,
        feature_transform=FeatureTransform(space, offsets, scales, spatial, position_weight),
        geometry=_parse_geometry(document, metric, k, n_features),
        m=m,
        gaussians=_parse_gaussians(document["mixture"], k, n_features) if is_mixture else None,
        smooth=check_smooth(document["smooth"]),
        min_size=check_count("min_size", document["min_size"]),
        converged=bool(document["converged"]),
        read_options=check_read_options(document["nodata"], document["channel_axis"]),
    )


def _parse_scaling(scaling: Any, n_color_features: int) -> tuple[Array | None, Array | None]:
    if scaling is None:
        return None, None
    offsets = _parse_array(scaling, "offsets", (n_color_features,))
    scales = _parse_array(scaling, "scales", (n_color_features,))
    if (scales <= 0).any():
        raise ValueError(f"scales must be positive, got {scales.min():g}")
    return offsets, scales


def _parse_geometry(document: dict[str, Any], metric: str, k: int, n_features: int) -> Geometry:
    whitening = norm_factors = None
    if METRICS[metric].whitens_rows:
        origin = _parse_array(document["whitening"], "origin", (n_features,))
        matrix = _parse_array(document["whitening"], "matrix", (n_features, n_features))
        whitening = Whitening(origin, matrix, None)
    if METRICS[metric].has_norm_factors:
        norm_factors = _parse_array(document, "shapes", (k, n_features, n_features))
    return Geometry(metric, whitening, norm_factors)


def _parse_gaussians(mixture: Any, k: int, n_features: int) -> Gaussians:
    covariance = check_choice("covariance", mixture["covariance"], COVARIANCE_TYPES)
    factor_shape = k, n_features if covariance in ("full", "tied") else 1, n_features
    proportions = _parse_array(mixture, "proportions", (k,))
    factors = _parse_array(mixture, "factors", factor_shape)
    if (proportions < 0).any() or (get_diagonals(factors) <= 0).any() or np.tril(factors, -1).any():
        raise ValueError(
            "proportions must not be negative, and factors must be upper triangular "
            "with a positive diagonal"
        )
    return Gaussians(covariance, proportions, factors)


def _parse_array(
    mapping: Any, key: str, shape: tuple[int | None, ...], dtype: str = "float64"
) -> Array:
    """Return ``mapping[key]`` as a finite array. None in `shape` matches any nonzero length."""
    with np.errstate(over="ignore"):
        array = np.array(mapping[key], dtype)
    has_expected_shape = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    if not has_expected_shape or not array.size:
        raise ValueError(f"{key} cannot have shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{key} must hold finite numbers")
    return array
