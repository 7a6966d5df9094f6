"""The pivots of the simplex method on ``sum_i max(low_i r_i, high_i r_i)``, where ``r = target - A x``.

A basis is a square set of terms whose residuals are zero; a slot is a position in it. Every other term has its dual at
the slope of its current piece, and ``A' dual = 0`` determines the duals of the basis. A pivot releases a term whose
dual is out of bounds, and minimizes the objective exactly along that edge, across any number of breakpoints.

Barrodale and Roberts (1973), An improved algorithm for discrete l1 linear approximation.
Forrest and Goldfarb (1992), Steepest-edge simplex algorithms for linear programming.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.piecewise_linear.basis_factorization import BorderedSystem, SolveWorkspace, solve_in_place
from proxkit.engines.piecewise_linear.sparse_vectors import (
    Accumulator,
    CompressedLines,
    add_entry,
    add_line,
    pack_vector,
    to_index,
)

# Rows of the table of terms. The signed range is the dual minus the opposite slope, and zero in the basis.
LOW, HIGH, RESIDUAL, SIGNED_RANGE = range(4)
# Further rows of the table of slots. The weight is the squared norm of the edge direction.
DUAL, WEIGHT = 2, 3

_DROP_RTOL = 1e-14
_PIVOT_RTOL = 1e-11  # Relative to the norm of the direction.
_DUAL_RTOL = 1e-10
_MIN_WEIGHT = 0.1
_PRICING_WINDOW = 512


class EtaFile(NamedTuple):
    """The product form of the inverse. Each line expresses an entering row in the basis of its pivot."""

    lines: CompressedLines
    slots: Indices
    pivots: Floats


class VisibleTerms(NamedTuple):
    """The terms that a batch of pivots tracks. They include the basis."""

    table: Floats
    row_indices: Indices  # Of each visible term in `rows`.
    rows: CompressedLines  # Of all terms.
    columns: CompressedLines  # Of the visible terms.
    basis: Indices  # The visible term in each slot.


class PivotLimits(NamedTuple):
    max_count: int
    max_eta_work: float  # The sum over the pivots of the size of the eta file.
    dual_tolerance: float  # An edge counts as flat up to this slope per unit length.


class PivotWorkspace(NamedTuple):
    etas: EtaFile
    x: Accumulator  # An entry per slot or column, as has `edge_products`.
    edge_products: Accumulator
    z: Accumulator  # An entry per term, as have the others.
    packed: CompressedLines
    heap_steps: Floats
    heap_entries: Indices

    @staticmethod
    def allocate(size: int, term_count: int, limits: PivotLimits) -> PivotWorkspace:
        """An eta has at most ``size`` entries, so ``max_eta_work`` bounds their total."""
        count, eta_capacity = limits.max_count, int((2 * size * limits.max_eta_work) ** 0.5) + 2 * size
        etas = EtaFile(CompressedLines.allocate(count, eta_capacity), np.empty(count, np.intp), np.empty(count))
        x, edge_products, z = map(Accumulator.allocate, (size, size, term_count))
        heap = np.empty(term_count), np.empty(term_count, np.intp)
        return PivotWorkspace(etas, x, edge_products, z, CompressedLines.allocate(1, term_count), *heap)


@vector_kernel
def run_pivots(
    terms: VisibleTerms, slots: Floats, forward: BorderedSystem, transposed: BorderedSystem, scratch: SolveWorkspace,
    workspace: PivotWorkspace, limits: PivotLimits,
) -> tuple[int, int, bool]:  # fmt: skip
    """Pivot until the basis should be factorized again, or an edge passes every visible breakpoint.

    Returns the number of pivots, the number of those with a dense edge, and whether the duals are feasible.
    """
    (etas, x, edge_products, z, packed, heap_steps, heap_entries), size = workspace, len(terms.basis)
    zero = to_index(0)
    count, dense_count, slot, start, window, eta_work = zero, 0, zero, zero, _PRICING_WINDOW, 0
    while count < limits.max_count and eta_work < limits.max_eta_work:
        slot = _select_leaving_slot(slots, limits.dual_tolerance, start, window)
        if slot < 0:
            break
        sign = 1.0 if slots[DUAL, slot] > slots[HIGH, slot] else -1.0
        bound = slots[HIGH if sign > 0 else LOW, slot]
        slope, weight = abs(slots[DUAL, slot] - bound), 0.0
        add_entry(x, slot, 1.0)
        _apply_etas(etas, count, x)
        solve_in_place(forward, x, scratch, _DROP_RTOL)
        for k in range(pack_vector(x, _DROP_RTOL, packed, zero)):
            weight += packed.values[k] * packed.values[k]
            add_entry(edge_products, to_index(packed.indices[k]), packed.values[k])
            add_line(terms.columns, to_index(packed.indices[k]), sign * packed.values[k], z)
        rate_count = pack_vector(z, _PIVOT_RTOL * np.sqrt(weight), packed, zero)
        heap_size, is_bounded = _search_breakpoints(packed, terms.table, slope, heap_steps, heap_entries)
        if not is_bounded and len(heap_steps) < len(terms.rows.indptr) - 1:
            break
        if not heap_size:  # The objective is bounded below, so the violation is a rounding error.
            slots[DUAL, slot] = bound
            pack_vector(edge_products, np.inf, packed, zero)
            continue
        entering, rate = to_index(packed.indices[heap_entries[0]]), sign * packed.values[heap_entries[0]]
        _move_along_edge(terms, packed, max(heap_steps[0], 0.0), heap_entries, heap_size, x)
        if heap_size > 1:
            _solve_transposed(transposed, scratch, etas, count, x, _DROP_RTOL * slope)
            for k in range(pack_vector(x, 0.0, packed, zero)):
                slots[DUAL, packed.indices[k]] += packed.values[k]
        _solve_transposed(transposed, scratch, etas, count, edge_products, _DROP_RTOL * weight)
        add_line(terms.rows, terms.row_indices[entering], 1.0, x)
        _solve_transposed(transposed, scratch, etas, count, x, _DROP_RTOL)
        if count and not abs(x.values[slot] - rate) <= 1e-6 * abs(rate):  # The updates have lost too many digits.
            break
        etas.slots[count], etas.pivots[count] = slot, rate
        eta_work += _append_eta(x, size, etas.lines, count)
        _update_slots(etas.lines, count, edge_products.values, slots, slot, bound, rate, weight)
        pack_vector(edge_products, np.inf, packed, zero)
        _exchange_terms(terms.table, slots, terms.basis, slot, entering, sign)
        start, window = (start + window) % size, _PRICING_WINDOW + 4 * rate_count
        count, dense_count = count + 1, dense_count + (4 * rate_count > len(heap_steps) - size)
    return count, dense_count, slot < 0


@kernel
def _select_leaving_slot(slots: Floats, tolerance: float, start: int, window: int) -> int:
    """Return the steepest edge among the ``window`` slots from ``start``, or more if they have none; -1 if optimal."""
    size, best_score, best_slot = slots.shape[1], tolerance * tolerance, -1
    for offset in range(size):
        if offset >= window and best_slot >= 0:
            break
        slot = np.uint64(start + offset - (size if start + offset >= size else 0))
        dual = slots[DUAL, slot]
        violation = max(dual - slots[HIGH, slot], slots[LOW, slot] - dual)
        if violation * abs(violation) > best_score * slots[WEIGHT, slot] and violation > _DUAL_RTOL * abs(dual):
            best_score, best_slot = violation * violation / slots[WEIGHT, slot], to_index(slot)
    return best_slot


@kernel
def _search_breakpoints(
    rates: CompressedLines, terms: Floats, slope: float, steps: Floats, entries: Indices
) -> tuple[int, bool]:
    """Find the nearest breakpoints that together cancel ``slope``, where each residual changes at its rate.

    They are left in a max-heap of ``steps``, with their ``entries`` in ``rates``. Returns the size of the heap,
    and whether they suffice.
    """
    (indptr, indices, values), size, total, max_step = rates, 0, 0.0, np.inf
    slope *= 1 - _DUAL_RTOL  # After an exact tie, the objective is flat.
    for k in range(indptr[1]):
        increase = -terms[SIGNED_RANGE, indices[k]] * values[k]
        step = -terms[RESIDUAL, indices[k]] / values[k]
        if not (step if increase > 0 else np.inf) < max_step:
            continue
        node, size, total = size, size + 1, total + min(increase, slope)
        while node and steps[(node - 1) >> 1] < step:
            steps[node], entries[node], node = steps[(node - 1) >> 1], entries[(node - 1) >> 1], (node - 1) >> 1
        steps[node], entries[node] = step, k
        while total >= slope:
            max_step = steps[0]
            rest = total - min(-terms[SIGNED_RANGE, indices[entries[0]]] * values[entries[0]], slope)
            if rest < slope * (1 - 1e-15) or size == 1:
                break
            node, child, size, total = 0, 1, size - 1, max(rest, slope)
            while child < size:
                child += child + 1 < size and steps[child + 1] > steps[child]
                if steps[child] <= steps[size]:
                    break
                steps[node], entries[node], node, child = steps[child], entries[child], child, 2 * child + 1
            steps[node], entries[node] = steps[size], entries[size]
    return size, total >= slope


@vector_kernel
def _move_along_edge(
    terms: VisibleTerms, rates: CompressedLines, step: float, entries: Indices, size: int, change: Accumulator
) -> None:
    """Update the residuals, flip the terms that cross a breakpoint, and write the ``change`` of ``-A' dual``."""
    table = terms.table
    for k in range(rates.indptr[1]):
        table[RESIDUAL, rates.indices[k]] += step * rates.values[k]
    for k in range(1, size):
        term = rates.indices[entries[k]]
        add_line(terms.rows, terms.row_indices[term], table[SIGNED_RANGE, term], change)
        table[SIGNED_RANGE, term] = -table[SIGNED_RANGE, term]


