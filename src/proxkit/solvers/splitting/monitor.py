"""The states that a splitting method reports, and when it tests them for optimality.

A test costs ten or more iterations and a certificate many more, so both are scheduled by an estimate of the relative
error of the objective. The estimate never decides success.
"""

import math
import time

from proxkit.canonical.composite import BlockSplit, CompositeProblem
from proxkit.core.arrays import compute_inner, divide_or_zero
from proxkit.core.result import State
from proxkit.core.types import Array
from proxkit.functions.feasibility import project_onto_effective_domain
from proxkit.solvers.splitting.fixed_point import Iterate, ProxSteps, SplittingOperator
from proxkit.solvers.splitting.optimality import KKTPoint, KKTResidual
from proxkit.solvers.splitting.polishing import Polisher

_MAX_CHECK_INTERVAL = 1000  # An interrupted run returns the last checked state.
_FIRST_RESIDUAL_ITERATION = 300


class ProgressMonitor:
    """``split`` lists the first blocks of ``operator``, and states report the duals of the first ``dual_count``."""

    def __init__(
        self, problem: CompositeProblem, operator: SplittingOperator, split: BlockSplit, dual_count: int
    ) -> None:
        (f, g, terms), x = split, problem.x0
        self._problem, self._operator, self._dual_count, self._block_count = problem, operator, dual_count, len(terms)
        has_gap = problem.fenchel_form is not None
        self._kkt = KKTResidual(problem, f, g, operator.blocks[: len(terms)], has_gap)
        self._polisher = Polisher(g, operator.blocks[:dual_count], problem.backend.is_host)
        # In ADMM, a last block beyond the reported ones is a copy of x, and has the exact zeros and bounds of its prox.
        self._returns_last_block = operator.update.system is not None and dual_count < len(terms)
        points = [project_onto_effective_domain(term.outer_function, term.apply_affine_map(x)) for term in terms]
        self.state, self._previous_x = self._kkt.build_state(x, points, residual=1.0), x
        self._next_check, self._next_residual, self._candidate_count = 0, _FIRST_RESIDUAL_ITERATION, 0
        self._final_check_time = time.perf_counter() + 0.9 * problem.max_time

    def is_check_due(self, k: int, is_tested: bool) -> bool:
        """A run that is about to reach ``max_time`` gets one more check, since it returns the last checked state."""
        if self._final_check_time < math.inf and time.perf_counter() > self._final_check_time:
            self._final_check_time = math.inf
            return True
        return (is_tested and k >= self._next_check) or k == self._problem.max_iter

    def _restore_points(self, steps: ProxSteps) -> tuple[Array, list[Array]]:
        points = self._operator.restore_duals(steps.block_points)[: self._block_count]
        return points[-1] if self._returns_last_block else self._operator.space.restore(steps.x), points

    def describe_iterate(self, steps: ProxSteps) -> State:
        return self._kkt.build_state(*self._restore_points(steps))

    def check_iterate(self, k: int, steps: ProxSteps, image: Iterate) -> State:
        problem, update, (x, points) = self._problem, self._operator.update, self._restore_points(steps)
        duals = self._operator.restore_duals(image.duals)[: self._block_count]
        point = KKTPoint(x, update.compute_subgradient(steps.primal_argument, steps.x), duals, points)
        if self._is_residual_due(k):
            state = self._kkt.evaluate_point(point, update.inverse_step_size, update.curvatures)
            self._next_residual = 2 * k
        else:
            state = self._kkt.build_state(x, points)
        polished = self._polish_state(state, points)
        error = self._estimate_error(point, polished.fun, state.fun)
        error = error if state.residual is None else min(error, state.residual)
        self._candidate_count += (is_candidate := error <= problem.tol)
        self._next_check, self._previous_x = self._schedule_check(k, error), x
        should_compute_gap = is_candidate or (None if problem.records_iterates else False)
        self.state = polished._replace(duals=tuple(duals[: self._dual_count]), should_compute_gap=should_compute_gap)
        return self.state

    def _is_residual_due(self, k: int) -> bool:
        """The KKT residual decides only where no certificate succeeds, so a large problem computes it late."""
        problem, is_large = self._problem, self._operator.space.is_compiled or self._problem.backend.is_asynchronous
        is_required = problem.records_iterates or k == problem.max_iter or not self._dual_count
        return is_required or not is_large or self._candidate_count > 2 or k >= self._next_residual

    def _polish_state(self, state: State, block_points: list[Array]) -> State:
        objective = self._problem.objective
        max_fun = state.fun + 1e-3 * self._problem.tol * self._problem.get_objective_scale(state.fun)
        for x in self._polisher.generate_candidates(state.x, block_points, self._operator.update.curvatures):
            fun = objective.compute_value(x)
            if fun <= max_fun and (violation := objective.compute_violation(x)) <= state.violation:
                state = state._replace(x=x, fun=fun, violation=violation)
        return state

    def _estimate_error(self, point: KKTPoint, fun: float, unpolished_fun: float) -> float:
        """Add the Fenchel-Young gaps and ``r'(x - x*)``, with the last change of ``x`` in place of ``x - x*``."""
        gap, gradient, infeasibility = self._kkt.compute_error_terms(point)
        gap = abs(gap - (unpolished_fun - fun)) + compute_inner(abs(gradient), abs(point.x - self._previous_x))
        error = max(divide_or_zero(gap, self._problem.get_objective_scale(fun) + gap), infeasibility)
        return error if math.isfinite(error) else 1.0

    def _schedule_check(self, k: int, error: float) -> int:
        """Extrapolate linear convergence to the iteration at which ``error`` reaches ``tol``."""
        if self._problem.records_iterates:
            return k
        decades_done = -math.log10(min(max(error, 1e-300), 0.5))
        decades_left = -math.log10(max(self._problem.tol, 1e-16)) - decades_done
        return k + min(int(k * min(max(decades_left / decades_done, 0.12), 1.0)), _MAX_CHECK_INTERVAL)
