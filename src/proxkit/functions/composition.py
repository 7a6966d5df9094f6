"""Composition with a linear map: the chain rule."""

from __future__ import annotations

import functools
import math
from dataclasses import InitVar, dataclass
from typing import Any

import numpy as np

from proxkit.backends.device_matrix import DeviceMatrix
from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.functions.base import (
    Domain,
    Function,
    LeastSquaresForm,
    Shape,
    Traits,
    refine_projection,
    set_frozen_fields,
)
from proxkit.functions.calculus import FunctionWrapper, decompose_enlarged_subdifferential
from proxkit.functions.subdifferential import ArrayMap, SubdifferentialTerm
from proxkit.linops.operators import Operator, convert_to_operator, make_columnwise_operator


@dataclass(frozen=True, eq=False)
class Composed(FunctionWrapper):
    """``inner(A x - b)``. ``A`` receives ``x`` flattened, or each of its columns if ``b`` has several."""

    inner: Function
    A: Any
    b: Any = None
    orthogonal: bool = False
    output_shape: InitVar[Any] = None

    def __post_init__(self, output_shape: Any) -> None:
        A, b = validate_affine_map(self.A, self.b)
        inner_domain = self.inner.domain
        if inner_domain.size not in (None, A.shape[0]):
            raise ValueError(f"A must have {inner_domain.size} rows, got {A.shape[0]}")
        if inner_domain.is_real and (A.is_complex or arrays.is_complex(b)):
            raise ValueError(f"A and b must be real, since {self.inner!r} takes real values")
        if len(A.dimsd) == 1 and getattr(b, "ndim", 0) > 1:  # The output of a matrix takes the shape of b.
            A = A.reshape_output(tuple(b.shape))
        if output_shape is not None and (dimsd := _validate_output_shape(output_shape, A.shape[0])) != A.dimsd:
            A = A.reshape_output(dimsd)
        self.inner.check_shape(A.dimsd)
        set_frozen_fields(self, A=A, b=arrays.get_namespace(b).reshape(b, A.dimsd) if getattr(b, "ndim", 0) else b)
        is_tight_frame = validation.validate_bool("orthogonal", self.orthogonal)
        set_frozen_fields(self, _frame_bound=_compute_frame_bound(A) if is_tight_frame else None)

    _frame_bound = 1.0  # With `orthogonal`, A A' is this times the identity.

    def _derive_traits(self, traits: Traits) -> Traits:
        is_exact = self.orthogonal
        return traits._replace(
            is_separable=False,
            is_homogeneous=traits.is_homogeneous and isinstance(self.b, float) and self.b == 0,
            has_prox=is_exact and traits.has_prox,
            has_conjugate=is_exact and traits.has_conjugate,
            has_gap=is_exact and traits.has_gap and self.A.shape[0] == self.A.shape[1],
        )

    @functools.cached_property
    def domain(self) -> Domain:
        domain = self.inner.domain
        has_complex_data = self.A.is_complex or arrays.is_complex(self.b) or domain.has_complex_data
        device_array = arrays.find_device_array([self.A.make_zeros(()), self.b, domain.device_array])
        is_real = domain.is_real or self.A.has_real_domain
        return Domain(self.A.shape[1], self.A.dims, has_complex_data, is_real, device_array)

    def check_shape(self, shape: Shape) -> None:
        """Any shape of the right size is valid, and `validate_input` checks the size."""

    def negate_affine(self) -> Function | None:
        negation = self.inner.negate_affine()
        return None if negation is None else Composed(negation, self.A, self.b, self.orthogonal)

    def _apply_affine_map(self, x: Array) -> Array:
        image = self.A.apply_forward(x)
        return image - arrays.cast_like(self.b, image)

    def _make_inner_argument(self, x: Array) -> Array:
        zeros = arrays.make_zeros(self.A.dimsd, x)
        return zeros + 0j if self.domain.has_complex_data else zeros

    def _compute_rounding_error(self, x: Array, digit_fraction: float = 0.8) -> Array:
        """The error of each entry of ``A x - b``, if ``digit_fraction`` of the digits of ``x`` are correct."""
        if self.A.matrix is None:
            magnitudes = self.A.norm * arrays.compute_nonnegative_max(abs(x))
        else:
            products = DeviceMatrix(abs(self.A.matrix))(abs(arrays.flatten_array(x)))
            magnitudes = arrays.get_namespace(x).reshape(products, self.A.dimsd)
        return arrays.get_epsilon(x) ** digit_fraction * (magnitudes + abs(self._broadcast_offset(x)))

    def _broadcast_offset(self, x: Array) -> Array:
        return self._make_inner_argument(x) + arrays.cast_like(self.b, x)

    def convert_to_composition(self, x: Array) -> tuple[Function, Operator | None, Array]:
        outer, A, b = self.inner.convert_to_composition(self._make_inner_argument(x))
        if A is None:
            return outer, self.A, b + arrays.cast_like(self.b, x)
        return outer, A.compose_with(self.A), b + A.apply_forward(self._broadcast_offset(x))

    def convert_to_least_squares(self, x: Array) -> LeastSquaresForm | None:
        form = self.inner.convert_to_least_squares(self._make_inner_argument(x))
        if form is None or form.linear_coefficient is not None or not form.operator.is_identity:
            return None
        return form._replace(operator=self.A, target=form.target + arrays.cast_like(self.b, x))

    def compute_data_constant(self, x: Array) -> float:
        return self.inner.compute_data_constant(self._make_inner_argument(x))

    def compute_value(self, x: Array) -> float:
        return self.inner.compute_value(self._apply_affine_map(x))

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        if not self.traits.has_restricted_domain or self.inner.compute_violation(z := self._apply_affine_map(x)) == 0:
            return 0.0
        input_error = arrays.norm(arrays.broadcast_like(rounding_error, abs(x)))
        return self.inner.compute_violation(
            z, self._compute_rounding_error(x) + (input_error and self.A.norm * input_error)
        )

    def _map_output(self, x: Array, transform: ArrayMap) -> Array:
        """For a tight frame, the point nearest ``x`` whose output is ``transform(A x - b)``."""
        z = self._apply_affine_map(x)
        correction = transform(z) - z
        if arrays.is_complex(z) and not arrays.is_complex(x):
            raise ValueError("orthogonal=True does not hold for a complex A on a real variable: leave it out")
        return x + self.A.apply_adjoint(correction, x) / self._frame_bound

    def project_onto_domain(self, x: Array) -> Array:
        can_project = self.orthogonal and self.traits.has_restricted_domain
        return self._map_output(x, self.inner.project_onto_domain) if can_project else x

    def compute_subgradient(self, x: Array) -> Array:
        return self.A.apply_adjoint(self.inner.compute_subgradient(self._apply_affine_map(x)), x)

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        value, subgradient = self.inner.compute_value_and_subgradient(self._apply_affine_map(x))
        return value, self.A.apply_adjoint(subgradient, x)

    has_composite_subdifferential = True

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        if self.traits.is_smooth:
            return super().decompose_subdifferential(x)
        # An iterative prox reaches a breakpoint less accurately than a solver satisfies a constraint.
        error = self._compute_rounding_error(x, digit_fraction=0.7)
        terms = decompose_enlarged_subdifferential(self.inner, self._apply_affine_map(x), error)
        adjoint = functools.partial(self.A.apply_adjoint, x=x)
        return [term.compose_operator(adjoint, self.A.apply_forward, self.A.norm) for term in terms]

    def compute_prox(self, v: Array, step: Array) -> Array:
        if not self.orthogonal:
            return super().compute_prox(v, step)
        x = self._map_output(v, lambda z: self.inner.compute_prox(z, step * self._frame_bound))
        return refine_projection(self, v, x, self.project_onto_domain) if self.traits.has_restricted_domain else x

    def get_gradient_lipschitz_constant(self) -> float | None:
        constant = self.inner.get_gradient_lipschitz_constant()
        return None if constant is None else constant * self.A.norm**2

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        column_norms = arrays.get_namespace(x).reshape(arrays.cast_like(self.A.column_norms, x), x.shape)
        return (self.inner.get_gradient_lipschitz_constant() or self._compute_mean_curvature(x)) * column_norms**2

    def _compute_mean_curvature(self, x: Array) -> float:
        """The curvature of a barrier has no bound, and depends on the units of its argument."""
        diagonal = self.inner.compute_hessian_diagonal(self._apply_affine_map(x))
        mean = 0.0 if diagonal is None else arrays.sum_entries(diagonal) / math.prod(diagonal.shape)
        return mean if 0 < mean < math.inf else 1.0

    def get_lipschitz_constant(self, x: Array) -> float:
        return self.A.norm * self.inner.get_lipschitz_constant(self._make_inner_argument(x))

    def build_smooth_approximation(self, mu: float) -> Function:
        return Composed(self.inner.build_smooth_approximation(mu), self.A, self.b, self.orthogonal)

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        return self.inner.compute_smoothing_error(mu, self._make_inner_argument(x))

    def compute_conjugate_value(self, y: Array) -> float:
        u = self.A.apply_forward(y) / self._frame_bound
        offset_term = arrays.compute_inner(u, arrays.broadcast_like(arrays.cast_like(self.b, u), u))
        return self.inner.compute_conjugate_value(self.inner.project_onto_dual_domain(u)) + offset_term

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self.A.apply_adjoint(self.inner.project_onto_dual_domain(self.A.apply_forward(y) / self._frame_bound), y)

    def compute_dual_scaling(self, y: Array) -> float:
        return self.inner.compute_dual_scaling(self.A.apply_forward(y) / self._frame_bound)


