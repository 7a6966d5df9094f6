"""The choice between the interior-point method and a first-order method, and the switch from one to the other.

A first-order method needs anything from 50 to a million iterations, while the cost of the interior-point method is
predictable. So the former runs until it has cost as much as the latter, which bounds the loss from a wrong choice.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.group_norms import GroupNorm
from proxkit.catalog.quadratic import Linear
from proxkit.catalog.sets import L2Ball
from proxkit.core.driver import GapEvaluator
from proxkit.core.result import State
from proxkit.engines.interior_point.warm_start import SavedSolve
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.feasibility import measure_feasibility
from proxkit.solvers.base import Solver
from proxkit.solvers.interior_point import InteriorPoint

_TYPICAL_FACTORIZATION_COUNT = 15
_MIN_ITERATIONS_BEFORE_SWITCH = 400  # The estimate needs a conversion and an ordering, which cost about as much.

# Typical iteration counts of a splitting method at tol=1e-6, on problems like linear programs and on the others.
_POLYHEDRAL_ITERATION_COUNT, _CURVED_ITERATION_COUNT = 5000, 120
_MAX_ITERATIONS_AFTER_STALL = 10_000
_NEGLIGIBLE_SECONDS = 0.03  # Below this estimate, the interior-point method is preferred for its more exact solution.
_MAX_SIZE_FOR_ESTIMATE = 3000  # Of a curved problem. The estimate for a larger one may cost as much as its solution.


def estimate_interior_point_costs(problem: CompositeProblem) -> tuple[float, float]:
    """Return the seconds of a solve, and as many first-order iterations. Both are inf if it exceeds a limit."""
    if (solver := InteriorPoint()).get_unsupported_reason(problem):
        return math.inf, math.inf
    costs = solver.estimate_costs(problem)
    seconds = _TYPICAL_FACTORIZATION_COUNT * costs.iteration_seconds
    return (seconds, seconds / costs.first_order_seconds) if seconds <= problem.max_time else (math.inf, math.inf)


def is_interior_point_faster(problem: CompositeProblem) -> bool:
    if isinstance(problem.warm_start_cache.solver_state, SavedSolve):
        return estimate_interior_point_costs(problem)[0] < math.inf
    is_polyhedral = _is_like_linear_program(problem)
    if not is_polyhedral and math.prod(problem.x0.shape) > _MAX_SIZE_FOR_ESTIMATE:
        return False
    seconds, break_even_count = estimate_interior_point_costs(problem)
    iteration_count = _POLYHEDRAL_ITERATION_COUNT if is_polyhedral else _CURVED_ITERATION_COUNT
    accuracy_factor = (1e-6 / max(problem.tol, 1e-12)) ** 0.3
    return seconds <= _NEGLIGIBLE_SECONDS or break_even_count <= iteration_count * accuracy_factor


def _is_like_linear_program(problem: CompositeProblem) -> bool:
    """Whether there are linear constraints on several variables, or no term has any curvature."""
    has_curvature, constraint_count = False, 0
    for term in problem.objective.terms:
        outer, A, _ = term.convert_to_composition(problem.x0)
        outer = split_scale_factor(outer)[1]
        is_curved = isinstance(outer, GroupNorm | L2Ball) or (outer.traits.is_smooth and not isinstance(outer, Linear))
        has_curvature |= is_curved
        if outer.traits.has_restricted_domain and not is_curved:
            constraint_count += A is not None or not outer.traits.is_separable
    return constraint_count > 0 or not has_curvature


class SwitchingRun:
    """Runs ``solver``, and continues with ``fallback`` if that stalls or becomes the more expensive choice."""

    def __init__(
        self, problem: CompositeProblem, solver: Solver, fallback: Solver | None,
        select_certifier: Callable[[CompositeProblem, Solver], GapEvaluator | None],
    ) -> None:  # fmt: skip
        self.solver, self._problem, self._fallback, self._select_certifier = solver, problem, fallback, select_certifier
        self._certifier, self._requires_gap = select_certifier(problem, solver), False
        self._first_outcome: tuple[Solver, State] | None = None

    def add_gap(self, state: State, is_last: bool) -> State:
        state = self._certifier(state, is_last) if self._certifier else state
        return state._replace(residual=None) if self._requires_gap else state

    def select_failed_state(self, last: State) -> State:
        """After a switch without success, return the better of the two methods' last states."""
        if self._first_outcome is None:
            return last

        def rank_state(state: State) -> tuple[float, float]:
            fun, _, violation = measure_feasibility(self._problem.objective, state.x)
            return (max(violation, self._problem.tol), fun) if math.isfinite(fun + violation) else (math.inf, 0.0)

        if rank_state(last) <= rank_state(self._first_outcome[1]):
            return last
        self.solver, first = self._first_outcome
        return first._replace(nit=last.nit, status=None)

    def generate_iterates(self) -> Iterator[State]:
        problem, fallback, start_time = self._problem, self._fallback, time.perf_counter()
        if fallback is None:
            yield from self.solver.generate_iterates(problem)
            return
        budget, states = math.inf, self.solver.generate_iterates(problem)
        for nit, state in enumerate(states):
            if nit == _MIN_ITERATIONS_BEFORE_SWITCH and isinstance(fallback, InteriorPoint):
                budget = estimate_interior_point_costs(problem)[1]
            if state.status == "stalled" and self._can_switch():
                yield state._replace(status=None)  # It may be accurate enough.
                break
            yield state
            if nit >= budget:
                break
        else:
            if not self._can_switch():
                return
        self._first_outcome, stop = (self.solver, self.add_gap(state, is_last=False)), None
        if not isinstance(fallback, InteriorPoint):  # That method has its own initial point, and a cached conversion.
            # A problem that stalled it is too ill-conditioned for a small residual to imply a small error.
            self._requires_gap, stop = True, _MAX_ITERATIONS_AFTER_STALL
            problem = replace(problem, x0=state.x, max_time=problem.max_time - (time.perf_counter() - start_time))
        self.solver, self._certifier = fallback, self._select_certifier(problem, fallback)
        yield from itertools.islice(fallback.generate_iterates(problem), 1, stop)

    def _can_switch(self) -> bool:
        if isinstance(self._fallback, InteriorPoint):
            return estimate_interior_point_costs(self._problem)[0] < math.inf
        return self._fallback is not None and not self._fallback.get_unsupported_reason(self._problem)
