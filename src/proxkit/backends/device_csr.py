"""A CSR matrix in the arrays of CuPy or PyTorch, whose own sparse type computes the products."""

from __future__ import annotations

import abc
import functools
from dataclasses import dataclass, field
from typing import Any

import scipy.sparse as sp

from proxkit.backends.array_api import ArrayAPIBackend
from proxkit.core.arrays import cast_to_double, get_namespace, is_complex, move_to_device, move_to_host
from proxkit.core.types import Array


class SparseBackend(ArrayAPIBackend, abc.ABC):
    """The back end of a library that has sparse matrices, and assignment through indices."""

    @abc.abstractmethod
    def get_coordinates(self, matrix: Any) -> tuple[Array, Array, Array]:
        """Return the rows, columns and values of the library's sparse ``matrix``, in any order and with duplicates."""

    @abc.abstractmethod
    def build_native_matrix(self, matrix: DeviceCSR, template: Any) -> Any:
        """Wrap the arrays of ``matrix`` in the library's CSR type. ``template`` is None, or one with this pattern."""

    def convert_sparse_matrix(self, matrix: Any, x: Array) -> DeviceCSR:
        """Copy a SciPy ``matrix`` to the device of ``x``."""
        matrix = sp.csr_array(matrix)
        if not matrix.has_canonical_format:
            (matrix := matrix.copy()).sum_duplicates()
        index_dtype = _select_index_dtype(x, *matrix.shape, matrix.nnz)
        indptr, indices = (move_to_device(part, x, index_dtype) for part in (matrix.indptr, matrix.indices))
        return DeviceCSR(self, indptr, indices, move_to_device(matrix.data, x), matrix.shape)

    def assemble_csr(self, rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> DeviceCSR:
        """Sort the entries and sum duplicates. Values become float64 unless they are of single or double precision."""
        xp, count = get_namespace(values), values.shape[0]
        if values.dtype not in (xp.float32, xp.float64, xp.complex64, xp.complex128):
            values = cast_to_double(values)
        keys = xp.astype(rows, xp.int64) * shape[1] + columns
        if not xp.all(keys[1:] > keys[:-1]):
            keys = keys[order := xp.argsort(keys, stable=True)]
            bounds = xp.nonzero(xp.concat([keys[:1] >= 0, keys[1:] > keys[:-1], keys[:1] >= 0]))[0]
            keys, values = keys[bounds[:-1]], values[order]
            if keys.shape[0] < count:
                positions = xp.arange(count, device=values.device)
                summation = DeviceCSR(self, bounds, positions, xp.ones_like(values), (keys.shape[0], count))
                values = summation @ values
        indptr = xp.searchsorted(keys, xp.arange(shape[0] + 1, device=values.device) * shape[1])
        index_dtype = _select_index_dtype(values, *shape, count)
        return DeviceCSR(self, xp.astype(indptr, index_dtype), xp.astype(keys % shape[1], index_dtype), values, shape)


@dataclass(frozen=True, eq=False)
class DeviceCSR:
    """Each row has sorted, distinct ``indices``. The arrays may be the caller's, so they must not be modified."""

    backend: SparseBackend
    indptr: Array
    indices: Array
    data: Array
    shape: tuple[int, int]
    _templates: dict[str, Any] = field(default_factory=dict, repr=False)  # Shared by the matrices of one pattern.

    ndim = 2

    @property
    def nnz(self) -> int:
        return self.data.shape[0]

    @property
    def size(self) -> int:
        """The number of stored entries, as in SciPy."""
        return self.nnz

    def replace_data(self, data: Array) -> DeviceCSR:
        """Return the matrix with this pattern and other values, without synchronizing."""
        return DeviceCSR(self.backend, self.indptr, self.indices, data, self.shape, self._templates)

    def compute_row_indices(self) -> Array:
        """Return the row of each stored entry."""
        xp = get_namespace(self.data)
        positions = xp.arange(self.nnz, dtype=self.indptr.dtype, device=self.data.device)
        return xp.searchsorted(self.indptr, positions, side="right") - 1

    def compute_transpose(self) -> tuple[DeviceCSR, Array]:
        """Return the transpose in CSR format, and the ``order`` such that its data is ``self.data[order]``."""
        xp, dtype = get_namespace(self.data), self.indptr.dtype
        order = xp.argsort(self.indices, stable=True)
        indptr = xp.searchsorted(self.indices[order], xp.arange(self.shape[1] + 1, dtype=dtype, device=order.device))
        indices = xp.astype(self.compute_row_indices()[order], dtype)
        return DeviceCSR(self.backend, xp.astype(indptr, dtype), indices, self.data[order], self.shape[::-1]), order

    @functools.cached_property
    def T(self) -> DeviceCSR:
        """A copy, since cuSPARSE multiplies by an implicit transpose with atomic additions, which is slower."""
        return self.compute_transpose()[0]

    def copy_to_host(self) -> sp.csr_array:
        parts = tuple(move_to_host(part) for part in (self.data, self.indices, self.indptr))
        return sp.csr_array(parts, self.shape, copy=True)

    def __abs__(self) -> DeviceCSR:
        return self.replace_data(abs(self.data))

    def __matmul__(self, x: Array) -> Array:
        """Multiply a vector or a matrix, in its precision but at least in single precision."""
        xp = get_namespace(x)
        dtype = xp.result_type(x.dtype, xp.complex64 if is_complex(self.data) else xp.float32)
        if 0 in x.shape or not self.nnz:  # cuSPARSE rejects empty operands.
            return xp.zeros((self.shape[0], *x.shape[1:]), dtype=dtype, device=x.device)
        if dtype not in self._native_matrices:
            matrix = self.replace_data(xp.astype(self.data, dtype, copy=False))
            self._native_matrices[dtype] = self.backend.build_native_matrix(matrix, self._templates.get("native"))
            self._templates.setdefault("native", self._native_matrices[dtype])
        return self._native_matrices[dtype] @ (x if x.dtype == dtype else xp.astype(x, dtype))

    @functools.cached_property
    def _native_matrices(self) -> dict[Any, Any]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCSR, (self.backend, self.indptr, self.indices, self.data, self.shape)


def _select_index_dtype(x: Array, *sizes: int) -> Any:
    return get_namespace(x).int32 if max(sizes) < 2**31 - 1 else get_namespace(x).int64