def validate_affine_map(A: Any, b: Any) -> tuple[Operator, Array]:
    """Return the operator and the offset of ``A x - b``. If ``b`` has several columns, ``x`` has as many."""
    A = convert_to_operator("A", A, b)
    b = 0.0 if b is None else validation.validate_parameter("b", b, real=False)
    if getattr(b, "ndim", 0) == 2 and b.shape[0] == A.shape[0] and b.shape[1] > 1:
        A = make_columnwise_operator(A, b.shape[1])
    if getattr(b, "ndim", 0) and math.prod(b.shape) != A.shape[0]:
        raise ValueError(f"b must have one entry per row of A ({A.shape[0]}), got shape {tuple(b.shape)}")
    return A, b


def _validate_output_shape(output_shape: Any, size: int) -> Shape:
    try:
        return np.broadcast_to(0, size).reshape(output_shape).shape
    except (TypeError, ValueError):
        raise ValueError(f"output_shape must fit the {size} entries of A x - b, got {output_shape!r}") from None


def _compute_frame_bound(A: Operator) -> float:
    probe = arrays.sample_normal_like(A.make_zeros(A.shape[:1]), 0)
    image = A.matvec(A.rmatvec(probe))
    frame_bound = arrays.compute_inner(arrays.broadcast_like(probe, image), image) / arrays.compute_inner(probe, probe)
    if not arrays.norm(image - frame_bound * probe) < 1e-5 * frame_bound * arrays.norm(probe):
        raise ValueError("orthogonal=True needs A A' to be a multiple of the identity, and this A fails that test")
    return frame_bound
