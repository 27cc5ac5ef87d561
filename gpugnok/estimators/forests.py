"""`gpugnok.DecisionTreeClassifier`, `RandomForestClassifier`, and their regressors."""

from typing import Any

from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared.forest_model import (
    AveragedClassifier,
    AveragedRegressor,
    ForestModel,
    SingleTree,
)
from gpugnok.estimators.shared.tasks import CLASSIFICATION, REGRESSION

_TREE = SqlType(("decision_tree",), CLASSIFICATION, weights="importances")
_FOREST = _TREE._replace(names=("random_forest",), spellings={"max_iters": "n_estimators"})


class DecisionTreeClassifier(AveragedClassifier, SingleTree):
    """A decision tree for classification, whose splits lower the Gini impurity or the entropy.

    Columns are cut into bins, and splits are found from their histograms. Missing values go to the
    side of a split that gains more, and categories are split into two sets.

    Parameters
    ----------
    max_depth : int or None, default=None
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=1
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    min_weight_fraction_leaf : float, default=0.0
        The minimum share of the rows' total weight that a leaf holds, from 0 to 0.5.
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
    class_weight : dict, "balanced" or None, default=None
        A weight for each class label, which multiplies `sample_weight`. "balanced" gives every
        class the same total weight. None, or a label that is left out, means a weight of 1.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the columns drawn for each split. An int gives the same model on every fit; None draws
        from NumPy's global state.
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
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits lower. "entropy" and "log_loss" both mean the entropy, in bits.
    min_impurity_decrease : float, default=0.0
        The least that a split must lower the impurity, times its node's share of the tree's weight.
    splitter : {"best"}, default="best"
        Each split is the best of the columns searched. `max_features` draws those at random.
    ccp_alpha : float, default=0.0
        Only 0, as trees are not pruned. Limit their growth instead, such as by `max_leaf_nodes`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of all splits. All are zero if there was no split.
    n_classes_ : int
        The number of classes.
    n_outputs_ : int
        The number of targets, which is 1.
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
    >>> model = gg.DecisionTreeClassifier(max_depth=3).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).tolist()
    ['left', 'right']
    >>> model.get_n_leaves()
    2
    """

    _algorithm = "decision_tree_classifier"
    _sql = _TREE

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        class_weight: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        criterion: str = "gini",
        min_impurity_decrease: float = 0.0,
        splitter: str = "best",
        ccp_alpha: float = 0.0,
    ) -> None:
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.class_weight = class_weight
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.criterion = criterion
        self.min_impurity_decrease = min_impurity_decrease
        self.splitter = splitter
        self.ccp_alpha = ccp_alpha


class DecisionTreeRegressor(AveragedRegressor, SingleTree):
    """A decision tree for regression, whose splits minimise the squared error.

    Columns are cut into bins, and splits are found from their histograms. Missing values go to the
    side of a split that gains more, and categories are split into two sets.

    Parameters
    ----------
    max_depth : int or None, default=None
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=1
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    min_weight_fraction_leaf : float, default=0.0
        The minimum share of the rows' total weight that a leaf holds, from 0 to 0.5.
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
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the columns drawn for each split. An int gives the same model on every fit; None draws
        from NumPy's global state.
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
    criterion : {"squared_error", "friedman_mse"}, default="squared_error"
        The impurity that splits lower. Both names mean the squared error.
    min_impurity_decrease : float, default=0.0
        The least that a split must lower the impurity, times its node's share of the tree's weight.
    splitter : {"best"}, default="best"
        Each split is the best of the columns searched. `max_features` draws those at random.
    ccp_alpha : float, default=0.0
        Only 0, as trees are not pruned. Limit their growth instead, such as by `max_leaf_nodes`.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of all splits. All are zero if there was no split.
    n_outputs_ : int
        The number of targets, which is 1.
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
    >>> model = gg.DecisionTreeRegressor(max_depth=1).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).round(1).tolist()
    [2.0, 10.0]
    >>> model.feature_importances_
    array([1., 0.])
    """

    _algorithm = "decision_tree_regressor"
    _sql = _TREE._replace(task=REGRESSION)

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        criterion: str = "squared_error",
        min_impurity_decrease: float = 0.0,
        splitter: str = "best",
        ccp_alpha: float = 0.0,
    ) -> None:
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.criterion = criterion
        self.min_impurity_decrease = min_impurity_decrease
        self.splitter = splitter
        self.ccp_alpha = ccp_alpha


