"""Implementations of `KKTSolver` on a `RowSet`, for row weights ``D`` and non-negative column curvatures ``E``:

    E dx + X' dy = r,        X dx - dy / D = s.

The system is reduced to normal equations in the columns or in the rows, whichever are fewer. Unlike the solvers of
`proxkit.linalg.kkt`, these need no analysis and no regularization, and never raise on dependent columns.
"""

import numpy as np

from proxkit.core.types import Floats, Indices, Mask
from proxkit.design.base import RowSet
from proxkit.design.dense import DenseMatrix
from proxkit.design.factory import make_row_set
from proxkit.linalg.cholesky import JITTER
from proxkit.linalg.kkt.base import KKTScaling
from proxkit.linalg.shifted_cholesky import ScaledCholesky, compute_shifted_cholesky
from proxkit.terms.penalty import Penalty

MAX_FACTORIZATION_SIZE = 6000
_MIN_FLOAT32_FLOPS = 5e6
_MIN_FLOAT32_PIVOT = 0.02  # Of the Cholesky factor, for a unit diagonal.


def solve_normal_equations(X: RowSet, weights: Floats, curvature: Floats | float, rhs: Floats) -> Floats:
    """Solve ``(X' diag(weights) X + diag(curvature)) x = rhs``."""
    return compute_shifted_cholesky(X.compute_weighted_gram(weights), curvature).solve_system(rhs)


class ColumnKKTSolver:
    """Eliminates ``dy``, and factorizes ``X' D X + E``.

    If ``is_inexact``, a large dense Gram matrix is computed in float32 for as long as it is well conditioned. The next
    interior-point step corrects the error.
    """

    def __init__(self, matrix: RowSet, is_inexact: bool = False) -> None:
        self._matrix, self.size = matrix, matrix.shape[1]
        self._uses_float32 = is_inexact and matrix.shape[0] * self.size**2 > _MIN_FLOAT32_FLOPS

    def update_scaling(self, scaling: KKTScaling) -> None:
        self._weights = weights = scaling.row_weights
        if self._uses_float32 and isinstance(self._matrix, DenseMatrix) and weights.min() > 1e-20 * weights.mean():
            self._factor = compute_shifted_cholesky(self._matrix.estimate_weighted_gram(weights), scaling.diagonal)
            self._uses_float32 = bool(_MIN_FLOAT32_PIVOT < self._factor.lower.diagonal().min() < 1)
            if self._uses_float32:
                return
        self._factor = compute_shifted_cholesky(self._matrix.compute_weighted_gram(weights), scaling.diagonal)

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        dx = self._factor.solve_system(self._matrix.apply_adjoint(self._weights * s) + r)
        return dx, self._weights * (self._matrix.apply_forward(dx) - s)


