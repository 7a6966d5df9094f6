"""Base classes of the function families: sets, cones, norms and separable functions."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from proxkit.backends import get_backend
from proxkit.core import validation
from proxkit.core.arrays import (
    broadcast_like,
    cast_like,
    clip,
    compute_nonnegative_max,
    compute_significant_distance,
    divide_or_zero,
    get_epsilon,
    get_namespace,
    norm,
    sum_entries,
)
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, Traits, infer_domain, refine_projection, set_frozen_fields


class CatalogFunction(Function):
    """A function whose domain follows from its elementwise parameters. ``is_real`` rejects complex variables."""

    is_real: ClassVar[bool] = True

    @functools.cached_property
    def domain(self) -> Domain:
        return infer_domain(self, self.is_real)


class ConvexSet(CatalogFunction):
    """An indicator function, defined by its projection and its support function. Bounded by default."""

    traits = Traits(has_restricted_domain=True, is_indicator=True, has_prox=True, has_conjugate=True, has_gap=True)

    @abstractmethod
    def project(self, v: Array) -> Array: ...

    def compute_value(self, x: Array) -> float:
        return 0.0

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return compute_significant_distance(x, self.project(x), rounding_error)

    def project_onto_domain(self, x: Array) -> Array:
        return self.compute_prox(x, 1.0)

    def compute_subgradient(self, x: Array) -> Array:
        return x * 0

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.project(v)

    def scale_by(self, factor: float) -> Function:
        return self


class UnboundedSet(ConvexSet):
    """An unbounded set. Projecting a distant point suffers cancellation, so the projection is then repeated."""

    traits = ConvexSet.traits._replace(has_gap=False)

    def compute_prox(self, v: Array, step: Array) -> Array:
        x = self.project(v)
        if get_backend(v).is_asynchronous:  # A test for cancellation would synchronize the device.
            return self.project(x)
        return refine_projection(self, v, x, self.project) if norm(v) * get_epsilon(v) ** 0.3 > norm(x) else x


class Cone(UnboundedSet):
    """A convex cone. Its conjugate is the indicator of the polar cone."""

    traits = UnboundedSet.traits._replace(is_homogeneous=True)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return y - self.project(y)


class BoundedSupportFunction(CatalogFunction):
    """The support function of a bounded set, such as a norm. Its conjugate is that set's indicator."""

    traits = Traits(is_homogeneous=True, has_prox=True, has_conjugate=True)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return y - self.compute_prox(y, 1.0)


class Norm(BoundedSupportFunction):
    """Base class for a norm, seminorm or other nonnegative, positively homogeneous penalty.

    It derives the conjugate, subgradients and the duality gap from the value, the prox and the dual norm.

    Attributes
    ----------
    is_real : bool
        Class attribute, False by default. Set it to True if the hooks do not accept complex arrays.

    Notes
    -----
    A subclass defines three hooks, which must not modify their arguments:

    - ``compute_value(x)``: the norm, as a float.
    - ``compute_prox(v, step)``: the exact prox.
    - ``compute_dual_norm(y)``: ``sup {y'x : f(x) <= 1}``, as a float.

    It may also define ``compute_subgradient(x)``, which is otherwise estimated from the prox.

    Examples
    --------
    >>> from proxkit import Norm, clip, compute_nonnegative_max, get_namespace, sum_entries
    >>> class AsymmetricL1(Norm):
    ...     is_real = True
    ...     def compute_value(self, x):
    ...         return sum_entries(get_namespace(x).maximum(x, -2 * x))
    ...     def compute_prox(self, v, step):
    ...         return v - clip(v, -2 * step, step)
    ...     def compute_dual_norm(self, y):
    ...         return compute_nonnegative_max(get_namespace(y).maximum(y, -y / 2))
    >>> AsymmetricL1().prox([3.0, -3.0])
    array([ 2., -1.])
    """

    traits = Traits(is_homogeneous=True, has_prox=True, has_conjugate=True, has_gap=True)
    is_real = False

    @abstractmethod
    def compute_dual_norm(self, y: Array) -> float:
        """The dual norm, which is infinite if ``y`` has a component that the norm does not penalize."""

    def compute_dual_scaling(self, y: Array) -> float:
        return 1 / max(self.compute_dual_norm(y), 1.0)


class ScalarWeightMixin:
    """For a dataclass with one scalar ``weight``."""

    weight: float

    def __post_init__(self) -> None:
        vars(self)["weight"] = validation.validate_number("weight", self.weight)


