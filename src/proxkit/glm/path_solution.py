"""The solutions along a regularization path, and the warning for those that did not converge."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.csr import create_csr, select_index_dtype
from proxkit.core.driver import STATUS_MESSAGES
from proxkit.core.kernel import kernel
from proxkit.core.result import Status
from proxkit.core.types import Array, Floats, Indices


class ConvergenceFailure(NamedTuple):
    alpha: float
    relative_gap: float
    status: Status


class PathSegment(NamedTuple):
    """Some entries of ``coef_.ravel()`` for consecutive alphas. Other entries are zero, or in another segment."""

    first_alpha_index: int
    flat_indices: Indices
    coefs: Floats


class PathSolution(NamedTuple):
    """The solutions for several alphas. Arrays have a row per alpha, and a column per output or per task."""

    segments: list[PathSegment]
    feature_count: int
    intercepts: Floats
    gaps: Floats
    iteration_counts: Indices
    failures: list[ConvergenceFailure]
    stationarity: Floats  # NaN for a convex problem.

    def get_coef(self, index: int) -> Floats:
        """The (outputs, features) coefficients at one alpha."""
        coef = np.zeros((self.intercepts.shape[1], self.feature_count))
        for first, columns, coefs in self.segments:
            if first <= index < first + len(coefs):
                coef.flat[columns] = coefs[index - first]
        return coef

    def build_sparse_coefs(self) -> sp.csr_array:
        """One row of raveled coefficients per alpha."""
        alpha_count, column_count = len(self.intercepts), self.intercepts.shape[1] * self.feature_count
        counts = np.zeros(alpha_count + 1, np.intp)
        for segment in self.segments:
            _count_nonzeros(segment.coefs, counts[segment.first_alpha_index + 1 :])
        cursors = np.add.accumulate(counts)
        index_dtype = select_index_dtype(max(entry_count := cursors.item(-1), column_count))
        values, indices, indptr = np.empty(entry_count), np.empty(entry_count, index_dtype), cursors.astype(index_dtype)
        for first, columns, coefs in self.segments:
            _copy_nonzeros(coefs, columns, columns.argsort(), cursors[first:], values, indices)
        return create_csr(values, indices, indptr, column_count)


@kernel
def _count_nonzeros(coefs: Floats, counts: Indices) -> None:
    for row in range(len(coefs)):
        count = 0
        for j in range(coefs.shape[1]):
            count += coefs[row, j] != 0
        counts[row] += count


@kernel
def _copy_nonzeros(
    coefs: Floats, columns: Indices, order: Indices, cursors: Indices, values: Floats, indices: Array
) -> None:
    for row in range(len(coefs)):
        cursor = np.uint64(cursors[row])
        for k in range(len(order)):
            j = np.uint64(order[k])
            if coefs[row, j] != 0:
                values[cursor], indices[cursor] = coefs[row, j], columns[j]
                cursor += np.uint64(1)
        cursors[row] = cursor


def report_convergence_failures(failures: Sequence[ConvergenceFailure], tol: float) -> None:
    """Emit one ``ConvergenceWarning`` for all the fits that were not certified."""
    if failures:
        alpha, gap, status = max(failures, key=lambda failure: (failure.status == "unattained", failure.relative_gap))
        scope = f" (the worst of {len(failures)} fits)" if len(failures) > 1 else ""
        cause = f"the certified gap is {gap:.1e} of the objective, above tol={tol:g}"
        if np.isnan(gap) or status == "unattained":
            cause = "the fit did not converge"
        message = f"At alpha={alpha:.3g}{scope}, {cause}. {STATUS_MESSAGES[status]}"
        if status == "unattained" and np.isnan(gap):  # Only a problem without a gap can have a concave penalty.
            message += " Under MCP or SCAD, large coefficients are unpenalized: raise alpha, or add a ridge term."
        warn_unconverged(message)
