"""The model file: one safetensors file, described in docs/formats.md. It holds no code."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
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
        """A part of the description, together with the tensors named `name.<key>`."""
        prefix = f"{name}."
        tensors = {
            k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)
        }
        return {**self.description[name], **tensors}


def to_bytes(estimator: Any) -> bytes:
    check_is_fitted(estimator)
    settings = estimator.get_params(deep=False)
    del settings["device"]  # chosen anew on loading
    if isinstance(settings.get("random_state"), np.random.RandomState | np.random.Generator):
        settings["random_state"] = None
    stored = (*estimator._stored, "n_features_in_")
    encoding, names = estimator._encoding, getattr(estimator, "feature_names_in_", None)
    sections = {
        "parameters": settings,
        "fitted": {name: getattr(estimator, name) for name in stored if hasattr(estimator, name)},
        "encoding": {"rules": encoding.rules, "dtype": encoding.dtype.name} if encoding else {},
    }

    description = {
        "algorithm": estimator._algorithm,
        "written_by": __version__,
        "feature_names": None if names is None else list(names),
        "report": estimator.report_.to_dict(),
    }
    tensors = {}
    for section, entries in sections.items():
        description[section] = {}
        for key, value in entries.items():
            value = value.item() if isinstance(value, np.generic) else value
            if value is None or isinstance(value, str | int | float):
                description[section][key] = value
            else:
                tensors[f"{section}.{key}"] = np.ascontiguousarray(as_host_array(value, key))

    text = json.dumps(description)
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "model": text}
    return safetensors.numpy.save(tensors, {**header, "sha256": _checksum(text, tensors)})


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
