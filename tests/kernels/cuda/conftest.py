import pytest

from tests.kernels.cuda.emulator import emulate_gpu
from tests.support.backends import BACKENDS


@pytest.fixture
def emulator():
    with emulate_gpu() as active_emulator:
        yield active_emulator


@pytest.fixture
def emulated_backend(emulator):
    """Return a `Backend`. Calling it on an array copies the array to the emulated GPU."""
    return BACKENDS["emulated"]
