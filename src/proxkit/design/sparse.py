"""Sparse design matrices, in CSC format for access by columns and CSR format for access by rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import divide_or_zero
from proxkit.core.csr import create_csr
from proxkit.core.threads import map_range_chunks
from proxkit.core.tolerances import EPS, FLOAT32_ROUNDOFF
from proxkit.core.types import Array, Floats, Indices
from proxkit.design import sparse_kernels as kernels
from proxkit.design.base import (
    WORKSPACE_BYTES,
    ColumnSet,
    ColumnStorage,
    CorrelationEstimate,
    Design,
    RowSet,
    estimate_costs,
    make_readonly_view,
)
from proxkit.design.centering import MAX_STANDARDIZED_MEAN, finalize_moments, find_large_means, shift_columns
from proxkit.design.dense import DenseMatrix
from proxkit.design.sparse_products import compute_adjoint_products, compute_forward_products, compute_stored_gram
from proxkit.linalg.csr import add_csr_adjoint

_MAX_PACKED_ENTRIES = 1 << 21
_MIN_LANE_BATCH_SIZE = 6  # Fewer vectors are faster one at a time.


class CompressedArrays(NamedTuple):
    """The arrays of a CSR or CSC matrix, in the types that the kernels are compiled for."""

    values: Floats
    indices: Array
    indptr: Indices

    @staticmethod
    def from_matrix(X: Array) -> CompressedArrays:
        values, indices = np.ascontiguousarray(X.data), np.ascontiguousarray(X.indices, np.int32).view(np.uint32)
        return CompressedArrays(make_readonly_view(values), make_readonly_view(indices), X.indptr.astype(np.intp))


class SparseColumns(ColumnSet):
    """CSC storage with the row weights applied and implicit centering."""

    def __init__(self, storage: ColumnStorage, norms: Floats) -> None:
        self._storage, self.column_norms = storage, norms
        self.shape = (len(storage.sqrt_weights), len(norms))
        entry_count = int((storage.stop - storage.start).sum())
        self.costs = estimate_costs(*self.shape, entry_count)

    def apply_forward(self, coefs: Floats) -> Floats:
        if len(coefs) >= _MIN_LANE_BATCH_SIZE:
            return compute_forward_products(self._storage, coefs)
        values, rows, start, stop, mean, sqrt_weights = self._storage
        product = np.multiply.outer(-np.einsum("bj,j->b", coefs, mean), sqrt_weights)
        for w, out in zip(np.ascontiguousarray(coefs), product, strict=True):
            kernels.apply_forward_vector(values, rows, start, stop, w, out)
        return product

    def apply_adjoint(self, residuals: Floats) -> Floats:
        values, rows, start, stop, mean, sqrt_weights = self._storage
        if len(residuals) < _MIN_LANE_BATCH_SIZE:
            product = np.empty((len(residuals), len(start)))
            for r, out in zip(np.ascontiguousarray(residuals), product, strict=True):
                kernels.apply_adjoint_vector(values, rows, start, stop, r, out)
        else:
            product = compute_adjoint_products(self._storage, residuals, np.ones(len(start)), np.float64)
        product -= np.einsum("bi,i->b", residuals, sqrt_weights)[:, None] * mean
        product *= self.column_norms > 0
        return product

    def compute_gram(self, first: int = 0) -> Floats:
        mean, sqrt_weights, is_constant = self._storage.mean, self._storage.sqrt_weights, self.column_norms == 0
        rows, root = compute_stored_gram(self._storage, first), np.linalg.norm(sqrt_weights)
        for start in range(0, len(rows), 64):  # In tiles, to avoid a temporary of the same size.
            rows[start : start + 64] -= np.multiply.outer(root * mean[first + start : first + start + 64], root * mean)
        rows[:, is_constant] = rows[is_constant[first:]] = 0.0
        return rows

    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> ColumnSet:
        values, rows, start, stop, mean, sqrt_weights = self._storage
        start, stop = start[columns], stop[columns]
        ends = np.cumsum(stop - start)
        if ends[-1] < _MAX_PACKED_ENTRIES:  # Contiguous columns are read twice as fast.
            packed = np.empty(ends[-1]), np.empty(ends[-1], np.uint32)
            kernels.pack_columns(values, rows, start, stop, *packed)
            values, rows = map(make_readonly_view, packed)
            start, stop = ends - (stop - start), ends
        storage = ColumnStorage(values, rows, start, stop, mean[columns], sqrt_weights)
        return SparseColumns(storage, self.column_norms[columns])

    def get_storage(self) -> ColumnStorage:
        return self._storage


class SparseDesign(SparseColumns, Design):
    def __init__(self, X: Array, weights: Floats, is_centered: bool) -> None:
        self._X = X = convert_to_canonical_csc(X)
        self.is_centered, self.sqrt_weights, self.workspace_bytes = is_centered, np.sqrt(weights), WORKSPACE_BYTES
        mean, norms = _compute_moments(X, weights, is_centered)
        self.column_means = mean
        is_shifted = find_large_means(mean, norms, weights.sum()) & (norms > 0)
        if is_shifted.any():
            shift = np.where(is_shifted, mean, 0.0)
            X = convert_to_canonical_csc(shift_columns(X, shift, weights > 0))
            mean, norms = _compute_moments(X, weights, is_centered)
            self.column_means = mean + shift
        values, rows, start, stop = _get_csc_arrays(X)
        if (weights != 1).any():
            scaled = np.empty_like(values)
            kernels.scale_rows(values, rows, self.sqrt_weights, scaled)
            values = make_readonly_view(scaled)
        super().__init__(ColumnStorage(values, rows, start, stop, mean, self.sqrt_weights), norms)

    def estimate_correlations(self, residuals: Floats) -> CorrelationEstimate:
        if len(residuals) <= 2:
            error = self.column_norms * (self.shape[0] * EPS * MAX_STANDARDIZED_MEAN)
            return CorrelationEstimate(self.apply_adjoint(residuals), np.ones(self.shape[1]), error)
        # The residuals are centered, so centering the columns would not change the products.
        scale, error = self._float32_scale_and_error
        correlations = compute_adjoint_products(self._storage, residuals, scale, np.float32)
        return CorrelationEstimate(correlations, self.column_norms, error)

    @functools.cached_property
    def _float32_scale_and_error(self) -> tuple[Floats, Floats]:
        """The scale that keeps each column within the range of float32, and the error bound of its products."""
        _, _, start, stop, mean, sqrt_weights = self._storage
        uncentered_norms = self.column_norms + np.abs(mean) * np.linalg.norm(sqrt_weights)
        return divide_or_zero(1.0, self.column_norms), uncentered_norms * (stop - start + 4) * FLOAT32_ROUNDOFF

    def reweight_rows(self, weights: Floats) -> Design:
        return SparseDesign(self._X, weights, self.is_centered)


class SparseRows(RowSet):
    """A canonical CSR matrix."""

    is_dense = False

    def __init__(self, array: Array) -> None:
        self.array, self.shape = array, array.shape

    @functools.cached_property
    def column_norms(self) -> Floats:  # type: ignore[override]
        return np.sqrt(self.compute_column_sums()[1])

    @functools.cached_property
    def _transposed(self) -> Array:
        return self.array.T

    def _map_chunks[R](self, function: Callable[[SparseRows, slice], R]) -> list[R]:
        """Call ``function`` on views of ranges of the rows, in threads if the matrix is large."""
        X = self.array

        def process_range(start: int, stop: int) -> R:
            if stop - start == X.shape[0]:
                return function(self, slice(None))
            entries, indptr = slice(X.indptr[start], X.indptr[stop]), X.indptr[start : stop + 1] - X.indptr[start]
            chunk = create_csr(X.data[entries], X.indices[entries], indptr, X.shape[1])
            return function(SparseRows(chunk), slice(start, stop))

        return map_range_chunks(process_range, X.shape[0], 3 * (len(X.data) - 4 * X.shape[1]))

    def apply_forward(self, coefs: Floats) -> Floats:
        return np.concatenate(self._map_chunks(lambda chunk, _: chunk.array @ coefs))

    def apply_adjoint(self, residuals: Floats) -> Floats:
        def multiply_chunk(chunk: SparseRows, rows: slice) -> Floats:
            if chunk is self:
                return self._transposed @ residuals
            X, product = chunk.array, np.zeros(self.shape[1])  # SciPy's transpose would copy the view.
            add_csr_adjoint(X.indptr, X.indices, X.data, np.ascontiguousarray(residuals[rows], float), product)
            return product

        return functools.reduce(np.add, self._map_chunks(multiply_chunk))

    @functools.cached_property
    def _arrays(self) -> CompressedArrays:
        return CompressedArrays.from_matrix(self.array)

    def compute_column_sums(self) -> Floats:
        """Compute the sum and the sum of squares of each column, as two rows."""

        def sum_chunk(chunk: SparseRows, _: slice) -> Floats:
            moments = np.zeros((self.shape[1], 2))
            kernels.accumulate_csr_moments(chunk._arrays.values, chunk._arrays.indices, moments)
            return moments.T

        return functools.reduce(np.add, self._map_chunks(sum_chunk))

    def compute_weighted_gram(self, weights: Floats) -> Floats:
        gram = np.zeros((self.shape[1], self.shape[1]))
        kernels.accumulate_csr_gram(*self._arrays, weights, gram)
        return gram

    def add_squared_row_norms(self, weights: Floats, out: Floats) -> None:
        self._map_chunks(lambda chunk, rows: kernels.add_csr_row_squares(*chunk._arrays, weights, out[rows]))

    def take_submatrix(self, rows: Indices, columns: Indices, extra_rows: Floats | None = None) -> RowSet:
        features = columns[columns < self.shape[1]]
        if not len(features):
            return DenseMatrix(np.empty((self.shape[0], 0))).take_submatrix(rows, columns, extra_rows)
        block = self.array[rows]
        block = block if len(features) == self.shape[1] else block[:, features]
        if len(features) < len(columns):
            block = sp.hstack([block, sp.csr_array(np.ones((len(rows), 1)))], format="csr")
        if extra_rows is not None and len(extra_rows):
            block = sp.vstack([block, sp.csr_array(extra_rows)], format="csr")
        block.sort_indices()
        size = block.shape[0] * block.shape[1]
        # BLAS multiplies a small or fairly dense block faster, despite its zeros.
        is_dense = size <= 1 << 14 or size <= min(10 * block.nnz, 1 << 23)
        return DenseMatrix(block.toarray(order="F")) if is_dense else SparseRows(block)


def convert_to_canonical_csc(X: Array) -> Array:
    """Convert ``X`` to float64 CSC with sorted indices and no duplicates, without modifying it."""
    if X.dtype != np.float64:  # Convert first, so that summing duplicates cannot overflow a small integer type.
        X = X.copy()
        X = X if hasattr(X, "has_canonical_format") and X.format != "bsr" else X.tocsc()
        X.data = X.data.astype(np.float64)
    columns = X.tocsc()
    if not columns.has_canonical_format:
        columns = columns.copy() if columns is X else columns
        columns.sum_duplicates()
    return columns


def _get_csc_arrays(X: Array) -> tuple[Floats, Array, Indices, Indices]:
    values, rows, indptr = CompressedArrays.from_matrix(X)
    return values, rows, indptr[:-1], indptr[1:]


def _compute_moments(X: Array, weights: Floats, is_centered: bool) -> tuple[Floats, Floats]:
    moments = np.empty((3, X.shape[1]))
    kernels.compute_moments(*_get_csc_arrays(X), weights, is_centered, moments)
    pivot, sums, squares = moments
    remainder, norms, _ = finalize_moments(pivot, sums, squares, weights, is_centered)
    return pivot + remainder, norms
