"""The rows of ``A`` and of ``C = V A`` in the layouts that the solvers need, and the elimination of sparse rows."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats, Indices, Mask
from proxkit.linalg.kkt.base import KKTScaling, KKTStructure, Matrix


class SparseRows(NamedTuple):
    """A CSR matrix that kernels accept, and that is much cheaper to construct than SciPy's."""

    indptr: Indices
    indices: Indices
    data: Floats


class RowStack:
    """The stacked blocks of ``A``. Construction only counts entries, so that planning copies no block."""

    def __init__(self, structure: KKTStructure) -> None:
        self.column_count = structure.column_count
        self.P = None if structure.P is None else _canonicalize_matrix(structure.P)
        self._blocks = [_canonicalize_matrix(block) for block in structure.blocks] or [np.empty((0, self.column_count))]
        self._block_counts = [_count_row_entries(block) for block in self._blocks]
        self.entry_counts = np.concatenate(self._block_counts)
        self.P_diagonal = np.zeros(self.column_count) if self.P is None else self.P.diagonal()
        P_entry_count = 0 if self.P is None else np.count_nonzero(self.P.data if sp.issparse(self.P) else self.P)
        self.P_off_diagonal_count = int(P_entry_count - np.count_nonzero(self.P_diagonal))
        V = structure.coupling_pattern
        self.V = SparseRows(V.indptr.astype(np.intp), V.indices.astype(np.intp), np.ones(len(V.indices)))
        self.coupling_count, self.entry_couplings = V.shape[0], compute_row_indices(self.V.indptr)

    def extract_sparse_rows(self, mask: Mask) -> SparseRows:
        """Return ``A`` with the rows outside ``mask`` emptied."""
        indices, data = [], []
        for block, counts, block_mask in zip(self._blocks, self._block_counts, self._split_mask(mask), strict=True):
            if isinstance(block, np.ndarray):
                selected = block[block_mask]
                indices.append(np.nonzero(selected)[1])
                data.append(selected[selected != 0])
            else:
                entry_mask = np.repeat(block_mask, counts)
                indices.append(block.indices[entry_mask])
                data.append(block.data[entry_mask])
        indptr = compute_offsets(self.entry_counts * mask)
        return SparseRows(indptr, np.concatenate(indices, dtype=np.intp), np.concatenate(data, dtype=float))

    def extract_dense_rows(self, mask: Mask) -> Floats:
        """Return ``A[mask]``, without a copy if that is exactly one dense block."""
        parts = []
        for block, block_mask in zip(self._blocks, self._split_mask(mask), strict=True):
            if block_mask.any():
                selected = block if block_mask.all() else block[block_mask]
                parts.append(selected if isinstance(selected, np.ndarray) else selected.toarray())
        stacked = parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, self.column_count)), *parts])
        return np.ascontiguousarray(stacked, float)

    @functools.cached_property
    def singletons(self) -> SparseRows:
        """The rows with one entry. Every solver folds them into the diagonal."""
        return self.extract_sparse_rows(self.entry_counts == 1)

    @functools.cached_property
    def _singleton_values(self) -> Floats:
        return sum_rows(self.singletons, self.singletons.data)

    def sum_couplings(self, entry_values: Floats | Indices) -> Floats:
        """Return the sum over each coupling of ``entry_values``, which has one element per entry of ``V``."""
        return np.bincount(self.entry_couplings, entry_values, self.coupling_count)

    @functools.cached_property
    def coupling_entry_counts(self) -> Floats:
        """The number of entries in the rows of each coupling, which bounds the number in its row of ``C``."""
        return self.sum_couplings(self.entry_counts[self.V.indices])

    def compute_diagonal(self, scaling: KKTScaling) -> Floats:
        """Return the diagonal of ``P`` plus ``scaling.diagonal`` plus the contribution of the singletons."""
        diagonal = self.P_diagonal + scaling.diagonal
        add_weighted_rows(self.singletons, scaling.row_weights, self._singleton_values, diagonal)
        return diagonal

    def _split_mask(self, mask: Mask) -> list[Mask]:
        offsets = np.cumsum([len(counts) for counts in self._block_counts]).tolist()
        return [mask[start:stop] for start, stop in zip([0, *offsets], offsets, strict=False)]


class SplitRows:
    """``A`` as a dense matrix of the rows in ``dense_mask`` and a sparse matrix of the others."""

    def __init__(self, stack: RowStack, dense_mask: Mask) -> None:
        self.dense_indices = np.flatnonzero(dense_mask)
        self.dense, self.sparse = stack.extract_dense_rows(dense_mask), stack.extract_sparse_rows(~dense_mask)
        self.dense_positions = np.where(dense_mask, np.cumsum(dense_mask) - 1, -1)

    def combine_rows(self, V: SparseRows, selected: Indices) -> Floats:
        """Return ``V[selected] @ A`` as a dense matrix."""
        product = np.zeros((len(selected), self.dense.shape[1]))
        if len(selected):
            _multiply_to_dense(V, selected, self.sparse, self.dense, self.dense_positions, product)
        return product


