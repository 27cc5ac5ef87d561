"""Fitted models in other runtimes' formats. Only these modules import `onnx` or `treelite`."""

from importlib.util import find_spec
from typing import Any

from gpugnok.errors import InputError


def refuse_transform(model: Any, title: str) -> None:
    if model._feature_transform is not None:
        raise InputError(
            f"{title} cannot hold the SQL expressions of this model's TRANSFORM; export it in"
            " gpugnok's own format, or compute the features in the training query instead"
        )


def require(package: str) -> None:
    """Each package has an extra of its own name."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"to_{package} needs the {package} package; run: pip install {package}", name=package
        )
