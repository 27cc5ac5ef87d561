"""Tune a tree by two metrics, and look for overfitting."""

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.tree import DecisionTreeClassifier

X, y = load_breast_cancer(return_X_y=True)
search = GridSearchCV(
    DecisionTreeClassifier(splitter="best", ccp_alpha=0.0, min_samples_leaf=10, random_state=0),
    {"max_depth": [1, 4], "criterion": ["gini", "entropy"]},
    scoring={"auc": "roc_auc", "accuracy": "accuracy"},
    refit="auc",
    cv=StratifiedKFold(3, shuffle=True, random_state=0),
    n_jobs=1,
    return_train_score=True,
    error_score="raise",
).fit(X, y)
results = pd.DataFrame(search.cv_results_)
assert (results.mean_train_accuracy > results.mean_test_accuracy).all()
assert search.best_estimator_.get_depth() == 4
score = search.best_score_
