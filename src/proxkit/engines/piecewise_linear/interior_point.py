"""The interior-point iteration on a piecewise-linear loss, with a start on the central path and finite termination.

An L1 term is treated as one more piecewise-linear term, of a coefficient instead of a residual. So is a bound, as an
exact penalty whose slope exceeds every possible correlation.

References:
Portnoy and Koenker (1997), The Gaussian hare and the Laplacian tortoise.
Ye (1992), On the finite convergence of interior-point algorithms for linear programming.
"""

from collections.abc import Iterator

import numpy as np

from proxkit.core.kernel import vector_kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.engines.interior_point.iteration import NO_REGULARIZATION, Iterate, StepOptions
from proxkit.engines.interior_point.newton_system import NewtonSystem
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.problem import DiagonalQuadratic
from proxkit.engines.interior_point.terms import Scales
from proxkit.engines.piecewise_linear.duality_gap import evaluate_duality_gap
from proxkit.engines.piecewise_linear.kkt_system import MAX_FACTORIZATION_SIZE, PenalizedSystem, select_kkt_solver
from proxkit.engines.piecewise_linear.problem import (
    EXACT_RELATIVE_GAP,
    PiecewiseLinearLoss,
    PLQProblem,
    PrimalDualPoint,
    select_smaller_gap,
    select_target_tolerance,
)
from proxkit.linalg.kkt.base import KKTScaling

_MAX_STEPS = 200
_MAX_RETRY_FLOPS = 1e7  # Per step. A cheaper problem is solved again if the first solution is not exact.
_POLISH_THRESHOLD = 1e-6  # The relative complementarity below which the optimal face can usually be identified.


