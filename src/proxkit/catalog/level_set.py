"""The sublevel set of a function with a prox.

Its projection is the prox at the step where the function equals the level. Its support function is the minimum of
``t (level + f*(y / t))`` over ``t > 0`` (Rockafellar, 1970, Convex Analysis, theorem 13.5).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from proxkit.catalog.base_classes import ConvexSet, Norm
from proxkit.core.arrays import cast_like, cast_to_double, compute_inner, norm
from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.core.validation import EmptyDomainError
from proxkit.functions.base import Domain, Function, Shape, Traits
from proxkit.linops.operators import Operator

_BRACKET_RATIO = 16.0
_MAX_BRACKET_STEPS = 25  # A factor of 1e30 in either direction.


@dataclass(frozen=True, eq=False)
class LevelSet(ConvexSet):
    """The indicator of ``inner(x) <= level``. ``composition`` is the same set as a composed ball, if it is one."""

    inner: Function
    level: float
    composition: Function | None = None

    @functools.cached_property
    def traits(self) -> Traits:  # type: ignore[override]
        inner = self.inner.traits
        return ConvexSet.traits._replace(has_conjugate=inner.has_conjugate, has_gap=inner.has_gap)

    @functools.cached_property
    def domain(self) -> Domain:
        return self.inner.domain

    def check_shape(self, shape: Shape) -> None:
        self.inner.check_shape(shape)

    def convert_to_composition(self, x: Array) -> tuple[Function, Operator | None, Array]:
        return (self, None, 0.0) if self.composition is None else self.composition.convert_to_composition(x)

    def compute_relative_excess(self, x: Array) -> float:
        excess = self.inner.compute_value(x) - self.level
        return excess / max(abs(self.level), excess) if self.level and 0 < excess < math.inf else 0.0

    def project(self, v: Array) -> Array:
        point = cast_to_double(v)
        with np.errstate(all="ignore"):
            excess = math.inf if self.inner.compute_violation(point) else self.inner.compute_value(point) - self.level
            return v if excess <= 0 else cast_like(self._project_exterior_point(point, excess), v)

    def _project_exterior_point(self, v: Array, initial_excess: float) -> Array:
        def compute_excess(step: float) -> float:
            return self.inner.compute_value(self.inner.compute_prox(v, step)) - self.level

        step = (compute_inner(v, v) or 1.0) / (abs(self.level) or 1.0)
        if math.isfinite(initial_excess) and 0 < (slope := norm(self.inner.compute_subgradient(v))) < math.inf:
            step = max(initial_excess / slope / slope, EPS * step)  # Exact if linear, but far too short if exponential.
        x = self.inner.compute_prox(v, _find_first_nonpositive(compute_excess, step))
        value = self.inner.compute_value(x)
        # If the level is the minimum, the prox may reach it only in the limit.
        if value > self.level and value - self.level >= ROUNDING_RTOL * (abs(self.level) + compute_excess(step)):
            raise EmptyDomainError(f"the sublevel set is empty: the minimum is {value:g}, above level={self.level:g}")
        return x

    def _find_dual_scale(self, y: Array) -> float:
        """The least ``t`` that minimizes the distance from ``y`` to ``t`` times the domain of the inner conjugate."""
        if isinstance(self.inner, Norm) and 0 < (dual_norm := self.inner.compute_dual_norm(y)) < math.inf:
            return dual_norm

        def compute_descent_rate(t: float) -> float:
            u = self.inner.project_onto_dual_domain(y / t)
            return compute_inner(y - t * u, u) - 4 * EPS * norm(y) * norm(u)

        return _find_first_nonpositive(compute_descent_rate, norm(y))

    def project_onto_dual_domain(self, y: Array) -> Array:
        if not norm(y):
            return y
        t = self._find_dual_scale(point := cast_to_double(y))
        return cast_like(t * self.inner.project_onto_dual_domain(point / t), y)

    def compute_dual_scaling(self, y: Array) -> float:
        return float(self.inner.compute_dual_scaling(y) > 0)  # The domain is a cone.

    def compute_conjugate_value(self, y: Array) -> float:
        if not norm(y):
            return 0.0
        y = cast_to_double(y)
        min_scale = self._find_dual_scale(y)
        if self.inner.traits.is_homogeneous and self.level >= 0:
            return min_scale * self.level
        y = min_scale * self.inner.project_onto_dual_domain(y / min_scale)

        def compute_upper_bound(t: float) -> float:
            u = self.inner.project_onto_dual_domain(y / t)
            is_in_domain = t == min_scale or norm(y - t * u) <= ROUNDING_RTOL * norm(y)
            bound = t * (self.level + self.inner.compute_conjugate_value(u)) if is_in_domain else math.inf
            return math.inf if math.isnan(bound) else bound

        with np.errstate(all="ignore"):
            return _minimize_on_ray(compute_upper_bound, min_scale)


def _find_first_nonpositive(function: Callable[[float], float], start: float) -> float:
    """The least ``t > 0`` at which a nonincreasing function is at most zero, or an end of the range searched."""
    from scipy.optimize import brentq

    values: dict[float, float] = {}

    def evaluate(t: float) -> float:
        if t not in values:
            values[t] = min(function(t), 1e300)
        return values[t]

    is_positive = evaluate(start) > 0
    for _ in range(_MAX_BRACKET_STEPS):
        previous, start = start, start * _BRACKET_RATIO ** (1 if is_positive else -1)
        if (evaluate(start) > 0) != is_positive:
            brentq(evaluate, previous, start, xtol=1e-300, rtol=4 * EPS, disp=False)
            return min(t for t, value in values.items() if not value > 0)  # Brent's own root may have either sign.
    return start


def _minimize_on_ray(function: Callable[[float], float], start: float) -> float:
    """The minimum of a convex function over ``t >= start``: a geometric grid, then a golden-section search."""
    grid = [start * _BRACKET_RATIO**k for k in range(2 * _MAX_BRACKET_STEPS + 1)]
    values = list(map(function, grid))
    index = int(np.argmin(values))
    low, best, high, min_value = grid[max(index - 1, 0)], grid[index], grid[index] * _BRACKET_RATIO, values[index]
    while high - low > 1e-10 * best:
        trial = best + 0.382 * (high - best if high - best > best - low else low - best)
        if (value := function(trial)) < min_value:
            low, high = (best, high) if trial > best else (low, best)
            best, min_value = trial, value
        else:
            low, high = (low, trial) if trial > best else (trial, high)
    return min_value
