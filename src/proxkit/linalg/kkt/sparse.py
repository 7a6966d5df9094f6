"""Sparse LDL' factorization of the augmented system, after the condensation of its nodes of locally minimal degree.

The condensed nodes are an independent set, so their Schur complement is a sum of rank-one terms. Condensing rows gives
the primal normal equations, as for a penalty on the edges of a graph. Condensing columns gives the dual ones, as for a
network flow. Dense rows, dense columns and large couplings stay in the matrix as nodes, so they cause no fill.
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.linalg.kkt.augmented import AugmentedGraph, invert_permutation
from proxkit.linalg.kkt.ordering import FillAnalysis
from proxkit.linalg.kkt.rows import SparseRows, add_weighted_rows, compute_offsets, recover_multipliers
from proxkit.linalg.kkt.supernodal import allocate_values, analyze_pattern, factorize_supernodes, solve_supernodes

_MAX_CONDENSED_DEGREE = 8  # Each pair of neighbors stores an index.


class Condensation:
    """The pattern of the Schur complement: the edges between remaining nodes, then the pairs of each condensed node."""

    def __init__(self, graph: AugmentedGraph) -> None:
        stack, heads, tails = graph.stack, graph.heads, graph.tails
        # Ties go to the column. A coupling has at least the degree of its rows, so it is never condensed without them.
        is_condensed = graph.degrees <= _MAX_CONDENSED_DEGREE
        is_condensed[np.where(graph.degrees[heads] >= graph.degrees[tails], heads, tails)] = False
        self.condensed_nodes, self.remaining_nodes = np.flatnonzero(is_condensed), np.flatnonzero(~is_condensed)
        owners, labels = np.where(is_condensed[heads], heads, tails), np.cumsum(~is_condensed) - 1
        edge_mask = is_condensed[owners]
        row_nodes, coupling_nodes = graph.row_nodes[stack.V.indices], graph.first_coupling_node + stack.entry_couplings
        links = np.flatnonzero((row_nodes >= 0) & ~is_condensed[row_nodes] & ~is_condensed[coupling_nodes])
        self.linked_entries, edges = links, np.flatnonzero(edge_mask)
        self.remaining_edges = np.concatenate([np.flatnonzero(~edge_mask), len(heads) + np.arange(len(links))])
        heads, tails = np.concatenate([heads, coupling_nodes[links]]), np.concatenate([tails, row_nodes[links]])
        self.condensed_edges = edges = np.sort(owners[edges] << 32 | edges) & 0xFFFFFFFF  # Faster than argsort.
        self.indptr = compute_offsets(graph.degrees[self.condensed_nodes])
        self.neighbors = labels[heads[edges] + tails[edges] - owners[edges]]
        # Each entry is paired with the entries before it in its row.
        row_starts = np.repeat(self.indptr[:-1], graph.degrees[self.condensed_nodes])
        pair_counts = np.arange(len(edges)) - row_starts
        pair_offsets = compute_offsets(pair_counts)
        partners = np.arange(pair_offsets[-1]) + np.repeat(row_starts - pair_offsets[:-1], pair_counts)
        self.heads = np.concatenate([labels[heads[self.remaining_edges]], np.repeat(self.neighbors, pair_counts)])
        self.tails = np.concatenate([labels[tails[self.remaining_edges]], self.neighbors[partners]])

    def analyze_fill(self) -> FillAnalysis:
        """Return the analysis of the Schur complement's graph."""
        return FillAnalysis(self.heads, self.tails, len(self.remaining_nodes))


class SparseFactor:
    """``order`` lists the remaining nodes in elimination order, then the condensed nodes."""

    def __init__(self, graph: AugmentedGraph, condensation: Condensation, order: Indices) -> None:
        order = _delay_couplings(graph, condensation.remaining_nodes, order)
        self.order = np.concatenate([condensation.remaining_nodes[order], condensation.condensed_nodes])
        self.linked_entries = condensation.linked_entries
        self._size, positions = len(order), invert_permutation(order)
        heads, tails = positions[condensation.heads], positions[condensation.tails]
        self._L, value_indices = analyze_pattern(np.maximum(heads, tails), np.minimum(heads, tails), self._size)
        self._remaining_edges, self._condensed_edges = condensation.remaining_edges, condensation.condensed_edges
        self._edge_indices, self._pair_indices = np.split(value_indices, [len(self._remaining_edges)])
        self._rows = SparseRows(condensation.indptr, positions[condensation.neighbors], np.empty(0))
        self._values, self._edge_values = allocate_values(self._L), np.empty(0)

    def update_values(self, diagonal: Floats, edge_values: Floats) -> None:
        """Factorize."""
        self._pivots, self._weights = diagonal[: self._size].copy(), -1 / diagonal[self._size :]
        if edge_values is not self._edge_values:  # Without couplings, they are constant.
            self._edge_values, self._remaining_values = edge_values, edge_values[self._remaining_edges]
            self._rows = self._rows._replace(data=edge_values[self._condensed_edges])
        magnitudes = self._pivots.copy()
        self._values.fill(0.0)
        _scatter_values(self._remaining_values, self._edge_indices, self._values)
        _add_rank_one_terms(self._rows, self._weights, self._pair_indices, self._values, self._pivots, magnitudes)
        factorize_supernodes(self._L, self._values, self._pivots, magnitudes)

    def solve_in_place(self, rhs: Floats) -> None:
        """Overwrite ``rhs`` with the solution."""
        remaining, condensed = rhs[: self._size], rhs[self._size :]
        add_weighted_rows(self._rows, self._weights, condensed, remaining)
        solve_supernodes(self._L, self._values, self._pivots, remaining)
        recover_multipliers(self._rows, self._weights, condensed, remaining, condensed)


def _delay_couplings(graph: AugmentedGraph, nodes: Indices, order: Indices) -> Indices:
    """Move each coupling after its rows. A negative coupling that preceded them would leave an indefinite block."""
    stack, V = graph.stack, graph.stack.V
    if not stack.coupling_count:
        return order
    keys, row_keys = np.full(graph.node_count, -1.0), np.full(len(stack.entry_counts), -1.0)
    keys[nodes[order]] = np.arange(len(order))
    row_keys[graph.row_indices] = keys[stack.column_count : graph.first_coupling_node]
    np.maximum.at(keys, graph.first_coupling_node + stack.entry_couplings, row_keys[V.indices] + 0.5)
    return order[np.argsort(keys[nodes[order]], kind="stable")]


@kernel
def _scatter_values(values: Floats, indices: Indices, out: Floats) -> None:
    for i in range(len(values)):
        out[np.uint64(indices[i])] = values[i]


@kernel
def _add_rank_one_terms(
    B: SparseRows, weights: Floats, pair_indices: Indices, values: Floats, diagonal: Floats, signed_magnitudes: Floats
) -> None:
    """Add ``B' diag(weights) B``, and increase the absolute values of ``signed_magnitudes`` by its diagonal terms."""
    (indptr, indices, data), pair = B, 0
    for i, weight in enumerate(weights):
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j, factor = np.uint64(indices[p]), weight * data[p]
            diagonal[j] += factor * data[p]
            signed_magnitudes[j] += np.copysign(factor * data[p], signed_magnitudes[j])
            for q in range(np.uint64(indptr[i]), p):
                values[np.uint64(pair_indices[np.uint64(pair)])] += factor * data[q]
                pair += 1
