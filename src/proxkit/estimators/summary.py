"""The text summary of a fitted model."""

from typing import Any

import numpy as np

from proxkit.core.types import Floats
from proxkit.estimators.frames import get_encoder, has_factors

_MIN_SELECTION_FREQUENCY = 0.5  # Features that the folds select this often are listed even if the refit drops them.


class Summary(str):
    """A string that a console or notebook displays without ``print``."""

    def __repr__(self) -> str:
        return str(self)


def summarize_model(model: Any, max_features: int) -> Summary:
    estimator, coefs = getattr(model, "estimator_", model), np.atleast_2d(model.coef_)
    strength = f"C={estimator.C:.4g}" if hasattr(estimator, "C") else f"alpha={model.alpha_:.4g}"
    refit = ", and refitted them unpenalized" if getattr(estimator, "relax", False) else ""
    counts = f"{len(model.selected_)} of {model.n_features_in_} features"
    heading = f"{type(estimator).__name__} selected {counts} at {strength}{refit}."
    table = _format_table(model, estimator, coefs, max_features)
    notes = [*_format_references(estimator, max_features), *_format_notes(model)]
    return Summary("\n".join([heading, *_format_cv_selection(model), "", *table, "", *notes]))


def _format_table(model: Any, estimator: Any, coefs: Floats, max_features: int) -> list[str]:
    """The coefficients, ordered by selection frequency and then by standardized magnitude."""
    has_folds = hasattr(model, "selection_frequency_")
    frequency = model.selection_frequency_ if has_folds else np.zeros(coefs.shape[1])
    listed = np.flatnonzero(coefs.any(axis=0) | (frequency >= _MIN_SELECTION_FREQUENCY))
    effects = np.abs(coefs[:, listed]).max(axis=0) * estimator._feature_scales[listed]
    names = get_encoder(estimator).get_encoded_names()
    rows = [["feature", *_format_output_names(estimator, len(coefs)), *["folds"] * has_folds]]
    if not hasattr(estimator, "predict_survival"):  # A baseline hazard replaces the intercept.
        rows.append(["(intercept)", *(f"{value:.5g}" for value in np.broadcast_to(model.intercept_, len(coefs)))])
    for j in listed[np.lexsort((-effects, -frequency[listed]))[:max_features]]:
        name = _escape_name(names[j])
        rows.append([name, *(f"{value + 0:.5g}" for value in coefs[:, j]), *[f"{frequency[j]:.0%}"] * has_folds])
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return [*table, f"... and {len(listed) - max_features} more"] if len(listed) > max_features else table


def _format_references(estimator: Any, max_count: int) -> list[str]:
    """The reference levels of the selected factors."""
    if not has_factors(estimator):
        return []
    encoder, is_selected = get_encoder(estimator), np.atleast_2d(estimator.coef_).any(axis=0)
    columns = [encoder.columns[index] for index in np.unique(encoder.column_indices[is_selected])]
    names = [_escape_name(f"{column.name}={column.level_names[0]}") for column in columns if column.has_reference]
    return [f"Reference levels: {', '.join(names[:max_count])}{', ..' * (len(names) > max_count)}."] if names else []


def _format_output_names(estimator: Any, count: int) -> list[str]:
    if hasattr(estimator, "classes_"):
        return [f"for {_escape_name(label)}" for label in estimator.classes_[-count:]]
    if hasattr(estimator, "quantile") and getattr(estimator, "loss", "quantile") == "quantile":
        return [f"quantile {quantile:g}" for quantile in np.ravel(estimator.quantile)]
    return ["coefficient"] if count == 1 else [f"target {index}" for index in range(count)]


def _escape_name(name: Any) -> str:
    return str(name) if str(name).isprintable() else repr(str(name))


def _format_cv_selection(model: Any) -> list[str]:
    if not hasattr(model, "cv_mean_"):
        return []
    alphas, mean, error = model._get_cv_curves()
    index = int(np.abs(alphas - model.alpha_).argmin())
    rule = "best" if model.rule == "min" else "largest within one standard error of the best"
    return [
        f"This alpha was the {rule} over {model.n_splits_} folds.",
        f"Its {model._score_name} was {mean[index]:.4g}, with a standard error of {error[index]:.2g}.",
        "This score selected alpha, so it is optimistically biased; evaluate on held-out rows.",
    ]


def _format_notes(model: Any) -> list[str]:
    stability = "Cross-validate to see how often each feature is selected."
    if hasattr(model, "selection_frequency_"):
        stability = '"folds" is the fraction of folds that selected the feature; it is not a significance test.'
    bound = "No bound on the optimization error is known for this fit."
    if (gap := getattr(model, "dual_gap_", None)) is not None:
        bound = f"The objective is within {np.sum(gap):.1e} of its minimum: optimization error, not statistical error."
    if (residual := getattr(model, "stationarity_", None)) is not None:
        bound = f"The fit is stationary to {residual:.1e}. Its penalty is not convex, so a lower minimum may exist."
    return ["Coefficients are in the original units of the features.", stability, bound]
