"""Estimating the noise level, and selecting the total-variation weight from it.

References
----------
Donoho and Johnstone (1994), "Ideal spatial adaptation by wavelet shrinkage".
Ramani, Blu and Unser (2008), "Monte-Carlo SURE: a black-box optimization of regularization parameters for general
denoising algorithms".
"""

import itertools

import numpy as np
import scipy

from proxkit.core.types import Floats
from proxkit.engines.total_variation.engine import RestorationProblem
from proxkit.engines.total_variation.tv_1d import denoise_tv_1d

NORMAL_MEDIAN_DEVIATION = 0.6745  # The median of |N(0, 1)|.


def estimate_noise(values: Floats) -> float:
    """Estimate the standard deviation of white noise in (channels, *axes) by the median absolute Haar detail."""
    detail = _compute_haar_detail(values) if values[0].size > 1 else np.zeros((1, 1))
    if (density := np.count_nonzero(detail) / detail.size) > 0.9:
        return float(np.median(np.abs(detail))) / NORMAL_MEDIAN_DEVIATION

    # Exclude constant regions, which have no noise. For sparse counts the median is zero, so use the deviation.
    support = detail[scipy.ndimage.maximum_filter(detail != 0, (1, *[5] * (detail.ndim - 1)))] if density else detail
    return float(np.median(np.abs(support)) / NORMAL_MEDIAN_DEVIATION or np.std(detail) * (density > 0.2))


def _compute_haar_detail(values: Floats) -> Floats:
    detail = values.astype(np.float64, copy=False)
    for axis in range(1, values.ndim):
        if values.shape[axis] > 1:
            even = np.arange(0, values.shape[axis] - 1, 2)
            detail = (detail.take(even + 1, axis) - detail.take(even, axis)) / 2**0.5
    return detail


def select_weight(values: Floats, noise: float, is_isotropic: bool) -> float:
    if not noise:
        return 0.0
    if values.ndim == 2:
        return noise * len(values) ** 0.5 * _select_weight_by_bic(values[0].astype(np.float64) / noise)
    return noise * _select_weight_by_sure(_subsample_image(values).astype(np.float64) / noise, is_isotropic)


def _select_weight_by_bic(y: Floats) -> float:
    """Minimize the Bayesian information criterion at unit noise, with one degree of freedom per level."""
    best_weight, best_score, weight = 0.0, np.inf, 1.0
    while True:
        fitted = denoise_tv_1d(y, weight, 0)
        level_count = 1 + np.count_nonzero(np.diff(fitted))
        score = np.sum(np.square(y - fitted)) + np.log(len(y)) * level_count
        best_weight, best_score = (weight, score) if score < best_score else (best_weight, best_score)
        if level_count == 1 or weight > 5 * best_weight:
            return best_weight
        weight *= 1.5


def _select_weight_by_sure(y: Floats, is_isotropic: bool) -> float:
    """Minimize Stein's unbiased risk estimate at unit noise, with the divergence estimated from one random probe."""
    probe = np.random.default_rng(0).choice([-1.0, 1.0], y.shape)

    def denoise_image(image: Floats, weight: float) -> Floats:
        *_, state = itertools.islice(RestorationProblem(image, weight, is_isotropic).generate_iterates(1e-3, 4), 5)
        return state.x()

    best_weight, best_score = 0.0, np.inf
    for weight in 0.12 * len(y) ** 0.5 * 1.3 ** np.arange(12):
        u = denoise_image(y, weight)
        score = np.square(u - y).sum() + 2 * np.sum(probe * (denoise_image(y + probe / 10, weight) - u)) * 10
        if score < best_score:
            best_weight, best_score = float(weight), score
        elif y.size > 20_000 or weight > 2 * best_weight:  # On a small image, one increase may be Monte Carlo error.
            break
    return best_weight


def _subsample_image(values: Floats) -> Floats:
    """Keep at most about 150,000 points, in four evenly spaced bands along each long axis."""
    band_width = round(150_000 ** (1 / (values.ndim - 1)) / 4)
    for axis in range(1, values.ndim):
        if (length := values.shape[axis]) > 4 * band_width:
            starts = (2 * np.arange(4) + 1) * length // 8 - band_width // 2
            values = values.take((starts[:, None] + np.arange(band_width)).ravel(), axis, mode="clip")
    return values
