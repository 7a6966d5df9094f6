"""Collects the rows, the terms and the auxiliary variables of a standard form."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.canonical.standard_form.affine_map import AffineMap, make_variable_map, pad_columns
from proxkit.core.csr import stack_rows
from proxkit.core.types import Array, Floats, Indices
from proxkit.engines.interior_point.cones import Cones
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.problem import QuadraticTerm, RowBlocks, ShiftedForm, StandardForm
from proxkit.engines.interior_point.terms import Term
from proxkit.linalg.kkt.base import Matrix

_MIN_DENSE_FRACTION = 0.2  # Of nonzeros. BLAS is faster than sparse products above it.
_ZERO_ROW = sp.csr_array((1, 1))


class UnsupportedTermError(ValueError):
    """A term has no representation in the standard form."""


class Solution(NamedTuple):
    x: Floats
    duals: list[Floats]  # Of each term as it was added.


class FormBuilder:
    """Each ``add`` method adds to the objective, and records its contribution to the current term's multiplier."""

    def __init__(self, variable_count: int) -> None:
        self.variable_count, self.constant = variable_count, 0.0
        self.multiplier_parts: list[Callable[[Solution], Array]] = []
        self._blocks: list[Matrix] = [_ZERO_ROW]
        self._first_rows: dict[int, int] = {}
        self._row_count = 1
        self._terms: list[Term] = []
        self._gradients: list[Floats] = []
        self._hessians: list[Matrix] = []
        self._forms: list[tuple[Matrix, AffineMap]] = []
        self._squares: list[tuple[Floats, Floats]] = []

    def add_variables(self, count: int, like: AffineMap) -> AffineMap:
        """Return auxiliary variables in the units of ``like``. Equilibration cannot repair a large mismatch."""
        self.variable_count += count
        entries = like.matrix if isinstance(like.matrix, np.ndarray) else like.matrix.data
        size = np.linalg.norm(entries) / math.sqrt(np.count_nonzero(entries) or 1)
        return make_variable_map(self.variable_count - count, count, 2.0 ** round(math.log2(size or 1.0)))

    def add_rows(self, z: AffineMap, is_shared: bool = True) -> Indices:
        """Return the rows of ``z`` in ``A``. Scalar terms of one matrix share its rows."""
        if not is_shared or (first := self._first_rows.get(id(z.matrix))) is None:
            first, self._row_count = self._row_count, self._row_count + z.size
            self._blocks.append(z.matrix)
            if is_shared:
                self._first_rows[id(z.matrix)] = first
        return np.arange(first, first + z.size)

    def add_term(self, term: Term, *sources: tuple[AffineMap, Indices, Indices | slice]) -> None:
        """Each source ``(z, indices, positions)`` means that the arguments at ``positions`` are ``z[indices]``."""
        index = len(self._terms)
        self._terms.append(term)
        for z, indices, positions in sources:
            self.multiplier_parts.append(
                lambda solution, z=z, indices=indices, positions=positions: z.pull_back(  # type: ignore[misc]
                    np.bincount(indices, solution.duals[index][positions], z.size)
                )
            )

    def add_linear(self, z: AffineMap, slopes: Floats) -> None:
        self._gradients.append(slopes @ z.matrix)
        self.constant -= float(slopes @ z.offset)
        self.multiplier_parts.append(lambda _: z.pull_back(slopes))

    def add_pieces(self, z: AffineMap, breakpoints: Array, lower: Array, upper: Array, curvatures: Array = 0.0) -> None:
        """Add ``max over lower <= u <= upper of u (z - breakpoints) - curvatures u^2 / 2``, for flat parameters."""
        parameters = np.empty((4, z.size))
        parameters[0], parameters[1], parameters[2], parameters[3] = z.offset + breakpoints, lower, upper, curvatures
        kept = (np.isfinite(parameters[0] + parameters[3]) & (parameters[1] < parameters[2])).nonzero()[0]
        if len(kept):
            self.add_term(Pieces(self.add_rows(z)[kept], *parameters.take(kept, axis=1)), (z, kept, slice(None)))

    def add_bounds(self, z: AffineMap, lower: Array, upper: Array) -> None:
        is_equation = np.equal(lower, upper)
        self.add_pieces(z, upper, np.where(is_equation, -math.inf, 0.0), math.inf)
        self.add_pieces(z, np.where(is_equation, -math.inf, lower), -math.inf, 0.0)

    def add_squares(self, z: AffineMap, weights: Floats) -> None:
        """Add ``sum(weights * z^2) / 2``. The Gram matrix of a tall dense block is computed once, not per iteration."""
        if not (isinstance(z.matrix, np.ndarray) and z.size >= self.variable_count and _is_dense(z.matrix)):
            return self.add_pieces(z, 0.0, -math.inf, math.inf, 1 / weights)
        roots = np.sqrt(weights)
        self._squares.append((roots[:, None] * z.matrix, roots * z.offset))
        self.multiplier_parts.append(lambda solution: z.pull_back(weights * z.evaluate(solution.x)))

    def add_quadratic_form(self, z: AffineMap, Q: Matrix) -> None:
        """Add ``z'Qz / 2``."""
        image = z.premultiply(Q)
        self._hessians.append(Q if image.matrix is Q else z.matrix.T @ image.matrix)
        self._forms.append((Q, z))
        self.multiplier_parts.append(lambda solution: z.pull_back(image.evaluate(solution.x)))

    def add_norms(self, z: AffineMap, labels: Indices, weights: Floats) -> None:
        """Add the weighted sum of the Euclidean norms of the groups of ``z``."""
        self._add_cones(z, labels, weights, None)

    def add_cone_constraints(self, z: AffineMap, labels: Indices, heads: AffineMap) -> None:
        """Constrain the norm of each group of ``z`` to be at most its entry of ``heads``."""
        self._add_cones(z, labels, np.ones(heads.size), heads)

    def _add_cones(self, z: AffineMap, labels: Indices, weights: Floats, heads: AffineMap | None) -> None:
        counts, order = np.bincount(labels, minlength=len(weights)), np.argsort(labels, kind="stable")
        kept, order = np.flatnonzero(counts * weights), order[weights[labels[order]] > 0]
        if not len(kept):
            return
        indptr = np.concatenate([[0], np.cumsum(counts[kept] + 1)])
        rows, offsets, is_tail = np.zeros(indptr[-1], int), np.zeros(indptr[-1]), np.ones(indptr[-1], bool)
        is_tail[indptr[:-1]] = False
        rows[is_tail], offsets[is_tail] = self.add_rows(z, is_shared=False)[order], z.offset[order]
        sources = [(z, order, np.flatnonzero(is_tail))]
        if heads is not None:
            rows[~is_tail], offsets[~is_tail] = self.add_rows(heads, is_shared=False)[kept], heads.offset[kept]
            sources.append((heads, kept, indptr[:-1]))
        self.add_term(Cones(rows, offsets, indptr, weights[kept] if heads is None else None), *sources)

    def build_form(self) -> tuple[StandardForm, Callable[[list[Floats]], list[Floats]]]:
        """Return the form, and the function that splits its duals by the terms as they were added."""
        A, row_indices = _stack_blocks(self._blocks, self.variable_count)
        terms = [replace(term, rows=row_indices[term.rows]) for term in self._terms]
        scalar_terms = [term for term in terms if type(term) is Pieces]
        merged_terms = [term for term in terms if type(term) is not Pieces]
        if scalar_terms:
            columns = ([getattr(term, field.name) for term in scalar_terms] for field in fields(Pieces))
            merged_terms.append(Pieces(*map(np.concatenate, columns)))

        def split_duals(duals: list[Floats]) -> list[Floats]:
            ends = np.cumsum([len(term.rows) for term in scalar_terms], dtype=int)
            scalar_duals, other_duals = iter(np.split(duals[-1], ends) if scalar_terms else ()), iter(duals)
            return [next(scalar_duals if type(term) is Pieces else other_duals) for term in terms]

        return StandardForm(A, self._build_quadratic(), tuple(merged_terms)), split_duals

    def _build_quadratic(self) -> QuadraticTerm:
        count = self.variable_count
        q, P = np.zeros(count), None
        for gradient in self._gradients:
            q[: len(gradient)] += gradient
        for hessian in self._hessians:
            hessian = _select_format(hessian)
            hessian = (
                hessian
                if hessian.shape[0] == count
                else _select_format(pad_columns(_select_format(pad_columns(hessian, count).T), count))
            )
            P = hessian if P is None else P + hessian
        shifted = self._forms if any(z.offset.any() for _, z in self._forms) else []
        forms = tuple(ShiftedForm(Q, pad_columns(z.matrix, count), z.offset) for Q, z in shifted)
        if not self._squares:
            return QuadraticTerm(P, q, self.constant, forms=forms)
        F = np.vstack([pad_columns(matrix, count) for matrix, _ in self._squares])
        return QuadraticTerm(P, q, self.constant, F, np.concatenate([target for _, target in self._squares]), forms)


