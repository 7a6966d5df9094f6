"""What the datafits of exponential families share: the fit of the intercepts, and the Fenchel-Young gap."""

import math

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats
from proxkit.core.vector_math import MIN_EXP_VALUE
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation, compute_dual_tolerance


@vector_kernel
def bound_kl_divergence(
    mean: Floats, r: Floats, theta: Floats, sign: float, scale: Floats, sqrt_weights: Floats, tolerance: float
) -> float:
    """At least ``sum(weights * (q log(q / mean) - q + mean))``, where ``q = mean + sign * scale * (r - theta)``.

    Near ``mean`` it uses the largest curvature between the two, which avoids the logarithm. Elsewhere, a difference
    between ``r`` and ``theta`` of at most ``tolerance`` is rounding error.
    """
    total, far_count = 0.0, 0
    for i in range(len(mean)):
        change = abs(scale[i] * (r[i] - theta[i]))
        is_near = 2 * change < mean[i]
        total += (sqrt_weights[i] * change) ** 2 / (2 * (mean[i] - change)) if is_near else 0.0
        far_count += not is_near
    for i in range(len(mean) if far_count else 0):
        change = sign * scale[i] * (r[i] - theta[i])
        if not (2 * abs(change) < mean[i] or abs(r[i] - theta[i]) <= tolerance):
            if not (mean[i] + change > 0 and mean[i] > MIN_EXP_VALUE):
                return np.inf
            total += sqrt_weights[i] ** 2 * ((mean[i] + change) * math.log1p(change / mean[i]) - change)
    return total


@kernel
def _compute_gap(datafit: DatafitParameters, point: LossEvaluation, theta: Floats) -> float:
    """The Kullback-Leibler divergence between the means of ``theta`` and those of the predictions."""
    means, r, scale = point.workspace, point.residual, datafit.inverse_sqrt_weights
    total, tolerance = 0.0, compute_dual_tolerance(r)
    for k in range(len(theta)):
        total += bound_kl_divergence(means[k], r[k], theta[k], 1.0, scale, datafit.sqrt_weights, tolerance)
    return total


class LikelihoodDatafit(Datafit):
    """A negative log-likelihood with the canonical link. Its value kernel writes the means to the workspace."""

    gap_kernel = _compute_gap
    can_have_separation = _has_additive_kernels = True
    _observed_totals: Floats  # The weighted sums of the means at the optimal intercepts.

    def _compute_expected_totals(self, means: Floats) -> Floats:
        return means[: self.output_count] @ self.sqrt_weights**2

    def _compute_intercept_shift(self, log_ratios: Floats) -> Floats:
        """The change of the intercepts that multiplies the totals by ``exp(log_ratios)``."""
        return log_ratios

    def _compute_initial_intercepts(self, predictions: Floats) -> Floats:
        return self._compute_intercept_shift(np.log(self._observed_totals / (self.sqrt_weights**2).sum()))

    def fit_intercepts(self, predictions: Floats) -> Floats:
        """Iterative scaling (Darroch and Ratcliff, 1972, "Generalized iterative scaling for log-linear models")."""
        intercepts = self._compute_initial_intercepts(predictions)
        for _ in range(8 if predictions.any() else 0):
            totals = self._compute_expected_totals(self.evaluate_loss(predictions, intercepts).workspace)
            step = self._compute_intercept_shift(np.log(self._observed_totals / totals))
            intercepts += np.clip(step, -30, 30)
            if np.abs(step).max() < 1e-3:
                break
        return intercepts
