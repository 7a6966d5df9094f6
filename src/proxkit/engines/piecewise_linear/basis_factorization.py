"""Factorization of a sparse simplex basis in bordered triangular form, and solves that skip zeros.

Row singletons are eliminated without fill. When none is left, the densest column moves to the border, as does a column
whose pivot would amplify rounding errors. Only the Schur complement of the border is dense. For one or two one-hot
factors, the border consists of the intercept and the numeric columns.

Hellerman and Rarick (1971), Reinversion with the preassigned pivot procedure.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.piecewise_linear.sparse_vectors import (
    BLOCK_BITS,
    BLOCK_SIZE,
    Accumulator,
    CompressedLines,
    add_entry,
    add_line,
    pack_vector,
    to_index,
)

_MAX_GROWTH = 1e4  # Of a pseudorandom solution of the triangular part, for columns of about unit norm.


class BorderedSystem(NamedTuple):
    """The basis or its transpose. Equations and unknowns have positions: first the triangular part, then the border."""

    lines: CompressedLines  # The coefficients of each unknown, indexed by the position of the equation.
    triangular_lines: CompressedLines  # The same without the border equations.
    equation_positions: Indices
    unknowns: Indices  # At each position.
    inverse_pivots: Floats  # Of the triangular part.
    schur_inverse: Floats  # Of the basis itself, also if `is_transposed`.
    is_transposed: bool


class SolveWorkspace(NamedTuple):
    rhs: Accumulator  # By position. It is zero between solves.
    packed: CompressedLines


class BasisFactorization:
    """Factorizes the square matrix ``rows[basis]``. Raises LinAlgError if it is singular."""

    def __init__(self, rows: CompressedLines, basis: Indices) -> None:
        size, columns = len(basis), rows.transpose(basis, len(basis))
        self.workspace = SolveWorkspace(Accumulator.allocate(size), CompressedLines.allocate(1, size))
        row_order, column_order, inverse_pivots = _compute_bordered_order(columns)
        count, border_size = len(inverse_pivots), size - len(inverse_pivots)
        schur = np.empty((border_size, border_size))
        system = BorderedSystem(
            rows.transpose(basis[row_order], size), rows.transpose(basis[row_order[:count]], size),
            _invert_permutation(row_order), column_order, inverse_pivots, schur, False,
        )  # fmt: skip
        _compute_schur_complement(system, self.workspace.rhs, Accumulator.allocate(size))
        self.forward = system._replace(schur_inverse=np.linalg.inv(schur))
        if not np.isfinite(self.forward.schur_inverse).all():
            raise np.linalg.LinAlgError("the basis is singular")
        reversal = np.concatenate([np.arange(count)[::-1], np.arange(count, size)])
        row_order, column_order = row_order[reversal], column_order[reversal]
        self.transposed = BorderedSystem(
            columns.transpose(column_order, size), columns.transpose(column_order[:count], size),
            _invert_permutation(column_order), row_order, inverse_pivots[::-1].copy(), self.forward.schur_inverse, True,
        )  # fmt: skip
        # The modeled time of this factorization, in nanoseconds.
        self.cost = 2e5 + 50 * size + 15 * len(columns.values) + (0.05 * border_size + 40) * border_size**2

    def solve_system(self, rhs: Floats, is_transposed: bool = False) -> Floats:
        """Solve with one step of iterative refinement."""
        system, solution, size = self.transposed if is_transposed else self.forward, np.zeros(len(rhs)), len(rhs)
        for step in range(2):
            x = Accumulator.allocate(size)
            x.values[:size] = rhs - system.lines.combine(solution, size)[system.equation_positions] if step else rhs
            x.flags.fill(1)
            solve_in_place(system, x, self.workspace, 0.0)
            solution += x.values[:size]
        return solution


def _invert_permutation(order: Indices) -> Indices:
    positions = np.empty(len(order), np.intp)
    positions[order] = np.arange(len(order))
    return positions


def _compute_bordered_order(columns: CompressedLines) -> tuple[Indices, Indices, Floats]:
    """Return the row and the column at each position, and the inverse pivots of the triangular part."""
    lengths, rows = np.diff(columns.indptr), columns.indices[:-1].astype(np.intp)
    counts = np.bincount(rows, minlength=(size := len(lengths)))
    index_sums = np.bincount(rows, np.repeat(np.arange(float(size)), lengths), size).astype(np.intp)
    singletons = np.flatnonzero(counts == 1)
    densest_first = np.sort(-lengths << 32 | np.arange(size)) & 0xFFFFFFFF  # Faster than a stable argsort.
    queue, order, pivot_rows = np.empty(size, np.intp), np.empty(size, np.intp), np.full(size, size)
    queue[: len(singletons)], pivots, probe = singletons, np.zeros(size), np.random.default_rng(0).uniform(-1, 1, size)
    _eliminate_singletons(
        columns, counts, index_sums, queue, len(singletons), densest_first, probe, order, pivot_rows, pivots
    )
    triangular, is_border_row = order[pivot_rows[order] >= 0], np.ones(size, bool)
    is_border_row[pivot_rows[triangular]] = False
    row_order = np.concatenate([pivot_rows[triangular], np.flatnonzero(is_border_row)])
    return row_order, np.concatenate([triangular, np.flatnonzero(pivot_rows < 0)]), 1 / pivots[triangular]


@kernel
def _eliminate_singletons(
    columns: CompressedLines, counts: Indices, index_sums: Indices, queue: Indices, queue_end: int,
    densest_first: Indices, probe: Floats, order: Indices, pivot_rows: Indices, pivots: Floats,
) -> None:  # fmt: skip
    """Write the elimination ``order`` of the columns, and their ``pivot_rows``, which are -1 in the border.

    ``counts`` and ``index_sums`` describe the remaining columns of each row, so the sum identifies a singleton.
    ``probe`` is a right-hand side, whose solution measures the growth of errors.
    """
    (indptr, indices, values), queue_start, next_densest = columns, 0, 0
    for step in range(len(order)):
        while queue_start < queue_end and counts[queue[queue_start]] != 1:
            queue_start += 1
        row, solution = -1, 1.0
        if queue_start < queue_end:
            j = index_sums[queue[queue_start]]
            for k in range(indptr[j], indptr[j + 1]):
                if indices[k] == queue[queue_start] and abs(probe[indices[k]]) < _MAX_GROWTH * abs(values[k]):
                    row, pivots[j], solution = queue[queue_start], values[k], probe[indices[k]] / values[k]
        else:
            while pivot_rows[densest_first[next_densest]] < len(order):
                next_densest += 1
            j = densest_first[next_densest]
        order[step], pivot_rows[j] = j, row
        for k in range(indptr[j], indptr[j + 1]):
            i = indices[k]
            counts[i] -= 1
            index_sums[i] -= j
            probe[i] -= solution * values[k]
            if counts[i] == 1:
                queue[queue_end] = i
                queue_end += 1


@vector_kernel
def _substitute_forward(
    system: BorderedSystem, lines: CompressedLines, rhs: Accumulator, x: Accumulator, drop_tolerance: float
) -> None:
    """Add the solution of the triangular part to ``x``. Only the border equations keep a residual in ``rhs``."""
    (indptr, indices, entries), (values, flags), count = lines, rhs, len(system.inverse_pivots)
    for block in range((count + BLOCK_SIZE - 1) >> BLOCK_BITS):
        if not flags[block]:
            continue
        for position in range(np.uint64(block * BLOCK_SIZE), np.uint64(min((block + 1) * BLOCK_SIZE, count))):
            if abs(values[position]) > drop_tolerance:
                j, value = system.unknowns[position], values[position] * system.inverse_pivots[position]
                add_entry(x, j, value)
                for k in range(np.uint64(indptr[j]), np.uint64(indptr[j + 1])):  # Too short to repay `add_line`.
                    values[indices[k]] -= value * entries[k]
                    flags[indices[k] >> BLOCK_BITS] = 1
            values[position] = 0.0
        flags[block] = 0


@vector_kernel
def _compute_schur_complement(system: BorderedSystem, rhs: Accumulator, scratch: Accumulator) -> None:
    """Write the Schur complement itself to ``system.schur_inverse``."""
    count, schur = len(system.inverse_pivots), system.schur_inverse
    for j in range(len(schur)):
        add_line(system.lines, system.unknowns[count + j], 1.0, rhs)
        _substitute_forward(system, system.lines, rhs, scratch, 0.0)
        for i in range(len(schur)):
            schur[i, j], rhs.values[count + i] = rhs.values[count + i], 0.0


@vector_kernel
def solve_in_place(system: BorderedSystem, x: Accumulator, workspace: SolveWorkspace, drop_tolerance: float) -> None:
    """Overwrite ``x`` with the solution. Intermediate values up to ``drop_tolerance`` count as zero."""
    (rhs, packed), inverse, count = workspace, system.schur_inverse, len(system.inverse_pivots)
    for k in range(pack_vector(x, drop_tolerance, packed, to_index(0))):
        add_entry(rhs, system.equation_positions[packed.indices[k]], packed.values[k])
    _substitute_forward(system, system.lines, rhs, x, drop_tolerance)
    residual, solution, max_residual = rhs.values[count:], packed.values, 0.0
    for i in range(len(inverse)):
        solution[i], max_residual = 0.0, max(max_residual, abs(residual[i]))
    if max_residual > drop_tolerance:
        for i in range(len(inverse)):
            total, factor = 0.0, residual[i]
            if not system.is_transposed:
                for j in range(len(inverse)):
                    total += inverse[i, j] * residual[j]
                solution[i] = total
            elif abs(factor) > drop_tolerance:
                for j in range(len(inverse)):
                    solution[j] += inverse[i, j] * factor
        for i in range(len(inverse)):
            if abs(solution[i]) > drop_tolerance:
                add_entry(x, system.unknowns[count + i], solution[i])
                add_line(system.triangular_lines, system.unknowns[count + i], -solution[i], rhs)
        _substitute_forward(system, system.triangular_lines, rhs, x, drop_tolerance)
    for i in range(len(inverse)):
        residual[i] = 0.0
