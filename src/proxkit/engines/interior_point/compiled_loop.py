"""The whole predictor-corrector loop in one kernel, for a small piecewise linear-quadratic problem.

There the interpreter would take ten times as long as the arithmetic. The loop factorizes the plain normal equations,
with a fixed regularization and no iterative refinement. It only has to identify the optimal face: the caller solves
on that face and certifies the point, or else runs the safeguarded iteration.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.engines.interior_point import piece_kernels
from proxkit.engines.interior_point.iteration import Iterate
from proxkit.engines.interior_point.pieces import Pieces, PieceState
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.engines.interior_point.terms import Scales
from proxkit.linalg.cholesky import append_cholesky_rows, dot, solve_cholesky, subtract_scaled
from proxkit.linalg.csr import add_csr_adjoint, multiply_csr
from proxkit.linalg.kkt.base import KKTScaling
from proxkit.linalg.kkt.selection import KKTPlan, plan_kkt_solver

PLAN_NAME, MAX_ITERATIONS = "compiled", 40
_OPERATION_SECONDS = 1e-10
_MAX_OPERATION_COUNT = 5e6  # Per iteration. Above it, BLAS or a sparse factorization repays the interpreter's time.
# Relative to the scales. A larger weight on an equation would round the curvature out of the normal equations.
FACE_REGULARIZATION, _REGULARIZATION = 1e-7, 1e-9
_UNEQUAL_LENGTH_ITERATIONS = 15  # Unequal lengths can cycle on a quadratic.
_DIVERGENCE_FACTOR = 1e4  # Of the complementarity and of x.


class _System(NamedTuple):
    """``A`` is dense rows, stored by column, on top of CSR rows. Only the lower triangle of ``gram`` is used."""

    columns: Floats
    indptr: Array
    indices: Array
    data: Floats
    hessian: Floats
    gram: Floats
    factor: Floats
    order: Indices


def plan_compiled_loop(form: StandardForm) -> KKTPlan | None:
    """Return None unless the loop suits ``form``. The plan builds the solver of the safeguarded iteration."""
    if len(form.terms) != 1 or type(form.terms[0]) is not Pieces:
        return None
    n, dense_count, indptr = form.A.shape[1], form.A.slices[-1].start, form.A.sparse_block.indptr
    counts = 1.0 * (indptr[1:] - indptr[:-1])
    operation_count = n**2 * (dense_count / 2 + n / 6) + 4 * float(counts @ counts) + 200 * len(form.terms[0].rows)
    if operation_count > _MAX_OPERATION_COUNT:
        return None
    seconds, memory = _OPERATION_SECONDS * operation_count, 8.0 * n * (4 * n + 2 * dense_count)
    return KKTPlan(PLAN_NAME, seconds, seconds / 5, memory, lambda: plan_kkt_solver(form.kkt_structure).build())


class CompiledLoop:
    """Runs the loop on a form that `plan_compiled_loop` accepts. It is also a `KKTSolver` for that form."""

    def __init__(self, form: StandardForm) -> None:
        n, sparse, hessian = form.A.shape[1], form.A.sparse_block, form.hessian
        columns = np.concatenate([np.empty((0, n)), *form.A.dense_blocks]).T.copy()
        hessian = np.zeros((n, n)) if hessian is None else hessian
        hessian = np.array(hessian if isinstance(hessian, np.ndarray) else hessian.toarray(), float, order="C")
        rows = sparse.indptr.astype(np.int32), sparse.indices.astype(np.int32), sparse.data
        self._system = _System(columns, *rows, hessian, np.empty((n, n)), np.empty((n, n)), np.arange(n))
        self._linear_coefficient = form.quadratic.compute_value_and_gradient(np.zeros(n))[1]
        self._iterates, self._iteration_count = np.empty((MAX_ITERATIONS, n)), 0

    def update_scaling(self, scaling: KKTScaling) -> None:
        self._weights = scaling.row_weights
        _factorize(self._system, self._weights, scaling.diagonal.copy())

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        dx, dz = np.empty(len(r)), np.empty(len(s))
        _solve(self._system, -r, -self._weights * s, dx, dz)
        return dx, self._weights * (dz - s)

    def advance_iterate(self, iterate: Iterate, scales: Scales, fraction: float) -> Floats | None:
        """Reduce the complementarity to ``fraction`` of its start. Return each new ``x``, or None on a failure."""
        (state,), first = iterate.states, self._iteration_count
        assert isinstance(state, PieceState)
        target = fraction * scales.primal * scales.dual * iterate.degree
        max_size = _DIVERGENCE_FACTOR * max(scales.primal, np.abs(iterate.x).max())
        iterate.x, settings = (
            iterate.x.copy(),
            np.array([scales.dual / scales.primal, target, iterate.degree, max_size]),
        )
        self._iteration_count, has_converged = _run_iterations(
            self._system, self._linear_coefficient, state.storage, state.rows, state.is_primal_vanishing, iterate.x,
            self._iterates, first, settings,
        )  # fmt: skip
        return self._iterates[first : self._iteration_count] if has_converged else None


@kernel
def _run_iterations(
    system: _System, q: Floats, storage: Floats, rows: Indices, is_primal_vanishing: Mask, x: Floats, iterates: Floats,
    first: int, settings: Floats,
) -> tuple[int, bool]:  # fmt: skip
    """The steps of `Iterate.take_step`, without Gondzio's correctors. Return the iteration count and the success."""
    n, m = len(x), system.columns.shape[1] + len(system.indptr) - 1
    ratio, target, degree, max_size = settings[0], settings[1], settings[2], settings[3]
    z, y, weights, rhs = np.empty(m), np.empty(m), np.empty(m), np.empty(m)
    residual, work, dx, smallest = np.empty(n), np.empty(n), np.empty(n), np.inf
    for count in range(first, len(iterates)):
        _apply_forward(system, x, z)
        for i in range(m):
            y[i] = weights[i] = 0.0
        complementarity = piece_kernels.linearize_pieces(storage, rows, z, _REGULARIZATION / ratio, y, weights)[0]
        if not target < complementarity <= _DIVERGENCE_FACTOR * smallest:
            return count, 0 <= complementarity <= target
        for j in range(n):
            residual[j], work[j] = q[j] + dot(system.hessian[j], x, n), _REGULARIZATION * ratio
        _add_adjoint(system, y, residual)
        _factorize(system, weights, work)
        mu, second_order, reduction, primal, dual = 0.0, 0.0, 0.0, 0.0, 0.0
        for is_corrector in range(2):
            piece_kernels.set_targets(storage, mu, 1.0, second_order)
            for i in range(m):
                rhs[i] = 0.0
            for j in range(n):
                work[j] = residual[j]
            piece_kernels.add_piece_rhs(storage, rows, 1.0, rhs)
            _solve(system, work, rhs, dx, z)
            piece_kernels.recover_dual_steps(storage, rows, z)
            primal, dual = piece_kernels.recover_primal_steps(storage)
            if count >= _UNEQUAL_LENGTH_ITERATIONS:
                primal = dual = max(primal, dual)
            fraction = 1 - min(max(reduction, 1e-4), 0.01) if is_corrector else 1.0
            primal, dual = fraction / max(primal, fraction), fraction / max(dual, fraction)
            predicted = piece_kernels.predict_complementarity(storage, primal, dual)
            reduction = min(max(predicted / complementarity, 0.0), 1.0)
            mu, second_order = reduction**3 * complementarity / degree, min(10 * min(primal, dual), 1.0)
        piece_kernels.apply_step(storage, primal, dual, is_primal_vanishing)
        for j in range(n):
            x[j] = iterates[count, j] = x[j] + primal * dx[j]
            if not abs(x[j]) <= max_size:
                return count, False
        smallest = min(smallest, complementarity)
    return len(iterates), False


