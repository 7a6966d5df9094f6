"""The solve method that CVXPY calls: checks, warm starts, statuses and statistics."""

import contextlib
import functools
import math
import time
import weakref
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy import settings
from cvxpy.reductions.complex2real import complex2real
from cvxpy.reductions.solution import Solution, failure_solution

from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.result import Result, State
from proxkit.cvxpy.complex_reduction import ComplexReduction
from proxkit.cvxpy.conic import Clarabel, ConeProgram
from proxkit.cvxpy.duals import DeferredValues, defer_dual_value, make_multiplier_getter
from proxkit.cvxpy.expressions import GenerationalCache
from proxkit.cvxpy.model import UnsupportedExpressionError
from proxkit.cvxpy.translation import Translation, translate_problem
from proxkit.functions.base import Function
from proxkit.planning.minimize import minimize_with_options, validate_options
from proxkit.planning.rules import METHODS
from proxkit.solvers.base import Solver

_DEFAULT_TOL, _ACCURATE_TOL = 1e-6, 1e-8
_MAX_ACCURATE_SIZE = 100  # Scalar variables, up to which the default is the accurate tolerance.
_MAX_TRIAL_ITERATIONS = 1000  # Of a solve that has a fallback.
_MAX_CLARABEL_BLOCK_SIZE = 70**2  # Its time grows with the cube of this number of entries.
_INACCURATE_TOL = 1e-3
_VALUE_TOL = 1e-5  # Between the value of the solver and CVXPY's evaluation of the objective.
_IGNORED_OPTIONS = frozenset({"enforce_dpp", "ignore_dpp", "canon_backend"})  # They tune CVXPY's own compiler.
_UNSUPPORTED_FLAGS = frozenset({"qcp", "nlp", "requires_grad"})
_CERTIFIED_STATUSES = ("converged", "infeasible", "unbounded")
_LIMIT_STATUSES = ("max_iter", "max_time", "stopped", "interrupted")
# `Problem.unpack_results` needs only these two members of a solving chain.
_IDENTITY_CHAIN = SimpleNamespace(invert=lambda solution, _: solution, solver=SimpleNamespace(name=lambda: "PROXKIT"))


@dataclass
class _ProblemCache:
    """What the next solve of a problem reuses. It must not refer to the problem."""

    expressions: GenerationalCache = field(default_factory=GenerationalCache)
    result: Result | None = None
    needs_conic_form: bool = False
    conic_copy: Any = None  # Holds CVXPY's compilation and solver, which cannot be pickled with the user's problem.


class _Options(NamedTuple):
    method: str | Solver
    tol: float | None
    max_iter: int | None
    max_time: float | None
    is_verbose: bool


class _Outcome(NamedTuple):
    solution: Any
    result: Result
    solve_seconds: float
    iteration_count: int
    deferred_duals: DeferredValues


_CACHES: weakref.WeakKeyDictionary[Any, _ProblemCache] = weakref.WeakKeyDictionary()


def solve_problem(
    problem: Any, solver: str | Solver | None = None, warm_start: bool = True, verbose: bool = False, *,
    tol: float | None = None, max_iter: int | None = None, max_time: float | None = None, gp: bool = False,
    **options: Any,
) -> Any:  # fmt: skip
    """Solve a CVXPY problem, set its values, duals, status and statistics, and return its optimal value.

    ``solver`` is the ``method`` of `minimize`, and ``tol``, ``max_iter`` and ``max_time`` are passed to it.
    """
    start_time = time.perf_counter()
    _validate_options(solver, options)
    _validate_problem(problem, gp)
    if not any(variable.size for variable in problem.variables()):
        return problem.solve(gp=gp)  # CVXPY only evaluates it.
    cache = _CACHES.setdefault(problem, _ProblemCache())
    cache.result = cache.result if warm_start else None
    solve_options = _Options(solver or "auto", tol, max_iter, max_time, verbose)
    outcome = None if gp else _solve_translated(problem, cache, solve_options)
    if outcome is None:
        remaining_seconds = max_time and max(max_time - (time.perf_counter() - start_time), 0.0)
        cache.conic_copy = cache.conic_copy or cp.Problem(problem.objective, problem.constraints)
        outcome = _solve_conic(cache.conic_copy, gp, solve_options._replace(max_time=remaining_seconds))
    _unpack_outcome(problem, outcome, time.perf_counter() - start_time - outcome.solve_seconds)
    if verbose:
        print(f"proxkit: {outcome.result.method}, since {outcome.result.reason}\nproxkit: {outcome.result.message}")
        print(f"proxkit: status {problem.status}, value {problem.value}, gap {outcome.result.gap}")
    return problem.value


