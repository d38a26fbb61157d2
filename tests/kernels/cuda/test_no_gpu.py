"""Each cause of an unusable GPU raises a specific error, and does not fall back to the CPU."""

from dataclasses import replace
from importlib import import_module

import pytest

import xpcluster as xc
from tests.support.reference import make_photo
from xpcluster.arrays import cuda
from xpcluster.arrays.context import HOST
from xpcluster.arrays.dispatch import select_compute_context

TORCH_GPU_1_CONTEXT = replace(HOST, library="torch", device="cuda:1", on_cpu=False, gpu_id=1)


def assert_backend_error(message, device="cuda"):
    with pytest.raises(xc.BackendError, match=message):
        xc.segment(make_photo(9, 9), 2, device=device)
    with pytest.raises(xc.BackendError, match=message):
        xc.asarray([1], device.replace("cuda", "cupy"))


def test_missing_cupy_raises(monkeypatch):
    monkeypatch.setattr(cuda, "import_module", lambda name: import_module(f"no_{name}"))
    assert_backend_error(r'pip install ".\[cuda13\]"')
    assert "cupy" not in xc.backends()
    assert select_compute_context(TORCH_GPU_1_CONTEXT, "cuda") is TORCH_GPU_1_CONTEXT


@pytest.mark.parametrize(
    ("cuda_error_code", "message"),
    [(35, "no NVIDIA driver"), (100, "no CUDA device"), (3, "initialization failed")],
)
def test_missing_driver_or_device_raises(monkeypatch, cuda_error_code, message):
    runtime = pytest.importorskip("cupy").cuda.runtime

    def raise_runtime_error():
        raise runtime.CUDARuntimeError(cuda_error_code)

    monkeypatch.setattr(runtime, "getDeviceCount", raise_runtime_error)
    assert_backend_error(message)


def test_invalid_device_id_raises(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("cupy").cuda.runtime, "getDeviceCount", lambda: 2)
    assert_backend_error("no GPU 2: this machine has 2", "cuda:2")


def test_cuda_tensors_dispatch_to_cupy_on_the_same_gpu(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("cupy").cuda.runtime, "getDeviceCount", lambda: 2)
    context = select_compute_context(TORCH_GPU_1_CONTEXT)
    assert (context.library, context.gpu_id, context.device.id) == ("cupy", 1, 1)
    assert context.shares_gpu(TORCH_GPU_1_CONTEXT)
    assert not select_compute_context(TORCH_GPU_1_CONTEXT, "cuda:0").shares_gpu(TORCH_GPU_1_CONTEXT)
    assert select_compute_context(TORCH_GPU_1_CONTEXT, "cpu") is HOST
    with xc.config(kernels="portable"):
        assert select_compute_context(TORCH_GPU_1_CONTEXT) is TORCH_GPU_1_CONTEXT
