"""Functions derived from sets or from other functions."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.catalog.elastic_net import L1
from proxkit.core.arrays import compute_significant_distance, flatten_array, freeze_array, get_namespace, norm, take
from proxkit.core.types import Array, Indices
from proxkit.functions.addition import combine_traits
from proxkit.functions.base import Domain, Function, Traits, require_convex, set_frozen_fields
from proxkit.functions.calculus import DeferredFunction, FunctionWrapper
from proxkit.functions.constant import Constant
from proxkit.functions.decomposition import split_constant, split_proximable_term, sum_functions
from proxkit.functions.duality import Conjugate, MoreauEnvelope
from proxkit.linops.builtin import make_selection_operator


def _validate_indicator(value: Any) -> Function:
    if not isinstance(value, Function) or not (value.traits.is_indicator and value.traits.has_prox):
        raise ValueError(f"inner must be a set with an exact projection, such as Box(0, 1); got {value!r}")
    require_convex(value, "a distance or a support function")
    return value


@dataclass(frozen=True, eq=False)
class Distance(FunctionWrapper):
    """The Euclidean distance from ``x`` to a set.

    Prox: one projection, exact.

    Parameters
    ----------
    inner : Function
        The set: an indicator function with an exact projection.

    Examples
    --------
    >>> from proxkit import Distance, L2Ball
    >>> Distance(L2Ball())([3.0, 4.0])
    4.0
    """

    inner: Function

    def __post_init__(self) -> None:
        _validate_indicator(self.inner)

    def _derive_traits(self, traits: Traits) -> Traits:
        return traits._replace(is_separable=False, has_restricted_domain=False, is_indicator=False)

    def _compute_projection_residual(self, x: Array) -> Array:
        return x - self.inner.compute_prox(x, 1.0)

    def compute_value(self, x: Array) -> float:
        return norm(self._compute_projection_residual(x))

    def compute_subgradient(self, x: Array) -> Array:
        residual = self._compute_projection_residual(x)
        return residual / (compute_significant_distance(x, x - residual) or math.inf)

    def compute_prox(self, v: Array, step: Array) -> Array:
        projection = self.inner.compute_prox(v, 1.0)
        return projection + (v - projection) * (1 - step / max(norm(v - projection), step))

    def get_lipschitz_constant(self, x: Array) -> float:
        return 1.0

    def project_onto_dual_domain(self, y: Array) -> Array:
        projection = self.inner.project_onto_dual_domain(y)
        return projection / max(norm(projection), 1.0)

    def compute_dual_scaling(self, y: Array) -> float:
        return min(self.inner.compute_dual_scaling(y), 1 / max(norm(y), 1.0))


class SquaredDistance(MoreauEnvelope):
    """The squared Euclidean distance from ``x`` to a set, without a factor of 1/2.

    Prox: one projection, exact.

    Parameters
    ----------
    inner : Function
        The set: an indicator function with an exact projection.

    Examples
    --------
    >>> from proxkit import Box, SquaredDistance
    >>> SquaredDistance(Box(0, 1))([3.0, 0.5])
    4.0
    """

    def __init__(self, inner: Function) -> None:
        super().__init__(_validate_indicator(inner), 0.5)


class SupportFunction(Conjugate):
    """``max(z'x)`` over the points ``z`` of a set.

    Prox: one projection, exact.

    Parameters
    ----------
    inner : Function
        The set: an indicator function with an exact projection.

    Examples
    --------
    >>> from proxkit import Box, SupportFunction
    >>> SupportFunction(Box(0, 1))([2.0, -3.0])
    2.0
    """

    def __init__(self, inner: Function) -> None:
        super().__init__(_validate_indicator(inner))


@dataclass(frozen=True, eq=False)
class SeparableSum(DeferredFunction):
    """``sum(f(x[block]) for f, block in zip(functions, blocks))``, for blocks that do not overlap.

    ``blocks`` holds NumPy indices, such as slices or index lists; or it is all integers, the lengths of
    consecutive blocks along the first axis. Entries in no block are free.

    Prox: those of the functions.

    Parameters
    ----------
    functions : sequence of Function
        One function per block.
    blocks : sequence
        One NumPy index per function, or one integer length per function.

    Examples
    --------
    >>> from proxkit import L1, NonNegative, SeparableSum
    >>> SeparableSum([L1(), NonNegative()], [1, 2]).prox([3.0, -1.0, 2.0])
    array([2., 0., 2.])
    """

    functions: Sequence[Function]
    blocks: Sequence[Any]

    def __post_init__(self) -> None:
        functions, blocks = tuple(self.functions), tuple(self.blocks)
        if not functions or not all(isinstance(f, Function) for f in functions) or len(blocks) != len(functions):
            raise ValueError("functions must be one or more functions, and blocks must have an entry for each")
        length = None
        if all(isinstance(block, numbers.Integral) for block in blocks):
            if min(blocks) < 1:
                raise ValueError(f"blocks must have positive lengths, got {blocks}")
            offsets = list(itertools.accumulate(blocks, initial=0))
            blocks, length = tuple(itertools.starmap(slice, itertools.pairwise(offsets))), offsets[-1]
        has_complex_data = any(f.domain.has_complex_data for f in functions)
        is_real = any(f.domain.is_real for f in functions)
        domain = Domain(None, (length,) if length else None, has_complex_data, is_real)
        set_frozen_fields(self, functions=functions, blocks=blocks, domain=domain)

    domain = Domain()

    @property
    def traits(self) -> Traits:
        return combine_traits(self.functions)._replace(is_deferred=True)

    def _resolve_blocks(self, x: Array) -> list[Indices]:
        """The flat indices of each block."""
        if self.domain.shape and x.shape[:1] != self.domain.shape:
            raise ValueError(f"blocks has lengths that add up to {self.domain.shape[0]}, got shape {x.shape}")
        flat_indices = np.arange(math.prod(x.shape)).reshape(x.shape)
        try:
            blocks = [freeze_array(np.array(flat_indices[block], ndmin=1)) for block in self.blocks]
        except IndexError as error:
            raise ValueError(f"blocks has an invalid index: {error}") from None
        if np.bincount(np.concatenate(blocks, axis=None), minlength=flat_indices.size).max() > 1:
            raise ValueError("blocks must not overlap: add functions composed with Mask instead")
        return blocks

    def build_specialization(self, x: Array) -> Function:
        exact_blocks, is_free = [], np.ones(math.prod(x.shape), bool)
        other_terms: list[Function] = []
        for function, indices in zip(self.functions, self._resolve_blocks(x), strict=True):
            f, _ = function.validate_input("a block", block := take(flatten_array(x), indices))
            f, constant = split_constant(f)
            other_terms += [Constant(constant)] if constant else []
            # The terms that have a joint prox keep it, so that their bounds and zeros stay exact.
            proximable_term, remainder = (f, []) if f.traits.has_prox else split_proximable_term(list(f.terms), block)
            if proximable_term is not None:
                exact_blocks.append((proximable_term, indices))
                is_free[indices] = False
            if remainder:
                selection = make_selection_operator(indices, is_free.size)
                other_terms.append(sum_functions(remainder).compose(selection, orthogonal=True))
        if not exact_blocks:
            return sum_functions(other_terms)
        if is_free.any():
            exact_blocks.append((L1(0.0), freeze_array(np.flatnonzero(is_free).copy())))
        return sum_functions([_BlockSeparableFunction(tuple(exact_blocks)), *other_terms])


@dataclass(frozen=True, eq=False)
class _BlockSeparableFunction(Function):
    """A sum of functions with exact proxes, on flat indices that partition the variable."""

    blocks: tuple[tuple[Function, Indices], ...]

    @functools.cached_property
    def traits(self) -> Traits:
        traits = [f.traits for f, _ in self.blocks]
        has_restricted_domain = any(t.has_restricted_domain for t in traits)
        return Traits(*map(all, zip(*traits, strict=True)))._replace(has_restricted_domain=has_restricted_domain)

    @property
    def domain(self) -> Domain:
        return Domain(is_real=any(f.domain.is_real for f, _ in self.blocks))

    @property
    def has_clustering_prox(self) -> bool:
        return all(f.has_clustering_prox for f, _ in self.blocks)

    def _map_blocks[T](self, get_method: Callable[[Function], Callable[..., T]], *arrays: Array) -> list[T]:
        """Call a method of each function on its block of the ``arrays``. A float is passed to every block."""
        flat = [a if isinstance(a, float) else _broadcast_and_flatten(a, arrays[0].shape) for a in arrays]
        return [get_method(f)(*(a if isinstance(a, float) else take(a, i) for a in flat)) for f, i in self.blocks]

    @functools.cached_property
    def _inverse_permutation(self) -> Indices:
        return freeze_array(np.argsort(np.concatenate([indices.ravel() for _, indices in self.blocks])))

    def _assemble_blocks(self, blocks: Sequence[Array], x: Array) -> Array:
        pairs = zip([indices for _, indices in self.blocks], blocks, strict=True)
        return get_backend(x).scatter_blocks(pairs, self._inverse_permutation, x)

    def compute_data_constant(self, x: Array) -> float:
        return sum(self._map_blocks(lambda f: f.compute_data_constant, x))

    def compute_value(self, x: Array) -> float:
        return sum(self._map_blocks(lambda f: f.compute_value, x))

    def compute_violation(self, x: Array, rounding_error: Array = 0.0) -> float:
        return max(self._map_blocks(lambda f: f.compute_violation, x, rounding_error))

    def project_onto_domain(self, x: Array) -> Array:
        return self._assemble_blocks(self._map_blocks(lambda f: f.project_onto_domain, x), x)

    def compute_subgradient(self, x: Array) -> Array:
        return self._assemble_blocks(self._map_blocks(lambda f: f.compute_subgradient, x), x)

    def compute_subdifferential_bounds(self, x: Array) -> tuple[Array, Array] | None:
        boxes = [box for box in self._map_blocks(lambda f: f.compute_subdifferential_bounds, x) if box is not None]
        if len(boxes) < len(self.blocks):
            return None
        return self._assemble_blocks([box[0] for box in boxes], x), self._assemble_blocks([box[1] for box in boxes], x)

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        return self._assemble_blocks(self._map_blocks(lambda f: f.project_onto_subdifferential, x, g), x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return self._assemble_blocks(self._map_blocks(lambda f: f.compute_prox, v, step), v)

    def get_lipschitz_constant(self, x: Array) -> float:
        return math.hypot(*self._map_blocks(lambda f: f.get_lipschitz_constant, x))

    def compute_conjugate_value(self, y: Array) -> float:
        return sum(self._map_blocks(lambda f: f.compute_conjugate_value, y))

    def project_onto_dual_domain(self, y: Array) -> Array:
        return self._assemble_blocks(self._map_blocks(lambda f: f.project_onto_dual_domain, y), y)

    def compute_dual_scaling(self, y: Array) -> float:
        return min(self._map_blocks(lambda f: f.compute_dual_scaling, y))


def _broadcast_and_flatten(x: Array, shape: tuple[int, ...]) -> Array:
    return flatten_array(x if x.shape == shape else get_namespace(x).broadcast_to(x, shape))
