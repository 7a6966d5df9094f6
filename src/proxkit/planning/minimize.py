"""The entry points `minimize` and `explain`."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.canonical.composite import CompositeProblem, WarmStartCache, set_initial_point
from proxkit.catalog.custom import cast_to_working_precision
from proxkit.core import validation
from proxkit.core.arrays import cast_like, cast_to_double, get_namespace, get_real_part, is_complex
from proxkit.core.device_memory import translate_memory_errors
from proxkit.core.driver import GapEvaluator, SolverOptions, run_solver
from proxkit.core.result import Result, State
from proxkit.core.types import Array
from proxkit.core.validation import EmptyDomainError
from proxkit.functions.base import Function
from proxkit.functions.decomposition import split_constant
from proxkit.functions.numerical_checks import check_adjoints
from proxkit.planning.dual.certifier import LagrangianCertifier, has_known_dual
from proxkit.planning.dual.lagrangian import build_lagrangian_form
from proxkit.planning.dual.multipliers import DualSolution
from proxkit.planning.dual.unsolvable import UnsolvabilityDetector
from proxkit.planning.duality_gap import DualityGapCertifier
from proxkit.planning.evaluation import evaluate_state
from proxkit.planning.initial_point import find_initial_point
from proxkit.planning.rules import Plan, select_solver
from proxkit.planning.switching import SwitchingRun
from proxkit.solvers.base import Solver
from proxkit.solvers.glm_solvers import Coordinate
from proxkit.solvers.interior_point import InteriorPoint
from proxkit.solvers.proximal_gradient import FISTA


@translate_memory_errors
def minimize(
    objective: Function, x0: Any = None, *, method: str | Solver = "auto", tol: float = 1e-6,
    max_iter: int | None = None, max_time: float | None = None, callback: Callable[[State], Any] | None = None,
    history: bool = False, progress: bool | None = None, warm_start: Result | None = None,
) -> Result:  # fmt: skip
    """Minimize a sum of functions. If a term is not convex, find a stationary point.

    A run that does not reach ``tol`` returns ``success=False`` and emits a ConvergenceWarning.

    Parameters
    ----------
    objective : Function
        The function to minimize. Constraints are indicator functions in the sum.
    x0 : array-like or None, default=None
        The initial point, which also gives the shape of the solution. It is first projected onto the constraints. By
        default it is zero, in the shape that the data of the objective imply, or a point at the scale of the data if
        zero is outside the domain of a term.
    method : str or Solver, default="auto"
        The name of a method, or a solver with options, such as ``FISTA(monotone=True)``. "auto" selects one from the
        structure of the objective; see `explain`.
    tol : float, default=1e-6
        The relative, scale-free tolerance. It bounds ``gap / fun`` if there is a duality gap, and else ``residual``.
    max_iter : int or None, default=None
        The iteration limit; by default that of the solver.
    max_time : float or None, default=None
        The time limit in seconds.
    callback : callable or None, default=None
        Called after each iteration with a `State`, which has ``x``, ``fun``, ``gap``, ``residual`` and ``nit``. Return
        True or raise StopIteration to stop.
    history : bool, default=False
        Keep every iterate in ``result.history``.
    progress : bool or None, default=None
        Show a progress bar. None shows one on a terminal once the solve is slow.
    warm_start : Result or None, default=None
        The result of a similar problem with a variable of the same shape. The solve starts from its ``x``, unless
        ``x0`` is given, and reuses its dual variables, step sizes and factorization where they still fit. It is not
        modified.

    Returns
    -------
    Result
        The solution ``x``, its objective ``fun``, the duality ``gap`` and the ``status``.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, minimize
    >>> result = minimize(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1())
    >>> result.x.round(2), result.status
    (array([ 2.  , -0.75]), 'converged')
    """
    options = validate_options(tol, max_time, callback, history, progress)
    return minimize_with_options(objective, x0, method, max_iter, options, warm_start)


def minimize_with_options(
    objective: Function, x0: Any, method: Any, max_iter: int | None, options: dict[str, Any], warm_start: Result | None
) -> Result:
    """`minimize` with validated fields of `SolverOptions`."""
    max_iter = None if max_iter is None else validation.validate_integer("max_iter", max_iter, min_value=0)
    x0, cache = (x0, WarmStartCache()) if warm_start is None else _validate_warm_start(objective, x0, warm_start)
    return _solve_problem(objective, x0, method, max_iter, options, cache)


def _validate_warm_start(objective: Function, x0: Any, warm_start: Any) -> tuple[Array, WarmStartCache]:
    """Return the initial point, and a copy of the cache so that the earlier result stays unchanged."""
    if not isinstance(warm_start, Result):
        raise ValueError(
            f"warm_start must be a Result of minimize, got {type(warm_start).__name__}: pass a point as x0"
        )
    shape = tuple(warm_start.x.shape)
    if x0 is None:
        x0 = validate_initial_point(objective, warm_start.x, "warm_start.x")[1]
    elif (x0_shape := tuple(validation.validate_array("x0", x0).shape)) != shape:
        raise ValueError(f"x0 has the shape {x0_shape}, but warm_start.x has the shape {shape}")
    if warm_start._solve_record is None or warm_start.status in ("infeasible", "unbounded", "diverged"):
        return x0, WarmStartCache()
    # The Hessian factor is valid only for the same loss.
    return x0, replace(warm_start._solve_record.warm_start_cache, hessian_factor=None)


def validate_options(tol: Any, max_time: Any, callback: Any, history: Any, progress: Any) -> dict[str, Any]:
    if callback is not None:
        validation.require_callable("callback", callback)
    return {
        "tol": validation.validate_number("tol", tol),
        "max_time": math.inf if max_time in (None, math.inf) else validation.validate_number("max_time", max_time),
        "callback": callback,
        "history": validation.validate_bool("history", history),
        "progress": None if progress is None else validation.validate_bool("progress", progress),
    }


def minimize_subproblem(
    objective: Function, x0: Array, tol: float, max_iter: int, cache: WarmStartCache | None = None
) -> Result:
    """Minimize without a warning, since the caller reports failures. Calls with one loss may share ``cache``."""
    options = {"tol": tol, "progress": False, "emits_warning": False, "is_resumable": False}
    return _solve_problem(objective, x0, "auto", max_iter, options, cache or WarmStartCache())


def _solve_problem(
    objective: Function, x0: Any, method: Any, max_iter: int | None, options: dict[str, Any], cache: WarmStartCache
) -> Result:
    records_iterates = bool(options.get("history")) or options.get("callback") is not None
    user_objective, (objective, x) = objective, validate_initial_point(objective, x0)
    objective, offset = split_constant(objective)  # Solvers never see it, so it cannot hide a structure or digits.
    options = options | {"offset": offset}
    if adjoint_error := next(check_adjoints(objective, x), None):  # A wrong adjoint would invalidate the gap.
        raise ValueError(adjoint_error)
    try:
        max_time = options.get("max_time", math.inf)
        problem = CompositeProblem(
            objective, x, options["tol"], max_iter, records_iterates, cache, max_time, offset, minimize_subproblem
        )
        solver = (plan := select_solver(problem, method)).solver
        if not isinstance(solver, InteriorPoint):  # That method has its own initial point.
            set_initial_point(problem, find_initial_point(problem, is_default=x0 is None))
    except EmptyDomainError as error:
        state = State(x, objective.compute_value(x), violation=math.inf, status="infeasible")
        return run_solver(iter([state]), None, SolverOptions(max_iter=0, **options), "none", str(error))
    options = options | {"returns_best_iterate": not solver.is_descent_method, "data_constant": problem.data_constant}
    options["build_record"] = functools.partial(DualSolution, user_objective, problem)
    options["success_status"] = "converged" if problem.is_convex else "stationary"
    default_max_iter = max(solver.max_iter, (plan.fallback or solver).max_iter)
    run = SwitchingRun(problem, solver, plan.fallback, _select_certifier)
    options |= {"max_iter": default_max_iter if max_iter is None else max_iter}
    solver_options = SolverOptions(select_failed_state=run.select_failed_state, **options)
    evaluate = functools.partial(evaluate_state, problem)
    result = run_solver(run.generate_iterates(), run.add_gap, solver_options, solver.name, plan.reason, evaluate)
    if run.solver is solver:
        return result
    return replace(result, method=run.solver.name, reason=f"{solver.name} made too little progress, so it switched")


@translate_memory_errors
def explain(objective: Function, x0: Any = None, method: str | Solver = "auto") -> Plan:
    """Report the method that `minimize` would select, the reason and the expected rate, without solving.

    Parameters
    ----------
    objective : Function
        The function to minimize.
    x0 : array-like or None, default=None
        The initial point. It is needed only if the selection depends on the shape of the variable, and the data of
        the objective do not imply that shape.
    method : str or Solver, default="auto"
        As in `minimize`. A method that does not apply raises a ValueError that lists those that do.

    Returns
    -------
    Plan
        The detected structure, the solver and the reason. Print it for a summary.

    Examples
    --------
    >>> from proxkit import L1, Smooth, explain
    >>> explain(Smooth(lambda x: x @ x, lambda x: 2 * x) + L1()).method
    'fista'
    """
    if x0 is None and isinstance(objective, Function) and not (objective.domain.shape or objective.traits.is_deferred):
        return select_solver(CompositeProblem(split_constant(objective)[0], np.zeros(1)), method)
    objective, x = validate_initial_point(objective, x0)
    return select_solver(CompositeProblem(split_constant(objective)[0], x), method)


def validate_initial_point(objective: Function, x0: Any, name: str = "x0") -> tuple[Function, Array]:
    if not isinstance(objective, Function):
        raise ValueError(
            f"objective must be a proxkit function; wrap a callable in Smooth(fun, grad). Got {objective!r}"
        )
    objective = objective.terms[0] if len(objective.terms) == 1 else objective  # Its form as a term of a sum.
    domain = objective.domain
    if x0 is None:
        if domain.shape is None:
            raise ValueError("x0 is needed, since no term of the objective gives the variable's shape")
        x0 = np.zeros(domain.shape)
    x = validation.validate_array(name, x0)
    if get_backend(x).is_host and not get_backend(domain.device_array).is_host:
        x = cast_like(x, cast_to_double(domain.device_array))
    x = get_real_part(x) if domain.is_real else x
    if isinstance(x, np.ndarray):  # Single precision cannot certify the default tol.
        return objective.validate_input(name, x.astype(np.complex128 if is_complex(x) else np.float64, order="C"))
    return objective.validate_input(name, get_namespace(x).asarray(cast_to_working_precision(objective, x), copy=True))


def _select_certifier(problem: CompositeProblem, solver: Solver) -> GapEvaluator | None:
    if isinstance(solver, Coordinate) and not problem.backend.is_host:  # It may continue with FISTA, which has no gap.
        get_certifier = functools.cache(lambda: _select_certifier(problem, FISTA()))
        return lambda state, is_last: (
            add_gap(state, is_last=is_last) if state.gap is None and (add_gap := get_certifier()) else state
        )
    if solver.provides_gap or not (solver.has_full_objective and problem.is_convex):
        return None
    if problem.fenchel_form is not None:
        return DualityGapCertifier(problem)
    if (form := build_lagrangian_form(problem)) is None:
        return None
    certifier = LagrangianCertifier(problem, form, solver.provides_duals) if has_known_dual(form) else None
    return UnsolvabilityDetector(problem, form, certifier)
