"""The Tweedie loss with the log link (Jorgensen, 1987, "Exponential dispersion models"), for powers from 1 to 2.

With ``a = 2 - power``, ``b = power - 1`` and ``t = log(mean / y)``, half the deviance is

    y^a * ((exp(a t) - 1) / a + (exp(-b t) - 1) / b),

or ``mean^a / a`` where ``y = 0``. Its derivative in ``log(mean)`` is the difference of an increasing term,
``mean^a``, and a decreasing term, ``y mean^-b``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from proxkit.core import validation
from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats
from proxkit.core.vector_math import MIN_EXP_VALUE, compute_exp_inplace
from proxkit.functions.base import Function, set_frozen_fields
from proxkit.losses import base
from proxkit.losses.poisson import PoissonDatafit, PoissonFamily
from proxkit.losses.smooth_loss import SmoothLoss
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation, compute_dual_tolerance

_EXPREL_SERIES = tuple(1 / math.factorial(k) for k in range(10, 0, -1))  # Exact to rounding below 1 / 8.


@kernel
def _compute_half_deviance(z: float, y: float, power: float) -> float:
    a, b = 2 - power, power - 1
    if y == 0:
        return math.exp(a * z) / a
    t = z - math.log(y)
    return y**a * ((math.expm1(a * t) / a if a else t) + (math.expm1(-b * t) / b if b else -t))


@dataclass(frozen=True)
class Tweedie(SmoothLoss):
    """Half the Tweedie deviance of the mean ``exp(x)``, for `SparseGLM`; ``with_target(y)`` binds ``y``.

    Prox: safeguarded Newton steps, to rounding, O(n).

    Parameters
    ----------
    power : float, default=1.5
        The variance is proportional to ``mean ** power``. 1 is Poisson and 2 is Gamma. The values between them are
        compound Poisson-Gamma distributions, which have exact zeros.

    Examples
    --------
    >>> from proxkit import SparseGLM, Tweedie
    >>> model = SparseGLM(Tweedie(1.2), alpha=0).fit([[0.0], [0.0], [1.0], [1.0]], [0.0, 3.0, 5.0, 7.0])
    >>> model.predict([[0.0], [1.0]]).round(3)
    array([1.5, 6. ])
    """

    power: float = 1.5
    link = "log"

    def __post_init__(self) -> None:
        if not 1 <= (power := validation.validate_number("power", self.power)) <= 2:
            raise ValueError(f"power must be between 1 (Poisson) and 2 (Gamma), got {self.power!r}")
        set_frozen_fields(self, power=power)

    @staticmethod
    def compute_loss(z: float, y: float, constants: Floats) -> float:
        """Half the deviance."""
        return _compute_half_deviance(z, y, constants[0])

    @staticmethod
    def compute_derivative(z: float, y: float, constants: Floats) -> float:
        """``mean^(2 - power) - y mean^(1 - power)``."""
        return math.exp((2 - constants[0]) * z) - (y * math.exp((1 - constants[0]) * z) if y else 0.0)

    @staticmethod
    def compute_curvature(z: float, y: float, constants: Floats) -> float:
        """The observed information."""
        a, b = 2 - constants[0], constants[0] - 1
        return a * math.exp(a * z) + (b * y * math.exp(-b * z) if y else 0.0)

    @staticmethod
    def compute_conjugate(u: float, y: float, constants: Floats) -> float:
        """By Newton's method on the logarithm of the optimality condition, which is concave."""
        a, b = 2 - constants[0], constants[0] - 1
        if u == 0 or y == 0:
            return 0.0 if u == 0 else u * (math.log(u) - 1) / a if u > 0 else math.inf
        ratio, t = abs(u) / y**a, 0.0
        growth, decay = (a, b) if u > 0 else (b, a)
        if growth == 0 and ratio >= 1:
            return math.inf
        for _ in range(100):
            term = math.exp(-decay * t)
            step = (math.log(ratio + term) - growth * t) / (growth + decay * term / (ratio + term))
            if not step > 1e-16 * t:
                break
            t += step
        z = math.log(y) + math.copysign(t, u)
        return u * z - _compute_half_deviance(z, y, constants[0])

    def validate_targets(self, y: Floats) -> None:
        """Raise a ValueError if a target is negative, or zero at ``power=2``.

        Parameters
        ----------
        y : ndarray
            Finite targets.
        """
        if y.min() < 0:
            raise ValueError(f"y must not be negative under a Tweedie loss, got {y.min():g}")
        if self.power == 2 and y.min() == 0:
            raise ValueError("y must be positive under the Gamma loss (power=2); use a power below 2 for exact zeros")


