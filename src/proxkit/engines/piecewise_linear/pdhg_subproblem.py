"""Reflected Halpern PDHG iterations on working sets of rows and columns, with diagonal preconditioning.

The duals of the other rows stay fixed, and the other coefficients stay zero. With an intercept the columns are centered
implicitly, which removes the dominant singular value of nonnegative data and so allows longer steps.

Lu and Yang (2024), Restarted Halpern PDHG for linear programming.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import vector_kernel
from proxkit.core.threads import raise_if_canceled
from proxkit.core.types import Floats, Indices
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss, PLQProblem, PrimalDualPoint
from proxkit.engines.piecewise_linear.sparse_vectors import CompressedLines
from proxkit.terms.penalty import Penalty, clip

_LANCZOS_STEP_COUNT = 12


class Iterate(NamedTuple):
    w: Floats
    dual: Floats


class _Operator(NamedTuple):
    """The matrix ``rows - offsets``. The intercept's column has no stored entries and the offset -1."""

    rows: CompressedLines
    columns: CompressedLines
    offsets: Floats


class PDHGSubproblem:
    """``problem`` must be sparse. ``columns`` is sorted, and includes the support of ``start`` and the intercept."""

    def __init__(self, problem: PLQProblem, rows: Indices, columns: Indices, start: PrimalDualPoint) -> None:
        self._start, self._has_intercept, X = start, problem.matrix.has_intercept, problem.matrix.array
        indices = np.require(X.indices, np.int32, ["C", "W"]).view(np.uint32)
        matrix = CompressedLines(X.indptr.astype(np.intp), indices, np.require(X.data, np.float64, ["C", "W"]))
        # Lines are sorted by decreasing length, so that the processor predicts the ends of their loops.
        block = matrix.transpose(rows, len(start.w))
        self._columns = columns = columns[_sort_by_length(block, columns)]
        block = block.transpose(columns, len(rows))
        order = _sort_by_length(block, np.arange(len(rows)))
        self._rows, by_column = rows[order], block.transpose(order, len(columns))
        del block
        by_row = by_column.transpose(np.arange(len(columns)), len(rows))
        self._operator = _Operator(by_row, by_column, np.zeros(len(columns)))
        self._loss, self._penalty = problem.loss.select_rows(self._rows), problem.penalty.take(columns)
        self._compute_step_sizes(problem.matrix.column_norms[columns] ** 2 / len(start.dual))
        w, dual = self.start = Iterate(start.w[columns], start.dual[self._rows])
        correlation, offsets = start.correlation[columns], self._operator.offsets
        w[-1] += offsets[:-1] @ w[:-1]
        correlation[:-1] -= offsets[:-1] * correlation[-1]
        self._fixed_correlation = correlation - (_multiply(by_column, dual) - offsets * dual.sum())
        self.iteration_cost = 1.3 * len(by_row.values) + 4 * (len(w) + len(dual))  # Modeled nanoseconds.

    def _compute_step_sizes(self, mean_squares: Floats) -> None:
        """Equilibrate the Euclidean norms of the rows and columns, and scale the result to the spectral norm 1."""
        rows, columns, offsets = self._operator
        row_steps = np.ones(len(self._rows))
        for is_final in False, True:
            total = row_steps.sum()
            if self._has_intercept:
                offsets[:] = _multiply(columns, row_steps) / total
            squares = _multiply(columns._replace(values=columns.values**2), row_steps) - total * offsets**2
            column_steps = 1 / np.maximum(squares, total * mean_squares / 4)
            if not is_final:
                row_norms = _multiply(rows._replace(values=rows.values**2), column_steps)
                row_steps = 1 / (row_norms / (row_norms.mean() or 1.0) + 0.1)
        if self._has_intercept:
            offsets[-1], column_steps[-1] = -1.0, 1 / total
        norm = _estimate_spectral_norm(self._operator, row_steps, column_steps)
        self._row_steps, self._column_steps = row_steps / norm, column_steps / norm

    def run_iterations(self, anchor: Iterate, primal_weight: float, count: int, keeps_zeros: bool = False) -> Iterate:
        """Restart at ``anchor``. A larger ``primal_weight`` lengthens the dual steps and shortens the primal ones."""
        raise_if_canceled()
        steps = Iterate(self._column_steps / primal_weight, self._row_steps * primal_weight)
        l1, l2, lower, upper = self._penalty
        penalty = Penalty(np.where(anchor.w == 0, np.inf, l1) if keeps_zeros else l1, l2, lower, upper)
        state, result = (Iterate(anchor.w.copy(), anchor.dual.copy()) for _ in range(2))
        _run_halpern_iterations(
            self._operator, self._loss, penalty, self._fixed_correlation, steps, anchor, count, state, result
        )
        return result

    def estimate_primal_weight(self, end: Iterate) -> float:
        """Return the weight that balances the primal and dual distances from the start; NaN if either is zero."""
        primal = float((end.w - self.start.w) ** 2 @ (1 / self._column_steps))
        dual = float((end.dual - self.start.dual) ** 2 @ (1 / self._row_steps))
        return (dual / primal) ** 0.5 if primal and dual else np.nan

    def expand_iterate(self, iterate: Iterate) -> Iterate:
        """Return the coefficients and the dual point of the full problem."""
        w, dual = self._start.w.copy(), self._start.dual.copy()
        w[self._columns], dual[self._rows] = iterate
        w[self._columns[-1]] -= self._operator.offsets[:-1] @ iterate.w[:-1]
        return Iterate(w, dual)


