"""The user's matrix ``X`` on a device, dense or sparse. Indices and scale factors are NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import array_api_compat as compat
import numpy as np

from proxkit.backends import get_backend
from proxkit.backends.device_csr import DeviceCSR
from proxkit.backends.device_matrix import convert_to_device_csr, is_device_sparse
from proxkit.core.arrays import (
    cast_to_double,
    detach_tensor,
    get_namespace,
    is_complex,
    move_to_device,
    move_to_host,
    reject_tracked_tensor,
)
from proxkit.core.types import Array, Floats, Indices

CHUNK_ENTRIES = 1 << 25  # Bounds each temporary to 256 MB, which a GPU processes in about ten launch latencies.
_MAX_COPIED_ENTRIES = 1 << 28  # Of a dense matrix: a float64 copy of 2 GiB.


def is_device_matrix(X: Any) -> bool:
    return isinstance(X, DeviceFeatures | DeviceCSR) or not get_backend(X).is_host


def wrap_device_matrix(X: Any) -> DeviceFeatures:
    """Validate the shape and dtype of a matrix that `is_device_matrix`. Its entries are not read."""
    if isinstance(X, DeviceFeatures):
        return X
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"X must be a matrix with at least one row and column, got shape {tuple(X.shape)}")
    if is_device_sparse(X):
        features: DeviceFeatures = SparseFeatures(convert_to_device_csr("X", X))
    else:
        reject_tracked_tensor("X", X)
        features = DenseFeatures(detach_tensor(X))
    if is_complex(features.values):
        raise ValueError("X must be real. Complex data not supported")
    return features


class DeviceFeatures(ABC):
    """``array`` is a dense array or a `DeviceCSR`, and ``values`` holds its stored entries. Products are in float64."""

    ndim = 2

    def __init__(self, array: Any, values: Array) -> None:
        self.array, self.values, self.xp = array, values, get_namespace(values)
        self.shape: tuple[int, int] = (array.shape[0], array.shape[1])
        self.size = int(np.prod(values.shape))

    def upload(self, array: Array) -> Array:
        """Copy a NumPy array to the device."""
        return move_to_device(array, self.values)

    def activate_device(self) -> contextlib.AbstractContextManager[Any]:
        """CuPy computes on the current GPU, which a new thread does not inherit."""
        return self.values.device if compat.is_cupy_array(self.values) else contextlib.nullcontext()

    def get_host_matrix(self) -> Any:
        """Return a tensor in host memory as a NumPy or SciPy matrix, and None for any other."""
        if not compat.is_torch_array(self.values) or not self.values.is_cpu:
            return None
        return self.array.copy_to_host() if isinstance(self.array, DeviceCSR) else move_to_host(self.array)

    def prepare_products(self) -> DeviceFeatures:
        """Convert to float64 for repeated products. A large dense matrix is instead converted by chunks in each one."""
        is_large = isinstance(self, DenseFeatures) and self.size > _MAX_COPIED_ENTRIES
        return self if is_large else self.map_values(cast_to_double)

    def __matmul__(self, coefs: Floats) -> Floats:
        """Multiply a NumPy vector or matrix, and return a NumPy array."""
        products = move_to_host(self.multiply(self.upload(np.atleast_2d(coefs.T))))
        return products[0] if coefs.ndim == 1 else products.T

    def iterate_row_ranges(self) -> Iterator[slice]:
        """Yield ranges of rows of which a dense copy has at most about `CHUNK_ENTRIES` entries."""
        row_count, step = self.shape[0], CHUNK_ENTRIES // max(self.shape[1], 1) + 1
        return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))

    @abstractmethod
    def map_values(self, function: Callable[[Array], Array]) -> DeviceFeatures:
        """Apply an elementwise ``function`` that maps zero to zero."""

    @abstractmethod
    def multiply(self, coefs: Array) -> Array:
        """Compute ``coefs @ X.T`` for a matrix on the device."""

    @abstractmethod
    def multiply_transposed(self, vectors: Array) -> Array:
        """Compute ``vectors @ X`` for a matrix on the device."""

    @abstractmethod
    def sum_squares(self, row_factors: Array | None) -> Array:
        """Return the squared column norms of ``diag(row_factors) X``. Both vectors are on the device."""

    @abstractmethod
    def densify_rows(self, rows: slice) -> Array:
        """Return ``X[rows]`` as a dense float64 array, which may be a view."""

    @abstractmethod
    def take_rows(self, rows: Indices) -> DeviceFeatures: ...

    @abstractmethod
    def take_columns(self, columns: Indices) -> DeviceFeatures: ...

    @abstractmethod
    def shift_columns(self, shift: Floats) -> DeviceFeatures:
        """Compute ``X - shift``."""

    @abstractmethod
    def scale(self, factors: Floats, axis: int) -> DeviceFeatures:
        """Multiply the rows (``axis=0``) or the columns (``axis=1``) by ``factors``."""

    @abstractmethod
    def append_column(self, column: Floats) -> DeviceFeatures: ...


class DenseFeatures(DeviceFeatures):
    def __init__(self, array: Array) -> None:
        super().__init__(array, array)

    def map_values(self, function: Callable[[Array], Array]) -> DeviceFeatures:
        return DenseFeatures(function(self.array))

    def _iterate_double_chunks(self) -> Iterator[tuple[slice, Array]]:
        ranges = [slice(0, self.shape[0])] if self.array.dtype == self.xp.float64 else self.iterate_row_ranges()
        return ((rows, self.densify_rows(rows)) for rows in ranges)

    def multiply(self, coefs: Array) -> Array:
        products = [coefs @ chunk.T for _, chunk in self._iterate_double_chunks()]
        return products[0] if len(products) == 1 else self.xp.concat(products, axis=1)

    def multiply_transposed(self, vectors: Array) -> Array:
        return sum(vectors[:, rows] @ chunk for rows, chunk in self._iterate_double_chunks())

    def sum_squares(self, row_factors: Array | None) -> Array:
        total: Array = 0.0
        for rows in self.iterate_row_ranges():
            chunk = self.densify_rows(rows)
            chunk = chunk if row_factors is None else chunk * row_factors[rows][:, None]
            total = total + self.xp.ones_like(chunk[:, 0]) @ (chunk * chunk)  # CuPy's sum over rows is slower.
        return total

    def densify_rows(self, rows: slice) -> Array:
        return cast_to_double(self.array[rows, :])

    def _take_indices(self, indices: Indices, axis: int) -> DeviceFeatures:
        return DenseFeatures(self.xp.take(self.array, self.upload(indices), axis=axis))

    def take_rows(self, rows: Indices) -> DeviceFeatures:
        return self._take_indices(rows, 0)

    def take_columns(self, columns: Indices) -> DeviceFeatures:
        return self._take_indices(columns, 1)

    def shift_columns(self, shift: Floats) -> DeviceFeatures:
        return DenseFeatures(cast_to_double(self.array) - self.upload(shift))

    def scale(self, factors: Floats, axis: int) -> DeviceFeatures:
        return DenseFeatures(cast_to_double(self.array) * self.upload(np.expand_dims(factors, 1 - axis)))

    def append_column(self, column: Floats) -> DeviceFeatures:
        return DenseFeatures(self.xp.concat([cast_to_double(self.array), self.upload(column[:, None])], axis=1))


class SparseFeatures(DeviceFeatures):
    def __init__(self, array: DeviceCSR, transposed: DeviceCSR | None = None) -> None:
        super().__init__(array, array.data)
        if transposed is not None:
            self._transposed = transposed

    @functools.cached_property
    def _transposed(self) -> DeviceCSR:
        return self.array.T

    @functools.cached_property
    def _row_indices(self) -> Array:
        return self.array.compute_row_indices()

    def map_values(self, function: Callable[[Array], Array]) -> DeviceFeatures:
        values = function(self.values)
        return self if values is self.values else SparseFeatures(self.array.replace_data(values))

    def multiply(self, coefs: Array) -> Array:
        return (self.array @ coefs.T).T

    def multiply_transposed(self, vectors: Array) -> Array:
        return (self._transposed @ vectors.T).T

    def sum_squares(self, row_factors: Array | None) -> Array:
        values = cast_to_double(self._transposed.data)
        values = values if row_factors is None else values * row_factors[self._transposed.indices]
        ones = self.xp.ones(self.shape[0], dtype=values.dtype, device=values.device)
        return self._transposed.replace_data(values * values) @ ones

    def densify_rows(self, rows: slice) -> Array:
        entries, xp = slice(int(self.array.indptr[rows.start]), int(self.array.indptr[rows.stop])), self.xp
        chunk = xp.zeros((rows.stop - rows.start, self.shape[1]), dtype=xp.float64, device=self.values.device)
        columns = xp.astype(self.array.indices[entries], xp.int64)
        chunk[self._row_indices[entries] - rows.start, columns] = cast_to_double(self.values[entries])
        return chunk

    def _select_csr_rows(self, matrix: DeviceCSR, rows: Indices) -> DeviceCSR:
        xp, selected = self.xp, self.upload(rows)
        starts = matrix.indptr[selected]
        indptr = xp.cumulative_sum(xp.astype(matrix.indptr[selected + 1] - starts, xp.int64), include_initial=True)
        positions = xp.arange(int(indptr[-1]), device=self.values.device)
        sources = positions + (starts - indptr[:-1])[xp.searchsorted(indptr, positions, side="right") - 1]
        indptr, shape = xp.astype(indptr, matrix.indptr.dtype), (len(rows), matrix.shape[1])
        return DeviceCSR(matrix.backend, indptr, matrix.indices[sources], matrix.data[sources], shape)

    def take_rows(self, rows: Indices) -> DeviceFeatures:
        return SparseFeatures(self._select_csr_rows(self.array, rows))

    def take_columns(self, columns: Indices) -> DeviceFeatures:
        transposed = self._select_csr_rows(self._transposed, columns)
        return SparseFeatures(transposed.T, transposed)

    def _add_dense_columns(self, columns: Indices, block: Array, column_count: int) -> DeviceFeatures:
        """Add the NumPy ``block``, which broadcasts to (rows, columns), to the ``columns`` of a wider matrix."""
        xp, shape = self.xp, (self.shape[0], len(columns))
        added = xp.arange(shape[0], device=self.values.device)[:, None], self.upload(columns), self.upload(block)
        stored = self._row_indices, xp.astype(self.array.indices, xp.int64), cast_to_double(self.values)
        flat = (xp.reshape(xp.broadcast_to(part, shape), (-1,)) for part in added)
        coordinates = (xp.concat(pair) for pair in zip(stored, flat, strict=True))
        return SparseFeatures(self.array.backend.assemble_csr(*coordinates, (shape[0], column_count)))

    def shift_columns(self, shift: Floats) -> DeviceFeatures:
        columns = np.flatnonzero(shift)
        return self._add_dense_columns(columns, -shift[columns], self.shape[1]) if len(columns) else self

    def scale(self, factors: Floats, axis: int) -> DeviceFeatures:
        indices = self.array.indices if axis else self._row_indices
        return self.map_values(lambda values: cast_to_double(values) * self.upload(factors)[indices])

    def append_column(self, column: Floats) -> DeviceFeatures:
        return self._add_dense_columns(np.array(self.shape[1:]), column[:, None], self.shape[1] + 1)
