"""The Cholesky factor of the clusters' Hessian, updated as clusters merge and split.

Each block has a label, which is the index of one block of its cluster, or -1 if it is fixed at zero.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.linalg.cholesky import append_cholesky_rows, remove_cholesky_row, solve_cholesky, subtract_scaled


class ClusterFactor(NamedTuple):
    """The Cholesky factor of the clusters' Hessian, for the pattern that ``labels`` records."""

    block_hessian: Floats
    gram: Floats  # Indexed by label. Only the rows that are being appended are valid.
    lower: Floats
    row_labels: Indices  # The last entry is the number of rows.
    labels: Indices
    is_marked: Indices
    scratch: Floats


def allocate_factor(block_hessian: Floats) -> ClusterFactor:
    """The factor of the pattern with no cluster."""
    size = len(block_hessian)
    row_labels, labels, is_marked = np.zeros(size + 1, np.intp), np.full(size, -1), np.zeros(size, np.intp)
    gram, lower = np.empty((2, size, size))
    return ClusterFactor(block_hessian, gram, lower, row_labels, labels, is_marked, np.zeros((5, size)))


@kernel
def compute_newton_direction(
    factor: ClusterFactor, labels: Indices, signs: Floats, residual: Floats, direction: Floats
) -> float:
    """Update ``factor`` to ``labels`` and solve for ``residual``, by label. Return ``residual @ direction``."""
    _, _, lower, row_labels, old_labels, _, scratch = factor
    rhs, solution, change_count, product = scratch[3], scratch[4], 0, 0.0
    for b in range(len(labels)):
        change_count += labels[b] != old_labels[b]
    if change_count:
        _append_marked_rows(factor, labels, signs, _remove_changed_rows(factor, labels))
    count = row_labels[len(labels)]
    for i in range(count):
        rhs[i] = residual[row_labels[i]]
    solve_cholesky(lower, rhs[:count], solution)
    for i in range(count):
        direction[row_labels[i]], product = solution[i], product + solution[i] * rhs[i]
    return product


@kernel
def merge_factor_rows(factor: ClusterFactor, source: int, target: int) -> None:
    """Merge cluster ``source`` into ``target``. The sum of their rows replaces the later one."""
    _, _, lower, row_labels, labels, _, scratch = factor
    first, last, count = -1, 0, row_labels[len(labels)]
    for i in range(count):
        if row_labels[i] == source or row_labels[i] == target:
            first, last = i if first < 0 else first, i
    subtract_scaled(lower[last], -1.0, lower[first], first + 1)
    row_labels[last], row_labels[len(labels)] = target, count - 1
    remove_cholesky_row(lower, count, first, row_labels, scratch[3], scratch)
    for b in range(len(labels)):
        labels[b] = target if labels[b] == source else labels[b]


@kernel
def _append_marked_rows(factor: ClusterFactor, labels: Indices, signs: Floats, first: int) -> None:
    hessian, gram, lower, row_labels, _, is_marked, scratch = factor
    size, shifts, count = len(labels), scratch[2], first
    for b in range(size):
        if is_marked[b] and labels[b] == b:
            row_labels[count], shifts[b], count = b, 0.0, count + 1
            for other in range(size):
                gram[b, other] = 0.0
    for b in range(size):
        if labels[b] >= 0 and is_marked[labels[b]]:
            subtract_scaled(gram[labels[b]], -signs[b], hessian[b], size)
    tied_blocks, tied_count = is_marked, 0  # The blocks that are added to the block of their label.
    for b in range(size):
        tied_blocks[tied_count] = b
        tied_count += 0 <= labels[b] != b
    for i in range(first, count):
        row = gram[row_labels[i]]
        for b in range(size):
            row[b] *= signs[b]
        for k in range(tied_count):
            row[labels[tied_blocks[k]]] += row[tied_blocks[k]]
    append_cholesky_rows(lower, first, count, row_labels, gram, shifts)
    row_labels[size] = count


@kernel
def _remove_changed_rows(factor: ClusterFactor, labels: Indices) -> int:
    """Return the number of remaining rows, and mark the labels that have none."""
    _, _, lower, row_labels, old_labels, is_marked, scratch = factor
    size, count = len(labels), row_labels[len(labels)]
    for b in range(size):
        is_marked[b] = 0
    for b in range(size):
        if labels[b] != old_labels[b]:
            is_marked[labels[b] if labels[b] >= 0 else b] = is_marked[old_labels[b] if old_labels[b] >= 0 else b] = 1
            old_labels[b] = labels[b]
    first, removal_cost = count, 0.0
    for i in range(count - 1, -1, -1):
        if is_marked[row_labels[i]]:
            first, removal_cost = i, removal_cost + (count - i) * (4.0 * count - 3.0 * i)
    if 12 * removal_cost > 1.0 * count * count * count - 1.0 * first * first * first:  # Refactorizing is cheaper.
        for i in range(first, count):
            is_marked[row_labels[i]] = 1
        return first
    for i in range(count - 1, first - 1, -1):
        if is_marked[row_labels[i]]:
            remove_cholesky_row(lower, count, i, row_labels, scratch[3], scratch)
            count -= 1
    return count
