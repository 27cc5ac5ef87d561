"""Calibrate the probabilities of boosting, and tune its threshold."""

from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import brier_score_loss
from sklearn.model_selection import TunedThresholdClassifierCV, train_test_split

X, y = make_classification(1500, 6, weights=[0.8], random_state=0)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = HistGradientBoostingClassifier(
    max_iter=20, max_leaf_nodes=8, early_stopping="auto", random_state=0
)
tuned = TunedThresholdClassifierCV(model, cv=2).fit(X_train, y_train)
assert tuned.best_threshold_ < 0.5
calibrated = CalibratedClassifierCV(model, method="sigmoid", cv=2).fit(X_train, y_train)
score = 1 - brier_score_loss(y_test, calibrated.predict_proba(X_test)[:, 1])