@vector_kernel
def _append_eta(x: Accumulator, size: int, etas: CompressedLines, line: int) -> int:
    """Move ``x`` to a line of ``etas``; with its zeros if it is fairly dense, since contiguous lines are faster."""
    start, stop = etas.indptr[line], pack_vector(x, _DROP_RTOL, etas, line)
    if 6 * (stop - start) > size:
        k, stop = stop - 1, start + size
        for j in range(size - 1, -1, -1):
            is_nonzero = k >= start and etas.indices[k] == j
            etas.indices[start + j], etas.values[start + j] = j, etas.values[k] if is_nonzero else 0.0
            k -= is_nonzero
        etas.indptr[line + 1] = stop
    return stop


@vector_kernel
def _apply_etas(etas: EtaFile, count: int, x: Accumulator) -> None:
    """Transform a right-hand side for the current basis into one for the factorized basis."""
    (indptr, indices, eta_values), values = etas.lines, x.values
    for line in range(count - 1, -1, -1):
        slot = etas.slots[line]
        total, values[slot] = values[slot], 0.0
        start, stop = indptr[line], indptr[line + 1]
        if indices[stop - 1] == stop - start - 1:  # The line is contiguous.
            for j in range(stop - start):
                total -= eta_values[np.uint64(start + j)] * values[j]
        else:
            for k in range(start, stop):
                total -= eta_values[np.uint64(k)] * values[indices[np.uint64(k)]]
        if abs(total) > _DROP_RTOL:
            add_entry(x, slot, total / etas.pivots[line])


