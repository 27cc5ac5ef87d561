"""Record a release's pickles and public signatures.

Run `python -m tests.released.record_python NEW_FOLDER` once for each release. The folders that it
has written never change.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import gpugnok as gg
from tests.released import record

ROWS = Path(__file__).parent / "1" / "rows.parquet"

# Users are given these, and never construct them.
_RETURNED = ("Source", "report_", "fit_many()", "connect()")


def answer(fitted, rows):
    """What an unpickled object says about the rows, as plain data."""
    if isinstance(fitted, gg.GridSearch):
        scores = np.asarray(fitted.cv_results_["mean_test_score"]).tolist()
        return [fitted.best_params_, scores, record.answer(fitted, rows)]
    if hasattr(fitted, "failures"):
        return [[str(group), record.answer(model, rows)] for group, model in fitted.items()]
    return record.answer(fitted, rows)


def public_objects(rows):
    """The package's names, and the classes of what its functions return, by how one gets them."""
    found = {name: getattr(gg, name) for name in gg.__all__ if name != "testing"}
    found |= {f"testing.{name}": getattr(gg.testing, name) for name in gg.testing.__all__}
    numbers, y = rows.select(record.NUMBERS), rows["y"].to_numpy()
    model = gg.LinearRegression(device="cpu").fit(numbers, y)
    found["report_"] = type(model.report_)
    found["fit_many()"] = type(gg.fit_many(model, numbers, y, groups=y > 0))
    found["connect()"] = inspect.get_annotations(gg.connect, eval_str=True)["return"]
    return found


def parameters(function):
    """Each one's name, kind and default, if it has one. None for what cannot be called."""
    if isinstance(function, type) and issubclass(function, BaseException):
        return None
    if not callable(function):
        return None
    return [
        [one.name, one.kind.name, *([] if one.default is one.empty else [repr(one.default)])]
        for one in inspect.signature(function).parameters.values()
    ]


def _signatures(rows):
    """What scikit-learn's base classes give is left out: it changes with their version."""
    found = {}
    for name, public in public_objects(rows).items():
        found[name] = parameters(public)
        ours = [c for c in getattr(public, "__mro__", ()) if c.__module__.startswith("gpugnok")]
        for member in sorted({member for kind in ours for member in vars(kind)}):
            if not member.startswith("_") and not member.endswith("_request"):
                found[f"{name}:{member}"] = parameters(getattr(public, member))
    del found["report_:of"]
    return found | dict.fromkeys(_RETURNED)


def _fitted(rows):
    numbers, y = rows.select(record.NUMBERS), rows["y"].to_numpy()
    fitted = {type(model).__name__: model for model in record._models(rows)}
    boosting = gg.GradientBoostingClassifier(n_estimators=2, random_state=0)
    fitted["GridSearch"] = gg.GridSearch(boosting, {"max_depth": [1, 2]}, cv=2).fit(numbers, y > 1)
    fitted["fit_many"] = gg.fit_many(gg.LinearRegression(), numbers, y, groups=rows["town"])
    return fitted


def _attributes(fitted):
    names = (name for name in dir(fitted) if name.endswith("_") and not name.startswith("_"))
    return [name for name in names if hasattr(fitted, name)]


def _write(file, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_release(folder):
    folder.mkdir()
    rows, expected = pq.read_table(ROWS), {}
    for name, fitted in _fitted(rows).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(fitted, protocol=5))
        expected[name] = {"answer": answer(fitted, rows), "attributes": _attributes(fitted)}
    _write(folder / "expected.json", expected)
    _write(folder / "signatures.json", _signatures(rows))


if __name__ == "__main__":
    gg.set_config(threads=1)
    record_release(Path(sys.argv[1]))
