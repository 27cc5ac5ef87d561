"""A CSV file, however it was saved, gives the clean file's table or an error with the cause."""

import csv
import datetime as dt
import gzip
import io
import random
import re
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
LONG = "n,x,word\n" + "".join(f"{n},{n / 8},w{n % 7}\n" for n in range(20_000))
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


@pytest.fixture
def quiet():
    warnings.filterwarnings("ignore", ".* has .* read as ")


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
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "blank rows": HEADER + ",,,,\n  \n" + "".join(ROWS) + ",,,,\n",
    "comments": "# made by hand\n" + CLEAN + "# the end\n",
    "header again": CLEAN.replace(ROWS[1], HEADER + ROWS[1]),
    "header over two lines": CLEAN.replace("city", '"city\n"'),
    "joined files": CLEAN.replace(ROWS[1], "\ufeff" + HEADER + ROWS[1]),
    "pipes": written("|"),
    "sep=": "sep=;\n" + written(";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "capitals": written(ok=["TRUE", "False", "TRUE"]),
}
ANNOUNCED = {
    "spaces": CLEAN.replace(",", ", ").replace(",  TX", ", TX"),
    "accounting format": written(amount=[" $1,234.50 ", " $(2,250.75)", " $0.25 "]),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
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
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_it_gives_the_clean_table(read, content):
    assert repr(read(content)) == repr(TABLE)


@pytest.mark.parametrize("content", ANNOUNCED.values(), ids=ANNOUNCED)
def test_another_format_gives_the_clean_table_and_one_warning(read, content):
    with pytest.warns(UserWarning, match="column '[a-z]+' has .+ read as") as caught:
        assert repr(read(content)) == repr(TABLE)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Sales in 2024,,,,\n,,,,\n" + CLEAN, "line 1: 'Sales in 2024' was left out as a title"),
        (
            "Exported,2024-12-01\nRows,3\n\n" + CLEAN,
            "line 1: 'Exported' was left out as a title, with 1 more",
        ),
        (CLEAN + "Figures are provisional\n", "line 5: 'Figures are provisional' was left out"),
        (CLEAN + "\nSource: us, and them,,,\n", "line 6: 'Source: us' was left out"),
        (CLEAN + "Total,,-1016,46203,\n", "line 5: 'Total' was left out"),
        (CLEAN.encode("cp1252"), "was read as Windows-1252"),
        (written(amount=["$1,234.50", "-$2,250.75", "$0.25"]), r"'\$1,234.50' read as 1234.5"),
        (written(count=["1200 kg", "3 kg", "45000 kg"]), "'count' has '1200 kg' read as 1200"),
        (CLEAN + ",Total,-1016,46203,\n", "line 5: 'Total' was left out as a total"),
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
        (written(day=["2/1/2024", "30/2/2024", "1/3/2024"]), "'day': no such value as 30/2/2024"),
        ('a,b\n1,"2,250"\n2,"3,125"\n', "line 2, column 'b': '2,250' is ambiguous"),
        ("a;b\n1;7\n2;2.250\n", "line 3, column 'b': '2.250' is ambiguous"),
        ("\n\n", "is empty"),
        (b"PK\3\4\0\0", "an Excel workbook"),
        (b"a,b\n1,\x81\x8d\n", "is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"),
    ],
)
@pytest.mark.usefixtures("quiet")
def test_what_is_ambiguous_is_refused_with_its_place(read, content, message):
    with pytest.raises(gg.InputError, match=r"s \[1\]\.csv.*" + message):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2.5\n3,4\n", {"column0": [1, 3], "column1": [2.5, 4.0]}),
        ("\ufeff1,\n3,4\n", {"column0": [1, 3], "column1": [None, 4]}),
        ("x,2023,2024\na,5,7\n", {"x": ["a"], "2023": [5], "2024": [7]}),
        ("x,2000,2005,2010\na,5,7,9\n", {"x": ["a"], "2000": [5], "2005": [7], "2010": [9]}),
        ("a,b\nUp,good\nSource Code,fair\n", {"a": ["Up", "Source Code"], "b": ["good", "fair"]}),
        ('a,b\n"p, ", "q"\nr, ""\ns, ", t"\n', {"a": ["p,", "r", "s"], "b": ["q", None, ", t"]}),
        (",a,A\n0,1,2\n", {"column0": [0], "a": [1], "A_1": [2]}),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ('x\n1\n""\n3\n', {"x": [1, None, 3]}),
        ('x\r\n\r\na\r\n""\r\n \r\nb\r\n\r\n', {"x": ["a", None, "b"]}),
        ("x y\n 1   2\n10  20\n", {"x": [1, 10], "y": [2, 20]}),
        ("name\nAda King\nAl; Bo\nCy\n", {"name": ["Ada King", "Al; Bo", "Cy"]}),
        ("zip,id\n02134,1\n10001," + "9" * 20, {"zip": ["02134", "10001"], "id": ["1", "9" * 20]}),
        ("land,n\nNA,1\nZA,2\n", {"land": ["NA", "ZA"], "n": [1, 2]}),
        ("sex,n\nNA,NA\nf,null\nm,2\n", {"sex": [None, "f", "m"], "n": [None, None, 2]}),
        ("a,b\nx,y\n,\na,b", {"a": ["x"], "b": ["y"]}),
        ("a,b\nx,1\ny,\n", {"a": ["x", "y"], "b": [1, None]}),
        ("a,b\nTotal,1\nx,2\nTotal,3\n", {"a": ["Total", "x", "Total"], "b": [1, 2, 3]}),
        ("a,b\n1,2.250\n", {"a": [1], "b": [2.25]}),
        ("a,b\n1,5' 10\"\n2,é\0x\n", {"a": [1, 2], "b": ["5' 10\"", "é\0x"]}),
        ("t,n\n1/15/2024 1:05 PM,1\n", {"t": [dt.datetime(2024, 1, 15, 13, 5)], "n": [1]}),
        ("t,n\n2024-01-15T13:05,1\n", {"t": [dt.datetime(2024, 1, 15, 13, 5)], "n": [1]}),
        ('"a"" $x;--",b\n"1,5",1\n', {'a" $x;--': [1.5], "b": [1]}),
    ],
)
@pytest.mark.usefixtures("quiet")
def test_small_files_are_read_as_people_would_read_them(read, content, expected):
    assert repr(read(content)) == repr(expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["192.168.100.101", "192.168.100.102"],
        ["555.123.456", "555.987.654"],
        ["003.0", "038.9", "250.00"],
        ["250.00", "-01.5"],
        ["$5 million", "$12 billion"],
        ["5 million", "12 million"],
        ["$5 m", "$7 m"],
        ["5 kg", "7 lb"],
        ["(5", "$(7"],
        ["0", "1", "2", "3+"],
        ["1", "#DIV/0!", "3"],
        ["1,5", "2.5", "3,5"],
        ["2024-01-02", "soon", "2024-01-03"],
        ["13/01/2024", "01/13/2024"],
        ["FR", "NA", "ZA"],
        ["Mild", "None", "Severe"],
        ["Smith", "Null"],
    ],
    ids=" ".join,
)
def test_what_is_not_plainly_a_number_stays_text(read, cells):
    numbers = ["7", "NA", "None", "Null"]
    rows = "".join(f'"{cell}",{n}\n' for cell, n in zip(cells * 4, numbers * 4, strict=False))
    assert read("a,n\n" + rows)["a"] == cells * 4


