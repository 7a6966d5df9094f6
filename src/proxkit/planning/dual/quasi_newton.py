"""Minimization of an `AugmentedLagrangian` by preconditioned L-BFGS.

The line search uses derivatives alone, since the decrease is usually below the rounding error of the value. The
preconditioner is the diagonal of the generalized Hessian. Once the iterations have cost as much as a factorization of
that Hessian, the factorization replaces it, and the method becomes a semismooth Newton method.

References
----------
Nocedal (1980), Updating quasi-Newton matrices with limited storage.
Li, Sun and Toh (2018), A highly efficient semismooth Newton augmented Lagrangian method for solving Lasso problems.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.core import arrays
from proxkit.core.types import Array
from proxkit.linalg.conjugate_gradient import LinearMap
from proxkit.linalg.kkt.base import KKTScaling, KKTSolver, KKTStructure
from proxkit.linalg.kkt.selection import KKTPlan, plan_kkt_solver
from proxkit.planning.dual.lagrangian import AugmentedLagrangian, LagrangianPoint

_HISTORY_LENGTH = 6
_MAX_LINE_SEARCH_STEPS = 30
_MIN_DIAGONAL_ITERATIONS = 15  # A factorization is not considered at once, since planning one has a cost too.
_MAX_FACTORIZATION_BYTES, _MAX_CONVERTED_ENTRIES = 2.0**29, 2.0**22


class LagrangianMinimizer:
    """Keeps the factorization's analysis between calls with different dual variables and penalty parameters."""

    def __init__(self, lagrangian: AugmentedLagrangian) -> None:
        self.lagrangian, self._iteration_count = lagrangian, 0
        operators = [A for _, A, _ in lagrangian.blocks if A is not None]
        entry_count = sum(30 * sum(A.shape) if A.matrix is None else _count_entries(A.matrix) for A in operators)
        vector_size = math.prod(lagrangian.x0.shape) * len(lagrangian.blocks) + sum(A.shape[0] for A in operators)
        # From operation counts, so that results are reproducible.
        self.iteration_seconds = 4e-5 * (2 + len(lagrangian.blocks)) + 1e-9 * entry_count + 1e-8 * vector_size
        sparse_count = sum(A.matrix.nnz for A in operators if sp.issparse(A.matrix))
        self._planning_seconds = 5e-5 * math.prod(lagrangian.x0.shape) + 1e-6 * sparse_count

    def generate_points(self, point: LagrangianPoint, offset: Array = 0.0) -> Iterator[LagrangianPoint]:
        """Yield ``point`` and iterates whose residual tends to ``-offset``, until the line search fails."""
        history: collections.deque[tuple[Array, Array, float]] = collections.deque(maxlen=_HISTORY_LENGTH)
        next_update = 0.0
        for k in itertools.count():
            yield point
            self._iteration_count += 1
            if k >= next_update or self._iteration_count == self._first_factorization_iteration:
                precondition, lifetime = self._build_preconditioner(point)
                next_update = k + lifetime
                history.clear()
            direction = -_apply_inverse_hessian(history, precondition, point.residual + offset)
            offset_slope = 0.0 if isinstance(offset, float) else arrays.compute_inner(offset, direction)
            if (result := self._search_line(point, direction, offset_slope)) is None:
                return
            step, change = result[0] * direction, result[1].residual - point.residual
            if (curvature := arrays.compute_inner(step, change)) > 0:
                history.append((step, change, curvature))
            point = result[1]

    def _search_line(
        self, point: LagrangianPoint, direction: Array, offset_slope: float
    ) -> tuple[float, LagrangianPoint] | None:
        """Find a step at which the directional derivative is small, by safeguarded secant steps."""
        lagrangian, initial_slope = self.lagrangian, arrays.compute_inner(point.residual, direction) + offset_slope
        if not initial_slope < 0:
            return None
        images, step = lagrangian.apply_forward(direction), 1.0
        low, low_slope, high, high_slope = 0.0, initial_slope, math.inf, math.inf
        for k in range(_MAX_LINE_SEARCH_STEPS):
            trial = lagrangian.evaluate_point(
                [v + (dv if step == 1 else step * dv) for v, dv in zip(point.arguments, images, strict=True)]
            )
            slope = arrays.compute_inner(trial.residual, direction) + offset_slope
            if 0.7 * initial_slope <= slope <= -0.5 * initial_slope:
                return step, trial
            if slope < 0:
                low, low_slope = step, slope
            else:
                high, high_slope = step, slope if slope > 0 else math.inf  # NaN is outside the domain.
            if high == math.inf:
                step *= min(initial_slope / min(initial_slope - slope, 1e-3 * initial_slope), 30.0)
            elif k % 2 and low:
                step = (low * high) ** 0.5
            else:
                step = low + (high - low) * min(max(low_slope / (low_slope - high_slope), 0.01), 0.9)
        return None

    @property
    def _first_factorization_iteration(self) -> float:
        min_count = max(_MIN_DIAGONAL_ITERATIONS, int(self._planning_seconds / self.iteration_seconds))
        if self._iteration_count < min_count or self._plan is None:
            return math.inf
        return min_count + int(3 * self._plan.factorization_seconds / self.iteration_seconds)

    @functools.cached_property
    def _plan(self) -> KKTPlan | None:
        x, operators = self.lagrangian.x0, [A for _, A, _ in self.lagrangian.blocks if A is not None]
        if not get_backend(x).is_host or arrays.is_complex(x) or any(A.is_complex for A in operators):
            return None
        matrices: list[Array] = [A.convert_to_matrix(_MAX_CONVERTED_ENTRIES) for A in operators]
        if not matrices or any(M is None for M in matrices):
            return None
        blocks = tuple(sp.csr_array(M) if sp.issparse(M) else np.ascontiguousarray(M) for M in matrices)
        plan = plan_kkt_solver(KKTStructure(x.size, None, blocks, sp.csr_array((0, sum(M.shape[0] for M in blocks)))))
        return plan if plan.memory_bytes <= _MAX_FACTORIZATION_BYTES else None

    @functools.cached_property
    def _kkt_solver(self) -> KKTSolver:
        assert self._plan is not None
        return self._plan.build()

    def _build_preconditioner(self, point: LagrangianPoint) -> tuple[LinearMap, float]:
        """Return an approximate inverse of the Hessian, and the number of iterations for which to keep it."""
        lagrangian = self.lagrangian
        ratios = [self._estimate_curvature_ratios(point, index) for index in range(len(lagrangian.blocks))]
        if self._iteration_count >= self._first_factorization_iteration and self._plan is not None:
            try:
                return self._factorize_hessian(ratios), 2 + self._plan.factorization_seconds / self.iteration_seconds
            except np.linalg.LinAlgError:
                pass
        diagonal = 1e-9 * lagrangian.diagonal
        for (h, _, _), ratio, columns in zip(lagrangian.blocks, ratios, lagrangian.column_weights, strict=True):
            mean = ratio if isinstance(ratio, float) else arrays.sum_entries(ratio) / math.prod(ratio.shape)
            diagonal = diagonal + (mean if h.traits.is_smooth else max(mean, 0.2)) * columns
        inverse = arrays.divide_or_zero(1 / lagrangian.rho, diagonal)
        return inverse.__mul__, math.inf

    def _estimate_curvature_ratios(self, point: LagrangianPoint, index: int) -> Array:
        """The derivative of ``y`` in ``v`` over ``sigma``: per entry for a separable function, and else its mean."""
        lagrangian, v = self.lagrangian, point.arguments[index]
        sigma = lagrangian.rho * lagrangian.row_weights[index] / lagrangian.step_fractions[index]
        is_separable = lagrangian.blocks[index].outer_function.traits.is_separable
        magnitude = arrays.norm(v) / math.prod(v.shape) ** 0.5 or 1.0
        probe = 1e-9 * (abs(v) + 1e-3 * magnitude if is_separable else magnitude * arrays.sample_normal_like(v, 0))
        change = lagrangian.evaluate_block(index, v + probe)[1] - point.duals[index]
        if is_separable:
            return abs(change) / (sigma * probe)
        return abs(arrays.compute_inner(probe + v * 0, change)) / (sigma * arrays.compute_inner(probe, probe))

    def _factorize_hessian(self, ratios: list[Array]) -> LinearMap:
        lagrangian, x = self.lagrangian, self.lagrangian.x0
        diagonal, row_weights = 1e-12 * lagrangian.diagonal + np.finfo(float).tiny, []
        for (h, A, _), ratio, weights in zip(lagrangian.blocks, ratios, lagrangian.row_weights, strict=True):
            weights = weights * np.maximum(ratio, 1e-12 if h.traits.is_smooth else 1e-7)
            if A is None:
                diagonal = diagonal + weights
            else:
                row_weights.append(np.broadcast_to(weights, A.dimsd).ravel())
        rows, solver = np.concatenate(row_weights), self._kkt_solver
        solver.update_scaling(KKTScaling(diagonal.ravel(), rows, np.zeros(0), np.zeros(0)))
        return lambda r: solver.solve_system(r.ravel() / lagrangian.rho, np.zeros(len(rows)))[0].reshape(x.shape)


def _count_entries(matrix: Array) -> int:
    return int(4 * matrix.nnz if sp.issparse(matrix) else math.prod(matrix.shape))


def _apply_inverse_hessian(history: Iterable[tuple[Array, Array, float]], precondition: LinearMap, r: Array) -> Array:
    """The two-loop recursion, on triples of a step, the change of the gradient, and their inner product."""
    pairs, coefficients = list(history), []
    for step, change, curvature in reversed(pairs):
        coefficients.append(arrays.compute_inner(step, r) / curvature)
        r = r - coefficients[-1] * change
    r = precondition(r)
    if pairs:
        _, change, curvature = pairs[-1]
        r = r * arrays.divide_or_zero(curvature, arrays.compute_inner(change, precondition(change)))
    for (step, change, curvature), coefficient in zip(pairs, reversed(coefficients), strict=True):
        r = r + (coefficient - arrays.compute_inner(change, r) / curvature) * step
    return r
