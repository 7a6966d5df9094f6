"""(Block) coordinate descent with Newton steps on the active face, stopped by the duality gap.

It serves group penalties, and working sets that are too large for the active-set method.

Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models via coordinate descent".
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from proxkit.core.threads import limit_blas_threads, raise_if_canceled
from proxkit.core.tolerances import ROUNDING_RTOL, estimate_dot_rounding, estimate_squares_rounding
from proxkit.core.types import Floats, Mask
from proxkit.engines.quadratic.coordinate_descent_kernels import run_descent_iteration
from proxkit.engines.quadratic.dual_projection import find_weakly_penalized
from proxkit.engines.quadratic.gram_path import GramLoss
from proxkit.engines.quadratic.group_path_kernel import GroupPathBatch, solve_group_path_batch
from proxkit.engines.quadratic.hessian_operator import build_gram_operator
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.engines.quadratic.variable_projection import take_variable_projection_step
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.terms.duality_gap import compute_objective_and_gap
from proxkit.terms.subdifferential import compute_subdifferential_bounds

_UNIT_SCALING = np.ones(1)
_VARIABLE_PROJECTION_DELAY_ITERATIONS = 5  # More iterations show that the penalty is too weak for steps on the face.
_SWEEP_INTERVAL = 4  # Between variable projection steps, one iteration in this many is a coordinate descent iteration.


class CoordinateDescentSolver:
    """Works on the columns or on the Gram matrix, which it can also factorize on each face."""

    def __init__(self, problem: WorkingSet, uses_gram: bool, uses_cholesky: bool, certified_tol: float) -> None:
        self._problem, self._certified_tol = problem, certified_tol
        self._uses_gram, self._uses_cholesky = uses_gram, uses_cholesky

    def solve(
        self, alpha: float, start: Floats | None, tol: float, max_iter: int, max_passes: float
    ) -> tuple[int, int, bool]:
        """Iterate until the gap on the working set is within ``tol``; return ``(iterations, passes, is_finished)``."""
        problem, groups = self._problem, self._problem.groups
        run_iteration, state = self._prepare_iteration(alpha, start)
        is_weak = find_weakly_penalized(problem, alpha, self._certified_tol)
        iteration = passes = stalled_count = 0
        max_tol_to_gap, min_fun = 0.0, np.inf
        while True:
            fun, gap, rounding_error = self._compute_gap(alpha, None if self._uses_gram else state, is_weak)
            if not abs(fun) < np.inf:  # Rounding has made a Newton model indefinite; the outer line search recovers.
                return iteration, passes, False
            tol_to_gap = (tol * fun + rounding_error) / gap if gap > 0 else np.inf  # At least 1 on convergence.
            is_polishing = tol == 0 and gap <= 1e-4 * self._certified_tol * fun
            has_decreased = tol_to_gap > max_tol_to_gap or fun < min_fun * (1 - ROUNDING_RTOL)
            has_progress = tol_to_gap > 2 * max_tol_to_gap if is_polishing else has_decreased
            stalled_count = 0 if has_progress else stalled_count + 1
            max_tol_to_gap, min_fun = max(max_tol_to_gap, tol_to_gap), min(min_fun, fun)
            if tol_to_gap >= 1 or stalled_count >= (5 if is_polishing else 20):  # At a stall, only rounding remains.
                if tol == 0 and self._uses_cholesky and iteration < max_iter and problem.w.any():
                    w, correlation = problem.w.copy(), problem.correlation.copy()
                    run_iteration(1e-8, 3)  # The gap resolves only half of the coefficients' digits.
                    if self._compute_gap(alpha, None, is_weak)[1] > gap + rounding_error:
                        problem.overwrite_solution(w, correlation)
                return iteration, passes, True
            if iteration == max_iter or passes > max_passes:
                return iteration, passes, False
            raise_if_canceled()
            is_sweep = iteration < _VARIABLE_PROJECTION_DELAY_ITERATIONS or iteration % _SWEEP_INTERVAL == 0
            if self._uses_cholesky and groups is not None and alpha > 0 and not is_sweep:
                with limit_blas_threads():  # The step alternates between NumPy's and SciPy's thread pools.
                    take_variable_projection_step(problem, groups, alpha)
            else:
                passes += run_iteration(max(tol_to_gap / 2, 1e-5), 30 + passes)
            iteration += 1

    def solve_group_path_batch(self, batch: GroupPathBatch, first: int) -> int:
        """Continue a least-squares group path in compiled code; return the index of the first unsolved alpha."""
        problem, gram = self._problem, self._problem.get_gram()
        assert problem.groups is not None
        hessian, rounding = build_gram_operator(gram, len(problem)), estimate_dot_rounding(len(problem.target))
        loss = GramLoss(gram, problem.target_correlation, problem.column_norms, problem.target_norm, rounding)
        return solve_group_path_batch(hessian, loss, problem.get_iterate(), problem.groups, batch, first)

    def _prepare_iteration(self, alpha: float, start: Floats | None) -> tuple[Callable[[float, int], int], Floats]:
        """Move to ``start``; return `run_descent_iteration` bound to this problem, and the state that it updates."""
        problem, groups, gram = self._problem, self._problem.groups, None
        if self._uses_gram:
            gram = problem.get_gram()
            hessian, state = build_gram_operator(gram, len(problem)), problem.build_gram_state(start)
        else:
            hessian, state = problem.get_hessian_operator(), problem.build_descent_state(start)
        iterate = Iterate(problem.w, problem.correlation, problem.column_norms, problem.penalty.scale_weights(alpha))
        groups = groups and groups._replace(weights=alpha * groups.weights)
        if gram is not None and not self._uses_cholesky:  # With groups, None would compile the kernel once more.
            gram = None if groups is None else gram[:0]
        return partial(run_descent_iteration, hessian, gram, iterate, state, groups), state

    def _compute_gap(self, alpha: float, state: Floats | None, is_weak: Mask) -> tuple[float, float, float]:
        """The objective, gap and rounding error, assuming that the dual projection has its smallest possible cost."""
        problem = self._problem
        w, correlation, norms, penalty = problem.w, problem.correlation, problem.column_norms, problem.penalty
        squared_residual, distance = problem.compute_squared_residual(state), 0.0
        if is_weak.any():
            bounds = compute_subdifferential_bounds(penalty, w, alpha, problem.groups)
            correlation = np.where(is_weak, np.clip(correlation, *bounds), correlation)
            distance = float(np.linalg.norm((correlation - problem.correlation)[is_weak] / norms[is_weak]))
        dual = problem.build_dual_summary(correlation, squared_residual, distance)
        dual.correlation_tolerance[0] = estimate_dot_rounding(len(problem.target)) * squared_residual**0.5
        alphas = np.array([alpha])
        fun, gap = compute_objective_and_gap(w[None], dual, alphas, _UNIT_SCALING, penalty, problem.groups, norms)
        return fun[0], gap[0], estimate_squares_rounding(problem.target_norm, squared_residual**0.5)
