"""Cross-validation on partitioned data. A fold has a row selector per block, and is scored on the workers."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.model_selection import PredefinedSplit

from proxkit.core.types import Floats, Indices, Mask
from proxkit.design.partitioned import BlockTransform, DataBlock, RowChunk, RowSelector
from proxkit.estimators.folds import DEFAULT_FOLD_COUNT, MAX_PREDICTION_ENTRIES, Fold, FoldRunner, make_folds
from proxkit.glm.data import Dataset
from proxkit.glm.partitioned.blocks import select_rows
from proxkit.glm.partitioned.problem import PartitionedProblem
from proxkit.glm.path_solution import PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.losses.base import Family

_MAX_SPLITTER_ROW_COUNT = 20_000_000  # A splitter needs all row indices on the client.


class _RowOrder(NamedTuple):
    """The order in which the rows of a block are presented to a splitter.

    A stratified splitter depends only on each row's rank within its class, and on the order in which the classes first
    occur. With the rows sorted that way, the class counts alone reproduce the folds of an in-memory fit.
    """

    transform: BlockTransform
    skips_zero_weights: bool
    is_stratified: bool

    def __call__(self, block: DataBlock) -> tuple[Indices, Indices, Indices]:
        """The ordered row indices, the classes, and the row count of each class."""
        y, weights = self.transform.get_targets_and_weights(block)
        rows = np.flatnonzero(weights) if self.skips_zero_weights else np.arange(len(y))
        if not self.is_stratified:
            return rows, np.zeros(1, np.intp), np.array([len(rows)])
        classes, first, codes, counts = np.unique(y[rows], True, True, True)
        return rows[first[codes].argsort(kind="stable")], classes[first.argsort()], counts[first.argsort()]


def _count_strata(order: _RowOrder, hash_rows: Any, block: DataBlock) -> Any:
    """The classes and their counts, then the result of ``hash_rows`` if it is given."""
    classes, counts = (np.empty(0, np.intp),) * 2 if block.X is None else order(block)[1:]
    return classes, counts, hash_rows and hash_rows(block)


def _unpack_fold_mask(order: _RowOrder, bits: Any, block: DataBlock) -> Mask:
    rows, mask = order(block)[0], np.zeros(len(block.y), bool)
    mask[rows] = np.unpackbits(bits, count=len(rows))
    return mask


def _draw_fold_mask(seed: tuple[int, int], fold: int, is_test: bool, block: DataBlock) -> Mask:
    fold_indices = np.random.default_rng(seed).integers(DEFAULT_FOLD_COUNT, size=len(block.y), dtype=np.int8)
    return (fold_indices == fold) == is_test


def _create_random_selectors(seed: int, block_count: int) -> list[Fold]:
    """Folds that each block draws from its own seed, so that the client needs no row indices."""

    def create_selectors(fold: int, is_test: bool) -> list[RowSelector]:
        return [functools.partial(_draw_fold_mask, (seed, index), fold, is_test) for index in range(block_count)]

    return [Fold(create_selectors(fold, False), create_selectors(fold, True)) for fold in range(DEFAULT_FOLD_COUNT)]


def make_partitioned_folds(cv: Any, data: Dataset, groups: Any, seed: Any) -> list[Fold]:
    """Each fold's ``train`` is a `PartitionedDesign`, and its ``test`` has one row selector per block."""
    trains, tests = zip(*_create_selectors(cv, data, groups, seed), strict=True)
    return [Fold(*pair) for pair in zip(select_rows(data.X, trains, tests), tests, strict=True)]


