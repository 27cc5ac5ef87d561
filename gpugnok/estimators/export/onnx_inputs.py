"""A graph's inputs, and the model's encoding of them."""

from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.binding import Binding
from gpugnok.data.encoding.schema import Category, Encoding
from gpugnok.errors import InputError
from gpugnok.estimators.export.onnx_graph import ML, ROWS, Graph

_MICROSECONDS_A_DAY = 86_400_000_000
_INT64 = np.iinfo(np.int64)
# From here on, float64 does not tell neighbouring integers apart.
_INEXACT_INTEGERS = 2**53
_NUMBER = "A number. NaN is missing."
_LEVEL = "A category. Any value that training did not see is missing. Times count days."
_TIME = "Microseconds since 1970-01-01 UTC, or of a duration. The least int64 is missing."


class Inputs:
    """A vector for each named column, or else one matrix."""

    def __init__(self, graph: Graph, binding: Binding) -> None:
        self._graph, self._names, self._matrix = graph, binding.names or (), ""
        encoding = binding.encoding or Encoding.identity(binding.width, np.dtype(np.float64))
        self._encoding, self.categories = encoding, {c.column: c for c in encoding.categories}
        #: The source columns that are not categories.
        self.numeric = np.setdiff1d(np.arange(binding.width), list(self.categories))
        self._types: list[Any] = [np.float64] * binding.width
        for column, category in self.categories.items():
            title = repr(self._names[column]) if self._names else column
            self._types[column] = _level_type(category, f"column {title}")

        for column, name in enumerate(self._names):
            if column in encoding.times:
                graph.input(name, np.int64, [ROWS], _TIME)
            else:
                meaning = _LEVEL if column in self.categories else _NUMBER
                graph.input(name, self._types[column], [ROWS], meaning)
        if not self._names:
            if len(set(self._types)) > 1:
                raise InputError(
                    "an ONNX matrix has one type, but this model's columns mix float64 with text "
                    "or with very large integers; fit it on a frame with named columns"
                )
            self._matrix = graph.input("X", self._types[0], [ROWS, binding.width], "The rows.")

    def numbers(self) -> str:
        """A matrix of the `numeric` columns, filled and scaled, and rounded as the model's are."""
        graph, encoding = self._graph, self._encoding
        if self._names:
            found = graph.side_by_side([graph.as_column(self._vector(c)) for c in self.numeric])
        elif self.categories:
            found = graph.op("Gather", self._matrix, self.numeric, axis=1)
        else:
            found = self._matrix
        fill, shift, factor = encoding.rules[self._places(self.numeric)].T
        if not np.isnan(fill).all():
            found = graph.op("Where", graph.op("IsNaN", found), fill, found)
        if shift.any() or np.any(factor != 1):
            found = graph.op("Mul", graph.op("Sub", found, shift), factor)
        return graph.rounded(found, encoding.dtype)

    def codes(self, column: int) -> str:
        """A vector of each row's code, or of -1 where its level is missing or unseen."""
        levels, dtype = self.categories[column].levels, self._types[column]
        keys = np.array(levels or [""], dtype)
        listed = {object: "keys_strings", np.int64: "keys_int64s", np.float64: "keys_tensor"}[dtype]
        return self._graph.op(
            "LabelEncoder",
            self._vector(column),
            domain=ML,
            values_int64s=list(range(len(levels))) or [-1],
            default_int64=-1,
            **{listed: keys if dtype is np.float64 else keys.tolist()},
        )

    def encoded(self) -> str:
        """The matrix of the model's own columns, with indicators for categories."""
        graph, blocks, places = self._graph, [], [self._places(self.numeric)]
        if len(self.numeric):
            blocks.append(graph.refusing(self.numbers(), nan=True))
        firsts = self._places(list(self.categories))
        for category, first in zip(self.categories.values(), firsts, strict=True):
            places.append(first + np.arange(category.indicators))
            codes = graph.as_column(self.codes(category.column))
            indicated = np.arange(len(category.levels))[-category.indicators :]
            ones = graph.cast(graph.op("Equal", codes, indicated), np.float64)
            shares = self._encoding.rules[places[-1], 0].astype(self._encoding.dtype)
            missing = graph.op("Less", codes, np.array(0))
            blocks.append(graph.op("Where", missing, shares.astype(np.float64), ones))
        rows = graph.side_by_side(blocks)
        if len(blocks) > 1:
            rows = graph.op("Gather", rows, np.argsort(np.concatenate(places)), axis=1)
        return rows

    def offsets(self, column: str | None) -> str:
        """A matrix of one column. The offsets' own column may also be a feature."""
        graph = self._graph
        if column in self._names:
            if self._types[self._names.index(column)] is not np.float64:
                raise InputError(f"column {column!r} cannot be one ONNX input of two types")
            name = column
        else:
            name = column or graph.unused_name("offset")
            graph.input(name, np.float64, [ROWS], "Added to the raw score.")
        return graph.refusing(graph.as_column(name), nan=True)

    def _places(self, columns: Any) -> Array:
        """Where each of these source columns begins among the model's."""
        return np.searchsorted([source for source, _ in self._encoding.columns], columns)

    def _vector(self, column: int) -> str:
        if not self._names:
            return self._graph.op("Gather", self._matrix, np.array(column), axis=1)
        name = self._names[column]
        return self._days(name) if column in self._encoding.times else name

    def _days(self, ticks: str) -> str:
        """By the same steps as a frame's times, and so with the same bits."""
        graph, a_day = self._graph, np.array(_MICROSECONDS_A_DAY)
        whole = graph.op("Div", ticks, a_day)
        rest = graph.cast(graph.op("Sub", ticks, graph.op("Mul", whole, a_day)), np.float64)
        part = graph.op("Div", rest, a_day.astype(np.float64))
        days = graph.op("Add", graph.cast(whole, np.float64), part)
        missing = graph.op("Equal", ticks, np.array(_INT64.min))
        return graph.op("Where", missing, np.array(np.nan), days)


def _level_type(category: Category, title: str) -> Any:
    levels = category.levels
    if not levels or isinstance(levels[0], str):
        return object
    largest = max((abs(level) for level in levels if isinstance(level, int)), default=0)
    if _INT64.max + 1 in levels or largest > _INT64.max + 1:
        raise InputError(
            f"{title} has the level {largest}, which is beyond ONNX's int64; convert it to text"
        )
    return np.int64 if largest >= _INEXACT_INTEGERS else np.float64
