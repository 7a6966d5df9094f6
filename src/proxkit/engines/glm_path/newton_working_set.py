"""The working set of a smooth loss, which presents a quadratic model of that loss to the subproblem solvers."""

import numpy as np

from proxkit.core.tolerances import FLOAT32_ROUNDOFF, estimate_dot_rounding
from proxkit.core.types import Floats, Indices
from proxkit.design.base import ColumnSet, CostEstimate, Design, estimate_costs
from proxkit.design.sparse_products import estimate_gram_cost
from proxkit.design.weighted_gram import estimate_dense_gram_cost
from proxkit.engines.batch import InitialPoint
from proxkit.engines.glm_path import hessian
from proxkit.engines.glm_path.coupled_hessian import compute_coupled_hessian
from proxkit.engines.glm_path.prox_newton_kernels import QuadraticModel, apply_adjoint, update_hessian
from proxkit.engines.quadratic.hessian_operator import HessianOperator, build_column_operator
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.linalg.cgls import Projector
from proxkit.linalg.conjugate_gradient import LinearMap
from proxkit.linalg.preconditioners import make_pseudoinverse_preconditioner
from proxkit.terms.datafit import Datafit, LossEvaluation, add_coupling_product, can_split_rows, evaluate_loss
from proxkit.terms.duality_gap import DualSummary, build_dual_summary
from proxkit.terms.groups import NO_GROUPS, Groups
from proxkit.terms.penalty import Penalty

_MIN_BLAS_HESSIAN_COST = 1.2e6  # Nanoseconds. A cheaper Hessian does not repay the overhead of BLAS.
_MIN_FLOAT32_GRAM_COST = 3e5


def evaluate_initial_loss(design: Design, datafit: Datafit, start: InitialPoint | None) -> LossEvaluation:
    """Evaluate the loss at ``start``, or at the intercept-only model if ``start`` is None."""
    count = datafit.output_count
    predictions, intercepts = np.tile(datafit.parameters.offset, (count, 1)), np.zeros(count)
    if start is not None:
        predictions += design.apply_forward(start.coefs[None]).reshape(predictions.shape)
    if design.is_centered and start is not None and start.intercepts is not None:
        support = np.flatnonzero(start.coefs)
        intercepts = start.intercepts + start.coefs[support] @ design.get_output_means(support)
    elif design.is_centered:
        intercepts = datafit.fit_intercepts(predictions)
    return datafit.evaluate_loss(predictions, intercepts)