def _create_selectors(cv: Any, data: Dataset, groups: Any, seed: Any) -> list[Fold]:
    X, source = data.X, data.X.executor.source_collections
    if X.shape[0] > _MAX_SPLITTER_ROW_COUNT:
        if cv is not None or groups is not None:
            limit = f"{_MAX_SPLITTER_ROW_COUNT:,} rows"
            raise ValueError(f"beyond {limit} only the default folds can be drawn: cv and groups must be None")
        return _create_random_selectors(seed if isinstance(seed, int) else 0, X.executor.block_count)
    is_stratified = cv is None or isinstance(cv, numbers.Integral) or "Stratified" in type(cv).__name__
    is_stratified &= groups is None
    order = _RowOrder(X.transform, cv is None and groups is None, is_stratified and data.classes is not None)
    is_shuffled = source is not None and source.is_shuffled
    if is_shuffled and (isinstance(cv, PredefinedSplit) or (isinstance(cv, Iterable) and not hasattr(cv, "split"))):
        raise ValueError("cv holds row indices, but the row order of X varies after a shuffle or merge: use groups")
    hash_rows = source.hash_rows if is_shuffled and groups is not None else None
    strata = X.executor.map_blocks(functools.partial(_count_strata, order, hash_rows))
    classes, counts, row_hashes = zip(*strata, strict=True)
    y, block_ends = np.repeat(np.concatenate(classes), np.concatenate(counts)), np.cumsum(list(map(np.sum, counts)))
    row_count, class_labels = len(y), data.classes if order.is_stratified else None
    placeholder = Dataset(np.empty((row_count, 0)), y, np.ones(row_count), row_count, False, row_count, class_labels)

    def pack_rows(rows: Indices) -> list[RowSelector]:
        mask = np.bincount(rows, minlength=len(y))
        if mask.max() > 1:
            raise ValueError("cv must not repeat a row within a fold of partitioned data")
        bitmasks = map(np.packbits, np.split(mask, block_ends[:-1]))
        return [functools.partial(_unpack_fold_mask, order, bits) for bits in bitmasks]

    if groups is not None:
        groups = np.asarray(groups) if source is None else source.read_groups(groups, row_hashes)
    return [Fold(*map(pack_rows, fold)) for fold in make_folds(cv, placeholder, groups, seed)]


class PartitionedFoldRunner(FoldRunner):
    def _create_training_problem(self, train: Any) -> GLMProblem:
        assert isinstance(self.problem, PartitionedProblem)
        return self.problem.restrict_rows(train)

    def _compute_test_errors(self, data: Dataset, solution: PathSolution, coefs: sp.csr_array, test: Any) -> Floats:
        assert isinstance(self.problem, PartitionedProblem)
        X, count = dataclasses.replace(self.problem.X, row_selectors=test), solution.intercepts.size
        coefs = coefs.reshape(count, -1).tocsr()
        intercepts = solution.intercepts + (coefs @ X.transform.shift).reshape(solution.intercepts.shape)
        task = functools.partial(_sum_chunk_errors, self.problem.settings.family, coefs, intercepts)
        errors, weight_sum = X.sum_blocks(task, max(MAX_PREDICTION_ENTRIES // count, 256))
        if not weight_sum:
            raise ValueError("cv must give folds with training and test samples of non-zero weight")
        return errors / weight_sum


def _sum_chunk_errors(family: Family, coefs: sp.csr_array, intercepts: Floats, chunks: Iterator[RowChunk]) -> Any:
    """The weighted sum of the errors per alpha, and the sum of the weights."""
    support, errors, weight_sum = np.unique(coefs.indices), np.zeros(len(intercepts)), 0.0
    dense_coefs = np.column_stack([coefs[:, support].toarray(), intercepts.ravel()]).T
    for Z, y, sqrt_weights, offset, _ in chunks:
        predicted = Z[:, np.append(support, -1)] @ dense_coefs / sqrt_weights[:, None]
        predicted += 0.0 if offset is None else offset[:, None]
        by_output = predicted.reshape(len(y), *intercepts.shape).transpose(2, 0, 1)
        errors += sqrt_weights**2 @ family.compute_errors(y[:, 0] if y.shape[1:] == (1,) else y, by_output)
        weight_sum += float(sqrt_weights @ sqrt_weights)
    return errors, weight_sum
