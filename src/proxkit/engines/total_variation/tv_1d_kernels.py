"""Exact 1-D total-variation denoising by the taut string, in linear time.

Condat's scan restarts after each jump. That is fast on noisy piecewise-constant signals, but quadratic on a ramp, where
a jump is decided by points far ahead. A run of jumps in one direction is an isotonic regression, so where the scan
rereads too much, the pool-adjacent-violators algorithm takes over until the direction may change.

The dual of an edge is its weight times the sign of its jump. ``end_duals`` are those beyond the two ends of a line.

References
----------
Condat (2013), "A direct algorithm for 1-D total variation denoising".
Davies and Kovac (2001), "Local extremes, runs, strings and multiresolution".
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats

_MAX_REREADS_PER_POINT = 4
_PREFIX_WINDOW = 32
_MIN_PREFIX_BLOCK_LENGTH = 4.0  # Shorter blocks are pooled point by point.
_MEAN, _LEVEL, _COUNT, _LEFT_WEIGHT = range(4)  # The columns of a block of pooled points.


class _Jump(NamedTuple):
    start: int  # The first point after the jump. All earlier points are solved.
    sign: float
    deciding_index: int  # The point that proved the jump.


@kernel
def solve_tv_rows(lines: Floats, weights: Floats, end_duals: tuple[float, float], out: Floats, blocks: Floats) -> None:
    """Denoise each row of ``lines``. ``blocks`` is scratch space with four columns and a row per point."""
    for i in range(len(lines)):
        jump = _Jump(0, 0.0, 0)
        while jump.start < lines.shape[1]:
            jump = _run_scan(lines[i], weights, end_duals, jump, out[i])
            if jump.start < lines.shape[1]:
                jump = _pool_monotone_run(lines[i], weights, end_duals[1], jump, out[i], blocks)


@kernel
def _run_scan(y: Floats, weights: Floats, end_duals: tuple[float, float], jump: _Jump, u: Floats) -> _Jump:
    """Extend each segment until no level keeps every cumulative sum of its residuals within the weights.

    Computing each bound from the cumulative sum leaves no branch to mispredict.
    """
    last, stride, (start, sign, k), reread_count = len(y) - 1, np.uint64(len(weights) > 1), jump, 0
    dual, level = (sign * weights[np.uint64(start - 1) * stride], u[start - 1]) if start else (end_duals[0], 0.0)
    while reread_count <= _MAX_REREADS_PER_POINT * (start - jump.start) + 64:
        offset, total, count = y[start], -dual, 0.0
        # Bounds on the level: from all points so far, and from point k alone.
        lower, upper, lower_k, upper_k = -np.inf, np.inf, 0.0, 0.0
        lower_index = upper_index = k = start
        while k < last:
            total, count = total + (y[np.uint64(k)] - offset), count + 1
            weight, inverse_count = weights[np.uint64(k) * stride], 1 / count
            lower_k, upper_k = (total - weight) * inverse_count, (total + weight) * inverse_count
            if (upper_k < lower) | (lower_k > upper):
                break
            lower_index, upper_index = k if lower_k >= lower else lower_index, k if upper_k <= upper else upper_index
            lower, upper = lower_k if lower_k > lower else lower, upper_k if upper_k < upper else upper
            k += 1
        if k == last:
            lower_k = upper_k = (total + (y[k] - offset) + end_duals[1]) / (count + 1)
            if not (lower_k < lower or lower_k > upper):
                upper_index, upper = last, lower_k
        is_down_jump = upper_k < lower
        stop, new_level = lower_index if is_down_jump else upper_index, offset + (lower if is_down_jump else upper)
        level = level if sign * (new_level - level) < 0 else new_level  # Rounding must not reverse a jump.
        u[np.uint64(start)] = u[np.uint64(min(start + 1, last))] = level  # Most segments are short, and skip the loop.
        for j in range(start + 2, stop + 1):
            u[np.uint64(j)] = level
        reread_count, start, sign = reread_count + k - stop, stop + 1, 1.0 - 2 * is_down_jump
        if stop == last:
            break
        dual = sign * weights[np.uint64(stop) * stride]
    return _Jump(start, sign, k)


@kernel
def _find_lowest_prefix(
    y: Floats, weights: Floats, start: int, stop: int, sign: float, left_weight: float
) -> tuple[int, float]:
    """Return the end of the prefix with the lowest level, and its mean relative to ``y[start]``.

    That prefix pools into one block, and finding it mispredicts fewer branches than pooling its points.
    """
    stride, offset, total, count = np.uint64(len(weights) > 1), y[np.uint64(start)], 0.0, 0.0
    lowest, end = np.inf, start + 1
    for k in range(start, stop):
        total, count = total + sign * (y[np.uint64(k)] - offset), count + 1
        level = (total + (weights[np.uint64(k) * stride] - left_weight)) / count
        end, lowest = k + 1 if level <= lowest else end, level if level < lowest else lowest
    total = 0.0
    for k in range(start + 1, end):
        total += y[np.uint64(k)] - offset
    return end, total / (end - start)


@kernel
def _pool_monotone_run(y: Floats, weights: Floats, right_dual: float, jump: _Jump, u: Floats, blocks: Floats) -> _Jump:
    """Solve the segments after ``jump`` that end in a jump of the same sign. Values are mirrored so that they increase.

    ``blocks[head:tail]`` is the isotonic regression of the unsolved points. Its first block is final once the
    cumulative residual from its level exceeds the weight. A point that is pooled with that block ends the run.
    """
    (start, sign, deciding_index), last, stride = jump, len(y) - 1, np.uint64(len(weights) > 1)
    offset, weight, end, mean_length = u[start - 1], weights[np.uint64(start - 1) * stride], start, 4.0
    head, tail, one = np.uint64(0), np.uint64(0), np.uint64(1)  # Unsigned indices skip the wraparound check.
    solved_level, residual_sum = 0.0, -weight  # The residuals of the unsolved points, from `solved_level`.
    while end <= last:
        first, left_weight = end, weight
        end, mean, count, inverse_count = first + 1, sign * (y[np.uint64(first)] - offset), 1.0, 1.0
        if mean_length > _MIN_PREFIX_BLOCK_LENGTH:
            stop = min(first + _PREFIX_WINDOW, last, last if first > deciding_index else deciding_index + 1)
            end, shift = _find_lowest_prefix(y, weights, first, stop, sign, left_weight)
            mean, count, inverse_count = mean + sign * shift, float(end - first), 1 / (end - first)
        weight = weights[np.uint64(end - 1) * stride] if end <= last else sign * right_dual
        level = mean + (weight - left_weight) * inverse_count
        while tail > head and level <= blocks[tail - one, _LEVEL]:
            tail -= one
            block = blocks[tail]
            inverse_count, left_weight = 1 / (count + block[_COUNT]), block[_LEFT_WEIGHT]
            mean, count = block[_MEAN] + (mean - block[_MEAN]) * (count * inverse_count), count + block[_COUNT]
            level = mean + (weight - left_weight) * inverse_count  # Apart from the mean, as huge weights would cancel.
        if tail == head and first > deciding_index:
            break
        block, tail, mean_length = blocks[tail], tail + one, 0.95 * mean_length + 0.05 * count
        block[_MEAN], block[_LEVEL], block[_COUNT], block[_LEFT_WEIGHT] = mean, level, count, left_weight
        for k in range(first, end):
            residual_sum += sign * (y[np.uint64(k)] - offset) - solved_level
            while k >= deciding_index:
                level = blocks[head, _LEVEL]
                shifted_sum = residual_sum - (level - solved_level) * (k + 1 - start)
                if not shifted_sum > (weights[np.uint64(k) * stride] if k < last else -weight):
                    break
                length = int(blocks[head, _COUNT])
                if start + length > k:  # The block needs a jump of the other sign.
                    return _Jump(start, sign, k)
                for j in range(start, start + length):
                    u[np.uint64(j)] = offset + sign * max(level, 0.0)
                start, head, solved_level, residual_sum = start + length, head + one, level, shifted_sum
    return _Jump(start, sign, deciding_index)
