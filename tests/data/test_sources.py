"""The connector gives the rows that were written: in order, once, and without hoarding them."""

import gc
import gzip
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import Future
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import gpugnok as gg
from gpugnok.data import sources
from gpugnok.data.sources.scan import prefetched

duckdb = pytest.importorskip("duckdb")
pytestmark = [
    pytest.mark.host_only,
    pytest.mark.filterwarnings("error"),
    pytest.mark.usefixtures("time_limit"),
]

ROWS, CUTS = 5_003, [0, 1_000, 1_000, 1_001, 5_003]
KINDS = ["parquet", "csv", "json", "query", "spooled query"]


@pytest.fixture(scope="module", autouse=True)
def no_earlier_garbage():
    """What other files' tests left unclosed would warn when collected, and fail a test here."""
    with warnings.catch_warnings(action="ignore"):
        gc.collect()


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "id": np.arange(ROWS),
            "x": pa.array(rng.normal(size=ROWS), mask=rng.random(ROWS) < 0.1),
            'it\'s "city"': rng.choice(["Oslo", "Zürich", "a,b"], ROWS),
            "day": pa.array(rng.integers(0, 9_000, ROWS, np.int32)).cast(pa.date32()),
            "ok": rng.random(ROWS) < 0.5,
        }
    )


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's [1]")
    for kind in ("parquet", "csv", "json"):
        (folder / kind).mkdir()
    for at, (start, stop) in enumerate(pairwise(CUTS)):
        rows = table[start:stop]
        pq.write_table(rows, folder / f"parquet/{at}.parquet", row_group_size=700)
        pyarrow.csv.write_csv(rows, folder / f"csv/{at}.csv")
        lines = (json.dumps(row, default=str) + "\n" for row in rows.to_pylist())
        (folder / f"json/{at}.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture(params=KINDS)
def source(request, folder, monkeypatch):
    if "query" not in request.param:
        return gg.read(folder / request.param)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("gpugnok.data.sources.duck._MOST_BATCH_ROWS", 600)
    gg.set_config(memory_limit=50_000 if "spooled" in request.param else None)
    return gg.query("FROM 'parquet/*.parquet'")


def open_spools(folder):
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]  # noqa: PTH208
    return sum(os.path.realpath(link).startswith(str(folder)) for link in links)


def test_every_form_has_the_rows(source, table):
    assert source.schema == table.schema
    assert source.to_arrow() == pa.table(source) == table
    assert source.to_pandas().equals(table.to_pandas(date_as_object=False))
    matrix = source.select(["x", "ok", "id"]).to_numpy()
    assert matrix.flags.c_contiguous
    expected = table.select(["x", "ok", "id"]).to_pandas().to_numpy(np.float64)
    np.testing.assert_array_equal(matrix, expected, strict=True)
    with pytest.raises(gg.InputError, match=r"city.* has type string, not numbers"):
        source.to_numpy()


