"""Models and catalogs in every released format open, and answer as they did."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors import safe_open

import gpugnok as gg
from gpugnok.estimators import loading
from tests.released.record import answer, results

pytestmark = pytest.mark.host_only

RELEASED = Path(__file__).parent


def assert_same(found, expected):
    """Another CPU may round the last digits differently."""
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == (pytest.approx(expected, 1e-10) if type(expected) is float else expected)


def recorded(folder):
    return json.loads((folder / "expected.json").read_text()), pq.read_table(
        folder / "rows.parquet"
    )


def format_version(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["format_version"]


def test_each_type_has_a_model_in_the_format_that_it_is_saved_in(tmp_path):
    files = sorted(RELEASED.glob("*/*.safetensors"))
    assert {file.stem for file in files} == {*loading._CLASSES, "moments"}
    stored = {(file.stem, format_version(file)) for file in files}
    for file in files:
        gg.load(file).save(tmp_path / "again")
        assert (file.stem, format_version(tmp_path / "again")) in stored


@pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/*.safetensors")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_a_model_answers_as_it_did_and_can_be_saved_again(file, tmp_path):
    expected, rows = recorded(file.parent)
    gg.load(file).save(tmp_path / "again")
    for path in (file, tmp_path / "again"):
        assert_same(answer(gg.load(path), rows), expected[file.stem])


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/*.models")), ids=lambda f: f.parent.name)
def test_a_catalog_answers_as_it_did(file, tmp_path):
    pytest.importorskip("duckdb")
    expected, rows = recorded(file.parent)
    shutil.copy(file, tmp_path)
    with gg.connect(tmp_path / file.stem) as gate:
        assert_same(results(gate, rows, file.parent), expected["catalog"])
