"""Warm starts along a regularization path, by Lagrange extrapolation of the last two or three solutions.

This is the polynomial predictor of Allgower and Georg (1990), "Numerical continuation methods: an introduction".
"""

import math
from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, shared_kernel
from proxkit.core.types import Floats, Indices, Mask
from proxkit.linalg.cholesky import subtract_scaled
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import Penalty, clip

HISTORY_LENGTH = 3


class PathHistory(NamedTuple):
    """Solutions for decreasing alphas: `HISTORY_LENGTH` rows from earlier batches, then a row per alpha of this one."""

    alphas: Floats  # NaN for a row without a solution.
    is_provisional: Mask  # Whether the row is from an earlier solve that lacked some columns.
    columns: Indices
    coefs: Floats
    affine_images: Floats  # An affine function of the coefficients (predictions or residuals), extrapolated with them.


def extend_history(old: PathHistory | None, alphas: Floats, columns: Indices, width: int) -> PathHistory:
    """A history for ``alphas``, with the last solutions of ``old`` for larger alphas and its attempts at these."""
    size = HISTORY_LENGTH + len(alphas)
    coefs, images = np.zeros((size, len(columns))), np.empty((size, width))
    new = PathHistory(np.full(size, np.nan), np.zeros(size, bool), columns, coefs, images)
    if old is not None and (old.columns is columns or np.array_equal(old.columns, columns[: len(old.columns)])):
        previous = np.flatnonzero((old.alphas > alphas[0]) & ~old.is_provisional)[-HISTORY_LENGTH:]
        repeated, attempts = np.nonzero(alphas[:, None] == old.alphas)
        new.is_provisional[HISTORY_LENGTH + repeated] = True
        leading = slice(HISTORY_LENGTH - len(previous), HISTORY_LENGTH)
        for rows, sources in ((leading, previous), (HISTORY_LENGTH + repeated, attempts)):
            new.alphas[rows], new.affine_images[rows] = old.alphas[sources], old.affine_images[sources]
            new.coefs[rows, : len(old.columns)] = old.coefs[sources]
    return new


@shared_kernel
def extrapolate_solution(
    history: PathHistory, row: int, alpha: float, is_log_quadratic: bool, penalty: Penalty, groups: Groups,
    projected: Floats, unprojected: Floats,
) -> bool:  # fmt: skip
    """Predict the solution and the affine image of ``row``; return False if the history does not allow it.

    ``projected`` is the prediction ``unprojected``, stopped at any breakpoint or bound of the penalty. A lasso path is
    piecewise linear in alpha; with ``is_log_quadratic``, the path is extrapolated as a parabola in ``log(alpha)``.
    """
    alphas, is_provisional, _, coefs, images = history
    if is_provisional[row]:
        for j in range(len(projected)):
            projected[j] = unprojected[j] = coefs[row, j]
        return True
    first = row - 3 if is_log_quadratic and alphas[row - 3] > 0 else row - 2
    step = _compute_alpha_distance(alphas[row - 1], alpha, is_log_quadratic)
    previous_step = _compute_alpha_distance(alphas[row - 2], alphas[row - 1], is_log_quadratic)
    if not (0 < step < 2 * previous_step and (first == row - 2 or alphas[first] > alphas[row - 2])):
        return False
    image, previous = images[row], coefs[row - 1]
    for values in (unprojected, image):
        for i in range(len(values)):
            values[i] = 0.0
    for node in range(first, row):
        weight = 1.0
        for other in range(first, row):
            if other != node:
                spacing = _compute_alpha_distance(alphas[other], alphas[node], is_log_quadratic)
                weight *= _compute_alpha_distance(alphas[other], alpha, is_log_quadratic) / spacing
        subtract_scaled(unprojected, -weight, coefs[node], len(unprojected))
        subtract_scaled(image, -weight, images[node], len(image))
    for j in range(len(projected)):
        is_zero = previous[j] == 0 or (penalty.l1[j] > 0 and unprojected[j] * previous[j] < 0)
        projected[j] = clip(0.0 if is_zero else unprojected[j], penalty.lower[j], penalty.upper[j])
    for g in range(len(groups.indptr) - 1):  # A group that reverses its direction has passed through zero.
        group, alignment = groups.indices[groups.indptr[g] : groups.indptr[g + 1]], 0.0
        for j in group:
            alignment += groups.weights[j] ** 2 * previous[j] * unprojected[j]
        if alignment < 0:
            for j in group:
                projected[j] = clip(0.0, penalty.lower[j], penalty.upper[j])
    return True


@kernel
def _compute_alpha_distance(high: float, low: float, is_log_quadratic: bool) -> float:
    return math.log(high / low) if is_log_quadratic else high - low
