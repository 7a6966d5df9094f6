"""The table of coefficients, with reference levels and ratios, as records and as text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from proxkit.cli.io.console import format_float, sanitize_text, truncate_text
from proxkit.cli.modeling.fitting import NestedCVResult
from proxkit.cli.modeling.serialization import SavedModel, Term
from proxkit.estimators.frames import get_encoder
from proxkit.tabular.encoder import MISSING_LEVEL_NAME

_MAX_LOG_RATIO = 709  # Its exponential is the largest finite float.


class RankedTerm(NamedTuple):
    term: Term
    importance: float  # Standard deviation of the term's contribution to the linear predictor.
    selection_frequency: float  # Fraction of the folds that selected the term; 0 without cross-validation.


def rank_terms(terms: Sequence[Term], cv_result: NestedCVResult) -> list[RankedTerm]:
    """Return ``terms``, the selected variables of the final model, in order of decreasing importance."""
    (estimator, target_scale), search = cv_result.final_model, cv_result.search
    encoder, ranked_terms = get_encoder(estimator), []
    frequencies = np.zeros(len(encoder.columns))
    if search is not None:  # Its rows may lack levels that the final model has.
        np.maximum.at(frequencies, get_encoder(search.estimator_).column_indices, search.selection_frequency_)
    selected = np.unique(encoder.column_indices[np.atleast_2d(estimator.coef_).any(axis=0)])
    for term, index in zip(terms, selected, strict=True):
        coefs = np.array(term.coefficients) / target_scale
        if term.levels:
            variances = term.means @ (coefs - term.means @ coefs) ** 2
        else:
            variances = (coefs * estimator._feature_scales[encoder.offsets[index]]) ** 2
        ranked_terms.append(RankedTerm(term, float(variances.mean() ** 0.5), float(frequencies[index])))
    return sorted(ranked_terms, key=lambda ranked: -ranked.importance)


def _compute_ratio(coefficient: float) -> float | None:
    return math.exp(coefficient) if coefficient < _MAX_LOG_RATIO else None


def _is_reference(term: Term, level_index: int) -> bool:
    return len(term.levels) > 1 and level_index == 0


class CoefficientTable(NamedTuple):
    model: SavedModel
    terms: Sequence[RankedTerm]
    ratio_name: str | None  # The name of exp(coefficient), such as "odds_ratio".
    has_frequencies: bool

    def create_records(self) -> list[dict[str, Any]]:
        """Return a record per output, for the intercept and for each number and level of the selected variables."""
        rows: list[Any] = (
            [] if self.model.link == "hazard" else [("(intercept)", None, False, self.model.intercept, None)]
        )
        for term, _, frequency in self.terms:
            for index, values in enumerate(term.coefficients):
                level = (term.levels[index] or MISSING_LEVEL_NAME) if term.levels else None
                rows.append((term.name, level, _is_reference(term, index), values, frequency))
        names, records = self.get_field_names(), []
        for j, output in enumerate(self.model.outputs):
            for feature, level, is_reference, values, frequency in rows:
                record = {"output": output, "feature": feature, "level": level, "is_reference": is_reference}
                record |= {"coefficient": values[j], "selection_frequency": frequency}
                records.append({name: record.get(name, _compute_ratio(values[j])) for name in names})
        return records

    def get_field_names(self) -> list[str]:
        names = ["output"] * (len(self.model.outputs) > 1) + ["feature", "level", "is_reference", "coefficient"]
        return [*names, *filter(None, [self.ratio_name]), *["selection_frequency"] * self.has_frequencies]

    def format_rows(self, max_count: int) -> list[list[str]]:
        """Return rows for the header, the intercept, and about ``max_count`` references and non-zero coefficients."""
        outputs, rows = self.model.outputs, []
        titles = ["coefficient"] if len(outputs) == 1 else [truncate_text(name, 24) for name in outputs]
        header = ["variable", *titles, *([self.ratio_name.replace("_", " ")] if self.ratio_name else []), "folds"]
        blocks = list(map(self._format_term_rows, self.terms))
        total_count = sum(map(len, blocks))
        for block in blocks:  # A factor with many levels must not displace the other variables.
            rows += block[: max_count // 4] if total_count > max_count else block
        if omitted_count := total_count - len(rows := rows[:max_count]):
            rows.append([f"and {omitted_count:,} more, which --table lists"])
        if self.model.link != "hazard":
            rows.insert(0, ["(intercept)", *(format_float(value, 6) for value in self.model.intercept)])
        width = len(header) - (not self.has_frequencies)
        return [[*row, *[""] * width][:width] for row in [header, *rows]]

    def _format_term_rows(self, ranked: RankedTerm) -> list[list[str]]:
        term, rows = ranked.term, []
        for index, (label, values) in enumerate(zip(term.get_labels(), term.coefficients, strict=True)):
            if (is_reference := _is_reference(term, index)) or any(values):
                cells = ["reference" if is_reference else format_float(value, 6) for value in values]
                if self.ratio_name:
                    cells.append("inf" if (ratio := _compute_ratio(values[0])) is None else _format_ratio(ratio))
                rows.append([sanitize_text(label), *cells, "" if is_reference else f"{ranked.selection_frequency:.0%}"])
        return rows


def _format_ratio(ratio: float) -> str:
    """A ratio near 1, as for a column in small units, gets enough digits to differ from 1."""
    return format_float(ratio, 4 if ratio == 1 else min(max(4, 3 - math.floor(math.log10(abs(ratio - 1)))), 12))
