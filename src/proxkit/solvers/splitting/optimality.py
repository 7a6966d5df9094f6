"""The scale-free KKT residual of a primal-dual point.

Error model
-----------
Let ``r`` be the gradient of the Lagrangian, ``F`` the magnitude of the objective, and ``c`` the diagonal of the Hessian
of ``f``. By convexity, the objective exceeds its minimum by at most the Fenchel-Young gaps plus ``r'(x - x*)``. The
minimizer ``x*`` is unknown, so ``|x|`` replaces ``|x - x*|``: the result is an estimate, not a bound. Hence each entry
of ``r`` must also be small against the terms that it sums.

- Those terms all vanish for an unpenalized variable, so their scale needs a floor. A Newton step in entry ``j`` lowers
  the objective by ``r_j^2 / (2 c_j)``, which makes ``sqrt(F c_j)`` the size of a gradient that matters.
- Rounding errors are subtracted first, or a small ``tol`` could never be met. A prox gives its subgradient as
  ``(v - x) / step``, so rounding ``x`` perturbs ``r`` by about ``eps |x| / step``.
- That allowance grows with the penalty parameters, and could hide a true residual. It is therefore capped at the
  rounding error of the gradient of ``f``, ``eps c |x|``, plus a small fraction of the entry's scale.
- The cap is lifted if ``F`` is itself rounding error, as in an exact fit, since no relative test can pass then.

The numerical factors below are heuristic margins; they do not follow from this argument.
"""

import functools
import math
from typing import NamedTuple

from proxkit.backends import get_backend
from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import (
    broadcast_like,
    clip,
    compute_inner,
    compute_maximum,
    compute_nonnegative_max,
    divide_or_zero,
    norm,
)
from proxkit.core.result import State
from proxkit.core.tolerances import EPS, EXACT_FIT_RTOL, ROUNDING_RTOL
from proxkit.core.types import Array
from proxkit.functions.base import Function, has_user_callable
from proxkit.functions.elastic_net import ElasticNetFunction
from proxkit.functions.rounding_error import propagate_rounding_error
from proxkit.solvers.newton_decrement import StationaryPoint
from proxkit.solvers.splitting.scaling import ScaledBlock
from proxkit.solvers.stationarity import ResidualVerifier, is_diverging

_MIN_SCALE_DIVISOR = 30  # The scale of an entry of r is at least sqrt(F c) divided by this.
_MAX_NOISE_FRACTION = 1e-4  # Of an entry's scale, in the cap on its rounding allowance.
_REFINEMENT_STEP_FACTOR = 1e16
_GAP_SAFETY_FACTOR = 3  # The first-order terms only estimate the error.


class KKTPoint(NamedTuple):
    x: Array
    subgradient: Array  # Of g, at x.
    duals: list[Array]  # y_i, a subgradient of h_i at z_i.
    block_points: list[Array]  # z_i, the result of the prox of h_i; it converges to A_i x - b_i.