@vector_kernel
def _compute_scaled_expm1(rate: float, t: float, exponential: float) -> float:
    """``(exp(rate * t) - 1) / rate`` without cancellation, given that ``exponential``."""
    x, series = rate * t, 0.0
    for coefficient in _EXPREL_SERIES:
        series = series * x + coefficient
    return t * series if abs(x) < 0.125 else (exponential - 1) * (1 / rate)


@vector_kernel
def _compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    """The workspace receives the increasing and the decreasing term of the derivative."""
    z, residual, sqrt_weights = point.predictions[0], point.residual[0], datafit.sqrt_weights
    increasing, decreasing, t = point.workspace[0], point.workspace[1], point.workspace[2]
    scale, log_y, inverse_sqrt_weights = datafit.target, datafit.auxiliary_values, datafit.inverse_sqrt_weights
    a, b, value = datafit.constants[0], datafit.constants[1], 0.0
    for i in range(len(z)):
        t[i] = z[i] * inverse_sqrt_weights[i] - log_y[i]
    for i in range(len(z)):
        increasing[i], decreasing[i] = a * t[i] if a else 1.0, -b * t[i]
    if a:
        compute_exp_inplace(increasing)
    compute_exp_inplace(decreasing)
    for i in range(len(z)):
        loss = _compute_scaled_expm1(a, t[i], increasing[i]) + _compute_scaled_expm1(b, -t[i], decreasing[i])
        value += sqrt_weights[i] ** 2 * (scale[i] * loss if scale[i] > 0 else increasing[i] * (1 / a))
    for i in range(len(z)):
        increasing[i] *= scale[i] if scale[i] > 0 else 1.0
        decreasing[i] *= scale[i]
    for i in range(len(z)):
        residual[i] = sqrt_weights[i] * (decreasing[i] - increasing[i])
    return value


