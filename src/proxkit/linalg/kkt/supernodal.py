"""Left-looking supernodal LDL' factorization of a quasi-definite matrix, without pivoting.

The pattern is analyzed once. The libraries that install without a compiler spend several times longer than these
kernels on a refactorization of a very sparse matrix. Unsigned indices skip Numba's wraparound check.

Ng and Peyton (1993), "Block sparse Cholesky algorithms on advanced uniprocessor computers".
Vanderbei (1995), "Symmetric quasidefinite matrices".
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats, Indices
from proxkit.linalg.kkt.ordering import link_entries
from proxkit.linalg.kkt.panel_update import TILE_HEIGHT, TILE_WIDTH, Panel, subtract_update
from proxkit.linalg.kkt.rows import compute_offsets, compute_row_indices

_MAX_WIDTH = 64  # Keeps a panel in the cache.
_MAX_ZERO_FRACTION = 0.3  # Of each column of a relaxed supernode.
_PIVOT_ROUNDING = 1e-15  # The tolerances on a pivot are relative to the sum of the absolute values of its terms.
_PIVOT_REPLACEMENT = 1e-14
_MAX_PIVOT_ERROR = 1e-4


class Supernodes(NamedTuple):
    """Supernode ``s`` is a dense column-major panel. Its rows start with its own columns."""

    column_offsets: Indices
    row_offsets: Indices
    value_offsets: Indices
    rows: np.ndarray  # uint32
    column_supernodes: Indices


def analyze_pattern(rows: Indices, columns: Indices, size: int) -> tuple[Supernodes, Indices]:
    """Return the pattern of ``L`` and the index in its values of each entry. Entries have ``rows > columns``."""
    first_entries, next_entries = np.full(size, -1), np.empty(len(rows), np.intp)
    parents, counts, marks = np.full(size, -1), np.ones(size, np.intp), np.full(size, -1)
    link_entries(rows, first_entries, next_entries)
    _compute_elimination_tree(columns, first_entries, next_entries, parents, counts, marks)
    is_first = np.ones(size + 1, bool)
    _merge_columns(parents, counts, is_first)
    column_offsets = np.flatnonzero(is_first)
    widths, last_columns = np.diff(column_offsets), column_offsets[1:] - 1
    heights = widths - 1 + counts[last_columns]
    row_offsets, value_offsets = compute_offsets(heights), compute_offsets(widths * heights)
    supernode_rows, positions = np.empty(row_offsets[-1], np.uint32), np.empty(len(rows), np.intp)
    L = Supernodes(column_offsets, row_offsets, value_offsets, supernode_rows, compute_row_indices(column_offsets))
    marks.fill(-1)
    _fill_rows(L, columns, first_entries, next_entries, parents[last_columns], marks, row_offsets.copy(), positions)
    return L, positions


def allocate_values(L: Supernodes) -> Floats:
    """Allocate the values of ``L``, with padding for a tile that extends past the last panel."""
    return np.empty(L.value_offsets[-1] + TILE_HEIGHT)


def factorize_supernodes(L: Supernodes, values: Floats, pivots: Floats, signed_magnitudes: Floats) -> None:
    """Overwrite ``values``, the strict lower triangle, with ``L``, and ``pivots``, the diagonal, with ``D``.

    ``signed_magnitudes`` has the expected sign of each pivot, and the sum of the absolute values of the terms of its
    diagonal entry. A pivot that has cancelled to rounding error, as for a redundant equation, is replaced.
    """
    links, tile = np.full((5, len(pivots)), -1), np.empty(TILE_HEIGHT * TILE_WIDTH)
    if not _factorize_left_looking(L, values, pivots, signed_magnitudes, np.abs(signed_magnitudes), links, tile):
        raise np.linalg.LinAlgError("the sparse KKT matrix has a pivot that is not finite or has the wrong sign")


@kernel
def _compute_elimination_tree(
    columns: Indices, first_entries: Indices, next_entries: Indices, parents: Indices, counts: Indices, marks: Indices
) -> None:
    """Also count the entries of each column of ``L``, by traversing the row subtrees."""
    for i, entry in enumerate(first_entries):
        marks[i] = i
        while entry >= 0:
            j, entry = np.uint64(columns[entry]), next_entries[entry]
            while marks[j] != i:
                if parents[j] < 0:
                    parents[j] = i
                counts[j] += 1
                marks[j] = i
                j = np.uint64(parents[j])


@kernel
def _merge_columns(parents: Indices, counts: Indices, is_first: np.ndarray) -> None:
    """Extend each supernode backwards over the columns whose pattern lies within that of its last column."""
    last = len(counts) - 1
    for j in range(len(counts) - 2, -1, -1):
        parent = parents[j]
        # A sibling qualifies if the last column has every row that a child of their parent can have.
        is_nested = parent >= 0 and (parent <= last or (parent == parents[last] and counts[last] > counts[parent]))
        if is_nested and last - j < _MAX_WIDTH and counts[j] >= (1 - _MAX_ZERO_FRACTION) * (counts[last] + last - j):
            is_first[j + 1] = False
        else:
            last = j


@kernel
def _fill_rows(
    L: Supernodes,
    columns: Indices,
    first_entries: Indices,
    next_entries: Indices,
    parent_columns: Indices,
    marks: Indices,
    cursors: Indices,
    positions: Indices,
) -> None:
    """Append each row ``i`` to the supernodes in its row subtree, so that the rows of a supernode are sorted."""
    for i, entry in enumerate(first_entries):
        s = L.column_supernodes[i]
        L.rows[cursors[s]], marks[s] = i, i
        cursors[s] += 1
        while entry >= 0:
            s = t = L.column_supernodes[columns[entry]]
            while marks[t] != i:
                L.rows[cursors[t]], marks[t] = i, i
                cursors[t] += 1
                t = L.column_supernodes[parent_columns[t]]
            column_start = (columns[entry] - L.column_offsets[s]) * (L.row_offsets[s + 1] - L.row_offsets[s])
            positions[entry] = L.value_offsets[s] + column_start + cursors[s] - 1 - L.row_offsets[s]
            entry = next_entries[entry]


@vector_kernel
def _factorize_left_looking(
    L: Supernodes, values: Floats, pivots: Floats, signs: Floats, magnitudes: Floats, links: Indices, tile: Floats
) -> bool:
    """Each finished supernode waits in the linked list of the next supernode that it updates."""
    column_offsets, row_offsets, value_offsets, rows, column_supernodes = L
    first_sources, next_sources, cursors, local_rows, target_rows = links[0], links[1], links[2], links[3], links[4]
    for s in range(len(column_offsets) - 1):
        first, stop, height = column_offsets[s], column_offsets[s + 1], row_offsets[s + 1] - row_offsets[s]
        for i in range(height):
            local_rows[rows[np.uint64(row_offsets[s] + i)]] = i
        t = first_sources[s]
        while t >= 0:
            p, end, column_count = cursors[t], row_offsets[t + 1], 0
            for i in range(end - p):
                target_rows[i] = local_rows[rows[np.uint64(p + i)]]
                column_count += target_rows[i] < stop - first
            source = Panel(value_offsets[t] + p - row_offsets[t], end - row_offsets[t], end - p, column_count)
            source_pivots = pivots[column_offsets[t] : column_offsets[t + 1]]
            subtract_update(values, source, source_pivots, value_offsets[s], height, target_rows, tile)
            following, p = next_sources[t], p + column_count
            if p < end:
                parent = column_supernodes[rows[p]]
                cursors[t], next_sources[t], first_sources[parent] = p, first_sources[parent], t
            t = following
        for k in range(0, stop - first, TILE_WIDTH):
            count = min(TILE_WIDTH, stop - first - k)
            if k:
                for i in range(height - k):
                    target_rows[i] = k + i
                source = Panel(value_offsets[s] + k, height, height - k, count)
                subtract_update(values, source, pivots[first : first + k], value_offsets[s], height, target_rows, tile)
            if not _factorize_columns(L, s, k, count, values, pivots, signs, magnitudes):
                return False
        if height > stop - first:
            cursors[s] = row_offsets[s] + stop - first
            parent = column_supernodes[rows[cursors[s]]]
            next_sources[s], first_sources[parent] = first_sources[parent], s
    return True


@vector_kernel
def _factorize_columns(
    L: Supernodes, s: int, start: int, count: int, values: Floats, pivots: Floats, signs: Floats, magnitudes: Floats
) -> bool:
    """Finish ``count <= 4`` columns of supernode ``s``, which have the updates of all columns before ``start``."""
    row_start, height = L.row_offsets[s], L.row_offsets[s + 1] - L.row_offsets[s]
    for index in range(count):
        k = start + index
        j, diagonal = L.column_offsets[s] + k, L.value_offsets[s] + k * height + k
        a, b, c = diagonal - min(index, 1) * height, diagonal - min(index, 2) * height, diagonal - index * height
        fa = values[a] * pivots[j - 1] if index > 0 else 0.0
        fb = values[b] * pivots[j - 2] if index > 1 else 0.0
        fc = values[c] * pivots[j - 3] if index > 2 else 0.0
        sign = 1.0 if signs[j] > 0 else -1.0
        pivot = sign * (pivots[j] + values[diagonal] - fa * values[a] - fb * values[b] - fc * values[c])
        if not pivot > _PIVOT_ROUNDING * magnitudes[j]:
            if not pivot > -_MAX_PIVOT_ERROR * magnitudes[j] or magnitudes[j] == np.inf:
                return False
            pivot = max(abs(pivot), _PIVOT_REPLACEMENT * magnitudes[j])
        pivots[j], reciprocal = sign * pivot, sign / pivot
        for i in range(1, height - k):
            update = fa * values[np.uint64(a + i)] + fb * values[np.uint64(b + i)] + fc * values[np.uint64(c + i)]
            value = values[np.uint64(diagonal + i)] = (values[np.uint64(diagonal + i)] - update) * reciprocal
            magnitudes[L.rows[np.uint64(row_start + k + i)]] += value * value * pivot
    return True


def solve_supernodes(L: Supernodes, values: Floats, pivots: Floats, x: Floats) -> None:
    """Overwrite ``x`` with the solution of ``L D L' x = x``. Four columns share each gather and each scatter."""
    _substitute_forward(L.column_offsets, L.row_offsets, L.value_offsets, L.rows, values, x)
    x /= pivots
    _substitute_backward(L.column_offsets, L.row_offsets, L.value_offsets, L.rows, values, x)


