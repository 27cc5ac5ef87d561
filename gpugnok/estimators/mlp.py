"""`gpugnok.MLPClassifier` and `gpugnok.MLPRegressor`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from gpugnok.algos.mlp import training as mlp
from gpugnok.arrays import Array
from gpugnok.data.statistics import finite_ranges
from gpugnok.data.tables.base import Table
from gpugnok.data.targets import Targets
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError, warn
from gpugnok.estimators.registry import (
    CLASSIFICATION,
    REGRESSION,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Estimator, FitSize, Training
from gpugnok.estimators.shared.predicting import Classifier, Regressor
from gpugnok.estimators.shared.validation_rows import ValidationData, validation_rows
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.mlp.batching import ValidationSplit
from gpugnok.ops.mlp.network import ACTIVATIONS, Adam, Forward, Network, NetworkLoss

_AUTO_BATCH = 200
_MOST_PARAMETERS = 2**31 - 1
_CURVES = ("loss_curve_", "validation_loss_curve_")
_SQL = SqlType(("mlp", "dnn"), CLASSIFICATION, standardize=True, weights="sensitivities")


class _Objective(NamedTuple):
    loss: NetworkLoss
    outputs: int
    #: Of all rows, class weights included.
    weight: float


class _Perceptron(Estimator):
    _stored: ClassVar[tuple[str, ...]] = (
        *("coefs_", "intercepts_", "_activation", "n_iter_", "best_iteration_"),
        *_CURVES,
    )

    coefs_: list[Array]
    intercepts_: list[Array]
    loss_curve_: list[float]
    #: As it was in the fit, whatever the parameter has been set to since.
    _activation: str

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate_init: float = 1e-3,
        max_iter: int = 200,
        shuffle: bool = True,
        tol: float = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        warm_start: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.alpha = alpha
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.tol = tol
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.warm_start = warm_start
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    @property
    def loss_(self) -> float:
        return self.loss_curve_[-1]

    @property
    def n_layers_(self) -> int:
        return len(self.coefs_) + 1

    @property
    def n_outputs_(self) -> int:
        return len(self.intercepts_[-1])

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """`X` is an array, a frame or a `Dataset`, and so is `X_val`, which early stopping
        validates on in place of `validation_fraction` of the rows."""
        hidden, schedule = self._hidden(), self._schedule()
        fraction = parameters.below_one("validation_fraction", self.validation_fraction)
        stopping = parameters.flag("early_stopping", self.early_stopping)
        warm = parameters.flag("warm_start", self.warm_start) and hasattr(self, "coefs_")
        given = ValidationData(X_val, y_val, sample_weight_val).checked(stopping)

        with self._training(X, sample_weight, y, resume=warm) as run:
            assert run.targets is not None
            loss, outputs, weight = self._objective(run, run.targets, warm)
            network = Network((run.table.width, *hidden, outputs), self.activation)
            if network.size > _MOST_PARAMETERS:
                raise InputError(f"hidden_layer_sizes gives {network.size:,} parameters: too many")
            start = self._warm_start(network, run.targets) if warm else None
            earlier = self.loss_curve_ if warm else []
            problem = mlp.NetworkProblem(network, loss, run.columns, weight)
            with validation_rows(run, given, _refuse_non_finite) as rows:
                validation = None if rows is None else mlp.Validation(rows, ValidationSplit())
                if stopping and not given:
                    validation = mlp.hold_out(run.rows, fraction, schedule.seed)
                fit = mlp.train(run.rows, problem, schedule, validation, start, len(earlier))
                report = run.rows.report(fit.history)

        if not fit.history.converged:
            epochs = schedule.max_iter
            warn(f"no convergence in {epochs} epochs: raise max_iter", ConvergenceWarning)
        layers = network.layers(fit.parameters)
        own = self._finish(layers[-1], run.targets)
        self._adopt(
            run.table,
            coefs_=[layer[:-1].copy() for layer in layers],
            intercepts_=[layer[-1].copy() for layer in layers],
            _activation=network.activation,
            n_iter_=len(fit.history.loss),
            best_iteration_=fit.best_iteration,
            loss_curve_=[*earlier, *fit.history.loss],
            validation_loss_curve_=fit.validation_losses,
            report_=report,
            **own,
        )
        return self

    def _objective(self, run: Training, targets: Targets, warm: bool) -> _Objective:
        raise NotImplementedError

    def _resume(self, last: Array, targets: Targets) -> None:
        """Turn a copy of the fitted last layer into the one that is trained."""

    def _finish(self, last: Array, targets: Targets) -> dict[str, Any]:
        """The reverse of `_resume`. Gives the fitted attributes of this kind of model alone."""
        raise NotImplementedError

    def _bytes(self, size: FitSize) -> int:
        given = self.hidden_layer_sizes
        hidden = given if isinstance(given, list | tuple) else [given]
        sizes = [size.width, *map(parameters.count_or_one, hidden)]
        weights = sum(a * b for a, b in pairwise([*sizes, size.outputs]))
        activations = sum(sizes) * parameters.count_or_one(self.batch_size)
        return 64 * weights + 2 * size.itemsize * activations

    def _hidden(self) -> list[int]:
        if not isinstance(self.activation, str) or self.activation not in ACTIVATIONS:
            raise InputError(f"activation must be one of {ACTIVATIONS}, not {self.activation!r}")
        given: Any = self.hidden_layer_sizes
        several = isinstance(given, list | tuple | range) or np.ndim(given) == 1
        name = "each of hidden_layer_sizes"
        return [parameters.count(name, size) for size in (given if several else [given])]

    def _schedule(self) -> mlp.EpochSchedule:
        auto = isinstance(self.batch_size, str) and self.batch_size == "auto"
        adam = Adam(
            parameters.finite_positive("learning_rate_init", self.learning_rate_init),
            parameters.below_one("beta_1", self.beta_1),
            parameters.below_one("beta_2", self.beta_2),
            parameters.finite_positive("epsilon", self.epsilon),
        )
        return mlp.EpochSchedule(
            adam,
            parameters.non_negative("alpha", self.alpha),
            _AUTO_BATCH if auto else parameters.count("batch_size", self.batch_size),
            parameters.flag("shuffle", self.shuffle),
            parameters.count("max_iter", self.max_iter),
            parameters.non_negative("tol", self.tol),
            parameters.count("n_iter_no_change", self.n_iter_no_change),
            parameters.seed(self.random_state),
        )

    def _warm_start(self, network: Network, targets: Targets) -> Array:
        fitted, start = self._fitted(np.dtype(np.float64))
        if fitted != network:
            raise InputError(
                f"a warm start needs the same network: {fitted.activation} layers of "
                f"{fitted.sizes}, not {network.activation} layers of {network.sizes}"
            )
        self._resume(network.layers(start)[-1], targets)
        return start

    def _fitted(self, dtype: np.dtype[Any]) -> tuple[Network, Array]:
        sizes = len(self.coefs_[0]), *map(len, self.intercepts_)
        shapes = [np.shape(coefficients) for coefficients in self.coefs_]
        if shapes != list(pairwise(sizes)) or any(np.ndim(b) != 1 for b in self.intercepts_):
            raise InputError(f"coefs_ has shapes {shapes}, which do not fit intercepts_")
        pairs = zip(self.coefs_, self.intercepts_, strict=True)
        with np.errstate(over="ignore"):  # the pass reports what is not finite
            vector = np.concatenate([np.ravel(a) for pair in pairs for a in pair]).astype(dtype)
        return Network(sizes, self._activation), vector

    def _scores(self, rows: Partitions, flat: bool) -> RowBuffer:
        op = Forward(*self._fitted(rows.dtype), flat)
        if op.network.sizes[0] != rows.width:
            raise InputError(f"the model has {op.network.sizes[0]} inputs, but X has {rows.width}")
        rows.reduce(op).fetch()
        return op.output

    def _check_restored(self) -> None:
        if not self.coefs_ or self._activation not in ACTIVATIONS:
            raise ValueError("the network has no layers, or an unknown activation")
        network, _ = self._fitted(np.dtype(np.float64))
        if network.sizes[0] != self.n_features_in_ or 0 in network.sizes:
            raise ValueError(f"the layers have sizes {network.sizes}")


class MLPClassifier(Classifier, _Perceptron):
    """A multi-layer perceptron, trained by Adam on the log loss. Standardise the features first.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int
    activation : "relu", "tanh", "logistic" or "identity"
    alpha : float
        The strength of the L2 penalty, as in scikit-learn.
    batch_size : int or "auto"
        The rows of a step, over all partitions together; "auto" is 200.
    learning_rate_init, beta_1, beta_2, epsilon : float
        Adam's step size, the decay of its two moments, and its guard against division by zero.
    max_iter : int
        The most epochs.
    shuffle : bool
    tol : float
    n_iter_no_change : int
        Stop once the loss has not fallen by `tol` below its best for this many epochs.
    early_stopping : bool
        Validate on `X_val`, or on `validation_fraction` of the rows, and keep the best epoch.
    class_weight : None, "balanced" or a mapping from label to weight
    warm_start : bool
        Start a further `fit` from the last one's weights.
    random_state, partitions, device, verbose
        As for `KMeans`, except that the model's bits also depend on the number of partitions.

    Attributes
    ----------
    classes_, coefs_, intercepts_, loss_, loss_curve_, n_iter_, n_layers_, n_outputs_
        As in scikit-learn.
    best_iteration_ : int
        The epoch that was kept, counted from 1.
    validation_loss_curve_ : list of float
        Empty without early stopping.
    n_features_in_, feature_names_in_, report_
    """

    _algorithm = "mlp_classifier"
    _sql = _SQL
    _stored = (*_Perceptron._stored, "classes_")

    classes_: Array

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate_init: float = 1e-3,
        max_iter: int = 200,
        shuffle: bool = True,
        tol: float = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        class_weight: Any = None,
        warm_start: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            activation,
            alpha=alpha,
            batch_size=batch_size,
            learning_rate_init=learning_rate_init,
            max_iter=max_iter,
            shuffle=shuffle,
            tol=tol,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            n_iter_no_change=n_iter_no_change,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            warm_start=warm_start,
            random_state=random_state,
            partitions=partitions,
            device=device,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return self._scores(rows, flat=len(self.classes_) == 2)

    def _objective(self, run: Training, targets: Targets, warm: bool) -> _Objective:
        classes, weights, totals = self._weigh_classes(targets, warm)
        loss = NetworkLoss(len(classes), weights)
        return _Objective(loss, _outputs(classes), float((totals * weights).sum()))

    def _finish(self, last: Array, targets: Targets) -> dict[str, Any]:
        return {"classes_": np.array(targets.classes)}

    def _check_restored(self) -> None:
        super()._check_restored()
        (count,) = self.classes_.shape
        if count < 2 or self.n_outputs_ != _outputs(self.classes_):
            raise ValueError("classes_ does not fit the last layer")


class MLPRegressor(Regressor, _Perceptron):
    """A multi-layer perceptron, trained by Adam on the squared error. `y` may have many columns.

    It trains on standardised targets and folds their scale into the last layer, so their units do
    not matter. Losses and `tol` are in those standard units. Standardise the features first.

    The parameters and attributes are those of `MLPClassifier`, without the ones about classes.
    """

    _algorithm = "mlp_regressor"
    _sql = _SQL._replace(task=REGRESSION)
    _stored = (*_Perceptron._stored, "_flat")

    #: Whether y had one dimension, as predictions then have.
    _flat: bool

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return self._scores(rows, self._flat and self.n_outputs_ == 1)

    def _target_count(self) -> int:
        return self.n_outputs_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _objective(self, run: Training, targets: Targets, warm: bool) -> _Objective:
        mean, _, factors = _scaling(targets)
        loss = NetworkLoss(0, np.concatenate([mean, factors]))
        return _Objective(loss, len(mean), run.columns.weight)

    def _resume(self, last: Array, targets: Targets) -> None:
        mean, _, factors = _scaling(targets)
        last[-1] -= mean
        last *= factors

    def _finish(self, last: Array, targets: Targets) -> dict[str, Any]:
        mean, deviation, _ = _scaling(targets)
        last[:-1] *= deviation
        last[-1] = last[-1] * deviation + mean
        return {"_flat": targets.flat}

    def _check_restored(self) -> None:
        super()._check_restored()
        if not isinstance(self._flat, bool):
            raise ValueError("the targets' shape is missing")


def _refuse_non_finite(rows: Partitions) -> None:
    finite_ranges(rows, cast(Table, rows.placement.source))


def _outputs(classes: Array) -> int:
    return 1 if len(classes) == 2 else len(classes)


def _scaling(targets: Targets) -> tuple[Array, Array, Array]:
    """Each target's mean, deviation and the inverse of that, which is 0 for a constant."""
    columns, dtype = targets.statistics, targets.table.dtype
    assert columns is not None
    varies = (columns.high > columns.low) & (columns.deviation > np.finfo(dtype).tiny)
    mean = np.where(varies, columns.mean, columns.low).astype(dtype).astype(np.float64)
    return mean, columns.deviation * varies, 1 / np.where(varies, columns.deviation, np.inf)
