"""The interior-point method as a solver: conversion, resource limits, warm starts, and unscaling."""

import contextlib
import functools
import itertools
import math
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from proxkit.canonical.composite import CompositeProblem
from proxkit.canonical.standard_form.builder import UnsupportedTermError
from proxkit.canonical.standard_form.model import StandardModel, convert_to_standard_form
from proxkit.core import validation
from proxkit.core.arrays import is_complex
from proxkit.core.result import State
from proxkit.core.threads import limit_blas_threads
from proxkit.core.types import Floats
from proxkit.engines.interior_point import compiled_loop
from proxkit.engines.interior_point.candidates import Report
from proxkit.engines.interior_point.engine import InteriorPointRun, PreparedProblem, prepare_problem
from proxkit.engines.interior_point.warm_start import SavedSolve, prepare_nearby_problem
from proxkit.functions.feasibility import measure_feasibility
from proxkit.solvers.base import Solver

_MAX_WARM_ITERATIONS = 25
_MIN_THREADED_SECONDS, _MAX_UNTHREADED_ENTRIES = 3e-3, 5000


class Costs(NamedTuple):
    iteration_seconds: float
    first_order_seconds: float  # Of an iteration with one product and one adjoint product.


class _Conversion:
    def __init__(self, model: StandardModel, solver_state: object) -> None:
        self.model = model
        self.saved: SavedSolve | None = None  # An earlier solve of a problem with the same structure.
        if isinstance(solver_state, SavedSolve) and (prepared := prepare_nearby_problem(model.form, solver_state)):
            self.prepared, self.saved = prepared, solver_state

    @functools.cached_property
    def prepared(self) -> PreparedProblem:
        return prepare_problem(self.model.form)


