"""Sums of Euclidean norms: of the whole array, along an axis, or over groups of entries."""

from __future__ import annotations

import functools
import math
import numbers
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.catalog.base_classes import CatalogFunction, Norm, ScalarWeightMixin, validate_field
from proxkit.core import validation
from proxkit.core.arrays import (
    broadcast_like,
    cast_like,
    clip,
    compute_maximum,
    compute_nonnegative_max,
    divide_or_zero,
    flatten_array,
    freeze_array,
    get_namespace,
    move_to_host,
    norm,
    sum_entries,
    take,
)
from proxkit.core.types import Array, Indices
from proxkit.functions.base import Domain, Function, Shape, Traits, set_frozen_fields
from proxkit.functions.calculus import DeferredFunction
from proxkit.functions.duality import MoreauEnvelope
from proxkit.linops.builtin import make_selection_operator


class GroupNorm(Norm):
    """``sum(weight * compute_group_norms(x))`` over disjoint groups."""

    weight: Array

    @abstractmethod
    def compute_group_norms(self, x: Array) -> Array: ...

    def broadcast_to_entries(self, group_values: Array, x: Array) -> Array:
        """Repeat each group's value for all entries of the group."""
        return group_values

    def compute_value(self, x: Array) -> float:
        return sum_entries(cast_like(self.weight, x) * self.compute_group_norms(x))

    def compute_subgradient(self, x: Array) -> Array:
        return x * self.broadcast_to_entries(divide_or_zero(cast_like(self.weight, x), self.compute_group_norms(x)), x)

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        is_zero_group = self.broadcast_to_entries(1 - get_namespace(x).sign(self.compute_group_norms(x)), x)
        return self.compute_subgradient(x) + self.project_onto_dual_domain(g) * is_zero_group

    def compute_prox(self, v: Array, step: Array) -> Array:
        return v * self.broadcast_to_entries(self.compute_shrinkage_factors(v, step), v)

    def compute_shrinkage_factors(self, v: Array, step: Array) -> Array:
        """The factor by which block soft thresholding scales each group."""
        norms, threshold = self.compute_group_norms(v), step * cast_like(self.weight, v)
        if isinstance(threshold, float) and 1e-30 < threshold < 1e30:  # A nonzero, finite float32.
            norms = compute_maximum(norms, threshold)
            return (norms - threshold) / norms
        return divide_or_zero(get_namespace(v).maximum(norms - threshold, norms * 0), norms)

    def build_smooth_approximation(self, mu: float) -> Function:
        return _GroupNormEnvelope(self, mu)

    def get_lipschitz_constant(self, x: Array) -> float:
        return norm(broadcast_like(cast_like(self.weight, x), self.compute_group_norms(x)))

    def project_onto_dual_domain(self, y: Array) -> Array:
        factors = clip(divide_or_zero(cast_like(self.weight, y), self.compute_group_norms(y)), None, 1.0)
        return y * self.broadcast_to_entries(factors, y)

    def compute_dual_norm(self, y: Array) -> float:
        norms = self.compute_group_norms(y)
        weight = broadcast_like(cast_like(self.weight, y), norms)
        is_unbounded = get_namespace(y).any((weight == 0) & (norms > 0))
        return math.inf if is_unbounded else compute_nonnegative_max(divide_or_zero(norms, weight))


class _GroupNormEnvelope(MoreauEnvelope):
    """The Moreau envelope, with its prox formula applied to one factor per group instead of to every entry."""

    inner: GroupNorm

    def compute_prox(self, v: Array, step: Array) -> Array:
        factors = (self.mu + step * self.inner.compute_shrinkage_factors(v, step + self.mu)) / (step + self.mu)
        return v * self.inner.broadcast_to_entries(factors, v)


@dataclass(frozen=True)
class L2Norm(ScalarWeightMixin, GroupNorm):
    """``weight * |x|_2``, over all entries.

    Prox: block soft thresholding, exact, O(n).

    Parameters
    ----------
    weight : float, default=1.0
        Nonnegative multiplier.

    Examples
    --------
    >>> from proxkit import L2Norm
    >>> L2Norm().prox([3.0, 4.0], step=2.5)
    array([1.5, 2. ])
    """

    weight: float = 1.0
    propagates_nan = True

    def compute_group_norms(self, x: Array) -> Array:
        return x.real.dtype.type(norm(x)) if get_backend(x).is_host else get_namespace(x).linalg.vector_norm(x)

    def compute_shrinkage_factors(self, v: Array, step: Array) -> Array:
        if type(v) is np.ndarray and (length := norm(v)) > 0:  # Python's floats are faster than NumPy's scalars.
            return max(length - step * self.weight, 0.0) / length
        return super().compute_shrinkage_factors(v, step)


