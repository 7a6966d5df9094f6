"""The augmented form of the KKT system, as a graph for the banded and the sparse solver.

Its nodes are the columns, then the rows with several entries, then the couplings. Row and coupling nodes have the
diagonal entry ``-1 / weight``, and are adjacent to columns only.

Without pivoting, a negative coupling ``v`` of rows with huge weights has a tiny pivot that is a difference of large
numbers. The multiplier form avoids this: it substitutes ``A dx = s + dy / row_weights``, which links the coupling to
its rows by ``v / row_weights`` instead of to their columns. It is a congruence, with the unknown ``dy + v z`` for the
rows, where ``z`` is the unknown of the coupling.
"""

from typing import Protocol

import numpy as np
import scipy.sparse as sp

from proxkit.core.kernel import kernel
from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.linalg.kkt.base import KKTScaling
from proxkit.linalg.kkt.rows import RowStack, SparseCouplings, compute_row_indices


class AugmentedGraph:
    """The pattern of the strict lower triangle: edge ``e`` is the entry ``(heads[e], tails[e])``."""

    def __init__(self, stack: RowStack) -> None:
        n, mask = stack.column_count, stack.entry_counts > 1
        self.stack, self.row_indices = stack, np.flatnonzero(mask)
        self.first_coupling_node = n + len(self.row_indices)
        self.node_count = self.first_coupling_node + stack.coupling_count
        self.row_nodes = np.where(mask, n - 1 + np.cumsum(mask), -1)
        A = stack.extract_sparse_rows(mask)
        all_rows = stack.extract_sparse_rows(np.ones_like(mask)) if stack.coupling_count else A
        self.couplings = SparseCouplings(stack, all_rows, np.arange(stack.coupling_count))
        row_nodes = np.repeat(self.row_nodes[mask], stack.entry_counts[mask])
        coupling_nodes = self.first_coupling_node + compute_row_indices(self.couplings.indptr)
        P_rows, P_columns, P_values = _extract_strict_lower_triangle(stack)
        self.heads = np.concatenate([P_rows, row_nodes, coupling_nodes])
        self.tails = np.concatenate([P_columns, A.indices, self.couplings.indices])
        self.constant_values = np.concatenate([P_values, A.data])
        self.degrees = np.bincount(self.heads, minlength=self.node_count)
        self.degrees += np.bincount(self.tails, minlength=self.node_count)


class SymmetricFactor(Protocol):
    """A factorization of a matrix with the pattern of an `AugmentedGraph`."""

    order: Indices  # The node at each position of the right-hand side.
    linked_entries: Indices  # The entries of V that have an edge between their coupling and their row.

    def update_values(self, diagonal: Floats, edge_values: Floats) -> None:
        """Factorize. ``diagonal`` is permuted by ``order``. ``edge_values`` ends with the linked entries.

        The caller must not modify ``edge_values`` afterwards.
        """

    def solve_in_place(self, rhs: Floats) -> None:
        """Overwrite ``rhs``, which is permuted by ``order``, with the solution."""