@kernel
def _substitute_forward(
    column_offsets: Indices, row_offsets: Indices, value_offsets: Indices, rows: np.ndarray, values: Floats, x: Floats
) -> None:
    for s in range(len(column_offsets) - 1):
        first, row_start, height = column_offsets[s], row_offsets[s], row_offsets[s + 1] - row_offsets[s]
        width = column_offsets[s + 1] - first
        for k in range(0, width - 3, 4):
            j, a = first + k, value_offsets[s] + k * height + k
            b, c, d, xa = a + height, a + 2 * height, a + 3 * height, x[j]
            xb = x[j + 1] = x[j + 1] - values[a + 1] * xa
            xc = x[j + 2] = x[j + 2] - values[a + 2] * xa - values[b + 2] * xb
            xd = x[j + 3] = x[j + 3] - values[a + 3] * xa - values[b + 3] * xb - values[c + 3] * xc
            for i in range(4, height - k):
                total = xa * values[np.uint64(a + i)] + xb * values[np.uint64(b + i)] + xc * values[np.uint64(c + i)]
                x[rows[np.uint64(row_start + k + i)]] -= total + xd * values[np.uint64(d + i)]
        for k in range(width & ~3, width):
            start, value = value_offsets[s] + k * height, x[np.uint64(first + k)]
            for i in range(k + 1, height):
                x[rows[np.uint64(row_start + i)]] -= values[np.uint64(start + i)] * value


