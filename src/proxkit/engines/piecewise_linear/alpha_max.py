"""The smallest alpha at which the null model is optimal.

It follows from the null model's dual point if that is unique. With ties, it is the value of a fractional program,
solved by the method of Dinkelbach (1967), On nonlinear fractional programming.
"""

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Floats, Indices
from proxkit.engines.piecewise_linear.duality_gap import evaluate_duality_gap
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss, PLQProblem, PrimalDualPoint
from proxkit.engines.piecewise_linear.simplex import SimplexSolver
from proxkit.engines.piecewise_linear.solve import fit_null_model, solve_to_tolerance
from proxkit.terms.penalty import Penalty
from proxkit.terms.subdifferential import compute_subdifferential_bounds

_MAX_ITER = 10_000
_SAFETY_FACTOR = 1 + 1e-10  # So that rounding errors cannot make the result too small.


def find_alpha_max(problem: PLQProblem) -> float:
    l1, l2, _, _ = problem.penalty
    if not l1.any():
        return 0.0
    alpha = 1.0
    # A ridge on the columns without an L1 term makes the null model depend on alpha, so iterate to a fixed point.
    for _ in range(50 if l2[l1 == 0].any() else 1):
        null_model = fit_null_model(problem.scale_penalty(alpha), _MAX_ITER)
        previous, alpha = alpha, _compute_alpha_max_at_fit(problem, null_model, alpha)
        if not alpha or abs(alpha - previous) <= (_SAFETY_FACTOR - 1) * alpha:
            break
    return alpha * _SAFETY_FACTOR


def _compute_alpha_max_at_fit(problem: PLQProblem, fit: PrimalDualPoint, alpha: float) -> float:
    matrix, loss, penalty = problem
    if loss.compute_value(fit.residual) <= fit.rounding_error and not penalty.l2[penalty.l1 == 0].any():
        return 0.0
    (left, right), has_l1 = compute_subdifferential_bounds(penalty, fit.w), penalty.l1 > 0
    is_significant = np.abs(fit.correlation) > fit.estimate_correlation_error() * matrix.column_norms
    correlation = np.where(is_significant, fit.correlation, 0.0)
    upper_bound = float(divide_or_zero(np.abs(correlation), np.where(correlation > 0, right, -left))[has_l1].max())
    tied = _find_tied_rows(problem, fit)
    if not upper_bound or _is_dual_unique(problem, fit, tied, np.flatnonzero(~has_l1 & (left == right))):
        return upper_bound
    # The directional derivative at the fit is nonlinear only in the tied rows, and involves only the active bounds.
    l1 = np.where(has_l1, np.minimum(np.abs(left), np.abs(right)), 0.0)
    lower, upper = np.where(left == -np.inf, 0.0, -np.inf), np.where(right == np.inf, 0.0, np.inf)
    cone = Penalty(np.where(l1 < np.inf, l1, 0.0), 0 * penalty.l2, lower, upper)
    descent = np.where(has_l1 | (left < right), correlation - alpha * ~has_l1 * penalty.l2 * fit.w, 0.0)
    _, low, high = loss.select_rows(tied)
    tie_loss = PiecewiseLinearLoss(np.zeros(len(tied)), low - fit.dual[tied], high - fit.dual[tied])
    return _run_dinkelbach(problem, tied, tie_loss, descent, cone, upper_bound)


def _find_tied_rows(problem: PLQProblem, fit: PrimalDualPoint) -> Indices:
    """Find the rows whose residuals are zero up to rounding."""
    scale = np.abs(problem.loss.target)
    if fit.w[: problem.matrix.stored_column_count].any():
        scale += np.sqrt(np.count_nonzero(fit.w) * problem.matrix.compute_squared_row_norms(fit.w**2))
        scale += scale.mean()
    return np.flatnonzero(np.abs(fit.residual) <= ROUNDING_RTOL * scale)


def _run_dinkelbach(
    problem: PLQProblem, rows: Indices, tie_loss: PiecewiseLinearLoss, descent: Floats, cone: Penalty, max_alpha: float
) -> float:
    """Maximize ``(descent' d - tie_loss(d)) / |d|`` over the directions ``d`` in ``cone``, whose L1 norm is ``|d|``.

    An extra row with the loss ``2 max(0, 1 - descent' d)`` fixes the scale of ``d``: the minimum is 1 at the solution.
    On failure the result is ``max_alpha``, since overestimating alpha_max is the less harmful error.
    """
    weight = float(tie_loss.slope_range.sum())  # Scales the extra row like the others.
    matrix = problem.matrix.take_submatrix(rows, np.arange(len(descent)), descent[None] / weight)
    loss = tie_loss.append_rows(1.0, 0.0, 2 * weight)
    alpha, best_ratio, simplex = max_alpha, 0.0, SimplexSolver()
    for _ in range(30):
        subproblem = PLQProblem(matrix, loss, cone).scale_penalty(alpha)
        start = evaluate_duality_gap(subproblem, np.zeros(len(descent)), np.append(tie_loss.target, 2 * weight))
        point = solve_to_tolerance(subproblem, start, ROUNDING_RTOL, _MAX_ITER, simplex)
        decrease, l1_norm = descent @ point.w - tie_loss.compute_value(point.residual[:-1]), cone.l1 @ np.abs(point.w)
        ratio = decrease / l1_norm if l1_norm and decrease > point.rounding_error else 0.0
        if ratio <= best_ratio * _SAFETY_FACTOR and alpha == best_ratio:
            return best_ratio if point.is_within_tolerance(ROUNDING_RTOL**0.5) else max_alpha
        alpha = best_ratio = max(best_ratio, float(ratio))
    return max_alpha


def _is_dual_unique(problem: PLQProblem, fit: PrimalDualPoint, tied: Indices, free: Indices) -> bool:
    """Return whether the equality constraints of the ``free`` columns determine the duals of the ``tied`` rows."""
    if len(tied) <= problem.matrix.has_intercept:
        return True
    _, low, high = problem.loss.select_rows(tied)
    slack = min((fit.dual[tied] - low).sum(), (high - fit.dual[tied]).sum())
    if problem.matrix.has_intercept and slack <= fit.estimate_correlation_error():
        return True
    if len(tied) > len(free):
        return False
    block = problem.matrix.take_submatrix(tied, free)
    return np.linalg.matrix_rank(divide_or_zero(block.to_dense(), block.column_norms)) == len(tied)
