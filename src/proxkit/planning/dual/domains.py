"""Searches over the domains of the terms: for a point in all of them, a proof that none exists, or a common ray.

Each minimizes the sum of the squared distances of ``A_i x - b_i`` from sets, which is an `AugmentedLagrangian` of their
indicators with zero dual variables. If the minimum is positive, its dual variables are a Farkas certificate.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxkit.catalog.quadratic import Quadratic
from proxkit.catalog.sets import LinfBall
from proxkit.core import arrays
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.functions.base import Function, Traits
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import ComposedTerm
from proxkit.functions.elastic_net import ZERO_FUNCTION, ElasticNetFunction
from proxkit.planning.dual.lagrangian import AugmentedLagrangian, LagrangianPoint, uses_gradient
from proxkit.planning.dual.lower_bound import DualBound
from proxkit.planning.dual.quasi_newton import LagrangianMinimizer

# At this distance and step, a prox leaves the directions of linear growth unchanged and removes all others.
_FAR_DISTANCE, _FAR_STEP = 1e60, 1e25
_NEGLIGIBLE_STEP = 1e-80  # The prox is then the projection onto the closure of the domain.
_MIN_INFEASIBILITY = 1e-8  # A smaller relative distance between the sets could be the error of a projection.
_MIN_RELATIVE_SLOPE = 1e-7


@dataclass(frozen=True, eq=False)
class _ProxLimit(Function):
    """The indicator of the set whose projection is ``prox(scale * v, step) / scale``."""

    inner: Function
    scale: float
    step: float

    @property
    def traits(self) -> Traits:
        is_separable = self.inner.traits.is_separable
        return Traits(is_separable=is_separable, has_restricted_domain=True, is_indicator=True, has_prox=True)

    def compute_value(self, x: Array) -> float:
        return 0.0

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.inner.compute_prox(self.scale * v, self.step) / self.scale


def build_tracking_minimizer(blocks: Sequence[ComposedTerm], x: Array) -> LagrangianMinimizer:
    """Append a block whose argument is the variable itself."""
    return LagrangianMinimizer(AugmentedLagrangian([*blocks, ComposedTerm(ZERO_FUNCTION, None, 0.0)], x))


def _generate_nearer_points(minimizer: LagrangianMinimizer, x: Array, max_iter: int) -> Iterator[LagrangianPoint]:
    start = minimizer.lagrangian.evaluate_point(minimizer.lagrangian.compute_images(x))
    return itertools.islice(minimizer.generate_points(start), max_iter + 1)


def _build_domain_indicator(h: Function) -> Function:
    if isinstance(h, ElasticNetFunction) or h.traits.is_indicator:
        return h.scale_by(0.0)
    return _ProxLimit(h, 1.0, _NEGLIGIBLE_STEP)


class FeasibilityTest:
    def __init__(self, blocks: Sequence[ComposedTerm], x: Array) -> None:
        restricted = [block for block in blocks if block.outer_function.traits.has_restricted_domain]
        self._blocks = [ComposedTerm(_build_domain_indicator(h), A, b) for h, A, b in restricted]
        self._minimizer = build_tracking_minimizer(self._blocks, x)

    def decide_feasibility(self, x: Array, max_iter: int) -> bool | None:
        """Return whether the domains intersect, or None if ``max_iter`` iterations from ``x`` prove neither."""
        lagrangian, ratio_limit = self._minimizer.lagrangian, 1e-2
        offset_norm = lagrangian.measure_image_norm(lagrangian.compute_images(x * 0))
        for point in _generate_nearer_points(self._minimizer, x, max_iter):
            distance = lagrangian.measure_dual_norm(point.duals)
            scale = offset_norm + lagrangian.measure_image_norm(point.arguments)
            if distance <= ROUNDING_RTOL * scale:
                return True
            ratio = lagrangian.measure_residual_norm(point.residual) / distance
            if ratio <= ratio_limit and distance > _MIN_INFEASIBILITY * scale:
                if self._is_farkas_certificate(point, distance**2, max_iter):
                    return False
                ratio_limit = ratio / 100
        return None

    def _is_farkas_certificate(self, point: LagrangianPoint, value: float, max_iter: int) -> bool:
        """The sum of the indicators is zero at a feasible point, so a positive lower bound proves that none exists."""
        x = point.arguments[-1]
        for estimate in DualBound(self._blocks, x).generate_estimates(x, point.duals[:-1], value):
            if estimate.lower_bound > 0.1 * value:
                return True
            if not estimate.dual_value > 0.1 * value or estimate.iteration_count >= max_iter:
                break
        return False


class RecessionTest:
    """Searches for a direction along which the objective decreases at a linear rate."""

    def __init__(self, blocks: Sequence[ComposedTerm], x: Array) -> None:
        self._blocks = blocks
        self._minimizer = build_tracking_minimizer([_build_recession_cone(block) for block in blocks], x)

    def has_descent_ray(self, direction: Array, max_iter: int) -> bool:
        """Move ``direction`` into the recession cone of each term, up to rounding, and test the slope along it."""
        lagrangian = self._minimizer.lagrangian
        initial_norm = arrays.compute_inner(direction, lagrangian.diagonal * direction) ** 0.5
        for point in _generate_nearer_points(self._minimizer, direction, max_iter):
            direction = point.arguments[-1]
            if not arrays.compute_inner(direction, lagrangian.diagonal * direction) ** 0.5 > 0.1 * initial_norm:
                break
            if lagrangian.measure_dual_norm(point.duals) <= ROUNDING_RTOL * initial_norm:
                return self._is_descent_direction(point)
        return False

    def _is_descent_direction(self, point: LagrangianPoint) -> bool:
        """Evaluate each term far along the direction. A logarithmic decrease does not count, since it has no ray."""
        total = magnitude = 0.0
        direction = point.arguments[-1]
        for block, v in zip(self._blocks, point.arguments, strict=False):
            h, far_point = block.outer_function, _FAR_DISTANCE * v
            if not uses_gradient(block):
                value = h.compute_value(h.compute_prox(far_point, _FAR_STEP))
            elif h.traits.is_homogeneous or isinstance(split_scale_factor(h)[1], Quadratic):
                # The direction is in the null space of the Hessian.
                far_point = _FAR_DISTANCE * block._replace(b=0.0).apply_affine_map(direction)
                gradient = h.compute_subgradient(far_point * 0)
                value = arrays.compute_inner(gradient, far_point)
                magnitude += arrays.compute_inner(abs(gradient), abs(far_point))
            else:
                value = h.compute_value(far_point)
            total, magnitude = total + value, magnitude + abs(value)
        return total < -_MIN_RELATIVE_SLOPE * magnitude - _FAR_DISTANCE**0.5


def _build_recession_cone(block: ComposedTerm) -> ComposedTerm:
    """The indicator of the directions along which ``block`` grows at most linearly."""
    h, A, _ = block
    if not uses_gradient(block):
        return ComposedTerm(_ProxLimit(h, _FAR_DISTANCE, _FAR_STEP), A, 0.0)
    if isinstance(quadratic := split_scale_factor(h)[1], Quadratic):
        return ComposedTerm(LinfBall(0.0), quadratic.Q if A is None else quadratic.Q.compose_with(A), 0.0)
    return ComposedTerm(ZERO_FUNCTION, A, 0.0)
