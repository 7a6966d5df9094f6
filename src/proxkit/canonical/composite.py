"""An objective and its decompositions into the standard forms of composite convex optimization."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.backends.base import Backend
from proxkit.catalog.affine import Affine, Slab
from proxkit.catalog.elastic_net import SquaredL2
from proxkit.core.arrays import compute_nonnegative_max, get_namespace, is_complex
from proxkit.core.result import Result
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function, LeastSquaresForm, has_user_callable
from proxkit.functions.decomposition import (
    ComposedTerm,
    decompose_terms,
    merge_terms,
    split_proximable_term,
    sum_functions,
)
from proxkit.functions.elastic_net import ZERO_FUNCTION, ElasticNetFunction
from proxkit.linops.operators import Operator, make_identity


class SmoothProxSplit(NamedTuple):
    """``f(x) + g(x)``, where ``f`` is smooth and ``g`` has an exact prox."""

    smooth_term: Function
    proximable_term: Function


class BlockSplit(NamedTuple):
    """``f(x) + g(x) + sum_i h_i(A_i x - b_i)``, where ``f`` is smooth, and ``g`` and each ``h_i`` have a prox."""

    smooth_term: Function
    proximable_term: Function
    blocks: tuple[ComposedTerm, ...]


class PenalizedLeastSquares(NamedTuple):
    """A sum of squares plus L1, ridge and bound terms."""

    quadratic_terms: tuple[LeastSquaresForm, ...]
    penalty: ElasticNetFunction


class ComposedLoss(NamedTuple):
    """``function(A x - b)``."""

    function: Function
    A: Operator
    b: Array


class FenchelForm(NamedTuple):
    """Smooth losses plus a penalty and a constant, all with known conjugates."""

    losses: tuple[ComposedLoss, ...]
    penalty: Function
    constant: float


@dataclass
class WarmStartCache:
    """What a solver keeps for the next problem with the same loss, such as the next point of a path."""

    hessian_factor: Floats | None = None  # From the semismooth Newton method.
    # Dual variables, step sizes and factorizations. A solver replaces this record and never modifies it.
    solver_state: object = None


@dataclass(frozen=True, eq=False)
class CompositeProblem:
    """An objective with its initial point, as a `Solver` receives it. Each decomposition is computed on first use.

    Parameters
    ----------
    objective : Function
        The function to minimize, already validated against the shape and dtype of ``x0``.
    x0 : array
        The initial point.
    tol : float, default=1e-6
        The relative tolerance of the run.
    max_iter : int or None, default=None
        The caller's iteration limit; None means that of the solver.
    records_iterates : bool, default=False
        Whether a callback or the history reads every state. If not, a solver may skip work between optimality tests.
    warm_start_cache : WarmStartCache, default=an empty cache
        Factorizations shared by consecutive problems with the same loss.
    max_time : float, default=inf
        The caller's time limit in seconds. A solver must not start a factorization that would exceed it.
    offset : float, default=0.0
        The constant terms that were removed from ``objective``. The driver adds them to the values that it reports.
    solve_convex : callable or None, default=None
        Solves a convex subproblem, given its objective, initial point, tolerance, iteration limit and cache.

    Attributes
    ----------
    is_convex : bool
        Whether every term is convex.
    backend : Backend
        The back end of ``x0``. ``backend.is_host`` is true for NumPy arrays, and ``backend.is_asynchronous`` is true
        if reading a scalar synchronizes with a device.
    smooth_prox_split : tuple or None
        ``(f, g)`` for ``f(x) + g(x)``, with ``f`` smooth and an exact prox of ``g``. Each form is None if it does not
        apply.
    block_split : tuple or None
        ``(f, g, blocks)`` for ``f(x) + g(x) + sum_i h_i(A_i x - b_i)``, where each block is ``(h_i, A_i, b_i)``.
    split_off_terms : list of Function
        The terms of the objective that make up ``blocks``.
    block_ranges : dict
        The slice of ``blocks`` that each of those terms became, by the term's index in ``objective.terms``.
    constant_blocks : list
        The blocks that ``block_split`` omits, since their operator is zero.
    least_squares_form : tuple or None
        ``(quadratic_terms, penalty)`` for a sum of squares plus L1, ridge and bound terms.
    quadratic_partition : tuple
        The least-squares forms of the quadratic terms, and the list of the other terms.
    fenchel_form : tuple or None
        The smooth losses and the penalty, if scaling their gradient gives a duality gap in each iteration.
    constraint_indicator : Function or None
        The indicator of the feasible set, if that has an exact projection.
    has_linear_constraint : bool
        Whether a term is an equation or an inequality in several variables.
    data_constant : float
        The part of the objective that depends on the data alone, as in a Poisson likelihood.
    reference_point : array
        A point at the scale of the data.
    reference_value : float
        The objective at ``reference_point``.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import L1, CompositeProblem, LeastSquares
    >>> problem = CompositeProblem(LeastSquares(np.eye(2), [3, -2]) + L1(), np.zeros(2))
    >>> f, g = problem.smooth_prox_split
    >>> g.prox(problem.x0 - f.grad(problem.x0))
    array([ 2., -1.])
    """

    objective: Function
    x0: Array
    tol: float = 1e-6
    max_iter: int | None = None
    records_iterates: bool = False
    warm_start_cache: WarmStartCache = field(default_factory=WarmStartCache)
    max_time: float = math.inf
    offset: float = 0.0
    solve_convex: Callable[[Function, Array, float, int, WarmStartCache], Result] | None = None

    @functools.cached_property
    def is_convex(self) -> bool:
        return all(term.traits.is_convex for term in self.objective.terms)

    @functools.cached_property
    def backend(self) -> Backend:
        return get_backend(self.x0)

    @functools.cached_property
    def data_constant(self) -> float:
        return self.objective.compute_data_constant(self.x0) or -self.offset  # Either can only tighten `tol`.

    @functools.cached_property
    def reference_point(self) -> Array:
        """A point at the scale of the data, whatever ``x0`` is. A user's callable is only known to accept ``x0``."""
        return self.x0 if has_user_callable(self.objective) else self.objective.project_onto_domain(self.x0 * 0)

    @functools.cached_property
    def reference_value(self) -> float:
        return self.objective.compute_value(self.reference_point)

    def get_objective_scale(self, fun: float) -> float:
        """Return the magnitude that ``tol`` is relative to, at the objective value ``fun``."""
        return min(abs(fun), abs(fun - self.data_constant))

    @functools.cached_property
    def smooth_prox_split(self) -> SmoothProxSplit | None:
        """A smooth barrier goes to the proximable term if the prox stays exact, and otherwise to the smooth term."""
        for is_smooth in (_is_smooth_everywhere, lambda term: term.traits.is_smooth):
            smooth_terms, other_terms = partition_terms(self.objective.terms, is_smooth)
            proximable = merge_terms(other_terms)
            if proximable is not None and (is_complex(self.x0) or not proximable.domain.has_complex_data):
                return SmoothProxSplit(sum_functions(smooth_terms), proximable)
        return None

    @functools.cached_property
    def _splitting_terms(self) -> dict[int, Function]:
        """The non-smooth terms in their form for splitting methods, by their index in ``objective.terms``."""
        terms = enumerate(self.objective.terms)
        return {index: term.convert_for_splitting() for index, term in terms if not _is_smooth_everywhere(term)}

    @functools.cached_property
    def _nonsmooth_partition(self) -> tuple[Function, list[Function]]:
        terms = list(self._splitting_terms.values())
        # With an L1 term, exact zeros matter more than the last digits of a linear system, so that is split off.
        has_separable = any(term.traits.is_separable for term in terms)
        affine_terms, terms = partition_terms(terms, lambda term: has_separable and isinstance(term, Affine))
        proximable, other_terms = split_proximable_term(terms, self.x0)
        return proximable or ZERO_FUNCTION, other_terms + affine_terms

    @property
    def split_off_terms(self) -> list[Function]:
        """The non-smooth terms and barriers outside the largest group that shares a prox."""
        return self._nonsmooth_partition[1]

    @functools.cached_property
    def _split_off_blocks(self) -> list[list[ComposedTerm]]:
        return [[block for block in blocks if not _has_zero_operator(block)] for blocks in self._decomposed_terms]

    @functools.cached_property
    def _decomposed_terms(self) -> list[list[ComposedTerm]]:
        return [decompose_terms(term, self.x0) for term in self.split_off_terms]

    @property
    def constant_blocks(self) -> list[ComposedTerm]:
        return list(filter(_has_zero_operator, itertools.chain(*self._decomposed_terms)))

    @functools.cached_property
    def block_ranges(self) -> dict[int, slice]:
        indices = {id(term): index for index, term in self._splitting_terms.items()}
        bounds = itertools.pairwise(itertools.accumulate(map(len, self._split_off_blocks), initial=0))
        return {indices[id(term)]: slice(*pair) for term, pair in zip(self.split_off_terms, bounds, strict=True)}

    @functools.cached_property
    def block_split(self) -> BlockSplit | None:
        proximable, blocks = self._nonsmooth_partition[0], list(itertools.chain(*self._split_off_blocks))
        if not all(block.outer_function.traits.has_prox for block in blocks):
            return None
        smooth = sum_functions([term for term in self.objective.terms if _is_smooth_everywhere(term)])
        return BlockSplit(smooth, proximable, tuple(blocks))

    @functools.cached_property
    def constraint_indicator(self) -> Function | None:
        return merge_terms([term.scale_by(0.0) for term in self.objective.terms if term.traits.has_restricted_domain])

    @functools.cached_property
    def has_linear_constraint(self) -> bool:
        """Whether a term is an equation or an inequality in several variables."""
        indicators = (term for term in self.objective.terms if term.traits.has_restricted_domain)
        compositions = (term.convert_to_composition(self.x0) for term in indicators)
        return any(
            isinstance(f, Affine | Slab) or (A is not None and f.traits.is_separable) for f, A, _ in compositions
        )

    @functools.cached_property
    def quadratic_partition(self) -> tuple[tuple[LeastSquaresForm, ...], list[Function]]:
        forms, other_terms = [], []
        for term in self.objective.terms:
            is_quadratic_loss = term.traits.is_quadratic and not isinstance(term, ElasticNetFunction)
            # Converting x'Qx takes a factorization, and no least-squares engine accepts a linear constraint.
            is_quadratic_loss &= not (term.is_quadratic_form and self.has_linear_constraint)
            if (form := term.convert_to_least_squares(self.x0) if is_quadratic_loss else None) is None:
                other_terms.append(term)
            elif form.weight > 0:
                forms.append(form)
        return tuple(forms), other_terms

    @functools.cached_property
    def least_squares_form(self) -> PenalizedLeastSquares | None:
        forms, other_terms = self.quadratic_partition
        penalty = merge_terms(other_terms)
        return PenalizedLeastSquares(forms, penalty) if isinstance(penalty, ElasticNetFunction) else None

    @functools.cached_property
    def fenchel_form(self) -> FenchelForm | None:
        forms, other_terms = self.quadratic_partition
        if any(form.linear_coefficient is not None for form in forms):
            return None
        if (split := self.smooth_prox_split) is None:
            return None
        smooth_blocks, penalty_terms = [], []
        for term in other_terms:
            if isinstance(term, ElasticNetFunction) or not _contains_term(split.smooth_term.terms, term):
                penalty_terms.append(term)
                continue
            smooth_blocks.append(block := ComposedTerm(*term.convert_to_composition(self.x0)))
            h = block.outer_function
            if not h.traits.has_gap or h.compute_subdifferential_bounds(block.apply_affine_map(self.x0)) is None:
                return None
        if (penalty := merge_terms(penalty_terms)) is None or not penalty.traits.has_gap:
            return None
        losses = [_convert_to_loss(form) for form in forms]
        for h, A, b in smooth_blocks:
            losses.append(ComposedLoss(h, A or make_identity(tuple(self.x0.shape)), b))
        return FenchelForm(tuple(losses), penalty, sum(form.constant for form in forms))


