"""The model file: one safetensors file, described in docs/formats.md. It holds no code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from sklearn.utils.validation import check_is_fitted

from gpugnok import __version__
from gpugnok.arrays import Array
from gpugnok.data.column_types import is_pandas
from gpugnok.data.inputs import as_host_array
from gpugnok.errors import InputError

FORMAT = "gpugnok-model"
#: A file has the first version that can hold its model, so that more releases can read it.
FORMAT_VERSION, NEWEST_VERSION = 1, 3
# An earlier reader would skip the transform, and score the raw columns. Nor would it know classes
# that are times of day, intervals or periods.
_TRANSFORM_VERSION = 3
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors

#: Values that are stored as their text, and what reads each back. A datetime is also a date.
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "$datetime": (datetime, datetime.fromisoformat),
    "$date": (date, date.fromisoformat),
    "$time": (time, time.fromisoformat),
    "$decimal": (Decimal, Decimal),
}


@dataclass(frozen=True)
class Contents:
    description: dict[str, Any]
    tensors: Mapping[str, Array]
    version: int = FORMAT_VERSION

    def with_entry(self, name: str, value: Any) -> bytes:
        """The file with this entry in its description, or for None without it."""
        others = {key: item for key, item in self.description.items() if key != name}
        entry = {} if value is None else {name: value}
        return assembled(others | entry, self.tensors, self.version)

    def section(self, name: str) -> dict[str, Any]:
        """A part of the description, with its tensors put back in it."""
        return _restored(dict(self.description[name]), self.tensors)


def to_bytes(estimator: Any) -> bytes:
    check_is_fitted(estimator)
    settings = estimator.get_params(deep=False)
    del settings["device"]  # chosen anew on loading
    if isinstance(settings.get("random_state"), np.random.RandomState | np.random.Generator):
        settings["random_state"] = None
    if hasattr(directions := settings.get("monotonic_cst"), "items"):
        settings["monotonic_cst"] = dict(directions.items())  # a Series would lose its names
    stored = (*estimator._stored, "n_features_in_")
    optional = "_training_ranges", "_column_labels"
    stored += tuple(name for name in optional if getattr(estimator, name) is not None)
    first_class = getattr(estimator, "classes_", [None])[0]
    is_newest = isinstance(first_class, time) or is_pandas(first_class, "Interval", "Period")
    encoding, transform = estimator._encoding, estimator._feature_transform
    return encode(
        estimator._algorithm,
        getattr(estimator, "feature_names_in_", None),
        estimator.report_.to_dict(),
        _TRANSFORM_VERSION if transform or is_newest else estimator._format_version,
        parameters=settings,
        fitted={name: getattr(estimator, name) for name in stored if hasattr(estimator, name)},
        encoding=encoding.stored() if encoding else {},
        **({"transform": asdict(transform)} if transform else {}),
    )


def encode(
    algorithm: str,
    names: Any,
    report: Any,
    version: int | None = None,
    /,
    **sections: dict[str, Any],
) -> bytes:
    tensors: dict[str, Array] = {}
    description = {
        "algorithm": algorithm,
        "written_by": __version__,
        "feature_names": None if names is None else list(names),
        "report": report,
        **{name: _fields(entries, name, tensors) for name, entries in sections.items()},
    }
    return assembled(description, tensors, version)


def assembled(
    description: Mapping[str, Any], tensors: Mapping[str, Array], version: int | None = None
) -> bytes:
    text = json.dumps(description)
    header = {"format": FORMAT, "format_version": str(version or FORMAT_VERSION), "model": text}
    return safetensors.numpy.save(dict(tensors), {**header, "sha256": _checksum(text, tensors)})


def _fields(entries: Mapping[str, Any], path: str, tensors: dict[str, Array]) -> dict[str, Any]:
    return {key: _described(value, f"{path}.{key}", tensors) for key, value in entries.items()}


def _described(value: Any, path: str, tensors: dict[str, Array]) -> Any:
    """What JSON holds of a value. Arrays of numbers go to `tensors`, under their path."""

    def each(items: Any) -> list[Any]:
        return [_described(item, f"{path}.{at}", tensors) for at, item in enumerate(items)]

    value = value.item() if isinstance(value, np.generic) else value
    value = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | range):
        return each(value) if isinstance(value, list) else {"$tuple": each(value)}
    if isinstance(value, Mapping):  # JSON's own keys could only be text
        return {"$pairs": each(map(list, value.items()))}
    if is_dataclass(value):
        return _fields({f.name: getattr(value, f.name) for f in fields(value)}, path, tensors)
    if is_pandas(value, "Interval"):
        return {"$interval": each([value.left, value.right, value.closed])}
    if is_pandas(value, "Period"):
        return {"$period": [value.ordinal, value.freqstr]}
    if isinstance(value, timedelta):
        return {"$seconds": value.total_seconds()}
    for tag, (kind, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    if getattr(getattr(value, "dtype", None), "kind", "f") in "OUT":
        value = np.asarray(value)
        return {"$items": each(value.flat), "shape": value.shape, "kind": value.dtype.kind}
    if isinstance(value, np.ndarray) and value.dtype.kind in "Mm":
        return {
            "$ticks": _described(value.astype(np.int64), path, tensors),
            "type": value.dtype.name,
        }
    tensors[path] = np.asarray(as_host_array(value, path), order="C")
    return {"$tensor": path}


def _restored(value: Any, tensors: Mapping[str, Array]) -> Any:
    """A dataclass comes back as a dict of its fields, a set as a list, and all else as it was."""
    if isinstance(value, list):
        return [_restored(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    match {key: _restored(item, tensors) for key, item in value.items()}:
        case {"$tensor": name}:
            return tensors[name]
        case {"$tuple": items}:
            return tuple(items)
        case {"$pairs": pairs}:
            return dict(pairs)
        case {"$items": items, "shape": shape, "kind": "O" | "U" | "T" as kind}:
            return np.fromiter(items, object, len(items)).astype(kind).reshape(shape)
        case {"$ticks": ticks, "type": name} if np.dtype(name).kind in "Mm":
            return ticks.astype(name)
        case {"$seconds": seconds}:
            return timedelta(seconds=seconds)
        case {"$interval": [left, right, closed]}:
            import pandas as pd

            return pd.Interval(*pd.Index([left, right]).tolist(), closed)
        case {"$period": [ordinal, frequency]}:
            import pandas as pd

            return pd.Period(ordinal=ordinal, freq=frequency)
        case entries:
            tag = next(iter(entries.keys() & _AS_TEXT), None)
            return entries if tag is None else _AS_TEXT[tag][1](entries[tag])


def parse(data: bytes, origin: str) -> Contents:
    try:
        tensors = safetensors.numpy.load(data)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a gpugnok model, or is cut short: {error}") from None
    # The library gives the metadata of files only, not of bytes. It has just checked this header.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if header.get("format") != FORMAT:
        raise InputError(f"{origin} is a safetensors file, but not a gpugnok model")
    if header.get("format_version") not in [str(n) for n in range(1, NEWEST_VERSION + 1)]:
        raise InputError(
            f"{origin} has format version {header.get('format_version')}, and gpugnok "
            f"{__version__} reads up to version {NEWEST_VERSION}; upgrade gpugnok"
        )
    text = header.get("model", "")
    if header.get("sha256") != _checksum(text, tensors):
        raise InputError(f"{origin} is damaged: its content does not match its checksum")
    return Contents(json.loads(text), tensors, int(header["format_version"]))


def is_model_file(path: Path) -> bool:
    """By its header alone."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return length <= _MOST_HEADER_BYTES and f'"format":"{FORMAT}"'.encode() in file.read(length)


def _checksum(text: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
