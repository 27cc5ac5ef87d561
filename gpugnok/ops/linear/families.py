"""The families of generalised linear models: what a row's score and target make of its loss.

Apart from the classes of logistic regression, every family is a Tweedie distribution, whose
variance is the mean μ to some power p. With a = μ^(2−p), b = y·μ^(1−p) and c = max(y, 0)^(2−p),

    half the deviance = (a − c) / (2 − p) − (b − c) / (1 − p),

where a quotient whose divisor is zero becomes c·log(μ / y). Its derivative by log μ is a − b. So
the kernels have one formula, and a family is the numbers that `Family.constants` puts into it.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType


class Link(IntEnum):
    """How a score gives the mean. kernels/linear/logistic.cuh has the same numbers."""

    LOGIT = 0
    LOG = 1
    #: For a mean that must be positive. Any other score has an infinite loss.
    IDENTITY = 2
    #: The identity at power 0, where the mean may have either sign.
    LINEAR = 3


#: The places of the numbers in `Family.constants`.
A_POWER, B_POWER, A_LOSS, B_LOSS, LOG_LOSS, A_HESSIAN, B_HESSIAN, PEARSON = range(8)


class Family(NamedTuple):
    link: Link
    power: float = 0.0

    def constants(self, dtype: DType, inference: bool = False) -> Array:
        """For `inference`, the loss is Pearson's (y − μ)² / μ^p, and the hessian is Fisher's.

        Fisher's expected hessian also stands in wherever the observed one can be negative.
        """
        a, b = 2 - self.power, 1 - self.power
        observed = self.link == Link.LOG and a >= 0 >= b and not inference
        loss = a and 1 / a, b and -1 / b, (a == 0) - (b == 0)
        return np.array([a, b, *loss, *((a, -b) if observed else (1, 0)), inference], dtype)

    def allows(self, target: float) -> bool:
        return self.power <= 0 or target > 0 or (target == 0 and self.power < 2)

    def information(self, mean: float) -> float:
        """Fisher's hessian, by the score, of a row with this mean."""
        if self.link == Link.LINEAR:
            return 1.0
        return float(np.float64(mean) ** (2 * (self.link == Link.LOG) - self.power))


def tweedie(power: float, log_link: bool) -> Family:
    return Family(Link.LOG if log_link else Link.IDENTITY if power else Link.LINEAR, power)


#: Binomial for two classes, and multinomial for more.
LOGISTIC = Family(Link.LOGIT)
GAUSSIAN = tweedie(0.0, log_link=False)
POISSON = tweedie(1.0, log_link=True)
GAMMA = tweedie(2.0, log_link=True)
