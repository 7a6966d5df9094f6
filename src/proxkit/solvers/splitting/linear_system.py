"""The linear system of ADMM, ``H + sum_i rho_i A_i' W_i A_i``, on the KKT solvers of `proxkit.linalg.kkt`."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import is_complex, sample_normal_like
from proxkit.core.types import Array, Floats
from proxkit.functions.base import LeastSquaresForm
from proxkit.linalg.kkt.base import KKTScaling, KKTSolver, KKTStructure
from proxkit.linalg.kkt.selection import KKTPlan, plan_kkt_solver
from proxkit.linops.operators import square_entries
from proxkit.solvers.splitting.scaling import Matrix, ScaledBlock

MAX_FACTORIZATION_BYTES = 1 << 30
_MAX_TIME_FRACTION = 0.1  # Of `max_time`, for one factorization: a solve needs several, and time to iterate.
_SECONDS_PER_ENTRY, _OVERHEAD_SECONDS = 1.5e-9, 4e-5
# A factorization may always take this long, or else as long as this many iterations without one.
_NEGLIGIBLE_SECONDS, _MAX_EQUIVALENT_ITERATIONS = 0.5, 300
_PROXIMAL_WEIGHTS = (1e-11, 1e-8, 1e-5, 1e-2)  # Relative shifts of the diagonal. They change no solution.


class Factorization(NamedTuple):
    rhos: list[float]
    solver: KKTSolver
    fingerprint: list[Array]  # Identifies the matrices and their weights by value.


def estimate_iteration_seconds(matrices: Sequence[Matrix]) -> float:
    """Estimate the time of one iteration with products alone."""
    entry_count = sum(A.size * (1 if sp.issparse(A) else 0.25) + 2 * A.shape[0] for A in matrices)
    return _OVERHEAD_SECONDS + _SECONDS_PER_ENTRY * (entry_count + 2 * matrices[0].shape[1])


def plan_factorization(matrices: Sequence[Matrix], x: Array, max_time: float) -> KKTPlan | None:
    """Return None if a factorization exceeds the limits on memory or time, or costs too much against products."""
    blocks = tuple(_convert_to_real(matrix, is_complex(x)) for matrix in matrices)
    row_count, column_count = sum(block.shape[0] for block in blocks), blocks[0].shape[1]
    plan = plan_kkt_solver(KKTStructure(column_count, None, blocks, sp.csr_array((0, row_count))))
    max_seconds = max(_NEGLIGIBLE_SECONDS, _MAX_EQUIVALENT_ITERATIONS * estimate_iteration_seconds(blocks))
    is_fast = plan.factorization_seconds <= min(max_seconds, max(_MAX_TIME_FRACTION * max_time, 1e-3))
    return plan if is_fast and plan.memory_bytes <= MAX_FACTORIZATION_BYTES else None


def _convert_to_real(matrix: Matrix, has_complex_variable: bool) -> Array:
    """Return the matrix of the same map, with each complex entry of its input and output as two adjacent real ones."""
    if has_complex_variable or np.iscomplexobj(matrix):
        kron, columns = sp.kron if sp.issparse(matrix) else np.kron, 2 if has_complex_variable else 1
        matrix = kron(matrix.real, np.eye(2, columns)) + kron(matrix.imag, np.array([[0, -1], [1, 0]])[:, :columns])
    return sp.csr_array(matrix) if sp.issparse(matrix) else np.ascontiguousarray(matrix)


class PenalizedSystem:
    """``matrices`` are those of the least-squares ``forms`` and then of the ``blocks``, as they were planned."""

    def __init__(
        self, plan: KKTPlan, matrices: Sequence[Matrix], forms: list[LeastSquaresForm], blocks: list[ScaledBlock],
        x: Array,
    ) -> None:  # fmt: skip
        self._plan, self._x, self._form_count = plan, x, len(forms)
        weights = [form.weight for form in forms] + [np.ravel(block.row_weights) for block in blocks]
        pairs = [(A, np.zeros(A.shape[0]) + row_weights) for A, row_weights in zip(matrices, weights, strict=True)]
        self._diagonals = [np.reshape(row_weights @ square_entries(A), x.shape) for A, row_weights in pairs]
        self._row_weights = [np.repeat(w, 2 if is_complex(x) or np.iscomplexobj(A) else 1) for A, w in pairs]
        self._zero_rows = np.zeros(sum(map(len, self._row_weights)))
        self.curvatures = sum(self._diagonals[: len(forms)], np.zeros(x.shape))
        # Products with a fixed random vector replace copies. A change that rounding hides from them cannot matter:
        # the factorization is only a metric, on which the fixed points of the iteration do not depend.
        probe = sample_normal_like(np.zeros(x.size), 0)
        self._fingerprint = [probe, *(A @ probe for A in matrices), *self._row_weights]
        self.factorization: Factorization | None = None
        self._own_solver: KKTSolver | None = None  # The solver of a warm start is shared, so it is never updated.

    def adopt_factorization(self, factorization: Factorization) -> bool:
        """Reuse the factorization of another solve if it is for equal matrices, and return whether it is."""
        ours, theirs = self._fingerprint, factorization.fingerprint
        is_equal = len(factorization.rhos) == len(self._diagonals) - self._form_count and len(ours) == len(theirs)
        if is_equal := is_equal and all(map(np.array_equal, ours, theirs)):
            self.factorization = factorization
        return is_equal

    def can_finish_by(self, deadline: float) -> bool:
        """Return whether a new factorization leaves time to use it."""
        return time.perf_counter() + 2 * self._plan.factorization_seconds < deadline

    def factorize(self, rhos: list[float]) -> Floats:
        """Factorize, unless `factorization` is for these ``rhos``, and return the diagonal of the matrix."""
        factors = [1.0] * self._form_count + rhos
        diagonal: Array = sum(factor * diagonal for factor, diagonal in zip(factors, self._diagonals, strict=True))
        diagonal = np.where(diagonal > 0, diagonal, diagonal.max() or 1.0)
        if self.factorization is None or self.factorization.rhos != rhos:
            self._own_solver = solver = self._own_solver or self._plan.build()
            row_weights = np.concatenate([c * w for c, w in zip(factors, self._row_weights, strict=True)])
            _update_scaling(solver, np.repeat(diagonal, 2 if is_complex(self._x) else 1), row_weights)
            self.factorization = Factorization(rhos, solver, self._fingerprint)
        return diagonal

    def solve(self, rhs: Array) -> Array:
        assert self.factorization is not None
        flat_rhs = np.ascontiguousarray(rhs, self._x.dtype).reshape(-1).view(float)
        solution = self.factorization.solver.solve_system(flat_rhs, self._zero_rows)[0]
        return np.ascontiguousarray(solution).view(self._x.dtype).reshape(self._x.shape)


def _update_scaling(solver: KKTSolver, diagonal: Floats, row_weights: Floats) -> None:
    for weight in _PROXIMAL_WEIGHTS:
        try:
            return solver.update_scaling(KKTScaling(weight * diagonal, row_weights, np.zeros(0), np.zeros(0)))
        except np.linalg.LinAlgError:
            if weight == _PROXIMAL_WEIGHTS[-1]:
                raise
