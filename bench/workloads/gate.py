"""The SQL gate: what `CREATE MODEL` adds to DuckDB's scan and the same fit, and its start-up."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpugnok as gg
from bench import linear_fits as fits
from bench.results import Results
from bench.rows import Rows
from bench.setting import Setting, require
from bench.spec import Answer, Call, Case, Contender, Target, Workload

_ROWS, _WIDTH = 10_000_000, 8
_GATE, _BY_HAND = "gpugnok SQL", "DuckDB, then gpugnok"
_SHOW, _IMPORT = "SHOW MODELS", "import duckdb"
_FEATURES = [f"x{at}" for at in range(_WIDTH)]
_CENTRES = np.eye(_WIDTH).tolist()
#: For each type: its label, its estimator, and the parameters of both contenders.
_FITS: dict[str, tuple[str | None, str, dict[str, Any]]] = {
    "linear_regression": ("amount", "LinearRegression", {}),
    "logistic_regression": ("is_high", "LogisticRegression", {}),
    "ridge": ("amount", "Ridge", {}),
    "pca": (None, "PCA", {"n_components": 2}),
    "kmeans": (None, "KMeans", {"init": _CENTRES, "max_iter": 20, "tol": 0}),
    "gradient_boosting": ("is_high", "GradientBoostingClassifier", {"n_estimators": 10}),
}


def _write(rows: Rows, path: Path) -> None:
    amount = fits.Job(rows, fits.noisy_score).y
    assert amount is not None
    columns = dict(zip(_FEATURES, rows.host.T, strict=True))
    pq.write_table(
        pa.table(columns | {"amount": amount, "is_high": amount > np.median(amount)}), path
    )


def _answer(model: Any) -> Answer:
    model = model.model("m") if hasattr(model, "sql") else model
    names = ("coef_", "explained_variance_", "cluster_centers_", "feature_importances_")
    return Answer({"model": next(getattr(model, name) for name in names if hasattr(model, name))})


def _fit(kind: str, rows: Rows, path: Path, write: Call) -> Case:
    label, class_name, parameters = _FITS[kind]
    query = f"SELECT {', '.join(filter(None, [*_FEATURES, label]))} FROM '{path}'"
    threads = f"SET threads = {rows.setting.threads}"

    def through_the_gate() -> Call:
        require("duckdb")
        write()
        given = parameters | {"standardize": False} | ({"label": label} if label else {})
        options = ", ".join(f"{key} = {value!r}" for key, value in given.items())
        gate = gg.connect(device="cpu")
        gate.sql(threads)
        create = f"CREATE OR REPLACE MODEL m TYPE '{kind}' OPTIONS ({options}) AS {query}"
        return lambda: (gate.sql(create), gate)[1]

    def by_hand() -> Call:
        connection = require("duckdb").connect().execute(threads)
        # The gate has none, and a repeat is to cost what a first run does.
        connection.execute("SET enable_external_file_cache = false")
        write()

        def fit() -> Any:
            table = connection.sql(query).to_arrow_table()
            model = getattr(gg, class_name)(device="cpu", **parameters)
            return model.fit(table.select(_FEATURES), label and table[label])

        return fit

    contenders = [
        Contender(_GATE, "ours", "host", through_the_gate),
        Contender(_BY_HAND, "peer", "host", by_hand),
    ]
    # It is the same fit. The gate publishes float32 centres in float64.
    return Case(kind, f"{kind}, from Parquet", rows, contenders, _answer, {"model": 1e-6})


def _start(setting: Setting, database: Path) -> Case:
    def python(*arguments: str) -> Call:
        require("duckdb")
        return partial(
            subprocess.run, [sys.executable, *arguments], capture_output=True, check=True
        )

    def show() -> Call:
        call = python("-m", "gpugnok", "sql", str(database), "-c", _SHOW)
        with gg.connect(database, device="cpu") as gate:
            gate.sql("CREATE MODEL stored TYPE 'kmeans' AS FROM range(99)")
        return call

    contenders = [
        Contender(_SHOW, "ours", "host", show),
        Contender(_IMPORT, "peer", "host", partial(python, "-c", _IMPORT)),
    ]
    return Case("start", "a new process", Rows(setting, 1, 1), contenders, lambda _: Answer({}), {})


def _cases(setting: Setting) -> Iterator[Case]:
    rows = Rows(setting, setting.rows(_ROWS), _WIDTH, fits.round_cloud)
    with tempfile.TemporaryDirectory(prefix="gpugnok-bench-") as folder:
        path = Path(folder, "rows.parquet")
        write = cache(partial(_write, rows, path))
        for kind in _FITS:
            yield _fit(kind, rows, path, write)
        yield _start(setting, Path(folder, "models.duckdb"))


def _times(case: str, ours: str, peer: str, results: Results) -> float:
    return 1 / results.speedup(case, ours, peer)


WORKLOAD = Workload(
    _cases,
    [
        *(
            Target(f"{kind}, × scan and fit", "≤", 1.25, partial(_times, kind, _GATE, _BY_HAND))
            for kind in _FITS
        ),
        Target(f"{_SHOW}, × {_IMPORT}", "≤", 1.25, partial(_times, "start", _SHOW, _IMPORT)),
    ],
)
