"""Converting labels back to pixels."""

from typing import Any

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.image.pixel_data import PixelData
from xpcluster.kernels import select_primitives


def render_labels(labels: Array, palette: Array, alpha: Array | None) -> Array:
    """Return (*labels.shape, channels) colors, with `alpha` appended as a channel if given.

    `palette` is (k, channels). Excluded pixels (label k) are 0 in every channel.
    """
    input_context = get_context(labels)
    context = select_compute_context(input_context)
    xp = context.xp
    lookup_table, flat_labels = (
        context.transfer(palette),
        xp.reshape(context.transfer(labels), (-1,)),
    )
    lookup_table = xp.concat([lookup_table, xp.zeros_like(lookup_table[:1, :])])
    if alpha is not None:  # Add a placeholder channel, which `alpha` overwrites below.
        lookup_table = xp.concat([lookup_table, lookup_table[:, :1]], axis=1)
    pixels = select_primitives(context).look_up_palette(lookup_table, flat_labels)
    pixels = xp.reshape(pixels, (*labels.shape, -1))
    if alpha is not None:
        pixels = context.set_item(pixels, (..., -1), context.transfer(alpha))
    return input_context.transfer(pixels)


def compute_alpha(pixel_data: PixelData, palette: Array) -> Array | None:
    """Return alpha of shape ``pixel_data.shape``, in the context and dtype of `palette`."""
    if pixel_data.opacity is None:
        return None
    context = get_context(palette)
    xp = context.xp
    alpha = context.transfer(pixel_data.opacity, xp.float32) / pixel_data.max_opacity
    if xp.isdtype(palette.dtype, "integral"):
        alpha = xp.round(alpha * min(xp.iinfo(palette.dtype).max, 2**16 - 1))
    return xp.reshape(xp.astype(alpha, palette.dtype), pixel_data.shape)


def restore_channel_axis(xp: Any, rendered: Array, channel_axis: int | None) -> Array:
    """Move the last axis to `channel_axis`. If `channel_axis` is None, drop a length-1 axis."""
    if channel_axis is not None:
        return xp.moveaxis(rendered, -1, channel_axis)
    return rendered[..., 0] if rendered.shape[-1] == 1 else rendered
