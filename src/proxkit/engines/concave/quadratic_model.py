"""The quadratic model of a loss on a working set, and a stationary point of it plus a concave penalty.

Coordinate descent finds the face, and Newton steps converge on it. A Newton step is taken whenever descent has cost as
much as one, in modeled time, so that fits are reproducible.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.threads import raise_if_canceled
from proxkit.core.tolerances import ROUNDING_RTOL, estimate_dot_rounding
from proxkit.core.types import Floats, Indices
from proxkit.design.base import ColumnSet, Design, estimate_costs
from proxkit.engines.concave.descent_kernels import DescentIterate, DescentLimits, run_block_descent
from proxkit.engines.glm_path import hessian
from proxkit.engines.glm_path.coupled_hessian import compute_coupled_hessian
from proxkit.engines.quadratic import hessian_operator as operators
from proxkit.linalg.cholesky import JITTER, solve_cholesky
from proxkit.linalg.conjugate_gradient import generate_cg_iterates
from proxkit.terms.concave import ConcavePenalty, FaceDerivatives
from proxkit.terms.datafit import Datafit, LossEvaluation, compute_hessian_weights

_MAX_GRAM_SIZE = 2000  # The Gram matrix and the temporaries of a Newton step then fit the workspace.
_VISIT_COST = 10.0  # Nanoseconds to measure the violation of one column, given its correlation.
_NEWTON_OVERHEAD = 2e5
_MAX_CG_ITERATIONS = 50
_MAX_BACKTRACKS = 12


class Curvature(NamedTuple):
    """The Hessian of a loss with respect to the predictions."""

    datafit: Datafit
    weights: hessian.HessianWeights
    workspace: Floats

    @staticmethod
    def evaluate(design: Design, datafit: Datafit, evaluation: LossEvaluation, damping: float) -> Curvature:
        count, n = evaluation.predictions.shape
        weights = hessian.HessianWeights(
            np.empty((count, n)), design.sqrt_weights, np.zeros((count, count)), np.empty(n)
        )
        damping = max(damping, datafit.min_damping)
        compute_hessian_weights(datafit.parameters, evaluation, damping, weights.curvatures)
        if design.is_centered:
            hessian.compute_intercept_inverse_factor(weights)
        return Curvature(datafit, weights, evaluation.workspace)


class WorkingColumns(NamedTuple):
    indices: Indices
    matrix: ColumnSet
    penalty: ConcavePenalty


class Subproblem(NamedTuple):
    alpha: float
    step_size: float  # Multiplies the penalty and the tolerance. The caller multiplies the gradient.
    tolerance: float
    max_iter: int


class QuadraticModel:
    """The Hessian of the working set, with the intercepts eliminated. A ``curvature`` of None means least squares.

    The columns of ``previous`` are a prefix of ``columns``, and the two share one buffer for their Gram matrices. So
    ``previous`` stays valid, but extending it again invalidates this model.
    """

    def __init__(
        self, design: Design, columns: WorkingColumns, curvature: Curvature | None, previous: QuadraticModel | None
    ) -> None:
        self.columns, self.curvature, matrix = columns, curvature, columns.matrix
        (row_count, m), n = matrix.shape, len(design.sqrt_weights)
        storage, outputs = matrix.get_storage()._replace(sqrt_weights=design.sqrt_weights), matrix.get_output_indices()
        if curvature is None:
            coupling, norms = storage.mean[:, None] * np.linalg.norm(design.sqrt_weights), matrix.column_norms
        else:
            coupling, norms = np.empty((m, row_count // n)), np.empty(m)
        self._terms = hessian.HessianColumns(storage, outputs, matrix.column_norms, coupling, norms)
        if curvature is not None:
            hessian.compute_coupling_and_norms(curvature.weights, self._terms)
        self._inverse_units, entry_count = (
            divide_or_zero(1.0, matrix.column_norms),
            int((storage.stop - storage.start).sum()),
        )
        self.costs = estimate_costs(n, m, None if storage.row_indices is None else entry_count)
        self._gram: Floats | None = None
        if m <= _MAX_GRAM_SIZE and (m <= 300 or m * m <= 20 * entry_count):
            self._gram = self._extend_gram(previous if previous and previous._gram is not None else None)
            self._operator = operators.build_gram_operator(self._gram, m)
        else:
            weights = np.ones((row_count // n, n)) if curvature is None else curvature.weights.curvatures
            is_coupled = curvature is not None and len(weights) > 1
            self._operator = operators.build_column_operator(storage, outputs, coupling, weights, is_coupled)

    @property
    def setup_cost(self) -> float:
        return _NEWTON_OVERHEAD + self.costs.sweep + (0.0 if self._gram is None else self.costs.gram)

    def _extend_gram(self, previous: QuadraticModel | None) -> Floats:
        m, first = len(self.columns.indices), 0 if previous is None else len(previous.columns.indices)
        old = np.empty((0, 0)) if previous is None or previous._gram is None else previous._gram
        gram = old if m <= len(old) else np.empty((min(m + m // 2 + 32, _MAX_GRAM_SIZE),) * 2)
        if gram is not old:
            gram[:first, :first] = old[:first, :first]
        if self.curvature is None:
            rows = self.columns.matrix.compute_gram(first)
        else:
            datafit, weights, workspace = self.curvature
            if datafit.parameters.coupling_address:
                rows = compute_coupled_hessian(datafit.parameters, weights, workspace, self.columns.matrix, first)
            else:
                rows = hessian.compute_hessian(weights.curvatures, self._terms, first)
            hessian.regularize_diagonal(rows, first, self._terms, estimate_dot_rounding(len(weights.scratch)))
        gram[first:m, :m], gram[:first, first:m] = rows, rows[:, :first].T
        return gram

    def compute_violation(self, w: Floats, correlations: Floats, alpha: float) -> float:
        """The largest distance of a correlation from the subdifferential, per unit of its column's norm."""
        operator = self._operator if self._gram is not None else operators.build_gram_operator(np.empty((0, 0)), len(w))
        iterate, limits = self._create_iterate(w, correlations[None]), DescentLimits(0.0, 1.0, 0.0, 0.0)
        return run_block_descent(operator, iterate, self.columns.penalty, alpha, limits)

    def _create_iterate(self, w: Floats, state: Floats) -> DescentIterate:
        norms = self._terms.norms if self._gram is None else self._gram_norms
        return DescentIterate(w, state, np.empty(len(w)), np.empty(len(w)), norms, self._inverse_units)

    @functools.cached_property
    def _gram_norms(self) -> Floats:
        assert self._gram is not None
        return np.sqrt(self._gram.diagonal()[: len(self._inverse_units)].clip(0.0))

    def build_state(self, residual: Floats, correlations: Floats) -> Floats:
        """The state of coordinate descent, after a Newton step of the intercepts. ``residual`` is (outputs, rows)."""
        storage, outputs, _, coupling, _ = self._terms
        if self._gram is not None and self.curvature is None:
            return correlations[None].copy()
        if self._gram is not None and self.curvature is not None:
            sums, whitening = residual @ storage.sqrt_weights, self.curvature.weights.intercept_whitening
            return (correlations + storage.mean * sums[outputs] - coupling @ (whitening @ sums))[None]
        if self.curvature is not None:
            hessian.take_intercept_newton_step(
                self.curvature.weights, residual := residual.copy(), np.empty(len(residual))
            )
        return np.pad(residual, [(0, int(self._operator.coupling_weights is not None)), (0, 1)])

    def compute_intercept_step(self, residual: Floats, step: Floats) -> Floats:
        """The change of the intercepts that minimizes the model after the coefficients' ``step``."""
        assert self.curvature is not None
        (storage, outputs, _, coupling, _), whitening = self._terms, self.curvature.weights.intercept_whitening
        shifts = np.bincount(outputs, step * storage.mean, len(residual))
        return shifts + whitening.T @ (whitening @ (residual @ storage.sqrt_weights) - step @ coupling)

    def minimize(self, w: Floats, state: Floats, subproblem: Subproblem) -> int:
        """Overwrite ``w`` and ``state``, and return the number of iterations."""
        alpha, step_size, tolerance, max_iter = subproblem
        penalty = self.columns.penalty if step_size == 1 else self.columns.penalty.scale_rates(step_size)
        iterate, alpha, tolerance = self._create_iterate(w, state), step_size * alpha, float(step_size * tolerance)
        for iteration in range(1, max_iter + 1):
            raise_if_canceled()
            if self._gram is not None:
                size = np.count_nonzero(w)
                cost = _NEWTON_OVERHEAD + 8.0 * size**2 + 0.015 * size**3
                limits = DescentLimits(tolerance, 0.2, 5 + 0.02 * len(w), float(cost) / _VISIT_COST)
            else:
                limits = DescentLimits(tolerance, 0.0, 1.0, 30.0 * len(w))
            if not run_block_descent(self._operator, iterate, penalty, alpha, limits) > tolerance:
                return iteration
            self._take_newton_step(iterate, penalty, alpha)
        return max_iter

    def _take_newton_step(self, iterate: DescentIterate, penalty: ConcavePenalty, alpha: float) -> None:
        """Backtrack along the Newton step, projected onto the closure of the face."""
        w = iterate.w
        if not len(face := np.flatnonzero(penalty.convex.get_free_mask(w))):
            return
        run_block_descent(self._operator, iterate, penalty, alpha, DescentLimits(0.0, 1.0, 0.0, 0.0))
        correlations, derivatives, old = (
            iterate.correlations[face],
            penalty.compute_derivatives(w, alpha, face),
            w[face],
        )
        direction = self._solve_newton_system(iterate, face, derivatives, correlations - derivatives.gradient)
        lower, upper = penalty.convex.lower[face], penalty.convex.upper[face]
        lower = np.where(derivatives.has_breakpoint & (old > 0), lower.clip(min=0.0), lower)
        upper = np.where(derivatives.has_breakpoint & (old < 0), upper.clip(max=0.0), upper)
        boundary = 1 / (divide_or_zero(direction, np.where(direction > 0, upper, lower) - old).max() + 1e-300)
        step_size, base, trial = 1.0, penalty.compute_value(w, alpha), w.copy()
        image, product = np.empty(iterate.state.shape), np.empty(len(face))
        for attempt in range(_MAX_BACKTRACKS):
            trial[face] = np.clip(old + step_size * direction, lower, upper)
            operators.apply_hessian(self._operator, face, step := trial[face] - old, image, product)
            if step @ (correlations - product / 2) + base - penalty.compute_value(trial, alpha) > -ROUNDING_RTOL * base:
                w[face], iterate.state[:] = trial[face], iterate.state - image
                return
            step_size = step_size / 2 if attempt != 3 else min(step_size / 2, boundary * (1 + 1e-9))

    def _solve_newton_system(
        self, iterate: DescentIterate, face: Indices, derivatives: FaceDerivatives, rhs: Floats
    ) -> Floats:
        """If the Hessian is indefinite, its concave part is reduced until it is not."""
        diagonal = iterate.norms[face] ** 2
        if self._gram is None:
            image, product = np.empty(iterate.state.shape), np.empty(len(face))

            def apply_matrix(vector: Floats) -> Floats:
                operators.apply_hessian(self._operator, face, vector, image, product)
                return product + derivatives.apply_hessian(vector)

            inverse = divide_or_zero(1.0, diagonal + derivatives.curvatures)
            states = generate_cg_iterates(apply_matrix, 0 * rhs, rhs, inverse.__mul__, min_curvature=JITTER)
            first = last = next(states)
            for last in itertools.islice(states, _MAX_CG_ITERATIONS):
                if last.squared_residual_norm < 1e-4 * first.squared_residual_norm:
                    break
            return last.x
        gram, direction = self._gram[face].take(face, axis=1), np.zeros(len(face))
        gram.flat[:: len(face) + 1] += JITTER * len(face) * diagonal
        for concave_weight in (1.0, 0.5, 0.0):
            try:
                factor = np.linalg.cholesky(gram + derivatives.build_hessian(concave_weight))
            except np.linalg.LinAlgError:
                continue
            solve_cholesky(np.ascontiguousarray(factor), rhs, direction)
            break
        return direction
