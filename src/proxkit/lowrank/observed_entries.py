"""The observed entries of a matrix, in coordinate format.

The entries and the factors may be on a device. Statistics with one value per row or column are always on the host.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.backends.device_csr import SparseBackend
from proxkit.core.arrays import get_namespace, make_zeros, move_to_device, move_to_host, sum_entries
from proxkit.core.kernel import vector_kernel
from proxkit.core.threads import map_range_chunks
from proxkit.core.types import Array, Floats, Indices
from proxkit.engines.low_rank.device_pattern import sample_device_product
from proxkit.engines.low_rank.subspace import Factors
from proxkit.linalg.cholesky import dot

_MAX_DENSE_ENTRIES = 500_000_000


class ObservedEntries(NamedTuple):
    """On a device, the indices are int64 and no entry occurs twice."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[int, int]

    def take(self, index: Array) -> ObservedEntries:
        return ObservedEntries(self.rows[index], self.columns[index], self.values[index], self.shape)

    def transpose(self) -> ObservedEntries:
        return ObservedEntries(self.columns, self.rows, self.values, self.shape[::-1])

    def compute_rmse(self, factors: Factors | None = None) -> float:
        """Return the root mean squared error of ``factors``, or of the zero matrix."""
        fitted = 0.0 if factors is None else compute_factor_entries(factors, self.rows, self.columns)
        return (sum_entries((self.values - fitted) ** 2) / len(self.values)) ** 0.5

    def is_fully_observed_once(self) -> bool:
        size = self.shape[0] * self.shape[1]
        if len(self.values) != size or not get_backend(self.values).is_host:
            return len(self.values) == size
        return bool(np.bincount(self.rows * self.shape[1] + self.columns).max() == 1)

    def build_dense_matrix(self) -> Array:
        """Return the mean of the observations of each entry, and zero where there are none."""
        check_dense_shape(self.shape)
        if not get_backend(self.values).is_host:
            matrix = make_zeros(self.shape, self.values)
            matrix[self.rows, self.columns] = self.values
            return matrix
        flat_indices, size = self.rows * self.shape[1] + self.columns, self.shape[0] * self.shape[1]
        sums, counts = np.bincount(flat_indices, self.values, size), np.bincount(flat_indices, None, size)
        return (sums / np.maximum(counts, 1)).reshape(self.shape)

    def sum_columns(self, values: Array = None) -> Floats:
        """Return, on the host, each column's sum of ``values``, which has one per entry. None counts the entries."""
        if not isinstance(backend := get_backend(self.columns), SparseBackend):
            return np.bincount(self.columns, values, self.shape[1]).astype(np.float64, copy=False)
        xp = get_namespace(self.values)  # A device's `bincount` adds in an order that differs between runs.
        values, zeros = xp.ones_like(self.values) if values is None else values, xp.zeros_like(self.columns)
        sums = backend.assemble_csr(self.columns, zeros, values, (self.shape[1], 1))
        return move_to_host(sums @ xp.ones(1, dtype=values.dtype, device=values.device))

    def sum_rows(self, values: Array = None) -> Floats:
        return self.transpose().sum_columns(values)

    def build_count_matrix(self) -> Any:
        """Return the number of observations of each entry, as a CSR matrix on the entries' device."""
        ones = get_namespace(self.values).ones_like(self.values)
        if isinstance(backend := get_backend(ones), SparseBackend):
            return backend.assemble_csr(self.rows, self.columns, ones, self.shape)
        return sp.csr_array((ones, (self.rows, self.columns)), self.shape)


def gather_values(vector: Floats, indices: Array) -> Array:
    """Return ``vector[indices]`` on the device of ``indices``."""
    return move_to_device(vector, indices)[indices]


def compute_factor_entries(factors: Factors, rows: Array, columns: Array) -> Array:
    """Return the entries ``[rows, columns]`` of the matrix that ``factors`` represents, on the device of ``rows``."""
    if not get_backend(factors.left).is_host:
        indices = (move_to_device(part, factors.left) for part in (rows, columns))
        entries = sample_device_product(factors.left * factors.singular_values, factors.right, *indices)
        return move_to_device(entries, rows)
    left, right = map(np.ascontiguousarray, (factors.left * factors.singular_values, factors.right))
    out = np.empty(len(rows))
    rows, columns = (np.ascontiguousarray(indices, np.intp) for indices in (rows, columns))

    def compute_chunk(start: int, stop: int) -> None:
        _write_factor_entries(left, right, rows[start:stop], columns[start:stop], out[start:stop])

    map_range_chunks(compute_chunk, len(out), len(out) * left.shape[1])
    return out


@vector_kernel
def _write_factor_entries(left: Floats, right: Floats, rows: Indices, columns: Indices, out: Floats) -> None:
    for k in range(len(out)):
        out[k] = dot(left[rows[k]], right[columns[k]], left.shape[1])


def check_dense_shape(shape: tuple[int, int]) -> None:
    if shape[0] * shape[1] > _MAX_DENSE_ENTRIES:
        raise ValueError(f"a dense {shape[0]} x {shape[1]} matrix is too large: use fit with alpha > 0, then predict")