class RandomForestClassifier(AveragedClassifier, ForestModel):
    """A random forest for classification, which averages its trees' class probabilities.

    Each tree's splits lower an impurity. Columns are cut into bins, and splits are found from
    their histograms. Missing values go to the side of a split that gains more, and categories are
    split into two sets.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_depth : int or None, default=None
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=1
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    min_weight_fraction_leaf : float, default=0.0
        The minimum share of the rows' total weight that a leaf holds, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2"} or None, default="sqrt"
        How many columns are searched for each split: a count, a share of the columns, the square
        root or base-2 logarithm of their number, or None for all. Each node draws them anew from
        the columns that vary in it.
    max_bins : int, default=255
        The maximum number of bins that a column is cut into, from 2 to 255. Missing values have one
        more bin of their own.
    categorical_features : list of str, list of int, list of bool or None, default=None
        The columns whose numbers stand for categories: by name, by position or as a mask. Text and
        categorical columns are treated as categories without being listed.
    bootstrap : bool, default=True
        Whether each tree is trained on a bootstrap sample, in which every row is weighted by a
        Poisson count of mean one. If false, each tree sees all rows.
    max_samples : int, float or None, default=None
        The expected size of a bootstrap sample: a count, or a share of the rows of positive weight.
        None is all of them. It needs `bootstrap=True`.
    oob_score : bool, default=False
        Whether to predict each training row by the trees that did not draw it, which estimates the
        score on new rows. It needs `bootstrap=True`.
    warm_start : bool, default=False
        Whether a further `fit` keeps the trees and bins of the last one, and adds trees up to
        `n_estimators`.
    class_weight : dict, "balanced" or None, default=None
        A weight for each class label, which multiplies `sample_weight`. "balanced" gives every
        class the same total weight. None, or a label that is left out, means a weight of 1.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the bootstrap samples and the columns drawn for each split. An int gives the same
        model on every fit; None draws from NumPy's global state.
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
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits lower. "entropy" and "log_loss" both mean the entropy, in bits.
    min_impurity_decrease : float, default=0.0
        The least that a split must lower the impurity, times its node's share of the tree's weight.
    ccp_alpha : float, default=0.0
        Only 0, as trees are not pruned. Limit their growth instead, such as by `max_leaf_nodes`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    oob_score_ : float
        With `oob_score`, the weighted accuracy of the out-of-bag predictions.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes)
        With `oob_score`, each training row's out-of-bag probabilities; NaN if all trees drew it.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of a tree's splits, averaged over the trees. All are zero if
        there was no split.
    n_classes_ : int
        The number of classes.
    n_outputs_ : int
        The number of targets, which is 1.
    estimators_ : list of DecisionTreeClassifier
        The trees, each as a fitted model. The list is built on each access.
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
    >>> model = gg.RandomForestClassifier(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).tolist()
    ['left', 'right']
    """

    _algorithm = "random_forest_classifier"
    _sql = _FOREST
    _tree_class = DecisionTreeClassifier

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = "sqrt",
        max_bins: int = 255,
        categorical_features: Any = None,
        bootstrap: bool = True,
        max_samples: int | float | None = None,
        oob_score: bool = False,
        warm_start: bool = False,
        class_weight: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        criterion: str = "gini",
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.bootstrap = bootstrap
        self.max_samples = max_samples
        self.oob_score = oob_score
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.criterion = criterion
        self.min_impurity_decrease = min_impurity_decrease
        self.ccp_alpha = ccp_alpha


class RandomForestRegressor(AveragedRegressor, ForestModel):
    """A random forest for regression, which averages its trees' predictions.

    Each tree minimises the squared error. Columns are cut into bins, and splits are found from
    their histograms. Missing values go to the side of a split that gains more, and categories are
    split into two sets.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_depth : int or None, default=None
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=1
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    min_weight_fraction_leaf : float, default=0.0
        The minimum share of the rows' total weight that a leaf holds, from 0 to 0.5.
    max_features : int, float, {"sqrt", "log2"} or None, default=1.0
        How many columns are searched for each split: a count, a share of the columns, the square
        root or base-2 logarithm of their number, or None for all. Each node draws them anew from
        the columns that vary in it.
    max_bins : int, default=255
        The maximum number of bins that a column is cut into, from 2 to 255. Missing values have one
        more bin of their own.
    categorical_features : list of str, list of int, list of bool or None, default=None
        The columns whose numbers stand for categories: by name, by position or as a mask. Text and
        categorical columns are treated as categories without being listed.
    bootstrap : bool, default=True
        Whether each tree is trained on a bootstrap sample, in which every row is weighted by a
        Poisson count of mean one. If false, each tree sees all rows.
    max_samples : int, float or None, default=None
        The expected size of a bootstrap sample: a count, or a share of the rows of positive weight.
        None is all of them. It needs `bootstrap=True`.
    oob_score : bool, default=False
        Whether to predict each training row by the trees that did not draw it, which estimates the
        score on new rows. It needs `bootstrap=True`.
    warm_start : bool, default=False
        Whether a further `fit` keeps the trees and bins of the last one, and adds trees up to
        `n_estimators`.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the bootstrap samples and the columns drawn for each split. An int gives the same
        model on every fit; None draws from NumPy's global state.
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
    criterion : {"squared_error", "friedman_mse"}, default="squared_error"
        The impurity that splits lower. Both names mean the squared error.
    min_impurity_decrease : float, default=0.0
        The least that a split must lower the impurity, times its node's share of the tree's weight.
    ccp_alpha : float, default=0.0
        Only 0, as trees are not pruned. Limit their growth instead, such as by `max_leaf_nodes`.

    Attributes
    ----------
    oob_score_ : float
        With `oob_score`, the weighted R² of the out-of-bag predictions.
    oob_prediction_ : ndarray of shape (n_samples,)
        With `oob_score`, each training row's out-of-bag prediction; NaN if all trees drew it.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of a tree's splits, averaged over the trees. All are zero if
        there was no split.
    n_outputs_ : int
        The number of targets, which is 1.
    estimators_ : list of DecisionTreeRegressor
        The trees, each as a fitted model. The list is built on each access.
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
    >>> model = gg.RandomForestRegressor(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).round(1).tolist()
    [2.0, 10.0]
    """

    _algorithm = "random_forest_regressor"
    _sql = _FOREST._replace(task=REGRESSION)
    _tree_class = DecisionTreeRegressor

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = 1.0,
        max_bins: int = 255,
        categorical_features: Any = None,
        bootstrap: bool = True,
        max_samples: int | float | None = None,
        oob_score: bool = False,
        warm_start: bool = False,
        random_state: Any = None,
        n_jobs: int | None = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        criterion: str = "squared_error",
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.bootstrap = bootstrap
        self.max_samples = max_samples
        self.oob_score = oob_score
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.criterion = criterion
        self.min_impurity_decrease = min_impurity_decrease
        self.ccp_alpha = ccp_alpha
