"""The model file: one safetensors file, described in docs/formats.md. It holds no code."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from sklearn.utils.validation import check_is_fitted

from gpugnok import __version__
from gpugnok.arrays import Array
from gpugnok.data.inputs import as_host_array
from gpugnok.errors import InputError

FORMAT = "gpugnok-model"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Contents:
    description: dict[str, Any]
    tensors: Mapping[str, Array]

    def section(self, name: str) -> dict[str, Any]:
        """A part of the description, with the tensors named `name.<key>` put back in it."""
        entries = {key: _restored(value) for key, value in self.description[name].items()}
        for path, tensor in self.tensors.items():
            section, *parents, key = path.split(".")
            if section == name:
                reduce(getitem, parents, entries)[key] = tensor
        return entries


def to_bytes(estimator: Any) -> bytes:
    check_is_fitted(estimator)
    settings = estimator.get_params(deep=False)
    del settings["device"]  # chosen anew on loading
    if isinstance(settings.get("random_state"), np.random.RandomState | np.random.Generator):
        settings["random_state"] = None
    stored = (*estimator._stored, "n_features_in_")
    encoding = estimator._encoding
    return encode(
        estimator._algorithm,
        getattr(estimator, "feature_names_in_", None),
        estimator.report_.to_dict(),
        parameters=settings,
        fitted={name: getattr(estimator, name) for name in stored if hasattr(estimator, name)},
        encoding={"rules": encoding.rules, "dtype": encoding.dtype.name} if encoding else {},
    )


def encode(algorithm: str, names: Any, report: Any, **sections: dict[str, Any]) -> bytes:
    tensors: dict[str, Array] = {}
    description = {
        "algorithm": algorithm,
        "written_by": __version__,
        "feature_names": None if names is None else list(names),
        "report": report,
        **{name: _described(entries, name, tensors) for name, entries in sections.items()},
    }
    text = json.dumps(description)
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "model": text}
    return safetensors.numpy.save(tensors, {**header, "sha256": _checksum(text, tensors)})


def _described(entries: Mapping[str, Any], path: str, tensors: dict[str, Array]) -> dict[str, Any]:
    """The entries that JSON holds. Arrays of numbers go to `tensors` instead."""
    described: dict[str, Any] = {}
    for key, value in entries.items():
        value = _scalar(value)
        if value is None or isinstance(value, str | int | float):
            described[key] = value
        elif isinstance(value, Mapping):  # JSON's own keys could only be text
            described[key] = {"$pairs": [list(map(_scalar, pair)) for pair in value.items()]}
        elif is_dataclass(value):
            described[key] = _described(vars(value), f"{path}.{key}", tensors)
        elif isinstance(value, np.ndarray) and value.size and isinstance(value.flat[0], str):
            described[key] = {"$text": value.tolist(), "objects": value.dtype == object}
        else:
            tensors[f"{path}.{key}"] = np.ascontiguousarray(as_host_array(value, key))
    return described


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "$pairs" in value:
        return dict(value["$pairs"])
    if "$text" in value:
        return np.array(value["$text"], dtype=object if value["objects"] else str)
    return dict(value)


def parse(data: bytes, origin: str) -> Contents:
    try:
        tensors = safetensors.numpy.load(data)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a gpugnok model, or is cut short: {error}") from None
    # The library gives the metadata of files only, not of bytes. It has just checked this header.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if header.get("format") != FORMAT:
        raise InputError(f"{origin} is a safetensors file, but not a gpugnok model")
    if header.get("format_version") != str(FORMAT_VERSION):
        raise InputError(
            f"{origin} has format version {header.get('format_version')}, and gpugnok "
            f"{__version__} reads version {FORMAT_VERSION}; upgrade gpugnok"
        )
    text = header.get("model", "")
    if header.get("sha256") != _checksum(text, tensors):
        raise InputError(f"{origin} is damaged: its content does not match its checksum")
    return Contents(json.loads(text), tensors)


def _checksum(text: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
