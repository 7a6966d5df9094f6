"""Mehrotra's predictor-corrector iteration, with Gondzio's correctors and proximal regularization.

References
----------
Mehrotra (1992), On the implementation of a primal-dual interior point method.
Gondzio (1996), Multiple centrality corrections in a primal-dual method for linear programming.
Friedlander and Orban (2012), A primal-dual regularized interior-point method for convex quadratic programs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proxkit.core.types import Floats
from proxkit.engines.interior_point.newton_system import REFINEMENT_RTOL, NewtonSystem
from proxkit.engines.interior_point.problem import DiagonalQuadratic, QuadraticTerm
from proxkit.engines.interior_point.terms import Centering, Linearization, TermState
from proxkit.linalg.kkt.base import KKTScaling

AFFINE_SCALING, NO_CENTERING = Centering(0.0, 1.0, 0.0), Centering(0.0, 0.0, 0.0)
_MIN_RELATIVE_WEIGHT = 1e-30
_FORCING_FACTOR = 1e-4  # The relative residual of a solve, over the predicted ratio of complementarities.
_SHORT_STEP_LENGTH = 0.5  # A shorter step gets Gondzio correctors.


class StepOptions(NamedTuple):
    has_equal_lengths: bool  # Of the primal and the dual step.
    max_correctors: int = 3
    max_refinements: int = 5


class Regularization(NamedTuple):
    """Proximal terms, which perturb the step but not the solution."""

    primal: float  # Added to the Hessian.
    dual: float  # The reciprocal of the weight of an equation.
    reference_weight: float = 1.0  # The typical ratio of a dual variable to a primal one.


NO_REGULARIZATION = Regularization(0.0, 0.0, 0.0)  # Requires a term on every row, and solves without refinement.


class Direction(NamedTuple):
    """The step of ``x``, and the reciprocals of the step lengths at which a slack reaches its boundary."""

    dx: Floats
    inverse_primal_length: float
    inverse_dual_length: float

    def compute_lengths(self, fraction_to_boundary: float = 1.0) -> tuple[float, float]:
        tau = fraction_to_boundary
        return tau / max(self.inverse_primal_length, tau), tau / max(self.inverse_dual_length, tau)


class Iterate:
    """``x`` and the states of the terms, with their residuals. Call `linearize` after changing either."""

    def __init__(
        self, system: NewtonSystem, quadratic: QuadraticTerm | DiagonalQuadratic, states: Sequence[TermState],
        x: Floats, options: StepOptions,
    ) -> None:  # fmt: skip
        self.system, self.quadratic, self.states, self.x, self.options = system, quadratic, states, x, options
        self.degree = max(sum(state.degree for state in states), 1)

    def linearize(self, regularization: Regularization) -> None:
        self.regularization, self.z, self._is_factorized = regularization, self.system.A.apply_forward(self.x), False
        self.y, self.row_weights = linearization = Linearization(np.zeros(len(self.z)), np.zeros(len(self.z)))
        self.objective, gradient = self.quadratic.compute_value_and_gradient(self.x)
        self.complementarity = self.primal_residual = 0.0
        for state in self.states:
            progress = state.linearize(self.z, regularization.dual, linearization)
            self.complementarity += progress.complementarity
            self.objective += progress.objective
            self.primal_residual = max(self.primal_residual, progress.primal_residual)
        self.dual_residual = gradient + self.system.A.apply_adjoint(self.y)
        self._max_dual_residual = np.abs(self.dual_residual).max()

    def get_residuals(self) -> Floats:
        """The complementarity, and the largest dual and primal residuals."""
        return np.array([self.complementarity, self._max_dual_residual, self.primal_residual])

    def factorize(self) -> None:
        """Factorize the system of the last linearization, once. Raises `numpy.linalg.LinAlgError` on a breakdown."""
        if self._is_factorized:
            return
        primal, _, reference_weight = self.regularization
        weights, diagonal = self.row_weights, np.empty(len(self.x))
        diagonal.fill(primal)
        if reference_weight:
            weights = np.maximum(weights, _MIN_RELATIVE_WEIGHT * reference_weight)
        values = coupling_weights = weights[:0]
        if coupled := [state for state in self.states if len(state.coupling_weights)]:
            values = np.concatenate([state.coupling_values for state in coupled])
            coupling_weights = np.concatenate([state.coupling_weights for state in coupled])
        self.system.factorize(KKTScaling(diagonal, weights, values, coupling_weights), reference_weight)
        self._is_factorized = True

    def compute_direction(
        self, centering: Centering | None, dual_residual: Floats, residual_factor: float = 1.0,
        rtol: float = REFINEMENT_RTOL,
    ) -> Direction:  # fmt: skip
        """Set the steps of the states. ``centering=None`` keeps their targets, and ``rtol=inf`` skips refinement."""
        self.factorize()
        rhs = np.zeros(len(self.z))
        for state in self.states:
            if centering is not None:
                state.set_centering(centering)
            state.add_rhs(residual_factor, rhs)
        dx, dz = self.system.solve_system(
            -dual_residual, rhs, self.options.max_refinements if rtol < math.inf else 0, rtol
        )
        primal = dual = 0.0
        for state in self.states:
            inverse_primal, inverse_dual = state.recover_step(dz)
            primal, dual = max(primal, inverse_primal), max(dual, inverse_dual)
        if self.options.has_equal_lengths:
            primal = dual = max(primal, dual)
        return Direction(dx, primal, dual)

    def take_step(self, max_relative_residual: float = np.inf) -> None:
        """Take one predictor-corrector step, or raise `numpy.linalg.LinAlgError` and change nothing."""
        mu, reduction, second_order = 0.0, 0.0, 0.0
        if self.complementarity > 0:  # The progress of the affine-scaling direction sets the centering parameter.
            lengths = self.compute_direction(AFFINE_SCALING, self.dual_residual, rtol=math.inf).compute_lengths()
            predicted = sum(state.predict_complementarity(*lengths) for state in self.states)
            reduction = min(max(predicted / self.complementarity, 0.0), 1.0)
            # The second-order term of a very short predictor step is huge, and would cause divergence.
            mu, second_order = reduction**3 * self.complementarity / self.degree, min(10 * min(lengths), 1.0)
        rtol = max(_FORCING_FACTOR * min(reduction, 0.1), REFINEMENT_RTOL)
        direction = self.compute_direction(Centering(mu, 1.0, second_order), self.dual_residual, rtol=rtol)
        if self.system.relative_residual > max_relative_residual:
            raise np.linalg.LinAlgError("the factorization is inaccurate")
        direction = self._apply_gondzio_correctors(mu, direction, rtol if self.system.needs_refinement else math.inf)
        if not np.abs(direction.dx).max() + direction.inverse_primal_length + direction.inverse_dual_length < np.inf:
            raise np.linalg.LinAlgError("the Newton step is not finite")
        primal_length, dual_length = direction.compute_lengths(1 - min(max(reduction, 1e-4), 0.01))
        for state in self.states:
            if (length := state.limit_step_length(primal_length, self.complementarity)) < primal_length:
                primal_length = dual_length = length
        for state in self.states:
            state.apply_step(primal_length, dual_length)
        self.x = self.x + primal_length * direction.dx

    def _apply_gondzio_correctors(self, mu: float, direction: Direction, rtol: float) -> Direction:
        """Recenter outlying complementarity products, which would shorten this step and every later one."""
        for _ in range(self.options.max_correctors):
            primal_length, dual_length = direction.compute_lengths()
            if not min(primal_length, dual_length) < _SHORT_STEP_LENGTH:
                break
            steps = [step for state in self.states for step in (state.primal_step, state.dual_step, state.u_step)]
            saved_steps = [step.copy() for step in steps]
            for state in self.states:
                state.add_gondzio_corrector(min(1.5 * primal_length + 0.1, 1.0), min(1.5 * dual_length + 0.1, 1.0), mu)
            corrected = self.compute_direction(None, self.dual_residual, rtol=rtol)
            if not 0.95 * math.prod(corrected.compute_lengths()) > primal_length * dual_length:
                for step, saved in zip(steps, saved_steps, strict=True):
                    step[:] = saved
                break
            direction = corrected
        return direction
