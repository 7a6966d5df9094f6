"""The Newton system of one iteration: its factorization, and solves with iterative refinement."""

from typing import Protocol

import numpy as np
import scipy.sparse as sp

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats
from proxkit.linalg.kkt.base import KKTScaling, KKTSolver, Matrix

REFINEMENT_RTOL = 1e-8


class LinearMap(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...
    def apply_forward(self, x: Floats, /) -> Floats: ...
    def apply_adjoint(self, y: Floats, /) -> Floats: ...


class NewtonSystem:
    """Solves ``(hessian + diagonal) dx + A' dy = r``, where ``dy = W A dx + rhs`` is the response of the terms."""

    def __init__(
        self, A: LinearMap, hessian: Matrix | None, couplings: sp.csr_array | None, kkt_solver: KKTSolver
    ) -> None:
        self.A, self._hessian, self._kkt_solver = A, hessian, kkt_solver
        self._couplings = couplings.copy() if couplings is not None and couplings.shape[0] else None
        self._transposed_couplings = None if self._couplings is None else self._couplings.T
        self.relative_residual, self.needs_refinement = 0.0, True  # Of the last refined solve.

    def factorize(self, scaling: KKTScaling, reference_weight: float) -> None:
        """``reference_weight`` is the typical ratio of a dual variable to a primal one."""
        self._scaling, self._reference_weight = scaling, reference_weight
        if self._couplings is not None and self._transposed_couplings is not None:
            self._couplings.data = self._transposed_couplings.data = scaling.coupling_values
        self._kkt_solver.update_scaling(scaling)

    def factorize_uncoupled(self, diagonal: Floats, row_weights: Floats, reference_weight: float) -> None:
        """Factorize with negligible couplings."""
        entry_count, count = (0, 0) if self._couplings is None else (self._couplings.nnz, self._couplings.shape[0])
        self.factorize(
            KKTScaling(diagonal, row_weights, np.zeros(entry_count), np.zeros(count) + 1e-30), reference_weight
        )

    def solve_system(
        self, r: Floats, rhs: Floats, max_refinements: int, rtol: float = REFINEMENT_RTOL
    ) -> tuple[Floats, Floats]:
        """Return ``dx`` and ``dz``. Where a weight would amplify the error of ``A dx``, ``dz`` comes from ``dy``."""
        weights = self._scaling.row_weights
        s = -rhs / weights
        dx, dy = self._kkt_solver.solve_system(r, s)
        if not max_refinements and self._couplings is not None:  # The head of a cone has no weight of its own.
            return dx, np.where(weights > self._reference_weight, dy / weights + s, self.A.apply_forward(dx))
        if not max_refinements:
            return dx, dy / weights + s
        error, size, dz, column_residual, row_residual = self._compute_residuals(r, s, dx, dy)
        self.needs_refinement = not error <= rtol * size
        for _ in range(max_refinements):
            if error <= rtol * size:
                break
            x_correction, y_correction = self._kkt_solver.solve_system(column_residual, row_residual)
            refined_dx, refined_dy = dx + x_correction, dy + y_correction
            refined = self._compute_residuals(r, s, refined_dx, refined_dy)
            is_slow = not refined[0] < error / 3
            if refined[0] < error:
                dx, dy, (error, _, dz, column_residual, row_residual) = refined_dx, refined_dy, refined
            if is_slow:
                break
        self.relative_residual = error / size
        return dx, dz

    def _compute_residuals(
        self, r: Floats, s: Floats, dx: Floats, dy: Floats
    ) -> tuple[float, float, Floats, Floats, Floats]:
        """Return the norms of the residual and of the right-hand side, ``dz``, and both parts of the residual."""
        scaling, dz, total_dy, row_residual = self._scaling, self.A.apply_forward(dx), dy, np.empty(len(s))
        if self._couplings is not None:
            total_dy = dy + self._transposed_couplings @ (scaling.coupling_weights * (self._couplings @ dz))
        column_residual = self.A.apply_adjoint(total_dy)
        if self._hessian is not None:
            column_residual += self._hessian @ dx
        error, size = _finish_residuals(
            r, s, dx, dy, scaling.diagonal, scaling.row_weights, float(self._reference_weight), dz, column_residual,
            row_residual,
        )  # fmt: skip
        return error, max(size, 1e-300), dz, column_residual, row_residual


@kernel
def _finish_residuals(
    r: Floats, s: Floats, dx: Floats, dy: Floats, diagonal: Floats, weights: Floats, reference_weight: float,
    dz: Floats, column_residual: Floats, row_residual: Floats,
) -> tuple[float, float]:  # fmt: skip
    """``dz`` starts as ``A dx``, and ``column_residual`` as ``hessian dx + A' dy``. Return the error and the size."""
    column_error = row_error = size = np.int64(0)  # Maxima of bit patterns vectorize, and propagate NaN.
    for j in range(len(r)):
        residual = column_residual[j] = r[j] - diagonal[j] * dx[j] - column_residual[j]
        column_error = max(column_error, np.float64(abs(residual)).view(np.int64))
        size = max(size, np.float64(abs(r[j])).view(np.int64))
    for i in range(len(s)):
        quotient, weight = dy[i] / weights[i], min(weights[i], reference_weight)
        residual = row_residual[i] = s[i] - dz[i] + quotient
        row_error = max(row_error, np.float64(abs(residual * weight)).view(np.int64))
        size = max(size, np.float64(abs(s[i] * weight)).view(np.int64))
        dz[i] = quotient + s[i] if weights[i] > reference_weight else dz[i]
    error = np.int64(column_error).view(np.float64) + np.int64(row_error).view(np.float64)
    return error, np.int64(size).view(np.float64)