def _is_dense(matrix: Any, width: int = 0) -> bool:
    """Whether BLAS is faster for ``matrix``, once it is padded to at least ``width`` columns."""
    nonzero_count = np.count_nonzero(matrix) if isinstance(matrix, np.ndarray) else matrix.nnz
    return bool(nonzero_count > max(_MIN_DENSE_FRACTION * max(matrix.shape[1], width), 1) * matrix.shape[0])


def _select_format(matrix: Any, width: int = 0) -> Matrix:
    if not _is_dense(matrix, width):
        return matrix if isinstance(matrix, sp.csr_array) else sp.csr_array(matrix)
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _stack_blocks(blocks: list[Matrix], width: int) -> tuple[RowBlocks, Indices]:
    """Return the matrix with its dense blocks first, and the new index of each row."""
    blocks = [_select_format(block, width) for block in blocks]
    is_sparse = np.array([not isinstance(block, np.ndarray) for block in blocks]).repeat([b.shape[0] for b in blocks])
    dense_count = len(is_sparse) - np.count_nonzero(is_sparse)
    row_indices = np.where(is_sparse, dense_count + is_sparse.cumsum(), (~is_sparse).cumsum()) - 1
    sparse_block = stack_rows([block for block in blocks if not isinstance(block, np.ndarray)], width)
    sparse_block.sum_duplicates()
    sparse_block.eliminate_zeros()
    dense_blocks = (pad_columns(block, width) for block in blocks if isinstance(block, np.ndarray))
    return RowBlocks(dense_blocks, sparse_block), row_indices
