"""Dense design matrices. The data are read in place, in either memory order."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.threads import map_range_chunks
from proxkit.core.tolerances import EPS, FLOAT32_ROUNDOFF
from proxkit.core.types import Array, Floats, Indices
from proxkit.design import dense_kernels as kernels
from proxkit.design.base import (
    WORKSPACE_BYTES,
    ColumnSet,
    ColumnStorage,
    CorrelationEstimate,
    CostEstimate,
    Design,
    RowSet,
    estimate_costs,
    make_readonly_view,
)
from proxkit.design.centering import finalize_moments
from proxkit.design.narrow_gram import MAX_NARROW_COLUMNS, compute_narrow_gram
from proxkit.design.weighted_gram import compute_weighted_gram

_FLOAT32_CHUNK_ROWS = 10_000  # Rows accumulated in float32 before the partial sum is added in float64.
_MAX_IMPLICIT_MEAN = 256  # In standard deviations. Implicit centering of a larger mean cancels too many digits.


def convert_to_contiguous(X: Array) -> Floats:
    """Return ``X`` as an aligned, contiguous float64 array. It is copied only if necessary."""
    is_usable = X.dtype == np.float64 and X.flags.forc and X.flags.aligned
    return X if is_usable else np.array(X, dtype=np.float64, order="K")


class DenseDesign(Design):
    """``is_copy`` means that ``X`` was converted for this fit, so it counts as the one copy that a fit may make."""

    _shares_parent_cache = False

    def __init__(self, X: Array, weights: Floats, is_centered: bool, is_copy: bool = False) -> None:
        X, original = convert_to_contiguous(X), X
        is_copy = is_copy or X is not original
        self.shape, self.is_centered, self.sqrt_weights = X.shape, is_centered, np.sqrt(weights)
        self.costs = estimate_costs(*X.shape)
        self.workspace_bytes = WORKSPACE_BYTES + (0 if is_copy else X.nbytes / 4)
        self._X, self._weights, self._is_row_major = make_readonly_view(X), weights, X.flags.c_contiguous
        self._can_copy = not is_copy or X.nbytes < WORKSPACE_BYTES
        self._lock = threading.Lock()
        self._gram: Floats | None = None
        self._float32_copy: Array | None = None
        self._compute_moments()

    def _compute_moments(self) -> None:
        """Compute means and norms in one pass. Using a row as the pivot makes constant columns exactly zero."""
        X, weights, (n, p) = self._X, self._weights, self.shape
        pivot = X[weights.argmax()].copy() if self.is_centered else np.zeros(p)

        def process_range(a: int, b: int) -> Floats:
            moments = np.zeros((2, p))
            if self._is_row_major:
                kernels.accumulate_moments_by_row(X[a:b], weights[a:b], pivot, moments[0], moments[1])
            else:
                kernels.compute_moments_by_column(X.T[a:b], weights, pivot[a:b], moments[0, a:b], moments[1, a:b])
            return moments

        first, *others = map_range_chunks(process_range, n if self._is_row_major else p, X.size)
        moments = sum(others, first)
        self._mean_remainder, self.column_norms, max_mean = finalize_moments(
            pivot, moments[0], moments[1], weights, self.is_centered
        )
        self._pivot, self.column_means = pivot, pivot + self._mean_remainder
        self._centers_implicitly = max_mean <= _MAX_IMPLICIT_MEAN

    def _materialize_rows(self, rows: slice, scale: Floats, buffer: Array) -> Array:
        """Write ``Z[rows] * scale`` to the flat array ``buffer``, in the memory order of ``X``."""
        X, mean, sqrt_weights = self._X, (self._pivot, self._mean_remainder), self.sqrt_weights[rows]
        n, p = len(sqrt_weights), len(scale)
        out = buffer[: n * p].reshape((n, p), order="C" if self._is_row_major else "F")

        def process_range(a: int, b: int) -> None:
            if self._is_row_major:
                kernels.center_and_scale_by_row(X[rows][a:b], *mean, sqrt_weights[a:b], scale, out[a:b])
            else:
                columns, block = np.arange(a, b), out.T[a:b]
                kernels.center_and_scale_by_column(X.T, columns, rows.start, *mean, sqrt_weights, scale[a:b], block)

        map_range_chunks(process_range, out.shape[0 if self._is_row_major else 1], out.size)
        return out

    def _iterate_chunks(self, min_rows: int = 8, use_float32: bool = False) -> Iterator[tuple[slice, Array]]:
        """Yield chunks of rows of ``Z`` in a reused buffer. In float32, the columns are scaled to unit norm."""
        n, p = self.shape
        scale, dtype = (divide_or_zero(1.0, self.column_norms), np.float32) if use_float32 else (np.ones(p), np.float64)
        chunk_rows = max((1 << 18) // p, min_rows)
        buffer = np.empty(min(chunk_rows, n) * p, dtype)
        for first in range(0, n, chunk_rows):
            rows = slice(first, first + chunk_rows)
            yield rows, self._materialize_rows(rows, scale, buffer)

    def apply_forward(self, coefs: Floats) -> Floats:
        if not self._centers_implicitly:
            return np.hstack([coefs @ chunk.T for _, chunk in self._iterate_chunks()])
        coefs = coefs * (self.column_norms > 0)
        product = coefs @ self._X.T if self._is_row_major else np.ascontiguousarray((self._X @ coefs.T).T)
        product -= (coefs @ self.column_means)[:, None]
        product *= self.sqrt_weights
        return product

    def apply_adjoint(self, residuals: Floats) -> Floats:
        if not self._centers_implicitly:
            return sum((residuals[:, rows] @ chunk for rows, chunk in self._iterate_chunks()), np.zeros(1))
        weighted = residuals * self.sqrt_weights
        product = np.ascontiguousarray((self._X.T @ weighted.T).T)  # BLAS is faster in this operand order.
        product -= weighted.sum(axis=1)[:, None] * self.column_means
        product *= self.column_norms > 0
        return product

    def prepare_products(self, product_count: int) -> None:
        # The error bound of a float32 product grows with n, and soon becomes too loose to exclude columns.
        n, p = self.shape
        with self._lock:
            if self._float32_copy is None and self._can_copy and product_count >= 20 and n <= 20_000 and n * p > 1e5:
                scale = divide_or_zero(1.0, self.column_norms)
                self._float32_copy = self._materialize_rows(slice(0, n), scale, np.empty(n * p, np.float32))

    def estimate_correlations(self, residuals: Floats) -> CorrelationEstimate:
        normalized, (n, p) = self._float32_copy, self.shape
        if normalized is None:
            error = self.column_norms * (n * EPS * _MAX_IMPLICIT_MEAN)
            return CorrelationEstimate(self.apply_adjoint(residuals), np.ones(p), error)
        error = self.column_norms * ((n + 4) * FLOAT32_ROUNDOFF)
        return CorrelationEstimate(residuals.astype(np.float32) @ normalized, self.column_norms, error)

    def _compute_full_gram(self, use_float32: bool = False) -> Floats:
        n, p = self.shape
        self._float32_copy = None  # All columns are in the working set, so the KKT check no longer needs it.
        if p <= MAX_NARROW_COLUMNS:
            return self._compute_narrow_gram(self.sqrt_weights)[0]
        min_rows = min(_FLOAT32_CHUNK_ROWS if use_float32 else 2 * p, n // 2 + 256)
        chunk_grams = (chunk.T @ chunk for _, chunk in self._iterate_chunks(min_rows, use_float32))
        gram = next(chunk_grams).astype(np.float64, copy=False)
        for chunk_gram in chunk_grams:
            gram += chunk_gram
        return gram

    def _compute_narrow_gram(self, target: Floats) -> tuple[Floats, Floats]:
        return compute_narrow_gram(self._X, self._pivot, self._mean_remainder, self.sqrt_weights, target)

    def compute_normal_equations(self, target: Floats) -> tuple[Floats, Floats]:
        is_downdate_cheaper = self._shares_parent_cache and self._X.size > 1 << 15
        if self._gram is not None or self.shape[1] > MAX_NARROW_COLUMNS or is_downdate_cheaper:
            return super().compute_normal_equations(target)
        gram, correlation = self._compute_narrow_gram(target)
        self._gram, self.costs = gram, CostEstimate(self.costs.sweep, 0.0)
        return gram, correlation

    def compute_gram(self, first: int = 0) -> Floats:
        with self._lock:
            if self._gram is None:
                self._gram, self.costs = self._compute_full_gram(), self.costs._replace(gram=0.0)
        return self._gram[first:]

    def compute_float32_gram(self) -> tuple[Floats, float] | None:
        n, p = self.shape
        if self._gram is not None or p < 1000 or n < 2 * p:
            return None
        gram = self._compute_full_gram(use_float32=True)
        np.fill_diagonal(gram, 1.0)
        gram *= self.column_norms
        gram *= self.column_norms[:, None]
        return gram, 1.01 * (_FLOAT32_CHUNK_ROWS + 4) * FLOAT32_ROUNDOFF

    def _get_column_capacity(self) -> int:
        """Return the number of columns that the memory budget allows to be copied."""
        fraction = 0.0 if not self._can_copy else 0.75 if self._float32_copy is None else 0.25
        return min(int(fraction * self._X.nbytes + WORKSPACE_BYTES / 4) // (8 * self.shape[0]), self.shape[1] - 1)

    def should_use_all_columns(self, count: int) -> bool:
        return count > self._get_column_capacity()

    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> ColumnSet:
        count = len(columns)
        if isinstance(previous, DenseMatrix) and count <= len(previous.buffer):
            cached_count, buffer = previous.shape[1], previous.buffer
        else:  # Spare capacity uses no physical memory until it is written.
            cached_count, buffer = 0, np.empty((max(count, self._get_column_capacity()), self.shape[0]))
        new, out, mean = columns[cached_count:], buffer[cached_count:count], (self._pivot, self._mean_remainder)

        def process_range(a: int, b: int) -> None:
            if self._is_row_major:
                kernels.gather_columns(self._X, new[a:b], *mean, self.sqrt_weights, out[a:b])
            else:
                scale = np.ones(b - a)
                kernels.center_and_scale_by_column(self._X.T, new[a:b], 0, *mean, self.sqrt_weights, scale, out[a:b])

        map_range_chunks(process_range, len(new), (8 if self._is_row_major else 2) * out.size)
        return DenseMatrix(buffer[:count].T, self.column_norms[columns], buffer)

    def pack_columns(self) -> ColumnSet:
        self._float32_copy = None  # Free its memory for the packed copy.
        return self.take_columns(np.arange(self.shape[1]))

    def get_storage(self) -> ColumnStorage:
        if self._is_row_major or not self._centers_implicitly or (self._weights != 1).any():
            return self.pack_columns().get_storage()
        return _make_dense_storage(self._X.T, self.column_means, self.sqrt_weights)

    def reweight_rows(self, weights: Floats) -> Design:
        return _FoldDesign(self, weights)


class _FoldDesign(DenseDesign):
    """A design whose weights mostly equal its parent's. It reuses the parent's float32 copy and Gram matrix."""

    def __init__(self, parent: DenseDesign, weights: Floats) -> None:
        super().__init__(parent._X, weights, parent.is_centered)
        self._parent = parent
        self._changed_rows = np.flatnonzero(weights != parent._weights)
        only_drops_rows = not weights[self._changed_rows].any()
        # Downdating the parent's Gram matrix cancels digits if the dropped rows dominate a column.
        keeps_norms = ((3 * self.column_norms >= parent.column_norms) | (self.column_norms == 0)).all()
        self._shares_parent_cache = only_drops_rows and keeps_norms and 2 * len(self._changed_rows) <= len(weights)
        if self._shares_parent_cache:
            self.costs = self.costs._replace(gram=self.costs.gram * 2 * len(self._changed_rows) / len(weights))

    def prepare_products(self, product_count: int) -> None:
        DenseDesign.prepare_products(self._parent if self._shares_parent_cache else self, product_count)

    def estimate_correlations(self, residuals: Floats) -> CorrelationEstimate:
        # The residuals are centered and zero on the dropped rows, so the parent's columns give the same products.
        return DenseDesign.estimate_correlations(self._parent if self._shares_parent_cache else self, residuals)

    def compute_float32_gram(self) -> None:
        return None

    def _compute_full_gram(self, use_float32: bool = False) -> Floats:
        if not self._shares_parent_cache:
            return super()._compute_full_gram()
        parent, rows = self._parent, self._changed_rows
        mean_shift = (self._pivot - parent._pivot) + (self._mean_remainder - parent._mean_remainder)
        dropped = parent._X[np.append(rows, 0)]
        dropped -= parent._pivot
        dropped -= parent._mean_remainder
        dropped[:-1] *= parent.sqrt_weights[rows, None]
        dropped[-1] = mean_shift * self._weights.sum() ** 0.5  # A rank-one term that recenters on the fold's mean.
        gram = dropped.T @ dropped
        np.subtract(parent.compute_gram(), gram, out=gram)
        is_constant = self.column_norms == 0
        gram[is_constant] = gram[:, is_constant] = 0.0
        return gram


class DenseMatrix(ColumnSet, RowSet):
    """An explicit dense matrix: any weights and centering have been applied to ``array``.

    If ``buffer`` is given, ``array.T`` is its leading rows, and the others are spare capacity for more columns.
    """

    is_dense = True

    def __init__(self, array: Floats, column_norms: Floats | None = None, buffer: Floats | None = None) -> None:
        self.array, self._transposed, self.buffer = array, array.T, array.T if buffer is None else buffer
        self.shape = (array.shape[0], array.shape[1])
        self.costs = estimate_costs(*self.shape)
        self._row_gram_cache: tuple[Floats, Floats] | None = None
        if column_norms is not None:
            self.column_norms = column_norms

    @functools.cached_property
    def column_norms(self) -> Floats:  # type: ignore[override]
        return np.sqrt(np.einsum("ij,ij->j", self.array, self.array))

    def apply_forward(self, coefs: Floats) -> Floats:
        if coefs.ndim == 2 and self.array.size > 1e5 and 4 * np.count_nonzero(coefs) < self.shape[1]:
            support = np.flatnonzero(coefs.any(axis=0))
            return coefs[:, support] @ self._transposed[support]
        return coefs @ self._transposed

    def apply_adjoint(self, residuals: Floats) -> Floats:
        return residuals @ self.array

    def compute_gram(self, first: int = 0) -> Floats:
        new, rows = self._transposed[first:], np.empty((self.shape[1] - first, self.shape[1]))
        np.matmul(new, self._transposed[:first].T, out=rows[:, :first])
        np.matmul(new, new.T, out=rows[:, first:])
        return rows

    def compute_weighted_gram(self, weights: Floats) -> Floats:
        if self.array.size > 1 << 15:  # Chunking a smaller matrix costs more than it saves.
            return compute_weighted_gram(self._storage, np.sqrt(weights)[None])
        scaled = self._transposed * np.sqrt(weights)
        return scaled @ scaled.T

    def estimate_weighted_gram(self, weights: Floats) -> Floats:
        """Like `compute_weighted_gram`, but in float32."""
        norms = self.column_norms * np.sqrt(weights.mean())
        return compute_weighted_gram(self._storage, np.sqrt(weights)[None], norm_estimates=norms)

    def compute_row_gram(self, weights: Floats) -> Floats:
        """Compute ``Z @ diag(weights) @ Z.T``. It is cached, since each alpha of a path needs the same matrix."""
        if self._row_gram_cache is None or not np.allclose(weights, self._row_gram_cache[0], rtol=1e-15, atol=0):
            scaled = self.array if (weights == 1).all() else self.array * np.sqrt(weights)
            self._row_gram_cache = weights, scaled @ scaled.T
        return self._row_gram_cache[1]

    def add_squared_row_norms(self, weights: Floats, out: Floats) -> None:
        if self.array.flags.c_contiguous:
            kernels.add_row_squares_by_row(make_readonly_view(self.array), weights, out)
        else:
            kernels.add_row_squares_by_column(make_readonly_view(self._transposed), weights, out)

    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> ColumnSet:
        return DenseMatrix(self._transposed[columns].T, self.column_norms[columns])

    def take_submatrix(self, rows: Indices, columns: Indices, extra_rows: Floats | None = None) -> RowSet:
        extra_rows = np.empty((0, len(columns))) if extra_rows is None else extra_rows
        stored, block = columns[columns < self.shape[1]], np.empty((len(columns), len(rows) + len(extra_rows)))
        if len(stored):
            kernels.gather_submatrix(make_readonly_view(self.array), rows, stored, block)
        block[len(stored) :, : len(rows)], block[:, len(rows) :] = 1.0, extra_rows.T
        return DenseMatrix(block.T)

    def get_storage(self) -> ColumnStorage:
        return self._storage

    @functools.cached_property
    def _storage(self) -> ColumnStorage:
        """A view of a Fortran-ordered ``array``, or a copy of a C-ordered one."""
        return _make_dense_storage(self._transposed, np.zeros(self.shape[1]), np.zeros(self.shape[0]))


def _make_dense_storage(transposed: Floats, mean: Floats, sqrt_weights: Floats) -> ColumnStorage:
    values, start = make_readonly_view(transposed.reshape(-1)), np.arange(len(transposed)) * len(sqrt_weights)
    return ColumnStorage(values, None, start, start + len(sqrt_weights), mean, sqrt_weights)
