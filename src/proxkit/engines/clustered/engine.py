"""Pathwise proximal Newton steps on blocks of coefficients, for a penalty that ties coefficients into clusters.

Each iteration selects blocks from the correlations of all columns, minimizes the quadratic model of the loss on them,
and computes the duality gap. The model's residual is the dual point, so the gap is of second order in the step.

The blocks generalize a working set. Compare Landrieu and Obozinski (2017), "Cut pursuit: fast algorithms to learn
piecewise constant functions on general weighted graphs", and Larsson, Klopfenstein, Massias and Wallin (2023),
"Coordinate descent for SLOPE", which also alternates between steps that split clusters and steps on the clusters.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.tolerances import ROUNDING_RTOL, compute_gap_threshold
from proxkit.core.types import Floats
from proxkit.engines.batch import PathBatch, PathStatus
from proxkit.engines.clustered.active_set import Blocks, solve_active_set
from proxkit.engines.clustered.fista import generate_fista_iterates
from proxkit.engines.clustered.hessian import MAX_GRAM_SIZE
from proxkit.engines.clustered.problem import ClusteredProblem, Iterate

_CONTINUATION_RATIO = 0.6  # A larger decrease of alpha passes through intermediate alphas.
_INTERMEDIATE_TOL = 1e-2
_MAX_NEWTON_STEPS = 4  # On one set of blocks.
_MAX_STALLED_ITERATIONS = 6
_ALPHA_MAX_MARGIN = 1e-10  # Exceeds the rounding error of the null model's correlations.
_ACTIVE_SET_COST = 0.1  # Nanoseconds per cubed number of blocks.
_FISTA_OVERHEAD = 6e4  # Nanoseconds per iteration.
_MIN_FISTA_ITERATIONS, _MAX_FISTA_ITERATIONS = 60, 2000


class _Goal(NamedTuple):
    alpha: float
    tol: float
    remaining_count: int  # Of the alphas, which share the cost of a Gram matrix.
    is_refinement: bool  # Whether rounding errors kept the last iteration from decreasing the gap.
    guess: Floats | None  # A prediction of the solution, for the first step at a new alpha.


class ClusteredPathSolver:
    """Solves ``loss + alpha * penalty`` for decreasing, positive alphas."""

    def __init__(self, problem: ClusteredProblem) -> None:
        self._problem = problem
        with np.errstate(all="ignore"):
            self._null_model, self._is_attained = problem.fit_null_model()
            if not np.isfinite(self._null_model.loss):
                raise ValueError("the loss overflows at the null model: rescale y or the offset")
            problem.update_hessian(self._null_model)
            self._null_dual = problem.create_dual_point(
                *problem.project_residual(self._null_model, self._null_model.residual)
            )
        self._point, self._dual = self._null_model, self._null_dual
        self._is_hessian_stale, self._fista_cost = False, 0.0
        has_residual = self._is_attained and self._null_model.loss > self._null_model.rounding_error
        self._null_alpha = problem.compute_null_dual_norm(self._null_model, self._null_dual) if has_residual else 0.0
        self.alpha_max = self._null_alpha * (1 + _ALPHA_MAX_MARGIN)

    def solve_path(self, alphas: Floats, start: Floats | None, tol: float, max_iter: int) -> Iterator[PathBatch]:
        """Yield after each iteration. ``max_iter`` limits the iterations for each alpha."""
        problem, history = (
            self._problem,
            [(self._null_alpha, np.array([self._null_dual.correlation, self._null_model.u]))],
        )
        self._point, self._dual = self._null_model, self._null_dual
        if start is not None and alphas[0] < self._null_alpha and self._try_start(start, alphas[0]):
            history = [(alphas[0], np.array([self._dual.correlation, self._point.u]))]
        # With a ridge, the coefficients of a seminorm's null model keep shrinking.
        has_constant_start = not (problem.penalty.ridge and self._null_model.u.any())
        for index, alpha in enumerate(alphas.tolist()):
            if not self._is_attained or (alpha >= self._null_alpha and has_constant_start):
                batch = self._create_batch(alpha, 1)
                if not self._is_attained or _is_certified(batch, tol):
                    yield batch._replace(finalized_count=1, status="converged" if self._is_attained else "unattained")
                    continue
            yield from self._solve_alpha(alpha, history, len(alphas) - index, tol, max_iter)

    def _try_start(self, start: Floats, alpha: float) -> bool:
        """Move to the coefficients ``start`` if they are better than the null model."""
        problem, u = self._problem, start * self._problem.penalty.scales
        with np.errstate(all="ignore"):
            point = problem.evaluate_point(
                np.maximum(u, 0.0) if problem.penalty.norm.is_nonnegative else u, self._point[1]
            )
            if not point.compute_objective(alpha) < self._point.compute_objective(alpha):
                return False
            problem.update_hessian(point)
            self._point, self._dual = point, problem.create_dual_point(*problem.project_residual(point, point.residual))
        return True

    def _solve_alpha(
        self, alpha: float, history: list[tuple[float, Floats]], remaining_count: int, tol: float, max_iter: int
    ) -> Iterator[PathBatch]:
        """``history`` holds the last alphas with their correlations and coefficients, and is updated."""
        stalled_count, min_gap, last_fun, self._fista_cost = 0, np.inf, np.inf, 0.0
        row_count, column_count = self._problem.design.shape
        needs_continuation = column_count > max(row_count / 4, 100)
        for iteration in itertools.count(1):
            target = max(alpha, history[-1][0] * _CONTINUATION_RATIO) if needs_continuation else alpha
            with np.errstate(all="ignore"):
                correlation, guess = _extrapolate_history(history, target)
                target_tol = tol if target == alpha else _INTERMEDIATE_TOL
                self._solve_on_blocks(_Goal(target, target_tol, remaining_count, stalled_count > 0, guess), correlation)
                batch = self._create_batch(alpha, iteration)
            latest = target, np.array([self._dual.correlation, self._point.u])
            history[:] = [*[entry for entry in history if entry[0] > target][-1:], latest]
            fun, gap, error = batch.fun[0], batch.gap[0], batch.objective_rounding_error[0]
            status: PathStatus | None = "converged" if _is_certified(batch, tol) else None
            if target == alpha:
                stalled_count = 0 if gap < min_gap / 2 or fun < last_fun - error else stalled_count + 1
                min_gap, last_fun = min(gap, min_gap), min(fun, last_fun)
            if not status and (stalled_count >= _MAX_STALLED_ITERATIONS or iteration >= max_iter):
                status = "max_iter" if iteration >= max_iter else "stalled"
            yield batch._replace(finalized_count=1, status=status) if status else batch
            if status:
                return

    def _solve_on_blocks(self, goal: _Goal, guess: Floats | None) -> None:
        """Take proximal Newton steps on blocks that are selected by ``guess``, a prediction of the correlations."""
        problem, alpha, hessian = self._problem, goal.alpha, self._problem.hessian
        guess = self._dual.correlation if guess is None else guess
        guess = guess - alpha * problem.penalty.ridge * self._point.u if problem.penalty.ridge else guess
        blocks, last_gap = problem.penalty.norm.select_blocks(self._point.u, guess, alpha), np.inf
        for _ in range(1 if problem.is_quadratic else _MAX_NEWTON_STEPS):
            if self._is_hessian_stale or hessian.gram is None or problem.design.costs.gram < 1e5:
                problem.update_hessian(self._point)
            theta, gap = problem.project_residual(*self._take_newton_step(blocks, goal))
            self._is_hessian_stale |= not gap < 0.02 * last_gap
            goal = goal._replace(guess=None)
            if (last_gap := gap) <= 0.5 * goal.tol * self._point.compute_objective(alpha):
                break
        self._dual = problem.create_dual_point(theta, gap)

    def _take_newton_step(self, blocks: Blocks, goal: _Goal) -> tuple[Iterate, Floats]:
        """Return the new point, and the residual that is nearest to dual feasibility."""
        problem, point, members, hessian = self._problem, self._point, blocks.members, self._problem.hessian
        u, correction = np.zeros(len(point.u)), None
        if len(members):
            hessian.prepare_blocks(blocks, goal.remaining_count if problem.is_quadratic else 4)
            if self._dual.theta is point.residual:
                correlation = self._dual.correlation[members]
            else:
                residual = problem.unpenalized.project_residual(point.residual)
                correlation = problem.columns.compute_correlations(residual, members)
            correlation -= goal.alpha * problem.penalty.ridge * point.u[members]
            if (solution := self._run_fista(blocks, correlation, goal)) is None:
                solution, correction = self._run_active_set(blocks, correlation, goal)
            u[members] = solution
        product = problem.columns.apply_forward(u)
        change = product - point.product
        if goal.is_refinement and correction is not None:  # The difference of the products has too few correct digits.
            difference = u - point.u
            difference[members] += correction
            change = problem.columns.apply_forward(difference)
        model_residual = point.residual - hessian.curvatures * change
        coordinates = point.coordinates + problem.unpenalized.compute_newton_step(model_residual)
        self._point, step = problem.search_line(point, problem.evaluate_point(u, coordinates, product), goal.alpha)
        self._is_hessian_stale = step < 1
        is_model_exact = problem.is_quadratic and not goal.is_refinement
        return self._point, self._point.residual if is_model_exact or step < 1 else model_residual

    def _run_active_set(self, blocks: Blocks, correlation: Floats, goal: _Goal) -> tuple[Floats, Floats]:
        """Return the members' values at the minimum of the model, and a correction that is below their resolution."""
        problem, (members, signs, indptr) = self._problem, blocks
        starts, sizes, hessian = indptr[:-1], indptr[1:] - indptr[:-1], problem.hessian.compute_block_hessian(blocks)
        hessian.flat[:: len(hessian) + 1] += goal.alpha * problem.penalty.ridge * sizes
        x = self._point.u[members[starts]] * signs[starts]
        correlation = np.add.reduceat(correlation * signs, starts)
        if goal.guess is not None:
            guess = goal.guess[members[starts]] * signs[starts]
            start = problem.penalty.norm.select_start(x, guess, hessian, correlation, blocks, goal.alpha)
            x, correlation = start, correlation if start is x else correlation - hessian @ (start - x)
        pattern = problem.penalty.norm.create_pattern(x, blocks, goal.alpha)
        rtol = max(0.01 * goal.tol, 1e-14)
        correction = solve_active_set(pattern, hessian, correlation, rtol)
        return pattern.x.repeat(sizes) * signs + 0.0, correction.repeat(sizes) * signs

    def _run_fista(self, blocks: Blocks, correlation: Floats, goal: _Goal) -> Floats | None:
        """Return None once FISTA has cost as much at this alpha as the active-set method would."""
        problem, count, alpha = self._problem, len(blocks.indptr) - 1, goal.alpha
        budget = _ACTIVE_SET_COST * count**3 + problem.hessian.estimate_block_cost(count) - self._fista_cost
        budget = np.inf if count > MAX_GRAM_SIZE else budget
        if budget < 3 * _MIN_FISTA_ITERATIONS * _FISTA_OVERHEAD:
            return None
        multiply, cost = problem.hessian.build_product(blocks.members, alpha * problem.penalty.ridge)
        cost += _FISTA_OVERHEAD + 40 * len(blocks.members)
        if budget < _MIN_FISTA_ITERATIONS * cost:
            return None
        x, threshold = self._point.u[blocks.members], 0.5 * goal.tol * self._point.compute_objective(alpha)
        iterates = generate_fista_iterates(multiply, problem.penalty.norm.compute_prox, alpha, x, correlation)
        max_iter = int(min(budget / cost, _MAX_FISTA_ITERATIONS))
        for index, (x, x_correlation) in enumerate(itertools.islice(iterates, max_iter)):
            self._fista_cost += cost
            if index % 5 == 4:
                gap = problem.estimate_model_gap(x, x_correlation, self._point.loss, alpha)
                # The blocks or the model may still change, so the first solves are inexact.
                threshold = max(threshold, 1e-3 * gap) if index == 4 else threshold
                if gap <= threshold:
                    break
        return x

    def _create_batch(self, alpha: float, iteration_count: int) -> PathBatch:
        problem, point = self._problem, self._point
        fun, (w, intercept) = point.compute_objective(alpha), problem.unpack_point(point)
        gap, error = problem.compute_gap(point, self._dual, alpha), point.rounding_error + ROUNDING_RTOL * fun
        columns, counts = np.flatnonzero(w != 0), np.array([iteration_count])
        funs, gaps, errors = np.array([[fun], [gap], [error]])
        return PathBatch(columns, w[None, columns], funs, gaps, errors, counts, 0, "converged", np.array([[intercept]]))


def _is_certified(batch: PathBatch, tol: float) -> bool:
    fun, gap, error = float(batch.fun[0]), float(batch.gap[0]), batch.objective_rounding_error[0]
    # Except at an exact fit, the rounding error that the caller allows is far smaller.
    return bool(gap <= compute_gap_threshold(fun, gap, tol, error if fun <= error or tol < 1e-12 else 0.01 * error))


def _extrapolate_history(history: list[tuple[float, Floats]], alpha: float) -> tuple[Floats | None, Floats | None]:
    """The correlations and the coefficients at a new ``alpha``. They are linear in it while the pattern is constant."""
    if len(history) < 2 or not alpha < history[-1][0]:
        return None, None
    (old_alpha, old), (new_alpha, new) = history
    predicted = new + (new - old) * min((new_alpha - alpha) / (old_alpha - new_alpha), 2.0)
    return predicted[0], predicted[1]
