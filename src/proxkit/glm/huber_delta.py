"""The default ``delta`` of the Huber loss, from the scale of the residuals of a robust pilot fit."""

import functools

import numpy as np

from proxkit.core.types import Floats, Indices
from proxkit.glm.data import Dataset
from proxkit.glm.factor_groups import FactorGroupProblem
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.reductions import compute_target_mean, compute_target_scale, sum_residuals
from proxkit.glm.selection import create_problem
from proxkit.glm.settings import MAX_ITER, Grouping, Settings
from proxkit.losses.huber import HuberFamily
from proxkit.terms.penalty import Penalty

# Scales are rounded to a geometric grid. One histogram then gives a quantile of partitioned rows, and the result does
# not depend on the pilot's optimization error.
_BINS_PER_OCTAVE = 8
_MAX_BIN = 16 * _BINS_PER_OCTAVE
_MAX_STEP_BINS = 30 * _BINS_PER_OCTAVE  # Residuals that fall further in one iteration are rounding error.
_CONVERGED_STEP_BINS = 2
_OUTLIER_BINS = 4 * _BINS_PER_OCTAVE  # Above the scale.
_MAX_PILOT_FITS = 40
_MIN_NOISE_TO_SIGNAL = 1e-6  # Bounds the scale where most rows fit exactly.
_TIE_TOLERANCE = 1e-13
_TIE_BIN_COUNT = 63


def estimate_huber_delta(data: Dataset, fit_intercept: bool, has_factor_groups: bool = False) -> float:
    """Twice the median absolute residual, which is 1.35 standard deviations of normal noise.

    The pilot is a standardized Huber lasso whose ``delta`` and ``alpha`` follow the median absolute residual until that
    settles. If most targets are tied, the median would converge to zero with the coefficients, so the mean replaces it.
    """
    mean, deviation = float(compute_target_mean(data)), compute_target_scale(data, is_centered=True)
    if deviation <= _TIE_TOLERANCE * abs(mean):
        return abs(mean) or 1.0
    has_ties, feature_count = _has_majority_tie(data, mean, deviation), data.X.shape[1]
    # This fraction of delta excludes noise features from wide data, and vanishes on tall data.
    relative_alpha = 0.8 * np.sqrt(2 * np.log1p(4 * feature_count / data.sample_count) / data.sample_count)
    problem = _create_pilot_problem(data, HuberFamily(deviation), fit_intercept, has_factor_groups)
    coef, scale_bin, scale = None, 0, deviation
    for _ in range(_MAX_PILOT_FITS):
        problem = problem.replace_settings(problem.settings._replace(family=HuberFamily(scale)))
        solution = problem.solve_path(np.array([relative_alpha * scale]), coef)
        coef, bins = solution.get_coef(0), np.arange(scale_bin - _MAX_STEP_BINS, _MAX_BIN + 1)
        edges = deviation * 2 ** ((bins[1:] - 0.5) / _BINS_PER_OCTAVE)
        histogram = sum_residuals(data, functools.partial(_bin_magnitudes, edges), solution.intercepts[0, 0], coef[0])
        fitted_fraction = min((np.count_nonzero(coef) + fit_intercept) / data.sample_count, 0.9)
        new_bin = _find_mean_bin(bins, histogram) if has_ties else _find_median_bin(bins, histogram, fitted_fraction)
        new_scale = deviation * 2 ** (new_bin / _BINS_PER_OCTAVE)
        signal = np.linalg.norm(coef * problem.compute_feature_scales())
        if new_bin == bins[0] or new_scale < _MIN_NOISE_TO_SIGNAL * signal:
            # Without noise or outliers, a tiny delta would only make an explicit alpha empty the model.
            has_outliers = bins[histogram > 0][-1] > scale_bin + _OUTLIER_BINS
            return float(2 * (scale if has_outliers else deviation))
        has_converged, scale_bin, scale = scale_bin - new_bin <= _CONVERGED_STEP_BINS, new_bin, new_scale
        if has_converged:
            break
    return float(2 * scale)


def _create_pilot_problem(
    data: Dataset, family: HuberFamily, fit_intercept: bool, has_factor_groups: bool
) -> GLMProblem:
    """With ``has_factor_groups``, each factor is a group, so that ``delta`` does not depend on its reference level."""
    ones = np.ones(data.X.shape[1])
    settings = Settings(
        family, Penalty(ones, 0 * ones, -np.inf * ones, np.inf * ones), grouping=None,
        fit_intercept=fit_intercept, standardize=True, relax=False, tol=1e-6, max_iter=MAX_ITER,
    )  # fmt: skip
    if data.encoder is None or not has_factor_groups:
        return create_problem(data, settings)
    labels = data.encoder.column_indices
    grouping = Grouping(np.arange(len(labels)), labels, np.sqrt(np.bincount(labels))[labels])
    return FactorGroupProblem(
        data, settings._replace(penalty=settings.penalty._replace(l1=0 * ones), grouping=grouping)
    )


def _find_median_bin(bins: Indices, histogram: Floats, fitted_fraction: float) -> int:
    """The median without the smallest ``fitted_fraction`` of the rows, since each coefficient can zero one residual."""
    cumulative = histogram.cumsum() / histogram.sum()
    return int(bins[cumulative.searchsorted((1 + fitted_fraction) / 2 + 1e-9)])  # The margin covers rounding error.


def _find_mean_bin(bins: Indices, histogram: Floats) -> int:
    return round(_BINS_PER_OCTAVE * np.log2(np.average(2 ** (bins / _BINS_PER_OCTAVE), weights=histogram)))


def _has_majority_tie(data: Dataset, mean: float, deviation: float) -> bool:
    """Whether more than half of the weight has the same target, up to rounding error."""
    lower, upper = -1.1 * deviation, 1.1 * deviation  # The median is within one standard deviation of the mean.
    while upper - lower > _TIE_TOLERANCE * (abs(mean) + deviation):
        edges = np.linspace(lower, upper, _TIE_BIN_COUNT + 1)
        histogram = sum_residuals(data, functools.partial(_bin_values, edges), mean)
        below_edges = histogram.cumsum()[:-1] / histogram.sum()
        # The window includes the adjacent bins, since tied values may straddle an edge.
        first, last = np.clip(below_edges.searchsorted(0.5) + np.array([-2, 1]), 0, _TIE_BIN_COUNT)
        if below_edges[last] - below_edges[first] <= 0.5 + 1e-9:
            return False
        lower, upper = edges[first], edges[last]
    return True


def _bin_values(edges: Floats, values: Floats, weights: Floats) -> Floats:
    return np.bincount(edges.searchsorted(values), weights, len(edges) + 1)


def _bin_magnitudes(edges: Floats, values: Floats, weights: Floats) -> Floats:
    return _bin_values(edges, np.abs(values), weights)
