"""Held-out scores of a model and of an intercept-only baseline. All of them use the weights of the rows."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logit
from sklearn import metrics

from proxkit.cli.modeling.estimators import Link, is_classification
from proxkit.cli.modeling.sample import Sample
from proxkit.cli.modeling.serialization import compute_predictions, compute_probabilities
from proxkit.cli.modeling.splits import Split
from proxkit.core.types import Array, Floats, Indices

_CALIBRATION_BIN_COUNT = 10
_RISK_GROUP_NAMES = "lowest third", "middle third", "highest third"
_REGRESSION_METRICS = {
    "R2": metrics.r2_score,
    "RMSE": metrics.root_mean_squared_error,
    "mean absolute error": metrics.mean_absolute_error,
}
_BASELINE_DESCRIPTIONS = {
    "identity": "the mean", "exp": "the mean", "logistic": "the frequency of each class",
    "margin": "the most frequent class", "quantiles": "the quantiles of the target", "hazard": "equal risks",
}  # fmt: skip


class Score(NamedTuple):
    name: str
    model: float
    baseline: float


class Predictions(NamedTuple):
    sample: Sample  # Without features. Binomial trials are split into a row of failures and a row of successes.
    linear_predictor: Floats
    fold_indices: Indices


class HeldOutResult(NamedTuple):
    scores: list[Score]
    baseline_description: str
    row_count: int
    predictions: Predictions


class Scorer(NamedTuple):
    link: Link
    targets: Sequence[str]
    quantiles: Sequence[float]
    power: float  # Of the variance function, under the link "exp".

    def compute_scores(self, sample: Sample, folds: Sequence[tuple[Split, Floats]]) -> HeldOutResult:
        """Score the linear predictors in ``folds``. The baseline is fitted on the same outer training rows."""
        sample, tests = sample._replace(X=None), [test for (_, test), _ in folds]
        held_out, fold_indices = (
            sample.select_rows(np.concatenate(tests)),
            np.repeat(range(len(tests)), list(map(len, tests))),
        )
        intercepts = np.vstack([self._fit_intercepts(sample.select_rows(train)) for (train, _), _ in folds])
        null_predictor = intercepts[fold_indices] + (0.0 if held_out.offset is None else held_out.offset[:, None])
        rows = np.tile(np.arange(held_out.row_count), 1 if sample.trials is None else 2)
        model, baseline = (
            Predictions(_split_trials(held_out), predictor[rows], fold_indices[rows])
            for predictor in (np.vstack([predictor for _, predictor in folds]), null_predictor)
        )
        model_scores, baseline_scores = self._score_predictions(model), self._score_predictions(baseline)
        scores = [Score(name, float(value), float(baseline_scores[name])) for name, value in model_scores.items()]
        if self.link == "exp" and scores[0].baseline > 0:
            scores.insert(0, Score("deviance explained", 1 - scores[0].model / scores[0].baseline, 0.0))
        description = _BASELINE_DESCRIPTIONS[self.link] + ", adjusted for the offset or exposure" * (
            sample.offset is not None
        )
        scores = [score for score in scores if np.isfinite(score[1:]).all()]
        return HeldOutResult(scores, description, held_out.row_count, model)

    def _fit_intercepts(self, sample: Sample) -> Array:
        sample = _split_trials(sample)
        y, weights, offset = sample.y, sample.weights, 0.0 if sample.offset is None else sample.offset
        if self.link == "hazard":
            return 0.0
        if self.link == "quantiles":
            return np.quantile(y - offset, self.quantiles, weights=weights, method="inverted_cdf")
        if self.link == "exp":
            exposure = np.exp(offset + np.zeros(len(y)))
            rate = weights @ (y * exposure ** (1 - self.power)) / (weights @ exposure ** (2 - self.power))
            return np.log(max(rate, np.finfo(float).tiny))
        if not is_classification(self.link):
            return np.average(y - offset, axis=0, weights=weights)
        if len(priors := np.bincount(y, weights, 2) / weights.sum()) > 2:
            return np.log(priors)
        prior = priors[1].clip(1e-15, 1 - 1e-15)
        if sample.offset is None:
            return logit(prior)
        from scipy.optimize import brentq

        bracket = logit(prior) - sample.offset.max() - 1, logit(prior) - sample.offset.min() + 1
        return brentq(lambda intercept: np.average(expit(intercept + offset), weights=weights) - prior, *bracket)

    def _score_predictions(self, predictions: Predictions) -> dict[str, float]:
        if self.link == "hazard":
            from proxkit.losses.cox_concordance import compute_concordance

            return {"concordance": _average_over_folds(predictions, lambda y, z, w: compute_concordance(y, z[:, 0], w))}
        if is_classification(self.link):
            return self._score_classes(predictions)
        weights, predicted = predictions.sample.weights, compute_predictions(self.link, predictions.linear_predictor)
        actual, scores = predictions.sample.y.reshape(len(predicted), -1), {}
        if self.link == "quantiles":
            return self._score_quantiles(actual - predicted, weights)
        if self.link == "exp":
            predicted = predicted.clip(1e-100, 1e100)
            deviance = metrics.mean_tweedie_deviance(actual, predicted, sample_weight=weights, power=self.power)
            scores = {
                "mean deviance": deviance,
                "observed / predicted total": (weights @ actual / (weights @ predicted))[0],
            }
        for j, target in enumerate(self.targets):
            for name, metric in _REGRESSION_METRICS.items():
                label = f"{name} of {target}" if len(self.targets) > 1 else name
                scores[label] = metric(actual[:, j], predicted[:, j], sample_weight=weights)
        return scores

    def _score_quantiles(self, residuals: Floats, weights: Floats) -> dict[str, float]:
        tau, fractions = np.array(self.quantiles), weights / weights.sum()
        scores = {"pinball loss": (fractions @ np.maximum(tau * residuals, (tau - 1) * residuals)).mean()}
        scores |= {f"coverage of quantile {q:g}": c for q, c in zip(tau, fractions @ (residuals <= 0), strict=True)}
        if len(tau) > 1:
            is_covered = (residuals[:, 0] >= 0) & (residuals[:, -1] <= 0)
            scores[f"coverage of interval {tau[0]:g} to {tau[-1]:g}"] = fractions @ is_covered
        return scores

    def _score_classes(self, predictions: Predictions) -> dict[str, float]:
        (sample, z, _), is_binary = predictions, predictions.linear_predictor.shape[1] == 1
        y, fractions = sample.y, sample.weights / sample.weights.sum()
        scores = {"accuracy": np.average(compute_predictions(self.link, z) == y, weights=sample.weights)}
        if self.link == "logistic" and not is_binary:  # Only normalized scores are comparable between rows.
            predictions = predictions._replace(linear_predictor=(z := log_softmax(z, axis=1)))
        scores["AUC"] = _average_over_folds(predictions, _compute_auc)
        if self.link == "logistic":
            log_likelihoods = log_expit((2 * y - 1) * z[:, 0]) if is_binary else z[np.arange(len(y)), y]
            errors = expit(z) - y[:, None] if is_binary else np.exp(z) - np.eye(z.shape[1], dtype=bool)[y]
            probabilities, frequencies, bin_weights = compute_calibration_curve(predictions)
            scores["log loss"], scores["Brier score"] = (
                -fractions @ log_likelihoods,
                fractions @ (errors**2).sum(axis=1),
            )
            scores["calibration error"] = np.average(np.abs(probabilities - frequencies), weights=bin_weights)
        return scores


def _split_trials(sample: Sample) -> Sample:
    """Return the failures of all rows as class 0, followed by their successes as class 1, weighted by their counts."""
    if sample.trials is None:
        return sample
    weights = (sample.weights * [sample.trials - sample.y, sample.y]).ravel()
    offset = None if sample.offset is None else np.tile(sample.offset, 2)
    return Sample(None, np.repeat([0, 1], sample.row_count), weights, offset)


def _average_over_folds(predictions: Predictions, metric: Callable[[Array, Floats, Floats], float]) -> float:
    """Average a rank statistic over the folds that define it. Different fits have no common scale to pool."""
    (sample, linear_predictor, fold_indices), values, totals = predictions, [], []
    for fold_index in range(fold_indices.max() + 1):
        rows = np.flatnonzero((fold_indices == fold_index) & (sample.weights > 0))
        with contextlib.suppress(ValueError):  # The fold has no comparable pair.
            values.append(metric(sample.y[rows], linear_predictor[rows], sample.weights[rows]))
            totals.append(sample.weights[rows].sum())
    return float(np.average(values, weights=totals)) if values else np.nan


def _compute_auc(y: Indices, scores: Floats, weights: Floats) -> float:
    """With several classes, the mean over those in ``y`` of the AUC of one class against the rest."""
    if len(classes := np.flatnonzero(np.bincount(y))) < 2:
        raise ValueError("y has one class")
    columns = {1: scores[:, 0]} if scores.shape[1] == 1 else {label: scores[:, label] for label in classes}
    values = []
    for label, column in columns.items():
        ranks = np.unique(column, return_inverse=True)[1]
        positives, negatives = np.bincount(ranks, weights * (y == label)), np.bincount(ranks, weights * (y != label))
        values.append(positives / positives.sum() @ (negatives.cumsum() - negatives / 2) / negatives.sum())
    return float(np.mean(values))


def _assign_quantile_bins(values: Floats, weights: Floats, bin_count: int) -> Indices:
    """Return bins of about equal weight. Equal values share a bin, so some bins may be empty."""
    ranks = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(ranks, weights)
    return ((totals.cumsum() - totals / 2) / totals.sum() * bin_count).astype(np.intp).clip(max=bin_count - 1)[ranks]


def compute_calibration_curve(predictions: Predictions) -> tuple[Floats, Floats, Floats]:
    """Return the mean probability, the observed frequency and the weight of each decile of the probabilities.

    They refer to the second of two classes, or to the predicted one of several.
    """
    (sample, linear_predictor, _), weights = predictions, predictions.sample.weights
    probabilities = compute_probabilities(linear_predictor)
    labels = 1 if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    probabilities = probabilities[np.arange(sample.row_count), labels]
    bins = _assign_quantile_bins(probabilities, weights, _CALIBRATION_BIN_COUNT)
    sums = np.array([np.bincount(bins, weights * values) for values in (probabilities, sample.y == labels, 1.0)])
    predicted, observed, totals = sums[:, sums[2] > 0]
    return predicted / totals, observed / totals, totals


def compute_survival_by_risk(predictions: Predictions) -> dict[str, tuple[Floats, Floats]]:
    """Return the Kaplan-Meier curve, pooled over the strata, of each third of the risk scores within the folds."""
    (sample, risks, fold_indices), groups, curves = predictions, np.zeros(predictions.sample.row_count, np.intp), {}
    for fold_index in range(fold_indices.max() + 1):
        rows = fold_indices == fold_index
        groups[rows] = _assign_quantile_bins(risks[rows, 0], sample.weights[rows], len(_RISK_GROUP_NAMES))
    for group in np.unique(groups):
        y, weights = sample.y[groups == group], sample.weights[groups == group]
        has_start = "start" in y.dtype.names
        times, stops = np.unique(y["stop" if has_start else "time"], return_inverse=True)
        entries = times.searchsorted(y["start"], "right") if has_start else np.zeros_like(stops)
        changes = np.bincount(entries, weights, len(times) + 1) - np.bincount(stops + 1, weights)
        events = np.bincount(stops, weights * y["event"])
        survival = np.cumprod(1 - events / np.maximum(changes.cumsum()[:-1], np.where(events > 0, events, 1.0)))
        origin = y["start"].min() if has_start else min(times[0], 0.0)
        curves[_RISK_GROUP_NAMES[group]] = np.append(origin, times), np.append(1.0, survival)
    return curves
