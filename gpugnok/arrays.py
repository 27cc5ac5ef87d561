"""Names for array types, and the unit in which rows are counted."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

#: Rows in a block. Floats add only inside a block, and blocks start at multiples of this global
#: row number, so no way of splitting a table changes a sum. kernels/common/common.cuh is given it.
BLOCK_ROWS = 1024


def all_finite(values: Array) -> bool:
    """Whether every value is finite. For a small array this is quicker than a reduction."""
    return False not in np.isfinite(values).tobytes()


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
