"""Data for the tests of linear models and PCA. One width serves most, so few kernels are built."""

import numpy as np

WIDTH = 5


def regression(rows=2500, width=WIDTH, dtype="float64", seed=0):
    """Mildly correlated columns, off centre, and a noisy linear target."""
    generator = np.random.default_rng(seed)
    mixing = np.eye(width) + generator.normal(0, 0.3 * width**-0.5, (width, width))
    X = generator.normal(size=(rows, width)) @ mixing + generator.normal(0, 2, width)
    y = X @ generator.normal(size=width) + 3 + generator.normal(size=rows)
    return X.astype(dtype), y.astype(dtype)


def classification(classes, rows=2500, width=WIDTH, dtype="float64", seed=0):
    """Labels drawn from a softmax whose scores have about unit variance."""
    X, _ = regression(rows, width, dtype, seed)
    generator = np.random.default_rng([seed, classes])
    scores = (X - X.mean(axis=0)) @ generator.normal(0, width**-0.5, (width, classes))
    return X, (scores + generator.gumbel(size=scores.shape)).argmax(axis=1)


def one_hot(rows=3000, dtype="float64", seed=0):
    """Skewed numbers on three scales, and a column for every level of three uneven categories."""
    generator = np.random.default_rng(seed)
    numbers = generator.lognormal(size=(rows, 3)) * [1, 1000, 0.01]
    codes = [np.minimum(generator.geometric(2 / k, rows), k) - 1 for k in (3, 12, 30)]
    X = np.hstack([numbers, *(code[:, None] == np.unique(code) for code in codes)])
    effects = generator.normal(size=X.shape[1]) / np.maximum(X.std(axis=0), 0.3)
    return X.astype(dtype), (X @ effects + generator.standard_t(4, rows)).astype(dtype)


def uneven_weights(rows):
    return np.random.default_rng(1).choice([0, 0.25, 1, 6], rows)


def fitted(model):
    """Every public fitted attribute that is made of numbers."""
    found = {n: np.asarray(v) for n, v in vars(model).items() if n[-1] == "_" and n != "report_"}
    return {name: value for name, value in found.items() if value.dtype.kind in "biuf"}


def fitted_bits(model):
    return {name: (v.dtype, v.shape, v.tobytes()) for name, v in fitted(model).items()}


def gap(found, expected):
    """The largest difference, over the largest expected value."""
    assert np.shape(found) == np.shape(expected)
    return np.abs(np.subtract(found, expected, dtype=float)).max() / (np.abs(expected).max() or 1.0)


def assert_alike(model, expected, tolerance):
    assert fitted(model).keys() == fitted(expected).keys()
    for name, value in fitted(expected).items():
        found = fitted(model)[name]
        assert np.array_equal(np.isnan(found), np.isnan(value)), name
        assert gap(np.nan_to_num(found), np.nan_to_num(value)) <= tolerance, name
