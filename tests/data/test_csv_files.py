"""A CSV file, however it was saved, gives the clean file's table or an error with the cause."""

import csv
import datetime as dt
import gzip
import io
import random
import subprocess
import sys
import warnings

import pytest

import gpugnok as gg
from gpugnok.data.sources import csv_files
from gpugnok.data.sql_text import literal

duckdb = pytest.importorskip("duckdb")
pytestmark = [pytest.mark.host_only, pytest.mark.filterwarnings("error")]

CLEAN = """day,city,amount,count,ok
2024-01-02,Zürich,1234.5,1200,true
2024-01-15,"Paris, TX",-2250.75,3,false
2024-11-28,Oslo,0.25,45000,true
"""
TABLE = {
    "day": [dt.date(2024, 1, 2), dt.date(2024, 1, 15), dt.date(2024, 11, 28)],
    "city": ["Zürich", "Paris, TX", "Oslo"],
    "amount": [1234.5, -2250.75, 0.25],
    "count": [1200, 3, 45000],
    "ok": [True, False, True],
}
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    with duckdb.connect() as connection:
        csv_files.install(connection, tmp_path_factory.mktemp("scratch"))
        yield connection


@pytest.fixture
def read(connection, tmp_path):
    def read(content, name="it's [1].csv", columns="*"):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        sql = csv_files.select_sql(path, tmp_path / "scratch")
        try:
            return connection.sql(f"SELECT {columns} FROM ({sql})").to_arrow_table().to_pydict()
        except (duckdb.Error, OSError) as error:
            raise gg.InputError(str(error)) from None

    return read


def written(separator=",", quoting=csv.QUOTE_MINIMAL, **columns):
    header, *rows = csv.reader(io.StringIO(CLEAN))
    cells = dict(zip(header, zip(*rows, strict=True), strict=True)) | columns
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerows([header, *zip(*cells.values(), strict=True)])
    return text.getvalue()