def set_initial_point(problem: CompositeProblem, x0: Array) -> None:
    """Replace ``x0`` before a solve starts. The decompositions depend only on its shape and dtype, and are kept."""
    vars(problem)["x0"] = x0
    for name in ("reference_point", "reference_value"):
        vars(problem).pop(name, None)


def partition_terms(
    terms: Iterable[Function], predicate: Callable[[Function], bool]
) -> tuple[list[Function], list[Function]]:
    """Return the terms that satisfy ``predicate``, and the others."""
    matching: list[Function] = []
    others: list[Function] = []
    for term in terms:
        (matching if predicate(term) else others).append(term)
    return matching, others


def _is_smooth_everywhere(term: Function) -> bool:
    return term.traits.is_smooth and not term.traits.has_restricted_domain


def _has_zero_operator(block: ComposedTerm) -> bool:
    """The norm of a matrix would take a power iteration."""
    if block.A is None or block.A.matrix is None:
        return block.operator_norm == 0
    entries = block.A.matrix.data if sp.issparse(block.A.matrix) else block.A.matrix
    return not (entries.any() if isinstance(entries, np.ndarray) else compute_nonnegative_max(block.A.column_norms))


def _contains_term(terms: Iterable[Function], term: Function) -> bool:
    return any(term is other for other in terms)


def _convert_to_loss(form: LeastSquaresForm) -> ComposedLoss:
    target = get_namespace(form.target).reshape(form.target, form.operator.dimsd)
    return ComposedLoss(SquaredL2(form.weight / 2), form.operator, target)
