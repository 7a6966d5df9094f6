"""Conversion of Dask arrays and frames to blocks of rows, and blockwise prediction."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp

from proxkit.core.labels import require_numeric_dtype
from proxkit.core.types import Array
from proxkit.design.block_executor import BlockExecutor
from proxkit.design.dask_executor import DelayedExecutor
from proxkit.design.partitioned import DataBlock
from proxkit.glm.partitioned.alignment import align_blocks, find_shuffle_keys
from proxkit.glm.partitioned.blocks import read_block


def partition_input(X: Any, row_arguments: dict[str, Any], has_classes: bool) -> BlockExecutor:
    """An executor on the blocks of ``X``. ``row_arguments`` holds ``y``, ``sample_weight``, ``offset``, ``trials``."""
    if row_arguments["y"] is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    for name, values in row_arguments.items():
        if not (dask.is_dask_collection(values) or (name == "y" and has_classes)):
            require_numeric_dtype(name, values)  # Splitting into blocks may discard the dtype.
    source = DaskInput(X, row_arguments, has_classes, bool(find_shuffle_keys(X)))
    executor = DelayedExecutor(source.read_blocks(align_blocks(X, row_arguments)))
    executor.source_collections = source
    if source.is_shuffled:  # Recomputing X would reorder its rows, and so change their folds.
        return executor.persist_blocks(0)
    return executor.persist_blocks(X.nbytes if isinstance(X, da.Array) else math.nan)


class DaskInput(NamedTuple):
    """The arguments of a fit on Dask collections."""

    X: Any
    row_arguments: dict[str, Any]
    has_classes: bool
    is_shuffled: bool

    def read_blocks(self, aligned_blocks: Sequence[Sequence[Any]]) -> list[Any]:
        read = functools.partial(_read_block_arguments, self.has_classes)
        readers = (functools.partial(read, f"block {index}") for index in range(len(aligned_blocks)))
        return [dask.delayed(reader, pure=False)(*block) for reader, block in zip(readers, aligned_blocks, strict=True)]

    def read_groups(self, groups: Any, row_hashes: Sequence[Any]) -> Array:
        """Return ``groups`` in memory, in the row order of the blocks that the fit holds.

        Computing ``groups`` repeats any shuffle, so its rows are then joined to the blocks' on their ``row_hashes``.
        """
        if not (self.is_shuffled or dask.is_dask_collection(groups)) or np.isscalar(groups):
            return np.asarray(groups)
        aligned_blocks = align_blocks(self.X, self.row_arguments | {"groups": groups})
        blocks = self.read_blocks([arguments[:-1] for arguments in aligned_blocks]) if self.is_shuffled else []
        lazy_hashes = [dask.delayed(self.hash_rows)(block) for block in blocks]
        group_blocks, hash_blocks = dask.compute([arguments[-1] for arguments in aligned_blocks], lazy_hashes)
        values = np.concatenate([np.asarray(block) for block in group_blocks if len(block)])
        if not self.is_shuffled:
            return values
        expected_hashes, hashes = np.concatenate(row_hashes), np.concatenate(hash_blocks)
        if len(values) != len(hashes) or not np.array_equal(np.sort(hashes), np.sort(expected_hashes)):
            raise ValueError("the rows of X and groups differ between two computations: persist their frame first")
        return values[hashes.argsort()[expected_hashes.argsort().argsort()]]

    @staticmethod
    def hash_rows(block: DataBlock) -> Array:
        """A 64-bit hash of each row's values. Rows with equal values are interchangeable in a fit."""
        if block.X is None:
            return np.empty(0, np.uint64)
        targets = block.y if block.class_labels is None else block.class_labels[block.y]
        hashes, rng = np.zeros(len(targets), np.uint64), np.random.default_rng(0)
        matrices: list[Any] = [block.X, targets, block.weights, block.offset]
        for matrix in matrices:
            if sp.issparse(matrix):
                values = pd.util.hash_array(matrix.data)
                entry_hashes = sp.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
            elif matrix is not None:
                values = matrix.astype(object if matrix.dtype.kind in "OUS" else float).ravel()
                entry_hashes = pd.util.hash_array(values).reshape(len(hashes), -1)
            else:
                continue
            hashes += entry_hashes @ (rng.integers(2**64, size=entry_hashes.shape[1], dtype=np.uint64) | np.uint64(1))
        return hashes


def _read_block_arguments(has_classes: bool, name: str, *arguments: Any) -> Any:
    return read_block(arguments[:4], has_classes, name, trials=arguments[4] if len(arguments) > 4 else None)


def predict_lazily(predict: Callable[..., Any], X: Any, offset: Any) -> Any:
    """Apply ``predict`` to each block, and return the predictions as a lazy Dask array."""
    is_array = isinstance(X, da.Array)
    zeros = np.zeros((1, X.shape[1]))
    meta = predict(zeros if is_array else pd.DataFrame(zeros, columns=X.columns))
    call = dask.delayed(functools.partial(_predict_block, predict, meta[:0]), pure=False)
    blocks = align_blocks(X, {"offset": offset})
    shapes = [(length, *meta.shape[1:]) for length in (X.chunks[0] if is_array else [math.nan] * len(blocks))]
    arrays = [da.from_delayed(call(*block), shape, meta=meta[:0]) for block, shape in zip(blocks, shapes, strict=True)]
    return da.concatenate(arrays)


def gather_predictions(predict: Callable[..., Any], X: Any, row_arguments: dict[str, Any]) -> list[Any]:
    """``predict(X)`` and the ``row_arguments`` in memory, from one computation, so that their rows match."""
    call = dask.delayed(functools.partial(_predict_with_arguments, predict), pure=False)
    blocks = filter(None, dask.compute(*(call(*block) for block in align_blocks(X, row_arguments))))
    return [values[0] if np.ndim(values[0]) == 0 else np.concatenate(values) for values in zip(*blocks, strict=True)]


def _predict_with_arguments(predict: Callable[..., Any], X: Any, *row_arguments: Any) -> tuple[Any, ...] | None:
    return (_predict_block(predict, None, X, None), *row_arguments) if X.shape[0] else None


def _predict_block(predict: Callable[..., Any], empty_result: Any, X: Any, offset: Any) -> Any:
    if not X.shape[0]:
        return empty_result
    return predict(X.tocsr() if hasattr(X, "tocsr") else X, **({} if offset is None else {"offset": offset}))
