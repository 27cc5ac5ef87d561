"""Every release's pickles load and answer as they did, and its signatures still take its calls."""

import json
import pickle
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.base import BaseEstimator, clone

import gpugnok as gg
from tests.released.record_python import ROWS, answer, parameters, public_objects
from tests.released.test_released import assert_same

RELEASED = Path(__file__).parent
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def rows():
    return pq.read_table(ROWS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/*.pickle")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_a_pickle_answers_as_it_did_and_can_be_stored_again(file, rows, tmp_path):
    expected = json.loads((file.parent / "expected.json").read_text())[file.stem]
    fitted = pickle.loads(file.read_bytes())
    assert [name for name in expected["attributes"] if not hasattr(fitted, name)] == []
    copies = [fitted, pickle.loads(pickle.dumps(fitted))]
    if file.stem not in ("GridSearch", "fit_many"):
        fitted.save(tmp_path / "again")
        copies.append(gg.load(tmp_path / "again"))
    for copy in copies:
        assert_same(answer(copy, rows), expected["answer"])
    if isinstance(fitted, BaseEstimator):  # a parameter added since must have its default
        assert repr(clone(fitted)) == repr(fitted)
        assert json.dumps(fitted.report_.to_dict()) and str(fitted.report_)


@pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/signatures.json")), ids=lambda f: f.parent.name
)
def test_each_released_estimator_has_a_pickle(file):
    fitted = {name.split(":")[0] for name in json.loads(file.read_text()) if name.endswith(":fit")}
    assert fitted and fitted <= {one.stem for one in file.parent.glob("*.pickle")}


def breaks(old, new):
    """How a call that the old parameters took could fail, or mean something else, with the new."""
    now = {name: (at, kind, default) for at, (name, kind, *default) in enumerate(new)}
    kinds = {kind for _, kind, *_ in new}
    for place, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        else:
            at, new_kind, new_default = now[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} is now {new_kind}"
            elif kind in POSITIONAL and at != place:
                yield f"{name} has moved"
            if default and new_default != default:
                yield f"{name} has another default"
    known = {name for name, *_ in old}
    for name, (_, kind, default) in now.items():
        if name not in known and not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, d=0, *, c=2, **more: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, b=2, *, c=2: 0, ["b has another default"]),
        (lambda a, *, b=1, c=2: 0, ["b is now KEYWORD_ONLY"]),
        (lambda a, c=2, b=1: 0, ["b has moved"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_a_change_that_would_break_a_call_is_seen(changed, found):
    assert list(breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(changed))) == found


@pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/signatures.json")), ids=lambda f: f.parent.name
)
def test_every_released_name_and_signature_holds(file, rows):
    public, problems = public_objects(rows), []
    for path, old in json.loads(file.read_text()).items():
        name, _, member = path.partition(":")
        if name not in public or (member and not hasattr(public[name], member)):
            problems.append(f"{path} is gone")
        elif old is not None:
            new = parameters(getattr(public[name], member) if member else public[name])
            problems += [f"{path}: {problem}" for problem in breaks(old, new or [])]
    assert problems == []
