"""Select the design class for a NumPy array, a SciPy sparse matrix or a matrix on a device."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats, Mask
from proxkit.design.base import Design, RowSet
from proxkit.design.centering import NON_FINITE_MESSAGE, find_large_means, shift_columns
from proxkit.design.dense import DenseDesign, DenseMatrix, convert_to_contiguous
from proxkit.design.device import DeviceDesign
from proxkit.design.device_features import DeviceFeatures
from proxkit.design.intercept import InterceptAugmentedMatrix
from proxkit.design.sparse import SparseDesign, SparseRows, convert_to_canonical_csc


class ShiftedMatrix(NamedTuple):
    """The matrix ``X - shift``, followed by an intercept column if one is fitted."""

    matrix: RowSet
    shift: Floats  # Nonzero only for columns with a large mean, and only if an intercept can absorb it.
    centered_norms: Floats | None  # The `column_norms` of the unweighted `Design`; None if a column was shifted.


def make_design(X: Array, weights: Floats, is_centered: bool, is_copy: bool = False) -> Design:
    """Wrap a real array or sparse matrix. Raises ValueError if ``X`` contains NaN or infinity."""
    if isinstance(X, np.ndarray):
        return DenseDesign(X, weights, is_centered, is_copy)
    if isinstance(X, DeviceFeatures):
        return DeviceDesign(X, weights, is_centered)
    return SparseDesign(X, weights, is_centered)


def make_row_set(X: Array, has_intercept: bool = False) -> RowSet:
    """Wrap a contiguous float64 array or a canonical CSR matrix, without validation or a copy."""
    features = DenseMatrix(X) if isinstance(X, np.ndarray) else SparseRows(X)
    return InterceptAugmentedMatrix(features) if has_intercept else features


def make_shifted_matrix(X: Array, row_mask: Mask, has_intercept: bool) -> ShiftedMatrix:
    """Prepare ``X[row_mask]`` for access by rows. Raises ValueError if ``X`` contains NaN or infinity."""
    is_dense = isinstance(X, np.ndarray)
    X = X if is_dense else sp.csr_array(convert_to_canonical_csc(X.T).T)
    if not row_mask.all():
        if not np.isfinite(X[~row_mask] if is_dense else X.data).all():
            raise ValueError(NON_FINITE_MESSAGE)
        X = X[row_mask]
    X = convert_to_contiguous(X) if is_dense else X
    means, centered_norms, norms = _compute_column_statistics(X, has_intercept)
    shift, shifted = np.zeros(len(means)), np.flatnonzero(find_large_means(means, centered_norms, X.shape[0]))
    if len(shifted):
        # Either center makes a constant column exactly zero.
        shift[shifted] = means[shifted] if is_dense else np.median(X[:, shifted].toarray(), axis=0)
        return ShiftedMatrix(make_row_set(shift_columns(X, shift), True), shift, None)
    matrix = make_row_set(X, has_intercept)
    matrix.column_norms = np.append(norms, X.shape[0] ** 0.5) if has_intercept else norms  # Saves a pass over X.
    return ShiftedMatrix(matrix, shift, centered_norms)


def _compute_column_statistics(X: Array, is_centered: bool) -> tuple[Floats, Floats, Floats]:
    """Return the means (zeros unless ``is_centered``), the norms about these means, and the uncentered norms."""
    n = X.shape[0]
    if isinstance(X, np.ndarray):
        design = DenseDesign(X, np.ones(n), is_centered)
        means, norms = design.column_means, np.sqrt(design.column_norms**2 + n * design.column_means**2)
    else:
        sums, squares = SparseRows(X).compute_column_sums()
        means, norms = sums / n if is_centered else np.zeros(len(sums)), np.sqrt(squares)
    if not np.isfinite(norms).all():
        raise ValueError(NON_FINITE_MESSAGE)
    if isinstance(X, np.ndarray):
        return means, design.column_norms, norms
    return means, np.sqrt(np.maximum(norms**2 - n * means**2, 0.0)), norms
