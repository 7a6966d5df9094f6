"""Dual coordinate ascent with shrinking, for ridge-penalized problems that are too large to factorize.

Hsieh, Chang, Lin, Keerthi and Sundararajan (2008), A dual coordinate descent method for large-scale linear SVM.

Once the set of free dual variables is stable, conjugate gradient steps optimize over it. A column without a ridge, such
as the intercept, gets a proximal term centered on its last value: the method of multipliers for its dual constraint.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import compute_serial_inner, divide_or_zero
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.design.base import RowSet
from proxkit.design.factory import make_row_set
from proxkit.design.sparse import CompressedArrays
from proxkit.engines.piecewise_linear import dual_coordinate_kernels as kernels
from proxkit.engines.piecewise_linear.dual_coordinate_kernels import DUAL, MAX_SLOPE, MIN_SLOPE
from proxkit.engines.piecewise_linear.duality_gap import evaluate_duality_gap
from proxkit.engines.piecewise_linear.problem import PLQProblem, PrimalDualPoint, inflate_margin_targets
from proxkit.linalg.conjugate_gradient import generate_cg_iterates
from proxkit.terms.penalty import Penalty

_MAX_EPOCHS_PER_CHECK = 300  # Between evaluations of the duality gap.
_MAX_STALLED_CHECKS = 50
_SLOW_CONVERGENCE_RATIO = 0.85  # An epoch that leaves this fraction of the gap is slower than a CG step.
_MAX_BOUND_CHANGE_FRACTION = 0.05  # CG starts only if fewer of the dual variables reach or leave a bound in an epoch.
_MAX_CACHED_ENTRIES = 1 << 21
_BLOCK_SIZE = 16


class DualCoordinateAscent:
    """Maintains ``linear_coefficient = X' dual + scaled_prox_center``, and the coefficients ``w`` that it implies."""

    def __init__(self, problem: PLQProblem, start: PrimalDualPoint, tol: float) -> None:
        matrix, (_, low, high), (l1, l2, lower, upper) = self.problem = problem
        self.matrix = make_row_set(sp.csr_array(matrix.array), matrix.has_intercept) if matrix.is_dense else matrix
        self.csr_arrays = CompressedArrays.from_matrix(self.matrix.array)
        self.tol, self.rng = tol, np.random.default_rng(0)
        self.prox_columns = columns = np.flatnonzero((l2 == 0) & (matrix.column_norms > 0))
        # The proximal terms are weighted so that together they add a tenth to the curvature of an average row.
        ridge, squares = np.where(l2 > 0, l2, l2.max()), matrix.column_norms**2
        ridge[columns] = squares[columns] * (10 * len(columns) / (divide_or_zero(squares, l2).sum() or 1.0))
        self.penalty = Penalty(l1, ridge, lower, upper)
        self.prox_problem = problem._replace(penalty=self.penalty)
        stored = self.penalty.take(slice(matrix.stored_column_count))
        is_uniform = not stored.l1.any() and np.isinf([stored.lower, stored.upper]).all() and np.ptp(stored.l2) == 0
        scales = 1 / ridge[0] if is_uniform else 0.0, 1 / ridge[-1] if matrix.has_intercept else 0.0
        self.coefficient_map = kernels.CoefficientMap(np.column_stack(self.penalty), *scales)
        target, dual = inflate_margin_targets(problem.loss, tol / 8), self._compute_initial_dual(start)
        self.row_table = np.column_stack([dual, target, low, high, self.matrix.compute_squared_row_norms(1 / ridge)])
        self.scaled_prox_center = ridge[columns] * start.w[columns]
        self.center_step, self.center_step_size = np.zeros(len(columns)), np.ones(len(columns))
        self.max_center_step_size = np.full(len(columns), EPS**-0.5)
        self._set_correlation(matrix.apply_adjoint(dual) if dual.any() else np.zeros(len(l1)))

    def generate_points(self, max_epochs: int) -> Iterator[tuple[PrimalDualPoint, int]]:
        """Yield evaluated points with their epoch counts, until one meets the tolerance or the gap stalls."""
        active_rows, target_gap, min_gap, stalled_count = np.arange(len(self.row_table)), np.inf, np.inf, 0
        while max_epochs > 0 and stalled_count < _MAX_STALLED_CHECKS:
            epoch_count = self._run_epochs(active_rows, target_gap, min(max_epochs, _MAX_EPOCHS_PER_CHECK))
            max_epochs -= epoch_count
            point = self._evaluate_iterate()
            yield point, epoch_count
            if point.is_within_tolerance(self.tol):
                return
            min_gap, stalled_count = min(min_gap, point.gap), 0 if point.gap < min_gap else stalled_count + 1
            target_gap = max(point.gap / 1000, self.tol * point.fun / 2, point.rounding_error / 4)
            dual, target, low, high, _ = self.row_table.T
            residual = point.residual + (target - self.problem.loss.target)
            is_free = dual != np.where(residual > 0, high, low)
            active_rows = np.flatnonzero(is_free | (np.abs(residual) <= np.abs(residual[is_free]).max(initial=0.0)))

    def _compute_initial_dual(self, start: PrimalDualPoint) -> Floats:
        """Return the best multiple of ``start.dual``, or zero if that is poor, since most duals then end at zero."""
        slope = compute_serial_inner(self.problem.loss.target, start.dual)
        curvature = divide_or_zero(start.correlation**2, self.problem.penalty.l2).sum()
        scale = min(slope / curvature, 1.0) if slope > 0 and curvature else 0.0
        return start.dual * scale * (scale * (slope - scale * curvature / 2) > start.fun / 4)

    def _compute_coefficients(self, linear_coefficient: Floats) -> Floats:
        w = np.empty(len(linear_coefficient))
        kernels.fill_coefficients(linear_coefficient, self.coefficient_map.penalty_table, w)
        return w

    def _set_correlation(self, correlation: Floats) -> None:
        self.linear_coefficient = correlation.copy()
        self.linear_coefficient[self.prox_columns] += self.scaled_prox_center
        self.w = self._compute_coefficients(self.linear_coefficient)

    def _evaluate_iterate(self) -> PrimalDualPoint:
        dual = self.row_table[:, DUAL].copy()
        # Recomputed, so that the correlation is exactly zero for a column whose rows all have zero duals.
        self._set_correlation(correlation := self.matrix.apply_adjoint(dual))
        return evaluate_duality_gap(self.problem, self.w.copy(), dual, project=True, correlation=correlation)

    def _update_prox_center(self) -> None:
        """Update the multipliers. The step size doubles while the duals do not respond, as when all are at bounds."""
        w = self._compute_coefficients(self.linear_coefficient)
        step = self.penalty.l2[self.prox_columns] * w[self.prox_columns] - self.scaled_prox_center
        is_repeated = np.abs(step - self.center_step) < np.abs(step) / 10
        step_size = np.where(step * self.center_step > 0, self.center_step_size * (1 + is_repeated), 1.0)
        # A long step that overshoots lowers the limit, as in a bisection; otherwise the multipliers can cycle.
        has_overshot = (step * self.center_step < 0) & (self.center_step_size > 4)
        self.max_center_step_size[has_overshot] = self.center_step_size[has_overshot] / 2
        self.center_step, self.center_step_size = step, np.minimum(step_size, self.max_center_step_size)
        self.scaled_prox_center += self.center_step_size * step
        self.linear_coefficient[self.prox_columns] += self.center_step_size * step
        self.w = self._compute_coefficients(self.linear_coefficient)

    def _run_epochs(self, rows: Indices, target_gap: float, max_epochs: int) -> int:
        """Optimize over ``rows`` until their estimated gap is at most ``target_gap``. Returns the epoch count."""
        epoch_count, threshold, gap, relaxation = 0, np.inf, np.inf, 1.0
        shrinking_factor = 0.5 if len(self.prox_columns) <= 1 else 1.0  # Several multipliers need more active rows.
        while epoch_count < max_epochs:
            rows = self._shuffle_rows(rows)
            previous_gap = gap
            active_count, bound_change_count, gap, threshold = kernels.run_dual_epoch(
                self.csr_arrays, rows, self.row_table, self.linear_coefficient, self.w, self.coefficient_map,
                shrinking_factor * threshold, relaxation,
            )  # fmt: skip
            if 0 < previous_gap < np.inf:  # Over-relaxation helps slow convergence, but limits fast convergence.
                relaxation = min(max(0.4 + 1.7 * gap / previous_gap, 1.0), 1.5)
            rows, epoch_count = rows[:active_count], epoch_count + 1
            target_gap = gap / 1000 if target_gap == np.inf else target_gap
            is_slow = gap > max(target_gap, _SLOW_CONVERGENCE_RATIO * previous_gap)
            if is_slow and bound_change_count < _MAX_BOUND_CHANGE_FRACTION * active_count and epoch_count < max_epochs:
                epoch_count += self._run_conjugate_gradient(np.sort(rows), target_gap, max_epochs - epoch_count)
                gap = np.inf
            if len(self.prox_columns):
                self._update_prox_center()
            if gap <= target_gap:
                break
        return epoch_count

    def _shuffle_rows(self, rows: Indices) -> Indices:
        """Keep blocks of adjacent rows together while many are active, since they are read twice as fast."""
        if len(self.csr_arrays.values) < _MAX_CACHED_ENTRIES or 4 * len(rows) < len(self.row_table):
            return self.rng.permutation(rows)
        starts = _BLOCK_SIZE * self.rng.permutation(len(rows) // _BLOCK_SIZE + 1)
        order = np.add.outer(starts, np.arange(_BLOCK_SIZE)).ravel()
        return np.sort(rows)[order[order < len(rows)]]

    def _run_conjugate_gradient(self, rows: Indices, target_gap: float, max_epochs: int) -> int:
        """Take a truncated Newton step on the free dual variables among ``rows``. Returns the epoch count."""
        table, (l1, ridge, lower, upper) = self.row_table, self.penalty
        rows = rows[(table[rows, MIN_SLOPE] < table[rows, DUAL]) & (table[rows, DUAL] < table[rows, MAX_SLOPE])]
        dual, target, low, high, curvature = np.ascontiguousarray(table[rows].T)
        block = make_row_set(self.matrix.array[rows], self.matrix.has_intercept)
        w = self._compute_coefficients(self.linear_coefficient)
        conjugate_curvature = ((lower < w) & (w < upper) & ((w != 0) | (l1 == 0))) / ridge
        residual, epoch_count = target - block.apply_forward(w), 1
        target_gap = max(target_gap / 2, (high - low) @ np.abs(residual) / 20)

        def apply_hessian(v: Floats) -> Floats:
            return block.apply_forward(conjugate_curvature * block.apply_adjoint(v))

        iterates = generate_cg_iterates(
            apply_hessian, np.zeros(len(rows)), residual, lambda r: divide_or_zero(r, curvature), EPS
        )
        for step, residual, _ in iterates:
            excess = dual + step - np.clip(dual + step, low, high)
            leaves_box = (curvature * excess) @ excess > (curvature * step) @ step / 100
            if leaves_box or epoch_count >= max_epochs or not (high - low) @ np.abs(residual) / 2 > target_gap:
                break
            epoch_count += 1
        self._search_projected_path(rows, block, step, w)
        return epoch_count

    def _search_projected_path(self, rows: Indices, block: RowSet, step: Floats, w: Floats) -> None:
        """Backtrack along the projection of ``step`` onto the box, until the dual objective does not decrease."""
        dual, target, low, high, _ = np.ascontiguousarray(self.row_table[rows].T)
        conjugate = self.linear_coefficient @ w - self.prox_problem.compute_penalty(w)
        for step_size in 0.5 ** np.arange(10):
            trial = np.clip(dual + step_size * step, low, high)
            linear_coefficient = self.linear_coefficient + block.apply_adjoint(trial - dual)
            w = self._compute_coefficients(linear_coefficient)
            trial_conjugate = linear_coefficient @ w - self.prox_problem.compute_penalty(w)
            if target @ (trial - dual) >= trial_conjugate - conjugate * (1 + 16 * EPS):
                self.row_table[rows, DUAL], self.linear_coefficient, self.w = trial, linear_coefficient, w
                return
