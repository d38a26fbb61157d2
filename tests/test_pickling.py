"""Pickles: the golden files of each format, public names, and versioned state.

The files in tests/pickles were written by earlier code and must never be regenerated. The keys of
expected.npz are ``inputs.<name>``, ``<object>.query`` (the name of the input to the object's
methods) and ``<object>.<attribute or method>``. version-1.pkl is a dict of the same objects.
"""

import bz2
import copy
import copyreg
import dataclasses
import gzip
import io
import json
import lzma
import pickle
import pickletools
import subprocess
import sys
import zlib
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

for module_name in "matplotlib", "pandas", "sklearn":
    pytest.importorskip(module_name)

from sklearn.base import clone

import xpcluster as xc
from tests.support.reference import assert_equal, make_photo
from xpcluster.exceptions import TooFewClustersWarning

GOLDEN_DIRECTORY = Path(__file__).with_name("pickles")
LEGACY_DIRECTORY = GOLDEN_DIRECTORY / "release-0.1.0"
GOLDEN_NAMES = sorted(path.stem for path in LEGACY_DIRECTORY.glob("*.pkl"))
EXPECTED_ARRAYS = dict(np.load(LEGACY_DIRECTORY / "expected.npz"))
PUBLIC_NAMES = [
    *(name for name in xc._exports if name != "plot"),
    *(f"plot.{name}" for name in xc.plot.__all__),
]


class CustomKMeans(xc.KMeans):
    """release-0.1.0/subclass.pickle refers to this class."""


class CustomStateKMeans(xc.KMeans):
    def __getstate__(self):
        return vars(self).copy()


def load_legacy_object(name):
    return xc.migrate_pickle(LEGACY_DIRECTORY / f"{name}.pkl")


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def compute_output(golden_object, key, method_input, tmp_path):
    """Return the output for a `key` of expected.npz, and whether it is computed on access."""
    if isinstance(golden_object, dict):
        return golden_object[key.removesuffix(".labels")].labels, False
    if key == "save":
        golden_object.save(tmp_path / "model.json")
        return (tmp_path / "model.json").read_bytes(), False
    if key.startswith("apply."):
        return compute_output(
            golden_object.apply(method_input), key.removeprefix("apply."), None, tmp_path
        )
    if key.startswith("without."):
        golden_object, key = (
            golden_object.without(np.arange(len(golden_object)) == 0, "test"),
            key.partition(".")[2],
        )
    special_outputs = {
        "cut": lambda: golden_object.cut(3),
        "cut_height": lambda: golden_object.cut(height=3.0),
        "georeferencing": lambda: repr(golden_object.georeferencing),
        "mask": lambda: golden_object.mask(0),
        "path": lambda: str(golden_object.path),
        "scores": lambda: json.dumps(golden_object.scores),
        "segment.labels": lambda: xc.segment(golden_object, 3).labels,
    }
    if key in special_outputs:
        return special_outputs[key](), False
    value = attrgetter(key)(golden_object)
    if not callable(value):
        return "None" if value is None else value, key in ("covariances", "norms")
    return value() if isinstance(golden_object, xc.Segmentation) else value(method_input), True


def assert_matches_expected(golden_object, name, tmp_path):
    expected_outputs = {
        key.removeprefix(f"{name}."): value
        for key, value in EXPECTED_ARRAYS.items()
        if key.startswith(f"{name}.")
    }
    method_input = EXPECTED_ARRAYS.get(f"inputs.{expected_outputs.pop('query', None)}")
    assert expected_outputs
    for key, expected in expected_outputs.items():
        actual, is_recomputed = compute_output(golden_object, key, method_input, tmp_path)
        if is_recomputed and expected.dtype.kind == "f":
            # An 8-bit image is clustered in float32, whatever the dtype of the output.
            is_float32 = expected.dtype == "f4" or isinstance(
                golden_object, xc.Model | xc.Segmentation
            )
            rtol = 1e-4 if is_float32 else 1e-9
            atol = rtol * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=key, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=key, strict=True)


def list_globals(content):
    """Return each (module, name) that a pickle of protocol 3 or lower refers to."""
    operations = pickletools.genops(content)
    return {
        tuple(argument.split()) for opcode, argument, _ in operations if opcode.name == "GLOBAL"
    }


def assert_pickle_uses_only_public_names(value):
    content = pickle.dumps(value, 3)
    for module, name in list_globals(content):
        is_public = f"{module}.{name}".removeprefix("xpcluster.") in PUBLIC_NAMES
        assert is_public or module.partition(".")[0] in ("builtins", "numpy"), (module, name)
    strings = [argument for _, argument, _ in pickletools.genops(content) if type(argument) is str]
    assert not [string for string in strings if string.startswith("_")]


