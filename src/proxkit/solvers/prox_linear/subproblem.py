"""The convex subproblem: each outer function of its linearized map, the convex terms, and ``d'Bd / 2``."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proxkit.canonical.composite import CompositeProblem, WarmStartCache
from proxkit.canonical.standard_form.affine_map import AffineMap
from proxkit.canonical.standard_form.builder import Solution, UnsupportedTermError
from proxkit.canonical.standard_form.conversions import add_function
from proxkit.canonical.standard_form.dense import DenseForm, DenseFormBuilder
from proxkit.catalog.elastic_net import SquaredL2
from proxkit.catalog.quadratic import LeastSquares
from proxkit.core.types import Floats
from proxkit.engines.dense_pieces import solve_dense_pieces
from proxkit.functions.base import Function
from proxkit.functions.decomposition import ComposedTerm, sum_functions
from proxkit.solvers.prox_linear.composite import MAX_DENSE_VARIABLES, Linearization

_MAX_CONVEX_ITERATIONS = 5000


class Metric(NamedTuple):
    """A step of ``lengths[j]`` in variable ``j`` changes the objective by about ``objective_scale``."""

    lengths: Floats
    objective_scale: float
    hessian: Floats  # B in those units: a matrix, or the diagonal for a large problem.

    def apply_hessian(self, d: Floats) -> Floats:
        scaled = d / self.lengths
        product = self.hessian @ scaled if self.hessian.ndim == 2 else self.hessian * scaled
        return product * (self.objective_scale / self.lengths)


class Step(NamedTuple):
    x: Floats
    multipliers: list[Floats]  # A subgradient of each outer function.
    gap: float  # Bounds the error in the subproblem's objective.


class SubproblemSolver:
    """Uses the compiled dense engine for piecewise linear-quadratic terms, and otherwise the planner."""

    def __init__(self, problem: CompositeProblem, convex_terms: list[Function]) -> None:
        self._problem, self._convex_terms, self._cache = problem, convex_terms, WarmStartCache()
        self._is_dense, self._duals = problem.x0.size <= MAX_DENSE_VARIABLES, np.zeros(0)

    def solve(self, x: Floats, outers: list[Function], maps: Sequence[Linearization], metric: Metric) -> Step:
        if self._is_dense and all(isinstance(linear.J, np.ndarray) for linear in maps):
            with contextlib.suppress(UnsupportedTermError):
                return self._solve_dense(x, outers, maps, metric)
        self._is_dense = False
        return self._solve_general(x, outers, maps, metric)

    def _solve_dense(self, x: Floats, outers: list[Function], maps: Sequence[Linearization], metric: Metric) -> Step:
        builder, parts = DenseFormBuilder(x.size), []
        for h, (z, J) in zip(outers, maps, strict=True):
            add_function(h, AffineMap(J * metric.lengths, -z.ravel(), z.shape, lambda y: y), 1.0, builder)
            parts.append(builder.multiplier_parts)
            builder.multiplier_parts = []
        for term in self._convex_terms:
            add_function(term, AffineMap(np.diag(metric.lengths), -x.ravel(), x.shape), 1.0, builder)
        form = builder.build_dense_form()
        d, gap = self._run_engine(form, metric)
        solution, point = Solution(d, builder.split_duals(self._duals)), x.ravel() + metric.lengths * d[: x.size]
        if self._convex_terms:
            _snap_to_breakpoints(point, x.ravel(), form, d, self._duals, metric.lengths)
        multipliers = [
            sum((part(solution) for part in term_parts), np.zeros(z.size)).reshape(z.shape)
            for term_parts, (z, _) in zip(parts, maps, strict=True)
        ]
        return Step(point.reshape(x.shape), multipliers, gap)

    def _run_engine(self, form: DenseForm, metric: Metric) -> tuple[Floats, float]:
        """Return the solution and its primal-dual error, and keep the multipliers."""
        (A, q, pieces), scale, n = form, metric.objective_scale, len(metric.lengths)
        norms = np.sqrt(np.einsum("ij,ij->i", A, A))
        norms[norms == 0] = scale
        factors, H, d = norms / scale, np.zeros((len(q), len(q))), np.zeros(len(q))
        H[:n, :n], A, q = metric.hessian, np.ascontiguousarray(A / norms[:, None]), q / scale
        pieces = pieces * np.array([1 / norms, factors, factors, 1 / (norms * factors)])
        u = self._duals * factors if len(self._duals) == len(norms) else np.zeros(len(norms))
        solve_dense_pieces(A, H, q, pieces, d, u)
        self._duals = u / factors
        # The Fenchel-Young gaps of the terms, and the effect of the dual residual over a unit step.
        z, (_, lower, upper, curvatures) = A @ d - pieces[0], pieces
        best = np.minimum(np.maximum(np.where(z == 0, u, z / curvatures), lower), upper)
        best = np.where(np.isinf(best), 2 * u, best)
        gap = float((best - u) @ (z - curvatures * (best + u) / 2))
        dual_error = float(np.abs(H @ d + q + u @ A).max())
        return d, scale * (abs(gap) + dual_error**2)

    def _solve_general(self, x: Floats, outers: list[Function], maps: Sequence[Linearization], metric: Metric) -> Step:
        assert self._problem.solve_convex is not None
        groups = [
            [h.compose(linear.J, (linear.apply_forward(x.ravel()) - linear.z).ravel(), False, linear.z.shape)
             for h in outer.terms]
            for outer, linear in zip(outers, maps, strict=True)
        ]  # fmt: skip
        units = metric.objective_scale**0.5 / metric.lengths
        if metric.hessian.ndim == 2:
            factor = np.linalg.cholesky(metric.hessian).T * units
            proximal_term: Function = LeastSquares(factor, factor @ x.ravel())
        else:
            proximal_term = SquaredL2((metric.hessian * units**2 / 2).reshape(x.shape)).shift(x)
        objective = sum_functions([*(term for group in groups for term in group), *self._convex_terms, proximal_term])
        self._cache.hessian_factor, tol = None, max(1e-4 * self._problem.tol, 1e-13)
        result = self._problem.solve_convex(objective, x, tol, _MAX_CONVEX_ITERATIONS, self._cache)
        multipliers = [np.zeros(z.shape) for z, _ in maps]
        if result.status in ("infeasible", "unbounded", "diverged"):
            return Step(x, multipliers, math.inf)
        for y, outer, group in zip(multipliers, outers, groups, strict=True):
            for h, term in zip(outer.terms, group, strict=True):
                block = ComposedTerm(*h.convert_to_composition(y))
                y += np.reshape(block.apply_adjoint(result.multiplier(term), y), y.shape)
        estimate = tol * abs(result.fun) if result.success else math.inf
        return Step(result.x, multipliers, estimate if result.gap is None else result.gap)


def _snap_to_breakpoints(point: Floats, x: Floats, form: DenseForm, d: Floats, u: Floats, lengths: Floats) -> None:
    """Put each variable that is at a bound or at the zero of an L1 term exactly there."""
    A, _, (offsets, lower, upper, curvatures) = form
    for i in np.flatnonzero((lower < u) & (u < upper) & (curvatures == 0) & (np.count_nonzero(A, axis=1) == 1)):
        if (j := np.abs(A[i]).argmax()) < len(x) and abs(d[j] - offsets[i] / A[i, j]) < 1e-9:
            point[j] = x[j] + offsets[i] * (lengths[j] / A[i, j])
