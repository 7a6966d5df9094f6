"""The path solver for least squares. It certifies a batch with the cheapest dual point that is accurate enough."""

import numpy as np

from proxkit.core.tolerances import compute_gap_threshold, estimate_dot_rounding, estimate_squares_rounding
from proxkit.core.types import Floats
from proxkit.engines.batch import BatchCertificate
from proxkit.engines.glm_path.kkt_check import ExcludedFeatures
from proxkit.engines.quadratic.dual_projection import project_dual_point
from proxkit.engines.quadratic.gram_path import GramLoss, fill_dual_from_gram
from proxkit.engines.quadratic.subproblem_solver import SubproblemSolver
from proxkit.terms.duality_gap import DualSummary, build_dual_summary, compute_objective_and_gap


class LeastSquaresSolver(SubproblemSolver):
    """Solves and certifies batches on a `WorkingSet`, as `ProxNewtonSolver` does for other losses.

    The certificate tries correlations from the Gram matrix, then residuals from the data, then projected residuals.
    """

    is_separation_detected = False
    _can_use_gram = True

    def needs_residuals(self) -> bool:
        problem, can_use_gram = self._problem, self._can_use_gram and self._dual_points is None
        return not (can_use_gram and problem.has_exact_gram() and len(problem) <= 2 * len(problem.target))

    def certify_batch(
        self, coefs: Floats, alphas: Floats, excluded: ExcludedFeatures | None, is_finished: bool
    ) -> BatchCertificate:
        """``is_finished`` says whether the last row is a solution on the working set, as the others are."""
        problem, thetas, scalings = self._problem, self._center_dual_points(len(alphas)), np.ones(len(alphas))
        if excluded is not None:
            thetas = problem.compute_residuals(coefs) if thetas is None else thetas
            scalings = excluded.update_violations_and_compute_scalings(thetas, alphas)
        if not self.needs_residuals():
            certificate = self._certify_dual(coefs, alphas, self._compute_dual_from_gram(coefs), scalings)
            row = certificate.is_certified.argmin()  # The first failure, if any.
            if certificate.is_certified[row] or scalings[row] < 1 or (not is_finished and row == len(alphas) - 1):
                return certificate._replace(residuals=thetas)
            self._can_use_gram = False  # Only the rounding errors of the Gram matrix explain the failure.
            if thetas is None:  # The batch size does not allow for the memory of residuals.
                return certificate
        thetas, correlations = self._compute_residuals_and_correlations(coefs, alphas, thetas)
        squares = np.einsum("ij,ij->i", thetas, thetas)
        tolerance = np.sqrt(squares) * estimate_dot_rounding(len(problem.target))
        dual = build_dual_summary(correlations, loss=squares / 2, squared_norm=squares, correlation_tolerance=tolerance)
        residuals = thetas
        if self._dual_points is not None:
            residuals = problem.compute_residuals(coefs)
            dual.loss[:] = np.einsum("ij,ij->i", residuals, residuals) / 2
            dual.residual_distance[:] = np.linalg.norm(residuals - thetas, axis=1)
        certificate = self._certify_dual(coefs, alphas, dual, scalings)
        failed = ~certificate.is_certified
        failed[-1] &= is_finished
        tol = self._certified_tol
        steps = project_dual_point(problem, dual, thetas, coefs, alphas, failed, tol) if failed.any() else None
        if steps is None:
            return certificate._replace(residuals=residuals)
        scalings = scalings if excluded is None else excluded.update_violations_and_compute_scalings(thetas, alphas)
        return self._certify_dual(coefs, alphas, dual, scalings)._replace(projection_steps=steps)

    def resume_from_row(self, coefs: Floats, alphas: Floats, certificate: BatchCertificate, row: int) -> None:
        """Continue from ``row`` with its recomputed correlations, or from its projection step if that is better."""
        problem, self._alpha = self._problem, alphas[row]
        residual = None if certificate.residuals is None else certificate.residuals[row].copy()
        problem.set_solution(coefs[row].copy(), certificate.correlations[row].copy(), residual)
        if certificate.projection_steps is not None:
            w = np.clip(problem.w + certificate.projection_steps[row], problem.penalty.lower, problem.penalty.upper)
            residual = problem.compute_residuals(w[None])[0]
            if residual @ residual / 2 + alphas[row] * problem.compute_penalty(w) < certificate.fun[row]:
                problem.set_solution(w, problem.correlation)
        if certificate.projection_steps is not None or self._dual_points is not None:
            problem.refresh_cache()

    def _center_dual_points(self, count: int) -> Floats | None:
        """A copy of the solver's first dual points, orthogonal to the intercept as residuals are."""
        if self._dual_points is None:
            return None
        sqrt_weights, is_centered = self._problem.design.sqrt_weights, self._problem.design.is_centered
        thetas = self._dual_points[:count].reshape(-1, len(sqrt_weights))
        means = thetas @ sqrt_weights * (is_centered / (sqrt_weights @ sqrt_weights))
        return (thetas - np.outer(means, sqrt_weights)).reshape(count, -1)

    def _compute_residuals_and_correlations(
        self, coefs: Floats, alphas: Floats, residuals: Floats | None
    ) -> tuple[Floats, Floats]:
        """Skip the columns for which a single-precision Gram matrix proves the correlation below its threshold."""
        problem, norms = self._problem, self._problem.submatrix.column_norms
        if problem.has_float32_gram and len(coefs) > 8 and 6 * np.count_nonzero(coefs[-1]) < len(problem):
            support = np.flatnonzero(coefs.any(axis=0))
            correlations = problem.target_correlation - coefs[:, support] @ problem.get_gram()[support]
            errors = np.outer(problem.gram_error * (np.abs(coefs) @ norms + 1e-6 * problem.target_norm), norms)
            may_be_active = (coefs != 0) | (np.abs(correlations) + errors >= np.outer(alphas, problem.penalty.l1))
            columns = np.flatnonzero(may_be_active.any(axis=0))
            if 0 < 6 * len(columns) < len(problem):
                submatrix = problem.submatrix.take_columns(columns)
                residuals = problem.target - submatrix.apply_forward(coefs[:, columns])
                correlations[-1] = problem.submatrix.apply_adjoint(residuals[-1:])[0]  # The next batch starts here.
                correlations[:, columns] = submatrix.apply_adjoint(residuals)
                return residuals, correlations
        residuals = problem.compute_residuals(coefs) if residuals is None else residuals
        return residuals, problem.submatrix.apply_adjoint(residuals)

    def _compute_dual_from_gram(self, coefs: Floats) -> DualSummary:
        problem, m, norms = self._problem, len(self._problem), self._problem.submatrix.column_norms
        gram, rounding = problem.get_gram(), estimate_dot_rounding(len(problem.target))
        dual = build_dual_summary(problem.target_correlation - coefs @ gram[:m, :m])
        fill_dual_from_gram(
            coefs, GramLoss(gram, problem.target_correlation, norms, problem.target_norm, rounding), dual
        )
        return dual

    def _certify_dual(self, coefs: Floats, alphas: Floats, dual: DualSummary, scalings: Floats) -> BatchCertificate:
        problem, norms = self._problem, self._problem.submatrix.column_norms
        fun, gap = compute_objective_and_gap(coefs, dual, alphas, scalings, problem.penalty, problem.groups, norms)
        rounding_error = estimate_squares_rounding(problem.target_norm, np.sqrt(dual.squared_norm))
        is_certified = gap <= compute_gap_threshold(fun, gap, self._certified_tol, rounding_error)
        return BatchCertificate(fun, gap, rounding_error, is_certified, dual.correlations)
