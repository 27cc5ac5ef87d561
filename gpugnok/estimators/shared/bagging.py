"""How a forest draws rows for its trees, and its scores on the rows that they did not draw."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from gpugnok.algos.tree.forests import bootstrap_thresholds
from gpugnok.algos.tree.grower import EVERY_ROW
from gpugnok.arrays import Array
from gpugnok.errors import InputError, ParameterWarning, warn
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Training

OUT_OF_BAG_ATTRIBUTES = ("oob_score_", "oob_prediction_", "oob_decision_function_")


class Bagging(NamedTuple):
    bootstrap: bool = False
    #: A count of rows, or a share.
    max_samples: int | float = 1.0
    out_of_bag: bool = False

    @classmethod
    def of(cls, forest: Any) -> "Bagging":
        bootstrap, given = parameters.flag("bootstrap", forest.bootstrap), forest.max_samples
        out_of_bag = parameters.flag("oob_score", forest.oob_score)
        if not bootstrap and (out_of_bag or given is not None):
            name = "oob_score" if out_of_bag else "max_samples"
            raise InputError(f"{name} needs bootstrap=True; without it every tree has every row")
        if isinstance(given, Integral):
            return cls(bootstrap, parameters.count("max_samples", given), out_of_bag)
        share = 1.0 if given is None else parameters.share("max_samples", given, whole=True)
        return cls(bootstrap, share, out_of_bag)

    def share(self, run: Training) -> float:
        """How often a row is drawn for a tree, on average. A tree expects at least one row."""
        if isinstance(self.max_samples, float) and self.max_samples == 1:
            return 1.0
        weights = run.rows.placement.weights
        count = run.rows.count if weights is None else int(np.count_nonzero(weights))
        if isinstance(self.max_samples, float):
            return max(self.max_samples, 1 / count)
        if self.max_samples > count:
            raise InputError(
                f"max_samples is {self.max_samples:,}, but there are {count:,} rows to draw from"
            )
        return self.max_samples / count

    def thresholds(self, share: float = 1.0) -> Array:
        return bootstrap_thresholds(share) if self.bootstrap else EVERY_ROW


def out_of_bag_attributes(run: Training, predicted: Array) -> dict[str, Any]:
    """`predicted` has a line for each row, which is NaN if every tree drew the row."""
    assert run.targets
    classes, weights = run.targets.classes, run.rows.placement.weights
    known = ~np.isnan(predicted[:, 0])
    counted = known if weights is None else known & (weights > 0)
    if missed := np.count_nonzero(~known):
        warn(
            f"{missed:,} of {len(known):,} rows were drawn for every tree, so their out-of-bag "
            "predictions are NaN and oob_score_ leaves them out; raise n_estimators",
            ParameterWarning,
        )
    if classes is None:
        name, metric, kept, chosen = "oob_prediction_", r2_score, predicted[:, 0], predicted[:, 0]
    else:
        name, metric, kept = "oob_decision_function_", accuracy_score, predicted[:, : len(classes)]
        chosen = kept.argmax(axis=1)
    score, truth = np.nan, run.targets.table.column(0)[counted].astype(chosen.dtype)
    if len(truth):
        weights = None if weights is None else weights[counted]
        score = float(metric(truth, chosen[counted], sample_weight=weights))
    return {"oob_score_": score, name: kept.astype(run.rows.dtype)}
