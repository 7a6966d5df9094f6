"""Mehrotra's predictor-corrector iteration for trend filtering, with Gondzio's correctors.

The dual ``v`` has the slacks ``weight + v`` and ``weight - v``. Their multipliers are the negative and the positive
part of ``D u``. Every iterate is feasible, so a step is a few fused passes and needs no product with ``D``.

References
----------
Mehrotra (1992), "On the implementation of a primal-dual interior point method".
Gondzio (1996), "Multiple centrality corrections in a primal-dual method for linear programming".
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, vector_kernel
from proxkit.core.types import Floats
from proxkit.engines.total_variation.trend_system import TrendSystem

_MAX_CORRECTORS = 2
_SHORT_STEP_LENGTH = 0.5  # A shorter step gets Gondzio correctors.
_MAX_KNOT_SLACK = 1e-2  # Relative to the weight.


class _Direction(NamedTuple):
    du: Floats
    dv: Floats
    multiplier_steps: Floats
    max_length: float  # At most one.
    curvature: float  # The quadratic coefficient of the complementarity along the direction.


class TrendIterate:
    """Arrays with two rows have one for the lower and one for the upper bound of the dual."""

    def __init__(self, system: TrendSystem, y: Floats, counts: Floats, weight: float, row_count: int) -> None:
        self._system, self._y, self._counts, self._weight = system, y, counts, weight
        self.u, self.dual, self.complementarity = np.zeros(len(y)), np.zeros(row_count), 2 * float(y @ y)
        self._slacks = np.full((2, row_count), weight)
        self._multipliers = np.full((2, row_count), self.complementarity / (2 * row_count * weight))
        self._inverse_slacks, self._targets = np.empty((2, 2, row_count))

    def take_step(self) -> bool:
        """Return False, and change nothing, if the step is not finite."""
        compliances = np.empty(len(self.dual))
        _linearize(self._slacks, self._multipliers, self._inverse_slacks, compliances)
        self._system.factorize(self._counts, compliances)
        residual = self._counts * (self._y - self.u) - self._system.apply_adjoint(self.dual)
        self._targets.fill(0.0)
        affine = self._compute_direction(residual)
        length = affine.max_length
        reduction = min(max(1 - length + length**2 * affine.curvature / self.complementarity, 0.0), 1.0)
        mu = reduction**3 * self.complementarity / self._slacks.size
        # The second-order term of a very short predictor step is huge, and would cause divergence.
        _set_targets(affine.dv, affine.multiplier_steps, mu, min(10 * length, 1.0), self._targets)
        step = self._apply_gondzio_correctors(self._compute_direction(residual), residual, mu)
        if not (np.isfinite(step.curvature) and step.max_length > 0):
            return False
        self._step, length = step, step.max_length * (1 - min(max(reduction, 1e-4), 0.01))
        self.u = self.u + length * step.du
        self.complementarity = _apply_step(step, length, self._slacks, self._multipliers, self.dual)
        return True

    def _compute_direction(self, residual: Floats) -> _Direction:
        rhs, multiplier_steps = np.empty(len(self.dual)), np.empty(self._slacks.shape)
        _build_rhs(self._targets, self._inverse_slacks, self._multipliers, rhs)
        du, dv = self._system.solve_system(residual, rhs)
        arrays = self._targets, self._inverse_slacks, self._multipliers
        return _Direction(du, dv, multiplier_steps, *_recover_multiplier_steps(*arrays, dv, multiplier_steps))

    def _apply_gondzio_correctors(self, step: _Direction, residual: Floats, mu: float) -> _Direction:
        """Recenter outlying complementarity products, which would shorten this step and every later one."""
        for _ in range(_MAX_CORRECTORS):
            if not step.max_length < _SHORT_STEP_LENGTH:
                break
            _correct_targets(step, 1.5 * step.max_length + 0.1, self._slacks, self._multipliers, mu, self._targets)
            corrected = self._compute_direction(residual)
            if not corrected.max_length > 1.025 * step.max_length:
                break
            step = corrected
        return step

    def predict_knot_signs(self) -> Floats:
        """Tapia's indicator: of two complementary variables, the vanishing one has the larger relative decrease."""
        slack_steps = np.stack([self._step.dv, -self._step.dv])
        is_active = self._step.multiplier_steps * self._slacks > slack_steps * self._multipliers
        is_active &= self._slacks < _MAX_KNOT_SLACK * self._weight
        return 1.0 * is_active[1] - is_active[0]


@vector_kernel
def _linearize(slacks: Floats, multipliers: Floats, inverse_slacks: Floats, compliances: Floats) -> None:
    for side in range(2):
        for i in range(len(compliances)):
            inverse_slacks[side, i] = 1 / slacks[side, i]
    for i in range(len(compliances)):
        compliances[i] = multipliers[0, i] * inverse_slacks[0, i] + multipliers[1, i] * inverse_slacks[1, i]


@kernel
def _build_rhs(targets: Floats, inverse_slacks: Floats, multipliers: Floats, out: Floats) -> None:
    for i in range(len(out)):
        lower = targets[0, i] * inverse_slacks[0, i] - multipliers[0, i]
        out[i] = (targets[1, i] * inverse_slacks[1, i] - multipliers[1, i]) - lower


@kernel
def _recover_multiplier_steps(
    targets: Floats, inverse_slacks: Floats, multipliers: Floats, dv: Floats, out: Floats
) -> tuple[float, float]:
    """Return the ``max_length`` and the ``curvature`` of the direction."""
    inverse_length, curvature = 1.0, 0.0
    for i in range(len(dv)):
        products = 0.0
        for side in range(2):
            slack_step, multiplier, inverse = (1 - 2 * side) * dv[i], multipliers[side, i], inverse_slacks[side, i]
            out[side, i] = step = (targets[side, i] - multiplier * slack_step) * inverse - multiplier
            products += step * slack_step
            if (-step > inverse_length * multiplier) | (-slack_step * inverse > inverse_length):
                inverse_length = max(-step / multiplier, -slack_step * inverse)
        curvature += products
    return 1 / inverse_length, curvature


@vector_kernel
def _set_targets(dv: Floats, multiplier_steps: Floats, mu: float, second_order: float, targets: Floats) -> None:
    for side in range(2):
        for i in range(len(dv)):
            targets[side, i] = mu - (1 - 2 * side) * second_order * dv[i] * multiplier_steps[side, i]


@vector_kernel
def _correct_targets(
    step: _Direction, length: float, slacks: Floats, multipliers: Floats, mu: float, targets: Floats
) -> None:
    for side in range(2):
        for i in range(len(step.dv)):
            product = slacks[side, i] + (1 - 2 * side) * length * step.dv[i]
            product *= multipliers[side, i] + length * step.multiplier_steps[side, i]
            targets[side, i] += max(min(max(product, 0.1 * mu), 10 * mu) - product, -10 * mu)


@vector_kernel
def _apply_step(step: _Direction, length: float, slacks: Floats, multipliers: Floats, dual: Floats) -> float:
    """Return the new complementarity."""
    complementarity = 0.0
    for side in range(2):
        for i in range(len(dual)):
            slacks[side, i] += (1 - 2 * side) * length * step.dv[i]
            multipliers[side, i] += length * step.multiplier_steps[side, i]
            complementarity += slacks[side, i] * multipliers[side, i]
    for i in range(len(dual)):
        dual[i] += length * step.dv[i]
    return complementarity
