"""Networks too large for shared memory: each layer is a cuBLAS product on a slice of rows.

All slices of an op have one shape, padded with zero rows, so cuBLAS picks one algorithm and a
slice's result does not depend on the device that has it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import pairwise

from gpugnok.arrays import DType, round_up
from gpugnok.kernels.runtime.device import Buffer, Matrices
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.stream import Argument, Stream
from gpugnok.ops.mlp.network import Network

Call = Callable[..., None]

_SLICE_BYTES, _MOST_SLICE_ROWS = 128 << 20, 1 << 16


@cache
def plain_kernel(name: str, dtype: DType) -> Kernel:
    """One that serves every shape."""
    return specialise(name, dtype)


def most_rows(network: Network, dtype: DType) -> int:
    return min(max(_SLICE_BYTES // (sum(network.sizes) * dtype.itemsize), 1), _MOST_SLICE_ROWS)


class WideLayers:
    """Room for one slice in every layer. All but the last have a 1 after each row's values."""

    def __init__(self, stream: Stream, network: Network, parameters: Buffer, rows: int) -> None:
        self._stream, self._network, self._dtype = stream, network, parameters.dtype
        self._matrices = self._split(parameters)
        *inner, outputs = network.sizes
        shapes = [*((size + 1, round_up(size + 1, 4)) for size in inner), (outputs, outputs)]
        self.layers = [
            Matrices(stream.scratch(rows * pitch, self._dtype), (rows, length), pitch, 0)
            for length, pitch in shapes
        ]
        #: Each layer without its ones.
        self._units = [
            replace(layer, shape=(rows, size))
            for layer, size in zip(self.layers, network.sizes, strict=True)
        ]

    def prepare(self, name: str, work: int, *arguments: Argument, varying: int = 0) -> Call:
        kernel = plain_kernel(name, self._dtype)
        blocks = self._stream.grid(kernel, work, kernel.threads)
        return self._stream.prepare(kernel, blocks, *arguments, varying=varying)

    def forward(self) -> list[Call]:
        calls: list[Call] = []
        for at, matrix in enumerate(self._matrices):
            calls += [self._activate(at, None)] if at else []
            calls.append(self._stream.prepare_product(self._units[at + 1], self.layers[at], matrix))
        return calls

    def backward(self, gradient: Buffer) -> list[Call]:
        """From the residuals in the last layer. Each layer's take the place of its values."""
        calls: list[Call] = []
        size = max((layer.buffer.size for layer in self.layers[1:-1]), default=0)
        sums = self._stream.scratch(size, self._dtype)
        product = self._stream.prepare_product
        for at, own in reversed(list(enumerate(self._split(gradient)))):
            above = self._units[at + 1]
            calls.append(product(own, replace(self.layers[at], transposed=True), above))
            if at:
                inputs, outputs = self._network.sizes[at : at + 2]
                matrix = replace(self._matrices[at], shape=(inputs, outputs))
                out = replace(self._units[at], buffer=sums)
                calls.append(product(out, above, replace(matrix, transposed=True)))
                calls.append(self._activate(at, sums))
        return calls

    def _activate(self, at: int, sums: Buffer | None) -> Call:
        layer, network = self.layers[at], self._network
        shape = layer.buffer.size, network.sizes[at], layer.pitch, network.activation_number
        return self.prepare("mlp_activate", layer.buffer.size, layer.buffer, sums, *shape)

    def _split(self, vector: Buffer) -> list[Matrices]:
        ranges = zip(pairwise(self._network.offsets), pairwise(self._network.sizes), strict=True)
        return [Matrices(vector.part(*span), (a + 1, b), b, 0) for span, (a, b) in ranges]
