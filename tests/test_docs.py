"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.host_only

ROOT = Path(__file__).parents[1]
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
    monkeypatch.chdir(tmp_path)
    exec(compile(examples(page), page, "exec"), {})
    assert capsys.readouterr().out, "a page's examples should print a result"


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
