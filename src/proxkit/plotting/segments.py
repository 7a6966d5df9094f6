"""A signal with its segment means."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from proxkit.plotting.axes import Axes, escape_mathtext, get_or_create_axes

_MAX_POINTS = 50_000


def plot_segments(
    x: Any, y: NDArray, fitted: NDArray, outliers: NDArray, names: tuple[Any, Any], ax: Axes | None
) -> Axes:
    """``names`` are the labels of the two axes, or None."""
    ax, stride = get_or_create_axes(ax), 1 + len(y) // _MAX_POINTS
    ax.plot(x[::stride], y[::stride], ".", color="0.65", markersize=4 if len(y) < 1000 else 2, label="signal")
    if len(outliers):
        ax.plot(x[outliers], y[outliers], "x", color="C3", markersize=4, markeredgewidth=0.8, label="outlier")
    corners = np.r_[0, 1 + np.flatnonzero(np.diff(fitted)), len(y) - 1]
    ax.plot(x[corners], fitted[corners], drawstyle="steps-post", color="C0", label="segment mean")
    x_label, y_label = ("" if name is None else escape_mathtext(name) for name in names)
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderaxespad=0)
    return ax
