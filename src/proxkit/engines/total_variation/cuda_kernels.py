"""GPU kernels of total variation, on images of shape (channels, points) and fields of shape (axes, channels, points).

``outer_stride`` and ``middle_stride`` are the distances between neighbors along the first two spatial axes, or 1 for
an absent axis. ``grid`` is the tuple ``(point_count, outer_stride, middle_stride)``.

Points are indexed as ``uint32``, which drops the test for negative indices and most 64-bit arithmetic. In a reduction
each thread writes its own partial sums, so the result is deterministic.
"""

import functools
import math
from typing import Any

import numpy as np

from proxkit.backends.cuda_kernel import cuda
from proxkit.core.types import Array
from proxkit.engines.total_variation.pointwise import (
    clip_value,
    compute_data_term_and_gap,
    compute_primal_update,
    compute_projection_factor,
)

# Indices along the first axis of the Chambolle-Pock state. Each of its two buffers holds the extrapolated image and
# then one dual per axis. A last field holds the mask, if there is one.
DATA, PRIMAL, FIRST_BUFFER = 0, 1, 2

type _Grid = tuple[int, int, int]


def _get_neighbor_offsets(point: int, axis: int, grid: _Grid) -> tuple[Any, Any]:
    """Return the distances to the previous and the next point along ``axis``, which are zero at its border."""
    point_count, outer_stride, middle_stride = grid
    span = point_count if axis == 0 else outer_stride if axis == 1 else middle_stride
    stride = outer_stride if axis == 0 else middle_stride if axis == 1 else 1
    position = np.int32(point) if axis == 0 else np.int32(np.uint32(point) % np.uint32(span))
    # A conditional expression inside the tuple would be compiled to local memory.
    return stride * (position >= np.int32(stride)), stride * (position < np.int32(span - stride))


def _ascend_dual(state: Array, source: int, channel: int, point: int, axis: int, offset: int, sigma: float) -> float:
    difference = state[source, channel, np.uint32(point + offset)] - state[source, channel, np.uint32(point)]
    return state[source + 1 + axis, channel, np.uint32(point)] + sigma * difference


def _compute_dual_factor(state: Array, point: int, axis: int, offset: int, context: Any) -> float:
    """Return the projection factor of the ascended dual along ``axis``, on which the next point is at ``offset``."""
    axis_count, channel_count, is_isotropic, _, offsets, source, sigma, one = context
    squared_norm = one - one
    for other_axis in range(axis_count):
        if is_isotropic or other_axis == axis:
            other_offset = offset if other_axis == axis else offsets[other_axis]
            for channel in range(channel_count):
                dual = _ascend_dual(state, source, channel, point, other_axis, other_offset, sigma)
                squared_norm += dual * dual
    return compute_projection_factor(squared_norm, one)


def _compute_dual_factors(state: Array, point: int, axis: int, context: Any) -> tuple[float, float]:
    """Return the projection factors along ``axis`` at ``point`` and at the previous point, if there is one."""
    shift, offset = context[3][axis], context[4][axis]
    previous_factor = _compute_dual_factor(state, point - shift, axis, shift, context)
    if shift == 0:
        previous_factor -= previous_factor
    return _compute_dual_factor(state, point, axis, offset, context), previous_factor


def _compute_duals(state: Array, channel: int, point: int, axis: int, factors: Any, context: Any) -> Any:
    """Return the new dual along ``axis`` at ``point``, and that axis's term of the divergence."""
    shift, offset, source, sigma = context[3][axis], context[4][axis], context[5], context[6]
    dual = factors[0] * _ascend_dual(state, source, channel, point, axis, offset, sigma)
    return dual, dual - factors[1] * _ascend_dual(state, source, channel, point - shift, axis, shift, sigma)


@functools.cache
def specialize_iteration(axis_count: int, channel_count: int, is_isotropic: bool) -> Any:
    """Return the kernel of one Chambolle-Pock iteration. With these constants, its loops unroll into registers."""

    def run_iteration(
        state: Array, outer_stride: int, middle_stride: int, source: int, target: int, mask_field: int,
        tau: float, sigma: float, theta: float, radius: float, one: float,
    ) -> None:  # fmt: skip
        """Each thread recomputes the duals of the previous points, so that one pass over memory suffices."""
        point, grid = cuda.grid(1), (state.shape[2], outer_stride, middle_stride)
        while point < grid[0]:
            outer, middle = _get_neighbor_offsets(point, 0, grid), _get_neighbor_offsets(point, 1, grid)
            inner = _get_neighbor_offsets(point, 2, grid)
            shifts, offsets = (outer[0], middle[0], inner[0]), (outer[1], middle[1], inner[1])
            context = axis_count, channel_count, is_isotropic, shifts, offsets, source, sigma, one
            index, outer_factors = np.uint32(point), _compute_dual_factors(state, point, 0, context)
            middle_factors = _compute_dual_factors(state, point, 1, context) if axis_count > 1 else outer_factors
            inner_factors = _compute_dual_factors(state, point, 2, context) if axis_count > 2 else outer_factors
            for channel in range(channel_count):
                # All loads precede the stores, which the compiler must assume to alias them.
                u, y = state[PRIMAL, channel, index], state[DATA, channel, index]
                is_observed = mask_field == 0 or state[mask_field, channel, index] == one
                outer_dual, divergence = _compute_duals(state, channel, point, 0, outer_factors, context)
                if axis_count > 1:
                    middle_dual, term = _compute_duals(state, channel, point, 1, middle_factors, context)
                    divergence += term
                    if axis_count > 2:
                        inner_dual, term = _compute_duals(state, channel, point, 2, inner_factors, context)
                        divergence += term
                        state[target + 3, channel, index] = inner_dual
                    state[target + 2, channel, index] = middle_dual
                state[target + 1, channel, index] = outer_dual
                u_next = clip_value(compute_primal_update(u, divergence, y, is_observed, tau, one), -radius, radius)
                state[PRIMAL, channel, index], state[target, channel, index] = u_next, u_next + theta * (u_next - u)
            point += cuda.gridsize(1)

    return run_iteration