def _validate_options(solver: Any, options: dict[str, Any]) -> None:
    if not (solver is None or isinstance(solver, Solver) or solver in ("auto", *METHODS)):
        raise ValueError(f"with method='proxkit', solver must be None or one of {', '.join(METHODS)}; got {solver!r}")
    disabled_flags = {name for name in _UNSUPPORTED_FLAGS if not options.get(name)}
    if unknown := sorted(set(options) - _IGNORED_OPTIONS - disabled_flags):
        raise ValueError(
            f"method='proxkit' takes tol, max_iter, max_time, warm_start, verbose, solver and gp; got {unknown}"
        )


def _validate_problem(problem: Any, is_geometric: bool) -> None:
    if missing := [parameter.name() for parameter in problem.parameters() if _has_no_value(parameter)]:
        raise cp.error.ParameterError(f"each Parameter needs a value before the solve; {', '.join(missing)} has none")
    if problem.is_mixed_integer() or any(isinstance(constraint, cp.FiniteSet) for constraint in problem.constraints):
        raise cp.SolverError("proxkit cannot solve a problem with integer or boolean variables, or a FiniteSet")
    if not (is_geometric or problem.is_dcp()):
        causes = [part for part in (problem.objective, *problem.constraints) if not part.is_dcp()]
        raise cp.DCPError("The problem does not follow the DCP rules, in:\n" + "\n".join(map(str, causes)))


def _has_no_value(parameter: Any) -> bool:
    return (parameter.value if parameter.sparse_idx is None else parameter.value_sparse) is None


def _solve_translated(problem: Any, cache: _ProblemCache, options: _Options) -> _Outcome | None:
    """Return None if the problem needs the conic form."""
    if cache.needs_conic_form and options.method == "auto":
        return None
    reduction = ComplexReduction() if complex2real.accepts(problem) else None
    real_problem, inverse_data = reduction.apply(problem) if reduction else (problem, None)
    try:
        translation = translate_problem(real_problem, cache.expressions)
    except UnsupportedExpressionError:
        return None
    start_time = time.perf_counter()
    previous = cache.result if cache.result is not None and cache.result.x.shape == translation.shape else None
    if (result := _minimize_translation(translation, previous, options)) is None:
        cache.needs_conic_form = True
        return None
    solve_seconds, cache.result = time.perf_counter() - start_time, result if result.success else None
    status = _convert_status(result)
    duals: DeferredValues = {}
    if status in settings.SOLUTION_PRESENT:
        get_multiplier = make_multiplier_getter(translation.terms, result)
        duals = {key: functools.partial(read, get_multiplier) for key, read in translation.model.dual_readers.items()}
        values = {variable.id: translation.extract_value(variable, result.x) for variable in real_problem.variables()}
        solution = Solution(status, result.fun, values, {}, {})
    else:
        solution = failure_solution(status)
    if isinstance(problem.objective, cp.Maximize) and solution.opt_val is not None:
        solution.opt_val = -solution.opt_val
    if reduction:
        solution, duals = reduction.invert_lazily(solution, duals, inverse_data)
    return _Outcome(solution, result, solve_seconds, result.nit, duals)


def _minimize_translation(translation: Translation, previous: Result | None, options: _Options) -> Result | None:
    """Return None if the solve failed, and Clarabel may take over because of a semidefinite or exponential term."""
    model = translation.model
    is_small = all(term.argument.size <= _MAX_CLARABEL_BLOCK_SIZE for term in model.function_terms)
    has_fallback = is_small if model.has_spectral_terms else model.has_exponential_terms
    if not has_fallback or options.method != "auto" or options.max_iter is not None:
        return _run_minimize(translation.objective, translation.shape, previous, options)
    options = options._replace(max_iter=_MAX_TRIAL_ITERATIONS)
    try:
        result = _run_minimize(translation.objective, translation.shape, previous, options)
    except np.linalg.LinAlgError:
        return None
    return result if result.status in (*_CERTIFIED_STATUSES, "max_time", "interrupted") else None