@pytest.fixture(scope="module")
def version_1_objects():
    return pickle.loads((GOLDEN_DIRECTORY / "version-1.pkl").read_bytes())


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_legacy_pickle_migrates(name, tmp_path):
    assert_matches_expected(load_legacy_object(name), name, tmp_path)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_version_1_pickle_loads(name, version_1_objects, tmp_path):
    assert_matches_expected(version_1_objects[name], name, tmp_path)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_new_pickle_has_public_names_and_round_trips(name, tmp_path):
    golden_object = load_legacy_object(name)
    assert_pickle_uses_only_public_names(golden_object)
    assert_matches_expected(round_trip(golden_object), name, tmp_path)
    assert repr(xc.migrate_pickle(pickle.dumps(golden_object, 0))) == repr(golden_object)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_legacy_pickle_without_migration_is_correct_or_raises(name, tmp_path):
    content = (LEGACY_DIRECTORY / f"{name}.pkl").read_bytes()
    if name == "estimator_dbscan":  # This object has only public attributes, so it loads.
        assert_matches_expected(pickle.loads(content), name, tmp_path)
        return
    message = r"xpcluster\.migrate_pickle|No module named 'xpcluster\."
    with pytest.raises((pickle.UnpicklingError, ModuleNotFoundError), match=message):
        pickle.loads(content)


def test_golden_objects_cover_every_public_class(version_1_objects):
    exports = [attrgetter(name)(xc) for name in PUBLIC_NAMES]
    classes = {cls for cls in exports if isinstance(cls, type) and not issubclass(cls, Exception)}
    assert set(map(type, version_1_objects.values())) == classes | {dict}


def test_exports_pickle_by_public_name():
    exports = [attrgetter(name)(xc) for name in PUBLIC_NAMES]
    assert_pickle_uses_only_public_names(exports)
    assert round_trip(exports) == exports


def test_pickles_use_public_names_and_unpickling_a_fit_does_not_import_image_package():
    code = """
import pickle, sys, xpcluster
assert "numpy" not in sys.modules
from xpcluster.algorithms.kmeans import KMeansFit
assert KMeansFit.__module__ == "xpcluster"
pickle.dumps(pickle.loads(sys.stdin.buffer.read()))
assert not {"xpcluster.image", "pandas", "sklearn"} & set(sys.modules)
"""
    content = pickle.dumps(load_legacy_object("kmeans_mahalanobis"))
    subprocess.run([sys.executable, "-c", code], input=content, check=True)


def test_legacy_references_to_exports_migrate():
    exports = xc.migrate_pickle(LEGACY_DIRECTORY / "exports.pickle")
    assert exports == {name: attrgetter(name)(xc) for name in exports}


@pytest.mark.parametrize(
    ("error_type", "expected_type"),
    [
        (xc.BackendError, xc.BackendError),
        (xc.ClusterWarning, xc.ClusterWarning),
        (TooFewClustersWarning, xc.ClusterWarning),
    ],
)
def test_exception_round_trips(error_type, expected_type, monkeypatch):
    # Importing Dask's distributed scheduler registers tblib's reducer for every exception class.
    monkeypatch.delitem(copyreg.dispatch_table, error_type, raising=False)
    assert_pickle_uses_only_public_names(error_type("message"))
    actual = round_trip(error_type("message"))
    assert (type(actual), actual.args) == (expected_type, ("message",))


@pytest.mark.parametrize("name", ["kmeans_euclidean", "estimator_kmeans"])
def test_later_state_version_is_rejected(name):
    golden_object = load_legacy_object(name)
    state = golden_object.__getstate__()
    assert state["version"] == 1
    with pytest.raises(pickle.UnpicklingError, match=r"version 2, but .* upgrade xpcluster"):
        object.__new__(type(golden_object)).__setstate__(state | {"version": 2})


def test_private_state_is_preserved_by_migration_and_round_trip():
    for load_object in load_legacy_object, lambda name: round_trip(load_legacy_object(name)):
        fit = load_object("dbscan")
        assert f"noise={(fit.labels == -1).sum()})" in repr(fit)
        assert load_object("mixture_full")._n_effective_rows == 30
        model = load_object("model_mahalanobis_scaled")
        assert model.apply(np.array([[[1, 2, 3], [9, 9, 9]]], "u1")).valid.tolist() == [
            [False, True]
        ]
        assert load_object("image_file_npy")._raw_array is not None
        assert load_object("image_file_npy").path == Path("array.npy")
        pixel_data = load_object("segmentation_file")._source.pixel_data
        assert (pixel_data.input_paths, pixel_data.nodata) == ((Path("scene.tif"),), 0)
        assert pixel_data.georeferencing == load_object("image_file_geotiff").georeferencing


