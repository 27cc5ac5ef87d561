"""C-like structs with named fields, for compiled code whose state outlives a call.

Passing many arrays to a Numba function costs a microsecond each, and compiles slowly. A struct is
one address. Nothing here checks bounds or keeps memory alive.
"""

import operator
from functools import cache
from typing import Annotated, Any, ClassVar, Self, get_args, get_type_hints

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from gpugnok.arrays import Array, DType
from gpugnok.fallback.runtime.simd import typed_intrinsic

# The types of fields that point to numbers.
Bytes = Annotated[Any, np.uint8]
Indices = Annotated[Any, np.uint32]
Words = Annotated[Any, np.int64]
Doubles = Annotated[Any, np.float64]
Floats = Annotated[Any, np.float32]


class Struct:
    """A subclass declares its fields by annotations: `int`, `float`, one of the pointers above, or
    another struct, which stands for a pointer to it. Each takes eight bytes.

    Compiled code holds pointers to structs, of which `pointer[i]` is the ith of an array. Python
    fills them through NumPy records of `dtype`, in which a pointer is an address.
    """

    dtype: ClassVar[DType]

    def __init_subclass__(cls) -> None:
        struct: type = cls
        hints = _hints(struct).items()
        cls.dtype = np.dtype([(name, "f8" if hint is float else "i8") for name, hint in hints])

    def __getitem__(self, index: int) -> Self:
        raise NotImplementedError("only compiled code holds pointers to structs")

    @classmethod
    def caster(cls) -> Any:
        """A function for compiled code, which takes an address or a pointer as one to this."""
        return _caster(_StructPointer(cls))


def fill(record: Array, **fields: Any) -> None:
    """Set fields of a one-element array of records. An array stands for its address."""
    for name, value in fields.items():
        record[name] = address_of(value) if isinstance(value, np.ndarray) else value


def address_of(array: Array) -> int:
    return array.ctypes.data


@cache
def _hints(struct: type) -> dict[str, Any]:
    hints = get_type_hints(struct, include_extras=True)
    return {name: hint for name, hint in hints.items() if name != "dtype"}


class _StructPointer(types.Type):
    def __init__(self, struct: type) -> None:
        self.struct = struct
        super().__init__(name=f"{struct.__module__}.{struct.__name__}*")

    def field_type(self, name: str) -> Any:
        hint = _hints(self.struct)[name]
        if hint in (int, float):
            return types.int64 if hint is int else types.float64
        if isinstance(hint, type):
            return _StructPointer(hint)
        return types.CPointer(from_dtype(np.dtype(get_args(hint)[1])))

    def field(self, context: Any, builder: Any, pointer: Any, name: str) -> Any:
        word = builder.gep(pointer, [ir.IntType(64)(list(_hints(self.struct)).index(name))])
        return builder.bitcast(word, context.get_value_type(self.field_type(name)).as_pointer())


@register_model(_StructPointer)
class _Model(models.PrimitiveModel):  # type: ignore[misc,unused-ignore]
    def __init__(self, manager: Any, pointer: _StructPointer) -> None:
        super().__init__(manager, pointer, ir.IntType(64).as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc,unused-ignore]
    key = _StructPointer

    def generic_resolve(self, pointer: _StructPointer, name: str) -> Any:
        return pointer.field_type(name) if name in _hints(pointer.struct) else None


def _get(context: Any, builder: Any, kind: _StructPointer, pointer: Any, name: str) -> Any:
    return builder.load(kind.field(context, builder, pointer, name))


def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, values[1], given, kind.field_type(name))
    builder.store(value, kind.field(context, builder, values[0], name))


def _type_element(_: Any) -> Any:
    return lambda pointer, index: pointer if isinstance(pointer, _StructPointer) else None


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, given = signature.args
    index = context.cast(builder, values[1], given, types.int64)
    return builder.gep(values[0], [builder.mul(index, index.type(len(_hints(kind.struct))))])


lower_getattr_generic(_StructPointer)(_get)
lower_setattr_generic(_StructPointer)(_set)
type_callable(operator.getitem)(_type_element)
lower_builtin(operator.getitem, _StructPointer, types.Integer)(_element)


def _caster(target: Any) -> Any:
    def define(_: Any, source: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            convert = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
            return convert(values[0], context.get_value_type(target))

        return target(source), emit

    return typed_intrinsic(define)


#: Take an address, or any pointer, as a pointer to these numbers.
as_bytes, as_indices, as_words, as_unsigned, as_doubles, as_floats = (
    _caster(types.CPointer(kind))
    for kind in (types.uint8, types.uint32, types.int64, types.uint64, types.float64, types.float32)
)


@typed_intrinsic
def address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda c, builder, s, v: builder.ptrtoint(v[0], ir.IntType(64))


@typed_intrinsic
def copy_words(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy 64-bit words between places that do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _memory_call(builder, "llvm.memcpy", values[0], values[1], values[2])

    return types.void(target, source, types.int64), emit


@typed_intrinsic
def clear_words(_: Any, target: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _memory_call(builder, "llvm.memset", values[0], ir.IntType(8)(0), values[1])

    return types.void(target, types.int64), emit


def _memory_call(builder: Any, name: str, target: Any, source: Any, words: Any) -> None:
    raw, nbytes = ir.IntType(8).as_pointer(), builder.shl(words, words.type(3))
    copies = isinstance(source.type, ir.PointerType)
    function = builder.module.declare_intrinsic(name, [raw] * (1 + copies) + [nbytes.type])
    source = builder.bitcast(source, raw) if copies else source
    builder.call(function, [builder.bitcast(target, raw), source, nbytes, ir.IntType(1)(0)])