@pytest.mark.parametrize("again", ["a,b", '"a","b"', 'a,"b"', '\ufeff"a",b', "\ufeffa,b"])
@pytest.mark.parametrize("count", [1, 20_000])
def test_a_repeated_header_is_left_out_of_text_however_it_is_quoted(read, again, count):
    rows = "x,y\n" * count
    assert read(f"a,b\n{rows}{again}\n{rows}")["a"] == ["x"] * 2 * count


def test_addresses_stay_text_beside_decimal_commas(read):
    with pytest.warns(
        UserWarning,
        match="^[^;]*'x' has '1,5' read as 1.5; column 'n' has '1.100.200.200' read as 1100200200$",
    ):
        table = read("ip;x;n\n10.168.100.101;1,5;1.100.200.200\n192.168.100.102;2;1.900.000\n")
    assert table["ip"] == ["10.168.100.101", "192.168.100.102"]


def test_a_reading_that_another_column_decides_is_shown(read):
    with pytest.warns(UserWarning, match="column 'a' has '1.250' read as 1250; column 'b'"):
        assert read("a\tb\n1.250\t38,40\n") == {"a": [1250], "b": [38.4]}


def test_a_marker_among_text_is_announced_wherever_it_is(read):
    content = LONG.replace("\n9000,1125.0,w5", "\n9000,1125.0,NA") + "NA,1,w\n"
    with pytest.warns(UserWarning, match="csv.: column 'word' has 'NA' read as NULL$"):
        assert read(content)["word"][8999:9002] == ["w4", None, "w6"]


