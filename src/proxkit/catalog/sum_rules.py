"""The table of sums that have an exact prox. The first rule that matches a pair of terms merges them.

The conditions under which two proxes compose are those of Yu (2013), On decomposing the proximal map.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from proxkit.catalog.affine import Hyperplane, Slab
from proxkit.catalog.cones import MonotoneCone
from proxkit.catalog.elastic_net import Box
from proxkit.catalog.group_norms import GroupNorm, L2Norm
from proxkit.catalog.quadratic import Linear
from proxkit.catalog.sets import L2Ball, Simplex
from proxkit.catalog.total_variation import TotalVariation1D
from proxkit.core.arrays import cast_like, compute_inner, compute_significant_distance, get_epsilon, get_namespace, norm
from proxkit.core.root_finding import find_decreasing_root
from proxkit.core.types import Array
from proxkit.core.validation import EmptyDomainError
from proxkit.functions.addition import SumBase
from proxkit.functions.base import Function, Traits
from proxkit.functions.calculus import Shifted, split_scale_factor
from proxkit.functions.elastic_net import ElasticNetFunction, ElasticNetSum


class _RidgeSum(SumBase):
    """Any function plus a ridge. Completing the square shifts the argument of the prox and shortens its step."""

    def _derive_traits(self, traits: Traits) -> Traits:
        curvature, _ = self._get_ridge_parameters()
        is_strongly_convex = bool(get_namespace(curvature).all(curvature > 0))
        return traits._replace(has_prox=True, has_conjugate=is_strongly_convex, has_gap=is_strongly_convex)

    def _get_ridge_parameters(self) -> tuple[Array, Array]:
        ridge = self.summands[1]
        center, squared_norm = (ridge.c, ridge.inner) if isinstance(ridge, Shifted) else (0.0, ridge)
        assert isinstance(squared_norm, ElasticNetFunction)
        return squared_norm.l2, center

    def compute_prox(self, v: Array, step: Array) -> Array:
        curvature, center = (cast_like(part, v) for part in self._get_ridge_parameters())
        weight = step * curvature
        return self.summands[0].compute_prox((v + weight * center) / (1 + weight), step / (1 + weight))

    def compute_conjugate_value(self, y: Array) -> float:
        curvature, center = (cast_like(part, y) for part in self._get_ridge_parameters())
        maximizer = self.summands[0].compute_prox(center + y / curvature, 1 / curvature)
        return compute_inner(maximizer, y) - self.compute_value(maximizer)


class _LinearSum(SumBase):
    """Any function plus ``c'x``, which shifts the argument of the prox."""

    def _derive_traits(self, traits: Traits) -> Traits:
        return traits._replace(has_prox=True, has_conjugate=self.summands[0].traits.has_conjugate)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.summands[0].compute_prox(v - step * self.summands[1].compute_subgradient(v), step)

    def compute_conjugate_value(self, y: Array) -> float:
        f = self.summands[0]
        return f.compute_conjugate_value(f.project_onto_dual_domain(y - self.summands[1].compute_subgradient(y)))

    def project_onto_dual_domain(self, y: Array) -> Array:
        c = self.summands[1].compute_subgradient(y)
        return self.summands[0].project_onto_dual_domain(y - c) + c


class _SequentialProxSum(SumBase):
    """A sum whose prox is the composition of the proxes, since the second preserves the first term's subgradients."""

    def _derive_traits(self, traits: Traits) -> Traits:
        has_norm = any(term.traits.has_gap and not term.traits.has_restricted_domain for term in self.summands)
        # Dual scaling also needs zero in the dual set of each term, which a linear term or a maximum lacks.
        has_gap = traits.is_homogeneous and has_norm and all(map(_has_zero_in_dual_set, self.summands))
        return traits._replace(has_prox=True, has_conjugate=traits.is_homogeneous, has_gap=has_gap)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.summands[1].compute_prox(self.summands[0].compute_prox(v, step), step)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return y - self.compute_prox(y, 1.0)

    def compute_dual_scaling(self, y: Array) -> float:
        """Split ``y`` into a point of the dual ball and an excess, and measure the excess in either term's gauge."""
        excess = self.compute_prox(y, 1.0)
        if not (excess_norm := norm(excess)):
            return 1.0
        factor = norm(y) / excess_norm / get_epsilon(y)  # Large enough that no term caps its scaling at 1.
        scale = factor * max(f.compute_dual_scaling(factor * excess) for f in self.summands if f.traits.has_gap)
        return scale / (1 + scale)


