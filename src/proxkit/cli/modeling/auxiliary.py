"""Columns that are neither targets nor predictors: weights, offsets, trials, and the parts of a survival outcome."""

from collections.abc import Mapping

import numpy as np

from proxkit.cli.io.console import format_count, format_list, quote_text, suggest_names
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.table import Table
from proxkit.core.types import Floats, Mask
from proxkit.tabular.variable import Variable

AUXILIARY_ROLES = {  # By option.
    "weights": "weights", "offset": "offset", "exposure": "exposure", "trials": "trials", "event": "event indicator",
    "start": "start time", "strata": "strata",
}  # fmt: skip
_EVENT_BY_LABEL = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}


def _reject_cells(table: Table, name: str, is_invalid: Mask, problem: str) -> None:
    if is_invalid.any():
        raise table.create_cell_error(name, int(is_invalid.argmax()), f"{problem}: correct it, or remove the row")


def read_auxiliary(reader: ColumnReader, option: str, name: str) -> Variable:
    """Read the column ``name`` for ``option``, and check the range of its values. They may be missing."""
    if option in ("event", "strata"):
        return reader.read_column(name, "category")
    table, variable = reader.table, reader.read_column(name)
    if variable.kind in ("category", "date"):
        raise table.create_column_error(name, f"must hold numbers for --{option}: choose another")
    if option == "exposure":
        _reject_cells(table, name, variable.values <= 0, "is not positive, as an exposure must be")
    if option == "weights":
        _reject_cells(table, name, variable.values < 0, "is a negative weight")
    if option == "trials":
        _reject_cells(table, name, (variable.values < 0) | (variable.values % 1 > 0), "is not a number of trials")
    return variable


def convert_events(table: Table, variable: Variable, event_value: str | None) -> Variable:
    """Return 1 for an event and 0 for censoring. A coding such as 1 and 2 is not guessed."""
    name, _, codes, levels = variable
    if event_value is not None:
        if not any(events := [float(level.casefold() == event_value.casefold()) for level in levels]):
            suggestion = suggest_names(event_value, levels)
            raise table.create_column_error(name, f"has no {quote_text(event_value)} for --event-value; {suggestion}")
    elif all(level.lower() in _EVENT_BY_LABEL for level in levels):
        events = [_EVENT_BY_LABEL[level.lower()] for level in levels]
    else:
        problem = f"has the values {format_list(map(quote_text, levels))}, not 0 and 1"
        raise table.create_column_error(name, f"{problem}: name the one that marks an event with --event-value")
    return Variable(name, "number", np.append(events, np.nan)[codes])


def check_against_target(table: Table, target: Variable, auxiliary: Mapping[str, Variable]) -> None:
    if target.levels:  # The model then rejects the target.
        return
    if (trials := auxiliary.get("trials")) is not None:
        is_invalid = (target.values < 0) | (target.values % 1 > 0) | (target.values > trials.values)
        problem = f"is not a number of successes between 0 and {quote_text(trials.name)}"
        _reject_cells(table, target.name, is_invalid, problem)
    if (start := auxiliary.get("start")) is not None:
        _reject_cells(table, start.name, start.values >= target.values, f"is not before {quote_text(target.name)}")


def describe_auxiliary(option: str, variable: Variable) -> str:
    role = AUXILIARY_ROLES[option]
    if option == "event":
        return f"{role}, {format_count(int(variable.values.sum()), 'event')}"
    return f"{role}, {format_count(len(variable.levels), 'level')}" if option == "strata" else role


def compute_offset(auxiliary: Mapping[str, Variable]) -> Floats | None:
    """Return the offset plus the log of the exposure, or None without either."""
    offset = auxiliary["offset"].values if "offset" in auxiliary else None
    if "exposure" not in auxiliary:
        return offset
    return np.log(auxiliary["exposure"].values) + (0.0 if offset is None else offset)
