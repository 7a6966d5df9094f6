"""Compiled products with sparse matrices, in a format that suits their structure: stencils, graphs or long rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats, Indices
from proxkit.solvers.splitting import kernels

type ProductAccumulator = Callable[[Floats, Floats], None]  # (x, out) adds a matrix product to out.

_MIN_MEAN_RUN_LENGTH = 8  # Below this, a product by diagonal runs is slower than one in CSR format.
_MIN_COMPILED_ROW_LENGTH = 12  # SciPy's scalar loop is faster on shorter rows.


class Edges(NamedTuple):
    """A weighted incidence matrix, whose product has the entries ``weights * (x[tails] - x[heads])``."""

    tails: Array
    heads: Array
    weights: Floats


def _is_supported(matrix: Array) -> bool:
    return sp.issparse(matrix) and not np.iscomplexobj(matrix) and max(matrix.nnz, *matrix.shape) < 2**31


def find_edges(matrix: Array) -> Edges | None:
    """Return the edges if each row of ``matrix`` is a weighted difference, or is empty and so a loop of weight zero."""
    if not _is_supported(matrix) or not 0 < matrix.nnz <= 2 * matrix.shape[0]:
        return None
    matrix = sp.csr_array(matrix)
    is_edge = (lengths := np.diff(matrix.indptr)) == 2
    if lengths[~is_edge].any() or (matrix.data[::2] != -matrix.data[1::2]).any():
        return None
    edges = Edges(np.zeros(len(is_edge), np.uint32), np.zeros(len(is_edge), np.uint32), np.zeros(len(is_edge)))
    for array, values in zip(edges, (matrix.indices[::2], matrix.indices[1::2], matrix.data[::2]), strict=True):
        array[is_edge] = values
    return edges


def build_sparse_products(matrix: Array, width: int) -> tuple[ProductAccumulator, ProductAccumulator] | None:
    """Return the products with ``matrix`` and its transpose, on vectors with ``width`` entries per column."""
    if not _is_supported(matrix):
        return None
    matrix = sp.csr_array(matrix)
    parts = _copy_csr_parts(matrix if matrix.has_sorted_indices else matrix.sorted_indices())
    runs = np.empty((matrix.nnz // _MIN_MEAN_RUN_LENGTH, 3), np.intp)
    values, add_runs = np.empty(len(runs)), kernels.add_run_product
    if (count := kernels.find_diagonal_runs(*parts, np.empty(matrix.nnz, np.intp), runs, values)) >= 0:
        runs, values = width * runs[:count], values[:count]
        return functools.partial(add_runs, runs, values), functools.partial(add_runs, runs.take([1, 0, 2], 1), values)
    if width == 1 and (edges := find_edges(matrix)) is not None:
        return functools.partial(kernels.add_edge_product, *edges), functools.partial(kernels.add_edge_adjoint, *edges)
    if width > 1 or matrix.nnz < _MIN_COMPILED_ROW_LENGTH * max(matrix.shape):
        return None
    add_product, transposed_parts = kernels.add_csr_product, _copy_csr_parts(sp.csr_array(matrix.T))
    return functools.partial(add_product, *parts), functools.partial(add_product, *transposed_parts)


def _copy_csr_parts(matrix: sp.csr_array) -> tuple[Indices, Indices, Floats]:
    return matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), matrix.data.astype(float)
