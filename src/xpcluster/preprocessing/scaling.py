"""Conversion between the caller's values and the scaled values that the primitives receive."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType
from xpcluster.preprocessing.geometry import EUCLIDEAN, Geometry
from xpcluster.preprocessing.magnitude import get_clip_limit


@dataclass(frozen=True)
class Scaling:
    """The scales of a dataset's rows and weights. Both are powers of two, so scaling is exact."""

    #: The context of the caller's arrays.
    input_context: ArrayContext
    #: The compute context.
    context: ArrayContext
    #: The float dtype of results, in the library of `context`.
    dtype: DType
    #: The factor by which the rows were multiplied.
    scale: float = 1.0
    weight_scale: float = 1.0
    geometry: Geometry = EUCLIDEAN

    @property
    def host_dtype(self) -> Any:
        """`dtype` as a NumPy scalar type."""
        return np.float32 if self.dtype == self.context.xp.float32 else np.float64

    def scale_values(self, context: ArrayContext, values: Array, dtype: DType) -> Array:
        """Return scaled (n, d) rows or centers in `context`, clipped so no distance overflows."""
        limit = min(
            get_clip_limit(context, dtype) / self.scale,
            float(context.xp.finfo(context.widest_float).max),
        )
        values = context.clip(context.transfer(values, context.widest_float), -limit, limit)
        return context.make_contiguous(values * self.scale, dtype)

    def export_centers(self, centers: Array) -> Array:
        """Return host (k, d) `centers` in the caller's coordinates and context."""
        centers = self.geometry.inverse_transform(HOST, centers / self.scale)
        return self.input_context.transfer(centers.astype(self.host_dtype, copy=False))

    def export_floats(self, values: Array) -> Array:
        """Return `values` with the result dtype, in the caller's context."""
        return self.input_context.transfer(self.context.transfer(values, self.dtype))

    def unscale_objective(self, objective: float) -> float:
        """Return `objective` in the caller's units."""
        objective = objective / self.weight_scale / self.scale
        if self.geometry.distance_exponent == 2:
            objective /= self.scale
        # The cosine distance is half the squared distance between unit vectors.
        return objective / 2 if self.geometry.on_sphere else objective
