"""Proximal gradient iterations with a safeguard, for a term that is not convex or whose prox is iterative.

An extrapolated step that increases the objective is replaced by a plain step. A denoiser has no objective, so there the
momentum restarts whenever the step grows.

References
----------
Li and Lin (2015), Accelerated proximal gradient methods for nonconvex programming.
Schmidt, Le Roux and Bach (2011), Convergence rates of inexact proximal-gradient methods for convex optimization.
Venkatakrishnan, Bouman and Wohlberg (2013), Plug-and-play priors for model based reconstruction.
"""

import itertools
import math
from collections.abc import Iterator

from proxkit.canonical.composite import CompositeProblem, SmoothProxSplit
from proxkit.catalog.iterative_prox import InexactProx
from proxkit.catalog.nonconvex import Cardinality
from proxkit.core import fista
from proxkit.core.arrays import compute_inner, divide_or_zero, get_epsilon, norm, sample_normal_like
from proxkit.core.result import State
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.solvers.forward_backward import (
    ForwardBackward,
    MomentumOptions,
    SmoothEvaluation,
    StepResult,
    build_preconditioner,
)

_PROBE_LENGTH, _SAFETY_FACTOR = 1e-5, 10.0
_MIN_STALLED_ITERATIONS, _MAX_STEP_CHANGES = 200, 12


class _StationarityResidual:
    """The norm of ``grad f(x) + s`` relative to its summands, for the subgradient ``s`` that the prox gives.

    Entries are weighted by the Hessian's diagonal. Where both summands vanish, the scale is the gradient that
    corresponds to a thousandth of the objective, and at most the change that doubling ``x`` would cause.
    """

    def __init__(self, f: Function, weights: Array, tol: float) -> None:
        self._f, self._weights, self._tol = f, weights, tol
        self._call_count, self._sensitivity, self._quadratic_form, self._max_norm = 0, 0.0, 0.0, 0.0

    def compute_residual(self, step: StepResult, step_size: Array) -> float:
        self._call_count += 1
        self._max_norm = max(self._max_norm, norm(step.evaluation.x))
        if self._call_count.bit_count() > 1 and (residual := self._scale_error(step, step_size)) > self._tol:
            return residual
        x, _, gradient = step.evaluation
        probe = (abs(x) + self._tol**2 * self._max_norm) * sample_normal_like(x, 0)
        change = (self._f.compute_subgradient(x + _PROBE_LENGTH * probe) - gradient) / _PROBE_LENGTH
        if math.isfinite(sensitivity := norm(self._weights * change)):
            self._sensitivity, self._quadratic_form = sensitivity, abs(compute_inner(probe, change))
        return self._scale_error(step, step_size)

    def _scale_error(self, step: StepResult, step_size: Array) -> float:
        (x, value, gradient), weights = step.evaluation, self._weights
        if not (self._sensitivity or norm(gradient) or norm(step.subgradient)):  # The smooth term is constant.
            return 0.0
        # The part of a short step that is lost to rounding is unknown, not zero.
        error = norm(weights * (abs(gradient + step.subgradient) + get_epsilon(x) * abs(x) / step_size))
        error = _SAFETY_FACTOR * max(error - 1e3 * get_epsilon(x) * self._sensitivity, 0.0)
        floor = self._sensitivity * min(divide_or_zero(abs(value), self._quadratic_form) ** 0.5 / 30, 1.0)
        return divide_or_zero(error, max(norm(weights * gradient), floor, error))


