"""The concordance index, in O(n log n) by a sweep over the event times with a Fenwick tree of the risk ranks.

Harrell, Califf, Pryor, Lee and Rosati (1982), "Evaluating the yield of medical tests".
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Array, Floats, Indices
from proxkit.losses.cox_risk_sets import count_covering_intervals, find_risk_intervals


def compute_concordance(y: Array, risks: Floats, weights: Floats) -> float:
    """The weighted fraction of comparable pairs in which the event has the higher risk; a tie in risk counts half.

    An event is comparable with each row of its stratum that is at risk at its time and has no event at that time.
    """
    times, _, _, first, last, event_rows = find_risk_intervals(y, weights)
    event_times, last = last[event_rows], last - y["event"]
    rows = np.flatnonzero(first <= last)
    if not count_covering_intervals(first[rows], last[rows], len(times)).any():
        raise ValueError("y has no event with another row at risk at its time, so the concordance index is undefined")
    # At each time, the sweep inserts the rows that enter, removes those that left, and then queries the events.
    operation_rows = np.concatenate([rows, rows, event_rows])
    signs = np.repeat([1.0, -1.0, 0.0], [len(rows), len(rows), len(event_rows)])
    order = np.concatenate([first[rows], last[rows] + 1, event_times]).argsort(kind="stable")
    levels, ranks = np.unique(risks, return_inverse=True)
    operation_rows, weights = operation_rows[order], weights / weights.max()
    return _sweep_times(ranks[operation_rows], weights[operation_rows], signs[order], np.zeros(len(levels) + 1))


@kernel
def _sweep_times(ranks: Indices, weights: Floats, signs: Floats, tree: Floats) -> float:
    concordant = comparable = 0.0
    for k in range(len(ranks)):
        if signs[k] == 0:
            concordant += weights[k] * (_sum_prefix(tree, ranks[k]) + _sum_prefix(tree, ranks[k] + 1)) / 2
            comparable += weights[k] * _sum_prefix(tree, len(tree) - 1)
            continue
        index = ranks[k] + 1
        while index < len(tree):
            tree[index] += signs[k] * weights[k]
            index += index & -index
    return min(max(concordant / comparable, 0.0), 1.0)


@kernel
def _sum_prefix(tree: Floats, count: int) -> float:
    total = 0.0
    while count > 0:
        total += tree[count]
        count &= count - 1
    return total
