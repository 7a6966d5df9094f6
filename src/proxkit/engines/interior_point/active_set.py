"""A primal-dual active-set method, which re-solves a piecewise linear-quadratic problem after a small change.

Each step minimizes over one face, and then moves every piece whose sign condition fails to the adjacent face. It
converges only from a nearby solution, and then in fewer and cheaper steps than a warm interior-point run.

References
----------
Hintermüller, Ito and Kunisch (2002), The primal-dual active set strategy as a semismooth Newton method.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.types import Floats
from proxkit.engines.interior_point.iteration import Iterate, Regularization, StepOptions
from proxkit.engines.interior_point.newton_system import NewtonSystem
from proxkit.engines.interior_point.pieces import NEGLIGIBLE_FRACTION, Pieces, PieceState
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.engines.interior_point.terms import Scales

REGULARIZATION, _SIGN_RTOL = 1e-9, 1e-9  # Relative to the scales.
_MAX_FACTORIZATIONS = 10


class _FacePoint(NamedTuple):
    x: Floats
    z: Floats  # The arguments of the pieces.
    u: Floats


class ActiveSetRun:
    """``signs`` is -1 where ``u`` is at its lower bound, 1 at its upper bound, and 0 between them."""

    def __init__(
        self, form: StandardForm, term: Pieces, system: NewtonSystem, scales: Scales, dual_regularization: float
    ) -> None:
        self._form, self._term, self._system, self._scales = form, term, system, scales
        ratio = scales.dual / scales.primal
        self._regularization = Regularization(REGULARIZATION * ratio, dual_regularization / ratio, ratio)

    def find_optimal_iterate(self, x: Floats, previous: PieceState, options: StepOptions) -> Iterate | None:
        """Return an iterate on a face that meets all sign conditions, or None if the method does not converge."""
        term, is_at_bound = self._term, previous.primal * self._regularization.reference_weight > previous.dual
        signs, point = 1.0 * is_at_bound[1] - is_at_bound[0], self._create_point(x, previous.u)
        # Without curvature, a face next to the optimal one has no minimizer.
        has_curvature, max_change_count = self._form.hessian is not None or term.curvatures.any(), len(signs)
        for step_index in range(_MAX_FACTORIZATIONS if has_curvature else 1):
            weights = self._factorize_face(signs)
            u = np.where(signs < 0, term.lower, np.where(signs > 0, term.upper, point.u))
            point = self._take_newton_step(point._replace(u=u), weights)
            if not (change_count := np.count_nonzero((new_signs := self._update_signs(point, signs)) != signs)):
                # Two more steps remove the error of the regularization.
                point = self._take_newton_step(self._take_newton_step(point, weights), weights)
                return self._build_iterate(point, signs, options)
            if change_count > max_change_count:
                break
            signs, max_change_count = new_signs, int(change_count) * (3 if step_index == 0 else 1) + 2
        return None

    def _create_point(self, x: Floats, u: Floats) -> _FacePoint:
        return _FacePoint(x, self._term.compute_arguments(self._form.A.apply_forward(x)), u)

    def _factorize_face(self, signs: Floats) -> Floats:
        primal, dual, ratio = self._regularization
        weights = (signs == 0) / np.maximum(self._term.curvatures, dual)
        row_weights = np.maximum(self._form.sum_duals([weights]), 1e-30 * ratio)
        self._system.factorize_uncoupled(np.full(self._form.A.shape[1], primal), row_weights, ratio)
        return weights

    def _take_newton_step(self, point: _FacePoint, weights: Floats) -> _FacePoint:
        form, term, (x, z, u) = self._form, self._term, point
        gradient = form.quadratic.compute_value_and_gradient(x)[1] + form.A.apply_adjoint(form.sum_duals([u]))
        residual = z - term.curvatures * u
        dx, dz = self._system.solve_system(-gradient, form.sum_duals([weights * residual]), 0)
        return self._create_point(x + dx, u + weights * (residual + dz[term.rows]))

    def _update_signs(self, point: _FacePoint, signs: Floats) -> Floats:
        term, (primal_margin, dual_margin) = self._term, (_SIGN_RTOL * scale for scale in self._scales)
        exceeded_bounds = 1.0 * (point.u > term.upper + dual_margin) - (point.u < term.lower - dual_margin)
        is_consistent = signs * (point.z - term.curvatures * point.u) >= -primal_margin
        return np.where(signs == 0, exceeded_bounds, signs * is_consistent)

    def _build_iterate(self, point: _FacePoint, signs: Floats, options: StepOptions) -> Iterate:
        term, (min_primal, min_dual) = self._term, (NEGLIGIBLE_FRACTION * scale for scale in self._scales)
        u, is_at_bound = term.project_dual(point.u), np.array([signs < 0, signs > 0])
        dual = np.array([u - term.lower, term.upper - u])
        primal = is_at_bound * np.abs(point.z - term.curvatures * u) + min_primal
        has_bound = np.isfinite(dual)
        state = PieceState(term, primal * has_bound, np.where(has_bound, dual + min_dual, 0.0), u)
        state.is_primal_vanishing = ~is_at_bound
        iterate = Iterate(self._system, self._form.quadratic, [state], point.x, options)
        iterate.linearize(self._regularization)
        return iterate
