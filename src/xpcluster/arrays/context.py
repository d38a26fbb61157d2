"""The library and device of an array, and transfers between libraries and devices."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from threading import Lock
from typing import Any, TypeAlias, cast

import array_api_compat as compat
import numpy as np

from xpcluster.arrays import transfers
from xpcluster.arrays.lazy import is_lazy

Array: TypeAlias = Any
DType: TypeAlias = Any


class BackendError(RuntimeError):
    """The requested backend or device is not available on this machine."""

    __module__ = "xpcluster"


@dataclass(frozen=True)
class ArrayContext:
    """An array library and one of its devices."""

    library: str
    device: Any
    xp: Any = field(compare=False)
    #: float64, or float32 if the device does not support float64.
    widest_float: DType = field(compare=False)
    index_dtype: DType = field(compare=False)
    on_cpu: bool = field(compare=False)
    #: The CUDA device index, for CuPy and PyTorch.
    gpu_id: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.library if self.library == "numpy" else f"{self.library} on {self.device}"

    def transfer(self, x: Array, dtype: DType = None) -> Array:
        """Return `x`, from any library and device, in this context. Share memory if possible."""
        if self is HOST:
            return np.asarray(x if type(x) is np.ndarray else to_numpy(x), dtype=dtype)
        source_context = get_context(x)
        if source_context.shares_gpu(self):
            x = self.xp.from_dlpack(
                source_context.make_contiguous(x)
                if source_context.library == "cupy"
                else x.detach()
            )
        elif source_context != self:
            if self.library == "cupy":
                return transfers.upload_array(to_numpy(x), dtype, cast(int, self.gpu_id))
            # PyTorch rejects read-only arrays and negative strides.
            host_array = np.require(to_numpy(x), requirements=["C", "W"])
            return self.xp.asarray(host_array, dtype=dtype, device=self.device)
        return x if dtype is None else self.xp.astype(x, dtype, copy=False)

    def make_contiguous(self, x: Array, dtype: DType = None) -> Array:
        """Transfer `x` to this context in C order, as the kernels require."""
        x = self.transfer(x, dtype)
        if self.library == "cupy":
            return self.xp.ascontiguousarray(x)
        return np.require(x, requirements=["C", "A"]) if self is HOST else x

    def clip(self, x: Array, lower: float, upper: float) -> Array:
        """Clip `x`. On CuPy, `xp.clip` uses boolean indexing, which synchronizes the device."""
        return self.xp.where(x < lower, lower, self.xp.where(x > upper, upper, x))

    def set_item(self, target: Array, index: Any, values: Array) -> Array:
        """Return `target` after ``target[index] = values``. For JAX, this is a new array."""
        if self.library == "jax":
            return target.at[index].set(values)
        target[index] = values
        return target

    def compute_squared_norms(self, x: Array) -> Array:
        """Return the (n,) squared norms of the rows of `x` (n, d)."""
        # NumPy's sum is slow along a short axis, and `vecdot` is slow on CuPy.
        return np.einsum("ij,ij->i", x, x) if self is HOST else self.xp.sum(x * x, axis=1)

    def fetch_floats(self, *scalars: Array) -> list[float]:
        """Return 0-d arrays as Python floats, with one device synchronization."""
        if self.on_cpu:
            return [float(scalar) for scalar in scalars]
        return [float(scalar) for scalar in self.fetch_arrays(*scalars)]

    def fetch_arrays(self, *arrays: Array) -> list[Array]:
        """Return arrays of any shapes as float64 NumPy arrays, with one device synchronization."""
        if self.on_cpu:
            return [to_numpy(array).astype(np.float64, copy=False) for array in arrays]
        flat_arrays = [
            self.xp.reshape(self.transfer(array, self.widest_float), (-1,)) for array in arrays
        ]
        packed = to_numpy(self.xp.concat(flat_arrays)).astype(np.float64, copy=False)
        parts = np.split(packed, np.cumsum([array.shape[0] for array in flat_arrays[:-1]]))
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def split_rows(self, n_rows: int, elements_per_row: int) -> Iterator[slice]:
        """Split ``range(n_rows)`` into slices that bound the size of temporary arrays.

        For NumPy, a chunk fits the CPU cache. Other libraries get larger chunks, which amortize
        their call overhead.
        """
        max_elements = 2**17 if self is HOST else 2**20 if self.on_cpu else 2**25
        rows_per_chunk = max(1, max_elements // elements_per_row)
        return (
            slice(start, min(start + rows_per_chunk, n_rows))
            for start in range(0, n_rows, rows_per_chunk)
        )

    def shares_gpu(self, other: "ArrayContext") -> bool:
        """Return whether the contexts are PyTorch and CuPy on one GPU, and so can share memory."""
        is_same_gpu = self.gpu_id == other.gpu_id is not None
        return is_same_gpu and {self.library, other.library} == {"torch", "cupy"}

    def use_exact_matmul(self) -> AbstractContextManager[Any]:
        """Return a context manager in which matrix products are full-precision and reproducible."""
        if self is HOST:
            return _blas_limiter.use_single_thread()
        if self.library == "jax":
            import jax

            return cast(AbstractContextManager[Any], jax.default_matmul_precision("highest"))
        return nullcontext()


HOST = ArrayContext("numpy", "cpu", np, np.float64, np.intp, on_cpu=True)


def get_context(x: Array) -> ArrayContext:
    """Return the context of `x`: `HOST` for NumPy, Dask and anything that is not an array."""
    if isinstance(x, np.ndarray | np.generic):
        return HOST
    if compat.is_cupy_array(x):
        return get_cupy_context(x.device.id)
    if not compat.is_array_api_obj(x) or is_lazy(x):
        return HOST
    return create_context(compat.array_namespace(x), compat.device(x))


@cache
def get_cupy_context(gpu_id: int) -> ArrayContext:
    """Return a cached context, because building one takes longer than a kernel launch."""
    device = import_module("cupy").cuda.Device(gpu_id)
    return create_context(import_module("array_api_compat.cupy"), device)


def create_context(xp: Any, device: Any) -> ArrayContext:
    """Return the context of the array namespace `xp` on `device`."""
    library = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
    info = xp.__array_namespace_info__()
    float_dtypes = info.dtypes(device=device, kind="real floating")
    # PyTorch devices have `type`, and JAX devices have `platform`.
    device_type = getattr(device, "type", None) or getattr(device, "platform", None)
    return ArrayContext(
        library,
        device,
        xp,
        widest_float=float_dtypes.get("float64", xp.float32),
        index_dtype=info.default_dtypes(device=device)["indexing"],
        on_cpu=device_type == "cpu",
        gpu_id=device.id if library == "cupy" else device.index if device_type == "cuda" else None,
    )


def get_numpy_dtype(dtype: DType) -> "np.dtype[Any]":
    """Return the NumPy dtype that has the name of another library's `dtype`."""
    is_numpy = isinstance(dtype, np.dtype | type)
    return np.dtype(dtype if is_numpy else str(dtype).rpartition(".")[2])


