"""Detection of infeasible and unbounded problems from the iterates of any solver.

The iterates only suggest when to search, and where. A status is set only if the search finds a certificate.
"""

import contextlib
import functools
import math
import time

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import norm
from proxkit.core.driver import GapEvaluator
from proxkit.core.result import State, Status
from proxkit.core.types import Array
from proxkit.functions.base import has_user_callable
from proxkit.functions.feasibility import measure_feasibility
from proxkit.planning.dual.domains import FeasibilityTest, RecessionTest
from proxkit.planning.dual.lagrangian import LagrangianForm

_FIRST_CHECK = 16


class UnsolvabilityDetector:
    """Compares the states at doubling intervals, and passes the others on to ``add_gap``."""

    def __init__(self, problem: CompositeProblem, form: LagrangianForm, add_gap: GapEvaluator | None) -> None:
        self._problem, self._form, self._add_gap = problem, form, add_gap
        self._deadline = time.perf_counter() + problem.max_time
        self._previous: State | None = None
        self._previous_decrease = 0.0
        self._is_feasible: bool | None = None
        # The gradient methods detect divergence themselves, without calling a user's function far from the iterates.
        self._can_be_unbounded = form.block_count > 0 or not has_user_callable(problem.objective)

    def __call__(self, state: State, is_last: bool) -> State:
        self._previous = previous = self._previous or state
        has_ended = is_last or state.status in ("stalled", "diverged")
        if (has_ended or state.nit >= max(2 * previous.nit, _FIRST_CHECK)) and time.perf_counter() < self._deadline:
            self._previous = state
            # A prox may reject the extreme arguments of the search.
            with contextlib.suppress(ArithmeticError, ValueError):
                if status := self._find_status(state, previous, has_ended):
                    return state._replace(status=status)
        state = self._add_gap(state, is_last) if self._add_gap else state
        self._can_be_unbounded &= state.gap is None or state.gap == math.inf
        return state

    @functools.cached_property
    def _feasibility_test(self) -> FeasibilityTest:
        return FeasibilityTest(self._form.blocks, self._problem.x0)

    @functools.cached_property
    def _recession_test(self) -> RecessionTest:
        return RecessionTest(self._form.blocks, self._problem.x0)

    def _find_status(self, state: State, previous: State, has_ended: bool) -> Status | None:
        max_iter, step, decrease = 50 + state.nit // 4, state.x - previous.x, previous.fun - state.fun
        is_stuck = state.violation > 0.3 * previous.violation > 0 and (previous.nit > 0 or has_ended)
        is_falling = decrease > 0.8 * self._previous_decrease > 0 or (has_ended and decrease > 0)
        self._previous_decrease = decrease
        is_diverging = self._can_be_unbounded and is_falling and norm(step) > 0.1 * norm(state.x)
        if is_diverging and self._recession_test.has_descent_ray(step, max_iter):
            # Rounding makes a huge iterate or x0 look feasible, so a certificate from zero takes precedence.
            if self._feasibility_test.decide_feasibility(0 * self._problem.x0, max_iter) is False:
                return "infeasible"
            is_feasible = self._decide_feasibility(state, self._problem.x0, max_iter)
            return None if is_feasible is None else "unbounded" if is_feasible else "infeasible"
        # From a huge iterate, the distance between the sets would be lost in rounding.
        start = self._problem.x0 if is_diverging else state.x
        return "infeasible" if is_stuck and self._decide_feasibility(state, start, max_iter) is False else None

    def _decide_feasibility(self, state: State, start: Array, max_iter: int) -> bool | None:
        if not self._is_feasible:
            is_violated = measure_feasibility(self._problem.objective, state.x).relative_violation > 0
            self._is_feasible = self._feasibility_test.decide_feasibility(start, max_iter) if is_violated else True
        return self._is_feasible