class KKTResidual:
    """The largest of three relative residuals of ``f(x) + g(x) + sum_i h_i(A_i x - b_i)``.

    - Primal feasibility: the violation of each constraint block, relative to the magnitude of its terms.
    - Stationarity: each entry of the gradient of the Lagrangian, relative to the magnitude of its terms.
    - Complementarity: the Fenchel-Young gaps of the dual variables, relative to the objective.
    """

    def __init__(
        self, problem: CompositeProblem, f: Function, g: Function, blocks: list[ScaledBlock], has_gap: bool
    ) -> None:
        self._problem, self._objective, self._f, self._g, self.blocks = problem, problem.objective, f, g, blocks
        self._verifier, self._previous_x = ResidualVerifier(problem, f, has_gap), problem.x0
        self._max_magnitudes: Array = 0.0
        is_unshifted = isinstance(g, ElasticNetFunction) or g.traits.is_zero
        self._may_have_shift = g.traits.is_separable and not is_unshifted and not has_user_callable(g)

    def build_state(self, x: Array, block_points: list[Array], residual: float | None = None) -> State:
        """Outside the domain of a barrier, the objective is evaluated with ``z_i`` in place of ``A_i x - b_i``."""
        if not math.isfinite(fun := self._objective.compute_value(x)):
            pairs = zip(self.blocks, block_points, strict=True)
            blocks_value = sum(block.term.outer_function.compute_value(z) for block, z in pairs)
            fun = self._f.compute_value(x) + self._g.compute_value(x) + blocks_value
        return State(x, fun, residual, violation=self._objective.compute_violation(x))

    def evaluate_point(self, point: KKTPoint, inverse_step_size: Array, curvatures: Array) -> State:
        """Apply the module's error model. ``curvatures`` is the diagonal of the Hessian of ``f``."""
        x, state = point.x, self.build_state(point.x, point.block_points)
        point = point._replace(subgradient=self._refine_subgradient(point, inverse_step_size))
        self._max_magnitudes = compute_maximum(self._max_magnitudes, abs(x))
        x_scales = abs(x) + 1e-6 * self._max_magnitudes  # So that a solution at zero has a scale too.
        objective_scale = self._problem.get_objective_scale(state.fun)
        min_scales = (objective_scale * curvatures) ** 0.5 / _MIN_SCALE_DIVISOR
        gradient, scales = self._compute_lagrangian_gradient(point, min_scales)
        residual = self._compute_primal_residual(point, x_scales)
        has_overflow = not math.isfinite(norm(scales) * norm(x_scales) + objective_scale)  # A ratio would be zero.
        if has_overflow or is_diverging(self._problem, x, state.fun, abs(gradient) + EPS * curvatures * abs(x)):
            residual = 1.0
        elif not self._objective.traits.is_indicator:
            gap, gap_magnitude = self._compute_complementarity(point)
            gradient_noise, value_noise = ROUNDING_RTOL * inverse_step_size * x_scales, ROUNDING_RTOL * gap_magnitude
            # `value_noise` is a cheap overestimate, so the row-by-row rounding error decides.
            is_exact_fit = objective_scale <= value_noise and objective_scale <= self._estimate_fit_error(x)
            if not is_exact_fit:  # Only a minimum of zero needs the full rounding allowances.
                max_noise = ROUNDING_RTOL * curvatures * x_scales + _MAX_NOISE_FRACTION * scales
                gradient_noise = clip(broadcast_like(gradient_noise, scales), None, max_noise)
                value_noise = EPS * gap_magnitude + ROUNDING_RTOL * abs(state.fun)
            errors = clip(abs(gradient) - gradient_noise, 0.0)
            gap = max(gap + compute_inner(errors, abs(x)) - value_noise, 0.0)
            residual = max(residual, _GAP_SAFETY_FACTOR * divide_or_zero(gap, objective_scale + gap))
            stationarity = compute_nonnegative_max(divide_or_zero(errors, scales + errors))
            if residual <= self._problem.tol and not is_exact_fit:
                describe_point = functools.partial(self._build_stationary_point, point, objective_scale, gradient)
                stationarity = self._verifier.verify_residual(stationarity, scales, describe_point)
            residual = max(residual, stationarity)
        self._previous_x = x
        return state._replace(residual=residual if math.isfinite(residual) else 1.0)

    def compute_error_terms(self, point: KKTPoint) -> tuple[float, Array, float]:
        """Return the sum of the Fenchel-Young gaps, the gradient of the Lagrangian, and the primal residual."""
        x, gap = point.x, 0.0
        gradient = self._f.compute_subgradient(x) + point.subgradient
        for (term, *_), y, z in zip(self.blocks, point.duals, point.block_points, strict=True):
            h, image = term.outer_function, term.apply_affine_map(x)
            gap += abs(h.compute_value(image) - h.compute_value(z) - compute_inner(y, image - z))
            gradient = gradient + term.apply_adjoint(y, x)
        return gap, gradient, self._compute_primal_residual(point, abs(x))

    def _refine_subgradient(self, point: KKTPoint, inverse_step_size: Array) -> Array:
        """A prox loses a step below the rounding error of a large shift. A much longer step recovers the slope."""
        subgradient = broadcast_like(point.subgradient, point.x)
        if not self._may_have_shift:
            return subgradient
        step = _REFINEMENT_STEP_FACTOR / inverse_step_size
        argument = point.x + step * subgradient
        return (argument - self._g.compute_prox(argument, step)) / step

    def _estimate_fit_error(self, x: Array) -> float:
        return propagate_rounding_error(self._objective, x, EXACT_FIT_RTOL)

    def _compute_lagrangian_gradient(self, point: KKTPoint, min_scales: Array) -> tuple[Array, Array]:
        """Return ``grad f(x) + subgradient + sum_i A_i' y_i``, and the magnitude of its terms in each entry."""
        gradient, subgradient = self._f.compute_subgradient(point.x), point.subgradient
        total, scales = gradient + subgradient, abs(gradient) + abs(subgradient) + min_scales
        coupled_scale = 0.0 if self._g.traits.is_separable else compute_nonnegative_max(abs(subgradient))
        for block, y in zip(self.blocks, point.duals, strict=True):
            total = total + block.term.apply_adjoint(y, point.x)
            if block.term.A is None and not block.term.outer_function.traits.is_separable:
                scales, coupled_scale = scales + abs(y), coupled_scale + norm(y)
            else:
                scales = scales + block.column_weights**0.5 * block.measure_dual_norm(y)
        # A non-separable term says little about the units of any one entry.
        return total, scales + 1e-4 * coupled_scale

    def _compute_primal_residual(self, point: KKTPoint, x_scales: Array) -> float:
        """`certify_solution` later tests each row separately, and the domains of the user's callables."""
        residual = 0.0
        for block, z in zip(self.blocks, point.block_points, strict=True):
            (h, _, b), measure = block.term, block.measure_image_norm
            if h.traits.has_restricted_domain and h.compute_violation(image := block.term.apply_affine_map(point.x)):
                magnitude = max(block.measure_primal_norm(x_scales), measure(z + b), measure(broadcast_like(b, z)))
                ratio = divide_or_zero(measure(image - z), magnitude) if math.isfinite(magnitude) else 1.0
                residual = max(residual, ratio)
        return residual

    def _compute_complementarity(self, point: KKTPoint) -> tuple[float, float]:
        """Return the sum of the Fenchel-Young gaps of the blocks, and the magnitude of its terms."""
        total_gap = total_magnitude = 0.0
        for block, y, z in zip(self.blocks, point.duals, point.block_points, strict=True):
            gap, magnitude = block.term.compute_fenchel_young_gap(point.x, y, z)
            total_gap, total_magnitude = total_gap + gap, total_magnitude + magnitude
        return total_gap, total_magnitude

    def _build_stationary_point(self, point: KKTPoint, objective_scale: float, gradient: Array) -> StationaryPoint:
        x, magnitudes, weighted_terms = point.x, abs(point.subgradient), []
        for block, y in zip(self.blocks, point.duals, strict=True):
            if block.term.outer_function.traits.is_smooth:
                continue
            if block.term.A is None:
                magnitudes = magnitudes + abs(y)
            elif get_backend(x).is_host:
                # In the rows where it is not zero, a dual variable y acts like a curvature of |y|^2 / objective.
                curvature = divide_or_zero(block.measure_dual_norm(y) ** 2, objective_scale)
                weighted_terms.append((block.term._replace(b=0.0), block.row_weights * (y != 0) * curvature))

        def apply_penalty_hessian(v: Array) -> Array:
            return sum((term.apply_adjoint(w * term.apply_affine_map(v), v) for term, w in weighted_terms), 0 * v)

        is_free = (magnitudes == 0) | (x != self._previous_x)
        return StationaryPoint(x, objective_scale, 0.0, gradient, magnitudes, is_free, apply_penalty_hessian)
