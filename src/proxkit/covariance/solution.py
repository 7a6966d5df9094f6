"""A certified graphical lasso solution for one covariance matrix and one alpha."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from proxkit.core.certification import Evaluation, SolverReport, certify_solution
from proxkit.core.threads import get_thread_count, map_threads
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats, Indices
from proxkit.engines.graphical_lasso.engine import (
    BlockSolver,
    NoSolutionError,
    WarmStart,
    factorize_symmetric,
    find_blocks,
    invert_factor,
)

_MAX_SWEEPS_PER_ITERATION = 20
_MAX_STALLED_ITERATIONS = 5
_INITIAL_GAP_RATIO = 0.05  # The expected gap per unit of the last sweep's change.
_SMALL_BLOCK_SIZE = 100  # Below it sweeps are cheap, and continue beyond `tol`.
_MIN_THREADED_SIZE = 100


class Options(NamedTuple):
    tol: float
    max_iter: int
    is_semidefinite: bool = True  # Known for a sample covariance, but not for a precomputed one.
    keeps_warm_start: bool = False


class _Candidate(NamedTuple):
    """A precision matrix of a block, and the objective there for standardized variables."""

    precision: Floats
    factor: Floats | None
    fun: float
    rounding_error: float


class _BlockSolution(NamedTuple):
    indices: Indices
    candidate: _Candidate
    history: list[tuple[float, float]]  # The objective and the gap after each iteration.
    status: str
    warm_start: WarmStart | None


class PrecisionFactors(NamedTuple):
    """The Cholesky factor of each block of the precision matrix, and the variances for the variables outside them."""

    variances: Floats
    blocks: list[tuple[Indices, Floats]]

    def build_covariance(self) -> Floats:
        inverses = [(indices, invert_factor(factor.copy("F"))) for indices, factor in self.blocks]
        return _assemble_matrix(self.variances, inverses)


class Solution(NamedTuple):
    """Variables outside ``blocks`` are independent of all others."""

    variances: Floats
    blocks: list[_BlockSolution]

    @property
    def status(self) -> str:
        return next((block.status for block in self.blocks if block.status != "converged"), "converged")

    def get_history(self) -> list[tuple[float, float]]:
        """The objective and the gap of all variables after each iteration."""
        isolated_count = len(self.variances) - sum(len(block.indices) for block in self.blocks)
        totals = np.zeros((max((len(block.history) for block in self.blocks), default=1), 2))
        totals[:, 0] = isolated_count + np.log(self.variances).sum()
        for block in self.blocks:
            totals += block.history + block.history[-1:] * (len(totals) - len(block.history))
        return [(fun, gap) for fun, gap in totals.tolist()]

    def build_precision(self) -> Floats:
        return _assemble_matrix(1 / self.variances, [(b.indices, b.candidate.precision) for b in self.blocks])

    def get_factors(self) -> PrecisionFactors:
        blocks = [(b.indices, b.candidate.factor) for b in self.blocks if b.candidate.factor is not None]
        return PrecisionFactors(self.variances, blocks)

    def compute_log_likelihood(self, centered_X: Floats) -> float:
        """The mean Gaussian log-density of the rows."""
        terms = np.log(self.variances) + np.mean(centered_X**2, axis=0) / self.variances
        for indices, (_, factor, _, _), *_ in self.blocks:
            assert factor is not None
            terms[indices] = np.mean((centered_X[:, indices] @ factor.T) ** 2, axis=0) - 2 * np.log(factor.diagonal())
        return -float(terms.sum() + len(terms) * math.log(2 * math.pi)) / 2

    def build_warm_start(self, alpha: float) -> WarmStart:
        starts, ones = [(b.indices, b.warm_start) for b in self.blocks if b.warm_start], np.ones(len(self.variances))
        W = _assemble_matrix(ones, [(indices, start.W) for indices, start in starts])
        return WarmStart(alpha, W, _assemble_matrix(0 * ones, [(indices, start.coefs) for indices, start in starts]))


def _assemble_matrix(diagonal: Floats, blocks: list[tuple[Indices, Floats]]) -> Floats:
    if blocks and len(blocks[0][0]) == len(diagonal):
        return blocks[0][1]
    result = np.diag(diagonal)
    for indices, matrix in blocks:
        rows, columns = np.divmod(np.flatnonzero(matrix != 0), len(matrix))
        result[indices[rows], indices[columns]] = matrix[rows, columns]
    return result


def _take_block(matrix: Floats, indices: Indices) -> Floats:
    return matrix if len(indices) == len(matrix) else matrix.take(indices, 0).take(indices, 1)


def solve_graphical_lasso(
    covariance: Floats, alpha: float, options: Options, start: WarmStart | None = None
) -> Solution:
    """``covariance`` must be symmetric with a positive diagonal. Raises `NoSolutionError`."""

    def solve_block(indices: Indices) -> _BlockSolution:
        block_start = start and WarmStart(start.alpha, _take_block(start.W, indices), _take_block(start.coefs, indices))
        return _solve_block(indices, _take_block(covariance, indices), alpha, options, block_start)

    blocks = find_blocks(covariance, alpha)
    thread_count = get_thread_count() if sum(map(len, blocks[1:])) >= _MIN_THREADED_SIZE else 1
    return Solution(covariance.diagonal().copy(), map_threads(solve_block, blocks, thread_count))


def _solve_block(
    indices: Indices, covariance: Floats, alpha: float, options: Options, start: WarmStart | None
) -> _BlockSolution:
    """An iteration sweeps until the gap is expected to meet ``tol``, and then computes it."""
    solver, size = BlockSolver(covariance, alpha, start), len(covariance)
    if alpha and not options.is_semidefinite:
        solver.ensure_positive_definite_start()
    target_tol = options.tol * min(size / _SMALL_BLOCK_SIZE, 1.0) ** 2
    best, lower_bound, gap_ratio = _Candidate(covariance, None, math.inf, 0.0), -math.inf, _INITIAL_GAP_RATIO
    history: list[tuple[float, float]] = []
    status = "max_iter"
    for _ in range(options.max_iter if alpha else 0):
        for _ in range(min(options.max_iter, _MAX_SWEEPS_PER_ITERATION)):
            solver.sweep_columns()
            scale = _get_objective_scale(lower_bound, size)
            if gap_ratio * solver.change <= max(target_tol, ROUNDING_RTOL) * scale:
                break
        precision, new_bound = solver.build_proposal()
        candidate, lower_bound = _evaluate_precision(covariance, alpha, precision), max(lower_bound, new_bound)
        best = candidate if candidate.fun < best.fun else best
        gap, is_converged = _certify_candidate(best, lower_bound, target_tol)
        history.append((best.fun, gap))
        # Only rounding stalls the sweeps. Before that, the gap can stay infinite for many iterations.
        is_stalled = len(history) > _MAX_STALLED_ITERATIONS and gap >= 0.99 * history[-_MAX_STALLED_ITERATIONS][1]
        if is_converged or (is_stalled and (gap < math.inf or solver.change < EPS)):
            status = "stalled"
            break
        gap_ratio = min(gap / max(solver.change, EPS**2), 100 * gap_ratio)
    if best.factor is None or lower_bound == -math.inf:
        precision, new_bound = solver.build_dense_proposal()
        best = best if best.factor is not None else _evaluate_precision(covariance, alpha, precision)
        lower_bound, status = max(lower_bound, new_bound), status if alpha else "stalled"
    if best.factor is None or (alpha == 0 and best.rounding_error > 1):
        raise NoSolutionError
    gap, is_converged = _certify_candidate(best, lower_bound, options.tol)
    history[-1:] = [(best.fun, gap)]
    warm_start = WarmStart(alpha, solver.state.W, solver.state.coefs) if options.keeps_warm_start else None
    return _BlockSolution(indices, best, history, "converged" if is_converged else status, warm_start)


def _evaluate_precision(covariance: Floats, alpha: float, precision: Floats) -> _Candidate:
    """The objective at the returned array, minus the log-variances. It shares no state with the engine."""
    if (factor := factorize_symmetric(precision)) is None:
        return _Candidate(precision, None, math.inf, 0.0)
    variances, diagonal = covariance.diagonal(), precision.diagonal().copy()
    np.fill_diagonal(precision, 0.0)  # Subtracting the trace instead could cancel.
    penalty = alpha * blas.dasum(precision.ravel())
    np.fill_diagonal(precision, diagonal)
    log_determinant = 2 * np.log(factor.diagonal() * np.sqrt(variances)).sum()
    fun = float(np.vdot(covariance, precision) - log_determinant + penalty)
    # The trace of the standardized precision matrix bounds the sensitivity of both log-determinants.
    return _Candidate(precision, factor, fun, 4 * EPS * math.sqrt(len(diagonal)) * float(variances @ diagonal))


def _get_objective_scale(lower_bound: float, size: int) -> float:
    """What ``tol`` is relative to: the magnitude of the standardized objective, clipped to ``[1, size]``."""
    return min(max(abs(lower_bound), 1.0), size)


def _certify_candidate(candidate: _Candidate, lower_bound: float, tol: float) -> tuple[float, bool]:
    """The objective has an arbitrary additive constant, which is chosen to make the lower bound equal to its scale."""
    size = len(candidate.precision)
    scale = _get_objective_scale(lower_bound, size)
    fun = scale + (candidate.fun - lower_bound) + candidate.rounding_error
    gap, success = certify_solution(
        Evaluation(candidate.precision, fun, ROUNDING_RTOL * size), SolverReport(scale, 0.0), tol
    )
    return math.inf if gap is None else gap, success
