"""Upper bounds on the spectral norm, which dual feasibility for the nuclear norm requires.

References
----------
Kuczynski and Wozniakowski (1992), "Estimating the largest eigenvalue by the power and Lanczos algorithms with a
random start".
"""

import contextlib
import math

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.backends.device_csr import DeviceCSR
from proxkit.core.arrays import get_namespace, make_zeros, move_to_device, move_to_host, norm
from proxkit.core.kernel import kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats
from proxkit.engines.low_rank.device_pattern import MAX_TEMPORARY_SIZE
from proxkit.engines.low_rank.subspace import (
    compute_eigenvalues,
    multiply_host_matrix,
    orthonormalize_columns,
    stack_columns,
)

_MAX_GRAM_COLUMNS = 2500  # A sparse matrix with more columns is bounded by Lanczos iteration.
_FAILURE_PROBABILITY = 1e-9
_MAX_LANCZOS_STEPS = 20_000
_MIN_DEFLATED_FRACTION = 0.99  # Of the target. Lanczos iteration separates smaller eigenvalues from it in 200 steps.


def bound_spectral_norm(A: Array, target: float = 0.0, basis: Array = None) -> float:
    """Return an upper bound on the spectral norm of the tall matrix ``A``, which is dense or CSR, on any device.

    Any bound up to ``target`` is tight enough. The orthonormal ``basis`` approximates the top right singular vectors.
    """
    row_count, column_count = A.shape
    if (sp.issparse(A) or isinstance(A, DeviceCSR)) and column_count > _MAX_GRAM_COLUMNS:
        squared_bound = math.inf if basis is None else _compute_deflated_bound(A, target**2, basis)
        if squared_bound > target**2:  # If `basis` is inaccurate, more Lanczos steps without it give a tighter bound.
            empty_basis = make_zeros((column_count, 0), A.data)
            squared_bound = min(squared_bound, _compute_deflated_bound(A, target**2, empty_basis))
        return squared_bound**0.5
    gram, rounding_factor = _compute_gram(A), 1 + 8 * EPS * (row_count + column_count) ** 0.5
    # A Cholesky factorization proves the bound at a fraction of the cost of the eigenvalues. CuPy's reports no failure.
    if target > 0 and get_backend(gram).is_host:
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(np.diag(np.full(column_count, target**2 / rounding_factor)) - gram)
            return target
    return float(max(compute_eigenvalues(gram)[-1], 0.0) * rounding_factor) ** 0.5


def _compute_gram(A: Array) -> Array:
    row_count, column_count = A.shape
    if isinstance(A, DeviceCSR):
        identity = get_namespace(A.data).eye(column_count, dtype=A.data.dtype, device=A.data.device)
        width = max(MAX_TEMPORARY_SIZE // row_count, 1)
        return stack_columns(*(A.T @ (A @ identity[:, j : j + width]) for j in range(0, column_count, width)))
    if not sp.issparse(A):
        return A.T @ A
    if 6 * A.nnz < row_count * column_count:
        gram, csr, csc = np.zeros((column_count, column_count)), A.tocsr(), A.tocsc()
        by_row, by_column = ((M.indptr.astype(np.uintp), M.indices.astype(np.uint32), M.data) for M in (csr, csc))
        _add_sparse_gram(by_row, by_column, gram)
        return gram
    chunks = (A[start : start + 4000].toarray() for start in range(0, row_count, 4000))
    return sum((chunk.T @ chunk for chunk in chunks), np.zeros((column_count, column_count)))


@kernel
def _add_sparse_gram(csr: tuple[Array, Array, Floats], csc: tuple[Array, Array, Floats], gram: Floats) -> None:
    """Each matrix is ``(indptr, indices, data)``. A row of ``gram`` stays in the cache until it is complete."""
    (row_starts, columns, row_values), (column_starts, rows, column_values) = csr, csc
    for j in range(len(gram)):
        out = gram[j]
        for entry in range(column_starts[j], column_starts[j + 1]):
            value, i = column_values[entry], rows[entry]
            for k in range(row_starts[i], row_starts[i + 1]):
                out[columns[k]] += value * row_values[k]


def _compute_deflated_bound(A: Array, target: float, basis: Array) -> float:
    """Bound the top eigenvalue of ``A' A``: exactly on ``basis``, and by Lanczos iteration on its complement.

    After ``k`` steps from a random start in ``n`` dimensions, the relative error exceeds ``e`` with probability at most
    ``1.648 sqrt(n) exp(-sqrt(e) (2 k - 1))``. ``e`` is chosen to make that `_FAILURE_PROBABILITY`.
    """
    A_T, n = A.T, len(basis)
    basis, image = _select_leading_ritz_vectors(basis, A_T @ (A @ basis), target)
    projected = basis.T @ image
    projected, coupling = move_to_host(projected), orthonormalize_columns(image - basis @ projected)[1]
    vector, previous = move_to_device(np.random.default_rng(0).standard_normal(n), basis), make_zeros((n,), basis)
    diagonal, off_diagonal = [], [0.0]
    vector -= basis @ (vector @ basis)
    vector /= norm(vector)
    for k in range(1, _MAX_LANCZOS_STEPS + 1):
        product = A_T @ (A @ vector)
        diagonal.append(float(vector @ product))
        product -= diagonal[-1] * vector + off_diagonal[-1] * previous
        product -= basis @ (product @ basis)
        off_diagonal.append(norm(product))
        is_invariant = off_diagonal[-1] <= EPS * max(diagonal)
        if is_invariant or k % (25 if k < 1000 else 250) == 0:
            ritz_value = scipy.linalg.eigvalsh_tridiagonal(diagonal, off_diagonal[1:-1], "i", (k - 1, k - 1))[0]
            error = 0.0 if is_invariant else (math.log(1.648 * n**0.5 / _FAILURE_PROBABILITY) / (2 * k - 1)) ** 2
            estimate = _compute_max_block_eigenvalue(projected, coupling, ritz_value)
            bound = _compute_max_block_eigenvalue(projected, coupling, ritz_value / (1 - error))
            if is_invariant or bound <= target or bound - estimate <= min(estimate - target, estimate / 100):
                break
        vector, previous = product / off_diagonal[-1], vector
    return max(bound, 0.0)


def _select_leading_ritz_vectors(basis: Array, image: Array, target: float) -> tuple[Array, Array]:
    """The Ritz vectors near ``target``, and their images. Others would loosen the bound by their large residuals."""
    if not basis.shape[1]:
        return basis, image
    values, vectors = np.linalg.eigh(move_to_host(basis.T @ image))
    vectors = vectors[:, values >= _MIN_DEFLATED_FRACTION * max(target, values[-1])]
    return multiply_host_matrix(basis, vectors), multiply_host_matrix(image, vectors)


def _compute_max_block_eigenvalue(projected: Floats, coupling: Floats, complement_bound: float) -> float:
    blocks = np.block([[projected, coupling.T], [coupling, complement_bound * np.eye(len(coupling))]])
    return float(np.linalg.eigvalsh(blocks).max(initial=complement_bound))
