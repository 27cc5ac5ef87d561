"""`gpugnok.GradientBoostingClassifier` and `GradientBoostingRegressor`."""

from collections.abc import Iterator
from typing import Any

from gpugnok.algos.metrics import scoring as metrics
from gpugnok.errors import ParameterWarning, warn
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import boosting_objectives as objectives
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Training
from gpugnok.estimators.shared.boosting_model import PATIENCE, ROUNDS, BoostingModel
from gpugnok.estimators.shared.offset_predicting import OffsetClassifier, OffsetRegressor
from gpugnok.estimators.shared.predicting import taken
from gpugnok.estimators.shared.tasks import CLASSIFICATION, REGRESSION
from gpugnok.estimators.shared.trees import TreeClassifier, TreeRegressor
from gpugnok.ops.tree.gradients import TreeObjective

_SKLEARN_ALPHA = 0.9  # its default

_SQL = SqlType(
    ("gradient_boosting",),
    CLASSIFICATION,
    spellings={"max_iters": "n_estimators"},
    weights="importances",
)


class GradientBoostingClassifier(OffsetClassifier, TreeClassifier, BoostingModel):
    """Histogram-based gradient boosting for classification.

    Each round fits trees to the gradients and hessians of the log loss, and adds their Newton steps
    to the scores. Columns are cut into bins, and splits are found from their histograms. Missing
    values go to the side of a split that gains more, and categories are split into two sets.

    Parameters
    ----------
    loss : {"log_loss"}, default="log_loss"
        The loss to minimise: the logistic loss for two classes, and the multinomial loss for more.
    learning_rate : float, default=0.1
        The factor by which each tree's leaf values are shrunk. A lower rate needs more rounds, and
        often generalises better.
    n_estimators : int, default=100
        The maximum number of boosting rounds. A round builds one tree for two classes, and one tree
        for each class if there are more.
    max_depth : int or None, default=6
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=20
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    max_features : int, float, {"sqrt", "log2"} or None, default=None
        How many columns are searched for each split: a count, a share of the columns, the square
        root or base-2 logarithm of their number, or None for all. Each node draws them anew from
        the columns that vary in it.
    max_bins : int, default=255
        The maximum number of bins that a column is cut into, from 2 to 255. Missing values have one
        more bin of their own.
    categorical_features : list of str, list of int, list of bool or None, default=None
        The columns whose numbers stand for categories: by name, by position or as a mask. Text and
        categorical columns are treated as categories without being listed.
    l2_regularization : float, default=0.0
        The L2 penalty on leaf values, which is added to each leaf's sum of hessians. XGBoost and
        LightGBM call it `reg_lambda`.
    cat_smooth : float, default=10.0
        Before a category's levels are ordered for a split, each level's mean gradient is drawn
        towards its node's, as if by this many rows. A split on a category must also gain more than
        one on noise with as many levels would. 0 turns both off.
    subsample : float, default=1.0
        The probability that a row is used in a round, above 0 and at most 1. Rows are drawn anew
        for each round.
    early_stopping : bool or "auto", default=False
        Whether to stop when the validation score no longer improves, and drop the rounds after the
        best one. The score is that of `X_val` if `fit` is given it, and otherwise of a
        `validation_fraction` of the rows. "auto" stops early with `X_val` or over 10,000 rows.
    scoring : str or None, default="loss"
        What early stopping watches: the loss, or a metric under scikit-learn's name, such as
        "accuracy", "f1_macro" or, for two classes, "roc_auc". None means "accuracy".
    validation_fraction : float, default=0.1
        The share of the rows that is held out at random for early stopping, between 0 and 1. It is
        not used if `fit` is given `X_val`.
    n_iter_no_change : int or None, default=10
        Early stopping ends the fit after this many rounds in a row without an improvement. None
        is allowed without early stopping.
    tol : float, default=1e-7
        How far the validation score must rise above its best to count as an improvement.
    warm_start : bool, default=False
        Whether a further `fit` keeps the trees and bins of the last one, and adds rounds up to
        `n_estimators`. The loss must be the same.
    class_weight : dict, "balanced" or None, default=None
        A weight for each class label, which multiplies `sample_weight`. "balanced" gives every
        class the same total weight. None, or a label that is left out, means a weight of 1.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the rows drawn for each round and the columns drawn for each split. An int gives the
        same model on every fit; None draws from NumPy's global state. Only an int changes which
        rows are held out for early stopping.
    n_jobs : int or None, default=None
        The CPU threads of a fit. None or a negative number takes the `threads` setting, which by
        default is all cores. The model does not depend on it.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    max_leaf_nodes : int or None, default=None
        The maximum number of leaves of a tree, which then grows best first: the leaf whose split
        gains most is split next. `max_depth` still holds. None sets no limit.
    monotonic_cst : array-like of shape (n_features,), dict or None, default=None
        For each column, 1 if the probability of the second of two classes may only rise with it,
        -1 if it may only fall, and 0 for no constraint. A dict maps some columns, by name or
        position, to those. A categorical column cannot be constrained.
    interaction_cst : list of lists of columns, "pairwise", "no_interactions" or None, default=None
        Sets of columns, by name or position. The columns on a path from a tree's root are all in
        one set, and those in no set form a further one. "pairwise" allows a path any two columns,
        and "no_interactions" any one.
    min_child_weight : float, default=0.0
        The minimum sum of hessians in a leaf, as in XGBoost. With the squared error, that is the
        sum of its rows' weights.
    max_iter : int or None, default=None
        The name of `n_estimators` in scikit-learn's histogram-based boosting. It counts only while
        `n_estimators` is left at its default.
    criterion : {"friedman_mse", "squared_error"}, default="friedman_mse"
        It has no effect: a split's gain comes from the gradients and hessians of the loss.
    min_impurity_decrease : float, default=0.0
        Only 0. See `max_leaf_nodes` and `l2_regularization`.
    init : None, default=None
        Only None: boosting starts from the best constant. Pass another model's raw scores to `fit`
        as `offset`.
    ccp_alpha : float, default=0.0
        Only 0, as trees are not pruned. Limit their growth instead, such as by `max_leaf_nodes`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    n_iter_ : int
        The number of rounds that were run, including those kept by a warm start.
    best_iteration_ : int or None
        With early stopping, the number of rounds that were kept; otherwise None.
    validation_loss_ : ndarray or None
        With early stopping, the validation loss after each round of the last fit; otherwise None.
    validation_score_ : ndarray or None
        Likewise the metric of `scoring`, or the negative of the loss. Greater is better.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of all splits. All are zero if there was no split.
    n_classes_ : int
        The number of classes.
    n_estimators_ : int
        The number of rounds that the model has, after any early stopping.
    n_trees_per_iteration_ : int
        The number of trees in a round.
    max_features_ : int
        The number of columns that `max_features` stands for.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        The names of the columns. A tree takes a categorical column whole, so there is one name for
        each.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > 0, "right", "left")
    >>> model = gg.GradientBoostingClassifier(n_estimators=20, max_depth=2).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).tolist()
    ['left', 'right']
    >>> model.predict_proba([[1.0, 0.0]]).round(1)
    array([[0.1, 0.9]])
    """

    _algorithm = "gradient_boosting_classifier"
    _sql = _SQL
    _losses = ("log_loss",)
    _metrics = metrics.OF_CLASSES

    def __init__(
        self,
        *,
        loss: str = "log_loss",
        learning_rate: float = 0.1,
        n_estimators: int = ROUNDS,
        max_depth: int | None = 6,
        min_samples_split: float = 2,
        min_samples_leaf: float = 20,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        l2_regularization: float = 0.0,
        cat_smooth: float = 10.0,
        subsample: float = 1.0,
        early_stopping: bool | str = False,
        scoring: str | None = "loss",
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = PATIENCE,
        tol: float = 1e-7,
        warm_start: bool = False,
        class_weight: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        min_child_weight: float = 0.0,
        max_iter: int | None = None,
        criterion: str = "friedman_mse",
        min_impurity_decrease: float = 0.0,
        init: None = None,
        ccp_alpha: float = 0.0,
    ) -> None:
        self.loss = loss
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.l2_regularization = l2_regularization
        self.cat_smooth = cat_smooth
        self.subsample = subsample
        self.early_stopping = early_stopping
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.min_child_weight = min_child_weight
        self.max_iter = max_iter
        self.criterion = criterion
        self.min_impurity_decrease = min_impurity_decrease
        self.init = init
        self.ccp_alpha = ccp_alpha

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """Compute each row's raw scores.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, the log-odds of `classes_[1]`. With more, one score for each class,
            whose softmax is the probabilities. For rows on a GPU, it is a CuPy array on that GPU.
        """
        return self._final(X, taken, offset)

    def staged_decision_function(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """Yield the raw scores after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Yields
        ------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            What `decision_function` would give with only the rounds so far.
        """
        return self._each_round(X, taken, offset)

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """Yield the predicted classes after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Yields
        ------
        labels : ndarray of shape (n_samples,)
            What `predict` would give with only the rounds so far.
        """
        return self._each_round(X, self._labels, offset)

    def staged_predict_proba(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """Yield the class probabilities after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Yields
        ------
        probabilities : ndarray of shape (n_samples, n_classes)
            What `predict_proba` would give with only the rounds so far.
        """
        return self._each_round(X, self._probabilities, offset)

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        classes = self._weigh_classes(run.targets, resume)
        objective = objectives.of_classes(run, classes, self._class_weights(classes))
        return objective, {"classes_": classes.labels}

    def _outputs(self) -> tuple[int, int]:
        (classes,) = self.classes_.shape
        return 1 if classes == 2 else max(classes, 3), 1


class GradientBoostingRegressor(OffsetRegressor, TreeRegressor, BoostingModel):
    """Histogram-based gradient boosting for regression.

    Each round fits one tree to the gradients of the loss, and adds it to the predictions. Columns
    are cut into bins, and splits are found from their histograms. Missing values go to the side of
    a split that gains more, and categories are split into two sets.

    Parameters
    ----------
    loss : str, default="squared_error"
        The loss to minimise. "squared_error" predicts the mean, "absolute_error" the median, and
        "quantile" the quantile given by `quantile`. "huber" is quadratic near zero and linear for
        outliers. "poisson", "gamma" and "tweedie" predict the mean through a log link. Their
        targets must be at least 0 and not all 0, and for "gamma" above 0.
    quantile : float or None, default=None
        The quantile to predict, between 0 and 1. It is required with `loss="quantile"`, and
        otherwise ignored.
    huber_delta : float, default=1.0
        With `loss="huber"`, the residual at which the loss turns linear, in the units of `y`.
    power : float, default=1.5
        With `loss="tweedie"`, the variance power, from 1 (Poisson) to 2 (gamma).
    learning_rate : float, default=0.1
        The factor by which each tree's leaf values are shrunk. A lower rate needs more rounds, and
        often generalises better.
    n_estimators : int, default=100
        The maximum number of boosting rounds, each of which builds one tree.
    max_depth : int or None, default=6
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=20
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    max_features : int, float, {"sqrt", "log2"} or None, default=None
        How many columns are searched for each split: a count, a share of the columns, the square
        root or base-2 logarithm of their number, or None for all. Each node draws them anew from
        the columns that vary in it.
    max_bins : int, default=255
        The maximum number of bins that a column is cut into, from 2 to 255. Missing values have one
        more bin of their own.
    categorical_features : list of str, list of int, list of bool or None, default=None
        The columns whose numbers stand for categories: by name, by position or as a mask. Text and
        categorical columns are treated as categories without being listed.
    l2_regularization : float, default=0.0
        The L2 penalty on leaf values, which is added to each leaf's sum of hessians. XGBoost and
        LightGBM call it `reg_lambda`. With the absolute, quantile or Huber loss, a leaf's value
        comes from a quantile of its residuals, and is not penalised.
    cat_smooth : float, default=10.0
        Before a category's levels are ordered for a split, each level's mean gradient is drawn
        towards its node's, as if by this many rows. A split on a category must also gain more than
        one on noise with as many levels would. 0 turns both off.
    subsample : float, default=1.0
        The probability that a row is used in a round, above 0 and at most 1. Rows are drawn anew
        for each round.
    early_stopping : bool or "auto", default=False
        Whether to stop when the validation score no longer improves, and drop the rounds after the
        best one. The score is that of `X_val` if `fit` is given it, and otherwise of a
        `validation_fraction` of the rows. "auto" stops early with `X_val` or over 10,000 rows.
    scoring : str or None, default="loss"
        What early stopping watches: the loss, or a metric under scikit-learn's name, which is "r2",
        "neg_mean_squared_error", "neg_root_mean_squared_error" or "neg_mean_absolute_error". None
        means "r2".
    validation_fraction : float, default=0.1
        The share of the rows that is held out at random for early stopping, between 0 and 1. It is
        not used if `fit` is given `X_val`.
    n_iter_no_change : int or None, default=10
        Early stopping ends the fit after this many rounds in a row without an improvement. None
        is allowed without early stopping.
    tol : float, default=1e-7
        How far the validation score must rise above its best to count as an improvement.
    warm_start : bool, default=False
        Whether a further `fit` keeps the trees and bins of the last one, and adds rounds up to
        `n_estimators`. The loss must be the same.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the rows drawn for each round and the columns drawn for each split. An int gives the
        same model on every fit; None draws from NumPy's global state. Only an int changes which
        rows are held out for early stopping.
    n_jobs : int or None, default=None
        The CPU threads of a fit. None or a negative number takes the `threads` setting, which by
        default is all cores. The model does not depend on it.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    max_leaf_nodes : int or None, default=None
        The maximum number of leaves of a tree, which then grows best first: the leaf whose split
        gains most is split next. `max_depth` still holds. None sets no limit.
    monotonic_cst : array-like of shape (n_features,), dict or None, default=None
        For each column, 1 if the prediction may only rise with it,
        -1 if it may only fall, and 0 for no constraint. A dict maps some columns, by name or
        position, to those. A categorical column cannot be constrained.
    interaction_cst : list of lists of columns, "pairwise", "no_interactions" or None, default=None
        Sets of columns, by name or position. The columns on a path from a tree's root are all in
        one set, and those in no set form a further one. "pairwise" allows a path any two columns,
        and "no_interactions" any one.
    min_child_weight : float, default=0.0
        The minimum sum of hessians in a leaf, as in XGBoost. With the squared error, that is the
        sum of its rows' weights.
    max_iter : int or None, default=None
        The name of `n_estimators` in scikit-learn's histogram-based boosting. It counts only while
        `n_estimators` is left at its default.
    criterion : {"friedman_mse", "squared_error"}, default="friedman_mse"
        It has no effect: a split's gain comes from the gradients and hessians of the loss.
    min_impurity_decrease : float, default=0.0
        Only 0. See `max_leaf_nodes` and `l2_regularization`.
    init : None, default=None
        Only None: boosting starts from the best constant. Pass another model's raw scores to `fit`
        as `offset`.
    ccp_alpha : float, default=0.0
        Only 0, as trees are not pruned. Limit their growth instead, such as by `max_leaf_nodes`.
    alpha : float or None, default=None
        The name of `quantile` in scikit-learn's `GradientBoostingRegressor`. Give one or the
        other.

    Attributes
    ----------
    n_iter_ : int
        The number of rounds that were run, including those kept by a warm start.
    best_iteration_ : int or None
        With early stopping, the number of rounds that were kept; otherwise None.
    validation_loss_ : ndarray or None
        With early stopping, the validation loss after each round of the last fit; otherwise None.
    validation_score_ : ndarray or None
        Likewise the metric of `scoring`, or the negative of the loss. Greater is better.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of all splits. All are zero if there was no split.
    n_estimators_ : int
        The number of rounds that the model has, after any early stopping.
    n_trees_per_iteration_ : int
        The number of trees in a round.
    max_features_ : int
        The number of columns that `max_features` stands for.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        The names of the columns. A tree takes a categorical column whole, so there is one name for
        each.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > 0, 10.0, 2.0)
    >>> model = gg.GradientBoostingRegressor(n_estimators=20, learning_rate=0.5).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).round(1).tolist()
    [2.0, 10.0]
    """

    _algorithm = "gradient_boosting_regressor"
    _sql = _SQL._replace(task=REGRESSION)
    _losses = objectives.REGRESSION_LOSSES
    _metrics = metrics.OF_NUMBERS

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        quantile: float | None = None,
        huber_delta: float = 1.0,
        power: float = 1.5,
        learning_rate: float = 0.1,
        n_estimators: int = ROUNDS,
        max_depth: int | None = 6,
        min_samples_split: float = 2,
        min_samples_leaf: float = 20,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        l2_regularization: float = 0.0,
        cat_smooth: float = 10.0,
        subsample: float = 1.0,
        early_stopping: bool | str = False,
        scoring: str | None = "loss",
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = PATIENCE,
        tol: float = 1e-7,
        warm_start: bool = False,
        random_state: Any = None,
        n_jobs: int | None = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        min_child_weight: float = 0.0,
        max_iter: int | None = None,
        criterion: str = "friedman_mse",
        min_impurity_decrease: float = 0.0,
        init: None = None,
        ccp_alpha: float = 0.0,
        alpha: float | None = None,
    ) -> None:
        self.loss = loss
        self.quantile = quantile
        self.huber_delta = huber_delta
        self.power = power
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.l2_regularization = l2_regularization
        self.cat_smooth = cat_smooth
        self.subsample = subsample
        self.early_stopping = early_stopping
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.min_child_weight = min_child_weight
        self.max_iter = max_iter
        self.criterion = criterion
        self.min_impurity_decrease = min_impurity_decrease
        self.init = init
        self.ccp_alpha = ccp_alpha
        self.alpha = alpha

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """Yield the predictions after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Yields
        ------
        predictions : ndarray of shape (n_samples,)
            What `predict` would give with only the rounds so far.
        """
        return self._each_round(X, taken, offset)

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        if self.loss == "huber":
            parameters.supported("alpha", self.alpha, (None,), "set the threshold by huber_delta")
        elif self.loss != "quantile" and self.alpha not in (None, _SKLEARN_ALPHA):
            warn(
                f"alpha={self.alpha!r} has no effect unless loss='quantile'; the penalty is "
                "l2_regularization",
                ParameterWarning,
            )
        return objectives.of_numbers(self, run, self._target(run)), {}