def _sort_by_length(lines: CompressedLines, selected: Indices) -> Indices:
    lengths = np.minimum(np.diff(lines.indptr)[selected], 255).astype(np.uint8)  # Bytes get a radix sort.
    return np.argsort(255 - lengths, kind="stable")


def _multiply(lines: CompressedLines, x: Floats) -> Floats:
    _multiply_lines(lines, x, product := np.empty(len(lines.indptr) - 1))
    return product


def _estimate_spectral_norm(operator: _Operator, row_weights: Floats, column_weights: Floats) -> float:
    """Return the largest Ritz value of the Lanczos method plus its residual, for the scaled matrix."""
    (rows, columns, offsets), scales = operator, np.sqrt(column_weights)
    v, previous, beta = np.random.default_rng(0).standard_normal(len(scales)), 0 * scales, 0.0
    v /= np.linalg.norm(v)
    tridiagonal = np.zeros((_LANCZOS_STEP_COUNT + 1, _LANCZOS_STEP_COUNT))
    for k in range(_LANCZOS_STEP_COUNT):
        z = row_weights * (_multiply(rows, x := scales * v) - offsets @ x)
        y = scales * (_multiply(columns, z) - offsets * z.sum()) - beta * previous
        y -= (diagonal := y @ v) * v
        tridiagonal[k : k + 2, k] = diagonal, (beta := float(y @ y) ** 0.5)
        previous, v = v, y / (beta or 1.0)
    values, vectors = np.linalg.eigh(tridiagonal[:-1])
    return float(max(values[-1] + beta * abs(vectors[-1, -1]), 1.0)) ** 0.5


@vector_kernel
def _multiply_lines(lines: CompressedLines, x: Floats, out: Floats) -> None:
    indptr, indices, values = lines
    for line in range(len(out)):
        total = 0.0
        for k in range(np.uint64(indptr[line]), np.uint64(indptr[line + 1])):
            total += values[k] * x[indices[k]]
        out[line] = total


@vector_kernel
def _run_halpern_iterations(
    operator: _Operator, loss: PiecewiseLinearLoss, penalty: Penalty, fixed_correlation: Floats, steps: Iterate,
    anchor: Iterate, count: int, state: Iterate, result: Iterate,
) -> None:  # fmt: skip
    """Average the reflection of each PDHG step with ``anchor``. ``result`` gets the last step, which is feasible."""
    (rows, columns, offsets), (target, low, high), (l1, l2, lower, upper) = operator, loss, penalty
    (w, dual), (next_w, next_dual), (column_steps, row_steps), (anchor_w, anchor_dual) = state, result, steps, anchor
    reflected, prediction, shrinkage, dual_sum = np.empty(len(w)), np.empty(len(dual)), np.empty(len(w)), 0.0
    for j in range(len(w)):
        shrinkage[j] = 1 / (1 + column_steps[j] * l2[j])
    for i in range(len(dual)):
        dual_sum += dual[i]
    for k in range(count):
        anchor_weight, offset = 1 / (k + 2), 0.0
        _multiply_lines(columns, dual, reflected)
        for j in range(len(w)):
            v = w[j] + column_steps[j] * (reflected[j] + fixed_correlation[j] - offsets[j] * dual_sum)
            threshold = column_steps[j] * l1[j]
            next_w[j] = x = clip((v - clip(v, -threshold, threshold)) * shrinkage[j], lower[j], upper[j])
            reflected[j] = x = 2 * x - w[j]
            w[j] = x + anchor_weight * (anchor_w[j] - x)
            offset += offsets[j] * x
        _multiply_lines(rows, reflected, prediction)
        dual_sum = 0.0
        for i in range(len(dual)):
            next_dual[i] = u = clip(dual[i] + row_steps[i] * (target[i] - prediction[i] + offset), low[i], high[i])
            u = 2 * u - dual[i]
            dual[i] = u = u + anchor_weight * (anchor_dual[i] - u)
            dual_sum += u