class AugmentedSolver:
    """Folds the singletons into the diagonal, and passes the rest of the system to ``factor``."""

    def __init__(self, graph: AugmentedGraph, factor: SymmetricFactor) -> None:
        stack, positions = graph.stack, invert_permutation(factor.order)
        self._stack, self._factor, self._row_indices = stack, factor, graph.row_indices
        self._couplings, self._constant_values = graph.couplings, graph.constant_values
        # Each row is a multiple of one node: a singleton of its column, and any other row of its own node.
        self._is_folded, singleton_rows = stack.entry_counts <= 1, (stack.entry_counts == 1).nonzero()[0]
        row_positions, row_values = np.zeros(len(self._is_folded), np.uint32), np.where(self._is_folded, 0.0, 1.0)
        row_positions[graph.row_indices] = positions[stack.column_count : graph.first_coupling_node]
        row_positions[singleton_rows] = positions[stack.singletons.indices]
        row_values[singleton_rows] = stack.singletons.data
        self._layout = positions[: stack.column_count].astype(np.uint32), row_positions, row_values
        links = factor.linked_entries
        self._link_rows, self._link_couplings = stack.V.indices[links], stack.entry_couplings[links]
        self._coupling_positions = positions[graph.first_coupling_node :]

    def update_scaling(self, scaling: KKTScaling) -> None:
        """Factorize the system."""
        self._folded_weights, edge_values = np.where(self._is_folded, scaling.row_weights, 1.0), self._constant_values
        diagonals = [self._stack.compute_diagonal(scaling), -1 / scaling.row_weights[self._row_indices]]
        if self._stack.coupling_count:
            coupling_diagonal, *coupling_edges = self._update_couplings(scaling)
            diagonals, edge_values = [*diagonals, coupling_diagonal], np.concatenate([edge_values, *coupling_edges])
        self._factor.update_values(np.concatenate(diagonals)[self._factor.order], edge_values)

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        """Return ``dx`` and ``dy``."""
        rhs, dx, dy = np.zeros(len(self._factor.order)), np.empty(len(r)), np.empty(len(s))
        _scatter_rhs(*self._layout, self._folded_weights, r, s, rhs)
        if has_links := len(self._link_rows) > 0:
            np.subtract.at(rhs, self._moved_positions, self._moved_values * s[self._moved_rows])
        self._factor.solve_in_place(rhs)
        _gather_solution(*self._layout, self._folded_weights, self._is_folded, s, rhs, dx, dy)
        if has_links:
            dy[self._moved_rows] -= self._moved_values * rhs[self._moved_positions]
        return dx, dy

    def _update_couplings(self, scaling: KKTScaling) -> tuple[Floats, Floats, Floats]:
        """Return the diagonal, the edges to columns and the links, with negative couplings in the multiplier form."""
        stack, values, weights = self._stack, scaling.coupling_values.copy(), scaling.coupling_weights
        is_moved = weights[self._link_couplings] < 0
        # Two couplings that both moved a row would need an edge between them.
        is_moved &= np.bincount(self._link_rows, is_moved)[self._link_rows] == 1
        entries, couplings = self._factor.linked_entries[is_moved], self._link_couplings[is_moved]
        values[entries] = 0.0
        C, norms = self._couplings.compute_rows(values)
        self._moved_rows, self._moved_positions = self._link_rows[is_moved], self._coupling_positions[couplings]
        self._moved_values, link_values = scaling.coupling_values[entries] / norms[couplings], np.zeros(len(is_moved))
        link_values[is_moved] = scaled_values = self._moved_values / scaling.row_weights[self._moved_rows]
        weights = weights * norms**2
        diagonal = -1 / np.where(np.abs(weights) < 1e-100, 1e-100, weights)
        moved_part = np.bincount(couplings, self._moved_values * scaled_values, stack.coupling_count)
        return diagonal - np.minimum(moved_part, (1 - 1e-15) * np.abs(diagonal)), C.data, link_values


@kernel
def _scatter_rhs(
    column_positions: Array, row_positions: Array, values: Floats, weights: Floats, r: Floats, s: Floats, rhs: Floats
) -> None:
    for j in range(len(r)):
        rhs[column_positions[j]] = r[j]
    for i in range(len(s)):
        rhs[row_positions[i]] += weights[i] * s[i] * values[i]


@kernel
def _gather_solution(
    column_positions: Array, row_positions: Array, values: Floats, weights: Floats, is_folded: Mask, s: Floats,
    solution: Floats, dx: Floats, dy: Floats,
) -> None:  # fmt: skip
    for j in range(len(dx)):
        dx[j] = solution[column_positions[j]]
    for i in range(len(s)):
        dy[i] = weights[i] * (values[i] * solution[row_positions[i]] - (s[i] if is_folded[i] else 0.0))


def invert_permutation(order: Indices) -> Indices:
    """Return the position of each element in ``order``."""
    positions = np.empty(len(order), np.intp)
    positions[order] = np.arange(len(order))
    return positions


def _extract_strict_lower_triangle(stack: RowStack) -> tuple[Indices, Indices, Floats]:
    if stack.P is None or not stack.P_off_diagonal_count:
        return np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0)
    P = sp.csr_array(stack.P) if isinstance(stack.P, np.ndarray) else stack.P
    rows = compute_row_indices(P.indptr)
    mask = P.indices < rows
    return rows[mask], P.indices[mask], P.data[mask]
