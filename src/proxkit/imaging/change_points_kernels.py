"""Optimal partitioning with a truncated quadratic loss, by functional pruning.

The best cost of the data so far is kept as a piecewise quadratic function of the last segment's level. A piece is a
row ``(upper end, curvature, center, minimum, first index of the segment)``, for ``curvature * (level - center)^2 +
minimum``. The lower end of a piece is the upper end of the previous one.

Maidstone, Hocking, Rigaill and Fearnhead (2017), "On optimal multiple changepoint algorithms for large data".
Fearnhead and Rigaill (2019), "Changepoint detection in the presence of outliers".
"""

import math

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices

_UPPER, _CURVATURE, _CENTER, _MINIMUM, _START = 0, 1, 2, 3, 4
# On a smooth signal without noise, every index stays a candidate for a narrow range of levels, and the time would be
# quadratic. Beyond this number of pieces, a piece is therefore merged into a neighbor of nearly the same cost.
_MAX_EXACT_PIECES = 100
_MERGE_TOLERANCE = 0.01


def partition_signal(y: Floats, deviations: Floats, threshold: float, penalty: float) -> tuple[Indices, Floats]:
    """The first index and the level of each segment, for a cost of ``penalty`` per change.

    The loss of a point is ``((y - clip(level, lower, upper)) / deviation)^2``, where the bounds are ``y -+ threshold *
    deviation`` rounded to multiples of ``deviation / 2``. The rounding makes breakpoints coincide; without it a
    segment of length ``n`` would have about ``sqrt(n)`` pieces.
    """
    starts, levels, capacity = np.empty(len(y), np.intp), np.empty(len(y)), 256
    while not _run_forward_pass(y, deviations, threshold, penalty, np.empty((2, capacity, 5)), starts, levels):
        capacity *= 8
    stops = [len(y)]
    while stops[-1]:
        stops.append(int(starts[stops[-1] - 1]))
    boundaries = np.array(stops[::-1])
    return boundaries[:-1], levels[boundaries[1:] - 1]


@kernel
def _run_forward_pass(
    y: Floats, deviations: Floats, threshold: float, penalty: float, buffers: Floats, starts: Indices, levels: Floats
) -> bool:
    """Store the last segment of each prefix's best partition. Returns False if ``buffers`` is too small."""
    pieces, pruned = buffers[0], buffers[1]
    count = _write_piece(pruned, 0, math.inf, 0.0, 0.0, 0.0, 0.0)
    for index in range(len(y)):
        if 3 * (count + 2) > len(pieces):
            return False
        count = _add_loss(pruned, count, y[index], deviations[index], threshold, pieces)
        best_cost, lower = math.inf, -math.inf
        for k in range(count):
            level = min(max(pieces[k, _CENTER], lower), pieces[k, _UPPER])
            cost, lower = (
                pieces[k, _CURVATURE] * (level - pieces[k, _CENTER]) ** 2 + pieces[k, _MINIMUM],
                pieces[k, _UPPER],
            )
            if cost < best_cost:
                best_cost, levels[index], starts[index] = cost, level, int(pieces[k, _START])
        count = _prune_pieces(pieces, count, best_cost + penalty, index + 1.0, pruned)
    return True


@kernel
def _add_loss(pieces: Floats, count: int, value: float, deviation: float, threshold: float, out: Floats) -> int:
    weight, spacing = 1 / deviation**2, deviation / 2
    left = np.rint(value / spacing - 2 * threshold) * spacing
    right = np.rint(value / spacing + 2 * threshold) * spacing
    left_loss, right_loss = weight * (value - left) ** 2, weight * (value - right) ** 2
    out_count, lower = 0, -math.inf
    for k in range(count):
        upper, curvature, center = pieces[k, _UPPER], pieces[k, _CURVATURE], pieces[k, _CENTER]
        minimum, start = pieces[k, _MINIMUM], pieces[k, _START]
        if lower < left:
            out_count = _write_piece(out, out_count, min(upper, left), curvature, center, minimum + left_loss, start)
        if lower < right and upper > left:
            fraction, difference = weight / (curvature + weight), value - center
            new_center = center + fraction * difference if curvature else value
            new_minimum = minimum + curvature * fraction * difference * difference
            out_count = _write_piece(
                out, out_count, min(upper, right), curvature + weight, new_center, new_minimum, start
            )
        if upper > right:
            out_count = _write_piece(out, out_count, upper, curvature, center, minimum + right_loss, start)
        lower = upper
    return out_count


@kernel
def _prune_pieces(pieces: Floats, count: int, change_cost: float, next_index: float, out: Floats) -> int:
    """The pointwise minimum with ``change_cost``, the cost of a segment that starts at ``next_index``."""
    out_count, upper, kept_upper = 0, -math.inf, -math.inf
    for k in range(count):
        lower, upper, curvature, center = upper, pieces[k, _UPPER], pieces[k, _CURVATURE], pieces[k, _CENTER]
        slack = change_cost - pieces[k, _MINIMUM]
        if slack <= 0:
            continue
        radius = math.sqrt(slack / curvature)  # Infinite for a constant piece.
        left, right = max(lower, center - radius), min(upper, center + radius)
        if left < right:
            if left > kept_upper:
                out_count = _write_piece(out, out_count, left, 0.0, 0.0, change_cost, next_index)
            elif count > _MAX_EXACT_PIECES and out_count and out[out_count - 1, _START] != pieces[k, _START]:
                last = out[out_count - 1]
                excess = last[_CURVATURE] * (right - last[_CENTER]) ** 2 - curvature * (right - center) ** 2
                if abs(excess + last[_MINIMUM] - pieces[k, _MINIMUM]) < _MERGE_TOLERANCE:
                    last[_UPPER] = kept_upper = right
                    continue
            out_count = _write_piece(out, out_count, right, curvature, center, pieces[k, _MINIMUM], pieces[k, _START])
            kept_upper = right
    if kept_upper < math.inf:
        out_count = _write_piece(out, out_count, math.inf, 0.0, 0.0, change_cost, next_index)
    return out_count


@kernel
def _write_piece(
    out: Floats, row: int, upper: float, curvature: float, center: float, minimum: float, start: float
) -> int:
    out[row, _UPPER], out[row, _CURVATURE], out[row, _CENTER] = upper, curvature, center
    out[row, _MINIMUM], out[row, _START] = minimum, start
    return row + 1
