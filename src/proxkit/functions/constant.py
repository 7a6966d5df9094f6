"""The constant function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from proxkit.core import validation
from proxkit.core.types import Array
from proxkit.functions.base import Function, Traits, set_frozen_fields


@dataclass(frozen=True)
class Constant(Function):
    """The number ``value``, as in ``f + 3.0``. It does not change the method that `minimize` selects.

    Prox: the identity.

    Parameters
    ----------
    value : float
        A finite number.

    Examples
    --------
    >>> from proxkit import L1
    >>> (L1() - 3.0)([1.0, -4.0])
    2.0
    """

    value: float
    traits = Traits(is_smooth=True, is_quadratic=True, is_separable=True, has_prox=True, has_conjugate=True)

    def __post_init__(self) -> None:
        set_frozen_fields(self, value=validation.validate_number("a constant value", self.value, min_value=-math.inf))

    def scale_by(self, factor: float) -> Function:
        return Constant(factor * self.value)

    def shift_by(self, c: Array) -> Function:
        return self

    def negate_affine(self) -> Function:
        return Constant(-self.value)

    def compute_data_constant(self, x: Array) -> float:
        return self.value

    def compute_value(self, x: Array) -> float:
        return self.value

    def compute_subgradient(self, x: Array) -> Array:
        return x * 0

    def compute_prox(self, v: Array, step: Array) -> Array:
        return v

    def get_gradient_lipschitz_constant(self) -> float:
        return 0.0

    def compute_hessian_diagonal(self, x: Array) -> Array:
        return abs(x) * 0

    def get_lipschitz_constant(self, x: Array) -> float:
        return 0.0

    def compute_conjugate_value(self, y: Array) -> float:
        return -self.value

    def project_onto_dual_domain(self, y: Array) -> Array:
        return y * 0


def separate_constants(terms: Sequence[Function]) -> tuple[list[Function], float]:
    """Return the terms that are not constants, and the sum of those that are."""
    variable_terms = [term for term in terms if not isinstance(term, Constant)]
    return variable_terms, math.fsum(term.value for term in terms if isinstance(term, Constant))