class QRKKTSolver(ColumnKKTSolver):
    """Uses a QR factorization of the weighted rows, which keeps twice as many digits as their Gram matrix.

    These digits matter along a nearly flat edge of the objective, and if the penalty is tiny relative to the loss.
    """

    _damping: Floats | None = None

    def update_scaling(self, scaling: KKTScaling) -> None:
        curvature, weights = scaling.diagonal, scaling.row_weights
        diagonal = (self._matrix.array**2).T @ weights + curvature
        if self._damping is None:  # Damping that grew with the largest weights would mask the small ones.
            self._damping = JITTER * diagonal
        damping = np.clip(self._damping, JITTER**2 * diagonal, JITTER * diagonal)
        R = np.diag(np.sqrt(curvature + damping + (diagonal == 0)))
        chunk_rows = max(2 * self.size, (1 << 20) // self.size)
        for first in range(0, len(weights), chunk_rows):
            rows = slice(first, first + chunk_rows)
            chunk = self._matrix.to_dense(rows) * np.sqrt(weights[rows, None])
            R = np.asarray(np.linalg.qr(np.vstack([chunk, R]), mode="r"))
        self._weights, self._curvature = weights, curvature + damping
        self._factor = ScaledCholesky(np.ascontiguousarray(R.T), 1.0 * (diagonal > 0))

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        """Solve with one step of iterative refinement."""
        dx, dy = super().solve_system(r, s)
        correction = super().solve_system(r - self._curvature * dx - self._matrix.apply_adjoint(dy), 0 * s)
        return dx + correction[0], dy + correction[1]


class RowKKTSolver:
    """Eliminates the columns ``is_eliminated``, which need positive curvature. The others form a Schur complement."""

    def __init__(self, matrix: RowSet, is_eliminated: Mask) -> None:
        self._matrix, self._is_eliminated, self._schur_columns = matrix, is_eliminated, np.flatnonzero(~is_eliminated)
        self._transpose = make_row_set(matrix.array.T if matrix.is_dense else matrix.array.T.tocsr())
        self._border = np.ascontiguousarray(matrix.to_dense(np.s_[:, self._schur_columns]).T)
        self.size, self._inverse_curvature = max(matrix.shape[0], len(self._schur_columns)), np.empty(0)

    def update_scaling(self, scaling: KKTScaling) -> None:
        curvature, weights = scaling.diagonal, scaling.row_weights
        inverse = 1 / np.where(self._is_eliminated, curvature, np.inf)
        # With only a ridge penalty the curvature is constant, so one Gram matrix serves every step.
        if not np.array_equal(inverse, self._inverse_curvature):
            self._inverse_curvature, self._gram = inverse, self._transpose.compute_weighted_gram(inverse)
        self._factor = compute_shifted_cholesky(self._gram.copy(), 1 / weights)
        self._solved_border = self._factor.solve_system(self._border)
        schur_complement = self._solved_border @ self._border.T
        self._schur_factor = compute_shifted_cholesky(schur_complement, curvature[self._schur_columns])

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        dy = self._factor.solve_system(self._matrix.apply_forward(self._inverse_curvature * r) - s)
        schur_dx = self._schur_factor.solve_system(r[self._schur_columns] - self._border @ dy)
        dy += schur_dx @ self._solved_border
        dx = self._inverse_curvature * (r - self._matrix.apply_adjoint(dy))
        dx[self._schur_columns] = schur_dx
        return dx, dy


class PenalizedSystem:
    """A `LinearMap` and its `KKTSolver`: the rows of ``X``, followed by a unit row for each of ``penalty_columns``."""

    def __init__(self, matrix: RowSet, penalty: Penalty, penalty_columns: Indices, use_qr: bool) -> None:
        self._matrix, self._ridge, self._columns, self._row_count = matrix, penalty.l2, penalty_columns, matrix.shape[0]
        self._solver = select_kkt_solver(matrix, penalty.l2, penalty.l1 > 0, use_qr, is_inexact=True)
        self.shape, self.size = (self._row_count + len(penalty_columns), matrix.shape[1]), self._solver.size

    def _add_penalty_rows(self, total: Floats, y: Floats) -> Floats:
        """Return ``total`` plus the adjoint product of the unit rows. ``y`` has an entry for every row."""
        return total + np.bincount(self._columns, y[self._row_count :], len(total)) if len(self._columns) else total

    def apply_forward(self, x: Floats) -> Floats:
        z = self._matrix.apply_forward(x)
        return np.concatenate([z, x[self._columns]]) if len(self._columns) else z

    def apply_adjoint(self, y: Floats) -> Floats:
        return self._add_penalty_rows(self._matrix.apply_adjoint(y[: self._row_count]), y)

    def update_scaling(self, scaling: KKTScaling) -> None:
        n, (diagonal, weights, values, coupling_weights) = self._row_count, scaling
        diagonal, self._weights = self._add_penalty_rows(diagonal + self._ridge, weights), weights[n:]
        self._solver.update_scaling(KKTScaling(diagonal, weights[:n], values, coupling_weights))

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        n, columns, weights = self._row_count, self._columns, self._weights
        if not len(columns):
            return self._solver.solve_system(r, s)
        dx, dy = self._solver.solve_system(r + np.bincount(columns, weights * s[n:], len(r)), s[:n])
        return dx, np.concatenate([dy, weights * (dx[columns] - s[n:])])


def select_kkt_solver(
    matrix: RowSet, ridge: Floats, has_l1: Mask, use_qr: bool, is_inexact: bool = False
) -> ColumnKKTSolver | RowKKTSolver:
    """``has_l1`` marks the columns that get positive curvature from the barrier of an L1 term."""
    n, has_ridge = matrix.shape[0], ridge > 0
    if use_qr:
        return QRKKTSolver(matrix)
    if np.count_nonzero(has_ridge) > n:
        # A few dominant columns would leave no digits of the others in the rows' Gram matrix, so they are kept.
        contribution = matrix.column_norms**2 / np.where(has_ridge, ridge, np.inf)
        is_moderate = contribution <= 1e4 * np.partition(contribution, -n - 1)[-n - 1]
        return RowKKTSolver(matrix, np.where(has_ridge, is_moderate, has_l1))
    return RowKKTSolver(matrix, has_l1) if np.count_nonzero(has_l1) > n else ColumnKKTSolver(matrix, is_inexact)
