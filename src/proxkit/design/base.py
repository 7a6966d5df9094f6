"""The design-matrix interface.

`DesignMatrix` offers products and column norms. `ColumnSet` adds access by columns, for coordinate descent, and
`RowSet` adds access by rows, for interior-point and dual methods. A dense matrix implements both; a sparse one
implements the interface that its format (CSC or CSR) supports without a copy. `Design` is a `ColumnSet` with implicit
row weights and centering.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from proxkit.core.types import Array, Floats, Indices

WORKSPACE_BYTES = 160 << 20  # Memory that a fit may use beyond one copy of X, with a margin for temporaries.


class CapacityError(ValueError):
    """Raised when a working set is too large for its Gram matrix, and its columns are not in host memory."""


class ColumnStorage(NamedTuple):
    """Raw storage for kernels: column ``j`` is ``values[start[j]:stop[j]] - mean[j] * sqrt_weights``."""

    values: Floats
    row_indices: Array | None  # The row of each value; None for dense columns.
    start: Indices
    stop: Indices
    mean: Floats
    sqrt_weights: Floats


class CostEstimate(NamedTuple):
    """Approximate times in nanoseconds, for selecting a method. They are modeled, so that fits are reproducible."""

    sweep: float  # One dot product and one update per column.
    gram: float


def estimate_costs(n: int, p: int, nnz: int | None = None) -> CostEstimate:
    """Model the costs of a dense ``n`` by ``p`` matrix, or of a sparse one with ``nnz`` stored entries."""
    if nnz is None:
        return CostEstimate(sweep=0.4 * n * p, gram=0.015 * n * p**2)
    return CostEstimate(sweep=1.0 * nnz + 10 * p, gram=(16 + 0.8 * nnz / n) * nnz + 3 * p**2)


class CorrelationEstimate(NamedTuple):
    """The correlations of column ``j`` are within ``error_bound[j]`` of ``correlations[:, j] * scale_factor[j]``."""

    correlations: Array
    scale_factor: Floats
    error_bound: Floats


class DesignSummary:
    """The shape and column statistics of a weighted design, which are known even if its rows are remote."""

    shape: tuple[int, int]
    is_centered: bool
    column_means: Floats  # Subtracted from the columns: their weighted means, or zeros.
    column_norms: Floats  # After weighting and centering.


class DesignMatrix(ABC):
    """A matrix ``Z`` in memory.

    Products follow the shapes of ``matmul``, with one vector per row of a batch. A `ColumnSet` accepts batches, and a
    `RowSet` accepts single vectors.
    """

    shape: tuple[int, int]
    column_norms: Floats

    @abstractmethod
    def apply_forward(self, coefs: Floats) -> Floats:
        """Compute ``coefs @ Z.T``."""

    @abstractmethod
    def apply_adjoint(self, residuals: Floats) -> Floats:
        """Compute ``residuals @ Z``."""


class RowSet(DesignMatrix):
    """A matrix with efficient access by rows."""

    array: Array  # The stored columns: a float64 array or a canonical CSR matrix.
    is_dense: bool
    has_intercept = False  # Whether an implicit column of ones follows the stored columns.

    @property
    def stored_column_count(self) -> int:
        return self.array.shape[1]

    @abstractmethod
    def compute_weighted_gram(self, weights: Floats) -> Floats:
        """Compute ``Z.T @ diag(weights) @ Z`` as a new array."""

    @abstractmethod
    def add_squared_row_norms(self, weights: Floats, out: Floats) -> None:
        """Add ``Z**2 @ weights`` to ``out``."""

    def compute_squared_row_norms(self, weights: Floats) -> Floats:
        """Compute ``Z**2 @ weights``."""
        self.add_squared_row_norms(weights, out := np.zeros(self.shape[0]))
        return out

    @abstractmethod
    def take_submatrix(self, rows: Indices, columns: Indices, extra_rows: Floats | None = None) -> RowSet:
        """Copy ``rows`` and the ascending ``columns``, and append the dense ``extra_rows``.

        The column index ``stored_column_count`` selects a column of ones, which the copy stores explicitly.
        """

    def to_dense(self, index: Array = slice(None)) -> Floats:
        """Return ``array[index]`` as a dense array."""
        return self.array[index] if self.is_dense else self.array[index].toarray()


class ColumnSet(DesignMatrix):
    """A matrix with efficient access by columns."""

    costs: CostEstimate
    has_storage = True  # If False, `get_storage` raises a `CapacityError`.

    @abstractmethod
    def compute_gram(self, first: int = 0) -> Floats:
        """Compute ``(Z.T @ Z)[first:]``. The result may be cached, so the caller must not modify it."""

    @abstractmethod
    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> ColumnSet:
        """Select ``columns``. The result may reuse the storage of ``previous``, which holds a prefix of them."""

    @abstractmethod
    def get_storage(self) -> ColumnStorage:
        """Return the raw storage, for coordinate descent."""

    def get_output_indices(self) -> Indices:
        """Return the output that each column belongs to, for multi-output models."""
        return np.zeros(self.shape[1], np.intp)

    def pack_columns(self) -> ColumnSet:
        """Lay out the columns for repeated products and `get_storage` calls. Dense columns are centered explicitly."""
        return self

    def compute_float32_gram(self) -> tuple[Floats, float] | None:
        """Compute the Gram matrix in float32, if that saves more time than verifying solutions on the data costs.

        Also returns an error bound for each entry, relative to the norms of its two columns.
        """
        return None


class Design(ColumnSet, DesignSummary):
    """The matrix ``Z = diag(sqrt_weights) (X - column_means)``, with implicit weighting and centering.

    A column that is constant before centering has a norm of exactly zero after it.
    """

    sqrt_weights: Floats
    workspace_bytes: float  # The engine's memory budget for Gram matrices and factorizations.

    @abstractmethod
    def reweight_rows(self, weights: Floats) -> Design:
        """Return the same data with other row weights, such as a fold's. Caches are shared where possible."""

    @abstractmethod
    def estimate_correlations(self, residuals: Floats) -> CorrelationEstimate:
        """Approximate `apply_adjoint`, possibly in float32, for residuals of norm at most 1."""

    def compute_normal_equations(self, target: Floats) -> tuple[Floats, Floats]:
        """Compute ``Z.T @ Z``, which the caller must not modify, and ``target @ Z``."""
        return np.ascontiguousarray(self.compute_gram()), self.apply_adjoint(target[None])[0]

    def get_output_means(self, columns: Indices) -> Floats:
        """Return the mean that each of ``columns`` contributes to each output, with shape (columns, outputs)."""
        return self.column_means.take(columns)[:, None]

    def prepare_products(self, product_count: int) -> None:
        """Announce about ``product_count`` residuals for `estimate_correlations`, which may justify a float32 copy."""

    def should_use_all_columns(self, count: int) -> bool:
        """Return whether using all columns in place is preferable to selecting ``count`` of them."""
        return count == self.shape[1]


def make_readonly_view(array: Array) -> Array:
    """Return a read-only view, so that kernels compile once whether or not the user's array is writable."""
    view = array.view()
    view.setflags(write=False)
    return view
