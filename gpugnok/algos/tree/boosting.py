"""Gradient boosting: each round adds a tree for every output, fitted to the loss's gradient."""

import copy
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gpugnok.algos.early_stopping import EarlyStopping
from gpugnok.algos.tree import leaves
from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import EVERY_ROW, Grower
from gpugnok.algos.tree.losses import LOSSES, Loss
from gpugnok.algos.tree.monotone import clip_leaves
from gpugnok.algos.tree.quantization import Quantizer, peak_and_bulk
from gpugnok.algos.tree.validation import metric_of_sums
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.tree.ensemble import AddTrees, Trees
from gpugnok.ops.tree.gradients import (
    ComputeGradients,
    Evaluation,
    Quantization,
    ScoreUpdate,
    TreeObjective,
)
from gpugnok.ops.tree.growth import COUNT, GRADIENT, HESSIAN, GrownTrees, node_dtype

# Ordering levels of pure noise by their own means finds a gain of 2/π dispersions for each, on
# average. A tree takes the luckiest of many such orderings, so a level costs a little more.
_LEVEL_COST = 0.8
# A cluster's workers run up to this many rounds for one call from the client.
_MOST_ROUNDS_A_CALL = 16


@dataclass(frozen=True)
class BoostingSchedule:
    rounds: range
    learning_rate: float
    l2_regularization: float
    #: Rounds to wait for a validation loss that is lower by `tol`. None never stops early.
    patience: int | None = None
    tol: float = 0.0
    #: The name of a score to watch in place of the loss.
    metric: str | None = None


@dataclass
class Boosted:
    #: The trees of the rounds that are kept, and each feature's gain in them.
    trees: Trees
    gains: Array
    history: History
    validation: list[float] = field(default_factory=list)
    #: The schedule's metric after each round, if it has one.
    scores: list[float] = field(default_factory=list)


class TooFewRows(Exception):
    """Holding rows out left none to train on, or none to validate on."""


class _Round(NamedTuple):
    """A round that has been started: the pass before it, and its trees."""

    units: Quantization
    seeds: Array
    evaluation: Evaluation
    trees: GrownTrees


class _Finished(NamedTuple):
    """A round whose leaves have their values, and the pass after it."""

    update: ScoreUpdate
    units: Quantization
    evaluation: Evaluation


def _start_scores(
    rows: Partitions, binning: Binning, objective: TreeObjective, earlier: Trees
) -> Evaluation:
    """Give the rows the sums of the `earlier` trees. For those, they must have their plain bins.

    A round's units come from the evaluation before the last round's trees, which is returned. So
    a warm start grows the trees that one fit would have.
    """
    outputs, n_features = len(objective.base), len(binning.cuts)
    last = max(len(earlier) - outputs, 0)
    rows.map(AddTrees(earlier[:last], n_features, outputs, fresh=True))
    evaluation = rows.reduce(ComputeGradients(objective)).fetch()
    if len(earlier):
        rows.map(AddTrees(earlier[last:], n_features, outputs, fresh=False))
    return evaluation


def boost(
    rows: Partitions,
    grower: Grower,
    objective: TreeObjective,
    schedule: BoostingSchedule,
    earlier: Trees,
    validation: Partitions | None,
) -> Boosted:
    """Go on from the `earlier` trees. Early stopping watches `validation`, or held-out rows."""
    booster, history, watched = _Booster(rows, grower, objective, schedule), History(), []
    tol = schedule.tol if schedule.metric else booster.rescaled(schedule.tol, objective.unit)
    stopping, scores = EarlyStopping(schedule.patience or 0, tol), []
    evaluation = _start_scores(rows, grower.binning, objective, earlier)
    if validation is not None:
        validation.map(AddTrees(earlier, len(grower.binning.cuts), len(objective.base), fresh=True))
    if np.isnan(evaluation.loss) or (
        schedule.patience and np.isnan(booster.watched_loss(evaluation, validation))
    ):
        raise TooFewRows
    metric = None
    if schedule.metric:
        metric = metric_of_sums(schedule.metric, validation or rows, objective)

    updates: list[ScoreUpdate] = []
    units: list[Quantization] = []
    rounds = _rounds(rows, booster, schedule, evaluation)
    for record, (update, own_units, evaluation) in zip(
        rows.iterations(len(schedule.rounds), history), rounds, strict=False
    ):
        updates.append(update)
        units.append(own_units)
        if schedule.patience:
            if validation is not None:
                trees = booster.stored(updates[-1:], units[-1:])[0]
                validation.map(AddTrees(trees, len(grower.binning.cuts), len(trees), fresh=False))
            held = booster.watched_loss(evaluation, validation)
            if metric:
                scores.append(metric())
            stopping.update(-scores[-1] if metric else held)
            watched.append(booster.rescaled(held, 1 / objective.unit))
        loss = booster.rescaled(evaluation.loss, 1 / objective.unit)
        record.done(loss=loss, converged=bool(schedule.patience) and stopping.should_stop)

    kept = stopping.best_iteration if schedule.patience else len(updates)
    return Boosted(*booster.stored(updates[:kept], units[:kept]), history, watched, scores)