@pytest.mark.parametrize("rows", [97, 1_000, 9_999])
def test_batches_are_equal(source, table, rows):
    batches = list(source.batches(rows))
    assert [len(batch) for batch in batches] == [rows] * (ROWS // rows) + [ROWS % rows]
    assert pa.Table.from_batches(batches) == table


def test_parts_are_ranges_of_rows(source, table):
    for start, stop in [(1_400, 3_000), (0, 1), (999, 1_002), (5, 5), (5_000, 9_000)]:
        part = sources.part(source, start, stop)
        assert part.to_arrow() == table[start:stop]
        assert sources.count_rows(part) == len(table[start:stop])
        assert part.select(["id"]).to_numpy()[:, 0].tolist() == list(range(ROWS)[start:stop])
    assert sources.part(sources.part(source, 100, 200), 50, 500).to_arrow() == table[150:200]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_source_of_files_can_be_pickled(kind, folder, table):
    part = sources.part(gg.read(folder / kind).select(["x", "id"]), 900, 2_000)
    assert pickle.loads(pickle.dumps(part)).to_arrow() == table.select(["x", "id"])[900:2_000]


def test_a_query_does_not_travel():
    source = gg.query("SELECT 1")
    with pytest.raises(TypeError, match="write them to Parquet"):
        pickle.dumps(source)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_changed_file_is_refused(name, tmp_path):
    write = pq.write_table if name == "a.parquet" else pyarrow.csv.write_csv
    write(pa.table({"x": [1, 2]}), path := tmp_path / name)
    (source := gg.read(path)).to_arrow()
    write(pa.table({"x": [1, 2, 3]}), path)
    for stale in (source, pickle.loads(pickle.dumps(source))):
        with pytest.raises(gg.InputError, match="has changed since it was opened"):
            stale.to_arrow()
    path.unlink()
    with pytest.raises(gg.InputError, match="is not there"):
        source.to_arrow()


def test_only_the_needed_columns_are_read(tmp_path):
    """The other column's pages are ruined, so reading them would fail."""
    rows = pa.table({"x": np.arange(999.0), "ruined": np.arange(999.0), "y": np.arange(999.0)})
    pq.write_table(rows, path := tmp_path / "a.parquet")
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(1).data_page_offset)
        file.write(b"\xff" * 50)
    dataset = gg.Dataset(gg.read(path), features=["x"], label="y", device="cpu")
    assert gg.LinearRegression().fit(dataset).coef_ == pytest.approx([1])
    with pytest.raises(gg.InputError, match=r"a\.parquet' cannot be read as Parquet"):
        gg.read(path).to_numpy()


def test_files_may_differ_in_order_and_width(tmp_path):
    first = {"n": pa.array([1], pa.int8()), "t": pa.array(["a"]).dictionary_encode(), "v": [None]}
    second = {"v": [7], "t": pa.array(["b"], pa.large_string()), "n": pa.array([2.5], pa.float32())}
    for name, columns in (("1.pq", first), ("2", second)):
        pq.write_table(pa.table(columns), tmp_path / name)
    expected = {"n": [1, 2.5], "t": ["a", "b"], "v": [None, 7]}
    assert gg.read(tmp_path / "*").to_arrow().to_pydict() == expected

    pq.write_table(pa.table(second | {"n": ["x"]}), tmp_path / "3")
    with pytest.raises(gg.InputError, match=r"column 'n' has type string in .*3', but double"):
        gg.read(tmp_path).to_arrow()
    pq.write_table(pa.table({"n": [1], "t": ["c"]}), tmp_path / "3")
    with pytest.raises(gg.InputError, match=r"1\.pq' has a column 'v', but .*3' has not"):
        gg.read(tmp_path).to_arrow()


@pytest.mark.parametrize("format", ["parquet", "csv", "json"])
def test_folders_become_columns(format, tmp_path):
    rows = "FROM (VALUES (1, 2023, 'a b'), (2, 2024, 'c/d'), (3, 2024, NULL)) t(x, year, k)"
    options = f"FORMAT {format}, PARTITION_BY (year, k)"
    duckdb.connect().execute(f"COPY ({rows}) TO '{tmp_path}/set' ({options})")
    (tmp_path / "set/_SUCCESS").touch()
    source = gg.read(tmp_path / "set")
    expected = {"x": [1, 2, 3], "year": [2023, 2024, 2024], "k": ["a b", "c/d", None]}
    assert source.to_arrow().sort_by("x").to_pydict() == expected
    assert source.select(["year"]).to_numpy()[:, 0].tolist() == expected["year"]


def test_the_index_of_a_shuffled_pandas_frame_is_no_column(table, tmp_path):
    table.to_pandas().sample(9, random_state=0).to_parquet(tmp_path / "a.parquet")
    assert gg.read(tmp_path).schema.names == table.schema.names


def test_json_is_typed_by_all_its_rows(tmp_path):
    rows = [{"n": 1, "when": "02-01-2024"}] * 30_000 + [{"n": 2.7, "late": True}]
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    read = gg.read(tmp_path).to_arrow()
    assert read[-2:].to_pydict() == {
        "n": [1, 2.7],
        "when": ["02-01-2024", None],
        "late": [None, True],
    }


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["2024-01-02", None], pa.date32()),
        (["2024-01-02", "2024-01-02T10:00:00.5"], pa.timestamp("us")),
        ([None] * 2_000 + ["2024-01-02 10:00:00"], pa.timestamp("us")),
        (["2024-01-02"] * 2_000 + ["soon"], pa.string()),
        *(([text], pa.string()) for text in ["02-01-24", "02-01-24 10:00:00", "2024-02-30"]),
    ],
)
def test_only_iso_dates_in_json_become_dates(values, kind, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"it's": value} for value in values]))
    read = gg.read(tmp_path).to_arrow().column(0)
    assert read.combine_chunks() == pa.array(values).cast(kind)