def divide_by_weight(value: float, weight: float) -> float:
    return value / weight if weight else math.inf if value else 0.0


class SeparableFunction(CatalogFunction):
    """Base class for ``sum(phi(x))``, where ``phi`` is a convex function of one real number, such as a loss.

    It derives the value, the conjugate and the duality gap from elementwise formulas.

    Attributes
    ----------
    traits : Traits
        Class attribute. The default declares a smooth, separable function with a prox, a conjugate and a gap. Override
        it if ``phi`` is not differentiable.
    subgradient_range : tuple of float
        Class attribute: the range of the derivative, which is the domain of the conjugate. Unbounded by default.
    gradient_lipschitz_constant : float or None
        Class attribute: an upper bound on the second derivative. None, the default, means unknown.

    Notes
    -----
    A subclass defines four elementwise hooks, which must not modify their arguments:

    - ``compute_elementwise_values(x)``: ``phi`` at each entry.
    - ``compute_subgradient(x)``: the derivative, or a subgradient, at each entry.
    - ``compute_prox(v, step)``: the exact prox. ``step`` is a float or an array.
    - ``compute_elementwise_conjugate(y)``: the conjugate of ``phi``, for entries in ``subgradient_range``.

    If the range depends on parameters, override ``get_dual_bounds(y)`` instead of ``subgradient_range``.

    Examples
    --------
    >>> from proxkit import SeparableFunction
    >>> class HalfSquare(SeparableFunction):
    ...     gradient_lipschitz_constant = 1.0
    ...     def compute_elementwise_values(self, x):
    ...         return x**2 / 2
    ...     def compute_subgradient(self, x):
    ...         return x
    ...     def compute_prox(self, v, step):
    ...         return v / (1 + step)
    ...     def compute_elementwise_conjugate(self, y):
    ...         return y**2 / 2
    >>> HalfSquare()([3.0, 4.0])
    12.5
    >>> HalfSquare().conjugate()([2.0])
    2.0
    """

    traits = Traits(is_smooth=True, is_separable=True, has_prox=True, has_conjugate=True, has_gap=True)
    subgradient_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    gradient_lipschitz_constant: ClassVar[float | None] = None

    @abstractmethod
    def compute_elementwise_values(self, x: Array) -> Array: ...

    @abstractmethod
    def compute_elementwise_conjugate(self, y: Array) -> Array: ...

    def get_dual_bounds(self, y: Array) -> tuple[Array, Array]:
        return self.subgradient_range

    def compute_value(self, x: Array) -> float:
        with np.errstate(all="ignore"):
            value = sum_entries(self.compute_elementwise_values(x))
        return math.inf if math.isnan(value) else value

    def get_gradient_lipschitz_constant(self) -> float | None:
        return self.gradient_lipschitz_constant

    def get_lipschitz_constant(self, x: Array) -> float:
        low, high = (broadcast_like(limit, x) for limit in self.get_dual_bounds(x))
        return norm(get_namespace(x).maximum(-low, high))

    def compute_conjugate_value(self, y: Array) -> float:
        with np.errstate(all="ignore"):
            return sum_entries(self.compute_elementwise_conjugate(self.project_onto_dual_domain(y)))

    def project_onto_dual_domain(self, y: Array) -> Array:
        return clip(y, *self.get_dual_bounds(y))

    def compute_dual_scaling(self, y: Array) -> float:
        clipped = self.project_onto_dual_domain(y)
        return 1 - compute_nonnegative_max(get_namespace(y).where(clipped == y, y * 0, 1 - divide_or_zero(clipped, y)))


class PositiveDomainFunction(SeparableFunction):
    """A separable function that is finite for positive entries, and possibly at zero, where its slope may diverge."""

    traits = SeparableFunction.traits._replace(has_restricted_domain=True)

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return compute_nonnegative_max(-x - rounding_error)

    def project_onto_domain(self, x: Array) -> Array:
        """A point in the interior of the domain, where the gradient is finite too."""
        return get_namespace(x).where(x > 0, x, broadcast_like(compute_nonnegative_max(x) or 1.0, x))


def cast_parameter(function: Function, name: str, x: Array) -> Array:
    """The array parameter ``name``, in the precision and on the device of ``x``."""
    return cast_like(getattr(function, name), x)


def validate_field(function: Function, name: str, validate: Callable[[str, Any], Any]) -> None:
    """Replace a dataclass field by its validated value."""
    set_frozen_fields(function, **{name: validate(name, getattr(function, name))})
