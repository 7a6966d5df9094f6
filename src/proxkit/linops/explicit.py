"""Explicit matrices of structured operators, built without products.

A builder takes ``max_entries`` last, and returns None rather than store more entries than that.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core.csr import create_csr, select_index_dtype
from proxkit.core.types import Array

type Matrix = Any  # An ndarray or a csr_array.
type MatrixBuilder = Callable[[float], Matrix | None]

MAX_EXPLICIT_ENTRIES = 1 << 25  # 256 MB if dense, and 384 MB if sparse.


def _expand_along_axis(matrix_1d: Matrix, dims: tuple[int, ...], axis: int) -> Matrix:
    if len(dims) == 1:
        return matrix_1d if isinstance(matrix_1d, sp.csr_array) else sp.csr_array(matrix_1d)
    before, after = sp.eye_array(math.prod(dims[:axis])), sp.eye_array(math.prod(dims[axis + 1 :]))
    return sp.csr_array(sp.kron(sp.kron(before, matrix_1d, format="csr"), after, format="csr"))


def build_difference_matrix(dims: tuple[int, ...], order: int, axis: int, max_entries: float) -> Matrix | None:
    if (order + 1) * math.prod(dims) > max_entries:
        return None
    taps = [(-1.0) ** (order - k) * math.comb(order, k) for k in range(order + 1)]
    rows = np.arange(dims[axis] - order + 1, dtype=select_index_dtype((order + 1) * dims[axis]))
    indices = (rows[:-1, None] + np.arange(order + 1, dtype=rows.dtype)).ravel()
    matrix_1d = create_csr(np.tile(taps, len(rows) - 1), indices, (order + 1) * rows, dims[axis])
    return _expand_along_axis(matrix_1d, dims, axis)


def build_gradient_matrix(dims: tuple[int, ...], axes: tuple[int, ...], max_entries: float) -> Matrix | None:
    if 2 * len(axes) * math.prod(dims) > max_entries:
        return None
    identities = {axis: sp.eye_array(dims[axis], format="csr") for axis in axes}
    differences = {axis: sp.vstack([eye[1:], eye[-1:]]) - eye for axis, eye in identities.items()}
    return sp.vstack([_expand_along_axis(D, dims, axis) for axis, D in differences.items()], format="csr")


def build_convolution_matrix(kernel: Array, dims: tuple[int, ...], mode: str, max_entries: float) -> Matrix | None:
    flipped, size = np.flip(kernel), math.prod(dims)
    if (tap_count := np.count_nonzero(kernel)) * size > max_entries:
        return None
    pad_widths = [(length - 1 - length // 2, length // 2) for length in kernel.shape]
    pad_mode: Any = "symmetric" if mode == "reflect" else mode
    sources = np.pad(np.arange(1, size + 1).reshape(dims), pad_widths, pad_mode) - 1  # -1 in the zero padding.
    columns = np.lib.stride_tricks.sliding_window_view(sources, kernel.shape)[..., flipped != 0].ravel()
    entries = np.where(columns >= 0, np.tile(flipped[flipped != 0], size), np.zeros(1))
    matrix = sp.csr_array((entries, np.maximum(columns, 0), tap_count * np.arange(size + 1)), shape=(size, size))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def build_columnwise_matrix(builder: MatrixBuilder, column_count: int, max_entries: float) -> Matrix | None:
    if (matrix := builder(max_entries)) is None or matrix.size * column_count > max_entries:
        return None
    return sp.csr_array(sp.kron(sp.csr_array(matrix), sp.eye_array(column_count), format="csr"))


def build_adjoint_matrix(builder: MatrixBuilder, max_entries: float) -> Matrix | None:
    if (matrix := builder(max_entries)) is None:
        return None
    adjoint = matrix.T.conj() if np.iscomplexobj(matrix) else matrix.T
    return sp.csr_array(adjoint) if sp.issparse(adjoint) else adjoint


def build_combination_matrix(terms: Sequence[tuple[complex, MatrixBuilder]], max_entries: float) -> Matrix | None:
    matrices: list[Matrix] = [builder(max_entries) for _, builder in terms]
    if any(matrix is None for matrix in matrices):
        return None
    if min(sum(matrix.size for matrix in matrices), math.prod(matrices[0].shape)) > max_entries:
        return None
    first, *others = (factor * matrix for (factor, _), matrix in zip(terms, matrices, strict=True))
    return sum(others, first)


def build_product_matrix(build_left: MatrixBuilder, build_right: MatrixBuilder, max_entries: float) -> Matrix | None:
    if (left := build_left(max_entries)) is None or (right := build_right(max_entries)) is None:
        return None
    entry_bound = left.shape[0] * right.shape[1]
    if sp.issparse(left) and sp.issparse(right):
        entry_bound = min(entry_bound, int(np.diff(right.indptr)[left.indices].sum(dtype=np.int64)))
    if entry_bound > max_entries:
        return None
    product = left @ right
    if sp.issparse(product):
        product.sum_duplicates()  # Sorts the indices.
    return product


def build_block_matrix(
    builders: Mapping[tuple[int, int], MatrixBuilder], heights: Sequence[int], widths: Sequence[int], max_entries: float
) -> Matrix | None:
    """The result is dense if dense blocks cover at least half of it, and sparse otherwise."""
    blocks, entry_count, full_size = {}, 0, sum(heights) * sum(widths)
    for index, builder in builders.items():
        if (block := builder(max_entries)) is None or (entry_count := entry_count + block.size) > max_entries:
            return None
        blocks[index] = block
    dense_count = sum(block.size for block in blocks.values() if not sp.issparse(block))
    grid = [[blocks.get((i, j), sp.csr_array((m, n))) for j, n in enumerate(widths)] for i, m in enumerate(heights)]
    if full_size <= min(2 * dense_count, max_entries):
        return np.block([[block.toarray() if sp.issparse(block) else block for block in row] for row in grid])
    return sp.block_array([list(map(sp.csr_array, row)) for row in grid], format="csr")
