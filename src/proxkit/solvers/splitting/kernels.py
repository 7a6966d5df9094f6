"""Compiled vector passes of the splitting methods, on flat float64 arrays. A coefficient is a float or an array."""

import math

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats, Indices

_GROUP_CHUNK_SIZE = 1024  # Entries per row whose sums of squares stay in the L1 cache.


@kernel
def _get_entry(values: Array, index: int) -> float:
    return values if isinstance(values, float) else values[index]


@vector_kernel
def combine_vectors(a: Array, u: Floats, b: Array, v: Floats, c: float, w: Array, out: Floats) -> None:
    """``out = a * u + b * v + c * w``."""
    for i in range(len(out)):
        out[i] = _get_entry(a, i) * u[i] + _get_entry(b, i) * v[i] + c * _get_entry(w, i)


@kernel
def combine_duals(
    a: float, step: Array, v: Floats, point: Floats, b: float, dual: Floats, c: float, anchor: Floats, out: Floats
) -> None:
    """``out = a * step * (v - point) + b * dual + c * anchor``."""
    for i in range(len(out)):
        out[i] = a * _get_entry(step, i) * (v[i] - point[i]) + b * dual[i] + c * anchor[i]


@kernel
def compute_elastic_net_prox(
    v: Floats, center: Array, threshold: Array, shrinkage: Array, lower: Array, upper: Array, out: Floats
) -> None:
    """Soft-threshold ``v - center``, multiply by ``shrinkage``, add ``center`` and clip."""
    for i in range(len(out)):
        offset, radius = v[i] - _get_entry(center, i), _get_entry(threshold, i)
        value = (offset - min(max(offset, -radius), radius)) * _get_entry(shrinkage, i) + _get_entry(center, i)
        value = _get_entry(lower, i) if value < _get_entry(lower, i) else value
        out[i] = _get_entry(upper, i) if value > _get_entry(upper, i) else value


@vector_kernel
def compute_group_prox(v: Floats, thresholds: Floats, width: int, factors: Floats, out: Floats) -> None:
    """Block soft thresholding of ``v``, viewed with the shape ``(rows, groups, width)``. ``factors`` is scratch."""
    row_length, chunk_size = len(thresholds) * width, max(_GROUP_CHUNK_SIZE // width, 1)
    for first in range(0, len(thresholds), chunk_size):
        radii = thresholds[first : first + chunk_size]
        chunk = factors[: len(radii) * width]
        for j in range(len(chunk)):
            chunk[j] = 0.0
        for start in range(first * width, len(v), row_length):
            source = v[start:]
            for j in range(len(chunk)):
                chunk[j] += source[j] * source[j]
        _convert_squares_to_factors(chunk, radii, width)
        for start in range(first * width, len(v), row_length):
            source, target = v[start:], out[start:]
            for j in range(len(chunk)):
                target[j] = source[j] * chunk[j]


@kernel
def _compute_shrinkage_factor(squared_norm: float, radius: float) -> float:
    norm = math.sqrt(squared_norm)
    return (norm - radius) / norm if norm > radius else 0.0


@kernel
def _convert_squares_to_factors(squares: Floats, radii: Floats, width: int) -> None:
    if width == 1:  # A separate loop, so that it vectorizes.
        for j in range(len(radii)):
            squares[j] = _compute_shrinkage_factor(squares[j], radii[j])
        return
    for group in range(len(radii)):
        first, total = np.uint64(group * width), 0.0
        for j in range(np.uint64(width)):
            total += squares[first + j]
        factor = _compute_shrinkage_factor(total, radii[group])
        for j in range(np.uint64(width)):
            squares[first + j] = factor


@kernel
def find_diagonal_runs(
    indptr: Indices, indices: Indices, data: Floats, run_indices: Indices, runs: Indices, values: Floats
) -> int:
    """Encode a sorted CSR matrix as runs ``(row, column, length)`` of one value along a diagonal.

    Returns their number, or -1 if ``runs`` is too short. ``run_indices`` is scratch, with one entry per nonzero.
    """
    count = 0
    for row in range(len(indptr) - 1):
        above, start = np.intp(indptr[max(row - 1, 0)]), np.intp(indptr[row])
        for k in range(start, np.intp(indptr[row + 1])):
            while above < start and indices[above] + 1 < indices[k]:
                above += 1
            if above < start and indices[above] + 1 == indices[k] and data[above] == data[k]:
                run_indices[k] = run_indices[above]
                runs[run_indices[k], 2] += 1
            elif count == len(values):
                return -1
            else:
                runs[count, 0], runs[count, 1], runs[count, 2], values[count] = row, indices[k], 1, data[k]
                run_indices[k] = count
                count += 1
    return count


@vector_kernel
def add_run_product(runs: Indices, values: Floats, x: Floats, out: Floats) -> None:
    """``out += A x`` for the matrix that `find_diagonal_runs` encoded."""
    for k in range(len(values)):
        source, target, value = x[runs[k, 1] :], out[runs[k, 0] :], values[k]
        for j in range(runs[k, 2]):
            target[j] += value * source[j]


@vector_kernel
def add_csr_product(indptr: Indices, indices: Indices, data: Floats, x: Floats, out: Floats) -> None:
    """``out += A x``. The indices are unsigned, which omits the test for negative ones."""
    for row in range(len(out)):
        total = 0.0
        for k in range(indptr[row], indptr[row + 1]):
            total += data[k] * x[indices[k]]
        out[row] += total


@kernel
def add_edge_product(tails: Indices, heads: Indices, weights: Floats, x: Floats, out: Floats) -> None:
    """``out += A x`` for a weighted incidence matrix."""
    for edge in range(len(out)):
        out[edge] += weights[edge] * (x[tails[edge]] - x[heads[edge]])


@kernel
def add_edge_adjoint(tails: Indices, heads: Indices, weights: Floats, y: Floats, out: Floats) -> None:
    for edge in range(len(y)):
        flow = weights[edge] * y[edge]
        out[tails[edge]] += flow
        out[heads[edge]] -= flow


@kernel
def _find_root(parents: Indices, node: Array) -> Array:
    while parents[node] != node:
        parents[node] = parents[parents[node]]  # Path halving.
        node = parents[node]
    return node


@kernel
def merge_components(tails: Indices, heads: Indices, is_tied: Array, parents: Indices) -> None:
    """Join the ends of each tied edge in the union-find forest ``parents``, and point every node at its root."""
    for edge in range(len(is_tied)):
        if is_tied[edge]:
            first, second = _find_root(parents, np.intp(tails[edge])), _find_root(parents, np.intp(heads[edge]))
            parents[max(first, second)] = min(first, second)
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]  # A parent has a smaller index, so it is already final.
