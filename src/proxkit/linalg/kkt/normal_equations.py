"""Dense normal equations ``H + B' diag(weights) B`` that stay accurate when a few weights are huge.

A row whose weight dominates would round the other terms away. Such a stiff row enters the matrix with a capped weight,
and the excess weight is applied through a Schur complement. The split is exact.

Matrix products use NumPy. SciPy's BLAS has a second thread pool, so it runs serially except on large factors.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm, dtrsv
from scipy.linalg.lapack import dpotrf

from proxkit.core.threads import limit_blas_threads
from proxkit.core.types import Floats, Indices
from proxkit.linalg.symmetric import factorize_with_shifts

_MAX_WEIGHT_RATIO = 1e5  # Between a capped row and the estimate of the smallest eigenvalue.
_MIN_THREADED_SIZE = 1500
_RELATIVE_SHIFTS = (0.0, 1e-15, 1e-14, 1e-12, 1e-10, 1e-8)


class WeightSplit(NamedTuple):
    """``weights = capped``, plus ``excess`` at ``stiff_indices``."""

    capped: Floats
    stiff_indices: Indices
    excess: Floats


def split_weights(weights: Floats, squared_norms: Floats, diagonal: Floats) -> WeightSplit:
    """Cap the weights of fewer than ``len(diagonal)`` rows. A row with a zero in ``squared_norms`` is never capped."""
    magnitudes, stiff_indices, cap = weights * squared_norms, np.empty(0, np.intp), 0.0
    if len(diagonal) and magnitudes.max(initial=0.0) > _MAX_WEIGHT_RATIO * diagonal.min():
        # In general position, the n largest rank-one terms span the space, so the n-th sets the smallest eigenvalue.
        cap = _MAX_WEIGHT_RATIO * np.partition(np.concatenate([magnitudes, diagonal]), len(weights))[len(weights)]
        stiff_indices = np.flatnonzero(magnitudes > 10 * cap)
    capped = weights.copy()
    capped[stiff_indices] = cap / squared_norms[stiff_indices]
    return WeightSplit(capped, stiff_indices, weights[stiff_indices] - capped[stiff_indices])


def compute_squared_norms(B: Floats) -> Floats:
    """Return the squared norm of each row."""
    return np.einsum("ij,ij->i", B, B)


def compute_gram(B: Floats, weights: Floats) -> Floats:
    """Return ``B' diag(weights) B`` for non-negative ``weights``, with one syrk per chunk of rows."""
    chunk_size, roots = max(4 * B.shape[1], 2**16 // max(B.shape[1], 1)), np.sqrt(weights)[:, None]
    scaled = B[:chunk_size] * roots[:chunk_size]
    gram = scaled.T.dot(scaled) if len(B) == 1 else scaled.T @ scaled  # `@` is slow on an outer product.
    for start in range(chunk_size, len(B), chunk_size):
        scaled = B[start : start + chunk_size] * roots[start : start + chunk_size]
        gram += scaled.T @ scaled
    return gram


def _compute_cholesky(H: Floats) -> Floats:
    """Return the factor in Fortran order. NumPy's routine transposes twice, which can double the time."""
    with limit_blas_threads() if len(H) < _MIN_THREADED_SIZE else contextlib.nullcontext():
        lower, info = dpotrf(H.T, lower=True, clean=False)
    if info:
        raise np.linalg.LinAlgError(f"pivot {info} is not positive")
    return lower


class Cholesky:
    """``H = L L'`` from the upper triangle. Right-hand sides are vectors or the rows of a matrix.

    If rounding has made ``H`` indefinite, a small multiple of ``shift_scale`` is added to its diagonal.
    """

    def __init__(self, H: Floats, shift_scale: Floats | float) -> None:
        diagonal = H.diagonal().copy()
        diagonals = (diagonal + shift * shift_scale for shift in _RELATIVE_SHIFTS)
        lower = factorize_with_shifts(H, diagonals, _compute_cholesky)
        if lower is None or not np.isfinite(lower.trace()):
            raise np.linalg.LinAlgError("the normal equations are not positive definite")
        self._lower = lower

    def solve_triangular(self, rhs: Floats, is_backward: bool = False) -> Floats:
        """Apply the inverse of ``L``, or of ``L'`` if ``is_backward``."""
        if rhs.size == 0:
            return rhs
        if rhs.ndim == 1:
            return dtrsv(self._lower, rhs, lower=True, trans=is_backward)
        with limit_blas_threads():
            return dtrsm(1.0, self._lower, rhs.T, lower=True, trans_a=is_backward).T

    def solve_system(self, rhs: Floats) -> Floats:
        """Apply the inverse of ``H``."""
        return self.solve_triangular(self.solve_triangular(rhs), is_backward=True)


class BorderedCholesky:
    """A factorization of the capped normal equations ``H``, bordered by the stiff rows."""

    def __init__(self, H: Floats, stiff_rows: Floats, split: WeightSplit) -> None:
        self._factor = Cholesky(H, H.diagonal().copy())
        self._border = self._factor.solve_triangular(stiff_rows)
        if len(stiff_rows):
            schur = self._border @ self._border.T
            schur.flat[:: len(schur) + 1] += 1 / split.excess
            self._schur_factor = Cholesky(schur, schur.diagonal().copy())
            self._multiplier_scale = 1 + split.capped[split.stiff_indices] / split.excess

    def solve_system(self, rhs: Floats, stiff_rhs: Floats) -> tuple[Floats, Floats]:
        """Return the solution and the stiff rows' multipliers. ``rhs`` includes every row at its capped weight."""
        partial = self._factor.solve_triangular(rhs)
        if not len(self._border):
            return self._factor.solve_triangular(partial, is_backward=True), stiff_rhs
        multipliers = self._schur_factor.solve_system(partial @ self._border.T - stiff_rhs)
        solution = self._factor.solve_triangular(partial - multipliers @ self._border, is_backward=True)
        return solution, multipliers * self._multiplier_scale
