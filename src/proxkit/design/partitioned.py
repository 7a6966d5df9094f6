"""The design matrix over blocks of rows. Each block builds its weighted, centered rows one chunk at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats, Mask
from proxkit.design.base import DesignSummary
from proxkit.design.block_executor import BlockExecutor
from proxkit.design.centering import find_large_means, shift_columns
from proxkit.design.factory import make_design, make_row_set

_CHUNK_ENTRIES = 1 << 18


class DataBlock(NamedTuple):
    X: Array  # A real array or canonical CSR matrix; None without rows.
    y: Array  # Indices into `class_labels`, if there are any.
    weights: Floats
    offset: Floats | None = None
    class_labels: Any = None
    feature_names: Any = None  # The column labels of a frame X.
    target_names: Any = None  # The column labels of a frame y.
    name: str = ""  # Of the block or site, for error messages.
    min_count: int = 0  # The site's disclosure threshold; 0 disables the check.

    @property
    def size(self) -> int:
        return 0 if self.X is None else self.X.size


RowSelector = Callable[[DataBlock], Mask]


class ColumnMoments(NamedTuple):
    weight_sum: float
    mean: Floats
    centered_norms: Floats  # About the mean.

    @staticmethod
    def from_matrix(X: Array, weights: Floats) -> ColumnMoments:
        design = make_design(X, weights / weights.max(), is_centered=True)
        return ColumnMoments(float(weights.sum()), design.column_means, design.column_norms * weights.max() ** 0.5)

    @staticmethod
    def merge_blocks(moments: Sequence[ColumnMoments]) -> ColumnMoments:
        """Merge through the differences of the means, so that a constant column keeps a norm of exactly zero."""
        weight_sums, means, norms = map(np.array, zip(*moments, strict=True))
        deviations = means - means[weight_sums.argmax()]
        center = weight_sums @ deviations / weight_sums.sum()
        squares = np.square(norms).sum(axis=0) + weight_sums @ np.square(deviations - center)
        return ColumnMoments(float(weight_sums.sum()), means[weight_sums.argmax()] + center, np.sqrt(squares))


class RowChunk(NamedTuple):
    """Rows of non-zero weight. ``Z`` is ``[X - shift, 1]``, with each row scaled by the square root of its weight."""

    Z: Array
    y: Array
    sqrt_weights: Floats
    offset: Floats | None
    scratch_buffer: Floats  # Storage for a scaled copy of a dense ``Z``.


class BlockTransform(NamedTuple):
    """The global quantities that a block needs to build its chunks."""

    weight_scale: float  # The smallest power of two that no weight exceeds.
    classes: Any = None
    class_weights: Floats | None = None
    shift: Array = None
    row_selector: RowSelector | None = None
    absorbs_offset: bool = False  # Whether the offset is subtracted from y instead of added to the predictions.

    def get_targets_and_weights(self, block: DataBlock) -> tuple[Array, Floats]:
        y, weights = block.y, block.weights / self.weight_scale
        if self.absorbs_offset and block.offset is not None:
            y = (y.T - block.offset).T
        if self.classes is not None:
            indices = np.searchsorted(self.classes, block.class_labels).clip(max=len(self.classes) - 1)
            factors = (self.classes[indices] == block.class_labels) * np.asarray(self.class_weights)[indices]
            y, weights = indices[y], weights * factors[y]
        return y, weights if self.row_selector is None else weights * self.row_selector(block)

    def iterate_chunks(self, block: DataBlock, max_rows: int, copy_chunks: bool = False) -> Iterator[RowChunk]:
        """Without ``copy_chunks``, each chunk overwrites the last, since new memory is slow on Dask's workers."""
        if block.X is None:
            return
        (y, weights), X, p = self.get_targets_and_weights(block), block.X, block.X.shape[1]
        selected, is_sparse = np.flatnonzero(weights), sp.issparse(X)
        chunk_size = max_rows if is_sparse else min(max_rows, max(_CHUNK_ENTRIES // p, 512))
        buffer, scratch = np.empty((2, 0 if is_sparse else min(chunk_size, len(selected)) * (p + 1)))
        for start in range(0, len(selected), chunk_size):
            rows = slice(start, start + chunk_size) if len(selected) == len(y) else selected[start:][:chunk_size]
            sqrt_weights, buffer = np.sqrt(weights[rows]), np.empty_like(buffer) if copy_chunks else buffer
            Z = _build_chunk(X[rows], self.shift, sqrt_weights, buffer)
            offset = None if block.offset is None or self.absorbs_offset else block.offset[rows]
            yield RowChunk(Z, y[rows], sqrt_weights, offset, scratch)


def _reshape_buffer(buffer: Floats, template: Array, width: int) -> Floats:
    order: Any = "F" if template.strides[0] < template.strides[1] else "C"
    return buffer[: len(template) * width].reshape((len(template), width), order=order)


def _build_chunk(X: Array, shift: Floats, sqrt_weights: Floats, buffer: Floats) -> Array:
    if sp.issparse(X):
        ones = sp.csr_array(np.ones((len(sqrt_weights), 1)))
        Z = sp.hstack([shift_columns(X, shift) if shift.any() else X, ones], format="csr")
        Z.data *= np.repeat(sqrt_weights, np.diff(Z.indptr))
        return Z
    Z = _reshape_buffer(buffer, X, len(shift) + 1)
    np.subtract(X, shift, out=Z[:, :-1])
    Z[:, -1] = 1.0
    return Z if (sqrt_weights == 1).all() else np.multiply(Z, sqrt_weights[:, None], out=Z)


def compute_chunk_gram(Z: Array, weights: Floats | None, scratch: Floats) -> Floats:
    """``Z' diag(weights) Z``."""
    if sp.issparse(Z):
        weights = np.ones(Z.shape[0]) if weights is None else weights
        return make_row_set(Z.sorted_indices()).compute_weighted_gram(weights)
    if weights is not None:
        Z = np.multiply(Z, np.sqrt(weights)[:, None], out=_reshape_buffer(scratch, Z, Z.shape[1]))
    return Z.T @ Z


@dataclasses.dataclass(frozen=True, eq=False)
class PartitionedDesign(DesignSummary):
    """The client's handle on the rows of all blocks, or on a selection from each."""

    executor: BlockExecutor
    shape: tuple[int, int]
    feature_names: Any
    is_sparse: bool
    transform: BlockTransform
    moments: ColumnMoments
    row_selectors: Sequence[RowSelector] | None = None
    is_centered: bool = False

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def block_transforms(self) -> list[BlockTransform]:
        transforms = [self.transform._replace(row_selector=selector) for selector in self.row_selectors or ()]
        return transforms or [self.transform] * self.executor.block_count

    def center_columns(self, has_intercept: bool) -> PartitionedDesign:
        """The blocks shift dense columns, and sparse ones with large means. The intercept absorbs the other means."""
        weight_sum, mean, norms = self.moments
        is_shifted = find_large_means(mean, self.is_sparse * norms, weight_sum) & has_intercept
        transform = self.transform._replace(shift=mean * is_shifted)
        return dataclasses.replace(self, transform=transform, is_centered=has_intercept)

    @property
    def column_means(self) -> Floats:  # type: ignore[override]
        return self.moments.mean * self.is_centered

    @property
    def column_norms(self) -> Floats:  # type: ignore[override]
        weight_sum, mean, norms = self.moments
        return np.hypot(norms, (mean - self.column_means) * weight_sum**0.5)

    @property
    def chunk_column_norms(self) -> Floats:
        """The norms of the columns of `RowChunk.Z` over all chunks, including the intercept's."""
        weight_sum, mean, norms = self.moments
        return np.append(np.hypot(norms, (mean - self.transform.shift) * weight_sum**0.5), weight_sum**0.5)

    def sum_blocks(self, function: Callable[[Iterator[RowChunk]], Any], max_rows: int) -> Any:
        """Sum ``function(chunks)`` over the blocks, in one round."""
        return self.executor.sum_blocks(functools.partial(_apply_to_chunks, function, max_rows), self.block_transforms)


def _apply_to_chunks(
    function: Callable[[Iterator[RowChunk]], Any], max_rows: int, block: DataBlock, transform: BlockTransform
) -> Any:
    return function(transform.iterate_chunks(block, max_rows))
