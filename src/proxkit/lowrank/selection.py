"""Selecting the penalties and the standardization of a completion on a validation set."""

from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import get_namespace, move_to_device, move_to_host
from proxkit.core.types import Array, Floats
from proxkit.engines.low_rank.completion import CompletionEngine
from proxkit.engines.low_rank.subspace import Factors
from proxkit.lowrank.observed_entries import ObservedEntries, compute_factor_entries
from proxkit.lowrank.offsets import Offsets, compute_column_means, fit_offsets
from proxkit.lowrank.standardization import ColumnScaler, fit_column_scaler, fit_error_scaler, has_mixed_units

_VALIDATION_FRACTION = 0.1
_ALPHA_RATIO = 0.75  # Between consecutive alphas of the search.
_SEARCH_TOL = 1e-3  # The relative decrease of the objective that ends a fit of the search.
_MIN_ALPHA_FRACTION = 1e-4  # Of alpha_max.
_MIN_RELATIVE_GAIN = 1e-3  # The decrease of the validation error that justifies a higher rank.
_MAX_TRAILING_COMPONENT_COST = 1e8  # The number of trailing singular values times the number of entries.
_MIN_TESTABLE_COUNT = 1000  # With fewer validation entries, `has_mixed_units` has too little power.
_MAX_REFINEMENT_COUNT = 8
_RIDGE_GRID = (1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1)


class AlphaSearch(NamedTuple):
    alpha: float
    factors: Factors
    rmse: float
    baseline_rmse: float  # Of the offsets alone.


class HyperparameterSelection(NamedTuple):
    """Hyperparameters, with the training set's fit as a warm start. With ``ridge=None`` the offsets are final."""

    offsets: Offsets
    ridge: float | None
    search: AlphaSearch | None  # None if alpha was given.

    def predict(self, entries: ObservedEntries) -> Array:
        assert self.search is not None
        rows, columns = entries.rows, entries.columns
        return self.offsets.compute_entries(rows, columns) + compute_factor_entries(self.search.factors, rows, columns)

    def refine_scaler(self, scaler: ColumnScaler, train: ObservedEntries, center: bool) -> ColumnScaler:
        """Re-estimate ``scaler`` from this fit to ``scaler.standardize(train)``.

        The new means include the imputed entries, and the new scales are proportional to each column's noise level.
        The pooled noise level counts as one extra entry per column.
        """
        assert self.search is not None
        residuals, offsets = scaler.standardize(train).values - self.predict(train), self.offsets
        counts, sums, squares = map(train.sum_columns, (None, residuals, residuals**2))
        shifts = offsets.mean + offsets.rows.mean() + offsets.columns + compute_column_means(self.search.factors)
        shifts += sums / (counts + 1)
        noise_ratios = np.sqrt((squares / (squares.sum() / counts.sum() or 1.0) + 1) / (counts + 1))
        return ColumnScaler(scaler.means + center * scaler.scales * shifts, scaler.scales * noise_ratios)

    def transpose(self) -> "HyperparameterSelection":
        search = self.search and self.search._replace(factors=self.search.factors.transpose())
        return HyperparameterSelection(self.offsets.transpose(), self.ridge, search)


class _ScalingCandidate(NamedTuple):
    selection: HyperparameterSelection
    scaler: ColumnScaler | None  # For the fit to all entries; None is shared units.
    residuals: Floats  # On the validation set, in the units of the data, on the host.


def select_hyperparameters(
    entries: ObservedEntries, alpha: float | None, center: bool, ridge: float | None, standardize: bool | None
) -> tuple[HyperparameterSelection, ColumnScaler | None]:
    """Select each argument that is None. If a scaler is returned, the selection applies to the scaled entries."""
    if alpha is not None and not (center and ridge is None):
        offsets = Offsets(0.0, np.zeros(entries.shape[0]), np.zeros(entries.shape[1]))
        selection = HyperparameterSelection(offsets, ridge if center else None, None)
    elif alpha is not None or standardize is not None:
        train, validation = _split_train_validation(entries)
        if standardize:
            train, validation = map(fit_column_scaler(train, center).standardize, (train, validation))
        selection = _select_penalties(train, validation, alpha, center, ridge)
    else:
        return _select_scaling(entries, center, ridge)[:2]
    return selection, fit_column_scaler(entries, center) if standardize else None


