"""The proximal Newton method on a working set in memory, with the least-squares solvers for its subproblems.

The outer loop is that of Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models
via coordinate descent", with a line search as in newGLMNET: Yuan, Ho and Lin (2012), "An improved GLMNET for
L1-regularized logistic regression".

The certificate is from neither paper. The residual of the quadratic model at its minimizer is dual feasible for any
Hessian. Its gap is of second order in the step, so an extrapolated start and one step with a stale Hessian often
certify an alpha.
"""

import contextlib

import numpy as np

from proxkit.core.threads import raise_if_canceled, reserve_threads
from proxkit.core.tolerances import compute_gap_threshold, estimate_dot_rounding
from proxkit.core.types import Floats, Indices
from proxkit.engines.batch import BatchCertificate
from proxkit.engines.glm_path import prox_newton_kernels as kernels
from proxkit.engines.glm_path import step_control as control
from proxkit.engines.glm_path.kkt_check import ExcludedFeatures
from proxkit.engines.glm_path.newton_working_set import NewtonWorkingSet
from proxkit.engines.glm_path.path_interpolation import PathInterpolator, PathPoints, StepFailureError, can_interpolate
from proxkit.engines.glm_path.prox_newton_kernels import BatchSolution
from proxkit.engines.glm_path.schedule import MAX_BATCH_ENTRIES
from proxkit.engines.quadratic.dual_projection import find_weakly_penalized, project_dual_point
from proxkit.engines.quadratic.path_extrapolation import HISTORY_LENGTH, extend_history
from proxkit.engines.quadratic.subproblem_solver import SubproblemSolver
from proxkit.terms.datafit import LossEvaluation, compute_fenchel_young_gap
from proxkit.terms.duality_gap import build_dual_summary, compute_objective_and_gap

_PYTHON_STEP_COST = 1e5  # Nanoseconds of overhead in a step outside the compiled loop.
_MAX_COMPILED_SWEEP_COST = 8e5  # Beyond this cost of a sweep, BLAS and its threads repay that overhead.
_INTERPOLATION_DELAY = 2.0  # In log(alpha), after a batch that interpolation did not speed up. It doubles each time.
_MIN_INTERPOLATION_MAX_ITER = 20  # Interpolation ignores max_iter, so a lower limit disables it.