SAME = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "BOM": "\ufeff" + written(quoting=csv.QUOTE_ALL),
    "UTF-16": written("\t").encode("utf-16"),
    "UTF-16, unmarked": CLEAN.encode("utf-16-be"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "blank rows": HEADER + ",,,,\n  \n" + "".join(ROWS) + ",,,,\n",
    "comments": "# made by hand\n" + CLEAN + "# the end\n",
    "header again": CLEAN.replace(ROWS[1], HEADER + ROWS[1]),
    "header over two lines": CLEAN.replace("city", '"city\n"'),
    "spaces": CLEAN.replace(",", ", ").replace(",  TX", ", TX"),
    "pipes": written("|"),
    "sep=": "sep=;\n" + written(";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "decimal commas": written(";", amount=["1234,5", "-2250,75", "0,25"]),
    "thousands points": written(
        ";", amount=["1.234,5", "-2.250,75", ",25"], count=["1.200", "3", "45.000"]
    ),
    "thousands commas": written(count=["1,200", "3", "45,000"]),
    "thousands gaps": written(amount=["1 234.5", "−2'250.75", "2.5e-1"]),
    "accountants' signs": written(amount=["+1,234.5", "(2,250.75)", "0.25"]),
    "trailing minus": written(amount=["1234.5", "2250.75-", "0.25"]),
    "day first": written(day=["02/01/2024", "15/01/2024", "28/11/24"]),
    "month first": written(day=["1/2/2024", "1/15/2024", "11/28/2024"]),
    "date points": written(day=["2.1.2024", "15.01.2024", "28.11.2024"]),
    "year first": written(day=["2024/01/02", "2024/1/15", "2024/11/28"]),
    "month names": written(day=["2 Jan 2024", "15-JAN-24", "28 November 2024"]),
    "month names first": written(day=["Jan 2, 2024", "January 15 2024", "Nov 28, 2024"]),
    "capitals": written(ok=["TRUE", "False", "TRUE"]),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_it_gives_the_clean_table(read, content):
    assert repr(read(content)) == repr(TABLE)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Sales in 2024,,,,\n,,,,\n" + CLEAN, "starts below line 1, 'Sales in 2024'"),
        ("Exported,2024-12-01\nRows,3\n\n" + CLEAN, "starts below line 1, 'Exported'"),
        (CLEAN + "Figures are provisional\n", "line 5: 'Figures are provisional' was left out"),
        (CLEAN + "\nSource: us, and them,,,\n", "line 6: 'Source: us' was left out"),
        (CLEAN + "Total,,-1016,46203,\n", "line 5: 'Total' was left out"),
        (CLEAN.encode("cp1252"), "was read as Windows-1252"),
        (written(amount=["$1,234.50", "-$2,250.75", "$0.25"]), r"'amount'.*their unit, '\$'"),
        (written(count=["1200 kg", "3 kg", "45000 kg"]), "'count'.*their unit, 'kg'"),
    ],
)
def test_it_gives_the_clean_table_and_says_what_it_did(read, content, note):
    with pytest.warns(UserWarning, match=note):
        assert repr(read(content)) == repr(TABLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + ROWS[0] + "2024-01-03,Rome\n" + ROWS[1], "line 3: it has 2 fields, but.* 5 col"),
        (CLEAN + ROWS[0].replace("\n", ",9\n"), "line 5: it has 6 fields, but the table has 5"),
        ("a,b\n1,2\n" + "1,2,3\n" * 9, "line 3: it has 3 fields"),
        ("a,b\nx,y\n" + "x,y,z\n" * 9, "line 3: it has 3 fields"),
        (CLEAN + '2024-01-03,"Rome,1,1,true\n', "line 5: a quote is not closed"),
        (written(day=["02/01/2024"] * 3), "line 2, column 'day': '02/01/2024' is ambiguous"),
        (written(day=["13/01/2024", "01/13/2024", "13/01/2024"]), "column 'day'.*not written as"),
        (written(day=["2/1/2024", "30/2/2024", "1/3/2024"]), "'day': no such date as 30/2/2024"),
        (
            written(day=["2024-01-02", "soon", "2024-01-03"]),
            "line 3, column 'day': 'soon' is not a",
        ),
        ('a,b\n1,"2,250"\n2,"3,125"\n', "line 2, column 'b': '2,250' is ambiguous"),
        ("a;b\n1;7\n2;2.250\n", "line 3, column 'b': '2.250' is ambiguous"),
        (written(";", amount=["1,5", "2.5", "3,5"]), "column 'amount'.*not written as"),
        (
            written(amount=["1", "#DIV/0!", "3"]),
            "line 3, column 'amount': '#DIV/0!' is not a number",
        ),
        (written(amount=["1", "2", "3 million"]), "line 4, column 'amount': '3 million' is not a"),
        ("\n\n", "is empty"),
        (b"PK\3\4\0\0", "an Excel workbook"),
        (b"a,b\n1,\x81\x8d\n", "is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(read, content, message):
    with pytest.raises(gg.InputError, match=r"s \[1\]\.csv.*" + message):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2.5\n3,4\n", {"column0": [1, 3], "column1": [2.5, 4.0]}),
        ("\ufeff1,\n3,4\n", {"column0": [1, 3], "column1": [None, 4]}),
        ("x,2023,2024\na,5,7\n", {"x": ["a"], "2023": [5], "2024": [7]}),
        (",a,A\n0,1,2\n", {"column0": [0], "a": [1], "A_1": [2]}),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ("x y\n 1   2\n10  20\n", {"x": [1, 10], "y": [2, 20]}),
        ("name\nAda King\nAl; Bo\nCy\n", {"name": ["Ada King", "Al; Bo", "Cy"]}),
        ("zip,id\n02134,1\n10001," + "9" * 20, {"zip": ["02134", "10001"], "id": ["1", "9" * 20]}),
        ("land,n\nNA,1\nZA,2\n", {"land": ["NA", "ZA"], "n": [1, 2]}),
        ("sex,n\nNA,NA\nf,null\nm,2\n", {"sex": [None, "f", "m"], "n": [None, None, 2]}),
        ("a,b\nx,1\ny,\n", {"a": ["x", "y"], "b": [1, None]}),
        ("a,b\nTotal,1\nx,2\nTotal,3\n", {"a": ["Total", "x", "Total"], "b": [1, 2, 3]}),
        ("a,b\n1,2.250\n", {"a": [1], "b": [2.25]}),
        ("a,b\n1,5' 10\"\n2,é\0x\n", {"a": [1, 2], "b": ["5' 10\"", "é\0x"]}),
        ("t,n\n1/15/2024 1:05 PM,1\n", {"t": [dt.datetime(2024, 1, 15, 13, 5)], "n": [1]}),
        ("t,n\n2024-01-15T13:05,1\n", {"t": [dt.datetime(2024, 1, 15, 13, 5)], "n": [1]}),
        ('"a"" $x;--",b\n"1,5",1\n', {'a" $x;--': [1.5], "b": [1]}),
    ],
)
def test_small_files_are_read_as_people_would_read_them(read, content, expected):
    assert repr(read(content)) == repr(expected)


def test_a_bad_column_stops_only_the_queries_that_use_it(read):
    assert read(written(day=["02/01/2024"] * 3), columns="count") == {"count": TABLE["count"]}


