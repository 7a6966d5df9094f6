"""Nested cross-validation: the inner folds select alpha, and the outer folds estimate the prediction error."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import proxkit as pk
from proxkit.cli.modeling.estimators import ModelOptions, build_estimator
from proxkit.cli.modeling.sample import Sample
from proxkit.cli.modeling.splits import Split, Splitter
from proxkit.core.types import Array, Floats, Indices
from proxkit.estimators.base import PathEstimator
from proxkit.estimators.cv import PathCV
from proxkit.estimators.frames import get_encoder
from proxkit.estimators.path import Path, fit_path

_MAX_REPEATED_SEARCH_ROWS = 30_000
_MAX_FULL_SEARCH_ROWS = 100_000
_MIN_SAMPLED_SEARCH_ROWS = 20_000
_SEARCH_ROWS_PER_COEFFICIENT = 500  # The estimation error is then about 0.2% of the loss, even without a penalty.
# The best alpha is proportional to the noise in the gradient, n^(-1/2). The excess loss is quadratic in alpha, and the
# one-standard-error rule equates it with an error of the order n^(-1/2).
_ALPHA_EXPONENTS = {"min": 0.5, "1se": 0.25}


class FittedModel(NamedTuple):
    estimator: Any
    target_scale: Array  # The divisor of each target.

    def compute_linear_predictor(self, sample: Sample) -> Floats:
        """Return an array of shape (rows, outputs), in the units of the targets."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*The training rows had no such value")
            linear_predictor = self.estimator._predict_with_offset(sample.X, sample.offset)
        return linear_predictor.reshape(sample.row_count, -1) * self.target_scale


class NestedCVResult(NamedTuple):
    final_model: FittedModel  # Fitted on all rows.
    search: PathCV | None
    search_row_count: int
    is_search_sampled: bool
    held_out_predictions: list[tuple[Split, Floats]]  # Each outer split, with the linear predictor of its test rows.


class StabilityResult(NamedTuple):
    selected: list[str]
    frequencies: dict[str, float]  # Those above zero, in decreasing order.
    threshold: float
    bound: float  # On the expected number of false selections.
    selected_per_half: int


