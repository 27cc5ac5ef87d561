"""Gradient boosting: each round adds a tree for every output, fitted to the loss's gradient."""

from dataclasses import dataclass, field, replace

import numpy as np

from gpugnok.algos.early_stopping import EarlyStopping
from gpugnok.algos.tree import builder
from gpugnok.algos.tree.builder import EVERY_ROW, Bounds, BuiltTree, Plan, build_tree
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.ops.tree.ensemble import LEAF, AddTrees, Trees
from gpugnok.ops.tree.gradients import (
    DIGITS,
    GradientPairs,
    Kind,
    Losses,
    ResidualDigits,
    TreeLoss,
    TreeObjective,
)
from gpugnok.ops.tree.histograms import GRADIENTS, HESSIAN

# Where the loss is nearly flat, a Newton step is far too long. So a leaf needs this much hessian,
# for each unit of a row's mean weight, and a step in log-odds has a limit.
_MIN_HESSIAN = 1e-3
_LONGEST_LOG_ODDS = 30.0


@dataclass(frozen=True)
class BoostingSchedule:
    rounds: range
    learning_rate: float
    penalty: float
    #: Rounds to wait for a validation loss that is lower by `tol`. None never stops early.
    patience: int | None = None
    tol: float = 0.0
    #: Whether anybody reads the training loss of each round.
    curve: bool = True


@dataclass
class Boosted:
    #: The trees of each round that is kept, and its columns' gains.
    rounds: list[Trees] = field(default_factory=list)
    gains: list[Array] = field(default_factory=list)
    history: History = field(default_factory=History)
    validation: list[float] = field(default_factory=list)


def boost(
    rows: Partitions,
    plan: Plan,
    objective: TreeObjective,
    schedule: BoostingSchedule,
    earlier: Trees,
    validation: Partitions | None,
) -> Boosted:
    """Go on from the `earlier` trees. Early stopping uses `validation`, or held-out rows."""
    fit, outputs = Boosted(), len(objective.base)
    heaviest, weights = builder.max_row_weight(rows, objective), rows.placement.weights
    typical = 1.0
    if weights is not None:
        typical = float(weights.sum(dtype=float) / np.count_nonzero(weights))
    typical *= min(objective.class_weights[objective.class_weights > 0], default=1.0)

    # Other losses' passes also give the next round its units, or its normalisers.
    skip_loss = objective.kind == Kind.LOGISTIC and not schedule.curve and schedule.patience is None

    def add(trees: Trees, fresh: bool, from_nodes: bool = False) -> Losses:
        op = AddTrees(trees, rows.width, outputs, fresh, weighted_only=True)
        rows.map(replace(op, from_nodes=True) if from_nodes else op)
        if skip_loss and not fresh:
            return Losses(np.nan, np.nan, np.nan)
        losses = rows.reduce(TreeLoss(objective)).fetch()
        if validation is None:
            return losses
        validation.map(op)
        return losses._replace(held=validation.reduce(TreeLoss(objective)).fetch().trained)

    losses = add(earlier, fresh=True)
    if np.isnan(losses.trained) or (schedule.patience is not None and np.isnan(losses.held)):
        raise TooFewRows
    # Losses are compared in the objective's unit, as in the source's they may be out of range.
    tol = _rescaled(objective.kind, schedule.tol, objective.unit)
    stopping, kept = EarlyStopping(schedule.patience or 0, tol), 0
    turns = rows.iterations(len(schedule.rounds), fit.history)
    for done, (record, number) in enumerate(zip(turns, schedule.rounds, strict=False), 1):
        bounds, trees, gains = _bounds(objective.kind, heaviest, losses.peak), [], []
        unit = objective.unit if objective.kind == Kind.POISSON else 1.0
        penalty = schedule.penalty * unit
        least = _MIN_HESSIAN * typical * (objective.kind >= Kind.LOGISTIC)
        for output in range(outputs):
            built = build_tree(
                rows, plan, objective, bounds, number, output, penalty=penalty, min_hessian=least
            )
            values = _leaf_values(rows, built, objective, penalty) * schedule.learning_rate
            with np.errstate(over="ignore"):  # the next loss finds that, and raises
                trees.append(built.tree.with_values(values.astype(rows.dtype)[:, None]))
            gains.append(built.gains)
        fit.rounds.append(Trees.joined(trees))
        fit.gains.append(sum(gains[1:], gains[0]))
        losses = add(fit.rounds[-1], fresh=False, from_nodes=outputs == 1 and built.tree.from_nodes)

        if schedule.patience is None:
            kept, finished = done, done == len(schedule.rounds)
        else:
            fit.validation.append(_in_source_units(objective, losses.held))
            stopping.update(losses.held)
            kept, finished = stopping.best_iteration, stopping.should_stop
        record.done(loss=_in_source_units(objective, losses.trained), converged=finished)
    del fit.rounds[kept:], fit.gains[kept:]
    return fit


