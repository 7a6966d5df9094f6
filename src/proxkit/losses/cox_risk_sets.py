"""The risk sets of survival data, as a directed acyclic graph that sums over all of them by additions alone.

Its sources are the rows, and each other node is the sum of its inputs. A *term* is a node that the partial likelihood
takes the logarithm of: one per event time, and under Efron's rule one more for each further tied event.

Nested risk sets form a chain. Start-stop intervals are split in two at a dyadic point, as in a disjoint sparse table,
so that each part lies on a chain. No row is ever subtracted from a running sum, which would cancel digits.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.types import Array, Floats, Indices


class RiskIntervals(NamedTuple):
    """The event times, sorted by stratum and time, and the range of them at which each row is at risk."""

    times: Floats
    time_strata: Indices  # The index in `strata` for each time.
    strata: Array  # The sorted labels; None without strata.
    first: Indices
    last: Indices  # Below `first` for a row that is in no risk set.
    event_rows: Indices  # The rows with an event and a positive weight. Each event is at the time `last`.


class RiskSetGraph(NamedTuple):
    """The nodes are the rows, then the terms, then partial sums. The edges are in topological order."""

    sources: Indices
    targets: Indices
    node_count: int
    tree_edge_count: int  # If the risk sets are nested, this many leading edges form a spanning forest; otherwise -1.
    term_times: Indices  # The leading terms are the whole risk sets, in order.
    term_weights: Floats
    tie_fractions: Floats  # The weight of each of the last edges: the fraction of tied events in a further term.


def get_stop_times(y: Array) -> Floats:
    return y["stop" if "stop" in y.dtype.names else "time"]


def find_risk_intervals(y: Array, weights: Floats) -> RiskIntervals:
    """``y`` is a structured array from `read_survival_targets`. A row is at risk at ``start < time <= stop``."""
    stop, event_rows = get_stop_times(y), np.flatnonzero(y["event"] & (weights > 0))
    times = np.unique(stop[event_rows])
    last = times.searchsorted(stop, "right")
    first = times.searchsorted(y["start"], "right") if "start" in y.dtype.names else np.zeros_like(last)
    strata, time_strata = None, np.zeros(len(times), np.intp)
    if "strata" in y.dtype.names:
        (strata, codes), stride = np.unique(y["strata"], return_inverse=True), len(times) + 1
        keys = np.unique((codes * stride + last - 1)[event_rows])
        first, last = keys.searchsorted(codes * stride + first), keys.searchsorted(codes * stride + last)
        times, time_strata = times[keys % stride], keys // stride
    return RiskIntervals(times, time_strata, strata, first, np.where(weights > 0, last, first) - 1, event_rows)


def count_covering_intervals(first: Indices, last: Indices, size: int) -> Indices:
    """For each index below ``size``, the number of the closed intervals that contain it."""
    return np.cumsum(np.bincount(first, minlength=size + 1) - np.bincount(last + 1, minlength=size + 1))[:size]


def build_risk_set_graph(intervals: RiskIntervals, weights: Floats, is_efron: bool) -> RiskSetGraph:
    """Under Efron's rule, the terms of one time share its event weight equally, as in R's survival package."""
    _, time_strata, _, first, last, event_rows = intervals
    row_count, time_count, event_times = len(weights), len(time_strata), last[event_rows]
    term_counts = np.bincount(event_times) if is_efron else np.ones(time_count, np.intp)
    tied_times, extra_times = np.flatnonzero(term_counts > 1), np.repeat(np.arange(time_count), term_counts - 1)
    term_times = np.concatenate([np.arange(time_count), extra_times])
    term_weights = (np.bincount(event_times, weights[event_rows]) / term_counts)[term_times]
    tie_fractions = (1 + np.arange(len(extra_times)) - extra_times.searchsorted(extra_times)) / term_counts[extra_times]

    # A tied time has one node for its events and one for its other rows. For any other time, all three coincide.
    set_nodes, node_count = row_count + np.arange(time_count), row_count + len(term_times)
    event_nodes, other_nodes = set_nodes.copy(), set_nodes.copy()
    event_nodes[tied_times], other_nodes[tied_times] = node_count + np.arange(2 * len(tied_times)).reshape(2, -1)
    node_count += 2 * len(tied_times)
    is_tied = np.zeros(row_count, np.bool_)
    is_tied[event_rows] = term_counts[event_times] > 1
    rows, has_previous = np.flatnonzero(first <= last), np.append(False, time_strata[1:] == time_strata[:-1])
    if is_nested := not has_previous[first[rows]].any():
        edges = [(rows, np.where(is_tied[rows], event_nodes[last[rows]], other_nodes[last[rows]]))]
        sources = np.column_stack([other_nodes, event_nodes, set_nodes])[::-1]
        targets = np.column_stack([set_nodes, set_nodes, np.roll(other_nodes, 1)])[::-1]
        is_edge = np.column_stack([term_counts > 1, term_counts > 1, has_previous])[::-1]
        edges.append((sources[is_edge], targets[is_edge]))
    else:
        edges, node_count = _link_intervals(first, last - is_tied, other_nodes, node_count)
        edges.append((np.flatnonzero(is_tied), event_nodes[last[is_tied]]))
        edges += [(nodes[tied_times], set_nodes[tied_times]) for nodes in (other_nodes, event_nodes)]
    tree_edge_count = sum(len(sources) for sources, _ in edges) if is_nested else -1
    extra_nodes = row_count + np.arange(time_count, len(term_times))
    edges += [(nodes[extra_times], extra_nodes) for nodes in (other_nodes, event_nodes)]
    sources, targets = map(np.concatenate, zip(*edges, strict=True))
    return RiskSetGraph(sources, targets, node_count, tree_edge_count, term_times, term_weights, tie_fractions)


def _link_intervals(
    first: Indices, last: Indices, time_nodes: Indices, node_count: int
) -> tuple[list[tuple[Indices, Indices]], int]:
    """The edges that add each row to ``time_nodes[first : last + 1]``, and the new node count.

    The level of an interval is the highest bit in which its ends differ. At that level, each end is in one half of a
    block, and a chain leads from it to the middle of the block.
    """
    levels = np.where(first < last, np.frexp(first ^ last)[1] - 1, -1)
    edges = [(np.flatnonzero(first == last), time_nodes[first[first == last]])]
    for level in np.unique(levels[levels >= 0]).tolist():
        rows = np.flatnonzero(levels == level)
        is_covered = count_covering_intervals(first[rows], last[rows], len(time_nodes)) > 0
        times, nodes = np.flatnonzero(is_covered), node_count + is_covered.cumsum() - 1
        edges += [(rows, nodes[first[rows]]), (rows, nodes[last[rows]])]
        left = times[(times >> level & 1 == 0) & ((times + 1) >> level & 1 == 0)]
        right = times[(times >> level & 1 == 1) & ((times - 1) >> level & 1 == 1)][::-1]
        edges += [(nodes[left], nodes[left + 1]), (nodes[right], nodes[right - 1]), (nodes[times], time_nodes[times])]
        node_count += len(times)
    return edges, node_count
