"""A primal active-set method for a quadratic plus a norm that is linear on each pattern of clusters.

The variables are blocks: sets of coefficients that move together during one solve. A cluster is a set of blocks with
one nonzero value, up to sign. Newton steps on the clusters merge those that meet, until the pattern's minimum is
reached. The clusters that violate the optimality conditions are then split. The Cholesky factor of the clusters'
Hessian is updated, so a merge or a split costs O(clusters^2), however ill-conditioned the problem is.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from proxkit.core.types import Floats, Indices
from proxkit.engines.clustered.factor import ClusterFactor, allocate_factor

_MAX_SPLIT_ROUNDS = 60
_MAX_STALLED_ROUNDS = 3
_VIOLATION_FRACTION = 0.3  # Of the largest violation. Smaller ones often vanish once the larger ones are split.


class Blocks(NamedTuple):
    """Block ``b`` moves the coefficients ``members[indptr[b]:indptr[b + 1]]`` by multiples of their ``signs``."""

    members: Indices
    signs: Floats
    indptr: Indices


class Pattern(ABC):
    """The values of the blocks, and their partition into clusters."""

    x: Floats
    labels: Indices  # For each block, the index of one block of its cluster; -1 if it is fixed at zero.
    signs: Floats  # The sign with which a block follows its cluster.

    @abstractmethod
    def minimize_on_face(self, factor: ClusterFactor, correlation: Floats, direction: Floats, max_steps: int) -> float:
        """Take Newton steps and merge clusters; return the decrease. ``correlation`` is the negative gradient.

        ``direction`` receives the last Newton direction, by label. With ``max_steps=0``, nothing else changes.
        """

    @abstractmethod
    def split_clusters(self, correlation: Floats, min_violation: float, fraction: float) -> bool:
        """Split where the relative violation exceeds ``min_violation`` and ``fraction`` of the largest, if anywhere."""


class ClusterNorm(ABC):
    """A polyhedral norm or seminorm, possibly restricted to nonnegative coefficients."""

    is_nonnegative: bool

    @abstractmethod
    def compute_value(self, u: Floats) -> float: ...

    @abstractmethod
    def compute_prox(self, v: Floats, step: float) -> Floats:
        """``v`` holds the members of the blocks from `select_blocks`, or all coefficients."""

    @abstractmethod
    def compute_dual_norm(self, correlation: Floats, errors: Floats) -> float:
        """The least dual norm within ``errors`` of ``correlation``."""

    @abstractmethod
    def select_blocks(self, u: Floats, correlation: Floats, alpha: float) -> Blocks:
        """Blocks whose span contains ``u``, and a descent direction unless ``u`` is optimal."""

    @abstractmethod
    def create_pattern(self, x: Floats, blocks: Blocks, alpha: float) -> Pattern:
        """The pattern of the block values ``x``, for ``alpha`` times the norm."""

    def select_start(
        self, x: Floats, guess: Floats, hessian: Floats, correlation: Floats, blocks: Blocks, alpha: float
    ) -> Floats:  # fmt: skip
        """Block values from which the active-set method is faster than from ``x``, given a ``guess`` of the minimizer.

        The quadratic has the negative gradient ``correlation`` at ``x``.
        """
        return x

    def get_null_space(self) -> Indices:
        """The norm vanishes on the indicator of each range between these indices."""
        return np.zeros(1, np.intp)


def solve_active_set(pattern: Pattern, hessian: Floats, correlation: Floats, rtol: float) -> Floats:
    """Minimize in ``pattern.x``, where the quadratic has the negative gradient ``correlation``.

    Returns a last Newton step that is not applied, since it may be below the resolution of ``pattern.x``.
    """
    size, start, direction = len(correlation), pattern.x.copy(), np.zeros(len(correlation))
    factor, current, stalled_count = allocate_factor(hessian), correlation, 0
    for round_index in range(_MAX_SPLIT_ROUNDS):
        decrease = pattern.minimize_on_face(factor, current.copy(), direction, 10 * size + 100)
        current = correlation - hessian @ (pattern.x - start)
        stalled_count = 0 if decrease > 0 or not round_index else stalled_count + 1
        fraction = 1.0 if stalled_count else _VIOLATION_FRACTION  # Several splits can undo each other; one cannot.
        if not pattern.split_clusters(current, rtol, fraction) or stalled_count == _MAX_STALLED_ROUNDS:
            break
    pattern.minimize_on_face(factor, current.copy(), direction, 0)
    return np.where(pattern.labels >= 0, pattern.signs * direction[pattern.labels], 0.0)
