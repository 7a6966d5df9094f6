"""Feature importances and prediction diagnostics."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from proxkit.plotting.axes import Axes, escape_mathtext

_MAX_POINTS = 5000


def plot_feature_importance(names: Sequence[str], importances: Sequence[float], ax: Axes) -> None:
    ax.barh(range(len(names)), importances, tick_label=list(map(escape_mathtext, names)), height=0.7)
    ax.set(ylim=(max(len(names), 6) - 0.4, -0.6), xlabel="standard deviation of its part of the prediction")


def plot_predictions(actual: NDArray, predicted: NDArray, outputs: Sequence[str], ax: Axes) -> None:
    """Both arrays have shape (rows, outputs), or ``actual`` has one column that all outputs share."""
    rows = np.random.default_rng(0).permutation(len(actual))[:_MAX_POINTS]
    actual, predicted = np.broadcast_to(actual, predicted.shape)[rows], predicted[rows]
    style = {"s": 12, "alpha": 0.6 if len(rows) < 1000 else 0.25, "linewidths": 0, "rasterized": True}
    handles = [ax.scatter(x, y, **style) for x, y in zip(predicted.T, actual.T, strict=True)]  # type: ignore[arg-type]
    ax.axline((float(actual.mean()),) * 2, slope=1, color="0.2", linestyle="--", linewidth=1)
    if len(outputs) > 1:
        ax.legend(handles[:10], map(escape_mathtext, outputs[:10]), frameon=False)
    ax.set(xlabel="predicted", ylabel="actual")


def plot_confusion_matrix(actual: NDArray, predicted: NDArray, classes: Sequence[str], ax: Axes) -> None:
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (actual, predicted), 1)
    row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    if len(classes) <= 15:
        ax.set_xticks(range(len(classes)), list(map(escape_mathtext, classes)), rotation=30, ha="right")
        ax.set_yticks(range(len(classes)), list(map(escape_mathtext, classes)))
        for (i, j), count in np.ndenumerate(counts):
            color = "white" if row_fractions[i, j] > 0.5 else "black"
            ax.text(j, i, f"{count:,}", ha="center", va="center", color=color)
    ax.set(xlabel="predicted", ylabel="actual")


def plot_calibration(predicted: NDArray, observed: NDArray, event_name: str, ax: Axes) -> None:
    """Each point is a bin of rows, with its mean predicted probability and its observed frequency."""
    limit = min(1.1 * max(predicted.max(), observed.max()), 1.0)
    ax.axline((0, 0), slope=1, color="0.2", linestyle="--", linewidth=1)
    ax.plot(predicted, observed, "o-", clip_on=False)
    ax.set(xlim=(0, limit), ylim=(0, limit), ylabel="observed frequency")
    ax.set_xlabel(f"predicted probability of {escape_mathtext(event_name)}")


def plot_survival_curves(curves: dict[str, tuple[NDArray, NDArray]], time_name: str, ax: Axes) -> None:
    """``curves`` maps each label to the times and the survival from each of them onward."""
    for label, (times, survival) in curves.items():
        ax.step(times, survival, where="post", label=label)
    ax.legend(frameon=False)
    ax.set(ylim=(0, 1.02), xlabel=escape_mathtext(time_name), ylabel="survival (Kaplan-Meier)")
