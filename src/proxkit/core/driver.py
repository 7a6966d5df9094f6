"""The iteration loop of every solver: termination, limits, history, callbacks, progress and Ctrl-C."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import get_namespace
from proxkit.core.certification import Certificate, Evaluation, SolverReport, certify_solution
from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.progress import ProgressBar
from proxkit.core.result import History, Result, SolveRecord, State, Status
from proxkit.core.tolerances import compute_gap_threshold

STATUS_MESSAGES: dict[Status, str] = {
    "converged": "Converged.",
    "stationary": "Reached a stationary point. The objective is not convex, so it may not be a global minimum.",
    "max_iter": "The iteration limit was reached: raise max_iter.",
    "max_time": "The time limit was reached: raise max_time.",
    "stopped": "The callback stopped the run.",
    "interrupted": "The run was interrupted: pass the result's x as x0 to continue.",
    "diverged": "The iterates diverged: use a smaller step or none, and check that the objective has a minimum.",
    "nonconvex": "The function's values and gradients do not fit a convex function: check both.",
    "stalled": "No further progress is possible at this precision: raise tol, rescale the variables, "
    "drop nearly dependent columns, or use a larger step if you gave one.",
    "infeasible": "The problem is infeasible: no point meets all its constraints.",
    "exhausted": "The stream ended, and no certificate bounds the error of the result.",
    "unbounded": "The problem is unbounded below: add a penalty or a constraint.",
    "unattained": "No optimum exists: unpenalized coefficients separate some of the samples, and would grow without "
    "bound. Penalize or bound them.",
}


class GapEvaluator(Protocol):
    """Adds the problem's own gap to a state, whichever solver generated it."""

    def __call__(self, state: State, is_last: bool) -> State: ...


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    tol: float
    max_iter: int
    max_time: float = math.inf
    callback: Callable[[State], Any] | None = None
    history: bool = False
    progress: bool | None = None
    returns_best_iterate: bool = False  # For a method whose objective is not monotone.
    select_failed_state: Callable[[State], State] | None = None  # May replace the last state of a failed run.
    is_resumable: bool = True  # Otherwise Ctrl-C is raised, since the caller cannot return a status.
    emits_warning: bool = True  # Otherwise the caller reports a convergence failure itself.
    success_status: Status = "converged"
    offset: float = 0.0  # A constant term that the solver leaves out, and that is added to every reported value.
    data_constant: float = 0.0  # The part of the objective that depends on the data alone.
    build_record: Callable[[State], SolveRecord] | None = None  # Receives the state that is returned.


def make_solver_options(tol: Any, max_iter: Any) -> SolverOptions:
    """Validate the options of a task that returns an array or an estimator, and so has no status to return."""
    return SolverOptions(
        tol=validation.validate_number("tol", tol),
        max_iter=validation.validate_integer("max_iter", max_iter),
        is_resumable=False,
    )


def run_solver(
    states: Iterator[State], add_gap: GapEvaluator | None, options: SolverOptions, method: str, reason: str,
    evaluate: Callable[[State], Evaluation] | None = None,
) -> Result:  # fmt: skip
    """Consume ``states``, the first of which is the initial point, until one is certified or a limit is reached.

    ``evaluate`` returns the array that the user receives for a state, and the user's objective there. It is called
    when the solver's own gap or residual meets ``tol``, and on every exit.
    """
    checker = _ConvergenceChecker(evaluate or _get_state_evaluation, options)
    state, status, history = _iterate_until_termination(states, add_gap, options, checker)
    if status in ("max_iter", "stalled"):
        with np.errstate(all="ignore"):
            state = add_gap(state, is_last=True) if add_gap else state
        status = "converged" if checker.certify_state(state)[1].success else state.status or status
    if options.select_failed_state and status not in ("converged", "infeasible", "unbounded"):
        state = options.select_failed_state(state)
    evaluation, certificate = checker.certify_state(state)
    evaluation = evaluation._replace(fun=evaluation.fun + options.offset)
    success = status == "converged"
    status = options.success_status if success else status
    gap, message = certificate.gap, STATUS_MESSAGES[status]
    if not success:
        if status not in ("infeasible", "unbounded"):
            message += _describe_convergence_failure(evaluation, gap, state.residual, options.tol)
        if options.emits_warning:
            warn_unconverged(f"{method}: {message}")
    record = options.build_record(state._replace(x=evaluation.x)) if options.build_record else None
    return Result(
        evaluation.x, float(evaluation.fun), success, status, message, state.nit, gap, state.residual,
        evaluation.violation, method, reason, history, state.duals, _solve_record=record,
    )  # fmt: skip


