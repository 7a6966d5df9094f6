"""Composition of a convex function with a smooth nonlinear map."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core import validation
from proxkit.core.arrays import divide_or_zero, norm
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function, Traits, require_convex, set_frozen_fields
from proxkit.functions.jacobian import VectorMap, check_jacobian, compute_absolute_product, estimate_jacobian
from proxkit.linops.operators import Operator, convert_to_operator


@dataclass(frozen=True, eq=False)
class NonlinearComposed(Function):
    """``inner(c(x) - b)``. ``jacobian(x)`` has a row per entry of ``c(x)`` and a column per entry of ``x``."""

    inner: Function
    c: Callable[[Floats], Any]
    b: Any = None
    jacobian: Callable[[Floats], Any] | None = None
    output_shape: Any = None
    wraps_user_callable = True

    def __post_init__(self) -> None:
        require_convex(self.inner, "compose with a callable")
        if self.jacobian is not None:
            validation.require_callable("jacobian", self.jacobian)
        set_frozen_fields(self, b=0.0 if self.b is None else validation.validate_parameter("b", self.b))

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        return Traits(
            is_smooth=inner.is_smooth, has_restricted_domain=inner.has_restricted_domain,
            is_indicator=inner.is_indicator, is_convex=False,
        )  # fmt: skip

    def scale_by(self, factor: float) -> Function:
        return replace(self, inner=self.inner.scale_by(factor))

    def call_map(self, x: Array) -> Array:
        """Return ``c(x)`` in its own dtype, and in the shape that ``inner`` receives. It may hold NaN."""
        if not isinstance(x, np.ndarray | np.generic) or x.dtype.kind == "c":
            raise ValueError("compose with a callable c needs a real NumPy variable: stack real and imaginary parts")
        try:
            value = np.atleast_1d(self.c(np.array(x)))  # A copy, since the callable may write to it.
        except OverflowError:  # The math module raises where NumPy returns inf.
            return np.full(np.shape(self.b) or 1, math.nan)
        if value.dtype.kind not in "fiub":
            raise ValueError(f"c must return a real array, got dtype {value.dtype}")
        value = value if self.output_shape is None else value.reshape(self.output_shape)
        if np.shape(self.b) not in ((), value.shape):
            validation.require_broadcastable("b", self.b, value.shape)
        return value

    def evaluate_map(self, x: Array) -> Floats:
        """Return ``c(x) - b``."""
        return np.subtract(self.call_map(x), self.b, dtype=float)

    def _flatten_map(self, shape: tuple[int, ...]) -> VectorMap:
        """Without ``b``, which would absorb the differences of a much smaller ``c(x)``."""
        return lambda x: self.call_map(x.reshape(shape)).ravel()

    def compute_jacobian(self, x: Floats, z: Floats, should_check: bool = False) -> Array:
        """Return an ndarray, a csr_array or an `Operator`, given ``z = c(x) - b``."""
        if self.jacobian is None:
            with np.errstate(all="ignore"):
                return estimate_jacobian(self._flatten_map(x.shape), x.ravel().astype(float))
        J = self.jacobian(x.copy())
        if hasattr(J, "matvec"):
            J = convert_to_operator("jacobian", J)
        else:
            J = sp.csr_array(J, copy=True) if sp.issparse(J) else np.array(J, ndmin=1)
            J = J.reshape(z.size, x.size) if J.shape in (z.shape + x.shape, (z.size * x.size,)) else J
        if J.shape != (z.size, x.size) or (J.is_complex if isinstance(J, Operator) else J.dtype.kind not in "fiub"):
            raise ValueError(f"jacobian must return a real matrix of shape {(z.size, x.size)}, got shape {J.shape}")
        J = J if isinstance(J, Operator) else J.astype(float, copy=False)
        if should_check:
            check_jacobian(self._flatten_map(x.shape), x.ravel(), J)
        return J

    def compute_value(self, x: Array) -> float:
        z = self.evaluate_map(x)
        return self.inner.specialize_for(z).compute_value(z) if np.isfinite(z).all() else math.inf

    def compute_subgradient(self, x: Array) -> Array:
        if not np.isfinite(z := self.evaluate_map(x)).all():
            return x * math.nan
        y, J = self.inner.specialize_for(z).compute_subgradient(z).ravel(), self.compute_jacobian(x, z)
        return (J.rmatvec(y) if isinstance(J, Operator) else y @ J).reshape(x.shape)

    def _measure_rows(self, x: Floats, z: Floats) -> Floats:
        """The magnitude of the summands of each entry of ``c(x)``, to first order."""
        magnitudes = np.maximum(np.abs(x), 1e-3 * np.abs(x).max()).ravel()
        return np.nan_to_num(compute_absolute_product(self.compute_jacobian(x, z), magnitudes)).reshape(z.shape)

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        if not self.traits.has_restricted_domain:
            return 0.0
        if not np.isfinite(z := self.evaluate_map(x)).all():
            return math.inf
        if not (h := self.inner.specialize_for(z)).compute_violation(z):
            return 0.0
        return h.compute_violation(z, EPS**0.8 * (self._measure_rows(x, z) + np.abs(z + self.b)))

    def compute_relative_excess(self, x: Array) -> float:
        if not np.isfinite(z := self.evaluate_map(x)).all():
            return 1.0
        h, row_sizes = self.inner.specialize_for(z), self._measure_rows(x, z)
        nearest = h.project_onto_domain(z)
        bounds = np.maximum(np.abs(nearest), np.abs(self.b))
        scales = np.where(bounds > 1e-10 * row_sizes, bounds, row_sizes)
        if not h.traits.is_separable:
            return divide_or_zero(distance := h.compute_violation(z), max(norm(scales), distance))
        return float(divide_or_zero(excess := np.abs(z - nearest), np.maximum(scales, excess)).max())
