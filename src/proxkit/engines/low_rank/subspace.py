"""Partial singular value decompositions by subspace iteration.

Blocks of vectors stay on their device. Small square matrices are factorized on the host, where LAPACK takes
microseconds and cuSOLVER milliseconds.

References
----------
Halko, Martinsson and Tropp (2011), "Finding structure with randomness".
Zhou, Saad, Tiago and Chelikowsky (2006), "Self-consistent-field calculations using Chebyshev-filtered subspace
iteration".
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from proxkit.core.arrays import compute_inner, get_namespace, make_contiguous, move_to_device, move_to_host
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats

_CHEBYSHEV_DEGREE = 3
_MAX_HOST_FACTORIZATION_SIZE = 200**2  # Entries.
_OVERSAMPLING = 6  # The number of singular vectors tracked below the threshold.


class Factors(NamedTuple):
    """``left @ diag(singular_values) @ right.T``, where ``left`` and ``right`` have orthonormal columns."""

    left: Array
    singular_values: Array
    right: Array

    @property
    def rank(self) -> int:
        return self.singular_values.shape[0]

    def take(self, index: slice) -> "Factors":
        return Factors(*(make_contiguous(part[..., index]) for part in self))

    def truncate(self, threshold: float) -> "Factors":
        """Keep the components above ``threshold``. The singular values must be in descending order."""
        return self.take(slice(count_above(self.singular_values, threshold)))

    def concatenate(self, other: "Factors") -> "Factors":
        """Return factors of the sum of the two matrices. Their columns need not be orthogonal."""
        return Factors(*(make_contiguous(stack_columns(*pair)) for pair in zip(self, other, strict=True)))

    def transpose(self) -> "Factors":
        return Factors(self.right, self.singular_values, self.left)

    def compute_squared_distance(self, other: "Factors") -> float:
        """Split the difference along the span of ``left``. Expanding the square would cancel at short distances."""
        overlap = self.left.T @ (scaled := other.left * other.singular_values)
        parallel, orthogonal = self.right * self.singular_values - other.right @ overlap.T, scaled - self.left @ overlap
        return compute_inner(parallel, parallel) + compute_inner(orthogonal, orthogonal)


def stack_columns(*blocks: Array) -> Array:
    return get_namespace(blocks[0]).concat(blocks, axis=blocks[0].ndim - 1)


def count_above(values: Array, threshold: float) -> int:
    return int(np.count_nonzero(move_to_host(values) > threshold))


def multiply_host_matrix(block: Array, matrix: Floats) -> Array:
    """Return ``block @ matrix`` on the device of ``block``."""
    return block @ move_to_device(matrix, block)


def move_to_factorization_device(matrix: Array, template: Array) -> Array:
    """Move a small ``matrix`` to the host, and a large one to the device of ``template``."""
    is_small = math.prod(matrix.shape) <= _MAX_HOST_FACTORIZATION_SIZE
    return move_to_host(matrix) if is_small else move_to_device(matrix, template)


def compute_eigenvalues(matrix: Array) -> Floats:
    """Return the ascending eigenvalues of a symmetric matrix, on the host."""
    matrix = move_to_factorization_device(matrix, matrix)
    return move_to_host(get_namespace(matrix).linalg.eigvalsh(matrix))


def compute_eigenpairs(matrix: Array, template: Array) -> tuple[Floats, Floats]:
    """Return the ascending eigenvalues and the eigenvectors of a symmetric matrix, on the host."""
    matrix = move_to_factorization_device(matrix, template)
    values, vectors = get_namespace(matrix).linalg.eigh(matrix)
    return move_to_host(values), move_to_host(vectors)


def compute_thin_svd(matrix: Array, template: Array) -> Factors:
    """Return the factors on the device of ``template``. If ``gesdd`` fails, retry with the more robust ``gesvd``."""
    matrix = move_to_factorization_device(matrix, template)
    try:
        left, values, right = get_namespace(matrix).linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:
        left, values, right = scipy.linalg.svd(move_to_host(matrix), full_matrices=False, lapack_driver="gesvd")
    return Factors(*(move_to_device(part, template) for part in (left, values, right.T)))


def orthonormalize_columns(block: Array) -> tuple[Array, Floats]:
    """``(Q, R)`` with ``block = Q @ R`` and ``R`` on the host, from the Gram matrix. ``Q`` has no dependent columns."""
    gram = move_to_host(block.T @ block)
    norms = np.sqrt(gram.diagonal())
    inverse_norms = 1 / np.where(norms > 0, norms, np.inf)
    with contextlib.suppress(np.linalg.LinAlgError):
        R = np.linalg.cholesky(gram * inverse_norms * inverse_norms[:, None], upper=True)
        inverse = np.linalg.inv(R)
        if np.linalg.norm(inverse) < 2e3:  # Otherwise the Gram matrix has lost too many digits.
            return multiply_host_matrix(block, inverse * inverse_norms[:, None]), R * norms
    left, values, right = compute_thin_svd(block * move_to_device(inverse_norms, block), block).truncate(1e3 * EPS)
    return left, move_to_host(right * values).T * norms


def compute_product_svd(A: Array, B: Array) -> Factors:
    """Return the thin SVD of ``A @ B.T``."""
    (left, R_A), (right, R_B) = orthonormalize_columns(A), orthonormalize_columns(B)
    core = compute_thin_svd(R_A @ R_B.T, A)
    return Factors(left @ core.left, core.singular_values, right @ core.right)


def compute_gram_svd(matrix: Array, threshold: float) -> Factors:
    """Return all singular values and right vectors, but only the left vectors above ``threshold``."""
    eigenvalues, right = (part[..., ::-1] for part in compute_eigenpairs(matrix.T @ matrix, matrix))
    values = np.sqrt(np.maximum(eigenvalues, 0.0))
    rank = count_above(values, threshold)
    left = multiply_host_matrix(matrix, right[:, :rank] / values[:rank])
    return Factors(left, move_to_device(values, matrix), move_to_device(right, matrix))


class SingularValueThresholder:
    """The prox of the nuclear norm at a slowly changing tall matrix, warm-started by its last singular vectors."""

    def __init__(self, template: Array) -> None:
        self._rng, column_count = np.random.default_rng(0), template.shape[1]
        start = self._rng.standard_normal((column_count, min(4 * _OVERSAMPLING, column_count)))
        self._right_vectors = move_to_device(start, template)

    def compute_prox(self, matrix: Array, threshold: float) -> Factors:
        column_count, tracked_count = self._right_vectors.shape
        if column_count <= 40:
            svd = compute_thin_svd(matrix, matrix)
        elif 3 * tracked_count > column_count:  # The Gram matrix is then cheaper than subspace iteration.
            svd = compute_gram_svd(matrix, threshold)
        else:
            svd = _run_subspace_iteration(matrix, self._right_vectors)
        rank = count_above(svd.singular_values, threshold)
        tracked_count = min((rank if rank < svd.rank else 2 * rank) + _OVERSAMPLING, column_count)
        kept = svd.right[:, : min(tracked_count, svd.rank)]
        random_vectors = self._rng.standard_normal((column_count, tracked_count - kept.shape[1]))
        self._right_vectors = stack_columns(kept, move_to_device(random_vectors, matrix))
        return svd._replace(singular_values=svd.singular_values - threshold).take(slice(rank))


def _run_subspace_iteration(matrix: Array, right: Array) -> Factors:
    """Take one step of subspace iteration from the approximate right singular vectors ``right``."""
    left = orthonormalize_columns(matrix @ right)[0]
    right, R = orthonormalize_columns((left.T @ matrix).T)
    core = compute_thin_svd(R.T, matrix)
    return Factors(left @ core.left, core.singular_values, right @ core.right)


def apply_chebyshev_filter(apply_operator: Callable[[Array], Array], block: Array) -> Array:
    """Return an orthonormal basis closer than ``block`` to the top eigenvectors of a positive semidefinite operator.

    A Chebyshev polynomial damps the spectrum below the smallest Ritz values of ``block``.
    """
    if block.shape[1] >= len(block):
        return move_to_device(np.eye(len(block)), block)
    block = orthonormalize_columns(block)[0]
    values, vectors = compute_eigenpairs(block.T @ (image := apply_operator(block)), block)
    if not values[-1] > 0:
        return block
    # The smallest Ritz value, from a random column, would weaken the filter. The lower limit on the cutoff keeps
    # the top eigenvector from dominating the other columns.
    half_width = float(max(values[min(1, len(values) - 1)], values[-1] / 30)) / 2
    previous = block @ (vectors := move_to_device(vectors, block))
    block = image @ vectors / half_width - previous
    for _ in range(_CHEBYSHEV_DEGREE - 1):
        previous, block = block, apply_operator(block) * (2 / half_width) - 2 * block - previous
    return orthonormalize_columns(block)[0]
