"""Validation of each block on its worker, and the summary statistics that the client needs of all blocks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.labels import get_column_labels, require_same_row_order
from proxkit.design.block_executor import BlockExecutor
from proxkit.design.device_features import is_device_matrix
from proxkit.design.partitioned import BlockTransform, ColumnMoments, DataBlock, PartitionedDesign, RowSelector
from proxkit.design.sparse import convert_to_canonical_csc
from proxkit.glm import data as glm_data
from proxkit.glm.data import Dataset, count_samples, encode_labels, read_matrix, read_offset, read_targets
from proxkit.glm.partitioned import disclosure

type _Subset = Sequence[RowSelector]  # One row selector per block.

# A site reports these messages instead of a validation error, which may contain a data value.
_REDACTED_ERROR_MESSAGES = {
    "index": "y, sample_weight and offset must not have the index labels of X in a different order",
    "X": "X must be a matrix of finite real numbers, with no NaN, text or categorical column",
    "y": "y must have one row for each row of X, with finite non-categorical numbers or non-missing class labels",
    "sample_weight": "sample_weight must have one finite, non-negative number for each row of X",
    "offset": "offset must have one finite number for each row of X",
    "trials": "trials must have one whole number for each row of X, and y a whole number between 0 and trials",
}


def read_block(arguments: Any, has_classes: bool, name: str, min_count: int = 0, trials: Any = None) -> DataBlock:
    """Validate the tuple ``(X, y[, sample_weight[, offset]])`` of one block."""
    if isinstance(arguments, DataBlock):
        return arguments
    if not isinstance(arguments, tuple | list) or not 2 <= len(arguments) <= 4:
        raise ValueError(f"{name}: it must be a pair (X, y), got {type(arguments).__name__}")
    padded: list[Any] = [*arguments, None, None]
    X, y, weights, offset = padded[:4]
    names, target_names = get_column_labels(X), get_column_labels(y)
    if is_device_matrix(X) and 0 not in X.shape:  # These errors contain no data value, so they are not redacted.
        X = glm_data.require_host_matrix(X, "partitioned data")
    try:
        argument = "index"
        require_same_row_order(X=X, y=y, sample_weight=weights, offset=offset)
        argument, X = "X", X.tocsr() if hasattr(X, "tocsr") else X
        if np.shape(X)[:1] == (0,) == np.shape(y)[:1]:
            return DataBlock(None, np.empty(0), np.empty(0))
        X = read_matrix(X, check_finite=True)
        argument = "y"
        labels, y = encode_labels(y) if has_classes else (None, read_targets(y))
        glm_data.read_weights(None, X, y)  # Checks the shape of y.
        argument = "sample_weight"
        weights = glm_data.read_weights(weights, X, y, allow_all_zero=True)
        argument = "trials"
        y, weights = (y, weights) if trials is None else glm_data.convert_trials(y, trials, weights)
        argument = "offset"
        offset = None if offset is None else read_offset(offset, len(y))
    except (ValueError, TypeError) as error:
        message = f"{_REDACTED_ERROR_MESSAGES[argument]}. min_count=0 shows the cause, which may contain a data value"
        column, separator, _ = str(error).partition(" has the dtype ")  # The dtype itself may list categories.
        message = (f"{column} is not numeric: {message}" if separator else message) if min_count else str(error)
    else:
        X = sp.csr_array(convert_to_canonical_csc(X.T).T) if sp.issparse(X) else X
        weights = np.broadcast_to(1.0, len(y)) if weights is None else weights
        return DataBlock(X, y, weights, offset, labels, names, target_names, name, min_count)
    raise ValueError(f"{name}: {message}")  # Outside the handler, since Dask also sends an exception's context.


class _Layout(NamedTuple):
    """The properties in which all blocks must agree."""

    column_count: int
    target_shape: tuple[int, ...]
    column_names: tuple[Any, ...]


_LAYOUT_DESCRIPTIONS = ("number of columns", "shape of y", "column names or their order")


class _BlockSummary(NamedTuple):
    row_count: int
    layout: _Layout
    byte_count: int
    is_sparse: bool
    has_offset: bool
    weight_bound: float  # A power of two, since the exact maximum would disclose one row's weight.
    sample_count: float
    moments: ColumnMoments | None  # None if all weights are zero.
    target_names: list[Any] | None
    labels: Any
    target_statistics: Any  # The total weight of each label, or the `ColumnMoments` of the targets.


def _summarize_block(block: DataBlock) -> _BlockSummary | None:
    X, y, weights, labels, names = block.X, block.y, block.weights, block.class_labels, block.feature_names
    if X is None:
        return None
    disclosure.check_rows(block, weights > 0)
    if labels is None:
        targets: Any = ColumnMoments.from_matrix(y.reshape(len(y), -1), weights) if weights.any() else None
    else:
        targets = np.bincount(y, weights)
        if block.min_count:  # The disclosure check has not covered the labels of rows of zero weight.
            labels, targets = labels[targets > 0], targets[targets > 0]
    has_names = names is not None and names != list(range(X.shape[1]))  # A frame's default labels are indices.
    layout = _Layout(X.shape[1], y.shape[1:], tuple(names) if has_names else ())
    byte_count = (12 * X.nnz if sp.issparse(X) else X.nbytes) + 2 * y.nbytes
    weight_bound = disclosure.round_up_to_power_of_two(weights.max())
    moments = ColumnMoments.from_matrix(X, weights) if weights.any() else None
    return _BlockSummary(
        len(y), layout, byte_count, sp.issparse(X), block.offset is not None, weight_bound, count_samples(weights),
        moments, block.target_names, labels, targets,
    )  # fmt: skip


def summarize_blocks(executor: BlockExecutor, is_single_target: bool = False, class_weight: Any = None) -> Dataset:
    """The `Dataset` of all blocks, whose ``y`` and ``weights`` are the mean target and the total weight."""
    blocks = list(filter(None, executor.map_blocks(_summarize_block)))
    weighted_blocks = [block for block in blocks if block.moments is not None]
    if not weighted_blocks:
        raise ValueError("sample_weight must have at least one non-zero weight" if blocks else "X has no rows")
    target_names = [block.target_names for block in blocks if block.target_names] or [[]]
    _require_same_layout(blocks, target_names)
    _, target_shape, names = blocks[0].layout
    if is_single_target and target_shape not in ((), (1,)):
        raise ValueError(f"y should be a 1d array, got {target_shape[0]} columns")
    X, sample_count = _create_design(executor, blocks), sum(block.sample_count for block in blocks)
    weight_sum = X.moments.weight_sum * X.transform.weight_scale
    offset = np.zeros(1) if any(block.has_offset for block in blocks) else None
    data = Dataset(X, None, np.array([X.moments.weight_sum]), sample_count, False, weight_sum, offset=offset)
    data = data._replace(column_labels=list(names) or None)
    if blocks[0].labels is not None:
        return _attach_classes(data, weighted_blocks, class_weight)
    target_mean = ColumnMoments.merge_blocks([block.target_statistics for block in weighted_blocks]).mean
    y = target_mean.reshape(1, *target_shape[is_single_target:])
    return data._replace(y=y, target_labels=(y.ndim == 2 and target_names[0]) or None)


def _require_same_layout(blocks: list[_BlockSummary], target_names: list[list[Any]]) -> None:
    for block in blocks:
        for name, expected, actual in zip(_LAYOUT_DESCRIPTIONS, blocks[0].layout, block.layout, strict=True):
            if expected != actual:
                raise ValueError(f"the blocks or sites differ in the {name}: {expected or None} and {actual or None}")
    for labels in target_names:
        if labels != target_names[0] and set(labels) == set(target_names[0]):
            raise ValueError(f"the blocks or sites differ in the column order of y: {target_names[0]} and {labels}")


def _create_design(executor: BlockExecutor, blocks: list[_BlockSummary]) -> PartitionedDesign:
    column_count, _, names = blocks[0].layout
    scale = max(block.weight_bound for block in blocks)
    weight_sum, mean, norms = ColumnMoments.merge_blocks([block.moments for block in blocks if block.moments])
    moments = ColumnMoments(weight_sum / scale, mean, norms / scale**0.5)
    feature_names = np.array(names, object) if names and all(isinstance(name, str) for name in names) else None
    shape, is_sparse = (sum(block.row_count for block in blocks), column_count), any(b.is_sparse for b in blocks)
    executor = executor.persist_blocks(sum(block.byte_count for block in blocks))
    return PartitionedDesign(executor, shape, feature_names, is_sparse, BlockTransform(scale), moments)


def _attach_classes(data: Dataset, blocks: list[_BlockSummary], class_weight: Any) -> Dataset:
    """Set ``y`` and ``weights`` to one entry per class, and apply ``class_weight``."""
    if len({block.labels.dtype.kind in "OUS" for block in blocks}) > 1:
        raise ValueError("y has labels that cannot be compared: text in some blocks or sites, and numbers in others")
    labels, codes = encode_labels(np.concatenate([block.labels for block in blocks]))
    totals: Any = np.bincount(codes, np.concatenate([block.target_statistics for block in blocks]))
    factors = glm_data.read_class_weight(class_weight, labels, totals, labels)
    is_present, weight_sum = totals * factors > 0, float(totals @ factors)
    glm_data.require_two_classes(classes := labels[is_present])
    transform = data.X.transform._replace(classes=classes, class_weights=factors[is_present])
    X = dataclasses.replace(data.X, transform=transform)
    X = X if class_weight is None else select_rows(X, [None])[0]
    weights = (totals * factors)[is_present] / weight_sum * X.moments.weight_sum
    return data._replace(X=X, y=np.arange(len(classes)), weights=weights, weight_sum=weight_sum, classes=classes)


def select_rows(
    X: PartitionedDesign, subsets: Sequence[_Subset | None], test_subsets: Sequence[_Subset] = ()
) -> list[PartitionedDesign]:
    """Return ``X`` restricted to each subset, with its moments, in one round.

    The subset None has all rows. Sites check the subsets and ``test_subsets`` together.
    """
    selected = [dataclasses.replace(X, row_selectors=subset) for subset in (*subsets, *test_subsets)]
    transforms = list(zip(*(subset.block_transforms for subset in selected), strict=True))
    block_moments = X.executor.map_blocks(functools.partial(_compute_moments, len(subsets)), transforms)
    subset_moments = [list(filter(None, moments)) for moments in zip(*block_moments, strict=True)]
    if not all(subset_moments):
        raise ValueError("cv must give folds with training and test samples of non-zero weight")
    merged = map(ColumnMoments.merge_blocks, subset_moments)
    return [dataclasses.replace(subset, moments=moments) for subset, moments in zip(selected, merged, strict=False)]


def _compute_moments(count: int, block: DataBlock, transforms: Sequence[BlockTransform]) -> list[ColumnMoments | None]:
    """Run the disclosure check on all row subsets, and return the moments of the first ``count``."""
    if block.X is None or not block.weights.any():
        return [None] * count
    if block.min_count:
        checked = [transforms[0]._replace(row_selector=None), *transforms]
        masks = [transform.get_targets_and_weights(block)[1] > 0 for transform in checked]
        is_fold = transforms[0].row_selector is not None
        scope = "cross-validation fold, or a difference of folds" if is_fold else "class_weight selection"
        disclosure.check_subsets(block, [block.weights > 0, *masks], f" in a {scope}")
    subset_weights = (transform.get_targets_and_weights(block)[1] for transform in transforms[:count])
    return [ColumnMoments.from_matrix(block.X, weights) if weights.any() else None for weights in subset_weights]
