"""CUDA streams for concurrent tasks, so that one block's transfers overlap another's kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import Condition
from typing import Any

from xpcluster.arrays.context import ArrayContext
from xpcluster.arrays.memory import get_available_memory

_MAX_STREAMS = 4
#: The null stream, the legacy default stream and the per-thread default stream.
_DEFAULT_STREAM_HANDLES = 0, 1, 2
#: A bound on a task's device memory: a constant, plus a multiple of the size of its input.
_TASK_BASE_BYTES, _TASK_BYTES_PER_INPUT_BYTE = 2**30, 32


@contextmanager
def use_task_stream(context: ArrayContext, n_input_bytes: int) -> Iterator[None]:
    """Run a task with host inputs and outputs on its own stream of the current CuPy device.

    Block while the GPU has no stream or no memory for another task.
    """
    cuda = import_module("cupy").cuda
    if cuda.get_current_stream().ptr not in _DEFAULT_STREAM_HANDLES:
        # The caller, or an enclosing task, has selected a stream.
        yield
        return
    pool = _pools_by_gpu_id.setdefault(context.gpu_id, _StreamPool())
    task_bytes = _TASK_BASE_BYTES + _TASK_BYTES_PER_INPUT_BYTE * n_input_bytes
    # `cuda.Stream` is blocking by default, so it synchronizes implicitly with the default stream.
    with pool.acquire_stream(context, task_bytes, cuda.Stream) as stream, stream:
        yield


class _StreamPool:
    """The streams of one GPU. They are reused, because CuPy caches device memory per stream."""

    def __init__(self) -> None:
        self._condition = Condition()
        self._idle_streams: list[Any] = []
        self._n_active_tasks = 0

    @contextmanager
    def acquire_stream(
        self, context: ArrayContext, task_bytes: int, create_stream: Callable[[], Any]
    ) -> Iterator[Any]:
        def can_start_task() -> bool:
            # The active tasks may not have allocated their memory yet.
            return not self._n_active_tasks or (
                self._n_active_tasks < _MAX_STREAMS
                and (self._n_active_tasks + 1) * task_bytes <= get_available_memory(context)
            )

        with self._condition:
            self._condition.wait_for(can_start_task)
            stream = self._idle_streams.pop() if self._idle_streams else create_stream()
            self._n_active_tasks += 1
        try:
            yield stream
        finally:
            with self._condition:
                self._idle_streams.append(stream)
                self._n_active_tasks -= 1
                self._condition.notify_all()


_pools_by_gpu_id: dict[int | None, _StreamPool] = {}
