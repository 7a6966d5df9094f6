"""Kernels for CSC and CSR matrices. Indices are unsigned, which avoids Numba's check for negative indices."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats, Indices


@kernel
def compute_moments(
    values: Floats, rows: Array, start: Indices, stop: Indices, weights: Floats, is_centered: bool, out: Floats
) -> None:
    """Write three rows: a pivot per column, and the weighted sums and squares of the deviations from it.

    If a column stores every row of positive weight, its pivot is the value in the row of largest weight; else zero.
    """
    weighted_row_count, total = 0, 0.0
    for weight in weights:
        weighted_row_count += weight > 0
        total += weight
    for j in range(len(start)):
        column, indices = values[start[j] : stop[j]], rows[start[j] : stop[j]]
        pivot = 0.0
        if is_centered and len(column) >= weighted_row_count:
            stored_count, max_weight = 0, 0.0
            for k in range(len(column)):
                stored_count += weights[indices[k]] > 0
                if weights[indices[k]] > max_weight:
                    pivot, max_weight = column[k], weights[indices[k]]
            if stored_count < weighted_row_count:
                pivot = 0.0
        sums = squares = 0.0
        for k in range(len(column)):
            deviation = column[k] - pivot
            weighted = weights[indices[k]] * deviation
            sums += weighted
            squares += weighted * deviation
        out[0, j], out[1, j], out[2, j] = pivot, sums, squares


@kernel
def scale_rows(values: Floats, rows: Array, sqrt_weights: Floats, out: Floats) -> None:
    for k in range(len(values)):
        out[k] = values[k] * sqrt_weights[rows[k]]


@vector_kernel
def apply_adjoint_vector(values: Floats, rows: Array, start: Indices, stop: Indices, r: Floats, out: Floats) -> None:
    for j in range(len(start)):
        total = 0.0
        for k in range(np.uint64(start[j]), np.uint64(stop[j])):
            total += values[k] * r[rows[k]]
        out[j] = total


@kernel
def apply_forward_vector(values: Floats, rows: Array, start: Indices, stop: Indices, w: Floats, out: Floats) -> None:
    for j in range(len(start)):
        coef = w[j]
        if coef != 0:
            for k in range(np.uint64(start[j]), np.uint64(stop[j])):
                out[rows[k]] += values[k] * coef


class RowBlock(NamedTuple):
    """The entries of some columns in consecutive rows."""

    values: Floats
    rows: Array
    start: Indices
    stop: Indices
    first_row: int


LANE_COUNT = 16  # The width of a batch, chosen so that each stored entry costs one SIMD operation.


class _LaneEmitter:
    """Emits SIMD operations on rows of `LANE_COUNT` floats, since Numba vectorizes only longer loops."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder, self._types, self._arguments = context, builder, signature.args, arguments
        self.vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), LANE_COUNT)

    def get_data(self, argument: int) -> Any:
        return self._context.make_array(self._types[argument])(
            self._context, self._builder, self._arguments[argument]
        ).data

    def get_index(self, argument: int) -> Any:
        return self._context.cast(self._builder, self._arguments[argument], self._types[argument], types.intp)

    def get_row(self, argument: int, index: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(self.get_data(argument), self.vector.as_pointer()), [index])

    def add_scaled(self, target: Any, factor: Any, source: Any) -> None:
        builder, scalar = self._builder, self._context.cast(self._builder, factor, types.float64, self._types[0].dtype)
        first = builder.insert_element(self.vector(None), scalar, ir.IntType(32)(0))
        broadcast = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))
        product = builder.fmul(broadcast, builder.load(source, align=4), flags=["contract"])
        builder.store(builder.fadd(builder.load(target, align=4), product, flags=["contract"]), target, align=4)


