"""Robust PCA (principal component pursuit) by over-relaxed ADMM with residual balancing.

It minimizes ``|L|_* + alpha * |observed_mask * (M - L)|_1``. The singular value threshold is the inverse of the ADMM
penalty parameter.

References
----------
Candes, Li, Ma and Wright (2011), "Robust principal component analysis?".
Boyd, Parikh, Chu, Peleato and Eckstein (2011), "Distributed optimization and statistical learning via the alternating
direction method of multipliers", section 3.4.
"""

import math
from collections.abc import Iterator

from proxkit.core.arrays import make_zeros, norm, sum_entries
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.engines.low_rank.norm import bound_spectral_norm
from proxkit.engines.low_rank.robust_pca_steps import StepSizes, make_entry_step
from proxkit.engines.low_rank.subspace import Factors, SingularValueThresholder

_MAX_GAP_INTERVAL = 20  # In iterations.
_THRESHOLD_GROWTH = 1 / 0.6
_MAX_DRIFT_COUNT = 4  # Per halving of the residual, so that the updates end if they do not help.
_MIN_DRIFT = 1e-12  # A smaller constant residual is rounding error.
# Exact recovery converges within the early iterations, and fastest at a low relaxation. Dense noise needs a high one.
_EARLY_ITERATION_COUNT, _EARLY_RELAXATION, _LATE_RELAXATION = 20, 1.25, 1.5


def generate_robust_pca_iterates(
    M: Array, observed_mask: Array, alpha: float, tol: float, max_iter: int
) -> Iterator[State]:
    """``M`` is tall, C-ordered and zero where unobserved. A state's ``x`` is `Factors`; its dual may be overwritten."""
    step, thresholder = make_entry_step(M, observed_mask, alpha), SingularValueThresholder(M)
    l1_norm, (row_count, column_count) = sum_entries(abs(M)), M.shape
    fun, rounding_error = alpha * l1_norm, ROUNDING_RTOL * alpha * l1_norm
    factors = Factors(*(make_zeros(shape, M) for shape in ((row_count, 0), (0,), (column_count, 0))))
    yield State(factors, fun, gap=fun, rounding_error=rounding_error, duals=(step.dual,))
    threshold, balancing_factor, lower_bound, next_check = norm(M) / column_count**0.5, 1.0, 0.0, 0
    balancer = _ThresholdBalancer(tol)
    for iteration in range(1, max_iter + 1):
        # The next threshold uses the previous step's residuals, so that the step needs only one pass over M.
        relaxation = _EARLY_RELAXATION if iteration <= _EARLY_ITERATION_COUNT else _LATE_RELAXATION
        sizes = StepSizes(threshold, threshold * balancing_factor, relaxation)
        left, values, right = factors = thresholder.compute_prox(step.prox_argument, threshold)
        loss, dual_objective, l1_error, dual_sum = step.update_entries(left * values, right, sizes)
        fun = float(sum_entries(values) + loss)
        # Each residual estimates one part of the relative gap: that of the entries which should be fitted exactly,
        # and that of scaling the dual into the unit ball of the spectral norm.
        primal_residual, dual_residual = alpha * l1_error / fun, (dual_sum / column_count) ** 0.5
        is_near_optimal = max(abs(fun - dual_objective), fun * dual_residual / 3) <= tol * fun + rounding_error
        if (is_near_optimal and iteration >= next_check) or iteration % _MAX_GAP_INTERVAL == 0 or iteration == max_iter:
            lower_bound = max(lower_bound, dual_objective / max(bound_spectral_norm(step.dual), 1.0))
            next_check = iteration + 2 + iteration // 20
        yield State(factors, fun, gap=max(fun - lower_bound, 0.0), rounding_error=rounding_error, duals=(step.dual,))
        # No entry of the optimal dual exceeds 1, however large alpha is.
        balancing_factor = balancer.compute_factor(iteration, primal_residual / max(alpha, 1.0), dual_residual)
        threshold = sizes.next_threshold


class _ThresholdBalancer:
    """Keeps the primal and the dual residual within a fixed ratio."""

    def __init__(self, tol: float) -> None:
        self._tol, self._direction, self._interval, self._next_update = tol, 0, 0, 0
        self._recent_residuals, self._reference_residual, self._drift_count = (0.0, 0.0), math.inf, 0

    def _detect_drift(self, primal_residual: float) -> bool:
        """The residual is constant while a small outlier's dual moves to its bound, at a rate of 1 / threshold."""
        change = max(abs(primal_residual - recent) for recent in self._recent_residuals)
        self._recent_residuals = primal_residual, self._recent_residuals[0]
        if primal_residual < self._reference_residual / 2:
            self._reference_residual, self._drift_count = primal_residual, 0
        is_constant = primal_residual > max(100 * change, self._tol / 3, _MIN_DRIFT)
        self._drift_count += is_constant
        return is_constant and self._drift_count <= _MAX_DRIFT_COUNT

    def compute_factor(self, iteration: int, primal_residual: float, dual_residual: float) -> float:
        """Return the multiplier of the threshold."""
        is_late = iteration >= 100  # ADMM need not converge unless the updates become rare.
        if self._detect_drift(primal_residual):
            self._next_update = iteration + 5
            return _THRESHOLD_GROWTH**-2
        if is_late and iteration % (iteration // 20):
            return 1.0
        if primal_residual < 1.5 * self._tol:  # Only the dual still limits the gap.
            return _THRESHOLD_GROWTH if dual_residual > primal_residual and (iteration % 2 or is_late) else 1.0
        direction = int(dual_residual > 8 * primal_residual) - int(dual_residual < 2 * primal_residual)
        if not direction or iteration < self._next_update:
            return 1.0
        if direction == -self._direction:  # The residuals lag the threshold, so prompt reversals would cycle.
            self._interval = max(2 * self._interval, 3)
        self._direction, self._next_update = direction, iteration + self._interval
        return _THRESHOLD_GROWTH**direction
