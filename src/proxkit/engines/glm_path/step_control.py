"""The rules of the proximal Newton method: step acceptance, Hessian damping, separation detection and termination.

The method is that of Lee, Sun and Saunders (2014), "Proximal Newton-type methods for minimizing composite functions",
with a damped Hessian: each loss moves its rows' curvatures toward conservative values, which keeps them positive.

Each rule is a compiled function of one `NewtonState` and of scalar reductions over the rows, so it does not depend
on where the rows are. Two drivers compute the reductions and schedule the steps:

- `glm_path.prox_newton_kernels`, for dense and sparse rows in memory, minimizes floating-point operations.
- `partitioned.prox_newton`, for blocks of rows, minimizes communication rounds.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats

OVERFLOW_MESSAGE = "the loss overflows at the start; check the bounds, the offset and the size of X"

LONG_STEP_THRESHOLD = 0.3  # A step is long if it changes some prediction by more than this.


class NewtonTuning(NamedTuple):
    """The constants of the rules."""

    armijo_fraction: float
    backtracking_factor: float
    min_raised_damping: float
    separation_rtol: float  # Separation is detected after `max_separation_steps` consecutive long steps that each
    max_separation_steps: int  # decrease the objective by less than `separation_rtol * null_loss`.
    max_stalled_steps: int


# Partitioned fits use other thresholds to save communication rounds.
IN_MEMORY_TUNING = NewtonTuning(0.1, 0.5, 1e-6, separation_rtol=1e-7, max_separation_steps=6, max_stalled_steps=3)
PARTITIONED_TUNING = NewtonTuning(0.3, 0.4, 1e-4, separation_rtol=1e-8, max_separation_steps=3, max_stalled_steps=12)


class NewtonState(np.void):  # type: ignore[misc]
    """The scalars that persist between steps: a NumPy record, so that both Python and kernels can update it."""

    tuning: NewtonTuning
    alpha: float
    fun: float  # The objective at the iterate.
    tol: float
    null_loss: float  # The loss without features, which sets the scale of a negligible decrease.
    min_gap: float
    hessian_damping: float  # From 0 for the exact Hessian to 1 for a conservative one.
    min_damping: float
    has_new_hessian: bool
    iteration_count: int
    max_iterations: int
    stalled_step_count: int
    should_check_separation: bool  # Whether the loss can have separation, and a feature is unpenalized.
    separation_step_count: int
    is_finished: bool

    # Only the in-memory scheduler uses the remaining fields. Costs are estimates in nanoseconds.
    alpha_index: int
    is_alpha_initialized: bool
    is_extrapolated: bool  # Whether the path history gave an initial point for this alpha.
    is_low_accuracy_solve: bool
    has_intercepts: bool
    can_have_separation: bool
    forcing_tol: float  # The looser subproblem tolerance that suffices far from the solution.
    subproblem_tol: float
    step_cost: float
    setup_cost: float  # Of computing and factorizing a new Hessian.
    stale_hessian_cost: float  # Of the steps that a new Hessian might have saved.
    hessian_age: int  # The number of steps with the current Hessian.
    mean_hessian_age: float

    if not TYPE_CHECKING:  # Attribute access as on `numpy.record`, which is several times slower.
        __setattr__ = np.void.__setitem__

        def __getattr__(self, name):
            return self[name] if name in _FIELDS else super().__getattribute__(name)


_FIELDS = NewtonState.__annotations__ | {"tuning": list(NewtonTuning.__annotations__.items())}
_STATE_DTYPE = np.dtype((NewtonState, np.dtype(list(_FIELDS.items()), align=True)))


def create_newton_state(tuning: NewtonTuning, min_damping: float) -> NewtonState:
    state = np.zeros(1, _STATE_DTYPE)[0]
    state.alpha = state.min_gap = np.inf
    state.tuning, state.hessian_damping, state.min_damping = tuning, min_damping, min_damping
    return state


@kernel
def has_sufficient_decrease(
    state: NewtonState, value: float, base_value: float, step_size: float, predicted: float, rounding_error: float
) -> bool:
    """The Armijo condition, relaxed by the rounding error. ``predicted`` is the decrease for a step size of 1."""
    return value <= base_value * (1 + 1e-14) - state.tuning.armijo_fraction * step_size * predicted + rounding_error


@kernel
def reduce_step_size(state: NewtonState, step_size: float) -> float:
    """Return the step size to try after ``step_size`` was rejected."""
    return step_size * (state.tuning.backtracking_factor if step_size > 0.1 else 0.25)


@kernel
def update_damping(state: NewtonState, step_size: float) -> bool:
    """Raise the damping after a short step and lower it after a full step. Return whether it changed."""
    damping = state.hessian_damping
    if step_size < 0.3:
        state.hessian_damping = min(max(damping / step_size, state.tuning.min_raised_damping), 1.0)
    elif step_size == 1:
        state.hessian_damping = damping / 10 if damping > 1e-6 else state.min_damping
    return state.hessian_damping != damping


@vector_kernel
def count_large_changes(predictions: Floats, base_predictions: Floats, sqrt_weights: Floats) -> int:
    """Count the predictions that changed by more than a Newton step changes them near an optimum."""
    count = 0
    for k in range(len(predictions)):
        for i in range(len(sqrt_weights)):
            count += abs(predictions[k, i] - base_predictions[k, i]) > LONG_STEP_THRESHOLD * sqrt_weights[i]
    return count


@kernel
def record_step(
    state: NewtonState, decrease: float, rounding_error: float, gap: float, is_gap_small: bool, is_long_step: bool
) -> bool:
    """Record a step, and return ``state.is_finished``: whether the method converged, stalled or found separation.

    The gap also closes near an infimum that is not attained, so convergence needs a short step as well.
    """
    is_diverging = state.should_check_separation and is_long_step
    has_progress = decrease > rounding_error or gap < state.min_gap / 2 or is_diverging
    state.stalled_step_count = 0 if has_progress else state.stalled_step_count + state.has_new_hessian
    state.min_gap = min(state.min_gap, estimate_suboptimality(gap, decrease))
    if state.should_check_separation:
        is_negligible = decrease < state.tuning.separation_rtol * state.null_loss
        state.separation_step_count = state.separation_step_count + is_negligible if is_long_step else 0
    is_stalled = state.stalled_step_count >= state.tuning.max_stalled_steps
    state.is_finished = (is_gap_small and not is_diverging) or is_stalled or is_separation_detected(state)
    return state.is_finished


@kernel
def estimate_suboptimality(gap: float, decrease: float) -> float:
    """Outside the dual domain the gap is infinite, and the last decrease of the objective replaces it."""
    return gap if gap < np.inf else decrease


@kernel
def is_separation_detected(state: NewtonState) -> bool:
    """Whether the steps show that the objective has no minimizer."""
    return state.separation_step_count >= state.tuning.max_separation_steps
