"""The calculation of available GPU memory, and out-of-memory errors."""

import ast
import pickle
import weakref
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import xpcluster as xc
from tests.support.backends import BACKENDS
from tests.support.reference import make_blobs, make_photo
from xpcluster.arrays import memory, transfers
from xpcluster.arrays.context import HOST
from xpcluster.arrays.dispatch import use_context
from xpcluster.cli import app

CUPY_CONTEXT = replace(HOST, library="cupy", on_cpu=False, gpu_id=1)
TORCH_CONTEXT = replace(CUPY_CONTEXT, library="torch")
PHOTO, ROWS = make_photo(40, 50), make_blobs(500, dtype="f4")[0]


def install_fake_library(monkeypatch, **cuda_attributes):
    library = SimpleNamespace(cuda=SimpleNamespace(**cuda_attributes))
    monkeypatch.setattr(memory, "import_module", lambda name: library)


@pytest.mark.parametrize(("pool_limit", "expected_bytes"), [(0, 35), (90, 35), (30, 10), (15, 0)])
def test_cupy_memory_is_free_plus_cached_up_to_the_limit(monkeypatch, pool_limit, expected_bytes):
    pool = SimpleNamespace(
        get_limit=lambda: pool_limit, used_bytes=lambda: 20, free_bytes=lambda: 5
    )
    install_fake_library(
        monkeypatch,
        Device=nullcontext,
        runtime=SimpleNamespace(memGetInfo=lambda: (30, 100)),
        get_allocator=lambda: SimpleNamespace(__self__=pool),
    )
    assert memory.get_available_memory(CUPY_CONTEXT) == expected_bytes
    # With an allocator that is not a memory pool, the result is the GPU's total memory.
    memory.import_module("cupy").cuda.get_allocator = lambda: lambda size: None
    assert memory.get_available_memory(CUPY_CONTEXT) == 100


@pytest.mark.parametrize(("memory_fraction", "expected_bytes"), [(1, 35), (0.3, 10), (0.1, 0)])
def test_torch_memory_is_free_plus_cached_up_to_the_fraction(
    monkeypatch, memory_fraction, expected_bytes
):
    install_fake_library(
        monkeypatch,
        mem_get_info=lambda gpu_id: (30, 100),
        memory_allocated=lambda gpu_id: 20,
        memory_reserved=lambda gpu_id: 25,
        get_per_process_memory_fraction=lambda gpu_id: memory_fraction,
    )
    assert memory.get_available_memory(TORCH_CONTEXT) == expected_bytes


def test_oversized_result_raises_memory_error(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda context: 10**9)
    with pytest.raises(MemoryError, match=r"GPU 1 is out of memory: .* 8.0 GB, but only 1.0 GB"):
        memory.check_memory(CUPY_CONTEXT, (10**9,), np.float64, "a matrix", "use fewer rows")


def test_torch_error_becomes_a_memory_error():
    error_type = pytest.importorskip("torch").cuda.OutOfMemoryError
    with (
        pytest.raises(MemoryError, match=r"GPU 1 is out of memory: cannot allocate 2.50 GiB\. "),
        use_context(HOST, TORCH_CONTEXT),
    ):
        raise error_type("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 1 has\nmore text")


@pytest.mark.parametrize(("cuda_error_code", "raises_memory_error"), [(2, True), (1, False)])
def test_only_cuda_allocation_errors_become_memory_errors(cuda_error_code, raises_memory_error):
    error_type = pytest.importorskip("cupy").cuda.runtime.CUDARuntimeError
    with (
        pytest.raises(MemoryError if raises_memory_error else error_type),
        use_context(TORCH_CONTEXT, HOST),
    ):
        raise error_type(cuda_error_code)


@pytest.fixture
def device_array_references(monkeypatch):
    """Fail every kernel launch after the first. Yield weak references to all launches' arrays."""
    with BACKENDS["emulated"].activate(), monkeypatch.context() as patch:
        from xpcluster.kernels.cuda import compiler

        error_type = pytest.importorskip("cupy").cuda.memory.OutOfMemoryError
        references, launch_grid, upload_array = [], compiler.launch_grid, transfers.upload_array

        def launch_or_raise(kernel, n_blocks, args, *options):
            is_first_launch = not references
            arrays = [arg._array for arg in args if not isinstance(arg, np.generic)]
            references.extend(weakref.ref(x if x.base is None else x.base) for x in arrays)
            if not is_first_launch:
                raise error_type(2**30, 5000, 6000)
            launch_grid(kernel, n_blocks, args, *options)

        patch.setattr(compiler, "launch_grid", launch_or_raise)
        # An emulated upload aliases its source, which outlives the call, so upload a copy.
        patch.setattr(transfers, "upload_array", lambda x, *args: upload_array(x.copy(), *args))
        yield references


@pytest.mark.parametrize(
    "call",
    [
        lambda: xc.segment(PHOTO / 255, 3, device="cuda"),
        lambda: xc.fit_model([PHOTO / 255], 3, device="cuda"),
        lambda: xc.kmeans(BACKENDS["emulated"](ROWS), 3, init=ROWS[:3]),
        lambda: xc.choose_k(BACKENDS["emulated"](ROWS), [2, 3]),
    ],
    ids=["segment", "fit_model", "kmeans", "choose_k"],
)
def test_memory_error_reports_the_size_and_references_no_device_array(
    device_array_references, call
):
    with pytest.raises(MemoryError, match=r"allocate 1,073,741,824 bytes .* use the CPU") as caught:
        call()
    assert device_array_references
    assert not any(reference() is not None for reference in device_array_references)
    assert caught.value.__context__ is caught.value.__cause__ is None
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


def test_cli_reports_out_of_memory_in_one_line(device_array_references, tmp_path):
    paths = [tmp_path / "first.npy", tmp_path / "second.npy"]
    for path in paths:
        np.save(path, PHOTO / 255)
    result = CliRunner().invoke(app, ["segment", *map(str, paths), "-k", "3", "--device", "cuda"])
    first_error, _, summary_line = result.stderr.splitlines()
    assert summary_line == "error: 2 of 2 images failed"
    assert "GPU 0 is out of memory: cannot allocate 1,073,741,824 bytes" in first_error


def test_every_function_that_activates_a_device_releases_memory_on_error():
    activating_names = {"use_compute_context", "use_context", "use_device"}
    undecorated_names = {
        node.name
        for path in Path(xc.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and "release_memory_on_error" not in map(ast.unparse, node.decorator_list)
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] in activating_names
    }
    assert undecorated_names <= {*activating_names, "as_pixel_data"}
