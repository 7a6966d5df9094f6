"""The compiled in-memory driver of the proximal Newton method, whose rules are in `step_control`.

A step is `prepare_newton_step`, a subproblem solve and `finish_newton_step`. The Hessian is reused across steps and
alphas until the estimated cost of the extra steps reaches that of a new one.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, shared_kernel, vector_kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.design.base import ColumnStorage
from proxkit.engines.glm_path import hessian
from proxkit.engines.glm_path import step_control as control
from proxkit.engines.glm_path.hessian import subtract_multiple
from proxkit.engines.glm_path.step_control import NewtonState
from proxkit.engines.quadratic.active_set import ActiveSetState, AlphaBatch, solve_active_set_path
from proxkit.engines.quadratic.hessian_operator import HessianOperator, add_scaled_column, dot_column
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.engines.quadratic.path_extrapolation import HISTORY_LENGTH, PathHistory, extrapolate_solution
from proxkit.terms import datafit
from proxkit.terms.datafit import DatafitParameters, LossEvaluation
from proxkit.terms.groups import Groups, compute_penalty_value
from proxkit.terms.penalty import Penalty, clip

BATCH_FINISHED, NEEDS_GRAM, NEEDS_LARGER_FACTOR = range(3)  # The exit codes of `run_newton_iterations`.
_MAX_BACKTRACKS = 40
_MAX_FORCING_TOL = 1e-2
_SUBPROBLEM_TOL_FRACTION = 0.6


class QuadraticModel(NamedTuple):
    """The quadratic model of a loss at ``base_coef`` on the working set, with the work arrays of a step."""

    datafit: DatafitParameters
    evaluation: LossEvaluation
    hessian_weights: hessian.HessianWeights
    columns: hessian.HessianColumns
    penalty: Penalty
    groups: Groups
    base_coef: Floats
    trial_coef: Floats
    intercept_step: Floats
    centered_residual: Floats  # The residual of the model after `intercept_step`.
    base_predictions: Floats
    trial_predictions: Floats
    hessian_workspace: Floats  # For a coupling kernel, the loss's workspace at the Hessian's point; otherwise empty.
    has_coupling: bool  # Whether the subproblem's Hessian includes the coupling between the rows.


class BatchSolution(NamedTuple):
    """One entry per alpha. ``history`` holds the coefficients, and caches the predictions and then the intercepts."""

    alphas: Floats
    history: PathHistory
    dual_points: Floats
    losses: Floats
    rounding_errors: Floats
    fenchel_young_gaps: Floats
    iteration_counts: Indices


class ActiveSetSubproblem(NamedTuple):
    """What `run_newton_iterations` needs to solve subproblems without returning to Python."""

    correlation: Floats
    gram: Floats
    active_set: ActiveSetState
    target_norm: float


class SmallHessian(NamedTuple):
    """What `run_newton_iterations` needs to replace the Gram matrix itself."""

    operator: HessianOperator
    descent_state: Floats  # Empty if the matrix is too large for that.


@kernel
def run_newton_iterations(
    state: NewtonState, model: QuadraticModel, batch: BatchSolution, w: Floats, subproblem: ActiveSetSubproblem,
    small_hessian: SmallHessian | None,
) -> int:  # fmt: skip
    """Take steps with exact subproblem solves, for problems so small that Python overhead would dominate.

    The model must be prepared on entry, and is prepared on exit unless the code is ``BATCH_FINISHED``.
    """
    correlation, gram, active_set, target_norm = subproblem
    columns, counts, solution = model.columns, np.zeros(1, np.intp), np.empty((1, len(w)))
    iterate, predictions = Iterate(w, correlation, columns.norms, model.penalty), model.trial_predictions.reshape(-1)
    while True:
        apply_adjoint(columns, model.centered_residual, correlation)
        counts[0], step = 0, AlphaBatch(batch.alphas[state.alpha_index : state.alpha_index + 1], solution, counts)
        tol, max_iter = state.subproblem_tol, state.max_iterations - state.iteration_count
        _, _, is_solved = solve_active_set_path(gram, iterate, target_norm, active_set, step, tol, max_iter)
        for i in range(len(predictions)):
            predictions[i] = 0.0
        _add_product(columns.storage, columns.output_indices, w, model.trial_predictions)
        state.iteration_count += max(counts[0], 1)
        if finish_newton_step(state, model, batch, w, is_solved, True):
            return BATCH_FINISHED
        if prepare_newton_step(state, model, batch, w):
            if small_hessian is None:
                return NEEDS_GRAM
            if not len(small_hessian.descent_state):
                return NEEDS_GRAM
            hessian.compute_small_hessian(small_hessian.operator, 0, small_hessian.descent_state, gram)
            hessian.regularize_diagonal(gram, 0, columns, EPS * (16 + len(model.datafit.sqrt_weights) ** 0.5))
            active_set.free_count[0] = 0
        if active_set.free_count[0] == len(active_set.free_set.free_indices) < len(w):
            return NEEDS_LARGER_FACTOR


@shared_kernel
def prepare_newton_step(state: NewtonState, model: QuadraticModel, batch: BatchSolution, w: Floats) -> bool:
    """Build the model at ``w``, except for its correlations. Return whether the Hessian is new."""
    weights = model.hessian_weights
    if not state.is_alpha_initialized:
        _initialize_alpha(state, model, batch, w)
    state.has_new_hessian = state.stale_hessian_cost >= state.setup_cost or state.tol == 0
    if state.has_new_hessian:
        if state.setup_cost > 0:  # Otherwise the Hessian is replaced because that is free, not because it is stale.
            state.mean_hessian_age = (state.mean_hessian_age + min(state.hessian_age, 16)) / 2
        state.stale_hessian_cost, state.hessian_age = 0.0, 0
        update_hessian(model, state.hessian_damping, state.has_intercepts)
    _copy_prefix(model.evaluation.residual, model.centered_residual)
    hessian.take_intercept_newton_step(weights, model.centered_residual, model.intercept_step)
    _copy_prefix(w, model.base_coef)
    state.hessian_age += 1
    state.subproblem_tol = max(_SUBPROBLEM_TOL_FRACTION * state.tol, state.forcing_tol)
    return state.has_new_hessian


@kernel
def update_hessian(model: QuadraticModel, damping: float, has_intercepts: bool) -> None:
    datafit.compute_hessian_weights(model.datafit, model.evaluation, damping, model.hessian_weights.curvatures)
    _copy_prefix(model.evaluation.workspace, model.hessian_workspace)
    if has_intercepts:
        hessian.compute_intercept_inverse_factor(model.hessian_weights)
    hessian.compute_coupling_and_norms(model.hessian_weights, model.columns)


@kernel
def _initialize_alpha(state: NewtonState, model: QuadraticModel, batch: BatchSolution, w: Floats) -> None:
    alpha, row = batch.alphas[state.alpha_index], HISTORY_LENGTH + state.alpha_index
    penalty, groups = model.penalty, model.groups
    scratch_coef = model.base_coef  # Unused until `prepare_newton_step` writes the new base point.
    state.is_extrapolated = alpha < state.alpha and extrapolate_solution(
        batch.history, row, alpha, True, penalty, groups, model.trial_coef, scratch_coef
    )
    if alpha != state.alpha:
        state.separation_step_count = state.stalled_step_count = 0
    state.alpha, state.min_gap, state.iteration_count, state.is_alpha_initialized = alpha, np.inf, 0, True
    state.fun = model.evaluation.value[0] + alpha * compute_penalty_value(penalty, groups, w)
    state.forcing_tol = 0.0 if state.is_extrapolated else _MAX_FORCING_TOL
    if state.is_extrapolated:
        _try_extrapolated_point(state, model, batch.history.affine_images[row], scratch_coef, w)
    state.should_check_separation = False
    for j in range(len(w) if state.can_have_separation else 0):
        weight = penalty.l1[j] + penalty.l2[j] + (groups.weights[j] if len(groups.weights) else 0.0)
        state.should_check_separation |= model.columns.design_norms[j] > 0 and alpha * weight == 0


@kernel
def _try_extrapolated_point(
    state: NewtonState, model: QuadraticModel, image: Floats, scratch_coef: Floats, w: Floats
) -> None:
    """Move to ``model.trial_coef`` if that decreases the objective.

    ``scratch_coef`` is the extrapolation before clipping at zero and the bounds, and is overwritten by the change
    that clipping makes. ``image`` holds its predictions and then its intercepts.
    """
    evaluation, coef = model.evaluation, model.trial_coef
    _copy_prefix(evaluation.predictions, model.base_predictions)
    _copy_prefix(image, evaluation.predictions)
    for j in range(len(w)):
        scratch_coef[j] = coef[j] - scratch_coef[j]
    _add_product(model.columns.storage, model.columns.output_indices, scratch_coef, evaluation.predictions)
    penalty = state.alpha * compute_penalty_value(model.penalty, model.groups, coef)
    fun = datafit.evaluate_loss(model.datafit, evaluation) + penalty
    if fun < state.fun:
        state.fun = fun
        _copy_prefix(coef, w)
        _copy_prefix(image[evaluation.predictions.size :], evaluation.intercepts)
    else:
        _copy_prefix(model.base_predictions, evaluation.predictions)
        datafit.evaluate_loss(model.datafit, evaluation)


@shared_kernel
def finish_newton_step(
    state: NewtonState, model: QuadraticModel, batch: BatchSolution, w: Floats, is_solved: bool, uses_active_set: bool
) -> bool:
    """Run the line search and the termination test. Return whether the batch ends.

    The subproblem solver reached ``w``, and ``model.trial_predictions`` is ``Z w``.
    """
    evaluation, theta, base_fun = model.evaluation, batch.dual_points[state.alpha_index], state.fun
    _complete_step(model, w, theta)
    step_size = _run_line_search(state, model, w)
    gap = datafit.compute_fenchel_young_gap(model.datafit, evaluation, theta)
    decrease, rounding_error = base_fun - state.fun, evaluation.rounding_error[0]
    is_solved &= step_size == 1 and (uses_active_set or state.subproblem_tol == _SUBPROBLEM_TOL_FRACTION * state.tol)
    allowed_error = rounding_error * (1e-6 if state.tol == 0 else 0.5)
    max_gap = (0.9 if uses_active_set else 0.4) * state.tol * state.fun + allowed_error
    is_long, weights = False, model.hessian_weights
    if state.should_check_separation:
        is_long = control.count_large_changes(evaluation.predictions, model.base_predictions, weights.sqrt_weights) > 0
        if is_long or not (state.has_new_hessian or state.is_extrapolated):
            state.stale_hessian_cost = np.inf
    suboptimality = control.estimate_suboptimality(gap, decrease)
    is_slow = step_size < 1 or not suboptimality < state.min_gap / 5
    if not control.record_step(state, decrease, rounding_error, gap, is_solved and gap <= max_gap, is_long):
        state.stale_hessian_cost += np.inf if control.update_damping(state, step_size) or is_slow else state.step_cost
        progress = max(min(suboptimality, decrease), 0.0)
        state.forcing_tol = min(progress / (10 * state.fun), _MAX_FORCING_TOL) if state.fun > 0 else 0.0
        if state.iteration_count < state.max_iterations:
            return False
    if step_size < 1 or not gap < np.inf:  # The model's dual point can be far off, unlike the residual of the loss.
        _copy_prefix(evaluation.residual, theta)
        hessian.take_intercept_newton_step(weights, theta, model.intercept_step)
        gap = datafit.compute_fenchel_young_gap(model.datafit, evaluation, theta)
    _store_solution(state, evaluation, batch, w, gap)
    return state.alpha_index == len(batch.alphas) or not state.is_finished or control.is_separation_detected(state)


@kernel
def _store_solution(
    state: NewtonState, evaluation: LossEvaluation, batch: BatchSolution, w: Floats, gap: float
) -> None:
    index, history, row = state.alpha_index, batch.history, HISTORY_LENGTH + state.alpha_index
    history.alphas[row] = state.alpha if state.is_finished and not state.is_low_accuracy_solve else np.nan
    history.is_provisional[row] = False
    _copy_prefix(w, history.coefs[row])
    _copy_prefix(evaluation.predictions, history.affine_images[row])
    _copy_prefix(evaluation.intercepts, history.affine_images[row, evaluation.predictions.size :])
    batch.losses[index], batch.rounding_errors[index] = evaluation.value[0], evaluation.rounding_error[0]
    batch.fenchel_young_gaps[index] = gap if gap < np.inf else np.inf  # NaN becomes infinity.
    batch.iteration_counts[index] = state.iteration_count
    state.alpha_index, state.is_alpha_initialized = index + 1, False


@kernel
def _complete_step(model: QuadraticModel, w: Floats, theta: Floats) -> None:
    """Add the intercepts and the offset to ``model.trial_predictions``, and write the model's residual to ``theta``."""
    evaluation, weights, columns, step = model.evaluation, model.hessian_weights, model.columns, model.intercept_step
    trial, base_coef, sqrt_weights = model.trial_predictions, model.base_coef, model.datafit.sqrt_weights
    count, n = trial.shape
    absorbed = np.zeros(count)
    for j in range(len(w)):  # The coupling is that of the uncentered columns.
        subtract_multiple(absorbed, base_coef[j] - w[j], columns.intercept_coupling[j], count)
        step[columns.output_indices[j]] += (w[j] - base_coef[j]) * columns.storage.mean[j]
    for k in range(count):
        subtract_multiple(step, absorbed[k], weights.intercept_whitening[k], count)
    for k in range(count):
        row, intercept, offset = trial[k], evaluation.intercepts[k] + step[k], model.datafit.offset
        for i in range(n):
            row[i] += intercept * sqrt_weights[i] + offset[i]
    _copy_prefix(evaluation.residual, theta)
    hessian.subtract_hessian_product(weights.curvatures, trial, evaluation.predictions, theta, weights.scratch)
    if model.has_coupling:
        change = model.base_predictions  # Unused until the line search.
        _copy_prefix(trial, change)
        subtract_multiple(change[0], 1.0, evaluation.predictions[0], n)
        datafit.add_coupling_product(model.datafit, model.hessian_workspace, change, theta)
    hessian.take_intercept_newton_step(weights, theta, absorbed)