@intrinsic
def _add_scaled_row(_: Any, target: Any, i: Any, factor: Any, source: Any, j: Any) -> Any:
    """``target[i] += factor * source[j]``, for contiguous arrays of one type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _LaneEmitter(context, builder, signature, arguments)
        lanes.add_scaled(lanes.get_row(0, lanes.get_index(1)), arguments[2], lanes.get_row(3, lanes.get_index(4)))

    return types.void(target, i, types.float64, source, j), generate


@intrinsic
def _combine_rows(_: Any, target: Any, i: Any, factor: Any, values: Any, rows: Any, offset: Any, source: Any) -> Any:
    """``target[i] += factor * values @ source[rows - offset]``. The sum stays in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _LaneEmitter(context, builder, signature, arguments)
        total = cgutils.alloca_once_value(builder, lanes.vector(None))  # A separate sum per block rounds less.
        with cgutils.for_range(builder, context.make_array(values)(context, builder, arguments[3]).nitems) as loop:
            value, row = (builder.load(builder.gep(lanes.get_data(m), [loop.index])) for m in (3, 4))
            index = builder.sub(context.cast(builder, row, rows.dtype, types.intp), lanes.get_index(5))
            lanes.add_scaled(total, builder.fmul(value, arguments[2]), lanes.get_row(6, index))
        lanes.add_scaled(lanes.get_row(0, lanes.get_index(1)), context.get_constant(types.float64, 1.0), total)

    return types.void(target, i, types.float64, values, rows, offset, source), generate


@kernel
def find_block_bounds(rows: Array, block_rows: int, bounds: Indices) -> None:
    """Given the start and stop of each column in the first and last row, write where its other blocks of rows start."""
    for block in range(1, len(bounds) - 1):
        for j in range(bounds.shape[1]):
            low, high = bounds[block - 1, j], bounds[len(bounds) - 1, j]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if rows[middle] < block * block_rows else (low, middle)
            bounds[block, j] = low


@kernel
def apply_adjoint_batch(block: RowBlock, scale: Floats, lanes: Array, first: int, stop: int, out: Array) -> None:
    """Write ``out[:, first:stop]`` for the first block, and add to it for the others. It has a row per lane in use."""
    values, rows, starts, stops, first_row = block
    totals = np.empty((64, LANE_COUNT), lanes.dtype)
    for tile_start in range(first, stop, 64):
        count = min(64, stop - tile_start)
        for m in range(count):
            j = tile_start + m
            begin, end = starts[j], stops[j]
            for b in range(LANE_COUNT):
                totals[m, b] = 0
            _combine_rows(totals, m, scale[j], values[begin:end], rows[begin:end], first_row, lanes)
        for b in range(len(out)):
            target = out[b, tile_start:]
            for m in range(count):
                target[m] = totals[m, b] + target[m] if first_row else totals[m, b]


@kernel
def apply_forward_batch(block: RowBlock, batch: Floats, out: Floats) -> None:
    """``batch`` has shape (columns, LANE_COUNT), and ``out`` has shape (rows of the block, LANE_COUNT)."""
    values, rows, start, stop, first_row = block
    for j in range(len(start)):
        for k in range(np.uint64(start[j]), np.uint64(stop[j])):
            _add_scaled_row(out, rows[k] - first_row, values[k], batch, j)


@kernel
def unload_lanes(lanes: Floats, shifts: Floats, sqrt_weights: Floats, first_row: int, out: Floats) -> None:
    """Transpose ``lanes`` to ``out[:, first_row:]``, less ``outer(shifts, sqrt_weights)``, and reset them to zero."""
    count = min(len(lanes), len(sqrt_weights) - first_row)
    for tile_start in range(0, count, 64):
        tile, weights = lanes[tile_start : min(tile_start + 64, count)], sqrt_weights[first_row + tile_start :]
        for b in range(len(out)):
            target, shift = out[b, first_row + tile_start :], shifts[b]
            for i in range(len(tile)):
                target[i] = tile[i, b] - shift * weights[i]
        entries = tile.reshape(-1)
        for i in range(len(entries)):
            entries[i] = 0.0


class LaneGram(NamedTuple):
    """The input of `write_gram_group`. ``bounds`` has the columns in the order of ``indices``."""

    values: Floats
    rows: Array
    bounds: Indices
    indices: Indices
    first: int  # The first row of the Gram matrix to compute. ``indices`` has the earlier columns first.


