"""A linear `PLQProblem` on a subset of its columns, as a sum of terms with one breakpoint each, and its basis.

The variables are ``x = (w - origin) / scales``, where ``origin`` minimizes the penalty. The terms are the rows of the
loss, followed by a unit row for each breakpoint of a coefficient. A bound is an exact penalty. The initial value of a
coefficient is a breakpoint with zero slopes, so that any point is a vertex.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Floats, Indices, Mask
from proxkit.design.base import RowSet
from proxkit.engines.piecewise_linear.problem import PLQProblem
from proxkit.engines.piecewise_linear.simplex_vertex import Vertex
from proxkit.engines.piecewise_linear.sparse_vectors import CompressedLines

_ORIGIN, _START = 0, 3  # The first and last kinds of breakpoints; between them are the lower and upper bounds.
_SNAP_RTOL = 2.0**-43  # A coefficient this near a breakpoint, relative to the largest one, is degenerate.


class SimplexProgram:
    """``columns`` must include the support of ``previous``. Raises LinAlgError if the basis is singular."""

    def __init__(self, problem: PLQProblem, columns: Indices, start: Floats, previous: SimplexProgram | None) -> None:
        (n, p), penalty = problem.matrix.shape, problem.penalty.take(columns)
        self.columns, self._full_origin = columns, problem.penalty.project_zero_onto_bounds()
        # Powers of two keep the cancellations of one-hot data exact.
        self._scales = np.ldexp(1.0, -np.frexp(problem.matrix.column_norms[columns])[1])
        self._origin = origin = self._full_origin[columns]
        breakpoints = np.array([origin, penalty.lower, penalty.upper, start[columns]])
        is_present = np.isfinite(breakpoints) & (breakpoints != origin)
        is_present[_ORIGIN] = True
        self._kinds, self._term_columns = kinds, term_columns = np.nonzero(is_present)
        self._term_ids = np.concatenate([np.arange(n), n + kinds * p + columns[term_columns]])  # In any column set.
        self._breakpoints, row_targets = breakpoints[is_present], problem.compute_residual(self._full_origin)
        self._target = np.concatenate([row_targets, ((breakpoints - origin) / self._scales)[is_present]])
        rows = _stack_rows(problem.matrix.take_submatrix(np.arange(n), columns), self._scales, term_columns)
        self._row_count, self._perturbation_size = n, np.nan
        self.vertex = Vertex(rows, n, *self._build_basis(p, previous))

    def _build_basis(self, column_count: int, previous: SimplexProgram | None) -> tuple[Indices, Floats]:
        """Return the basis and the edge weights of ``previous``, or of the start. Other columns are at their origin."""
        n, weights = self._row_count, np.ones(column_count)
        if previous is None:
            basis = n + np.flatnonzero(self._kinds == _START)
            basis_weights, support = np.ones(len(basis)), self.columns[self._term_columns[basis - n]]
        else:
            is_origin, old_weights = previous._find_origin_slots(), previous.vertex.weights
            basis = np.searchsorted(self._term_ids, previous._term_ids[previous.vertex.basis[~is_origin]])
            basis_weights, support = old_weights[~is_origin], previous.find_support()
            weights *= np.median(old_weights[is_origin]) if is_origin.any() else 1.0
            weights[previous.columns[previous.vertex.basis[is_origin] - n]] = old_weights[is_origin]
        others = np.flatnonzero(~np.isin(self.columns, support))
        return np.append(basis, n + others), np.append(basis_weights, weights[self.columns[others]])

    def _find_origin_slots(self) -> Mask:
        return (self.vertex.basis >= self._row_count) & (self.vertex.basis < self._row_count + len(self.columns))

    def find_support(self) -> Indices:
        """Find the columns that the basis does not fix at their origin."""
        return np.delete(self.columns, self.vertex.basis[self._find_origin_slots()] - self._row_count)

    def set_slopes(self, problem: PLQProblem) -> None:
        """Load the slopes of the loss and of the penalty, with respect to the residual ``breakpoint - x``."""
        (_, low, high), penalty = problem.loss, problem.penalty.take(self.columns)
        correlation_bound, origin = 2 * np.linalg.norm(high - low), self._origin  # The scaled norms are at most 1.
        l1 = np.minimum(penalty.l1 * self._scales, correlation_bound)
        bound_slope, zero = correlation_bound + l1, np.zeros(len(l1))
        left = np.where(origin > penalty.lower, l1, bound_slope)
        right = np.where(origin < penalty.upper, l1, bound_slope)
        slopes = np.array([[-right, zero, -bound_slope, zero], [left, bound_slope, zero, zero]])
        self.vertex.set_slopes(*np.hstack([(low, high), slopes[:, self._kinds, self._term_columns]]))

    def perturb_targets(self, size: float) -> None:
        """Add noise of at most ``size`` to the targets of the rows, unless it is already about that large."""
        if not 1 / 4 < size / self._perturbation_size < 4:
            self._perturbation_size, target = size, self._target.copy()
            target[: self._row_count] += np.random.default_rng(0).uniform(-size, size, self._row_count)
            self.vertex.set_target(target, 1e-6 * size)

    def compute_coefficients(self) -> Floats:
        """Compute all coefficients at the vertex of the unperturbed targets. Those at a breakpoint equal it exactly."""
        n, x = self._row_count, self.vertex.factorization.solve_system(self._target[self.vertex.basis])
        is_snapped = np.abs(self._target[n:] - x[self._term_columns]) <= _SNAP_RTOL * np.abs(x).max()
        is_snapped &= self._kinds != _START
        is_snapped[self.vertex.basis[self.vertex.basis >= n] - n] = True
        w, snapped = self._full_origin.copy(), np.flatnonzero(is_snapped)[::-1]  # The origin is assigned last.
        w[self.columns] += self._scales * x
        w[self.columns[self._term_columns[snapped]]] = self._breakpoints[snapped]
        return w


def _stack_rows(matrix: RowSet, scales: Floats, unit_columns: Indices) -> CompressedLines:
    """Scale the columns of ``matrix``, and append a unit row for each of ``unit_columns``."""
    n, p = matrix.shape
    if matrix.is_dense and 2 * np.count_nonzero(matrix.array) > n * p:  # Contiguous lines are faster, despite zeros.
        indptr, indices, values = np.arange(n + 1) * p, np.tile(np.arange(p), n), matrix.array.ravel()
    else:
        block = sp.csr_array(matrix.array)
        indptr, indices, values = block.indptr, block.indices, block.data
    return CompressedLines(
        np.concatenate([indptr, indptr[-1] + 1 + np.arange(len(unit_columns))], dtype=np.intp),
        np.concatenate([indices, unit_columns], dtype=np.uint32, casting="unsafe"),
        np.concatenate([values * scales[indices], np.ones(len(unit_columns))]),
    )
