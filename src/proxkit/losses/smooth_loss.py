"""A loss defined by four scalar functions, from which its `Function`, its datafit and its family are derived."""

from __future__ import annotations

import dataclasses
import math
import numbers
from abc import abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from proxkit.catalog.base_classes import SeparableFunction
from proxkit.core import validation
from proxkit.core.arrays import cast_like, clip, get_namespace, move_to_host
from proxkit.core.kernel import specialize_kernel
from proxkit.core.root_finding import find_increasing_roots
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.losses import base
from proxkit.losses.formulas import Formulas, check_formulas
from proxkit.terms.datafit import Datafit, DatafitParameters, LossEvaluation, compute_dual_tolerance

_INTERIOR_FACTOR = 1 - 4 * EPS  # Moves a derivative off the boundary of the conjugate's domain.

# `specialize_kernel` replaces these globals, in the three templates below, by the scalar functions of a loss.
_loss: Any = None
_derivative: Any = None
_curvature: Any = None
_conjugate: Any = None


def _compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    """The workspace receives the unweighted loss and derivative of each row."""
    z, residual, losses, slopes = point.predictions[0], point.residual[0], point.workspace[0], point.workspace[1]
    y, sqrt_weights, scale, value = datafit.target, datafit.sqrt_weights, datafit.inverse_sqrt_weights, 0.0
    for i in range(len(z)):
        losses[i] = _loss(z[i] * scale[i], y[i], datafit.constants)
        slopes[i] = _derivative(z[i] * scale[i], y[i], datafit.constants)
    for i in range(len(z)):
        residual[i] = -sqrt_weights[i] * slopes[i] if scale[i] > 0 else 0.0
        value += sqrt_weights[i] ** 2 * losses[i] if scale[i] > 0 else 0.0
    return value


