"""A cached CPU kernel must not outlive a change to a module that it compiles in."""

from pathlib import Path

from gpugnok.fallback.runtime import jit


def test_a_change_to_an_imported_module_renames_a_kernel(monkeypatch):
    def digest():
        return jit._digest.__wrapped__("gpugnok.fallback.tree.histograms")

    monkeypatch.setattr(jit, "_read_module", jit._read_module.__wrapped__)
    before, read = digest(), Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda path, **how: read(path, **how) + "#" * (path.name == "state.py")
    )
    assert digest() != before