def test_json_keeps_zones_and_keys_that_differ_in_case(tmp_path):
    (tmp_path / "a.json").write_text('{"a": 1, "A": 2, "t": "1970-01-01T02:00:00+02:00"}')
    a, other, instant = gg.read(tmp_path).to_arrow().columns
    assert [column.cast(pa.int64())[0].as_py() for column in (a, other, instant)] == [1, 2, 0]


def test_csv_files_go_through_the_careful_reader(tmp_path, recwarn):
    (path := tmp_path / "a.csv").write_text(
        "x;y;d\n1,5;NA;01/02/2024\n2,25;3;02/01/2024\n", "utf-16"
    )
    for source in (gg.read(path).select(["x", "y"]), gg.query(f"SELECT x, y FROM '{path}'")):
        assert source.to_arrow().to_pydict() == {"x": [1.5, 2.25], "y": [None, 3]}
        assert "column 'x' has '1,5' read as 1.5" in str(recwarn.pop(UserWarning).message)
    with pytest.raises(gg.InputError, match=r"^'.*a\.csv', line 2, column 'd': .* is ambiguous"):
        gg.read(path).to_arrow()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no files"),
        ({"a.parquet": b"PAR1 and no more"}, r"a\.parquet' cannot be read as Parquet"),
        ({"a.parquet": b""}, r"a\.parquet' cannot be read as Parquet"),
        ({"a.json": b'{"x": 1}\n{"x": '}, r"a\.json"),
        ({"a.json": b""}, "is empty"),
        ({"a.csv": b"x\n1\n", "b.json": b"{}"}, r"a\.csv' is csv, but .*b\.json' is json"),
    ],
)
def test_bad_files_are_named(files, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(gg.InputError, match=message):
        gg.read(tmp_path).to_arrow()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gg.read("absent*.csv"), "no file matches"),
        (lambda: gg.read([]), "list of files is empty"),
        (lambda: gg.read(3), "a path, a pattern or a list"),
        (lambda: gg.query("SELEC 1"), "Parser Error"),
        (lambda: gg.query("SELECT 1; SELECT 2"), "2 statements"),
        (lambda: gg.query("CREATE TABLE t AS SELECT 1"), "not CREATE"),
        (lambda: gg.query("FROM t", "absent.duckdb"), "no database file"),
        (lambda: gg.query("FROM t", 3), "a path or a DuckDB connection"),
        (lambda: gg.query("FROM scratch").schema, "scratch does not exist"),
        (lambda: gg.query("SELECT 1 a").select(["b"]), "no column 'b'"),
        (lambda: gg.query("SELECT 1 a").select("a"), "must be a list"),
        (lambda: gg.query("SELECT 1 a, 2 a").select(["a"]), "more than one column 'a'"),
        (lambda: gg.query("SELECT 1").batches(0), "positive whole number"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(gg.InputError, match=message):
        call()


@pytest.mark.parametrize("limit", [None, 1])
def test_a_query_runs_once(limit):
    source = gg.query("SELECT random() x, random() y FROM range(70000)")
    with gg.config_context(memory_limit=limit):
        begun = source.batches(10)
        first = next(begun)
        model = gg.KMeans(2, max_iter=3, device="cpu", random_state=0).fit(source)
        whole = source.to_arrow()
    assert pa.Table.from_batches([first, next(begun)]) == whole[:20]
    np.testing.assert_array_equal(model.labels_, model.predict(whole))


def test_a_query_runs_only_as_far_as_it_is_read():
    batches = gg.query("FROM range(1000000000000000)").batches(3)
    assert [next(batches)[0].to_pylist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]


def test_a_failed_query_never_passes_for_a_short_one():
    source = gg.query("SELECT if(i < 900000, i, error('too far')) FROM range(999999) t(i)")
    for _ in range(2):
        with pytest.raises(gg.InputError, match=r"^too far"):
            source.to_arrow()


def test_a_query_reads_a_database_and_lets_it_go(tmp_path):
    with duckdb.connect(path := tmp_path / "a.duckdb") as connection:
        connection.execute("CREATE TABLE t AS FROM range(70000)")
        connection.execute("CREATE TEMP TABLE own AS FROM t")
        assert sources.count_rows(gg.query("FROM t", path)) == 70_000
        held = gg.query("FROM own", connection)
        next(held.batches(1))
        connection.execute("DROP TABLE own")
    assert len(held.to_arrow()) == len((kept := gg.query("FROM t", path)).to_arrow()) == 70_000
    duckdb.connect(path).execute("DROP TABLE t").close()
    assert len(kept.to_arrow()) == 70_000


def test_a_stream_can_be_queried_again(table):
    with duckdb.connect() as connection, gg.config_context(memory_limit=1):
        source = sources.spooled(connection.from_arrow(table).to_arrow_reader(500))
        assert source.to_arrow() == table
        connection.register("kept", source)
        total = pc.sum(table.filter(table["ok"])["id"]).as_py()
        sql = "SELECT sum(a.id) FROM kept a JOIN kept b USING (id) WHERE b.ok"
        assert connection.sql(sql).fetchall() == [(total,)]


def test_a_slow_consumer_holds_the_readers_back():
    read, closed = [], []

    def part(number):
        try:
            for piece in range(5):
                read.append((number, piece))
                yield number, piece
        finally:
            closed.append(number)

    assert list(prefetched(map(part, range(9)), 3)) == sorted(read)
    read.clear(), closed.clear()
    pieces = prefetched(map(part, range(9)), 3)
    assert next(pieces) == (0, 0)
    deadline = time.monotonic() + 30
    while len(read) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    assert sorted(read) == [(0, 0), (0, 1), (1, 0), (2, 0)]
    pieces.close()
    assert sorted(closed) == [0, 1, 2]


def test_the_collector_may_close_a_reading_on_its_own_thread():
    consumed, collected = threading.Event(), threading.Event()

    def part():
        yield 1
        consumed.wait(30)
        holder.clear()
        collected.set()
        yield 2

    holder = [prefetched([part()], 1)]
    next(holder[0])
    consumed.set()
    assert collected.wait(30)


def test_a_program_may_end_in_mid_query(tmp_path):
    script = (
        "import sys, gpugnok as gg; gg.set_config(temp_directory=sys.argv[1]);"
        "batches = gg.query('FROM range(1000000000000)').batches(5); next(batches)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, timeout=99)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, b"", [])


def test_ctrl_c_stops_a_query(tmp_path):
    source = gg.query("SELECT sum(hash(i)) FROM range(1000000000000000) t(i)")
    reader, over = threading.get_ident(), threading.Event()

    def press_once_the_reader_waits():
        while not over.wait(0.2):
            stack = traceback.walk_stack(sys._current_frames()[reader])
            if any(frame.f_code is Future.result.__code__ for frame, _ in stack):
                over.set()
                os.kill(os.getpid(), signal.SIGINT)

    with gg.config_context(temp_directory=tmp_path), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press_once_the_reader_waits).start()
        try:
            source.to_arrow()
        finally:
            over.set()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="it lists open files through /proc")
