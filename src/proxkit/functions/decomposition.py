"""Conversion between sums and lists of terms, and decomposition into proximable terms for splitting methods."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proxkit.backends import get_backend
from proxkit.core import arrays
from proxkit.core.types import Array
from proxkit.functions.addition import Sum, merge_by_rules
from proxkit.functions.base import Function
from proxkit.functions.constant import separate_constants
from proxkit.functions.elastic_net import ZERO_FUNCTION
from proxkit.linops.operators import Operator, estimate_max_eigenvalue, square_entries


class ComposedTerm(NamedTuple):
    """``outer_function(A x - b)``, where ``outer_function`` has a prox. ``A=None`` is the identity."""

    outer_function: Function
    A: Operator | None
    b: Array

    def apply_affine_map(self, x: Array) -> Array:
        return (x if self.A is None else self.A.apply_forward(x)) - self.b

    def apply_adjoint(self, u: Array, x: Array) -> Array:
        if self.A is not None:
            return self.A.apply_adjoint(u, x)
        return u if arrays.is_complex(x) else arrays.get_real_part(u)

    @property
    def operator_norm(self) -> float:
        return 1.0 if self.A is None else self.A.norm

    def compute_dual_step_sizes(self, x: Array, step: Array) -> Array:
        """Dual steps ``r`` with ``|sqrt(r) A sqrt(step)| <= 1``: one per row if the outer function is separable."""
        A, max_step = self.A, step if isinstance(step, float) else float(arrays.get_namespace(step).max(step))
        if A is None:
            return 1 / (step if self.outer_function.traits.is_separable else max_step)
        if A.matrix is None or not get_backend(x).is_host:
            return 1 / (max_step * A.norm**2)
        row_steps: Array = 1.0
        if self.outer_function.traits.is_separable:
            row_steps = (square_entries(A.matrix) @ np.ravel(arrays.broadcast_like(step, abs(x)))).reshape(A.dimsd)
            row_steps = arrays.divide_or_zero(1.0, np.where(row_steps > 0, row_steps, row_steps.max()))
        sqrt_step = step**0.5
        return row_steps / estimate_max_eigenvalue(
            lambda u: sqrt_step * A.apply_adjoint(row_steps * A.apply_forward(sqrt_step * u), u), x
        )

    def compute_fenchel_young_gap(self, x: Array, u: Array, point: Array) -> tuple[float, float]:
        """The Fenchel-Young gap at ``x`` of ``u``, a subgradient at ``point``, and the scale of its rounding error."""
        f, z = self.outer_function, self.apply_affine_map(x)
        value, point_value, lipschitz = f.compute_value(z), f.compute_value(point), f.get_lipschitz_constant(z)
        # Outside the domain, the violation is tested separately.
        gap = (value - point_value if value < np.inf else 0.0) - arrays.compute_inner(u, z - point)
        if self.A is not None and self.A.matrix is not None and get_backend(x).is_host:
            product_scale = arrays.compute_inner(abs(x).ravel(), arrays.move_to_host(self.A.column_norms))
        else:
            product_scale = arrays.norm(x) * self.operator_norm
        slope = arrays.norm(u) if lipschitz == np.inf else lipschitz
        return abs(gap), abs(point_value) + slope * (arrays.norm(z + self.b) + product_scale)


def sum_functions(terms: Sequence[Function]) -> Function:
    """The sum of any number of terms. The empty sum is the zero function."""
    return ZERO_FUNCTION if not terms else terms[0] if len(terms) == 1 else Sum(tuple(terms))


def split_constant(f: Function) -> tuple[Function, float]:
    """Return ``f`` without its constant terms, and their sum."""
    terms, constant = separate_constants(f.terms)
    return f if len(terms) == len(f.terms) else sum_functions(terms), constant


def merge_terms(terms: Sequence[Function]) -> Function | None:
    """The sum as one function with an exact prox, or None if no sum rule proves one."""
    return merge_by_rules(terms) if terms else ZERO_FUNCTION


def decompose_terms(f: Function, x: Array) -> list[ComposedTerm]:
    """Write ``f`` as a sum of composed terms, expanding inner sums that have no exact prox."""
    blocks = []
    for term in f.terms:
        outer, A, b = term.convert_to_composition(x)
        if outer.traits.has_prox or len(outer.terms) == 1:
            blocks.append(ComposedTerm(outer, A, b))
        else:
            for summand in outer.terms:
                blocks += decompose_terms(summand.compose(A, b) if A else summand.shift_by(b), x)
    return blocks


def split_proximable_term(terms: list[Function], x: Array) -> tuple[Function | None, list[Function]]:
    """Greedily merge terms into one with an exact prox, and return it with the remaining terms.

    Constraints are merged first, so that they hold exactly.
    """
    proximable_term = None
    merged_terms: list[Function] = []
    other_terms: list[Function] = []
    for term in sorted(terms, key=lambda term: (not term.traits.has_restricted_domain, not term.traits.is_separable)):
        is_usable = arrays.is_complex(x) or not term.domain.has_complex_data
        if is_usable and (merged := merge_terms([*merged_terms, term])) is not None:
            proximable_term = merged
            merged_terms.append(term)
        else:
            other_terms.append(term)
    return proximable_term, other_terms