class InteriorPointSolver:
    """Starts at ``w`` with all complementarity products equal to ``mu``. The matrix must store all its columns.

    Each vector over the piecewise-linear ``terms`` has one entry per row, followed by one per ``penalty_columns``.
    The iteration's arguments are ``X w - target``, so its dual variables and signs are the negatives of the problem's.
    """

    def __init__(self, problem: PLQProblem, w: Floats, mu: float, use_qr: bool = False) -> None:
        self.problem, self.row_count, self.use_qr = problem, problem.matrix.shape[0], use_qr
        self.penalty_columns, self.terms = _stack_piecewise_terms(problem, mu)
        self.kkt_solver = system = PenalizedSystem(problem.matrix, problem.penalty, self.penalty_columns, use_qr)
        (target, low, high), ridge, zeros = self.terms, problem.penalty.l2, np.zeros(system.shape[0])
        pieces = Pieces(np.arange(len(target)), target, -high, -low, zeros)
        self._state = pieces.create_state(system.apply_forward(w) - target, zeros, Scales(mu, 1.0))
        # With a ridge the dual constraints involve w, so both step lengths must be equal.
        options = StepOptions(has_equal_lengths=bool(ridge.any()), max_refinements=0)
        newton_system = NewtonSystem(system, None, None, system)
        self._iterate = Iterate(newton_system, DiagonalQuadratic(ridge), [self._state], w, options)
        self._update_linearization()

    def generate_steps(self, tol: float) -> Iterator[PrimalDualPoint | None]:
        """Yield None after each step but the last, then the solution, which is exact unless rounding prevents it."""
        best, initial, stalled_count, target_tol = None, self.complementarity, 0, select_target_tolerance(tol)
        for _ in range(_MAX_STEPS):
            if not self._take_step() or self.complementarity * EPS > initial:
                break
            is_accurate = target_tol > _POLISH_THRESHOLD and self.complementarity <= tol * self.fun
            if is_accurate and (point := self.round_to_breakpoints()).is_within_tolerance(tol):
                yield point
                return
            if self._can_polish(initial):
                point = self._polish_solution()
                if point.is_within_tolerance(target_tol):
                    yield point
                    return
                if self.complementarity <= 1e-2 * tol * self.fun or not self.fun or self.use_qr:
                    point = select_smaller_gap(point, self.round_to_breakpoints())
                has_improved = best is None or 2 * point.gap < best.gap
                is_converged = self.complementarity <= EXACT_RELATIVE_GAP * self.fun
                stalled_count = 0 if has_improved else stalled_count + is_converged
                best = select_smaller_gap(best, point)
                if stalled_count >= 3 or best.is_within_tolerance(0.0) or self.complementarity <= EPS**3 * initial:
                    break
            yield None
        yield select_smaller_gap(best, self.round_to_breakpoints())

    def get_feasible_iterate(self, tol: float) -> tuple[Floats, Floats]:
        """Return feasible coefficients and the dual point. Zeros are exact if the iterate may already meet ``tol``."""
        w = self.w
        if self.complementarity <= 10 * tol * self.fun:
            w, _ = self._round_coefficients(self._state.predict_argument_signs())
        return np.clip(w, self.problem.penalty.lower, self.problem.penalty.upper), -self._state.u[: self.row_count]

    def round_to_breakpoints(self) -> PrimalDualPoint:
        """Evaluate the iterate, with each coefficient that is converging to a breakpoint set to that breakpoint."""
        w, _ = self._round_coefficients(self._state.predict_argument_signs())
        return evaluate_duality_gap(self.problem, w, -self._state.u[: self.row_count], project=True)

    def _can_polish(self, initial_complementarity: float) -> bool:
        return (
            self.complementarity <= _POLISH_THRESHOLD * min(self.fun, 10 * initial_complementarity)
            or self.fun <= _POLISH_THRESHOLD**2 * initial_complementarity
            or self.complementarity <= EPS**2 * initial_complementarity
        )

    def _update_linearization(self) -> None:
        iterate, state = self._iterate, self._state
        _restore_duals(state.dual, state.term.lower, state.term.upper, state.u)
        iterate.linearize(NO_REGULARIZATION)
        self.w, self.complementarity = iterate.x, iterate.complementarity
        self.fun = _compute_objective(iterate.z, *self.terms, self.w, self.problem.penalty.l2)

    def _take_step(self) -> bool:
        """Take one predictor-corrector step. Returns False if the iteration cannot continue."""
        try:
            self._iterate.take_step()
        except np.linalg.LinAlgError:
            return False
        self._update_linearization()
        return self.complementarity > 0

    def _round_coefficients(self, signs: Floats) -> tuple[Floats, Indices]:
        """Return ``w`` rounded to its predicted breakpoints and clipped, and the indices of the unchanged entries."""
        is_at_breakpoint = signs[self.row_count :] == 0
        w, is_free, columns = self.w.copy(), np.ones(len(self.w), bool), self.penalty_columns[is_at_breakpoint]
        w[columns], is_free[columns] = self.terms.target[self.row_count :][is_at_breakpoint], False
        clipped = np.clip(w, self.problem.penalty.lower, self.problem.penalty.upper)
        return clipped, np.flatnonzero(is_free & (clipped == w))

    def _polish_solution(self) -> PrimalDualPoint:
        """Project the iterate onto the primal and dual faces that are predicted to be optimal."""
        (matrix, loss, penalty), n = self.problem, self.row_count
        signs = -self._state.predict_argument_signs()
        (w, free), rows = self._round_coefficients(signs), np.flatnonzero(signs[:n] == 0)
        slopes = self.terms.compute_subgradient(signs) * np.abs(signs)
        column_rhs = self.kkt_solver.apply_adjoint(slopes)[free]
        dual, ridge = slopes[:n], penalty.l2[free]
        dual[rows], is_decoupled = -self._state.u[rows], ridge > 0
        if len(rows) and len(free):
            block, free_w, free_dual = matrix.take_submatrix(rows, free), w[free], dual[rows]
            w[free] = 0.0
            target = (self.problem.compute_residual(w) if w.any() else loss.target)[rows]
            # Bias rounding errors toward the flat piece of a hinge: the other slope may be huge relative to `fun`.
            flat_sign = 1.0 * (loss.max_slope[rows] == 0) - (loss.min_slope[rows] == 0)
            target -= flat_sign * 8 * EPS * (np.abs(target) + np.abs(free_w) @ block.column_norms / len(rows) ** 0.5)
            solver = select_kkt_solver(block, ridge, np.zeros(len(free), bool), self.use_qr)
            solver.update_scaling(KKTScaling(ridge, self._iterate.row_weights[rows], ridge[:0], ridge[:0]))
            # The weights are finite, so this is the method of multipliers. It amplifies the rounding error of the
            # residual, so the last two iterations omit the residual and restore only dual feasibility.
            for iteration in range(5):
                residual = target - block.apply_forward(free_w) if iteration < 3 else 0 * target
                dx, dy = solver.solve_system(block.apply_adjoint(free_dual) + (column_rhs - ridge * free_w), residual)
                free_w, free_dual = free_w + dx, free_dual - dy
            w[free], dual[rows], is_decoupled = free_w, free_dual, is_decoupled & (block.column_norms == 0)
        w[free[is_decoupled]] = column_rhs[is_decoupled] / ridge[is_decoupled]
        return evaluate_duality_gap(self.problem, np.clip(w, penalty.lower, penalty.upper), dual)


