"""Conventions of the public API: names, dtypes, errors, seeds, progress and results."""

import dataclasses
import gc
import pickle
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import xpcluster as xc
from tests.support.backends import BACKENDS
from tests.support.reference import assert_close, assert_equal, create_rng, make_blobs, make_column
from xpcluster.exceptions import ParameterTypeError, ParameterValueError

FOUR_ROWS = make_column([0, 1, 10, 11])
CORE_NAMES = {
    "BackendError",
    "Choice",
    "ClusterWarning",
    "DBSCANFit",
    "FuzzyFit",
    "ImageFile",
    "KMeansFit",
    "KShapeFit",
    "MixtureFit",
    "Model",
    "Progress",
    "Segmentation",
    "Tree",
    "asarray",
    "backends",
    "calinski_harabasz",
    "choose_k",
    "config",
    "davies_bouldin",
    "dbscan",
    "fit_model",
    "fuzzy_cmeans",
    "gaussian_mixture",
    "kmeans",
    "kmeans_plusplus",
    "kshape",
    "linkage",
    "load_model",
    "migrate_pickle",
    "nearest",
    "pairwise_distances",
    "pdist",
    "read_image",
    "segment",
    "silhouette",
    "to_numpy",
}
ESTIMATOR_NAMES = {
    "AgglomerativeClustering",
    "DBSCAN",
    "FuzzyCMeans",
    "GaussianMixture",
    "KMeans",
    "KShape",
}
TABLE_NAMES = {"Table", "read_table"}
PLOT_NAMES = {
    "center_images",
    "cluster_colors",
    "clusters",
    "convergence",
    "dendrogram",
    "heatmap",
    "member_images",
    "profiles",
    "scores",
    "segmentation",
}


@pytest.fixture(params=[xc.kmeans, xc.fuzzy_cmeans])
def fit_function(request):
    return request.param


def test_core_names():
    assert set(xc.__all__) == CORE_NAMES
    assert {getattr(xc, name).__name__ for name in CORE_NAMES} == CORE_NAMES


@pytest.mark.parametrize(
    ("dependency", "names"), [("sklearn", ESTIMATOR_NAMES), ("pandas", TABLE_NAMES)]
)
def test_names_with_optional_dependencies(dependency, names):
    pytest.importorskip(dependency)
    assert {getattr(xc, name).__name__ for name in names} == names


def test_plot_names():
    pytest.importorskip("matplotlib")
    assert set(xc.plot.__all__) == PLOT_NAMES


def test_stub_and_reference_list_the_public_names():
    expected = CORE_NAMES | ESTIMATOR_NAMES | TABLE_NAMES
    stub = Path(xc.__file__).with_suffix(".pyi").read_text(encoding="utf-8")
    assert set(re.findall(r" as (\w+)", stub)) == expected | {"plot"}
    reference_page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text(
        encoding="utf-8"
    )
    documented = set(re.findall(r"^## `(.+)`$", reference_page, re.MULTILINE))
    assert documented == expected | {f"plot.{name}" for name in PLOT_NAMES}


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"),
    [(dtype, "f4") for dtype in ("?", "u1", "i1", "u2", "i2", "f2", "f4")]
    + [(dtype, "f8") for dtype in ("i4", "u4", "i8", "f8")],
)
def test_result_dtypes(backend, input_dtype, expected_dtype):
    if input_dtype == "f2" and backend.is_strict:
        pytest.skip("the array API standard has no float16")
    fit = xc.kmeans(backend(make_column([0, 0, 1, 1]), input_dtype), 2, init=[[0], [1]])
    assert xc.to_numpy(fit.centers).dtype == (expected_dtype if backend.has_float64 else "f4")
    assert xc.to_numpy(fit.labels).dtype == ("i8" if backend.has_float64 else "i4")
    assert_equal(fit.labels, [0, 0, 1, 1])
    assert type(fit.inertia) is float


def test_fit_accepts_any_memory_layout(fit_function):
    X, _ = make_blobs(200, 4)
    read_only = X.copy()
    read_only.flags.writeable = False
    expected = fit_function(X, 4, init=X[:4], weights=np.ones(200))
    variants = [np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2], X[::-1].copy()[::-1], read_only]
    variants += [X.astype(">f8"), X.astype("g"), X.astype(object), X.tolist(), np.ma.array(X)]
    for variant in variants:
        fit = fit_function(variant, 4, init=variant[:4], weights=np.broadcast_to(1.0, 200))
        assert_equal(fit.centers, expected.centers)
        assert_equal(np.asarray(variant, float), X)


