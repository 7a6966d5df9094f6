"""The summary of a fit, as text and as JSON."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from proxkit.cli.io.console import align_rows, format_count, format_float, quote_text, truncate_text
from proxkit.cli.modeling.fitting import Fitter, NestedCVResult, StabilityResult
from proxkit.cli.modeling.scores import HeldOutResult
from proxkit.cli.modeling.serialization import SavedModel
from proxkit.cli.modeling.training_data import TrainingData
from proxkit.cli.reporting.coefficients import CoefficientTable, RankedTerm

_MAX_LINES = 60
_LINK_SCALES = {"exp": "log of the mean", "logistic": "log odds", "margin": "margin", "hazard": "log hazard"}


class FitSummary(NamedTuple):
    file: Path
    data: TrainingData
    fitter: Fitter
    cv_result: NestedCVResult
    saved_model: SavedModel
    ranked_terms: list[RankedTerm]
    held_out: HeldOutResult | None
    stability: StabilityResult | None

    @property
    def gap(self) -> float | None:
        gap = getattr(self.cv_result.final_model.estimator, "dual_gap_", None)
        return None if gap is None else float(np.sum(gap))

    @property
    def stationarity(self) -> float | None:
        return getattr(self.cv_result.final_model.estimator, "stationarity_", None)

    @property
    def coefficient_table(self) -> CoefficientTable:
        # Several classes have no common baseline, so their coefficients are not log ratios.
        estimator, has_one_output = self.cv_result.final_model.estimator, len(self.saved_model.outputs) == 1
        ratio_name = getattr(estimator, "_ratio_name", None) if has_one_output else None
        return CoefficientTable(self.saved_model, self.ranked_terms, ratio_name, self.cv_result.search is not None)

    def format_heading(self) -> str:
        model, variables = self.saved_model, format_count(len(self.data.predictors), "variable")
        targets = ", ".join(map(quote_text, model.targets))
        return f"The {model.model} model of {targets} selected {len(model.terms):,} of {variables}."

    def format_stability_rows(self) -> list[list[str]]:
        frequencies = self.stability.frequencies.items() if self.stability else ()
        stable = set(self.stability.selected if self.stability else ())
        rows = [[truncate_text(name), f"{value:.0%}", "yes" if name in stable else "no"] for name, value in frequencies]
        return [["variable", "halves", "stable"], *rows[: min(len(stable) + 5, _MAX_LINES)]]

    def describe_stability(self) -> list[str]:
        assert self.stability is not None
        _, _, threshold, bound, count = self.stability
        return [
            f"Each random half of the rows selected {format_count(count, 'variable')}; "
            f"a stable one is in at least {threshold:.0%} of the halves.",
            f"The expected number of false selections is at most {bound:.2g}; --max-false-selections allows more.",
        ]

    def format_score_rows(self) -> list[list[str]]:
        scores = self.held_out.scores if self.held_out else []
        rows = [[truncate_text(name), *(format_float(v, 4) for v in values)] for name, *values in scores]
        return [["held-out score", "model", "baseline"], *rows]

    def describe_coefficients(self) -> list[str]:
        model, search = self.saved_model, self.cv_result.search
        positive_class = f" of {quote_text(model.classes[1])}" if len(model.classes) == 2 else ""
        scale = (f", on the {_LINK_SCALES[model.link]}" if model.link in _LINK_SCALES else "") + positive_class
        notes = [f"Coefficients are per unit{scale}, in order of decreasing importance."]
        if self.coefficient_table.ratio_name and self.saved_model.alpha > 0 and not self.fitter.options.relax:
            notes.append("The penalty shrinks the ratios toward 1; --relax refits the selected variables without it.")
        if search is None:
            return [*notes, f"Alpha is {model.alpha:.4g}, without cross-validation."]
        rule = "the best" if self.fitter.rule == "min" else "the largest within one standard error of the best"
        kind = "forward" if self.data.times is not None else "shuffled" if self.data.groups is None else "grouped"
        rows = format_count(self.cv_result.search_row_count, "row")
        sample = f"Those folds hold a random sample of {rows}, and alpha is rescaled to all; --full-search uses all."
        return [
            *notes,
            f"Alpha is {model.alpha:.4g}, {rule} over {search.n_splits_} {kind} folds.",
            *[sample] * self.cv_result.is_search_sampled,
            '"folds" is the fraction of folds that selected the variable. It measures stability, not significance.',
        ]

    def describe_scores(self) -> list[str]:
        if self.held_out is None:
            return []
        rows = format_count(self.held_out.row_count, "row")
        return [
            f"These {rows} were excluded from the fits that predicted them, and from the selection of alpha.",
            f"The baseline predicts {self.held_out.baseline_description}.",
        ]

    def describe_gap(self) -> str:
        if self.stationarity is not None:
            violation = f"the first-order conditions hold to {self.stationarity:.1e}"
            return (
                f"The penalty is not convex, so there is no certified gap: {violation}, at what may be a local minimum."
            )
        if self.gap is None:
            return "This model has no certified gap."
        bound = f"the objective is within {self.gap:.1e} of its minimum"
        return f"Certified gap: {bound}. That is optimization error, not statistical error."


def describe_data(file: Path, data: TrainingData) -> list[str]:
    """Describe the excluded rows and each column's role. More than `_MAX_LINES` numeric columns are only counted."""
    numeric_names = [name for name, role in data.roles.items() if role == "number"]
    skipped = set(numeric_names if len(numeric_names) > _MAX_LINES else ())
    rows = [[truncate_text(name), role] for name, role in data.roles.items() if name not in skipped]
    rows += [[f"the other {len(skipped):,}", "number"]] * bool(skipped)
    return [f"{file}: using {format_count(data.sample.row_count, 'row')}.", *data.notes, *align_rows(rows), ""]