@kernel
def _run_line_search(state: NewtonState, model: QuadraticModel, w: Floats) -> float:
    """Backtrack from ``w`` toward ``model.base_coef``, and return the accepted step size, which may be zero."""
    evaluation, base, trial = model.evaluation, model.base_predictions, model.trial_predictions
    _copy_prefix(evaluation.predictions, base)
    _copy_prefix(w, model.trial_coef)
    base_fun, base_loss, error = state.fun, evaluation.value[0], evaluation.rounding_error[0]
    penalty, step_size = state.alpha * compute_penalty_value(model.penalty, model.groups, w), 1.0
    loss_decrease = _compute_linear_decrease(evaluation.residual.reshape(-1), trial.reshape(-1), base.reshape(-1))
    predicted = max(loss_decrease + (base_fun - base_loss) - penalty, 0.0)
    for attempt in range(1, _MAX_BACKTRACKS + 2):
        _interpolate_arrays(base.reshape(-1), trial.reshape(-1), step_size, evaluation.predictions.reshape(-1))
        state.fun = datafit.evaluate_loss(model.datafit, evaluation) + penalty
        if step_size == 0 or control.has_sufficient_decrease(state, state.fun, base_fun, step_size, predicted, error):
            break
        step_size = control.reduce_step_size(state, step_size) if attempt < _MAX_BACKTRACKS else 0.0
        _interpolate_arrays(model.base_coef, model.trial_coef, step_size, w)
        for j in range(len(w)):
            w[j] = clip(w[j], model.penalty.lower[j], model.penalty.upper[j])
        penalty = state.alpha * compute_penalty_value(model.penalty, model.groups, w)
    if step_size:
        subtract_multiple(evaluation.intercepts, -step_size, model.intercept_step, len(trial))
    return step_size


