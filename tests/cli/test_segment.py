import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_equal, make_photo

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("typer")


@pytest.fixture
def run_cli(tmp_path):
    """Return a function that runs the CLI in a directory of valid and damaged inputs."""
    # flag.png has two vertical stripes of solid color.
    flag_image = np.zeros((10, 40, 3), np.uint8)
    flag_image[:, :10], flag_image[:, 10:] = (255, 255, 0), (0, 0, 128)
    Image.fromarray(flag_image).save(tmp_path / "flag.png")
    Image.fromarray(make_photo(50, 60)).save(tmp_path / "photo.jpg")
    Image.fromarray(make_photo(9, 9, 4)).save(tmp_path / "rgba.png")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "photo.jpg").read_bytes()[:800])
    (tmp_path / "truncated.png").write_text("unrelated file")
    (tmp_path / "text.png").write_text("no image")

    def run_command(arguments, **options):
        command = [sys.executable, "-m", "xpcluster", *arguments.split()]
        options = options or {"capture_output": True}
        return subprocess.run(command, cwd=tmp_path, text=True, **options)

    return run_command


def test_segment_prints_palette_and_single_line_warning(run_cli):
    process = run_cli("segment flag.png -k 3")
    assert process.stdout.split() == ["0", "#000080", "75.0%", "1", "#ffff00", "25.0%"]
    assert "\nwarning: k is 3, but there are only 2 distinct colors" in "\n" + process.stderr


def test_outputs_match_library_result(run_cli, tmp_path):
    options = "--method fuzzy --space lab --seed 4 --json"
    process = run_cli(f"segment photo.jpg -k 3 -o out.png --labels labels.npy {options}")
    expected = xc.segment(tmp_path / "photo.jpg", 3, method="fuzzy", space="lab", rng=4)
    report = json.loads(process.stdout)
    assert list(report) == ["image", "k", "palette", "shares", "inertia", "output"]
    assert report["palette"] == ["#" + color.tobytes().hex() for color in expected.palette]
    assert (report["shares"], report["inertia"]) == (expected.shares.tolist(), expected.inertia)
    assert_equal(xc.read_image(tmp_path / "out.png").pixels, expected.render())
    assert_equal(np.load(tmp_path / "labels.npy"), expected.labels)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_color_swatches_are_printed_to_terminal(run_cli):
    read_fd, write_fd = os.openpty()
    run_cli("segment flag.png -k 2", stdout=write_fd)
    assert b"\x1b[48;2;255;255;0m" in os.read(read_fd, 4096)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.jpg -o out.png", "missing.jpg: No such file"),
        ("truncated.jpg -o out.png", "truncated.jpg is damaged or truncated"),
        ("text.png -o out.png", "text.png is not a PNG, JPEG"),
        ("photo.jpg -o nowhere/out.png", "there is no directory nowhere"),
        ("photo.jpg -o out.png --labels out.jpg", "must end in one of"),
        ("photo.jpg -o out.doc", "must end in one of"),
        ("photo.jpg -o ./photo.jpg", "--output would overwrite the input"),
        ("photo.jpg -o a.png --labels a.png", "--labels would overwrite --output"),
        ("rgba.png -o out.jpg", "JPEG has no transparency"),
        ("photo.jpg -k 0", "-k"),
        ("photo.jpg --space hsv", "space must be one of"),
        ("photo.jpg --smooth 4", "smooth must be odd"),
        ("photo.jpg --nodata red", "--nodata must be"),
        ("photo.jpg --mask flag.png", "mask must have shape"),
        ("photo.jpg --mask flag.png -o flag.png", "would overwrite --mask"),
        ("photo.jpg --model flag.png", "is not a model"),
        ("photo.jpg --model m.json -k 6", "conflicts with -k"),
        ("photo.jpg flag.png -o out.png", "--output must name a directory"),
        ("photo.jpg flag.png -o .", "--output would overwrite the input"),
        ("photo.jpg flag.png --save-model m.json", "need --shared-palette"),
        ("photo.jpg --masks . --labels mask-2.png", "--masks would overwrite --labels"),
        ("photo.jpg -o new --save-model new", "--save-model would overwrite an output directory"),
        ("truncated.jpg -o .", "would overwrite truncated.png in the input's directory"),
        ("", "Missing argument"),
    ],
)
def test_error_prints_one_line_and_writes_nothing(run_cli, tmp_path, arguments, message):
    original_contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    process = run_cli("segment " + arguments)
    (error_line,) = process.stderr.splitlines()
    assert error_line.startswith("error: ")
    assert message in error_line
    assert (process.returncode != 0, process.stdout) == (True, "")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == original_contents