class _BoxConstrainedSum(_SequentialProxSum):
    """A separable function on a box. A univariate convex function is minimized on an interval by clipping."""

    def _check_feasibility(self, x: Array) -> Array:
        if self.summands[0].compute_violation(x) > 0:
            raise EmptyDomainError(f"the bounds and the domain of {self.summands[0]!r} have no point in common")
        return x

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self._check_feasibility(super().compute_prox(v, step))

    def project_onto_domain(self, x: Array) -> Array:
        return self._check_feasibility(super().project_onto_domain(x))


class _ShiftedBoxConstrainedSum(_BoxConstrainedSum):
    """A shifted elastic net on a box. Only the conjugate shifts the box, so the prox satisfies the bounds exactly."""

    def _derive_traits(self, traits: Traits) -> Traits:
        return traits._replace(has_prox=True, has_conjugate=True, has_gap=True)

    def _build_equivalent_function(self) -> Function:
        f, box = self.summands
        assert isinstance(f, Shifted) and isinstance(f.inner, ElasticNetFunction)
        assert isinstance(box, ElasticNetFunction)
        return Shifted(ElasticNetSum.from_pair(f.inner, Box(box.lower, box.upper).shift_by(-f.c)), f.c)

    def compute_conjugate_value(self, y: Array) -> float:
        return self._build_equivalent_function().compute_conjugate_value(y)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self._build_equivalent_function().project_onto_dual_domain(y)

    def compute_dual_scaling(self, y: Array) -> float:
        return self._build_equivalent_function().compute_dual_scaling(y)


def _merge_with_box(f: Function, box: ElasticNetFunction) -> list[Function]:
    is_shifted = isinstance(f, Shifted) and isinstance(f.inner, ElasticNetFunction) and box.lower is not None
    return [(_ShiftedBoxConstrainedSum if is_shifted else _BoxConstrainedSum)((f, box))]


class _SlabConstrainedSum(SumBase):
    """Any function on a slab. ``a'x`` decreases in the Lagrange multiplier, so a scalar root search finds it."""

    def compute_prox(self, v: Array, step: Array) -> Array:
        f, slab = self.summands
        assert isinstance(slab, Slab)
        normal = slab.get_normal_vector(v)
        product = compute_inner(normal, x := f.compute_prox(v, step))
        if slab.lower <= product <= slab.upper:
            return x
        target, direction = min(max(product, slab.lower), slab.upper), step * normal

        def compute_residual(multiplier: float) -> float:
            return compute_inner(normal, f.compute_prox(v - multiplier * direction, step)) - target

        estimate = (product - target) / compute_inner(normal, direction)
        multiplier = find_decreasing_root(compute_residual, estimate)
        residual = compute_inner(normal, x := f.compute_prox(v - multiplier * direction, step)) - target
        if residual == 0 or not compute_significant_distance(x, slab.project(x)):
            return x
        # For a large step, a'x jumps over the target between adjacent multipliers, so interpolate their solutions.
        increment = math.copysign(get_epsilon(v) * max(abs(multiplier), abs(estimate)), residual)
        for _ in range(40):
            other_x = f.compute_prox(v - (multiplier + increment) * direction, step)
            if (other_residual := compute_inner(normal, other_x) - target) * residual <= 0:
                return x + residual / (residual - other_residual) * (other_x - x)
            increment *= 4
        raise EmptyDomainError("the linear constraint and the other terms have no point in common")

    def project_onto_domain(self, x: Array) -> Array:
        return x if self.compute_violation(x) == 0 else self.compute_prox(x, 1e-30)


def _is_scaled_instance(f: Function, *classes: type) -> bool:
    return isinstance(split_scale_factor(f)[1], classes)


def _has_zero_in_dual_set(f: Function) -> bool:
    return f.traits.has_gap or f.traits.is_indicator or _is_scaled_instance(f, TotalVariation1D)