class SparseCouplings:
    """``V[selected] @ A`` for a sparse ``A``, on a fixed pattern."""

    def __init__(self, stack: RowStack, A: SparseRows, selected: Indices) -> None:
        self._V, self._A, self._selected = stack.V, A, selected
        self._column_count = stack.column_count
        self.indptr, self.indices = np.zeros(1, np.intp), np.empty(0, np.intp)
        if len(selected):
            shape = len(stack.entry_counts), stack.column_count
            V = sp.csr_array((stack.V.data, stack.V.indices, stack.V.indptr), (stack.coupling_count, shape[0]))
            pattern = V[selected] @ sp.csr_array((np.ones(len(A.data)), A.indices, A.indptr), shape)
            pattern.sort_indices()
            self.indptr, self.indices = pattern.indptr.astype(np.intp), pattern.indices.astype(np.intp)

    def compute_rows(self, coupling_values: Floats) -> tuple[SparseRows, Floats]:
        """Return the couplings divided by their norms, and the norms. A zero row reports a norm of one."""
        rows, norms = SparseRows(self.indptr, self.indices, np.empty(len(self.indices))), np.empty(len(self._selected))
        if len(norms):
            V = self._V._replace(data=coupling_values)
            _multiply_to_sparse(V, self._selected, self._A, rows, norms, np.zeros(self._column_count))
        return rows, norms


def compute_offsets(counts: Indices) -> Indices:
    """Return the ``indptr`` of rows with ``counts`` entries."""
    offsets = np.zeros(len(counts) + 1, np.intp)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def compute_row_indices(indptr: Indices) -> Indices:
    """Return the row of each entry."""
    return np.repeat(np.arange(len(indptr) - 1), indptr[1:] - indptr[:-1])


def sum_rows(pattern: SparseRows, values: Floats) -> Floats:
    """Return the sum over each row of ``values``, which has one element per entry of ``pattern``."""
    return np.bincount(compute_row_indices(pattern.indptr), values, len(pattern.indptr) - 1).astype(float, copy=False)


def _canonicalize_matrix(matrix: Matrix) -> Matrix:
    if isinstance(matrix, np.ndarray) or matrix.has_canonical_format:
        return matrix
    matrix = matrix.copy()
    matrix.sum_duplicates()
    return matrix


def _count_row_entries(block: Matrix) -> Indices:
    if not isinstance(block, np.ndarray):
        return np.subtract(block.indptr[1:], block.indptr[:-1], dtype=np.intp)
    return np.full(len(block), block.shape[1]) if block.all() else np.count_nonzero(block, axis=1)


@kernel
def add_weighted_rows(B: SparseRows, weights: Floats, s: Floats, out: Floats) -> None:
    """``out += B' (weights * s)``: the right-hand side after the rows ``B`` are eliminated."""
    indptr, indices, data = B
    for i in range(len(s)):
        factor = weights[i] * s[i]
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            out[np.uint64(indices[p])] += factor * data[p]


@kernel
def recover_multipliers(B: SparseRows, weights: Floats, s: Floats, dx: Floats, out: Floats) -> None:
    """``out = weights * (B dx - s)``: the unknowns of the eliminated rows ``B``. ``out`` may be ``s``."""
    indptr, indices, data = B
    for i in range(len(s)):
        total = 0.0
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            total += data[p] * dx[np.uint64(indices[p])]
        out[i] = weights[i] * (total - s[i])


@kernel
def _add_row_combination(V: SparseRows, k: int, A: SparseRows, out: Floats) -> None:
    for p in range(V.indptr[k], V.indptr[k + 1]):
        for q in range(A.indptr[V.indices[p]], A.indptr[V.indices[p] + 1]):
            out[A.indices[q]] += V.data[p] * A.data[q]


@vector_kernel
def _multiply_to_dense(
    V: SparseRows, selected: Indices, sparse: SparseRows, dense: Floats, dense_positions: Indices, out: Floats
) -> None:
    for i, k in enumerate(selected):
        _add_row_combination(V, k, sparse, out[i])
        for p in range(V.indptr[k], V.indptr[k + 1]):
            position, factor = dense_positions[V.indices[p]], V.data[p]
            if position >= 0:
                for j in range(out.shape[1]):
                    out[i, j] += factor * dense[position, j]


@kernel
def _multiply_to_sparse(
    V: SparseRows, selected: Indices, A: SparseRows, out: SparseRows, norms: Floats, workspace: Floats
) -> None:
    for i, k in enumerate(selected):
        _add_row_combination(V, k, A, workspace)
        squared_norm = 0.0
        for p in range(out.indptr[i], out.indptr[i + 1]):
            squared_norm += workspace[out.indices[p]] ** 2
        norms[i] = np.sqrt(squared_norm) if squared_norm > 0 else 1.0
        scale = 1 / norms[i]
        for p in range(out.indptr[i], out.indptr[i + 1]):
            out.data[p] = scale * workspace[out.indices[p]]
            workspace[out.indices[p]] = 0.0
