"""L1 trend filtering by an interior-point method, with an exact solve on the predicted knots.

References
----------
Kim, Koh, Boyd and Gorinevsky (2009), "l1 trend filtering".
Tibshirani (2014), "Adaptive piecewise polynomial estimation via trend filtering".
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.result import State
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Mask
from proxkit.engines.total_variation.trend_iteration import TrendIterate
from proxkit.engines.total_variation.trend_system import TrendSystem

_MAX_ITERATIONS = 200
_MAX_STALLED_ITERATIONS = 25
_MAX_GAP_INTERVAL = 5  # In iterations.
_KNOT_COMPLIANCE = 1e80  # It fixes the dual at a knot.
# A proximal term in the polish. The trend is not unique at a missing value whose differences are all knots.
_MISSING_VALUE_CURVATURE = 1e-10


class _TrendProblem(NamedTuple):
    """``sum(counts * (u - y)^2) / 2 + weight * sum(|D u|)``."""

    system: TrendSystem
    y: Floats
    counts: Floats
    weight: float

    def build_state(self, u: Floats, dual: Floats, knot_mask: Mask, is_polished: bool = False) -> State:
        """``fun - gap`` is the dual objective. If polished, ``fun`` omits the rounding error of zero differences."""
        system, y, counts, weight = self
        # Scaling, unlike clipping, keeps ``D' dual`` zero at the missing values.
        dual = dual / max(float(np.abs(dual).max()) / weight, 1.0)
        jumps, residual, adjoint = np.abs(system.apply_differences(u)), counts * (y - u), system.apply_adjoint(dual)
        if is_polished:
            jumps *= knot_mask | (jumps > 4 * EPS * system.apply_differences(np.abs(u), np.add))
        penalty, dual_residual = weight * float(jumps.sum()), residual - adjoint
        # At a missing value the dual residual must be zero. Its rounding error is weighted by the size of the trend.
        missing_term = np.abs(dual_residual[counts == 0]).sum() * 4 * np.abs(u).max()
        gap = divide_or_zero(dual_residual, counts) @ dual_residual / 2 + missing_term + penalty - adjoint @ u
        return State(u, float(residual @ (y - u)) / 2 + penalty, gap=max(float(gap), 0.0), duals=(dual, knot_mask))

    def polish_solution(self, u: Floats, dual: Floats, knot_signs: Floats) -> State:
        """Solve the KKT system of the active set ``knot_signs``, with one step of iterative refinement."""
        (system, y, counts, weight), knot_mask = self, knot_signs != 0
        system.factorize(np.maximum(counts, _MISSING_VALUE_CURVATURE), _KNOT_COMPLIANCE * knot_mask)
        dual = np.where(knot_mask, knot_signs * weight, dual)
        for _ in range(2):
            du, dv = system.solve_system(counts * (y - u) - system.apply_adjoint(dual), -system.apply_differences(u))
            u, dual = u + du, dual + dv * ~knot_mask
        return self.build_state(u, dual, knot_mask, is_polished=True)


class PolynomialFit(NamedTuple):
    """The least-squares polynomial ``values + offset``, which is the trend for every weight above ``max(|dual|)``."""

    offset: float  # It is added last, so that it is rounded only once.
    values: Floats
    residual: Floats
    dual: Floats


def fit_polynomial(x: Floats, y: Floats, counts: Floats, order: int) -> PolynomialFit:
    """``y`` has the mean of ``counts`` observations at each position. More than ``order`` counts must be positive."""
    mask, shifted_x = counts > 0, x - x[0]
    offset = y[mask][0]
    values = np.polynomial.Legendre.fit(shifted_x[mask], y[mask] - offset, order, w=np.sqrt(counts[mask]))(shifted_x)
    residual = np.where(mask, (y - offset) - values, 0.0)
    dual = counts * residual
    for k in range(1, order + 2):  # Solve ``D' dual = counts * residual`` by cumulative sums.
        dual = -np.cumsum(dual)[:-1] * ((x[k:] - x[:-k]) / k if k <= order else 1.0)
    return PolynomialFit(offset, values, residual, dual)


def generate_trend_iterates(
    x: Floats, y: Floats, counts: Floats, weight: float, order: int, tol: float
) -> Iterator[State]:
    """Requires ``weight > 0`` and more than ``order + 1`` positive counts. A state's ``duals[1]`` is its knot mask."""
    offset, polynomial, residual, dual = fit_polynomial(x, y, counts, order)
    if np.abs(dual).max() <= weight:
        no_knots = np.zeros(len(dual), bool)
        yield State(polynomial + offset, float(counts @ residual**2) / 2, gap=0.0, duals=(dual, no_knots))
        return
    scale, spacing = float(np.abs(residual).max()), 2.0 ** round(math.log2(np.ptp(x) / (len(x) - 1)))
    problem = _TrendProblem(TrendSystem(x / spacing, order), residual / scale, counts, weight / scale / spacing**order)
    for state in _generate_best_states(problem, len(dual), tol):
        trend = (polynomial + scale * state.x) + offset
        yield state._replace(x=trend, fun=scale**2 * state.fun, gap=scale**2 * _get_gap(state))


def _generate_best_states(problem: _TrendProblem, row_count: int, tol: float) -> Iterator[State]:
    """Yield the state with the smallest gap so far, and polish the iterates once complementarity is small."""
    iterate, target_tol, progress_iteration = TrendIterate(*problem, row_count), min(tol, 1e-6), 0
    best = problem.build_state(iterate.u, iterate.dual, np.zeros(row_count, bool))
    for iteration in range(_MAX_ITERATIONS):
        if not iterate.take_step():
            break
        if iteration % _MAX_GAP_INTERVAL and iterate.complementarity > 2 * max(tol, 1e-6) * best.fun:
            yield best
            continue
        knot_signs = iterate.predict_knot_signs()
        current = polished = problem.build_state(iterate.u, iterate.dual, knot_signs != 0)
        if iterate.complementarity <= target_tol * current.fun:
            polished = problem.polish_solution(iterate.u, iterate.dual, knot_signs)
            if _get_gap(polished) <= 1e-3 * target_tol * polished.fun:
                best = polished
                break
        best, previous = min(best, current, polished, key=_get_gap), best
        progress_iteration = iteration if _get_gap(best) <= 0.9 * _get_gap(previous) else progress_iteration
        if iterate.complementarity <= 1e-13 * current.fun or iteration - progress_iteration > _MAX_STALLED_ITERATIONS:
            break
        # Near tol the state is withheld, since a few more iterations identify the exact knots.
        if tol > target_tol or _get_gap(best) > 2 * tol * best.fun:
            yield best
    yield best


def _get_gap(state: State) -> float:
    return state.gap if state.gap is not None and state.gap < np.inf else np.inf
