"""The prox of ``sum(h_i(A_i x - b_i))``, which has no formula, and its Jacobian.

A semismooth Newton augmented Lagrangian method computes the prox to nearly full precision. The Jacobian is the inverse
of its Newton matrix at the solution, in the limit of a large penalty parameter.

References
----------
Li, Sun and Toh (2018), A highly efficient semismooth Newton augmented Lagrangian method for solving Lasso problems.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from proxkit.catalog.elastic_net import L1
from proxkit.catalog.group_norms import GroupNorm
from proxkit.catalog.total_variation import TotalVariation1D, match_total_variation
from proxkit.core.arrays import move_to_host, norm
from proxkit.core.driver import SolverOptions, run_solver
from proxkit.core.result import State
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.engines.total_variation.engine import MAX_BATCHES, RestorationProblem
from proxkit.functions.base import Function, require_convex
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import ComposedTerm, decompose_terms, split_proximable_term, sum_functions
from proxkit.linops.builtin import Difference
from proxkit.torch.jacobians import LinearMap, factorize_group_jacobian, linearize_prox, make_unsupported_error

_EXACT_TOL, _IMAGE_TOL = 1e-12, 1e-7
_MAX_EXACT_IMAGE_SIZE = 1024  # By default, a larger image goes to the first-order engine.
_MAX_DENSE_SIZE = 150  # Up to this number of variables, dense algebra has less overhead.
_MAX_DENSE_BLOCK_SIZE = 5000
_MAX_OUTER_STEPS, _MAX_NEWTON_STEPS = 30, 50
# Penalty parameters, for operators of unit norm. The Jacobian's bias is about 1 / penalty, its rounding eps * penalty.
_MAX_PENALTY, _JACOBIAN_PENALTY = 1e9, 1e9
_JUMP_THRESHOLD = 0.2  # In an inexact image, the smallest jump, relative to the bound on its RMS error.


class _SplitPoint(NamedTuple):
    """For each term, an argument of ``h_i`` and ``step`` times a subgradient there."""

    points: list[Floats]
    duals: list[Floats]


class _Subproblem(NamedTuple):
    """The augmented Lagrangian for fixed multipliers."""

    v: Floats
    step: float
    penalty: float
    duals: list[Floats]


class CompositeProx:
    """The prox of ``f`` for variables of one shape."""

    def __init__(self, f: Function, x: Floats) -> None:
        require_convex(f, "the prox of a sum without a formula")
        self._f, self._image_match = f, match_total_variation(f.terms, x)
        terms = [part for term in f.terms for part in _expand_total_variation(term, x).terms]
        proximable_term, other_terms = split_proximable_term(terms, x)
        blocks = decompose_terms(sum_functions(other_terms), x)
        self._terms = [term._replace(b=move_to_host(term.b)) for term in blocks if term.operator_norm > 0]
        self._has_proximable_term = proximable_term is not None
        self._terms += [] if proximable_term is None else [ComposedTerm(proximable_term, None, 0.0)]
        for term in self._terms:
            if not term.outer_function.traits.has_prox:
                raise make_unsupported_error(term.outer_function)
        matrices = [sp.eye_array(x.size) if A is None else move_to_host(A.explicit_matrix) for _, A, _ in self._terms]
        self._is_dense = x.size <= _MAX_DENSE_SIZE or not all(map(sp.issparse, matrices))
        self._matrices = [_convert_to_dense(matrix) if self._is_dense else sp.csr_array(matrix) for matrix in matrices]
        self._weights = np.array([term.operator_norm**-2 for term in self._terms])

    def solve(self, v: Floats, step: float, tol: float | None, is_double: bool) -> tuple[Floats, LinearMap]:
        """Return the prox and its Jacobian, which is factorized only when it is applied."""
        if tol is None:
            is_small = is_double and v.size <= _MAX_EXACT_IMAGE_SIZE
            tol = _IMAGE_TOL if self._image_match and not is_small else _EXACT_TOL
        if self._image_match and tol >= 1e-10:
            x, split = self._denoise_image(v, step, tol)
        else:
            splits: list[_SplitPoint] = []
            x, split = _run_to_tolerance(self._generate_iterates(v, step, tol, splits), tol).x, splits[0]
        return x, lambda g: self._solve_newton_system(split, step, _JACOBIAN_PENALTY, g)

    def _denoise_image(self, v: Floats, step: float, tol: float) -> tuple[Floats, _SplitPoint]:
        """Differences within the error of the solution count as zero."""
        assert self._image_match is not None
        weight, is_isotropic = self._image_match
        states = RestorationProblem(v[None], step * weight, is_isotropic).generate_iterates(tol, MAX_BATCHES)
        result = _run_to_tolerance(states, tol)
        x = result.x()[0]
        threshold = _JUMP_THRESHOLD * math.sqrt(2 * result.gap / x.size) + ROUNDING_RTOL * np.abs(x).max()
        split = _SplitPoint([], [])
        for term in self._terms:
            h, differences = term.outer_function, term.apply_affine_map(x)
            split.points.append(differences * (h.compute_prox(differences, threshold / weight) != 0))
            split.duals.append(step * h.compute_subgradient(split.points[-1]))
        return x, split

    def _generate_iterates(self, v: Floats, step: float, tol: float, last_split: list[_SplitPoint]) -> Iterator[State]:
        """Yield one state per update of the multipliers, and store its split point in ``last_split``."""
        x, penalty, duals = v, 1.0, [term.apply_affine_map(v) * 0 for term in self._terms]
        for _ in range(_MAX_OUTER_STEPS):
            x, split, gradient = self._minimize_lagrangian(x, _Subproblem(v, step, penalty, duals))
            last_split[:], duals, penalty = [split], split.duals, min(10 * penalty, _MAX_PENALTY)
            triples = list(zip(self._terms, *split, strict=True))
            residual = max(norm(term.apply_affine_map(x) - z) / term.operator_norm for term, z, _ in triples)
            # The proximable term's own point satisfies its bounds, and has its zeros, exactly.
            candidate = split.points[-1] if self._has_proximable_term else x
            gaps = np.array([term.compute_fenchel_young_gap(candidate, u / step, z) for term, z, u in triples])
            gap, magnitude = step * gaps.sum(axis=0)
            gap += norm(gradient + candidate - x) ** 2 / 2
            is_feasible = residual <= tol * norm(v - x) + ROUNDING_RTOL * norm(x)
            fun = step * self._f.compute_value(candidate) + norm(candidate - v) ** 2 / 2
            rounding_error = ROUNDING_RTOL * (magnitude + ROUNDING_RTOL * norm(v) ** 2)
            yield State(candidate, fun, gap=gap if is_feasible else math.inf, rounding_error=rounding_error)

    def _evaluate_lagrangian(self, x: Floats, subproblem: _Subproblem) -> tuple[_SplitPoint, Floats]:
        """Return the updated multipliers at ``x``, and the gradient of the augmented Lagrangian."""
        v, step, _, duals = subproblem
        split, gradient = _SplitPoint([], []), x - v
        for term, penalty, dual in zip(self._terms, subproblem.penalty * self._weights, duals, strict=True):
            h, z = term.outer_function, term.apply_affine_map(x) + dual / penalty
            split.points.append(point := h.compute_prox(z, float(step / penalty)))
            split.duals.append(_remove_dual_rounding(h, point, penalty * (z - point), step))
            gradient = gradient + term.apply_adjoint(split.duals[-1], x)
        return split, gradient

    def _minimize_lagrangian(self, x: Floats, subproblem: _Subproblem) -> tuple[Floats, _SplitPoint, Floats]:
        """Newton's method, with a line search on the directional derivative, which is monotone."""
        v, step, penalty, _ = subproblem
        split, gradient = self._evaluate_lagrangian(x, subproblem)
        rounding_error = 4 * EPS * (penalty * norm(x) + norm(v))
        threshold = max(1e-3 * norm(gradient) / math.sqrt(penalty), rounding_error)
        for _ in range(_MAX_NEWTON_STEPS):
            direction = -self._solve_newton_system(split, step, penalty, gradient)
            initial_slope = np.vdot(gradient, direction)
            low, high, length = 0.0, 1.0, 1.0
            for _ in range(40):
                split, gradient = self._evaluate_lagrangian(trial := x + length * direction, subproblem)
                slope, is_solved = np.vdot(gradient, direction), norm(gradient) <= threshold
                if is_solved or (slope <= -0.01 * initial_slope and (length == 1 or slope >= 0.5 * initial_slope)):
                    break
                low, high = (low, length) if slope > 0 else (length, high)
                length = (low + high) / 2 if low else high / 4
            x = trial
            if is_solved or length * norm(direction) <= EPS * norm(x):
                break
        return x, split, gradient

    def _solve_newton_system(self, split: _SplitPoint, step: float, scale: float, rhs: Floats) -> Floats:
        """Solve with ``I + sum(penalty A' (I - P) A)``, where ``P`` is the Jacobian of the prox of a term."""
        hessian: Any = np.eye(rhs.size) if self._is_dense else sp.eye_array(rhs.size)
        penalties = scale * self._weights
        for term, A, penalty, point, dual in zip(self._terms, self._matrices, penalties, *split, strict=True):
            product = _multiply_complement(term.outer_function, point + dual / penalty, float(step / penalty), A)
            hessian = hessian + penalty * (A.T @ product)
        if self._is_dense:
            return np.linalg.solve(hessian, rhs.ravel()).reshape(rhs.shape)
        factor = splu(sp.csc_array(hessian), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
        return factor.solve(rhs.ravel()).reshape(rhs.shape)


def _run_to_tolerance(states: Iterator[State], tol: float) -> Any:
    options = SolverOptions(tol=tol, max_iter=MAX_BATCHES, progress=False, is_resumable=False)
    with contextlib.closing(states):  # type: ignore[type-var]
        return run_solver(states, None, options, "proxkit.torch", "")


def _convert_to_dense(matrix: Any) -> Floats:
    return matrix.toarray() if sp.issparse(matrix) else matrix


def _expand_total_variation(term: Function, x: Floats) -> Function:
    """Write a 1-D total variation as a composition, whose Newton matrix is sparse."""
    factor, f = split_scale_factor(term)
    return L1(factor * f.weights).compose(Difference(x.shape, axis=f.axis)) if isinstance(f, TotalVariation1D) else term


def _remove_dual_rounding(h: Function, point: Floats, dual: Floats, step: float) -> Floats:
    """The penalty parameter amplifies rounding errors, which a cheap projection onto the subdifferential removes."""
    if isinstance(split_scale_factor(h)[1], GroupNorm) or h.traits.is_separable:
        return step * h.project_onto_subdifferential(point, dual / step)
    return dual


def _multiply_complement(h: Function, z: Floats, step: float, A: Any) -> Any:
    """Return ``(I - P) A`` for the Jacobian ``P`` of the prox of ``h`` at ``z``. It is sparse if both factors are."""
    factor, unscaled = split_scale_factor(h)
    if isinstance(unscaled, GroupNorm) and factor:
        c, u, labels = factorize_group_jacobian(unscaled, z, factor * step)
        U = sp.csr_array((u, labels, np.arange(z.size + 1)))
        return A * (1 - c)[:, None] - U @ (U.T @ A)
    jacobian = linearize_prox(h, z, step)
    if h.traits.is_separable:
        return A * (1 - jacobian(np.ones_like(z))).reshape(-1, 1)
    if sp.issparse(A) and A.shape[1] > _MAX_DENSE_BLOCK_SIZE:
        raise ValueError(f"{h!r} in a sum without an exact prox allows at most {_MAX_DENSE_BLOCK_SIZE} variables")
    product = np.array([column - jacobian(column.reshape(z.shape)).ravel() for column in _convert_to_dense(A).T]).T
    return sp.csr_array(product) if sp.issparse(A) else product
