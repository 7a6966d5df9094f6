"""Tables of coefficients, as frames of the caller's library."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from proxkit.core import validation
from proxkit.core.types import Floats, Indices, Mask
from proxkit.estimators.frames import get_encoder
from proxkit.tabular.encoder import Encoder
from proxkit.tabular.frames import select_frame_library


class _Terms(NamedTuple):
    """The rows of the table of one output: the intercept, then each numeric column and each level."""

    features: list[str]
    levels: list[str | None]
    is_reference: Mask
    variable_indices: Indices  # -1 for the intercept.

    def expand(self, values: Floats, intercepts: Any, reference_value: float) -> Floats:
        """``values`` with an entry per term, where their last axis had one per encoded column."""
        expanded = np.full((*values.shape[:-1], len(self.features)), reference_value)
        expanded[..., np.flatnonzero(~self.is_reference)[1:]], expanded[..., 0] = values, intercepts
        return expanded


def _list_terms(encoder: Encoder) -> _Terms:
    rows: list[Any] = [("(intercept)", None, False, -1)]
    for index, column in enumerate(encoder.columns):
        for code, level in enumerate(column.level_names or [None]):
            rows.append((str(column.name), level, column.has_reference and not code, index))
    features, levels, is_reference, variable_indices = map(list, zip(*rows, strict=True))
    return _Terms(features, levels, np.array(is_reference), np.array(variable_indices))


def build_coefficient_table(
    model: Any, selected_only: bool, include_intercept: bool, selection_frequency: Floats | None = None
) -> Any:
    coefs = np.atleast_2d(model.coef_)[None]
    intercepts = np.broadcast_to(model.intercept_, coefs.shape[:2])
    return build_path_table(model, None, coefs, intercepts, selected_only, include_intercept, selection_frequency)


def build_path_table(
    model: Any,
    alphas: Floats | None,
    coefs: Floats,
    intercepts: Floats,
    selected_only: bool,
    include_intercept: bool,
    selection_frequency: Floats | None = None,
) -> Any:
    """The table of ``coefs``, of shape (alphas, outputs, encoded columns). ``model`` supplies the names and scales."""
    encoder, output_count = get_encoder(model), coefs.shape[1]
    terms, is_listed = _list_terms(encoder), np.ones((len(coefs), len(encoder.columns) + 1), bool)
    if validation.validate_bool("selected_only", selected_only):
        is_listed[:, :-1] = np.logical_or.reduceat(coefs.any(axis=1), encoder.offsets[:-1], axis=1)
    is_listed[:, -1] = validation.validate_bool("include_intercept", include_intercept)
    values = terms.expand(coefs, intercepts.reshape(coefs.shape[:2]), 0.0)
    alpha_indices, outputs, rows = np.nonzero(np.broadcast_to(is_listed[:, None, terms.variable_indices], values.shape))

    library = select_frame_library(model._frame_library)
    coefficients = values[alpha_indices, outputs, rows] + 0.0  # Without negative zeros.
    columns: dict[str, Any] = {} if alphas is None else {"alpha": alphas[alpha_indices]}
    if output_count > 1:
        columns["output"] = nw.new_series("", list(model._output_names), nw.String(), backend=library)[outputs]
    for name, texts in (("feature", terms.features), ("level", terms.levels)):
        columns[name] = nw.new_series("", texts, nw.String(), backend=library)[rows]
    columns |= {"is_reference": terms.is_reference[rows], "coefficient": coefficients}
    if output_count == 1 and (ratio_name := getattr(model, "_ratio_name", None)):  # Classes have no common baseline.
        with np.errstate(over="ignore"):
            columns[ratio_name] = np.exp(coefficients)
    columns["standardized_coefficient"] = coefficients * terms.expand(model._feature_scales, np.nan, 0.0)[rows]
    if selection_frequency is not None:
        columns["selection_frequency"] = terms.expand(selection_frequency, np.nan, np.nan)[rows]
    return _create_frame(columns, library)


def _create_frame(columns: dict[str, Any], library: Any) -> Any:
    """NaN becomes each library's missing value."""
    series = {}
    for name, values in columns.items():
        if isinstance(values, nw.Series):
            series[name] = values.to_native().array if library == "pandas" else values  # Without the gathered index.
        else:
            series[name] = values
    frame = nw.from_dict(series, backend=library)
    return frame.with_columns(nw.selectors.numeric().fill_nan(None)).to_native()
