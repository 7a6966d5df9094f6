"""The logistic loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from proxkit.catalog.base_classes import SeparableFunction, cast_parameter
from proxkit.catalog.entropic import x_log_y
from proxkit.core import validation
from proxkit.core.arrays import clip, get_namespace
from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.root_finding import find_increasing_roots
from proxkit.core.types import Array, Floats
from proxkit.core.vector_math import compute_exp_inplace, compute_log1p
from proxkit.functions.base import Function
from proxkit.functions.composition import Composed
from proxkit.linops.operators import convert_to_operator
from proxkit.losses import base
from proxkit.losses.likelihood import LikelihoodDatafit, bound_kl_divergence
from proxkit.losses.multinomial import Multinomial, MultinomialDatafit, SoftmaxLoss
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation, compute_dual_tolerance


def _compute_sigmoid(x: Array) -> Array:
    xp = get_namespace(x)
    odds = xp.exp(-abs(x))
    return xp.where(x > 0, x * 0 + 1, odds) / (1 + odds)


@dataclass(frozen=True)
class Softplus(SeparableFunction, base.DatafitFunction):
    """``sum(log(1 + exp(x)))``.

    Prox: safeguarded Newton steps, to rounding, O(n).

    Examples
    --------
    >>> from proxkit import Softplus
    >>> Softplus().grad([0.0])
    array([0.5])
    """

    subgradient_range, gradient_lipschitz_constant, can_flip_rows = (0.0, 1.0), 0.25, True

    def compute_elementwise_values(self, x: Array) -> Array:
        return get_namespace(x).logaddexp(x, x * 0)

    def compute_subgradient(self, x: Array) -> Array:
        return _compute_sigmoid(x)

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return _compute_sigmoid(x) * _compute_sigmoid(-x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        def evaluate_optimality(z: Array) -> tuple[Array, Array]:
            slope = _compute_sigmoid(z)
            return z - v + step * slope, 1 + step * slope * (1 - slope)

        # Newton's method converges from the inflection point without overshooting.
        return find_increasing_roots(evaluate_optimality, v - step, v, clip(v * 0, v - step, v))

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        return x_log_y(y, y) + x_log_y(1 - y, 1 - y)

    def create_datafit(self, composition: base.Composition) -> Datafit | None:
        b, signs = composition.b, composition.signs
        labels = -signs * composition.broadcast(getattr(self, "signs", 1.0))
        if composition.has_intercept and not labels.std():  # With one class, the intercept has no optimum.
            return None
        return LogisticDatafit(labels, np.ones(len(b)), -signs * b if b.any() else None)


@dataclass(frozen=True, eq=False)
class _SignedSoftplus(Softplus):
    """``Softplus`` of ``signs * x``, so that the matrix need not be copied."""

    signs: Array

    def get_dual_bounds(self, y: Array) -> tuple[Array, Array]:
        return clip(cast_parameter(self, "signs", y), None, 0.0), clip(cast_parameter(self, "signs", y), 0.0)

    def compute_elementwise_values(self, x: Array) -> Array:
        return super().compute_elementwise_values(cast_parameter(self, "signs", x) * x)

    def compute_subgradient(self, x: Array) -> Array:
        return cast_parameter(self, "signs", x) * super().compute_subgradient(cast_parameter(self, "signs", x) * x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return cast_parameter(self, "signs", v) * super().compute_prox(cast_parameter(self, "signs", v) * v, step)

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        return super().compute_elementwise_conjugate(abs(y))


class Logistic(Composed):
    """``sum(log(1 + exp(-y * (A x))))``, for labels ``y`` of -1 and 1, or of 0 and 1.

    Prox: by iteration.

    Parameters
    ----------
    A : array-like, sparse matrix or operator of shape (n_samples, n_features)
        The design matrix.
    y : array-like of shape (n_samples,)
        The labels.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Logistic
    >>> Logistic(np.eye(2), [1, -1]).grad([0.0, 0.0])
    array([-0.5,  0.5])
    """

    def __init__(self, A: Any, y: Any) -> None:
        operator, labels = convert_to_operator("A", A, y), validation.validate_array("y", y, real=True)
        xp = get_namespace(labels)
        if tuple(labels.shape) != operator.shape[:1]:
            raise ValueError(f"y must have one label per row of A ({operator.shape[0]}), got shape {labels.shape}")
        if not (xp.all(abs(labels) == 1) or xp.all((labels == 0) | (labels == 1))):
            raise ValueError("y must hold only -1 and 1, or only 0 and 1")
        signs = xp.where(labels == 1, labels * 0 - 1, labels * 0 + 1)
        super().__init__(_SignedSoftplus(validation.freeze_parameter(signs)), operator)

    def __repr__(self) -> str:
        return f"Logistic({self.A!r})"


@vector_kernel
def _compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    """The workspace receives the probabilities of the other label and of the observed label."""
    z, residual, p_other, p_label = point.predictions[0], point.residual[0], point.workspace[0], point.workspace[1]
    scale, sqrt_weights = datafit.target, datafit.sqrt_weights
    for i in range(len(z)):
        p_other[i] = -abs(z[i] * scale[i])
    compute_exp_inplace(p_other)
    compute_log1p(p_other, p_label)
    value = 0.0
    for i in range(len(z)):
        margin, weight, p_max = z[i] * scale[i], sqrt_weights[i] ** 2, 1 / (1 + p_other[i])
        value += weight * (p_label[i] + (-margin if margin < 0 else 0.0))
        p_min = p_other[i] * p_max
        probability, p_label[i] = p_min if margin > 0 else p_max, p_max if margin > 0 else p_min
        p_other[i], residual[i] = probability, weight * scale[i] * probability
    return value


@vector_kernel
def _compute_hessian(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> float:
    p_other, p_label, curvature = point.workspace[0], point.workspace[1], out[0]
    for i in range(len(curvature)):
        curvature[i] = p_other[i] * p_label[i] * (1 - damping) + damping / 4
    return 0.0


@kernel
def _compute_gap(datafit: DatafitParameters, point: LossEvaluation, theta: Floats) -> float:
    means, r, scale, sqrt_weights = point.workspace, point.residual[0], datafit.target, datafit.sqrt_weights
    tolerance = compute_dual_tolerance(point.residual)
    other = bound_kl_divergence(means[0], r, theta[0], -1.0, scale, sqrt_weights, tolerance)
    return other + bound_kl_divergence(means[1], r, theta[0], 1.0, scale, sqrt_weights, tolerance)


class LogisticDatafit(LikelihoodDatafit):
    """``log(1 + exp(-signs * prediction))``. The product of ``target`` and a scaled prediction is the margin."""

    value_kernel, hessian_kernel, gap_kernel = _compute_value, _compute_hessian, _compute_gap

    def __init__(self, signs: Floats, sqrt_weights: Floats, offset: Floats | None = None) -> None:
        super().__init__(signs, sqrt_weights, offset)
        self.target, self._is_positive, weights = signs * self.inverse_sqrt_weights, signs > 0, sqrt_weights**2
        self._observed_totals = np.array([weights @ ~self._is_positive, weights @ self._is_positive])

    def _compute_expected_totals(self, means: Floats) -> Floats:
        return np.where(self._is_positive, means[:2], means[1::-1]) @ self.sqrt_weights**2

    def _compute_intercept_shift(self, log_ratios: Floats) -> Floats:
        return log_ratios[1:] - log_ratios[0]

    def fit_intercepts(self, predictions: Floats) -> Floats:
        """``alpha_max`` needs the exact intercept of the offset alone, which iterative scaling only approximates."""
        if self.offset.any() and np.array_equal(predictions[0], self.offset) and self._observed_totals.all():
            return Datafit.fit_intercepts(self, predictions)
        return super().fit_intercepts(predictions)


def compute_logistic_losses(margin: Floats) -> Floats:
    """``log(1 + exp(-margin))``, several times as fast as by ``logaddexp`` or ``log1p``."""
    odds = np.exp(-np.abs(margin))
    total = 1 + odds
    return np.log(total) + (odds - (total - 1)) / total - np.minimum(margin, 0.0)  # Compensates the rounding of total.


class LogisticFamily(base.SmoothFamily):
    """Binary for two classes, and multinomial for more."""

    ratio_name = "odds_ratio"
    score_name, function_classes = "log loss", (Logistic, Softplus, Multinomial)
    link, can_have_separation = "logit", True

    @classmethod
    def match_function(cls, function: Function, factor: float) -> tuple[base.Family, float] | None:
        return (cls(), 1.0) if type(function) is Softplus and factor == 1 else None

    def create_tasks(self, data: base.Targets, is_centered: bool) -> list[base.Task]:
        class_count = len(data.classes)
        return base.create_one_vs_rest_tasks(data) if class_count == 2 else [base.Task(0, class_count, data.y)]

    def create_datafit(self, task: base.Task, sqrt_weights: Floats, offset: Floats | None) -> Datafit:
        if task.output_count == 1:
            return LogisticDatafit(task.target, sqrt_weights, offset)
        return MultinomialDatafit(task.target, sqrt_weights, task.output_count)

    def compute_losses(self, task: base.Task, predictions: Floats) -> Floats:
        if task.output_count == 1:
            return compute_logistic_losses(task.target * predictions[0])
        # Relative to the label's prediction, so that a small loss keeps its digits.
        return logsumexp(predictions - predictions[task.target, np.arange(len(task.target))], axis=0)

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        if len(predictions) > 1:
            return logsumexp(predictions, axis=0) - predictions[y, np.arange(len(y))]
        return compute_logistic_losses((base.encode_signs(y, 1) * predictions)[0])

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return (Softplus(), -task.target, 0.0) if task.output_count == 1 else (SoftmaxLoss(task.target), 1.0, 0.0)


LOSS = LogisticFamily()
