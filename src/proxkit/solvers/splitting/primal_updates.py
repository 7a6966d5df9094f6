"""The two primal updates of the splitting methods: a prox and a gradient step (PD3O), or a linear solve (ADMM).

Each maps the flat vectors ``z`` and ``sum_i A_i' y_i`` to the argument of the prox of ``g``, the primal point ``x``
and the next ``z``.

References
----------
Yan (2018), A new primal-dual algorithm for minimizing the sum of three functions with a linear operator.
Chambolle and Pock (2011), A first-order primal-dual algorithm for convex problems with applications to imaging.
"""

import math

from proxkit.backends import get_backend
from proxkit.core.arrays import (
    broadcast_like,
    compute_inner,
    compute_maximum,
    compute_nonnegative_max,
    divide_or_zero,
    get_namespace,
    norm,
)
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.elastic_net import ZERO_FUNCTION
from proxkit.linops.operators import estimate_max_eigenvalue
from proxkit.solvers.splitting.flat_space import FlatSpace
from proxkit.solvers.splitting.linear_system import PenalizedSystem
from proxkit.solvers.splitting.scaling import ScaledBlock
from proxkit.solvers.splitting.term_assignment import PD3OTerms

type PrimalUpdate = PD3OUpdate | ADMMUpdate


class PD3OUpdate:
    """``x = prox_g(z - step * A'y, step)``, then ``z = x - step * grad f(x)``. The prox includes a diagonal quadratic.

    PD3O reduces to Chambolle-Pock if ``f = 0``, to Davis-Yin if ``A = I``, and to Douglas-Rachford if both hold.
    """

    system = None

    def __init__(self, terms: PD3OTerms, blocks: list[ScaledBlock], space: FlatSpace, step: float | None) -> None:
        f, g, x = terms.smooth_term, terms.proximable_term, space.example
        self._f, self.proximable_term, self._terms, self._fixed_step, self.space = f, g, terms, step, space
        is_diagonal = (g.traits.is_separable or terms.metric is not None) and step is None
        is_quadratic = f.traits.is_quadratic
        self._majorants = [block.compute_majorant(x, is_diagonal) for block in blocks]
        # The metric in which each block limits the primal step.
        self.primal_weights = [
            weights if is_diagonal or isinstance(weights, float) else compute_nonnegative_max(weights)
            for weights in (block.column_weights for block in blocks)
        ]
        # Monitoring the curvature would synchronize a device in every step, so a Lipschitz constant replaces it there.
        has_bound = is_quadratic or (get_backend(x).is_asynchronous and f.get_gradient_lipschitz_constant() is not None)
        self._monitors_curvature = step is None and not has_bound
        diagonal = f.compute_hessian_diagonal(x) if is_diagonal and (is_quadratic or not has_bound) else None
        self._hessian_diagonal: Array = diagonal if diagonal is not None and compute_nonnegative_max(diagonal) else 1.0
        self.has_gradient = not f.traits.is_zero
        self._curvature_scale = self._estimate_curvature_scale(x) if self.has_gradient and step is None else 0.0
        self._previous_evaluation: tuple[Array, Array] | None = None
        self.is_step_too_large = False  # Set when f shows more curvature than the step size allows.
        self.inverse_step_size: Array = 1.0

    @property
    def curvatures(self) -> Array:
        """The diagonal of the Hessian of all smooth terms, or a majorant of it."""
        terms = self._terms
        curvatures = self._curvature_scale * self._hessian_diagonal + terms.ridge + terms.block_curvatures
        return curvatures if terms.metric is None else curvatures + terms.metric

    def _estimate_curvature_scale(self, x: Array) -> float:
        """Return the largest eigenvalue of the Jacobi-scaled Hessian, from finite differences of the gradient."""
        f, diagonal = self._f, self._hessian_diagonal
        if isinstance(diagonal, float) and (lipschitz := f.get_gradient_lipschitz_constant()) is not None:
            return lipschitz
        scales, gradient = divide_or_zero(1.0, diagonal) ** 0.5, f.compute_subgradient(x)
        h = (max(norm(scales * gradient), norm(x * diagonal**0.5)) or 1.0) * (1.0 if f.traits.is_quadratic else 1e-4)
        scale = estimate_max_eigenvalue(
            lambda v: scales * (f.compute_subgradient(x + h * scales * v) - gradient) / h, x
        )
        return scale if math.isfinite(scale) else 1.0

    def set_rhos(self, rhos: list[float]) -> None:
        self.inverse_step_size = inverse = self._compute_inverse_step_size(rhos)
        # Completing the square turns the diagonal quadratic into a shorter step from a shifted argument.
        space, self._prox_step = self.space, 1 / (inverse + self._terms.ridge)
        self._z_factor, self._adjoint_factor, self._gradient_factor = map(
            space.flatten_weights, (inverse * self._prox_step, -self._prox_step, -1 / inverse)
        )
        self._offset = space.flatten_offset(self._prox_step * self._terms.linear_coefficient)
        self._compute_prox = space.build_prox(self.proximable_term, self._prox_step)

    def _compute_inverse_step_size(self, rhos: list[float]) -> Array:
        if self._fixed_step is not None:
            return 1 / self._fixed_step
        inverse = sum(rho * majorant for rho, majorant in zip(rhos, self._majorants, strict=True))
        # PD3O bounds the step size by the operators and by f separately.
        inverse = compute_maximum(inverse, self._curvature_scale * self._hessian_diagonal)
        if (metric := self._terms.metric) is not None:
            return metric * compute_nonnegative_max(inverse / metric)
        # A variable that occurs in no term may have any step size.
        if isinstance(inverse, float):
            return inverse or 1.0
        return get_namespace(inverse).where(inverse > 0, inverse, compute_nonnegative_max(inverse) or 1.0)

    def update_primal(self, z: Array, adjoint: Array) -> tuple[Array, Array, Array]:
        argument = self.space.combine(self._z_factor, z, self._adjoint_factor, adjoint, -1.0, self._offset)
        x = self._compute_prox(argument)
        return argument, x, self.take_gradient_step(x)

    def take_gradient_step(self, x: Array) -> Array:
        if not self.has_gradient:
            return x
        gradient = self._f.compute_subgradient(point := self.space.restore(x))
        if self._monitors_curvature:
            self._check_cocoercivity(point, gradient)
        return self.space.combine(1.0, x, self._gradient_factor, self.space.flatten(gradient))

    def compute_subgradient(self, argument: Array, x: Array) -> Array:
        """Return the subgradient of ``g`` at ``x`` that its prox found."""
        return self.space.restore(argument - x) / self._prox_step

    def _check_cocoercivity(self, x: Array, gradient: Array) -> None:
        """Increase the curvature estimate if the last two gradients are not cocoercive for the step size."""
        previous, self._previous_evaluation = self._previous_evaluation, (x, gradient)
        if previous is None or not norm(dx := x - previous[0]) > 1e-10 * norm(x):
            return
        change = gradient - previous[1]
        curvature = compute_inner(dx, change)
        if not compute_inner(change, change / self.inverse_step_size) <= 1.3 * abs(curvature):
            squared_norm = compute_inner(change, divide_or_zero(change, broadcast_like(self._hessian_diagonal, abs(x))))
            self._curvature_scale = max(2 * self._curvature_scale, min(squared_norm / abs(curvature or 1), 1e300))
            self.is_step_too_large = True


