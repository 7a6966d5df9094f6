"""Compressed matrices, and accumulators whose operations take time proportional to the nonzeros.

Hall and McKinnon (2005), Hyper-sparsity in the revised simplex method and how to exploit it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats, Indices

BLOCK_BITS = 4
BLOCK_SIZE = 1 << BLOCK_BITS
to_index: Any = np.intp  # Passing a literal or an unsigned index to a kernel would compile it again.


class CompressedLines(NamedTuple):
    """The rows of a CSR matrix or the columns of a CSC matrix, with sorted indices."""

    indptr: Indices
    indices: Array  # uint32, which skips Numba's wraparound check.
    values: Floats

    @staticmethod
    def allocate(line_count: int, entry_count: int) -> CompressedLines:
        """`pack_vector` writes one entry past the last nonzero, so there is one spare entry."""
        size = entry_count + 1
        return CompressedLines(np.zeros(line_count + 1, np.intp), np.empty(size, np.uint32), np.empty(size))

    def transpose(self, selected: Indices, length: int) -> CompressedLines:
        """Transpose the ``selected`` lines, each of ``length`` entries. SciPy's overhead would dominate a path."""
        out = CompressedLines.allocate(length, int((self.indptr[selected + 1] - self.indptr[selected]).sum()))
        out.indices[-1], out.values[-1] = 0, 0.0
        _transpose_lines(self, selected, out)
        return out

    def combine(self, factors: Floats, length: int) -> Floats:
        """Compute the linear combination of the lines, each of ``length`` entries."""
        _add_lines(self, factors, total := Accumulator.allocate(length))
        return total.values[:length]


class Accumulator(NamedTuple):
    """A dense vector, with a flag for each block of entries that may hold a nonzero."""

    values: Floats
    flags: Array

    @staticmethod
    def allocate(length: int) -> Accumulator:
        block_count = (length >> BLOCK_BITS) + 1
        return Accumulator(np.zeros(block_count * BLOCK_SIZE), np.zeros(block_count, np.uint8))


@vector_kernel
def add_line(lines: CompressedLines, line: int, factor: float, x: Accumulator) -> None:
    """Add a multiple of a row or column to ``x``. A line that is contiguous up to its last entries is vectorized."""
    (indptr, indices, values), (out, flags) = lines, x
    start, stop = indptr[line], indptr[line + 1]
    run = stop - start - 4
    if run > 8 and indices[start + run - 1] - indices[start] == run - 1:
        first = to_index(indices[start])
        for k in range(run):
            out[np.uint64(first + k)] += factor * values[np.uint64(start + k)]
        for block in range(first >> BLOCK_BITS, ((first + run - 1) >> BLOCK_BITS) + 1):
            flags[np.uint64(block)] = 1
        start += run
    for k in range(start, stop):
        j = indices[np.uint64(k)]
        out[j] += factor * values[np.uint64(k)]
        flags[j >> BLOCK_BITS] = 1


@kernel
def add_entry(x: Accumulator, index: int, value: float) -> None:
    x.values[index] += value
    x.flags[index >> BLOCK_BITS] = 1


@kernel
def pack_vector(x: Accumulator, drop_tolerance: float, out: CompressedLines, line: int) -> int:
    """Move the entries of ``x`` above ``drop_tolerance`` to a line of ``out``, and zero ``x``. Returns its end."""
    (indptr, indices, packed), (values, flags) = out, x
    stop = indptr[line]
    for block in range(len(flags)):
        if flags[block]:
            flags[block] = 0
            for j in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE):
                value = values[np.uint64(j)]
                indices[np.uint64(stop)], packed[np.uint64(stop)], values[np.uint64(j)] = j, value, 0.0
                stop += abs(value) > drop_tolerance
    indptr[line + 1] = stop
    return stop


@vector_kernel
def _add_lines(lines: CompressedLines, factors: Floats, x: Accumulator) -> None:
    for line in range(len(factors)):
        if factors[line]:
            add_line(lines, line, factors[line], x)


@kernel
def _transpose_lines(lines: CompressedLines, selected: Indices, out: CompressedLines) -> None:
    """A counting sort, which fills each line of ``out`` from its end. ``out.indptr`` starts as zero."""
    (indptr, indices, values), (cursors, out_indices, out_values) = lines, out
    for line in selected:
        for k in range(indptr[line], indptr[line + 1]):
            cursors[indices[np.uint64(k)]] += 1
    for j in range(1, len(cursors)):
        cursors[j] += cursors[j - 1]
    for position in range(len(selected) - 1, -1, -1):
        for k in range(indptr[selected[position]], indptr[selected[position] + 1]):
            j = indices[np.uint64(k)]
            cursors[j] -= 1
            out_indices[np.uint64(cursors[j])], out_values[np.uint64(cursors[j])] = position, values[np.uint64(k)]
