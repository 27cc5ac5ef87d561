"""Impute numbers and encode text, for a forest."""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder

rng = np.random.default_rng(0)
X = pd.DataFrame({"spend": rng.lognormal(3, 1, 1200), "plan": rng.choice(["a", "b", "c"], 1200)})
y = (X.spend * rng.lognormal(0, 0.2, 1200) < X.plan.map({"a": 5, "b": 12, "c": 30})).astype(int)
X.loc[::25, "spend"] = np.nan
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

columns = ColumnTransformer(
    [("numbers", SimpleImputer(), ["spend"]), ("text", OneHotEncoder(), ["plan"])]
)
forest = RandomForestClassifier(
    30, min_samples_leaf=5, class_weight="balanced", oob_score=True, n_jobs=-1, random_state=0
)
model = Pipeline([("columns", columns), ("forest", forest)]).fit(X_train, y_train)
assert forest.n_classes_ == 2 and forest.oob_score_ > 0.85
score = f1_score(y_test, model.predict(X_test), average="weighted")
