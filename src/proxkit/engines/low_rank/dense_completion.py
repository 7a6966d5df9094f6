"""Completion of a narrow NumPy matrix by over-relaxed ADMM on dense arrays.

Near interpolation, alternating least squares needs hundreds of iterations. ADMM needs fewer, and with few columns each
is much cheaper. At a low rank and a small alpha it can stall, so the caller alternates between the two.

References
----------
Boyd, Parikh, Chu, Peleato and Eckstein (2011), "Distributed optimization and statistical learning via the alternating
direction method of multipliers".
"""

import math
from collections.abc import Iterator

import numpy as np

from proxkit.core.result import State
from proxkit.core.types import Floats
from proxkit.engines.low_rank.norm import bound_spectral_norm
from proxkit.engines.low_rank.subspace import SingularValueThresholder

_BATCH_SIZE = 5  # Iterations per state.
_RELAXATION = 1.6
_MAX_COLUMN_COUNT = 64
_MAX_SIZE = 2**21  # Entries, observed or not.
_MIN_DENSITY = 0.05


def can_complete_densely(shape: tuple[int, int], entry_count: int) -> bool:
    return shape[1] <= _MAX_COLUMN_COUNT and math.prod(shape) <= min(_MAX_SIZE, entry_count / _MIN_DENSITY)


def generate_dense_completion_iterates(sums: Floats, counts: Floats, alpha: float, start: State) -> Iterator[State]:
    """Continue from the factors of ``start``. ``sums`` adds the ``counts`` observations of each entry."""
    means = sums / counts.clip(min=1)

    def compute_objective(fit: Floats, singular_values: Floats) -> float:
        return float(np.vdot(counts, (means - fit) ** 2) / 2 + alpha * singular_values.sum())

    def compute_feasible_dual(fit: Floats) -> Floats:
        """From the residual, so that the caller can verify the gap from the fit alone."""
        dual = counts * (means - fit) / alpha
        return dual / max(bound_spectral_norm(dual), 1.0)

    (left, values, right), best, best_gap = start.x, start, np.inf
    z, thresholder = (left * values) @ right.T, SingularValueThresholder(means)
    constant = start.fun - compute_objective(z, values) if counts.max() > 1 else 0.0  # The loss within the entries.
    dual, threshold = compute_feasible_dual(z), np.inf
    while True:
        # The loss has the curvature 1 / alpha, and the nuclear norm about the reciprocal of each singular value.
        target = 8 * alpha + 4 * float(np.exp(np.log(np.append(values, alpha)).mean()))
        threshold = threshold if threshold / 2 < target < 2 * threshold else target
        gains = counts / (alpha + threshold * counts)
        for _ in range(_BATCH_SIZE):
            shift = threshold * dual
            left, values, right = factors = thresholder.compute_prox(z + shift, threshold)
            fit = (left * values) @ right.T
            relaxed = z + _RELAXATION * (fit - z) - shift
            dual = gains * (means - relaxed)
            z = relaxed + threshold * dual
        fun, feasible = constant + compute_objective(fit, values), alpha * compute_feasible_dual(fit)
        dual_objective = constant + float(np.vdot(feasible, means - feasible / (2 * counts.clip(min=1))))
        if (gap := max(fun - dual_objective, 0.0)) < best_gap:
            best, best_gap = start._replace(x=factors, fun=fun, gap=gap), gap
        yield best
