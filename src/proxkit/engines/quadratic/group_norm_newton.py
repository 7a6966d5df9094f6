"""A semismooth Newton method on the residual and the group norms, for group lasso with more columns than rows.

At the optimum, a group of norm ``t`` equals ``t / alpha`` times its correlations, and these have norm ``alpha`` unless
``t`` is zero. The Jacobian of these conditions needs only ``M = I + Z diag(t / alpha) Z'``, which has a row per
sample, and one direction per group. Each step is then a nonnegative lasso in the norms. As in the chord method, one
Jacobian serves several steps and alphas. Convergence is local, so the caller needs a fallback.

``M`` is the kernel matrix of Bach (2008), "Consistency of the group lasso and multiple kernel learning".
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.kernel import vector_kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import ColumnSet
from proxkit.design.dense import DenseMatrix
from proxkit.design.multi_output import MultiOutputColumns
from proxkit.engines.quadratic.active_set import ActiveSetSolver, GramProblem
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.engines.quadratic.path_extrapolation import PathHistory
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.linalg.cholesky import dot, subtract_scaled
from proxkit.linalg.symmetric import invert_positive_definite
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import Penalty, minimize_coordinate

_MAX_STEPS = 25
_MIN_FLOAT32_TOL = 1e-7
_MAX_FLOAT32_ERROR = 1e-5  # The relative error of a correlation norm that single precision can explain.
_MAX_SCALE = 1e14  # Of the columns and the target, and their reciprocals. Their products must fit in single precision.
_STEP_DAMPING = 1e-5  # Without it, rounding makes the Gram matrix of duplicate groups indefinite.
_EXPECTED_STEPS = 2  # Per alpha, with a new Jacobian.


class _NewtonPoint(NamedTuple):
    """The unknowns, and the values of the equations there. An ungrouped column's "norm" is its coefficient."""

    theta: Floats  # The dual point r.
    group_norms: Floats
    residual_error: Floats  # The residual of the coefficients, minus `theta`.
    correlation_norms: Floats  # By group.


class _BasePoint(NamedTuple):
    """Coefficients with their residual, and a dual point with its correlations. Products are of changes from these."""

    w: Floats
    residual: Floats
    theta: Floats
    correlation: Floats


class _Columns(NamedTuple):
    """Column ``j`` is ``values[rows[j]]`` in the entries of output ``outputs[j]``. Products use its precision."""

    values: Array
    rows: Indices
    outputs: Indices
    output_count: int
    flat_indices: Indices  # Into an array of shape (output_count, len(values)).

    def apply_forward(self, w: Floats) -> Array:
        coefs = np.zeros(self.output_count * len(self.values), self.values.dtype)
        coefs[self.flat_indices] = w
        return (coefs.reshape(self.output_count, -1) @ self.values).ravel()

    def apply_adjoint(self, residual: Array) -> Array:
        return (residual.reshape(self.output_count, -1) @ self.values.T).ravel().take(self.flat_indices)


def _get_dense_base(submatrix: ColumnSet) -> DenseMatrix | None:
    base = submatrix.base if isinstance(submatrix, MultiOutputColumns) else submatrix
    return base if isinstance(base, DenseMatrix) else None


def can_use_group_norm_newton(problem: WorkingSet) -> bool:
    if problem.groups is None or _get_dense_base(problem.submatrix) is None or problem.is_newton_model:
        return False
    if not all(1 / _MAX_SCALE < scale < _MAX_SCALE for scale in (problem.column_norms.max(), problem.target_norm)):
        return False
    (_, l2, lower, upper), is_grouped = problem.penalty, problem.groups.weights > 0
    is_cone = ((lower == 0) | (lower == -np.inf)) & ((upper == 0) | (upper == np.inf))
    n, group_count = len(problem.design.sqrt_weights), len(problem.groups.indptr)
    entry_count = (len(problem.target) + group_count) * (n + group_count)
    return bool((~is_grouped | (is_cone & (l2 == 0))).all()) and problem.can_store_gram(int(entry_count**0.5))