def test_memory_mapped_segmentation_round_trips(monkeypatch, tmp_path):
    pytest.importorskip("dask.array")
    np.save(tmp_path / "image.npy", make_photo(12, 16))
    monkeypatch.setattr("xpcluster.arrays.lazy.MAX_COPY_BYTES", 0)
    model = load_legacy_object("model_kmeans")
    segmentation = model.apply(np.load(tmp_path / "image.npy", mmap_mode="r"))
    assert copy.copy(segmentation)._source is segmentation._source
    assert "pixel_data" not in vars(segmentation._source)
    assert_pickle_uses_only_public_names(segmentation)
    assert_equal(round_trip(segmentation).render(), segmentation.render())


def test_dask_backed_segmentation_round_trips_with_cloudpickle():
    da, cloudpickle = pytest.importorskip("dask.array"), pytest.importorskip("cloudpickle")
    image = da.from_array(make_photo(12, 16), (6, 16, 3))
    segmentation = load_legacy_object("model_kmeans").apply(image)
    actual = pickle.loads(cloudpickle.dumps(segmentation))
    assert_equal(actual.render().compute(), segmentation.render().compute())


def test_copy_and_replace():
    fit = load_legacy_object("kmeans_mahalanobis")
    assert copy.copy(fit).labels is dataclasses.replace(fit, inertia=0.0).labels is fit.labels
    deep_copy = copy.deepcopy(fit)
    assert not np.shares_memory(deep_copy.centers, fit.centers)
    assert_equal(deep_copy.predict(EXPECTED_ARRAYS["inputs.rows"]), fit.labels)


@pytest.mark.parametrize("estimator_type", [xc.KMeans, CustomKMeans, CustomStateKMeans])
def test_estimator_keeps_parameters_and_extra_attributes(estimator_type):
    estimator, X = estimator_type(3, random_state=0), EXPECTED_ARRAYS["inputs.rows"]
    estimator.version, estimator._note = "2.3", "extra"
    assert vars(round_trip(estimator)) == vars(estimator)
    actual = round_trip(estimator.fit(X))
    assert type(actual) is estimator_type
    assert vars(actual).keys() == vars(estimator).keys()
    assert (actual.version, actual._note) == ("2.3", "extra")
    assert clone(actual).get_params() == estimator.get_params()
    assert_equal(actual.predict(X), estimator.labels_)
    assert_equal(actual.get_feature_names_out(), estimator.get_feature_names_out())


def test_legacy_estimator_subclass_migrates(tmp_path):
    estimator = xc.migrate_pickle(LEGACY_DIRECTORY / "subclass.pickle")
    assert (type(estimator), estimator.version) == (CustomKMeans, "2.3")
    assert_matches_expected(estimator, "estimator_kmeans", tmp_path)


@pytest.mark.parametrize(
    "compress",
    [
        None,
        bytes,
        gzip.compress,
        bz2.compress,
        lzma.compress,
        partial(lzma.compress, format=lzma.FORMAT_ALONE),
    ],
)
def test_legacy_joblib_file_migrates(compress, tmp_path):
    content = (LEGACY_DIRECTORY / "samples.joblib").read_bytes()
    golden_objects = xc.migrate_pickle(compress(zlib.decompress(content)) if compress else content)
    assert len(golden_objects) == 4
    for name, golden_object in golden_objects.items():
        assert_matches_expected(golden_object, name, tmp_path)


def test_legacy_torch_file_migrates(tmp_path):
    pytest.importorskip("torch")
    golden_objects = xc.migrate_pickle(LEGACY_DIRECTORY / "samples.pt")
    assert len(golden_objects) == 4
    for name, golden_object in golden_objects.items():
        assert_matches_expected(golden_object, name, tmp_path)


def test_migrate_pickle_accepts_paths_bytes_and_files():
    path = LEGACY_DIRECTORY / "progress.pkl"
    expected, content = xc.migrate_pickle(path), path.read_bytes()
    assert xc.migrate_pickle(str(path)) == xc.migrate_pickle(content) == expected
    file = io.BytesIO(content + pickle.dumps("second"))
    assert [xc.migrate_pickle(file), xc.migrate_pickle(file)] == [expected, "second"]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (3, TypeError, "source must be a path, bytes or a binary file object, got int"),
        (io.StringIO(), TypeError, "got StringIO"),
        (b"\x04\x22\x4d\x18", ValueError, "LZ4"),
        (b"cxpcluster.image.mosaic\nMosaic\n.", pickle.UnpicklingError, "holds Dask arrays"),
    ],
)
def test_migrate_pickle_rejects_unsupported_source(source, error, message):
    with pytest.raises(error, match=message):
        xc.migrate_pickle(source)
