"""Classical models trained on GPUs as fast as memory can be read.

Names load on first use, so importing the package costs nothing and needs no GPU.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpugnok import testing
    from gpugnok.config import config_context, set_config
    from gpugnok.data.dataset import Dataset
    from gpugnok.data.running import run
    from gpugnok.data.sources import Source, query, read
    from gpugnok.errors import (
        DataWarning,
        DeviceError,
        FallbackWarning,
        InputError,
        ParameterWarning,
        StatementWarning,
        TrainingCancelled,
        UnseenCategoryWarning,
    )
    from gpugnok.estimators.arima import ARIMA
    from gpugnok.estimators.boosting import GradientBoostingClassifier, GradientBoostingRegressor
    from gpugnok.estimators.elastic_net import ElasticNet, Lasso
    from gpugnok.estimators.forests import (
        DecisionTreeClassifier,
        DecisionTreeRegressor,
        RandomForestClassifier,
        RandomForestRegressor,
    )
    from gpugnok.estimators.glm import GammaRegressor, PoissonRegressor, TweedieRegressor
    from gpugnok.estimators.kmeans import KMeans
    from gpugnok.estimators.linear import LinearRegression
    from gpugnok.estimators.loading import load
    from gpugnok.estimators.logistic import LogisticRegression
    from gpugnok.estimators.many import fit_many
    from gpugnok.estimators.mlp import MLPClassifier, MLPRegressor
    from gpugnok.estimators.moments import Moments
    from gpugnok.estimators.pca import PCA
    from gpugnok.estimators.ridge import Ridge
    from gpugnok.search.backtesting import backtest
    from gpugnok.search.grid import GridSearch
    from gpugnok.sqlgate import connect

__version__ = "0.1.0"

__all__ = [
    "ARIMA",
    "PCA",
    "DataWarning",
    "Dataset",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "DeviceError",
    "ElasticNet",
    "FallbackWarning",
    "GammaRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "GridSearch",
    "InputError",
    "KMeans",
    "Lasso",
    "LinearRegression",
    "LogisticRegression",
    "MLPClassifier",
    "MLPRegressor",
    "Moments",
    "ParameterWarning",
    "PoissonRegressor",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "Ridge",
    "Source",
    "StatementWarning",
    "TrainingCancelled",
    "TweedieRegressor",
    "UnseenCategoryWarning",
    "backtest",
    "config_context",
    "connect",
    "fit_many",
    "load",
    "query",
    "read",
    "run",
    "set_config",
    "testing",
]

_HOMES = {
    "ARIMA": "estimators.arima",
    "DecisionTreeClassifier": "estimators.forests",
    "DecisionTreeRegressor": "estimators.forests",
    "GradientBoostingClassifier": "estimators.boosting",
    "GradientBoostingRegressor": "estimators.boosting",
    "MLPClassifier": "estimators.mlp",
    "MLPRegressor": "estimators.mlp",
    "RandomForestClassifier": "estimators.forests",
    "RandomForestRegressor": "estimators.forests",
    "Source": "data.sources",
    "query": "data.sources",
    "read": "data.sources",
    "run": "data.running",
    "Dataset": "data.dataset",
    "DeviceError": "errors",
    "DataWarning": "errors",
    "ParameterWarning": "errors",
    "StatementWarning": "errors",
    "UnseenCategoryWarning": "errors",
    "FallbackWarning": "errors",
    "GammaRegressor": "estimators.glm",
    "PoissonRegressor": "estimators.glm",
    "TweedieRegressor": "estimators.glm",
    "GridSearch": "search.grid",
    "InputError": "errors",
    "KMeans": "estimators.kmeans",
    "LinearRegression": "estimators.linear",
    "Ridge": "estimators.ridge",
    "Lasso": "estimators.elastic_net",
    "ElasticNet": "estimators.elastic_net",
    "LogisticRegression": "estimators.logistic",
    "Moments": "estimators.moments",
    "PCA": "estimators.pca",
    "TrainingCancelled": "errors",
    "backtest": "search.backtesting",
    "config_context": "config",
    "connect": "sqlgate",
    "fit_many": "estimators.many",
    "load": "estimators.loading",
    "set_config": "config",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("gpugnok.testing")
    if name in _HOMES:
        return getattr(import_module(f"gpugnok.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gpugnok' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
