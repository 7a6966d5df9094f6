"""The standard form of the interior-point method: a quadratic plus terms of the rows of ``z = A x``."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import norm
from proxkit.core.csr import create_csr, replace_entries
from proxkit.core.types import Floats, Indices
from proxkit.engines.interior_point.terms import Term
from proxkit.linalg.csr import add_csr_adjoint, multiply_csr
from proxkit.linalg.kkt.base import KKTStructure, Matrix


class RowBlocks:
    """The matrix ``A``: dense blocks on top of one sparse block."""

    def __init__(self, dense_blocks: Iterable[Floats], sparse_block: sp.csr_array) -> None:
        self.dense_blocks, self.sparse_block = tuple(dense_blocks), sparse_block
        self.blocks: tuple[Matrix, ...] = (*self.dense_blocks, sparse_block)
        starts = list(itertools.accumulate((block.shape[0] for block in self.blocks), initial=0))
        self.slices = list(map(slice, starts, starts[1:]))
        self.shape = starts[-1], sparse_block.shape[1]
        self._sparse_arrays = sparse_block.indptr, sparse_block.indices, sparse_block.data
        self._dense_pairs = list(zip(self.dense_blocks, self.slices, strict=False))

    def apply_forward(self, x: Floats) -> Floats:
        product = np.empty(self.shape[0])
        multiply_csr(*self._sparse_arrays, x, product[self.slices[-1]])
        for block, rows in self._dense_pairs:
            product[rows] = block.dot(x)
        return product

    def apply_adjoint(self, y: Floats) -> Floats:
        product = np.zeros(self.shape[1])
        add_csr_adjoint(*self._sparse_arrays, y[self.slices[-1]], product)
        for block, rows in self._dense_pairs:
            product += y[rows].dot(block)
        return product

    def map_entries(self, function: Callable[[Floats], Floats]) -> "RowBlocks":
        """Apply an elementwise ``function`` that maps zero to zero."""
        sparse_block = replace_entries(self.sparse_block, function(self.sparse_block.data))
        return RowBlocks(map(function, self.dense_blocks), sparse_block)

    @functools.cached_property
    def magnitudes(self) -> "RowBlocks":
        return self.map_entries(np.abs)

    @functools.cached_property
    def singletons(self) -> tuple[Indices, Floats]:
        """The column and the value of each row that has exactly one entry. The column is -1 for any other row."""
        columns, entries, block = np.full(self.shape[0], -1), np.zeros(self.shape[0]), self.sparse_block
        rows = (block.indptr[1:] - block.indptr[:-1] == 1).nonzero()[0]
        positions, rows = block.indptr[rows], rows + self.slices[-1].start
        columns[rows], entries[rows] = block.indices[positions], block.data[positions]
        return columns, entries


class ShiftedForm(NamedTuple):
    """``z'Qz / 2`` with ``z = matrix @ x - offset``."""

    Q: Matrix
    matrix: Matrix
    offset: Floats


class QuadraticTerm(NamedTuple):
    """``x'Px / 2 + q'x + |F x - g|^2 / 2 + constant``. Expanding a square would lose a small residual.

    For the same reason, any ``forms`` replace ``x'Px / 2``, and ``P`` is then only the Hessian of their sum.
    """

    P: Matrix | None
    q: Floats
    constant: float = 0.0
    F: Floats | None = None
    g: Floats | None = None
    forms: tuple[ShiftedForm, ...] = ()

    def compute_value_and_gradient(self, x: Floats) -> tuple[float, Floats]:
        gradient = self.q if self.P is None or self.forms else self.q + self.P @ x
        value = self.constant + float((self.q + gradient).dot(x)) / 2
        for Q, matrix, offset in self.forms:
            slopes = Q @ (z := matrix @ x - offset)
            value, gradient = value + float(slopes @ z) / 2, gradient + slopes @ matrix
        if self.F is None or self.g is None:
            return value, gradient
        residual = self.F.dot(x) - self.g
        return value + float(residual.dot(residual)) / 2, gradient + residual.dot(self.F)

    def compute_gradient_magnitudes(self, x: Floats) -> Floats:
        """The sum of the magnitudes of the terms of each entry of the gradient, which bounds its rounding error."""
        magnitudes = np.abs(self.q) if self.P is None else np.abs(self.q) + abs(self.P) @ np.abs(x)
        for Q, matrix, offset in self.forms:
            magnitudes += (abs(Q) @ np.abs(offset)) @ abs(matrix)
        if self.F is None or self.g is None:
            return magnitudes
        return magnitudes + np.sqrt(np.einsum("ij,ij->j", self.F, self.F)) * (np.abs(self.g).max() + norm(self.F @ x))

    def move_origin(self, origin: Floats) -> "QuadraticTerm":
        """Return this term as a function of ``x - origin``."""
        expanded = QuadraticTerm(None if self.forms else self.P, self.q, self.constant)
        constant, q = expanded.compute_value_and_gradient(origin)
        forms = tuple(form._replace(offset=form.offset - form.matrix @ origin) for form in self.forms)
        g = None if self.F is None or self.g is None else self.g - self.F @ origin
        return QuadraticTerm(self.P, q, constant, self.F, g, forms)

    def compute_hessian(self) -> Matrix | None:
        if self.F is None:
            return self.P
        return self.F.T @ self.F if self.P is None else np.asarray(self.F.T @ self.F + self.P)


class DiagonalQuadratic(NamedTuple):
    """``sum(weights * x^2) / 2``."""

    weights: Floats

    def compute_value_and_gradient(self, x: Floats) -> tuple[float, Floats]:
        gradient = self.weights * x
        return float(gradient @ x) / 2, gradient


@dataclass(frozen=True, eq=False)
class StandardForm:
    A: RowBlocks
    quadratic: QuadraticTerm
    terms: tuple[Term, ...]

    @functools.cached_property
    def hessian(self) -> Matrix | None:
        return self.quadratic.compute_hessian()

    @functools.cached_property
    def coupling_pattern(self) -> sp.csr_array:
        parts = [(np.zeros(1, int), np.zeros(0, int)), *(term.get_coupled_rows() for term in self.terms)]
        counts, columns = map(np.concatenate, zip(*parts, strict=True))
        indptr = counts.cumsum(dtype=np.int64)
        return create_csr(np.ones(len(columns)), columns.astype(np.int64), indptr, self.A.shape[0])

    @property
    def kkt_structure(self) -> KKTStructure:
        return KKTStructure(self.A.shape[1], self.hessian, self.A.blocks, self.coupling_pattern)

    def move_origin(self, origin: Floats) -> "StandardForm":
        """Return this problem in the variable ``x - origin``. The matrices, and so the KKT plan, are unchanged."""
        z = self.A.apply_forward(origin)
        terms = tuple(replace(term, offsets=-term.compute_arguments(z)) for term in self.terms)
        return StandardForm(self.A, self.quadratic.move_origin(origin), terms)

    def sum_duals(self, duals: Iterable[Floats]) -> Floats:
        """Return ``y``, given a vector with one entry per argument for each term."""
        parts = [np.bincount(term.rows, u, self.A.shape[0]) for term, u in zip(self.terms, duals, strict=True)]
        return sum(parts[1:], parts[0]) if parts else np.zeros(self.A.shape[0])
