"""Minimize a piecewise-linear loss plus a separable penalty, along a decreasing sequence of alphas."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import compute_serial_inner
from proxkit.core.types import Array, Floats
from proxkit.design.factory import ShiftedMatrix, make_shifted_matrix
from proxkit.engines.batch import PathBatch, PathStatus
from proxkit.engines.piecewise_linear import solve
from proxkit.engines.piecewise_linear.alpha_max import find_alpha_max
from proxkit.engines.piecewise_linear.duality_gap import evaluate_point
from proxkit.engines.piecewise_linear.pdhg import PDHGSolver
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss, PLQProblem, PrimalDualPoint
from proxkit.engines.piecewise_linear.row_preprocessing import WarmStart
from proxkit.engines.piecewise_linear.simplex import SimplexSolver
from proxkit.terms.penalty import Penalty


class PiecewiseLinearModel(NamedTuple):
    X: Array  # An array, a sparse matrix, or the `ShiftedMatrix` of the rows with nonzero weight.
    loss: PiecewiseLinearLoss
    penalty: Penalty
    fit_intercept: bool


class _Offsets(NamedTuple):
    """The offsets that were subtracted from the data, and that the intercept absorbs."""

    columns: Floats
    target: float

    def make_batch(self, point: PrimalDualPoint, iteration_count: int, status: PathStatus | None = None) -> PathBatch:
        """Express ``point`` in the original data. Without a ``status``, it is an intermediate iterate."""
        w = point.w[: len(self.columns)]
        intercept = point.w[-1] - compute_serial_inner(self.columns, w) + self.target if len(point.w) > len(w) else 0.0
        fun, gap, error = np.array([[point.fun], [point.gap], [point.rounding_error]])
        support, counts, intercepts = np.flatnonzero(w), np.array([iteration_count]), np.array([[intercept]])
        finalized_count, status = int(status is not None), status or "converged"
        return PathBatch(support, w[None, support], fun, gap, error, counts, finalized_count, status, intercepts)


def solve_piecewise_path(
    model: PiecewiseLinearModel, alphas: Floats, start: Floats | None, tol: float, max_iter: int
) -> Iterator[PathBatch]:
    """Yield one point per batch. ``max_iter`` limits the steps, epochs or batches of pivots for each alpha."""
    (base, offsets), fit_intercept = _build_problem(model), model.fit_intercept
    (l1, l2, lower, upper), min_norm_w = base.penalty, base.penalty.project_zero_onto_bounds()
    point = null_model = None
    expects_few_pivots = solve.should_expect_few_pivots(base, alphas, start)
    options = solve.SolveOptions(
        tol, max_iter, WarmStart(), SimplexSolver(), expects_few_pivots, len(alphas), PDHGSolver()
    )
    solutions: deque[tuple[float, Floats]] = deque(maxlen=2)
    for alpha in alphas:
        problem, iteration_count = base.scale_penalty(float(alpha)), 0
        if alpha and l1.any() and (null_model is None or l2[l1 == 0].any()):
            null_model = solve.fit_null_model(problem, max_iter)
        is_warm = point is not None or (start is not None and bool(start.any()))
        if point is None and start is not None:
            point = solve.fit_optimal_intercept(problem, np.clip(np.append(start, [0.0] * fit_intercept), lower, upper))
        if point := point or null_model:
            point = evaluate_point(problem, point.w, point.residual, point.dual, point.correlation)
        else:
            point = solve.fit_optimal_intercept(problem, min_norm_w)
        warm_start = WarmStart(is_warm, expects_few_pivots, _extrapolate_coefficients(solutions, float(alpha), problem))
        iterates = solve.generate_best_points(problem, point, options._replace(warm_start=warm_start))
        for point, iteration_count in iterates:
            if iteration_count < max_iter and not point.is_within_tolerance(tol):
                yield offsets.make_batch(point, iteration_count)
        if alpha and null_model is not None:  # At alpha_max itself, the null model is one of many solutions.
            point = solve.select_simpler_point(problem, null_model, point)
        elif alpha and 0 < problem.compute_penalty(point.w) <= point.rounding_error:
            # The coefficients differ from zero only by rounding errors.
            point = solve.select_simpler_point(problem, solve.fit_optimal_intercept(problem, min_norm_w), point)
        solutions.append((float(alpha), point.w))
        failure: PathStatus = "max_iter" if iteration_count >= max_iter else "stalled"
        yield offsets.make_batch(point, iteration_count, "converged" if point.is_within_tolerance(tol) else failure)


def _extrapolate_coefficients(
    solutions: deque[tuple[float, Floats]], alpha: float, problem: PLQProblem
) -> Floats | None:
    """Extrapolate the last two solutions linearly in log(alpha), if the grid is fine."""
    if len(solutions) < 2:
        return None
    (first_alpha, first_w), (last_alpha, last_w) = solutions
    if not solve.MIN_FINE_GRID_RATIO**2 * first_alpha < alpha < last_alpha < first_alpha:
        return None
    step = min(math.log(last_alpha / alpha) / (math.log(first_alpha / last_alpha) or 1.0), 2.0)
    return np.minimum(np.maximum(last_w + step * (last_w - first_w), problem.penalty.lower), problem.penalty.upper)


def compute_alpha_max(model: PiecewiseLinearModel) -> float:
    """Compute the smallest alpha at which the null model (see `fit_null_model`) is optimal."""
    return find_alpha_max(_build_problem(model)[0])


def _build_problem(model: PiecewiseLinearModel) -> tuple[PLQProblem, _Offsets]:
    """Drop the rows of zero weight, subtract large offsets, and append the intercept column."""
    X, loss, penalty, fit_intercept = model
    has_weight = loss.min_slope < loss.max_slope
    if not has_weight.any():
        raise ValueError("every row has zero weight")
    matrix, shift, _ = X if isinstance(X, ShiftedMatrix) else make_shifted_matrix(X, has_weight, bool(fit_intercept))
    target, low, high = (np.asarray(field, np.float64)[has_weight] for field in loss)
    # Targets of both signs cannot have an offset that is large relative to their range.
    has_offset = fit_intercept and (target.min() >= 0 or target.max() <= 0)
    offset = float(np.median(target[:: len(target) // 256 + 1])) if has_offset else 0.0
    intercept_penalty = np.array([[0.0], [0.0], [-np.inf], [np.inf]])[:, : int(fit_intercept)]
    penalty = Penalty(*np.hstack([np.array(penalty, np.float64), intercept_penalty]))
    return PLQProblem(matrix, PiecewiseLinearLoss(target - offset, low, high), penalty), _Offsets(shift, offset)
