"""Every public name has a NumPy-style docstring that matches the code, and its examples run."""

import ast
import doctest
import inspect
import re

import numpy as np
import pyarrow as pa
import pytest
from sklearn.base import BaseEstimator

import gpugnok as gg
from gpugnok.estimators.many import Models

pytestmark = pytest.mark.host_only

PUBLIC = {name: getattr(gg, name) for name in gg.__all__ if name != "testing"}
PUBLIC |= {f"testing.{name}": getattr(gg.testing, name) for name in gg.testing.__all__}
PUBLIC |= {"Models": Models}  # Users get one from `fit_many`.
CLASSES = {name: kind for name, kind in PUBLIC.items() if inspect.isclass(kind)}
ESTIMATORS = [name for name, kind in CLASSES.items() if issubclass(kind, BaseEstimator)]


def own_methods(kind):
    """The public methods that gpugnok defines, here or in a base class."""
    for name in dir(kind):
        member = getattr(kind, name)
        ours = inspect.isroutine(member) and "gpugnok" in str(getattr(member, "__module__", ""))
        if ours and not name.startswith("_"):
            yield name, member


DOCUMENTED = PUBLIC | {
    f"{owner}.{name}": method
    for owner, kind in CLASSES.items()
    for name, method in own_methods(kind)
}


def docstring(thing):
    """Its own: `inspect.getdoc` would fall back on that of a base class."""
    return inspect.cleandoc(thing.__doc__ or "")


def sections(thing):
    parts = re.split(r"^([A-Z][A-Za-z ]+)\n-{3,}\n", docstring(thing), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def entries(thing, title):
    """Each name in a section, with its type. An entry without a description fails."""
    found = {}
    for entry in re.split(r"\n(?=\S)", sections(thing).get(title, "").strip()):
        if entry:
            head, _, description = entry.partition("\n")
            assert description.strip(), f"{head!r} has no description"
            names, _, kind = head.partition(" : ")
            found |= {name.strip(" \\*"): kind for name in names.split(",")}
    return found


def parameters(thing):
    if thing in (gg.Source, Models):
        return {}  # Functions make these, and their constructors are internal.
    if inspect.isclass(thing) and not inspect.isfunction(thing.__init__):
        return {}  # An exception takes the arguments of the built-in one.
    every = inspect.signature(thing).parameters
    return {name: parameter for name, parameter in every.items() if name != "self"}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_docstring_matches_the_signature(name):
    thing = DOCUMENTED[name]
    assert docstring(thing)
    documented, actual = entries(thing, "Parameters"), parameters(thing)
    assert sorted(documented) == sorted(actual)
    for parameter, kind in documented.items():
        if stated := re.search(r"default[=:] ?(.+)", kind):
            assert ast.literal_eval(stated[1]) == actual[parameter].default, parameter
    if not inspect.isclass(thing):
        result = inspect.signature(thing).return_annotation
        if result is not None and not re.fullmatch(r"None|.*\[None\]", str(result)):
            assert {"Returns", "Yields"} & set(sections(thing))


def fitted(name):
    """On named columns, so that it has every attribute that it can have."""
    X = np.random.default_rng(0).normal(size=(60, 2))
    if name == "ARIMA":
        return gg.ARIMA((1, 0, 0)).fit(X[:, 0])
    if name == "GridSearch":
        model = gg.GridSearch(gg.LogisticRegression(), {"C": [1.0]})
    else:
        model = CLASSES[name]()
        model.set_params(**{key: 2 for key in ("n_estimators", "max_iter") if hasattr(model, key)})
        if hasattr(model, "oob_score"):
            model.set_params(n_estimators=40, oob_score=True, random_state=0)
    return model.fit(pa.table({"a": X[:, 0], "b": X[:, 1]}), 1.0 + (X[:, 0] > 0))


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_documented_attributes_are_those_of_a_fit(name):
    model = fitted(name)
    named = [key for key in dir(model) if key.endswith("_") and not key.startswith("_")]
    present = [key for key in named if hasattr(model, key)]
    assert sorted(entries(CLASSES[name], "Attributes")) == sorted(present)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_an_example(name):
    assert ">>> " in sections(CLASSES[name]).get("Examples", "")


@pytest.mark.parametrize(
    "name", [name for name in DOCUMENTED if ">>>" in docstring(DOCUMENTED[name])]
)
@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    text = docstring(DOCUMENTED[name])
    if re.search(r"\b(connect|query)\(|\.csv|\.json|duckdb", text):
        pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    gg.set_config(on_fault="fallback")  # Examples assume the default, which the suite changes.
    examples, report = doctest.DocTestParser().get_doctest(text, {}, name, None, 0), []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(examples, out=report.append).failed, "".join(report)