@vector_kernel
def _factorize(system: _System, weights: Floats, diagonal: Floats) -> None:
    """Factorize ``hessian + diag(diagonal) + A' diag(weights) A``, and overwrite ``diagonal``."""
    columns, indptr, indices, data, hessian, gram, factor, order = system
    n, dense_count = columns.shape
    for j in range(n):
        column = columns[j]
        for k in range(0, j + 1, 4):  # Four sums share each pass; a last block repeats a column.
            second, third, last = min(k + 1, j), min(k + 2, j), min(k + 3, j)
            a, b, c, d = columns[k], columns[second], columns[third], columns[last]
            sa, sb, sc, sd = hessian[j, k], hessian[j, second], hessian[j, third], hessian[j, last]
            for i in range(dense_count):
                weighted = weights[i] * column[i]
                sa, sb, sc, sd = sa + weighted * a[i], sb + weighted * b[i], sc + weighted * c[i], sd + weighted * d[i]
            gram[j, k], gram[j, second], gram[j, third], gram[j, last] = sa, sb, sc, sd
    for i in range(len(indptr) - 1):
        for p in range(indptr[i], indptr[i + 1]):
            for other in range(indptr[i], indptr[i + 1]):
                gram[indices[p], indices[other]] += weights[dense_count + i] * data[p] * data[other]
    append_cholesky_rows(factor, 0, n, order, gram, diagonal)


@kernel
def _solve(system: _System, gradient: Floats, rhs: Floats, dx: Floats, dz: Floats) -> None:
    """Solve the normal equations for ``-(gradient + A' rhs)``, which overwrites ``gradient``, and set ``dz = A dx``."""
    _add_adjoint(system, rhs, gradient)
    for j in range(len(dx)):
        gradient[j] = -gradient[j]
    solve_cholesky(system.factor, gradient, dx)
    _apply_forward(system, dx, dz)


@kernel
def _apply_forward(system: _System, x: Floats, z: Floats) -> None:
    dense_count = system.columns.shape[1]
    for i in range(dense_count):
        z[i] = 0.0
    for j in range(len(x)):
        subtract_scaled(z, -x[j], system.columns[j], dense_count)
    multiply_csr(system.indptr, system.indices, system.data, x, z[dense_count:])


@kernel
def _add_adjoint(system: _System, y: Floats, out: Floats) -> None:
    dense_count = system.columns.shape[1]
    for j in range(len(out)):
        out[j] += dot(system.columns[j], y, dense_count)
    add_csr_adjoint(system.indptr, system.indices, system.data, y[dense_count:], out)
