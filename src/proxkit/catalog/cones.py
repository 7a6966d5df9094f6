"""Cones of vectors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from proxkit.backends import get_backend
from proxkit.catalog.base_classes import Cone, validate_field
from proxkit.catalog.product_cones import ExponentialCones
from proxkit.core import validation
from proxkit.core.arrays import cast_like, clip, compute_device_inner, divide_or_zero, get_namespace, move_to_host, norm
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Shape


def _check_vector_shape(shape: Shape, min_size: int) -> None:
    if len(shape) != 1 or shape[0] < min_size:
        raise ValueError(f"expected a vector of at least {min_size} entries, got shape {shape}")


@dataclass(frozen=True)
class SecondOrderCone(Cone):
    """The indicator of ``|x[1:]|_2 <= x[0]``.

    Prox: exact, O(n).

    Examples
    --------
    >>> from proxkit import SecondOrderCone
    >>> SecondOrderCone().prox([1.0, 3.0, 4.0])
    array([3. , 1.8, 2.4])
    """

    def check_shape(self, shape: Shape) -> None:
        _check_vector_shape(shape, 1)

    def project(self, v: Array) -> Array:
        if get_backend(v).is_asynchronous:  # The same three cases, without reading a value on the host.
            xp, t, x_norm = get_namespace(v), v[:1], compute_device_inner(v[1:], v[1:]) ** 0.5
            height = clip((x_norm + t) / 2, 0.0)
            return xp.concat([xp.maximum(t, height), v[1:] * clip(divide_or_zero(height, x_norm), None, 1.0)])
        t, x_norm = float(v[0]), norm(v[1:])
        if x_norm <= abs(t):
            return v if t > 0 else v * 0
        projection = v * ((x_norm + t) / (2 * x_norm))
        projection[0] = (x_norm + t) / 2
        return projection


class RotatedCone(SecondOrderCone):
    """The indicator of ``|x[2:]|_2^2 <= 2 x[0] x[1]`` with ``x[0], x[1] >= 0``.

    Prox: exact, O(n).

    Examples
    --------
    >>> from proxkit import RotatedCone
    >>> RotatedCone()([1.0, 2.0, 1.0]), RotatedCone()([1.0, 2.0, 3.0])
    (0.0, inf)
    """

    def check_shape(self, shape: Shape) -> None:
        _check_vector_shape(shape, 2)

    def project(self, v: Array) -> Array:
        def reflect(x: Array) -> Array:
            return get_namespace(x).concat([(x[:1] + x[1:2]) * 0.5**0.5, (x[:1] - x[1:2]) * 0.5**0.5, x[2:]])

        return reflect(super().project(reflect(v)))


@dataclass(frozen=True)
class MonotoneCone(Cone):
    """The indicator of the nondecreasing vectors, or with ``increasing=False`` of the nonincreasing vectors.

    Prox: isotonic regression, exact, O(n).

    Parameters
    ----------
    increasing : bool, default=True
        Whether the entries are nondecreasing rather than nonincreasing.

    Examples
    --------
    >>> from proxkit import MonotoneCone
    >>> MonotoneCone().prox([1.0, 3.0, 2.0])
    array([1. , 2.5, 2.5])
    """

    increasing: bool = True
    has_clustering_prox = True

    def __post_init__(self) -> None:
        validate_field(self, "increasing", validation.validate_bool)

    def check_shape(self, shape: Shape) -> None:
        _check_vector_shape(shape, 1)

    def project(self, v: Array) -> Array:
        return get_backend(v).project_isotonic(v, self.increasing)


@dataclass(frozen=True)
class ExponentialCone(Cone):
    """The indicator of the closure of ``s exp(r / s) <= t`` with ``s > 0``, for ``x = (r, s, t)``.

    Prox: bisection along the boundary, to rounding error.

    Examples
    --------
    >>> from proxkit import ExponentialCone
    >>> ExponentialCone().prox([0.0, 1.0, 0.0]).round(3)
    array([-0.265,  0.622,  0.406])
    """

    domain = Domain(3, (3,), is_real=True)

    def project(self, v: Array) -> Array:
        return cast_like(ExponentialCones().project(np.asarray(move_to_host(v))), v)
