"""What search and the SQL gate may ask of an estimator, beyond what its users can.

These are functions because every method of an estimator is part of the public interface.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from gpugnok.algos.metrics import scoring
from gpugnok.data.binding import Binding
from gpugnok.data.dataset import PreparedData
from gpugnok.data.statistics import measure
from gpugnok.data.targets import Targets
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.estimators.shared.base import Estimator, FitSize, ModelColumn, Rounds
from gpugnok.estimators.shared.predicting import Classifier, Predictor, Regressor
from gpugnok.estimators.shared.trees import TreeModel

if TYPE_CHECKING:
    from gpugnok.data.transform import Transform

# Parameters on their way, accumulators, and a thread's scratch.
_FIXED_BYTES = 1 << 20


def binding(model: Estimator) -> Binding:
    """The columns that a fitted model takes, and its encoding of them."""
    return model._binding()


def model_columns(model: Estimator) -> list[ModelColumn]:
    return model._model_columns()


def target_count(model: Estimator) -> int:
    """The columns that a regressor predicts; 1 for any other model."""
    return model._target_count() if isinstance(model, Regressor) else 1


def takes_offset(model: Any) -> bool:
    return isinstance(model, Estimator) and model._takes_offset


def offset_column(model: Estimator) -> str | None:
    """A column that a fitted model reads beside its features."""
    return model._offset_column


def feature_transform(model: Estimator) -> "Transform | None":
    """What makes a fitted model's features from the raw columns."""
    return model._feature_transform


def set_feature_transform(model: Estimator, transform: "Transform | None") -> None:
    """For a model that was fitted on the transform's features."""
    model._feature_transform = transform


def default_metric(model: Estimator) -> str | None:
    """The name of what `score` gives, if `evaluate` can compute it."""
    if isinstance(model, Regressor):
        return model._default_metric
    return "accuracy" if isinstance(model, Classifier) else None


def encoding_key(model: Estimator) -> tuple[Hashable, Hashable]:
    """The columns that a model calls categorical, and how it encodes categories."""
    return tuple(model._categorical_columns()), model._recipe().categories


def prepare(model: Estimator, X: Any, sample_weight: Any) -> PreparedData:
    """The rows as `model.fit` would encode and place them."""
    return model._prepare(X, sample_weight, bind=False, categorical=model._categorical_columns())


def with_targets(
    model: Estimator, X: Any, data: PreparedData, y: Any, offset: Any = None
) -> tuple[Placement, Targets]:
    """The placement of rows that were prepared from `X`, with the targets beside them."""
    return model._with_targets(X, data, y, offset)


def fit_bytes(model: Estimator, size: FitSize) -> int:
    """About the most memory that a fit takes on one device, beside the rows."""
    return _FIXED_BYTES + 2 * size.device_rows * size.outputs * size.itemsize + model._bytes(size)


def planned_rounds(model: Any) -> Rounds:
    """Of a model that is yet to be fitted, which may be another library's."""
    return model._planned_rounds() if isinstance(model, Estimator) else Rounds()


def first_rounds(model: TreeModel, rounds: int) -> TreeModel:
    """A model that predicts with only this many of the rounds."""
    return model._prefix(rounds)


def evaluate(
    model: Predictor, metric: str, data: PreparedData, stops: Sequence[int]
) -> list[float]:
    """The score on placed rows; or, given ascending `stops`, that after each of those rounds."""
    placement, targets = data.supervised[isinstance(model, Classifier)]
    with Partitions(placement) as rows:
        stages = model._validation_scores(rows, stops)
        if isinstance(model, Classifier):
            return [scoring.of_classes(metric, rows, scores, model._logits) for scores in stages]
        spread = targets.statistics = targets.statistics or measure(rows, targets.table)
        return [scoring.of_numbers(metric, rows, scores, spread) for scores in stages]
