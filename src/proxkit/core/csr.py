"""Construction of CSR matrices without SciPy's checks, which take longer than a small solve's arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats


def create_csr(data: Floats, indices: Array, indptr: Array, column_count: int) -> sp.csr_array:
    """Wrap valid arrays, without a copy. ``indices`` and ``indptr`` must both be int32, or both int64."""
    matrix = object.__new__(sp.csr_array)
    vars(matrix).update(_get_shape_attributes(len(indptr) - 1, column_count), data=data, indices=indices, indptr=indptr)
    return matrix


@functools.lru_cache(256)
def _get_shape_attributes(row_count: int, column_count: int) -> dict[str, Any]:
    """The attributes that SciPy's constructor sets, other than the arrays."""
    empty = sp.csr_array(
        (np.zeros(0), np.zeros(0, np.int32), np.zeros(row_count + 1, np.int32)), (row_count, column_count)
    )
    return {name: value for name, value in vars(empty).items() if not isinstance(value, np.ndarray)}


def replace_entries(matrix: sp.csr_array, data: Floats) -> sp.csr_array:
    """Return a matrix that shares the pattern of ``matrix``."""
    return create_csr(data, matrix.indices, matrix.indptr, matrix.shape[1])


def stack_rows(blocks: Sequence[sp.csr_array], width: int) -> sp.csr_array:
    """Stack blocks of at most ``width`` columns into a new float64 matrix."""
    counts = np.concatenate([[0], *(block.indptr[1:] - block.indptr[:-1] for block in blocks)])
    data = np.concatenate([block.data[: block.nnz] for block in blocks], dtype=float)
    index_dtype = select_index_dtype(max(len(data), len(counts), width))
    indices = np.concatenate([block.indices[: block.nnz] for block in blocks], dtype=index_dtype)
    return create_csr(data, indices, counts.cumsum(dtype=index_dtype), width)


def select_index_dtype(max_value: int) -> Any:
    return np.int32 if max_value < 2**31 else np.int64
