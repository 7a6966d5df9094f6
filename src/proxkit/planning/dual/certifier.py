"""The duality gap of any sum of smooth and proximable terms, and the schedule that bounds its cost.

An attempt at a `DualBound` costs tens of iterations, so it is abandoned as soon as its dual value shows that the gap
would exceed the tolerance. Between attempts, the gap comes from the best bound so far.
"""

import functools
import math
import time
from collections.abc import Sequence

from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.custom import Smooth
from proxkit.core.arrays import compute_inner
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL, estimate_factorization_rounding
from proxkit.core.types import Array
from proxkit.functions.base import has_user_callable
from proxkit.functions.calculus import split_scale_factor
from proxkit.planning.dual.lagrangian import LagrangianForm
from proxkit.planning.dual.lower_bound import DualBound
from proxkit.planning.dual.multipliers import solve_dual_problem
from proxkit.planning.evaluation import estimate_rounding_error

_MIN_BUDGET = 150  # Iterations of the first attempt.
_MAX_RESIDUAL_WITHOUT_GAP = 1e-11  # Above this, a large gap may be a true error that collinear columns hide.


def has_known_dual(form: LagrangianForm) -> bool:
    """A user's callable is trusted to be convex and exact only if it is smooth and declares a lower bound."""
    functions = (split_scale_factor(h)[1] for h, _, _ in form.blocks if has_user_callable(h))
    return all(isinstance(h, Smooth) and h.lower_bound is not None for h in functions)


