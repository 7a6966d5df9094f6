"""Diagonal equilibration of the blocks, which makes the step sizes independent of the units of rows and columns.

It is one pass of 2-norm equilibration, columns first; Ruiz iterates such passes. The weights give diagonal step sizes,
as in Pock and Chambolle. Their row and column sums bound the scaled operator where that is nearly tight, and the
Lanczos iteration does elsewhere.

References
----------
Ruiz (2001), A scaling algorithm to equilibrate both rows and columns norms in matrices.
Pock and Chambolle (2011), Diagonal preconditioning for first order primal-dual algorithms in convex optimization.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.core.arrays import (
    compute_inner,
    compute_nonnegative_max,
    divide_or_zero,
    flatten_array,
    is_complex,
    sum_entries,
)
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.decomposition import ComposedTerm
from proxkit.linops.operators import Operator, estimate_max_eigenvalue, square_entries
from proxkit.solvers.splitting.flat_space import find_groups

type Matrix = np.ndarray | sp.sparray

_MAX_MATERIALIZED_ENTRIES = 1 << 20  # Of a user's operator, whose matrix takes one product per column.
_MAX_CONVERTED_ENTRIES = 1 << 23  # Of a built-in operator.
_MAX_SHORT_ROW_LENGTH = 3  # Absolute row sums overestimate a norm by at most the root of the row length.


def get_explicit_matrix(A: Operator | None, x: Array) -> Matrix | None:
    """Return the matrix of ``A`` (the identity for None) if it is stored, sparse or small, and None otherwise."""
    if not get_backend(x).is_host:
        return None
    if A is None or A.matrix is not None:
        return sp.eye_array(x.size, format="csr") if A is None else A.matrix
    if (matrix := A.convert_to_matrix(_MAX_CONVERTED_ENTRIES)) is not None:
        return matrix
    is_small = A.shape[0] * A.shape[1] <= _MAX_MATERIALIZED_ENTRIES and A.shape[1] <= 1000
    return A.explicit_matrix if is_small and (not is_complex(x) or A.is_complex_linear) else None


class ScaledBlock(NamedTuple):
    """A term ``h(A x - b)`` with ``W = diag(row_weights)``. ``column_weights`` estimates the diagonal of ``A'WA``."""

    term: ComposedTerm
    row_weights: Array
    column_weights: Array
    matrix: Array = None  # That of `get_explicit_matrix`.

    def measure_primal_norm(self, dx: Array) -> float:
        return compute_inner(dx, self.column_weights * dx) ** 0.5

    def measure_image_norm(self, dz: Array) -> float:
        return compute_inner(dz, self.row_weights * dz) ** 0.5

    def measure_dual_norm(self, dy: Array) -> float:
        return compute_inner(dy, dy / self.row_weights) ** 0.5

    def compute_majorant(self, x: Array, is_diagonal: bool) -> Array:
        """Return a diagonal (or else a scalar) ``D`` such that ``D - A'WA`` is positive semidefinite."""
        A, weights = self.term.A, self.row_weights
        if A is None:
            return weights if is_diagonal or isinstance(weights, float) else compute_nonnegative_max(weights)
        if isinstance(self.column_weights, float):
            return self.column_weights
        diagonal = self.column_weights if is_diagonal else 1.0
        scales = divide_or_zero(1.0, diagonal) ** 0.5
        if _has_tight_row_sums(self.matrix):  # Gershgorin's theorem, after a diagonal similarity.
            magnitudes, scales = abs(self.matrix), np.ravel(scales + np.zeros(x.shape))
            bounds = divide_or_zero((np.ravel(weights) * (magnitudes @ scales)) @ magnitudes, scales)
            return bounds.reshape(x.shape) if is_diagonal else float(bounds.max())
        return diagonal * estimate_max_eigenvalue(
            lambda u: scales * A.apply_adjoint(weights * A.apply_forward(scales * u), u), x
        )


def compute_mean(weights: Array) -> float:
    return weights if isinstance(weights, float) else sum_entries(weights) / math.prod(weights.shape)


def _has_tight_row_sums(matrix: Array) -> bool:
    """True for differences, selections and nonnegative matrices such as blurs, in which little can cancel."""
    if not sp.issparse(matrix) or np.iscomplexobj(matrix):
        return False
    return bool(matrix.nnz <= _MAX_SHORT_ROW_LENGTH * matrix.shape[0] or matrix.data.min() >= 0)


def equilibrate_blocks(
    terms: Sequence[ComposedTerm], x: Array, curvatures: Array | None, precondition: bool = True
) -> list[ScaledBlock]:
    """Normalize the columns, and then the rows or groups of rows over which an outer function is separable."""
    matrices = [get_explicit_matrix(term.A, x) for term in terms]
    squared_matrices = [square_entries(matrix) if precondition and matrix is not None else None for matrix in matrices]
    if curvatures is not None and get_backend(x).is_host and compute_nonnegative_max(curvatures):
        scales = flatten_array(curvatures)
    else:  # The block with the widest range of column norms determines the units of the variables.
        column_sums = [np.ravel(squared.sum(axis=0)) for squared in squared_matrices if squared is not None]
        scales = max(column_sums, key=lambda s: np.ptp(np.log(s[s > 0])) if s.any() else 0, default=None)
    blocks = []
    for term, matrix, squared in zip(terms, matrices, squared_matrices, strict=True):
        if squared is None or scales is None or not scales.any():
            blocks.append(ScaledBlock(term, 1.0, term.operator_norm**2, matrix))
            continue
        image = term.apply_affine_map(x)
        row_sums = squared @ (1 / np.where(scales > 0, scales, np.median(scales[scales > 0])))
        row_weights = _compute_row_weights(term.outer_function, image, np.reshape(row_sums, image.shape))
        column_weights = np.ravel(row_weights + np.zeros(image.shape)) @ squared
        blocks.append(ScaledBlock(term, row_weights, np.reshape(column_weights, x.shape), matrix))
    return blocks


def _compute_row_weights(h: Function, image: Array, row_sums: Array) -> Array:
    """Invert the squared row norms, as far as the prox of ``h`` accepts unequal step sizes."""
    if (groups := find_groups(h, image)) is not None:
        np.maximum.at(group_maxima := np.zeros(groups.weights.size), groups.labels.ravel(), row_sums.ravel())
        row_sums = group_maxima[groups.labels]
    elif not h.traits.is_separable:
        return 1.0
    elif h.traits.is_smooth:  # Its curvature sets the units of the rows, so a tiny row is negligible, not rescaled.
        row_sums = np.maximum(row_sums, 1e-2 * row_sums.mean())
    return 1 / np.where(row_sums > 0, row_sums, row_sums.max() or 1.0)
