"""A lower bound on the optimum, from a dual point that is feasible to rounding error.

By weak duality, the Lagrangian at its minimizer bounds the optimum for any ``u`` in the domains of the conjugates.
An iterate leaves a residual in the Lagrangian's gradient. Terms of a single variable absorb what they can, and a
projection in the metric of the Newton system removes the rest: in that metric, a short step stays in the domains.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.engines.interior_point import piece_kernels
from proxkit.engines.interior_point.iteration import NO_CENTERING, Iterate
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.problem import StandardForm

_MAX_PROJECTIONS = 12


class DualPoint(NamedTuple):
    lower_bound: float
    duals: list[Floats]


def compute_dual_bound(form: StandardForm, iterate: Iterate, sufficient_bound: float) -> DualPoint:
    """Return the best bound found, which is ``-inf`` if no feasible dual point is near. It overwrites the steps."""
    x, duals, previous_excess = iterate.x, [state.u for state in iterate.states], np.inf
    best, tolerances = DualPoint(-np.inf, [u.copy() for u in duals]), _compute_tolerances(form, iterate)
    for _ in range(_MAX_PROJECTIONS):
        duals = [term.project_dual(u) for term, u in zip(form.terms, duals, strict=True)]
        value, gradient = form.quadratic.compute_value_and_gradient(x)
        residual = gradient + form.A.apply_adjoint(form.sum_duals(duals))
        is_large = np.abs(residual) > tolerances
        absorbed_duals, remainder = _absorb_residual(form, iterate, duals, residual * is_large)
        remainder += residual * ~is_large
        if (np.abs(remainder) <= tolerances).all():
            z = iterate.z if x is iterate.x else form.A.apply_forward(x)
            for term, u in zip(form.terms, absorbed_duals, strict=True):
                value += float(u @ term.compute_arguments(z)) - term.compute_conjugate(u)
            if (bound := value - float(np.abs(remainder) @ np.abs(x))) > best.lower_bound:
                best = DualPoint(bound, absorbed_duals)
        excess = float(np.abs(residual * is_large).max())
        if best.lower_bound >= sufficient_bound or not 0 < excess < previous_excess / 2:
            break
        direction, previous_excess = iterate.compute_direction(NO_CENTERING, residual, residual_factor=0.0), excess
        x, duals = x + direction.dx, [u + state.u_step for u, state in zip(duals, iterate.states, strict=True)]
    return best


def evaluate_zero_dual(form: StandardForm) -> DualPoint:
    """Zero may be the only dual solution if a nonnegative objective has the minimum zero. No iterate reaches it."""
    duals = [np.zeros(len(term.rows)) for term in form.terms]
    pairs = list(zip(form.terms, duals, strict=True))
    if form.quadratic.q.any() or any(term.project_dual(u).any() for term, u in pairs):
        return DualPoint(-np.inf, duals)
    return DualPoint(form.quadratic.constant - sum(term.compute_conjugate(u) for term, u in pairs), duals)


def _compute_tolerances(form: StandardForm, iterate: Iterate) -> Floats:
    """The rounding error of each entry of the Lagrangian's gradient. The largest entry also limits a linear solve."""
    y = form.sum_duals(np.abs(state.u) for state in iterate.states)
    magnitudes = form.quadratic.compute_gradient_magnitudes(iterate.x) + form.A.magnitudes.apply_adjoint(y)
    return ROUNDING_RTOL * magnitudes + 4 * EPS * magnitudes.max()


def _absorb_residual(
    form: StandardForm, iterate: Iterate, duals: list[Floats], residual: Floats
) -> tuple[list[Floats], Floats]:
    """Return the changed duals and the remaining residual. The term with the largest weight is the cheapest."""
    duals, (columns, entries) = list(duals), form.A.singletons
    for index, term in enumerate(form.terms):
        if type(term) is Pieces and residual.any():
            pieces = np.append(residual != 0, False)[columns[term.rows]].nonzero()[0]
            pieces = pieces[iterate.states[index].primal.sum(axis=0)[pieces].argsort()]
            rows, duals[index] = term.rows[pieces], duals[index].copy()
            piece_kernels.absorb_residual(
                pieces, columns[rows], entries[rows], term.lower, term.upper, duals[index], residual
            )
    return duals, residual
