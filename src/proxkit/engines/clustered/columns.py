"""The design in the variables of the penalty, and subspaces of unpenalized directions."""

import functools

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import divide_or_zero
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import ColumnSet, Design
from proxkit.design.sparse import SparseDesign


class ScaledColumns:
    """The columns ``Z / scales``. Those of zero scale are zero here, since they are not penalized."""

    def __init__(self, design: Design, scales: Floats) -> None:
        self.design, self.inverse_scales = design, divide_or_zero(1.0, scales)
        self.factors = self.inverse_scales * (design.column_norms > 0)
        self.norms, self.is_sparse = design.column_norms * self.factors, isinstance(design, SparseDesign)
        self.members = np.zeros(0, np.intp)
        self.submatrix: ColumnSet = design  # The columns `members`, once there are any.

    def select_columns(self, members: Indices, is_extension: bool = False) -> None:
        """Set ``submatrix``, which speeds up products. ``is_extension`` means that its columns are a prefix."""
        if not np.array_equal(members, self.members):
            self.members = members
            self.submatrix = self.design.take_columns(members, self.submatrix if is_extension else None)

    def gather_columns(self, members: Indices) -> Array:
        """A matrix with a row per column of ``Z[:, members]``. If it is sparse, it is not centered."""
        self.select_columns(members)
        if self.is_sparse:
            return self._sparse_transpose[members]
        return self.submatrix.get_storage().values.reshape(len(members), -1)

    @functools.cached_property
    def _sparse_transpose(self) -> Array:
        storage = self.design.get_storage()
        indices, indptr = np.asarray(storage.row_indices, np.int32), np.append(storage.start, storage.stop[-1])
        return sp.csr_array((storage.values, indices, indptr.astype(np.int32)), self.design.shape[::-1])

    def apply_forward(self, u: Floats) -> Floats:
        if not (count := np.count_nonzero((w := u * self.factors) != 0)):
            return np.zeros(self.design.shape[0])
        if count > np.count_nonzero(selected_w := w[self.members]):
            return self.design.apply_forward(w[None])[0]
        return self.submatrix.apply_forward(selected_w[None])[0]

    def apply_adjoint(self, residual: Floats) -> Floats:
        return self.design.apply_adjoint(residual[None])[0] * self.factors

    def compute_correlations(self, residual: Floats, members: Indices) -> Floats:
        """``apply_adjoint(residual)[members]``."""
        if not np.array_equal(members, self.members):
            return self.apply_adjoint(residual)[members]
        return self.submatrix.apply_adjoint(residual[None])[0] * self.factors[members]


class Subspace:
    """The span of ``vectors`` in the space of the predictions. ``norms`` are the scales of their rounding errors."""

    def __init__(self, vectors: Floats, norms: Floats) -> None:
        self.transform = np.diag(divide_or_zero(1.0, norms))  # From coordinates to coefficients of `vectors`.
        if len(vectors):
            left, singular_values, _ = np.linalg.svd(self.transform @ vectors, full_matrices=False)
            is_independent = singular_values > 1e-14
            self.transform = (left[:, is_independent] / singular_values[is_independent]).T @ self.transform
        self.basis = self.transform @ vectors
        self.set_curvatures(np.ones(vectors.shape[1]))

    def set_curvatures(self, curvatures: Floats) -> None:
        self.weighted_basis = self.basis * curvatures
        hessian = self.weighted_basis @ self.basis.T
        hessian.flat[:: len(hessian) + 1] += 1e-15 * hessian.trace() + 1e-300
        self.inverse_hessian = np.linalg.inv(hessian)

    def compute_newton_step(self, residual: Floats) -> Floats:
        return self.inverse_hessian @ (self.basis @ residual)

    def project_residual(self, residual: Floats) -> Floats:
        """The residual of the quadratic model after a Newton step in the subspace, to which it is orthogonal."""
        return residual - self.compute_newton_step(residual) @ self.weighted_basis if len(self.basis) else residual
