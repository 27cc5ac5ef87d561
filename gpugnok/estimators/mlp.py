"""`gpugnok.MLPClassifier` and `gpugnok.MLPRegressor`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.mlp import training as mlp
from gpugnok.arrays import Array
from gpugnok.data.dataset import PreparedData
from gpugnok.data.statistics import Statistics, finite_ranges
from gpugnok.data.tables.base import Table
from gpugnok.data.targets import Targets, among_classes, encode_labels
from gpugnok.engine.memory.capacity import system_room
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.errors import InputError, warn
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Estimator, FitSize, Training
from gpugnok.estimators.shared.predicting import Classifier, Regressor
from gpugnok.estimators.shared.tasks import CLASSIFICATION, REGRESSION
from gpugnok.estimators.shared.validation_rows import ValidationData, validation_rows
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.mlp.batching import ValidationSplit
from gpugnok.ops.mlp.network import ACTIVATIONS, Adam, Forward, Network, NetworkLoss

_AUTO_BATCH = 200
_MOST_PARAMETERS = 1_000_000_000
# Asking the system how much memory is free takes longer than a small network's step.
_FEW_PARAMETERS = 400_000
_CURVES = ("loss_curve_", "validation_loss_curve_")
_SQL = SqlType(("mlp", "dnn"), CLASSIFICATION, standardize=True, weights="sensitivities")


class _Objective(NamedTuple):
    loss: NetworkLoss
    outputs: int
    #: Of all rows, class weights included.
    weight: float


class _Stream(NamedTuple):
    """What one call of `partial_fit` leaves for the next."""

    adam: mlp.AdamState | None = None
    #: Of a regressor's targets so far.
    targets: Statistics | None = None


class _BatchLabels(NamedTuple):
    """A classifier's `y`, which need not have all of its classes."""

    y: Any
    classes: Array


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
    _stream = _Stream()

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
        solver: str = "adam",
        learning_rate: str = "constant",
        power_t: float = 0.5,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        max_fun: int = 15000,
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
        self.solver = solver
        self.learning_rate = learning_rate
        self.power_t = power_t
        self.momentum = momentum
        self.nesterovs_momentum = nesterovs_momentum
        self.max_fun = max_fun

    @property
    def loss_(self) -> float:
        return self.loss_curve_[-1]

    @property
    def best_loss_(self) -> float:
        return min(self.loss_curve_)

    @property
    def out_activation_(self) -> str:
        if not hasattr(self, "classes_"):
            check_is_fitted(self)
            return "identity"
        return "logistic" if self.n_outputs_ == 1 else "softmax"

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
        """Train the network.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Class labels (numbers, text or booleans) for a classifier, or one or more columns of
            numbers for a regressor. May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.
        X_val : array-like, DataFrame, Source or Dataset, default=None
            Validation rows for early stopping, used in place of a `validation_fraction` of `X`.
            Requires `early_stopping=True`.
        y_val : array-like, default=None
            The targets of `X_val`. May be omitted if `X_val` is a `Dataset` with a label.
        sample_weight_val : array-like, default=None
            The weights of the rows of `X_val`.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        InputError
            If the input or a parameter is invalid, or the loss diverges.

        Warns
        -----
        ConvergenceWarning
            If the loss is still improving after `max_iter` epochs.
        """
        hidden, schedule = self._hidden(), self._schedule()
        fraction = parameters.below_one("validation_fraction", self.validation_fraction)
        stopping = parameters.flag("early_stopping", self.early_stopping)
        warm = parameters.flag("warm_start", self.warm_start) and hasattr(self, "coefs_")
        given = ValidationData(X_val, y_val, sample_weight_val).checked(stopping)

        with self._training(X, sample_weight, y, resume=warm) as run:
            assert run.targets is not None
            problem = self._problem(run, run.targets, hidden, warm)
            start = self._warm_start(problem.network, run.targets) if warm else None
            earlier = self.loss_curve_ if warm else []
            with validation_rows(run, given, _refuse_non_finite) as rows:
                validation = None if rows is None else mlp.Validation(rows, ValidationSplit())
                if stopping and not given:
                    validation = mlp.hold_out(run.rows, fraction, schedule.seed)
                fit = mlp.train(run.rows, problem, schedule, validation, start, len(earlier))
                report = run.rows.report(fit.history)

        if not fit.history.converged:
            epochs = schedule.max_iter
            warn(f"no convergence in {epochs} epochs: raise max_iter", ConvergenceWarning)
        fitted = self._attributes(problem.network, fit, run.targets, earlier)
        self._adopt(run.table, report_=report, **fitted)
        self.__dict__.pop("_stream", None)
        return self

    def _fit_batch(self, X: Any, y: Any, sample_weight: Any) -> Self:
        hidden, schedule = self._hidden(), replace(self._schedule(), max_iter=1)
        if parameters.flag("early_stopping", self.early_stopping):
            raise InputError("partial_fit runs one epoch, so it needs early_stopping=False")
        warm, (adam, seen) = hasattr(self, "coefs_"), self._stream
        with self._training(X, sample_weight, y, resume=warm) as run:
            targets = run.targets
            assert targets is not None
            if seen and targets.statistics and seen.mean.shape == targets.statistics.mean.shape:
                targets = replace(targets, statistics=seen.followed_by(targets.statistics))
            problem = self._problem(run, targets, hidden, warm, least_classes=1)
            start = self._warm_start(problem.network, targets) if warm else None
            earlier = self.loss_curve_ if warm else []
            fit = mlp.train(run.rows, problem, schedule, None, start, len(earlier), adam)
            report = run.rows.report(fit.history)
        fitted = self._attributes(problem.network, fit, targets, earlier)
        stream = _Stream(fit.adam, targets.statistics)
        self._adopt(run.table, report_=report, _stream=stream, **fitted)
        return self

    def _problem(
        self, run: Training, targets: Targets, hidden: list[int], warm: bool, least_classes: int = 2
    ) -> mlp.NetworkProblem:
        loss, outputs, weight = self._objective(run, targets, warm, least_classes)
        network = Network((run.table.width, *hidden, outputs), self.activation)
        _check_size(network, run.table.dtype.itemsize)
        return mlp.NetworkProblem(network, loss, run.columns, weight)

    def _attributes(
        self, network: Network, fit: mlp.NetworkFit, targets: Targets, earlier: list[float]
    ) -> dict[str, Any]:
        layers = network.layers(fit.parameters)
        own = self._finish(layers[-1], targets)
        return own | {
            "coefs_": [layer[:-1].copy() for layer in layers],
            "intercepts_": [layer[-1].copy() for layer in layers],
            "_activation": network.activation,
            "n_iter_": len(fit.history.loss),
            "best_iteration_": fit.best_iteration,
            "loss_curve_": [*earlier, *fit.history.loss],
            "validation_loss_curve_": fit.validation_losses,
        }

    def _objective(
        self, run: Training, targets: Targets, warm: bool, least_classes: int
    ) -> _Objective:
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
        nearest = "Adam is the only solver; tune its learning_rate_init and batch_size"
        parameters.supported("solver", self.solver, ("adam",), nearest)
        schedules, nearest = ("constant", "invscaling", "adaptive"), "set learning_rate_init"
        parameters.supported("learning_rate", self.learning_rate, schedules, nearest)
        auto = isinstance(self.batch_size, str) and self.batch_size == "auto"
        endless = isinstance(self.n_iter_no_change, float) and self.n_iter_no_change == np.inf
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
            sys.maxsize if endless else parameters.count("n_iter_no_change", self.n_iter_no_change),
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
    """A multi-layer perceptron for classification, trained by Adam on the log loss.

    Standardise the features first, for example with scikit-learn's `StandardScaler`.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(100,)
        The number of units in each hidden layer. An int means one layer.
    activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
        The activation function of the hidden layers.
    alpha : float, default=1e-4
        The strength of the L2 penalty on the weights, as in scikit-learn. Biases are not penalised.
    batch_size : int or "auto", default="auto"
        The number of rows in a step, over all partitions together; "auto" is 200. An epoch's rows
        are spread evenly over its steps, so there is no short last batch.
    learning_rate_init : float, default=1e-3
        Adam's step size.
    max_iter : int, default=200
        The maximum number of epochs.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new random order.
    tol : float, default=1e-4
        How far an epoch's loss must fall below the best so far to count as an improvement.
    early_stopping : bool, default=False
        Whether to judge epochs by the validation loss instead of the training loss, and keep the
        weights of the best one. The loss is that of `X_val` if `fit` is given it, and otherwise of
        a `validation_fraction` of the rows.
    validation_fraction : float, default=0.1
        The share of the rows that is held out at random for early stopping, between 0 and 1. It is
        not used if `fit` is given `X_val`.
    n_iter_no_change : int, default=10
        The fit stops after this many epochs in a row without an improvement; never with
        `numpy.inf`.
    beta_1 : float, default=0.9
        The decay rate of Adam's estimate of the gradient's first moment, at least 0 and below 1.
    beta_2 : float, default=0.999
        The decay rate of Adam's estimate of the gradient's second moment, at least 0 and below 1.
    epsilon : float, default=1e-8
        The positive term that keeps Adam from dividing by zero.
    class_weight : dict, "balanced" or None, default=None
        A weight for each class label, which multiplies `sample_weight`. "balanced" gives every
        class the same total weight. None, or a label that is left out, means a weight of 1.
    warm_start : bool, default=False
        Whether a further `fit` starts from the weights of the last one. The layers and the
        activation must be the same, and Adam's moments start afresh.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the initial weights, the order of the rows and the validation split. An int gives the
        same model on every fit; None draws from NumPy's global state.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. Every batch takes an equal share of each partition, so the same model needs
        both the same seed and the same number of partitions.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    solver : {"adam"}, default="adam"
        The optimiser. Adam is the only one.
    learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
        Unused, as in scikit-learn when the solver is Adam. The step size is `learning_rate_init`.
    power_t : float, default=0.5
        Unused, as in scikit-learn when the solver is Adam.
    momentum : float, default=0.9
        Unused, as in scikit-learn when the solver is Adam. See `beta_1`.
    nesterovs_momentum : bool, default=True
        Unused, as in scikit-learn when the solver is Adam.
    max_fun : int, default=15000
        Unused, as in scikit-learn when the solver is Adam.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    coefs_ : list of ndarray
        Each layer's weights, of shape (n_inputs, n_units).
    intercepts_ : list of ndarray
        Each layer's biases, of shape (n_units,).
    loss_ : float
        The training loss of the last epoch that was run.
    loss_curve_ : list of float
        The training loss of each epoch, with the penalty. A warm start extends it.
    validation_loss_curve_ : list of float
        The validation loss after each epoch of the last fit. It is empty without early stopping.
    n_iter_ : int
        The number of epochs that the last fit ran.
    best_iteration_ : int
        The epoch whose weights were kept, counted from 1. Without early stopping it is the last.
    n_layers_ : int
        The number of layers, counting the input and the output.
    n_outputs_ : int
        The number of output units: 1 for two classes, and otherwise one for each class.
    best_loss_ : float
        The least of `loss_curve_`.
    out_activation_ : str
        "logistic" for two classes, and "softmax" for more.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        A name for each column that the model works on: "x" for a number, or "x=level" for the
        indicator of a category.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] * X[:, 1] > 0, "same", "opposite")
    >>> model = gg.MLPClassifier((16,), learning_rate_init=0.05, tol=0.01, random_state=0)
    >>> model.fit(X, y).predict([[1.0, 1.0], [1.0, -1.0]]).tolist()
    ['same', 'opposite']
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
        solver: str = "adam",
        learning_rate: str = "constant",
        power_t: float = 0.5,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        max_fun: int = 15000,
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
            solver=solver,
            learning_rate=learning_rate,
            power_t=power_t,
            momentum=momentum,
            nesterovs_momentum=nesterovs_momentum,
            max_fun=max_fun,
        )
        self.class_weight = class_weight

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, classes: Any = None
    ) -> Self:
        """Train for one epoch on a batch of rows, going on from the last call or `fit`.

        Adam's moments carry over between calls. They start afresh after `fit` or `gpugnok.load`.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            A batch of rows. Its columns are encoded as those of the first batch were.
        y : array-like of shape (n_samples,), default=None
            Class labels. May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally.
        classes : array-like of shape (n_classes,), default=None
            Every label that any batch may have. The first call needs it.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        known = getattr(self, "classes_", None)
        if classes is not None:
            classes = encode_labels(classes, "classes")[0]
            if known is not None and not np.array_equal(classes, known):
                raise InputError(f"classes is {classes}, but the model has {known}")
            known = classes
        if known is None or len(known) < 2:
            raise InputError("the first call of partial_fit needs classes, with at least 2 labels")
        if isinstance(self.class_weight, str):
            raise InputError("partial_fit cannot count the classes; make class_weight a mapping")
        return self._fit_batch(X, _BatchLabels(y, known), sample_weight)

    def _with_targets(
        self, X: Any, data: PreparedData, y: Any, offset: Any = None
    ) -> tuple[Placement, Targets]:
        if not isinstance(y, _BatchLabels):
            return super()._with_targets(X, data, y, offset)
        targets = among_classes(super()._with_targets(X, data, y.y, offset)[1], y.classes)
        return data.placement.with_targets(targets.table), targets

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return self._scores(rows, flat=len(self.classes_) == 2)

    def _objective(
        self, run: Training, targets: Targets, warm: bool, least_classes: int
    ) -> _Objective:
        classes, weights, totals = self._weigh_classes(targets, warm, least_classes)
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
    """A multi-layer perceptron for regression, trained by Adam on the squared error.

    There may be several targets. The network trains on standardised targets and folds their scale
    into the last layer, so their units do not matter; the losses and `tol` are in those
    standardised units. Standardise the features first, for example with scikit-learn's
    `StandardScaler`.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(100,)
        The number of units in each hidden layer. An int means one layer.
    activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
        The activation function of the hidden layers.
    alpha : float, default=1e-4
        The strength of the L2 penalty on the weights, as in scikit-learn. Biases are not penalised.
    batch_size : int or "auto", default="auto"
        The number of rows in a step, over all partitions together; "auto" is 200. An epoch's rows
        are spread evenly over its steps, so there is no short last batch.
    learning_rate_init : float, default=1e-3
        Adam's step size.
    max_iter : int, default=200
        The maximum number of epochs.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new random order.
    tol : float, default=1e-4
        How far an epoch's loss must fall below the best so far to count as an improvement.
    early_stopping : bool, default=False
        Whether to judge epochs by the validation loss instead of the training loss, and keep the
        weights of the best one. The loss is that of `X_val` if `fit` is given it, and otherwise of
        a `validation_fraction` of the rows.
    validation_fraction : float, default=0.1
        The share of the rows that is held out at random for early stopping, between 0 and 1. It is
        not used if `fit` is given `X_val`.
    n_iter_no_change : int, default=10
        The fit stops after this many epochs in a row without an improvement; never with
        `numpy.inf`.
    beta_1 : float, default=0.9
        The decay rate of Adam's estimate of the gradient's first moment, at least 0 and below 1.
    beta_2 : float, default=0.999
        The decay rate of Adam's estimate of the gradient's second moment, at least 0 and below 1.
    epsilon : float, default=1e-8
        The positive term that keeps Adam from dividing by zero.
    warm_start : bool, default=False
        Whether a further `fit` starts from the weights of the last one. The layers and the
        activation must be the same, and Adam's moments start afresh.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the initial weights, the order of the rows and the validation split. An int gives the
        same model on every fit; None draws from NumPy's global state.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. Every batch takes an equal share of each partition, so the same model needs
        both the same seed and the same number of partitions.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    solver : {"adam"}, default="adam"
        The optimiser. Adam is the only one.
    learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
        Unused, as in scikit-learn when the solver is Adam. The step size is `learning_rate_init`.
    power_t : float, default=0.5
        Unused, as in scikit-learn when the solver is Adam.
    momentum : float, default=0.9
        Unused, as in scikit-learn when the solver is Adam. See `beta_1`.
    nesterovs_momentum : bool, default=True
        Unused, as in scikit-learn when the solver is Adam.
    max_fun : int, default=15000
        Unused, as in scikit-learn when the solver is Adam.
    loss : {"squared_error"}, default="squared_error"
        The loss to minimise. There is no other.

    Attributes
    ----------
    coefs_ : list of ndarray
        Each layer's weights, of shape (n_inputs, n_units).
    intercepts_ : list of ndarray
        Each layer's biases, of shape (n_units,).
    loss_ : float
        The training loss of the last epoch that was run.
    loss_curve_ : list of float
        The training loss of each epoch, with the penalty. A warm start extends it.
    validation_loss_curve_ : list of float
        The validation loss after each epoch of the last fit. It is empty without early stopping.
    n_iter_ : int
        The number of epochs that the last fit ran.
    best_iteration_ : int
        The epoch whose weights were kept, counted from 1. Without early stopping it is the last.
    n_layers_ : int
        The number of layers, counting the input and the output.
    n_outputs_ : int
        The number of targets.
    best_loss_ : float
        The least of `loss_curve_`.
    out_activation_ : str
        Always "identity".
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        A name for each column that the model works on: "x" for a number, or "x=level" for the
        indicator of a category.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = 100 * np.abs(X[:, 0])
    >>> model = gg.MLPRegressor((16,), learning_rate_init=0.05, tol=0.001, random_state=0)
    >>> model.fit(X, y).score(X, y) > 0.95
    True
    """

    _algorithm = "mlp_regressor"
    _sql = _SQL._replace(task=REGRESSION)
    _stored = (*_Perceptron._stored, "_flat")

    #: Whether y had one dimension, as predictions then have.
    _flat: bool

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
        solver: str = "adam",
        learning_rate: str = "constant",
        power_t: float = 0.5,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        max_fun: int = 15000,
        loss: str = "squared_error",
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
            solver=solver,
            learning_rate=learning_rate,
            power_t=power_t,
            momentum=momentum,
            nesterovs_momentum=nesterovs_momentum,
            max_fun=max_fun,
        )
        self.loss = loss

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on a batch of rows, going on from the last call or `fit`.

        Adam's moments carry over between calls. They start afresh after `fit` or `gpugnok.load`.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            A batch of rows. Its columns are encoded as those of the first batch were.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            The targets, which are standardised by the mean and deviation of all batches so far.
            May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit_batch(X, y, sample_weight)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return self._scores(rows, self._flat and self.n_outputs_ == 1)

    def _target_count(self) -> int:
        return self.n_outputs_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _objective(
        self, run: Training, targets: Targets, warm: bool, least_classes: int
    ) -> _Objective:
        nearest = "PoissonRegressor and gradient boosting have the Poisson loss"
        parameters.supported("loss", self.loss, ("squared_error",), nearest)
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


def _check_size(network: Network, itemsize: int) -> None:
    if network.size < _FEW_PARAMETERS:
        return
    # At the least: a first value in float64, and then the value, its gradient and Adam's moments.
    room = system_room() // (8 + 4 * itemsize)
    if network.size > min(room, _MOST_PARAMETERS):
        memory = f", or {room:,} in the memory that is free" if room < _MOST_PARAMETERS else ""
        raise InputError(
            f"hidden_layer_sizes gives {network.size:,} parameters, and the limit is "
            f"{_MOST_PARAMETERS:,}{memory}"
        )