def test_a_total_is_left_out_only_if_it_holds_the_sums(read):
    firms = "firm,land,sales,staff\nBP,UK,210,7\nShell,UK,316,8\n"
    assert read(firms + "Total,FR,237,9\n")["firm"] == ["BP", "Shell", "Total"]
    with pytest.warns(UserWarning, match="line 4: 'Total' was left out as a total"):
        assert read(firms + "Total,,526,15\n")["firm"] == ["BP", "Shell"]
    with pytest.warns(UserWarning, match="line 4: 'Subtotal' was left out as a total"):
        assert read("a,b\nx,1\ny,-1\nSubtotal,0\nTotal,0\n")["a"] == ["x", "y"]
    with pytest.warns(UserWarning, match="line 4: 'Total' was kept, as only some"):
        assert read(firms + "Total,FR,237,15\n")["firm"] == ["BP", "Shell", "Total"]


def test_a_note_with_a_separator_is_left_out_if_it_does_not_fit_the_types(read):
    with pytest.warns(UserWarning, match="line 3: 'Source: us' was left out"):
        assert read("a,b\nx,1\nSource: us, mostly\n") == {"a": ["x"], "b": [1]}


def test_a_second_line_of_the_header_is_named(read):
    with pytest.warns(UserWarning, match="line 2: it has text where the other rows have numbers"):
        assert read(HEADER + ",,EUR,items,\n" + "".join(ROWS))["count"][:2] == ["items", "1200"]


def test_dates_name_columns_of_numbers(read):
    table = read("state,1/22/20,1/23/20\nOhio,0,1\nUtah,2,3\n")
    assert table == {"state": ["Ohio", "Utah"], "1/22/20": [0, 2], "1/23/20": [1, 3]}


@pytest.mark.parametrize("above", ["n,x,word\n", LONG], ids=["early", "late"])
def test_a_backslash_may_escape_a_quote(read, above):
    rows = r"""1,1,"say \"hi\", Al" 2,2,"5\"" 3,3,"C:\\" 4,4,D:\new""".replace('" ', '"\n')
    assert read(above + rows)["word"][-4:] == ['say "hi", Al', '5"', "C:\\", "D:\\new"]


