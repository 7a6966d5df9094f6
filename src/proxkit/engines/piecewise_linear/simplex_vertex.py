"""A vertex of ``sum_i max(low_i r_i, high_i r_i)``, where ``r = target - A x``, and the batches of pivots that move it.

Each batch ends with a factorization, from which the residuals are recomputed. While the edges are dense, a batch sees
only the terms near their breakpoints, and the recomputation corrects the pieces of the others.
"""

import numpy as np

from proxkit.core.tolerances import estimate_dot_rounding
from proxkit.core.types import Floats, Indices
from proxkit.engines.piecewise_linear.basis_factorization import BasisFactorization
from proxkit.engines.piecewise_linear.simplex_kernels import (
    DUAL,
    HIGH,
    LOW,
    RESIDUAL,
    SIGNED_RANGE,
    WEIGHT,
    PivotLimits,
    PivotWorkspace,
    VisibleTerms,
    run_pivots,
)
from proxkit.engines.piecewise_linear.sparse_vectors import CompressedLines

_MAX_BATCH_SIZE = 1000
_MIN_SCREENED_COUNT = 300
_MIN_DENSE_PIVOT_COUNT = 8  # Per batch. Fewer do not repay the extraction of the rows.


class RowScreening:
    """Predicts how many of the rows nearest their breakpoints the next batch of pivots can reach."""

    def __init__(self) -> None:
        self._count, self._min_count, self._dense_pivot_count = np.inf, float(_MIN_SCREENED_COUNT), 0.0
        self.best_objective = np.inf  # Of the current alpha and perturbation.

    def select_rows(self, distances: Floats, basis_size: int) -> Indices | None:
        """Return None for all rows. The ``basis_size`` rows of the basis have the distance zero."""
        count = max(self._count, self._min_count) + basis_size
        if self._dense_pivot_count < _MIN_DENSE_PIVOT_COUNT or count > 0.6 * len(distances):
            return None
        return np.flatnonzero(distances <= np.partition(distances, int(count))[int(count)])

    def record_batch(self, distances: Floats, changed: Indices, dense_pivot_count: int) -> None:
        """``changed`` lists the rows that left their piece, and ``distances`` is from before the batch."""
        self._dense_pivot_count += (dense_pivot_count - self._dense_pivot_count) / 2
        if len(changed) and self._dense_pivot_count >= _MIN_DENSE_PIVOT_COUNT:
            radius = np.sort(distances[changed])[int(0.7 * len(changed))]
            count = 1.5 * np.count_nonzero((distances <= radius) & (distances > 0))
            self._count = max(count, 0.85 * min(self._count, 2 * count + len(distances) / 8))

    def record_objective(self, objective: float) -> None:
        """Double the number of rows after each batch that fails to improve, so that the batches cannot cycle."""
        if objective < self.best_objective:
            self.best_objective, self._min_count = objective, max(self._min_count / 1.5, _MIN_SCREENED_COUNT)
        else:
            self._min_count = 2 * min(max(self._count, self._min_count), 2.0**60)


