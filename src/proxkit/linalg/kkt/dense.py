"""The KKT solver for few columns: a dense Cholesky factorization of the primal normal equations."""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Mask
from proxkit.linalg.kkt.base import KKTScaling
from proxkit.linalg.kkt.normal_equations import BorderedCholesky, compute_gram, compute_squared_norms, split_weights
from proxkit.linalg.kkt.rows import (
    RowStack,
    SparseCouplings,
    SparseRows,
    SplitRows,
    add_weighted_rows,
    recover_multipliers,
    sum_rows,
)

_MIN_DENSITY = 0.15  # Above it, syrk on the whole row is faster than a scatter of its entries.


def classify_dense_rows(stack: RowStack) -> tuple[Mask, Mask]:
    """Return the masks of the rows and of the couplings that go to BLAS."""
    row_mask = stack.entry_counts > max(1, _MIN_DENSITY * stack.column_count)
    return row_mask, stack.coupling_entry_counts > _MIN_DENSITY * stack.column_count


class DenseSolver:
    """Eliminates every row. Weights and norms are indexed by the rows of ``A``, followed by the couplings."""

    def __init__(self, stack: RowStack) -> None:
        row_mask, coupling_mask = classify_dense_rows(stack)
        self._stack, self._A, m = stack, SplitRows(stack, row_mask), len(row_mask)
        self._dense_couplings, self._sparse_coupling_mask = np.flatnonzero(coupling_mask), ~coupling_mask
        self._sparse_couplings = SparseCouplings(stack, self._A.sparse, np.flatnonzero(~coupling_mask))
        self._identity = SparseRows(np.arange(m + 1), np.arange(m), np.ones(m))
        self._squared_norms = sum_rows(self._A.sparse, self._A.sparse.data**2) * (stack.entry_counts > 1)
        self._squared_norms[row_mask] = compute_squared_norms(self._A.dense)
        P = stack.P if stack.P_off_diagonal_count else None
        self._P = P if P is None or isinstance(P, np.ndarray) else P.toarray()

    def update_scaling(self, scaling: KKTScaling) -> None:
        """Factorize the system."""
        A, m, V = self._A, len(scaling.row_weights), self._stack.V._replace(data=scaling.coupling_values)
        C = A.combine_rows(V, self._dense_couplings)
        weights = np.concatenate([scaling.row_weights, scaling.coupling_weights])
        squared_norms = np.concatenate([self._squared_norms, np.zeros(len(weights) - m)])
        if len(weights) > m:
            squared_norms[m + self._dense_couplings] = compute_squared_norms(C)
            # A negative coupling needs the full weight of its rows to be semidefinite.
            squared_norms[V.indices[(scaling.coupling_weights < 0)[self._stack.entry_couplings]]] = 0.0
        split = split_weights(weights, squared_norms, self._stack.compute_diagonal(scaling))
        self._weights, stiff = split.capped[:m], split.stiff_indices
        self._dense_weights, self._stiff_rows = self._weights[A.dense_indices], stiff[stiff < m]

        H = compute_gram(A.dense, self._dense_weights)
        if len(C):
            H += (C.T * split.capped[m + self._dense_couplings]) @ C
        if self._P is not None:
            H += self._P
        H.flat[:: len(H) + 1] += scaling.diagonal + (self._stack.P_diagonal if self._P is None else 0.0)
        _add_sparse_gram(A.sparse, self._weights, H)
        sparse_C, norms = self._sparse_couplings.compute_rows(scaling.coupling_values)
        _add_sparse_gram(sparse_C, scaling.coupling_weights[self._sparse_coupling_mask] * norms**2, H)
        border = [A.combine_rows(self._identity, self._stiff_rows), A.combine_rows(V, stiff[stiff >= m] - m)]
        self._factor = BorderedCholesky(H, np.concatenate(border), split)
        self._stiff_coupling_rhs = np.zeros(len(border[1]))

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        """Return ``dx`` and ``dy``."""
        A, dense_s, dy = self._A, s[self._A.dense_indices], np.empty(len(s))
        rhs = r + (self._dense_weights * dense_s) @ A.dense
        add_weighted_rows(A.sparse, self._weights, s, rhs)
        stiff_rhs = np.concatenate([s[self._stiff_rows], self._stiff_coupling_rhs])
        dx, stiff_dy = self._factor.solve_system(rhs, stiff_rhs)
        recover_multipliers(A.sparse, self._weights, s, dx, dy)
        dy[A.dense_indices] = self._dense_weights * (A.dense @ dx - dense_s)
        dy[self._stiff_rows] = stiff_dy[: len(self._stiff_rows)]
        return dx, dy


@kernel
def _add_sparse_gram(B: SparseRows, weights: Floats, H: Floats) -> None:
    """Add the upper triangle of ``B' diag(weights) B``. The indices of each row are sorted."""
    indptr, indices, data = B
    for i in range(len(weights)):
        for p in range(indptr[i], indptr[i + 1]):
            target, factor = H[indices[p]], weights[i] * data[p]
            for q in range(np.uint64(p), np.uint64(indptr[i + 1])):
                target[np.uint64(indices[q])] += factor * data[q]
