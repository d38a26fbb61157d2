"""The device operations, synchronizations and transfers of every public call."""

import inspect
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

import xpcluster as xc
from tests.kernels.cuda.budget_inputs import Inputs, lower_size_thresholds
from tests.kernels.cuda.budgets import (
    BUDGETS,
    EXEMPT_NAMES,
    OPERATIONS_PER_STEP,
    SMALL_SIDE_LENGTH,
    SYNCHRONIZATIONS_PER_STEP,
)
from tests.kernels.cuda.counting import count_operations, format_operations, record_operations
from tests.support.reference import assert_equal, create_rng, make_photo

pytestmark = pytest.mark.filterwarnings("ignore::xpcluster.ClusterWarning")

SMALL_K, LARGE_K = 4, 16
#: The large input has ``SIDE_LENGTH_FACTOR ** 2`` times the rows of the baseline. An O(sqrt(n))
#: transfer size, rounded to a power of two, then grows by a factor below `MAX_TRANSFER_GROWTH`.
SIDE_LENGTH_FACTOR, MAX_TRANSFER_GROWTH = 3, 6.5
#: A smaller baseline transfer is rounded up to this size. Such transfers hold centers or
#: statistics, and may be missing from the baseline because their branches depend on the data.
MIN_BASELINE_BYTES = 64
#: A source line may issue this many times its baseline operations without counting as a loop,
#: because some data make a stage repeat, for example to reorder a palette.
MAX_OPERATION_GROWTH = 3

_get_inputs = cache(Inputs)


def record_call(call, inputs):
    """Return the operations of `call`, except the last `OPERATIONS_PER_STEP` of each iteration."""
    step_end_indices = set()

    def record_step(progress):
        if progress.objective is not None:
            step_end_indices.add(len(operations))

    args = [
        record_step if name == "progress" else getattr(inputs, name)
        for name in inspect.signature(call).parameters
    ]
    with record_operations() as operations:
        call(*args)
    excluded_indices = {
        end - 1 - offset for end in step_end_indices for offset in range(OPERATIONS_PER_STEP)
    }
    return [
        operation for index, operation in enumerate(operations) if index not in excluded_indices
    ]


def find_growing_loops(baseline, operations):
    """Return the source lines whose operation count grew by more than `MAX_OPERATION_GROWTH`."""
    baseline_counts = Counter(operation.stack for operation in baseline)
    counts = Counter(operation.stack for operation in operations)
    return {
        operation.location
        for operation in operations
        if counts[operation.stack] > MAX_OPERATION_GROWTH * baseline_counts[operation.stack] > 0
    }


def find_growing_transfers(baseline, operations):
    """Return the source lines whose largest transfer grew by more than `MAX_TRANSFER_GROWTH`."""
    max_baseline_bytes = {}
    for operation in baseline:
        max_baseline_bytes[operation.location] = max(
            max_baseline_bytes.get(operation.location, 0), operation.n_bytes
        )
    return {
        operation.location
        for operation in operations
        if operation.n_bytes
        > MAX_TRANSFER_GROWTH
        * max(max_baseline_bytes.get(operation.location, 0), MIN_BASELINE_BYTES)
    }


@pytest.mark.parametrize("name", BUDGETS)
def test_call_stays_within_its_budget(emulator, monkeypatch, name):
    budget = BUDGETS[name]
    monkeypatch.setattr("xpcluster.kernels.cuda.layout._MAX_BLOCKS", 1)
    if (side_length := budget.side_length) > SMALL_SIDE_LENGTH:
        lower_size_thresholds(monkeypatch)
    input_sizes = (
        (side_length, SMALL_K),
        (SIDE_LENGTH_FACTOR * side_length, SMALL_K),
        (side_length, LARGE_K),
    )
    baseline_operations, large_n_operations, large_k_operations = (
        record_call(budget.call, _get_inputs(*size)) for size in input_sizes
    )
    for operations in (
        baseline_operations,
        large_k_operations,
        [] if budget.loops_over_rows else large_n_operations,
    ):
        counts, table = count_operations(operations), format_operations(operations)
        assert counts.n_operations <= budget.max_operations, table
        assert counts.n_synchronizations <= budget.max_synchronizations, table
    if not budget.loops_over_rows:
        assert not find_growing_loops(baseline_operations, large_n_operations)
    if not budget.loops_over_clusters:
        assert not find_growing_loops(baseline_operations, large_k_operations)
    if not budget.has_per_row_transfer:
        assert not find_growing_transfers(baseline_operations, large_n_operations)