@vector_kernel
def _compute_hessian(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> float:
    increasing, decreasing, curvature, scale = point.workspace[0], point.workspace[1], out[0], datafit.target
    a, b, mean_scale = datafit.constants[0], datafit.constants[1], datafit.cancellation_scale / len(curvature)
    for i in range(len(curvature)):
        curvature[i] = a * increasing[i] + b * decreasing[i] + damping * (scale[i] + mean_scale)
    return 0.0


@kernel
def _compute_term_gap(term: float, rate: float, change: float) -> float:
    """The Fenchel-Young gap of one exponential, whose derivative of magnitude ``term`` grows by ``change``."""
    if change == 0:
        return 0.0
    if not (term + change > 0 and term > MIN_EXP_VALUE):
        return np.inf
    return ((term + change) * math.log1p(change / term) - change) / rate


@vector_kernel
def _compute_gap(datafit: DatafitParameters, point: LossEvaluation, dual_point: Floats) -> float:
    """The conjugate of a sum is at most the sum of the conjugates, for any split of its argument.

    The change of the derivative is split between the two exponentials in proportion to their curvatures. For a small
    change, the least curvature on the way bounds the result without a logarithm.
    """
    increasing, decreasing, r, theta = point.workspace[0], point.workspace[1], point.residual[0], dual_point[0]
    a, b, total, far_count = datafit.constants[0], datafit.constants[1], 0.0, 0
    sqrt_weights, scale = datafit.sqrt_weights, datafit.inverse_sqrt_weights
    for i in range(len(r)):
        change, curvature = abs(scale[i] * (r[i] - theta[i])), a * increasing[i] + b * decreasing[i]
        is_near = 2 * change < curvature
        total += (sqrt_weights[i] * change) ** 2 / (2 * (curvature - change)) if is_near else 0.0
        far_count += not is_near
    tolerance = compute_dual_tolerance(point.residual) if far_count else 0.0
    for i in range(len(r) if far_count else 0):
        change, curvature = scale[i] * (r[i] - theta[i]), a * increasing[i] + b * decreasing[i]
        if not (2 * abs(change) < curvature or abs(r[i] - theta[i]) <= tolerance):
            fraction = a * increasing[i] / curvature
            if not (curvature + a * change > 0 and curvature - b * change > 0 and decreasing[i] > 0):
                fraction = 1.0 * (change > 0 or decreasing[i] == 0)
            gap = _compute_term_gap(increasing[i], a, fraction * change)
            total += sqrt_weights[i] ** 2 * (gap + _compute_term_gap(decreasing[i], b, (fraction - 1) * change))
    return total if total >= 0 else np.inf


class TweedieDatafit(Datafit):
    """Half the deviance. ``target`` is ``y^a``, ``auxiliary_values`` is ``log(y)``, and ``constants`` is ``(a, b)``."""

    value_kernel, hessian_kernel, gap_kernel = _compute_value, _compute_hessian, _compute_gap
    _has_additive_kernels = True

    def __init__(self, y: Floats, sqrt_weights: Floats, offset: Floats | None, power: float) -> None:
        y = np.where(sqrt_weights > 0, y, 1.0)
        super().__init__(np.where(y > 0, y ** (2 - power), 0.0), sqrt_weights, offset)
        self.auxiliary_values, self.constants = np.log(np.where(y > 0, y, 1.0)), np.array([2 - power, power - 1])
        self.cancellation_scale = float(sqrt_weights**2 @ self.target)
        self.can_have_separation, self._y = not y.all(), y

    def fit_intercepts(self, predictions: Floats) -> Floats:
        """The closed form ``log(sum(y mean^-b) / sum(mean^a))``."""
        (a, b), weights, z = self.constants, self.sqrt_weights**2, predictions[0] * self.inverse_sqrt_weights
        if not z.any():
            return np.log([weights @ self._y / weights.sum()])
        return np.array([logsumexp(-b * z, b=weights * self._y) - logsumexp(a * z, b=weights)])


class TweedieFamily(PoissonFamily):
    function_classes, ratio_name = (Tweedie,), "mean_ratio"

    def __init__(self, power: float) -> None:
        self.loss = Tweedie(power)
        self.power, self.can_have_separation = self.loss.power, self.loss.power < 2

    @classmethod
    def match_function(cls, function: Function, factor: float) -> tuple[base.Family, float] | None:
        return (cls(function.power), factor) if type(function) is Tweedie and factor > 0 else None

    def create_tasks(self, data: base.Targets, is_centered: bool) -> list[base.Task]:
        y = np.where(data.weights > 0, data.y, 1.0)  # A row of zero weight may be invalid.
        self.loss.validate_targets(y)
        return [base.Task(0, 1, base.require_squarable(y))]

    def create_datafit(self, task: base.Task, sqrt_weights: Floats, offset: Floats | None) -> Datafit:
        if self.power == 1:  # `PoissonDatafit` needs one exponential per row instead of two.
            return PoissonDatafit(task.target, sqrt_weights, offset)
        return TweedieDatafit(task.target, sqrt_weights, offset, self.power)

    def _compute_half_deviances(self, y: Floats, z: Floats) -> Floats:
        a, b, t = 2 - self.power, self.power - 1, z - np.log(np.where(y > 0, y, 1.0))
        increasing, decreasing = np.expm1(a * t) / a if a else t, np.expm1(-b * t) / b if b else -t
        return np.where(y > 0, y**a * (increasing + decreasing), 0.0 if y.all() or not a else np.exp(a * t) / a)

    def compute_losses(self, task: base.Task, predictions: Floats) -> Floats:
        return self._compute_half_deviances(task.target, predictions[0])

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        return self._compute_half_deviances(y[:, None], predictions[0].clip(-300.0, 300.0))

    def get_cancellation_magnitudes(self, task: base.Task) -> Array:
        return task.target ** (2 - self.power)

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return self.loss.with_target(task.target), 1.0, 0.0


LOSS = TweedieFamily(1.5)
