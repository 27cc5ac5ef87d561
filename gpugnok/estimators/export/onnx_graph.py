"""Building an ONNX graph from NumPy arrays, under names that cannot clash with users' columns."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpugnok import __version__
from gpugnok.arrays import Array, ceil_div
from gpugnok.errors import InputError

ML = "ai.onnx.ml"
# Version 5 is the first whose trees test sets of categories and give float64.
_OPSETS = (helper.make_opsetid("", 21), helper.make_opsetid(ML, 5))
# A protocol buffer holds under 2 GiB. The rest is left for the nodes and their names.
_MOST_BYTES = (2 << 30) - (32 << 20)
#: The axis of rows, in a shape.
ROWS = "rows"

#: The name of a value in the graph, or a constant.
Value = str | Array


def element_type(dtype: Any) -> int:
    """Text is of type `object`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, reserved: Iterable[str]) -> None:
        """No value gets one of the `reserved` names, which are for inputs."""
        self._model = helper.make_model(
            onnx.GraphProto(),
            opset_imports=_OPSETS,
            ir_version=helper.find_min_ir_version_for(_OPSETS),
            producer_name="gpugnok",
            producer_version=__version__,
        )
        self._nodes, self._taken = self._model.graph.node, set(reserved)
        self._numbers, self._bytes = count(), 0

    def finish(self, name: str) -> onnx.ModelProto:
        self._model.graph.name = name
        return self._model

    def unused_name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def input(self, name: str, dtype: Any, shape: Sequence[int | str], meaning: str) -> str:
        if not name:
            raise InputError("an ONNX input needs a name, but a column's name is empty; rename it")
        info = helper.make_tensor_value_info(name, element_type(dtype), shape, meaning)
        self._model.graph.input.append(info)
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int | str]) -> None:
        name = self.unused_name(name)
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        info = helper.make_tensor_value_info(name, element_type(dtype), shape)
        self._model.graph.output.append(info)

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node of one output. An array as an attribute is a tensor, unless it is of int64."""
        result = self._fresh(kind)
        node = self._nodes.add(op_type=kind, input=[*map(self._named, inputs)], output=[result])
        node.name, node.domain = attributes.pop("name", result), attributes.pop("domain", "")
        for name, value in attributes.items():
            if isinstance(value, np.ndarray) and value.dtype == np.int64:
                self._count(len(value) * (1 + ceil_div(int(value.max()).bit_length() or 1, 7)))
                # The helper would inspect every element, and a forest has millions.
                listed = node.attribute.add(name=name, type=onnx.AttributeProto.INTS)
                listed.ints.extend(value.tolist())
            else:
                given = self._tensor(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(name, given))
        return result

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=element_type(dtype))

    def rounded(self, value: str, dtype: Any) -> str:
        """Still of type float64."""
        return value if dtype == np.float64 else self.cast(self.cast(value, dtype), np.float64)

    def as_column(self, vector: str) -> str:
        return self.op("Unsqueeze", vector, np.array([1]))

    def side_by_side(self, blocks: Sequence[str]) -> str:
        return blocks[0] if len(blocks) == 1 else self.op("Concat", *blocks, axis=1)

    def scan(
        self, items: Value, types: Sequence[Any], step: Callable[..., str], state: str | None = None
    ) -> str:
        """Loop over the first axis of `items`, so that only one item's work is in memory.

        It stacks the results of `step(item)`; or, given a state, folds `step(state, item)`.
        `types` are those of the arguments, and the result has that of the first.
        """
        names, body, outer = [self._fresh("step") for _ in types], onnx.GraphProto(), self._nodes
        self._nodes = body.node
        result = step(*names)
        self._nodes, body.name = outer, self._fresh("body")
        for name, own in zip(names, types, strict=True):
            body.input.append(helper.make_tensor_value_info(name, element_type(own), None))
        body.output.append(helper.make_tensor_value_info(result, element_type(types[0]), None))
        inputs = [items] if state is None else [state, items]
        return self.op("Scan", *inputs, body=body, num_scan_inputs=1)

    def refusing(self, matrix: str, *, nan: bool) -> str:
        """The same matrix, but the run fails at an infinity, or at a NaN, as `predict` does.

        ONNX has no assertion, so a count of bad cells indexes a table whose only entry is 0.
        """
        bad = self.op("IsInf", matrix)
        bad = self.op("Or", bad, self.op("IsNaN", matrix)) if nan else bad
        counts = self.op("ReduceSum", self.cast(bad, np.int32), np.array([1]))
        name = self.unused_name("a value is missing or infinite" if nan else "a value is infinite")
        return self.op("Add", matrix, self.op("Gather", np.zeros(1), counts, name=name))

    def _fresh(self, kind: str) -> str:
        return self.unused_name(f"{kind}_{next(self._numbers)}")

    def _named(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        tensor = self._tensor(value)
        tensor.name = self._fresh("constant")
        self._model.graph.initializer.append(tensor)
        return tensor.name

    def _tensor(self, values: Array) -> onnx.TensorProto:
        self._count(values.nbytes)
        return numpy_helper.from_array(values)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            raise InputError(
                "the model is too large for an ONNX file, which holds 2 GiB; fit a smaller one, "
                "or export trees with to_treelite"
            )