class ADMMUpdate:
    """``x = z - (H + sum_i rho_i A_i' W_i A_i)^-1 (grad f(z) + A'y)``, for a quadratic ``f`` with Hessian ``H``.

    This minimizes the augmented Lagrangian over ``x``. The matrix is factorized once for each set of ``rho``.
    """

    has_gradient = is_step_too_large = False
    proximable_term = ZERO_FUNCTION

    def __init__(self, f: Function, system: PenalizedSystem, blocks: list[ScaledBlock], space: FlatSpace) -> None:
        self.primal_weights = [block.column_weights for block in blocks]
        self._f, self.system, self.space, self.curvatures = f, system, space, system.curvatures
        self.inverse_step_size: Array = 1.0

    def set_rhos(self, rhos: list[float]) -> None:
        self.inverse_step_size = self.system.factorize(rhos)

    def update_primal(self, z: Array, adjoint: Array) -> tuple[Array, Array, Array]:
        gradient = self.space.restore(adjoint)
        if not self._f.traits.is_zero:
            gradient = gradient + self._f.compute_subgradient(self.space.restore(z))
        x = z - self.space.flatten(self.system.solve(gradient))
        return x, x, x

    def take_gradient_step(self, x: Array) -> Array:
        return x

    def compute_subgradient(self, argument: Array, x: Array) -> Array:
        return 0.0
