"""The Newton system of an interior-point method, and the interface of its solvers.

With ``A`` the stacked row blocks and ``C = V A``, the system is

    (P + diag(diagonal) + C' diag(coupling_weights) C) dx + A' dy = r
    A dx - dy / row_weights = s

Each row of the sparse matrix ``V`` couples the rows of one cone or one sublevel set. Its pattern is fixed and its
values change. A coupling weight may be negative, but ``diag(row_weights) + V' diag(coupling_weights) V`` is positive
semidefinite, even without the couplings whose weight is positive.
"""

from typing import NamedTuple, Protocol

import scipy.sparse as sp

from proxkit.core.types import Floats

type Matrix = Floats | sp.csr_array


class KKTStructure(NamedTuple):
    """The parts of the system that are constant during a solve."""

    column_count: int
    P: Matrix | None  # Symmetric, with both triangles stored.
    blocks: tuple[Matrix, ...]  # Dense blocks are C-contiguous. Sparse rows may have one entry or none.
    coupling_pattern: sp.csr_array  # The pattern of V, with one column per row of A.


class KKTScaling(NamedTuple):
    """The parts of the system that change in each iteration."""

    diagonal: Floats  # Positive.
    row_weights: Floats  # Positive, from about 1e-14 for an inactive constraint to 1e14 for an equation.
    coupling_values: Floats  # The entries of V, in the order of `coupling_pattern.indices`.
    coupling_weights: Floats


class KKTSolver(Protocol):
    """A factorization of the system. The caller refines its solutions iteratively."""

    def update_scaling(self, scaling: KKTScaling) -> None:
        """Factorize, or raise `numpy.linalg.LinAlgError` so that the caller increases the regularization."""

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        """Return new arrays ``dx`` and ``dy``."""
