"""The constraint that a sum of piecewise-linear terms plus an affine function is at most zero, as in an L1 ball.

With the multiplier ``t >= 0`` of the constraint, the dual variable of each term lies in ``[t lower, t upper]``.
Eliminating ``t`` adds one rank-one coupling to the Newton system, and no epigraph variable.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from proxkit.core.types import Floats, Indices, Mask
from proxkit.engines.interior_point import piece_kernels
from proxkit.engines.interior_point.pieces import Pieces, PieceState
from proxkit.engines.interior_point.terms import Linearization, Progress, Scales, Term, TermState

_DISTANT_LEVEL = 10  # Relative to the typical sum. A larger level starts with a proportionally small multiplier.


@dataclass(frozen=True, eq=False)
class SublevelConstraint(Pieces):
    """The last entry is the affine function, and its bounds are those of ``t``. The others have finite bounds."""

    def _rescale_parameters(self, scales: Floats, cost_scale: float) -> Self:
        factors = np.append(scales[-1] / scales[:-1], 1.0)
        return replace(self, offsets=scales * self.offsets, lower=factors * self.lower, upper=factors * self.upper)

    def get_coupled_rows(self) -> tuple[Indices, Indices]:
        return np.array([len(self.rows)]), self.rows

    def scale_bounds(self, t: float) -> Pieces:
        factors = np.append(np.full(len(self.rows) - 1, t), 1.0)
        return Pieces(self.rows, self.offsets, factors * self.lower, factors * self.upper, self.curvatures)

    def _compute_excess(self, arguments: Floats) -> float:
        return float(np.maximum(self.lower * arguments, self.upper * arguments)[:-1].sum() + arguments[-1])

    def compute_typical_slopes(self, primal_scale: float) -> Floats:
        return np.zeros(len(self.rows))

    def build_initial_model(self, scales: Scales) -> tuple[Floats, Floats]:
        return np.full(len(self.rows), scales.dual / scales.primal), np.zeros(len(self.rows))

    def evaluate(self, arguments: Floats) -> tuple[float, Floats]:
        excess, violations = max(self._compute_excess(arguments), 0.0), np.zeros(len(arguments))
        if np.isfinite(self.upper[-1]):
            return self.upper[-1] * excess, violations
        violations[-1] = excess
        return 0.0, violations

    def project_dual(self, u: Floats) -> Floats:
        return self.scale_bounds(np.clip(u[-1], 0.0, self.upper[-1])).project_dual(u)

    def build_domain_penalty(self) -> Term:
        return replace(self, upper=np.append(self.upper[:-1], 1 / self._mean_width))

    @property
    def _mean_width(self) -> float:
        return float(np.mean((self.upper - self.lower)[:-1]))

    def create_state(self, arguments: Floats, initial_dual: Floats, scales: Scales) -> "SublevelState":
        slack = max(-arguments[-1] / (_DISTANT_LEVEL * len(arguments) * self._mean_width), scales.primal)
        t = min(scales.dual / self._mean_width * scales.primal / slack, self.upper[-1] / 2)
        primal, dual, u = self.scale_bounds(t).center_variables(arguments, initial_dual, scales)
        dual[:, -1], u[-1] = (t, np.nan_to_num(self.upper[-1] - t, posinf=0.0)), t
        primal[:, -1] = np.where(dual[:, -1] > 0, scales.primal * scales.dual / dual[:, -1], 0.0)
        return SublevelState(self, primal, dual, u, len(u) - 1)


class SublevelState(PieceState):
    term: SublevelConstraint

    def linearize(self, z: Floats, regularization: float, linearization: Linearization) -> Progress:
        complementarity, _, max_residual = super().linearize(z, regularization, linearization)
        term, arrays, (negative, positive) = self.term, self.arrays, self.primal[:, -1]
        lower, upper = term.lower[:-1], term.upper[:-1]
        arrays.reciprocals[:, -1] = np.where(self.primal[:, -1] > 0, 1 / self.dual[:, -1], 0.0)
        ratios = self.primal * arrays.reciprocals
        (below, above), total = ratios[:, :-1], upper @ self.primal[1, :-1] - lower @ self.primal[0, :-1]
        arrays.residuals[-1] = z[term.rows[-1]] - term.offsets[-1] + total + negative - positive
        linearization.y[term.rows[-1]] += self.u[-1]
        self.coupling_values = np.append((lower * below + upper * above) / (below + above), 1.0)
        curvature = ratios[:, -1].sum() + (below * above / (below + above)) @ (upper - lower) ** 2
        self.coupling_weights = np.array([1 / max(curvature, regularization)])
        complementarity += float(self.primal[:, -1] @ self.dual[:, -1])
        objective = positive * term.upper[-1] if positive else 0.0
        return Progress(complementarity, objective, max(max_residual, abs(arrays.residuals[-1])))

    def add_rhs(self, residual_factor: float, rhs: Floats) -> None:
        super().add_rhs(residual_factor, rhs)
        term, arrays = self.term, self.arrays
        below, above = arrays.targets * arrays.reciprocals
        own = residual_factor * arrays.residuals[-1] + below[-1] - above[-1]
        children = term.upper[:-1] @ above[:-1] - term.lower[:-1] @ below[:-1]
        arrays.rhs[-1] = own + children + self.coupling_values[:-1] @ arrays.rhs[:-1]
        rhs[term.rows] += self.coupling_weights[0] * arrays.rhs[-1] * self.coupling_values

    def recover_step(self, dz: Floats) -> tuple[float, float]:
        term, values = self.term, self.coupling_values
        t_step = self.coupling_weights[0] * (values @ dz[term.rows] + self.arrays.rhs[-1])
        piece_kernels.recover_dual_steps(self.storage, self.rows, dz)
        self.u_step[-1] = 0.0
        self.u_step += t_step * values
        self.dual_step[0, :-1] += t_step * (values - term.lower)[:-1]
        self.dual_step[1, :-1] += t_step * (term.upper - values)[:-1]
        self.dual_step[:, -1] = t_step, -t_step if self.primal[1, -1] else 0.0
        return piece_kernels.recover_primal_steps(self.storage)

    def apply_step(self, primal_length: float, dual_length: float) -> None:
        super().apply_step(primal_length, dual_length)
        self.u[-1] = self.dual[0, -1]
        self._match_multiplier()  # The dual bound multiplies any drift from rounding by the level.

    def blend_with(self, previous: TermState, fraction: float) -> None:
        TermState.blend_with(self, previous, fraction)
        self._match_multiplier()

    def _match_multiplier(self) -> None:
        pieces = self.term.scale_bounds(self.u[-1])
        self._restore_dual_bounds(pieces.lower, pieces.upper)

    def find_zero_arguments(self) -> Mask:
        return np.append(super().find_zero_arguments()[:-1], False)
