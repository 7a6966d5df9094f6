"""The group lasso term of a penalty, and operations on a penalty whose group term is optional.

Yuan and Lin (2006), "Model selection and estimation in regression with grouped variables".
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.kernel import kernel, shared_vector_kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.terms.penalty import Penalty


class Groups(NamedTuple):
    """``alpha * sum_g |weights * w|_2`` over disjoint groups. A column of weight zero is a singleton group."""

    labels: Indices  # The group of each column, numbered consecutively from zero.
    weights: Floats
    indices: Indices  # The columns of group g are indices[indptr[g]:indptr[g + 1]].
    indptr: Indices

    def take(self, columns: Indices) -> Groups:
        """``columns`` must consist of complete groups."""
        return _build_groups(self.labels[columns], self.weights[columns])

    def compute_norms(self, w: Floats) -> Floats:
        return np.sqrt(np.bincount(self.labels, np.square(self.weights * w)))

    def compute_subgradient(self, w: Floats) -> Floats:
        """The gradient at ``alpha=1``, and zero in the groups that are zero."""
        return self.weights * divide_or_zero(self.weights * w, self.compute_norms(w)[self.labels])

    def compute_entry_alphas(self, magnitudes: Floats, l1: Floats, columns: Array = slice(None)) -> Floats:
        """For each of ``columns`` (complete groups), the smallest alpha at which its group is zero.

        ``magnitudes`` are their absolute correlations, one row per dual point. An unpenalized column gives zero.
        """
        result, scratch = np.array(magnitudes, dtype=np.float64, order="C"), np.empty((3, len(self.indptr)))
        rows = result.reshape(-1, result.shape[-1])
        _compute_entry_alphas(rows, l1[columns], self.weights[columns], self.labels[columns], scratch)
        return result


# Stands for None in kernels, which then need one compiled version.
NO_GROUPS = Groups(np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp), np.zeros(1, np.intp))


@kernel
def compute_group_norm(indices: Indices, weights: Floats, w: Floats) -> float:
    square = 0.0
    for j in indices:
        square += (weights[j] * w[j]) ** 2
    return square**0.5


@shared_vector_kernel
def compute_penalty_value(penalty: Penalty, groups: Groups, w: Floats) -> float:
    """The separable and group terms at ``alpha=1``."""
    value = 0.0
    for j in range(len(w)):
        value += (penalty.l1[j] + penalty.l2[j] * abs(w[j]) / 2) * abs(w[j])
    for g in range(len(groups.indptr) - 1):
        value += compute_group_norm(groups.indices[groups.indptr[g] : groups.indptr[g + 1]], groups.weights, w)
    return value


def compute_sparsity_weights(penalty: Penalty, groups: Groups | None) -> Floats:
    """The weight of each column in the nonsmooth terms, L1 and group norm together."""
    return penalty.l1 if groups is None else penalty.l1 + groups.weights


def complete_groups(groups: Groups | None, mask: Mask) -> Mask:
    """Extend ``mask`` to complete groups, if there are any."""
    return mask if groups is None else np.bincount(groups.labels[mask], minlength=len(groups.indptr))[groups.labels] > 0


def add_group_penalty(penalty: Penalty, labels: Indices, weights: Floats) -> tuple[Penalty, Groups | None]:
    """``penalty`` plus a group term, in the engines' form: a singleton group becomes an L1 term."""
    is_singleton = (np.bincount(labels, weights > 0)[labels] < 2) | (weights == 0)
    penalty = penalty._replace(l1=penalty.l1 + weights * is_singleton)
    if is_singleton.all():
        return penalty, None
    labels = np.where(is_singleton, labels.max() + is_singleton.cumsum(), labels)
    return penalty, _build_groups(labels, weights * ~is_singleton)


def _build_groups(labels: Indices, weights: Floats) -> Groups:
    indices = labels.argsort(kind="stable")
    is_first = np.diff(labels[indices], prepend=-1) != 0
    compact = np.empty_like(indices)
    compact[indices] = is_first.cumsum() - 1
    return Groups(compact, weights, indices, np.append(np.flatnonzero(is_first), len(labels)))


@kernel
def _compute_entry_alphas(rows: Floats, l1: Floats, weights: Floats, labels: Indices, scratch: Floats) -> None:
    """Overwrite each row with the roots of ``|max(row - alpha * l1, 0) / weights| = alpha``, one per group.

    The equation is convex in alpha, so Newton's method converges from below. Without an L1 term it takes one step.
    """
    alpha, square, slope = scratch[0], scratch[1], scratch[2]
    has_l1 = False
    for j in range(len(l1)):
        has_l1 |= l1[j] > 0 and weights[j] > 0
    for row in rows:
        for g in labels:
            alpha[g] = square[g] = slope[g] = 0.0
        for _ in range(100):
            for j in range(len(l1)):
                excess = row[j] - alpha[labels[j]] * l1[j]
                if excess > 0 and weights[j] > 0:
                    square[labels[j]] += (excess / weights[j]) ** 2
                    slope[labels[j]] += excess / weights[j] * (l1[j] / weights[j])
            has_changed = False
            for g in labels:
                if square[g] > 0:
                    norm = square[g] ** 0.5
                    step = (norm - alpha[g]) / (1 + slope[g] / norm)
                    has_changed |= step > 2 * EPS * alpha[g]
                    alpha[g] += step
                    square[g] = slope[g] = 0.0
            if not (has_l1 and has_changed):
                break
        for j in range(len(l1)):
            row[j] = alpha[labels[j]] if weights[j] > 0 else max(row[j], 0.0) / l1[j] if l1[j] > 0 else 0.0
