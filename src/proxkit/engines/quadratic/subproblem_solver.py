"""Selection of the solver for the working-set subproblem, by a cost model in approximate nanoseconds."""

from typing import Literal

import numpy as np

from proxkit.core.types import Floats, Indices
from proxkit.engines.quadratic import path_extrapolation
from proxkit.engines.quadratic.active_set import ActiveSetSolver
from proxkit.engines.quadratic.coordinate_descent import CoordinateDescentSolver
from proxkit.engines.quadratic.group_norm_newton import GroupNormNewtonSolver, can_use_group_norm_newton
from proxkit.engines.quadratic.group_path_kernel import GroupPathBatch
from proxkit.engines.quadratic.path_extrapolation import HISTORY_LENGTH, PathHistory
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.terms.groups import NO_GROUPS

# "active_set": `ActiveSetSolver`, for penalties without groups.
# "block_newton": for groups, block coordinate descent with Cholesky steps on each face.
# "gram", "columns": coordinate descent with covariance updates or with residual updates.
# "group_norms": `GroupNormNewtonSolver`, with coordinate descent on the columns as its fallback.
SubproblemMethod = Literal["active_set", "block_newton", "gram", "columns", "group_norms"]

_CONTINUATION_RATIO = 0.88  # The smallest ratio of consecutive alphas for the active-set method on a large free set.


