"""The duality gap of a PLQ problem. For a dual point ``u`` within its box constraints and ``s = X' u``,

    gap = sum_i [loss_i(r_i) - u_i r_i] + sum_j [h_j(w_j) + h_j*(s_j) - w_j s_j]

is a sum of Fenchel-Young gaps, and bounds the suboptimality of ``w``. The dual point is projected onto the equality
constraints of the unpenalized columns, and then scaled into the domain of ``h*``. The box contains zero, so scaling
preserves the box constraints.
"""

import numpy as np

from proxkit.core.arrays import compute_serial_inner
from proxkit.core.kernel import vector_kernel
from proxkit.core.tolerances import ROUNDING_RTOL, estimate_dot_rounding
from proxkit.core.types import Floats
from proxkit.engines.piecewise_linear.kkt_system import MAX_FACTORIZATION_SIZE, solve_normal_equations
from proxkit.engines.piecewise_linear.problem import PLQProblem, PrimalDualPoint, select_smaller_gap
from proxkit.terms.duality_gap import build_dual_summary, compute_objective_and_gap
from proxkit.terms.subdifferential import compute_subdifferential_bounds


def evaluate_duality_gap(
    problem: PLQProblem, w: Floats, dual: Floats, project: bool = False, correlation: Floats | None = None
) -> PrimalDualPoint:
    """Evaluate the duality gap at the feasible ``w``, from the data.

    Without ``project``, a dual point that violates an equality constraint gives the trivial bound ``gap = fun``.
    """
    dual = np.minimum(np.maximum(dual, problem.loss.min_slope), problem.loss.max_slope)
    correlation = problem.matrix.apply_adjoint(dual) if correlation is None else correlation
    point = evaluate_point(problem, w, problem.compute_residual(w), dual, correlation)
    return _project_dual_point(problem, point) if project else point


def evaluate_point(
    problem: PLQProblem, w: Floats, residual: Floats, dual: Floats, correlation: Floats
) -> PrimalDualPoint:
    """Evaluate the objective and the duality gap from known matrix products."""
    loss, inner_product, dual_norm, slope_norm, target_size = _compute_row_sums(residual, dual, *problem.loss)
    norms, one = problem.matrix.column_norms, np.ones(1)
    summary = build_dual_summary(correlation[None], loss=loss, fenchel_young_gap=loss - inner_product)
    summary.gap_scaling_derivative[0] = inner_product
    summary.correlation_tolerance[0] = estimate_dot_rounding(len(dual)) * dual_norm
    (fun,), (gap,) = compute_objective_and_gap(w[None], summary, one, one, problem.penalty, None, norms)
    rounding_error = ROUNDING_RTOL * (fun + target_size + slope_norm * compute_serial_inner(norms, np.abs(w)))
    return PrimalDualPoint(w, residual, dual, correlation, fun, gap if fun < np.inf else np.inf, rounding_error)


def _project_dual_point(problem: PLQProblem, point: PrimalDualPoint) -> PrimalDualPoint:
    """Adjust the interior dual variables until the (nearly) unpenalized columns satisfy their dual constraints."""
    matrix, (_, low, high), penalty = problem
    left, right = compute_subdifferential_bounds(penalty, point.w)
    rounding = point.estimate_correlation_error() * matrix.column_norms
    is_unpenalized = (penalty.l2 == 0) & (penalty.l1 <= rounding / ROUNDING_RTOL**0.5) & (matrix.column_norms > 0)
    is_active, best = is_unpenalized & (left == right), point
    for _ in range(4):
        violation = point.correlation - np.clip(point.correlation, left, right)
        is_violated = is_unpenalized & (np.abs(violation) > rounding)
        is_active |= is_violated
        slack = np.minimum(point.dual - low, high - point.dual)
        rows, columns = np.flatnonzero(slack), np.flatnonzero(is_active)
        if not is_violated.any() or not len(rows) or len(columns) > min(2 * len(rows) + 64, MAX_FACTORIZATION_SIZE):
            break
        block, dual = matrix.take_submatrix(rows, columns), point.dual.copy()
        multipliers = solve_normal_equations(block, slack[rows], 0.0, violation[columns])
        dual[rows] -= slack[rows] * block.apply_forward(multipliers)
        np.clip(dual, low, high, out=dual)
        point = evaluate_point(problem, point.w, point.residual, dual, matrix.apply_adjoint(dual))
        best = select_smaller_gap(best, point)
    return best


@vector_kernel
def _compute_row_sums(
    residual: Floats, dual: Floats, target: Floats, low: Floats, high: Floats
) -> tuple[float, float, float, float, float]:
    """Return the loss, ``dual @ residual``, the norm of ``dual``, and two sums that bound the loss's rounding error."""
    loss = inner_product = dual_square = slope_square = target_size = 0.0
    for i in range(len(dual)):
        slope = high[i] if residual[i] > 0 else low[i] if residual[i] < 0 else min(high[i], -low[i])
        sensitivity = max(abs(slope), abs(dual[i]))  # To a rounding error in this residual.
        loss += slope * residual[i]
        inner_product += dual[i] * residual[i]
        dual_square += dual[i] * dual[i]
        slope_square += sensitivity * sensitivity
        target_size += sensitivity * abs(target[i])
    return loss, inner_product, dual_square**0.5, slope_square**0.5, target_size