class GroupNormNewtonSolver:
    """A chord Newton method for the KKT conditions in the residual ``r`` and the group norms ``t >= 0``.

    With unit weights and no L1 term, the coefficients are ``w_g = t_g Z_g' r / alpha``, and the conditions are::

        M r = y,  where M = I + sum_g (t_g / alpha) Z_g Z_g'
        |Z_g' r| <= alpha,  with equality where t_g > 0

    Let ``D`` have the rows ``Z_g Z_g' r / |Z_g' r|``, and let ``e = y - M r``. The linearized first equation gives
    ``dr = inv(M) (e - D' dt)``. Substituting it in the second leaves a nonnegative lasso in ``t`` with the Gram matrix
    ``D inv(M) D'``. Both ``inv(M)`` and ``D`` are reused until convergence slows.

    With ``r`` as the dual point, the duality gap is of second order in ``e``, which therefore needs half the digits.
    """

    def __init__(self, problem: WorkingSet) -> None:
        self._problem, self._stale_jacobian_cost, self._trace = problem, np.inf, 1.0
        self._lasso_columns: Indices | None = None  # The working set for which the step's lasso was built.
        self._float32_columns, self._float32_count, self._source = np.empty((0, 0), np.float32), 0, np.empty(0)

    def estimate_costs(self, support_size: float) -> tuple[float, float]:
        """Approximate nanoseconds for a step, and for a new Jacobian."""
        problem, n = self._problem, len(self._problem.design.sqrt_weights)
        assert problem.groups is not None
        rows, groups = len(problem.target), len(problem.groups.indptr)
        step_cost = 0.15 * (n * support_size + rows * (n + groups)) + groups**2 + 6e4
        inverse_cost = 0.006 * n**2 * (support_size * n / rows + 4 * n)
        return step_cost, inverse_cost + 0.012 * rows * groups * (n + groups) + 0.03 * groups**3 + 5e5

    def prepare_batch(self, history: PathHistory, tol: float) -> PathHistory:
        """Give ``history`` its dual points. Changes from the current residual need only single precision."""
        problem, rows = self._problem, np.flatnonzero(~np.isnan(history.alphas))
        base = _get_dense_base(problem.submatrix)
        assert base is not None
        if not history.affine_images.size:
            history = history._replace(affine_images=np.empty((len(history.alphas), len(problem.target))))
            history.affine_images[rows] = problem.compute_residuals(history.coefs[rows])
        if not problem.has_cached_residual:
            problem.refresh_cache()
        residual = problem.get_residual().copy()
        self._base = _BasePoint(problem.w.copy(), residual, residual, problem.correlation.copy())
        n, submatrix = len(problem.design.sqrt_weights), problem.submatrix
        values = self._convert_to_float32(base) if tol > _MIN_FLOAT32_TOL else base.buffer[: base.shape[1]]
        indices = submatrix.base_indices if isinstance(submatrix, MultiOutputColumns) else np.arange(len(problem))
        outputs = submatrix.get_output_indices()
        self._columns = _Columns(values, indices, outputs, len(problem.target) // n, outputs * len(values) + indices)
        return history

    def _convert_to_float32(self, base: DenseMatrix) -> Array:
        """Convert the columns that were appended to the buffer of ``base`` since the last call."""
        (n, size), count = base.shape, self._float32_count if self._source is base.buffer else 0
        if size > len(self._float32_columns):  # Spare capacity uses no physical memory until it is written.
            self._float32_columns, count = np.empty((3 * size, n), np.float32), 0
        self._float32_columns[count:size], self._float32_count = base.buffer[count:size], size
        self._source = base.buffer
        return self._float32_columns[:size]

    def solve(self, alpha: float, w: Floats, theta: Floats, tol: float, max_steps: int) -> int | None:
        """Start from ``w`` and ``theta``, which are overwritten. Return the number of steps, or None on failure."""
        problem, groups = self._problem, self._problem.groups
        assert groups is not None
        first = groups.indices[groups.indptr[:-1]]
        norms = np.where(groups.weights[first] > 0, groups.compute_norms(w), w[first])
        step_cost, jacobian_cost = self.estimate_costs(int(np.count_nonzero(w)))
        fun = float(theta @ theta) / 2 + alpha * problem.compute_penalty(w)
        # A tight tolerance is a request for precise coefficients, which the square of e would not enforce.
        loss_weight = max(_MIN_FLOAT32_TOL / max(tol, EPS), 1.0) / (2 * fun or 1.0)
        point = _NewtonPoint(theta, norms, np.empty(len(theta)), np.empty(len(norms)))
        previous_error, jacobian_count, first_base = np.inf, 0, self._base
        for step in range(min(max_steps, _MAX_STEPS) + 1):
            correlation = self._compute_correlation(theta)
            iterate = Iterate(w, correlation, problem.column_norms, problem.penalty)
            kkt_error, trace = _evaluate_kkt_conditions(iterate, groups, alpha, point)
            point.residual_error[:] = self._base.residual - theta - self._columns.apply_forward(w - self._base.w)
            loss_gap = float(point.residual_error @ point.residual_error) * loss_weight
            if (error := kkt_error + loss_gap) <= tol:
                problem.set_solution(w, correlation)
                return step
            is_slow = step > 2 and not error < 0.4 * previous_error
            if is_slow and error < _MAX_FLOAT32_ERROR and self._base is first_base:  # Rounding is the likely cause.
                exact = problem.submatrix.apply_adjoint(theta[None])[0]
                self._base, previous_error = first_base._replace(theta=theta.copy(), correlation=exact), np.inf
                continue
            self._stale_jacobian_cost += np.inf if is_slow else step_cost * (step >= _EXPECTED_STEPS)
            if self._stale_jacobian_cost > jacobian_cost:
                if (jacobian_count := jacobian_count + 1) > 3 or not error < 1e3:
                    break
                self._update_inverse(iterate, groups, alpha, norms, trace)
            if self._lasso_columns is not problem.columns:
                self._build_step_lasso(iterate, groups, alpha)
            # Correcting a residual error that is small enough would only disturb the correlation norms.
            self._take_step(point, alpha, trace, tol, corrects_residual=step == 0 or loss_gap > tol / 2)
            previous_error = error
        self._stale_jacobian_cost = np.inf
        return None

    def _compute_correlation(self, theta: Floats) -> Floats:
        """Also round ``theta``, so that its change is exact in the precision of the columns."""
        change = (theta - self._base.theta).astype(self._columns.values.dtype)
        np.add(self._base.theta, change, out=theta)
        return self._base.correlation + self._columns.apply_adjoint(change)

    def _take_step(self, point: _NewtonPoint, alpha: float, trace: float, tol: float, corrects_residual: bool) -> None:
        """Update the unknowns of ``point`` in place."""
        theta, norms, lasso, directions = point.theta, point.group_norms, self._lasso, self._preconditioned_directions
        growth = (len(theta) + trace) / self._trace  # The stale M is rescaled to the current trace.
        lasso.w, lasso.correlation = norms.copy(), growth * point.correlation_norms
        if corrects_residual:
            lasso.correlation += directions @ (error := point.residual_error.astype(np.float32))
            theta += self._apply_inverse(error) / growth
        self._active_set_solver.solve(np.array([growth * alpha]), tol, 50)
        theta -= (lasso.w - norms).astype(np.float32) @ directions / growth
        norms[:] = lasso.w

    def _update_inverse(self, iterate: Iterate, groups: Groups, alpha: float, norms: Floats, trace: float) -> None:
        """Compute ``inv(M)`` over the columns with nonzero coefficients."""
        _, correlation, _, (l1, _, lower, upper) = iterate
        is_free = (np.abs(correlation) > alpha * l1) & np.where(correlation > 0, upper > 0, lower < 0)
        scale = divide_or_zero(np.sqrt(np.abs(norms) / alpha)[groups.labels], groups.weights) * is_free
        (values, rows, outputs, output_count, _), size = self._columns, len(self._problem.target)
        scales = np.zeros((output_count, len(values)), np.float32)
        scales[outputs, rows] = scale
        inverses = []
        for output_scale in scales[:1] if (scales == scales[0]).all() else scales:  # M has a block per output.
            scaled = values[support := np.flatnonzero(output_scale)].astype(np.float32, copy=False)
            scaled *= output_scale[support, None]
            matrix = (scaled.T @ scaled).astype(np.float64)
            matrix.flat[:: len(matrix) + 1] += 1.0
            inverses.append(invert_positive_definite(matrix))
        self._inverses = np.array(inverses, np.float32)
        self._stale_jacobian_cost, self._trace, self._lasso_columns = 0.0, size + trace, None

    def _apply_inverse(self, vectors: Array) -> Array:
        """Multiply a vector, or each row of a matrix, by ``inv(M)``."""
        blocks = vectors.reshape(-1, *self._inverses.shape[:2]).swapaxes(0, 1)
        return (blocks @ self._inverses).swapaxes(0, 1).reshape(vectors.shape)

    def _build_step_lasso(self, iterate: Iterate, groups: Groups, alpha: float) -> None:
        """Build the Schur complement problem, with one variable per group norm or ungrouped coefficient."""
        problem, first, n = self._problem, groups.indices[groups.indptr[:-1]], len(self._problem.target)
        directions = np.zeros((len(first), n), np.float32)
        _compute_group_directions(self._columns, iterate, groups, alpha, directions)
        self._preconditioned_directions = self._apply_inverse(directions)
        gram = (self._preconditioned_directions @ directions.T).astype(np.float64)
        gram.flat[:: len(gram) + 1] *= 1 + _STEP_DAMPING
        fields = zip((1, 0, 0, np.inf), problem.penalty.take(first), strict=True)  # A norm has l1 = 1 on [0, inf).
        penalty = Penalty(*(np.where(groups.weights[first] > 0, value, field) for value, field in fields))
        self._lasso = GramProblem((gram + gram.T) / 2, penalty, np.zeros(len(first)), np.empty(0), problem.target_norm)
        self._active_set_solver, self._lasso_columns = ActiveSetSolver(self._lasso), problem.columns


@vector_kernel
def _evaluate_kkt_conditions(
    iterate: Iterate, groups: Groups, alpha: float, point: _NewtonPoint
) -> tuple[float, float]:
    """From the correlations, write their norms to ``point``, and the coefficients that they imply to ``iterate``.

    Returns the largest relative error of a group's correlation norm, and the trace of ``M - I``.
    """
    (w, correlation, norms, (l1, l2, lower, upper)), (_, weights, indices, indptr) = iterate, groups
    (theta, t, _, correlation_norms), max_error, trace = point, 0.0, 0.0
    residual_scale = (dot(theta, theta, len(theta)) / len(theta)) ** 0.5
    for g in range(len(t)):
        group, square, ratio = indices[indptr[g] : indptr[g + 1]], 0.0, t[g] / alpha
        j = group[0]
        if weights[j] > 0:
            for j in group:
                inverse = 1 / weights[j]
                excess = inverse * minimize_coordinate(correlation[j], alpha * l1[j], 1.0, lower[j], upper[j])
                square, w[j] = square + excess**2, ratio * excess * inverse
                trace += ratio * (norms[j] * inverse) ** 2 * (excess != 0)
            correlation_norms[g] = norm = square**0.5
            max_error = max(max_error, abs(norm / alpha - 1) if t[g] > 0 else norm / alpha - 1)
        else:
            correlation_norms[g], w[j], curvature = correlation[j], t[g], norms[j] ** 2 + alpha * l2[j]
            linear = correlation[j] + norms[j] ** 2 * w[j]
            minimizer = minimize_coordinate(linear, alpha * l1[j], curvature, lower[j], upper[j])
            scale = alpha * l1[j] if l1[j] > 0 else norms[j] * residual_scale
            max_error = max(max_error, abs(minimizer - w[j]) * curvature / scale) if norms[j] > 0 else max_error
    return max_error, trace


@vector_kernel
def _compute_group_directions(columns: _Columns, iterate: Iterate, groups: Groups, alpha: float, out: Array) -> None:
    """Write ``D``: the derivative of the prediction with respect to each group norm."""
    (_, correlation, _, (l1, _, lower, upper)), (_, weights, indices, indptr) = iterate, groups
    values, rows, outputs, _, _ = columns
    factor, n = np.empty(1, values.dtype), values.shape[1]
    for g in range(len(out)):
        square, total = 0.0, out[g]
        for j in indices[indptr[g] : indptr[g + 1]]:
            c, weight = correlation[j], weights[j]
            excess = minimize_coordinate(c, alpha * l1[j], weight, lower[j], upper[j]) if weight > 0 else 1.0
            factor[0] = -excess / (weight * alpha) if weight > 0 else -1.0
            subtract_scaled(total[n * outputs[j] :], factor[0], values[rows[j]], n)
            square += (excess / alpha) ** 2 if weight > 0 else 1.0
        factor[0] = square**-0.5 if square > 0 else 0.0
        for i in range(len(total)):
            total[i] *= factor[0]
