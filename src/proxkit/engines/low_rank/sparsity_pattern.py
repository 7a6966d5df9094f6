"""Products and row-wise ridge regressions over the observed entries of a matrix. Dense factors are C-ordered."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from proxkit.core.kernel import vector_kernel
from proxkit.core.threads import get_thread_count, map_threads
from proxkit.core.types import Array, Floats, Indices
from proxkit.linalg.cholesky import subtract_scaled

_MIN_FLOPS_PER_THREAD = 1e7  # Fewer multiplications do not amortize a thread.
_COLUMN_MULTIPLE = 8


type _CSR = tuple[Indices, Array]  # `indptr` and `indices`.


class RowSolverOptions(NamedTuple):
    ridge: float
    step_count: int  # Conjugate-gradient steps per row.
    relaxation: float


class SparsityPattern:
    """The CSR structure of the observed entries. ``values[permutation]`` converts the input order to CSR order."""

    def __init__(self, rows: Indices, columns: Indices, shape: tuple[int, int]) -> None:
        # Building a CSR matrix is a counting sort, which takes linear time.
        csr = sp.csr_array((np.ones(len(rows), np.int8), (rows, np.arange(len(rows)))), (shape[0], len(rows) or 1))
        self.permutation, self._indptr, self.shape = csr.indices, csr.indptr.astype(np.intp), shape
        self._indices, self._thread_count = columns[self.permutation].astype(np.uint32), get_thread_count()
        self._max_row_length = int(np.diff(self._indptr).max(initial=0))

    def build_matrix(self, values: Floats) -> sp.csr_array:
        indptr = self._indptr.astype(self.permutation.dtype)
        return sp.csr_array((values, self._indices.view(np.int32), indptr), self.shape)

    def sample_product(self, left: Floats, right: Floats) -> Floats:
        """Return ``left @ right.T`` at the observed entries."""
        out, left, right = np.empty(len(self.permutation)), _pad_columns(left, float), _pad_columns(right, float)
        self._map_row_chunks(lambda csr, rows: _sample_product(*csr, left[rows], right, out), left.shape[1])
        return out

    def apply_matrix(self, values: Floats, block: Floats) -> Floats:
        """Return ``S @ block`` in the precision of ``values``, which ``S`` holds at the observed entries."""
        padded = _pad_columns(block, values.dtype)
        out = np.zeros((self.shape[0], padded.shape[1]), values.dtype)
        self._map_row_chunks(lambda csr, rows: _apply_matrix(*csr, values, padded, out[rows]), block.shape[1])
        return out[:, : block.shape[1]]

    def solve_rows(self, values: Floats, A: Floats, B: Floats, options: RowSolverOptions) -> None:
        """Move each row of ``A``, in place, toward the ridge regression of its ``values`` on the rows of ``B``.

        The arithmetic has the precision of ``values``.
        """
        left, right = _pad_columns(A, values.dtype), _pad_columns(B, values.dtype)
        constants, squares = np.array([options.ridge, options.relaxation], values.dtype), right * right

        def solve_chunk(csr: _CSR, rows: slice) -> None:
            scratch = np.empty((5, left.shape[1]), values.dtype), np.ones((2, self._max_row_length), values.dtype)
            _solve_rows(*csr, values, left[rows], (right, squares), constants, options.step_count, scratch)

        self._map_row_chunks(solve_chunk, 2 * (options.step_count + 1) * (A.shape[1] + 8))
        A[...] = left[:, : A.shape[1]]

    def _map_row_chunks[R](self, function: Callable[[_CSR, slice], R], flops_per_entry: int) -> list[R]:
        """Call ``function((indptr, indices), rows)`` on chunks with equal entry counts, for any thread count alike."""
        nnz = len(self.permutation)
        chunk_count = 1 if nnz * flops_per_entry < 2 * _MIN_FLOPS_PER_THREAD else 2 if nnz < 2e7 else 8
        bounds = [0, *np.searchsorted(self._indptr, np.arange(1, chunk_count) * nnz / chunk_count), self.shape[0]]
        chunks = [((self._indptr[a : b + 1], self._indices), slice(a, b)) for a, b in itertools.pairwise(bounds)]
        return map_threads(lambda chunk: function(*chunk), chunks, self._thread_count)


def _pad_columns(block: Floats, dtype: DTypeLike) -> Floats:
    """Return a C-ordered copy with zero columns appended, so that loops over a row have no scalar remainder."""
    padded = np.zeros((len(block), block.shape[1] + -block.shape[1] % _COLUMN_MULTIPLE), dtype)
    padded[:, : block.shape[1]] = block
    return padded


@vector_kernel
def _gather_rows(B: Floats, indices: Array, k: int) -> tuple[Floats, Floats, Floats, Floats]:
    return B[indices[k]], B[indices[k + 1]], B[indices[k + 2]], B[indices[k + 3]]


@vector_kernel
def _add_rows(out: Floats, B: Floats, indices: Array, weights: Floats) -> None:
    """``out += weights @ B[indices]``. The rows are short, so eight of them share the overhead of a loop."""
    for k in range(0, len(indices) - 7, 8):
        (b0, b1, b2, b3), (b4, b5, b6, b7) = _gather_rows(B, indices, k), _gather_rows(B, indices, k + 4)
        w0, w1, w2, w3 = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        w4, w5, w6, w7 = weights[k + 4], weights[k + 5], weights[k + 6], weights[k + 7]
        for r in range(len(out)):
            first_half = w0 * b0[r] + w1 * b1[r] + w2 * b2[r] + w3 * b3[r]
            out[r] += first_half + w4 * b4[r] + w5 * b5[r] + w6 * b6[r] + w7 * b7[r]
    for k in range(len(indices) // 8 * 8, len(indices)):
        subtract_scaled(out, -weights[k], B[indices[k]], len(out))


@vector_kernel
def _dot_rows(out: Floats, B: Floats, indices: Array, vector: Floats) -> None:
    """``out = B[indices] @ vector``. The sums start from a float32 zero, which does not promote the arithmetic."""
    for k in range(0, len(indices) - 7, 8):
        (b0, b1, b2, b3), (b4, b5, b6, b7) = _gather_rows(B, indices, k), _gather_rows(B, indices, k + 4)
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = np.float32(0)
        for r in range(len(vector)):
            v = vector[r]
            s0, s1, s2, s3 = s0 + v * b0[r], s1 + v * b1[r], s2 + v * b2[r], s3 + v * b3[r]
            s4, s5, s6, s7 = s4 + v * b4[r], s5 + v * b5[r], s6 + v * b6[r], s7 + v * b7[r]
        out[k], out[k + 1], out[k + 2], out[k + 3] = s0, s1, s2, s3
        out[k + 4], out[k + 5], out[k + 6], out[k + 7] = s4, s5, s6, s7
    for k in range(len(indices) // 8 * 8, len(indices)):
        b, total = B[indices[k]], np.float32(0)
        for r in range(len(vector)):
            total += vector[r] * b[r]
        out[k] = total


@vector_kernel
def _apply_matrix(indptr: Indices, indices: Array, values: Floats, block: Floats, out: Floats) -> None:
    for i in range(len(out)):
        _add_rows(out[i], block, indices[indptr[i] : indptr[i + 1]], values[indptr[i] : indptr[i + 1]])


@vector_kernel
def _sample_product(indptr: Indices, indices: Array, left: Floats, right: Floats, out: Floats) -> None:
    for i in range(len(left)):
        _dot_rows(out[indptr[i] : indptr[i + 1]], right, indices[indptr[i] : indptr[i + 1]], left[i])


@vector_kernel
def _solve_rows(
    indptr: Indices,
    indices: Array,
    values: Floats,
    A: Floats,
    right: tuple[Floats, Floats],
    constants: Floats,
    step_count: int,
    scratch: tuple[Floats, Floats],
) -> None:
    """Jacobi-preconditioned conjugate gradients on the normal equations of each row. ``right`` is ``(B, B**2)``."""
    (B, squares), ridge, relaxation, rank = right, constants[0], constants[1], A.shape[1]
    vectors, entries = scratch
    zero: Any = np.float32(0)  # A literal would promote float32 arithmetic.
    residual, diagonal, direction, product, scaled = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    for i in range(len(A)):
        row, columns, target = A[i], indices[indptr[i] : indptr[i + 1]], values[indptr[i] : indptr[i + 1]]
        image, previous_rho = entries[0], np.float32(np.inf)
        for r in range(rank):
            residual[r], diagonal[r], direction[r] = -ridge * row[r], ridge, zero
        _dot_rows(image, B, columns, row)
        for k in range(len(columns)):
            image[k] = target[k] - image[k]
        _add_rows(residual, B, columns, image)
        _add_rows(diagonal, squares, columns, entries[1])
        for step_index in range(step_count):
            rho = curvature = zero
            for r in range(rank):
                scaled[r] = residual[r] / diagonal[r]
                rho += residual[r] * scaled[r]
            for r in range(rank):
                direction[r] = scaled[r] + rho / previous_rho * direction[r]
                product[r] = ridge * direction[r]
                curvature += product[r] * direction[r]
            _dot_rows(image, B, columns, direction)
            for k in range(len(columns)):
                curvature += image[k] * image[k]
            if not (curvature > 0 and rho > 0):
                break
            subtract_scaled(row, -relaxation * rho / curvature, direction, rank)
            if step_index + 1 < step_count:
                _add_rows(product, B, columns, image)
                subtract_scaled(residual, rho / curvature, product, rank)
            previous_rho = rho
