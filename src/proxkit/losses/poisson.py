"""The Poisson loss with the log link."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import xlogy

from proxkit.backends import get_backend
from proxkit.catalog.base_classes import SeparableFunction, cast_parameter, validate_field
from proxkit.catalog.entropic import Poisson, compute_log, sum_saturated_poisson, x_log_y
from proxkit.core import validation
from proxkit.core.arrays import get_namespace
from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Array, Floats
from proxkit.core.vector_math import compute_exp_inplace
from proxkit.functions.base import Function
from proxkit.losses import base
from proxkit.losses.likelihood import LikelihoodDatafit
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation


@dataclass(frozen=True, eq=False)
class LogPoisson(SeparableFunction, base.DatafitFunction):
    """``sum(exp(x) - counts * x)``: the Poisson loss of a log intensity.

    Prox: Wright's omega function, exact, O(n).

    Parameters
    ----------
    counts : float or array-like, default=0.0
        The non-negative observations, broadcast against ``x``.

    Examples
    --------
    >>> from proxkit import LogPoisson
    >>> LogPoisson([1.0, 3.0]).grad([0.0, 0.0])
    array([ 0., -2.])
    """

    counts: Any = 0.0

    def __post_init__(self) -> None:
        validate_field(self, "counts", validation.validate_weights)

    def get_elementwise_parameters(self) -> dict[str, Array]:
        return {"counts": self.counts}

    def get_dual_bounds(self, y: Array) -> tuple[Array, Array]:
        return -cast_parameter(self, "counts", y), math.inf

    def compute_elementwise_values(self, x: Array) -> Array:
        return get_namespace(x).exp(x) - cast_parameter(self, "counts", x) * x

    def compute_data_constant(self, x: Array) -> float:
        return sum_saturated_poisson(cast_parameter(self, "counts", x) + 0 * x)

    def compute_subgradient(self, x: Array) -> Array:
        return get_namespace(x).exp(x) - cast_parameter(self, "counts", x)

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return get_namespace(x).exp(x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        v = v + step * cast_parameter(self, "counts", v)
        omega = get_backend(v).compute_wright_omega(v + compute_log(step))
        # The two forms are equal, but the second cancels where omega is large.
        return get_namespace(v).where(omega > 1, compute_log(omega / step), v - omega)

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        rate = y + cast_parameter(self, "counts", y)
        return x_log_y(rate, rate) - rate

    def create_datafit(self, composition: base.Composition) -> Datafit | None:
        counts = composition.broadcast(self.counts)
        return PoissonDatafit(counts, np.ones(len(counts)), -composition.b) if counts.any() else None


@vector_kernel
def _compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    z, residual, mean = point.predictions[0], point.residual[0], point.workspace[0]
    y, log_y, scale = datafit.target, datafit.auxiliary_values, datafit.inverse_sqrt_weights
    for i in range(len(z)):
        mean[i] = z[i] * scale[i]
    compute_exp_inplace(mean)
    value, sqrt_weights = 0.0, datafit.sqrt_weights
    for i in range(len(z)):
        residual[i] = sqrt_weights[i] * (y[i] - mean[i])
        value += sqrt_weights[i] ** 2 * ((mean[i] - y[i]) - y[i] * (z[i] * scale[i] - log_y[i]))
    return value


@vector_kernel
def _compute_hessian(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> float:
    mean, curvature = point.workspace[0], out[0]
    for i in range(len(curvature)):
        curvature[i] = mean[i] + damping * (datafit.target[i] + datafit.cancellation_scale / len(curvature))
    return 0.0


class PoissonDatafit(LikelihoodDatafit):
    """Half the deviance, ``mean - counts - counts * log(mean / counts)``, where ``mean = exp(prediction)``."""

    value_kernel, hessian_kernel = _compute_value, _compute_hessian

    def __init__(self, counts: Floats, sqrt_weights: Floats, offset: Floats | None = None) -> None:
        super().__init__(np.where(sqrt_weights > 0, counts, 0.0), sqrt_weights, offset)
        self.auxiliary_values = np.log(np.where(self.target > 0, self.target, 1.0))
        self.cancellation_scale = float(sqrt_weights**2 @ self.target)
        self._observed_totals = np.array([self.cancellation_scale])

    def _compute_initial_intercepts(self, predictions: Floats) -> Floats:
        max_prediction = (predictions[0] * self.inverse_sqrt_weights)[self.sqrt_weights > 0].max()
        return super()._compute_initial_intercepts(predictions) - max_prediction


class PoissonFamily(base.SmoothFamily):
    ratio_name = "rate_ratio"
    score_name, datafit_class = "half the mean deviance", PoissonDatafit
    function_classes: ClassVar[tuple[type, ...]] = (Poisson, LogPoisson)
    link, can_have_separation = "log", True
    power = 1.0  # The variance is proportional to this power of the mean.

    @classmethod
    def match_function(cls, function: Function, factor: float) -> tuple[base.Family, float] | None:
        return (cls(), 1.0) if type(function) is LogPoisson and factor == 1 and not np.any(function.counts) else None

    def check_targets(self, data: base.Targets) -> None:
        if not base.mask_target(data).any():
            raise ValueError("y is all zeros, for which a loss with the log link has no optimum")

    def create_tasks(self, data: base.Targets, is_centered: bool) -> list[base.Task]:
        counts = base.mask_target(data)
        if counts.min() < 0:
            raise ValueError(f"y must not be negative under a Poisson loss, got {counts.min():g}")
        return [base.Task(0, 1, base.require_squarable(counts))]

    def compute_losses(self, task: base.Task, predictions: Floats) -> Floats:
        counts = task.target
        log_ratios = predictions[0] - np.log(np.where(counts > 0, counts, 1.0))  # This form avoids cancellation.
        return np.where(counts > 0, counts * (np.expm1(log_ratios) - log_ratios), np.exp(log_ratios))

    def get_cancellation_magnitudes(self, task: base.Task) -> Array:
        return task.target

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        return np.exp(np.minimum(predictions[0], 300.0)) - y[:, None] * predictions[0] + (xlogy(y, y) - y)[:, None]

    def compute_score(self, y: Any, predicted: Array, sample_weight: Any, offset: Floats | None) -> float:
        """D2: the fraction of the deviance explained, relative to a constant rate with the same offset."""
        from sklearn.metrics import mean_tweedie_deviance

        compute_deviance = functools.partial(mean_tweedie_deviance, y, sample_weight=sample_weight, power=self.power)
        deviance = compute_deviance(np.maximum(predicted, np.finfo(float).tiny))
        exposure = np.ones(len(predicted)) if offset is None else np.exp(offset)
        rate = np.average(np.ravel(y) * exposure ** (1 - self.power), weights=sample_weight)
        rate /= np.average(exposure ** (2 - self.power), weights=sample_weight)
        null_deviance = compute_deviance(rate * exposure) if rate > 0 else 0.0
        return float(1 - deviance / null_deviance if null_deviance > 0 else deviance == 0)

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return LogPoisson(task.target), 1.0, 0.0


LOSS = PoissonFamily()
