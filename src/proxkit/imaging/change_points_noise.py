"""The noise of a piecewise constant signal, estimated from its differences, which few changes affect.

Chakar, Lebarbier, Levy-Leduc and Robin (2017), "A robust approach for estimating change-points in the mean of an AR(1)
process".
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_opening, maximum_filter1d

from proxkit.core.types import Floats
from proxkit.imaging.change_points_kernels import partition_signal
from proxkit.imaging.noise import NORMAL_MEDIAN_DEVIATION

_MAX_NOISELESS_REVERSAL_FRACTION = 0.05  # Independent noise reverses the direction at two thirds of the points.
_MAX_AUTOCORRELATION = 0.95
_MIN_CONSTANT_RUN_LENGTH = 20
_VARIANCE_CHANGE_MARGIN = 12  # Within this many points of a change in the noise, the higher level applies.
_TRANSFORMED_DEVIATION = 0.42  # Of `2 * log1p(sqrt(abs(z) / median(abs(z))))`, for a standard normal `z`.


class NoiseModel(NamedTuple):
    deviations: Floats  # For each point, the standard deviation of a difference over sqrt(2). Always positive.
    level: float  # Their median, or zero for a signal without noise.
    max_autocorrelation: float = 0.0
    is_exact: bool = False  # The signal has neither noise nor outliers, so every difference is a change.


def compute_default_penalty(length: int) -> float:
    """The BIC plus a constant, and a term for the error of the noise estimate from a short signal."""
    return 2 * math.log(length) + 3 + 70 / (length + 5)


def estimate_noise_model(y: Floats, eps: float) -> NoiseModel:
    """``eps`` is the relative rounding error of ``y``."""
    differences = np.diff(y)
    differences[np.abs(differences) <= eps * np.abs(y[1:])] = 0.0
    signs, magnitudes = np.sign(differences), np.abs(differences)
    reversal_count = np.count_nonzero(signs[1:] * signs[:-1] < 0)
    if 2 * np.count_nonzero(signs) <= len(signs) and reversal_count <= _MAX_NOISELESS_REVERSAL_FRACTION * len(y):
        deviation = magnitudes[signs != 0].min() / 100 if signs.any() else 1.0
        return NoiseModel(np.maximum(deviation, 4 * eps * np.abs(y)), 0.0, is_exact=reversal_count == 0)
    # Constant runs, such as padding, say nothing about the noise.
    is_noisy = ~binary_opening(signs == 0, np.ones(_MIN_CONSTANT_RUN_LENGTH))
    deviations = _estimate_local_deviations(magnitudes[is_noisy])
    level, deviations = float(np.median(deviations)), maximum_filter1d(deviations, 2 * _VARIANCE_CHANGE_MARGIN + 1)
    deviations = deviations[(np.cumsum(np.append(False, is_noisy)) - 1).clip(min=0)]
    return NoiseModel(deviations, level, _bound_autocorrelation((differences / deviations[1:])[is_noisy]))


def _estimate_local_deviations(magnitudes: Floats) -> Floats:
    """Segment a nearly normal transform of every other absolute difference, since adjacent ones are dependent."""
    roots = np.sqrt(magnitudes[::2])
    transformed = 2 * np.log1p(roots / np.median(roots[roots > 0])) if roots.any() else roots
    spread, penalty = np.full(len(roots), _TRANSFORMED_DEVIATION), 2 * compute_default_penalty(len(magnitudes))
    starts = 2 * partition_signal(transformed, spread, 3.0, penalty)[0]
    levels = np.array([_estimate_deviation(part) for part in np.split(magnitudes, starts[1:])])
    if not levels.all():
        levels[levels == 0] = _estimate_deviation(magnitudes)
    return np.repeat(levels, np.diff(starts, append=len(magnitudes)))


def _estimate_deviation(magnitudes: Floats) -> float:
    """A trimmed root mean square of differences. Unlike their median, it is efficient, and suits discrete data."""
    if not magnitudes.any():
        return 0.0
    deviation = np.median(magnitudes[magnitudes > 0]) / NORMAL_MEDIAN_DEVIATION
    for _ in range(3):
        deviation *= math.sqrt(np.mean((magnitudes[magnitudes <= 3.5 * deviation] / deviation) ** 2)) or 1.0
    return float(deviation / math.sqrt(2))


def _bound_autocorrelation(differences: Floats) -> float:
    """A generous bound on the autocorrelation of the noise, or zero if it is not significant.

    For AR(1) noise, the variance of the differences at lag 2 is ``1 + autocorrelation`` times that at lag 1. Unlike
    residuals, they do not mistake undetected changes for autocorrelation, but they underestimate slow drifts.
    """
    first, second = (
        _estimate_deviation(np.abs(differences)),
        _estimate_deviation(np.abs(differences[1:] + differences[:-1])),
    )
    estimate, margin = (second / first) ** 2 - 1, 2.5 / math.sqrt(len(differences))
    return min(3 * estimate, _MAX_AUTOCORRELATION) if estimate > margin else 0.0
