"""The primitives (operations over rows), and the dispatch to their portable or fused form."""

from xpcluster.arrays.context import HOST, ArrayContext
from xpcluster.arrays.settings import are_fused_kernels_enabled
from xpcluster.kernels.contracts import Primitives
from xpcluster.kernels.portable import PORTABLE


def select_primitives(context: ArrayContext) -> Primitives:
    """Return the fused primitives for NumPy or CuPy if they are enabled, else the portable ones."""
    if context is HOST and are_fused_kernels_enabled():
        from xpcluster.kernels.cpu import CPU

        return CPU
    if context.library == "cupy" and are_fused_kernels_enabled():
        from xpcluster.kernels.cuda import CUDA

        return CUDA
    return PORTABLE
