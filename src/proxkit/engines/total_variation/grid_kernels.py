"""Compiled passes of the Chambolle-Pock method over an image of shape (outer, middle, channels, inner).

A 2-D image has one middle index. ``state`` has shape (outer, middle, channels, field, padded inner), and each of its
lines starts on a cache line, after `PAD` zeros. There is one dual field per axis, in the order outer, inner, middle
(the last only for a volume). Each dual is zero at the last index of its axis, so the index -1 reads the zero that
the divergence needs before the first index.
"""

from typing import Any, NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.pointwise import (
    clip_value,
    compute_data_term_and_gap,
    compute_primal_update,
    compute_projection_factor,
)

PAD = 16
DATA, PRIMAL, EXTRAPOLATED, DUALS = 0, 1, 2, 3  # Indices along the field axis.


class GridConstants(NamedTuple):
    """The floats have the working precision, since a literal would promote float32 arithmetic to float64."""

    inner_count: int
    is_isotropic: bool
    border_width: int  # The number of last outer and inner indices whose duals stay zero: 0 or 1.
    fixes_observed: bool
    lower: float
    upper: float
    zero: float
    one: float


@kernel
def _get_neighbor_index(state: Array, field: int, i: int, m: int, c: int, axis: int, length: int) -> tuple[Any, ...]:
    """Index the next line along ``axis``. At the border that is the line itself, or one entry shorter if inner."""
    i, m = min(i + (axis == 0), len(state) - 1), min(m + (axis == 2), state.shape[1] - 1)
    return i, m, c, field, slice(PAD + (axis == 1), PAD + length)


@vector_kernel
def _update_dual(state: Array, i: int, m: int, sigma: float, constants: GridConstants, scratch: Array) -> None:
    """Take the projected dual ascent step on the lines at the outer index ``i`` and the middle index ``m``."""
    inner_count, is_isotropic, border_width, _, _, _, zero, one = constants
    channel_count, axis_count = state.shape[2], state.shape[3] - DUALS
    for axis in range(axis_count):
        squares = scratch[0 if is_isotropic else axis]
        for c in range(channel_count):
            u_line, dual = state[i, m, c, EXTRAPOLATED, PAD:], state[i, m, c, DUALS + axis, PAD:]
            neighbors = state[_get_neighbor_index(state, EXTRAPOLATED, i, m, c, axis, inner_count)]
            carry = one if c > 0 or (is_isotropic and axis > 0) else zero
            for j in range(min(len(neighbors), inner_count - border_width)):
                dual[j] = ascended = dual[j] + sigma * (neighbors[j] - u_line[j])
                squares[j] = carry * squares[j] + ascended * ascended
    for axis in range(axis_count):
        factors = scratch[0 if is_isotropic else axis]
        for j in range(inner_count - (axis == 1) if axis == 0 or not is_isotropic else 0):
            factors[j] = compute_projection_factor(factors[j], one)
        for c in range(channel_count):
            dual = state[i, m, c, DUALS + axis, PAD:]
            for j in range(inner_count):
                dual[j] *= factors[j]


@vector_kernel
def _update_dual_grayscale(line: Array, next_outer: Array, sigma: float, constants: GridConstants) -> None:
    """A single-pass `_update_dual` for a 2-D image with one channel."""
    inner_count, one = constants.inner_count, constants.one
    u_line, next_inner = line[EXTRAPOLATED, PAD:], line[EXTRAPOLATED, PAD + 1 :]
    outer_dual, inner_dual = line[DUALS, PAD:], line[DUALS + 1, PAD:]
    u_line[inner_count] = u_line[inner_count - 1]
    inner_count -= constants.border_width
    if constants.is_isotropic:
        for j in range(inner_count):
            a = outer_dual[j] + sigma * (next_outer[j] - u_line[j])
            b = inner_dual[j] + sigma * (next_inner[j] - u_line[j])
            factor = compute_projection_factor(a * a + b * b, one)
            outer_dual[j], inner_dual[j] = a * factor, b * factor
    else:
        for j in range(inner_count):
            a = outer_dual[j] + sigma * (next_outer[j] - u_line[j])
            b = inner_dual[j] + sigma * (next_inner[j] - u_line[j])
            outer_dual[j], inner_dual[j] = clip_value(a, -one, one), clip_value(b, -one, one)


@vector_kernel
def _update_primal(
    line: Array, mask: Array | None, incoming: Array, tau: float, theta: float, constants: GridConstants
) -> None:
    """Take the primal prox step and extrapolate. ``incoming`` holds the divergence terms that are not in ``line``."""
    inner_count, _, _, fixes_observed, lower, upper, _, one = constants
    y, u, extrapolated = line[DATA, PAD:], line[PRIMAL, PAD:], line[EXTRAPOLATED, PAD:]
    outer_dual, inner_dual, previous_inner_dual = line[DUALS, PAD:], line[DUALS + 1, PAD:], line[DUALS + 1, PAD - 1 :]
    for j in range(inner_count):
        divergence = outer_dual[j] - incoming[j] + inner_dual[j] - previous_inner_dual[j]
        is_observed = True if mask is None else mask[j]
        u_next = clip_value(compute_primal_update(u[j], divergence, y[j], is_observed, tau, one), lower, upper)
        if mask is not None:
            observed_value = y[j]
            u_next = observed_value if is_observed & fixes_observed else u_next
        extrapolated[j], u[j] = u_next + theta * (u_next - u[j]), u_next