def format_text(summary: FitSummary) -> str:
    rows = [[truncate_text(row[0], 70), *row[1:]] for row in summary.coefficient_table.format_rows(_MAX_LINES)]
    lines = [summary.format_heading(), "", *align_rows(rows, align_right=True), ""]
    lines += [*summary.describe_coefficients(), ""]
    if summary.held_out:
        lines += [*align_rows(summary.format_score_rows(), align_right=True), "", *summary.describe_scores()]
    lines.append(summary.describe_gap())
    if summary.stability:
        lines += ["", *align_rows(summary.format_stability_rows(), align_right=True), "", *summary.describe_stability()]
    return "\n".join(lines)


def format_json(summary: FitSummary) -> str:
    model, held_out = summary.saved_model, summary.held_out

    def label_outputs(values: list[float]) -> Any:
        return values[0] if len(values) == 1 else dict(zip(model.outputs, values, strict=True))

    scores = held_out and {name: {"model": score, "baseline": baseline} for name, score, baseline in held_out.scores}
    labeled_rows = [pair for t in model.terms for pair in zip(t.get_labels(), t.coefficients, strict=True)]
    document = {
        "model": model.model,
        "task": "classification" if model.classes else "regression",
        "targets": model.targets,
        "classes": model.classes,
        "rows": summary.data.sample.row_count,
        "alpha": model.alpha,
        "gap": summary.gap,
        "stationarity": summary.stationarity,
        "search_rows": summary.cv_result.search_row_count,
        "intercept": label_outputs(model.intercept),
        "coefficients": {label: label_outputs(row) for label, row in labeled_rows if any(row)},
        "coefficient_table": summary.coefficient_table.create_records(),
        "selected": [ranked.term.name for ranked in summary.ranked_terms],
        "stability": summary.stability and summary.stability._asdict(),
        "held_out": scores,
        "columns": summary.data.roles,
        "notes": summary.data.notes,
    }
    return json.dumps(document, indent=2, allow_nan=False)
