"""A block-diagonal matrix that repeats one design for each output of a model. Nothing is copied."""

from __future__ import annotations

import functools

import numpy as np

from proxkit.core.types import Floats, Indices
from proxkit.design.base import ColumnSet, ColumnStorage, CorrelationEstimate, CostEstimate, Design


class MultiOutputColumns(ColumnSet):
    """Column ``j`` is column ``base_indices[j]`` of ``base``, in the row block of output ``outputs[j]``."""

    def __init__(self, base: ColumnSet, base_indices: Indices, outputs: Indices, count: int) -> None:
        self.base, self.base_indices, self._output_indices, self._output_count = base, base_indices, outputs, count
        self.shape, self.column_norms = (count * base.shape[0], len(base_indices)), base.column_norms[base_indices]
        p, self.has_storage = len(base_indices), base.has_storage
        self.costs = CostEstimate(base.costs.sweep * p / base.shape[1], base.costs.gram + 2.0 * p**2)
        self._flat_indices = outputs * base.shape[1] + base_indices

    def get_output_indices(self) -> Indices:
        return self._output_indices

    def apply_forward(self, coefs: Floats) -> Floats:
        base_coefs = np.zeros((len(coefs), self._output_count * self.base.shape[1]))
        base_coefs[:, self._flat_indices] = coefs
        return self.base.apply_forward(base_coefs.reshape(-1, self.base.shape[1])).reshape(len(coefs), -1)

    def apply_adjoint(self, residuals: Floats) -> Floats:
        products = self.base.apply_adjoint(residuals.reshape(-1, self.base.shape[0]))
        return products.reshape(len(residuals), -1).take(self._flat_indices, axis=1)

    def compute_gram(self, first: int = 0) -> Floats:
        rows = self.base_indices[first:]
        block = self.base.compute_gram(int(rows.min()))[rows - rows.min()].take(self.base_indices, axis=1)
        block *= self._output_indices[first:, None] == self._output_indices
        return block

    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> ColumnSet:
        outputs = self._output_indices[columns]
        return MultiOutputColumns(self.base, self.base_indices[columns], outputs, self._output_count)

    def pack_columns(self) -> ColumnSet:
        return MultiOutputColumns(self.base.pack_columns(), self.base_indices, self._output_indices, self._output_count)

    def get_storage(self) -> ColumnStorage:
        values, rows, start, stop, mean, sqrt_weights = self.base.get_storage()
        indices = self.base_indices
        return ColumnStorage(values, rows, start[indices], stop[indices], mean[indices], sqrt_weights)


class MultiOutputDesign(MultiOutputColumns, Design):
    """The columns are ordered by output, then by feature."""

    base: Design

    def __init__(self, base: Design, count: int) -> None:
        outputs, base_indices = np.divmod(np.arange(count * base.shape[1]), base.shape[1])
        super().__init__(base, base_indices, outputs, count)
        self.sqrt_weights, self.workspace_bytes = base.sqrt_weights, base.workspace_bytes
        self.is_centered, self.column_means = base.is_centered, base.column_means[base_indices]

    def apply_adjoint(self, residuals: Floats) -> Floats:
        return self.base.apply_adjoint(residuals.reshape(-1, len(self.sqrt_weights))).reshape(len(residuals), -1)

    def get_output_means(self, columns: Indices) -> Floats:
        return self.column_means[columns, None] * (self._output_indices[columns, None] == np.arange(self._output_count))

    def take_columns(self, columns: Indices, previous: ColumnSet | None = None) -> ColumnSet:
        base_indices, outputs = self.base_indices[columns], self._output_indices[columns]
        unique, first, inverse = np.unique(base_indices, return_index=True, return_inverse=True)
        if self.base.should_use_all_columns(len(unique)):
            return MultiOutputColumns(self._packed_base, base_indices, outputs, self._output_count)
        order = first.argsort()  # Order by first occurrence, so that the columns of `previous` keep their indices.
        previous = previous.base if isinstance(previous, MultiOutputColumns) else None
        submatrix = self.base.take_columns(unique[order], previous)
        return MultiOutputColumns(submatrix, order.argsort()[inverse], outputs, self._output_count)

    @functools.cached_property
    def _packed_base(self) -> ColumnSet:
        return self.base.pack_columns()

    def pack_columns(self) -> ColumnSet:
        return MultiOutputColumns(self._packed_base, self.base_indices, self._output_indices, self._output_count)

    def reweight_rows(self, weights: Floats) -> Design:
        return MultiOutputDesign(self.base.reweight_rows(weights), self._output_count)

    def prepare_products(self, product_count: int) -> None:
        self.base.prepare_products(product_count * self._output_count)

    def estimate_correlations(self, residuals: Floats) -> CorrelationEstimate:
        correlations, scale, error = self.base.estimate_correlations(residuals.reshape(-1, len(self.sqrt_weights)))
        scale, error = np.tile(scale, self._output_count), np.tile(error, self._output_count)
        return CorrelationEstimate(correlations.reshape(len(residuals), -1), scale, error)