def test_remaining_images_are_segmented_after_damaged_file(run_cli, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/photo.png").write_bytes((tmp_path / "flag.png").read_bytes())
    process = run_cli(
        "segment photo.jpg truncated.jpg sub/photo.png -k 2 -o out --labels out --masks out --json"
    )
    assert process.returncode == 1
    assert "error: truncated.jpg is damaged" in process.stderr
    assert process.stderr.endswith("error: 1 of 3 images failed\n")
    first_report, second_report = map(json.loads, process.stdout.splitlines())
    assert (first_report["image"], second_report["output"]) == ("photo.jpg", "out/photo-2.png")
    assert second_report["palette"] == ["#000080", "#ffff00"]
    suffixes = "", "-labels", "-mask-0", "-mask-1"
    expected = {f"{stem}{suffix}.png" for stem in ("photo", "photo-2") for suffix in suffixes}
    assert {file.name for file in (tmp_path / "out").iterdir()} == expected


def test_shared_palette_model_is_saved_and_reused(run_cli, tmp_path):
    process = run_cli(
        "segment photo.jpg text.png flag.png -k 4 --shared-palette --save-model m.json --json"
    )
    first_report, second_report = map(json.loads, process.stdout.splitlines())
    expected = xc.fit_model([tmp_path / "photo.jpg", tmp_path / "flag.png"], 4)
    assert (
        first_report["palette"]
        == second_report["palette"]
        == ["#" + color.tobytes().hex() for color in expected.palette]
    )
    assert (process.returncode, process.stderr.count("text.png")) == (1, 1)
    assert json.loads(run_cli("segment photo.jpg --model m.json --json").stdout) == first_report


def test_options_are_forwarded_to_library(run_cli, tmp_path):
    bands, mask = make_photo(30, 40, 5).transpose(2, 0, 1), np.tri(30, 40, 20, dtype="u1")
    np.save(tmp_path / "bands.npy", bands)
    Image.fromarray(mask).save(tmp_path / "mask.png")
    options = {"channel_axis": 0, "nodata": 200, "scale": "standard", "spatial": 0.5, "smooth": 3}
    options |= {"min_size": 9, "method": "fuzzy"}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    plot_flag = "--plot figure.pdf" if find_spec("matplotlib") else ""
    process = run_cli(
        f"segment bands.npy -k 3 --mask mask.png {flags} --labels labels.png "
        f"--memberships memberships {plot_flag}"
    )
    expected = xc.segment(bands, 3, mask=mask > 0, **options)
    assert process.stdout.split()[1:6] == list(map(str, expected.palette[0]))
    assert_equal(xc.read_image(tmp_path / "labels.png").pixels, expected.labels)
    assert len(list((tmp_path / "memberships").iterdir())) == 3
    assert not plot_flag or (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_info_help_and_version_print_expected_text(run_cli):
    info_fields = dict(line.split(maxsplit=1) for line in run_cli("info").stdout.splitlines())
    assert info_fields["numpy"] == np.__version__
    assert info_fields["backends"] == ", ".join(xc.backends())
    assert "segment" in run_cli("--help").stdout
    assert run_cli("--version").stdout.strip() == xc.__version__


def test_help_does_not_import_numpy():
    # `main` raises SystemExit, so an exit handler prints whether NumPy was imported.
    code = (
        "import atexit, sys; "
        "atexit.register(lambda: print('numpy' in sys.modules, file=sys.stderr)); "
        "from xpcluster.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.startswith("Usage: xpcluster")
    assert process.stderr == "False\n"


def test_compare_reports_every_backend(run_cli):
    trials = [
        json.loads(line) for line in run_cli("compare flag.png -k 2 --json").stdout.splitlines()
    ]
    assert [(trial["backend"], trial["kernels"]) for trial in trials[:2]] == [
        ("numpy", "fused"),
        ("numpy", "portable"),
    ]
    assert list(trials[0]) == ["backend", "kernels", "seconds", "inertia", "agreement"]
    assert {trial["backend"] for trial in trials} == set(xc.backends())
    assert {(trial["inertia"], trial["agreement"]) for trial in trials} == {(0, 1)}
