"""A proximal Newton method for penalties whose prox zeroes entries and clusters their magnitudes, such as sorted L1.

Each step minimizes a quadratic model plus the penalty and a proximal term, by a semismooth Newton method on the dual.
The prox is piecewise linear, and the clusters give its generalized Jacobian.

References
----------
Li, Sun and Toh (2018), A highly efficient semismooth Newton augmented Lagrangian method for solving Lasso problems.
Luo, Sun, Toh and Xiu (2019), Solving the OSCAR and SLOPE models using a semismooth Newton-based augmented Lagrangian
method.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from proxkit.canonical.composite import CompositeProblem, SmoothProxSplit
from proxkit.canonical.loss_hessian import MAX_FACTOR_RANK, LossHessian, canonicalize_loss_hessian
from proxkit.core.result import State
from proxkit.core.threads import limit_blas_threads
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.linalg.shifted_cholesky import compute_shifted_cholesky
from proxkit.solvers.base import Solver
from proxkit.solvers.forward_backward import SmoothEvaluation
from proxkit.solvers.proximal_gradient import FISTA, continue_with_fista
from proxkit.solvers.stationarity import StationarityResidual

_MAX_NEWTON_STEPS, _MAX_DUAL_STEPS = 100, 30
_MAX_RELATIVE_STEP = 1e14  # The prox step size times the largest curvature. Beyond it, the prox has no correct digits.


@dataclass(frozen=True)
class Newton(Solver):
    """Semismooth Newton method for one smooth loss of a matrix, with a sorted, fused, monotone or maximum penalty.

    `FISTA` runs first, for about the cost of the Newton steps. The number of those hardly depends on the correlations
    between the columns. `minimize` prefers `Clustered` where that applies.

    Examples
    --------
    >>> from proxkit import LeastSquares, Newton, SortedL1, minimize
    >>> objective = LeastSquares([[1, 0], [0, 1]], [4, -3.5]) + SortedL1([2, 1])
    >>> minimize(objective, method=Newton()).x.round(2)
    array([ 2.25, -2.25])
    """

    name: ClassVar[str] = "newton"
    rate: ClassVar[str] = "that of FISTA at first, then superlinear, with tens of small factorizations"
    has_exact_zeros: ClassVar[bool] = True

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        split = problem.smooth_prox_split
        if split and split.proximable_term.has_clustering_prox and canonicalize_loss_hessian(problem):
            return None
        return (
            f"it needs one smooth loss of a real matrix with at most {MAX_FACTOR_RANK} rows or columns, "
            "and a sorted, fused, monotone or maximum penalty"
        )

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        hessian = canonicalize_loss_hessian(problem)
        assert hessian is not None
        if problem.warm_start_cache.hessian_factor is not None:  # The previous point of the path needed Newton steps.
            yield (state := State(problem.x0, problem.objective.compute_value(problem.x0)))
        else:
            n, p = hessian.matrix.shape
            newton_cost = 25 + min(min(n, p) * n * p // (max(hessian.matrix.size, 1) * (12 if n > p else 2)), 1000)
            fista_iterations = newton_cost // (3 if problem.x0.any() else 1)
            for state in itertools.islice(FISTA().generate_iterates(problem), 1 + fista_iterations):
                yield state
        for state in _generate_newton_iterates(problem, hessian, state.x):  # noqa: B020
            yield state
        yield from continue_with_fista(problem, state.x)


def _generate_newton_iterates(problem: CompositeProblem, hessian: LossHessian, x0: Floats) -> Iterator[State]:
    """Take proximal Newton steps until the objective stops decreasing."""
    split, cache = problem.smooth_prox_split, problem.warm_start_cache
    assert split is not None
    (smooth, penalty), stationarity = split, StationarityResidual(problem, is_entrywise=False)
    point = SmoothEvaluation.evaluate_function(smooth, x0)
    fun, factor, relative_step, decrease = point.value + penalty.compute_value(x0), cache.hessian_factor, 30.0, np.inf
    for k in range(1, _MAX_NEWTON_STEPS):
        with limit_blas_threads():
            if factor is None:
                factor = cache.hessian_factor = _compute_hessian_factor(hessian, point.x)
            model, previous_decrease = _QuadraticModel(factor, penalty), decrease
            solution, subgradient, dual_steps = model.solve_subproblem(point, relative_step / model.max_curvature)
        point, fun, length, decrease = _search_line(split, point, fun, solution)
        is_stalled = relative_step < 1e-3 or (decrease <= 0 and relative_step == _MAX_RELATIVE_STEP)
        is_last = is_stalled or k + 1 == _MAX_NEWTON_STEPS
        # A duality gap costs several steps, so most iterates are not reported.
        if problem.records_iterates or is_last or decrease <= 0.01 * problem.tol * abs(fun) or k % 8 == 0:
            residual = None
            if problem.records_iterates or problem.fenchel_form is None or k >= 16:  # Otherwise the gap decides.
                subgradient = subgradient if point.x is solution else penalty.compute_subgradient(point.x)
                error_bound = EPS * abs(point.x) * model.max_curvature / relative_step
                residual = stationarity.compute_residual(point.x, fun, point.gradient, subgradient, error_bound)
            yield State(point.x, fun, residual, should_compute_gap=True)
        if is_last:
            return
        growth = 0.1 if length < 0.5 else 30 if dual_steps < 6 else 3 if dual_steps < 15 else 0.5
        relative_step = min(relative_step * growth, _MAX_RELATIVE_STEP)
        if not smooth.traits.is_quadratic and (length < 1 or decrease > min(0.05 * previous_decrease, 0.01 * abs(fun))):
            factor = None  # The Hessian is stale.


def _search_line(
    split: SmoothProxSplit, start: SmoothEvaluation, fun: float, end: Floats
) -> tuple[SmoothEvaluation, float, float, float]:
    """Armijo search. Return the new point (else ``start``), its objective, and the last trial's length and decrease."""
    (smooth, penalty), x = split, start.x
    predicted_decrease = max(float(start.gradient @ (x - end)) + fun - start.value - penalty.compute_value(end), 0.0)
    for length in 0.5 ** np.arange(20):
        trial = SmoothEvaluation.evaluate_function(smooth, end if length == 1 else x + length * (end - x))
        trial_fun = trial.value + penalty.compute_value(trial.x)
        if (decrease := fun - trial_fun) >= 1e-3 * length * predicted_decrease - ROUNDING_RTOL * abs(fun):
            return trial, trial_fun, length, decrease
    return start, fun, length, decrease