# The planner and the solver share one conversion of each problem. A string is the reason why there is none.
_CONVERSIONS: weakref.WeakKeyDictionary[CompositeProblem, _Conversion | str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class InteriorPoint(Solver):
    """A primal-dual interior-point method for sums of functions of explicit real matrices.

    It takes piecewise linear-quadratic terms, second-order cone terms, and separable smooth terms. Each iteration
    factorizes one linear system without epigraph variables, and 10 to 30 iterations are typical at any conditioning.

    Parameters
    ----------
    max_memory : float, default=4e9
        The limit, in bytes, on the estimated size of the factorization. A larger problem is refused.

    Examples
    --------
    >>> from proxkit import Affine, InteriorPoint, Linear, NonNegative, minimize
    >>> objective = Linear([2.0, 1.0, 3.0]) + Affine([[1.0, 1.0, 1.0]], [4.0]) + NonNegative()
    >>> minimize(objective, method=InteriorPoint()).x.round(6)
    array([0., 4., 0.])
    """

    max_memory: float = 4e9

    name: ClassVar[str] = "interior-point"
    rate: ClassVar[str] = "linear, in 10 to 30 factorizations"
    max_iter: ClassVar[int] = 1000
    provides_gap: ClassVar[bool] = True
    has_exact_zeros: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validation.validate_number("max_memory", self.max_memory, positive=True)

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        if isinstance(conversion := _convert_problem(problem), str):
            return conversion
        if (size := conversion.prepared.plan.memory_bytes) > self.max_memory:
            return f"its factorization would take {size:.2g} bytes, with max_memory={self.max_memory:.2g}"
        return None

    def estimate_costs(self, problem: CompositeProblem) -> Costs:
        """A deterministic estimate for a supported problem, from the operation counts of its factorization."""
        conversion = _convert_problem(problem)
        assert not isinstance(conversion, str)
        form, _, plan = conversion.prepared
        entry_count = sum(len(term.rows) for term in form.terms) + sum(form.A.shape)
        matrices = [matrix for matrix in (*form.A.blocks, form.quadratic.P, form.quadratic.F) if matrix is not None]
        product_seconds = sum(m.size * (3e-10 if isinstance(m, np.ndarray) else 1e-9) for m in matrices)
        step_seconds = plan.factorization_seconds + 4 * plan.solve_seconds + 6 * product_seconds
        return Costs(5e-4 + 6e-8 * entry_count + step_seconds, 5e-5 + 3e-9 * entry_count + 2 * product_seconds)

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        conversion, iteration_seconds = _convert_problem(problem), self.estimate_costs(problem).iteration_seconds
        assert not isinstance(conversion, str)
        last_start_time = time.perf_counter() + problem.max_time - iteration_seconds
        initial, nit = State(problem.x0, problem.objective.compute_value(problem.x0)), 0
        yield initial._replace(status="max_time") if iteration_seconds > problem.max_time else initial
        reports, is_serial = _generate_reports(problem, conversion), _is_serial_faster(conversion.prepared)
        while True:
            with limit_blas_threads() if is_serial else contextlib.nullcontext():
                if (step := next(reports, None)) is None:
                    return
            run, report = step
            nit += len(report.earlier_points) + 1
            for x in report.earlier_points:
                if time.perf_counter() > last_start_time:  # The time limit must not discard the solution.
                    break
                is_read = problem.records_iterates
                yield _build_state(problem, conversion, Report(x, report.objective)) if is_read else initial
            problem.warm_start_cache.solver_state = SavedSolve(conversion.prepared, run.save_iterate())
            is_out_of_time = time.perf_counter() > last_start_time
            if report.dual_point is None and not report.status and (is_out_of_time or nit == problem.max_iter):
                report = run.search.build_final_report()._replace(status="max_time" if is_out_of_time else None)
            yield _build_state(problem, conversion, report)


def can_use_compiled_loop(problem: CompositeProblem) -> bool:
    """Whether the problem is piecewise linear-quadratic and small, so that a solve costs tens of first-order steps.

    Neither the loop nor its compilation can stop early, so a problem with a limit does not qualify.
    """
    if problem.max_time < math.inf or not _allows_compiled_iterations(problem):
        return False
    conversion = _convert_problem(problem)
    return not isinstance(conversion, str) and compiled_loop.plan_compiled_loop(conversion.model.form) is not None


def _allows_compiled_iterations(problem: CompositeProblem) -> bool:
    return problem.max_iter is None or problem.max_iter >= compiled_loop.MAX_ITERATIONS


def _is_serial_faster(prepared: PreparedProblem) -> bool:
    """Whether BLAS would start threads for products so short that waiting for the threads takes longer."""
    (form, _, plan), (row_count, column_count) = prepared, prepared.form.A.shape
    has_large_products = plan.name in ("dense", "low-rank") and plan.factorization_seconds > _MIN_THREADED_SECONDS
    is_tiny = row_count * column_count + sum(len(term.rows) for term in form.terms) < _MAX_UNTHREADED_ENTRIES
    return not (has_large_products or is_tiny)


def _generate_reports(problem: CompositeProblem, conversion: _Conversion) -> Iterator[tuple[InteriorPointRun, Report]]:
    """A warm start that has not converged after the iterations of a hard cold solve is abandoned."""
    (form, equilibration, plan), saved = conversion.prepared, conversion.saved
    data_constant = problem.data_constant * equilibration.cost
    # Either error leaves the iterates exhausted, which is reported as a stall.
    with contextlib.suppress(MemoryError, np.linalg.LinAlgError):
        run = InteriorPointRun(form, plan, problem.tol, data_constant)
        if _allows_compiled_iterations(problem):
            reports = run.generate_compiled_reports(equilibration.scales, saved.iterate if saved else None)
            yield from zip(itertools.repeat(run), reports)
        warm_reports = itertools.islice(run.generate_warm_reports(saved.iterate), _MAX_WARM_ITERATIONS) if saved else ()
        yield from zip(itertools.repeat(run), itertools.chain(warm_reports, run.generate_reports()))


def _convert_problem(problem: CompositeProblem) -> _Conversion | str:
    if not problem.backend.is_host or is_complex(problem.x0) or problem.objective.domain.has_complex_data:
        return "it needs real NumPy arrays"
    if problem not in _CONVERSIONS:
        try:
            model = convert_to_standard_form(problem.objective, problem.x0)
        except UnsupportedTermError as error:
            _CONVERSIONS[problem] = str(error)
        else:
            _CONVERSIONS[problem] = _Conversion(model, problem.warm_start_cache.solver_state)
    return _CONVERSIONS[problem]


def _build_state(problem: CompositeProblem, conversion: _Conversion, report: Report) -> State:
    scaling = conversion.prepared.equilibration
    extended_x = scaling.columns * report.x
    x, fun = extended_x[: problem.x0.size].reshape(problem.x0.shape), report.objective / scaling.cost
    state = State(x, fun, rounding_error=report.rounding_error / scaling.cost, status=report.status)
    if report.status or problem.records_iterates:
        # An auxiliary variable or a slack makes the engine's objective an upper bound.
        user_fun, violation, _ = measure_feasibility(problem.objective, x)
        state = state._replace(fun=user_fun if math.isfinite(user_fun) else fun, violation=violation)
    if report.dual_point is None:
        return state
    lower_bound, duals = report.dual_point
    gap = max(state.fun - lower_bound / scaling.cost, 0.0) if lower_bound > -math.inf else None
    return state._replace(
        gap=gap, compute_multipliers=functools.partial(_compute_multipliers, conversion, extended_x, duals)
    )


def _compute_multipliers(conversion: _Conversion, x: Floats, duals: list[Floats]) -> tuple[Floats, ...]:
    form, scaling, _ = conversion.prepared
    pairs = zip(form.terms, duals, strict=True)
    return conversion.model.compute_multipliers(
        x, [u * np.divide(scaling.rows[t.rows], scaling.cost) for t, u in pairs]
    )
