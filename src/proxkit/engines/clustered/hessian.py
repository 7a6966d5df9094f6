"""The Hessian of a loss on blocks of coefficients, with the unpenalized directions eliminated."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from proxkit.core.kernel import kernel
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.factory import make_design
from proxkit.engines.clustered.active_set import Blocks
from proxkit.engines.clustered.columns import ScaledColumns, Subspace

MAX_GRAM_SIZE = 2500
_DIAGONAL_SHIFT = 2.0**-48  # Keeps a block's curvature positive if its columns cancel.


class ReducedHessian:
    """The Schur complement of ``Z' diag(curvatures) Z`` after the elimination of ``unpenalized``.

    With ``is_least_squares``, the curvatures are 1 and only an intercept is eliminated, as in the design's Gram matrix.
    """

    def __init__(self, columns: ScaledColumns, unpenalized: Subspace, is_least_squares: bool) -> None:
        self._columns, self._unpenalized, self._is_least_squares = columns, unpenalized, is_least_squares
        self.curvatures, self._total_cost = np.ones(columns.design.shape[0]), 0.0
        self.gram: Floats | None = None  # Of all the unscaled columns.
        self._partial_gram, self._partial_indices = np.empty((0, 0)), np.full(len(columns.factors), -1)

    def set_curvatures(self, curvatures: Floats) -> None:
        self.curvatures, self.gram, self._total_cost = curvatures, None, 0.0
        self._unpenalized.set_curvatures(curvatures)

    def estimate_block_cost(self, block_count: int) -> float:
        """In nanoseconds, as `CostEstimate`."""
        design = self._columns.design
        return 0.0 if self.gram is not None else design.costs.gram * (block_count / design.shape[1]) ** 2

    def prepare_blocks(self, blocks: Blocks, use_count: int) -> None:
        """Compute the Gram matrix of all columns once it costs no more than the blocks' past and expected Hessians."""
        design, members, block_count = self._columns.design, blocks.members, len(blocks.indptr) - 1
        if self.gram is None and design.shape[1] <= min(MAX_GRAM_SIZE, max(2 * design.shape[0], 100)):
            gather_cost = design.costs.sweep * min(4 * len(members) / design.shape[1], 1)
            self._total_cost += (cost := self.estimate_block_cost(block_count) + gather_cost)
            if self._total_cost + cost * use_count >= design.costs.gram:
                if self._is_least_squares:
                    self.gram = design.compute_gram()
                else:
                    self.gram = self._compute_schur_complement(self._columns.gather_columns(np.arange(design.shape[1])))
        if self.gram is None and not self._is_least_squares:
            self._columns.select_columns(members)

    def compute_block_hessian(self, blocks: Blocks) -> Floats:
        columns, (members, signs, indptr) = self._columns, blocks
        factors = signs * columns.factors[members]
        if self.gram is not None:
            hessian = _sum_gram_blocks(self.gram, members, factors, indptr)
        elif self._is_least_squares and len(members) <= min(2 * len(indptr), MAX_GRAM_SIZE):
            indices = self._extend_partial_gram(members)
            hessian = _sum_gram_blocks(self._partial_gram, indices, factors, indptr)
        else:
            self._partial_indices.fill(-1)  # The selected columns change.
            hessian = self._compute_schur_complement(_sum_block_rows(columns.gather_columns(members), factors, indptr))
        squares = np.add.reduceat(columns.norms[members] ** 2, indptr[:-1]) * self.curvatures.mean()
        squares[squares == 0] = squares.min(initial=np.inf, where=squares > 0) if squares.any() else 1.0
        hessian.flat[:: len(hessian) + 1] += _DIAGONAL_SHIFT * squares
        return hessian

    def _extend_partial_gram(self, members: Indices) -> Indices:
        """Cache the Gram matrix of a growing set of columns, and return the indices of ``members`` in that set."""
        columns, indices = self._columns, self._partial_indices
        first, new = int(np.count_nonzero(indices >= 0)), members[indices[members] < 0]
        if first + len(new) > len(self._partial_gram):
            indices.fill(-1)
            first, new, self._partial_gram = 0, members, np.empty((min(3 * len(members) + 200, MAX_GRAM_SIZE),) * 2)
        if len(new):
            indices[new] = np.arange(first, stop := first + len(new))
            columns.select_columns(np.concatenate([columns.members[:first], new]), is_extension=first > 0)
            self._partial_gram[first:stop, :stop] = rows = columns.submatrix.compute_gram(first)
            self._partial_gram[:first, first:stop] = rows[:, :first].T
        return indices[members]

    def _compute_schur_complement(self, matrix: Array) -> Floats:
        """``matrix`` has a row per variable. Any means are eliminated with the intercept."""
        if sp.issparse(matrix) and 10 * matrix.nnz > matrix.shape[0] * matrix.shape[1]:
            matrix = matrix.toarray()
        if sp.issparse(matrix) or matrix.size > 1 << 20:
            gram = make_design(matrix.T, self.curvatures, is_centered=False).compute_gram()
        else:
            scaled = matrix if self._is_least_squares else matrix * np.sqrt(self.curvatures)
            gram = scaled @ scaled.T
        if not len(self._unpenalized.basis) or (self._is_least_squares and not self._columns.is_sparse):
            return gram
        coupling = matrix @ self._unpenalized.weighted_basis.T
        return gram - np.dot(coupling @ self._unpenalized.inverse_hessian, coupling.T)

    def build_product(self, members: Indices, ridge: float) -> tuple[Callable[[Floats], Floats], float]:
        """The product with the Hessian of ``members``, and its cost in nanoseconds."""
        factors, design = self._columns.factors[members], self._columns.design
        if self.gram is not None and len(members) * design.shape[1] < 6 * design.costs.sweep:
            gram = self.gram[np.ix_(members, members)]
            return lambda v: factors * (gram @ (factors * v)) + ridge * v, 0.3 * gram.size
        submatrix = design if design.should_use_all_columns(len(members)) else design.take_columns(members)
        indices, w = members if submatrix is design else slice(None), np.zeros((1, submatrix.shape[1]))

        def multiply(v: Floats) -> Floats:
            w[0, indices] = factors * v
            image = self._unpenalized.project_residual(self.curvatures * submatrix.apply_forward(w)[0])
            return factors * submatrix.apply_adjoint(image[None])[0, indices] + ridge * v

        return multiply, 2 * submatrix.costs.sweep


