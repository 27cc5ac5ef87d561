"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import gpugnok as gg

pytestmark = pytest.mark.host_only

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def examples(page):
    """A page's Python blocks as one script, in which each line keeps its number."""
    parts = re.split(r"(?<=```python)(\n.*?)(?=```)", page.read_text(), flags=re.DOTALL)
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page).strip()], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("ignore::gpugnok.errors.FallbackWarning")
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    if re.search(r"gg\.(connect|query)\(", examples(page)):
        pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    exec(compile(examples(page), page, "exec"), {})
    assert capsys.readouterr().out, "a page's examples should print a result"


def test_the_readmes_sql_runs():
    pytest.importorskip("duckdb")
    (script,) = re.findall(r"```sql\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    features = ", ".join(f"sin(week * {j + 1})::DOUBLE AS f{j}" for j in range(4))
    with gg.connect() as gate:
        gate.sql(
            f"CREATE TABLE weekly_traffic_features AS SELECT 'a' AS route, week, {features}"
            " FROM range(99) t(week)"
        )
        assert set(gate.sql(script).columns[-1].to_pylist()) == set(range(8))


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
