"""Fitted models in other runtimes' formats. Only these modules import `onnx` or `treelite`."""

from importlib.util import find_spec


def require(package: str) -> None:
    """Each package has an extra of its own name."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"to_{package} needs the {package} package; run: pip install {package}", name=package
        )
