"""The Fenchel duality gap of ``smooth losses + penalty``. It depends only on the problem, so every solver gets it.

With ``z = A x - b``, any dual point ``theta`` and the correlations ``c = A' theta``, the error at ``x`` is at most the
sum of the Fenchel-Young gaps ``[f(z) + f*(-theta) + theta'z] + [g(x) + g*(c) - c'x]``. ``-theta`` is the gradient of
the losses. It is projected if some directions are unpenalized, and then scaled into the domains of the conjugates.
"""

import math

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import (
    broadcast_like,
    compute_inner,
    compute_nonnegative_max,
    divide_or_zero,
    get_namespace,
    norm,
)
from proxkit.core.result import State
from proxkit.core.tolerances import EPS, ROUNDING_RTOL, estimate_dot_rounding, estimate_factorization_rounding
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.planning.stacked_operator import StackedOperator, apply_mask

_PROJECTION_DELAY_ITERATIONS = 512  # After this many, a projection is tried even if scaling alone gives a bound.
_MAX_RESIDUAL_WITHOUT_GAP = 1e-11  # Above this, a large gap may be a true error that collinear columns hide.


class _GapSchedule:
    """Decides when to compute the gap and when to project the dual point, so that their total cost stays bounded."""

    def __init__(self, problem: CompositeProblem, is_quadratic: bool) -> None:
        self._tol, self.is_asynchronous = problem.tol, problem.backend.is_asynchronous
        self._is_quadratic = is_quadratic
        self._next_check = self._next_projection = 0
        self._forced_check = 50  # From this iteration on, a check is no longer postponed.

    def is_check_due(self, state: State) -> bool:
        if state.status or state.should_compute_gap:
            return True
        # Each scalar of a check synchronizes the device, so a point that is far from stationary rarely gets one.
        is_far_on_device = self.is_asynchronous and (state.residual or 0.0) > 1e3 * self._tol
        # The solver reports that the objective still decreases by much more than tol.
        is_decreasing = state.should_compute_gap is False and state.nit < 2 * self._next_check
        is_postponed = (is_far_on_device or is_decreasing) and state.nit < self._forced_check
        return state.nit >= self._next_check and not is_postponed

    def record_check(self, state: State, gap: float) -> None:
        k = state.nit
        self._forced_check = min(4 * k, k + 1000)
        if math.prod(state.x.shape) > 10_000:  # A check is expensive, so the interval grows with the relative gap.
            decades = math.log10(max(divide_or_zero(gap, self._tol * abs(state.fun)), 1.0))
            self._next_check = k + 2 + int(k * min(0.04 + decades / 5, 1.0))
        else:
            self._next_check = k + 1 + min(k // 4, 9)

    def is_projection_due(self, state: State, gap: float, dual_scaling: float) -> bool:
        """``gap`` and ``dual_scaling`` are those of the dual point without a projection."""
        is_scheduled = state.nit >= self._next_projection
        is_needed = dual_scaling == 0 or state.nit >= _PROJECTION_DELAY_ITERATIONS
        return is_scheduled and is_needed and (not self.is_asynchronous or self._can_projection_succeed(state, gap))

    def _can_projection_succeed(self, state: State, gap: float) -> bool:
        """On a device a projection synchronizes many times, so it must be likely to bring the gap within ``tol``."""
        is_near = (state.residual or 0.0) <= 1e3 * self._tol or state.nit >= 4 * _PROJECTION_DELAY_ITERATIONS
        return is_near and gap > self._tol * (abs(state.fun) - gap)

    def record_projection(self, k: int) -> None:
        self._next_projection = k + 1 + k // (1 if self._is_quadratic else 4)


class DualityGapCertifier:
    """Adds the gap to each state, from the best lower bound on the optimum so far."""

    def __init__(self, problem: CompositeProblem) -> None:
        assert problem.fenchel_form is not None
        self._losses, self._penalty, self._constant = problem.fenchel_form
        self._problem, self._A = problem, StackedOperator([loss.A for loss in self._losses], problem.x0)
        is_quadratic = all(loss.function.traits.is_quadratic for loss in self._losses)
        self._schedule = _GapSchedule(problem, is_quadratic)
        self._lower_bound, self._rounding_error, self._has_projection_failed = -math.inf, 0.0, False
        self._last_state: State | None = None

    def __call__(self, state: State, is_last: bool) -> State:
        if state.gap is not None and not is_last:  # The solver computed it at no extra cost.
            return state
        last = self._last_state  # Within a batch, a solver on a device repeats its last state.
        if last is None or state.x is not last.x or is_last or state.status or not self._schedule.is_asynchronous:
            last = self._last_state = self._certify_state(state, is_last)
        return state._replace(gap=last.gap, rounding_error=last.rounding_error)

    def _certify_state(self, state: State, is_last: bool) -> State:
        gap = max(state.fun - self._lower_bound, 0.0)
        if state.should_compute_gap is False:
            self._rounding_error = 0.0  # The last estimate is stale, since it decreases with the objective.
        if is_last or self._schedule.is_check_due(state):
            if (new_gap := self._compute_gap(state, is_last)) < math.inf:
                margin = (self._rounding_error + ROUNDING_RTOL * abs(state.fun)) / 4
                gap, self._lower_bound = min(gap, new_gap), max(self._lower_bound, state.fun - new_gap - margin)
            self._schedule.record_check(state, gap)
        error = 0.0
        if self._constant:  # A factorization converted a `Quadratic` to least squares.
            error = estimate_factorization_rounding(compute_inner(abs(state.x), self._A.column_norms))
        reported_gap = None if self._is_gap_uninformative(state, gap) else gap + error
        return state._replace(gap=reported_gap, rounding_error=self._rounding_error + 2 * error)

    def _is_gap_uninformative(self, state: State, gap: float) -> bool:
        """A solver can be at the optimum by its residual while its iterate gives no useful dual point."""
        tol = self._problem.tol
        is_stationary = state.residual is not None and state.residual <= min(1e-4 * tol, _MAX_RESIDUAL_WITHOUT_GAP)
        threshold = tol * self._problem.get_objective_scale(state.fun) + self._rounding_error
        return self._has_projection_failed and is_stationary and gap > threshold

    def _compute_gap(self, state: State, is_last: bool) -> float:
        x = state.x
        images = [loss.A.apply_forward(x) - loss.b for loss in self._losses]
        gradients = [loss.function.compute_subgradient(z) for loss, z in zip(self._losses, images, strict=True)]
        theta = -self._A.concatenate_blocks(gradients)
        correlations = self._A.apply_adjoint(theta)
        gap, dual_scaling = self._compute_scaled_gap(x, images, theta, correlations)
        self._has_projection_failed &= dual_scaling == 0
        if self._losses and (is_last or self._schedule.is_projection_due(state, gap, dual_scaling)):
            self._schedule.record_projection(state.nit)
            gap = min(gap, self._compute_projected_gap(state, images, gradients, correlations))
        product_error = self._estimate_product_error(x, gradients)
        self._rounding_error = self._estimate_rounding_error(x, images, gradients, correlations) + 2 * product_error
        return gap + product_error

    def _estimate_rounding_error(
        self, x: Array, images: list[Array], gradients: list[Array], correlations: Array
    ) -> float:
        """Each loss is known only to its gradient times the rounding error of its argument."""
        error = ROUNDING_RTOL * (abs(self._constant) + abs(compute_inner(x, correlations)))
        for (f, _, b), z, gradient in zip(self._losses, images, gradients, strict=True):
            b_norm, lipschitz = norm(broadcast_like(b, z)), f.get_gradient_lipschitz_constant() or 0.0
            error += ROUNDING_RTOL * b_norm * (norm(gradient) + lipschitz * b_norm * ROUNDING_RTOL)
        return error

    def _estimate_product_error(self, x: Array, gradients: list[Array]) -> float:
        """The products of a single-precision operator have an independent error in each row."""
        pairs = [(loss.A, u) for loss, u in zip(self._losses, gradients, strict=True) if loss.A.epsilon > EPS]
        return sum(4 * A.epsilon * norm(u) * A.norm * norm(x) / A.shape[0] ** 0.5 for A, u in pairs)

    def _compute_projected_gap(
        self, state: State, images: list[Array], gradients: list[Array], correlations: Array
    ) -> float:
        """Project the dual point so that its correlations are a subgradient of the penalty, and return the gap."""
        x, xp, A, penalty, gap = state.x, get_namespace(state.x), self._A, self._penalty, math.inf
        # With the curvatures as weights, the projection is a Newton step, which stays inside the conjugate's domain.
        weights = [_compute_curvatures(loss.function, z) for loss, z in zip(self._losses, images, strict=True)]
        initial_theta, target = -A.concatenate_blocks(gradients), penalty.project_onto_subdifferential(x, correlations)
        is_fixed = self._select_violated_entries(target, correlations)
        for _ in range(3):  # A projection can make another correlation infeasible.
            projector = A.build_projector(is_fixed, A.concatenate_blocks(weights))
            theta = projector.project_residual(initial_theta, apply_mask(target, is_fixed), 200 + state.nit)[0]
            correlations = A.apply_adjoint(theta)
            projected_gap, dual_scaling = self._compute_scaled_gap(x, images, theta, correlations)
            gap, nearest = min(gap, projected_gap), penalty.project_onto_subdifferential(x, correlations)
            is_violated = ~is_fixed & self._select_violated_entries(nearest, correlations)
            if not xp.any(is_violated):
                break
            target, is_fixed = xp.where(is_violated, nearest, target), is_fixed | is_violated
        # This projection cannot handle unpenalized directions that mix entries, as behind an orthogonal map.
        self._has_projection_failed = dual_scaling == 0 and not penalty.traits.is_separable
        return gap

    def _select_violated_entries(self, nearest: Array, correlations: Array) -> Array:
        """Return the mask of the correlations to project. For a non-separable penalty, only those that must be zero."""
        return (nearest != correlations) & (self._penalty.traits.is_separable | (nearest == 0))

    def _compute_scaled_gap(
        self, x: Array, images: list[Array], theta: Array, correlations: Array
    ) -> tuple[float, float]:
        """Return the gap for the better of two scalings of ``theta``, and the smaller scaling."""
        penalty, xp, c = self._penalty, get_namespace(x), correlations
        nearest = penalty.project_onto_subdifferential(x, c) if penalty.traits.is_separable else c * 0
        rounding_errors = estimate_dot_rounding(theta.shape[0], self._A.epsilon) * norm(theta) * self._A.column_norms
        c = xp.where(abs(nearest - c) <= rounding_errors, nearest, c)
        blocks = zip(self._losses, images, self._A.split_blocks(theta), strict=True)
        triples = [*((loss.function, z, -u) for loss, z, u in blocks), (penalty, x, c)]
        max_scaling = scaling = min(f.compute_dual_scaling(u) for f, _, u in triples)
        if penalty.traits.is_separable:  # A tiny ridge or a distant bound leaves the conjugate finite but huge.
            ratios = xp.where(c != 0, divide_or_zero(abs(nearest), abs(c)), 1.0)
            scaling = min(max_scaling, (1 - compute_nonnegative_max(1 - ratios)) * (1 - ROUNDING_RTOL))
        gaps = [sum(_compute_fenchel_young_gap(f, z, t * u) for f, z, u in triples) for t in {max_scaling, scaling}]
        return min(gaps), scaling


def _compute_fenchel_young_gap(f: Function, x: Array, y: Array) -> float:
    gap = f.compute_value(x) + f.compute_conjugate_value(y) - compute_inner(x, y)
    return max(gap, 0.0) if math.isfinite(gap) else math.inf


def _compute_curvatures(f: Function, z: Array) -> Array:
    curvatures = f.compute_hessian_diagonal(z)
    return broadcast_like(1, abs(z)) if curvatures is None else curvatures
