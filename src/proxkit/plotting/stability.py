"""The selection frequencies of stability selection."""

from collections.abc import Sequence
from typing import Any

from proxkit.plotting.axes import Axes, escape_mathtext, get_or_create_axes


def plot_selection_frequencies(
    names: Sequence[Any], frequencies: Any, threshold: float, bound: float, ax: Axes | None
) -> Axes:
    ax = get_or_create_axes(ax)
    colors = ["C0" if frequency >= threshold else "0.7" for frequency in frequencies]
    ax.barh(range(len(names)), frequencies, color=colors, tick_label=list(map(escape_mathtext, names)))
    ax.axvline(
        threshold, color="0.2", linestyle="--", label=f"threshold: at most {bound:.2g} false selections expected"
    )
    ax.set(xlim=(0, 1), ylim=(len(names) - 0.4, -0.6), xlabel="selection frequency")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return ax