@vector_kernel
def run_iterations(state: Array, mask: Array | None, steps: Array, constants: GridConstants, scratch: Array) -> None:
    """Run one iteration per row ``(tau, sigma, theta)`` of ``steps``, at unit weight.

    The iterations are time-skewed to reuse the cache: each lags the previous one by one outer and one middle index,
    and a volume is traversed in strips along its middle axis.
    """
    (outer_count, middle_count, channel_count), inner_count = state.shape[:3], constants.inner_count
    front_count, strip_width = outer_count + len(steps) - 1, len(steps)
    for tile in range(front_count * ((middle_count + 2 * strip_width - 2) // strip_width)):
        front, strip_start = tile % front_count, tile // front_count * strip_width
        for t in range(max(front - outer_count + 1, 0), min(front + 1, len(steps))):
            i, tau, sigma, theta = front - t, steps[t, 0], steps[t, 1], steps[t, 2]
            for m in range(max(strip_start - t, 0), min(strip_start + strip_width - t, middle_count)):
                if i >= outer_count - constants.border_width:
                    pass
                elif middle_count == channel_count == 1:
                    next_outer = state[_get_neighbor_index(state, EXTRAPOLATED, i, 0, 0, 0, inner_count)]
                    _update_dual_grayscale(state[i, 0, 0], next_outer, sigma, constants)
                else:
                    _update_dual(state, i, m, sigma, constants, scratch)
                for c in range(channel_count):
                    line, incoming = state[i, m, c], state[i - 1, m, c, DUALS, PAD:]
                    if middle_count > 1:
                        previous_outer, incoming = incoming, scratch[3]
                        middle_dual, previous_middle = line[DUALS + 2, PAD:], state[i, m - 1, c, DUALS + 2, PAD:]
                        for j in range(inner_count):
                            incoming[j] = previous_outer[j] + previous_middle[j] - middle_dual[j]
                    if mask is None:
                        _update_primal(line, None, incoming, tau, theta, constants)
                    else:
                        _update_primal(line, mask[i, m, c], incoming, tau, theta, constants)


@vector_kernel
def compute_objective_and_gap(
    y: Floats,
    mask: Array | None,
    state: Array,
    rows: tuple[int, int],
    constants: GridConstants,
    dual_scale: float,
    scratch: Floats,
) -> tuple[float, float]:
    """Return the float64 objective and gap over the outer indices ``rows``, for the duals times ``dual_scale``."""
    (middle_count, channel_count, inner_count), axis_count, divergence = y.shape[1:], state.shape[3] - DUALS, scratch[3]
    is_isotropic, lower, upper = constants.is_isotropic, constants.lower, constants.upper
    fun, gap, border_width = 0.0, 0.0, constants.border_width
    for i in range(rows[0], rows[1]):
        for m in range(middle_count):
            for j in range(inner_count):
                scratch[0, j] = scratch[1, j] = scratch[2, j] = 0.0
            for c in range(channel_count):
                u_line, data = state[i, m, c, PRIMAL, PAD:], y[i, m, c]
                for j in range(inner_count):
                    divergence[j] = 0.0
                for axis in range(axis_count):
                    dual, squares = state[i, m, c, DUALS + axis, PAD:], scratch[0 if is_isotropic else axis]
                    neighbors = state[_get_neighbor_index(state, PRIMAL, i, m, c, axis, inner_count)]
                    previous_dual = state[i - (axis == 0), m - (axis == 2), c, DUALS + axis, PAD - (axis == 1) :]
                    for j in range(len(neighbors)):
                        difference = np.float64(neighbors[j]) - np.float64(u_line[j])
                        squares[j] += difference * difference
                        gap -= dual_scale * difference * dual[j]
                    for j in range(inner_count):
                        divergence[j] += dual_scale * (np.float64(dual[j]) - np.float64(previous_dual[j]))
                for j in range(inner_count):
                    value, is_observed = np.float64(u_line[j]), True if mask is None else mask[i, m, c, j]
                    is_fixed, target = is_observed & constants.fixes_observed, data[j]
                    low, high = target if is_fixed else lower, target if is_fixed else upper
                    terms = compute_data_term_and_gap(value, divergence[j], target, is_observed ^ is_fixed, low, high)
                    fun, gap = fun + terms[0], gap + terms[1]
            variation = 0.0
            for axis in range(1 if is_isotropic else axis_count):
                squares = scratch[axis]
                for j in range(inner_count - border_width if i < len(state) - border_width else 0):
                    variation += np.sqrt(squares[j])
            fun, gap = fun + variation, gap + variation
    return fun, gap
