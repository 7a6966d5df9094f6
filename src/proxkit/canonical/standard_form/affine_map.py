"""Affine functions of the variable and of the auxiliary variables that a conversion appends to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from proxkit.core.csr import create_csr
from proxkit.core.types import Array, Floats, Indices
from proxkit.linalg.kkt.base import Matrix


@dataclass(frozen=True, eq=False)
class AffineMap:
    """``matrix @ x - offset``, reshaped to ``shape``. The matrix omits any trailing variables that it does not use."""

    matrix: Matrix
    offset: Floats
    shape: tuple[int, ...]
    # Maps the duals of these rows to the multiplier of the user's term: the adjoint with respect to its argument.
    pull_back: Callable[[Floats], Array] = lambda _: 0.0

    @property
    def size(self) -> int:
        return len(self.offset)

    def broadcast(self, parameter: Array) -> Floats:
        """Return a parameter with one entry per row."""
        values = np.empty(self.shape)
        values[...] = parameter
        return values.ravel()

    def evaluate(self, x: Floats) -> Floats:
        return self.matrix @ x[: self.matrix.shape[1]] - self.offset

    def subtract(self, constant: Array) -> AffineMap:
        return AffineMap(self.matrix, self.offset + self.broadcast(constant), self.shape, self.pull_back)

    def premultiply(self, matrix: Matrix, shape: tuple[int, ...] | None = None) -> AffineMap:
        product = matrix if is_identity(self.matrix) else matrix @ self.matrix
        product = product if isinstance(product, np.ndarray | sp.csr_array) else sp.csr_array(product)
        return AffineMap(product, matrix @ self.offset, shape or matrix.shape[:1], lambda y: self.pull_back(y @ matrix))

    def select(self, indices: Indices) -> AffineMap:
        flat = indices.ravel()
        return AffineMap(
            self.matrix[flat],
            self.offset[flat],
            indices.shape,
            lambda y: self.pull_back(np.bincount(flat, y, self.size)),
        )

    def negate(self) -> AffineMap:
        return AffineMap(-self.matrix, -self.offset, self.shape, lambda y: self.pull_back(-y))

    def add(self, other: AffineMap) -> AffineMap:
        """The sum with a map of the same size, or of size one."""
        other = other if other.size == self.size else other.select(np.zeros(self.size, int))
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        total = pad_columns(self.matrix, width) + pad_columns(other.matrix, width)
        return AffineMap(
            total, self.offset + other.offset, self.shape, lambda y: self.pull_back(y) + other.pull_back(y)
        )


def make_variable_map(first: int, count: int, factor: float = 1.0) -> AffineMap:
    indices = np.arange(count + 1, dtype=np.int32)
    matrix = create_csr(np.full(count, factor), indices[:-1] + first, indices, first + count)
    return AffineMap(matrix, np.zeros(count), (count,))


def is_identity(matrix: Matrix) -> bool:
    if isinstance(matrix, np.ndarray) or not matrix.shape[0] == matrix.shape[1] == matrix.nnz:
        return False
    indices = np.arange(matrix.nnz, dtype=matrix.indices.dtype)
    return not np.count_nonzero((matrix.data != 1) | (matrix.indices != indices) | (matrix.indptr[:-1] != indices))


def pad_columns(matrix: Matrix, width: int) -> Matrix:
    if matrix.shape[1] == width:
        return matrix
    if isinstance(matrix, np.ndarray):
        return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))
    return sp.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))
