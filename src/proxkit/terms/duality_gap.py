"""Fenchel duality gaps for a batch of coefficient vectors.

For a dual point ``theta``, with ``r`` the residual, ``z_j`` the columns and ``h`` the penalty,

    gap = |r - theta|^2 / 2 + sum_j [h_j(w_j) + h_j*(z_j' theta) - w_j z_j' theta]

bounds the suboptimality. Every term is nonnegative, so there is no cancellation. ``theta`` is the residual, projected
onto the constraints of any (almost) unpenalized columns, then rescaled into the domain of ``h*``. For a loss other
than least squares, its Fenchel-Young gap replaces the first term.

Ndiaye, Fercoq, Gramfort and Salmon (2017), "Gap Safe screening rules for sparsity enforcing penalties", describe
the rescaling.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import shared_kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.terms.groups import Groups, compute_group_norm
from proxkit.terms.penalty import Penalty, clip, compute_subdifferential, minimize_coordinate


class DualSummary(NamedTuple):
    """The statistics of ``theta`` that determine the gap, with one row or entry per coefficient vector."""

    correlations: Floats  # Z' theta.
    loss: Floats  # |r|^2 / 2 for least squares.
    squared_norm: Floats  # |theta|^2 for least squares; zero for other losses.
    residual_distance: Floats  # |r - theta|.
    # The next two are per unit of column norm, and at most one of them is nonzero.
    correlation_error_bound: Floats  # For correlations from a Gram matrix; the gap assumes the worst such error.
    correlation_tolerance: Floats  # For correlations from theta itself; a violation this small counts as rounding.
    fenchel_young_gap: Floats  # The remaining part of the gap at the unscaled theta.
    gap_scaling_derivative: Floats  # A bound on the growth of that part per unit decrease of the scaling.


def build_dual_summary(correlations: Floats, **fields: Floats | float) -> DualSummary:
    """Copy or broadcast the named ``fields`` to one entry per row of ``correlations``; all others are zero."""
    dual = DualSummary(correlations, *np.zeros((len(DualSummary._fields) - 1, len(correlations))))
    for name, value in fields.items():
        getattr(dual, name)[:] = value
    return dual


class GapBuffers(NamedTuple):
    """The outputs of the gap kernels, by coefficient vector, and their scratch arrays, by column."""

    fun: Floats
    gap: Floats
    correlation: Floats
    support: Indices


def compute_objective_and_gap(
    coefs: Floats, dual: DualSummary, alphas: Floats, max_scalings: Floats, penalty: Penalty, groups: Groups | None,
    norms: Floats,
) -> tuple[Floats, Floats]:  # fmt: skip
    """``max_scalings`` is the largest scaling of each ``theta`` that the columns outside the working set allow."""
    count, m = len(alphas), len(norms)
    out = GapBuffers(np.empty(count), np.empty(count), np.empty(m), np.empty(m, np.intp))
    if groups is not None and alphas[0] > 0:
        compute_group_gaps(coefs, dual, alphas, max_scalings, penalty, groups, norms, out)
    else:
        compute_separable_gaps(coefs, dual, alphas, max_scalings, penalty, norms, out)
    return out.fun, out.gap


@shared_kernel
def compute_group_gaps(
    coefs: Floats, dual: DualSummary, alphas: Floats, max_scalings: Floats, penalty: Penalty, groups: Groups,
    norms: Floats, out: GapBuffers,
) -> None:  # fmt: skip
    """Reduce to the separable case, by moving the group norms into the loss.

    Each correlation is split into an exact subgradient of the separable penalty and a remainder. The scaling is
    limited so that the remainders of each group lie in the dual ball of its norm.
    """
    (l1, l2, lower, upper), (_, weights, indices, indptr) = penalty, groups
    subgradients, ungrouped_norms, rows = np.empty(coefs.shape), np.empty(len(norms)), np.empty((4, len(alphas)))
    loss, base_gap, gap_slope, scalings = rows[0], rows[1], rows[2], rows[3]
    correlations, _, squared_norm, distance, error_bound, tolerance, _, _ = dual
    for b in range(len(alphas)):
        alpha, w, subgradient = alphas[b], coefs[b], subgradients[b]
        loss[b], scalings[b] = dual.loss[b], max_scalings[b]
        base_gap[b], gap_slope[b] = dual.fenchel_young_gap[b], dual.gap_scaling_derivative[b]
        for j in range(len(w)):
            subgradient[j], ungrouped_norms[j] = correlations[b, j], 0.0 if weights[j] > 0 else norms[j]
        for g in range(len(indptr) - 1):
            group = indices[indptr[g] : indptr[g + 1]]
            if weights[group[0]] == 0:
                continue
            norm = compute_group_norm(group, weights, w)
            squared_dual_norm = squared_error = pairing = 0.0
            for j in group:
                direction = weights[j] * w[j] / norm if norm > 0 else 0.0
                c, error = subgradient[j] - alpha * weights[j] * direction, error_bound[b] * norms[j]
                left, right = compute_subdifferential(w[j], alpha * l1[j], alpha * l2[j], lower[j], upper[j])
                subgradient[j] = clip(c, left, right)
                violation, rounding = c - subgradient[j], tolerance[b] * norms[j]
                remainder = direction + (violation - clip(violation, -rounding, rounding)) / (alpha * weights[j])
                squared_dual_norm += remainder**2
                squared_error += (error / (alpha * weights[j])) ** 2
                pairing += alpha * remainder * weights[j] * w[j] - error * abs(w[j])
            scalings[b] = min(scalings[b], 1 / (squared_dual_norm**0.5 + squared_error**0.5))
            loss[b] += alpha * norm
            base_gap[b], gap_slope[b] = base_gap[b] + alpha * norm - pairing, gap_slope[b] + pairing
    reduced = DualSummary(subgradients, loss, squared_norm, distance, error_bound, tolerance, base_gap, gap_slope)
    compute_separable_gaps(coefs, reduced, alphas, scalings, penalty, ungrouped_norms, out)


@shared_kernel
def compute_separable_gaps(
    coefs: Floats, dual: DualSummary, alphas: Floats, max_scalings: Floats, penalty: Penalty, norms: Floats,
    out: GapBuffers,
) -> None:  # fmt: skip
    """Take the smaller gap of two scalings of ``theta``.

    One is the largest with a finite gap. The other is the largest at which no correlation exceeds its subgradient,
    and is better where a ridge weight is tiny or a bound is distant.
    """
    (l1, l2, lower, upper), (_, _, correlation, support) = penalty, out
    for b in range(len(alphas)):
        alpha, w, fun, count = alphas[b], coefs[b], dual.loss[b], 0
        error_bound, distance = dual.correlation_error_bound[b], dual.residual_distance[b]
        finite_scaling = strict_scaling = max_scalings[b]
        for j in range(len(w)):  # Collect the columns with a nonzero term in the gap.
            support[count] = j
            count += (w[j] != 0) | (abs(dual.correlations[b, j]) + error_bound * norms[j] > alpha * l1[j])
        for j in support[:count]:
            fun += alpha * (l1[j] * abs(w[j]) + l2[j] * w[j] * w[j] / 2)
            left, right = compute_subdifferential(w[j], alpha * l1[j], alpha * l2[j], lower[j], upper[j])
            c, rounding = dual.correlations[b, j], dual.correlation_tolerance[b] * norms[j]
            correlation[j] = c = clip(clip(c, left, right), c - rounding, c + rounding)
            for magnitude, subgradient, bound in ((c, right, upper[j]), (-c, -left, -lower[j])):
                magnitude = (magnitude + error_bound * norms[j]) * (1 + 2 * EPS)
                if magnitude * strict_scaling > max(subgradient, alpha * l1[j]):
                    strict_scaling = max(subgradient, alpha * l1[j]) / magnitude
                if magnitude * finite_scaling > alpha * l1[j] and bound == np.inf and alpha * l2[j] == 0:
                    finite_scaling = alpha * l1[j] / magnitude
        min_gap = np.inf
        for scaling in (finite_scaling, strict_scaling):
            gap = (distance + (1 - scaling) * dual.squared_norm[b] ** 0.5) ** 2 / 2
            gap += max(dual.fenchel_young_gap[b] + (1 - scaling) * dual.gap_scaling_derivative[b], 0.0)
            for j in support[:count]:
                max_term = 0.0
                for sign in (-1.0, 1.0):  # The term is convex in c, so its maximum is at an end of the error interval.
                    c = scaling * (correlation[j] + sign * (error_bound * norms[j]))
                    z = minimize_coordinate(c, alpha * l1[j], alpha * l2[j], lower[j], upper[j])  # Attains h*(c).
                    term = alpha * l1[j] * (abs(w[j]) - abs(z)) + (w[j] - z) * (alpha * l2[j] * (w[j] + z) / 2 - c)
                    max_term = max(max_term, term) if term == term else np.inf
                    if error_bound == 0:
                        break
                gap += max_term
            min_gap = min(min_gap, gap)
            if strict_scaling == finite_scaling:
                break
        out.fun[b], out.gap[b] = fun, min(min_gap, fun + distance**2 / 2)  # The objective is nonnegative.
