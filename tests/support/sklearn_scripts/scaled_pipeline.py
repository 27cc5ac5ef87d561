"""Scale, project and classify, and cross-validate the whole."""

from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
model = make_pipeline(
    StandardScaler(),
    PCA(n_components=0.95, svd_solver="full", random_state=0),
    LogisticRegression(penalty="l2", solver="lbfgs", max_iter=500, random_state=0),
).set_output(transform="pandas")
results = cross_validate(model, X, y, cv=3, scoring=["accuracy", "roc_auc"], return_estimator=True)
assert results["estimator"][0][-1].feature_names_in_[0] == "pca0"
score = results["test_roc_auc"].mean()