def _run_minimize(objective: Function, shape: tuple[int, ...], previous: Result | None, options: _Options) -> Result:
    """By default, a small problem gets the accuracy of CVXPY's default solver if that comes quickly."""
    method, tol, max_iter, max_time, is_verbose = options
    if tol is None and math.prod(shape) <= _MAX_ACCURATE_SIZE and max_iter in (None, _MAX_TRIAL_ITERATIONS):
        trial_options = options._replace(tol=_ACCURATE_TOL, max_iter=_MAX_TRIAL_ITERATIONS)
        result = _run_minimize(objective, shape, previous, trial_options)
        if result.status in (*_CERTIFIED_STATUSES, "max_time", "interrupted"):
            return result
    if is_verbose:
        print(f"proxkit: minimizing a sum of {len(objective.terms)} terms in a variable of shape {shape}")
    fields = validate_options(
        _DEFAULT_TOL if tol is None else tol, max_time, _print_state if is_verbose else None, False, None
    )
    x0 = None if previous else np.zeros(shape)
    return minimize_with_options(objective, x0, method, max_iter, fields | {"emits_warning": False}, previous)


def _print_state(state: State) -> None:
    if state.nit % 10 ** int(math.log10(state.nit)) == 0:
        print(f"{state.nit:9d}  objective {state.fun: .8e}" + ("" if state.gap is None else f"  gap {state.gap:.1e}"))


def _solve_conic(problem: Any, is_geometric: bool, options: _Options) -> _Outcome:
    program = ConeProgram(problem, is_geometric)
    engine = Clarabel(program) if program.needs_clarabel and options.method == "auto" else None
    objective, start_time = program.build_objective(), time.perf_counter()
    result = _run_minimize(objective, program.c.shape, None, options._replace(method=engine or options.method))
    if engine:
        result = replace(result, reason="the problem has exponential, power or semidefinite cones")
    solve_seconds, status = time.perf_counter() - start_time, _convert_status(result)
    solution = (
        failure_solution(status)
        if status in settings.ERROR
        else program.invert_result(result, engine.dual if engine else None)
    )
    solution.status = status
    return _Outcome(solution, result, solve_seconds, engine.iteration_count if engine else result.nit, {})


def _convert_status(result: Result) -> str:
    if result.status in _CERTIFIED_STATUSES:
        return str(cp.OPTIMAL if result.success else result.status)
    if result.status in _LIMIT_STATUSES:
        return str(cp.USER_LIMIT)
    error = result.residual if result.gap is None else result.gap / max(abs(result.fun), 1.0)
    is_feasible = result.violation <= _INACCURATE_TOL * max(abs(result.x).max(), 1.0)
    is_near_optimal = is_feasible and error is not None and error <= _INACCURATE_TOL
    return str(cp.OPTIMAL_INACCURATE if is_near_optimal else cp.SOLVER_ERROR)


def _select_value(evaluated_value: Any, solution: Any) -> Any:
    """CVXPY evaluates the objective at the solution, which fails on the boundary of the domain of an atom.

    Examples are ``0 * log(0)``, ``sqrt(-1e-17)`` and ``matrix_frac`` of a singular matrix.
    """
    if evaluated_value is None or not np.isfinite(evaluated_value).all():
        return solution.opt_val
    is_consistent = np.allclose(evaluated_value, solution.opt_val, _VALUE_TOL, _VALUE_TOL)
    return evaluated_value if is_consistent or solution.status != cp.OPTIMAL else solution.opt_val


def _unpack_outcome(problem: Any, outcome: _Outcome, setup_seconds: float) -> None:
    solution, result = outcome.solution, outcome.result
    if solution.status in settings.ERROR:
        raise cp.SolverError(f"proxkit's {result.method} method failed. {result.message}")
    if result.status not in _CERTIFIED_STATUSES:
        warn_unconverged(f"{result.method}: {result.message}")
    solution.attr = {
        settings.SOLVE_TIME: outcome.solve_seconds,
        settings.SETUP_TIME: setup_seconds,
        settings.NUM_ITERS: outcome.iteration_count,
        settings.EXTRA_STATS: result,
    }
    problem._value = None
    with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        problem.unpack_results(solution, _IDENTITY_CHAIN, None)
    problem._status, problem._solution, problem._compilation_time = solution.status, solution, setup_seconds
    problem._value = _select_value(problem._value, solution)
    for constraint in problem.constraints:
        if constraint.id in outcome.deferred_duals:
            defer_dual_value(constraint, outcome.deferred_duals[constraint.id])
