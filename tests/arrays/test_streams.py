"""The assignment of CUDA streams to concurrent tasks."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, local
from types import SimpleNamespace

import pytest

from xpcluster.arrays import streams

GPU_CONTEXT = SimpleNamespace(gpu_id=0)


@pytest.fixture(params=[0, 2], ids=["null stream", "per-thread default stream"])
def fake_cuda(request, monkeypatch):
    """Return a fake `cupy.cuda`, in which the current stream is thread-local."""
    state, default_stream = local(), SimpleNamespace(ptr=request.param)

    class Stream:
        ptr = 0x1000

        def __enter__(self):
            state.stream = self

        def __exit__(self, *exception):
            del state.stream

    cuda = SimpleNamespace(
        Stream=Stream, get_current_stream=lambda: getattr(state, "stream", default_stream)
    )
    monkeypatch.setattr(streams, "import_module", lambda name: SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(streams, "_pools_by_gpu_id", {})
    return cuda


@pytest.mark.parametrize(("available_gib", "expected_stream_count"), [(0, 1), (2.5, 2), (80, 4)])
def test_available_memory_limits_concurrent_tasks(
    fake_cuda, monkeypatch, available_gib, expected_stream_count
):
    monkeypatch.setattr(streams, "get_available_memory", lambda _: available_gib * 2**30)
    barrier = Barrier(expected_stream_count, timeout=30)

    def run_task(_):
        with streams.use_task_stream(GPU_CONTEXT, 1000):
            barrier.wait()
            return fake_cuda.get_current_stream()

    with ThreadPoolExecutor(8) as executor:
        assert len(set(executor.map(run_task, range(16)))) == expected_stream_count


def test_nested_task_keeps_the_current_stream(fake_cuda):
    with streams.use_task_stream(GPU_CONTEXT, 0):
        outer_stream = fake_cuda.get_current_stream()
        with streams.use_task_stream(GPU_CONTEXT, 0):
            assert fake_cuda.get_current_stream() is outer_stream


def test_failed_task_releases_its_stream(fake_cuda):
    with pytest.raises(KeyError), streams.use_task_stream(GPU_CONTEXT, 0):
        raise KeyError
    assert streams._pools_by_gpu_id[0]._n_active_tasks == 0