def _select_scaling(entries: ObservedEntries, center: bool, ridge: float | None) -> _ScalingCandidate:
    """Choose among no scaling, unit variance and unit noise. The last two are invariant to the columns' units."""
    (train, validation), error_scaler = _split_train_validation(entries), fit_error_scaler(entries)
    validation_columns = move_to_host(validation.columns)

    def fit_scaled(scaler: ColumnScaler, final_scaler: ColumnScaler) -> _ScalingCandidate:
        selection = _select_penalties(scaler.standardize(train), scaler.standardize(validation), None, center, ridge)
        predictions = scaler.unstandardize(selection.predict(validation), validation.columns)
        return _ScalingCandidate(selection, final_scaler, move_to_host(validation.values - predictions))

    def select_candidate(default: _ScalingCandidate, alternative: _ScalingCandidate) -> _ScalingCandidate:
        """The alternative must gain two standard errors in a paired test on unit-free losses."""
        gains = (np.abs(default.residuals) - np.abs(alternative.residuals)) / error_scaler.scales[validation_columns]
        return alternative if gains.mean() > 2 * gains.std() / len(gains) ** 0.5 else default

    selection = _select_penalties(train, validation, None, center, ridge)
    shared = _ScalingCandidate(selection, None, move_to_host(validation.values - selection.predict(validation)))
    is_mixed = has_mixed_units(shared.residuals, validation_columns, error_scaler)
    if not is_mixed and len(validation.values) >= _MIN_TESTABLE_COUNT:
        return shared
    scaler, full_scaler = fit_column_scaler(train, center), fit_column_scaler(entries, center)
    scaled = fit_scaled(scaler, full_scaler)
    for _ in range(_MAX_REFINEMENT_COUNT):
        scaler = scaled.selection.refine_scaler(scaler, train, center)
        # A column that is constant in the training set may vary in the validation set.
        refined = fit_scaled(scaler, ColumnScaler(*np.where(scaler.scales > 0, scaler, full_scaler)))
        if (scaled := select_candidate(scaled, refined)) is not refined:
            break
    if is_mixed:
        return select_candidate(scaled, shared)
    # The units may be shared, so scaling must lower both the raw and the standardized squared error.
    gains = shared.residuals**2 - scaled.residuals**2
    return scaled if min(gains.sum(), (gains / error_scaler.scales[validation_columns] ** 2).sum()) > 0 else shared


def _select_penalties(
    train: ObservedEntries, validation: ObservedEntries, alpha: float | None, center: bool, ridge: float | None
) -> HyperparameterSelection:
    if train.shape[0] < train.shape[1]:
        return _select_penalties(train.transpose(), validation.transpose(), alpha, center, ridge).transpose()
    offsets = zero_offsets = Offsets(0.0, np.zeros(train.shape[0]), np.zeros(train.shape[1]))
    selected_ridge = None
    if center:
        selected_ridge, offsets = _select_ridge(train, validation, _RIDGE_GRID if ridge is None else (ridge,))
    if alpha is not None:
        return HyperparameterSelection(offsets, selected_ridge, None)
    search = _search_alpha(offsets.subtract_from(train), offsets.subtract_from(validation))
    # Where the factors explain most of the variance, they must also cancel the noise in the offsets, and may do
    # better without them.
    if center and ridge is None and selected_ridge != _RIDGE_GRID[0] and search.rmse < search.baseline_rmse / 2:
        mean_only = zero_offsets._replace(mean=offsets.mean)
        alternative = _search_alpha(mean_only.subtract_from(train), mean_only.subtract_from(validation))
        if alternative.rmse < 0.95 * search.rmse:
            offsets, factors = mean_only.absorb_factor_means(alternative.factors)
            selected_ridge, search = None, alternative._replace(factors=factors, baseline_rmse=search.baseline_rmse)
    if search.factors.rank:  # The spectral norm of noise grows as the square root of the number of entries.
        search = search._replace(alpha=search.alpha / (1 - _VALIDATION_FRACTION) ** 0.5)
    return HyperparameterSelection(offsets, selected_ridge, search)


