"""The report of a fit, as a self-contained HTML page."""

import base64
import dataclasses
import io
import warnings
from collections.abc import Callable
from functools import partial
from importlib import resources

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from proxkit.cli.io.console import format_count, quote_text, sanitize_text, truncate_text
from proxkit.cli.modeling.scores import HeldOutResult, compute_calibration_curve, compute_survival_by_risk
from proxkit.cli.modeling.serialization import compute_predictions
from proxkit.cli.reporting.fit_summary import FitSummary
from proxkit.estimators.path import Path
from proxkit.plotting import diagnostics
from proxkit.plotting.stability import plot_selection_frequencies

_MAX_ROWS, _MAX_BARS = 500, 20
type _Plot = Callable[[Axes], object]


def _render_figure(draw: _Plot) -> str:
    """Return an SVG data URL for an ``img`` element, in which the browser lays out the text and runs no scripts."""
    figure, stream = Figure((6.4, 4.2), layout="constrained"), io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "proxkit"}):
        warnings.filterwarnings("ignore", "Glyph")
        draw(ax := figure.subplots())
        ax.set_title("")
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]), dpi=150)
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def _create_held_out_plots(summary: FitSummary, held_out: HeldOutResult) -> dict[str, _Plot]:
    model, (sample, linear_predictor, _) = summary.saved_model, held_out.predictions
    if model.link == "hazard":
        curves, time_name = compute_survival_by_risk(held_out.predictions), truncate_text(model.targets[0])
        return {"Held-out rows by predicted risk": partial(diagnostics.plot_survival_curves, curves, time_name)}
    plots: dict[str, _Plot] = {}
    predicted = compute_predictions(model.link, linear_predictor)
    if not model.classes:
        actual, names = sample.y.reshape(len(predicted), -1), [truncate_text(name, 24) for name in model.outputs]
        return {"Fit on held-out rows": partial(diagnostics.plot_predictions, actual, predicted, names)}
    if "trials" not in summary.data.auxiliary:
        names = [truncate_text(name, 18) for name in model.classes]
        plots["Fit on held-out rows"] = partial(diagnostics.plot_confusion_matrix, sample.y, predicted, names)
    if model.link == "logistic":
        event_name = (
            quote_text(truncate_text(model.classes[1], 24)) if len(model.classes) == 2 else "the predicted class"
        )
        probabilities, frequencies, _ = compute_calibration_curve(held_out.predictions)
        plots["Calibration on held-out rows"] = partial(
            diagnostics.plot_calibration, probabilities, frequencies, event_name
        )
    return plots


def _draw_path(summary: FitSummary, path: Path, ax: Axes) -> None:
    names = (
        [variable.name for variable in summary.data.predictors] if path.feature_names is None else path.feature_names
    )
    labels = [truncate_text(name, 26) for name in names]
    outputs = [truncate_text(name, 10) for name in summary.saved_model.outputs]
    path = dataclasses.replace(path, feature_names=labels, output_names=outputs)
    path.plot(ax=ax, labels=8, standardize=summary.fitter.options.standardize)
    ax.axvline(summary.saved_model.alpha, color="0.2", linestyle="--", linewidth=1)


def _render_figures(summary: FitSummary) -> dict[str, str]:
    """Return the data URL of each figure, by title."""
    plots: dict[str, _Plot] = {}
    if top := summary.ranked_terms[:_MAX_BARS]:
        names, importances = [truncate_text(row.term.name, 32) for row in top], [row.importance for row in top]
        plots["Importance of the selected variables"] = partial(diagnostics.plot_feature_importance, names, importances)
    if summary.held_out:
        plots |= _create_held_out_plots(summary, summary.held_out)
    if (path := summary.fitter.compute_path(summary.cv_result)) is not None:
        plots["Regularization path; the dashed line is the selected alpha"] = partial(_draw_path, summary, path)
    if (search := summary.cv_result.search) is not None:
        plots["Cross-validation curve"] = search.plot
    if (stability := summary.stability) is not None:
        frequencies = dict(list(stability.frequencies.items())[:_MAX_BARS])
        arguments = [truncate_text(name, 32) for name in frequencies], list(frequencies.values())
        plots["Stability selection"] = partial(
            plot_selection_frequencies, *arguments, stability.threshold, stability.bound
        )
    return {title: _render_figure(draw) for title, draw in plots.items()}


def render_report(summary: FitSummary) -> str:
    source = resources.files("proxkit.cli.reporting").joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_sanitize_value).from_string(source)
    roles = [["column", "role"], *map(list, summary.data.roles.items())]
    rows = format_count(summary.data.sample.row_count, "row")
    coefficients, figures = summary.coefficient_table.format_rows(_MAX_ROWS), _render_figures(summary)
    return template.render(summary=summary, rows=rows, figures=figures, coefficients=coefficients, roles=roles)


def _sanitize_value(value: object) -> object:
    return value if hasattr(value, "__html__") else sanitize_text(value)
