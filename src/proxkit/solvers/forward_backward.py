"""One forward-backward (proximal gradient) step, with a backtracking line search and a diagonal preconditioner."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from proxkit.backends import get_backend
from proxkit.canonical.composite import SmoothProxSplit
from proxkit.core import fista
from proxkit.core.arrays import (
    broadcast_like,
    cast_like,
    compute_inner,
    compute_nonnegative_max,
    divide_or_zero,
    flatten_array,
    get_epsilon,
    get_namespace,
    norm,
)
from proxkit.core.fista import MomentumSequence
from proxkit.core.result import Status
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.linops.operators import estimate_max_eigenvalue

_STEP_GROWTH_FACTOR = 1.1
_MAX_BACKTRACKING_STEPS = 200
_MAX_FINITE_DIFFERENCE_SIZE = 2000  # The maximum number of variables whose curvature is estimated one at a time.


class MomentumOptions(NamedTuple):
    sequence: MomentumSequence
    restart: bool
    monotone: bool


class SmoothEvaluation(NamedTuple):
    """The value and the gradient of the smooth term at ``x``."""

    x: Array
    value: float
    gradient: Array

    @staticmethod
    def evaluate_function(f: Function, x: Array) -> SmoothEvaluation:
        return SmoothEvaluation(x, *f.compute_value_and_subgradient(x))

    def extrapolate(self, f: Function, previous: SmoothEvaluation, momentum: float) -> SmoothEvaluation:
        """Evaluate ``f`` at the extrapolated point. A quadratic needs no new matrix product."""
        if momentum == 0:
            return self
        dx = momentum * (self.x - previous.x)
        if not f.traits.is_quadratic:
            return SmoothEvaluation.evaluate_function(f, self.x + dx)
        gradient = fista.extrapolate(self.gradient, previous.gradient, momentum)
        return SmoothEvaluation(self.x + dx, self.value + compute_inner(dx, self.gradient + gradient) / 2, gradient)

    def is_finite(self) -> bool:
        return math.isfinite(self.value + compute_inner(self.gradient, self.gradient))


class StepResult(NamedTuple):
    evaluation: SmoothEvaluation
    subgradient: Array  # Of the proximable term, at the new point.
    gradient_step_point: Array  # The argument of the prox.
    step_curvature_ratio: float  # The step size times the curvature along the step; up to 1, descent is guaranteed.
    status: Status | None = None


class ForwardBackward:
    """The map ``y -> prox_g(y - step * grad f(y), step)``, where ``step = step_size * preconditioner``."""

    def __init__(
        self, split: SmoothProxSplit, x0: SmoothEvaluation, step: float | None, backtracking: bool, precondition: bool
    ) -> None:
        self._f, self._g = self.split = split
        self.backtracking = backtracking and step is None
        self._max_abs_value = abs(x0.value)
        self.preconditioner: Array = 1.0  # A scalar, or one value per entry.
        self.can_estimate_preconditioner = False
        # On a quadratic with isotropic curvature the initial step size is exact, so the first step must not exceed it.
        self._growth_factor = 1 - 1e-10 if self._f.traits.is_quadratic else _STEP_GROWTH_FACTOR
        if precondition and step is None and self._g.traits.is_separable:
            if (diagonal := self._f.compute_hessian_diagonal(x0.x)) is not None:
                self.preconditioner = build_preconditioner(diagonal)
            elif backtracking and not get_backend(x0.x).is_asynchronous:  # The estimate reads one entry at a time.
                self.can_estimate_preconditioner = math.prod(x0.x.shape) <= _MAX_FINITE_DIFFERENCE_SIZE
        compute_step_size = self._estimate_initial_step if backtracking else self._compute_lipschitz_step
        self.step_size = step or compute_step_size(x0)

    @property
    def preconditioned_step(self) -> Array:
        return self.step_size * self.preconditioner

    def _compute_lipschitz_step(self, start: SmoothEvaluation) -> float:
        """Return ``1 / L``, for the Lipschitz constant ``L`` of the preconditioned gradient."""
        lipschitz = self._f.get_gradient_lipschitz_constant()
        if not isinstance(self.preconditioner, float):
            scales, origin_gradient = self.preconditioner**0.5, self._f.compute_subgradient(start.x * 0)
            h = max(norm(scales * origin_gradient), norm(start.x / scales)) or 1.0  # Large, to avoid cancellation.
            lipschitz = estimate_max_eigenvalue(
                lambda v: scales * (self._f.compute_subgradient(h * scales * v) - origin_gradient) / h, start.x
            )
        if lipschitz is None:
            raise ValueError("backtracking=False needs a step, or a smooth term with a known lipschitz constant")
        return 1 / lipschitz if lipschitz else self._estimate_initial_step(start)

    def _estimate_initial_step(self, start: SmoothEvaluation) -> float:
        """Return the inverse of the curvature along the first step, by a scale-invariant secant iteration."""
        if not isinstance(self.preconditioner, float):
            return 1.0
        if not self._f.traits.is_quadratic and (lipschitz := self._f.get_gradient_lipschitz_constant()):
            return 1 / lipschitz
        direction = start.gradient if norm(start.gradient) else self._g.compute_subgradient(start.x)
        if not (length := norm(direction)):
            return 1.0
        step = norm(start.x) / length or abs(start.value) / length**2 or 1.0
        for _ in range(8):
            change = norm(self._f.compute_subgradient(start.x - step * direction) - start.gradient)
            if change == 0:
                break
            # The gradient of an exponential at a distant point says nothing about the local curvature.
            previous_step, step = step, step * max(length / change if math.isfinite(change) else 0.0, 1e-4)
            if 0.5 < step / previous_step < 2:
                break
        return step if step > 0 else 1.0

    def estimate_preconditioner(self, point: SmoothEvaluation) -> None:
        """Estimate the diagonal of the Hessian by finite differences, with one or a few gradients per variable."""
        xp, x, gradient = get_namespace(point.x), flatten_array(point.x), flatten_array(point.gradient)
        diagonal = np.zeros(x.shape[0])
        for j in range(len(diagonal)):
            unit_vector = xp.reshape(cast_like(np.eye(1, len(diagonal), j)[0], x), point.x.shape)
            h = 1e-3 * (float(abs(x[j])) or compute_nonnegative_max(abs(x)) or 1.0)
            for _ in range(8):
                perturbed_gradient = flatten_array(self._f.compute_subgradient(point.x + h * unit_vector))
                change = float(abs(perturbed_gradient[j] - gradient[j]))
                if math.isfinite(change) and change > 1e-6 * float(abs(gradient[j])):
                    diagonal[j] = change / abs(h)
                    break
                h *= 1e3 if math.isfinite(change) else -1e-2
        if diagonal.any():
            self.preconditioner = build_preconditioner(xp.reshape(cast_like(diagonal, x), point.x.shape))
            self.step_size = 1.0

    def __call__(self, y: SmoothEvaluation) -> StepResult:
        step_size = self.step_size * self._growth_factor if self.backtracking else self.step_size
        self._growth_factor = _STEP_GROWTH_FACTOR
        for _ in range(_MAX_BACKTRACKING_STEPS):
            self.step_size = step_size
            step = self.preconditioned_step
            v = y.x - step * y.gradient
            trial = SmoothEvaluation.evaluate_function(self._f, self._g.compute_prox(v, step))
            dx = trial.x - y.x
            squared_norm, curvature = compute_inner(dx, dx / step), compute_inner(dx, trial.gradient - y.gradient)
            result = StepResult(trial, (v - trial.x) / step, v, curvature / squared_norm if squared_norm else 0.0)
            if trial.value < y.value and not math.isfinite(squared_norm + compute_inner(trial.x, trial.x)):
                return result._replace(status="diverged")  # The objective still decreases where the iterate overflows.
            if not (trial.is_finite() and math.isfinite(squared_norm)):
                if not self.backtracking:
                    return result._replace(evaluation=trial._replace(value=math.nan))
                step_size /= 8
                continue
            is_quadratic = self._f.traits.is_quadratic
            bregman = curvature / 2 if is_quadratic else trial.value - y.value - compute_inner(dx, y.gradient)
            if self._f.traits.is_convex and self._violates_convexity(y, trial, bregman, curvature):
                return result._replace(status="nonconvex")
            # The descent lemma. Where rounding error hides it in the values, the gradients decide.
            satisfies_bound = 2 * bregman <= squared_norm and curvature <= 2 * squared_norm
            if satisfies_bound or 2 * curvature <= squared_norm or not self.backtracking:
                if self.backtracking and result.step_curvature_ratio < 0.1 and squared_norm:
                    self.step_size *= 1.5
                return result
            step_size *= max(min(0.9 / result.step_curvature_ratio, 0.7), 0.1) if squared_norm else 0.1
        return StepResult(y, -y.gradient * 0, y.x, 0.0, "stalled")

    def _violates_convexity(self, y: SmoothEvaluation, x: SmoothEvaluation, bregman: float, curvature: float) -> bool:
        """The Bregman distance of a convex function lies between 0 and ``curvature = <dx, change of the gradient>``."""
        dx = x.x - y.x
        self._max_abs_value = max(self._max_abs_value, abs(y.value))
        if norm(dx) <= 1e-4 * norm(y.x):
            return False
        tolerance = get_epsilon(dx) ** 0.4 * (self._max_abs_value + abs(x.value))
        tolerance += 1e-3 * (abs(compute_inner(dx, y.gradient)) + abs(curvature))
        return bregman < -tolerance or bregman > curvature + tolerance


def build_preconditioner(diagonal: Array) -> Array:
    """Invert the diagonal of a Hessian. If it is nearly constant, one value is better than a noisy estimate."""
    inverse = divide_or_zero(1.0, diagonal)
    if not (max_inverse := compute_nonnegative_max(inverse)):
        return 1.0
    if max_inverse * (max_curvature := compute_nonnegative_max(diagonal)) < 16:
        return broadcast_like(1 / max_curvature, diagonal)
    return get_namespace(diagonal).where(diagonal > 0, inverse, max_inverse)
