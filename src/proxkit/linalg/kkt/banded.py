"""LU factorization with scaled partial pivoting of an augmented system with a narrow band.

Either form of the normal equations squares a condition number that, for differences of order two and above, grows as a
power of the longest active segment. Pivoting on the augmented form does not, and a narrow band makes it cheap. LAPACK's
``gbtrf`` makes several BLAS calls per column, which dominate at these bandwidths.

Golub and Van Loan (2013), Matrix Computations, section 4.3.
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.linalg.kkt.augmented import AugmentedGraph, invert_permutation
from proxkit.linalg.kkt.ordering import compute_cuthill_mckee_order

MAX_BANDWIDTH = 10
_MAX_REORDERED_BANDWIDTH = 4  # A natural ordering that is at least this narrow is kept.


def find_band_order(graph: AugmentedGraph) -> tuple[Indices, int] | None:
    """Return an ordering and its bandwidth, or None if none was found within `MAX_BANDWIDTH`."""
    if (max_degree := int(graph.degrees.max(initial=0))) > 2 * MAX_BANDWIDTH:
        return None
    # The natural ordering puts each row at the mean of its columns.
    n, heads, tails = graph.stack.column_count, graph.heads, graph.tails
    keys = np.bincount(heads, tails, graph.node_count) / np.maximum(graph.degrees, 1)
    keys[:n] = np.arange(n)
    order = np.argsort(keys, kind="stable")
    positions = invert_permutation(order)
    bandwidth = int(np.abs(positions[heads] - positions[tails]).max(initial=0))
    if bandwidth > max(_MAX_REORDERED_BANDWIDTH, max_degree):
        reordering = compute_cuthill_mckee_order(heads, tails, graph.node_count, MAX_BANDWIDTH)
        if reordering[1] < bandwidth:
            order, bandwidth = reordering
    return (order, bandwidth) if bandwidth <= MAX_BANDWIDTH else None


class BandedFactor:
    """Entry ``(i, j)`` is stored at ``3 * bandwidth * i + j + bandwidth``, which leaves space for the row swaps."""

    def __init__(self, graph: AugmentedGraph, order: Indices, bandwidth: int) -> None:
        self.order, self._bandwidth, positions = order, bandwidth, invert_permutation(order)
        self.linked_entries = np.empty(0, np.intp)  # Pivoting makes the multiplier form unnecessary.
        self._heads, self._tails = positions[graph.heads], positions[graph.tails]
        self._band = np.empty((3 * bandwidth + 1) * len(order))
        self._pivot_offsets, self._row_norms = np.empty(len(order), np.uint8), np.empty(len(order))

    def update_values(self, diagonal: Floats, edge_values: Floats) -> None:
        """Factorize."""
        self._band.fill(0.0)
        _assemble_band(self._band, self._bandwidth, diagonal, self._heads, self._tails, edge_values, self._row_norms)
        if not _factorize_band(self._band, self._bandwidth, self._row_norms, self._pivot_offsets):
            raise np.linalg.LinAlgError("the banded KKT matrix is singular or not finite")

    def solve_in_place(self, rhs: Floats) -> None:
        """Overwrite ``rhs`` with the solution."""
        _solve_band(self._band, self._bandwidth, self._pivot_offsets, rhs)


@kernel
def _assemble_band(
    band: Floats, bandwidth: int, diagonal: Floats, heads: Indices, tails: Indices, values: Floats, row_norms: Floats
) -> None:
    stride = 3 * bandwidth
    for i, value in enumerate(diagonal):
        band[stride * i + i + bandwidth], row_norms[i] = value, abs(value)
    for e, value in enumerate(values):
        i, j = heads[e], tails[e]
        band[stride * i + j + bandwidth] = band[stride * j + i + bandwidth] = value
        row_norms[i], row_norms[j] = max(row_norms[i], abs(value)), max(row_norms[j], abs(value))


@kernel
def _factorize_band(band: Floats, bandwidth: int, row_norms: Floats, pivot_offsets: np.ndarray) -> bool:
    """Store the reciprocals of the pivots on the diagonal. The unsigned indices skip Numba's wraparound check."""
    n, stride, last_column = len(row_norms), 3 * bandwidth, 0
    for k in range(n):
        start, height, offset = stride * k + k + bandwidth, min(bandwidth, n - 1 - k), 0
        largest, largest_norm = abs(band[start]), row_norms[k]
        for i in range(1, height + 1):
            candidate, norm = abs(band[np.uint64(start + stride * i)]), row_norms[np.uint64(k + i)]
            if candidate * largest_norm > largest * norm:
                largest, largest_norm, offset = candidate, norm, i
        if not 0 < largest < np.inf:
            return False
        last_column = min(max(last_column, k + offset + bandwidth), n - 1)
        pivot_offsets[k], row_norms[k + offset] = offset, row_norms[k]
        if offset:
            for j in range(start, start + last_column - k + 1):
                upper, lower = np.uint64(j), np.uint64(j + stride * offset)
                band[upper], band[lower] = band[lower], band[upper]
        band[start] = reciprocal = 1 / band[start]
        for i in range(1, height + 1):
            row = start + stride * i
            if band[np.uint64(row)] != 0:
                band[np.uint64(row)] = factor = band[np.uint64(row)] * reciprocal
                for j in range(1, last_column - k + 1):
                    band[np.uint64(row + j)] -= factor * band[np.uint64(start + j)]
    return True


@kernel
def _solve_band(band: Floats, bandwidth: int, pivot_offsets: np.ndarray, x: Floats) -> None:
    n, stride = len(x), 3 * bandwidth
    for k in range(n):
        start, pivot_row = stride * k + k + bandwidth, np.uint64(k + pivot_offsets[k])
        value = x[pivot_row]
        x[pivot_row], x[k] = x[k], value
        for i in range(1, min(bandwidth, n - 1 - k) + 1):
            x[np.uint64(k + i)] -= band[np.uint64(start + stride * i)] * value
    for k in range(n - 1, -1, -1):
        start, value = stride * k + k + bandwidth, x[np.uint64(k)]
        for j in range(min(2 * bandwidth, n - 1 - k), 0, -1):  # The most recent unknown last, to shorten the latency.
            value -= band[np.uint64(start + j)] * x[np.uint64(k + j)]
        x[np.uint64(k)] = value * band[np.uint64(start)]
