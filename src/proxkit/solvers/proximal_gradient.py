"""The proximal gradient method (ISTA) and its accelerated form (FISTA), with backtracking.

Without a non-smooth term they are gradient descent, and with an indicator function projected gradient descent.

References
----------
Beck and Teboulle (2009), A fast iterative shrinkage-thresholding algorithm for linear inverse problems.
Beck and Teboulle (2009), Fast gradient-based algorithms for constrained total variation image denoising and
deblurring problems. This introduces monotone FISTA.
O'Donoghue and Candès (2015), Adaptive restart for accelerated gradient schemes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from proxkit.canonical.composite import CompositeProblem, SmoothProxSplit
from proxkit.catalog.iterative_prox import InexactProx
from proxkit.core import fista, validation
from proxkit.core.arrays import get_epsilon, get_namespace
from proxkit.core.result import State, Status
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.decomposition import sum_functions
from proxkit.functions.elastic_net import ElasticNetFunction
from proxkit.solvers.base import Solver, validate_positive_options
from proxkit.solvers.device_fista import compute_batch_length, run_device_iterations
from proxkit.solvers.forward_backward import ForwardBackward, MomentumOptions, SmoothEvaluation, StepResult
from proxkit.solvers.safeguarded_gradient import SafeguardedRun
from proxkit.solvers.stationarity import StationarityResidual

_MAX_OBJECTIVE_INCREASES = 3  # Consecutive steps that are too long and increase the objective.
_MAX_STALLED_ITERATIONS = 10  # Consecutive steps that change neither the iterate nor the objective.


@dataclass(frozen=True, kw_only=True)
class ProximalGradient(Solver):
    """The proximal gradient method (ISTA) for ``f(x) + g(x)``: ``x = prox_g(x - step * grad f(x), step)``.

    The rate is O(1/k). Each iteration costs one gradient of the smooth terms ``f`` and one prox of the others. If
    that prox is iterative, or ``g`` is not convex, every step is safeguarded against an increase of the objective.

    Parameters
    ----------
    step : float or None, default=None
        A fixed step size, below ``2 / L`` for a gradient with Lipschitz constant ``L``. It disables backtracking and
        preconditioning.
    backtracking : bool, default=True
        Adapt the step size to the local curvature. Otherwise it is ``1 / L``, with ``L`` as given or from power
        iteration.
    precondition : bool, default=True
        If ``g`` is separable, give each variable its own step size, from the diagonal of the Hessian.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, ProximalGradient, minimize
    >>> objective = LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1()
    >>> minimize(objective, method=ProximalGradient(step=0.25)).x.round(2)
    array([ 2.  , -0.75])
    """

    name: ClassVar[str] = "ista"
    rate: ClassVar[str] = "O(1/k)"
    rate_exponent: ClassVar[float | None] = 1.0
    has_exact_zeros: ClassVar[bool] = True
    accepts_nonconvex: ClassVar[bool] = True
    step: float | None = None
    backtracking: bool = True
    precondition: bool = True

    def __post_init__(self) -> None:
        validate_positive_options(step=self.step)
        validation.validate_bool("backtracking", self.backtracking)
        validation.validate_bool("precondition", self.precondition)

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        if problem.smooth_prox_split is not None:
            return None
        if not problem.is_convex:
            return "the non-smooth terms are not convex, and their sum has no exact prox"
        split = problem.block_split
        if split is None or split.smooth_term.traits.is_zero or not split.blocks:
            return "the sum of the non-smooth terms has no exact prox"
        if any(term.traits.has_restricted_domain for term in problem.split_off_terms):
            return "the constraints have no exact prox, and an iterative one would leave the iterates infeasible"
        return None

    def _get_momentum_options(self) -> MomentumOptions:
        return MomentumOptions(sequence=lambda t: t, restart=False, monotone=False)  # At t = 1 the momentum is zero.

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        step_size = None if self.step is None else float(self.step)
        if problem.smooth_prox_split is None or not problem.is_convex:
            split = problem.smooth_prox_split or _build_inexact_split(problem)
            safeguarded = SafeguardedRun(problem, split, step_size, self.backtracking, self.precondition)
            yield from safeguarded.generate_iterates(self._get_momentum_options())
            return
        f, g = split = problem.smooth_prox_split
        x, value, gradient = start = SmoothEvaluation.evaluate_function(f, problem.x0)
        if not start.is_finite():
            raise ValueError("the smooth terms or their gradient are not finite at x0: start inside their domain")
        is_entrywise = _has_box_subdifferential(g, x)
        stationarity = StationarityResidual(problem, is_entrywise)
        subgradient = g.project_onto_subdifferential(x, -gradient) if is_entrywise else g.compute_subgradient(x)
        fun = value + g.compute_value(x)
        yield (state := State(x, fun, stationarity.compute_residual(x, fun, gradient, subgradient)))
        forward_backward = ForwardBackward(split, start, step_size, self.backtracking, self.precondition)
        run = _ProximalGradientRun(problem, self._get_momentum_options(), forward_backward, stationarity, start, state)
        yield from run.generate_iterates(problem.max_iter or self.max_iter)


@dataclass(frozen=True, kw_only=True)
class FISTA(ProximalGradient):
    """The accelerated proximal gradient method (Beck and Teboulle, 2009) for ``f(x) + g(x)``, at rate O(1/k^2).

    Each proximal gradient step starts from the extrapolated point ``y = x + momentum * (x - x_previous)``.

    Parameters
    ----------
    step : float or None, default=None
        A fixed step size, at most ``1 / L`` for a gradient with Lipschitz constant ``L``. It disables backtracking and
        preconditioning.
    backtracking : bool, default=True
        Adapt the step size to the local curvature. Otherwise it is ``1 / L``, with ``L`` as given or from power
        iteration.
    precondition : bool, default=True
        If ``g`` is separable, give each variable its own step size, from the diagonal of the Hessian.
    momentum : {"t", "k"}, default="t"
        ``(t_k - 1) / t_{k+1}`` with ``t_{k+1} = (1 + sqrt(1 + 4 t_k^2)) / 2``, or ``(k - 1) / (k + 2)``.
    restart : bool, default=True
        Reset the momentum whenever it is an ascent direction (O'Donoghue and Candès, 2015).
    monotone : bool, default=False
        Reject every step that increases the objective.

    Examples
    --------
    >>> from proxkit import FISTA, L1, LeastSquares, minimize
    >>> objective = LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1()
    >>> minimize(objective, method=FISTA(monotone=True)).x.round(2)
    array([ 2.  , -0.75])
    """

    name: ClassVar[str] = "fista"
    rate: ClassVar[str] = "O(1/k^2), and linear with restarts under quadratic growth"
    rate_exponent: ClassVar[float | None] = 2.0
    momentum: str = "t"
    restart: bool = True
    monotone: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.validate_choice("momentum", self.momentum, ("t", "k"))
        validation.validate_bool("restart", self.restart)
        validation.validate_bool("monotone", self.monotone)

    def _get_momentum_options(self) -> MomentumOptions:
        sequence = fista.advance_nesterov_sequence if self.momentum == "t" else fista.advance_linear_sequence
        return MomentumOptions(sequence, self.restart, self.monotone)


def _build_inexact_split(problem: CompositeProblem) -> SmoothProxSplit:
    assert problem.block_split is not None
    f, proximable_term, blocks = problem.block_split
    g = sum_functions([*proximable_term.terms, *problem.split_off_terms])
    return SmoothProxSplit(f, InexactProx(g, proximable_term, list(blocks), problem.x0))


def continue_with_fista(problem: CompositeProblem, x: Array) -> Iterator[State]:
    """Generate the iterates of FISTA after ``x``, which the calling solver has already reported."""
    return itertools.islice(FISTA().generate_iterates(replace(problem, x0=x)), 1, None)


class _ProximalGradientRun:
    """The mutable state of one solve: the iterate ``x``, the extrapolated point ``y`` and the momentum parameter."""

    def __init__(
        self, problem: CompositeProblem, options: MomentumOptions, forward_backward: ForwardBackward,
        stationarity: StationarityResidual, start: SmoothEvaluation, state: State,
    ) -> None:  # fmt: skip
        self._problem, self._options, self._stationarity = problem, options, stationarity
        self._forward_backward, (self._f, self._g) = forward_backward, forward_backward.split
        self._x, self._y, self._t, self._state, self._initial_fun = start, start, 1.0, state, state.fun
        self._k = self._increase_count = self._stalled_count = 0
        size = math.prod(start.x.shape)
        self._next_preconditioner_update, self._next_batch = 50 + 4 * size, 1
        self._is_batched = problem.backend.is_asynchronous and not (problem.records_iterates or options.monotone)
        # The residual can cost as much as a step, and where there is a gap it is only a fallback.
        interval = 50 if problem.fenchel_form else 10 if size > 10_000 else 1
        self._residual_interval = 1 if problem.records_iterates or self._is_batched else interval

    def generate_iterates(self, max_iter: int) -> Iterator[State]:
        while True:
            # A single step follows each batch, and computes its residual.
            is_progressing = not (self._stalled_count or self._increase_count)
            if self._is_batched and is_progressing and self._k >= self._next_batch and self._k + 1 < max_iter:
                yield from itertools.repeat(self._state, self._run_device_batch(max_iter - 1 - self._k))
            self._k += 1
            self._update_preconditioner()
            step, previous, previous_fun = self._forward_backward(self._y), self._x, self._state.fun
            trial = step.evaluation
            fun = trial.value + self._g.compute_value(trial.x)
            status = self._detect_failure(step, fun)
            # Near the optimum, an increase within rounding error must not block the last steps.
            is_increase = self._options.monotone and fun > previous_fun + 4 * get_epsilon(trial.x) * abs(fun)
            if not is_increase or self._y is previous:
                self._x, self._state = trial, self._build_state(step, fun)
            is_far_from_optimum = self._k > 1 and previous_fun - fun > 30 * self._problem.tol * abs(fun)
            yield self._state._replace(status=status, should_compute_gap=False if is_far_from_optimum else None)
            self._extrapolate(previous, trial)

    def _run_device_batch(self, max_count: int) -> int:
        """Run iterations without host synchronization, and return their number."""
        fun, is_far_from_optimum = self._state.fun, (self._state.residual or 0.0) ** 2 > self._problem.tol
        count = min(compute_batch_length(self._k, is_far_from_optimum), max_count)
        x, y, t, step_size = run_device_iterations(
            self._forward_backward, self._options, self._x, self._y, self._t, count
        )
        self._k += count
        if y.is_finite() and x.value + self._g.compute_value(x.x) <= fun + ROUNDING_RTOL * abs(fun):
            self._x, self._y, self._t, self._forward_backward.step_size = x, y, t, step_size
        else:  # Discard the batch. Single steps diagnose the failure.
            self._next_batch = self._k + count
        return count

    def _update_preconditioner(self) -> None:
        # A variable may have stalled only because it lacks its own step size.
        is_due = self._k >= self._next_preconditioner_update or self._stalled_count == _MAX_STALLED_ITERATIONS // 2
        if is_due and self._forward_backward.can_estimate_preconditioner:
            self._forward_backward.estimate_preconditioner(self._x)
            self._y, self._t, self._next_preconditioner_update = self._x, 1.0, 2 * self._k

    def _detect_failure(self, step: StepResult, fun: float) -> Status | None:
        """Count the consecutive diverging and stalled steps, and return a status if the run cannot continue."""
        is_diverging = step.step_curvature_ratio > 1 and fun > max(self._state.fun, self._initial_fun)
        is_stalled = fun == self._state.fun and _is_unchanged(step.evaluation.x, self._y.x, self._x.x)
        self._increase_count = self._increase_count + 1 if is_diverging else 0
        self._stalled_count = self._stalled_count + 1 if is_stalled else 0
        if self._increase_count >= _MAX_OBJECTIVE_INCREASES:
            return step.status or "diverged"
        return step.status or ("stalled" if self._stalled_count >= _MAX_STALLED_ITERATIONS else None)

    def _build_state(self, step: StepResult, fun: float) -> State:
        x, _, gradient = step.evaluation
        is_possibly_last = self._stalled_count or step.status or self._k == self._problem.max_iter
        if self._k % self._residual_interval and not is_possibly_last:
            return State(x, fun)
        if self._stationarity.is_entrywise:
            subgradient, error_bound = self._g.project_onto_subdifferential(x, -gradient), 0.0
        else:  # The part of a short step that is lost to rounding is unknown, not zero.
            subgradient = step.subgradient
            error_bound = get_epsilon(x) * abs(x) / self._forward_backward.preconditioned_step
        residual = self._stationarity.compute_residual(x, fun, gradient, subgradient, error_bound)
        return State(x, fun, residual, gradient_step_point=step.gradient_step_point)

    def _extrapolate(self, previous: SmoothEvaluation, trial: SmoothEvaluation) -> None:
        """Update the momentum and ``y`` after a step from ``previous`` whose result was ``trial``."""
        options, t, is_rejected = self._options, self._t, self._x is not trial
        step = self._forward_backward.preconditioned_step
        should_restart = options.restart and (
            is_rejected or bool(fista.compute_restart_criterion(previous.x, self._y.x, trial.x, step) > 0)
        )
        momentum, self._t = fista.update_momentum(t, should_restart, options.sequence)
        if is_rejected and not options.restart:  # Monotone FISTA moves toward the rejected point.
            previous, momentum = trial, -t / self._t
        self._y = self._x.extrapolate(self._f, previous, momentum)
        if not self._y.is_finite():
            self._y, self._t = self._x, 1.0


def _has_box_subdifferential(g: Function, x: Array) -> bool:
    return isinstance(g, ElasticNetFunction) or (g.traits.is_separable and bool(g.compute_subdifferential_bounds(x)))


def _is_unchanged(x: Array, *earlier_points: Array) -> bool:
    return all(get_namespace(x).all(abs(x - point) <= 2 * get_epsilon(x) * abs(x)) for point in earlier_points)