def test_every_public_call_has_a_budget():
    expected_names = set()
    for name in xc.__all__:
        if inspect.isfunction(value := getattr(xc, name)):
            expected_names.add(name)
        elif inspect.isclass(value):
            methods = dict(inspect.getmembers(value, inspect.isfunction))
            expected_names |= {
                f"{name}.{method}" for method in methods if not method.startswith(("_", "save"))
            }
    assert {name.split()[0] for name in BUDGETS} == expected_names - EXEMPT_NAMES


def count_step_operations(fit_function, X, **options):
    """Return the `Counts` of device operations in each iteration after the first."""
    step_end_indices = []
    with record_operations() as operations:
        fit_function(
            X,
            6,
            init=X[:6, :],
            tol=0,
            max_iter=5,
            progress=lambda _: step_end_indices.append(len(operations)),
            **options,
        )
    assert len(step_end_indices) == 5
    return [count_operations(operations[start:stop]) for start, stop in pairwise(step_end_indices)]


@pytest.mark.parametrize(
    ("fit_function", "options"),
    [(xc.kmeans, {}), (xc.fuzzy_cmeans, {"m": 2}), (xc.gaussian_mixture, {})],
)
def test_step_is_one_upload_one_launch_and_one_download(emulated_backend, fit_function, options):
    X = emulated_backend(create_rng(0).normal(size=(3000, 3)), "f4")
    for counts in count_step_operations(fit_function, X, **options):
        assert counts[:2] == (OPERATIONS_PER_STEP, SYNCHRONIZATIONS_PER_STEP)


@pytest.mark.parametrize(("kernels", "n_features"), [("portable", 3), ("auto", 40)])
@pytest.mark.parametrize(
    ("fit_function", "options"), [(xc.kmeans, {}), (xc.fuzzy_cmeans, {"m": 1.05})]
)
def test_portable_step_has_expected_synchronization_count(
    emulated_backend, kernels, n_features, fit_function, options
):
    X = emulated_backend(create_rng(0).normal(size=(3000, n_features)), "f4")
    # With many features, k-means also synchronizes in `nonzero`, to list the rows whose nearest
    # center is ambiguous within the rounding error of the GEMM.
    expected_synchronizations = 2 if fit_function is xc.kmeans and n_features == 40 else 1
    with xc.config(kernels=kernels):
        counts_per_step = count_step_operations(fit_function, X, **options)
    assert {counts.n_synchronizations for counts in counts_per_step} == {expected_synchronizations}


def test_portable_kernels_download_no_rows(emulated_backend, monkeypatch):
    def fit_rows_and_pixels(X, photo, k):
        xc.fuzzy_cmeans(X, k, max_iter=3).memberships(X)
        xc.segment(photo, k, space="lab", max_iter=3).render()

    lower_size_thresholds(monkeypatch)
    with xc.config(kernels="portable"):
        runs = [
            record_call(fit_rows_and_pixels, Inputs(side_length, SMALL_K))
            for side_length in (32, 96)
        ]
    assert not find_growing_transfers(*runs)


def test_first_call_to_segment_compiles_at_most_20_kernels(emulator, monkeypatch):
    lower_size_thresholds(monkeypatch)
    image = xc.to_numpy(Inputs(32, SMALL_K).photo)
    with record_operations() as operations:
        xc.segment(image, SMALL_K, device="cuda").render()
    assert count_operations(operations).n_kernels <= 20, format_operations(operations)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_device_cuda_uploads_pixels_once_in_their_storage_dtype(emulator, dtype):
    image = make_photo(200, 200).astype(dtype)
    initial_centers = image[::70, 0]
    with record_operations() as operations:
        segmentation = xc.segment(image, 3, device="cuda", init=initial_centers)
    assert image.nbytes <= count_operations(operations).uploaded_bytes < 1.2 * image.nbytes
    assert any(
        image.dtype in (c_type.dtype for c_type in launch.source.argument_types)
        for launch in emulator.launches
    )
    assert type(segmentation.labels) is type(segmentation.palette) is np.ndarray
    assert_equal(segmentation.labels, xc.segment(image, 3, init=initial_centers).labels)
