"""The smoothing and region kernels: compilation, thread order and launch counts."""

import numpy as np
import pytest

from tests.kernels.cuda import workload
from tests.kernels.cuda.test_compile import compile_and_check_kernels
from tests.support.reference import assert_equal


@pytest.mark.parametrize(("label_dtype", "float_dtype"), [("u1", "f4"), ("i4", "f8")])
def test_kernels_compile(emulator, emulated_backend, label_dtype, float_dtype):
    workload.run_postprocessing_primitives(emulated_backend, label_dtype, float_dtype)
    assert compile_and_check_kernels(emulator, allow_float64=float_dtype == "f8") == {
        "_cancel_merges",
        "_connect_runs",
        "_find_largest_neighbors",
        "_find_runs",
        "_merge_into_roots",
        "_relabel_pixels",
        "_select_by_vote",
        "_sum_incoming_sizes",
        "select_by_memberships",
    }


@pytest.mark.parametrize("is_reversed", [False, True])
def test_labels_match_the_cpu_in_any_thread_order(emulator, emulated_backend, is_reversed):
    emulator.is_reversed = is_reversed
    actual = workload.run_postprocessing_primitives(emulated_backend, float_dtype="f8")
    assert_equal(np.stack(actual), workload.run_postprocessing_primitives(np.array, "u1", "f8"))
    assert len(emulator.launches) <= 22
