"""Exact 1-D total-variation denoising in linear time, and its duality gap. The algorithms are in `tv_1d_kernels`."""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.result import State
from proxkit.core.threads import get_thread_count, map_range_chunks, map_threads
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array, Floats
from proxkit.design.base import make_readonly_view
from proxkit.engines.total_variation.tv_1d_kernels import solve_tv_rows

_MIN_PARALLEL_LENGTH = 100_000


def denoise_tv_1d(y: Array, weights: Floats | float, axis: int) -> Floats:
    """Minimize ``|u - y|^2 / 2 + sum(weights * |diff(u)|)`` along ``axis``, with one weight or one per edge."""
    if not np.any(weights):
        return np.array(y, dtype=np.float64)
    moved = np.moveaxis(y, axis, -1)
    lines = make_readonly_view(np.ascontiguousarray(moved, dtype=np.float64).reshape(-1, moved.shape[-1]))
    out, edge_weights = np.empty(lines.shape), np.array(weights, dtype=np.float64).reshape(-1)
    if len(lines) == 1 and lines.size >= _MIN_PARALLEL_LENGTH:
        _solve_in_halves(lines, edge_weights, out)
    else:
        cost = 48 * lines.size
        map_range_chunks(lambda a, b: _solve_rows(lines[a:b], edge_weights, (0.0, 0.0), out[a:b]), len(lines), cost)
    return np.moveaxis(out.reshape(moved.shape), -1, axis)


def _solve_rows(lines: Floats, weights: Floats, end_duals: tuple[float, float], out: Floats) -> None:
    solve_tv_rows(lines, weights, end_duals, out, np.empty((lines.shape[1], 4)))  # Only touched pages use memory.


def _solve_in_halves(lines: Floats, weights: Floats, out: Floats) -> None:
    """Solve the halves of one line in parallel. Then re-solve a window around the midpoint, between two jumps.

    The window grows until the jumps at both of its ends keep their signs, which proves optimality.
    """
    n, u = lines.shape[1], out[0]

    def solve_window(start: int, stop: int, end_duals: tuple[float, float] = (0.0, 0.0)) -> None:
        window_weights = weights if len(weights) == 1 else weights[start:stop]
        _solve_rows(lines[0, start:stop][None], window_weights, end_duals, u[start:stop][None])

    def get_dual(i: int) -> float:
        return float(np.sign(u[i] - u[i - 1]) * weights[min(i - 1, len(weights) - 1)]) if 0 < i < n else 0.0

    map_threads(lambda half: solve_window(*half), [(0, n // 2), (n // 2, n)], get_thread_count())
    start = stop = n // 2
    while True:
        margin = 2 * (stop - start) + 64
        start, stop = _find_next_jump(u, max(start - margin, 0), -1), _find_next_jump(u, min(stop + margin, n), 1)
        left_dual, right_dual = get_dual(start), get_dual(stop)
        solve_window(start, stop, (left_dual, right_dual))
        if left_dual * get_dual(start) >= 0 and right_dual * get_dual(stop) >= 0:
            return


@kernel
def _find_next_jump(u: Floats, index: int, step: int) -> int:
    while 0 < index < len(u) and u[index] == u[index - 1]:
        index += step
    return index


def certify_tv_1d(y: Floats, weights: Floats | float, u: Floats, bounds: tuple[float, float]) -> State:
    """Clip ``u`` to ``bounds``, and compute its gap at the dual point that its residuals and jumps imply."""
    edge_weights = np.array(weights, dtype=np.float64).reshape(-1)
    fun, gap, magnitude = _compute_objective_and_gap(make_readonly_view(y), edge_weights, u, *bounds)
    clipped = u if np.isinf(bounds).all() else np.clip(u, *bounds)
    return State(clipped, fun, gap=gap, rounding_error=ROUNDING_RTOL * magnitude)


@kernel
def _compute_objective_and_gap(
    y: Floats, weights: Floats, u: Floats, lower: float, upper: float
) -> tuple[float, float, float]:
    """Return the objective, the gap, and the magnitude to which the objective's rounding error is proportional.

    Clipping ``u`` keeps the Fenchel-Young gap of each edge at zero, and increases no dual residual. The rounding error
    of a segment's value is spread over its points. Assigned to the last edge, it would be overcounted by a factor of
    the segment's length.
    """
    fun = gap = magnitude = dual = 0.0
    start, stride = 0, len(weights) > 1
    while start < len(y):
        stop, value, residual_sum = start + 1, u[start], u[start] - y[start]
        while stop < len(y) and u[stop] == value:
            stop, residual_sum = stop + 1, residual_sum + (value - y[stop])
        clipped, final_dual = min(max(value, lower), upper), 0.0
        if stop < len(y):
            final_dual = np.copysign(weights[(stop - 1) * stride], u[stop] - value)
            fun += abs(final_dual * (min(max(u[stop], lower), upper) - clipped))
        correction = (final_dual - dual - residual_sum) / (stop - start)
        for k in range(start, stop):
            previous, dual = dual + (value - y[k]), final_dual
            if k < stop - 1:
                dual = min(max(previous + correction, -weights[k * stride]), weights[k * stride])
            fun += (clipped - y[k]) ** 2 / 2
            gap += (dual - previous) ** 2 / 2
            magnitude += abs(value) * (abs(value - y[k]) + ROUNDING_RTOL * abs(value))
        start = stop
    return fun, gap, magnitude
