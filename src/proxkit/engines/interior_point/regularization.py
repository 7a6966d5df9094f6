"""Steps with adaptive proximal regularization.

Too little makes the factorization inaccurate on dependent rows and free columns, and too much makes the residuals
decrease slowly. Stability depends mostly on the product of the two parameters, so each is reduced separately.
"""

import math

import numpy as np

from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.engines.interior_point.iteration import Iterate, Regularization
from proxkit.engines.interior_point.terms import Scales

_INITIAL, _TYPICAL, _MIN, _MAX = 1e-8, 1e-11, 1e-22, 1e-4  # Relative to the ratio of the dual and primal scales.
_MAX_RELATIVE_RESIDUAL, _ATTEMPT_COUNT = 1e-4, 5


class RegularizedStepper:
    def __init__(self, iterate: Iterate, scales: Scales) -> None:
        self._iterate, self._ratio, self._levels = iterate, scales.dual / scales.primal, np.full(2, _INITIAL)
        self._rounding_errors = ROUNDING_RTOL * np.array([scales.dual, scales.primal])
        self._linearize()

    def _linearize(self) -> None:
        primal, dual = self._levels.tolist()
        self._iterate.linearize(Regularization(primal * self._ratio, dual / self._ratio, self._ratio))

    def take_step(self) -> bool:
        """Take a step and linearize at the new point. Return False if no regularization gives a finite step."""
        iterate = self._iterate
        x, y, residuals = iterate.x, iterate.y, iterate.get_residuals()[1:]
        for attempt in range(_ATTEMPT_COUNT):
            try:
                iterate.take_step(_MAX_RELATIVE_RESIDUAL if attempt < _ATTEMPT_COUNT - 2 else math.inf)
                break
            except np.linalg.LinAlgError:
                self._levels = np.minimum(10 * self._levels, _MAX)
                self._linearize()
        else:
            return False
        primal, dual, _ = iterate.regularization
        if not attempt:
            self._levels = np.minimum(self._levels, np.maximum(self._levels / 3, _TYPICAL))
        self._linearize()
        perturbations = np.array([primal * np.abs(iterate.x - x).max(), dual * np.abs(iterate.y - y).max()])
        new_residuals = iterate.get_residuals()[1:]
        is_slow = new_residuals > np.maximum(0.03 * residuals, self._rounding_errors)
        if (is_limiting := is_slow & (perturbations > 0.1 * new_residuals)).any():
            self._levels[is_limiting] = np.maximum(self._levels[is_limiting] / 30, _MIN)
            self._linearize()
        return True
