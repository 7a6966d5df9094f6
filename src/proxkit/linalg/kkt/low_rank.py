"""The KKT solver for a diagonal matrix plus few rows: a dense Cholesky factorization of the dual normal equations.

The roles of rows and columns are swapped: column ``j`` has the weight ``1 / diagonal[j]``, so the columns with a tiny
diagonal entry are the stiff ones. Positive couplings are extra rows. Negative couplings would make the matrix
indefinite, so they are applied afterwards by the Sherman-Morrison-Woodbury formula, in the multiplier form that
`proxkit.linalg.kkt.augmented` describes.
"""

from collections.abc import Callable

import numpy as np

from proxkit.core.types import Floats
from proxkit.linalg.kkt.base import KKTScaling
from proxkit.linalg.kkt.normal_equations import (
    BorderedCholesky,
    Cholesky,
    compute_gram,
    compute_squared_norms,
    split_weights,
)
from proxkit.linalg.kkt.rows import RowStack, SplitRows, add_weighted_rows, recover_multipliers

type _PositivePartSolver = Callable[[Floats, Floats], tuple[Floats, Floats]]


class LowRankSolver:
    """Eliminates every column. ``P`` must be diagonal."""

    def __init__(self, stack: RowStack) -> None:
        self._stack, self._A = stack, SplitRows(stack, stack.entry_counts > 1)
        self._column_norms = compute_squared_norms(self._A.dense.T)
        self._buffer = self._A.dense  # The rows of A, followed by space for the positive couplings.
        if stack.coupling_count:
            self._buffer = np.concatenate([self._buffer, np.empty((stack.coupling_count, stack.column_count))])

    def update_scaling(self, scaling: KKTScaling) -> None:
        """Factorize the system."""
        self._row_weights, dense_weights = scaling.row_weights.copy(), scaling.row_weights[self._A.dense_indices]
        self._B, weights, column_norms = self._A.dense, dense_weights, self._column_norms
        is_positive, is_negative = scaling.coupling_weights > 0, scaling.coupling_weights < 0
        if is_positive.any():
            V = self._stack.V._replace(data=scaling.coupling_values)
            C = self._A.combine_rows(V, np.flatnonzero(is_positive))
            squared_norms = np.maximum(compute_squared_norms(C), 1e-100)
            C /= np.sqrt(squared_norms[:, None])
            weights = np.concatenate([weights, scaling.coupling_weights[is_positive] * squared_norms])
            self._buffer[len(dense_weights) : len(weights)] = C
            self._B, column_norms = self._buffer[: len(weights)], column_norms + compute_squared_norms(C.T)
        self._split = split_weights(1 / self._stack.compute_diagonal(scaling), column_norms, 1 / weights)
        H = compute_gram(self._B.T, self._split.capped)
        H.flat[:: len(H) + 1] += 1 / weights
        self._factor = BorderedCholesky(H, self._B.T[self._split.stiff_indices], self._split)
        self._correction = None
        if is_negative.any():
            self._correction = _WoodburyCorrection(self._stack, self._A, scaling, self._solve_positive_part)

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        """Return ``dx`` and ``dy``."""
        rhs, dense_s, dy = r.astype(float), s[self._A.dense_indices], np.empty(len(s))
        add_weighted_rows(self._A.sparse, self._row_weights, s, rhs)
        dx, dense_dy = self._solve_positive_part(rhs, dense_s)
        if self._correction is not None:
            self._correction.correct_solution(dx, dense_dy, dense_s)
        recover_multipliers(self._A.sparse, self._row_weights, s, dx, dy)
        dy[self._A.dense_indices] = dense_dy
        return dx, dy

    def _solve_positive_part(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        """Solve without the negative couplings, for vectors ``r`` and ``s`` or for each row of matrices."""
        capped, stiff_indices, _ = self._split
        rhs = (capped * r) @ self._B.T
        rhs[..., : s.shape[-1]] -= s
        dy, stiff_multipliers = self._factor.solve_system(rhs, r[..., stiff_indices])
        dx = capped * (r - dy @ self._B)
        dx[..., stiff_indices] = -stiff_multipliers
        return dx, dy[..., : s.shape[-1]]


class _WoodburyCorrection:
    """The negative couplings at weight -1: ``C`` is their part from the singletons, and ``V`` has the other entries."""

    def __init__(self, stack: RowStack, A: SplitRows, scaling: KKTScaling, solve: _PositivePartSolver) -> None:
        is_negative, positions = scaling.coupling_weights < 0, A.dense_positions[stack.V.indices]
        values = scaling.coupling_values * np.sqrt(np.abs(scaling.coupling_weights))[stack.entry_couplings]
        is_dense = positions >= 0
        self._C = A.combine_rows(stack.V._replace(data=values * ~is_dense), np.flatnonzero(is_negative))
        V = np.zeros((stack.coupling_count, len(A.dense)))
        np.add.at(V, (stack.entry_couplings[is_dense], positions[is_dense]), values[is_dense])
        self._V = V[is_negative]
        self._scaled_V = self._V / scaling.row_weights[A.dense_indices]
        self._dx_responses, dy = solve(self._C, self._scaled_V)
        self._dy_responses = dy + self._V
        capacitance = np.eye(len(dy)) - self._dx_responses @ self._C.T - self._dy_responses @ self._scaled_V.T
        self._factor = Cholesky(capacitance, 1.0)

    def correct_solution(self, dx: Floats, dy: Floats, s: Floats) -> None:
        """Update in place the solution of the system without the negative couplings."""
        coefficients = self._factor.solve_system(self._C @ dx + self._V @ s + self._scaled_V @ dy)
        dx += coefficients @ self._dx_responses
        dy += coefficients @ self._dy_responses
