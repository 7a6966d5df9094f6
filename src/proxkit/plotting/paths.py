"""Regularization paths and cross-validation curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proxkit.plotting.axes import Axes, escape_mathtext, get_or_create_axes

_MAX_LINES = 2000  # More lines would only overplot.


def plot_path(alphas: Any, coefs: Any, names: Any, outputs: Sequence[str], label_count: int, ax: Axes | None) -> Axes:
    ax = get_or_create_axes(ax)
    active_columns = np.unique(coefs.indices)
    curves = coefs[:, active_columns].toarray()
    order = np.argsort(-np.abs(curves[-1]), kind="stable")[:_MAX_LINES]
    feature_count = coefs.shape[1] // len(outputs)
    labeled_lines = []
    for index in order[:label_count]:
        target, feature = divmod(active_columns[index], feature_count)
        name = f"x{feature}" if names is None else escape_mathtext(names[feature])
        name += f" ({escape_mathtext(outputs[target])})" if len(outputs) > 1 else ""
        labeled_lines += ax.plot(alphas, curves[:, index], label=name, linewidth=1.6, zorder=3)
    ax.plot(alphas, curves[:, order[label_count:]], color="0.75", linewidth=0.7)
    if labeled_lines:
        ax.legend(handles=labeled_lines, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    _configure_alpha_axis(ax, alphas)
    ax.set(ylabel="coefficient", title="Regularization path")
    return ax


def plot_cv(
    alphas: NDArray, mean: NDArray, error: NDArray, alpha_min: float, alpha_1se: float, score_name: str, ax: Axes | None
) -> Axes:
    ax = get_or_create_axes(ax)
    ax.plot(alphas, mean, label="mean over folds")
    ax.fill_between(alphas, mean - error, mean + error, alpha=0.2, label="one standard error")
    ax.axvline(alpha_min, color="0.2", linestyle="--", linewidth=1, label=f"best: {alpha_min:.3g}")
    ax.axvline(alpha_1se, color="0.2", linestyle=":", linewidth=1, label=f"one-SE rule: {alpha_1se:.3g}")
    ax.legend(edgecolor="none", framealpha=0.9)  # Opaque, since a vertical line may cross it.
    _configure_alpha_axis(ax, alphas)
    ax.set(ylabel=score_name, title="Cross-validation")
    return ax


def _configure_alpha_axis(ax: Axes, alphas: NDArray) -> None:
    """Use a decreasing logarithmic axis, so that model size grows from left to right."""
    if alphas[-1] > 0:
        ax.set_xscale("log")
    elif alphas[0] > 0:
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0][-1])
    ax.xaxis.set_inverted(True)
    ax.set_xlabel("alpha")