class ProxNewtonSolver:
    """Solve and certify batches of alphas on a `NewtonWorkingSet`."""

    def __init__(self, problem: NewtonWorkingSet, tol: float) -> None:
        self._problem, self._tol = problem, tol
        self._subproblem_solver = SubproblemSolver(problem, tol, is_newton_step=True)
        state = self._state = control.create_newton_state(control.IN_MEMORY_TUNING, problem.datafit.min_damping)
        state.null_loss, state.has_intercepts = problem.null_loss, problem.design.is_centered
        state.can_have_separation = problem.datafit.can_have_separation
        state.stale_hessian_cost, state.mean_hessian_age = np.inf, 8.0
        self._batch: BatchSolution | None = None
        self._interpolator: PathInterpolator | None = None
        self._max_interpolation_alpha, self._interpolation_delay = np.inf, _INTERPOLATION_DELAY
        self._interpolated: PathPoints | None = None  # The last batch, if its alphas lay between knots.

    @property
    def cost_per_alpha(self) -> float:
        return self._subproblem_solver.cost_per_alpha + 2 * float(self._state.step_cost)

    @property
    def exceeds_gram_capacity(self) -> bool:
        return self._subproblem_solver.exceeds_gram_capacity

    @property
    def is_separation_detected(self) -> bool:
        """Whether the last alpha has no optimum."""
        return control.is_separation_detected(self._state)

    def solve(self, alphas: Floats, remaining: int, tol: float, max_iter: int) -> tuple[Floats, Indices, bool]:
        """Return the solutions and iteration counts of a prefix of ``alphas``, and whether the last is finished."""
        problem, state, (count, n) = self._problem, self._state, self._problem.evaluation.predictions.shape
        self._interpolated = self._solve_by_interpolation(alphas, tol, max_iter)
        if self._interpolated:
            return self._interpolated.coefs, self._interpolated.iteration_counts, True
        alphas = alphas[: 1 + MAX_BATCH_ENTRIES // (2 * count * n)]
        history = extend_history(self._batch and self._batch.history, alphas, problem.columns, count * (n + 1))
        thetas, (losses, errors, gaps) = np.empty((len(alphas), count, n)), np.empty((3, len(alphas)))
        counts = np.zeros(len(alphas), np.intp)
        batch = self._batch = BatchSolution(alphas, history, thetas, losses, errors, gaps, counts)
        state.alpha_index, state.tol, state.max_iterations = 0, tol, max_iter
        state.is_low_accuracy_solve = tol > self._tol
        self._prepare_step(batch)
        if not np.isfinite(state.fun):
            raise ValueError(control.OVERFLOW_MESSAGE)
        if find_weakly_penalized(problem, alphas[-1], self._tol).any():
            problem.discard_float32_gram(problem.w)
        while not self._run_steps(batch, remaining):
            raise_if_canceled()
        return history.coefs[HISTORY_LENGTH:][: state.alpha_index], counts[: state.alpha_index], bool(state.is_finished)

    def _solve_by_interpolation(self, alphas: Floats, tol: float, max_iter: int) -> PathPoints | None:
        """Return None, with the iterate unchanged, if the method does not apply or fails."""
        problem, state = self._problem, self._state
        is_enabled = alphas[0] < self._max_interpolation_alpha and 0 < tol <= self._tol
        if not (is_enabled and max_iter >= _MIN_INTERPOLATION_MAX_ITER and can_interpolate(problem, alphas, self._tol)):
            return None
        if state.alpha == np.inf and self._is_far_from_null_model(alphas[0]):
            return None
        self._interpolator, self._batch = self._interpolator or PathInterpolator(problem, self._tol), None
        w, intercepts = problem.w.copy(), problem.evaluation.intercepts.copy()
        try:
            with reserve_threads(), np.errstate(all="ignore"):
                points = self._interpolator.solve(alphas, state.alpha)
        except StepFailureError:
            self._suspend_interpolation(alphas[0])
            self._move_to(w, intercepts)
            return None
        state.alpha = alphas[len(points.coefs) - 1]
        if self._interpolator.pass_count > len(points.coefs):
            self._suspend_interpolation(state.alpha)
        return points

    def _is_far_from_null_model(self, alpha: float) -> bool:
        """A path that starts there needs several Hessians for its first alpha, where separate steps are faster."""
        problem = self._problem
        thresholds = np.where(problem.full_thresholds > 0, problem.full_thresholds, np.inf)
        return bool((np.abs(problem.full_target_correlation) > 2 * alpha * thresholds).any())

    def _suspend_interpolation(self, alpha: float) -> None:
        """Heavy-tailed rows and nearly separable classes make the Hessian change too fast for it."""
        self._max_interpolation_alpha, self._interpolator = alpha * np.exp(-self._interpolation_delay), None
        self._interpolation_delay, self._state.stale_hessian_cost = 2 * self._interpolation_delay, np.inf

    def _prepare_step(self, batch: BatchSolution) -> None:
        if kernels.prepare_newton_step(self._state, self._problem.get_model(), batch, self._problem.w):
            self._problem.invalidate_hessian()

    def _run_steps(self, batch: BatchSolution, remaining: int) -> bool:
        """Take one or more steps from a prepared model. Return whether the batch ends, or else prepare the next."""
        problem, solver, state = self._problem, self._subproblem_solver, self._state
        model, alphas = problem.get_model(), batch.alphas[state.alpha_index :][:1]
        problem.update_model_correlation()
        solver.select_method(alphas[0], min(2 * (remaining - state.alpha_index), max(state.mean_hessian_age, 2)))
        sweep_cost, is_sparse = problem.costs.sweep, model.columns.storage.row_indices is not None
        is_compiled = solver.uses_active_set and (sweep_cost < _MAX_COMPILED_SWEEP_COST or is_sparse)
        has_python_setup = solver.setup_cost > 0 and not (is_compiled and problem.has_small_hessian)
        state.step_cost = sweep_cost / 2 + 8 * len(problem.target) + (2e3 if is_compiled else _PYTHON_STEP_COST)
        state.setup_cost = solver.setup_cost + 2 * _PYTHON_STEP_COST * has_python_setup
        if is_compiled:
            return self._run_compiled_steps(batch, alphas[0])
        max_iter = state.max_iterations - state.iteration_count
        with np.errstate(all="ignore"):  # The line search rejects a step that overflows.
            _, counts, is_solved = solver.run_method(alphas, state.subproblem_tol, max_iter)
            model.trial_predictions.ravel()[:] = problem.submatrix.apply_forward(problem.w[None])[0]
        state.iteration_count += max(counts[0], 1)
        if kernels.finish_newton_step(state, model, batch, problem.w, is_solved, solver.uses_active_set):
            return True
        self._prepare_step(batch)
        return False

    def _run_compiled_steps(self, batch: BatchSolution, alpha: float) -> bool:
        problem, model = self._problem, self._problem.get_model()
        gram, active_set = problem.get_gram(), self._subproblem_solver.get_active_set_solver().prepare_state(alpha)
        subproblem = kernels.ActiveSetSubproblem(problem.correlation, gram, active_set, problem.target_norm)
        small_hessian = None  # None for a loss that never has one, which omits its kernels from the compilation.
        if problem.datafit.coupling_kernel is None:
            scratch = problem.build_descent_state(None) if problem.has_small_hessian else np.empty((0, 0))
            small_hessian = kernels.SmallHessian(problem.get_hessian_operator(), scratch)
        exit_code = kernels.run_newton_iterations(self._state, model, batch, problem.w, subproblem, small_hessian)
        if exit_code == kernels.NEEDS_GRAM:
            problem.invalidate_hessian()
        return exit_code == kernels.BATCH_FINISHED

    def needs_residuals(self) -> bool:
        """`solve` has already computed them, within the memory limit."""
        return False

    def _summarize_batch(self, count: int) -> PathPoints:
        batch = self._batch
        assert batch is not None
        thetas, coefs = batch.dual_points[:count].reshape(count, -1), batch.history.coefs[HISTORY_LENGTH:][:count]
        intercepts = batch.history.affine_images[HISTORY_LENGTH : HISTORY_LENGTH + count, thetas.shape[1] :]
        scalars = batch.iteration_counts, batch.losses, batch.rounding_errors, batch.fenchel_young_gaps
        norms, correlations = (
            np.sqrt(np.einsum("ij,ij->i", thetas, thetas)),
            self._problem.submatrix.apply_adjoint(thetas),
        )
        return PathPoints._make(
            [coefs, intercepts, *(values[:count] for values in scalars), norms, correlations, thetas]
        )

    def certify_batch(
        self, coefs: Floats, alphas: Floats, excluded: ExcludedFeatures | None, is_finished: bool
    ) -> BatchCertificate:
        """``is_finished`` says whether the last row of ``coefs`` is optimal on the working set, as the others are."""
        problem, state, points = self._problem, self._state, self._interpolated or self._summarize_batch(len(coefs))
        submatrix, penalty, groups, thetas = problem.submatrix, problem.penalty, problem.groups, points.dual_points
        dual = build_dual_summary(
            points.correlations,
            loss=points.losses,
            correlation_tolerance=points.dual_norms * estimate_dot_rounding(len(problem.target)),
            fenchel_young_gap=points.fenchel_young_gaps,
            gap_scaling_derivative=points.losses,
        )

        def compute_certificate() -> BatchCertificate:
            scaling = np.ones(len(coefs))
            if excluded is not None:
                with reserve_threads() if self._interpolated else contextlib.nullcontext():
                    scaling = excluded.update_violations_and_compute_scalings(thetas, alphas)
            fun, gap = compute_objective_and_gap(coefs, dual, alphas, scaling, penalty, groups, submatrix.column_norms)
            error = points.rounding_errors + 1e-14 * fun
            is_certified = gap <= compute_gap_threshold(fun, gap, self._tol, error)
            if state.should_check_separation:  # A small gap then proves no optimum: see `record_step`.
                is_certified[-1] &= state.is_finished and not state.separation_step_count
            return BatchCertificate(fun, gap, error, is_certified, dual.correlations, intercepts=points.intercepts)

        certificate = compute_certificate()
        failed = ~certificate.is_certified
        failed[-1] &= is_finished
        if self._interpolated and failed.any() and not (excluded and len(excluded.violating_indices)):
            self._suspend_interpolation(alphas[0])
        if self._interpolated or not failed.any():
            return certificate
        if project_dual_point(problem, dual, thetas, coefs, alphas, failed, self._tol) is None:
            return certificate
        for index in np.flatnonzero(failed).tolist():
            evaluation = self._restore_evaluation(index)
            theta = thetas[index].reshape(evaluation.predictions.shape)
            dual.fenchel_young_gap[index] = compute_fenchel_young_gap(problem.datafit.parameters, evaluation, theta)
            dual.squared_norm[index] = dual.residual_distance[index] = 0.0
            dual.correlations[index] = submatrix.apply_adjoint(thetas[index][None])[0]
        return compute_certificate()

    def _restore_evaluation(self, index: int) -> LossEvaluation:
        assert self._batch is not None
        datafit, cached = self._problem.datafit, self._batch.history.affine_images[HISTORY_LENGTH + index]
        count = datafit.output_count
        evaluation = datafit.evaluate_loss(cached[:-count].reshape(count, -1), np.zeros(count))
        return evaluation._replace(intercepts=cached[-count:].copy())  # The cached predictions include them.

    def _move_to(self, w: Floats, intercepts: Floats) -> None:
        """For one output."""
        problem, parameters = self._problem, self._problem.datafit.parameters
        predictions = problem.submatrix.apply_forward(w[None])
        predictions += intercepts * parameters.sqrt_weights + parameters.offset
        problem.move_to(w, intercepts, predictions)

    def resume_from_row(self, coefs: Floats, alphas: Floats, certificate: BatchCertificate, row: int) -> None:
        if self._interpolated and not certificate.is_certified.all():
            self._move_to(coefs[row], self._interpolated.intercepts[row])
            self._state.alpha = alphas[row]
        elif not self._interpolated and row < self._state.alpha_index - 1:
            self._problem.set_iterate(coefs[row].copy(), self._restore_evaluation(row))
            self._state.alpha, self._state.separation_step_count = alphas[row], 0
