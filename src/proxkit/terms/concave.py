"""Folded concave penalties, as a concave function of each L1 term and of each group norm.

MCP: Zhang (2010), "Nearly unbiased variable selection under minimax concave penalty".
SCAD: Fan and Li (2001), "Variable selection via nonconcave penalized likelihood and its oracle properties".
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices, Mask
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import Penalty


class ConcavePenalty(NamedTuple):
    """``convex`` plus ``groups``, with each non-smooth term ``alpha * t`` replaced by a concave function of ``t``.

    Its slope is ``alpha`` while ``rate * t / alpha`` is below ``first_knot``, and falls linearly to zero at
    ``last_knot``. ``first_knot`` is 0 for MCP and 1 for SCAD. Both arrays of rates have one entry per column.
    """

    convex: Penalty
    groups: Groups  # A column without a group term is a singleton group of weight zero.
    l1_rates: Floats
    group_rates: Floats
    first_knot: float
    last_knot: float

    def take(self, columns: Indices) -> ConcavePenalty:
        """``columns`` must consist of complete groups."""
        groups = self.groups.take(columns) if self.has_groups else build_singleton_groups(len(columns))
        rates = self.l1_rates[columns], self.group_rates[columns]
        return ConcavePenalty(self.convex.take(columns), groups, *rates, self.first_knot, self.last_knot)

    def scale_rates(self, factor: float) -> ConcavePenalty:
        """The result at ``factor * alpha`` is ``factor`` times this penalty at ``alpha``."""
        return self._replace(l1_rates=factor * self.l1_rates, group_rates=factor * self.group_rates)

    @property
    def has_groups(self) -> bool:
        return len(self.groups.indptr) <= len(self.groups.labels)

    def compute_value(self, w: Floats, alpha: float) -> float:
        return _compute_value(self, w, alpha)

    def _differentiate(self, terms: Floats, rates: Floats, alpha: float) -> tuple[Floats, Floats]:
        """The slope and the negated second derivative of the concave function at ``terms``."""
        width = self.last_knot - self.first_knot
        slopes = np.clip((alpha * self.last_knot - rates * terms) / width, 0.0, alpha)
        return slopes, (rates / width) * ((slopes > 0) & (slopes < alpha))

    def compute_derivatives(self, w: Floats, alpha: float, face: Indices) -> FaceDerivatives:
        """The derivatives with respect to the non-zero coefficients ``face``."""
        l1, l2, values = self.convex.l1[face], alpha * self.convex.l2[face], w[face]
        slopes, concavities = self._differentiate(l1 * np.abs(values), self.l1_rates[face], alpha)
        gradient = l2 * values + slopes * l1 * np.sign(values)
        if not self.has_groups:
            return FaceDerivatives(gradient, l2, concavities * l1**2, slopes * l1 > 0)
        labels, weights = self.groups.labels[face], self.groups.weights[face]
        norms = self.groups.compute_norms(w)[labels]
        group_slopes, group_concavities = self._differentiate(norms, self.group_rates[face], alpha)
        directions, curvatures = divide_or_zero(weights**2 * values, norms), divide_or_zero(group_slopes, norms)
        return FaceDerivatives(
            gradient + group_slopes * directions, l2 + curvatures * weights**2, concavities * l1**2, slopes * l1 > 0,
            GroupCurvatures(labels, directions, curvatures, group_concavities),
        )  # fmt: skip


class GroupCurvatures(NamedTuple):
    """Each group adds ``-(curvatures + concavities) * directions directions'`` to the Hessian."""

    labels: Indices
    directions: Floats  # The gradient of the group's norm.
    curvatures: Floats  # The convex part.
    concavities: Floats


class FaceDerivatives(NamedTuple):
    gradient: Floats
    curvatures: Floats  # The diagonal of the Hessian's convex part.
    concavities: Floats  # The negated diagonal of its concave part.
    has_breakpoint: Mask  # Whether the penalty is non-smooth where a coefficient changes its sign.
    groups: GroupCurvatures | None = None

    def build_hessian(self, concave_weight: float) -> Floats:
        hessian = np.diag(self.curvatures - concave_weight * self.concavities)
        if self.groups is not None:
            labels, directions, curvatures, concavities = self.groups
            scaled = directions * (curvatures + concave_weight * concavities)
            hessian -= np.outer(scaled, directions) * (labels[:, None] == labels)
        return hessian

    def apply_hessian(self, vector: Floats) -> Floats:
        product = (self.curvatures - self.concavities) * vector
        if self.groups is not None:
            labels, directions, curvatures, concavities = self.groups
            product -= directions * (curvatures + concavities) * np.bincount(labels, directions * vector)[labels]
        return product


def build_singleton_groups(count: int) -> Groups:
    return Groups(np.arange(count), np.zeros(count), np.arange(count), np.arange(count + 1))


@kernel
def compute_slope(term: float, rate: float, alpha: float, first_knot: float, last_knot: float) -> float:
    slope = (alpha * last_knot - rate * term) / (last_knot - first_knot)
    return 0.0 if slope < 0 else alpha if slope > alpha else slope


@kernel
def _compute_concave_value(term: float, rate: float, alpha: float, first_knot: float, last_knot: float) -> float:
    if rate * term > alpha * last_knot:
        return alpha * (alpha / rate) * (first_knot + last_knot) / 2
    excess = rate * term - alpha * first_knot
    return alpha * term - (excess * (excess / rate) / (2 * (last_knot - first_knot)) if excess > 0 else 0.0)


@kernel
def _compute_value(penalty: ConcavePenalty, w: Floats, alpha: float) -> float:
    (l1, l2, _, _), (_, weights, indices, indptr), l1_rates, group_rates, first_knot, last_knot = penalty
    value = 0.0
    for g in range(len(indptr) - 1):
        square = 0.0
        for j in indices[indptr[g] : indptr[g + 1]]:
            if w[j] != 0:
                value += _compute_concave_value(l1[j] * abs(w[j]), l1_rates[j], alpha, first_knot, last_knot)
                value += alpha * l2[j] * w[j] * w[j] / 2
                square += (weights[j] * w[j]) ** 2
        if square > 0:
            value += _compute_concave_value(square**0.5, group_rates[indices[indptr[g]]], alpha, first_knot, last_knot)
    return value
