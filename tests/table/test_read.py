import io
import pickle

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal

pandas = pytest.importorskip("pandas")
pytest.importorskip("charset_normalizer")

CANONICAL_CSV = "name,size,rate\nfig,1200.5,0.25\nplum,30,-1.5\npear,4000000,2\n"
EXPECTED_VALUES = [[1200.5, 0.25], [30, -1.5], [4e6, 2]]


@pytest.fixture
def table_reader(tmp_path):
    """Return a function that writes `content` to a file and calls `xc.read_table` on it."""

    def read_content(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return xc.read_table(path, **options)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV,
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", "|"),
        CANONICAL_CSV.replace(",", ";").replace(".", ","),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("\n", ",,\n"),
        CANONICAL_CSV.replace("\n", "\n\n,,\n"),
        CANONICAL_CSV.replace("\n", "\n,").removesuffix(",").replace("name", ",name"),
        CANONICAL_CSV.encode("utf-8-sig"),
        CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        "Fruit, by size\n" + CANONICAL_CSV,
        "Fruit,,\nYear,2024,\n,,\n" + CANONICAL_CSV,
        "# exported on Monday\n" + CANONICAL_CSV + "\nSource: the market\n",
        CANONICAL_CSV.replace("rate\n", "rate\n,(g),[%]\n"),
        'name,size,rate\nfig,"1,200.5",0.25\nplum,30,(1.5)\npear,"4,000,000",+2\n',
        "name;size;rate\nfig;1.200,5 €;0,25%\nplum;30 €;\N{MINUS SIGN}1,5%\npear;4.000.000 €;2%\n",
        "name;size;rate\nfig;1\xa0200,5;,25\nplum;30;-1,5\npear;4\u202f000\u202f000;2\n",
        ",name,size,rate\n0,fig,1200.5,0.25\n1,plum,30,-1.5\n2,pear,4e6,2\n",
    ],
)
def test_equivalent_file_formats_give_same_table(table_reader, content):
    table = table_reader(content)
    assert (table.columns, table.names, table.dropped) == (
        ["size", "rate"],
        ["fig", "plum", "pear"],
        [],
    )
    assert_equal(table.values, EXPECTED_VALUES)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("utf-8", ["Geë Dîdä-Suçsödö", "Zürich", "Genève"]),
        ("cp1252", ["Zürich", "Besançon", "A Coruña"]),
        ("cp932", ["札幌市", "青森市", "さいたま市"]),
        ("euc_jp", ["札幌市", "青森市", "さいたま市"]),
    ],
)
def test_encoding_is_detected(table_reader, encoding, names):
    content = ("town,x\n" + "".join(f"{name},{i}.5\n" for i, name in enumerate(names))).encode(
        encoding
    )
    assert table_reader(content).names == table_reader(content, encoding=encoding).names == names


def test_xlsx_workbook_is_parsed(tmp_path):
    pytest.importorskip("openpyxl")
    rows = [
        ["Fruit", None, None],
        [None] * 3,
        ["name", "size", "rate"],
        ["fig", 1200.5, 0.25],
        ["plum", 30, -1.5],
    ]
    rows += [["kiwi", None, 1], ["007", "4,000,000", 2]]
    pandas.DataFrame(rows).to_excel(tmp_path / "a.xlsx", header=False, index=False)
    table = xc.read_table(tmp_path / "a.xlsx")
    assert (table.names, table.dropped) == (["fig", "plum", "007"], ["kiwi"])
    assert_equal(table.values, EXPECTED_VALUES)