def test_predict_accepts_any_dtype_and_backend(backend):
    fit = xc.fuzzy_cmeans(FOUR_ROWS.astype("f4"), 2, init=[[0], [10]])
    for Y in [[2], [9]], backend([[2], [9]], "u2"), backend([[2], [9]], "f8"):
        assert_equal(fit.predict(Y), [0, 1])
    assert backend.owns_array(fit.predict(backend([[2]])))
    assert fit.predict(backend(np.empty((0, 1)))).shape == (0,)
    assert fit.memberships(backend(np.empty((0, 1)))).shape == (0, 2)


def test_float32_with_float64_computes_in_float64():
    assert xc.fuzzy_cmeans(FOUR_ROWS, 2).memberships(FOUR_ROWS.astype("f4")).dtype == "f8"
    assert xc.fuzzy_cmeans(FOUR_ROWS.astype("f4"), 2).memberships(FOUR_ROWS).dtype == "f8"


def test_kmeans_accepts_tensors_with_gradients_or_bfloat16():
    torch = pytest.importorskip("torch")
    for X in (
        torch.tensor(FOUR_ROWS, requires_grad=True),
        torch.tensor(FOUR_ROWS, dtype=torch.bfloat16),
    ):
        assert xc.kmeans(X, 2, init=X[1:3], weights=X[:, 0] * 0 + 1).inertia == 1


@pytest.mark.parametrize(
    ("value", "description"), [(np.nan, "NaN"), (-np.inf, "an infinite value")]
)
def test_non_finite_value_error_reports_row_and_column(backend, value, description):
    X = np.ones((5, 3))
    X[3, 2] = value
    for function in xc.kmeans, xc.fuzzy_cmeans, xc.kmeans_plusplus:
        with pytest.raises(ValueError, match=f"X has {description} at row 3, column 2"):
            function(backend(X), 2)
    with pytest.raises(ValueError, match=f"Y has {description} at row 3, column 2"):
        xc.kmeans(np.eye(3), 2).predict(backend(X))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"X": np.ma.masked_equal(FOUR_ROWS, 10)}, ValueError, "masked value at row 2, column 0"),
        ({"X": [1, 2, 3]}, ValueError, r"X must be 2-D.*reshape"),
        ({"X": [[1, 2], [3]]}, ValueError, "rows of different lengths"),
        ({"X": [[1, 2], [3, "x"]]}, TypeError, "'x' at row 1, column 1"),
        ({"X": [[1, None], [3, 4]]}, TypeError, "None at row 0, column 1"),
        ({"X": "table.csv"}, TypeError, "array of numbers, but is 'table.csv'"),
        ({"X": FOUR_ROWS * 1j}, TypeError, "real numbers, not complex128"),
        ({"X": np.empty((0, 2))}, ValueError, "at most the number of rows, n_rows=0"),
        ({"X": np.empty((3, 0))}, ValueError, "no columns"),
        ({"k": 5}, ValueError, "at most the number of rows, n_rows=4"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"weights": [1, 1]}, ValueError, r"weights must have shape \(4,\)"),
        ({"weights": [1, 1, -1, 1]}, ValueError, "negative value at row 2"),
        ({"weights": [1, np.nan, 1, 1]}, ValueError, "weights has NaN at row 1"),
        ({"weights": [0, 0, 0, 0]}, ValueError, "all zero"),
        ({"init": "best"}, ValueError, "init must be one of"),
        ({"init": [[1, 2], [3, 4]]}, ValueError, r"init must have shape \(2, 1\)"),
        ({"init": [[1], [np.nan]]}, ValueError, "init has NaN at row 1"),
        ({"metric": "taxi"}, ValueError, "metric must be one of"),
        ({"n_init": 0}, ValueError, "n_init"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"tol": -1}, ValueError, "tol"),
        ({"rng": "seed"}, TypeError, "rng"),
        ({"progress": "yes"}, TypeError, "progress"),
    ],
)
def test_invalid_arguments_are_rejected(fit_function, arguments, error, message):
    with pytest.raises(error, match=message):
        fit_function(**{"X": FOUR_ROWS, "k": 2, **arguments})


def test_parameter_error_has_parameter_row_and_column():
    with pytest.raises(ParameterValueError) as caught:
        xc.kmeans([[0, 1], [np.nan, 3]], 1)
    assert (caught.value.parameter, caught.value.row, caught.value.column) == ("X", 1, 0)