class Fitter(NamedTuple):
    model: str
    options: ModelOptions
    sample: Sample
    splitter: Splitter
    alpha: float | None = None
    rule: str = "min"
    full_search: bool = False

    def run_nested_cv(self, splits: list[Split], report_progress: Callable[[str], None]) -> NestedCVResult:
        """Predict the test rows of the outer ``splits`` from their training rows alone, then fit all rows."""
        row_count, predictions, search = self.sample.row_count, [], None
        for number, (train, test) in enumerate(splits, 1):
            report_progress(f"Fitting without held-out fold {number} of {len(splits)}")
            rows = self._select_search_rows(train)
            fitter = self._replace(sample=self.sample.select_rows(rows), splitter=self.splitter.select_rows(rows))
            model, search = fitter._fit_model()
            predictions.append(((train, test), model.compute_linear_predictor(self.sample.select_rows(test))))
            del fitter  # Frees the training rows before the next fit.
        report_progress("Fitting all rows")
        if search is not None and row_count > _MAX_REPEATED_SEARCH_ROWS:  # Another search would select the same alpha.
            alpha = search.alpha_ * (len(rows) / len(train)) ** _ALPHA_EXPONENTS[self.rule]
            model, _ = self._replace(alpha=alpha)._fit_model(initial_coef=search.coef_)
            return NestedCVResult(model, search, len(rows), len(rows) < len(train), predictions)
        model, search = self._fit_model()
        return NestedCVResult(model, search, 0 if search is None else row_count, False, predictions)

    def compute_path(self, cv_result: NestedCVResult) -> Path | None:
        """Return the regularization path on all rows."""
        estimator, y, _ = self._prepare_fit()
        if not isinstance(estimator, PathEstimator):
            return None
        search, alpha = cv_result.search, cv_result.final_model.estimator.alpha_
        alphas = 100 if search is None else np.union1d(search.alphas_, [alpha])
        return fit_path(estimator.set_params(relax=False), self.sample.X, y, alphas, **self.sample.fit_params)

    def run_stability_selection(self, names: Sequence[str], max_false_selections: float) -> StabilityResult:
        estimator, y, _ = self._prepare_fit()
        selector = pk.StabilitySelection(
            estimator, max_false_selections=max_false_selections, random_state=self.splitter.seed
        ).fit(self.sample.X, y, self.splitter.groups, **self.sample.fit_params)
        order = np.argsort(-selector.selection_frequency_, kind="stable")
        frequencies = {names[j]: value for j in order if (value := float(selector.selection_frequency_[j]))}
        selected = [names[j] for j in order[selector.get_support()[order]]]
        bound, count = float(selector.false_selection_bound_), int(selector.n_features_per_fit_)
        return StabilityResult(selected, frequencies, selector.threshold, bound, count)

    def _select_search_rows(self, rows: Indices) -> Indices:
        """Return ``rows``, or a random sample of them if they far exceed what the selection of alpha needs."""
        classes, (_, y, _, _, trials) = self.splitter.classes, self.sample
        is_unshuffled = self.splitter.groups is not None or self.splitter.times is not None
        if len(rows) <= _MAX_FULL_SEARCH_ROWS or self.full_search or self.alpha is not None:
            return rows
        if self.model.startswith("online") or (is_unshuffled and classes is not None):  # A fold might lose a class.
            return rows
        # The rarest class, the events or the non-zero counts carry the information. Unequal weights reduce it.
        fractions = [np.mean(y[rows] != 0)] if classes is None else list(np.bincount(classes[rows]) / len(rows))
        fractions += [] if trials is None else [np.mean(y[rows] < trials[rows])]
        weights = self.sample.weights[rows] / self.sample.weights[rows].max()
        informative_count = min(fractions) * weights.sum() ** 2 / (weights @ weights)
        output_count = 1 if classes is None else max(int(classes.max()), 1)
        required_count = _SEARCH_ROWS_PER_COEFFICIENT * output_count * self.sample.count_encoded_columns()
        if 2 * required_count >= informative_count:
            return rows
        count = max(int(len(rows) * required_count / informative_count), _MIN_SAMPLED_SEARCH_ROWS)
        return np.sort(np.random.default_rng(self.splitter.seed).choice(rows, count, replace=False))

    def _prepare_fit(self) -> tuple[Any, Array, Array]:
        """Return a new estimator, its ``y``, and the divisor of each target."""
        options = self.options._replace(encoded_column_count=self.sample.count_encoded_columns())
        estimator, y = build_estimator(self.model, options), self.sample.y
        if y.ndim == 1 or not options.standardize:
            return estimator, y, 1.0
        deviations = y - np.average(y, axis=0, weights=self.sample.weights)
        scale = np.average(deviations**2, axis=0, weights=self.sample.weights) ** 0.5
        scale = np.where(np.ptp(y, axis=0) > 0, scale, 1.0)  # Otherwise the target with the largest scale dominates.
        return estimator, y / scale, scale

    def _fit_model(self, initial_coef: Floats | None = None) -> tuple[FittedModel, PathCV | None]:
        (estimator, y, target_scale), X, fit_params = self._prepare_fit(), self.sample.X, self.sample.fit_params
        if not isinstance(estimator, PathEstimator):
            return FittedModel(self._fit_online_model(estimator), target_scale), None
        if self.alpha is None:
            search = PathCV(estimator, self.splitter.split_rows(np.arange(len(y))), self.rule).fit(X, y, **fit_params)
            return FittedModel(search.estimator_, target_scale), search
        data = estimator._prepare_forwarded_data(X, y, **{"sample_weight": None, "offset": None} | fit_params)
        estimator.set_params(**estimator._get_alpha_parameters(self.alpha, data))
        if initial_coef is not None:
            estimator.set_params(warm_start=True).coef_ = initial_coef
        return FittedModel(estimator._fit(X, data), target_scale), None

    def _fit_online_model(self, estimator: Any) -> Any:
        """It has no ``standardize``, so a first pass measures the scales, which then multiply the penalty."""
        X, y, sample_weight, _, _ = self.sample
        estimator.set_params(alpha=self.alpha, random_state=self.splitter.seed).fit(X, y, sample_weight)
        if not self.options.standardize:
            return estimator
        encoder = get_encoder(estimator)
        is_penalized = np.array([column.name not in self.options.unpenalized for column in encoder.columns])
        factor = estimator._feature_scales * is_penalized[encoder.column_indices]
        return estimator.set_params(penalty_factor=factor).fit(X, y, sample_weight)