class Vertex:
    """The first ``row_count`` of ``rows`` may be screened. Raises LinAlgError whenever the basis is singular."""

    def __init__(self, rows: CompressedLines, row_count: int, basis: Indices, weights: Floats) -> None:
        self._rows, self._row_count, self.basis, term_count = rows, row_count, basis, len(rows.indptr) - 1
        self._columns = rows.transpose(np.arange(term_count), len(basis))
        self._terms, self._slots = np.zeros((4, term_count)), np.empty((4, len(basis)))
        self.batch_cost = 0.0  # The modeled time of the last batch, in nanoseconds.
        self._slots[WEIGHT], self.factorization = weights, BasisFactorization(rows, basis)
        # Adding the mean gives a row without entries a finite distance.
        squares = self._columns._replace(values=self._columns.values**2).combine(np.ones(len(basis)), term_count)
        self._inverse_norms = (squares[:row_count] + (squares[:row_count].mean() or 1.0) / 16) ** -0.5

    @property
    def weights(self) -> Floats:
        """The squared norm of the edge that releases each term of the basis."""
        return self._slots[WEIGHT]

    def set_slopes(self, low: Floats, high: Floats) -> None:
        terms, basis = self._terms, self.basis
        terms[LOW], terms[HIGH], terms[SIGNED_RANGE] = low, high, np.copysign(high - low, terms[SIGNED_RANGE])
        terms[SIGNED_RANGE, basis], self._slots[LOW], self._slots[HIGH] = 0.0, low[basis], high[basis]

    def set_target(self, target: Floats, resolution: float) -> None:
        """A residual below ``resolution`` keeps its piece, whatever its sign."""
        self._target, self._resolution = target, resolution
        self._update_residuals()

    def compute_dual(self) -> Floats:
        terms, basis = self._terms, self.basis
        dual = np.where(terms[SIGNED_RANGE] > 0, terms[HIGH], terms[LOW])
        dual[basis] = 0.0
        dual[basis] = self.factorization.solve_system(-self._rows.combine(dual, len(basis)), is_transposed=True)
        return dual

    def run_batch(self, screening: RowScreening, max_pivots: int) -> tuple[int, bool]:
        """Return the number of pivots, and whether the basis is optimal."""
        terms, n = self._terms, self._row_count
        distances, previous_ranges = np.abs(terms[RESIDUAL, :n]) * self._inverse_norms, terms[SIGNED_RANGE, :n].copy()
        rows = screening.select_rows(distances, int(np.count_nonzero(self.basis < n)))
        count, dense_count, is_optimal = self._pivot_on_rows(rows, max_pivots)
        if count:
            self.factorization = BasisFactorization(self._rows, self.basis)
            is_optimal &= not self._update_residuals()
        changed = np.flatnonzero((terms[SIGNED_RANGE, :n] != previous_ranges) & (distances > 0))
        screening.record_batch(distances, changed, dense_count)
        if not is_optimal:
            screening.record_objective(self.compute_objective())
        return count, is_optimal

    def _pivot_on_rows(self, rows: Indices | None, max_pivots: int) -> tuple[int, int, bool]:
        """Run the kernel on ``rows`` and the terms that are not rows. Returns its counts and whether it finished."""
        terms, factorization, size, dual = self._terms, self.factorization, len(self.basis), self.compute_dual()
        self._slots[DUAL], n = dual[self.basis], self._row_count
        dual_norm = float(np.linalg.norm(np.clip(dual[:n], terms[LOW, :n], terms[HIGH, :n])))
        if rows is None:
            visible = VisibleTerms(terms, np.arange(len(dual)), self._rows, self._columns, self.basis)
        else:
            indices = np.append(rows, np.arange(n, len(dual)))
            columns, basis = self._rows.transpose(indices, size), np.searchsorted(indices, self.basis)
            visible = VisibleTerms(terms.take(indices, axis=1), indices, self._rows, columns, basis)
        cost = 2 * factorization.cost + 100 * len(dual) + 8 * len(self._rows.values)  # Of starting a batch.
        limits = PivotLimits(min(max_pivots, _MAX_BATCH_SIZE), cost, estimate_dot_rounding(n) * dual_norm / 4)
        workspace = PivotWorkspace.allocate(size, len(visible.row_indices), limits)
        systems = factorization.forward, factorization.transposed, factorization.workspace
        count, dense_count, is_optimal = run_pivots(visible, self._slots, *systems, workspace, limits)
        self.batch_cost = cost + 20 * size * (count + 4 * dense_count) + dense_count * len(visible.columns.values)
        if rows is not None:
            terms[SIGNED_RANGE, indices], self.basis = visible.table[SIGNED_RANGE], indices[basis]
        return count, dense_count, is_optimal

    def _update_residuals(self) -> bool:
        """Recompute the residuals. Returns whether a term had to change its piece."""
        terms, target = self._terms, self._target
        x = self.factorization.solve_system(target[self.basis])
        terms[RESIDUAL] = residual = target - self._columns.combine(x, len(target))
        terms[RESIDUAL, self.basis] = residual[self.basis] = 0.0
        is_flipped = np.where(np.signbit(terms[SIGNED_RANGE]), residual, -residual) > self._resolution
        flipped = np.flatnonzero(is_flipped)
        terms[SIGNED_RANGE, flipped] *= -1
        return bool(terms[SIGNED_RANGE, flipped].any())

    def compute_objective(self) -> float:
        terms = self._terms
        return float(np.maximum(terms[LOW] * terms[RESIDUAL], terms[HIGH] * terms[RESIDUAL]).sum())
