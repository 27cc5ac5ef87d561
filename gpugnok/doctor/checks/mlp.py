"""An epoch of a network, its forward pass and its loss: fused, and through cuBLAS."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpugnok.algos.mlp.training import random_start
from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.config import config_context
from gpugnok.doctor.parity import Shape, Verdict, difference, place, sample
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.base import Known
from gpugnok.ops.mlp.batching import MiniBatches, ValidationSplit
from gpugnok.ops.mlp.network import (
    Adam,
    Epoch,
    Forward,
    MeanLoss,
    Network,
    NetworkLoss,
    first_state,
)

_STEPS = 3

# With ε at 1 a step is nearly the gradient itself, so a wrong one shows and rounding stays small.
_ADAM = Adam(0.1, 0.5, 0.5, 1.0)

# A round's sums are good to 2⁻³⁶ at these rows' scale, which is coarser than float64.
_TOLERANCES = {"float32": 1e-4, "float64": 1e-9}


def compare(
    device: str, shape: Shape, hidden: tuple[int, ...], activation: str
) -> Iterator[Verdict]:
    """`shape.k` counts the classes; with none, the one target is a number."""
    network = Network((shape.width, *hidden, shape.k if shape.k > 2 else 1), activation)
    found, expected = (_run(on, shape, network) for on in (device, "cpu"))
    for name, cpu_kernel in expected.items():
        problem = difference(found[name], cpu_kernel, _TOLERANCES[shape.dtype])
        yield f"{name} ({shape.dtype}, {'-'.join(map(str, network.sizes))})", problem


def _run(device: str, shape: Shape, network: Network) -> dict[str, Array | float]:
    values, weights = sample(shape)
    start = (random_start(network, 0) / 4).astype(shape.dtype)
    loss = NetworkLoss(shape.k, np.linspace(0.5, 1, shape.k or 2))
    holdout, forward = ValidationSplit(shape.rows, 7, shape.rows // 5), Forward(network, start)
    with (
        config_context(on_fault="raise"),
        Partitions(place(values, weights, shape.k, device)) as rows,
    ):
        # A partition a block suits any number of devices, and gives the CPU the same batches.
        cuts = (*range(0, shape.rows, BLOCK_ROWS), shape.rows)
        batches = MiniBatches(cuts, _STEPS, values[0].nbytes, 1, holdout)
        epoch = Epoch(network, values.dtype, loss, batches, _ADAM, 0, shape.rows / _STEPS, 0.1, 16)
        trained = rows.chain(epoch, rows.apply(Known(first_state(start)))).fetch()
        rows.reduce(forward).fetch()
        return {
            "Epoch": trained.parameters - start,
            "Epoch's loss": trained.loss,
            "MeanLoss": rows.reduce(MeanLoss(forward.output, loss, holdout)).fetch(),
            "Forward": rows.fetch(forward.output),
        }


CHECKS = [
    partial(compare, shape=Shape(1100, 32, 2, "float32", False), hidden=(12, 9), activation="relu"),
    partial(compare, shape=Shape(1100, 19, 5, "float64", True), hidden=(400,), activation="tanh"),
]
