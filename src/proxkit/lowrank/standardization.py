"""Standardizing the columns of a partly observed matrix, and deciding whether their units require it."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from proxkit.core.types import Array, Floats, Indices
from proxkit.lowrank.observed_entries import ObservedEntries, gather_values

_MIN_VARIANCE_RATIO = 2.0  # Shrinkage alone makes the errors of larger columns somewhat larger.
_FALSE_ALARM_PROBABILITY = 1e-3
_MAX_MEAN_RANGE = 10.0  # In standard deviations.


class ColumnScaler(NamedTuple):
    """The map ``value = means[column] + scales[column] * standardized``. A constant column has a scale of zero."""

    means: Floats
    scales: Floats

    def standardize(self, entries: ObservedEntries) -> ObservedEntries:
        divisors = np.where(self.scales > 0, self.scales, np.inf)
        deviations = entries.values - gather_values(self.means, entries.columns)
        return entries._replace(values=deviations / gather_values(divisors, entries.columns))

    def unstandardize(self, values: Array, columns: Array) -> Array:
        """A column index of -1 is an unseen column, which takes the median mean and scale."""
        means, scales = (np.append(statistic, np.median(statistic)) for statistic in self)
        return gather_values(means, columns) + gather_values(scales, columns) * values


def fit_column_scaler(entries: ObservedEntries, center: bool) -> ColumnScaler:
    """Use the means and standard deviations; without ``center``, zeros and root mean squares."""
    _, columns, values, (_, column_count) = entries
    counts, means = entries.sum_columns(), np.zeros(column_count)
    divisors = np.maximum(counts, 1)
    for _ in range(2 * center):  # The second pass makes the mean of a constant column exact.
        means += entries.sum_columns(values - gather_values(means, columns)) / divisors
    scales = np.sqrt(entries.sum_columns((values - gather_values(means, columns)) ** 2) / divisors)
    for statistic in (means, scales):
        statistic[counts == 0] = np.median(statistic[counts > 0])
    return ColumnScaler(means, scales)


def fit_error_scaler(entries: ObservedEntries) -> ColumnScaler:
    """Return column statistics with positive scales, for making prediction errors unit-free."""
    means, scales = fit_column_scaler(entries, center=True)
    return ColumnScaler(means, np.where(scales > 0, scales, np.median(scales[scales > 0]) if scales.any() else 1.0))


def has_mixed_units(residuals: Floats, columns: Indices, scaler: ColumnScaler) -> bool:
    """Whether the columns' means, or the validation ``residuals`` of a fit in shared units, contradict shared units.

    The residuals do if a column is predicted significantly worse than by its own mean, or if a noise level
    proportional to the columns' scales has a much higher Gaussian likelihood than one noise level for all.
    """
    means, scales = scaler
    if np.ptp(means) > _MAX_MEAN_RANGE * np.median(scales):
        return True
    squares, counts = (residuals / scales[columns]) ** 2, np.bincount(columns)
    thresholds = 2 * chdtri(np.maximum(counts, 1), _FALSE_ALARM_PROBABILITY / len(counts))
    if (np.bincount(columns, squares) > thresholds).any():
        return True
    proportional_variance = squares.mean() * np.exp(2 * np.log(scales[columns]).mean())
    return bool(_MIN_VARIANCE_RATIO * proportional_variance < np.mean(residuals**2))
