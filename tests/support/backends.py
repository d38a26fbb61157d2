"""The backend configurations that parametrize the `backend` fixtures."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import xpcluster as xc
from tests.kernels.cuda.emulator import emulate_gpu

_STRICT_DEVICES = {"strict": "device1", "emulated": "device2"}


@dataclass(frozen=True)
class Backend:
    """An array library and a `kernels` setting: one row of the table in docs/backends.md."""

    library: str
    kernels: str
    #: The table's "Arrays" column.
    array_description: str
    #: The table's "Runs on" column.
    implementation: str
    #: The table's "Tested" column.
    test_status: str

    @property
    def has_float64(self):
        return self.library != "jax"

    @property
    def needs_gpu(self):
        return self.library in ("cupy", "torch:cuda")

    @property
    def is_strict(self):
        return self.library in _STRICT_DEVICES

    def __call__(self, x, dtype=None):
        """Return a copy of `x` as an array of this backend."""
        x = np.array(x, dtype)
        if self.is_strict:
            import array_api_strict as xp

            return xp.asarray(x, device=xp.Device(_STRICT_DEVICES[self.library]))
        return xc.asarray(x, self.library)

    @contextmanager
    def activate(self):
        """Apply this configuration, or skip the test if its library or GPU is unavailable."""
        if not self.needs_gpu:
            pytest.importorskip("array_api_strict" if self.is_strict else self.library)
        elif self.library not in _list_available_backends():
            pytest.skip(f"the {self.library} backend is not available on this machine")
        emulation = emulate_gpu() if self.library == "emulated" else nullcontext()
        with xc.config(kernels=self.kernels), emulation:
            yield self

    def owns_array(self, array):
        """Return whether `array` has this backend's type and device."""
        reference_array = self([0])
        return type(array) is type(reference_array) and array.device == reference_array.device


_list_available_backends = cache(xc.backends)
_IN_CI, _ON_H100 = "in CI", "[0.1.0, on an H100](#gpu-test-status)"

BACKENDS = {
    "numpy": Backend("numpy", "auto", "NumPy", "Numba kernels", _IN_CI),
    "numpy-portable": Backend("numpy", "portable", "NumPy", "NumPy", _IN_CI),
    "torch": Backend("torch", "auto", "PyTorch, CPU", "Numba kernels, on the same memory", _IN_CI),
    "torch-portable": Backend("torch", "portable", "PyTorch, CPU", "PyTorch", _IN_CI),
    "jax": Backend("jax", "auto", "JAX, CPU", "Numba kernels, on the same memory", _IN_CI),
    "jax-portable": Backend("jax", "portable", "JAX, CPU", "JAX", _IN_CI),
    "strict": Backend("strict", "portable", "array-api-strict", "its second device", _IN_CI),
    "emulated": Backend("emulated", "auto", "An emulated GPU", "CUDA kernels, on the CPU", _IN_CI),
    "cupy": Backend("cupy", "auto", "CuPy", "CUDA kernels", _ON_H100),
    "cupy-portable": Backend("cupy", "portable", "CuPy", "CuPy", _ON_H100),
    "torch-cuda": Backend(
        "torch:cuda", "auto", "PyTorch, CUDA", "CUDA kernels, or PyTorch without CuPy", _ON_H100
    ),
    "torch-cuda-portable": Backend("torch:cuda", "portable", "PyTorch, CUDA", "PyTorch", _ON_H100),
}
FUSED_BACKENDS = ("numpy", "emulated", "cupy")
#: One backend for each implementation of the primitives.
KERNEL_BACKENDS = (*FUSED_BACKENDS, "numpy-portable", "cupy-portable")


def format_support_table():
    """Return the Markdown table that docs/backends.md must contain."""
    rows = [
        f'| {backend.array_description} | `"{backend.kernels}"` '
        f"| {backend.implementation} | {backend.test_status} |"
        for backend in BACKENDS.values()
    ]
    return "\n".join(["| Arrays | `kernels=` | Runs on | Tested |", "|---|---|---|---|", *rows])
