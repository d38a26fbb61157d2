"""Fixtures that run a test once per backend, and that locate the real data files."""

import os
from pathlib import Path

import pytest

from tests.support.backends import BACKENDS, FUSED_BACKENDS, KERNEL_BACKENDS

# JAX compiles every operation for every shape, which dominates the run time of its tests.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def _create_backend_fixture(backend_names):
    parameters = [
        pytest.param(name, marks=[pytest.mark.gpu] if BACKENDS[name].needs_gpu else [])
        for name in backend_names
    ]

    @pytest.fixture(params=parameters)
    def activate_backend(request):
        with BACKENDS[request.param].activate() as active_backend:
            yield active_backend

    return activate_backend


backend = _create_backend_fixture(BACKENDS)
kernel_backend = _create_backend_fixture(KERNEL_BACKENDS)
fused_backend = _create_backend_fixture(FUSED_BACKENDS)


@pytest.fixture
def data_directory():
    directory = os.environ.get("XPCLUSTER_TEST_DATA")
    if not directory:
        pytest.skip("XPCLUSTER_TEST_DATA is not set to the directory of real data files")
    return Path(directory)


def _convert_import_skip_to_failure(report):
    """Turn a `pytest.importorskip` skip into a failure if XPCLUSTER_REQUIRE_DEPENDENCIES is set."""
    is_required = os.environ.get("XPCLUSTER_REQUIRE_DEPENDENCIES")
    if is_required and report.skipped and "could not import" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _convert_import_skip_to_failure((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _convert_import_skip_to_failure((yield))
