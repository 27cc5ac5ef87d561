"""Stack a linear model and boosting, and predict an upper quantile."""

from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor, StackingRegressor
from sklearn.linear_model import LinearRegression, Ridge

X, y = make_friedman1(1200, 5, noise=1, random_state=0)
settings = {"n_estimators": 30, "max_depth": 3, "learning_rate": 0.3, "random_state": 0}
upper = GradientBoostingRegressor(loss="quantile", alpha=0.9, **settings).fit(X, y)
assert upper.n_estimators_ == 30 and 0.85 < (y <= upper.predict(X)).mean() < 0.95
members = [("ridge", Ridge(solver="cholesky")), ("trees", GradientBoostingRegressor(**settings))]
stack = StackingRegressor(members, LinearRegression(n_jobs=-1), cv=2).fit(X[:800], y[:800])
score = stack.score(X[800:], y[800:])
