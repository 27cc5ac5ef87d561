"""Opening a saved model."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gpugnok.data.encoding.schema import Encoding
from gpugnok.engine.devices import parse_device
from gpugnok.engine.report import Report
from gpugnok.errors import InputError
from gpugnok.estimators.moments import Moments
from gpugnok.estimators.registry import estimator_classes
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.storage import model_file

_CLASSES = estimator_classes()


def load(path: str | os.PathLike[str], device: str = "auto") -> Any:
    """Open a model or `Moments` that was written by `save`.

    The file holds only arrays and text, so no Python code from it runs. A model that was trained
    with a SQL `TRANSFORM` takes the raw columns. Its expressions are checked here, and can read
    nothing but the row.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    device : str, default="auto"
        The `device` parameter of the loaded estimator, such as "auto", "cpu" or "cuda". The device
        that it was trained on plays no part.

    Returns
    -------
    model : estimator object or Moments
        A fitted estimator of the class that was saved, or the `Moments`.

    Raises
    ------
    InputError
        If the file is not a valid model, or is of a kind that this version does not know.

    Examples
    --------
    >>> import gpugnok as gg
    >>> model = gg.LinearRegression().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.save("line.safetensors")
    >>> gg.load("line.safetensors", device="cpu").predict([[3.0]]).round(6)
    array([7.])
    """
    return from_bytes(Path(path).read_bytes(), device, repr(os.fspath(path)))


def from_bytes(data: bytes, device: str = "auto", origin: str = "the stored model") -> Any:
    parse_device(device)
    contents = model_file.parse(data, origin)
    try:
        algorithm = contents.description["algorithm"]
        if algorithm == Moments._algorithm:
            return Moments._restore(contents)
        if algorithm in _CLASSES:
            return _restore(_CLASSES[algorithm], contents, device)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a valid model: {error!r}") from None
    raise InputError(f"{origin} holds a model of unknown type {algorithm!r}; upgrade gpugnok")


def _restore(kind: type[Estimator], contents: model_file.Contents, device: str) -> Estimator:
    model = kind(**contents.section("parameters"), device=device)
    fitted = contents.section("fitted")
    model.__dict__.update({name: fitted[name] for name in kind._stored if name in fitted})
    model.n_features_in_ = width = fitted["n_features_in_"]
    model.report_ = Report(contents.description["report"])
    if (names := contents.description["feature_names"]) is not None:
        model.feature_names_in_ = np.array(names, dtype=object).reshape(width)
    if "_column_labels" in fitted:
        model._column_labels = tuple(np.array(fitted["_column_labels"], object).reshape(width))
    if encoding := contents.section("encoding"):
        model._encoding = Encoding.restored(encoding, width)
        model.n_features_in_ = len(model._encoding.rules)
    model._check_restored()
    model.n_features_in_ = width
    if "_training_ranges" in fitted:
        model._training_ranges = fitted["_training_ranges"].reshape(2, width)
    if "transform" in contents.description:
        from gpugnok.data.transform import Transform

        model._feature_transform = transform = Transform(**contents.section("transform"))
        if not transform.types().keys() >= set(names):
            raise ValueError("the transform does not make the model's features")
    return model
