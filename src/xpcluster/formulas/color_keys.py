"""Encoding of an 8-bit color as a 24-bit key with interleaved channel bits (Morton order).

Keys that share their leading bits fill a box in color space, so sorted keys can be split
into bins of any size without another sort. Missing channels count as 0.
"""

from typing import Any

KEY_BITS = 24
KEY_CHANNELS = 3


def spread_bits(xp: Any) -> Any:
    """Return a function that maps (8-bit value, channel index) to that channel's key bits."""

    def encode_channel(value: Any, channel: Any) -> Any:
        value = (value | (value << 8)) & 0x00F00F
        value = (value | (value << 4)) & 0x0C30C3
        return ((value | (value << 2)) & 0x249249) << channel

    return encode_channel


def gather_bits(xp: Any) -> Any:
    """Return the inverse of `spread_bits`, which extracts one channel's value from a key."""

    def decode_channel(key: Any, channel: Any) -> Any:
        value = (key >> channel) & 0x249249
        value = (value | (value >> 2)) & 0x0C30C3
        value = (value | (value >> 4)) & 0x00F00F
        return (value | (value >> 8)) & 0xFF

    return decode_channel
