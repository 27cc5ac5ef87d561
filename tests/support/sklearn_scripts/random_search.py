"""Draw the penalty of an elastic net on polynomial features."""

from scipy.stats import loguniform, uniform
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

X, y = load_diabetes(return_X_y=True)
model = make_pipeline(
    PolynomialFeatures(include_bias=False),
    StandardScaler(),
    ElasticNet(selection="random", random_state=0),
)
space = {"elasticnet__alpha": loguniform(0.1, 10), "elasticnet__l1_ratio": uniform(0.5, 0.5)}
score = RandomizedSearchCV(model, space, n_iter=4, cv=3, random_state=0).fit(X, y).best_score_
