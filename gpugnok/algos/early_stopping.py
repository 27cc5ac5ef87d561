"""The rule by which an iterative fit stops early, and the iteration that it keeps."""

import math
from dataclasses import dataclass


@dataclass
class EarlyStopping:
    """Stop once `patience` iterations in a row have not lowered the best loss by `tol`."""

    patience: int
    tol: float
    best_loss: float = math.inf
    #: Counted from 1. A gain below `tol` makes an iteration the best, but does not renew patience.
    best_iteration: int = 0
    _iterations: int = 0
    _stale: int = 0

    def update(self, loss: float) -> bool:
        """Record the next iteration's loss, and say whether it is the best so far."""
        self._iterations += 1
        self._stale = 0 if loss < self.best_loss - self.tol else self._stale + 1
        if is_best := loss < self.best_loss:
            self.best_loss, self.best_iteration = loss, self._iterations
        return is_best

    @property
    def should_stop(self) -> bool:
        return self._stale >= self.patience
