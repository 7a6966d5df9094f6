"""Sums of functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from proxkit.core.arrays import find_device_array
from proxkit.core.types import Array
from proxkit.core.validation import EmptyDomainError
from proxkit.functions.base import Domain, Function, Shape, Traits, is_nonlinear_map
from proxkit.functions.constant import Constant, separate_constants
from proxkit.functions.registry import load_prox_algorithms
from proxkit.functions.subdifferential import SubdifferentialTerm

type _Transform = Callable[[Function], Function]


@dataclass(frozen=True, eq=False, repr=False)
class SumBase(Function):
    """The operations of a sum that apply term by term. A subclass supplies the prox."""

    summands: tuple[Function, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.summands))

    @functools.cached_property
    def traits(self) -> Traits:
        return self._derive_traits(combine_traits(self.summands))

    def _derive_traits(self, traits: Traits) -> Traits:
        return traits._replace(has_prox=True)

    @functools.cached_property
    def domain(self) -> Domain:
        domains = sorted((term.domain for term in self.summands), key=lambda domain: domain.size is None)
        sizes = {domain.size for domain in domains} - {None}
        if len(sizes) > 1:
            raise ValueError(f"the terms of a sum share one variable, but their A or other data need the sizes {sizes}")
        size = domains[0].size
        shapes = [domain.shape for domain in domains if domain.shape and size in (None, math.prod(domain.shape))]
        return Domain(
            size,
            max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=None),
            any(domain.has_complex_data for domain in domains),
            any(domain.is_real for domain in domains),
            find_device_array(domain.device_array for domain in domains),
        )

    @property
    def has_clustering_prox(self) -> bool:
        return all(term.has_clustering_prox for term in self.summands)

    def check_shape(self, shape: Shape) -> None:
        for term in self.summands:
            term.check_shape(shape)

    def select_entries(self, indices: Array, shape: Shape) -> Function:
        return type(self)(tuple(term.select_entries(indices, shape) for term in self.summands))

    def compute_data_constant(self, x: Array) -> float:
        return sum(term.compute_data_constant(x) for term in self.summands)

    def compute_value(self, x: Array) -> float:
        return sum(term.compute_value(x) for term in self.summands)

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return max(term.compute_violation(x, rounding_error) for term in self.summands)

    def project_onto_domain(self, x: Array) -> Array:
        return functools.reduce(lambda point, term: term.project_onto_domain(point), self.summands, x)

    def compute_subgradient(self, x: Array) -> Array:
        return sum(term.compute_subgradient(x) for term in self.summands)

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        values, subgradients = zip(*(term.compute_value_and_subgradient(x) for term in self.summands), strict=True)
        return sum(values), sum(subgradients)

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        if self.traits.is_smooth and not self.traits.has_restricted_domain:
            return super().compute_subdifferential_bounds(x)
        boxes = [box for term in self.summands if (box := term.compute_subdifferential_bounds(x)) is not None]
        is_box = len(boxes) == len(self.summands)
        return (sum(lower for lower, _ in boxes), sum(upper for _, upper in boxes)) if is_box else None

    def get_gradient_lipschitz_constant(self) -> float | None:
        bounds = [bound for term in self.summands if (bound := term.get_gradient_lipschitz_constant()) is not None]
        return sum(bounds) if len(bounds) == len(self.summands) else None

    def compute_hessian_diagonal(self, x: Array) -> Array | None:
        diagonals = [diagonal for term in self.summands if (diagonal := term.compute_hessian_diagonal(x)) is not None]
        return sum(diagonals) if len(diagonals) == len(self.summands) else None

    def get_lipschitz_constant(self, x: Array) -> float:
        return sum(term.get_lipschitz_constant(x) for term in self.summands)


class Sum(SumBase):
    """The result of ``+``. Its prox and conjugate are those of `merged_function`."""

    def __init__(self, summands: tuple[Function, ...]) -> None:
        super().__init__(summands)
        if self.domain.shape is not None and self.domain.size is None:
            self.check_shape(self.domain.shape)

    @property
    def terms(self) -> tuple[Function, ...]:
        return self.summands

    @functools.cached_property
    def merged_function(self) -> Function | None:
        """The sum with an exact prox, or None. Infeasible constraints give None too: a prox or a solve reports them."""
        try:
            return merge_by_rules(self.terms)
        except EmptyDomainError:
            return None

    def _derive_traits(self, traits: Traits) -> Traits:
        if traits.is_deferred or (merged := self.merged_function) is None:
            return traits
        if not traits.is_convex:
            return traits._replace(has_prox=True)
        return traits._replace(has_prox=True, has_conjugate=merged.traits.has_conjugate, has_gap=merged.traits.has_gap)

    @property
    def _proximable_sum(self) -> Function:
        assert self.merged_function is not None
        return self.merged_function

    @functools.cached_property
    def _has_deferred_term(self) -> bool:
        """The traits of the sum would run the sum rules."""
        return any(term.traits.is_deferred for term in self.terms)

    def specialize_for(self, x: Array) -> Function:
        if not self._has_deferred_term:
            return self
        return Sum(tuple(part for term in self.terms for part in term.specialize_for(x).terms))

    def scale_by(self, factor: float) -> Function:
        return Sum(tuple(term.scale_by(factor) for term in self.terms))

    def negate_affine(self) -> Function | None:
        negations = tuple(negation for term in self.terms if (negation := term.negate_affine()) is not None)
        return Sum(negations) if len(negations) == len(self.terms) else None

    def shift_by(self, c: Array) -> Function:
        return self._transform_terms(lambda f: f.shift_by(c), lambda f: Function.shift_by(f, c))

    def compose(
        self, A: Any, b: Any = None, orthogonal: Any = False, output_shape: Any = None, *, jacobian: Any = None
    ) -> Function:
        def compose_whole(f: Function) -> Function:
            return Function.compose(f, A, b, orthogonal, output_shape, jacobian=jacobian)

        if is_nonlinear_map(A):  # A constraint must be a term of its own, since it becomes a penalty.
            terms, constant = separate_constants(self.terms)
            return Sum(tuple(map(compose_whole, terms))) + constant if terms else self
        return self._transform_terms(None if orthogonal else compose_whole, compose_whole)

    def _transform_terms(self, transform_term: _Transform | None, transform_whole: _Transform) -> Function:
        """Change the variable term by term, unless no sum rule would match them afterwards. Constants stay outside."""
        terms, constant = separate_constants(self.terms)
        if transform_term and (len(terms) == 1 or any(term.traits.is_smooth for term in terms)):
            return Sum(tuple(map(transform_term, terms))) + constant
        return transform_whole(terms[0] if len(terms) == 1 else Sum(tuple(terms))) + constant if terms else self

    def compute_value(self, x: Array) -> float:
        terms, constant = separate_constants(self.terms)  # The order of additions is that of `minimize`.
        return sum(term.compute_value(x) for term in terms) + constant

    has_composite_subdifferential = True

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        if self.merged_function is not None:
            return self.merged_function.decompose_subdifferential(x)
        return [part for term in self.terms for part in term.decompose_subdifferential(x)]

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self._proximable_sum.compute_prox(v, step)

    def build_smooth_approximation(self, mu: float) -> Function:
        if self.merged_function is not None:
            return self.merged_function.build_smooth_approximation(mu)
        return Sum(tuple(term if term.traits.is_smooth else term.build_smooth_approximation(mu) for term in self.terms))

    def compute_smoothing_error(self, mu: float, x: Array) -> float:
        if self.merged_function is not None:
            return self.merged_function.compute_smoothing_error(mu, x)
        return sum(term.compute_smoothing_error(mu, x) for term in self.terms if not term.traits.is_smooth)

    def compute_conjugate_value(self, y: Array) -> float:
        return self._proximable_sum.compute_conjugate_value(y)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self._proximable_sum.project_onto_dual_domain(y)

    def compute_dual_scaling(self, y: Array) -> float:
        return self._proximable_sum.compute_dual_scaling(y)


class _OffsetSum(SumBase):
    """A function with an exact prox, plus a constant."""

    def _derive_traits(self, traits: Traits) -> Traits:
        return self.summands[0].traits._replace(is_homogeneous=False, is_indicator=False)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self.summands[0].compute_prox(v, step)

    def decompose_subdifferential(self, x: Array) -> list[SubdifferentialTerm]:
        return self.summands[0].decompose_subdifferential(x)

    def compute_conjugate_value(self, y: Array) -> float:
        return sum(term.compute_conjugate_value(y) for term in self.summands)

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self.summands[0].project_onto_dual_domain(y)

    def compute_dual_scaling(self, y: Array) -> float:
        return self.summands[0].compute_dual_scaling(y)


def combine_traits(terms: Sequence[Function]) -> Traits:
    """The traits of a sum that follow from those of its terms, without any sum rule."""
    traits = [term.traits for term in terms]
    return Traits(*map(all, zip(*traits, strict=True)))._replace(
        has_restricted_domain=any(t.has_restricted_domain for t in traits),
        is_deferred=any(t.is_deferred for t in traits),
        has_prox=False,
        has_conjugate=False,
        has_gap=False,
    )


def merge_by_rules(terms: Sequence[Function]) -> Function | None:
    """Merge one or more terms into a function with an exact prox, or return None if the sum rules cannot."""
    if not all(term.traits.has_prox for term in terms):
        return None
    if len(terms) == 1:
        return terms[0]
    variable_terms, constant = separate_constants(terms)
    if len(variable_terms) < len(terms):
        merged = merge_by_rules(variable_terms or [Constant(0.0)])
        return None if merged is None else _OffsetSum((merged, Constant(constant)))
    domains = [term.domain for term in terms]
    if any(domain.has_complex_data for domain in domains) and any(domain.is_real for domain in domains):
        return None  # The merged prox would return complex values for a real variable.
    merged_terms = load_prox_algorithms().apply_sum_rule(terms)
    return None if merged_terms is None else merge_by_rules(merged_terms)
