"""Checking a launch's arguments against the kernel's declaration, and packing them.

CUDA checks nothing: it copies as many bytes as each parameter has from wherever it is pointed.
"""

import struct
from collections.abc import Sequence
from functools import cache

import numpy as np

from gpugnok.kernels.runtime.device import ARGUMENT_BYTES, Buffer, Device
from gpugnok.kernels.runtime.kernel import Kernel, Parameter

Argument = Buffer | int | float | None

_WHOLE = (int, np.integer)


class Signature:
    """Consecutive parameters of a kernel."""

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self._name, self.parameters = name, parameters
        #: For each: the type of a pointer's elements, or else the classes that a number may have.
        self._rules = [
            (p.dtype, ()) if p.pointer else (None, float if p.dtype.kind == "f" else _WHOLE)
            for p in parameters
        ]
        self._pack = struct.Struct("".join(map(_format, parameters))).pack

    def pack(self, arguments: Sequence[Argument], device: Device, touches: list[Buffer]) -> bytes:
        """The arguments as `Queue.launch` takes them. The buffers among them join `touches`."""
        if len(arguments) != len(self._rules):
            raise TypeError(f"{self._name} takes {len(self._rules)} arguments: {len(arguments)}")
        values: list[object] = []
        for value, (elements, classes) in zip(arguments, self._rules):  # noqa: B905
            if elements is None:
                if not isinstance(value, classes):
                    raise self._refusal(len(values), value)
                values.append(value)
            elif value is None:
                values.append(0)
            elif (
                type(value) is Buffer
                and (value.dtype is elements or value.dtype == elements)
                and value.device is device
            ):
                values.append(value.address)
                touches.append(value)
            else:
                raise self._refusal(len(values), value)
        try:
            return self._pack(*values)
        except struct.error as error:
            raise OverflowError(f"{self._name}: {error}, in {values}") from None

    def _refusal(self, at: int, value: object) -> Exception:
        parameter = self.parameters[at]
        if parameter.pointer and isinstance(value, Buffer) and value.dtype == parameter.dtype:
            return ValueError(f"{self._name}: {parameter.name} is on {value.device.name}")
        expected = f"a buffer of {parameter.dtype}" if parameter.pointer else parameter.dtype
        return TypeError(f"{self._name}: {parameter.name} must be {expected}, not {value!r}")


@cache
def signature(kernel: Kernel, start: int = 0, stop: int | None = None) -> Signature:
    return Signature(kernel.name, kernel.parameters[start:stop])


def _format(parameter: Parameter) -> str:
    """In the native mode, where NumPy's letters are `struct`'s and floats round as C's do."""
    dtype = np.dtype(np.uint64) if parameter.pointer else parameter.dtype
    return dtype.char + "x" * (ARGUMENT_BYTES - dtype.itemsize)
