"""Named arrays and scalars of any plain type, as one vector of bytes that a model file can hold.

Tensors have no dates, decimals or bytes. So a bundle is an Arrow stream of one row, with a column
for each name. An array's column notes its NumPy type and shape, and holds its bytes, or the list
of its Python objects.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.errors import InputError


def bundle(entries: Mapping[str, Any]) -> Array:
    fields, columns = [], []
    for name, value in entries.items():
        note = None
        if isinstance(value, np.ndarray | np.generic):
            shape = value.shape if isinstance(value, np.ndarray) else None
            note = {
                "numpy": json.dumps(["T" if value.dtype.kind == "T" else value.dtype.str, shape])
            }
            value = value.reshape(-1).tolist() if value.dtype.hasobject else value.tobytes()
        try:
            columns.append(pa.array([value]))
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"the model's {name} cannot be saved: {error}") from None
        fields.append(pa.field(name, columns[-1].type, metadata=note))
    sink, schema = pa.BufferOutputStream(), pa.schema(fields)
    with pa.ipc.new_stream(sink, schema) as writer:
        writer.write_table(pa.Table.from_arrays(columns, schema=schema))
    return np.frombuffer(sink.getvalue(), np.uint8)


def unbundle(data: Array) -> dict[str, Any]:
    try:
        table = pa.ipc.open_stream(data.tobytes()).read_all()
        table.validate(full=True)
        pairs = zip(table.schema, table.columns, strict=True)
        return {field.name: _restored(column[0].as_py(), field.metadata) for field, column in pairs}
    except (pa.ArrowException, IndexError, OSError) as error:
        raise ValueError(f"a bundle is malformed: {error}") from None


def _restored(value: Any, note: Mapping[bytes, bytes] | None) -> Any:
    if not note:
        return value
    code, shape = json.loads(note[b"numpy"])
    dtype = np.dtype(code)
    array = np.array(value, dtype) if dtype.hasobject else np.frombuffer(value, dtype).copy()
    return array[0] if shape is None else array.reshape(shape)
