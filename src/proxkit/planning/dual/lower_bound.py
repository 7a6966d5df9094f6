"""A lower bound on the minimum of ``sum_i h_i(A_i x - b_i)``, from approximate dual variables.

By weak duality, ``sum_i y_i'z_i - h_i*(y_i)`` with ``z_i = A_i x - b_i`` is a lower bound if the residual
``sum_i A_i' y_i`` is zero. Scaling alone would lose the largest violation of any entry, so the dual point is first
moved toward the feasible set, by minimizing an `AugmentedLagrangian` with a small penalty parameter. A bound results

- if the residual has fallen to its rounding error, or
- if some blocks can absorb it. Where that leaves the domain of a conjugate, the dual point is scaled toward zero, whose
  dual value is the sum of the infima of the functions. Scaling cannot repair the sign that a one-sided bound on ``x``
  requires, so the minimization aims at a point that satisfies it with a margin.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from proxkit.catalog.custom import Smooth
from proxkit.core import arrays
from proxkit.core.tolerances import EPS, estimate_dot_rounding
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import ComposedTerm
from proxkit.planning.dual.absorbers import Absorber, find_absorbers, has_explicit_conjugate
from proxkit.planning.dual.lagrangian import AugmentedLagrangian, LagrangianPoint
from proxkit.planning.dual.quasi_newton import LagrangianMinimizer

_PROX_RTOL = 64 * EPS  # The error of a prox, relative to its argument.
# The fractions of the requested accuracy that moving the dual point and the margin may cost.
_MOVE_FRACTION, _MARGIN_FRACTION = 0.2, 0.25


class BoundEstimate(NamedTuple):
    """The outcome of some iterations on the dual point."""

    iteration_count: int
    lower_bound: float  # Proven; -inf if the dual point is not feasible yet.
    dual_value: float  # Not a bound, since it ignores the residual.


class DualBound:
    """The analysis of the blocks, which all attempts at a bound share."""

    def __init__(self, blocks: Sequence[ComposedTerm], x: Array) -> None:
        self.lagrangian = AugmentedLagrangian(blocks, x)
        self.minimizer = LagrangianMinimizer(self.lagrangian)
        self._functions = [block.outer_function for block in blocks]

    @functools.cached_property
    def infima(self) -> list[float]:
        images = self.lagrangian.compute_images(self.lagrangian.x0)
        return [_compute_infimum(h, z) for h, z in zip(self._functions, images, strict=True)]

    @functools.cached_property
    def _absorbers(self) -> list[Absorber]:
        return find_absorbers(self.lagrangian.blocks, self.lagrangian.x0)

    def generate_estimates(
        self, x: Array, duals: Sequence[Array | None], accuracy: float, has_margin: bool = True
    ) -> Iterator[BoundEstimate]:
        """Yield the dual value of ``duals`` without a bound, and then estimates at growing intervals."""
        lagrangian, images = self.lagrangian, self.lagrangian.compute_images(x)
        initial_duals = lagrangian.complete_duals(images, duals)
        lagrangian.set_rho(self._select_rho(images, initial_duals, accuracy), damps_gradients=True)
        start = lagrangian.evaluate_point(lagrangian.shift_images(images, initial_duals))
        values = self._compute_dual_values(images, start)
        yield BoundEstimate(0, -math.inf, sum(values))
        xp, tolerances = arrays.get_namespace(x), self._estimate_residual_rounding(start)
        margin = self._build_margin(images, start, accuracy) if has_margin else 0.0
        absorbers, next_check = self._absorbers, 0
        for k, point in enumerate(self.minimizer.generate_points(start, margin)):
            is_last = bool(xp.all(abs(point.residual + margin) <= tolerances))
            if not is_last and k < next_check:
                continue
            next_check, values = k + 3 + k // 5, self._compute_dual_values(images, point) if k else values
            residual = xp.where(abs(point.residual) <= tolerances, xp.zeros_like(point.residual), point.residual)
            if xp.any(residual != 0):
                bounds = [self._bound_after_changes(absorb(residual), images, point, values) for absorb in absorbers]
                if (bound := max(bounds, default=-math.inf)) > -math.inf and k:
                    absorbers = [absorbers[bounds.index(bound)]]
            else:
                bound, is_last = sum(values), True
            bound -= arrays.compute_inner(abs(point.residual - residual), abs(x))
            is_valid = math.isfinite(bound) and self._has_accurate_duals(point)
            yield BoundEstimate(k, bound if is_valid else -math.inf, sum(values))
            if is_last:
                return

    def _select_rho(self, images: list[Array], duals: list[Array], accuracy: float) -> float:
        """Removing the residual ``r`` lowers the dual value by about ``|r|^2 / rho``, and a smaller rho is faster."""
        lagrangian = self.lagrangian
        residual_norm = lagrangian.measure_residual_norm(lagrangian.apply_adjoint(duals))
        dual_norm, image_norm = lagrangian.measure_dual_norm(duals), self._measure_rounded_entries(images, duals)
        # The first limit bounds the rounding error of the dual value, and the second that of the dual variables.
        min_rho = 100 * _PROX_RTOL * dual_norm**2 / accuracy if accuracy else math.inf
        max_rho = dual_norm / image_norm if image_norm else math.inf
        rho = min(max(arrays.divide_or_zero(residual_norm**2, _MOVE_FRACTION * accuracy), min_rho), max_rho)
        return rho if 0 < rho < math.inf else arrays.divide_or_zero(accuracy, image_norm**2) or 1.0

    def _has_accurate_duals(self, point: LagrangianPoint) -> bool:
        """``sigma (v - p)`` is a subgradient only if the rounding error of ``v`` has not replaced it."""
        noise = self.lagrangian.rho * self._measure_rounded_entries(point.arguments, point.duals)
        return noise <= 1e3 * self.lagrangian.measure_dual_norm(point.duals)

    def _measure_rounded_entries(self, arguments: list[Array], duals: list[Array]) -> float:
        """The norm of the entries whose rounding error reaches ``y``. A gradient and an inactive bound have none."""
        rows = zip(self._functions, arguments, duals, self.lagrangian.uses_gradient, strict=True)
        entries = [v * 0 if is_exact else v * (y != 0) if h.traits.is_indicator else v for h, v, y, is_exact in rows]
        return self.lagrangian.measure_image_norm(entries)

    def _estimate_residual_rounding(self, point: LagrangianPoint) -> Array:
        """The rounding error of each entry of ``sum_i A_i' y_i``, by the Cauchy-Schwarz inequality in each block."""
        lagrangian, error = self.lagrangian, 0.0
        rows = zip(lagrangian.blocks, point.duals, lagrangian.row_weights, lagrangian.column_weights, strict=True)
        for (_, A, _), y, row_weights, column_weights in rows:
            rtol = estimate_dot_rounding(math.prod(y.shape), max(A.epsilon if A else EPS, arrays.get_epsilon(y)))
            error = error + rtol * (arrays.compute_inner(y, y / row_weights) * column_weights) ** 0.5
        return error

    def _build_margin(self, images: list[Array], point: LagrangianPoint, accuracy: float) -> Array:
        """Return a small step into the interior of a dual domain that is a product of half-lines, or zero."""
        lagrangian = self.lagrangian
        for (h, A, _), z, y in zip(lagrangian.blocks, images, point.duals, strict=True):
            if A is not None or arrays.is_complex(z) or not (h.traits.is_separable and h.traits.has_gap):
                continue
            upper, lower = (h.project_onto_dual_domain(z * 0 + limit) / 1e200 for limit in (1e200, -1e200))
            scale = 1e-4 * lagrangian.measure_dual_norm(point.duals) / math.prod(z.shape) ** 0.5
            step = arrays.get_namespace(z).round(upper + lower) * scale * lagrangian.diagonal**0.5
            cost = h.compute_conjugate_value(y + step) - h.compute_conjugate_value(y) - arrays.compute_inner(step, z)
            if arrays.norm(step) and math.isfinite(cost):
                return step * (_MARGIN_FRACTION * accuracy / cost if cost > _MARGIN_FRACTION * accuracy else 1.0)
        return 0.0

    def _compute_dual_values(self, images: list[Array], point: LagrangianPoint) -> list[float]:
        """``y'z - h*(y)`` of each block. As ``y`` is a subgradient at ``p``, ``h*(y)`` is ``y'p - h(p)``."""
        values = []
        for h, z, v, p, y in zip(self._functions, images, point.arguments, point.points, point.duals, strict=True):
            error = _PROX_RTOL * (arrays.compute_inner(abs(y), abs(v)) if p is not v else 0.0)
            values.append(h.compute_value(p) + arrays.compute_inner(y, z - p) - error)
        return values

    def _bound_after_changes(
        self, changes: dict[int, Array], images: list[Array], point: LagrangianPoint, values: list[float]
    ) -> float:
        duals = {i: point.duals[i] + change for i, change in changes.items()}
        scaling = min(_compute_feasible_scaling(self._functions[i], y) for i, y in duals.items())
        if not scaling > 0:
            return -math.inf
        others = [i for i in range(len(values)) if i not in duals]
        # The conjugates are convex, so the dual value at t y is at least the mean of those at y and at zero.
        bound = scaling * sum(values[i] for i in others)
        bound += (1 - scaling) * sum(self.infima[i] for i in others) if scaling < 1 else 0.0
        for i, y in duals.items():
            if scaling < 1 and self.infima[i] == -math.inf and not self._functions[i].traits.has_gap:
                return -math.inf
            bound += arrays.compute_inner(scaling * y, images[i])
            bound -= self._functions[i].compute_conjugate_value(scaling * y)
        return bound if math.isfinite(bound) else -math.inf


def _compute_feasible_scaling(h: Function, y: Array) -> float:
    if h.traits.has_gap:
        return h.compute_dual_scaling(y)
    return float(arrays.norm(h.project_onto_dual_domain(y) - y) <= _PROX_RTOL * arrays.norm(y))


def _compute_infimum(h: Function, z: Array) -> float:
    """A lower bound on ``h``: ``-h*(0)`` or the one that the user declared, and otherwise -inf."""
    if h.traits.is_indicator:
        return 0.0
    factor, unscaled = split_scale_factor(h)
    if isinstance(unscaled, Smooth):
        return -math.inf if unscaled.lower_bound is None else factor * unscaled.lower_bound
    if not has_explicit_conjugate(h) or arrays.norm(h.project_onto_dual_domain(z * 0)) > 0:
        return -math.inf
    infimum = -h.compute_conjugate_value(z * 0)
    return infimum if math.isfinite(infimum) else -math.inf