class SubproblemSolver:
    """Dispatches to the method with the lowest estimated cost.

    Coordinate descent needs no setup, but an unknown number of passes. If it takes far more than expected, it stops
    and the method is selected again, so a wrong estimate costs a bounded factor.
    """

    def __init__(self, problem: WorkingSet, certified_tol: float, is_newton_step: bool = False) -> None:
        """``is_newton_step`` means that the quadratic changes between calls."""
        self._problem, self._version, self._certified_tol = problem, problem.version, certified_tol
        self._is_newton_step = is_newton_step
        self._active_set_solver: ActiveSetSolver | None = None
        self._history: PathHistory | None = None
        self._group_norm_solver, self._group_norm_failure_score = GroupNormNewtonSolver(problem), 0.0
        # An exact solution is worth a few milliseconds per call.
        self._exact_cost_discount = 0.0 if is_newton_step else 3e6 if problem.groups is None else 1e5
        self._recent_pass_count = 0.0  # A decaying maximum of the passes per alpha.
        self._current_pass_count = 0  # Passes spent on the current alpha.
        self._mean_removal_count, self._alpha = 4.0, np.inf
        self.exceeds_gram_capacity = False  # Whether a factorization would be far cheaper, but does not fit in memory.
        self.cost_per_alpha = 1.0  # Of the selected method.
        self.setup_cost = 0.0  # Of preparing the selected method for another quadratic.
        self.uses_active_set = False
        self._dual_points: Floats | None = None  # For the last batch, if they are not its residuals.

    def solve(self, alphas: Floats, remaining: int, tol: float, max_iter: int) -> tuple[Floats, Indices, bool]:
        """Return solutions and iteration counts for a prefix of ``alphas``, and whether the last one is finished."""
        self.select_method(alphas[-1], remaining)
        return self.run_method(alphas, tol, max_iter)

    def select_method(self, alpha: float, remaining: float) -> None:
        """Select the method for `run_method`, amortizing its setup over ``remaining`` solves."""
        if self._version != self._problem.version and self._active_set_solver:
            self._active_set_solver.reset_factor()
        self._version = self._problem.version
        self._method, self._expected_pass_count = self._find_cheapest_method(alpha, remaining)
        self.uses_active_set = self._method == "active_set"

    def get_active_set_solver(self) -> ActiveSetSolver:
        self._active_set_solver = self._active_set_solver or ActiveSetSolver(self._problem)
        return self._active_set_solver

    def run_method(self, alphas: Floats, tol: float, max_iter: int) -> tuple[Floats, Indices, bool]:
        self._dual_points = None
        if self.uses_active_set:
            return self._solve_exactly(alphas, tol, max_iter)
        problem, method, self._active_set_solver = self._problem, self._method, None
        uses_cholesky = method == "block_newton"
        solver = CoordinateDescentSolver(problem, uses_cholesky or method == "gram", uses_cholesky, self._certified_tol)
        previous = None if self._is_newton_step else self._history
        if previous is not None and method != "group_norms":  # Only that method extrapolates its dual points.
            previous = previous._replace(affine_images=previous.affine_images[:, :0])
        width = 0 if previous is None else previous.affine_images.shape[1]
        history = path_extrapolation.extend_history(previous, alphas, problem.columns, width)
        if method == "group_norms":
            history = self._group_norm_solver.prepare_batch(history, tol)
            self._dual_points = history.affine_images[HISTORY_LENGTH:]
        self._history = history
        index, counts, is_finished = 0, np.zeros(len(alphas), np.intp), True
        while is_finished and index < len(alphas):
            row, alpha = HISTORY_LENGTH + index, alphas[index]
            counts[index], is_finished = self._solve_iteratively(solver, history, row, alpha, tol, max_iter)
            history.alphas[row], history.coefs[row] = alpha if is_finished else np.nan, problem.w
            history.is_provisional[row], index = False, index + 1
            if is_finished and uses_cholesky and index < len(alphas) and max_iter > 10:
                index = solver.solve_group_path_batch(GroupPathBatch(alphas, history, counts, tol), index)
            self._alpha = alphas[index] if counts[index:].any() else alphas[index - 1]
        return history.coefs[HISTORY_LENGTH : HISTORY_LENGTH + index], counts[:index], is_finished

    def _solve_iteratively(
        self, solver: CoordinateDescentSolver, history: PathHistory, row: int, alpha: float, tol: float, max_iter: int
    ) -> tuple[int, bool]:
        """Solve for one alpha; return the iteration count and whether it is finished."""
        problem, method, residual = self._problem, self._method, history.affine_images[row]
        (start, unprojected), groups = np.empty((2, len(problem))), problem.groups or NO_GROUPS
        has_start = alpha < self._alpha and path_extrapolation.extrapolate_solution(
            history, row, alpha, problem.groups is not None, problem.penalty, groups, start, unprojected
        )
        if method == "group_norms":
            if not has_start:
                start[:], residual[:] = problem.w, problem.compute_residuals(problem.w[None])[0]
            step_count = self._group_norm_solver.solve(alpha, start.copy(), residual, tol, max_iter)
            self._group_norm_failure_score = 0.9 * self._group_norm_failure_score + (step_count is None)
            if step_count is not None:
                return step_count, True
        max_passes = np.inf if method == "block_newton" else 3 * self._expected_pass_count + 20
        iterations, passes, is_finished = solver.solve(alpha, start if has_start else None, tol, max_iter, max_passes)
        if method == "group_norms":
            residual[:] = problem.compute_residuals(problem.w[None])[0]
        if method != "block_newton":
            passes += self._current_pass_count
            self._recent_pass_count = max(passes * (1 if is_finished else 2), 0.7 * self._recent_pass_count, 1.0)
            self._current_pass_count = 0 if is_finished else passes
        return iterations, is_finished

    def _solve_exactly(self, alphas: Floats, tol: float, max_iter: int) -> tuple[Floats, Indices, bool]:
        solver = self.get_active_set_solver()
        is_long_step = 0 < alphas[0] < _CONTINUATION_RATIO * solver.alpha
        if is_long_step and 6 * solver.free_count > len(self._problem.target) and max_iter > 10:
            # Continuation: one long step would free many coefficients only to fix them again.
            step_count = min(int(np.log(alphas[0] / solver.alpha) / np.log(_CONTINUATION_RATIO)), 30)
            solver.solve(solver.alpha * _CONTINUATION_RATIO ** np.arange(1, max(step_count, 1) + 1), 1e-3, 10)
        result = solver.solve(alphas, tol, max_iter)
        self._mean_removal_count = solver.mean_removal_count
        return result

    def _find_cheapest_method(self, alpha: float, remaining: float) -> tuple[SubproblemMethod, float]:
        """The cheapest method per alpha, and the expected number of coordinate descent passes."""
        problem, groups, (sweep_cost, gram_cost) = self._problem, self._problem.groups, self._problem.costs
        n, m = problem.submatrix.shape
        direct: SubproblemMethod = "active_set" if groups is None else "block_newton"  # The method that factorizes.
        if (m <= 64 and gram_cost < 1e7) or (problem.needs_factorization and problem.can_store_gram(m)):
            self.setup_cost = gram_cost + 0.03 * m**3
            return direct, 0
        support_size, has_ridge = int(np.count_nonzero(problem.w)), bool(problem.penalty.l2.any())
        violators = np.count_nonzero((np.abs(problem.correlation) > alpha * problem.thresholds) & (problem.w == 0))
        k = support_size + min(int(violators), max(n - support_size, 0)) / 2 + 1  # The expected support size.
        if groups is not None:  # A large group enters as a whole, although none of its columns is a violator.
            k = max(k, support_size + np.bincount(groups.labels, problem.w == 0).max())
            k = k if problem.has_all_features or problem.is_newton_model else max(k, m / 2)  # Most were added to enter.
        passes = self._estimate_pass_count(n, k, has_ridge)
        costs: dict[SubproblemMethod, float] = {"columns": (passes * k / m + 3) * sweep_cost + 1e5}
        # At worst, the active-set method removes one free coefficient in fifty per alpha.
        prefers_factor = groups is None and self._recent_pass_count * k / m * sweep_cost > k**3 / 50
        self.exceeds_gram_capacity = prefers_factor and not problem.can_store_gram(m)
        if problem.can_store_gram(m):
            costs = costs if problem.submatrix.has_storage else {}
            extension_cost = gram_cost * (1 - (problem.gram_size / m) ** 2) / remaining
            growth_cost, step_cost = self._estimate_factor_costs(m, k, has_ridge, remaining)
            costs[direct] = extension_cost + growth_cost + step_cost
            costs["gram"] = extension_cost + passes * (0.25 + 0.25 * self._is_newton_step) * k * m + 1e5
        is_wide, is_reliable = 2 * k > n > 60, self._group_norm_failure_score < 2
        if groups and is_wide and alpha > 0 and is_reliable and can_use_group_norm_newton(problem):
            step_cost, jacobian_cost = self._group_norm_solver.estimate_costs(k)
            is_continued = self._dual_points is not None and len(self._dual_points) > 2  # An inverse is at hand.
            use_count = 8 if is_continued else min(remaining - 0.5, 8)  # A lone alpha needs about two Jacobians.
            costs["group_norms"] = 3 * step_cost + jacobian_cost / use_count
        method = min(costs, key=lambda name: costs[name] - (name == direct) * self._exact_cost_discount / remaining)
        # The group-norm method rebuilds its step for each batch, so its batches should be as long as possible.
        self.cost_per_alpha = 1.0 if method == "group_norms" else costs[method]
        self.setup_cost = 0.0 if method == "columns" else gram_cost + 0.02 * k**3 * (method == direct)
        return method, passes

    def _estimate_pass_count(self, n: int, k: float, has_ridge: bool) -> float:
        """Coordinate descent slows as the support size ``k`` nears the row count ``n``. A ridge allows ``k > n``."""
        aspect_ratio = min(k / n, n / k) if has_ridge else k / n
        max_passes = 40 if self._problem.groups else 200 if has_ridge else 2000  # Group norms add curvature too.
        prior = min(8 / max(1 - aspect_ratio**0.5, 0.01) ** 1.5, max_passes)
        return max(self._recent_pass_count, prior / 4) if self._recent_pass_count else prior

    def _estimate_factor_costs(self, m: int, k: float, has_ridge: bool, remaining: float) -> tuple[float, float]:
        """The costs per alpha of growing the Cholesky factor to ``k`` of ``m`` columns, and of the Newton steps."""
        if self._problem.groups is not None:  # Each step refactorizes.
            return 0.0, 0.12 * k**3 + 2 * k * m + 1e5
        factor_size = self._active_set_solver.free_count if self._active_set_solver else 0
        step_cost = k**2 * (1 + self._mean_removal_count / 2) + 0.4 * k * min(k, m - k) + 0.003 * k**3 * has_ridge
        return 0.02 * max(k - factor_size, 0) * k**2 / min(remaining, 12), step_cost * (1 + self._is_newton_step)