@kernel
def _substitute_backward(
    column_offsets: Indices, row_offsets: Indices, value_offsets: Indices, rows: np.ndarray, values: Floats, x: Floats
) -> None:
    for s in range(len(column_offsets) - 2, -1, -1):
        first, row_start, height = column_offsets[s], row_offsets[s], row_offsets[s + 1] - row_offsets[s]
        width = column_offsets[s + 1] - first
        for k in range(width - 1, (width & ~3) - 1, -1):
            start, value = value_offsets[s] + k * height, x[np.uint64(first + k)]
            for i in range(height - 1, k, -1):  # The most recent unknown last, to shorten the latency.
                value -= values[np.uint64(start + i)] * x[rows[np.uint64(row_start + i)]]
            x[np.uint64(first + k)] = value
        for k in range((width & ~3) - 4, -1, -4):
            j, a = first + k, value_offsets[s] + k * height + k
            b, c, d, xa, xb, xc, xd = a + height, a + 2 * height, a + 3 * height, x[j], x[j + 1], x[j + 2], x[j + 3]
            for i in range(height - k - 1, 3, -1):
                value = x[rows[np.uint64(row_start + k + i)]]
                xa, xb = xa - values[np.uint64(a + i)] * value, xb - values[np.uint64(b + i)] * value
                xc, xd = xc - values[np.uint64(c + i)] * value, xd - values[np.uint64(d + i)] * value
            xc -= values[c + 3] * xd
            xb -= values[b + 3] * xd + values[b + 2] * xc
            xa -= values[a + 3] * xd + values[a + 2] * xc + values[a + 1] * xb
            x[j], x[j + 1], x[j + 2], x[j + 3] = xa, xb, xc, xd
