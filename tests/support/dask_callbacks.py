"""Callbacks that observe Dask's local schedulers."""

import pytest

callbacks = pytest.importorskip("dask.callbacks")


class ComputeCounter(callbacks.Callback):
    """A context manager that counts the Dask computations started in its ``with`` block."""

    count = 0

    def _start(self, graph):
        self.count += 1