@pytest.mark.parametrize(
    ("content", "expected_columns", "expected_values"),
    [
        ("1,2\n3,4\n5,6", ["column 1", "column 2"], [[1, 2], [3, 4], [5, 6]]),
        ("a,b\n1,2,\n3,4,", ["a", "b"], [[1, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4\n", ["column 1", "column 2"], [[1.5, 2.5], [3.5, 4]]),
        ("x\n1\n2\n3\n", ["x"], [[1], [2], [3]]),
        ("x,y\n1.234,5.678\n", ["x", "y"], [[1.234, 5.678]]),
        ("x;y\n1.234;5,6\n", ["x", "y"], [[1234, 5.6]]),
        ("land,2019,2020\nA,5,6\nB,7,9\n", ["2019", "2020"], [[5, 6], [7, 9]]),
        ("0,1\n0.5,2\n1.5,7\n", ["0", "1"], [[0.5, 2], [1.5, 7]]),
        ("n,tall,heavy\n,cm,kg\nA,5,6\nB,7,9\n", ["tall cm", "heavy kg"], [[5, 6], [7, 9]]),
        ("n,tags,a\nA,x|y,4\nB,y|z,2\n", ["a"], [[4], [2]]),
        ('x,y\n"1.234","5,6"\n', ["x", "y"], [[1234, 5.6]]),
        ("a,cluster\n5,0\n9,1\n", ["a"], [[5], [9]]),
        ("n,a\nA,5€\nB,7€\nC,9€\n", ["a"], [[5], [7], [9]]),
        ("a,a\n4,2\n3,9\n", ["a", "a (column 2)"], [[4, 2], [3, 9]]),
        ("x,CustomerID,zip\n4,17,01234\n3,12,99999\n9,40,00501\n", ["x"], [[4], [3], [9]]),
    ],
)
def test_layout_is_detected(table_reader, content, expected_columns, expected_values):
    table = table_reader(content)
    assert (table.columns, table.values.tolist()) == (expected_columns, expected_values)


def test_name_with_unquoted_separator_is_rejoined(table_reader):
    table = table_reader(
        "n,part,a\nx,Asia,1\nKorea, South,Asia,2\nz,Far East,3\nw,Asia,9\n", names="n"
    )
    assert (table.names, table.values.ravel().tolist()) == (
        ["x", "Korea, South", "z", "w"],
        [1, 2, 3, 9],
    )


@pytest.mark.parametrize(
    ("last_row", "expected_dropped"),
    [("Total,9", ["Total"]), (",9", ["row 4"]), ("Mean,4.5", ["Mean"]), ("Total,7", [])],
)
def test_last_row_is_dropped_only_if_it_is_sum_or_mean(table_reader, last_row, expected_dropped):
    assert table_reader(f"n,a\nx,4\ny,5\n{last_row}\n").dropped == expected_dropped


def test_incomplete_first_and_last_rows_are_reported_as_dropped(table_reader):
    assert table_reader("Ann,1,,\nBob,2,3,9\nCy,7,5,6\nSouth Sudan,,,\n").dropped == [
        "Ann",
        "South Sudan",
    ]
    assert table_reader("Ann,red,NA\nBob,blue,4\nCy,red,5\n").dropped == ["Ann"]


def test_numeric_na_marker_matches_by_value(table_reader):
    assert table_reader("n,a\nx,4.5\ny,-999.0\n", na=-999).dropped == ["y"]


def test_row_names_are_not_parsed(table_reader):
    assert table_reader("code,x\n007,1\nNA,2\n").names == ["007", "NA"]
    assert table_reader("x,code\n1,7\n5,1.0\n", names="code").names == ["7", "1.0"]


def test_columns_are_selected_before_rows_are_dropped(table_reader):
    content = "who,a,b,rare\nw,1,N/A,\nx,,2,\ny,3,0,5\nz,-99,8,\n"
    table = table_reader(content)
    assert (table.columns, table.dropped) == (["a", "b"], ["w", "x"])
    assert table.notes[1:] == [
        "skipped mostly empty columns: 'rare'",
        "dropped 2 rows with a missing value in 'a', 'b': 'w', 'x'",
    ]
    assert table_reader(content, columns=" A ", na=-99, exclude="Y").dropped == ["y", "x", "z"]
    assert table_reader(content, ratios="a/b").values.tolist() == [[-99 / 8]]


def test_table_is_accepted_as_array(table_reader):
    table = pickle.loads(pickle.dumps(table_reader(CANONICAL_CSV)))
    assert_equal(xc.kmeans(table, 2).labels, xc.kmeans(EXPECTED_VALUES, 2).labels)
    assert_equal(xc.linkage(table).matrix, xc.linkage(EXPECTED_VALUES).matrix)
    assert_equal(xc.pdist(table), xc.pdist(EXPECTED_VALUES))


def test_options_resolve_ambiguous_formats(table_reader):
    content = 'a,b\n"1,234",5\n7,8\n'
    with pytest.raises(ValueError, match=r"'1,234' in row 2 of column 'a' is ambiguous.*decimal"):
        table_reader(content)
    assert [table_reader(content, decimal=separator).values[0, 0] for separator in ".,"] == [
        1234,
        1.234,
    ]
    with pytest.raises(ValueError, match="set sep to ';'"):
        table_reader("a\n1,5\n2\n")
    assert table_reader("a\n1,5\n2\n", sep=";").values.tolist() == [[1.5], [2]]
    assert table_reader("3,4\n5,9\n", header=True).columns == ["3", "4"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n12x,4\n5,6\n", {}, "'12x' in row 3 of column 'a' is not a number"),
        ("1,12x\n3,4\n5,6\n7,9\n", {}, "'12x' in row 1"),
        ("n,a,b\nA,unknown,unknown\nB,3,4\nC,5,7\n", {}, "'unknown' in row 2"),
        ("a\n12²\n4\n5\n", {}, "'12²' in row 2"),
        ("n,400,450,500\nA,1,7,2\nB,5,3,4\n", {}, "may be a header or data"),
        ("10 200\n30 450\n", {}, "set sep to ' '"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "more cells in row 2"),
        ('n,t,a\nA,x,1\nB,",2\nC,",3\nD,y,4\n', {}, "stray quote in row 3"),
        ("a\n12x\n4\n5\n", {}, "'12x' in row 2"),
        ("a,b\n1,2\ninf,4\n5,6\n", {}, "'inf' in row 3"),
        ("a,b\n1,2\n1e999,4\n5,6\n", {}, "is too large"),
        ("a;b\n1,5;2\n2.5;4\n", {}, "'2.5' in row 3"),
        ("a;b\n1.234;2\n5;4\n", {}, "may be a decimal or a thousands separator"),
        ("n,a\nx,1\ny,1,200\nz,3\n", {}, "more cells in row 3"),
        ('n,a\nx,1\n"y,2\nz,3\n', {}, "stray separator or quote"),
        (CANONICAL_CSV, {"columns": ["sizes"]}, "no column 'sizes'; did you mean 'size'"),
        (CANONICAL_CSV, {"ratios": "size/rat"}, "did you mean 'rate'"),
        (CANONICAL_CSV, {"exclude": "plums"}, "no row 'plums' to exclude; did you mean 'plum'"),
        (CANONICAL_CSV, {"columns": "name"}, "'fig' in row 2 of column 'name'"),
        ("a,b\nx,y\n", {}, "no numeric column"),
        ("a,b\n1,\n,2\n", {}, "no rows remain"),
        ("a,b\n", {}, "no rows"),
        ("", {}, "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\x81\xff", {}, "is not text"),
        (b"PK\x03\x04 cut", {}, "not a workbook"),
        (b"a\n\xff", {"encoding": "utf-8"}, "cannot be read as utf-8"),
    ],
)
def test_errors_name_the_cause(table_reader, content, options, message):
    with pytest.raises(ValueError, match=message):
        table_reader(content, **options)


def test_real_files_match_pandas(data_directory):
    path = data_directory / "tables/worldometers_covid.csv"
    table = xc.read_table(path, columns="totalcases,Tests/1M pop,Serious,Critical", exclude="World")
    frame = pandas.read_csv(path, thousands=",").set_index("Country,Other").iloc[:, [1, 12, 8]]
    assert_equal(table.values, frame.dropna())
    assert table.names == frame.dropna().index.str.strip().tolist()

    path = data_directory / "tables/countries_semicolon.csv"
    repaired = io.StringIO(path.read_text().replace("; ", " "))
    frame = pandas.read_csv(repaired, sep=";", decimal=",").iloc[:, 2:20].dropna()
    assert "Korea; South" in xc.read_table(path).names
    assert_close(xc.read_table(path).values, frame, 1e-15)

    path = data_directory / "tables/SSDSE-C-2025.csv"
    table, frame = xc.read_table(path), pandas.read_csv(path, encoding="cp932", header=1)
    assert_close(table.values, frame.iloc[:, 3:], 1e-15)
    assert table.names[:2] == ["全国", "北海道"]
    assert np.array_equal(
        *(xc.read_table(path, columns=name).values for name in ("LA03", "世帯人員"))
    )
