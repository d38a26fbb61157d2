"""Test damaged input, signals, a full disk, a closed pipe and a read-only installation."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import create_rng

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")
REPOSITORY_ROOT = Path(__file__).parents[2]
COMMANDS = [
    "segment in.npy -k 3 -o out.png",
    "segment in.npy -k 3 --stream --labels out.tif",
    "table in.csv -k 2 -o out.csv",
]
FUZZING_DEPENDENCIES = {
    "images": ["dask.array", "imagecodecs"],
    "models": [],
    "tables": ["charset_normalizer", "pandas"],
    "ranges": [],
}


@pytest.mark.parametrize("fuzzing_target", FUZZING_DEPENDENCIES)
def test_fuzzed_input_raises_only_expected_errors(fuzzing_target):
    for module_name in "PIL", "tifffile", "typer", *FUZZING_DEPENDENCIES[fuzzing_target]:
        pytest.importorskip(module_name)
    command = [sys.executable, "-m", "tests.support.fuzzing", fuzzing_target, "500"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert 50 < int(process.stdout) < 500  # The number of rejected inputs.


@pytest.fixture
def run_cli(tmp_path):
    """Return a function that runs `setup_code` and then the CLI in one subprocess.

    The function asserts that the command prints no traceback and leaves no new file.
    """
    pytest.importorskip("typer")
    np.save(tmp_path / "in.npy", create_rng(0).integers(256, size=(300, 300), dtype="u1"))
    np.savetxt(tmp_path / "in.csv", create_rng(0).random((3000, 2)), delimiter=",")

    def run_command(arguments, setup_code="", **options):
        if "--stream" in arguments:
            pytest.importorskip("dask.array")
        if "in.csv" in arguments:
            pytest.importorskip("charset_normalizer")
            pytest.importorskip("pandas")
        code = (
            f"import os, resource, signal, pathlib\n{setup_code}\n"
            "from xpcluster.cli import main; main()"
        )
        command = [sys.executable, "-c", code, *arguments.split()]
        process = subprocess.run(
            command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options
        )
        assert "Traceback" not in process.stderr
        assert "Exception ignored" not in process.stderr
        assert {path.name for path in tmp_path.iterdir()} == {"in.npy", "in.csv"}
        return process

    return run_command


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name
)
@pytest.mark.parametrize("arguments", COMMANDS)
def test_signal_during_write_exits_and_leaves_no_file(run_cli, arguments, signal_number):
    setup_code = f"pathlib.Path.replace = lambda *_: signal.raise_signal({signal_number.value})"
    assert run_cli(arguments, setup_code).returncode == 128 + signal_number


@pytest.mark.parametrize("arguments", COMMANDS)
def test_full_disk_reports_write_error(run_cli, arguments):
    """Set RLIMIT_FSIZE only when the temporary output is opened, so Numba can write its cache."""
    setup_code = """if True:
        import sys
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        def limit_file_size(event, args):
            if event == "open" and str(args[0]).endswith(".part"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        sys.addaudithook(limit_file_size)
    """
    process = run_cli(arguments, setup_code)
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("error: cannot write out.")


@pytest.mark.parametrize("arguments", ["--help", "segment in.npy --json", "tree in.csv"])
def test_closed_stdout_is_ignored_and_full_stdout_is_reported(run_cli, arguments):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    assert "error" not in run_cli(arguments, stdout=write_fd).stderr
    os.close(write_fd)
    with Path("/dev/full").open("w") as full_device:
        assert run_cli(arguments, stdout=full_device).stderr.endswith("No space left on device\n")


def test_kernels_compile_concurrently_and_without_writable_cache(tmp_path):
    """A regular file at each cache directory's path prevents writes, even by root."""
    site_directory = tmp_path / "site"
    shutil.copytree(
        Path(xc.__file__).parent,
        site_directory / "xpcluster",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for directory in [path for path in site_directory.rglob("*") if path.is_dir()]:
        (directory / "__pycache__").touch()
    (tmp_path / "not_a_directory").touch()
    code = "import xpcluster as xc; print(xc.__file__, xc.nearest([[8.0]], [[0], [10]])[0])"

    def start_process(cache_root):
        env = {
            "PYTHONPATH": str(site_directory),
            "HOME": str(cache_root),
            "XDG_CACHE_HOME": str(cache_root),
        }
        return subprocess.Popen(
            [sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True
        )

    processes = [
        start_process(tmp_path),
        start_process(tmp_path),
        start_process(tmp_path / "not_a_directory"),
    ]
    outputs = [process.communicate()[0] for process in processes] + [
        start_process(tmp_path).communicate()[0]
    ]
    assert outputs == [f"{site_directory}/xpcluster/__init__.py [1]\n"] * 4
    assert list(tmp_path.rglob("*.nbc"))
