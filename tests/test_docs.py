"""Run the examples in the docstrings, the Markdown pages and examples/."""

import doctest
import re
import runpy
import shlex
from itertools import chain
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pyplot = pytest.importorskip("matplotlib.pyplot")
for module_name in "pandas", "sklearn", "typer":
    pytest.importorskip(module_name)

import pandas
from sklearn.metrics import adjusted_rand_score

import xpcluster as xc
from tests.support.backends import format_support_table
from tests.support.reference import is_same_partition, make_photo
from xpcluster.cli import app

REPOSITORY_ROOT = Path(__file__).parent.parent
PUBLIC_NAMES = [
    *(name for name in xc._exports if name != "plot"),
    *(f"plot.{name}" for name in xc.plot.__all__),
]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_exists_and_doctests_pass(name):
    docstring = attrgetter(name)(xc).__doc__
    assert docstring
    example = doctest.DocTestParser().get_doctest(docstring, {"xc": xc, "np": np}, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_snippets_run_and_links_resolve(page):
    for module_name in "distributed", "zarr":
        pytest.importorskip(module_name)
    text, script_globals = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        required_backend = re.match(r"# Needs (\S+)", snippet)
        if not required_backend or required_backend[1] in xc.backends():
            exec(snippet, script_globals)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_documented_commands_run(monkeypatch):
    """Run every `xpcluster` command in the pages, on generated input files."""
    distributed = pytest.importorskip("distributed")
    zarr = pytest.importorskip("zarr")
    pytest.importorskip("openpyxl")
    photo = make_photo(40, 50)
    Path("frames").mkdir()
    for name in "photo.jpg", "slide.png", "slide.tif", "scene.tif", "later.tif", "frames/a.jpg":
        Image.fromarray(photo).save(name)
    zarr.create_array("mosaic.zarr", data=photo)
    frame = pandas.DataFrame(photo[:, 0], columns=list("abc"))
    frame.to_excel("visits.xlsx", index=False)
    for name in "customers.csv", "countries.csv":
        frame.to_csv(name, index=False)
    monkeypatch.setattr("xpcluster.comparison.backends", lambda: ["numpy"])
    texts = (page.read_text(encoding="utf-8") for page in PAGES)
    snippets = (re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for text in texts)
    lines = re.findall(r"^xpcluster (.*)", "".join(chain(*snippets)), re.MULTILINE)
    with distributed.LocalCluster(
        n_workers=1, processes=False, dashboard_address=None, host="127.0.0.1", protocol="tcp"
    ) as cluster:
        for line in lines:
            line = line.replace("tcp://scheduler:8786", cluster.scheduler_address).replace("*", "a")
            if "cuda" not in line or "cupy" in xc.backends():
                assert not app(shlex.split(line, comments=True), standalone_mode=False), line
    assert len(lines) > 12


def test_reference_is_up_to_date():
    builder = runpy.run_path(str(REPOSITORY_ROOT / "docs" / "build_reference.py"))
    assert builder["build_reference"]() == builder["REFERENCE_PATH"].read_text(encoding="utf-8")


def test_before_and_after_example(monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", "pair.png"])
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / "before_and_after.py"))
    side_by_side = xc.read_image("pair.png").pixels.astype(float)
    before, after = np.split(side_by_side, 2, axis=1)
    assert 2 < np.abs(before - after).mean() < 20


def run_example(name, monkeypatch, *arguments):
    """Run an example script, check that its figure is not blank, and return its globals."""
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    script_globals = runpy.run_path(str(REPOSITORY_ROOT / "examples" / f"{name}.py"))
    (figure_path,) = Path().glob(f"{name}.[jp][pn]g")
    assert xc.read_image(figure_path).pixels.std() > 10
    return script_globals


def test_nuclei_example(monkeypatch):
    pytest.importorskip("skimage")
    script_globals = run_example("nuclei", monkeypatch)
    red, _, blue = script_globals["slide"][script_globals["nuclei"]].mean(axis=0)
    assert blue > red
    assert 0.03 < script_globals["nuclei"].mean() < 0.25


def test_palette_example(monkeypatch):
    assert len(run_example("palette", monkeypatch)["segmentation"].palette) == 8


def test_noisy_image_example(monkeypatch):
    pytest.importorskip("skimage")
    script_globals = run_example("noisy_image", monkeypatch)
    compute_error_rate = script_globals["compute_error_rate"]
    assert (
        compute_error_rate(script_globals["smoothed"])
        < compute_error_rate(script_globals["unsmoothed"]) / 2
    )


def test_land_cover_example(monkeypatch, data_directory):
    pytest.importorskip("tifffile")
    scenes = sorted(data_directory.glob("satellite/rgbn_sub?.tif"))
    script_globals = run_example("land_cover", monkeypatch, *scenes)
    assert (script_globals["second"].palette == script_globals["first"].palette).all()
    assert xc.read_image("land_cover.tif").georeferencing


def test_dishes_example(monkeypatch):
    labels = run_example("favorite_dishes", monkeypatch)["tree"].cut(3)
    assert labels.tolist() == [0, 0, 1, 2, 0, 1, 2, 1, 2]


def test_five_linkages_example(monkeypatch):
    X = run_example("five_linkages", monkeypatch)["X"]
    assert xc.linkage(X, "single").cut(2).sum() == 1 < xc.linkage(X, "ward").cut(2).sum()


def test_six_groups_example(monkeypatch):
    script_globals = run_example("six_groups", monkeypatch)
    for fit in script_globals["kmeans_fit"], script_globals["fuzzy_fit"]:
        assert adjusted_rand_score(script_globals["true_labels"], fit.labels) > 0.97


def test_stretched_groups_example(monkeypatch):
    script_globals = run_example("stretched_groups", monkeypatch)
    assert (
        adjusted_rand_score(script_globals["true_labels"], script_globals["choice"].fit.labels)
        > 0.9
    )


def test_pulses_example(monkeypatch):
    script_globals = run_example("pulses", monkeypatch)
    assert is_same_partition(script_globals["fit"].labels, script_globals["true_labels"])


def test_rings_example(monkeypatch):
    script_globals = run_example("rings", monkeypatch)
    assert (
        adjusted_rand_score(script_globals["true_labels"], script_globals["fit"].labels[:1500])
        > 0.99
    )


def test_countries_example(monkeypatch):
    script_globals = run_example("countries", monkeypatch)
    assert is_same_partition(script_globals["fit"].labels, [0] * 5 + [1] * 4 + [2] * 3)
    assert script_globals["table"].dropped == ["Morrowick"]


def test_digits_example(monkeypatch):
    script_globals = run_example("digits", monkeypatch)
    assert (script_globals["predictions"] != script_globals["digits"][300:]).sum() <= 2
    n_mismatches = (xc.kmeans(script_globals["X"], 2).labels != script_globals["digits"]).sum()
    assert min(n_mismatches, 360 - n_mismatches) <= 2


def test_compare_backends_example(capsys):
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / "compare_backends.py"))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 * len(xc.backends())
    assert all(float(line.split()[-1].rstrip("%")) > 99.9 for line in lines)


def test_documented_backend_table_matches_tested_backends():
    assert format_support_table() in (REPOSITORY_ROOT / "docs" / "backends.md").read_text(
        encoding="utf-8"
    )
