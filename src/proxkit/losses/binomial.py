"""The logistic loss of proportions. With the numbers of trials as weights, it is the binomial likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from proxkit.catalog.base_classes import cast_parameter
from proxkit.core.arrays import clip
from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Array, Floats
from proxkit.core.vector_math import compute_exp_inplace, compute_log1p
from proxkit.functions.base import Function
from proxkit.losses import base
from proxkit.losses.logistic import LogisticDatafit, Softplus, compute_logistic_losses
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation


def _compute_entropies(proportions: Floats) -> Floats:
    return entr(proportions) + entr(1 - proportions)


@vector_kernel
def _compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    """The workspace receives the probabilities of a failure and of a success."""
    z, residual, p_failure, p_success = point.predictions[0], point.residual[0], point.workspace[0], point.workspace[1]
    y, scale, sqrt_weights, value = datafit.auxiliary_values, datafit.target, datafit.sqrt_weights, 0.0
    for i in range(len(z)):
        p_failure[i] = -abs(z[i] * scale[i])
    compute_exp_inplace(p_failure)
    compute_log1p(p_failure, p_success)
    for i in range(len(z)):
        value += sqrt_weights[i] ** 2 * (p_success[i] + z[i] * scale[i] * ((z[i] > 0) - y[i]))
    for i in range(len(z)):
        p_max = 1 / (1 + p_failure[i])
        p_min = p_failure[i] * p_max
        p_failure[i], p_success[i] = p_min if z[i] > 0 else p_max, p_max if z[i] > 0 else p_min
    for i in range(len(z)):
        residual[i] = sqrt_weights[i] * (y[i] * p_failure[i] - (1 - y[i]) * p_success[i])
    return value


class BinomialDatafit(LogisticDatafit):
    """``log(1 + exp(prediction)) - proportion * prediction``. The Hessian and the gap are those of the label 1."""

    value_kernel = _compute_value

    def __init__(self, proportions: Floats, sqrt_weights: Floats, offset: Floats | None = None) -> None:
        super().__init__(np.ones(len(proportions)), sqrt_weights, offset)
        self.auxiliary_values, weights = proportions, sqrt_weights**2
        self.lower_bound = float(weights @ _compute_entropies(proportions))
        self._observed_totals = np.array([weights @ (1 - proportions), weights @ proportions])


@dataclass(frozen=True, eq=False)
class _BinomialLoss(Softplus):
    """``Softplus`` minus ``proportions * x``."""

    proportions: Array

    def _cast_proportions(self, x: Array) -> Array:
        return cast_parameter(self, "proportions", x)

    def get_elementwise_parameters(self) -> dict[str, Array]:
        return {"proportions": self.proportions}

    def get_dual_bounds(self, y: Array) -> tuple[Array, Array]:
        return -self._cast_proportions(y), 1 - self._cast_proportions(y)

    def compute_elementwise_values(self, x: Array) -> Array:
        return super().compute_elementwise_values(x) - self._cast_proportions(x) * x

    def compute_data_constant(self, x: Array) -> float:
        return float(_compute_entropies(self.proportions).sum())

    def compute_subgradient(self, x: Array) -> Array:
        return super().compute_subgradient(x) - self._cast_proportions(x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return super().compute_prox(v + step * self._cast_proportions(v), step)

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        return super().compute_elementwise_conjugate(clip(y + self._cast_proportions(y), 0.0, 1.0))

    def create_datafit(self, composition: base.Composition) -> Datafit | None:
        proportions = composition.broadcast(self.proportions)
        proportions = np.where(composition.signs > 0, proportions, 1 - proportions)
        return BinomialDatafit(proportions, np.ones(len(proportions)), -composition.signs * composition.b)


class BinomialFamily(base.SmoothFamily):
    """Its dataset has no classes: ``y`` is each row's proportion of successes, and the weights include the trials."""

    score_name, datafit_class, ratio_name = "log loss", BinomialDatafit, "odds_ratio"
    link, can_have_separation = "logit", True

    def check_targets(self, data: base.Targets) -> None:
        proportions = data.y[data.weights > 0]
        if proportions.max() <= 0 or proportions.min() >= 1:
            raise ValueError("y must have both a success and a failure among the trials that have weight")

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        z = predictions[0]
        return compute_logistic_losses(np.abs(z)) + z * ((z > 0) - y[:, None])

    def compute_losses(self, task: base.Task, predictions: Floats) -> Floats:
        losses = self.compute_errors(task.target, predictions[..., None])[:, 0]
        return np.maximum(losses - _compute_entropies(task.target), 0.0)

    def get_cancellation_magnitudes(self, task: base.Task) -> Array:
        return _compute_entropies(task.target)

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return _BinomialLoss(task.target), 1.0, 0.0
