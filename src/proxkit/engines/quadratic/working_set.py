"""The working set: the least-squares problem restricted to some columns, with its current solution and caches."""

import functools

import numpy as np

from proxkit.core.types import Floats, Indices, Mask
from proxkit.design.base import ColumnSet, Design
from proxkit.engines.quadratic.hessian_operator import HessianOperator, build_column_operator
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.linalg.cgls import Projector
from proxkit.linalg.conjugate_gradient import LinearMap
from proxkit.linalg.preconditioners import make_cholesky_preconditioner, make_diagonal_preconditioner
from proxkit.terms.duality_gap import DualSummary, build_dual_summary
from proxkit.terms.groups import NO_GROUPS, Groups, complete_groups, compute_penalty_value, compute_sparsity_weights
from proxkit.terms.penalty import Penalty


class WorkingSet:
    """Columns in order of entry, their coefficients ``w``, and their ``correlation`` with the residual.

    The subproblem solvers treat it as a penalized quadratic; `NewtonWorkingSet` overrides it to model other losses.
    Only methods assign to its attributes. Kernels update the arrays of `get_iterate` in place. Attributes named
    ``full_*`` cover all columns of the design, and ``thresholds`` are the weights of the nonsmooth terms.
    """

    is_newton_model = False  # Whether the quadratic is a local model of another loss.

    def __init__(self, design: Design, target: Floats, penalty: Penalty, groups: Groups | None) -> None:
        self.design, self.target, self.full_penalty, self.full_groups = design, target, penalty, groups
        self.full_thresholds = compute_sparsity_weights(penalty, groups)
        self.target_norm = float(target.dot(target)) ** 0.5
        self.full_target_correlation = design.apply_adjoint(target[None])[0]
        self.columns: Indices = np.empty(0, np.intp)
        self.submatrix: ColumnSet = design
        self.penalty, self.groups, self.thresholds = penalty, groups, self.full_thresholds
        self.column_norms, self.costs = design.column_norms, design.costs  # Under the quadratic's row weights.
        self.w = self.correlation = self.target_correlation = np.empty(0)
        self._residual: Floats | None = None  # The residual of `w`, if cached.
        self.has_all_features = self.has_float32_gram = False
        self.gram_size, self.gram_error = 0, 0.0
        self.version = 0  # Incremented when the solvers' cached factors become invalid.
        self._gram = np.empty((0, 0))
        self._allows_float32_gram = True
        self.needs_factorization = False
        self._cached_submatrix: ColumnSet | None = None

    def __len__(self) -> int:
        return len(self.columns)

    def get_iterate(self) -> Iterate:
        return Iterate(self.w, self.correlation, self.column_norms, self.penalty)

    def set_solution(self, w: Floats, correlation: Floats, residual: Floats | None = None) -> None:
        """Take ownership of these arrays as the current solution."""
        self.w, self.correlation, self._residual = w, correlation, residual

    def overwrite_solution(self, w: Floats, correlation: Floats) -> None:
        """Copy a solution into the current arrays, during a solve on the Gram matrix that holds views of them."""
        self.w[:], self.correlation[:] = w, correlation

    def request_factorization(self) -> None:
        """Record that coordinate descent has stalled, as it does on dependent columns under a weak penalty."""
        self.needs_factorization = True

    def add_columns(self, columns: Indices, values: Floats, include_all: bool = False) -> None:
        """Append ``columns`` with coefficients ``values``. The order changes only when all features get included."""
        previous = self.submatrix if len(self) else None
        self.columns, self.w = np.concatenate([self.columns, columns]), np.concatenate([self.w, values])
        self._residual = None if values.any() else self._residual
        if include_all or self.design.should_use_all_columns(len(self)):
            w = self.full_penalty.project_zero_onto_bounds()
            w[self.columns] = self.w
            self.include_all_features(w)
        else:
            self.submatrix = self.design.take_columns(self.columns, previous)
            self.penalty, self.thresholds = self.full_penalty.take(self.columns), self.full_thresholds[self.columns]
            self.groups = self.full_groups and self.full_groups.take(self.columns)
            self.target_correlation = self.full_target_correlation[self.columns]
            if not self.can_store_gram(len(self)):
                self._gram, self.gram_size = np.empty((0, 0)), 0
            self.refresh_cache()

    def include_all_features(self, w: Floats) -> None:
        self.columns, self.w, self.has_all_features = np.arange(len(w)), w, True
        self.submatrix, self.penalty, self.groups = self.design, self.full_penalty, self.full_groups
        self.target_correlation, self.thresholds = self.full_target_correlation, self.full_thresholds
        self._clear_gram()
        self.refresh_cache()

    def refresh_cache(self) -> None:
        """Recompute the correlations from the data."""
        self.column_norms, self.costs = self.submatrix.column_norms, self.submatrix.costs
        if not np.count_nonzero(self.w):
            self.correlation, self._residual = self.target_correlation.copy(), self.target.copy()
            return
        self.correlation = self.submatrix.apply_adjoint(self.get_residual()[None])[0]

    @property
    def has_cached_residual(self) -> bool:
        return self._residual is not None

    def get_residual(self) -> Floats:
        if self._residual is None:
            self._residual = self.compute_residuals(self.w[None])[0]
        return self._residual

    def compute_residuals(self, coefs: Floats) -> Floats:
        predictions = self.submatrix.apply_forward(coefs)
        return np.subtract(self.target, predictions, out=predictions)

    def compute_penalty(self, w: Floats) -> float:
        """The penalty at ``alpha=1``."""
        return compute_penalty_value(self.penalty, self.groups or NO_GROUPS, w)

    def get_active_mask(self) -> Mask:
        """Mark the columns that are nonzero or have no threshold, with their groups; at least one column."""
        is_active = (self.w != 0) | ((self.thresholds == 0) & (self.submatrix.column_norms > 0))
        is_active[0] |= not is_active.any()
        return complete_groups(self.groups, is_active)

    def prune_working_set(self) -> None:
        """Remove the inactive columns."""
        is_active = self.get_active_mask()
        columns, values = self.columns[is_active], self.w[is_active]
        self.columns, self.w, self.has_all_features = columns[:0], values[:0], False
        self._clear_gram()
        self.add_columns(columns, values)

    @property
    def gram_capacity(self) -> int:
        """The largest number of columns whose Gram matrix and factor stay within the memory limit."""
        return int((self.design.workspace_bytes / 20) ** 0.5)

    def can_store_gram(self, size: int) -> bool:
        return size <= self.gram_capacity

    def get_gram(self) -> Floats:
        """A square array whose leading block is the Gram matrix, extended to any new columns."""
        cached, size = self.gram_size, len(self)
        if cached < size and self.has_all_features:
            self._gram = np.ascontiguousarray(self._compute_gram_rows(0))
        elif cached < size:
            if size > len(self._gram):
                capacity = max(size, min(3 * size // 2 + 100, self.design.shape[1], self.gram_capacity)) | 8
                old, self._gram = self._gram, np.empty((capacity, capacity))
                self._gram[:cached, :cached] = old[:cached, :cached]
            new = self._compute_gram_rows(cached)
            self._gram[cached:size, :size] = new
            self._gram[:cached, cached:size] = new[:, :cached].T
        self.gram_size = size
        return self._gram

    def _compute_gram_rows(self, first: int) -> Floats:
        can_use_float32 = self.has_all_features and self._allows_float32_gram
        estimate = self.submatrix.compute_float32_gram() if can_use_float32 else None
        self.has_float32_gram = estimate is not None
        rows, self.gram_error = (self.submatrix.compute_gram(first), 0.0) if estimate is None else estimate
        return rows

    def has_exact_gram(self) -> bool:
        return self.gram_size == len(self) and not self.has_float32_gram

    def discard_float32_gram(self, w: Floats) -> None:
        """Switch to a double-precision Gram matrix, and restart from ``w``."""
        self.w, self._residual, self._allows_float32_gram = w, None, False
        self._clear_gram()
        self.refresh_cache()

    def _clear_gram(self) -> None:
        self._gram, self.gram_size, self.has_float32_gram = np.empty((0, 0)), 0, False
        self.version += 1

    # Coordinate descent: see `hessian_operator` for the layout of its state.

    def build_gram_state(self, start: Floats | None) -> Floats:
        """Move to ``start``, and return the state for covariance updates."""
        if start is not None:
            self.correlation -= (start - self.w) @ self.get_gram()[: len(self), : len(self)]
            self.w = start
        self._residual = None
        return self.correlation[None]

    def get_hessian_operator(self) -> HessianOperator:
        if self._cached_submatrix is not self.submatrix:
            self._cached_submatrix, columns = self.submatrix, self.submatrix.get_storage()
            coupling = columns.mean[:, None] * np.linalg.norm(columns.sqrt_weights)
            self._hessian_operator = build_column_operator(columns, self.submatrix.get_output_indices(), coupling)
        return self._hessian_operator

    def build_descent_state(self, start: Floats | None) -> Floats:
        """Move to ``start``, and return the state for residual updates."""
        if start is not None:
            self.w, self._residual = start, None
        if self._residual is None:
            self.refresh_cache()
        n = len(self.design.sqrt_weights)
        state = np.zeros((len(self.target) // n, n + 1))
        state[:, :n], self._residual = self.get_residual().reshape(-1, n), None
        return state

    def compute_squared_residual(self, state: Floats | None) -> float:
        """Twice the loss, from the ``state`` of residual updates, or else from the correlations."""
        if state is None:
            return max(self.target_norm**2 - np.einsum("i,i", self.w, self.target_correlation + self.correlation), 0.0)
        if state[:, -1].any():
            state[:, :-1] -= state[:, -1:] / np.linalg.norm(self.design.sqrt_weights) * self.design.sqrt_weights
            state[:, -1] = 0.0
        return np.einsum("ki,ki", state, state)

    @functools.cached_property
    def _dual_summary(self) -> DualSummary:
        return build_dual_summary(np.empty((1, 0)))

    def build_dual_summary(self, correlation: Floats, square: float, distance: float) -> DualSummary:
        """``square`` is the squared residual norm, and ``distance`` that from the residual to the dual point."""
        dual = DualSummary(correlation[None], *self._dual_summary[1:])  # Reuse the arrays; this is a hot path.
        dual.loss[0], dual.squared_norm[0], dual.residual_distance[0] = square / 2, square, distance
        return dual

    # Dual projection.

    def build_projector(self, indices: Indices) -> Projector:
        submatrix = self.submatrix if len(indices) == len(self) else self.submatrix.take_columns(indices)
        if len(indices) <= 1000:
            precondition = self._build_preconditioner(indices, submatrix)
        elif self.has_exact_gram():
            gram = self.get_gram()[np.ix_(indices, indices)]
            precondition = make_cholesky_preconditioner(gram, self.column_norms[indices])
        else:
            precondition = make_diagonal_preconditioner(self.column_norms[indices])
        return Projector(
            lambda v: submatrix.apply_forward(v[None])[0],
            lambda r: submatrix.apply_adjoint(r[None])[0],
            precondition,
            submatrix.column_norms,
        )

    def _build_preconditioner(self, indices: Indices, submatrix: ColumnSet) -> LinearMap:
        gram = self.get_gram()[np.ix_(indices, indices)] if self.has_exact_gram() else submatrix.compute_gram()
        return make_cholesky_preconditioner(gram, submatrix.column_norms)
