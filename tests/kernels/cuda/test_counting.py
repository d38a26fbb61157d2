"""The operation log of `record_operations`, against the known counts of simple expressions."""

import numpy as np
import pytest

import xpcluster as xc
from tests.kernels.cuda.counting import count_operations, record_operations

xp = pytest.importorskip("array_api_strict")


@pytest.mark.parametrize(
    ("call", "expected_counts"),
    [
        # The fields of `Counts`: operations, synchronizations, bytes up, bytes down and kernels.
        (lambda x: xp.reshape(x[2:, :], (-1,)), (0, 0, 0, 0, 0)),
        (lambda x: xp.astype(x, x.dtype, copy=False).T, (0, 0, 0, 0, 0)),
        (lambda x: xp.empty(9, dtype=x.dtype, device=x.device), (0, 0, 0, 0, 0)),
        (lambda x: xp.ones(9) + 1, (0, 0, 0, 0, 0)),
        (lambda x: xp.reshape(x.T, (-1,)), (1, 0, 0, 0, 1)),
        (lambda x: x + 1 + 1, (2, 0, 0, 0, 1)),
        (lambda x: x.__iadd__(1), (1, 0, 0, 0, 1)),
        (lambda x: x.__setitem__((0, 0), 1), (1, 0, 0, 0, 1)),
        (lambda x: x[x > 0], (2, 1, 0, 0, 2)),
        (lambda x: float(xp.sum(x)), (2, 1, 0, 4, 1)),
        (lambda x: xc.to_numpy(x), (1, 1, 0, 60, 0)),
        (lambda x: xp.asarray(np.ones(3), device=x.device), (1, 0, 24, 0, 0)),
    ],
)
def test_array_operations_are_counted(emulated_backend, call, expected_counts):
    x = emulated_backend(np.ones((5, 3)), "f4")
    with record_operations() as operations:
        call(x)
    assert count_operations(operations) == expected_counts


def test_launches_are_attributed_to_their_primitive(emulator, emulated_backend):
    X = emulated_backend(np.eye(3), "f4")
    with record_operations() as operations:
        xc.pairwise_distances(X)
    launches = [operation for operation in operations if operation.name.endswith("()")]
    assert len(launches) == len(emulator.launches)
    assert launches[-1].location.startswith("kernels/cuda/pairs.py:")
