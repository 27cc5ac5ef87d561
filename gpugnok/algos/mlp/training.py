"""Training a multi-layer perceptron by Adam on mini-batches."""

import math
from dataclasses import dataclass

import numpy as np

from gpugnok.algos.early_stopping import EarlyStopping
from gpugnok.arrays import Array, ceil_div
from gpugnok.data.statistics import Statistics
from gpugnok.draws import derive_key, host_generator
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.errors import InputError
from gpugnok.fixedpoint import AccumulatorOverflow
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

# A fit has diverged once its loss is this many times what any random start could give.
_DIVERGENCE = 1e3


@dataclass(frozen=True)
class EpochSchedule:
    adam: Adam
    alpha: float
    batch_size: int
    shuffle: bool
    max_iter: int
    tol: float
    patience: int
    seed: int


@dataclass(frozen=True)
class NetworkProblem:
    network: Network
    loss: NetworkLoss
    columns: Statistics
    #: The total weight of the rows, class weights included.
    weight: float


@dataclass(frozen=True)
class Validation:
    """Separate validation rows, or the training rows with some held out."""

    rows: Partitions
    holdout: ValidationSplit


@dataclass(frozen=True)
class AdamState:
    #: None before the first step.
    moments: Array | None = None
    steps: int = 0


@dataclass(frozen=True)
class NetworkFit:
    parameters: Array
    history: History
    validation_losses: list[float]
    #: The epochs that `parameters` have had in this fit.
    best_iteration: int
    #: After the last epoch.
    adam: AdamState


def hold_out(rows: Partitions, fraction: float, seed: int) -> Validation:
    count = round(fraction * rows.count)
    if not 0 < count < rows.count:
        raise InputError(
            f"validation_fraction={fraction:g} of {rows.count:,} rows holds out {count:,} and "
            f"leaves {rows.count - count:,}; both must be at least 1"
        )
    return Validation(rows, ValidationSplit(rows.count, derive_key(seed, "holdout") >> 1, count))


def random_start(network: Network, seed: int) -> Array:
    """Uniform within the bound of Glorot and Bengio, with scikit-learn's constants."""
    parameters = host_generator(seed, "start").uniform(-1, 1, network.size)
    for layer in network.layers(parameters):
        layer *= math.sqrt((2 if network.activation == "logistic" else 6) / (sum(layer.shape) - 1))
    return parameters


def train(
    rows: Partitions,
    problem: NetworkProblem,
    schedule: EpochSchedule,
    validation: Validation | None,
    start: Array | None = None,
    epochs_done: int = 0,
    adam: AdamState | None = None,
) -> NetworkFit:
    adam = adam or AdamState()
    network, columns = problem.network, problem.columns
    holdout = validation.holdout if validation else ValidationSplit()
    steps = ceil_div(rows.count - holdout.held, schedule.batch_size)
    batch_weight = problem.weight * (1 - holdout.held / rows.count) / steps
    max_feature = float(np.maximum(columns.high, -columns.low).max())
    ceiling = _loss_ceiling(problem)
    start = random_start(network, schedule.seed) if start is None else start

    state = rows.apply(Known(first_state(start.astype(rows.dtype), adam.moments)))
    history, scores, kept = History(), list[float](), (start, 0)
    stopping = EarlyStopping(schedule.patience, schedule.tol)
    for epoch, _ in enumerate(rows.iterations(schedule.max_iter, history)):
        key = derive_key(schedule.seed, "order", epochs_done + epoch) if schedule.shuffle else None
        row_bytes = rows.width * rows.dtype.itemsize
        batches = MiniBatches(rows.cuts, steps, row_bytes, key, holdout, rows.sparse)
        op = Epoch(
            network, rows.dtype, problem.loss, batches, schedule.adam, steps_done=adam.steps,
            batch_weight=batch_weight, alpha=schedule.alpha, max_feature=max_feature,
        )  # fmt: skip
        next_state = rows.chain(op, state)
        try:
            parameters, loss, moments = rows.checkpoint(next_state)
            if loss > ceiling and epochs_done:  # a warm start may begin far from its new rows
                at_start = _mean_loss(rows, problem, start, ValidationSplit())
                ceiling = max(ceiling, _DIVERGENCE * at_start)
        except AccumulatorOverflow:
            raise _divergence(schedule, epoch) from None
        if loss > ceiling or not np.isfinite(parameters).all():
            raise _divergence(schedule, epoch)
        if math.isnan(loss):
            raise InputError("every row of positive weight was held out for validation")
        state = next_state  # type: ignore[assignment]
        adam = AdamState(moments, adam.steps + steps)

        penalty = schedule.alpha * _squares(network, parameters) / (2 * batch_weight)
        loss = _per_target(problem, loss) + penalty
        score = _validate(validation, problem, parameters) if validation else loss
        scores.append(score)
        if stopping.update(score) or not validation:
            kept = parameters, epoch + 1
        history.done(loss=loss, converged=stopping.should_stop)
    return NetworkFit(kept[0], history, scores if validation else [], kept[1], adam)


def _validate(validation: Validation, problem: NetworkProblem, parameters: Array) -> float:
    rows = validation.rows
    try:
        loss = _mean_loss(rows, problem, parameters, validation.holdout)
    except AccumulatorOverflow:
        raise InputError(f"the validation rows have values too large for {rows.dtype}") from None
    if math.isnan(loss):
        raise InputError("no validation row has any weight; give more of them")
    return _per_target(problem, loss)


def _mean_loss(
    rows: Partitions, problem: NetworkProblem, parameters: Array, holdout: ValidationSplit
) -> float:
    forward = Forward(problem.network, parameters.astype(rows.dtype), needed=holdout)
    rows.reduce(forward)  # not fetched: an output that matters and is not finite spoils the loss
    return rows.reduce(MeanLoss(forward.output, problem.loss, holdout)).fetch()


def _per_target(problem: NetworkProblem, loss: float) -> float:
    return loss if problem.loss.classes else loss / problem.network.sizes[-1]


def _squares(network: Network, parameters: Array) -> float:
    return sum(float(np.square(a[:-1], dtype=np.float64).sum()) for a in network.layers(parameters))


def _loss_ceiling(problem: NetworkProblem) -> float:
    """A random start gives outputs about as large as a row is long, at most."""
    length = math.hypot(1, *problem.columns.mean, *problem.columns.deviation)
    growth = 1 if problem.loss.classes else length * problem.network.sizes[-1]
    return _DIVERGENCE * length * growth


def _divergence(schedule: EpochSchedule, epoch: int) -> InputError:
    return InputError(
        f"the network diverged in epoch {epoch + 1}: lower the learning rate "
        f"(learning_rate_init={schedule.adam.learning_rate:g}), or standardise the features"
    )