def _compute_hessian_factor(hessian: LossHessian, x: Floats) -> Floats:
    """Return ``R`` with one row per variable and few columns, such that ``R R'`` is the Hessian at ``x``."""
    A, curvatures = hessian.matrix, hessian.compute_row_curvatures(x)
    sqrt_weights = np.sqrt(curvatures.ravel() + 1e-6 * (curvatures.mean() or 1.0))
    weighted = sp.diags_array(sqrt_weights) @ A if sp.issparse(A) else sqrt_weights[:, None] * A
    is_tall = A.shape[0] > A.shape[1]
    matrix: Array = weighted.T @ weighted if is_tall else weighted.T
    matrix = matrix.toarray() if sp.issparse(matrix) else np.ascontiguousarray(matrix)
    return np.sqrt(matrix.diagonal())[:, None] * compute_shifted_cholesky(matrix).lower if is_tall else matrix


class _QuadraticModel:
    """``gradient'd + |R'd|^2 / 2 + |d|^2 / (2 step) + penalty(x + d)``, whose dual variable is ``u = R'd``."""

    def __init__(self, hessian_factor: Floats, penalty: Function) -> None:
        self._hessian_factor, self._penalty = hessian_factor, penalty
        self.max_curvature = float(np.einsum("ij,ij->i", hessian_factor, hessian_factor).max()) or 1.0

    def solve_subproblem(self, center: SmoothEvaluation, step: float) -> tuple[Floats, Floats, int]:
        """Return an inexact minimizer ``x + d``, a subgradient of the penalty there, and the number of dual steps."""
        R, prox, (x, _, gradient) = self._hessian_factor, self._penalty.compute_prox, center
        basis = _build_cluster_basis(x)  # The initial dual point keeps the clusters of x.
        reduced_gradient = basis @ (gradient + self._penalty.compute_subgradient(x))
        u = self._solve_newton_system(basis, step, -step * ((basis @ R).T @ reduced_gradient))
        z = prox(v := x - step * (gradient + R @ u), step)
        for step_count in range(_MAX_DUAL_STEPS):  # noqa: B007
            dual_gradient = u - (z - x) @ R
            if dual_gradient @ dual_gradient <= 0.1 * float((z - x) @ (z - x)) / step + 0.05 * u @ u:
                break
            du = self._solve_newton_system(_build_cluster_basis(z), step, -dual_gradient)
            R_du, length, initial_slope = R @ du, 1.0, float(du @ dual_gradient)
            for _ in range(12):  # Secant search: the dual is convex, so its directional derivative is monotone.
                z = prox(v - length * step * R_du, step)
                slope = float(du @ u + length * du @ du - R_du @ (z - x))
                if slope <= -0.1 * initial_slope:
                    break
                length *= max(initial_slope / (initial_slope - slope), 0.2)
            u, v = u + length * du, v - length * step * R_du
        return z, (v - z) / step, step_count

    def _solve_newton_system(self, basis: sp.csr_array, step: float, rhs: Floats) -> Floats:
        """Return ``(I + step M'M)^-1 rhs`` with ``M = basis @ R``, by the Woodbury identity if ``M`` is wide."""
        M = basis @ self._hessian_factor
        is_wide = len(M) < M.shape[1]
        gram = M @ M.T if is_wide else M.T @ M
        gram.flat[:: len(gram) + 1] += 1 / step
        if not is_wide:
            return compute_shifted_cholesky(gram).solve_system(rhs / step)
        return rhs - compute_shifted_cholesky(gram).solve_system(M @ rhs) @ M if len(M) else rhs


def _build_cluster_basis(x: Floats) -> sp.csr_array:
    """Return one orthonormal row per cluster of equal non-zero magnitudes; ``B'B`` is the prox's Jacobian."""
    support = np.flatnonzero(x)
    support = support[np.argsort(np.abs(x[support]))]
    indptr = np.flatnonzero(np.diff(np.abs(x[support]), prepend=0.0, append=np.inf))
    sizes = np.diff(indptr)
    return sp.csr_array((np.sign(x[support]) / np.repeat(sizes, sizes) ** 0.5, support, indptr), (len(sizes), len(x)))
