"""Writing a stored model to a path that a user names, where another file may already be."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpugnok.errors import InputError, StatementWarning, warn
from gpugnok.estimators.storage import model_file
from gpugnok.files import write_atomically


def write_own(path: Path, content: bytes) -> None:
    _write(path, content, model_file.is_model_file)
    if path.suffix.lower() == ".onnx":
        warn(
            f"{path} is in gpugnok's own format; add (FORMAT onnx) to write ONNX", StatementWarning
        )


def write_onnx(path: Path, estimator: Any) -> None:
    try:
        content = estimator.to_onnx().SerializeToString()
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    # An ONNX file has no mark of its kind, so its name must tell.
    _write(path, content, lambda old: old.suffix.lower() == ".onnx")


def _write(path: Path, content: bytes, is_model: Callable[[Path], bool]) -> None:
    """A slip of the pen must not cost a database or a table."""
    try:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or is_model(path))):
            raise InputError(f"{path} exists and is not a model file; remove it, or name another")
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
