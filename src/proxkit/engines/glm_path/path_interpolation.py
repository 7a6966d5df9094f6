"""Newton steps for many alphas at once, for dense data so large that reading it dominates a step.

A batch has four *knots*: the last solution and three later alphas, which take Newton steps together. Their
coefficients, predictions, residuals and gradients are then interpolated in ``log(alpha)``, which gives every alpha of
the batch a quadratic model without reading the data. The residual of that model at its minimizer is a dual point, as
after any Newton step. So a batch reads the data three or four times, where separate steps read it twice per alpha.

Interpolation only proposes the primal and dual points. Their gap is computed from the data, and an alpha whose gap is
too large becomes a knot itself. There is no line search: where full steps fail, `prox_newton` takes over.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.threads import raise_if_canceled
from proxkit.core.tolerances import estimate_dot_rounding
from proxkit.core.types import Floats, Indices
from proxkit.design.dense import DenseMatrix
from proxkit.engines.glm_path.batched_passes import KNOT_COUNT, KnotRows, NewtonSteps, evaluate_knots, evaluate_steps
from proxkit.engines.glm_path.newton_working_set import NewtonWorkingSet
from proxkit.engines.quadratic.active_set import ActiveSetSolver
from proxkit.engines.quadratic.dual_projection import find_weakly_penalized

_MIN_ENTRIES, _MIN_COLUMNS, _MIN_ASPECT_RATIO = 5 << 19, 16, 10  # Of the working set. A smaller one stays in cache.
_MAX_STEP_COUNT, _MAX_SUBPROBLEM_ITERATIONS = 6, 50
_KNOT_TOL_FACTOR = 10  # A knot is not reported, and the step from the interpolant reduces its error.
_MIN_BATCH_SIZE, _MIN_ALPHA_RATIO = 6, 0.85
_MAX_KNOT_WEIGHT = 10.0  # Unevenly spaced knots would amplify the rounding errors of their predictions.
_INITIAL_SPAN = 0.9  # Of a batch, in log(alpha), at a tolerance of 1e-6.
_SPAN_GROWTH_EXPONENT = 0.125  # Of 1 / alpha. A column that enters later bends the path less.
_MIN_SPAN_FACTOR, _MAX_SPAN_FACTOR = 0.6, 1.35
_GAP_ORDER = 5  # The gap grows with about this power of the span.
_GAP_QUANTILE = 0.7  # The fraction of the alphas that should meet the target gap.
_TARGET_GAP_FRACTION, _MAX_GAP_FRACTION, _SHRINKAGE_GAP_FRACTION = 0.5, 0.85, 0.1  # Of the tolerance.


class PathPoints(NamedTuple):
    """Primal and dual points, with one row or entry per alpha."""

    coefs: Floats
    intercepts: Floats
    iteration_counts: Indices
    losses: Floats
    rounding_errors: Floats
    fenchel_young_gaps: Floats
    dual_norms: Floats
    correlations: Floats
    dual_points: Floats  # Has no columns if nothing will read it.


class StepFailureError(Exception):
    """Full Newton steps did not converge, or most interpolated alphas would need them."""


def can_interpolate(problem: NewtonWorkingSet, alphas: Floats, tol: float) -> bool:
    """Whether reading the working set is the main cost, the grid is fine, and the dual points need no projection."""
    n, size = problem.submatrix.shape
    is_large = n * size >= _MIN_ENTRIES and _MIN_COLUMNS <= size <= min(n // _MIN_ASPECT_RATIO, problem.gram_capacity)
    if not (is_large and problem.can_fuse_passes and isinstance(problem.submatrix, DenseMatrix) and len(alphas) > 1):
        return False
    if not ((alphas[1:] < alphas[:-1]) & (alphas[1:] > _MIN_ALPHA_RATIO * alphas[:-1])).all():
        return False
    is_unpenalized = (problem.thresholds + problem.penalty.l2 == 0) & (problem.get_model().columns.design_norms > 0)
    return not (is_unpenalized | find_weakly_penalized(problem, alphas[-1], tol)).any()


class PathInterpolator:
    """Solves batches of alphas, and adapts their span to the gaps.

    A *point* is a vector of the coefficients and then the intercept. Gradients are negated, and have the same layout.
    """

    def __init__(self, problem: NewtonWorkingSet, tol: float) -> None:
        self._problem, self._tol = problem, tol
        self._solver, self._hessian_version = ActiveSetSolver(problem), -1
        self._span, self._stale_hessian_cost = _INITIAL_SPAN * (tol / 1e-6) ** (1 / _GAP_ORDER), 0.0
        self.pass_count = 0  # Over the data, in the last batch.
        predictions, residuals = np.zeros((2, KNOT_COUNT, len(problem.target)))
        self._rows = KnotRows(predictions, residuals, len(problem.evaluation.workspace))
        # An earlier knot, over all columns of the design, for extrapolation. Its gradient is NaN where unknown.
        self._previous_alpha, self._previous_knot = 0.0, np.zeros((2, problem.design.shape[1] + 1))

    def solve(self, alphas: Floats, start_alpha: float) -> PathPoints:
        """Solve a prefix of ``alphas``, starting from the iterate, which belongs to ``start_alpha``.

        The iterate ends near the last solution. After a `StepFailureError`, it is an arbitrary evaluated point.
        """
        problem, self.pass_count = self._problem, 0
        start_alpha = start_alpha if alphas[0] < start_alpha < alphas[0] * np.exp(self._span / 2) else alphas[0]
        distances = np.log(start_alpha / alphas)
        distances = distances[: max(np.count_nonzero(distances <= self._span), _MIN_BATCH_SIZE)]
        alphas, targets = alphas[: len(distances)], np.linspace(0, distances[-1], KNOT_COUNT)[1:, None]
        knots = np.unique(np.append(alphas[np.abs(distances - targets).argmin(axis=1)], start_alpha))[::-1]
        weights = _compute_lagrange_weights(np.log(knots), np.log(alphas))
        if not np.abs(weights).max() < _MAX_KNOT_WEIGHT:
            raise StepFailureError
        self._points, self._gradients = np.zeros((2, KNOT_COUNT, len(problem) + 1))
        self._solve_knots(knots)
        last, indices = len(knots) - 1, np.append(problem.columns, -1)
        self._previous_alpha, self._previous_knot[0], self._previous_knot[1] = knots[last - 1], 0.0, np.nan
        self._previous_knot[:, indices] = self._points[last - 1], self._gradients[last - 1]

        result, fractions = self._take_steps(alphas, weights)
        self._adapt_span(distances[-1], np.sort(fractions)[int(_GAP_QUANTILE * len(alphas))])
        failed, free_slots = np.flatnonzero(fractions > _MAX_GAP_FRACTION), np.delete(np.arange(KNOT_COUNT), last)
        if len(failed) > _GAP_QUANTILE * max(len(alphas), _MIN_BATCH_SIZE):
            raise StepFailureError
        for first in range(0, len(failed), len(free_slots)):
            self._refine_points(result, failed[first : first + len(free_slots)], alphas, free_slots)
        self._move_to_knot(last)
        return result

    def _adapt_span(self, used_span: float, gap_fraction: float) -> None:
        factor = (_TARGET_GAP_FRACTION / max(gap_fraction, 1e-9)) ** (1 / _GAP_ORDER)
        span = used_span * min(max(factor, _MIN_SPAN_FACTOR), _MAX_SPAN_FACTOR)
        self._span = (span if factor < 1 else max(span, self._span)) * np.exp(_SPAN_GROWTH_EXPONENT * used_span)

    def _solve_knots(self, alphas: Floats) -> None:
        """Make the iterate the first knot, and take Newton steps at the others until they are short."""
        problem, points, gradients = self._problem, self._points, self._gradients
        predictions, (intercept,), residual, _, (loss,), _ = problem.evaluation
        self._rows.predictions[0], self._rows.residuals[0], points[0] = predictions, residual, [*problem.w, intercept]
        gradients[0] = [*problem.submatrix.apply_adjoint(residual)[0], residual[0] @ problem.design.sqrt_weights]
        if self._hessian_version < 0:
            self._update_hessian(0)
        slots, previous_decrease = np.arange(1, len(alphas)), np.inf
        trials = self._minimize_models(alphas[slots], *self._extrapolate_models(alphas))[0]
        for step_count in range(_MAX_STEP_COUNT):
            self._evaluate_knots(slots, trials)
            if step_count == 0 or self._stale_hessian_cost == np.inf:
                self._update_hessian_if_stale(len(alphas) // 2)
            trials = self._minimize_models(alphas[slots], points[slots], gradients[slots])[0]
            steps = (trials - points[slots])[:, :-1]
            decreases = np.einsum("ij,ij->i", steps @ problem.get_gram()[: len(problem), : len(problem)], steps) / 2
            is_pending = ~(decreases <= _KNOT_TOL_FACTOR * self._tol * loss)
            if not is_pending.any():
                return
            if step_count and not decreases.max() < previous_decrease / 5:
                self._stale_hessian_cost = np.inf
            slots, trials, previous_decrease = slots[is_pending], trials[is_pending], decreases.max()
        raise StepFailureError

    def _extrapolate_models(self, alphas: Floats) -> tuple[Floats, Floats]:
        """The base points and gradients for ``alphas[1:]``, on the line from the previous knot through the first."""
        problem, point, gradient = self._problem, self._points[0], self._gradients[0]
        previous_point, previous_gradient = self._previous_knot[:, np.append(problem.columns, -1)]
        distance, distances = np.log(max(self._previous_alpha / alphas[0], 1.0)), np.log(alphas[0] / alphas[1:, None])
        factors = distances / distance if distances[-1] / 10 < distance < 3 * distances[-1] else 0 * distances
        step = point - previous_point
        model_change = np.append(-problem.get_gram()[: len(problem), : len(problem)] @ step[:-1], 0.0)
        change = np.where(np.isnan(previous_gradient), model_change, gradient - previous_gradient)
        return point + factors * step, gradient + factors * change

    def _refine_points(self, result: PathPoints, indices: Indices, alphas: Floats, slots: Indices) -> None:
        """Overwrite the rows ``indices`` of ``result`` by Newton steps from them, until their gaps are small."""
        for step_count in range(_MAX_STEP_COUNT):
            slots = slots[: len(indices)]
            self._evaluate_knots(slots, np.hstack([result.coefs[indices], result.intercepts[indices]]))
            if step_count:
                self._stale_hessian_cost += np.inf if step_count > 1 else 0.0
                self._update_hessian_if_stale(slots[0])
            refined, fractions = self._take_steps(alphas[indices], np.eye(KNOT_COUNT)[slots])
            refined.iteration_counts[:] += result.iteration_counts[indices]
            for target, source in zip(result, refined, strict=True):
                target[indices] = source
            if not len(indices := indices[fractions > _MAX_GAP_FRACTION]):
                return
        raise StepFailureError

    def _evaluate_knots(self, slots: Indices, points: Floats) -> None:
        self._record_pass()
        problem, coefs, intercepts = self._problem, points[:, :-1].copy(), points[:, -1].copy()
        sums = evaluate_knots(self._get_matrix(), problem.datafit.parameters, self._rows, slots, coefs, intercepts)
        self._points[slots], self._gradients[slots] = points, np.c_[sums.correlations, sums.intercept_correlations]
        if not (np.isfinite(self._gradients).all() and sums.losses.max() < 2 * problem.null_loss):
            self._rows.predictions.fill(0.0)  # An unused knot has zero weight, so it must stay finite.
            self._rows.residuals.fill(0.0)
            raise StepFailureError

    def _record_pass(self) -> None:
        raise_if_canceled()
        self.pass_count += 1
        self._stale_hessian_cost += self._problem.costs.sweep + 20 * len(self._problem.target)

    def _get_matrix(self) -> Floats:
        assert isinstance(self._problem.submatrix, DenseMatrix)
        return self._problem.submatrix.array

    def _move_to_knot(self, slot: int) -> None:
        self._problem.move_to(self._points[slot, :-1], self._points[slot, -1:], self._rows.predictions[slot])

    def _update_hessian_if_stale(self, slot: int) -> None:
        """Replace the Hessian once the passes with it have cost as much as a new one."""
        costs = self._problem.costs
        if self._stale_hessian_cost > costs.gram + 2 * costs.sweep + 40 * len(self._problem.target):
            self._update_hessian(slot)

    def _update_hessian(self, slot: int) -> None:
        self._move_to_knot(slot)
        self._problem.update_hessian()
        self._stale_hessian_cost = 0.0

    def _minimize_models(self, alphas: Floats, points: Floats, gradients: Floats) -> tuple[Floats, Indices]:
        """Return the minimizers of the models with these gradients at ``points``, and their iteration counts."""
        problem, size, whitening = self._problem, len(self._problem), self._problem.hessian_weights.intercept_whitening
        if self._hessian_version != problem.version:
            self._solver.reset_factor()
        self._hessian_version, coupling = problem.version, problem.get_model().columns.intercept_coupling[:, 0]
        gram, minimizers, counts = problem.get_gram()[:size, :size], points.copy(), np.empty(len(alphas), np.intp)
        for index, (point, gradient) in enumerate(zip(minimizers, gradients, strict=True)):
            whitened = whitening[0, 0] * gradient[-1]
            problem.correlation[:] = gradient[:-1] - whitened * coupling - gram @ (problem.w - point[:-1])
            tol = _SHRINKAGE_GAP_FRACTION * self._tol
            _, (counts[index],), is_solved = self._solver.solve(alphas[index:][:1], tol, _MAX_SUBPROBLEM_ITERATIONS)
            if not is_solved:
                raise StepFailureError
            point[-1] += whitening[0, 0] * (whitened - coupling @ (problem.w - point[:-1]))
            point[:-1] = problem.w
        return minimizers, np.maximum(counts, 1)

    def _take_steps(self, alphas: Floats, weights: Floats) -> tuple[PathPoints, Floats]:
        """Step from these combinations of the knots. Also return each Fenchel-Young gap relative to the tolerance."""
        problem, base_points, gradients = self._problem, weights @ self._points, weights @ self._gradients
        self._record_pass()
        points, counts = self._minimize_models(alphas, base_points, gradients)
        coefs, changes, (curvatures, sqrt_weights, _, _) = (
            points[:, :-1].copy(),
            points - base_points,
            problem.hessian_weights,
        )
        scalings = self._select_dual_scalings(np.einsum("ij,ij->i", coefs, gradients[:, :-1]))
        steps = NewtonSteps(weights, changes[:, :-1].copy(), changes[:, -1].copy(), scalings)
        thetas = np.empty((len(alphas), 0 if problem.has_all_features else len(sqrt_weights)))
        sums = evaluate_steps(self._get_matrix(), problem.datafit.parameters, self._rows, curvatures[0], steps, thetas)
        norms = np.sqrt(sums.squared_norms)
        fractions = sums.fenchel_young_gaps / (
            self._tol * (sums.losses + alphas * [*map(problem.compute_penalty, coefs)])
        )
        is_valid = np.isfinite(fractions) & np.isfinite(sums.losses)
        if problem.design.is_centered:  # A dual point must be orthogonal to the intercept's column.
            rounding = estimate_dot_rounding(len(sqrt_weights)) * np.linalg.norm(sqrt_weights)
            is_valid &= np.abs(sums.intercept_correlations) <= rounding * norms
        scalars = counts, sums.losses, sums.rounding_errors, sums.fenchel_young_gaps, norms
        return PathPoints(coefs, points[:, -1:], *scalars, sums.correlations, thetas), np.where(
            is_valid, fractions, np.inf
        )

    def _select_dual_scalings(self, pairings: Floats) -> Floats:
        """Shrinking a dual point absorbs the errors of a single-precision Hessian in its correlations.

        It adds to the gap the same fraction of ``pairings``, the products of coefficients and correlations, and a term
        of second order. The certificate would shrink it too, but at that fraction of the whole loss.
        """
        allowed_gap = _SHRINKAGE_GAP_FRACTION * self._tol * self._problem.evaluation.value[0]
        shrinkage = np.minimum(divide_or_zero(allowed_gap, np.abs(pairings)), _SHRINKAGE_GAP_FRACTION * self._tol**0.5)
        return 1 - shrinkage * self._problem.has_float32_gram


def _compute_lagrange_weights(nodes: Floats, points: Floats) -> Floats:
    """One row per point, padded with zeros to `KNOT_COUNT` columns."""
    weights = np.zeros((len(points), KNOT_COUNT))
    for index, node in enumerate(nodes):
        others = np.delete(nodes, index)
        weights[:, index] = np.prod((points[:, None] - others) / (node - others), axis=1)
    return weights
