"""Fill-reducing and bandwidth-reducing orderings of a graph, and the size of its Cholesky factor.

Amestoy, Davis and Duff (1996), "An approximate minimum degree ordering algorithm" (AMD), as implemented by feral.
Cuthill and McKee (1969), "Reducing the bandwidth of sparse symmetric matrices".
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Indices
from proxkit.linalg.kkt.rows import compute_offsets

_MAX_EDGE_COUNT = 1_000_000  # Beyond these limits, AMD can take more than about a second.
_MAX_SEPARATOR_SIZE = 15_000
_MIN_SCREENED_NODE_COUNT = 40_000
_MAX_BAND_FILL, _MIN_FILLED_BANDWIDTH = 4, 16  # Entries of the band per edge. AMD is fast on a sparser graph.


class Fill(NamedTuple):
    """The size of a factor. ``flop_count`` is the sum of the squared column counts."""

    entry_count: float
    flop_count: float


class FillAnalysis:
    """Nodes that are adjacent to most others are ordered last, and excluded from the search."""

    def __init__(self, heads: Indices, tails: Indices, node_count: int) -> None:
        keys = np.sort(np.minimum(heads, tails) << 32 | np.maximum(heads, tails))
        keys = keys[np.diff(keys, prepend=-1) != 0]
        heads, tails = keys & 0xFFFFFFFF, keys >> 32
        is_dense = np.bincount(heads, minlength=node_count) + np.bincount(tails, minlength=node_count) > node_count / 2
        self._sparse_nodes, self._dense_nodes = np.flatnonzero(~is_dense), np.flatnonzero(is_dense)
        if len(self._dense_nodes):
            mask, labels = ~(is_dense[heads] | is_dense[tails]), np.cumsum(~is_dense) - 1
            heads, tails = labels[heads[mask]], labels[tails[mask]]
        self._heads, self._tails = heads, tails

    def compute_order(self) -> tuple[Indices, Fill]:
        """Return the nodes in elimination order, and the fill."""
        size = len(self._sparse_nodes)
        order, counts = np.arange(size), np.ones(size)
        if band := self._find_filled_band():
            order, counts = band[0], counts * (1 + band[1])
        elif len(self._heads):
            import feral  # Only sparse systems need it.

            # With nonzero values or a missing diagonal, feral also searches for 2 x 2 pivots, which adds time and fill.
            indptr = compute_offsets(np.bincount(self._tails, minlength=size))
            rows = np.insert(self._heads, indptr[:-1], order)
            pattern = feral.CscMatrix(size, indptr + np.arange(size + 1), rows, np.zeros(len(rows)))
            analysis = feral.analyze(pattern, ordering="amd")
            order, counts = analysis.perm, np.asarray(analysis.col_counts, float)
        fill = self._add_dense_nodes(Fill(counts.sum(), np.square(counts).sum()))
        return np.concatenate([self._sparse_nodes[order], self._dense_nodes]), fill

    def _find_filled_band(self) -> tuple[Indices, int] | None:
        """An ordering with a well-filled band, as in a dynamic system. AMD would cost more time than it saves."""
        size = len(self._sparse_nodes)
        if (max_bandwidth := int(_MAX_BAND_FILL * len(self._heads) / max(size, 1))) < _MIN_FILLED_BANDWIDTH:
            return None
        order, bandwidth = compute_cuthill_mckee_order(self._heads, self._tails, size, max_bandwidth)
        return (order[::-1], bandwidth) if bandwidth <= max_bandwidth else None

    def estimate_large_fill(self) -> Fill | None:
        """Return a rough estimate in linear time if `compute_order` could be slow, and None otherwise."""
        size, edge_count = len(self._sparse_nodes), len(self._heads)
        if size < _MIN_SCREENED_NODE_COUNT or edge_count < 1.2 * size:  # A near-tree has wide levels but little fill.
            return None
        # The bandwidth is about the widest level of a breadth-first search, which is a separator.
        width = compute_cuthill_mckee_order(self._heads, self._tails, size, size)[1]
        if width <= _MAX_SEPARATOR_SIZE and edge_count <= _MAX_EDGE_COUNT:
            return None
        entry_count = min(15.0 * edge_count + 8.0 * width**2, size * (width + 1.0), size**2 / 2)  # Fitted to meshes.
        flop_count = min(20.0 * width * max(size, width**2), size * (width + 1.0) ** 2, size**3 / 3)
        return self._add_dense_nodes(Fill(entry_count, flop_count))

    def _add_dense_nodes(self, fill: Fill) -> Fill:
        size, count = len(self._sparse_nodes), len(self._dense_nodes)
        flop_count = fill.flop_count + 2 * count * fill.entry_count + size * count**2 + count**3 / 3
        return Fill(float(fill.entry_count + size * count + count**2 / 2), float(flop_count))


def compute_cuthill_mckee_order(heads: Indices, tails: Indices, size: int, max_bandwidth: int) -> tuple[Indices, int]:
    """Return a breadth-first ordering and its bandwidth. If that exceeds ``max_bandwidth``, the ordering is invalid.

    Unlike SciPy's, the search stops early on a wide graph, and starts from a pseudo-peripheral node.
    """
    ends = np.concatenate([heads, tails])
    first_ends, next_ends = np.full(size, -1), np.empty(len(ends), np.intp)
    link_entries(ends, first_ends, next_ends)
    order = np.arange(size)
    for limit in 3 * max_bandwidth, max_bandwidth:  # The first search may start in the middle.
        seeds, is_visited = order[::-1].copy(), np.zeros(size, bool)
        bandwidth = _search_breadth_first(ends, first_ends, next_ends, seeds, limit, is_visited, order)
        if bandwidth > limit:
            break
    return order, bandwidth


@kernel
def link_entries(keys: Indices, first_entries: Indices, next_entries: Indices) -> None:
    """Build a linked list of the entries of each key. ``first_entries`` starts as -1, which ends a list."""
    for entry, key in enumerate(keys):
        next_entries[entry], first_entries[key] = first_entries[key], entry


@kernel
def _search_breadth_first(
    ends: Indices,
    first_ends: Indices,
    next_ends: Indices,
    seeds: Indices,
    limit: int,
    is_visited: np.ndarray,
    queue: Indices,
) -> int:
    front, back, bandwidth = 0, 0, 0
    for seed in seeds:
        if not is_visited[seed]:
            queue[back], is_visited[seed] = seed, True
            back += 1
        while front < back:
            end = first_ends[queue[front]]
            while end >= 0:
                neighbor, end = ends[end - len(ends) // 2], next_ends[end]  # The index wraps around.
                if not is_visited[neighbor]:
                    queue[back], is_visited[neighbor] = neighbor, True
                    back += 1
            front += 1
            bandwidth = max(bandwidth, back - front)
            if bandwidth > limit:
                return bandwidth
    return bandwidth