def _compute_hessian(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> float:
    """Full damping gives twice the curvature of the parabola with the row's value, derivative and infimum."""
    z, losses, slopes, scale = (
        point.predictions[0],
        point.workspace[0],
        point.workspace[1],
        datafit.inverse_sqrt_weights,
    )
    for i in range(len(z)):
        excess = losses[i] - datafit.auxiliary_values[i]
        damped = damping * slopes[i] * (slopes[i] / excess) if excess > 0 else 0.0
        curvature = max(_curvature(z[i] * scale[i], datafit.target[i], datafit.constants), damped)
        out[0, i] = curvature if curvature > 0 and scale[i] > 0 else damping
    return 0.0


def _compute_gap(datafit: DatafitParameters, point: LossEvaluation, dual_point: Floats) -> float:
    """If ``theta`` is outside the conjugate's domain, it shrinks until those rows are within their derivatives."""
    z, r, theta, losses = point.predictions[0], point.residual[0], dual_point[0], point.workspace[0]
    scale, tolerance, total_factor = datafit.inverse_sqrt_weights, compute_dual_tolerance(point.residual), 1.0
    for _ in range(3):
        total, factor = 0.0, 1.0
        for i in range(len(z)):
            if scale[i] > 0 and not abs(theta[i] - r[i]) <= tolerance:
                u = -theta[i] * scale[i]
                gap = losses[i] + _conjugate(u, datafit.target[i], datafit.constants) - u * (z[i] * scale[i])
                if gap < np.inf:
                    total += datafit.sqrt_weights[i] ** 2 * max(gap, 0.0)
                elif r[i] / theta[i] > 0:
                    factor = min(factor, _INTERIOR_FACTOR * min(r[i] / theta[i], 1.0))
                else:
                    return np.inf
        if factor == 1:  # Shrinking theta also increases the penalty's gap.
            return total + (1 / total_factor - 1) * point.value[0]
        total_factor *= factor
        for i in range(len(z)):
            theta[i] *= factor
    return np.inf


class _ScalarFunction(SeparableFunction, base.DatafitFunction):
    """``sum(loss(x, y))``. The scalar functions run on the host."""

    @abstractmethod
    def _get_loss_and_target(self) -> tuple[SmoothLoss, Array]: ...

    def _evaluate(self, name: str, x: Array) -> Array:
        loss, y = self._get_loss_and_target()
        return cast_like(loss.formulas.evaluate(name, move_to_host(x), move_to_host(y)), x)

    def compute_elementwise_values(self, x: Array) -> Array:
        return self._evaluate("compute_loss", x)

    def compute_subgradient(self, x: Array) -> Array:
        return self._evaluate("compute_derivative", x)

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return self._evaluate("compute_curvature", x)

    def compute_elementwise_conjugate(self, y: Array) -> Array:
        xp, values = get_namespace(y), self._evaluate("compute_conjugate", y)
        if not xp.all(xp.isfinite(values)):  # A formula such as u log(u) is NaN on the boundary.
            values = xp.where(xp.isfinite(values), values, self._evaluate("compute_conjugate", y * _INTERIOR_FACTOR))
        return xp.where(xp.isnan(values), math.inf, values)

    def get_dual_bounds(self, y: Array) -> tuple[Array, Array]:
        """The limits of the derivative."""
        xp = get_namespace(y)
        lower, upper = (self.compute_subgradient(xp.full_like(y, limit)) for limit in (-math.inf, math.inf))
        return xp.where(xp.isnan(lower), -math.inf, lower), xp.where(xp.isnan(upper), math.inf, upper)

    def get_gradient_lipschitz_constant(self) -> float | None:
        return self._get_loss_and_target()[0].gradient_lipschitz_constant

    def compute_data_constant(self, x: Array) -> float:
        loss, y = self._get_loss_and_target()
        return float(loss.compute_lower_bounds(np.broadcast_to(move_to_host(y), x.shape)).sum())

    def compute_prox(self, v: Array, step: Array) -> Array:
        def evaluate_optimality(z: Array) -> tuple[Array, Array]:
            return z - v + step * self.compute_subgradient(z), 1 + step * self.compute_hessian_diagonal(z)

        # The gradient step brackets the root, but may overflow, so the bracket grows geometrically toward it.
        xp, gradient_step = get_namespace(v), step * self.compute_subgradient(v)
        width = clip(gradient_step, -1.0, 1.0)
        with np.errstate(all="ignore"):
            while xp.any(
                is_short := (abs(width) < abs(gradient_step)) & (width * evaluate_optimality(v - width)[0] > 0)
            ):
                width = xp.where(is_short, 4 * width, width)
            return find_increasing_roots(evaluate_optimality, xp.minimum(v, v - width), xp.maximum(v, v - width), v)

    def create_datafit(self, composition: base.Composition) -> Datafit:
        (loss, y), b = self._get_loss_and_target(), composition.b
        y, ones = composition.broadcast(y), np.ones(len(b))
        return _ScalarDatafit(loss, y + b, ones) if loss.is_translation_invariant else _ScalarDatafit(loss, y, ones, -b)


class SmoothLoss(_ScalarFunction):
    """The base class of a smooth convex loss ``sum(loss(z, y))`` of predictions ``z`` and targets ``y``.

    A subclass defines the loss by four scalar static methods, which Numba compiles: `compute_loss`,
    `compute_derivative`, `compute_curvature` and `compute_conjugate`. They may call `math`, NumPy's scalar functions
    and any `kernel`. If the subclass is a dataclass, their argument ``constants`` holds its fields in order. Globals
    are frozen at compilation, so keep parameters in fields. Each solve tests the loss against its conjugate at a few
    points, and raises a ValueError if they are inconsistent.

    An instance is a ``loss`` for `SparseGLM`, and so for `fit_path`, `PathCV` and `fit_sites`. It is also a `Function`
    of the predictions at ``y = 0``, so for a loss of ``y - z``, ``loss.compose(A, b)`` is the loss of ``A x`` at the
    targets ``b``. For any other, use ``loss.with_target(y).compose(A)``. The loss may be negative, but must be finite
    and bounded below. ``tol`` is relative to the objective minus that bound, which is the negated conjugate at zero.
    Gross outliers inflate that objective, so lower ``tol`` for them.

    Attributes
    ----------
    link : {"identity", "log", "margin"}, default="identity"
        With "log", ``predict`` exponentiates ``z``. "margin" makes a one-versus-rest classifier, whose ``y`` is -1
        or 1.
    is_translation_invariant : bool, default=False
        Whether the loss depends only on ``y - z``. The targets are then centered, so that a large mean costs no digits.
    gradient_lipschitz_constant : float or None, default=None
        An upper bound on the curvature. Without it, first-order solvers use a line search.

    Examples
    --------
    The expectile loss:

    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> from proxkit import SmoothLoss, SparseGLM
    >>> @dataclass(frozen=True)
    ... class Expectile(SmoothLoss):
    ...     tau: float = 0.5
    ...     is_translation_invariant = True
    ...     @staticmethod
    ...     def compute_loss(z, y, constants):
    ...         return abs(constants[0] - (y < z)) * (z - y) ** 2
    ...     @staticmethod
    ...     def compute_derivative(z, y, constants):
    ...         return 2 * abs(constants[0] - (y < z)) * (z - y)
    ...     @staticmethod
    ...     def compute_curvature(z, y, constants):
    ...         return 2 * abs(constants[0] - (y < z))
    ...     @staticmethod
    ...     def compute_conjugate(u, y, constants):
    ...         return u * y + u**2 / (4 * abs(constants[0] - (u > 0)))
    >>> X, y = np.array([[0.0], [0.0], [1.0], [1.0]]), np.array([0.0, 1.0, 2.0, 3.0])
    >>> SparseGLM(Expectile(0.9), alpha=0).fit(X, y).predict([[0.0], [1.0]]).round(3)
    array([0.9, 2.9])
    """

    link: ClassVar[Literal["identity", "log", "margin"]] = "identity"
    is_translation_invariant: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def compute_loss(z: float, y: float, constants: Floats) -> float:
        """The loss of the prediction ``z`` for the target ``y``."""

    @staticmethod
    @abstractmethod
    def compute_derivative(z: float, y: float, constants: Floats) -> float:
        """The derivative of the loss with respect to ``z``."""

    @staticmethod
    @abstractmethod
    def compute_curvature(z: float, y: float, constants: Floats) -> float:
        """The second derivative with respect to ``z``. Where there is none, either one-sided limit."""

    @staticmethod
    @abstractmethod
    def compute_conjugate(u: float, y: float, constants: Floats) -> float:
        """``sup_z u z - loss(z, y)``. It must be inf or NaN outside its domain, and finite at ``u = 0``."""

    def validate_targets(self, y: Floats) -> None:
        """Raise a ValueError if a target is outside the domain of the loss. By default, all are accepted.

        Parameters
        ----------
        y : ndarray
            Finite targets. On partitioned data, those of one chunk of rows; a message is cut off at ", got".
        """

    def get_constants(self) -> Floats:
        """Return the vector of floats that the scalar functions receive: by default, the fields of a dataclass."""
        fields: dict[str, Any] = dataclasses.asdict(self) if dataclasses.is_dataclass(self) else {}
        for name, value in fields.items():
            if not isinstance(value, numbers.Real | np.bool_) or math.isnan(value):
                raise ValueError(f"{name} of {self!r} must be a number, unless you override get_constants")
        return np.array([*fields.values()], np.float64)

    def with_target(self, y: Any) -> Function:
        """Bind the targets.

        Parameters
        ----------
        y : float or array-like
            The targets, broadcast against the predictions.

        Returns
        -------
        Function
            ``z -> sum(loss(z, y))``.
        """
        y = validation.validate_parameter("y", y, real=True)
        self.validate_targets(np.atleast_1d(move_to_host(y)))
        return _TargetedLoss(self, y)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _get_loss_and_target(self) -> tuple[SmoothLoss, Array]:
        return self, 0.0

    @property
    def formulas(self) -> Formulas:
        return Formulas(type(self), tuple(self.get_constants()))

    def compute_lower_bounds(self, y: Array) -> Floats:
        """The infimum of the loss over ``z`` for each target. Every gap needs it, so it also checks the formulas."""
        check_formulas(self.formulas, np.ravel(y))
        bounds = -self.formulas.evaluate("compute_conjugate", 0.0, y)
        if not np.isfinite(bounds).all():
            raise ValueError(f"{self!r} must be bounded below for each y, but compute_conjugate is not finite at u=0")
        return bounds


@dataclasses.dataclass(frozen=True, eq=False)
class _TargetedLoss(_ScalarFunction):
    loss: SmoothLoss
    y: Array

    def get_elementwise_parameters(self) -> dict[str, Array]:
        return {"y": self.y}

    def _get_loss_and_target(self) -> tuple[SmoothLoss, Array]:
        return self.loss, self.y


class _ScalarDatafit(Datafit):
    min_damping = 1e-9

    def __init__(self, loss: SmoothLoss, y: Floats, sqrt_weights: Floats, offset: Floats | None = None) -> None:
        super().__init__(y, sqrt_weights, offset)
        self._loss_class, self.constants = type(loss), loss.get_constants()
        self.auxiliary_values, self.can_have_separation = loss.compute_lower_bounds(y), loss.link != "identity"
        self.lower_bound = float(sqrt_weights**2 @ self.auxiliary_values)
        self.cancellation_scale = float(sqrt_weights**2 @ np.abs(self.auxiliary_values))
        self.rounding_curvature = loss.gradient_lipschitz_constant or 1.0

    def _get_kernels(self) -> tuple[Any, Any, Any]:
        loss = self._loss_class
        return (
            specialize_kernel(_compute_value, _loss=loss.compute_loss, _derivative=loss.compute_derivative),
            specialize_kernel(_compute_hessian, _curvature=loss.compute_curvature),
            specialize_kernel(_compute_gap, _conjugate=loss.compute_conjugate),
        )


class ScalarFamily(base.SmoothFamily):
    """The family of a `SmoothLoss`. Its validation error is the loss minus its lower bound."""

    def __init__(self, loss: SmoothLoss) -> None:
        validation.validate_choice(f"{type(loss).__name__}.link", loss.link, ("identity", "log", "margin"))
        self.loss, self.link, self.can_have_separation = loss, loss.link, loss.link != "identity"

    @property
    def is_translation_invariant(self) -> bool:
        return self.loss.is_translation_invariant

    def create_tasks(self, data: base.Targets, is_centered: bool) -> list[base.Task]:
        if self.is_classifier:
            return base.create_one_vs_rest_tasks(data)
        y = np.where(data.weights > 0, data.y, data.y[data.weights.argmax()])  # A row of zero weight may be invalid.
        self.loss.validate_targets(y)
        is_shifted = self.loss.is_translation_invariant
        return [base.create_residual_task(data, is_centered) if is_shifted else base.Task(0, 1, y)]

    def create_datafit(self, task: base.Task, sqrt_weights: Floats, offset: Floats | None) -> Datafit:
        return _ScalarDatafit(self.loss, task.target, sqrt_weights, offset)

    def _compute_excess_losses(self, y: Floats, predictions: Floats) -> Floats:
        return self.loss.formulas.evaluate("compute_loss", predictions, y) - self.loss.compute_lower_bounds(y)

    def compute_losses(self, task: base.Task, predictions: Floats) -> Floats:
        return np.maximum(self._compute_excess_losses(task.target, predictions[0]), 0.0)

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        targets = base.encode_signs(y, len(predictions)) if self.is_classifier else y[:, None]
        return self._compute_excess_losses(targets, predictions).mean(axis=0)

    def get_cancellation_magnitudes(self, task: base.Task) -> Array:
        return np.abs(self.loss.compute_lower_bounds(task.target))

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return _TargetedLoss(self.loss, task.target), 1.0, 0.0
