"""Sums over the rows of a `Dataset`, computed the same way in memory and on partitioned rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import move_to_host
from proxkit.core.types import Array, Floats
from proxkit.design.base import Design
from proxkit.design.device_features import DeviceFeatures
from proxkit.design.partitioned import BlockTransform, DataBlock, PartitionedDesign, RowChunk
from proxkit.glm.data import Dataset

_CHUNK_ROW_COUNT = 1 << 20

Reducer = Callable[[Floats, Floats], Array]


def sum_residuals(data: Dataset, reducer: Reducer, intercept: Array, coef: Floats | None = None) -> Array:
    """Return ``reducer(y - X @ coef - intercept, weights)``, over rows of non-zero weight.

    ``reducer`` must be additive over disjoint sets of rows.
    """
    if isinstance(data.X, PartitionedDesign):
        X = data.X.center_columns(coef is not None)
        extended_coef = None if coef is None else np.append(coef, coef @ X.transform.shift)
        task = functools.partial(_sum_chunk_residuals, reducer, intercept, extended_coef)
        return X.sum_blocks(task, _CHUNK_ROW_COUNT)[0]
    has_weight = data.weights > 0
    with np.errstate(over="ignore", invalid="ignore"):  # A row of zero weight may hold any finite value.
        residuals = data.y - intercept if coef is None else data.y - (data.X @ coef + intercept)
    return reducer(residuals[has_weight], data.weights[has_weight])


def _sum_chunk_residuals(reducer: Reducer, intercept: Array, coef: Floats | None, chunks: Iterator[RowChunk]) -> Any:
    total = 0.0
    for chunk in chunks:
        y = chunk.y[:, 0] if chunk.y.shape[1:] == (1,) else chunk.y
        predictions = 0.0 if coef is None else chunk.Z @ coef / chunk.sqrt_weights
        total += reducer(y - intercept - predictions, chunk.sqrt_weights**2)
    return (total,)


def absorb_offset(data: Dataset) -> Dataset:
    """Subtract the offset from ``y``, which gives the same fit under a loss of the residuals."""
    offset, data = data.offset, data._replace(offset=None, absorbed_offset=data.offset)
    if not isinstance(data.X, PartitionedDesign):
        return data._replace(y=(data.y.T - offset).T)
    data = data._replace(X=dataclasses.replace(data.X, transform=data.X.transform._replace(absorbs_offset=True)))
    return data._replace(y=data.y + sum_residuals(data, _sum_values, data.y[0]) / data.weights.sum())


def _sum_values(values: Floats, weights: Floats) -> Array:
    return weights @ values


def compute_target_mean(data: Dataset) -> Array:
    """The weighted mean of each numeric target."""
    return data.weights @ data.y / data.weights.sum()


def compute_target_scale(data: Dataset, is_centered: bool) -> float:
    """The root mean square of the numeric targets, about their means if ``is_centered``."""
    squares = sum_residuals(data, _sum_squares, compute_target_mean(data) * is_centered)
    if not np.isfinite(squares):
        raise ValueError("y has values too large to square")
    return float(np.sqrt(squares / data.weights.sum()))


def _sum_squares(residuals: Floats, weights: Floats) -> float:
    with np.errstate(over="ignore"):
        return float(np.mean(weights @ residuals**2))


def correlate_targets(data: Dataset, design: Design | None, is_centered: bool) -> Floats:
    """For each feature, its largest absolute weighted inner product with a target or a class indicator.

    ``design`` is that of ``data``, or None if it is partitioned.
    """
    class_count = None if data.classes is None else len(data.classes)
    targets = _encode_targets(data.y, class_count)
    means = data.weights @ targets / data.weights.sum() * is_centered
    if design is not None:
        weighted_targets = np.multiply((targets - means).T, design.sqrt_weights, order="C")
        return np.abs(design.apply_adjoint(weighted_targets)).max(axis=0)
    reducer = functools.partial(_correlate_chunks, class_count, means)
    return np.abs(data.X.center_columns(is_centered).sum_blocks(reducer, _CHUNK_ROW_COUNT)[0][:-1]).max(axis=1)


def _encode_targets(y: Array, class_count: int | None) -> Floats:
    return y.reshape(len(y), -1) if class_count is None else np.eye(class_count)[y]


def _correlate_chunks(class_count: int | None, means: Floats, chunks: Iterator[RowChunk]) -> Any:
    return (sum(Z.T @ ((_encode_targets(y, class_count) - means) * sqrt_w[:, None]) for Z, y, sqrt_w, *_ in chunks),)


def compute_nonzero_fractions(data: Dataset) -> Floats:
    """For each feature, the fraction of the weight in the rows where it is not zero."""
    if isinstance(data.X, PartitionedDesign):
        weights = data.X.center_columns(False).sum_blocks(_sum_chunk_nonzero_weights, _CHUNK_ROW_COUNT)[0][:-1]
        return weights / data.weights.sum()
    return _sum_nonzero_weights(data.X, data.weights) / data.weights.sum()


def _sum_nonzero_weights(X: Any, weights: Floats) -> Floats:
    if isinstance(X, DeviceFeatures):
        indicators = X.map_values(lambda values: X.xp.astype(values != 0, X.xp.float32))
        return move_to_host(indicators.multiply_transposed(X.upload(weights[None])))[0]
    if not sp.issparse(X):
        return np.einsum("i,ij->j", weights, X != 0)  # Unlike a product, it does not copy the mask to float64.
    return (X.copy() != 0).T @ weights  # The comparison sums duplicate entries in place.


def _sum_chunk_nonzero_weights(chunks: Iterator[RowChunk]) -> Any:
    return (sum(_sum_nonzero_weights(chunk.Z, chunk.sqrt_weights**2) for chunk in chunks),)


def sum_subset_weights(data: Dataset, subsets: Sequence[Any]) -> Floats:
    """The total weight of each subset: row indices, or on partitioned data one row selector per block."""
    if not isinstance(data.X, PartitionedDesign):
        return np.array([data.weights[rows].sum() for rows in subsets])
    transforms = [dataclasses.replace(data.X, row_selectors=subset).block_transforms for subset in subsets]
    return data.X.executor.sum_blocks(_sum_block_weights, list(zip(*transforms, strict=True)))[0]


def _sum_block_weights(block: DataBlock, transforms: Sequence[BlockTransform]) -> tuple[Floats] | None:
    if block.X is None:
        return None
    return (np.array([transform.get_targets_and_weights(block)[1].sum() for transform in transforms]),)
