"""SciPy's and CuPy's sparse matrices, checked and put in the one form that the kernels read.

SciPy's compiled conversions trust a matrix's indices, as our kernels do. So the indices are checked
first, in the format that they came in, and no flag that the matrix keeps about itself is believed.
"""

import sys
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.errors import InputError

MOST_COLUMNS = 2**31 - 1


def is_sparse(data: Any) -> bool:
    """Whoever has such a matrix has imported its module, so this need not."""
    scipy_sparse = sys.modules.get("scipy.sparse")
    return is_device_sparse(data) or (scipy_sparse is not None and scipy_sparse.issparse(data))


def is_device_sparse(data: Any) -> bool:
    cupy_sparse = sys.modules.get("cupyx.scipy.sparse")
    return cupy_sparse is not None and cupy_sparse.issparse(data)


def as_csr(matrix: Any, title: str = "X") -> Any:
    """A SciPy CSR array with sorted columns and no repeated entry. Repeats are summed, as SciPy's
    `toarray` sums them. It shares the matrix's memory if it can, and never changes it."""
    from scipy import sparse

    if len(matrix.shape) != 2:
        raise InputError(
            f"{title} must have rows and columns, but its shape is {matrix.shape}. "
            "Reshape your data"
        )
    if matrix.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {title} has type {matrix.dtype}")
    if matrix.shape[1] > MOST_COLUMNS:
        raise InputError(f"{title} has {matrix.shape[1]:,} columns; the limit is {MOST_COLUMNS:,}")
    try:
        matrix = matrix.get() if is_device_sparse(matrix) else matrix
        if matrix.format != "csr":
            matrix = _convertible(matrix).tocsr()
        _check_compressed(matrix, *matrix.shape)
        used = slice(matrix.indptr[-1])
        arrays = matrix.data[used], matrix.indices[used], matrix.indptr
        rows = sparse.csr_array(arrays, shape=matrix.shape)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{title} is a corrupt sparse matrix: {error}") from None
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _convertible(matrix: Any) -> Any:
    """A matrix that SciPy can convert without reading or writing outside its arrays."""
    rows, columns = matrix.shape
    if matrix.format == "csc":
        _check_compressed(matrix, columns, rows)
    elif matrix.format == "bsr":
        high, wide = matrix.data.shape[1:]
        if not high * wide or rows % high or columns % wide:
            raise ValueError("its blocks do not divide its shape")
        _check_compressed(matrix, rows // high, columns // wide)
    elif matrix.format == "coo":  # its constructor checks every index
        return type(matrix)((matrix.data, (matrix.row, matrix.col)), shape=matrix.shape)
    elif matrix.format == "dia":
        return type(matrix)((matrix.data, matrix.offsets), shape=matrix.shape)
    elif matrix.format == "lil":
        lengths = [len(own) for own in matrix.rows]
        if len(lengths) != rows or lengths != [len(own) for own in matrix.data]:
            raise ValueError("its lists of columns and of values differ in length")
    return matrix


def _check_compressed(matrix: Any, lines: int, length: int) -> None:
    starts, indices = _index_array(matrix.indptr, "indptr"), _index_array(matrix.indices, "indices")
    if len(starts) != lines + 1:
        raise ValueError(f"indptr has {len(starts):,} elements, not {lines + 1:,}")
    if starts[0] != 0 or (starts[1:] < starts[:-1]).any():
        raise ValueError("indptr must begin at 0 and never fall")
    if starts[-1] > (stored := min(len(indices), len(matrix.data))):
        raise ValueError(f"indptr ends at {starts[-1]:,}, but there are {stored:,} entries")
    if len(used := indices[: starts[-1]]):
        for index in (used.min(), used.max()):
            if not 0 <= index < length:
                raise ValueError(f"indices holds {index}, which is not from 0 to {length - 1}")


def _index_array(array: Any, name: str) -> Array:
    if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be a vector of integers")
    return array