@dataclass(frozen=True)
class L21(ScalarWeightMixin, GroupNorm):
    """``weight * sum(norm(x, axis=axis))``; by default, the sum of a matrix's row norms.

    Prox: block soft thresholding, exact, O(n).

    Parameters
    ----------
    axis : int or tuple of int, default=-1
        The axes along which each Euclidean norm is taken.
    weight : float, default=1.0
        Nonnegative multiplier.

    Examples
    --------
    >>> from proxkit import L21
    >>> L21()([[3.0, 4.0], [0.0, 1.0]])
    6.0
    """

    axis: Any = -1
    weight: float = 1.0

    def check_shape(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise ValueError(
                f"L21 needs at least two axes to form groups, got shape {shape}: use GroupL2 or L2Norm for a vector, "
                "or an operator whose output keeps its shape, such as Gradient"
            )
        validation.validate_axes("axis", self.axis, len(shape))

    def compute_group_norms(self, x: Array) -> Array:
        return get_backend(x).compute_axis_norms(x, validation.validate_axes("axis", self.axis, x.ndim))


@dataclass(frozen=True, eq=False)
class _LabeledGroupNorm(GroupNorm):
    labels: Indices
    weight: Array

    def __post_init__(self) -> None:
        set_frozen_fields(self, labels=freeze_array(self.labels.copy()), weight=freeze_array(self.weight.copy()))

    def compute_group_norms(self, x: Array) -> Array:
        return get_backend(x).compute_group_norms(flatten_array(x), self.labels, len(self.weight))

    def broadcast_to_entries(self, group_values: Array, x: Array) -> Array:
        return get_namespace(x).reshape(take(group_values, self.labels), x.shape)


@dataclass(frozen=True, eq=False)
class GroupL2(DeferredFunction):
    """``sum_g weights[g] * |x_g|_2``. ``groups`` is one label per entry, lists of indices, or one group size.

    Entries in no list are not penalized, and lists may overlap. Labels take their weights in sorted order.

    Prox: block soft thresholding, exact, O(n); by iteration if groups overlap.

    Parameters
    ----------
    groups : int, array_like or list of lists of int
        The size of consecutive groups, one label per entry, or the flat indices of each group.
    weights : float or array_like, default=1.0
        Nonnegative weight, or one weight per group.

    Examples
    --------
    >>> from proxkit import GroupL2
    >>> GroupL2([[0, 1], [2]]).prox([3.0, 4.0, 1.0], step=2.5)
    array([1.5, 2. , 0. ])
    """

    groups: Any
    weights: Any = 1.0
    traits = Traits(is_homogeneous=True, is_deferred=True)

    def __post_init__(self) -> None:
        validate_field(self, "weights", validation.validate_weights)
        set_frozen_fields(self, _parsed_groups=self._parsed_groups)  # Raises early if groups is invalid.

    @functools.cached_property
    def _parsed_groups(self) -> tuple[Indices | None, Indices] | int:
        return _parse_groups(move_to_host(self.groups))

    @functools.cached_property
    def domain(self) -> Domain:
        if isinstance(self._parsed_groups, int) or self._parsed_groups[0] is not None:
            return Domain()
        return Domain(len(self._parsed_groups[1]), self._parsed_groups[1].shape)

    def get_group_members(self, size: int) -> tuple[Indices, Indices]:
        """For a variable of this size, the flat index and the group of each member."""
        members = self._parsed_groups
        if isinstance(members, int) and size % members:
            raise ValueError(f"groups of {members} do not divide {size} entries")
        indices, labels = (None, np.arange(size) // members) if isinstance(members, int) else members
        if indices is None and labels.size != size:
            raise ValueError(f"groups has {labels.size} labels, but there are {size} entries")
        if indices is not None and indices.max() >= size:
            raise ValueError(f"groups has the index {indices.max()}, but there are {size} entries")
        return np.arange(size) if indices is None else indices, labels.ravel()

    def build_specialization(self, x: Array) -> Function:
        size = math.prod(x.shape)
        indices, labels = self.get_group_members(size)
        weights = np.asarray(move_to_host(self.weights))
        weights = validation.broadcast_to_vector("weights", weights, int(labels.max()) + 1, "group")
        if np.array_equal(indices, np.arange(size)):
            return _LabeledGroupNorm(labels, weights)
        if np.bincount(indices).max() > 1:
            return _LabeledGroupNorm(labels, weights).compose(make_selection_operator(indices, size))
        all_labels = np.full(size, len(weights))  # Ungrouped entries form a last group with weight zero.
        all_labels[indices] = labels
        return _LabeledGroupNorm(all_labels, np.append(weights, 0.0))


def _parse_groups(groups: Any) -> tuple[Indices | None, Indices] | int:
    """A group size; or the group of each member, and its index unless the members are all entries in order."""
    if isinstance(groups, numbers.Number):
        return validation.validate_integer("groups", groups)
    try:
        items = groups if isinstance(groups, np.ndarray) else list(groups)
        if isinstance(items[0], str) or not hasattr(items[0], "__len__"):
            labels = np.asarray(items)
            if (labels != labels).any():
                raise ValueError("a label is missing")
            return None, np.unique(labels, return_inverse=True)[1]
        lists = [np.array(list(item)) for item in items]
        if any(g.ndim != 1 or g.dtype.kind not in "iu" or g.min() < 0 or len(set(g)) < len(g) for g in lists):
            raise ValueError("each list needs one or more distinct, non-negative integers")
        return np.concatenate(lists).astype(np.intp), np.repeat(np.arange(len(lists)), list(map(len, lists)))
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"groups must be labels, lists of indices or a group size: {error}") from error


@dataclass(frozen=True)
class CubedL2(CatalogFunction):
    """``|x|_2^3``, as in cubic regularization.

    Prox: the root of a quadratic, exact, O(n).

    Examples
    --------
    >>> from proxkit import CubedL2
    >>> CubedL2()([3.0, 4.0])
    125.0
    """

    traits = Traits(is_smooth=True, has_prox=True, has_conjugate=True, has_gap=True)
    is_real = False

    def compute_value(self, x: Array) -> float:
        return norm(x) ** 3

    def compute_subgradient(self, x: Array) -> Array:
        return 3 * norm(x) * x

    def compute_prox(self, v: Array, step: Array) -> Array:
        return v * (2 / (1 + (1 + 12 * step * norm(v)) ** 0.5))

    def compute_conjugate_value(self, y: Array) -> float:
        return 2 * (norm(y) / 3) ** 1.5
