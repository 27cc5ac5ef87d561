"""Choosing the integer units of the gradient pairs, so that an outlier does not blur the rest."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.tree.gradients import MAGNITUDE_OF_ONE, Quantization, TreeObjective
from gpugnok.ops.tree.growth import GRADIENT_BITS, HESSIAN_BITS

#: Boosting on more rows than this uses *narrow* pairs, which a GPU adds with two 32-bit atomics.
#: Its leaves then hold so many rows that their rounding errors cancel.
NARROW_ROWS = 1 << 14
_NARROW_HESSIAN_BITS = 16

# Up to this share of the rows may be outliers. All the others keep at least these bits: where the
# outliers would leave them fewer, those are clipped.
_OUTLIER_SHARE, _LEAST_BULK_BITS = 1 / 32, 19
# Boosting's scales are a round old, so they leave room for the sizes to grow by this factor.
_HEADROOM = 4.0


def power_of_two_under(limit: float, bound: float) -> float:
    """The largest power of two that keeps `bound` below `limit`, itself a power of two."""
    return limit * 2.0 ** -min(max(math.frexp(bound)[1], -900), 1023)


def peak_and_bulk(magnitudes: Array) -> tuple[float, float]:
    """Bounds on all the counted sizes, and on all but the outliers."""
    from_the_top = magnitudes[::-1].cumsum()
    if not (count := from_the_top.item(-1)):
        return 1.0, 1.0
    outliers = min(math.ceil(count * _OUTLIER_SHARE), count - 1)
    peak, bulk = from_the_top.searchsorted((0, outliers), "right").tolist()
    top = len(magnitudes) - MAGNITUDE_OF_ONE
    return 2.0 ** (top - peak), 2.0 ** (top - bulk)


@dataclass(frozen=True)
class Quantizer:
    """What the units of a fit's pairs depend on, besides the sizes of its gradients."""

    #: The greatest weight of a row, its class's included, and a typical one.
    heaviest: float
    typical: float
    is_weighted: bool
    max_draws: int
    #: The bits that one row may take so that no sum over all rows wraps.
    spare_bits: int
    narrow: bool

    @classmethod
    def of(cls, rows: Partitions, objective: TreeObjective, max_draws: int, boosts: bool) -> Self:
        weights, by_class = rows.placement.weights, objective.class_weights
        heaviest = typical = 1.0
        if weights is not None:
            heaviest = float(weights.max())
            typical = float(weights.sum(dtype=float) / np.count_nonzero(weights))
        is_weighted = heaviest != typical or len(by_class) > 0
        heaviest *= float(max(by_class, default=1))
        typical *= float(min(by_class[by_class > 0], default=1))
        narrow = boosts and rows.count > NARROW_ROWS and heaviest <= 4 * typical
        spare_bits = 62 - rows.count.bit_length()
        return cls(heaviest, typical, is_weighted, max(max_draws, 1), spare_bits, narrow)

    def units(self, peak: float, bulk: float, hessian: float | None) -> Quantization:
        """For unweighted gradients up to `peak`, of which all but outliers are within `bulk`, and
        for hessians up to `hessian`. None stands for hessians that are all one."""
        draw_bits = (self.max_draws - 1).bit_length()
        gradient_limit = 2.0 ** (min(GRADIENT_BITS, self.spare_bits) - draw_bits)
        hessian_limit = 2.0 ** (min(HESSIAN_BITS, self.spare_bits) - draw_bits)

        fitting = power_of_two_under(gradient_limit, self.heaviest * peak * _HEADROOM)
        least = power_of_two_under(2.0**_LEAST_BULK_BITS, self.heaviest * bulk)
        gradient_scale = least if self.narrow else max(fitting, least)
        if hessian is None and not self.is_weighted and math.frexp(self.heaviest)[0] == 0.5:
            hessian_scale = 1 / self.heaviest
        else:
            is_bounded = self.narrow and peak == bulk == 1
            limit = 2.0**_NARROW_HESSIAN_BITS if is_bounded else hessian_limit
            hessian_scale = power_of_two_under(limit, self.heaviest * (hessian or 1.0))
        return Quantization(gradient_scale, hessian_scale, gradient_limit - 1, hessian_limit - 1)

    def clips(self, units: Quantization, peak: float) -> bool:
        """Whether a gradient up to `peak` may have been clipped."""
        return self.heaviest * peak * units.gradient_scale > units.max_gradient
