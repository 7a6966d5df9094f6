"""The proximal Newton subproblem on the client: the Hessian's Cholesky factor is the design of a small lasso."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import Design
from proxkit.design.factory import make_design
from proxkit.engines.batch import InitialPoint
from proxkit.engines.glm_path.engine import solve_path
from proxkit.engines.partitioned.problem import FiniteSumProblem
from proxkit.linalg.shifted_cholesky import compute_shifted_cholesky, compute_upper_cholesky
from proxkit.terms.subdifferential import compute_subdifferential_bounds


class RegularizedPoint(NamedTuple):
    """Coefficients, with the parameters under which the blocks evaluate the loss and its Hessian there."""

    w: Floats
    hessian_damping: float
    barrier_parameter: float


class _Factorization(NamedTuple):
    """The unpenalized, unbounded coefficients come first, so that back substitution gives them exactly."""

    coef_indices: Indices
    free_count: int
    factor: Floats  # Upper triangular.
    design: Design | None  # The trailing block of `factor`, if it has any.


class QuadraticModel:
    """The Hessian at ``hessian_point``, on the columns of ``working_set``."""

    def __init__(
        self, problem: FiniteSumProblem, hessian_point: RegularizedPoint, working_set: Indices, hessian: Floats
    ) -> None:
        self._problem, self.hessian_point, self.working_set = problem, hessian_point, working_set
        count, size = problem.output_count, len(problem.column_norms)
        indices = self._coef_indices = (np.arange(0, size, size // count)[:, None] + working_set).ravel()
        self._hessian: Array = hessian if len(hessian) == len(indices) else np.kron(np.eye(count), hessian)
        self._norms = np.zeros(size)
        self._norms[indices] = np.maximum(np.sqrt(self._hessian.diagonal()), 1e-30 * problem.column_norms[indices])
        # A cached bound method would be a reference cycle, which keeps every Hessian until the next collection.
        self._factorizations: dict[bool, _Factorization] = {}

    def _factorize_hessian(self, is_penalized: bool) -> _Factorization:
        problem, indices = self._problem, self._coef_indices
        is_unbounded = (problem.penalty.lower == -np.inf) & (problem.penalty.upper == np.inf)
        is_free = (problem.get_unpenalized_mask(is_penalized) & is_unbounded)[indices]
        is_included = (problem.variable_mask | (problem.sparsity_weights > 0))[indices]
        order = np.append(np.flatnonzero(is_free), np.flatnonzero(is_included & ~is_free))
        free_count, indices, gram = int(is_free.sum()), indices[order], self._hessian[np.ix_(order, order)]
        norms = np.where(self._norms[indices] > 0, self._norms[indices], 1.0)
        np.fill_diagonal(gram, norms**2)
        factor = compute_upper_cholesky(gram, norms)  # A shifted step needs one more round to be dual feasible.
        block = factor[free_count:, free_count:]
        design = make_design(block, np.ones(len(block)), False) if len(block) else None
        return _Factorization(indices, free_count, factor, design)

    def generate_corrected_correlations(self, w: Floats, alpha: float, correlation: Floats) -> Iterator[Floats]:
        """Yield ``correlation`` without the KKT residuals that the rounding of ``w`` explains, if there are any.

        Under a large curvature, such residuals far exceed the rounding error of a product. They differ from real
        violations in the small size of the Newton step that would remove them.
        """
        problem, indices = self._problem, self._coef_indices
        bounds = compute_subdifferential_bounds(problem.penalty, w, alpha, problem.groups)
        kkt_residual = (correlation - np.clip(correlation, *bounds))[indices]
        is_interior = ((problem.penalty.lower < w) & (w < problem.penalty.upper))[indices]
        is_free = is_interior & problem.get_unpenalized_mask(alpha)[indices]
        max_size = (ROUNDING_RTOL * (self._norms @ np.abs(w))) ** 2
        for mask in (is_free, is_free | (is_interior & (w[indices] != 0))):
            # Each residual alone gives a lower bound on the size of the step, without a factorization.
            if mask.any() and (kkt_residual[mask] ** 2 <= 2 * max_size * self._hessian.diagonal()[mask]).all():
                step = compute_shifted_cholesky(self._hessian[np.ix_(mask, mask)]).solve_system(kkt_residual[mask])
                if step @ kkt_residual[mask] <= max_size:
                    correction = self._hessian[:, mask] @ step
                    correction[mask] = kkt_residual[mask]
                    yield correlation - np.bincount(indices, correction, len(w))

    def compute_minimizers(self, w: Floats, correlation: Floats, alphas: Floats) -> Floats:
        """Minimize the model at ``w`` plus the penalty, for decreasing ``alphas`` that are all positive or all zero."""
        if (is_penalized := bool(alphas[0])) not in self._factorizations:
            self._factorizations[is_penalized] = self._factorize_hessian(is_penalized)
        indices, k, factor, design = self._factorizations[is_penalized]
        residual = solve_triangular(factor, correlation[indices], trans="T", check_finite=False)
        minimizers, penalized, groups, row = np.tile(w, (len(alphas), 1)), indices[k:], self._problem.groups, 0
        if design is not None:
            target, penalty = residual[k:] + factor[k:, k:] @ w[penalized], self._problem.penalty.take(penalized)
            groups = groups.take(penalized) if groups is not None and is_penalized else None
            minimizers[:, penalized] = 0.0
            for batch in solve_path(design, target, penalty, groups, alphas, InitialPoint(w[penalized]), 1e-12, 100):
                count = batch.finalized_count
                minimizers[row : row + count, penalized[batch.columns]] = batch.coefs[:count]
                row += count
        remainder = residual[:k, None] - factor[:k, k:] @ (minimizers - w)[:, penalized].T
        minimizers[:, indices[:k]] += solve_triangular(factor[:k, :k], remainder, check_finite=False).T
        return minimizers