@pytest.mark.parametrize("error_type", [ParameterValueError, ParameterTypeError])
def test_parameter_error_survives_pickling(error_type):
    """A Dask worker adds its block's start row to `error.row`, and then pickles the error."""
    error = error_type("X", "has NaN", row=3, column=2, suffix=" of a block")
    error.update_fields(parameter="Y", row=203)
    error.add_note("a note")
    actual = pickle.loads(pickle.dumps(error))
    assert type(actual) is error_type
    assert (actual.parameter, actual.problem) == ("Y", "has NaN")
    assert (actual.row, actual.column, actual.suffix) == (203, 2, " of a block")
    assert str(actual) == "Y has NaN at row 203, column 2 of a block"
    assert actual.__notes__ == ["a note"]


def test_predict_checks_the_column_count():
    with pytest.raises(ValueError, match="Y has 2 columns, but the fit has 1"):
        xc.kmeans(FOUR_ROWS, 2).predict([[1, 2]])


def test_rng_defaults_to_seed_0_and_leaves_global_state_unchanged(fit_function):
    X, _ = make_blobs(k=1)
    global_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    default, seed_0, seed_1, unseeded = (
        fit_function(X, 3, init="random", max_iter=1, **options).centers.tolist()
        for options in ({}, {"rng": np.random.default_rng(0)}, {"rng": 1}, {"rng": None})
    )
    assert default == seed_0 != seed_1 != unseeded
    assert pickle.dumps(np.random.get_state()) == global_state  # noqa: NPY002


def test_fit_is_picklable_frozen_and_does_not_retain_its_input(fit_function):
    X, _ = make_blobs()
    fit, input_reference = fit_function(X, 4), weakref.ref(X)
    assert_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.labels)
    assert len(repr(fit)) < 120
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.labels = None
    del X
    gc.collect()
    assert input_reference() is None


def test_progress_reports_seeding_steps_and_objectives(fit_function, capsys):
    X, events = make_blobs(spread=2)[0], []
    fit = fit_function(X, 4, progress=events.append)
    assert [event.step for event in events if event.stage == "seeding"] == [1, 2, 3, 4]
    assert (
        tuple(event.objective for event in events if event.stage == events[-1].stage) == fit.history
    )
    assert capsys.readouterr() == ("", "")
    pytest.importorskip("tqdm")
    fit_function(X, 4, progress=True)
    assert "seeding" in capsys.readouterr().err


@pytest.mark.parametrize("backend_name", ["torch-portable", "jax-portable", "strict"])
def test_only_a_bounded_summary_is_copied_to_the_host(monkeypatch, backend_name):
    from xpcluster.arrays import context

    original_to_numpy, copied_sizes = context.to_numpy, []

    def record_copy(x):
        is_on_host = context.get_context(x) is context.HOST
        copied_sizes.append(0 if is_on_host else original_to_numpy(x).size)
        return original_to_numpy(x)

    with BACKENDS[backend_name].activate() as backend:
        X = backend(make_blobs(200_000, 2, 2, dtype="f4")[0])
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("xpcluster.") and hasattr(module, "to_numpy"):
                monkeypatch.setattr(module, "to_numpy", record_copy)
        xc.fuzzy_cmeans(X, 2, init=X[:2, :]).predict(X)
        assert 0 < max(copied_sizes) < 1000
        # The search for initial centers copies about 16,384 rows and weights, at any row count.
        xc.fuzzy_cmeans(X, 2)
        assert sum(copied_sizes) < 60_000


def test_transfer_between_backends():
    X = np.arange(6, dtype="f4").reshape(3, 2)[::-1]
    for source in xc.backends():
        for target in xc.backends():
            assert_close(xc.asarray(xc.asarray(X, source), target), X)
    with pytest.raises(ValueError, match="backend must be"):
        xc.asarray(X, "gpu")


def test_cli_import_loads_no_numerical_libraries():
    pytest.importorskip("typer")
    code = "import sys, xpcluster.cli; print({'numpy', 'numba', 'cupy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_transfer_to_jax_rejects_integer_overflow():
    with BACKENDS["jax"].activate(), pytest.raises(ValueError, match="beyond 32 bits"):
        xc.asarray([2**40], "jax")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u1"])
def test_large_array_results_are_independent_of_memory_layout(dtype):
    X = create_rng(0).integers(200, size=(30_011, 19)).astype(dtype)
    fit = xc.kmeans(X, 3, init=X[:3], max_iter=2)
    for variant in np.asfortranarray(X), X.repeat(2, axis=1)[:, ::2]:
        assert xc.kmeans(variant, 3, init=X[:3], max_iter=2).history == fit.history
        assert_equal(fit.predict(variant), fit.labels)
    for non_finite in (np.nan, -np.inf) * (X.dtype.kind == "f"):
        X[-1, -1] = non_finite
        with pytest.raises(ValueError, match="at row 30010, column 18"):
            fit.predict(np.asfortranarray(X))
