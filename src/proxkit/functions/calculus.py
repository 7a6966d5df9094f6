"""Function calculus: scaling, translation, and the base classes for wrapped and shape-dependent functions."""

from __future__ import annotations

import copy
import functools
import math
import operator
from dataclasses import dataclass

from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, LeastSquaresForm, Shape, Traits, set_frozen_fields
from proxkit.functions.subdifferential import SubdifferentialTerm, project_onto_minkowski_sum
from proxkit.linops.operators import Operator


class FunctionWrapper(Function):
    """A function built from ``inner``, to which it delegates its traits, domain and conjugate by default."""

    inner: Function

    @functools.cached_property
    def traits(self) -> Traits:
        return self._derive_traits(self.inner.traits)

    def _derive_traits(self, traits: Traits) -> Traits:
        return traits

    @property
    def domain(self) -> Domain:
        return self.inner.domain

    def check_shape(self, shape: Shape) -> None:
        self.inner.check_shape(shape)

    def specialize_for(self, x: Array) -> Function:
        if not self.traits.is_deferred:
            return self
        wrapper, inner = copy.copy(self), self.inner.specialize_for(self._make_inner_argument(x))
        set_frozen_fields(wrapper, inner=inner, traits=self._derive_traits(inner.traits), _last_validation=(None, None))
        return wrapper

    def _make_inner_argument(self, x: Array) -> Array:
        """An array with the shape, dtype and device of the argument of ``inner``."""
        return x

    def select_entries(self, indices: Array, shape: Shape) -> Function:
        wrapper = super().select_entries(indices, shape)
        set_frozen_fields(wrapper, inner=self.inner.select_entries(indices, shape))
        return wrapper

    def compute_conjugate_value(self, y: Array) -> float:
        return self.inner.compute_conjugate_value(y)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self.inner.project_onto_dual_domain(y)

    def compute_dual_scaling(self, y: Array) -> float:
        return self.inner.compute_dual_scaling(y)


class ForwardingWrapper(FunctionWrapper):
    """A wrapper that by default also has the values, subgradients and constraints of ``inner``."""

    def compute_value(self, x: Array) -> float:
        return self.inner.compute_value(x)

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return self.inner.compute_violation(x, rounding_error)

    def project_onto_domain(self, x: Array) -> Array:
        return self.inner.project_onto_domain(x)

    def compute_subgradient(self, x: Array) -> Array:
        return self.inner.compute_subgradient(x)


