"""The piecewise linear-quadratic (PLQ) problem that the methods of this engine share.

The primal is ``min_w sum_i max(low_i r_i, high_i r_i) + sum_j h_j(w_j)``, where ``r = target - X w``, ``low`` and
``high`` are the slopes of the loss, and ``h`` is the penalty. The intercept is an unpenalized column. The dual is
``max_u target' u - sum_j h_j*(x_j' u)`` subject to ``low <= u <= high``. ``X' u`` is called the correlation.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import compute_serial_inner
from proxkit.core.tolerances import compute_gap_threshold, estimate_dot_rounding
from proxkit.core.types import Array, Floats, Mask
from proxkit.design.base import RowSet
from proxkit.terms.groups import NO_GROUPS, compute_penalty_value
from proxkit.terms.penalty import Penalty

EXACT_RELATIVE_GAP = 1e-11  # A relative duality gap that is reached only on the optimal face.


class PiecewiseLinearLoss(NamedTuple):
    """Row ``i`` has the loss ``max(min_slope[i] * r, max_slope[i] * r)``, where ``min_slope <= 0 <= max_slope``."""

    target: Floats
    min_slope: Floats
    max_slope: Floats

    @property
    def slope_range(self) -> Floats:
        return self.max_slope - self.min_slope

    def select_rows(self, rows: Array) -> PiecewiseLinearLoss:
        return PiecewiseLinearLoss(self.target[rows], self.min_slope[rows], self.max_slope[rows])

    def append_rows(self, target: Array, min_slope: Array, max_slope: Array) -> PiecewiseLinearLoss:
        return PiecewiseLinearLoss(*map(np.append, self, (target, min_slope, max_slope)))

    def compute_value(self, residual: Floats) -> float:
        return np.maximum(self.min_slope * residual, self.max_slope * residual).sum()

    def compute_subgradient(self, residual: Floats) -> Floats:
        return np.where(residual > 0, self.max_slope, self.min_slope)


class PLQProblem(NamedTuple):
    matrix: RowSet
    loss: PiecewiseLinearLoss
    penalty: Penalty  # Already multiplied by alpha.

    def scale_penalty(self, alpha: float) -> PLQProblem:
        return self._replace(penalty=self.penalty.scale_weights(alpha))

    def compute_residual(self, w: Floats) -> Floats:
        return self.loss.target - self.matrix.apply_forward(w)

    def compute_penalty(self, w: Floats) -> float:
        return compute_penalty_value(self.penalty, NO_GROUPS, w)

    def find_variable_columns(self) -> Mask:
        """Find the nonzero columns whose coefficients are not fixed by their bounds."""
        return (self.matrix.column_norms > 0) & (self.penalty.lower < self.penalty.upper)


class PrimalDualPoint(NamedTuple):
    """Feasible coefficients ``w``, and a dual point that bounds their suboptimality by ``gap``."""

    w: Floats
    residual: Floats
    dual: Floats  # Within its box constraints, but not yet scaled into the domain of the conjugate penalty.
    correlation: Floats  # X' dual.
    fun: float
    gap: float
    rounding_error: float  # Of `fun`.

    def is_within_tolerance(self, tol: float) -> bool:
        return bool(self.gap <= compute_gap_threshold(self.fun, self.gap, tol, self.rounding_error))

    def estimate_correlation_error(self) -> float:
        """Estimate the rounding error of ``correlation``, per unit of column norm."""
        return estimate_dot_rounding(len(self.dual)) * compute_serial_inner(self.dual, self.dual) ** 0.5


def select_smaller_gap(best: PrimalDualPoint | None, point: PrimalDualPoint) -> PrimalDualPoint:
    """Return the point with the smaller duality gap; ``best`` on a tie."""
    return point if best is None or point.gap < best.gap else best


def select_target_tolerance(tol: float) -> float:
    """Target the exact solution unless ``tol`` is looser than the default, since it costs little more."""
    return tol if tol > 1e-6 else min(tol, EXACT_RELATIVE_GAP)


def inflate_margin_targets(loss: PiecewiseLinearLoss, fraction: float) -> Floats:
    """Enlarge the targets of a hinge loss by ``fraction``: exceeding a margin costs far less than violating it."""
    target, low, high = loss
    return target * (1 + fraction * bool((target * (low + high) > 0).all() and not (low * high).any()))
