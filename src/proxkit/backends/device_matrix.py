"""A matrix that multiplies arrays of any back end."""

from typing import Any

import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.backends.device_csr import DeviceCSR, SparseBackend
from proxkit.core.arrays import cast_like, get_namespace, is_complex, move_to_host
from proxkit.core.types import Array


def is_device_sparse(matrix: Any) -> bool:
    """Return whether ``matrix`` is a ``cupyx`` sparse matrix, a sparse tensor or a `DeviceCSR`."""
    backend = get_backend(matrix)
    return isinstance(matrix, DeviceCSR) or (not backend.is_host and backend.is_sparse_matrix(matrix))


def convert_to_device_csr(name: str, matrix: Any) -> DeviceCSR:
    """Convert a ``matrix`` that `is_device_sparse`, in any format. It is not modified, nor checked for NaN."""
    if isinstance(matrix, DeviceCSR):
        return matrix
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a matrix with at least one row and column, got shape {tuple(matrix.shape)}")
    backend = get_backend(matrix)
    assert isinstance(backend, SparseBackend)
    return backend.assemble_csr(*backend.get_coordinates(matrix), tuple(matrix.shape))


def get_stored_entries(matrix: Any) -> Array:
    """Return a dense array with the dtype and device of a dense, SciPy or `DeviceCSR` matrix."""
    return matrix.data if isinstance(matrix, DeviceCSR) or sp.issparse(matrix) else matrix


def move_matrix_to_host(name: str, matrix: Any) -> Any:
    """Like `move_to_host`, but a sparse matrix on a device becomes SciPy's."""
    return convert_to_device_csr(name, matrix).copy_to_host() if is_device_sparse(matrix) else move_to_host(matrix)


class DeviceMatrix:
    """The product with a dense or sparse matrix, which is copied once to each device and dtype that it is used with."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self._is_sparse = matrix, sp.issparse(matrix)
        self._is_host = get_backend(get_stored_entries(matrix)).is_host
        self._copies: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceMatrix, (self._matrix,)

    def __call__(self, x: Array) -> Array:
        if (backend := get_backend(x)).is_host and not self._is_host:  # Norm estimates probe with NumPy vectors.
            return move_to_host(self(cast_like(x, get_stored_entries(self._matrix))))
        if isinstance(self._matrix, DeviceCSR):
            return self._matrix @ x
        matrix = backend.convert_matrix(self._matrix, x, self._copies)
        if self._is_sparse or is_complex(matrix) == is_complex(x):
            return matrix @ x
        xp = get_namespace(x)  # For mixed real and complex operands, NumPy would copy the matrix and PyTorch raises.
        return matrix @ xp.real(x) + 1j * (matrix @ xp.imag(x)) if is_complex(x) else matrix @ (x + 0j)