@dataclass(frozen=True, eq=False)
class Scaled(ForwardingWrapper):
    """``factor * inner(x)``. At a factor of zero, only the constraints remain."""

    factor: float
    inner: Function

    def _derive_traits(self, traits: Traits) -> Traits:
        if self.factor:
            return traits
        is_zero = not traits.has_restricted_domain
        return traits._replace(
            is_indicator=True, has_prox=traits.has_prox or is_zero, has_conjugate=is_zero, has_gap=False
        )

    @property
    def propagates_nan(self) -> bool:
        return self.factor > 0 and self.inner.propagates_nan

    def scale_by(self, factor: float) -> Function:
        return Scaled(factor * self.factor, self.inner)

    def negate_affine(self) -> Function | None:
        return None if (negation := self.inner.negate_affine()) is None else negation.scale_by(self.factor)

    def convert_to_composition(self, x: Array) -> tuple[Function, Operator | None, Array]:
        outer, A, b = self.inner.convert_to_composition(x)
        return outer.scale_by(self.factor), A, b

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        if (form := self.inner.convert_to_least_squares(x)) is None:
            return None
        linear = None if form.linear_coefficient is None else self.factor * form.linear_coefficient
        weight, constant = self.factor * form.weight, self.factor * form.constant
        return LeastSquaresForm(form.operator, form.target, weight, constant, linear)

    def compute_data_constant(self, x: Array) -> float:
        return self.factor * self.inner.compute_data_constant(x)

    def compute_value(self, x: Array) -> float:
        return self.factor * self.inner.compute_value(x) if self.factor else 0.0

    def compute_subgradient(self, x: Array) -> Array:
        return self.factor * self.inner.compute_subgradient(x) if self.factor else x * 0

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        value, subgradient = self.inner.compute_value_and_subgradient(x) if self.factor else (0.0, x)
        return self.factor * value, self.factor * subgradient

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        if not self.factor:
            return None if self.traits.has_restricted_domain else (x * 0,) * 2
        bounds = self.inner.compute_subdifferential_bounds(x)
        return None if bounds is None else (self.factor * bounds[0], self.factor * bounds[1])

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        if not self.factor:
            return super().project_onto_subdifferential(x, g)
        return self.factor * self.inner.project_onto_subdifferential(x, g / self.factor)

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        if self.traits.has_prox or not self.factor:
            return super().decompose_subdifferential(x)
        scale = functools.partial(operator.mul, self.factor)
        return [term.compose_operator(scale, scale, self.factor) for term in self.inner.decompose_subdifferential(x)]

    def compute_prox(self, v: Array, step: Array) -> Array:
        if self.factor:
            return self.inner.compute_prox(v, self.factor * step)
        min_step = float(arrays.get_namespace(v).finfo(v.dtype).tiny)  # Leaves only the projection onto the domain.
        return self.inner.compute_prox(v, min_step) if self.traits.has_restricted_domain else v

    def get_gradient_lipschitz_constant(self) -> float | None:
        constant = self.inner.get_gradient_lipschitz_constant()
        return None if constant is None else self.factor * constant

    @property
    def has_clustering_prox(self) -> bool:
        return self.inner.has_clustering_prox

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        diagonal = self.inner.compute_hessian_diagonal(x)
        return None if diagonal is None else self.factor * diagonal

    def get_lipschitz_constant(self, x: Array) -> float:
        return self.factor * self.inner.get_lipschitz_constant(x) if self.factor else 0.0

    # The envelope of c f at mu is c times that of f at c mu.

    def build_smooth_approximation(self, mu: float) -> Function:
        if not self.factor:
            return super().build_smooth_approximation(mu)
        return self.inner.build_smooth_approximation(mu * self.factor).scale_by(self.factor)

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        return self.factor * self.inner.compute_smoothing_error(mu * self.factor, x) if self.factor else 0.0

    def compute_conjugate_value(self, y: Array) -> float:
        return self.factor * self.inner.compute_conjugate_value(y / self.factor) if self.factor else 0.0

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self.factor * self.inner.project_onto_dual_domain(y / self.factor) if self.factor else y * 0

    def compute_dual_scaling(self, y: Array) -> float:
        return self.inner.compute_dual_scaling(y / self.factor)