def _rounds(
    rows: Partitions, booster: "_Booster", schedule: BoostingSchedule, before: Evaluation
) -> Iterator[_Finished]:
    """Workers run ahead in stretches that double, unless any round may be the last."""
    numbers, done = schedule.rounds, 0
    if not numbers:
        return
    started = booster.start(numbers[0], None, before)
    while done < len(numbers):
        ahead = rows.replicates and not schedule.patience and done > 1
        stretch = numbers[done : done + (min(done, _MOST_ROUNDS_A_CALL) if ahead else 1)]
        if ahead:
            advance = partial(booster.portable().advance_on, started, stretch, numbers[-1])
            finished, started = rows.replicated(advance, _checksum)
        else:
            finished, started = booster.advance(started, stretch, numbers[-1])
        done += len(stretch)
        yield from finished


def _checksum(advanced: tuple[list[_Finished], _Round]) -> int:
    return zlib.crc32(b"".join(own.update.values.tobytes() for own in advanced[0]))


class _Booster:
    """The arithmetic of a round, between the source's units and the pairs' integers."""

    def __init__(
        self, rows: Partitions, grower: Grower, objective: TreeObjective, schedule: BoostingSchedule
    ) -> None:
        self._rows, self._grower, self._objective = rows, grower, objective
        self._learning_rate = schedule.learning_rate
        self._quantizer = Quantizer.of(rows, objective, max_draws=1, boosts=True)
        self._l2 = schedule.l2_regularization * objective.unit**self._loss.hessian_power
        self._has_levels = bool(grower.binning.categorical.any() and grower.parameters.cat_smooth)

    @property
    def _loss(self) -> Loss:
        return LOSSES[self._objective.kind]

    def portable(self) -> Self:
        """A copy for workers, without the rows or the bins' cuts."""
        other, binning = copy.copy(self), self._grower.binning
        other._grower = replace(self._grower, binning=replace(binning, cuts=binning.cuts[:, :0]))
        del other._rows
        return other

    def advance_on(
        self, started: _Round, numbers: range, last: int, rows: Partitions
    ) -> tuple[list[_Finished], _Round]:
        other = copy.copy(self)
        other._rows = rows
        return other.advance(started, numbers, last)

    def advance(self, started: _Round, numbers: range, last: int) -> tuple[list[_Finished], _Round]:
        """Finish these rounds, of which the first has been started, and start the next."""
        finished = []
        for number in numbers:
            units, grown = started.units, leaves.without_gaps(started.trees)
            update = self.give_values(grown, started, started.evaluation)
            # The next trees start before this round's loss is known, so that a round has one wait.
            if number == last:
                after = self._rows.reduce(ComputeGradients(self._objective, update)).fetch()
            else:
                started = self.start(number + 1, update, started.evaluation)
                after = started.evaluation
            finished.append(_Finished(update, units, after))
        return finished, started

    def start(self, number: int, update: ScoreUpdate | None, before: Evaluation) -> _Round:
        """Add the last round's trees, and begin this round's."""
        rows, grower, loss, quantizer = self._rows, self._grower, self._loss, self._quantizer
        peak, bulk = peak_and_bulk(before.magnitudes) if loss.is_unbounded else (1.0, 1.0)
        hessian = loss.max_hessian(peak) if loss.max_hessian else None
        units = quantizer.units(peak, bulk if loss.clips else peak, hessian)
        # Back ends may differ in the dispersion's last bits, which must not change a tree.
        mantissa, exponent = math.frexp(before.dispersion * self._has_levels)
        dispersion = math.ldexp(round(mantissa * 256), exponent - 8)
        least = grower.parameters.min_child_hessian * self._objective.unit**loss.hessian_power
        parameters = grower.parameters._replace(
            min_child_hessian=max(loss.min_hessian * quantizer.typical, least)
            * units.hessian_scale,
            l2=self._l2 * units.hessian_scale,
            level_cost=_LEVEL_COST * dispersion / _gain_unit(units),
        )
        seeds = grower.seeds(number, range(len(self._objective.base)))
        evaluation = rows.reduce(ComputeGradients(self._objective, update, units))
        trees = grower.grow(rows, seeds, parameters)
        return _Round(units, seeds, *rows.fetch_all(evaluation, trees))

    def give_values(
        self, grown: GrownTrees, started: _Round, evaluation: Evaluation
    ) -> ScoreUpdate:
        """Take a Newton step in every leaf, or else a quantile of its residuals."""
        rows, objective, loss, units = self._rows, self._objective, self._loss, started.units
        if evaluation.magnitudes[-1]:  # past the last magnitude no unit fits the gradients
            raise AccumulatorOverflow
        sums = grown.nodes["sums"]
        values = sums[:, GRADIENT].astype(np.float64)
        clipped = loss.clips and self._quantizer.clips(
            units, peak_and_bulk(evaluation.magnitudes)[0]
        )
        if clipped or loss.step is None:
            row_key = started.seeds["row_key"][0]
            is_leaf, numbers = leaves.assign_leaves(
                rows, self._grower, objective, grown.nodes, row_key
            )
        if clipped:
            values[is_leaf] += leaves.clipped_gradients(rows, objective, units, numbers)
        if loss.step is None:
            values = leaves.residual_quantiles(rows, objective, numbers)
            if loss.steps_from_quantile:
                weights = sums[is_leaf, HESSIAN]
                values += leaves.huber_steps(rows, objective, units, numbers, values, weights)
            values = values[numbers]
        else:
            hessians = np.maximum(sums[:, HESSIAN], 1) / units.hessian_scale + self._l2
            values = loss.step(values / units.gradient_scale / hessians, objective)
        with np.errstate(over="ignore"):  # the next loss finds that, and raises
            values = clip_leaves(self._grower.growth, grown, values)
            values = (values * self._learning_rate).astype(rows.dtype)
        return ScoreUpdate(self._grower.growth.layout, grown, values)

    def stored(self, updates: list[ScoreUpdate], units: list[Quantization]) -> tuple[Trees, Array]:
        """The trees of some rounds, and each feature's gain."""
        n_features, unit, loss = len(self._grower.binning.cuts), self._objective.unit, self._loss
        if not updates:
            return Trees.none(), np.zeros(n_features)
        grown = leaves.joined([update.trees for update in updates])
        nodes, sizes = grown.nodes, [len(update.values) for update in updates]
        values = np.concatenate([update.values for update in updates])[nodes["left_child"] == 0]
        gains = nodes["gain"] * np.repeat([_gain_unit(own) for own in units], sizes)
        # A hessian that is not constant is no measure of the rows, so then their number serves.
        covers = nodes["sums"][:, COUNT if loss.max_hessian else HESSIAN].astype(np.float64)
        if not loss.max_hessian:
            covers /= np.repeat([own.hessian_scale for own in units], sizes)
        with np.errstate(over="ignore"):
            in_source = (
                gains / unit / unit if loss.loss_power == 2 else gains / unit**loss.hessian_power
            )
        trees = leaves.stored(grown, values[:, None], covers, in_source)
        return trees, np.bincount(nodes["feature"], gains, n_features)

    def watched_loss(self, evaluation: Evaluation, validation: Partitions | None) -> float:
        if validation is None:
            return evaluation.held_loss
        return validation.reduce(ComputeGradients(self._objective)).fetch().loss

    def rescaled(self, loss: float, factor: float) -> float:
        """A loss, had its residuals been so many times larger. Losses are compared in the
        objective's unit, as in the source's they may be out of range."""
        for _ in range(self._loss.loss_power):
            loss *= factor
        return loss


def _gain_unit(units: Quantization) -> float:
    """What a gain of one in the pairs' integers is worth."""
    return units.hessian_scale / units.gradient_scale / units.gradient_scale


def centred_on_quantile(
    rows: Partitions, grower: Grower, objective: TreeObjective
) -> TreeObjective:
    """The objective with its base moved to the targets' quantile."""
    rows.map(AddTrees(Trees.none(), len(grower.binning.cuts), 1, fresh=True))
    units = Quantizer.of(rows, objective, max_draws=1, boosts=False).units(1.0, 1.0, None)
    rows.reduce(ComputeGradients(objective, None, units)).fetch()
    on_all_rows = replace(grower, growth=replace(grower.growth, draw_thresholds=EVERY_ROW))
    lone_leaf = np.zeros(1, node_dtype(grower.growth.channels))
    _, numbers = leaves.assign_leaves(rows, on_all_rows, objective, lone_leaf, 0)
    return replace(
        objective, base=objective.base + leaves.residual_quantiles(rows, objective, numbers)
    )
