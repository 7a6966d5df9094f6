"""The iterates of the splitting methods as flat vectors, and the operations on them.

A large NumPy problem uses compiled passes over real vectors, in which a complex entry is two adjacent ones. Any other
problem uses the array API, and so compiles nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from proxkit.catalog.group_norms import GroupNorm
from proxkit.core.arrays import flatten_array, get_namespace, is_complex
from proxkit.core.types import Array, Floats, Indices
from proxkit.functions.base import Function
from proxkit.functions.calculus import Shifted, split_scale_factor
from proxkit.functions.elastic_net import ElasticNetFunction
from proxkit.solvers.splitting import kernels, log_det

type VectorMap = Callable[[Array], Array]


class FlatSpace:
    """The space of arrays like ``example``. It converts them to and from flat vectors."""

    def __init__(self, example: Array, is_compiled: bool) -> None:
        self.example, self.shape, self.is_compiled = example, tuple(example.shape), is_compiled
        self.width = 2 if is_compiled and is_complex(example) else 1  # Vector entries per array entry.
        self.size = self.width * math.prod(self.shape)
        self._group_layout: tuple[Function, tuple[Groups, int] | None] | None = None

    def flatten(self, array: Array) -> Array:
        if not self.is_compiled:
            return array if array.ndim == 1 else flatten_array(array)
        array = np.ascontiguousarray(array, self.example.dtype).reshape(-1).view(float)
        return array if array.flags.writeable else array.copy()  # A read-only array is another type to Numba.

    def restore(self, vector: Array) -> Array:
        if self.is_compiled:
            return vector.view(self.example.dtype).reshape(self.shape)
        return vector if len(self.shape) == 1 else get_namespace(vector).reshape(vector, self.shape)

    def flatten_offset(self, offset: Array) -> Array:
        """Flatten a real or complex parameter that broadcasts against ``example``. Zero becomes the float 0."""
        if not get_namespace(offset).any(offset != 0):
            return 0.0
        return self.flatten(get_namespace(self.example).zeros_like(self.example) + offset)

    def flatten_weights(self, weights: Array) -> Array:
        """Flatten real coefficients that broadcast against ``example``. Equal ones on the host become one float."""
        if isinstance(weights, float):
            return float(weights)
        if self.is_compiled and weights.min() == weights.max():
            return float(weights.flat[0])
        weights = flatten_array(get_namespace(weights).broadcast_to(weights, self.shape))
        return np.repeat(weights.astype(float, copy=False), self.width) if self.is_compiled else weights

    def combine(self, a: Array, u: Array, b: Array, v: Array, c: float = 0.0, w: Array = 0.0) -> Array:
        """Return ``a * u + b * v + c * w``, where ``u`` and ``v`` are vectors."""
        if self.is_compiled:
            kernels.combine_vectors(a, u, b, v, c, w, out := np.empty(self.size))
            return out
        return _add_multiple(_add_multiple(_add_multiple(None, a, u), b, v), c if not _is_zero(w) else 0.0, w)

    def get_group_layout(self, f: Function) -> tuple[Groups, int] | None:
        """Cached, since the prox of the same function is rebuilt for each step size."""
        if self._group_layout is None or self._group_layout[0] is not f:
            self._group_layout = f, _find_group_layout(f, self.example)
        return self._group_layout[1]

    def build_prox(self, f: Function, step: Array) -> VectorMap:
        """Return the prox of ``f``. ``step`` broadcasts against ``example``, and is constant in a group of a norm."""
        if self.is_compiled and (prox := _build_elastic_net_prox(self, f, step) or _build_group_prox(self, f, step)):
            return prox
        if not isinstance(step, float) and log_det.is_log_det(f):
            scales = step**0.5
            return lambda v: self.flatten(log_det.compute_scaled_prox(f, self.restore(v), scales))
        if not isinstance(step, float) and (groups := find_groups(f, self.example)) is not None:
            step = groups.select_group_values(step)
        return lambda v: self.flatten(f.compute_prox(self.restore(v), step))


def _is_zero(value: Array) -> bool:
    return isinstance(value, float) and value == 0


def _add_multiple(total: Array, factor: Array, vector: Array) -> Array:
    """Return ``total + factor * vector`` in as few array operations as possible. A ``total`` of None is zero."""
    if isinstance(factor, float) and total is not None and factor in (-1.0, 0.0, 1.0):
        return total if factor == 0 else total + vector if factor == 1 else total - vector
    term = vector if isinstance(factor, float) and factor == 1 else factor * vector
    return term if total is None else total + term


class Groups(NamedTuple):
    """The groups of a `GroupNorm`."""

    labels: Indices  # The group of each entry, in the shape of the argument.
    weights: Floats  # The weight of each group, in the shape of the group norms.

    def select_group_values(self, entry_values: Array) -> Floats:
        """Return one value per group, from values that are constant in each group."""
        values = np.ones(self.weights.size)
        values[self.labels] = entry_values
        return values.reshape(self.weights.shape)


def find_groups(f: Function, example: Array) -> Groups | None:
    """Return the groups if ``f`` is a positive multiple of a `GroupNorm` of NumPy arrays like ``example``."""
    factor, norm = split_scale_factor(f)
    if not (isinstance(norm, GroupNorm) and factor > 0 and isinstance(example, np.ndarray)):
        return None
    weights = factor * norm.weight + np.zeros(np.shape(norm.compute_group_norms(example)))
    labels = norm.broadcast_to_entries(np.arange(weights.size).reshape(weights.shape), example)
    return Groups(np.broadcast_to(labels, example.shape), weights)


def _build_elastic_net_prox(space: FlatSpace, f: Function, step: Array) -> VectorMap | None:
    f, center = (f.inner, f.c) if isinstance(f, Shifted) else (f, 0.0)
    if not isinstance(f, ElasticNetFunction) or (space.width == 2 and f.l1 is not None):
        return None
    if f.traits.is_zero:
        return lambda v: v
    if f.lower is not None and not _is_zero(center):  # Rounding could move a shifted bound.
        return None
    l1, l2 = (0.0 if weight is None else step * weight for weight in (f.l1, f.l2))
    bounds = (-math.inf, math.inf) if f.lower is None else (f.lower, f.upper)
    parameters = space.flatten_offset(center), *map(space.flatten_weights, (l1, 1 / (1 + l2), *bounds))

    def compute_prox(v: Floats) -> Floats:
        kernels.compute_elastic_net_prox(v, *parameters, out := np.empty(space.size))  # type: ignore[call-arg]
        return out

    return compute_prox


def _find_group_layout(f: Function, example: Array) -> tuple[Groups, int] | None:
    """Return the groups and ``width`` if they are the middle axis of the shape ``(rows, groups, width)``."""
    if isinstance(f, ElasticNetFunction) and f.l2 is None and f.lower is None:  # The L1 norm of complex entries.
        groups: Groups | None = Groups(np.arange(example.size).reshape(example.shape), f.l1 + np.zeros(example.shape))
    else:
        groups = find_groups(f, example)
    if groups is None:
        return None
    labels, group_count = groups.labels.ravel(), groups.weights.size
    width = int(np.argmax(labels != labels[0])) or len(labels)
    if len(labels) % (group_count * width) or (np.c_[:group_count] != labels.reshape(-1, group_count, width)).any():
        return None
    return groups, width


def _build_group_prox(space: FlatSpace, f: Function, step: Array) -> VectorMap | None:
    if (layout := space.get_group_layout(f)) is None:
        return None
    groups, width = layout
    thresholds = np.ravel(groups.weights * (step if isinstance(step, float) else groups.select_group_values(step)))
    width, scratch = width * space.width, np.empty(space.size)

    def compute_prox(v: Floats) -> Floats:
        kernels.compute_group_prox(v, thresholds, width, scratch, out := np.empty(space.size))
        return out

    return compute_prox