@dataclass(frozen=True, eq=False)
class Shifted(FunctionWrapper):
    """``inner(x - c)``."""

    inner: Function
    c: Array

    def _derive_traits(self, traits: Traits) -> Traits:
        return traits._replace(is_homogeneous=False)

    @functools.cached_property
    def domain(self) -> Domain:
        domain, c_shape = self.inner.domain, tuple(getattr(self.c, "shape", ()))
        shape = domain.shape if domain.size else max(domain.shape or c_shape, c_shape, key=math.prod)
        has_complex_data = domain.has_complex_data or arrays.is_complex(self.c)
        device_array = arrays.find_device_array([domain.device_array, self.c])
        return Domain(domain.size, shape or c_shape or None, has_complex_data, domain.is_real, device_array)

    def check_shape(self, shape: Shape) -> None:
        validation.require_broadcastable("c", self.c, shape)
        self.inner.check_shape(shape)

    def scale_by(self, factor: float) -> Function:
        return Shifted(self.inner.scale_by(factor), self.c)

    def shift_by(self, c: Array) -> Function:
        return Shifted(self.inner, operator.add(*validation.move_to_common_device(self.c, c)))

    def negate_affine(self) -> Function | None:
        return None if (negation := self.inner.negate_affine()) is None else Shifted(negation, self.c)

    def _broadcast_center(self, x: Array) -> Array:
        return arrays.broadcast_like(arrays.cast_like(self.c, x), x)

    def _subtract_center(self, x: Array) -> Array:
        return x - arrays.cast_like(self.c, x)

    def _compute_rounding_error(self, x: Array) -> Array:
        return 2 * arrays.get_epsilon(x) * (abs(x) + abs(arrays.cast_like(self.c, x)))

    def convert_to_composition(self, x: Array) -> tuple[Function, Operator | None, Array]:
        outer, A, b = self.inner.convert_to_composition(x)
        return outer, A, b + (self._broadcast_center(x) if A is None else A.apply_forward(self._broadcast_center(x)))

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        form = self.inner.convert_to_least_squares(x)
        if form is None or form.linear_coefficient is not None:
            return None
        return form._replace(target=form.target + form.operator.apply_forward(self._broadcast_center(x)))

    def compute_data_constant(self, x: Array) -> float:
        return self.inner.compute_data_constant(x)

    def compute_value(self, x: Array) -> float:
        return self.inner.compute_value(self._subtract_center(x))

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return self.inner.compute_violation(self._subtract_center(x), rounding_error + self._compute_rounding_error(x))

    def project_onto_domain(self, x: Array) -> Array:
        centered = self._subtract_center(x)
        projection = self.inner.project_onto_domain(centered)
        return arrays.get_namespace(x).where(projection == centered, x, projection + arrays.cast_like(self.c, x))

    def compute_subgradient(self, x: Array) -> Array:
        return self.inner.compute_subgradient(self._subtract_center(x))

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        return self.inner.compute_value_and_subgradient(self._subtract_center(x))

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        return compute_enlarged_bounds(self.inner, self._subtract_center(x), self._compute_rounding_error(x))

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        return project_onto_minkowski_sum(self.decompose_subdifferential(x), g)

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        return decompose_enlarged_subdifferential(self.inner, self._subtract_center(x), self._compute_rounding_error(x))

    def compute_prox(self, v: Array, step: Array) -> Array:
        centered = self._subtract_center(v)
        result = self.inner.compute_prox(centered, step)
        # Entries that the prox leaves unchanged are copied, to avoid the rounding error of v - c + c.
        return arrays.get_namespace(v).where(result == centered, v, result + arrays.cast_like(self.c, v))

    def get_gradient_lipschitz_constant(self) -> float | None:
        return self.inner.get_gradient_lipschitz_constant()

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        return self.inner.compute_hessian_diagonal(self._subtract_center(x))

    def get_lipschitz_constant(self, x: Array) -> float:
        return self.inner.get_lipschitz_constant(x)

    def build_smooth_approximation(self, mu: float) -> Function:
        return Shifted(self.inner.build_smooth_approximation(mu), self.c)

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        return self.inner.compute_smoothing_error(mu, x)

    def compute_conjugate_value(self, y: Array) -> float:
        return self.inner.compute_conjugate_value(y) + arrays.compute_inner(y, self._broadcast_center(y))


def split_scale_factor(function: Function) -> tuple[float, Function]:
    return (function.factor, function.inner) if isinstance(function, Scaled) else (1.0, function)


class DeferredFunction(Function):
    """A function whose formula depends on the shape of its variable. The last specialization is cached."""

    def build_specialization(self, x: Array) -> Function:
        raise NotImplementedError

    def specialize_for(self, x: Array) -> Function:
        cached_key, function = vars(self).get("_specialization", (None, None))
        if cached_key != (key := (tuple(x.shape), arrays.is_complex(x), arrays.get_array_key(x)[:2])):
            set_frozen_fields(self, _specialization=(key, function := self.build_specialization(x)))
        return function

    def compute_value(self, x: Array) -> float:
        return self.specialize_for(x).compute_value(x)


def compute_enlarged_bounds(f: Function, x: Array, error: Array) -> tuple[Array, Array] | None:
    """Bounds of the subdifferentials over ``x +- error``, so that rounding cannot hide a breakpoint."""
    bounds = f.compute_subdifferential_bounds(x)
    if bounds is None or not f.traits.is_separable or (f.traits.is_smooth and not f.traits.has_restricted_domain):
        return bounds
    left, right = f.compute_subdifferential_bounds(x - error), f.compute_subdifferential_bounds(x + error)
    return None if left is None or right is None else (left[0], right[1])


def decompose_enlarged_subdifferential(f: Function, x: Array, error: Array) -> list[SubdifferentialTerm]:
    """`Function.decompose_subdifferential` for a point that is known only to ``x +- error``."""
    xp, bounds = arrays.get_namespace(x), compute_enlarged_bounds(f, x, error)
    if bounds is not None and not arrays.is_complex(x):
        return [SubdifferentialTerm(lambda g: arrays.clip(g, *bounds))]
    return f.decompose_subdifferential(xp.where(abs(x) <= error, x * 0, x))
