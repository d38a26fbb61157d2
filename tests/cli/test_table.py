import csv
import json
import subprocess
import sys

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, is_same_partition

hierarchy = pytest.importorskip("scipy.cluster.hierarchy")
pytest.importorskip("charset_normalizer")
pytest.importorskip("matplotlib")
pytest.importorskip("pandas")
pytest.importorskip("textalloc")
pytest.importorskip("typer")

from xpcluster.cli.table import parse_k_range
from xpcluster.table.scaling import scale_table

SHOPS_CSV = """shop;visits;spend;open;remark
=cmd|x;10;1,5;7;[bold]loud[/bold]
$\\oops$;12;2;7;@home
closed;N/A;-;7;
Café;1000;90;7;-1
\x1b[31mred;1100;80,5;7;"a;b"
"""


@pytest.fixture
def run_cli(tmp_path):
    (tmp_path / "shops.csv").write_text(SHOPS_CSV, encoding="utf-8")

    def run_command(command_line, *extra_arguments):
        command = [
            sys.executable,
            "-m",
            "xpcluster",
            *command_line.split(),
            *map(str, extra_arguments),
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run_command


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=";"))


def test_output_has_every_row_and_escapes_formulas(run_cli, tmp_path):
    process = run_cli("table shops.csv -k 2 --method fuzzy -o out.csv --plot out.png")
    assert process.returncode == 0, process.stderr
    assert "dropped 1 row with a missing value in 'visits', 'spend': 'closed'" in process.stderr
    assert "\\x1b[31mred" in process.stdout
    header, *rows = read_csv_rows(tmp_path / "out.csv")
    assert header[4:] == ["remark", "cluster", "membership 0", "membership 1"]
    assert rows[0][:5] == ["'=cmd|x", "10", "1,5", "7", "[bold]loud[/bold]"]
    assert [row[4] for row in rows[1:]] == ["'@home", "", "-1", "a;b"]
    assert rows[2][5:] == ["", "", ""]
    assert rows[0][5] == rows[1][5] != rows[3][5] == rows[4][5]
    written_table = xc.read_table(tmp_path / "out.csv", columns="membership 0,membership 1")
    assert_close(written_table.values.sum(axis=1), 1, 1e-5)
    assert xc.read_image(tmp_path / "out.png").pixels.std() > 5


def test_json_centers_are_unscaled(run_cli):
    result = json.loads(run_cli("table shops.csv -k 2..9 --json").stdout)
    assert (result["k"], result["dropped"], result["names"][2]) == (2, ["closed"], "Café")
    assert result["columns"] == ["visits", "spend", "open"]
    assert_close(
        np.array(result["centers"])[result["labels"][::2]], [[11, 1.75, 7], [1050, 85.25, 7]]
    )


@pytest.mark.parametrize(
    ("scale", "expected_values", "expected_center"),
    [
        ("none", [[1, 3], [4, 0]], [2.5, 1.5]),
        ("standard", [[-1, 1], [1, -1]], [2.5, 1.5]),
        ("log", [[-1, 1], [1, -1]], [2, 18**0.5 - 3]),
        ("share", [[0.25, 0.75], [1, 0]], [2.5, 1.5]),
    ],
)
def test_scale_and_unscale(tmp_path, scale, expected_values, expected_center):
    (tmp_path / "a.csv").write_text("a,b\n1,3\n4,0\n" + "0,0\n" * (scale == "share"))
    scaled = scale_table(xc.read_table(tmp_path / "a.csv"), scale)
    assert_close(scaled.values, expected_values)
    centers = scaled.values.mean(axis=0, keepdims=True)
    assert_close(scaled.unscale_centers(centers, np.zeros(2, int)), [expected_center])


def test_tree_command_matches_scipy(run_cli, data_directory, tmp_path):
    path = data_directory / "tables/countries_semicolon.csv"
    process = run_cli(
        "tree -k 5 --method average --metric manhattan --json",
        *("-o", "o.csv", "--plot", "t.png", "--heatmap", "h.pdf"),
        path,
    )
    values = xc.read_table(path).values
    linkage_matrix = hierarchy.linkage(
        (values - values.mean(0)) / values.std(0), "average", "cityblock"
    )
    assert is_same_partition(
        json.loads(process.stdout)["labels"], hierarchy.fcluster(linkage_matrix, 5, "maxclust")
    )
    assert len(read_csv_rows(tmp_path / "o.csv")) == 228
    assert all((tmp_path / name).stat().st_size > 9999 for name in ("t.png", "h.pdf"))


def test_table_command_reads_real_files(run_cli, data_directory):
    for path in (data_directory / "tables").iterdir():
        assert json.loads(run_cli("table -k 4 --json", path).stdout)["k"] == 4
    ratios = "--ratio TotalDeaths/TotalCases --ratio TotalRecovered/TotalCases"
    path = data_directory / "tables/worldometers_covid.csv"
    result = json.loads(
        run_cli(f"table --names Country,Other {ratios} -k 6 --exclude World --json", path).stdout
    )
    assert ("USA" in result["names"], "World" in result["names"], len(result["columns"])) == (
        True,
        False,
        2,
    )


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("table missing.csv", "No such file"),
        ("table shops.csv -o shops.csv", "--output would overwrite the input"),
        ("tree shops.csv --plot a.png --heatmap a.png", "--heatmap would overwrite --plot"),
        ("table shops.csv -o out.xlsx", "must end in one of .csv"),
        ("table shops.csv --columns visit", "did you mean 'visits'"),
        ("table shops.csv --scale big", "--scale must be one of"),
    ],
)
def test_error_is_one_line(run_cli, tmp_path, command_line, message):
    process = run_cli(command_line)
    (error_line,) = process.stderr.splitlines()
    assert (message in error_line, process.returncode, len(list(tmp_path.iterdir()))) == (
        True,
        1,
        1,
    )


def test_parse_k_range():
    actual = [list(parse_k_range(text)) for text in ("3", "2..4", " 2 - 3 ")]
    assert actual == [[3], [2, 3, 4], [2, 3]]
    for text in "0", "4..2", "2..", "x", "", "1..99999":
        with pytest.raises(ValueError, match="-k m"):
            parse_k_range(text)


def test_gmm_and_dbscan_methods(run_cli, tmp_path):
    process = run_cli("table shops.csv -k 2 --method gmm --covariance diag -o out.csv")
    assert read_csv_rows(tmp_path / "out.csv")[0][-3:] == [
        "cluster",
        "membership 0",
        "membership 1",
    ]
    process = run_cli(
        "table shops.csv --method dbscan --eps 0.1 --min-samples 2 --json --plot p.png"
    )
    result = json.loads(process.stdout)
    assert (result["k"], result["labels"]) == (1, [0, 0, -1, -1])
    assert_close(result["centers"], [[11, 1.75, 7]])
    assert (
        "noise: 4 rows"
        in run_cli("table shops.csv --method dbscan --scale share --plot p.png").stdout
    )
    assert "cluster 1: 2 rows" in run_cli("table shops.csv --method dbscan --min-samples 2").stdout
    assert "-k cannot be used with" in run_cli("table shops.csv --method dbscan -k 2").stderr


def test_kshape_method(run_cli, tmp_path):
    rows = "0,9,0,0,0,0", "5,5,5,7,5,5", "1,2,3,4,5,6", "0,2,4,6,8,11"
    (tmp_path / "series.csv").write_text("\n".join(["a,b,c,d,e,f", *rows]))
    result = json.loads(run_cli("table series.csv --method kshape --json --plot p.png").stdout)
    assert is_same_partition(result["labels"], [0, 0, 1, 1])
