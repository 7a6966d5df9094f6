"""The box-constrained elastic net: one formula for any sum of L1, ridge and bounds, including the zero function."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import (
    broadcast_like,
    cast_like,
    clip,
    clip_modulus,
    compute_inner,
    compute_maximum,
    compute_nonnegative_max,
    divide_or_zero,
    freeze_array,
    get_epsilon,
    get_namespace,
    get_real_part,
    is_complex,
    make_zeros,
    norm,
    sign,
    sum_entries,
)
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, LeastSquaresForm, Traits, infer_domain
from proxkit.linops.operators import make_identity


class ElasticNetFunction(Function):
    """``sum(l1 |x| + l2 |x|^2 / 2)`` on ``lower <= x <= upper``. An absent term is None."""

    l1: Array = None
    l2: Array = None
    lower: Array = None
    upper: Array = None

    @functools.cached_property
    def traits(self) -> Traits:
        is_smooth, has_bounds = self.l1 is None and self.lower is None, self.lower is not None
        bounds = (self.lower, self.upper) if has_bounds else ()
        is_cone = all(get_namespace(bound).all((bound == 0) | (abs(bound) == math.inf)) for bound in bounds)
        return Traits(
            is_separable=True,
            has_prox=True,
            has_conjugate=True,
            has_gap=True,
            is_smooth=is_smooth,
            is_quadratic=is_smooth,
            is_homogeneous=is_cone and self.l2 is None,
            has_restricted_domain=has_bounds,
            is_indicator=self.l1 is None and self.l2 is None,
        )

    def get_elementwise_parameters(self) -> dict[str, Array]:
        parameters = {"weight": self.l1, "the ridge weight": self.l2, "lower": self.lower, "upper": self.upper}
        return {name: value for name, value in parameters.items() if hasattr(value, "shape")}

    @functools.cached_property
    def domain(self) -> Domain:
        return infer_domain(self, is_real=self.lower is not None)

    @functools.cached_property
    def _scalar_parameters(self) -> list[Array] | None:
        """The parameters, if they need no cast."""
        parameters = [self.l1, self.l2, self.lower, self.upper]
        return parameters if all(value is None or isinstance(value, float) for value in parameters) else None

    def _cast_parameters(self, x: Array) -> list[Array]:
        return self._scalar_parameters or [
            None if value is None else cast_like(value, x) for value in (self.l1, self.l2, self.lower, self.upper)
        ]

    def compute_value(self, x: Array) -> float:
        l1, l2, _, _ = self._cast_parameters(x)
        return (0.0 if l1 is None else sum_entries(l1 * abs(x))) + (0.0 if l2 is None else compute_inner(x, l2 * x) / 2)

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        if self.lower is None:
            return 0.0
        return compute_nonnegative_max(abs(x - self.project_onto_domain(x)) - rounding_error)

    def project_onto_domain(self, x: Array) -> Array:
        return clip(x, *self._cast_parameters(x)[2:])

    def compute_subgradient(self, x: Array) -> Array:
        l1, l2, _, _ = self._cast_parameters(x)
        return (0.0 if l2 is None else l2) * x + (0.0 if l1 is None else l1 * sign(x))

    def compute_prox(self, v: Array, step: Array) -> Array:
        l1, l2, lower, upper = self._cast_parameters(v)
        if l1 is not None:
            v = _soft_threshold(v, step * l1)
        if l2 is not None:
            v = v * (1 / (1 + step * l2))
        return clip(v, lower, upper)

    def get_gradient_lipschitz_constant(self) -> float | None:
        is_ridge = self.traits.is_smooth and self.l2 is not None
        return compute_nonnegative_max(get_namespace(self.l2).asarray(self.l2)) if is_ridge else None

    @property
    def has_clustering_prox(self) -> bool:
        return self.traits.is_homogeneous

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return broadcast_like(0.0 if self.l2 is None else cast_like(self.l2, x), abs(x))

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        if not (self.traits.is_smooth and isinstance(self.l2, float)):
            return None
        return LeastSquaresForm(make_identity(tuple(x.shape)), make_zeros(x.shape, x), self.l2)

    def broadcast_parameters(self, x: Array) -> tuple[Array, ...]:
        """Return ``(l1, l2, lower, upper)`` with the shape of ``x``, and neutral values for absent terms."""
        zeros = make_zeros(x.shape, get_real_part(x))
        pairs = zip(self._cast_parameters(x), (0.0, 0.0, -math.inf, math.inf), strict=True)
        return tuple(zeros + (default if value is None else value) for value, default in pairs)

    def compute_conjugate_value(self, y: Array) -> float:
        xp, (l1, l2, lower, upper) = get_namespace(y), self.broadcast_parameters(y)
        y = abs(y) if is_complex(y) else y
        excess = _soft_threshold(y, l1)
        active_bound = xp.where(excess > 0, upper, xp.where(excess < 0, lower, excess))
        maximizer = clip(xp.where(l2 > 0, divide_or_zero(excess, l2), active_bound), lower, upper)
        # An entry is infinite only if rounding put y outside the domain of the conjugate.
        maximizer = xp.where(xp.isfinite(maximizer), maximizer, clip(y * 0, lower, upper))
        return compute_inner(maximizer, y) - self.compute_value(maximizer)

    def project_onto_dual_domain(self, y: Array) -> Array:
        xp, (l1, l2, lower, upper) = get_namespace(y), self.broadcast_parameters(y)
        is_unbounded = (l2 == 0) & (True if is_complex(y) else xp.where(y > 0, upper == math.inf, lower == -math.inf))
        return xp.where(is_unbounded, clip_modulus(y, l1), y)

    def get_lipschitz_constant(self, x: Array) -> float:
        return norm(self.broadcast_parameters(x)[0]) if self.l2 is None and self.lower is None else math.inf

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        if is_complex(x) or self.traits.is_smooth:
            return super().compute_subdifferential_bounds(x)
        infinity = broadcast_like(math.inf, x)
        return self.project_onto_subdifferential(x, -infinity), self.project_onto_subdifferential(x, infinity)

    def compute_dual_scaling(self, y: Array) -> float:
        xp, (l1, l2, lower, upper) = get_namespace(y), self.broadcast_parameters(y)
        y = abs(y) if is_complex(y) else y
        is_infeasible = (l2 == 0) & (abs(y) > l1) & xp.where(y > 0, upper == math.inf, lower == -math.inf)
        return float(xp.min(xp.where(is_infeasible, divide_or_zero(l1, abs(y)) * (1 - 4 * get_epsilon(y)), 1.0)))

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        xp, (l1, l2, lower, upper) = get_namespace(x), self.broadcast_parameters(x)
        nearest = l2 * x + xp.where(x == 0, clip_modulus(g, l1), l1 * sign(x))
        if is_complex(x):
            return nearest * (1 - 4 * get_epsilon(x))  # Stays inside the dual ball despite rounding.
        return xp.where(((x >= upper) & (g > nearest)) | ((x <= lower) & (g < nearest)), g, nearest)

    def scale_by(self, factor: float) -> Function:
        l1, l2 = (None if value is None else factor * value for value in (self.l1, self.l2))
        return ElasticNetSum(l1, l2, self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class ElasticNetSum(ElasticNetFunction):
    """An `ElasticNetFunction` with explicit parameters."""

    l1: Array = None
    l2: Array = None
    lower: Array = None
    upper: Array = None

    def __post_init__(self) -> None:
        fields = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        vars(self).update({name: freeze_array(value.copy()) for name, value in fields.items() if value.flags.writeable})

    @staticmethod
    def from_pair(f: ElasticNetFunction, g: ElasticNetFunction) -> ElasticNetSum:
        lower = _combine_parameters(f.lower, g.lower, compute_maximum)
        upper = _combine_parameters(f.upper, g.upper, lambda a, b: -compute_maximum(-a, -b))
        excess = _combine_parameters(lower, upper, operator.sub)
        if excess is not None and get_namespace(excess).any(excess > 0):
            raise validation.EmptyDomainError("the bounds have no point in common: some lower exceeds its upper")
        l1, l2 = _combine_parameters(f.l1, g.l1, operator.add), _combine_parameters(f.l2, g.l2, operator.add)
        return ElasticNetSum(l1, l2, lower, upper)


ZERO_FUNCTION = ElasticNetSum()


def _combine_parameters(a: Array, b: Array, combine: Callable[[Array, Array], Array]) -> Array:
    return b if a is None else a if b is None else combine(*validation.move_to_common_device(a, b))


def _soft_threshold(v: Array, threshold: Array) -> Array:
    if is_complex(v):
        return sign(v) * clip(abs(v) - threshold, 0.0)
    clipped = clip(v, -threshold, threshold)
    # A second large array would cost more in page faults than the arithmetic does.
    return np.subtract(v, clipped, out=clipped) if type(clipped) is np.ndarray and clipped.ndim else v - clipped
