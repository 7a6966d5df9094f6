"""The datafits of this package in array operations. Each class has the formulas of its datafit's kernels."""

import math
from collections.abc import Callable

import numpy as np

from proxkit.core.arrays import clip
from proxkit.core.tolerances import estimate_dot_rounding
from proxkit.core.types import Array
from proxkit.losses.binomial import BinomialDatafit
from proxkit.losses.huber import HuberDatafit
from proxkit.losses.logistic import LogisticDatafit
from proxkit.losses.multinomial import MultinomialDatafit
from proxkit.losses.poisson import PoissonDatafit
from proxkit.losses.tweedie import TweedieDatafit
from proxkit.terms.array_loss import ArrayLoss, BatchEvaluation
from proxkit.terms.datafit import Datafit


def _find_rounding_differences(loss: ArrayLoss, residuals: Array, differences: Array) -> Array:
    """Mark the ``differences`` from the ``residuals`` that are within `compute_dual_tolerance`."""
    size = math.prod(residuals.shape[1:])
    tolerances = 4 * estimate_dot_rounding(size) * loss.xp.sqrt(loss.sum_points(residuals * residuals) / size)
    return loss.xp.abs(differences) <= tolerances[:, None, None]


class _LikelihoodLoss(ArrayLoss):
    """The workspace holds the means."""

    def _compute_mean_changes(self, differences: Array) -> Array:
        """The means of a dual point minus those of the predictions, from ``residuals - thetas``."""
        return differences * self.inverse_sqrt_weights

    def compute_gaps(self, evaluation: BatchEvaluation, thetas: Array) -> tuple[Array, Array]:
        """See `bound_kl_divergence`."""
        xp, (_, residuals, means) = self.xp, evaluation
        differences = residuals - thetas
        changes = self._compute_mean_changes(differences)
        magnitudes, new_means = xp.abs(changes), means + changes
        terms = xp.where((new_means > 0) & (means > 0), new_means * xp.log1p(changes / means) - changes, math.inf)
        terms = xp.where(_find_rounding_differences(self, residuals, differences), 0.0, terms)
        terms = xp.where(2 * magnitudes < means, changes * changes / (2 * (means - magnitudes)), terms)
        return self.sum_points(terms, self.weights), thetas


class _LogisticLoss(_LikelihoodLoss):
    """The two means are the probabilities of the other label and of the observed label."""

    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        xp, margins = self.xp, predictions * self.target
        odds, is_correct = xp.exp(-xp.abs(margins)), margins > 0
        values = self.sum_points(xp.log1p(odds) - xp.where(is_correct, 0.0, margins), self.weights)
        p_max = 1 / (1 + odds)
        p_min = odds * p_max
        p_other, p_label = xp.where(is_correct, p_min, p_max), xp.where(is_correct, p_max, p_min)
        return BatchEvaluation(values, p_other * (self.weights * self.target), xp.concat([p_other, p_label], axis=1))

    def compute_curvatures(self, workspace: Array, damping: Array) -> Array:
        return workspace[:, :1, :] * workspace[:, 1:, :] * (1 - damping) + damping / 4

    def _compute_mean_changes(self, differences: Array) -> Array:
        changes = differences * self.target
        return self.xp.concat([-changes, changes], axis=1)


class _BinomialLoss(_LogisticLoss):
    """The loss of the label 1 where the prediction is positive, and of the label 0 elsewhere, plus a linear term."""

    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        xp, y, is_positive = self.xp, self.auxiliary_values, predictions > 0
        values, _, means = super().evaluate_losses(magnitudes := xp.abs(predictions))
        values = values + self.sum_points(magnitudes * xp.where(is_positive, 1 - y, y), self.sqrt_weights)
        means = xp.where(is_positive, means, xp.flip(means, axis=1))
        residuals = self.sqrt_weights * (y * means[:, :1, :] - (1 - y) * means[:, 1:, :])
        return BatchEvaluation(clip(values - self.datafit.lower_bound, 0.0), residuals, means)


class _MultinomialLoss(_LikelihoodLoss):
    def __init__(self, datafit: Datafit, upload: Callable[[Array], Array]) -> None:
        super().__init__(datafit, upload)
        self._is_label = upload(np.arange(datafit.output_count)[:, None]) == upload(datafit.indices)

    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        xp, scores = self.xp, predictions * self.inverse_sqrt_weights
        scores = scores - xp.max(scores, axis=1, keepdims=True)
        odds, shifts = xp.exp(scores), -xp.sum(xp.where(self._is_label, scores, 0.0), axis=1, keepdims=True)
        other_sums = xp.sum(xp.where(self._is_label, 0.0, odds), axis=1, keepdims=True)
        totals = other_sums + xp.exp(-shifts)
        values = self.sum_points(shifts + xp.log1p(xp.where(shifts > 0, totals - 1, other_sums)), self.weights)
        means = odds / totals
        return BatchEvaluation(values, self.sqrt_weights * xp.where(self._is_label, other_sums / totals, -means), means)

    def compute_curvatures(self, workspace: Array, damping: Array) -> Array:
        return workspace * (1 - damping) + damping / workspace.shape[1]


