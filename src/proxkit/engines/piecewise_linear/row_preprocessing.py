"""An inexpensive approximate solution of a tall problem, which predicts the signs of most residuals.

Unless a path predicts it, a subsample is fitted, as in Portnoy and Koenker (1997),
The Gaussian hare and the Laplacian tortoise. Newton steps on a Huber smoothing of the loss then refine that fit.
"""

import itertools
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.piecewise_linear.interior_point import InteriorPointSolver
from proxkit.engines.piecewise_linear.kkt_system import solve_normal_equations
from proxkit.engines.piecewise_linear.problem import (
    EXACT_RELATIVE_GAP,
    PiecewiseLinearLoss,
    PLQProblem,
    PrimalDualPoint,
)
from proxkit.terms.subdifferential import compute_subdifferential_bounds


class WarmStart(NamedTuple):
    is_warm: bool = False  # Whether the initial point solves a similar problem.
    is_near: bool = False  # Whether that is the previous alpha of a fine grid.
    prediction: Floats | None = None  # The coefficients extrapolated from the last two alphas of such a grid.


def select_working_row_count(row_count: int, column_count: int, is_predicted: bool = False) -> int:
    """Return the number of working rows, which is ``row_count`` if preprocessing would not save time."""
    count = int(max(2 * (row_count * column_count) ** 0.5, 12 * column_count, 500) * (0.3 if is_predicted else 1))
    return count if 4 * count < row_count else row_count


def count_ties(point: PrimalDualPoint) -> int:
    """Count the residuals that are zero up to rounding."""
    return int(np.count_nonzero(np.abs(point.residual) <= EXACT_RELATIVE_GAP * np.abs(point.residual).mean()))


class RowPreprocessor:
    """Estimates the solution on ``columns``, with systems of about ``sample_size`` rows."""

    def __init__(self, problem: PLQProblem, columns: Indices, sample_size: int) -> None:
        self.problem, self.columns, self.sample_size = problem, columns, sample_size
        weights = np.zeros(problem.matrix.shape[1])
        weights[columns] = divide_or_zero(1.0, problem.matrix.column_norms[columns] ** 2)
        squares = problem.matrix.compute_squared_row_norms(weights)
        # The sensitivity of each residual to w: the square root of its leverage if the columns were orthogonal.
        self.leverage = np.sqrt(squares + (squares.mean() or 1.0) / 16)
        self._uniform_draws = np.random.default_rng(0).random(len(squares))

    def estimate_solution(self, start: PrimalDualPoint, warm_start: WarmStart) -> tuple[Floats, Floats]:
        """Return coefficients and their residuals, after Newton steps with decreasing smoothing."""
        # At a fit with many zero residuals, such as the null model, the smoothed loss has no useful curvature.
        uses_start = warm_start.is_warm and count_ties(start) < self.sample_size
        w = start.w if uses_start else self._fit_subsample(start)
        residual, smoothed_count = self.problem.compute_residual(w), len(self.leverage) // 3
        for _ in range(3 if uses_start and warm_start.is_near else 12):
            w, residual, relative_step = self._take_newton_step(w, residual, smoothed_count)
            if relative_step < 0.3:
                if smoothed_count <= self.sample_size:
                    break
                smoothed_count = max(smoothed_count // 3, self.sample_size)
        return w, residual

    def _fit_subsample(self, start: PrimalDualPoint) -> Floats:
        """Fit an importance sample of the rows."""
        (matrix, loss, penalty), columns, size = self.problem, self.columns, self.sample_size
        importance = self.leverage * loss.slope_range
        probability = np.minimum(importance * (size / importance.sum()), 1.0)
        rows = np.flatnonzero(self._uniform_draws < probability)
        target, low, high = loss.select_rows(rows)
        loss = PiecewiseLinearLoss(target, low / probability[rows], high / probability[rows])
        sample = PLQProblem(matrix.take_submatrix(rows, columns), loss, penalty.take(columns))
        solver = InteriorPointSolver(sample, start.w[columns], 2 * start.fun / size)
        for _ in itertools.islice(solver.generate_steps(EXACT_RELATIVE_GAP), 40):
            if solver.complementarity < 0.1 * len(columns) / size * solver.fun:  # Well below the sampling error.
                break
        w = start.w.copy()
        w[columns] = solver.get_feasible_iterate(0.0)[0]
        return w

    def _take_newton_step(self, w: Floats, residual: Floats, count: int) -> tuple[Floats, Floats, float]:
        """Smooth the ``count`` rows nearest their breakpoints. Also returns the step's size in smoothing radii."""
        (matrix, (_, low, high), penalty), n = self.problem, len(residual)
        distance = np.abs(residual) / self.leverage
        sample = distance[:: max(count // 500, 1)]
        threshold = np.partition(sample, len(sample) * count // n)[len(sample) * count // n]
        if not threshold > 0:
            return w, residual, 0.0
        radius, slopes = threshold * self.leverage, np.empty(n)
        _evaluate_smoothed_loss(residual, np.zeros(n), 0.0, radius, low, high, slopes)
        correlation = matrix.apply_adjoint(slopes)
        descent = correlation - np.clip(correlation, *compute_subdifferential_bounds(penalty, w))
        free = self.columns[descent[self.columns] != 0]
        fraction = min(2 * self.sample_size / count, 1.0)  # Of the smoothed rows, enough to estimate the Hessian.
        rows = np.flatnonzero((distance <= threshold) & (self._uniform_draws < fraction))
        if not len(free) or not len(rows):
            return w, residual, 0.0
        curvature = (high[rows] - low[rows]) / (2 * fraction * radius[rows])
        # Adding the curvature of a few average rows bounds the step of a column that is zero in the sampled rows.
        ridge = penalty.l2[free] + curvature.mean() * fraction * matrix.column_norms[free] ** 2 * (len(free) / n)
        trial = w.copy()
        trial[free] += solve_normal_equations(matrix.take_submatrix(rows, free), curvature, ridge, descent[free])
        leaves_orthant = (penalty.l1 > 0) & (trial * np.where(w != 0, w, descent) < 0)
        step = np.clip(np.where(leaves_orthant, 0.0, trial), penalty.lower, penalty.upper) - w
        change = matrix.apply_forward(step)

        def compute_objective(step_size: float) -> float:
            loss = _evaluate_smoothed_loss(residual, change, step_size, radius, low, high, slopes)
            return loss + self.problem.compute_penalty(w + step_size * step)

        objective = compute_objective(0.0)
        step_size = next((size for size in 0.5 ** np.arange(8) if compute_objective(size) < objective), 0.0)
        relative_step = np.sqrt(np.mean((change[rows] / radius[rows]) ** 2)) if step_size else 0.0
        return w + step_size * step, residual - step_size * change, relative_step


@vector_kernel
def _evaluate_smoothed_loss(
    residual: Floats, change: Floats, step_size: float, radius: Floats, low: Floats, high: Floats, slopes: Floats
) -> float:
    """Return the loss at ``residual - step_size * change``, smoothed within ``radius``, and write its ``slopes``."""
    total = 0.0
    for i in range(len(slopes)):
        r, half_range = residual[i] - step_size * change[i], (high[i] - low[i]) / 2
        x = min(max(r / radius[i], -1.0), 1.0)
        slopes[i] = low[i] + half_range * (1 + x)
        total += slopes[i] * r - half_range * x * x * radius[i] / 2
    return total
