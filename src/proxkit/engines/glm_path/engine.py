"""Pathwise optimization with a working set.

Each outer iteration grows the working set, solves a batch of alphas on it from warm starts, and certifies the
solutions by their duality gaps on all columns.

Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models via coordinate descent".
The working set grows by a strong rule and by KKT violations (see `kkt_check`). Compare Massias, Gramfort and Salmon
(2018), "Celer: a fast solver for the Lasso with dual extrapolation", which also controls a working set by the duality
gap; its feature ranking and dual extrapolation are not used here.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from proxkit.core.types import Floats, Mask
from proxkit.design.base import Design
from proxkit.engines.batch import BatchCertificate, InitialPoint, PathBatch, PathStatus
from proxkit.engines.glm_path.least_squares import LeastSquaresSolver
from proxkit.engines.glm_path.newton_working_set import NewtonWorkingSet
from proxkit.engines.glm_path.prox_newton import ProxNewtonSolver
from proxkit.engines.glm_path.schedule import MAX_BATCH_ENTRIES, PathScheduler, is_gram_cheap
from proxkit.engines.quadratic.gram_path import solve_gram_path
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.terms.datafit import Datafit
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import Penalty

_MAX_ITERATIONS_PER_BATCH = 50  # Bounds the time between two yields.
_MAX_GRAM_PATH_COLUMNS = 64
_MAX_FAILED_ATTEMPTS = 4  # Consecutive attempts that fail to halve the gap of a solved alpha.
_LOW_ACCURACY_TOL = 1e-2  # For a solve that only has to identify the missing columns.
_INNER_TOL_FRACTION = 0.7  # The subproblem's tolerance relative to tol, until a certificate fails.


@dataclass
class _AlphaProgress:
    """The work spent on the first alpha that is not yet final."""

    iteration_count: int = 0
    inner_tol_fraction: float = _INNER_TOL_FRACTION
    failed_attempt_count: int = 0
    min_gap: float = np.inf

    def record_failed_attempt(self, gap: float) -> None:
        self.failed_attempt_count = 0 if gap < self.min_gap / 2 else self.failed_attempt_count + 1
        self.min_gap, self.inner_tol_fraction = min(self.min_gap, gap), self.inner_tol_fraction / 30

    def needs_double_precision(self) -> bool:
        return self.failed_attempt_count > 0 or self.iteration_count >= _MAX_ITERATIONS_PER_BATCH

    def get_failure_status(self, max_iter: int) -> PathStatus | None:
        if self.failed_attempt_count >= _MAX_FAILED_ATTEMPTS:
            return "stalled"
        return "max_iter" if self.iteration_count >= max_iter else None


def solve_path(
    design: Design, loss: Datafit | Floats, penalty: Penalty, groups: Groups | None, alphas: Floats,
    start: InitialPoint | None, tol: float, max_iter: int,
) -> Iterator[PathBatch]:  # fmt: skip
    """Minimize a loss of ``Z w`` plus the penalty for decreasing ``alphas``, yielding after bounded amounts of work.

    An array ``loss`` means ``|loss - Z w|^2 / 2``, and is weighted and centered like the design. A centered design
    implies intercepts. ``max_iter`` limits the iterations for each alpha.
    """
    is_narrow = groups is None and start is None and design.shape[1] <= _MAX_GRAM_PATH_COLUMNS
    if is_narrow and not isinstance(loss, Datafit) and is_gram_cheap(design, len(alphas)):
        batch = solve_gram_path(design, loss, penalty, alphas, tol, min(max_iter, _MAX_ITERATIONS_PER_BATCH))
        if count := batch.finalized_count:
            yield batch
            if count == len(alphas):
                return
            alphas, start = alphas[count:], InitialPoint(batch.coefs[count - 1])
    solver: LeastSquaresSolver | ProxNewtonSolver
    problem: WorkingSet
    if isinstance(loss, Datafit):
        problem = NewtonWorkingSet(design, loss, penalty, groups)
        scheduler = PathScheduler(problem, start and start.coefs, alphas)
        problem.initialize_evaluation(start and start.intercepts, alphas[0])
        solver = ProxNewtonSolver(problem, tol)
    else:
        problem = WorkingSet(design, loss, penalty, groups)
        scheduler = PathScheduler(problem, start and start.coefs, alphas)
        solver = LeastSquaresSolver(problem, tol)
    scheduler.initialize_correlations()
    # A single small problem is solved to machine precision, so that its solution does not depend on the method.
    is_small = len(alphas) == 1 and len(design.sqrt_weights) * design.shape[1] < 6000
    solves_to_machine_precision = is_small and (groups is not None or isinstance(loss, Datafit))
    path = _PathSolver(problem, scheduler, solver, alphas, 0.0 if solves_to_machine_precision else tol)
    while len(path.pending_alphas):
        yield path.solve_next_batch(tol, max_iter)


class _PathSolver:
    """The state of the outer loop. Subproblems are solved to a fraction of ``target_tol``."""

    def __init__(
        self, problem: WorkingSet, scheduler: PathScheduler, solver: LeastSquaresSolver | ProxNewtonSolver,
        alphas: Floats, target_tol: float,
    ) -> None:  # fmt: skip
        self._problem, self._scheduler, self._solver, self._target_tol = problem, scheduler, solver, target_tol
        self._alphas = self.pending_alphas = alphas
        self._max_batch_size, self._progress = len(alphas), _AlphaProgress()
        self._checkpoint = problem.w.copy()  # The restart point, should a single-precision Gram matrix fail.

    def solve_next_batch(self, tol: float, max_iter: int) -> PathBatch:
        problem, scheduler, solver, progress = self._problem, self._scheduler, self._solver, self._progress
        pending, max_size = self.pending_alphas, self._max_batch_size
        alphas = scheduler.select_next_batch(pending, max_size, solver.cost_per_alpha, solver.exceeds_gram_capacity)
        is_intermediate = alphas[0] > pending[0]
        is_coarse = is_intermediate or scheduler.expects_violations
        if not problem.has_float32_gram:
            self._checkpoint = problem.w.copy()

        inner_tol = max(_LOW_ACCURACY_TOL, tol) if is_coarse else progress.inner_tol_fraction * self._target_tol
        inner_max_iter = min(_MAX_ITERATIONS_PER_BATCH, max_iter - progress.iteration_count)
        coefs, counts, is_finished = solver.solve(alphas, len(pending), inner_tol, inner_max_iter)
        progress.iteration_count = counts[0] = progress.iteration_count + max(int(counts[0]), 1)
        if progress.iteration_count >= max_iter:  # The current iterate is reported for the requested alpha.
            alphas, is_intermediate = pending, False

        size = min(len(coefs), 1 + MAX_BATCH_ENTRIES // len(problem.target)) if solver.needs_residuals() else len(coefs)
        is_solved = (is_finished or size < len(coefs)) and not is_coarse
        coefs, alphas = coefs[:size], alphas[:size]
        certificate = solver.certify_batch(coefs, alphas, scheduler.excluded_features, is_solved)
        has_gap_margin = problem.has_float32_gram and _has_gap_margin(certificate, tol)
        scheduler.record_batch(coefs, alphas, is_intermediate, has_gap_margin)
        final_count = 0 if is_intermediate else _count_leading_true(certificate.is_certified)
        if final_count < len(pending):
            solver.resume_from_row(coefs, alphas, certificate, min(final_count, size - 1))

        # A solution on the correct working set can still fail its certificate through insufficient precision.
        is_imprecise = is_solved and final_count < size and not scheduler.has_violations()
        self._max_batch_size = 2 * final_count + 1 if is_imprecise else min(4 * max_size, len(self._alphas))
        is_requested = size == 1 and not is_intermediate
        status: PathStatus = "converged"
        if final_count:
            self._checkpoint = coefs[final_count - 1].copy()
        elif failure := self._handle_failure(certificate.gap[0], is_imprecise, is_requested, max_iter):
            final_count, status = 1, failure
        if final_count:
            fraction = min(5 * progress.inner_tol_fraction, _INNER_TOL_FRACTION)
            self._progress = _AlphaProgress(int(counts[final_count]) if final_count < size else 0, fraction)
            self.pending_alphas = pending[final_count:]

        centered_intercepts = 0.0 if certificate.intercepts is None else certificate.intercepts
        intercepts = centered_intercepts - coefs @ problem.design.get_output_means(problem.columns)
        fun, rounding_error = certificate.fun, certificate.objective_rounding_error
        # The gap at an intermediate alpha does not apply to the requested one, whose objective is at least zero.
        gap = fun if is_intermediate else certificate.gap
        return PathBatch(problem.columns, coefs, fun, gap, rounding_error, counts, final_count, status, intercepts)

    def _handle_failure(self, gap: float, is_imprecise: bool, is_requested: bool, max_iter: int) -> PathStatus | None:
        """Increase the precision after a batch without a certified row; return a status if its alpha is abandoned.

        ``is_requested`` means that the solver's last iterate belongs to the first pending alpha.
        """
        problem, progress = self._problem, self._progress
        if is_imprecise:
            progress.record_failed_attempt(gap)
            if progress.failed_attempt_count:
                problem.request_factorization()
        if problem.has_float32_gram and (progress.needs_double_precision() or not np.isfinite(gap)):
            problem.discard_float32_gram(self._checkpoint)
        if self._solver.is_separation_detected and is_requested and not self._scheduler.has_violations():
            return "unattained"
        return progress.get_failure_status(max_iter)


def _has_gap_margin(certificate: BatchCertificate, tol: float) -> bool:
    """Whether twice the last gap would meet ``tol`` after a further decrease of the objective. This is a heuristic."""
    first, last = certificate.fun[0], certificate.fun[-1]
    return bool(first > 0 and 2 * certificate.gap[-1] < tol * last * (last / first) ** 0.5)


def _count_leading_true(mask: Mask) -> int:
    index = int(mask.argmin())
    return len(mask) if mask[index] else index