class _PoissonLoss(_LikelihoodLoss):
    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        log_means = predictions * self.inverse_sqrt_weights
        means = self.xp.exp(log_means)
        errors = self.target - means
        values = self.sum_points(self.target * (self.auxiliary_values - log_means) - errors, self.weights)
        return BatchEvaluation(values, self.sqrt_weights * errors, means)

    def compute_curvatures(self, workspace: Array, damping: Array) -> Array:
        return workspace + damping * (self.target + self.datafit.cancellation_scale / workspace.shape[2])


class _TweedieLoss(ArrayLoss):
    """The workspace holds the increasing and the decreasing term of the derivative."""

    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        xp, (a, b), scale = self.xp, self.datafit.constants.tolist(), self.target
        t = predictions * self.inverse_sqrt_weights - self.auxiliary_values
        increasing = xp.exp(a * t) * xp.where(scale > 0, scale, 1.0)
        decreasing = xp.where(scale > 0, xp.exp(-b * t) * scale, 0.0)
        losses = scale * ((xp.expm1(a * t) / a if a else t) + xp.expm1(-b * t) / b)
        values = self.sum_points(xp.where(scale > 0, losses, increasing / a) if a else losses, self.weights)
        residuals = self.sqrt_weights * (decreasing - increasing)
        return BatchEvaluation(values, residuals, xp.concat([increasing, decreasing], axis=1))

    def compute_curvatures(self, workspace: Array, damping: Array) -> Array:
        (a, b), mean_scale = self.datafit.constants.tolist(), self.datafit.cancellation_scale / workspace.shape[2]
        return a * workspace[:, :1, :] + b * workspace[:, 1:, :] + damping * (self.target + mean_scale)

    def compute_gaps(self, evaluation: BatchEvaluation, thetas: Array) -> tuple[Array, Array]:
        """Only the bound for a change within the curvature, which holds near the optimum."""
        xp, (_, residuals, workspace), differences = self.xp, evaluation, evaluation.residuals - thetas
        changes, curvatures = xp.abs(differences * self.inverse_sqrt_weights), self.compute_curvatures(workspace, 0.0)
        terms = xp.where(_find_rounding_differences(self, residuals, differences), xp.zeros_like(changes), math.inf)
        terms = xp.where(changes < curvatures, changes * changes / (2 * (curvatures - changes)), terms)
        return self.sum_points(terms, self.weights), thetas


class _HuberLoss(ArrayLoss):
    """The workspace holds the residuals before clipping, and ``auxiliary_values`` the scaled ``delta``."""

    def evaluate_losses(self, predictions: Array) -> BatchEvaluation:
        errors = self.target - predictions
        clipped = clip(errors, -self.auxiliary_values, self.auxiliary_values)
        return BatchEvaluation(self.sum_points(clipped * (errors - clipped / 2)), clipped, errors)

    def compute_curvatures(self, workspace: Array, damping: Array) -> Array:
        magnitudes, delta = self.xp.abs(workspace), self.auxiliary_values
        return self.xp.where(magnitudes <= delta, 1.0, damping * delta / magnitudes)

    def compute_gaps(self, evaluation: BatchEvaluation, thetas: Array) -> tuple[Array, Array]:
        xp, (values, clipped, errors), delta = self.xp, evaluation, self.auxiliary_values
        divisors = clip(xp.max(xp.where(delta > 0, xp.abs(thetas) / delta, 0.0), axis=(1, 2)), 1.0)
        thetas = thetas / divisors[:, None, None]
        differences = clipped - thetas
        return self.sum_points(differences * (differences / 2 + (errors - clipped))) + (divisors - 1) * values, thetas


_ARRAY_LOSSES: dict[type, Callable[..., ArrayLoss]] = {
    LogisticDatafit: _LogisticLoss,
    MultinomialDatafit: _MultinomialLoss,
    PoissonDatafit: _PoissonLoss,
    BinomialDatafit: _BinomialLoss,
    TweedieDatafit: _TweedieLoss,
    HuberDatafit: _HuberLoss,
}


def create_array_loss(datafit: Datafit, upload: Callable[[Array], Array]) -> ArrayLoss | None:
    """Return None for a datafit that has only compiled kernels, such as a user's."""
    loss_class = _ARRAY_LOSSES.get(type(datafit))
    return None if loss_class is None else loss_class(datafit, upload)
