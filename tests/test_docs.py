"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.host_only

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python.md",
        "docs/data.md",
        "docs/gpus.md",
        "docs/mlp.md",
        "docs/arima.md",
        "docs/linear.md",
        "docs/scale.md",
    ],
)
@pytest.mark.filterwarnings("ignore::gpugnok.errors.FallbackWarning")
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
