"""KKT checks for the columns outside the working set, and a heuristic screening rule that predicts which will enter.

The rule is a sequential strong rule whose correlation slopes are estimated along the path. It is not safe, so every
solution is checked.

Tibshirani et al. (2012), "Strong rules for discarding predictors in lasso-type problems".
"""

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import Design
from proxkit.terms.groups import Groups, complete_groups
from proxkit.terms.penalty import Penalty

_GROUP_RATIO_EXPONENT = 0.25  # The admission margin shrinks with this power of the mean group size (a heuristic).
_FINITE_DIFFERENCE_DIVISOR = 20  # The slope of a group's entry alpha is measured over the step divided by this.


class ExcludedFeatures:
    """Columns fixed at zero. Below its *entry alpha*, a column or its group violates the KKT conditions."""

    def __init__(self, design: Design, penalty: Penalty, groups: Groups | None) -> None:
        self._design, self._l1, self._groups = design, penalty.l1, groups
        scale = (divide_or_zero(1.0, penalty.l1) if groups is None else 1.0) * (design.column_norms > 0)
        self._positive_scale, self._negative_scale = scale * (penalty.upper > 0), scale * (penalty.lower < 0)
        self._correlation = self._correlation_slope = np.zeros(design.shape[1])
        self._alpha, self.has_slope = 0.0, False
        self._error_bound: Floats | float = 0.0  # Of the last check. A column within it of its threshold would fail.
        self.violating_indices: Indices = np.empty(0, np.intp)
        self._violation_alphas = np.empty(0)

    def remove_columns(self, columns: Indices) -> None:
        self._positive_scale[columns] = self._negative_scale[columns] = 0.0

    def set_correlation(self, correlation: Floats) -> None:
        """Set the correlations of all columns at the initial point."""
        self._correlation = correlation

    def update_violations_and_compute_scalings(self, thetas: Floats, alphas: Floats) -> Floats:
        """Record the violators; return the largest scaling, up to 1, that makes each ``theta`` dual feasible.

        One matrix product serves the batch. Each row is first divided by its alpha, so that all share a threshold.
        """
        ratios = alphas / alphas[0] if alphas[0] > 0 else np.ones(len(alphas))
        norm = float((np.sqrt(np.einsum("ij,ij->i", thetas, thetas)) / ratios).max()) or 1.0
        scaled = thetas * (1 / (ratios * norm))[:, None]
        (estimates, scale, error), threshold = self._design.estimate_correlations(scaled), alphas[0] / norm
        high, low = estimates.max(axis=0) * scale + error, estimates.min(axis=0) * scale - error
        self._error_bound = error * norm
        columns = np.flatnonzero(self._compute_entry_alphas(high, low) > threshold)
        values, error = estimates[:, columns] * scale[columns], error[columns]
        entry_alphas = self._compute_entry_alphas(values + error, values - error, columns) if len(columns) else values
        maxima = entry_alphas.max(axis=0)  # Tighter for a group, whose columns have their maxima at different alphas.
        self.violating_indices = columns[maxima > threshold]
        self._violation_alphas = maxima[maxima > threshold] * norm * ratios[-1]
        if len(alphas) > 1:  # The slope is a secant over up to three steps.
            row = max(len(alphas) - 4, 0)
            self._alpha, self._correlation = alphas[row], estimates[row] * (scale * (norm * ratios[row]))
        latest = estimates[-1] * (scale * (norm * ratios[-1]))
        if self._alpha > alphas[-1]:
            self._correlation_slope, self.has_slope = (self._correlation - latest) / (self._alpha - alphas[-1]), True
        self._alpha, self._correlation = alphas[-1], latest
        if not len(columns):
            return np.ones(len(alphas))
        return threshold / np.maximum(entry_alphas.max(axis=1), threshold or 1.0)

    def reset_slope(self) -> None:
        """Discard the slope, because the last correlations did not belong to a point on the path."""
        self._alpha, self.has_slope = 0.0, False

    def predict_entering_count(self, alpha: float) -> int:
        """The number of columns that would enter by ``alpha`` if the correlations kept their slopes."""
        return int(np.count_nonzero(self._extrapolate_entry_alphas(alpha) > alpha))

    def select_candidates(self, alpha: float, max_count: int, ratio: float) -> tuple[Indices, float]:
        """The violators and the columns with a predicted entry alpha above ``ratio * alpha``, up to ``max_count``.

        Also returns the highest priority (entry alpha divided by ``ratio``) among the omitted columns, or zero.
        """
        if self._groups is not None:  # The entry alpha of a large group varies less than that of a column.
            ratio **= (len(self._groups.indptr) / len(self._groups.labels)) ** _GROUP_RATIO_EXPONENT
        priority, violators = self._extrapolate_entry_alphas(alpha) / ratio, self.violating_indices
        priority[violators] = np.maximum(priority[violators], np.maximum(self._violation_alphas, alpha * 1.01))
        self.violating_indices, self._violation_alphas = violators[:0], self._violation_alphas[:0]
        candidates = np.flatnonzero(priority > alpha)
        if len(candidates) <= max_count:
            return candidates, 0.0
        ranked = candidates[np.argpartition(-priority[candidates], max_count)]
        is_selected = np.zeros(len(priority), np.bool_)
        is_selected[ranked[:max_count]] = True
        return np.flatnonzero(complete_groups(self._groups, is_selected)), float(priority[ranked[max_count]])

    def _compute_entry_alphas(self, high: Array, low: Array, columns: Array = slice(None)) -> Floats:
        """The worst case over correlations between ``low`` and ``high``."""
        values = np.maximum(high * self._positive_scale[columns], low * -self._negative_scale[columns])
        return values if self._groups is None else self._groups.compute_entry_alphas(values, self._l1, columns)

    def _extrapolate_entry_alphas(self, alpha: float) -> Floats:
        step = min(alpha - self._alpha, 0.0) * self.has_slope
        if self._groups is None or not step:
            predicted = self._correlation + self._correlation_slope * step if step else self._correlation
            return self._compute_entry_alphas(predicted + self._error_bound, predicted - self._error_bound)
        # A rotating correlation vector would gain norm along its tangent, so the entry alphas are extrapolated.
        change = self._correlation_slope * (step / _FINITE_DIFFERENCE_DIVISOR)
        correlations = np.array([self._correlation, self._correlation + change])
        current, perturbed = self._compute_entry_alphas(correlations, correlations)
        return current + _FINITE_DIFFERENCE_DIVISOR * (perturbed - current)
