"""Scripts written for scikit-learn run with only their imports changed, and score as well."""

import ast
from pathlib import Path

import pytest

import gpugnok as gg

pytestmark = pytest.mark.host_only

SCRIPTS = sorted((Path(__file__).parents[1] / "support" / "sklearn_scripts").glob("*.py"))
RENAMED = {
    "GridSearchCV": "GridSearch",
    "HistGradientBoostingClassifier": "GradientBoostingClassifier",
}


class OurImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node):
        return [self.of(node.module, alias.name) for alias in node.names]

    def of(self, module, name):
        ours = RENAMED.get(name, name)
        source = f"gpugnok import {ours} as" if ours in gg.__all__ else f"{module} import"
        return ast.parse(f"from {source} {name}").body[0]


def score_of(source, path):
    names = {"__name__": "__main__"}
    exec(compile(source, path, "exec"), names)
    return names["score"]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
def test_a_script_scores_as_well_with_our_estimators(path):
    pytest.importorskip("pandas")
    ours = OurImports().visit(ast.parse(path.read_text()))
    assert "from gpugnok import" in ast.unparse(ours)
    # Random draws and bins differ, which moves these small samples' scores by about a hundredth.
    assert score_of(ours, path) > score_of(path.read_text(), path) - 0.02