LONG = "n,x,word\n" + "".join(f"{n},{n / 8},w{n % 7}\n" for n in range(20_000))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("2.7,1,w", [2.7, 1.0, "w"]),
        ("N/A,1,w", [None, 1.0, "w"]),
        ('"1,200",1, é ', [1200, 1.0, "é"]),
        ('5,,"a\nb"', [5, None, "a\nb"]),
        (",,\n5,1,w", [5, 1.0, "w"]),
    ],
)
def test_a_surprise_far_down_the_file_is_seen(read, line, expected):
    table = read(LONG + line + "\n")
    assert (len(table["n"]), repr([column[-1] for column in table.values()])) == (
        20_001,
        repr(expected),
    )


def test_a_clean_file_is_read_in_place_and_a_changed_one_anew(read, tmp_path):
    assert read(gzip.compress(LONG.encode()), "a.csv.gz") == read(LONG + "\n")
    assert not (tmp_path / "scratch").exists()
    with pytest.raises(gg.InputError, match="line 20002, column 'x': 'oops' is not a number"):
        read(LONG + "1,oops,w\n")
    with pytest.raises(gg.InputError, match="damaged or cut short"):
        read(gzip.compress(LONG.encode())[:-99], "a.csv.gz")


def test_files_share_their_evidence_and_must_share_their_columns(read, tmp_path):
    (tmp_path / "1.csv").write_text("day,x\n01/02/2024,1\n")
    (tmp_path / "2.csv").write_text("X;day\n2.5;13/02/2024\n", "utf-16")
    expected = {"day": [dt.date(2024, 2, 1), dt.date(2024, 2, 13)], "x": [1.0, 2.5]}
    assert read(None, "*.csv") == expected
    (tmp_path / "3.csv").write_text("day\n13/02/2024\n")
    with pytest.raises(gg.InputError, match=r"1\.csv' has a column 'x', but .*3\.csv' has not"):
        read(None, "*.csv")
    with pytest.raises(gg.InputError, match="no file matches"):
        read(None, "*.tsv")


def test_penguins_have_numbers(connection, shared_file):
    rows = connection.sql(f"FROM {literal(shared_file('penguins.csv'))}").to_arrow_table()
    assert [str(field.type) for field in rows.schema][2:6] == ["double"] * 2 + ["int64"] * 2
    assert (rows.num_rows, rows["body_mass_g"].null_count, rows["sex"].null_count) == (344, 2, 11)


def test_the_redirect_gives_plain_errors_and_leaves_options_to_duckdb(connection, tmp_path):
    (path := tmp_path / "a.csv").write_text("a;b\n1,5;NA\n2;3\n")
    assert connection.sql(f"FROM {literal(path)}").fetchall() == [(1.5, None), (2.0, 3)]
    spelt = f"FROM read_csv_auto({literal(path)}, delim = ';', types = {{'a': 'VARCHAR'}})"
    own = csv_files.with_own_reader(f"SELECT 'é read_csv_auto(', * {spelt} LIMIT 1")
    assert connection.sql(own).fetchall() == [("é read_csv_auto(", "1,5", "NA")]
    with pytest.raises(duckdb.Error, match="takes no options here; call read_csv"):
        connection.sql(spelt)
    with pytest.raises(duckdb.Error, match=r"^Invalid Input Error: no file matches 'absent\.csv'"):
        connection.sql("FROM 'absent.csv'")


@pytest.mark.parametrize("seed", range(25))
def test_any_table_comes_back_from_any_dialect(read, seed):
    rng = random.Random(seed)
    words = ["a", "b c", 'say "hi"', "x,y", "p;q", "l1\nl2", "東京", "a|b", "t\tu"]
    makers = [
        lambda: rng.randint(-999, 99_999),
        lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9),
        lambda: rng.choice(words),
        lambda: dt.date(2024, 1, 1) + dt.timedelta(rng.randrange(999)),
    ]
    count = rng.choice([5, 40, 3000])
    table = {"id": list(range(count))}
    for at, make in enumerate(rng.choices(makers, k=rng.randint(1, 5))):
        table[f"c{at}"] = [make() if rng.random() < 0.9 or not n else None for n in range(count)]
    dialect = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
    writer = csv.writer(text := io.StringIO(), quoting=rng.choice([0, 1, 2]), **dialect)
    writer.writerows([table, *zip(*table.values(), strict=True)])
    with warnings.catch_warnings(action="error"):
        assert read(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))) == table


def test_reading_loads_neither_numba_nor_scikit_learn(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    program = (
        "import sys, pathlib; from gpugnok.data.sources import csv_files\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "csv_files.select_sql(folder / 'a.csv', folder)\n"
        "sys.exit(bool({'numba', 'sklearn'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