@kernel
def write_gram_group(problem: LaneGram, group_start: int, lanes: Floats, totals: Floats, out: Floats) -> None:
    """Write the products of `LANE_COUNT` columns with those that follow. ``lanes`` is zero on entry and on exit."""
    values, rows, bounds, indices, first = problem
    group_stop, other_start = min(group_start + LANE_COUNT, len(indices)), max(group_start, first)
    for block in range(len(bounds) - 1):
        start, stop, first_row = bounds[block], bounds[block + 1], block * len(lanes)
        for factor in (1.0, 0.0):
            for j in range(group_start, group_stop):
                for k in range(np.uint64(start[j]), np.uint64(stop[j])):
                    lanes[np.uint64(rows[k] - first_row), np.uint64(j - group_start)] = factor * values[k]
            for j in range(other_start, len(indices) if factor else 0):
                _combine_rows(totals, j, 1.0, values[start[j] : stop[j]], rows[start[j] : stop[j]], first_row, lanes)
    for j in range(other_start, len(indices)):
        row, index = out[indices[j] - first], indices[j]
        for other in range(group_start, min(group_stop, j + 1)):
            row[indices[other]] = totals[j, other - group_start]
            if other >= first:
                out[indices[other] - first, index] = totals[j, other - group_start]


@kernel
def pack_columns(
    values: Floats, rows: Array, start: Indices, stop: Indices, new_values: Floats, new_rows: Array
) -> None:
    """Copy the columns to contiguous storage."""
    m = np.uint64(0)
    for j in range(len(start)):
        for k in range(np.uint64(start[j]), np.uint64(stop[j])):
            new_values[m], new_rows[m] = values[k], rows[k]
            m += np.uint64(1)


@kernel
def accumulate_gram_rows(
    values: Floats, rows: Array, start: Indices, stop: Indices, first: int, row_count: int, out: Floats
) -> None:
    """Add the inner product of columns ``j`` and ``first + i`` to ``out[j, i]``, visiting only shared rows.

    One triangle of ``out[first:]`` is computed and then mirrored, so that block must be symmetric on entry.
    """
    row_start = np.zeros(row_count + 2, np.uint64)
    for j in range(first, len(start)):
        for k in range(start[j], stop[j]):
            row_start[np.intp(rows[k]) + 2] += np.uint64(1)
    for i in range(row_count):
        row_start[i + 2] += row_start[i + 1]
    csr_values, csr_columns = np.empty(np.intp(row_start[-1])), np.empty(np.intp(row_start[-1]), np.uint32)
    for j in range(first, len(start)):  # Convert the columns from `first` on to CSR.
        for k in range(start[j], stop[j]):
            slot = np.intp(rows[k]) + 1
            csr_values[row_start[slot]], csr_columns[row_start[slot]] = values[k], j - first
            row_start[slot] += np.uint64(1)
    row_stop = np.empty(row_count, np.uint64)
    for i in range(row_count):
        row_stop[i] = row_start[i + 1]
    for j in range(len(start)):
        target, advance = out[j], np.uint64(j >= first)
        for k in range(np.uint64(start[j]), np.uint64(stop[j])):
            value, begin = values[k], row_start[rows[k]]
            for m in range(begin, row_stop[rows[k]]):
                target[csr_columns[m]] += value * csr_values[m]
            row_start[rows[k]] = begin + advance
    new_block = out[first:]
    for tile_start in range(0, len(new_block), 32):  # Mirror in tiles that fit in cache.
        for j in range(tile_start, len(new_block)):
            for other in range(tile_start, min(tile_start + 32, j)):
                new_block[j, other] = new_block[other, j]


@kernel
def accumulate_csr_moments(values: Floats, columns: Array, out: Floats) -> None:
    for k in range(len(values)):
        out[columns[k], 0] += values[k]
        out[columns[k], 1] += values[k] * values[k]


@kernel
def accumulate_csr_gram(values: Floats, columns: Array, indptr: Indices, weights: Floats, out: Floats) -> None:
    """Sum the weighted outer products of the rows. Column indices are sorted, so one triangle suffices."""
    for i in range(len(weights)):
        start = np.uint64(indptr[i])
        for k in range(start, np.uint64(indptr[i + 1])):
            target, factor = out[columns[k]], weights[i] * values[k]
            for m in range(start, k + np.uint64(1)):
                target[columns[m]] += factor * values[m]
    for j in range(len(out)):
        for other in range(j):
            out[other, j] = out[j, other]


@vector_kernel
def add_csr_row_squares(values: Floats, columns: Array, indptr: Indices, weights: Floats, out: Floats) -> None:
    for i in range(len(out)):
        total = 0.0
        for k in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            total += weights[columns[k]] * values[k] * values[k]
        out[i] += total