def _split_train_validation(entries: ObservedEntries) -> tuple[ObservedEntries, ObservedEntries]:
    """The training and validation sets, which depend neither on the order of the entries nor on a transposition."""
    count, tall = len(entries.values), entries.transpose() if entries.shape[0] < entries.shape[1] else entries
    order = get_namespace(tall.rows).argsort(tall.rows * tall.shape[1] + tall.columns, stable=True)
    validation_mask = np.zeros(count, bool)
    validation_count = max(round(_VALIDATION_FRACTION * count), 1)
    validation_mask[np.random.default_rng(0).choice(count, validation_count, replace=False)] = True
    validation_mask = move_to_device(validation_mask, order)
    return entries.take(order[~validation_mask] if count > 1 else order), entries.take(order[validation_mask])


def _select_ridge(
    train: ObservedEntries, validation: ObservedEntries, ridges: tuple[float, ...]
) -> tuple[float, Offsets]:
    trials: list[tuple[float, float, Offsets]] = []
    for ridge in ridges:
        offsets = fit_offsets(train, ridge, trials[-1][2] if trials else None)
        trials.append((offsets.subtract_from(validation).compute_rmse(), ridge, offsets))
        if len(trials) > 1 and trials[-1][0] > trials[-2][0] * (1 + 1e-9):
            break
    return min(trials, key=lambda trial: trial[0])[1:]


def _is_too_expensive(factors: Factors, entry_count: int) -> bool:
    """Trailing singular values are close to the noise spectrum, so certifying them dominates the cost."""
    values = move_to_host(factors.singular_values)
    trailing_count = np.count_nonzero(values < values.max(initial=0.0) / 50)
    return bool(trailing_count > max(_MAX_TRAILING_COMPONENT_COST / entry_count, 16))


def _search_alpha(train: ObservedEntries, validation: ObservedEntries) -> AlphaSearch:
    """Follow a warm-started path of low-accuracy fits, until the validation error stops decreasing."""
    engine, baseline_rmse = CompletionEngine(*train), validation.compute_rmse()
    alpha = alpha_max = engine.compute_alpha_max()
    best, failure_count = AlphaSearch(alpha_max, engine.factors, baseline_rmse, baseline_rmse), 0
    max_rank = max(5 * len(train.values) // sum(train.shape), 16)  # A higher rank would only interpolate.
    while failure_count < 2 + (best.alpha == alpha_max) and engine.factors.rank <= max_rank:
        if (alpha := alpha * _ALPHA_RATIO) <= _MIN_ALPHA_FRACTION * alpha_max:
            break
        for _ in range(6):
            previous_objective = engine.compute_objective(alpha)
            engine.run_iteration(alpha, _SEARCH_TOL)
            rmse, rank = validation.compute_rmse(engine.factors), engine.factors.rank
            is_better = rmse < best.rmse * (1 - _MIN_RELATIVE_GAIN)
            is_overfitting = rank > min(2 * best.factors.rank + 16, max_rank) and not is_better
            if _is_too_expensive(engine.factors, len(train.values)):
                return best
            if is_overfitting or engine.compute_objective(alpha) >= (1 - _SEARCH_TOL) * previous_objective:
                break
        if is_better:
            best, failure_count = AlphaSearch(alpha, engine.factors, rmse, baseline_rmse), 0
        else:
            failure_count += 1 + (rmse > best.rmse * (1 + _MIN_RELATIVE_GAIN))
    return best