def test_temporary_files_go_with_their_source(tmp_path):
    (path := tmp_path / "a.csv").write_text("x\n1\n2\n", "utf-16")
    (temporary := tmp_path / "temporary").mkdir()
    with gg.config_context(temp_directory=temporary, memory_limit=1):
        kept = [gg.query("FROM range(9)"), gg.Dataset(gg.read(path), device="cpu")]
        kept[0].to_arrow()
    assert open_spools(temporary) == 2
    assert len(list(temporary.iterdir())) == 1  # the tidy copy; spools have no name
    del kept
    gc.collect()
    assert open_spools(temporary) == 0
    assert not list(temporary.iterdir())


def test_a_missing_temp_directory_is_named(folder, tmp_path):
    with (
        gg.config_context(temp_directory=tmp_path / "absent", memory_limit=1),
        pytest.raises(OSError, match=r"absent.*set temp_directory"),
    ):
        gg.Dataset(gg.read(folder / "parquet"))


def test_parquet_needs_neither_duckdb_nor_numba(folder):
    script = (
        "import sys, gpugnok; gpugnok.read(sys.argv[1]).to_arrow();"
        "print(*{'duckdb', 'numba', 'sklearn'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, folder / "parquet"]
    assert subprocess.check_output(command, timeout=99) == b"\n"


def test_every_type_of_number_reaches_the_matrix(tmp_path):
    kinds = [pa.int8(), pa.uint64(), pa.float16(), pa.float32(), pa.decimal128(22, 2), pa.bool_()]
    columns = {
        f"{kind} {last}": pa.array([1, 0, last]).cast(kind) for kind in kinds for last in (1, None)
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    expected = np.tile([[1, 1], [0, 0], [1, np.nan]], len(kinds))
    np.testing.assert_array_equal(gg.read(tmp_path).to_numpy(), expected, strict=True)
    assert gg.read(tmp_path).select(["float 1", "float None"]).to_numpy().dtype == np.float32


@pytest.fixture
def torch(monkeypatch):
    """PyTorch, which is optional; or else the few names that a data set takes from it."""
    if find_spec("torch"):
        yield import_module("torch")
        return
    data = SimpleNamespace(IterableDataset=type("Rows", (), {}), get_worker_info=lambda: None)
    names = {"utils": SimpleNamespace(data=data), "Tensor": np.ndarray, "from_numpy": np.asarray}
    stand_in = SimpleNamespace(**names)
    monkeypatch.setitem(sys.modules, "torch", stand_in)
    yield stand_in
    sys.modules.pop("gpugnok.data.sources.torch_rows", None)


@pytest.mark.parametrize(("rows", "size", "ranks"), [(50, 7, 1), (43, 7, 3), (2, 4, 3), (0, 1, 1)])
def test_ranks_share_the_rows_in_equally_many_batches(folder, rows, size, ranks, torch):
    source = sources.part(gg.read(folder / "parquet").select(["id", "ok"]), 980, 980 + rows)
    sets = [source.to_torch(size, rank, ranks) for rank in range(ranks)]
    assert isinstance(sets[0], torch.utils.data.IterableDataset)
    batches = [[batch[:, 0].tolist() for batch in own] for own in sets]
    assert [row for own in batches for batch in own for row in batch] == [*range(980, 980 + rows)]
    assert all(0 < len(batch) <= size for own in batches for batch in own)
    assert [*map(len, batches)] == [*map(len, sets)]
    assert rows < ranks or len({*map(len, batches)}) == 1
    with pytest.raises(gg.InputError, match="rank must be"):
        source.to_torch(size, ranks, ranks)


@pytest.mark.filterwarnings("ignore:.*(fork|DataLoader)")
def test_a_loaders_workers_do_not_repeat_rows(source):
    torch = pytest.importorskip("torch")
    rows = source.select(["id"]).to_torch(500)
    loader = torch.utils.data.DataLoader(rows, batch_size=None, num_workers=2, timeout=60)
    assert sorted(torch.cat(list(loader))[:, 0].tolist()) == list(range(ROWS))


def test_a_device_matrix_is_filled_piece_by_piece(source, monkeypatch):
    class OnDevice(np.ndarray):
        def set(self, rows):
            assert (rows.shape, rows.dtype) == (self.shape, self.dtype)
            assert rows.flags.c_contiguous and len(rows) < ROWS
            self[:] = rows

    numbers = source.select(["x", "id"])
    expected = numbers.to_numpy()
    monkeypatch.setattr("gpugnok.data.sources.duck._MOST_BATCH_ROWS", 600)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(empty=OnDevice))
    np.testing.assert_array_equal(numbers.to_cupy(), expected)


def test_an_absent_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudf", None)
    with pytest.raises(ModuleNotFoundError, match=r"cudf is not installed; run: pip install"):
        gg.query("SELECT 1").to_cudf()