@shared_kernel
def _add_product(storage: ColumnStorage, output_indices: Indices, coefs: Floats, out: Floats) -> None:
    """``out += Z coefs``, with one row of ``out`` per output."""
    values, rows, start, stop, mean, sqrt_weights = storage
    shifts = np.zeros(len(out))
    for j in range(len(coefs)):
        if coefs[j] != 0:
            add_scaled_column(values, rows, start[j], stop[j], coefs[j], out[output_indices[j]])
            shifts[output_indices[j]] += coefs[j] * mean[j]
    for k in range(len(out)):
        if shifts[k] != 0:
            subtract_multiple(out[k], shifts[k], sqrt_weights, len(sqrt_weights))


@shared_kernel
def apply_adjoint(columns: hessian.HessianColumns, centered_residual: Floats, out: Floats) -> None:
    """``out = Z' centered_residual``. The column means drop out, since the residual is centered."""
    values, rows, start, stop, _, _ = columns.storage
    for j in range(len(out)):
        residual = centered_residual[columns.output_indices[j]]
        out[j] = dot_column(values, rows, start[j], stop[j], residual) if columns.design_norms[j] > 0 else 0.0


@vector_kernel
def _compute_linear_decrease(residual: Floats, trial: Floats, base: Floats) -> float:
    total = 0.0
    for i in range(len(trial)):
        total += residual[i] * (trial[i] - base[i])
    return total


@kernel
def _copy_prefix(source: Floats, target: Floats) -> None:
    """Copy as many leading entries as both contiguous arrays have."""
    _copy_vector(source.reshape(-1), target.reshape(-1))  # One loop for all numbers of dimensions.


@shared_kernel
def _copy_vector(source: Floats, target: Floats) -> None:
    for i in range(min(len(source), len(target))):
        target[i] = source[i]


@kernel
def _interpolate_arrays(start: Floats, end: Floats, fraction: float, out: Floats) -> None:
    _copy_vector(end if fraction == 1 else start, out)
    if 0 < fraction < 1:
        subtract_multiple(out, fraction, start, len(out))
        subtract_multiple(out, -fraction, end, len(out))