def test_files_have_a_filename_column_when_it_is_asked_for(connection, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("x\n1\n")
    (tmp_path / "b.csv").write_text("x\n2\n", "utf-16")
    (tmp_path / "own.tsv").write_text("filename\tx\ncat.png\t3\n")
    for sql, rows in {
        "SELECT filename FROM '*.csv'": [("a.csv",), ("b.csv",)],
        "SELECT *, filename FROM '*.csv'": [(1, "a.csv"), (2, "b.csv")],
        "SELECT t.x FROM '*.csv' t WHERE t.filename = 'b.csv'": [(2,)],
        "SELECT *, 'é' AS filename FROM 'a.csv'": [(1, "é")],
        "SELECT filename FROM 'own.tsv'": [("cat.png",)],
        "SELECT own.filename FROM 'own.tsv'": [("cat.png",)],
        "SELECT filename, x FROM 'a.csv', (SELECT 'b') t(filename)": [("b", 1)],
        "SELECT filename, sum(x) FROM '*.csv' GROUP BY 1 ORDER BY 1, 2": [
            ("a.csv", 1),
            ("b.csv", 2),
        ],
        "FROM '*.csv'": [(1,), (2,)],
    }.items():
        assert connection.sql(csv_files.with_own_reader(sql)).fetchall() == rows
    for sql in "COPY t (filename) FROM 'a.csv'", "INSERT INTO t (filename) SELECT * FROM 'a.csv'":
        assert csv_files.with_own_reader(sql) == sql


def test_folders_named_like_partitions_give_columns(read, tmp_path):
    for year, encoding in (2023, "utf-8"), (2024, "utf-16"):
        (tmp_path / f"year={year}").mkdir()
        (tmp_path / f"year={year}" / "a.csv").write_text("x,y,\n1,a,\n", encoding)
    assert read(None, "*/a.csv") == {"x": [1, 1], "y": ["a", "a"], "year": [2023, 2024]}


def test_a_bad_column_stops_only_the_queries_that_use_it(read):
    assert read(written(day=["02/01/2024"] * 3), columns="count") == {"count": TABLE["count"]}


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
@pytest.mark.usefixtures("quiet")
def test_a_surprise_far_down_the_file_is_seen(read, line, expected):
    table = read(LONG + line + "\n")
    assert (len(table["n"]), repr([column[-1] for column in table.values()])) == (
        20_001,
        repr(expected),
    )


def test_a_clean_file_is_read_in_place_and_a_changed_one_anew(read, tmp_path):
    assert read(gzip.compress(LONG.encode()), "a.csv.gz") == read(LONG + "\n,,\n")
    assert not (tmp_path / "scratch").exists()
    assert read(LONG + "1,oops,w\n")["x"][-2:] == ["2499.875", "oops"]
    with pytest.raises(gg.InputError, match="line 20002: it has 4 fields"):
        read(LONG + "1,2,w,4\n")
    with pytest.raises(gg.InputError, match="damaged or cut short"):
        read(gzip.compress(LONG.encode())[:-99], "a.csv.gz")


@pytest.mark.usefixtures("quiet")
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


@pytest.mark.usefixtures("quiet")
def test_penguins_have_numbers(connection, shared_file):
    rows = connection.sql(f"FROM {literal(shared_file('penguins.csv'))}").to_arrow_table()
    assert [str(field.type) for field in rows.schema][2:6] == ["double"] * 2 + ["int64"] * 2
    assert (rows.num_rows, rows["body_mass_g"].null_count, rows["sex"].null_count) == (344, 2, 11)


@pytest.mark.usefixtures("quiet")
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


def is_plain_reading(text, value):
    if value is None:
        return text in ("", "NA", "null", "None", "?")
    if isinstance(value, bool | dt.date):
        return text.lower() == str(value).lower()
    if isinstance(value, int | float):
        plain = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?", text)
        return bool(plain) and float(text) == value
    return text == value


@pytest.mark.parametrize("seed", range(4))
def test_no_cell_changes_unannounced(read, seed):
    rng = random.Random(seed)
    shapes = [
        *("#", "-##", "#.##", "#.###", "#,##", "#,###", "#.###,#", "# ###", "0##", "0#.#", "#e-#"),
        *("1##.1##.1##.1##", "$#", "$# million", "# kg", "#%", "(#)", "#-", "#+", "#_###", "0x#"),
        *("2024-0#-1#", "0#/0#/2024", "2#/0#/2024", "# May 2024", "true", "FALSE", "yes", "#" * 20),
        *("NA", "null", "None", "?", "", "FR", "Total", "w#", " w# ", "e\u0301", 'a "#"', "a\nb"),
    ]
    changed = 0
    for at in range(12):
        count, columns = rng.choice([3, 3, 30, 2500]), {}
        for name in "abcd":
            usual = rng.sample(shapes, rng.randint(1, 2))
            drawn = rng.choices(usual, k=count)
            drawn[rng.randrange(count)] = rng.choice(rng.choice([usual, shapes]))
            columns[name] = [re.sub("#", lambda _: rng.choice("123456789"), s) for s in drawn]
        writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t|"))
        writer.writerows([["id", *columns], *zip(range(count), *columns.values(), strict=True)])
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert read(text.getvalue(), f"{at}.csv", "id") == {"id": list(range(count))}
        told = " ".join(str(warning.message) for warning in caught)
        for name, texts in columns.items():
            try:
                values = read(None, f"{at}.csv", name)[name]
            except gg.InputError as error:
                told += str(error) * ("is ambiguous" in str(error))
                values = [object()] * count
            numbers = any(value is not None and not isinstance(value, str) for value in values)
            same = is_plain_reading if numbers else lambda text, value: text == (value or "")
            if not all(map(same, texts, values)):
                assert f"column {name!r}" in told
                changed += 1
    assert 0 < changed < 48


def test_reading_loads_neither_numba_nor_scikit_learn(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    program = (
        "import sys, pathlib; from gpugnok.data.sources import csv_files\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "csv_files.select_sql(folder / 'a.csv', folder)\n"
        "sys.exit(bool({'numba', 'sklearn'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_a_model_names_the_stray_value_of_a_mostly_numeric_column(tmp_path):
    few, many = [0, 1, 2, "3+"] * 10, [*range(39), "#REF!"]
    rows = (f"{a},{b},{at % 3}\n" for at, (a, b) in enumerate(zip(few, many, strict=True)))
    (path := tmp_path / "a.csv").write_text("few,many,y\n" + "".join(rows))
    with pytest.warns(UserWarning, match=r"'few' is text that reads as numbers, but for '3\+'"):
        gg.Ridge().fit(gg.Dataset(gg.read(path), label="y", features=["few"]))
    with pytest.raises(
        gg.InputError, match="'many' is text that reads as numbers, but for '#REF!'"
    ):
        gg.Ridge().fit(gg.Dataset(gg.read(path), label="y", features=["many"]))
