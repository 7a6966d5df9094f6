"""Bounded sets: simplices and balls."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.backends.array_api import project_onto_simplices
from proxkit.catalog.base_classes import ConvexSet, cast_parameter, validate_field
from proxkit.core import validation
from proxkit.core.arrays import (
    cast_like,
    cast_to_double,
    clip,
    clip_modulus,
    compute_device_inner,
    compute_nonnegative_max,
    divide_or_zero,
    flatten_array,
    get_namespace,
    is_complex,
    norm,
    select_branch,
    sign,
    sum_entries,
)
from proxkit.core.root_finding import find_decreasing_root
from proxkit.core.types import Array
from proxkit.functions.base import Shape


def project_onto_simplex(v: Array, total: float) -> Array:
    return get_backend(v).project_onto_simplex(v, total)


@dataclass(frozen=True)
class Simplex(ConvexSet):
    """The indicator of ``x >= 0`` and ``sum(x) = total``; with an ``axis``, of each sum along it.

    Prox: exact, in a few passes; with an axis, O(n log n).

    Parameters
    ----------
    total : float, default=1.0
        Nonnegative sum of the entries.
    axis : int, default=None
        The axis along which each slice sums to ``total``. None sums all entries.

    Examples
    --------
    >>> from proxkit import Simplex
    >>> Simplex().prox([1.0, 0.5, -1.0])
    array([0.75, 0.25, 0.  ])
    """

    total: float = 1.0
    axis: int | None = None

    def __post_init__(self) -> None:
        validate_field(self, "total", validation.validate_number)

    def check_shape(self, shape: Shape) -> None:
        validation.validate_axes("axis", self.axis, len(shape))

    def project(self, v: Array) -> Array:
        if self.axis is None:
            return project_onto_simplex(v, self.total)
        return project_onto_simplices(v, self.total, self.axis)

    def compute_conjugate_value(self, y: Array) -> float:
        return self.total * sum_entries(get_namespace(y).max(y, axis=self.axis))


@dataclass(frozen=True)
class CappedSimplex(ConvexSet):
    """The indicator of ``0 <= x <= cap`` and ``sum(x) = total``.

    Prox: root finding on one multiplier, to rounding error, O(n) per step.

    Parameters
    ----------
    total : float, default=1.0
        Nonnegative sum of the entries.
    cap : float, default=1.0
        Positive upper bound on each entry.

    Examples
    --------
    >>> from proxkit import CappedSimplex
    >>> CappedSimplex(total=1.0, cap=0.6).prox([2.0, 1.0, 0.0]).round(3)
    array([0.6, 0.4, 0. ])
    """

    total: float = 1.0
    cap: float = 1.0

    def __post_init__(self) -> None:
        validate_field(self, "total", validation.validate_number)
        vars(self)["cap"] = validation.validate_number("cap", self.cap, positive=True)

    def check_shape(self, shape: Shape) -> None:
        if self.total > self.cap * (size := math.prod(shape)) * (1 + 1e-15):
            raise ValueError(f"total={self.total:g} is more than {size} entries of at most cap={self.cap:g}")

    def _find_pivot_value(self, x: Array) -> Array:
        """The largest entry whose projection may be below the cap."""
        entries = flatten_array(x)
        index = max(entries.shape[0] - 1 - int(self.total / self.cap), 0)
        ordered = np.partition(entries, index) if get_backend(x).is_host else get_namespace(x).sort(entries)
        return ordered[index]

    def project(self, v: Array) -> Array:
        # The threshold lies within one cap of the pivot, so only entries that close enter the root search.
        if get_backend(v).is_asynchronous:
            return cast_like(self._project_by_sorting(cast_to_double(v)), v)
        shifted = v - self._find_pivot_value(v)
        candidates = flatten_array(shifted)[flatten_array(abs(shifted) < self.cap)]
        remainder = self.total - self.cap * int(get_namespace(v).count_nonzero(shifted >= self.cap))

        def compute_excess(threshold: float) -> float:
            return sum_entries(clip(candidates - threshold, 0.0, self.cap)) - remainder

        excess = compute_excess(0.0)
        threshold = find_decreasing_root(compute_excess, math.copysign(self.cap, excess)) if excess else 0.0
        return clip(shifted - threshold, 0.0, self.cap)

    def _project_by_sorting(self, v: Array) -> Array:
        """Integrate the piecewise-linear sum of the projection over its sorted breakpoints, without a host branch."""
        xp, shifted = get_namespace(v), v - self._find_pivot_value(v)
        entries = clip(flatten_array(shifted), -2 * self.cap, 2 * self.cap)  # The threshold is within `cap` of zero.
        order = xp.argsort(breakpoints := -xp.concat([entries, entries - self.cap]))
        slopes = xp.cumulative_sum(2 * xp.astype(order[:-1] < entries.shape[0], v.dtype) - 1)
        widths = xp.diff(breakpoints := xp.take(breakpoints, order))
        deficits = self.total - xp.cumulative_sum(slopes * widths, include_initial=True)[:-1]
        covered = xp.where((slopes > 0) | (deficits <= 0), clip(divide_or_zero(deficits, slopes), 0.0, widths), widths)
        return clip(shifted + (breakpoints[0] + xp.sum(covered)), 0.0, self.cap)

    def compute_conjugate_value(self, y: Array) -> float:
        pivot = self._find_pivot_value(y)
        return self.total * float(pivot) + self.cap * sum_entries(clip(y - pivot, 0.0))


@dataclass(frozen=True)
class _Ball(ConvexSet):
    radius: float = 1.0
    is_real = False

    def __post_init__(self) -> None:
        validate_field(self, "radius", validation.validate_number)


class L1Ball(_Ball):
    """The indicator of ``sum(|x|) <= radius``.

    Prox: exact, in a few passes.

    Parameters
    ----------
    radius : float, default=1.0
        Nonnegative radius.

    Examples
    --------
    >>> from proxkit import L1Ball
    >>> L1Ball().prox([1.0, -0.5])
    array([ 0.75, -0.25])
    """

    def project(self, v: Array) -> Array:
        xp, magnitudes = get_namespace(v), abs(v)
        is_inside = xp.sum(magnitudes) <= self.radius
        if not get_backend(v).is_asynchronous and is_inside:
            return v
        magnitudes = project_onto_simplex(magnitudes, self.radius)
        return select_branch(is_inside, v, magnitudes * sign(v) if is_complex(v) else xp.copysign(magnitudes, v))

    def compute_conjugate_value(self, y: Array) -> float:
        return self.radius * compute_nonnegative_max(abs(y))


class L2Ball(_Ball):
    """The indicator of ``|x|_2 <= radius``. For another center, use ``shift``.

    Prox: exact, O(n).

    Parameters
    ----------
    radius : float, default=1.0
        Nonnegative radius.

    Examples
    --------
    >>> from proxkit import L2Ball
    >>> L2Ball().prox([3.0, 4.0]).round(3)
    array([0.6, 0.8])
    """

    def project(self, v: Array) -> Array:
        if get_backend(v).is_asynchronous:
            return v * clip(divide_or_zero(self.radius, compute_device_inner(v, v) ** 0.5), None, 1.0)
        return v * (self.radius / v_norm) if (v_norm := norm(v)) > self.radius else v

    def compute_conjugate_value(self, y: Array) -> float:
        return self.radius * norm(y)


@dataclass(frozen=True, eq=False)
class LinfBall(ConvexSet):
    """The indicator of ``|x| <= radius`` in each entry, with one radius or one per entry.

    Prox: clipping, exact, O(n).

    Parameters
    ----------
    radius : float or array_like, default=1.0
        Nonnegative radius, or one radius per entry.

    Examples
    --------
    >>> from proxkit import LinfBall
    >>> LinfBall().prox([3.0, -0.5])
    array([ 1. , -0.5])
    """

    radius: Any = 1.0
    traits = ConvexSet.traits._replace(is_separable=True)
    is_real = False

    def __post_init__(self) -> None:
        validate_field(self, "radius", validation.validate_weights)

    def get_elementwise_parameters(self) -> dict[str, Array]:
        return {"radius": self.radius}

    def project(self, v: Array) -> Array:
        return clip_modulus(v, cast_parameter(self, "radius", v))

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        where, radius = get_namespace(x).where, cast_parameter(self, "radius", x)
        return None if is_complex(x) else (where(x <= -radius, -math.inf, x * 0), where(x >= radius, math.inf, x * 0))

    def compute_conjugate_value(self, y: Array) -> float:
        return sum_entries(cast_parameter(self, "radius", y) * abs(y))