def _iterate_until_termination(
    states: Iterator[State], add_gap: GapEvaluator | None, options: SolverOptions, checker: _ConvergenceChecker
) -> tuple[State, Status, History | None]:
    """Return the state to report, which is the best one after divergence, and the reason for termination."""
    start_time = time.perf_counter()
    records: list[tuple[State, float]] = []
    state = best = previous = None
    status: Status | None = None
    reads_every_state = options.history or options.callback is not None
    with ProgressBar(options.progress) as progress:
        try:
            for nit in itertools.count():
                with np.errstate(all="ignore"):  # A trial point may overflow; the solver then shortens its step.
                    new = next(states, None)
                    # A solver repeats its last state between two optimality tests, and then only the limits matter.
                    is_repeated = new is previous and state is not None and not reads_every_state
                    if is_repeated and nit < options.max_iter and time.perf_counter() - start_time < options.max_time:
                        continue
                    previous = new
                    if new is None or (state is not None and not math.isfinite(new.fun)):
                        status = "stalled" if new is None else "diverged"
                        break
                    state = add_gap(new._replace(nit=nit), is_last=False) if add_gap else new._replace(nit=nit)
                best = state if best is None or not state.fun >= best.fun else best
                elapsed = time.perf_counter() - start_time
                if options.history:
                    records.append((state, elapsed))
                if nit:
                    progress.advance(objective=state.fun + options.offset, gap=state.gap, residual=state.residual)
                if status := _check_termination(state, options, elapsed, checker):
                    break
        except KeyboardInterrupt:
            if state is None or best is None or not options.is_resumable:
                raise
            status = "interrupted"
    assert state is not None and best is not None and status is not None
    if status == "diverged" or (options.returns_best_iterate and status != "converged"):
        state = best._replace(nit=state.nit)
    return state, status, _build_history(records, options.offset) if options.history else None


def _get_state_evaluation(state: State) -> Evaluation:
    return Evaluation(state.x, state.fun, state.rounding_error, state.violation)


class _ConvergenceChecker:
    """Certifies the states whose own gap or residual meets ``tol``, less often after repeated rejections."""

    def __init__(self, evaluate: Callable[[State], Evaluation], options: SolverOptions) -> None:
        self._evaluate, self._options = evaluate, options
        self._cached_check: tuple[State, Evaluation, Certificate] | None = None
        self._candidate_count = self._next_check_count = 0

    def certify_state(self, state: State) -> tuple[Evaluation, Certificate]:
        if self._cached_check is None or self._cached_check[0] is not state:
            with np.errstate(all="ignore"):
                evaluation = self._evaluate(state)
                report = SolverReport(state.fun, state.gap, state.residual)
                self._cached_check = state, evaluation, certify_solution(evaluation, report, self._options.tol)
        return self._cached_check[1:]

    def is_converged(self, state: State) -> bool:
        tol = self._options.tol
        if state.gap is None:
            is_candidate = state.residual is not None and state.residual <= tol
        else:
            is_candidate = state.gap <= compute_gap_threshold(
                state.fun, state.gap, tol, state.rounding_error, self._options.data_constant
            )
        self._candidate_count += bool(is_candidate)
        if not is_candidate or self._candidate_count < self._next_check_count:
            return False
        self._next_check_count = self._candidate_count + 1 + self._candidate_count // 8
        return self.certify_state(state)[1].success


def _check_termination(
    state: State, options: SolverOptions, elapsed: float, checker: _ConvergenceChecker
) -> Status | None:
    is_stop_requested = state.nit > 0 and _is_stop_requested(options, state)
    if state.status not in (None, "stalled"):
        return state.status
    if checker.is_converged(state):
        return "converged"
    if state.status or is_stop_requested:
        return state.status or "stopped"
    if state.nit >= options.max_iter:
        return "max_iter"
    return "max_time" if elapsed >= options.max_time else None


def _is_stop_requested(options: SolverOptions, state: State) -> bool:
    if options.callback is None:
        return False
    x = get_namespace(state.x).asarray(state.x, copy=True)
    try:
        response = options.callback(state._replace(x=x, fun=state.fun + options.offset))
    except StopIteration:
        return True
    return (
        response is True or response is np.True_
    )  # A truthy return value of a plotting call must not stop the solver.


def _describe_convergence_failure(evaluation: Evaluation, gap: float | None, residual: float | None, tol: float) -> str:
    if not math.isfinite(evaluation.fun):
        return f" The objective at x is {evaluation.fun}."
    if evaluation.relative_violation > tol:
        return f" A constraint is violated by {evaluation.relative_violation:.2g} of its scale, with tol={tol:g}."
    if gap is not None:
        return f" The certified gap is {gap:.2g} on an objective of {evaluation.fun:.6g}, with tol={tol:g}."
    return "" if residual is None else f" The optimality residual is {residual:.2g}, with tol={tol:g}."


def _build_history(records: list[tuple[State, float]], offset: float) -> History:
    rows = [(state.fun + offset, state.gap, state.residual, elapsed) for state, elapsed in records]
    fun, gap, residual, seconds = np.array(rows, dtype=float).T
    stack, step_points = get_namespace(records[0][0].x).stack, [state.gradient_step_point for state, _ in records[1:]]
    forward = stack(step_points) if step_points and all(point is not None for point in step_points) else None
    return History(stack([state.x for state, _ in records]), fun, gap, residual, seconds, forward)