class TooFewRows(Exception):
    """Holding rows out left none to train on, or none to validate on."""


def _bounds(kind: Kind, heaviest: float, peak: float) -> Bounds:
    if kind >= Kind.LOGISTIC:
        return Bounds(heaviest, 1.0, 0.25)
    if kind == Kind.QUANTILE:
        return Bounds(heaviest, 1.0)
    return Bounds(heaviest, peak, peak if kind == Kind.POISSON else 1.0)


def _in_source_units(objective: TreeObjective, loss: float) -> float:
    return _rescaled(objective.kind, loss, 1 / objective.unit)


def _rescaled(kind: Kind, loss: float, factor: float) -> float:
    """A loss, had its residuals been so many times larger."""
    for _ in range({Kind.SQUARED: 2, Kind.QUANTILE: 1}.get(kind, 0)):
        loss *= factor
    return loss


def _leaf_values(
    rows: Partitions, built: BuiltTree, objective: TreeObjective, penalty: float
) -> Array:
    """What each leaf would add at a learning rate of one."""
    tree = built.tree
    if objective.kind == Kind.QUANTILE:
        return _quantiles(rows, objective, tree.nodes[:, LEAF].copy(), len(tree.sums))
    hessians = np.maximum(tree.sums[:, HESSIAN], 1) / built.hessian_scale + penalty
    steps = tree.sums[:, GRADIENTS] / built.gradient_scale / hessians
    if objective.kind == Kind.SQUARED:
        return steps / objective.unit
    if objective.kind == Kind.POISSON:  # upwards Newton overshoots, and the exact step is known
        return np.where(steps > 0, np.log1p(np.abs(steps)), steps)
    outputs = len(objective.base)
    # Every class steps at once, and only their differences count (Friedman, 2001).
    steps *= (outputs - 1) / outputs if outputs > 1 else 1
    return steps.clip(-_LONGEST_LOG_ODDS, _LONGEST_LOG_ODDS)


def _quantiles(rows: Partitions, objective: TreeObjective, leaves: Array, count: int) -> Array:
    """In each leaf, the least residual at or below which the quantile's share of weight lies."""
    prefixes, wanted, each = np.zeros(count, np.int64), None, np.arange(count)
    for shift in (24, 16, 8, 0):
        weights = rows.reduce(ResidualDigits(objective, leaves, prefixes, shift)).fetch()
        below = weights.cumsum(axis=1)
        if wanted is None:
            filled = below[:, -1] > 0
            totals = below[:, -1]
            wanted = np.minimum(np.ceil(totals * objective.quantile).astype(int), totals)
        digits = np.argmax(below >= wanted[:, None], axis=1)
        wanted = wanted - (below - weights)[each, digits]
        prefixes = prefixes * DIGITS + digits
    bits = (prefixes ^ np.where(prefixes >> 31, 0x80000000, 0xFFFFFFFF)) * filled
    return bits.astype(np.uint32).view(np.float32).astype(np.float64) / objective.unit


def centred_on_quantile(rows: Partitions, objective: TreeObjective) -> TreeObjective:
    """The objective with its base moved to the targets' quantile."""
    rows.map(AddTrees(Trees.none(), rows.width, 1, fresh=True))
    units = builder.scales(rows, Bounds(builder.max_row_weight(rows, objective), 1.0))
    rows.map(GradientPairs(objective, 0, *units, EVERY_ROW, 0))
    found = _quantiles(rows, objective, np.zeros(1, np.int32), 1)
    return replace(objective, base=objective.base + found)