class LagrangianCertifier:
    """Adds the gap to each state. It reports None if the solver is stationary and no dual point could be found."""

    def __init__(self, problem: CompositeProblem, form: LagrangianForm, solver_provides_duals: bool) -> None:
        self._problem, self._form = problem, form
        self._has_duals = solver_provides_duals and form.block_count > 0
        self._is_black_box = has_user_callable(problem.objective)
        self._deadline = time.perf_counter() + problem.max_time
        self._duals: Sequence[Array] | None = None
        self._lower_bound, self._rounding_error = -math.inf, 0.0
        self._next_attempt = self._failure_count = 0
        self._has_bound_failed = False  # In the last attempt that was not abandoned.
        self._first_stationary_iteration = math.inf

    @functools.cached_property
    def _bound(self) -> DualBound:
        return DualBound(self._form.blocks, self._problem.x0)

    def __call__(self, state: State, is_last: bool) -> State:
        if (state.gap is not None and not is_last) or state.status == "nonconvex":
            return state
        self._duals, is_stationary = state.duals or self._duals, self._is_stationary(state)
        if is_stationary:
            self._first_stationary_iteration = min(self._first_stationary_iteration, state.nit)
        if is_last or self._is_attempt_due(state, is_stationary):
            self._update_lower_bound(state, is_last, is_stationary)
        # An infeasible point can be below the optimum, and then it is not accurate either.
        gap = abs(state.fun - self._lower_bound) if state.violation else max(state.fun - self._lower_bound, 0.0)
        if is_stationary and self._is_gap_uninformative(state, gap, is_last):
            return state
        # An infinite gap keeps the residual from ending the run before a bound is found.
        is_reported = gap < math.inf or (is_stationary and not is_last)
        return state._replace(gap=gap, rounding_error=self._rounding_error) if is_reported else state

    def _is_stationary(self, state: State) -> bool:
        return state.residual is not None and state.residual <= self._problem.tol

    def _is_attempt_due(self, state: State, is_stationary: bool) -> bool:
        if state.nit == self._first_stationary_iteration:
            return True
        if state.nit < self._next_attempt or (state.should_compute_gap is False and not is_stationary):
            return False
        if self._has_duals:
            return bool(state.duals)
        return is_stationary or bool(state.should_compute_gap)

    def _compute_threshold(self, state: State) -> float:
        return self._problem.tol * self._problem.get_objective_scale(state.fun) + self._rounding_error

    def _is_gap_uninformative(self, state: State, gap: float, is_last: bool) -> bool:
        if gap <= self._compute_threshold(state) or state.residual is None:
            return False
        if state.residual <= min(1e-4 * self._problem.tol, _MAX_RESIDUAL_WITHOUT_GAP) and self._failure_count:
            return True
        if self._is_black_box:  # Its lower bound may be too loose for the gap to close before the solver stalls.
            return is_last or self._has_bound_failed
        is_late = is_last or state.nit >= 3 * self._first_stationary_iteration + 50
        return is_late and (self._has_bound_failed or gap == math.inf)

    def _update_lower_bound(self, state: State, is_last: bool, is_stationary: bool) -> None:
        self._next_attempt = state.nit + 1 + state.nit // 16
        error = self._estimate_form_error(state.x)
        self._rounding_error = ROUNDING_RTOL * (abs(state.fun) + abs(self._form.constant)) + 2 * error
        if is_stationary and not self._is_black_box:
            self._rounding_error = estimate_rounding_error(self._problem, state.x, state.fun)
        self._lower_bound = max(self._lower_bound, sum(self._bound.infima) + self._form.constant - error)
        if abs(state.fun - self._lower_bound) > self._compute_threshold(state):
            is_closed = self._attempt_bound(state, self._form.constant - error, is_last)
            self._failure_count += is_stationary and not is_closed

    def _estimate_form_error(self, x: Array) -> float:
        """The rounding error of the factorizations that converted each `Quadratic` to least squares."""
        magnitudes = (compute_inner(abs(x).ravel(), A.column_norms) for A in self._form.factorized_operators)
        return sum(map(estimate_factorization_rounding, magnitudes))

    def _attempt_bound(self, state: State, constant: float, is_last: bool) -> bool:
        """Raise the lower bound, and return whether the gap is within the tolerance."""
        fun, threshold = state.fun - constant, self._compute_threshold(state)
        accuracy, duals, best_bound = threshold, self._complete_duals(state), -math.inf
        if is_last:  # Any bound is better than none.
            accuracy = max(threshold, abs(fun - next(self._bound.generate_estimates(state.x, duals, 0.0)).dual_value))
        budget = 0 if self._is_black_box else (_MIN_BUDGET + state.nit // 4) << min(self._failure_count, 3)
        # The margin makes a problem without a strictly feasible dual point infeasible, so every other retry has none.
        has_margin = not (self._has_bound_failed and self._failure_count % 2)
        estimates = self._bound.generate_estimates(state.x, duals, accuracy, has_margin)
        for index, (iteration_count, bound, dual_value) in enumerate(estimates):
            best_bound, error = max(best_bound, bound), abs(fun - dual_value)
            is_hopeless = not error <= (0.9 if index else 0.6) * threshold + self._rounding_error
            if fun - best_bound <= 0.99 * threshold or (is_hopeless and fun - best_bound <= 1.5 * error):
                break
            if is_hopeless and not is_last:
                break
            if index and (iteration_count >= budget or time.perf_counter() > self._deadline):
                break
        # The solver's residual includes the same complementarity, so a large disagreement is a rounding error here.
        is_inconsistent = self._has_duals and self._is_stationary(state) and not index and error > 30 * threshold
        if not is_hopeless or is_last or is_inconsistent or (index and self._is_black_box):
            self._has_bound_failed = best_bound == -math.inf
        decades = math.log10(error / threshold) if 0 < threshold < error < math.inf else 0.0
        self._next_attempt += int(min(3 * iteration_count + state.nit * decades / 8, state.nit / 2))
        self._lower_bound = max(self._lower_bound, best_bound + constant)
        return fun - best_bound <= threshold

    def _complete_duals(self, state: State) -> list[Array]:
        """Return the solver's dual variables, with None for those that follow from ``x``."""
        form = self._form
        if self._has_duals and self._duals:
            return [None] * (len(form.blocks) - form.block_count) + list(self._duals)
        duals = [None] * len(form.blocks)
        if not form.block_count or self._is_black_box:
            return duals
        return solve_dual_problem(self._bound.minimizer, state.x, duals, self._problem.tol)[0]
