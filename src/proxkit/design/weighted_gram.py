"""Gram matrices of row-scaled columns, for Newton and interior-point steps."""

import functools

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.threads import has_reserved_threads, map_range_chunks
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import ColumnStorage, estimate_costs, make_readonly_view
from proxkit.design.sparse_products import compute_stored_gram

_CHUNK_ENTRIES = 1 << 18


def estimate_dense_gram_cost(n: int, m: int) -> float:
    """Estimate the time in nanoseconds to compute a Gram matrix from dense chunks."""
    return estimate_costs(n, m).gram + n * m / 2


def compute_weighted_gram(
    columns: ColumnStorage,
    scales: Floats,
    scale_index: Indices | None = None,
    first: int = 0,
    norm_estimates: Floats | None = None,
) -> Floats:
    """Compute rows ``first:`` of the Gram matrix whose column ``j`` is multiplied by ``scales[scale_index[j]]``.

    Each row of ``scales`` has one factor per data row. ``columns.mean`` is not subtracted. If ``norm_estimates`` of
    the scaled columns are given, dense columns are multiplied in float32.
    """
    values, rows, start, _, _, sqrt_weights = columns
    n, m = len(sqrt_weights), len(start)
    scale_index = np.zeros(m, np.intp) if scale_index is None else scale_index
    if rows is not None:
        return _compute_sparse_gram(columns, scales, scale_index, first)
    chunk_rows = min(max(_CHUNK_ENTRIES // m, 4 * (m - first), 64), 2048 + _CHUNK_ENTRIES // m, n)
    norms = np.ones(m) if norm_estimates is None else np.where(norm_estimates > 0, norm_estimates, 1.0)

    def process_range(start_row: int, stop_row: int) -> Floats:
        gram = np.empty((m - first, m))
        buffer: Array = np.empty(m * chunk_rows, np.float64 if norm_estimates is None else np.float32)
        for first_row in range(start_row, stop_row, chunk_rows):
            chunk = buffer[: m * min(chunk_rows, stop_row - first_row)].reshape(m, -1)
            _scale_dense_columns(values, start, first_row, scales, scale_index, norms, chunk)
            _accumulate_block(chunk[first:] @ chunk[first:].T, norms, first, first_row > start_row, gram)
            if first:
                _accumulate_block(chunk[first:] @ chunk[:first].T, norms, 0, first_row > start_row, gram)
        return gram

    # Each range has its own Gram matrix, so the rows are divided only if they far outnumber the columns.
    entry_count = 4 * n * m if has_reserved_threads() and n > 32 * m else 0
    return functools.reduce(np.add, map_range_chunks(process_range, n, entry_count))


def _compute_sparse_gram(columns: ColumnStorage, scales: Floats, scale_index: Indices, first: int) -> Floats:
    values, rows, start, stop, _, _ = columns
    ends = np.cumsum(stop - start)
    packed = np.empty(ends[-1]), np.empty(ends[-1], np.uint32)
    _scale_sparse_columns(values, rows, start, stop, scales, scale_index, *packed)
    values, rows = map(make_readonly_view, packed)
    return compute_stored_gram(
        columns._replace(values=values, row_indices=rows, start=ends - (stop - start), stop=ends), first
    )


@kernel
def _accumulate_block(block: Array, norms: Floats, first_column: int, should_add: bool, gram: Floats) -> None:
    """Undo the division by ``norms``, and write or add the result to the columns from ``first_column`` on."""
    for i in range(len(block)):
        source, target, column_norms = block[i], gram[i, first_column:], norms[first_column:]
        row_norm = norms[len(norms) - len(block) + i]
        for j in range(len(source)):
            value = source[j] * (row_norm * column_norms[j])
            target[j] = target[j] + value if should_add else value


@kernel
def _scale_dense_columns(
    values: Floats, start: Indices, first_row: int, scales: Floats, scale_index: Indices, norms: Floats, out: Array
) -> None:
    for j in range(len(start)):
        source, scale = values[start[j] + first_row :], scales[scale_index[j], first_row:]
        target, inverse = out[j], 1 / norms[j]
        for i in range(len(target)):
            target[i] = source[i] * scale[i] * inverse


@kernel
def _scale_sparse_columns(
    values: Floats, rows: Array, start: Indices, stop: Indices, scales: Floats, scale_index: Indices,
    new_values: Floats, new_rows: Array,
) -> None:  # fmt: skip
    position = np.uint64(0)
    for j in range(len(start)):
        scale = scales[scale_index[j]]
        for k in range(np.uint64(start[j]), np.uint64(stop[j])):
            new_values[position], new_rows[position] = values[k] * scale[rows[k]], rows[k]
            position += np.uint64(1)