@vector_kernel
def _solve_transposed(
    system: BorderedSystem, workspace: SolveWorkspace, etas: EtaFile, count: int, x: Accumulator, drop_tolerance: float
) -> None:
    solve_in_place(system, x, workspace, drop_tolerance)
    for line in range(count):
        slot = etas.slots[line]
        if abs(x.values[slot]) > drop_tolerance:
            value = x.values[slot] / etas.pivots[line]
            add_line(etas.lines, line, -value, x)
            x.values[slot] = value


@vector_kernel
def _update_slots(
    etas: CompressedLines, line: int, edge_products: Floats, slots: Floats, slot: int, bound: float, pivot: float,
    weight: float,
) -> None:  # fmt: skip
    """Move the dual in ``slot`` to ``bound``, and update the weights. ``slot`` gets the entering dual's change."""
    excess = slots[DUAL, slot] - bound
    for k in range(etas.indptr[line], etas.indptr[line + 1]):
        i, ratio = etas.indices[k], etas.values[k] / pivot
        slots[DUAL, i] -= excess * ratio
        slots[WEIGHT, i] = max(slots[WEIGHT, i] + ratio * (ratio * weight - 2 * edge_products[i]), _MIN_WEIGHT)
    slots[DUAL, slot], slots[WEIGHT, slot] = excess / pivot, weight / (pivot * pivot)


@kernel
def _exchange_terms(terms: Floats, slots: Floats, basis: Indices, slot: int, entering: int, sign: float) -> None:
    terms[SIGNED_RANGE, basis[slot]] = sign * (slots[HIGH, slot] - slots[LOW, slot])
    slots[DUAL, slot] += terms[HIGH if terms[SIGNED_RANGE, entering] > 0 else LOW, entering]
    slots[LOW, slot], slots[HIGH, slot], basis[slot] = terms[LOW, entering], terms[HIGH, entering], entering
    terms[RESIDUAL, entering] = terms[SIGNED_RANGE, entering] = 0.0