def run_interior_point(
    problem: PLQProblem, w: Floats, mu: float, tol: float
) -> Iterator[InteriorPointSolver | PrimalDualPoint]:
    """Yield the solver after each step but the last, and then the solution. An inaccurate solve is repeated with QR."""
    (n, p), best = problem.matrix.shape, None
    accepted_tol = select_target_tolerance(tol) if (n + p) * p**2 <= _MAX_RETRY_FLOPS else tol / 2
    for use_qr in (False, True):
        solver = InteriorPointSolver(problem, w, mu, use_qr)
        for point in solver.generate_steps(tol):
            if point is None:
                yield solver
            else:
                best = select_smaller_gap(best, point)
        assert best is not None
        if use_qr or best.is_within_tolerance(accepted_tol) or p > MAX_FACTORIZATION_SIZE // 3:
            yield best
            return
        w = problem.penalty.project_zero_onto_bounds()
        mu = max(mu, float(np.mean(problem.loss.slope_range * np.abs(problem.compute_residual(w)))))


def _stack_piecewise_terms(problem: PLQProblem, mu: float) -> tuple[Indices, PiecewiseLinearLoss]:
    """Return the column of each L1 or bound term, and the terms of the loss followed by these terms."""
    matrix, loss, (l1, l2, lower, upper) = problem
    if not ((l1 > 0) | (lower > -np.inf) | (upper < np.inf)).any():
        return np.empty(0, np.intp), loss
    correlation_bound = 2 * np.linalg.norm(loss.slope_range) * matrix.column_norms
    correlation_bound[correlation_bound == 0] = 1.0  # Any slope is an exact penalty for a zero column.
    l1, zero = np.minimum(l1, correlation_bound), np.zeros(len(l1))
    coefficient_bound = mu / EPS**2 / correlation_bound  # No iterate approaches a more distant bound.
    bound_slope = correlation_bound + l1 + l2 * np.abs(problem.penalty.project_zero_onto_bounds())
    is_present = np.concatenate([l1 > 0, lower > -coefficient_bound, upper < coefficient_bound])
    terms = np.hstack([(zero, -l1, l1), (lower, zero, bound_slope), (upper, -bound_slope, zero)])[:, is_present]
    return np.flatnonzero(is_present) % len(l1), loss.append_rows(*terms)


@vector_kernel
def _restore_duals(slacks: Floats, lower: Floats, upper: Floats, u: Floats) -> None:
    """Recompute ``u`` from a slack that is smaller than it, since the smallest value has the least absolute error."""
    for i in range(len(u)):
        from_lower, from_upper = lower[i] + slacks[0, i], upper[i] - slacks[1, i]
        restored = from_lower if slacks[0, i] < slacks[1, i] else from_upper
        u[i] = restored if min(slacks[0, i], slacks[1, i]) <= abs(u[i]) else u[i]


@vector_kernel
def _compute_objective(z: Floats, target: Floats, low: Floats, high: Floats, w: Floats, ridge: Floats) -> float:
    total = 0.0
    for i in range(len(z)):
        total += max(low[i] * (target[i] - z[i]), high[i] * (target[i] - z[i]))
    for j in range(len(w)):
        total += ridge[j] * w[j] * w[j] / 2
    return total
