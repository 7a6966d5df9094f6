"""Greedy block coordinate descent on a quadratic plus a `ConcavePenalty`.

Each update minimizes a majorizer that replaces the concave function by its tangent, so it never increases the
objective, whatever the curvature of the coordinate: Zou and Li (2008), "One-step sparse estimates in nonconcave
penalized likelihood models". The blocks with the largest violations move first, which makes the local minimum almost
independent of the order of the columns.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.quadratic.hessian_operator import HessianOperator, add_hessian_column, compute_correlation
from proxkit.terms.concave import ConcavePenalty, compute_slope
from proxkit.terms.penalty import clip, compute_subdifferential, minimize_coordinate

_ENTRY_FRACTION = 0.5  # A zero block enters if its violation is this fraction of the largest.


class DescentIterate(NamedTuple):
    w: Floats
    state: Floats  # See `HessianOperator`.
    correlations: Floats  # Those of a block, at its last visit.
    violations: Floats  # For each column of a block, the signed distance of its correlation from the subdifferential.
    norms: Floats  # The square roots of the Hessian's diagonal.
    inverse_units: Floats  # Multiply the violations in the stopping test.


class DescentLimits(NamedTuple):
    tolerance: float
    update_fraction: float  # A non-zero block is updated if its violation is this fraction of the largest.
    update_cost: float  # In units of one visit to a column.
    max_cost: float


@kernel
def run_block_descent(
    hessian: HessianOperator, iterate: DescentIterate, penalty: ConcavePenalty, alpha: float, limits: DescentLimits
) -> float:
    """Return the largest violation of the last sweep. The first sweep only measures it."""
    (w, state, correlations, violations, _, inverse_units), (_, weights, indices, indptr) = iterate, penalty.groups
    (l1, l2, lower, upper), _, l1_rates, group_rates, first_knot, last_knot = penalty
    previous, cost = np.inf, 0.0
    while True:
        largest, sweep_start_cost = 0.0, cost
        for g in range(len(indptr) - 1):
            first, stop, square, is_zero, dual_square, violation = indptr[g], indptr[g + 1], 0.0, True, 0.0, 0.0
            for k in range(first, stop):
                square += (weights[indices[k]] * w[indices[k]]) ** 2
            norm = square**0.5
            slope = compute_slope(norm, group_rates[indices[first]], alpha, first_knot, last_knot) if norm else 0.0
            for k in range(first, stop):
                j = indices[k]
                correlations[j] = c = compute_correlation(hessian, j, state)
                threshold = l1[j] * compute_slope(l1[j] * abs(w[j]), l1_rates[j], alpha, first_knot, last_knot)
                ridge = alpha * l2[j] + (slope * weights[j] ** 2 / norm if norm else 0.0)
                left, right = compute_subdifferential(w[j], threshold, ridge, lower[j], upper[j])
                violations[j] = c - clip(c, left, right)
                violation, is_zero = max(violation, abs(violations[j]) * inverse_units[j]), is_zero and w[j] == 0
                dual_square += (violations[j] / weights[j]) ** 2 if weights[j] > 0 and not norm else 0.0
            if dual_square:  # The subdifferential of a zero group's norm is a ball.
                violation *= max(1 - alpha / dual_square**0.5, 0.0)
            largest = max(largest, violation)
            if violation > max(previous * (_ENTRY_FRACTION if is_zero else limits.update_fraction), limits.tolerance):
                block, cost = indices[first:stop], cost + limits.update_cost * (stop - first)
                if weights[block[0]] > 0:
                    _update_group(hessian, iterate, penalty, alpha, block, norm)
                else:
                    _update_coordinate(hessian, iterate, penalty, alpha, block[0], 0.0)
        if (cost == sweep_start_cost and not largest > limits.tolerance) or cost >= limits.max_cost:
            return largest
        previous, cost = largest, cost + len(w)


@kernel
def _update_coordinate(
    hessian: HessianOperator, iterate: DescentIterate, penalty: ConcavePenalty, alpha: float, j: int, ridge: float
) -> None:
    """Repeat the tangent step, which is cheap next to the update of the state."""
    (l1, l2, lower, upper), _, l1_rates, _, first_knot, last_knot = penalty
    old, square = iterate.w[j], iterate.norms[j] ** 2
    new, linear, curvature = old, iterate.correlations[j] + square * old, square + alpha * l2[j] + ridge
    for _ in range(4 if curvature > 0 else 0):
        threshold = l1[j] * compute_slope(l1[j] * abs(new), l1_rates[j], alpha, first_knot, last_knot)
        new = minimize_coordinate(linear, threshold, curvature, lower[j], upper[j])
    _move_coordinate(hessian, iterate, j, new)


@kernel
def _move_coordinate(hessian: HessianOperator, iterate: DescentIterate, j: int, new: float) -> None:
    if new != iterate.w[j]:
        add_hessian_column(hessian, j, iterate.w[j] - new, iterate.state)
        iterate.w[j] = new


@kernel
def _update_group(
    hessian: HessianOperator, iterate: DescentIterate, penalty: ConcavePenalty, alpha: float, block: Indices,
    norm: float,
) -> None:  # fmt: skip
    """Search along the ray that sets the group to zero or enters it, then update each coordinate.

    For the coordinates, a quadratic majorizes the group's norm. That alone could neither reach zero nor leave it.
    """
    (l1, l2, lower, upper), (_, weights, _, _), l1_rates, group_rates, first_knot, last_knot = penalty
    w, directions, rate = iterate.w, iterate.violations, group_rates[block[0]]
    descent = curvature = square = trace = 0.0
    for j in block:  # Gives an entering direction the magnitude of a step, so that measuring it costs no digits.
        trace += (iterate.norms[j] / weights[j]) ** 2
    min_step, max_step = -1.0 if norm else 0.0, np.inf
    for j in block:
        d = directions[j] = w[j] if norm else directions[j] / (trace * weights[j] ** 2)
        threshold = l1[j] * compute_slope(l1[j] * abs(w[j]), l1_rates[j], alpha, first_knot, last_knot)
        descent += d * (iterate.correlations[j] - alpha * l2[j] * w[j]) - threshold * abs(d)
        square += (weights[j] * d) ** 2
        if d != 0:
            near, far = (lower[j], upper[j]) if d > 0 else (upper[j], lower[j])
            min_step, max_step = max(min_step, (near - w[j]) / d), min(max_step, (far - w[j]) / d)
            add_hessian_column(hessian, j, -d, iterate.state)  # A unit step measures the curvature.
    for j in block:
        change = iterate.correlations[j] - compute_correlation(hessian, j, iterate.state)
        curvature += directions[j] * (change + alpha * l2[j] * directions[j])
    descent -= compute_slope(norm, rate, alpha, first_knot, last_knot) * square**0.5
    step = clip(descent / curvature if curvature > 0 else 0.0, min_step, max_step)
    for j in block:
        add_hessian_column(hessian, j, (1 - step) * directions[j], iterate.state)
        w[j] = clip(w[j] + step * directions[j], lower[j], upper[j])
    norm += step * square**0.5 if step != -1 else -norm
    ridge = compute_slope(norm, rate, alpha, first_knot, last_knot) / norm
    for j in block[: len(block) if norm > 0 else 0]:
        iterate.correlations[j] = compute_correlation(hessian, j, iterate.state)
        _update_coordinate(hessian, iterate, penalty, alpha, j, ridge * weights[j] ** 2)
