"""The user's objective and constraints at the point that `minimize` returns, for `certify_solution`."""

import functools
import math

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.certification import Evaluation
from proxkit.core.objective_rounding import estimate_objective_rounding
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.functions.feasibility import measure_feasibility
from proxkit.functions.rounding_error import propagate_rounding_error

_MAX_TOL_FRACTION, _NEGLIGIBLE_RTOL = 0.1, 1e-9  # Of the objective: the most that rounding error may excuse.


def evaluate_state(problem: CompositeProblem, state: State) -> Evaluation:
    objective, x = problem.objective, state.x
    feasibility = measure_feasibility(objective, x)
    if feasibility.relative_violation > problem.tol and problem.is_convex and _can_use_origin(problem, feasibility.fun):
        # Near the apex of a cone, no violation is small relative to the norm of x.
        x = x * 0
        feasibility = measure_feasibility(objective, x)
    fun, violation, relative_violation = feasibility
    rounding_error = functools.partial(estimate_rounding_error, problem, x, fun)
    return Evaluation(x, fun, rounding_error, violation, relative_violation, problem.data_constant)


def _can_use_origin(problem: CompositeProblem, fun: float) -> bool:
    objective, origin = problem.objective, problem.x0 * 0
    is_feasible = objective.traits.has_restricted_domain and not objective.compute_violation(origin)
    return is_feasible and objective.compute_value(origin) - fun <= 0.1 * problem.tol * abs(fun)


def estimate_rounding_error(problem: CompositeProblem, x: Array, fun: float) -> float:
    """Return the rounding error of ``fun``, capped at the data's scale so that a huge ``x`` cannot inflate it."""
    objective = problem.objective
    propagate_error = functools.partial(propagate_rounding_error, objective, x)
    error = estimate_objective_rounding(propagate_error, problem.get_objective_scale(fun))
    # A homogeneous objective has no data, so x0 gives the only scale.
    cap = propagate_rounding_error(objective, problem.reference_point, ROUNDING_RTOL)
    cap = cap or propagate_rounding_error(objective, problem.x0, ROUNDING_RTOL)
    error = min(error, cap + ROUNDING_RTOL * (abs(fun) + abs(problem.data_constant)))
    if error < (magnitude := abs(fun - problem.data_constant)):  # Unless the minimum may be zero, tol must be met.
        error = min(error, max(_MAX_TOL_FRACTION * problem.tol, _NEGLIGIBLE_RTOL) * max(magnitude, abs(fun)))
    return error if math.isfinite(error) else 0.0
