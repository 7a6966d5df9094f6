"""Products of sparse columns with several vectors, and their Gram matrix.

The vectors are transposed to *lanes*, so that each stored entry costs one SIMD operation. Tall columns are read in
blocks of rows, whose lanes stay in cache.
"""

import itertools

import numpy as np

from proxkit.core.threads import map_range_chunks
from proxkit.core.types import Array, Floats, Indices
from proxkit.design import sparse_kernels as kernels
from proxkit.design.base import ColumnStorage, estimate_costs
from proxkit.design.sparse_kernels import LANE_COUNT, RowBlock

_MIN_BLOCK_ROWS = 2048
_MIN_BLOCK_ENTRIES_PER_COLUMN = 48  # Fewer do not repay the overhead of visiting a column.


def _find_block_bounds(columns: ColumnStorage) -> tuple[Indices, int]:
    """Return where each block starts in each column, followed by the columns' ends, and the row count of a block."""
    _, rows, start, stop, _, sqrt_weights = columns
    n, entries_per_column = len(sqrt_weights), int((stop - start).sum()) // max(len(start), 1)
    count = max(min(n // _MIN_BLOCK_ROWS, entries_per_column // _MIN_BLOCK_ENTRIES_PER_COLUMN), 1)
    bounds, size = np.empty((count + 1, len(start)), np.intp), -(-n // count)
    bounds[0], bounds[-1] = start, stop
    if count > 1:
        kernels.find_block_bounds(rows, size, bounds)
    return bounds, size


def _split_rows(columns: ColumnStorage) -> tuple[list[RowBlock], int]:
    bounds, size = _find_block_bounds(columns)
    pairs = enumerate(itertools.pairwise(bounds))
    return [RowBlock(columns.values, columns.row_indices, *pair, index * size) for index, pair in pairs], size


def _allocate_lanes(length: int, dtype: type[np.floating]) -> Array:
    """Allocate zeros of shape (length, LANE_COUNT), with rows aligned to cache lines."""
    flat = np.zeros((length + 1) * LANE_COUNT, dtype)
    offset = -flat.ctypes.data % 64 // flat.itemsize
    return flat[offset : offset + length * LANE_COUNT].reshape(length, LANE_COUNT)


def compute_forward_products(columns: ColumnStorage, coefs: Floats) -> Floats:
    """Compute ``coefs @ centered_columns.T``."""
    support, product = np.flatnonzero(coefs.any(axis=0)), np.empty((len(coefs), len(columns.sqrt_weights)))
    blocks, size = _split_rows(columns._replace(start=columns.start[support], stop=columns.stop[support]))
    batch, lanes = _allocate_lanes(len(support), np.float64), _allocate_lanes(size, np.float64)
    for first in range(0, len(coefs), LANE_COUNT):
        out = product[first : first + LANE_COUNT]
        batch[:, : len(out)] = coefs[first : first + LANE_COUNT, support].T
        shifts = np.einsum("j,jb->b", columns.mean[support], batch[:, : len(out)])
        for block in blocks:
            kernels.apply_forward_batch(block, batch, lanes)
            kernels.unload_lanes(lanes, shifts, columns.sqrt_weights, block.first_row, out)
    return product


def compute_adjoint_products(
    columns: ColumnStorage, residuals: Floats, scale: Floats, dtype: type[np.floating]
) -> Array:
    """Compute ``residuals @ stored_columns * scale``."""
    (blocks, size), costs = _split_rows(columns), np.cumsum(columns.stop - columns.start + 8)
    product, lanes = np.empty((len(residuals), len(scale)), dtype), _allocate_lanes(size, dtype)
    for first in range(0, len(residuals), LANE_COUNT):
        out = product[first : first + LANE_COUNT]
        for block in blocks:
            source = residuals[first : first + LANE_COUNT, block.first_row : block.first_row + size]
            lanes[: source.shape[1], : len(source)] = source.T

            def process_range(a: int, b: int, block: RowBlock = block, out: Array = out) -> None:
                start, stop = costs.searchsorted([a, b], "right")
                kernels.apply_adjoint_batch(block, scale, lanes, start, stop, out)

            map_range_chunks(process_range, int(costs[-1]), 6 * int(costs[-1]) // len(blocks))
    return product


def _sort_by_entry_count(columns: ColumnStorage, first: int) -> tuple[Indices, float]:
    """Order the columns from ``first`` on for `write_gram_group`, and estimate its total time in nanoseconds.

    A column is read once for each group of columns before it, so the longest come first.
    """
    counts = columns.stop - columns.start
    indices = np.concatenate([np.arange(first), first + np.argsort(-counts[first:], kind="stable")])
    group_counts = np.arange(first, len(counts)) // LANE_COUNT + 1
    return indices, 1e5 + 3.0 * counts.sum() + 2.0 * ((counts[indices[first:]] * 1.2 + 30) @ group_counts)


def _estimate_pair_cost(columns: ColumnStorage, first: int) -> float:
    counts = columns.stop - columns.start
    entry_count, new_count = int(counts.sum()), int(counts[first:].sum())
    full_cost = estimate_costs(len(columns.sqrt_weights), len(counts), entry_count).gram
    return 4 * (entry_count - new_count) + full_cost * new_count / max(entry_count, 1)


def estimate_gram_cost(columns: ColumnStorage) -> float:
    return min(_estimate_pair_cost(columns, 0), _sort_by_entry_count(columns, 0)[1])


def compute_stored_gram(columns: ColumnStorage, first: int) -> Floats:
    """Compute rows ``first:`` of the Gram matrix of the stored values, by lanes or by pairs of entries in a row."""
    values, rows, start, stop, _, sqrt_weights = columns
    (indices, lane_cost), m = _sort_by_entry_count(columns, first), len(start)
    if _estimate_pair_cost(columns, first) < lane_cost:
        gram = np.zeros((m, m - first))
        kernels.accumulate_gram_rows(values, rows, start, stop, first, len(sqrt_weights), gram)
        return gram.T if first else gram
    bounds, size = _find_block_bounds(columns._replace(start=start[indices], stop=stop[indices]))
    problem, gram = kernels.LaneGram(values, rows, bounds, indices, first), np.empty((m - first, m))

    def process_range(a: int, b: int) -> None:
        lanes, totals = _allocate_lanes(size, np.float64), _allocate_lanes(m, np.float64)
        for group in range(a, b):
            kernels.write_gram_group(problem, group * LANE_COUNT, lanes, totals, gram)
            totals.fill(0.0)

    map_range_chunks(process_range, -(-m // LANE_COUNT), int(4 * lane_cost))
    return gram