def to_numpy(x: Array) -> "np.ndarray[Any, Any]":
    """Return an array of any backend as a NumPy array on the host.

    Examples
    --------
    >>> xc.to_numpy(xc.asarray([1.5, 2.5], "numpy"))
    array([1.5, 2.5])
    """
    if isinstance(x, np.ndarray | np.generic) or not compat.is_array_api_obj(x):
        return np.asarray(x)
    array: Array = x
    if is_lazy(x):
        return to_numpy(array.compute())
    if compat.is_torch_array(x):
        return np.asarray(
            (array.float() if "bfloat" in str(array.dtype) else array).numpy(force=True)
        )
    if compat.is_cupy_array(x):
        return np.asarray(transfers.download_array(array))
    if compat.is_jax_array(x) or not hasattr(x, "__dlpack__"):
        return np.asarray(x)
    return np.from_dlpack(array, device="cpu")


class _BlasLimiter:
    """A reference-counted limit on the BLAS thread count, which is global to the process."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._reference_count = 0
        self._controller: Any = None
        self._active_limit: Any = None

    @contextmanager
    def use_single_thread(self) -> Iterator[None]:
        from threadpoolctl import ThreadpoolController

        with self._lock:
            self._controller = self._controller or ThreadpoolController().select(user_api="blas")
            if not self._reference_count:
                self._active_limit = self._controller.limit(limits=1)
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._active_limit.restore_original_limits()


_blas_limiter = _BlasLimiter()
