"""Reading and validating a matrix with missing values."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_array

from proxkit.backends import get_backend
from proxkit.backends.device_csr import SparseBackend
from proxkit.backends.device_matrix import convert_to_device_csr, is_device_sparse
from proxkit.core import validation
from proxkit.core.arrays import cast_to_double, get_namespace, move_to_device, move_to_host
from proxkit.core.labels import require_numeric_dtype
from proxkit.core.types import Array, Floats
from proxkit.design.sparse import convert_to_canonical_csc
from proxkit.engines.low_rank.completion import check_factor_size
from proxkit.lowrank.observed_entries import ObservedEntries, check_dense_shape

_MAX_MAGNITUDE = 1e150


def check_dense_size(X: Any) -> None:
    """Raise ValueError, from the shape alone, if the dense completion of ``X`` would be too large."""
    if len(getattr(X, "shape", ())) == 2:
        check_dense_shape(X.shape)


def read_dense_matrix(X: Any) -> Array:
    """Return a float64 array on the device of ``X``, with NaN where an entry is missing or masked."""
    return _read_host_matrix(X) if get_backend(X).is_host else _read_device_matrix(X)


def _read_device_matrix(X: Array) -> Array:
    matrix = cast_to_double(validation.validate_array("X", X, real=True, check_finite=False))
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"X is not a matrix of numbers: got shape {tuple(matrix.shape)}")
    if get_namespace(matrix).any(abs(matrix) > _MAX_MAGNITUDE):
        raise ValueError("X has values that are infinite, or too large to square")
    return matrix


def _read_host_matrix(X: Any) -> Floats:
    require_numeric_dtype("X", X)
    X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else X
    try:
        matrix = check_array(X, dtype=np.float64, ensure_all_finite="allow-nan", input_name="X")
    except ValueError as error:
        raise ValueError(f"X is not a matrix of numbers: {error}") from error
    if np.nanmax(np.abs(matrix), initial=0.0) > _MAX_MAGNITUDE:
        raise ValueError("X has values too large to square")
    return matrix


def read_entries(X: Any) -> ObservedEntries:
    """The observed entries of a sparse matrix are its stored entries, including explicit zeros.

    They stay on the device of ``X``, unless its library has no sparse matrices.
    """
    if not (sp.issparse(X) or is_device_sparse(X)):
        matrix = read_dense_matrix(X)
        matrix = matrix if isinstance(get_backend(matrix), SparseBackend) else move_to_host(matrix)
        xp = get_namespace(matrix)
        rows, columns = xp.nonzero(~xp.isnan(matrix))
        return ObservedEntries(rows, columns, matrix[rows, columns], (len(matrix), matrix.shape[1]))
    if X.ndim != 2 or "complex" in str(X.dtype):
        raise ValueError(f"X must be a real matrix, got shape {tuple(X.shape)} and dtype {X.dtype}")
    check_factor_size(X.shape, rank=1)
    if sp.issparse(X):
        coo = convert_to_canonical_csc(X).tocoo()
        coordinates, values = coo.coords, coo.data
    else:
        csr = convert_to_device_csr("X", X)
        coordinates, values = (csr.compute_row_indices(), csr.indices), csr.data
    xp = get_namespace(values)
    observed_mask = ~xp.isnan(values)
    rows, columns = (xp.astype(indices[observed_mask], xp.int64) for indices in coordinates)
    values = cast_to_double(validation.validate_array("X", values[observed_mask]))
    return ObservedEntries(rows, columns, values, tuple(X.shape))


def move_to_device_of(array: Array, X: Any) -> Array:
    """Move ``array`` to the device of ``X``, or to the host if ``X`` is not a dense or sparse device array."""
    if isinstance(backend := get_backend(X), SparseBackend) and backend.is_sparse_matrix(X):
        X = backend.get_coordinates(X)[2]
    return move_to_device(array, X)
