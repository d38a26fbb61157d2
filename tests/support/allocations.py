"""Measurement of memory use."""

import tracemalloc


def measure_peak_bytes(function, *args, **kwargs):
    """Return ``function(*args, **kwargs)`` and the peak number of bytes that the call allocated."""
    tracemalloc.start()
    try:
        return function(*args, **kwargs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
