"""Separable smooth terms: those that are finite everywhere, and the logarithms and entropies of positive arguments."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import scipy.special

from proxkit.core.types import Array, Floats
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.terms import Centering, Linearization, Progress, Scales, Term, TermState

_MAX_BACKTRACKS, _ERROR_FRACTION = 60, 0.1


class SmoothOracle(Protocol):
    """A separable convex function with second derivatives and a conjugate."""

    def compute_value(self, x: Array) -> float: ...
    def compute_subgradient(self, x: Array) -> Array: ...
    def compute_hessian_diagonal(self, x: Array) -> Array: ...
    def compute_conjugate_value(self, y: Array) -> float: ...
    def project_onto_dual_domain(self, y: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class SmoothTerm(Term):
    """``weight * function(arguments / input_scales)``, with the arguments reshaped to ``shape``."""

    function: SmoothOracle
    shape: tuple[int, ...]
    weight: float
    input_scales: Floats

    is_nonlinear = True

    def _rescale_parameters(self, scales: Floats, cost_scale: float) -> Self:
        weight, input_scales = cost_scale * self.weight, scales * self.input_scales
        return replace(self, offsets=scales * self.offsets, weight=weight, input_scales=input_scales)

    def estimate_curvature_scale(self, linear_slope: float) -> float:
        return float(np.median(self.input_scales))

    def compute_value(self, arguments: Floats) -> float:
        return self.weight * self.function.compute_value((arguments / self.input_scales).reshape(self.shape))

    def compute_derivatives(self, arguments: Floats) -> tuple[Floats, Floats]:
        """Return the curvatures and the slopes."""
        point, factors = (arguments / self.input_scales).reshape(self.shape), self.weight / self.input_scales
        curvatures = np.ravel(self.function.compute_hessian_diagonal(point)) * factors / self.input_scales
        return curvatures, np.ravel(self.function.compute_subgradient(point)) * factors

    def compute_typical_slopes(self, primal_scale: float) -> Floats:
        curvatures, slopes = self.compute_derivatives(np.zeros(len(self.rows)))
        return np.abs(slopes) + curvatures * self.input_scales

    def build_initial_model(self, scales: Scales) -> tuple[Floats, Floats]:
        return self.compute_typical_slopes(scales.primal) / self.input_scales, np.zeros(len(self.rows))

    def evaluate(self, arguments: Floats) -> tuple[float, Floats]:
        return self.compute_value(arguments), np.zeros(len(arguments))

    def project_dual(self, u: Floats) -> Floats:
        factors = self.weight / self.input_scales
        return np.ravel(self.function.project_onto_dual_domain((u / factors).reshape(self.shape))) * factors

    def compute_conjugate(self, u: Floats) -> float:
        point = (u * self.input_scales / self.weight).reshape(self.shape)
        return self.weight * self.function.compute_conjugate_value(point)

    def build_domain_penalty(self) -> None:
        return None

    def build_recession_term(self) -> Term:
        zeros = np.zeros(len(self.rows))
        lower, upper = (self.project_dual(zeros + sign * np.inf) for sign in (-1, 1))
        return Pieces(self.rows, zeros, lower, upper, zeros)

    def create_state(self, arguments: Floats, initial_dual: Floats, scales: Scales) -> "SmoothState":
        return SmoothState(self)


class SmoothState(TermState):
    """It reports the error of its last linearization as complementarity, so the barriers cannot vanish much earlier."""

    degree = 0

    def __init__(self, term: SmoothTerm) -> None:
        super().__init__(np.zeros(0), np.zeros(0), np.zeros(len(term.rows)))
        self.term, self._last_step, self._predicted_dual = term, np.zeros(len(term.rows)), self.u

    def linearize(self, z: Floats, regularization: float, linearization: Linearization) -> Progress:
        self._arguments = self.term.compute_arguments(z)
        self._curvatures, self.u = self.term.compute_derivatives(self._arguments)
        self._error = _ERROR_FRACTION * float(np.abs(self.u - self._predicted_dual) @ np.abs(self._last_step))
        self._value = self.term.compute_value(self._arguments)
        linearization.y[self.term.rows] += self.u
        linearization.row_weights[self.term.rows] += self._curvatures
        return Progress(self._error, self._value, 0.0)

    def predict_complementarity(self, primal_length: float, dual_length: float) -> float:
        return self._error / 3

    def apply_step(self, primal_length: float, dual_length: float) -> None:
        self._last_step, self._predicted_dual = primal_length * self._step, self.u + primal_length * self.u_step

    def set_centering(self, centering: Centering) -> None:
        pass

    def add_rhs(self, residual_factor: float, rhs: Floats) -> None:
        pass

    def recover_step(self, dz: Floats) -> tuple[float, float]:
        self._step = dz[self.term.rows]
        self.u_step[:] = self._curvatures * self._step
        return 0.0, 0.0

    def limit_step_length(self, length: float, complementarity: float) -> float:
        """Backtrack until the Bregman divergence is below the decrease that the Newton model predicts."""
        slope, allowance = self.u @ self._step, 0.8 * (self.u_step @ self._step) + 0.5 * complementarity
        for _ in range(_MAX_BACKTRACKS):
            divergence = self.term.compute_value(self._arguments + length * self._step) - self._value - length * slope
            if divergence <= length * allowance + 1e-13 * abs(self._value):
                break
            length /= 2
        return length


@dataclass(frozen=True, eq=False)
class PositiveTerm(Term):
    """``sum(weights * phi)`` for ``v >= 0``, where ``r = log(v) - log_references``.

    For an entropy ``phi = v (r - 1)``. Otherwise ``phi = -r``, which acts as a barrier with a constant parameter.
    """

    is_entropy: bool
    weights: Floats  # Positive for an entropy.
    log_references: Floats

    is_nonlinear = True

    def _rescale_parameters(self, scales: Floats, cost_scale: float) -> Self:
        weights = self.weights * (cost_scale / scales if self.is_entropy else cost_scale)
        log_references = self.log_references + np.log(scales)
        return replace(self, offsets=scales * self.offsets, weights=weights, log_references=log_references)

    def compute_typical_slopes(self, primal_scale: float) -> Floats:
        return self.weights if self.is_entropy else self.weights / primal_scale

    def estimate_curvature_scale(self, linear_slope: float) -> float:
        if self.is_entropy:
            return float(np.exp(np.median(self.log_references)))
        return float(np.median(self.weights)) / linear_slope if linear_slope else 0.0

    def build_initial_model(self, scales: Scales) -> tuple[Floats, Floats]:
        return np.full(len(self.rows), scales.dual / scales.primal), np.full(len(self.rows), -scales.dual)

    def evaluate(self, arguments: Floats) -> tuple[float, Floats]:
        v = np.maximum(arguments, 0.0)
        if self.is_entropy:
            value = self.weights @ (scipy.special.xlogy(v, v) - v * (self.log_references + 1))
        else:
            value = self.weights @ self.log_references - scipy.special.xlogy(self.weights, v).sum()
        return float(value), v - arguments

    def project_dual(self, u: Floats) -> Floats:
        return u if self.is_entropy else np.minimum(u, 0.0)

    def compute_conjugate(self, u: Floats) -> float:
        if self.is_entropy:
            return float(self.weights @ np.exp(u / self.weights + self.log_references))
        return float(scipy.special.rel_entr(self.weights, -u).sum() - self.weights @ (self.log_references + 1))

    def build_domain_penalty(self) -> Term:
        zeros = np.zeros(len(self.rows))
        return Pieces(self.rows, self.offsets, zeros - 1, zeros, zeros)

    def build_recession_term(self) -> Term:
        zeros = np.zeros(len(self.rows))
        return Pieces(self.rows, zeros, zeros - np.inf, zeros + (np.inf if self.is_entropy else 0.0), zeros)

    def create_state(self, arguments: Floats, initial_dual: Floats, scales: Scales) -> "PositiveState":
        v, barrier_weights = np.maximum(arguments, 0.0) + scales.primal, self.weights * (not self.is_entropy)
        return PositiveState(self, v, (scales.primal * scales.dual + barrier_weights) / v, barrier_weights)


class PositiveState(TermState):
    """``primal`` is a positive copy of the arguments. Its product with ``dual`` converges to ``barrier_weights``."""

    def __init__(self, term: PositiveTerm, primal: Floats, dual: Floats, barrier_weights: Floats) -> None:
        super().__init__(primal, dual, -dual)
        self.term, self.degree, self._barrier_weights = term, len(primal), barrier_weights
        self._entropy_weights = term.weights * term.is_entropy

    def linearize(self, z: Floats, regularization: float, linearization: Linearization) -> Progress:
        term, v = self.term, self.primal
        self._residuals, self._weights = term.compute_arguments(z) - v, (self._entropy_weights + self.dual) / v
        self.u = self._entropy_weights * (np.log(v) - term.log_references) - self.dual
        linearization.y[term.rows] += self.u
        linearization.row_weights[term.rows] += self._weights
        return Progress(self.predict_complementarity(0.0, 0.0), term.evaluate(v)[0], np.abs(self._residuals).max())

    def predict_complementarity(self, primal_length: float, dual_length: float) -> float:
        products = (self.primal + primal_length * self.primal_step) * (self.dual + dual_length * self.dual_step)
        excess = np.abs(products - self._barrier_weights)
        # This is the Fenchel-Young gap to within a small factor. It is quadratic in the excess of a logarithm.
        return float((excess**2 / (excess + self._barrier_weights + 1e-300)).sum())

    def set_centering(self, centering: Centering) -> None:
        self._targets = centering.mu - centering.decrease * (self.primal * self.dual - self._barrier_weights)
        if centering.second_order:
            self._targets -= centering.second_order * self.primal_step * self.dual_step

    def add_rhs(self, residual_factor: float, rhs: Floats) -> None:
        self._shifts = residual_factor * self._residuals
        rhs[self.term.rows] += self._weights * self._shifts - self._targets / self.primal

    def recover_step(self, dz: Floats) -> tuple[float, float]:
        self.primal_step[:] = dz[self.term.rows] + self._shifts
        self.dual_step[:] = (self._targets - self.dual * self.primal_step) / self.primal
        self.u_step[:] = self._entropy_weights * self.primal_step / self.primal - self.dual_step
        return -(self.primal_step / self.primal).min(), -(self.dual_step / self.dual).min()
