"""Pathwise optimization of a smooth loss with a folded concave penalty.

The problem has local minima, so the solution at an alpha is defined by continuation from the null model, as in Breheny
and Huang (2011), "Coordinate descent algorithms for nonconvex penalized regression, with applications to biological
feature selection". The continuation always runs on the same grid. A requested alpha starts from the nearest grid point
above it, and is no start for any other, so its solution does not depend on which other alphas are requested.
Continuation leaves a local minimum only when that vanishes, which is after a lower one has appeared. So if one of the
next few grid points has a lower objective at a requested alpha, that alpha is solved again from there.

Each alpha takes proximal Newton steps on a working set, which grows by the excluded columns that violate stationarity.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.tolerances import ROUNDING_RTOL, estimate_dot_rounding, estimate_squares_rounding
from proxkit.core.types import Floats, Indices
from proxkit.design.base import Design
from proxkit.engines.batch import InitialPoint, PathBatch, PathStatus
from proxkit.engines.concave.quadratic_model import Curvature, QuadraticModel, Subproblem, WorkingColumns
from proxkit.engines.glm_path.newton_working_set import evaluate_initial_loss
from proxkit.terms.concave import ConcavePenalty
from proxkit.terms.datafit import Datafit, LossEvaluation
from proxkit.terms.groups import complete_groups

_GRID_RTOL = 1e-10
_LOOKAHEAD_FRACTION = 0.85  # Grid points down to this fraction of a requested alpha may improve its solution.
_CANDIDATE_FRACTION = 0.9  # A column joins the working set if it would enter at this fraction of alpha.
_MIN_GROWTH = 50
_STEP_OVERHEAD = 2e5  # Nanoseconds.
_MAX_MODEL_ITERATIONS = 30  # Between two evaluations of the loss.
_MAX_STALLED_STEPS = 8
_SEPARATION_STEP_COUNT = 4  # Consecutive steps that are long but barely decrease the objective.
_PROBE_STEP_SIZE = 50.0
_LONG_STEP = 0.1  # In units of the linear predictor.
_NEGLIGIBLE_DECREASE = 1e-6  # Relative to the null loss.


class Continuation(NamedTuple):
    null_model: InitialPoint | None
    alphas: Floats  # Decreasing from alpha_max.


class _Point(NamedTuple):
    """The loss at some coefficients of the working set. No array of a point is ever overwritten."""

    w: Floats
    loss: float
    rounding_error: float
    residual: Floats  # (outputs, rows)
    evaluation: LossEvaluation | None  # None for least squares.


class _State(NamedTuple):
    model: QuadraticModel
    point: _Point
    correlations: Floats  # Of the working set.
    entry_alphas: Floats | None = None  # Upper bounds for the excluded columns, if they are known at this point.
    damping: float = 0.0
    has_current_hessian: bool = True
    stale_cost: float = 0.0  # The modeled time of the steps since the Hessian was computed.
    separation_step_count: int = 0

    def compute_objective(self, alpha: float) -> float:
        return self.point.loss + self.model.columns.penalty.compute_value(self.point.w, alpha)


def solve_concave_path(
    solver: ConcaveSolver, continuation: Continuation, alphas: Floats, max_iter: int
) -> Iterator[PathBatch]:
    """Yield one batch for each of the positive, decreasing ``alphas``."""
    grid, requested = continuation.alphas, deque(alphas.tolist())
    solver.design.prepare_products(int(np.count_nonzero(grid >= alphas[-1])) + len(alphas))
    state, pending = solver.create_state(continuation.null_model), deque[tuple[float, PathBatch]]()
    max_alpha = grid[0] * (1 - _GRID_RTOL)  # From here on, the null model is the solution by definition.
    for grid_alpha in [*grid.tolist(), 0.0]:
        while requested and requested[0] > grid_alpha * (1 + _GRID_RTOL):
            pending.append((alpha := requested.popleft(), solver.solve(state, alpha, max_iter)[1]))
        while pending and (grid_alpha < _LOOKAHEAD_FRACTION * pending[0][0] or pending[0][0] >= max_alpha):
            yield pending.popleft()[1]
        if not (requested or pending):
            return
        is_requested = requested and requested[0] >= grid_alpha * (1 - _GRID_RTOL)
        state, grid_batch = solver.solve(state, requested[0] if is_requested else grid_alpha, max_iter)
        for index, (alpha, batch) in enumerate(list(pending) if grid_batch.status == "converged" else ()):
            if state.compute_objective(alpha) < batch.fun[0] * (1 - _GRID_RTOL):
                other = solver.solve(state, alpha, max_iter)[1]
                pending[index] = alpha, other if other.status == "converged" else batch
        if is_requested:
            pending.append((requested.popleft(), grid_batch))


class ConcaveSolver:
    """An array ``loss`` means ``|loss - Z w|^2 / 2``.

    Stationarity is the largest distance of a column's correlation from the penalty's subdifferential, relative to the
    norms of the column and of the residual. The intercept counts as a column.
    """

    def __init__(self, design: Design, loss: Datafit | Floats, penalty: ConcavePenalty, tol: float) -> None:
        self.design, self._loss, self._penalty, self._tol = design, loss, penalty, tol
        self._groups, (l1, _, lower, upper) = penalty.groups if penalty.has_groups else None, penalty.convex
        is_free = (lower < upper) & (design.column_norms > 0)
        self._can_increase, self._can_decrease = 1.0 * (is_free & (upper > 0)), -1.0 * (is_free & (lower < 0))
        self._is_required = (is_free & (l1 + penalty.groups.weights == 0)) | (lower > 0) | (upper < 0)
        self._inverse_l1 = 1 / np.where(l1 > 0, l1, np.inf)
        self._null_loss = self._null_residual_norm = 0.0
        self._can_have_separation = isinstance(loss, Datafit) and loss.can_have_separation
        # An exponential has a rounding error even at a prediction of zero, unlike a loss of the residuals.
        self._prediction_unit = float(isinstance(loss, Datafit) and not loss.rounding_curvature)

    def create_state(self, null_model: InitialPoint | None) -> _State:
        design, loss = self.design, self._loss
        w = self._penalty.convex.project_zero_onto_bounds() if null_model is None else null_model.coefs
        is_included = self._is_required | (w != 0)
        is_included[design.column_norms.argmax()] |= not is_included.any()  # A working set cannot be empty.
        columns = self._take_columns(np.flatnonzero(complete_groups(self._groups, is_included)), None)
        intercepts = evaluate_initial_loss(design, loss, null_model).intercepts if isinstance(loss, Datafit) else None
        point = self._evaluate_point(columns, w[columns.indices], intercepts)
        self._null_loss, self._null_residual_norm = point.loss, float(np.linalg.norm(point.residual))
        model = QuadraticModel(design, columns, self._evaluate_curvature(point, 0.0), None)
        return _State(model, point, _correlate_columns(columns, point))

    def _take_columns(self, indices: Indices, previous: WorkingColumns | None) -> WorkingColumns:
        matrix = self.design.take_columns(indices, None if previous is None else previous.matrix)
        return WorkingColumns(indices, matrix, self._penalty.take(indices))

    def _evaluate_point(self, columns: WorkingColumns, w: Floats, intercepts: Floats | None) -> _Point:
        predictions = columns.matrix.apply_forward(w[None]).reshape(-1, len(self.design.sqrt_weights))
        if isinstance(self._loss, Datafit):
            assert intercepts is not None
            evaluation = self._loss.evaluate_loss(predictions + self._loss.offset, intercepts)
            return _Point(w, evaluation.value[0], evaluation.rounding_error[0], evaluation.residual, evaluation)
        residual = self._loss.reshape(predictions.shape) - predictions
        norm = float(np.linalg.norm(residual))
        return _Point(w, norm**2 / 2, estimate_squares_rounding(self._null_residual_norm, norm), residual, None)

    def _evaluate_curvature(self, point: _Point, damping: float) -> Curvature | None:
        if not isinstance(self._loss, Datafit) or point.evaluation is None:
            return None
        return Curvature.evaluate(self.design, self._loss, point.evaluation, damping)

    def _estimate_entry_alphas(self, state: _State) -> Floats:
        """For each excluded column, an upper bound on the alpha below which it violates stationarity."""
        if state.entry_alphas is not None:
            return state.entry_alphas
        columns, residual = state.model.columns.indices, state.point.residual
        if len(columns) == self.design.shape[1] or not residual.any():
            return np.zeros(self.design.shape[1])
        if self.design.is_centered:  # The estimate assumes this.
            unit = self.design.sqrt_weights / np.linalg.norm(self.design.sqrt_weights)
            residual = residual - np.outer(residual @ unit, unit)
        norm = float(np.linalg.norm(residual)) or 1.0
        estimates, scale, error = self.design.estimate_correlations(residual.reshape(1, -1) / norm)
        correlations = estimates[0] * scale
        magnitudes = np.maximum(correlations * self._can_increase, correlations * self._can_decrease)
        magnitudes += error * np.maximum(self._can_increase, -self._can_decrease)
        magnitudes *= norm
        magnitudes[columns] = 0.0
        if self._groups is None:
            return magnitudes * self._inverse_l1
        return self._groups.compute_entry_alphas(magnitudes, self._penalty.convex.l1)

    def _update_working_set(self, state: _State, alpha: float) -> _State:
        """Add the columns that are nearest to entering."""
        model, point, entry_alphas = state.model, state.point, self._estimate_entry_alphas(state)
        indices, w, support_size = model.columns.indices, point.w, int(np.count_nonzero(point.w))
        new = np.flatnonzero(entry_alphas > _CANDIDATE_FRACTION * alpha)
        if not len(new):
            return state._replace(entry_alphas=entry_alphas)
        if len(new) > (limit := _MIN_GROWTH + support_size):  # Ties keep the groups complete.
            new = new[entry_alphas[new] >= np.partition(entry_alphas[new], -limit)[-limit]]
        entry_alphas = entry_alphas.copy()
        entry_alphas[new] = 0.0
        columns = self._take_columns(np.concatenate([indices, new]), model.columns)
        point = point._replace(w=np.concatenate([w, np.zeros(len(new))]))
        model = QuadraticModel(self.design, columns, model.curvature, model)
        correlations = _correlate_columns(columns, point)
        return state._replace(model=model, point=point, correlations=correlations, entry_alphas=entry_alphas)

    def _measure_violation(self, state: _State, alpha: float) -> tuple[float, float]:
        """The violation of stationarity on the working set, per unit of column norm, and its rounding error."""
        model, (w, _, _, residual, evaluation), sqrt_weights = state.model, state.point, self.design.sqrt_weights
        violation = model.compute_violation(w, state.correlations, alpha)
        if evaluation is None or model.curvature is None:
            magnitude = self._null_residual_norm + np.linalg.norm(w * model.columns.matrix.column_norms)
        else:
            errors = np.abs(evaluation.predictions) + self._prediction_unit * sqrt_weights
            magnitude = np.linalg.norm(model.curvature.weights.curvatures * errors) + np.linalg.norm(residual)
            if self.design.is_centered:
                violation = max(violation, np.abs(residual @ sqrt_weights).max() / np.linalg.norm(sqrt_weights))
        return violation, float(4 * estimate_dot_rounding(residual.size) * magnitude)

    def solve(self, state: _State, alpha: float, max_iter: int) -> tuple[_State, PathBatch]:
        """Continue from ``state``, which stays valid, to a stationary point at ``alpha``."""
        state, iteration_count, stalled_count, previous = self._update_working_set(state, alpha), 0, 0, np.inf
        while True:
            violation, rounding = self._measure_violation(state, alpha)
            is_separated = state.separation_step_count >= _SEPARATION_STEP_COUNT
            scale = self._null_residual_norm if is_separated else float(np.linalg.norm(state.point.residual))
            tolerance = self._tol * scale + rounding
            is_stationary = violation <= tolerance and (is_separated or not state.separation_step_count)
            if is_stationary or iteration_count >= max_iter or stalled_count >= _MAX_STALLED_STEPS:
                state = state._replace(entry_alphas=(entry_alphas := self._estimate_entry_alphas(state)))
                if not (entry_alphas > alpha).any():
                    break
                state, previous = self._update_working_set(state, alpha), np.inf
                continue
            is_diverging = 0 < state.separation_step_count < _SEPARATION_STEP_COUNT
            tolerance = rounding if is_diverging else max(tolerance / 10, rounding)
            if state.point.evaluation is not None:  # The model is not exact.
                state = self._refresh_hessian(state, is_slow=is_diverging or violation > previous / 2)
                tolerance = max(violation / 100, tolerance)
            limit = min(_MAX_MODEL_ITERATIONS, max_iter - iteration_count)
            state, count, has_progress = self._take_step(state, alpha, tolerance / 2, limit)
            stalled_count = 0 if has_progress or violation < previous / 2 else stalled_count + 1
            iteration_count, previous = iteration_count + count, violation
        status: PathStatus = "max_iter" if iteration_count >= max_iter else "stalled"
        status = "unattained" if is_separated else "converged" if is_stationary else status
        stationarity = max(violation - rounding, 0.0) / (scale or 1.0)
        return state, self._create_batch(state, alpha, status, max(iteration_count, 1), stationarity)

    def _refresh_hessian(self, state: _State, is_slow: bool) -> _State:
        """Compute a new Hessian if the steps converge slowly, or have cost as much as that."""
        model = state.model
        if state.has_current_hessian or not (is_slow or state.stale_cost >= model.setup_cost):
            return state
        model = QuadraticModel(self.design, model.columns, self._evaluate_curvature(state.point, state.damping), None)
        return state._replace(model=model, has_current_hessian=True, stale_cost=0.0)

    def _take_step(self, state: _State, alpha: float, tolerance: float, max_iter: int) -> tuple[_State, int, bool]:
        """Also return the iteration count, and whether the objective decreased by more than its rounding error.

        A shorter step along the same line need not descend under a concave penalty. So a rejected step is solved again
        with a multiple of the Hessian, which is the same as a fraction of the gradient and of the penalty.
        """
        model, base = state.model, state.point
        penalty, count, step_size = model.columns.penalty, 0, 1.0
        base_fun = state.compute_objective(alpha)
        rounding_error = base.rounding_error + ROUNDING_RTOL * base_fun
        while True:
            w, descent_state = (
                base.w.copy(),
                model.build_state(step_size * base.residual, step_size * state.correlations),
            )
            count += model.minimize(w, descent_state, Subproblem(alpha, step_size, tolerance, max_iter))
            intercepts = None
            if base.evaluation is not None:
                intercepts = base.evaluation.intercepts + model.compute_intercept_step(
                    step_size * base.residual, w - base.w
                )
            point = self._evaluate_point(model.columns, w, intercepts)
            decrease = base_fun - point.loss - penalty.compute_value(w, alpha)
            if decrease >= -rounding_error:
                break
            if base.evaluation is None or step_size < 1e-12:
                return state, count, False
            if not state.has_current_hessian:
                return self._refresh_hessian(state, True), count, True
            step_size /= 4
        damping = min(max(10 * state.damping, 1e-3), 1.0) if step_size < 1 else state.damping / 10
        separation_step_count = self._count_separation_steps(state, point, alpha, decrease)
        stale_cost = state.stale_cost + model.costs.sweep + _STEP_OVERHEAD
        correlations = _correlate_columns(model.columns, point)
        new_state = _State(model, point, correlations, None, damping, False, stale_cost, separation_step_count)
        return new_state, count, decrease > rounding_error

    def _count_separation_steps(self, state: _State, point: _Point, alpha: float, decrease: float) -> int:
        """Where the penalty is flat, coefficients that separate rows grow without bound, for ever smaller gains.

        A distant optimum looks the same for a few steps, but there the objective rises again further along the step.
        """
        old, new, count = state.point.evaluation, point.evaluation, state.separation_step_count
        if old is None or new is None or count >= _SEPARATION_STEP_COUNT or not self._can_have_separation:
            return count
        is_long = (np.abs(new.predictions - old.predictions) > _LONG_STEP * self.design.sqrt_weights).any()
        if not (is_long and decrease <= _NEGLIGIBLE_DECREASE * self._null_loss):
            return 0
        if count + 1 < _SEPARATION_STEP_COUNT:
            return count + 1
        columns, (_, _, lower, upper) = state.model.columns, state.model.columns.penalty.convex
        w = np.clip(point.w + _PROBE_STEP_SIZE * (point.w - state.point.w), lower, upper)
        probe = self._evaluate_point(columns, w, new.intercepts + _PROBE_STEP_SIZE * (new.intercepts - old.intercepts))
        fun, probe_fun = (state._replace(point=candidate).compute_objective(alpha) for candidate in (point, probe))
        return count + (probe_fun <= fun)

    def _create_batch(self, state: _State, alpha: float, status: PathStatus, count: int, residual: float) -> PathBatch:
        indices, point = state.model.columns.indices, state.point
        support = np.flatnonzero(point.w)
        columns, coefs = indices[support], point.w[None, support]
        intercepts = 0.0 if point.evaluation is None else point.evaluation.intercepts
        intercepts = intercepts - coefs @ self.design.get_output_means(columns)
        fun, gap, error, stationarity = np.array(
            [[state.compute_objective(alpha)], [np.nan], [point.rounding_error], [residual]]
        )
        return PathBatch(columns, coefs, fun, gap, error, np.array([count]), 1, status, intercepts, stationarity)


def _correlate_columns(columns: WorkingColumns, point: _Point) -> Floats:
    return np.ascontiguousarray(columns.matrix.apply_adjoint(point.residual.reshape(1, -1))[0])