class SafeguardedRun:
    """One solve of ``f + g``. ``step_size`` is the user's fixed step, or None."""

    def __init__(
        self, problem: CompositeProblem, split: SmoothProxSplit, step_size: float | None, backtracking: bool,
        precondition: bool,
    ) -> None:  # fmt: skip
        self._problem, (self._f, self._g), self._has_value = problem, split, split.proximable_term.traits.has_value
        self._x = SmoothEvaluation.evaluate_function(self._f, problem.x0)
        if not self._x.is_finite():
            raise ValueError("the smooth terms or their gradient are not finite at x0: start inside their domain")
        self._fun, self._is_step_free = self._x.value + self._g.compute_value(problem.x0), step_size is None
        # The fixed point of a denoiser depends on the step, which must therefore not follow the local curvature.
        backtracking &= self._has_value or not self._f.get_gradient_lipschitz_constant()
        self._stepper = ForwardBackward(split, self._x, step_size, backtracking, precondition)
        self._stepper.backtracking &= self._has_value
        diagonal = self._f.compute_hessian_diagonal(problem.x0)
        metric = 1.0 if diagonal is None else build_preconditioner(diagonal)
        if isinstance(self._g, Cardinality) and precondition and self._stepper.backtracking and diagonal is not None:
            self._stepper.preconditioner, self._stepper.step_size = metric, 1.0
        self._residual = _StationarityResidual(self._f, metric**0.5, problem.tol)

    def generate_iterates(self, options: MomentumOptions) -> Iterator[State]:
        yield State(self._x.x, self._fun)
        y, t, last_length, best, last_progress = self._x, 1.0, math.inf, (math.inf, math.inf), 0
        for k in itertools.count(1):
            previous, (step, fun, origin) = self._x, self._take_safe_step(y)
            self._x, self._fun, step_size = step.evaluation, fun, self._stepper.preconditioned_step
            if not self._x.is_finite():
                yield State(self._x.x, math.nan)
                return
            length = compute_inner(dx := self._x.x - origin.x, dx / step_size)
            state = self._build_state(step, length)
            assert state.residual is not None
            if state.residual < best[0] or (self._has_value and fun < best[1]):
                best, last_progress = (min(state.residual, best[0]), min(fun, best[1])), k
            is_stalled = k > 1.5 * last_progress + _MIN_STALLED_ITERATIONS
            is_restart = origin is not y or (not self._has_value and length > last_length)
            if state.residual <= self._problem.tol and self._try_long_steps():
                state, is_restart = State(self._x.x, self._fun), True
            yield state._replace(status=step.status or ("stalled" if is_stalled else None))
            is_ascent = bool(fista.compute_restart_criterion(previous.x, y.x, self._x.x, step_size) > 0)
            momentum, t = fista.update_momentum(t, is_restart or (options.restart and is_ascent), options.sequence)
            y, last_length = self._x.extrapolate(self._f, previous, momentum), length
            y = y if y.is_finite() else self._x

    def _take_safe_step(self, y: SmoothEvaluation) -> tuple[StepResult, float, SmoothEvaluation]:
        """Return a step that does not increase the objective, its value, and the point from which it was taken."""
        for _ in range(5 * _MAX_STEP_CHANGES):
            step = self._stepper(y)
            x, value, gradient = step.evaluation
            fun, is_too_long = value + self._g.compute_value(x), step.step_curvature_ratio > 1.5
            slack = 100 * get_epsilon(x) * (abs(self._fun) + compute_inner(abs(gradient), abs(x)))
            slack += self._g.gap if isinstance(self._g, InexactProx) else 0.0
            if fun <= self._fun + slack if self._has_value else not (is_too_long and self._is_step_free):
                return step, fun, y
            if y is self._x and not self._is_step_free:
                status = step.status or ("diverged" if step.step_curvature_ratio > 1 else None)
                return step._replace(status=status), fun, y
            self._stepper.step_size /= 2 if y is self._x else 1
            y = self._x
        return StepResult(y, y.gradient * 0, y.x, 0.0, "stalled"), self._fun, y

    def _build_state(self, step: StepResult, squared_length: float) -> State:
        residual, g = self._residual.compute_residual(step, self._stepper.preconditioned_step), self._g
        state = State(self._x.x, self._fun, residual, gradient_step_point=step.gradient_step_point)
        if not isinstance(g, InexactProx):
            return state
        # The subgradient of an inexact prox is valid only up to the gap of that prox.
        scale = self._problem.get_objective_scale(self._fun)
        g.max_gap = min(g.max_gap, max(squared_length / 4, self._problem.tol * scale / (2 * _SAFETY_FACTOR)))
        residual = max(residual, divide_or_zero(_SAFETY_FACTOR * g.gap, max(scale, _SAFETY_FACTOR * g.gap)))
        return state._replace(residual=residual, duals=tuple(g.duals))

    def _try_long_steps(self) -> bool:
        """Leave a stationary point if a longer step, which may change the support, decreases the objective."""
        if self._problem.is_convex or not self._stepper.backtracking:
            return False
        for exponent in range(1, _MAX_STEP_CHANGES):
            step_size = self._stepper.preconditioned_step * 2.0**exponent
            x = self._g.compute_prox(self._x.x - step_size * self._x.gradient, step_size)
            trial = SmoothEvaluation.evaluate_function(self._f, x)
            margin = self._problem.tol * abs(self._fun) + 1e3 * get_epsilon(x) * norm(x) * norm(self._x.gradient)
            if (fun := trial.value + self._g.compute_value(x)) < self._fun - margin and trial.is_finite():
                self._x, self._fun = trial, fun
                return True
        return False