def sum_objective_and_gap(
    sums: Array, y: Array, state: Array, outer_stride: int, middle_stride: int, source: int, mask_field: int,
    axis_count: int, is_isotropic: bool, radius: float, dual_scale: float,
) -> None:  # fmt: skip
    """Sum the float64 objective and gap of the Chambolle-Pock state, for its duals times ``dual_scale``."""
    point, grid, fun, gap = cuda.grid(1), (state.shape[2], outer_stride, middle_stride), 0.0, 0.0
    while point < grid[0]:
        index = np.uint32(point)
        for channel in range(state.shape[1]):
            u, divergence = np.float64(state[PRIMAL, channel, index]), 0.0
            for axis in range(axis_count):
                shift, offset = _get_neighbor_offsets(point, axis, grid)
                dual = np.float64(state[source + 1 + axis, channel, index])
                previous_dual = np.float64(state[source + 1 + axis, channel, np.uint32(point - shift)])
                divergence += dual_scale * (dual - previous_dual if shift > 0 else dual)
                gap -= dual_scale * dual * (np.float64(state[PRIMAL, channel, np.uint32(point + offset)]) - u)
            is_observed = mask_field == 0 or state[mask_field, channel, index] > 0
            terms = compute_data_term_and_gap(u, divergence, y[channel, index], is_observed, -radius, radius)
            fun, gap = fun + terms[0], gap + terms[1]
        variation = _compute_variation(state[PRIMAL], point, grid, axis_count, is_isotropic)
        fun, gap = fun + variation, gap + variation
        point += cuda.gridsize(1)
    sums[0, cuda.grid(1)], sums[1, cuda.grid(1)] = fun, gap


def _compute_variation(u: Array, point: int, grid: _Grid, axis_count: int, is_isotropic: bool) -> float:
    variation = squared_norm = 0.0
    for axis in range(axis_count):
        next_index = np.uint32(point + _get_neighbor_offsets(point, axis, grid)[1])
        for channel in range(u.shape[0]):
            difference = np.float64(u[channel, next_index]) - np.float64(u[channel, np.uint32(point)])
            squared_norm += difference * difference
        if not is_isotropic or axis == axis_count - 1:
            variation, squared_norm = variation + math.sqrt(squared_norm), 0.0
    return variation


def sum_variation(
    sums: Array, u: Array, outer_stride: int, middle_stride: int, axis_count: int, is_isotropic: bool
) -> None:
    point, grid, variation = cuda.grid(1), (u.shape[1], outer_stride, middle_stride), 0.0
    while point < grid[0]:
        variation += _compute_variation(u, point, grid, axis_count, is_isotropic)
        point += cuda.gridsize(1)
    sums[0, cuda.grid(1)] = variation


def apply_gradient_adjoint(out: Array, field: Array, outer_stride: int, middle_stride: int) -> None:
    """``field`` must be zero at the last index of each axis."""
    point, grid = cuda.grid(1), (out.shape[1], outer_stride, middle_stride)
    while point < grid[0]:
        index = np.uint32(point)
        for channel in range(out.shape[0]):
            total = field[0, channel, index] - field[0, channel, index]
            for axis in range(field.shape[0]):
                shift = _get_neighbor_offsets(point, axis, grid)[0]
                total -= field[axis, channel, index]
                if shift > 0:
                    total += field[axis, channel, np.uint32(point - shift)]
            out[channel, index] = total
        point += cuda.gridsize(1)


def update_dual_field(
    new_dual: Array, new_trial: Array, dual: Array, trial: Array, u: Array, outer_stride: int, middle_stride: int,
    group_size: int, radius: float, dual_weight: float, trial_weight: float, image_weight: float,
    result_weight: float, argument_weight: float, previous_weight: float,
) -> None:  # fmt: skip
    """Apply a `DualUpdate` to a field. Each group of ``group_size`` axes is projected onto the ball of ``radius``."""
    point, grid = cuda.grid(1), (u.shape[1], outer_stride, middle_stride)
    while point < grid[0]:
        index, first_axis = np.uint32(point), 0
        while first_axis < dual.shape[0]:
            squared_norm = radius - radius
            for axis in range(first_axis, first_axis + group_size):
                next_index = np.uint32(point + _get_neighbor_offsets(point, axis, grid)[1])
                for channel in range(u.shape[0]):
                    argument = dual_weight * dual[axis, channel, index] + trial_weight * trial[axis, channel, index]
                    argument += image_weight * (u[channel, next_index] - u[channel, index])
                    new_trial[axis, channel, index], squared_norm = argument, squared_norm + argument * argument
            factor = compute_projection_factor(squared_norm, radius)
            for axis in range(first_axis, first_axis + group_size):
                for channel in range(u.shape[0]):
                    argument, previous = new_trial[axis, channel, index], dual[axis, channel, index]
                    new_dual[axis, channel, index] = result = factor * argument
                    new_trial[axis, channel, index] = (
                        result_weight * result + argument_weight * argument + previous_weight * previous
                    )
            first_axis += group_size
        point += cuda.gridsize(1)