class NewtonWorkingSet(WorkingSet):
    """The model has the gradient of ``evaluation``, the loss at ``w``, and the Hessian of ``hessian_weights``.

    The Hessian, its Gram matrix and its factor are reused for many steps and alphas.
    """

    is_newton_model = True

    def __init__(self, design: Design, datafit: Datafit, penalty: Penalty, groups: Groups | None) -> None:
        self.datafit, self.evaluation = datafit, evaluate_initial_loss(design, datafit, None)
        super().__init__(design, self.evaluation.residual.ravel().copy(), penalty, groups)
        self.null_loss = float(self.evaluation.value[0])
        self.target_norm = (2 * self.null_loss + datafit.parameters.cancellation_scale) ** 0.5
        count, n = self.evaluation.predictions.shape
        curvatures, *self._row_buffers = np.zeros((4, count, n))
        whitening = np.zeros((count, count))
        self.hessian_weights = hessian.HessianWeights(curvatures, design.sqrt_weights, whitening, np.empty(n))
        self._model: QuadraticModel | None = None
        self._has_hessian_weights = False
        self.can_fuse_passes = can_split_rows(datafit) and count == 1 and groups is None  # See `batched_passes`.
        # Only a Gram matrix holds the coupling between rows. Beyond its capacity, steps use the diagonal bound.
        self._is_coupled = self.needs_factorization = bool(datafit.parameters.coupling_address)
        self._allows_float32_gram = not self._is_coupled
        self._hessian_workspace = np.empty(self.evaluation.workspace.shape if self._is_coupled else (0, 0))

    def initialize_evaluation(self, intercepts: Floats | None, alpha: float) -> None:
        """Evaluate the loss at ``w``. If the null model is better, move to the minimizer of the penalty."""
        if not self.w.any():
            return
        null_coef, null_evaluation = self.penalty.project_zero_onto_bounds(), self.evaluation
        w = np.zeros(self.design.shape[1])
        w[self.columns] = self.w
        self.evaluation = evaluate_initial_loss(self.design, self.datafit, InitialPoint(w, intercepts))
        fun = self.evaluation.value[0] + alpha * self.compute_penalty(self.w)
        if not fun <= self.null_loss and (self.w != null_coef).any():
            self.w, self.evaluation = null_coef, null_evaluation
            self.initialize_evaluation(None, alpha)

    def set_iterate(self, w: Floats, evaluation: LossEvaluation) -> None:
        self.w, self.evaluation = w, evaluation
        self._model = self._model and self._model._replace(evaluation=evaluation)

    def move_to(self, w: Floats, intercepts: Floats, predictions: Floats) -> None:
        """Overwrite the iterate and its evaluation. ``predictions`` includes the intercepts and the offset."""
        self.w[:], self.evaluation.intercepts[:], self.evaluation.predictions[:] = w, intercepts, predictions
        evaluate_loss(self.datafit.parameters, self.evaluation)

    def update_hessian(self) -> None:
        """Replace the Hessian by that at the iterate, with the least damping."""
        update_hessian(self.get_model(), self.datafit.min_damping, self.design.is_centered)
        self.invalidate_hessian()

    def refresh_cache(self) -> None:
        """Discard the model and update the cost estimates, after a change of the columns."""
        self.submatrix = self.submatrix.pack_columns() if self.has_all_features else self.submatrix
        storage = self._storage = self.submatrix.get_storage()._replace(sqrt_weights=self.design.sqrt_weights)
        self._model, n, m = None, len(self.design.sqrt_weights), len(self)
        entry_count = None if storage.row_indices is None else int((storage.stop - storage.start).sum())
        costs = estimate_costs(n, m, entry_count)
        if entry_count is None:
            gram_cost = min(costs.gram, estimate_dense_gram_cost(n, m) / 2)
        else:
            gram_cost = estimate_gram_cost(storage)
        self.costs = CostEstimate(1.3 * costs.sweep, gram_cost + 5 * m**2)
        self.has_small_hessian = self.costs.sweep * m * self.datafit.output_count**0.5 < _MIN_BLAS_HESSIAN_COST
        if self._is_coupled:
            self.costs, self.has_small_hessian = self.costs._replace(gram=3 * self.costs.gram + 5 * n * m), False

    def get_model(self) -> QuadraticModel:
        if self._model is None:
            m, count, submatrix, weights = len(self), self.datafit.output_count, self.submatrix, self.hessian_weights
            self.column_norms, self.correlation, base_coef, trial_coef = np.zeros((4, m))
            outputs, norms, coupling = submatrix.get_output_indices(), submatrix.column_norms, np.zeros((m, count))
            columns = hessian.HessianColumns(self._storage, outputs, norms, coupling, self.column_norms)
            if self._has_hessian_weights:
                hessian.compute_coupling_and_norms(weights, columns)
            terms = self.datafit.parameters, self.evaluation, weights, columns, self.penalty, self.groups or NO_GROUPS
            buffers = base_coef, trial_coef, np.zeros(count), *self._row_buffers, self._hessian_workspace
            self._model = QuadraticModel._make([*terms, *buffers, self._is_coupled and self.can_store_gram(m)])
        return self._model

    def get_residual(self) -> Floats:
        return self.evaluation.residual.ravel()

    def invalidate_hessian(self) -> None:
        self.gram_size, self.has_float32_gram, self._has_hessian_weights = 0, False, True
        self.version += 1

    def update_model_correlation(self) -> None:
        """Compute the correlations of a prepared model."""
        model = self.get_model()
        if self._storage.row_indices is None and self.datafit.output_count == 1:
            self.correlation[:] = self.submatrix.apply_adjoint(model.centered_residual)[0]
        else:
            apply_adjoint(model.columns, model.centered_residual, self.correlation)
        self._base_correlation = self.correlation.copy()

    def _compute_gram_rows(self, first: int) -> Floats:
        columns, n = self.get_model().columns, len(self.design.sqrt_weights)
        if first == 0:
            is_large = self.costs.gram > _MIN_FLOAT32_GRAM_COST and not self.has_small_hessian
            self.has_float32_gram = self._allows_float32_gram and is_large and self._storage.row_indices is None
        if self.has_small_hessian:
            rows = np.empty((len(self), len(self)))
            hessian.compute_small_hessian(self.get_hessian_operator(), first, self.build_descent_state(None), rows)
            rows = rows[first:]
        elif self._is_coupled:
            rows = self._compute_coupled_hessian(self.submatrix, first)
        else:
            rows = hessian.compute_hessian(self.hessian_weights.curvatures, columns, first, self.has_float32_gram)
        rounding = 2 * FLOAT32_ROUNDOFF if self.has_float32_gram else estimate_dot_rounding(n)
        hessian.regularize_diagonal(rows, first, columns, rounding)
        return rows

    def _compute_coupled_hessian(self, columns: ColumnSet, first: int) -> Floats:
        parameters = self.datafit.parameters
        return compute_coupled_hessian(parameters, self.hessian_weights, self._hessian_workspace, columns, first)

    def discard_float32_gram(self, w: Floats) -> None:
        """Keep the iterate, which the line search has validated, and ignore the fallback ``w``."""
        self._allows_float32_gram = False
        if self.has_float32_gram:
            self._clear_gram()

    def get_hessian_operator(self) -> HessianOperator:
        storage, output_indices, _, coupling, _ = self.get_model().columns
        curvatures = self.hessian_weights.curvatures
        return build_column_operator(storage, output_indices, coupling, curvatures, len(curvatures) > 1)

    def build_descent_state(self, start: Floats | None) -> Floats:
        """``start`` is ignored: a Newton step has no path history, so the state is that of the model's base point."""
        count = self.datafit.output_count
        state = np.zeros((count + (count > 1), len(self.design.sqrt_weights) + 1))
        state[:count, :-1] = self.get_model().centered_residual
        return state

    def compute_squared_residual(self, state: Floats | None) -> float:
        loss, step = self.evaluation.value[0], self.w - self.get_model().base_coef
        return float(max(2 * loss - step @ (self.correlation + self._base_correlation), loss / 5))

    def build_dual_summary(self, correlation: Floats, square: float, distance: float) -> DualSummary:
        """Scaling the dual point costs a fraction of the loss, as in the certificate."""
        loss = square / 2
        return build_dual_summary(correlation[None], loss=loss, residual_distance=distance, gap_scaling_derivative=loss)

    def build_projector(self, indices: Indices) -> Projector:
        def apply_weights(vector: Floats) -> Floats:
            weights, (product, zeros) = self.hessian_weights, np.zeros((2, *self.evaluation.predictions.shape))
            step = vector.reshape(product.shape)
            hessian.subtract_hessian_product(weights.curvatures, zeros, step, product, weights.scratch)
            if self._is_coupled:
                add_coupling_product(self.datafit.parameters, self._hessian_workspace, -step, product)
            hessian.take_intercept_newton_step(weights, product, np.empty(len(product)))
            return product.ravel()

        return super().build_projector(indices)._replace(apply_weights=apply_weights)

    def _build_preconditioner(self, indices: Indices, submatrix: ColumnSet) -> LinearMap:
        if self._is_coupled:
            gram = self._compute_coupled_hessian(submatrix, 0)
        else:
            gram = hessian.compute_hessian(self.hessian_weights.curvatures, self.get_model().columns.take(indices))
        return make_pseudoinverse_preconditioner(gram, self.column_norms[indices])
