"""Grouping of rows into folds, and checks that the data suffices for cross-validation."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from proxkit.cli.io.console import InputError, format_count, quote_text
from proxkit.cli.modeling.splits import Split, Splitter
from proxkit.cli.modeling.training_data import TrainingData
from proxkit.core.types import Indices
from proxkit.tabular.variable import Variable

_MIN_ROWS = 10
_MIN_GROUPS = 4
_MAX_NESTED_CV_ROWS = 3000  # With more rows, one outer fold gives an accurate score.
_MAX_NESTED_CV_ENTRIES = 300_000


def group_by_identifiers(data: TrainingData, splitter: Splitter, needs_search: bool) -> tuple[TrainingData, Splitter]:
    """Keep the rows that share a repeated identifier in one fold, so that no entity is scored after training on it.

    Identifiers are applied in order of decreasing cardinality. An identifier that would make the folds infeasible is
    skipped with a note.
    """
    groups = np.arange(data.sample.row_count)
    for identifier in sorted(data.identifiers, key=lambda variable: -len(variable.levels)):
        merged_groups = _merge_groups(groups, identifier)
        grouped_splitter, name = splitter._replace(groups=merged_groups), quote_text(identifier.name)
        # Crossed identifiers, such as users and items, link nearly all rows.
        is_degenerate = data.groups is not None and 2 * np.bincount(merged_groups).max() > len(groups)
        if is_degenerate or _get_unsupported_reason(data, grouped_splitter, needs_search):
            data.notes.append(
                f"The identifier {name} repeats, but leaves too few groups for the folds: "
                "rows that share it may be in different folds, so a held-out score may be optimistic."
            )
            continue
        groups, splitter, data = merged_groups, grouped_splitter, data._replace(groups=merged_groups)
        data.roles[identifier.name] += "; groups the folds"
        data.notes.append(
            f"The identifier {name} repeats, so it groups the folds ({format_count(int(groups.max()) + 1, 'group')}); "
            "--group-by chooses another column, and --no-auto-group shuffles the rows."
        )
    return data, splitter


def _merge_groups(groups: Indices, identifier: Variable) -> Indices:
    """Join the groups that share a value of ``identifier``. A missing value joins none."""
    level_count, is_present = len(identifier.levels), ~identifier.is_missing
    group_nodes, node_count = level_count + groups, level_count + groups.max() + 1
    edges = identifier.values[is_present], group_nodes[is_present]
    graph = sp.coo_array((np.ones(len(edges[0])), edges), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1][group_nodes]


def create_outer_splits(file: Path, data: TrainingData, splitter: Splitter, needs_search: bool) -> list[Split]:
    """Return the splits of the held-out score: none, with a note, if alpha is given and the rows do not suffice."""
    reason = _get_unsupported_reason(data, splitter, needs_search)
    if reason is None:
        return _split_all_rows(data, splitter)
    if needs_search:
        raise InputError(f"{file} {reason}, or give --alpha")
    data.notes.append(f"There is no held-out score, since the file {reason}.")
    return []


def _split_all_rows(data: TrainingData, splitter: Splitter) -> list[Split]:
    is_small = data.sample.row_count <= _MAX_NESTED_CV_ROWS and data.sample.entry_count <= _MAX_NESTED_CV_ENTRIES
    return splitter.split_rows(np.arange(data.sample.row_count), None if is_small and splitter.times is None else 1)


def _get_unsupported_reason(data: TrainingData, splitter: Splitter, needs_search: bool) -> str | None:
    name, _, codes, levels = data.targets[0]
    if data.sample.row_count < _MIN_ROWS:
        return f"has {format_count(data.sample.row_count, 'usable row')}, and folds need {_MIN_ROWS}: add rows"
    min_class_size = 3 if splitter.fold_count > 2 else 4
    if levels and (class_sizes := np.bincount(codes)).min() < min_class_size:
        code = class_sizes.argmin()
        rarest_class, rows = quote_text(levels[code]), format_count(int(class_sizes[code]), "row")
        return (
            f"has the class {rarest_class} of {quote_text(name)} in {rows} (first in row "
            f"{data.row_numbers[codes == code][0]}), and folds need {min_class_size}: "
            f"correct it, or leave it out with --na {rarest_class}"
        )
    if splitter.groups is not None and len(np.unique(splitter.groups)) < _MIN_GROUPS:
        return f"has under {_MIN_GROUPS} groups for --group-by: choose another column"
    if splitter.times is not None:
        outer_splits = _split_all_rows(data, splitter)
        if not (outer_splits and splitter.split_rows(outer_splits[-1][0])):
            return "has too few distinct times for --time: choose another column"
    if "event" in data.auxiliary:
        name, _, events, _ = data.auxiliary["event"]
        if not all(events[train].any() for train in _list_training_sets(data, splitter, needs_search)):
            return (
                f"has {format_count(int(events.sum()), 'event')} in {quote_text(name)}, too few for the folds: add rows"
            )
    if levels and (splitter.groups is not None or splitter.times is not None):
        return _describe_absent_class(data, splitter, needs_search)
    return None


def _list_training_sets(data: TrainingData, splitter: Splitter, needs_search: bool) -> list[Indices]:
    """Return the training rows of the outer folds, and with ``needs_search`` those of the inner folds too."""
    training_sets = [train for train, _ in _split_all_rows(data, splitter)]
    searched_sets = [np.arange(data.sample.row_count), *training_sets] if needs_search else []
    return training_sets + [train for rows in searched_sets for train, _ in splitter.split_rows(rows)]


def _describe_absent_class(data: TrainingData, splitter: Splitter, needs_search: bool) -> str | None:
    name, _, codes, levels = data.targets[0]
    for train in _list_training_sets(data, splitter, needs_search):
        if not (class_sizes := np.bincount(codes[train], minlength=len(levels))).all():
            absent_class = quote_text(levels[class_sizes.argmin()])
            return (
                f"has the class {absent_class} of {quote_text(name)} in too few groups or too late for the folds: "
                f"leave it out with --na {absent_class}"
            )
    return None
