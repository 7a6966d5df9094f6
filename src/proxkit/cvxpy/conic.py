"""CVXPY's full conic reduction, for problems that the translator refuses or that the splitting methods fail on.

The cone program is ``x'Px / 2 + c'x`` subject to ``b - A x`` in a product of cones. If one is exponential, power or
semidefinite, Clarabel proposes a primal-dual pair. Its own status is never trusted: the pair is projected and measured
here, and `minimize` certifies the point.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.elastic_net import Box
from proxkit.catalog.product_cones import ExponentialCones, PowerCones, SecondOrderCones, SemidefiniteTriangle
from proxkit.catalog.quadratic import Linear, Quadratic
from proxkit.core.result import Result, State, Status
from proxkit.core.types import Floats
from proxkit.functions.base import Function
from proxkit.functions.decomposition import sum_functions
from proxkit.solvers.base import Solver

_CERTIFICATE_TOL = 1e-6  # Of the relative residual of a ray that proves infeasibility or unboundedness.
_MIN_OBJECTIVE_FRACTION = 1e-3  # Of |c| |x|: the least scale of an objective whose optimum is near zero.
_MIN_CURVATURE_FRACTION = 1e-5  # Of |P| |x|^2, for the same purpose.
_LIMIT_STATUSES: dict[str, Status] = {"MaxTime": "max_time", "MaxIterations": "max_iter"}
_CLARABEL_STATUSES = {"infeasible": "PrimalInfeasible", "unbounded": "DualInfeasible"}


class ConeProgram:
    def __init__(self, problem: Any, is_geometric: bool) -> None:
        self._problem = problem
        self._data, self._chain, self._inverse_data = _compile_problem(problem, is_geometric)
        data, dims = self._data, self._data["dims"]
        self.A, self.b, self.c = sp.csr_array(data["A"]), data["b"], data["c"]
        self.P = sp.csr_array(data["P"] if "P" in data else (len(self.c), len(self.c)))
        self.needs_clarabel = bool(dims.psd or dims.exp or dims.p3d or dims.pnd)
        self.cones = list(_generate_cones(dims))
        self.constraints = [cone.compose(-self.A[rows], -self.b[rows]) for cone, rows in self.cones]

    def build_objective(self) -> Function:
        return sum_functions([Quadratic(self.P, self.c) if self.P.nnz else Linear(self.c), *self.constraints])

    def project(self, slack: Floats) -> Floats:
        return np.concatenate([slack[:0], *(cone.compute_prox(slack[rows], 1.0) for cone, rows in self.cones)])

    def run_clarabel(self, options: dict[str, float]) -> Any:
        return self._chain.solve_via_data(self._problem, self._data, warm_start=False, solver_opts=options)

    def invert_result(self, result: Result, dual: Floats | None) -> Any:
        """Return the `Solution` of the original problem."""
        if dual is None and result.status not in _CLARABEL_STATUSES:
            dual = -np.concatenate([self.b[:0], *map(result.multiplier, self.constraints)])
        status = _CLARABEL_STATUSES.get(result.status, "Solved")
        raw = SimpleNamespace(status=status, x=result.x, z=dual, obj_val=result.fun, solve_time=0.0, iterations=0)
        return self._chain.invert(raw, self._inverse_data)


def _compile_problem(problem: Any, is_geometric: bool) -> Any:
    """CVXPY evaluates some atoms at the current values of the variables, and fails if they are outside the domain."""
    ignore_dpp = not problem.is_dpp("dgp" if is_geometric else "dcp")
    get_data = functools.partial(problem.get_problem_data, cp.CLARABEL, is_geometric, ignore_dpp=ignore_dpp)
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):
        return get_data(solver_opts={})
    with contextlib.ExitStack() as stack:
        for variable in problem.variables():
            stack.callback(setattr, variable, "_value", variable._value)
            variable._value = None
        return get_data(solver_opts={})


def _generate_cones(dims: Any) -> Iterator[tuple[Function, slice]]:
    """Yield each cone with its rows, in Clarabel's order."""
    sizes: list[tuple[Function, int]] = []
    if dims.zero + dims.nonneg:
        sizes.append((Box(0.0, np.repeat([0.0, math.inf], [dims.zero, dims.nonneg])), dims.zero + dims.nonneg))
    if dims.soc:
        sizes.append((SecondOrderCones(np.array(dims.soc)), sum(dims.soc)))
    sizes += [(SemidefiniteTriangle(side), side * (side + 1) // 2) for side in dims.psd]
    if dims.exp:
        sizes.append((ExponentialCones(), 3 * dims.exp))
    if dims.p3d:
        sizes.append((PowerCones(np.column_stack([dims.p3d, 1 - np.array(dims.p3d)])), 3 * len(dims.p3d)))
    sizes += [(PowerCones(np.array([exponents])), len(exponents) + 1) for exponents in dims.pnd]
    start = 0
    for cone, size in sizes:
        yield cone, slice(start, start + size)
        start += size


class Clarabel(Solver):
    """Yields Clarabel's solution of one `ConeProgram` at tightening tolerances. ``dual`` belongs to the last one."""

    name: ClassVar[str] = "clarabel"
    rate: ClassVar[str] = "linear, in 10 to 50 factorizations"
    provides_gap: ClassVar[bool] = True

    def __init__(self, program: ConeProgram) -> None:
        self._program, self.iteration_count = program, 0
        self.dual = np.zeros(len(program.b))

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        return None

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        program, limits = self._program, {"time_limit": problem.max_time, "max_iter": problem.max_iter or 200}
        yield State(problem.x0, problem.objective.compute_value(problem.x0))
        for tol in (min(1e-2 * problem.tol, 1e-8), min(1e-5 * problem.tol, 1e-11)):
            solution = program.run_clarabel(limits | dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tol))
            x, z, status = np.array(solution.x), np.array(solution.z), str(solution.status)
            self.dual, self.iteration_count = z + program.project(-z), self.iteration_count + solution.iterations
            state = State(x, problem.objective.compute_value(x))
            if "PrimalInfeasible" in status:
                yield state._replace(status="infeasible" if self._is_infeasible() else None)
            elif "DualInfeasible" in status:
                yield state._replace(status="unbounded" if self._is_unbounded(x) else None)
            else:
                self.dual *= bool(program.c.any() or program.P.nnz)  # Zero is the exact dual of a feasibility problem.
                if self._accept_origin(problem.tol):
                    state = State(x := np.zeros_like(x), 0.0)
                yield state._replace(residual=self._measure_residual(x, state.fun), status=_LIMIT_STATUSES.get(status))

    def _accept_origin(self, tol: float) -> bool:
        """Return whether the origin is optimal, and set its dual. Near it, no relative residual becomes small."""
        program = self._program
        if not program.c.any() and np.array_equal(program.project(program.b), program.b):
            self.dual = np.zeros_like(self.dual)
            return True
        return not program.b.any() and self._measure_residual(np.zeros_like(program.c), 0.0) <= tol

    def _measure_residual(self, x: Floats, fun: float) -> float:
        """The larger of the relative dual residual and the relative distance from ``fun`` to the dual objective."""
        program, curvature = self._program, self._program.P @ x
        gradient_scale = _get_max_magnitude(abs(curvature) + abs(program.c) + abs(program.A).T @ abs(self.dual))
        dual_residual = _get_max_magnitude(curvature + program.c + program.A.T @ self.dual)
        objective_difference = abs(x @ curvature + program.c @ x + program.b @ self.dual)
        scale = max(abs(fun), _MIN_OBJECTIVE_FRACTION * _get_max_magnitude(program.c) * _get_max_magnitude(x))
        # With a quadratic objective and inactive constraints, the gradient and the objective may both be zero.
        min_gradient_scale = _MIN_CURVATURE_FRACTION * _get_max_magnitude(program.P.data) * _get_max_magnitude(x)
        gradient_scale = max(gradient_scale, min_gradient_scale)
        scale = max(scale, min_gradient_scale * _get_max_magnitude(x))
        return float(max(dual_residual / (gradient_scale or 1.0), objective_difference / (scale or 1.0)))

    def _is_infeasible(self) -> bool:
        A, b = self._program.A, self._program.b
        residual = _get_max_magnitude(A.T @ self.dual) / (_get_max_magnitude(A.data) or 1.0)
        return bool(residual * _get_max_magnitude(b) < -_CERTIFICATE_TOL * (b @ self.dual))

    def _is_unbounded(self, ray: Floats) -> bool:
        program, slack = self._program, -(self._program.A @ ray)
        residuals = (slack - program.project(slack), program.A), (program.P @ ray, program.P)
        residual = max(_get_max_magnitude(r) / (_get_max_magnitude(matrix.data) or 1.0) for r, matrix in residuals)
        return bool(residual * _get_max_magnitude(program.c) < -_CERTIFICATE_TOL * (program.c @ ray))


def _get_max_magnitude(values: Floats) -> float:
    return float(abs(values).max(initial=0.0))