def _is_ridge(f: Function, other: Function) -> bool:
    squared_norm = f.inner if isinstance(f, Shifted) else f
    if not isinstance(squared_norm, ElasticNetFunction) or not squared_norm.traits.is_smooth or squared_norm.l2 is None:
        return False
    return isinstance(squared_norm.l2, float) or other.traits.is_separable


def _is_l1_or_box(f: Function) -> bool:
    return isinstance(f, ElasticNetFunction) and f.l2 is None


def _is_uniform_l1_or_box(f: Function) -> bool:
    return _is_l1_or_box(f) and not f.get_elementwise_parameters()


def _is_box(f: Function) -> bool:
    return isinstance(f, ElasticNetFunction) and f.l2 is None and f.l1 is None


def _are_elastic_nets(f: Function, g: Function) -> bool:
    return isinstance(f, ElasticNetFunction) and isinstance(g, ElasticNetFunction)


class SumRule(NamedTuple):
    description: str
    predicate: Callable[[Any, Any], bool]  # Called only if its first argument has an exact prox.
    merge_pair: Callable[[Any, Any], list[Function]]
    needs_convexity: bool = True


SUM_RULES = (
    SumRule(
        "`Simplex` + anything separable, as bounds and a hyperplane",
        lambda f, g: isinstance(f, Simplex) and f.axis is None and g.traits.is_separable and not g.traits.is_quadratic,
        lambda f, g: [Box(0.0, math.inf), Hyperplane(1.0, f.total), g],
    ),
    SumRule(
        "any of `L1`, `Box` and `NonNegative`; or two of `SquaredL2`",
        lambda f, g: _are_elastic_nets(f, g) and f.traits.is_smooth == g.traits.is_smooth,
        lambda f, g: [ElasticNetSum.from_pair(f, g)],
    ),
    SumRule(
        "1-D `TotalVariation` or `MonotoneCone` + `L1` and `Box` with scalar parameters",
        lambda f, g: _is_scaled_instance(f, TotalVariation1D, MonotoneCone) and _is_uniform_l1_or_box(g),
        lambda f, g: [_SequentialProxSum((f, g))],
    ),
    SumRule(
        "`L1` and `NonNegative` + `L21` or disjoint `GroupL2`",
        lambda f, g: _is_l1_or_box(f) and f.traits.is_homogeneous and _is_scaled_instance(g, GroupNorm),
        lambda f, g: [_SequentialProxSum((f, g))],
    ),
    SumRule(
        "any norm or cone + `L2Norm` or `L2Ball`",
        lambda f, g: f.traits.is_homogeneous and _is_scaled_instance(g, L2Norm, L2Ball),
        lambda f, g: [_SequentialProxSum((f, g))],
    ),
    SumRule(
        "anything separable, such as a shifted `L1`, + `Box`",
        lambda f, g: f.traits.is_separable and not isinstance(f, ElasticNetFunction) and _is_box(g),
        _merge_with_box,
    ),
    SumRule("`L1` and `Box` + `SquaredL2`", _are_elastic_nets, lambda f, g: [ElasticNetSum.from_pair(f, g)]),
    SumRule(
        "anything + `SquaredL2`, shifted or not",
        lambda f, g: _is_ridge(g, f),
        lambda f, g: [_RidgeSum((f, g))],
        needs_convexity=False,
    ),
    SumRule(
        "anything + `Linear`",
        lambda f, g: isinstance(g, Linear),
        lambda f, g: [_LinearSum((f, g))],
        needs_convexity=False,
    ),
    SumRule(
        "anything + one `Hyperplane`, `Halfspace` or `Slab`",
        lambda f, g: isinstance(g, Slab) and not isinstance(f, _SlabConstrainedSum),
        lambda f, g: [_SlabConstrainedSum((f, g))],
    ),
)


def apply_sum_rule(terms: Sequence[Function]) -> list[Function] | None:
    """Return ``terms`` with one pair merged by the first rule that matches, or None if no rule does."""
    for rule in SUM_RULES:
        for i, j in itertools.permutations(range(len(terms)), 2):
            is_valid = terms[j].traits.is_convex and (terms[i].traits.is_convex or not rule.needs_convexity)
            if is_valid and terms[i].traits.has_prox and rule.predicate(terms[i], terms[j]):
                return [*rule.merge_pair(terms[i], terms[j]), *(f for k, f in enumerate(terms) if k not in (i, j))]
    return None
