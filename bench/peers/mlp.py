"""A ReLU network for two classes, trained by Adam in other libraries from given weights.

Every fit ends with its weights on the host, under scikit-learn's names.
"""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from bench.rows import to_host
from bench.spec import Call
from gpugnok.arrays import Array

# The defaults of scikit-learn, and ours.
_RATE, _BETA_1, _BETA_2, _EPSILON, _ALPHA = 1e-3, 0.9, 0.999, 1e-8, 1e-4


@dataclass(frozen=True)
class Plan:
    #: Each layer's starting matrix, with the biases in its last row.
    layers: list[Array]
    batch_size: int
    epochs: int
    shuffle: bool = True

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "hidden_layer_sizes": tuple(layer.shape[1] for layer in self.layers[:-1]),
            "batch_size": self.batch_size,
            "max_iter": self.epochs,
            "n_iter_no_change": self.epochs,
            "shuffle": self.shuffle,
            "random_state": 0,
        }


@contextmanager
def cut_short() -> Iterator[None]:
    """Fits end after a fixed number of epochs, and need not say so."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield


def _fitted(coefs: list[Array], intercepts: list[Array], losses: list[float]) -> Any:
    return SimpleNamespace(coefs_=coefs, intercepts_=intercepts, loss_curve_=losses)


def sklearn_fit(X: Array, y: Array, plan: Plan) -> Call:
    """Only a warm start takes given weights, so a fit on two rows comes first."""
    primed = MLPClassifier(**{**plan.settings, "batch_size": 2})
    with cut_short():
        primed.fit(X[:2], [0, 1])
    primed.set_params(batch_size=min(plan.batch_size, len(X)), warm_start=True)
    primed.set_params(n_iter_no_change=3 * plan.epochs).loss_curve_.clear()
    primed.coefs_ = [layer[:-1] for layer in plan.layers]
    primed.intercepts_ = [layer[-1] for layer in plan.layers]
    return cut_short()(lambda: copy.deepcopy(primed).fit(X, y))


def plain_fit(xp: Any, X: Any, y: Any, plan: Plan) -> Any:
    """`xp` is CuPy or NumPy. All parameters lie in one vector, so Adam costs few launches."""
    vector = xp.concatenate([xp.asarray(layer).ravel() for layer in plan.layers])
    gradient, means, squares, decays = (xp.zeros_like(vector) for _ in range(4))
    layers, gradients = _split(vector, plan), _split(gradient, plan)
    for decay in _split(decays, plan):
        decay[:-1] = _ALPHA
    generator, losses, steps = xp.random.RandomState(0), [], 0
    for _ in range(plan.epochs):
        order = generator.permutation(len(X)) if plan.shuffle else xp.arange(len(X))
        loss = xp.zeros(())
        for top in range(0, len(X), plan.batch_size):
            batch = order[top : top + plan.batch_size]
            values, truth = [X[batch]], y[batch][:, None]
            for layer in layers[:-1]:
                values.append(xp.maximum(values[-1] @ layer[:-1] + layer[-1], 0))
            scores = values[-1] @ layers[-1][:-1] + layers[-1][-1]
            normaliser = xp.logaddexp(scores, 0)
            loss += (normaliser - scores * truth).sum()
            residuals = xp.exp(scores - normaliser) - truth
            for at in reversed(range(len(layers))):
                xp.matmul(values[at].T, residuals, out=gradients[at][:-1])
                residuals.sum(axis=0, out=gradients[at][-1])
                if at:
                    residuals = residuals @ layers[at][:-1].T * (values[at] > 0)
            slope, steps = (gradient + decays * vector) / len(batch), steps + 1
            means += (1 - _BETA_1) * (slope - means)
            squares += (1 - _BETA_2) * (slope * slope - squares)
            rate = _RATE * math.sqrt(1 - _BETA_2**steps) / (1 - _BETA_1**steps)
            vector -= rate * means / (xp.sqrt(squares) + _EPSILON)
        losses.append(float(loss) / len(X))
    found = _split(to_host(vector), plan)
    return _fitted([layer[:-1] for layer in found], [layer[-1] for layer in found], losses)


def _split(vector: Any, plan: Plan) -> list[Any]:
    views, first = [], 0
    for layer in plan.layers:
        views.append(vector[first : first + layer.size].reshape(layer.shape))
        first += layer.size
    return views


def torch_fit(torch: Any, X: Any, y: Any, plan: Plan) -> Any:
    """Eager mode at its quickest: rows on the device, fused Adam, and one wait an epoch."""
    functional, device = torch.nn.functional, X.device
    matrices = [torch.tensor(layer[:-1].T.copy(), device=device) for layer in plan.layers]
    biases = [torch.tensor(layer[-1], device=device) for layer in plan.layers]
    for tensor in (*matrices, *biases):
        tensor.requires_grad_()
    groups = [{"params": matrices, "weight_decay": _ALPHA / plan.batch_size}, {"params": biases}]
    adam = torch.optim.Adam(groups, _RATE, (_BETA_1, _BETA_2), _EPSILON, fused=True)
    generator, losses = torch.Generator(device).manual_seed(0), []
    for _ in range(plan.epochs):
        if plan.shuffle:
            order = torch.randperm(len(X), generator=generator, device=device)
        else:
            order = torch.arange(len(X), device=device)
        total = torch.zeros((), dtype=torch.float64, device=device)
        for batch in order.split(plan.batch_size):
            values = X[batch]
            for at, layer in enumerate(zip(matrices, biases, strict=True)):
                values = functional.linear(values.relu() if at else values, *layer)
            loss = functional.binary_cross_entropy_with_logits(values[:, 0], y[batch])
            adam.zero_grad()
            loss.backward()
            adam.step()
            total.add_(loss.detach(), alpha=len(batch))
        losses.append(float(total) / len(X))
    coefs = [matrix.detach().cpu().numpy().T for matrix in matrices]
    return _fitted(coefs, [bias.detach().cpu().numpy() for bias in biases], losses)
