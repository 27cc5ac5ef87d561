"""Multi-layer perceptrons: an epoch of Adam, the forward pass, and the loss."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType, ceil_div, power_of_two
from gpugnok.fixedpoint import EXACT_DIGITS, check_overflow, decode_exact
from gpugnok.ops.base import OnRowBuffers, Reduction, Rounds, RowBuffer
from gpugnok.ops.common.scores import ScoringPass
from gpugnok.ops.mlp.batching import MiniBatches, ValidationSplit

#: The kernels identify an activation by its index here.
ACTIVATIONS = ("relu", "tanh", "logistic", "identity")

#: A state begins with the overflow count, then the epoch's loss and weight as float64.
HEADER_CELLS = 8

#: The most float sums that one partition's share of a step is split into.
MOST_SLICES = 256

# A gradient of 1 on rows of size 1 is 2 to this power in its high cell.
_UNIT_BITS = 14


@dataclass(frozen=True)
class Network:
    """The parameters are one vector: for each layer a row for each input, then one of biases."""

    #: The features, each hidden layer's units, and the outputs.
    sizes: tuple[int, ...]
    activation: str

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each layer's parameters begin, and then their number."""
        return (0, *accumulate((a + 1) * b for a, b in pairwise(self.sizes)))

    @property
    def size(self) -> int:
        return self.offsets[-1]

    @property
    def activation_number(self) -> int:
        return ACTIVATIONS.index(self.activation)

    def layers(self, parameters: Array) -> list[Array]:
        """A view of each layer's matrix."""
        ranges = zip(pairwise(self.offsets), self.sizes[1:], strict=True)
        return [parameters[a:b].reshape(-1, outputs) for (a, b), outputs in ranges]


@dataclass(frozen=True, eq=False)
class NetworkLoss:
    """Log loss, where two classes have one output. With no classes, half the squared error."""

    classes: int
    #: Each class's weight; or each target's shift, and then each one's factor.
    terms: Array


class Adam(NamedTuple):
    learning_rate: float
    beta_1: float
    beta_2: float
    epsilon: float

    def rate(self, done: int) -> float:
        """The bias-corrected learning rate of the step after `done` others."""
        first, second = (1 - beta ** (done + 1) for beta in (self.beta_1, self.beta_2))
        return self.learning_rate * math.sqrt(second) / first


class EpochResult(NamedTuple):
    parameters: Array
    #: The weighted mean over the epoch's steps, without the penalty.
    loss: float
    #: Adam's two, end to end.
    moments: Array


def first_state(parameters: Array, moments: Array | None = None) -> Array:
    """The header, the parameters, and Adam's two moments of each."""
    state = np.zeros(HEADER_CELLS + ceil_div(3 * parameters.nbytes, 8), np.uint64)
    values = parameters if moments is None else np.concatenate([parameters, moments])
    state[HEADER_CELLS:].view(parameters.dtype)[: len(values)] = values
    return state


@dataclass(frozen=True, eq=False)
class Epoch(Rounds[EpochResult]):
    """One epoch of Adam from the given state, with one round of merging for each step.

    A partition's share of a step is cut into slices by its size alone. Floats add inside a slice.
    A round's accumulators are the overflow count, then scaled sums of the gradient, the loss and
    the weight. So the result depends on the partitions, but not on which devices hold them.
    """

    network: Network
    dtype: DType
    loss: NetworkLoss
    batches: MiniBatches
    adam: Adam
    steps_done: int
    #: The mean weight of a batch, by which its sums are divided.
    batch_weight: float
    alpha: float
    #: The largest absolute feature value. Gradients grow with it, so it sets their scale.
    max_feature: float

    @property
    def n_accumulators(self) -> int:
        return HEADER_CELLS + ceil_div(3 * self.network.size * self.dtype.itemsize, 8)

    @property
    def round_cells(self) -> int:
        return 1 + 2 * (self.network.size + 2)

    @property
    def factor(self) -> float:
        return 2.0 ** (_UNIT_BITS - min(math.frexp(max(self.max_feature, 1))[1], 32))

    @property
    def limit(self) -> float:
        """The bound on a slice's scaled sum, under which no total wraps and rounding is exact."""
        return min(2.0**50, 2.0**62 / power_of_two(MOST_SLICES * len(self.batches.cuts)))

    def decode(self, accumulators: Array) -> EpochResult:
        check_overflow(accumulators)
        loss, weight = accumulators[1:3].view(np.float64).tolist()
        values, size = accumulators[HEADER_CELLS:].view(self.dtype), self.network.size
        mean = loss / weight if weight else math.nan
        return EpochResult(values[:size].copy(), mean, values[size : 3 * size])


@dataclass(frozen=True, eq=False)
class Forward(ScoringPass):
    """Every row's outputs. An input that is not finite also counts as an overflow."""

    network: Network
    #: In the rows' type.
    parameters: Array
    flat: bool = False
    #: If it holds any rows out, only those need outputs, and the others' may be left unset.
    needed: ValidationSplit | None = None

    @property
    def outputs(self) -> int:
        return self.network.sizes[-1]


@dataclass(frozen=True, eq=False)
class MeanLoss(OnRowBuffers, Reduction[float]):
    """The mean loss of the held-out rows, or of all if none are. NaN if they have no weight.

    Accumulators: the overflow count, then the loss and the weight as exact sums.
    """

    scores: RowBuffer
    loss: NetworkLoss
    holdout: ValidationSplit

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (self.scores,)

    @property
    def n_accumulators(self) -> int:
        return 1 + 2 * EXACT_DIGITS

    def decode(self, accumulators: Array) -> float:
        check_overflow(accumulators)
        loss, weight = map(decode_exact, accumulators[1:].reshape(2, -1))
        return loss / weight if weight else math.nan
