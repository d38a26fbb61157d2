"""Settings that are local to the current thread or task."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from xpcluster.arrays.options import check_choice, check_count

_kernel_setting: ContextVar[str] = ContextVar("kernels", default="auto")
_thread_setting: ContextVar[int | None] = ContextVar("threads", default=None)


@contextmanager
def config(
    *, kernels: Literal["auto", "portable"] | None = None, threads: int | None = None
) -> Iterator[None]:
    """Change the execution settings inside a ``with`` block, for this thread or task only.

    Parameters
    ----------
    kernels : {"auto", "portable"}, optional
        ``"portable"`` runs the pure array API code. ``"auto"`` uses fused kernels
        where the backend has them.
    threads : int, optional
        The number of threads for the CPU kernels. Results do not depend on it.

    Examples
    --------
    >>> with xc.config(kernels="portable", threads=1):
    ...     fit = xc.kmeans([[0], [1], [10], [11]], 2)
    """
    if kernels is not None:
        check_choice("kernels", kernels, ("auto", "portable"))
    threads_token = _thread_setting.set(
        _thread_setting.get() if threads is None else check_count("threads", threads)
    )
    kernels_token = _kernel_setting.set(kernels or _kernel_setting.get())
    try:
        yield
    finally:
        _kernel_setting.reset(kernels_token)
        _thread_setting.reset(threads_token)


def are_fused_kernels_enabled() -> bool:
    """Return whether `kernels` is "auto" in the current configuration."""
    return _kernel_setting.get() == "auto"


def get_thread_count() -> int:
    """Return the configured `threads`, or else the usable core count capped by OMP_NUM_THREADS."""
    if n_threads := _thread_setting.get():
        return n_threads
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    omp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if omp_limit.isdecimal() and int(omp_limit):
        return min(n_cores or 1, int(omp_limit))
    return n_cores or 1
