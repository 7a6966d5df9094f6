"""The units of the features and the target, and the default alpha and grid that follow from them.

An L1 term weighs against the loss in proportion to ``alpha / (feature scale * target scale)``, and a ridge term to
``alpha / feature scale ** 2``. A fixed fraction of ``alpha_max`` therefore suits only an L1 term, and only the
features in the largest units.

The geometric grid is that of Friedman, Hastie and Tibshirani (2010), "Regularization Paths for Generalized Linear
Models via Coordinate Descent".
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import divide_or_zero, move_to_host
from proxkit.core.types import Floats
from proxkit.glm.alpha_max import RIDGE_GRID_RATIO
from proxkit.glm.data import Dataset, is_partitioned
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.reductions import compute_nonzero_fractions, correlate_targets
from proxkit.losses.base import PiecewiseLinearFamily

_DEFAULT_ALPHA_FRACTION = 0.01
_MIN_RELEVANT_CORRELATION = 0.15  # Relative to the largest. Weaker features do not lower the default alpha.
_MAX_ALPHA_COUNT = 100_000
_MAX_FINAL_RIDGE_RATIO = 30.0  # A default grid ends where a ridge term shrinks by at most this multiple of eps.


def get_ignored_unit_ratio(data: Dataset) -> float:
    """The scale ratio below which two features count as having the same unit. Wide data tolerate more shrinkage."""
    return 30.0 if data.X.shape[1] > data.sample_count else 10.0


def compute_feature_units(data: Dataset, feature_scales: Floats) -> Floats:
    """The scales, corrected for sparsity if they differ widely: a rare word has a small scale but no small unit."""
    min_scale = feature_scales.min(initial=np.inf, where=feature_scales > 0)
    if feature_scales.max() <= get_ignored_unit_ratio(data) * min_scale:
        return feature_scales
    return divide_or_zero(feature_scales, compute_nonzero_fractions(data) ** 0.5)


def select_default_alpha(
    data: Dataset, alpha_max: float, ridge_ratio: float, units: Floats, get_correlations: Callable[[], Floats]
) -> float:
    """The alpha that shrinks the coefficients of the relevant features by about 1%, whatever their units.

    ``get_correlations`` returns a multiple of each feature's absolute correlation with the target.
    """
    is_penalized, max_unit = units > 0, units.max()
    max_ratio = get_ignored_unit_ratio(data)
    if max_unit > max_ratio * units.min(initial=np.inf, where=is_penalized):
        correlations = get_correlations()[is_penalized]
        units, correlations = units[is_penalized], divide_or_zero(correlations, correlations.max())
        min_unit = units.min(initial=max_unit, where=correlations >= _MIN_RELEVANT_CORRELATION)
        if (entry_ratio := (correlations * units).max() / min_unit) > max_ratio:
            alpha_max /= entry_ratio
        if max_unit > max_ratio * min_unit:
            ridge_ratio *= max_unit / min_unit
    return float(_DEFAULT_ALPHA_FRACTION * alpha_max / max(ridge_ratio, 1.0))


class PenaltyScales:
    """The scales of a problem after any standardization, and the alphas that follow from them."""

    def __init__(self, problem: GLMProblem) -> None:
        self.problem, self._settings = problem, problem.settings
        self._l1_weights = problem.settings.compute_l1_weights()

    @functools.cached_property
    def _is_pure_ridge(self) -> bool:
        return bool(self._settings.penalty.l2.any() and self._settings.has_engine and not self._l1_weights.any())

    @functools.cached_property
    def feature_units(self) -> Floats:
        return compute_feature_units(self.problem.data, self.problem.penalized_scales)

    @property
    def is_sparse(self) -> bool:
        """Whether the penalty can set coefficients to zero."""
        function = self._settings.penalty_function
        return bool(self._l1_weights.any()) if function is None else not function.traits.is_smooth

    @functools.cached_property
    def ridge_ratio(self) -> float:
        """The factor by which `alpha_max` exceeds the alpha at which the ridge term halves a coefficient."""
        settings = self._settings
        if self._is_pure_ridge:
            return 1.0 if isinstance(settings.family, PiecewiseLinearFamily) else 1 / RIDGE_GRID_RATIO
        if settings.penalty_function is None:
            if not settings.penalty.l2.any():
                return 0.0
            ridge_ratio = float(settings.penalty.l2.sum() * self.problem.coefficient_scale / self._l1_weights.sum())
            return ridge_ratio if settings.has_engine else min(ridge_ratio, 1 / RIDGE_GRID_RATIO)
        if settings.penalty_function.traits.is_homogeneous:
            return 0.0
        # Alternating magnitudes, since a penalty on differences vanishes at a constant vector.
        coef = np.resize([1.0, 0.5], len(self._l1_weights)) * self.problem.coefficient_scale
        coef = coef if settings.penalty_factor is None else coef * settings.penalty_factor
        linear, quadratic = self.problem.compute_penalty_derivatives(coef)
        return float(divide_or_zero(quadratic, linear))

    @functools.cached_property
    def alpha_max(self) -> float:
        """The start of a grid. Where no feature can enter, all alphas give the same fit and it is 1."""
        alpha_max = self.problem.compute_alpha_max()
        if self._is_pure_ridge and not isinstance(self._settings.family, PiecewiseLinearFamily):
            alpha_max /= self.problem.coefficient_scale  # The problem returns a multiple of the gradient.
        return alpha_max or 1.0

    def select_default_alpha(self) -> float:
        data, is_centered = self.problem.data, self._settings.fit_intercept

        def compute_correlations() -> Floats:
            numeric = data._replace(y=self._settings.family.compute_numeric_targets(data))
            products = correlate_targets(numeric, None if is_partitioned(data) else self.problem.design, is_centered)
            return divide_or_zero(products, self.problem.compute_feature_scales())

        return select_default_alpha(data, self.alpha_max, self.ridge_ratio, self.feature_units, compute_correlations)


def make_alpha_grid(scales: PenaltyScales, alphas: Any, eps: float | None) -> Floats:
    """Decreasing alphas: the given values, or a geometric grid of ``alphas`` points from ``alpha_max``."""
    if eps is not None:
        eps = validation.validate_number("eps", eps, max_value=1, positive=True)
    if type(alphas) is not np.ndarray and isinstance(alphas, numbers.Number):
        count = validation.validate_integer("alphas", alphas)
        if count > _MAX_ALPHA_COUNT:
            raise ValueError(f"alphas must be at most {_MAX_ALPHA_COUNT}, got {count}")
        if eps is None:
            eps = scales.problem.default_eps / max(scales.ridge_ratio / _MAX_FINAL_RIDGE_RATIO, 1.0)
        return scales.alpha_max * eps ** (np.arange(count) / max(count - 1, 1))
    grid = validation.validate_array("alphas", move_to_host(alphas), real=True)
    if grid.ndim != 1 or not 0 < len(grid) <= _MAX_ALPHA_COUNT:
        raise ValueError(f"alphas must be a count or a list of 1 to {_MAX_ALPHA_COUNT} values, got shape {grid.shape}")
    negated = -grid.astype(np.float64, copy=False)
    negated.sort()
    if negated[-1] > 0:
        raise ValueError("alphas must not be negative")
    return -negated
