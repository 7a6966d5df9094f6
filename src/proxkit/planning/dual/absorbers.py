"""Changes of a few blocks' dual variables that cancel any residual ``sum_i A_i' y_i`` without a linear solve."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.core import arrays
from proxkit.core.types import Array, Floats, Indices
from proxkit.functions.base import Function
from proxkit.functions.decomposition import ComposedTerm
from proxkit.linops.operators import Operator

type Absorber = Callable[[Array], dict[int, Array]]  # Maps a residual to the changes, by block index.

_MAX_TRIANGULAR_PASSES = 2


class _PivotGroup(NamedTuple):
    """Rows of one block, each of which has one entry in ``columns``, and otherwise only in those of earlier groups."""

    block_index: int
    rows: Indices
    columns: Indices
    pivots: Floats


def has_explicit_conjugate(h: Function) -> bool:
    """The conjugate of a linear function has a single point as its domain, and that of a quadratic needs a solve."""
    return h.traits.has_gap or (h.traits.has_conjugate and not h.traits.is_quadratic)


def find_absorbers(blocks: Sequence[ComposedTerm], x: Array) -> list[Absorber]:
    """Use each block with ``A'A = c I``. If there is none, search sparse blocks for a triangular submatrix."""
    operators = {i: A for i, (h, A, _) in enumerate(blocks) if has_explicit_conjugate(h)}
    absorbers: list[Absorber] = []
    for index, A in operators.items():
        if frame_bound := 1.0 if A is None else _find_frame_bound(A, x):
            absorbers.append(functools.partial(_absorb_in_tight_frame, index, A, frame_bound))
    if absorbers or not get_backend(x).is_host or arrays.is_complex(x):
        return absorbers
    # A smooth block comes first, since a change of its dual variable has a cost of second order.
    indices = sorted(operators, key=lambda index: not blocks[index].outer_function.traits.is_smooth)
    matrices = {i: A.convert_to_matrix() for i in indices if (A := operators[i]) and _is_real_and_sparse(A)}
    groups = _find_pivot_groups({i: M for i, M in matrices.items() if sp.issparse(M)}, x.size)
    return [functools.partial(_absorb_by_substitution, blocks, groups)] if groups else []


def _is_real_and_sparse(A: Operator) -> bool:
    return (A.is_sparse or sp.issparse(A.matrix)) and not A.is_complex


def _find_frame_bound(A: Operator, x: Array) -> float:
    """Return ``c`` if ``A'A = c I``, and otherwise zero."""
    if A.shape[0] < A.shape[1]:
        return 0.0
    probe = arrays.sample_normal_like(x, 0)
    probe = probe + 1j * arrays.sample_normal_like(x, 1) if arrays.is_complex(x) else probe
    image = A.apply_adjoint(A.apply_forward(probe), x)
    frame_bound = arrays.compute_inner(probe, image) / arrays.compute_inner(probe, probe)
    return frame_bound if arrays.norm(image - frame_bound * probe) <= 1e-14 * arrays.norm(image) else 0.0


def _absorb_in_tight_frame(index: int, A: Operator | None, frame_bound: float, residual: Array) -> dict[int, Array]:
    return {index: -residual if A is None else A.apply_forward(residual) / -frame_bound}


def _find_pivot_groups(matrices: dict[int, sp.csr_array], column_count: int) -> list[_PivotGroup]:
    """Repeatedly select rows with one entry in the remaining columns. The result is empty unless all are covered."""
    groups, is_remaining = [], np.ones(column_count, bool)
    for index, matrix in list(matrices.items()) * _MAX_TRIANGULAR_PASSES:
        is_kept = is_remaining[matrix.indices] & (matrix.data != 0)
        entry_rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        entries = np.flatnonzero(is_kept & (np.bincount(entry_rows, is_kept, matrix.shape[0]) == 1)[entry_rows])
        entries = entries[np.argsort(-abs(matrix.data[entries]), kind="stable")]
        columns, first = np.unique(matrix.indices[entries], return_index=True)
        if len(columns):
            groups.append(_PivotGroup(index, entry_rows[entries[first]], columns, matrix.data[entries[first]]))
            is_remaining[columns] = False
        if not is_remaining.any():
            return groups
    return []


def _absorb_by_substitution(
    blocks: Sequence[ComposedTerm], groups: list[_PivotGroup], residual: Array
) -> dict[int, Array]:
    changes: dict[int, Array] = {}
    for index, rows, columns, pivots in reversed(groups):
        A = blocks[index].A
        assert A is not None
        change = np.zeros(A.dimsd)
        change.flat[rows] = -residual.flat[columns] / pivots
        residual, changes[index] = residual + A.apply_adjoint(change, residual), changes.get(index, 0.0) + change
    return changes
