"""The Huber loss (Huber, 1964, "Robust estimation of a location parameter")."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from proxkit.catalog.base_classes import SeparableFunction
from proxkit.core import validation
from proxkit.core.arrays import clip, clip_modulus, compute_nonnegative_max, get_namespace
from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function, set_frozen_fields
from proxkit.losses import base
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation


@dataclass(frozen=True)
class Huber(SeparableFunction, base.DatafitFunction):
    """``sum(h(x))``, where ``h`` is ``|x|^2 / 2`` within ``delta`` and ``delta (|x| - delta / 2)`` beyond.

    Prox: exact, O(n).

    Parameters
    ----------
    delta : float, default=1.0
        The magnitude at which the loss changes from quadratic to linear.

    Examples
    --------
    >>> from proxkit import Huber
    >>> Huber(1.0)([0.5, -3.0])
    2.625
    """

    delta: float = 1.0
    is_real, gradient_lipschitz_constant, can_flip_rows = False, 1.0, True

    def __post_init__(self) -> None:
        set_frozen_fields(self, delta=validation.validate_number("delta", self.delta))

    def compute_elementwise_values(self, x: Array) -> Array:
        clipped = clip(abs(x), None, self.delta)
        return clipped * (abs(x) - clipped / 2)

    def compute_subgradient(self, x: Array) -> Array:
        return clip_modulus(x, self.delta)

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return get_namespace(x).astype(abs(x) < self.delta, abs(x).dtype)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return v - clip_modulus(v * (step / (1 + step)), step * self.delta)

    def get_lipschitz_constant(self, x: Array) -> float:
        return self.delta * math.prod(x.shape) ** 0.5

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        return abs(y) ** 2 / 2

    def project_onto_dual_domain(self, y: Array) -> Array:
        return clip_modulus(y, self.delta)

    def compute_dual_scaling(self, y: Array) -> float:
        return self.delta / norm if (norm := compute_nonnegative_max(abs(y))) > self.delta else 1.0

    def create_datafit(self, composition: base.Composition) -> Datafit | None:
        target = composition.signs * composition.b
        return HuberDatafit(target, np.ones(len(target)), self.delta) if self.delta > 0 else None


@vector_kernel
def _compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    """The workspace receives the residuals before clipping."""
    z, clipped, r = point.predictions[0], point.residual[0], point.workspace[0]
    value, y, delta = 0.0, datafit.target, datafit.auxiliary_values
    for i in range(len(z)):
        r[i] = y[i] - z[i]
        clipped[i] = min(max(r[i], -delta[i]), delta[i])
        value += clipped[i] * (r[i] - clipped[i] / 2)
    return value


@vector_kernel
def _compute_hessian(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> float:
    """Full damping gives the weights of iteratively reweighted least squares."""
    r, clipped, curvature = point.workspace[0], point.residual[0], out[0]
    for i in range(len(r)):
        curvature[i] = 1.0 if r[i] == clipped[i] else damping * clipped[i] / r[i]
    return 0.0


@vector_kernel
def _compute_gap(datafit: DatafitParameters, point: LossEvaluation, dual_point: Floats) -> float:
    delta, r, clipped, theta = datafit.auxiliary_values, point.workspace[0], point.residual[0], dual_point[0]
    divisor, total = 1.0, 0.0
    for i in range(len(theta)):
        divisor = max(divisor, abs(theta[i]) / delta[i]) if delta[i] > 0 else divisor
    for i in range(len(theta)):
        theta[i] /= divisor
        total += (clipped[i] - theta[i]) * ((clipped[i] - theta[i]) / 2 + (r[i] - clipped[i]))
    return total + (divisor - 1) * point.value[0]  # Shrinking theta also increases the penalty's gap.


class HuberDatafit(Datafit):
    """The target and ``delta`` are scaled like the predictions."""

    value_kernel, hessian_kernel, gap_kernel = _compute_value, _compute_hessian, _compute_gap
    min_damping, rounding_curvature = 1e-9, 1.0

    def __init__(self, target: Floats, sqrt_weights: Floats, delta: float) -> None:
        super().__init__(np.where(sqrt_weights > 0, target, 0.0) * sqrt_weights, sqrt_weights)
        self.auxiliary_values = delta * sqrt_weights

    def _estimate_shift(self, point: LossEvaluation) -> float:
        return float(np.abs(point.workspace[0] * self.inverse_sqrt_weights).max())


@dataclass(frozen=True)
class HuberFamily(base.SmoothFamily):
    delta: float = 0.0  # Zero until `fill_default_scale` has estimated it.
    score_name, function_classes = "Huber loss", (Huber,)
    is_translation_invariant = True

    @classmethod
    def match_function(cls, function: Function, factor: float) -> tuple[base.Family, float] | None:
        return (cls(function.delta), factor) if isinstance(function, Huber) and function.delta * factor > 0 else None

    def fill_default_scale(self, estimate_scale: Callable[[], float]) -> HuberFamily:
        return HuberFamily(self.delta or estimate_scale())

    def create_tasks(self, data: base.Targets, is_centered: bool) -> list[base.Task]:
        task = base.create_residual_task(data, is_centered)
        base.require_squarable(task.target)
        return [task]

    def create_datafit(self, task: base.Task, sqrt_weights: Floats, offset: Floats | None) -> Datafit:
        return HuberDatafit(task.target, sqrt_weights, self.delta)

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        from scipy.special import huber

        return huber(self.delta, y[:, None] - predictions[0])

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return Huber(self.delta), 1.0, task.target


LOSS = HuberFamily()
