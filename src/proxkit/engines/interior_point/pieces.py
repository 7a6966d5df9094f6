"""Scalar piecewise linear-quadratic terms, each described by its dual.

A term is ``max over lower <= u <= upper of u z - curvature u^2 / 2``. So ``|z|`` is [-1, 1], a hinge is [0, 1], Huber's
loss is [-delta, delta] with curvature 1, ``z <= 0`` is [0, inf), and ``z = 0`` has no bounds.

References
----------
Rockafellar (1987), Linear-quadratic programming and optimal control.
Aravkin, Burke and Pillonetto (2013), Sparse/robust estimation and Kalman smoothing with nonsmooth log-concave
densities.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from proxkit.core.types import Floats, Mask
from proxkit.engines.interior_point import piece_kernels
from proxkit.engines.interior_point.terms import Centering, Linearization, Progress, Scales, Term, TermState

NEGLIGIBLE_FRACTION = 1e-14
_INITIAL_EQUATION_WEIGHT = 1e4  # Relative to an inequality.
_DISTANT_OFFSET = 1e2  # Relative to the primal scale. A bound beyond it is presumed inactive at the start.


@dataclass(frozen=True, eq=False)
class Pieces(Term):
    lower: Floats
    upper: Floats  # Greater than `lower`.
    curvatures: Floats

    @property
    def is_inactive_at_zero(self) -> Mask:
        return np.where(self.offsets > 0, self.lower == 0, self.upper == 0)

    def _rescale_parameters(self, scales: Floats, cost_scale: float) -> Self:
        factors = cost_scale / scales
        lower, upper, curvatures = factors * self.lower, factors * self.upper, self.curvatures * scales / factors
        return replace(self, offsets=scales * self.offsets, lower=lower, upper=upper, curvatures=curvatures)

    def compute_typical_slopes(self, primal_scale: float) -> Floats:
        slopes = np.minimum(np.maximum(-self.lower, self.upper), primal_scale / self.curvatures)
        return np.where(np.isfinite(slopes), np.abs(slopes), 0.0)

    def build_initial_model(self, scales: Scales) -> tuple[Floats, Floats]:
        slopes = self.compute_typical_slopes(scales.primal)
        discounts = 1 / (1 + (self.offsets / (_DISTANT_OFFSET * scales.primal)) ** 2)
        is_equation = np.isinf(self.lower) & np.isinf(self.upper)
        constraint_slopes = np.where(is_equation, _INITIAL_EQUATION_WEIGHT * scales.dual, scales.dual * discounts)
        discounts = np.where(self.is_inactive_at_zero, discounts, 1.0)
        midpoints = discounts * (self.lower + self.upper) / 2
        midpoints[~np.isfinite(midpoints)] = 0.0
        return np.where(slopes > 0, discounts * slopes, constraint_slopes) / scales.primal, midpoints

    def evaluate(self, arguments: Floats) -> tuple[float, Floats]:
        u = self.project_dual(np.where(arguments == 0, 0.0, arguments / self.curvatures))
        is_violated = np.isinf(u)
        u[is_violated] = 0.0
        return float(u @ (arguments - self.curvatures * u / 2)), np.abs(arguments) * is_violated

    def project_dual(self, u: Floats) -> Floats:
        return np.minimum(np.maximum(u, self.lower), self.upper)

    def compute_conjugate(self, u: Floats) -> float:
        return float(u @ (self.curvatures * u)) / 2

    def build_domain_penalty(self) -> Term | None:
        lower, upper = (np.isinf(bound) & (self.curvatures == 0) for bound in (self.lower, self.upper))
        if not (kept := lower | upper).any():
            return None
        return Pieces(self.rows[kept], self.offsets[kept], -1.0 * lower[kept], 1.0 * upper[kept], self.curvatures[kept])

    def build_recession_term(self) -> Term:
        return replace(self, offsets=0 * self.offsets, curvatures=0 * self.curvatures)

    def create_state(self, arguments: Floats, initial_dual: Floats, scales: Scales) -> "PieceState":
        return PieceState(self, *self.center_variables(arguments, initial_dual, scales))

    def center_variables(self, z: Floats, initial_dual: Floats, scales: Scales) -> tuple[Floats, Floats, Floats]:
        """Return the primal slacks, the dual slacks and ``u``. With two bounds they are on the central path."""
        out = np.empty((5, len(z)))
        out[4], mu = initial_dual, float(scales.primal * scales.dual)
        piece_kernels.center_pieces(z, self.lower, self.upper, mu, float(scales.primal), out)
        return out[:2], out[2:4], out[4]


class PieceState(TermState):
    def __init__(self, term: Pieces, primal: Floats, dual: Floats, u: Floats, child_count: int | None = None) -> None:
        self.term, self.degree, self.rows = term, int(np.count_nonzero(primal)), term.rows[:child_count]
        self.storage = np.zeros((piece_kernels.STORAGE_ROW_COUNT, len(u)))
        self.arrays = a = piece_kernels.split_storage(self.storage)
        a.offsets[:], a.curvatures[:], a.primal[:], a.dual[:], a.u[:] = term.offsets, term.curvatures, primal, dual, u
        super().__init__(a.primal, a.dual, a.u)
        self.primal_step, self.dual_step, self.u_step = a.primal_step, a.dual_step, a.u_step
        self.is_primal_vanishing = np.zeros(primal.shape, bool)

    def linearize(self, z: Floats, regularization: float, linearization: Linearization) -> Progress:
        return Progress(*piece_kernels.linearize_pieces(self.storage, self.rows, z, regularization, *linearization))

    def set_centering(self, centering: Centering) -> None:
        piece_kernels.set_targets(self.storage, *centering)

    def add_gondzio_corrector(self, primal_length: float, dual_length: float, mu: float) -> None:
        piece_kernels.add_gondzio_corrector(self.storage, primal_length, dual_length, mu)

    def add_rhs(self, residual_factor: float, rhs: Floats) -> None:
        piece_kernels.add_piece_rhs(self.storage, self.rows, residual_factor, rhs)

    def recover_step(self, dz: Floats) -> tuple[float, float]:
        piece_kernels.recover_dual_steps(self.storage, self.rows, dz)
        return piece_kernels.recover_primal_steps(self.storage)

    def predict_complementarity(self, primal_length: float, dual_length: float) -> float:
        return piece_kernels.predict_complementarity(self.storage, primal_length, dual_length)

    def apply_step(self, primal_length: float, dual_length: float) -> None:
        piece_kernels.apply_step(self.storage, primal_length, dual_length, self.is_primal_vanishing)

    def predict_argument_signs(self) -> Floats:
        """Predict the optimal signs. A nonzero one needs ``u`` in that half of its interval."""
        is_active = ~self.is_primal_vanishing & (self.dual < 0.5 * (self.term.upper - self.term.lower))
        return 1.0 * is_active[1] - is_active[0]

    def blend_with(self, previous: TermState, fraction: float) -> None:
        super().blend_with(previous, fraction)
        self._restore_dual_bounds(self.term.lower, self.term.upper)

    def _restore_dual_bounds(self, lower: Floats, upper: Floats) -> None:
        """Make the dual slacks and ``u`` consistent with the bounds, which a change of weights moves."""
        width = upper - lower
        self.dual *= np.where(np.isfinite(width), width / self.dual.sum(axis=0), 1.0)
        self.u[:] = np.where(np.isfinite(upper), upper - self.dual[1], self.u)
        self.u[:] = np.where(np.isfinite(lower), lower + self.dual[0], self.u)

    def find_zero_arguments(self) -> Mask:
        return self.is_primal_vanishing.all(axis=0) & (self.term.curvatures == 0)

    def move_to_face(self, is_zero: Mask, fixes_slopes: bool) -> None:
        self.primal[self.is_primal_vanishing & (is_zero | fixes_slopes)] *= NEGLIGIBLE_FRACTION
        if fixes_slopes:
            removed = self.dual * ~self.is_primal_vanishing
            self.u += removed[1] - removed[0]
            self.dual[~self.is_primal_vanishing] *= NEGLIGIBLE_FRACTION