def _sum_block_rows(matrix: Array, factors: Floats, indptr: Indices) -> Array:
    """Scale the rows of ``matrix`` by ``factors``, and sum them within each block."""
    if len(indptr) > len(factors) and not sp.issparse(matrix):
        return np.multiply(matrix, factors[:, None], order="C")
    indices = np.arange(len(factors), dtype=np.int32)
    return sp.csr_array((factors, indices, indptr.astype(np.int32)), (len(indptr) - 1, len(factors))) @ matrix


def _sum_gram_blocks(gram: Floats, indices: Indices, factors: Floats, indptr: Indices) -> Floats:
    """Scale the rows and columns of ``gram[indices][:, indices]`` by ``factors``, and sum them within each block."""
    out, block_indices = np.zeros((len(indptr) - 1,) * 2), np.arange(len(indptr) - 1).repeat(indptr[1:] - indptr[:-1])
    _accumulate_gram_blocks(
        np.ascontiguousarray(gram), indices.astype(np.uint64), factors, block_indices.astype(np.uint64), out
    )
    return out


@kernel
def _accumulate_gram_blocks(gram: Floats, indices: Array, factors: Floats, block_indices: Array, out: Floats) -> None:
    """The indices are unsigned, so that they need no wraparound check."""
    for i in range(len(indices)):
        source, target, factor = gram[indices[i]], out[block_indices[i]], factors[i]
        for j in range(len(indices)):
            target[block_indices[j]] += factor * factors[j] * source[indices[j]]
