"""The constraint ``f <= level``, and its reduction to sets that solvers handle directly."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from proxkit.catalog.affine import Halfspace
from proxkit.catalog.base_classes import ConvexSet, Norm
from proxkit.catalog.derived import SeparableSum
from proxkit.catalog.elastic_net import Box
from proxkit.catalog.group_norms import CubedL2, L2Norm
from proxkit.catalog.iterative_prox import IterativeProxFunction
from proxkit.catalog.level_set import LevelSet
from proxkit.catalog.maxima import LinfNorm, SumLargest
from proxkit.catalog.quadratic import Linear
from proxkit.catalog.sets import L1Ball, L2Ball, LinfBall
from proxkit.catalog.spectral import Spectral
from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.functions.base import Domain, Function, Shape, Traits, require_convex, set_frozen_fields
from proxkit.functions.calculus import DeferredFunction, Scaled, Shifted
from proxkit.functions.composition import Composed
from proxkit.functions.decomposition import ComposedTerm, decompose_terms, split_constant, sum_functions
from proxkit.functions.elastic_net import ZERO_FUNCTION, ElasticNetFunction
from proxkit.linops.algebra import Stack
from proxkit.linops.operators import convert_to_operator, make_identity


@dataclass(frozen=True, eq=False)
class Sublevel(DeferredFunction):
    """The indicator of ``inner(x) <= level``, which is also written ``inner <= level``.

    Prox: that of an equal ball, box or halfspace, or root finding on the step of the prox of ``inner``; iterative
    behind a matrix, and for a sum without an exact prox.

    Parameters
    ----------
    inner : Function
        The constrained function.
    level : float
        Its upper bound. An empty set raises a ValueError, or gives `minimize` the status "infeasible".

    Examples
    --------
    >>> from proxkit import L1, Huber
    >>> (L1() <= 1).prox([1.0, -0.5])
    array([ 0.75, -0.25])
    >>> (Huber() <= 1.5).prox([5.0]).round(6)
    array([2.])
    """

    inner: Function
    level: float

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Function):
            raise ValueError(f"inner must be a proxkit function, got {self.inner!r}")
        require_convex(self.inner, "a sublevel set")
        set_frozen_fields(self, level=validation.validate_number("level", self.level, min_value=-math.inf))
        if self.level < 0 and _is_nonnegative(self.inner.terms[0]) and len(self.inner.terms) == 1:
            raise validation.EmptyDomainError(f"level must be >= 0 for a norm, got {self.level:g}: the set is empty")

    @functools.cached_property
    def traits(self) -> Traits:
        inner = self.inner.traits
        has_prox = inner.has_prox and (inner.is_separable or not inner.is_quadratic)
        return ConvexSet.traits._replace(has_prox=has_prox, has_conjugate=False, has_gap=False, is_deferred=True)

    @property
    def domain(self) -> Domain:
        return self.inner.domain

    def check_shape(self, shape: Shape) -> None:
        self.inner.check_shape(shape)

    def scale_by(self, factor: float) -> Function:
        return self

    def build_specialization(self, x: Array) -> Function:
        return _build_sublevel_set(self.inner.specialize_for(x), self.level, x)


def _is_nonnegative(f: Function) -> bool:
    if isinstance(f, Scaled | Shifted | Composed | Spectral):
        return _is_nonnegative(f.inner.terms[0]) and len(f.inner.terms) == 1
    return isinstance(f, Norm | ElasticNetFunction) or f.traits.is_indicator


def _build_sublevel_set(function: Function, level: float, x: Array) -> Function:
    f, constant = split_constant(sum_functions(function.terms))
    level -= constant
    if f.traits.is_indicator and level >= 0:
        return f
    if isinstance(f, Scaled) and f.factor:
        return _build_sublevel_set(f.inner, level / f.factor, x)
    if isinstance(f, Shifted):
        return _build_sublevel_set(f.inner, level, x).shift_by(f.c)
    if isinstance(f, Composed):
        return _build_composed_set(ComposedTerm(f.inner, f.A, arrays.cast_like(f.b, x)), level, x, f.orthogonal)
    if (equal_set := _match_catalog_set(f, level, x)) is not None:
        return equal_set
    if f.traits.is_quadratic and not f.traits.is_separable and (ellipsoid := _convert_to_ellipsoid(f, level, x)):
        return ellipsoid
    if f.traits.has_prox:
        return LevelSet(f, level, _convert_to_weighted_ball(f, level, x))
    constraints = [term for term in f.terms if term.traits.is_indicator]
    blocks = decompose_terms(sum_functions([term for term in f.terms if not term.traits.is_indicator]), x)
    return sum_functions([*_build_lifted_set(blocks, level, x).terms, *constraints])


def _build_composed_set(block: ComposedTerm, level: float, x: Array, orthogonal: bool = False) -> Function:
    outer_set = _build_sublevel_set(block.outer_function, level, block.apply_affine_map(x))
    return outer_set.compose(block.A, block.b, orthogonal)


def _match_catalog_set(f: Function, level: float, x: Array) -> Function | None:
    """A ball, box or halfspace that equals the set."""
    if isinstance(f, SumLargest) and f.k == 1:
        return Box(None, level)
    if isinstance(f, Linear) and not arrays.is_complex(x) and arrays.norm(normal := f.compute_subgradient(x)):
        return Halfspace(normal, level)
    if level < 0:
        return None
    if isinstance(f, L2Norm | LinfNorm):
        return (L2Ball if isinstance(f, L2Norm) else LinfBall)(level / f.weight) if f.weight else ZERO_FUNCTION
    if isinstance(f, CubedL2):
        return L2Ball(level ** (1 / 3))
    if isinstance(f, ElasticNetFunction) and f.lower is None:
        if f.l2 is None and isinstance(f.l1, float) and f.l1:
            return L1Ball(level / f.l1)
        if f.l1 is None and isinstance(f.l2, float) and f.l2:
            return L2Ball((2 * level / f.l2) ** 0.5)
    if isinstance(f, Spectral):
        ball = _match_catalog_set(f.inner, level, np.zeros(min(x.shape)))
        return None if ball is None else Spectral(ball, f.symmetric)
    return None


def _make_diagonal(weights: Array, x: Array) -> Array:
    return sp.diags_array(np.broadcast_to(arrays.move_to_host(weights), x.shape).ravel(), format="csr")


def _convert_to_weighted_ball(f: Function, level: float, x: Array) -> Function | None:
    if isinstance(f, ElasticNetFunction) and f.lower is None and f.l2 is None and f.l1 is not None and level >= 0:
        return L1Ball(level).compose(_make_diagonal(f.l1, x))
    is_ridge = isinstance(f, ElasticNetFunction) and f.traits.is_quadratic and level >= 0
    return _convert_to_ellipsoid(f, level, x) if is_ridge else None


def _convert_to_ellipsoid(f: Function, level: float, x: Array) -> Function | None:
    """Write the set as ``|A x - b| <= radius``, if each term of ``f`` is a sum of squares."""
    operators, targets = [], []
    for block in decompose_terms(f, x):
        outer, z = block.outer_function, block.apply_affine_map(x * 0)
        if isinstance(outer, ElasticNetFunction) and outer.l2 is not None:
            root, target = convert_to_operator("weight", _make_diagonal(outer.l2**0.5, z)), arrays.flatten_array(z) * 0
        elif (form := outer.convert_to_least_squares(z)) is not None and form.linear_coefficient is None:
            root, target = form.weight**0.5 * form.operator, form.weight**0.5 * arrays.flatten_array(form.target)
            level -= form.constant
        else:
            return None
        operators.append(root if block.A is None else root @ block.A)
        targets.append(target - arrays.flatten_array(root.apply_forward(z)))
    if level < 0:
        return None
    return L2Ball((2 * level) ** 0.5).compose(Stack(operators), arrays.get_namespace(x).concat(targets))


def _build_lifted_set(blocks: Sequence[ComposedTerm], level: float, x: Array) -> Function:
    """``sum(h_i(z_i)) <= level`` has an exact projection in ``z``, which is the stack of all ``A_i x - b_i``."""
    outers = [h if h.traits.has_prox else IterativeProxFunction(h, tol=1e-15) for h, _, _ in blocks]
    if len(blocks) == 1 and blocks[0].A is None:
        return LevelSet(outers[0], level)
    images = [block.apply_affine_map(x * 0) for block in blocks]
    offset = -arrays.get_namespace(x).concat([arrays.flatten_array(z) for z in images])
    indices = np.split(np.arange(offset.shape[0]), np.cumsum([math.prod(z.shape) for z in images])[:-1])
    lifted = SeparableSum(outers, [index.reshape(z.shape) for index, z in zip(indices, images, strict=True)])
    operator = Stack([block.A or make_identity(tuple(x.shape)) for block in blocks])
    return _build_composed_set(ComposedTerm(lifted.specialize_for(offset), operator, offset), level, x)
