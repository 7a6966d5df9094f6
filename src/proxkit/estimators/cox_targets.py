"""Validation of survival targets and strata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from proxkit.core.arrays import move_to_host
from proxkit.core.labels import get_column_labels, require_numeric_dtype
from proxkit.core.types import Array, Floats
from proxkit.glm.data import read_targets

_LAYOUTS = {2: ("time", "event"), 3: ("start", "stop", "event")}
_EXPECTED_COLUMNS = "y must have the columns time and event, or start, stop and event"


def read_survival_targets(y: Any, strata: Any) -> Array:
    """A structured array with the fields of one of `_LAYOUTS`, and ``strata`` if there are any.

    The field ``event`` holds the given numbers, until `validate_survival_rows` has checked them.
    """
    columns = _split_columns(y)
    if "strata" in columns and strata is not None:
        raise ValueError("strata is given both as an argument and as a column of y")
    strata = columns.pop("strata", strata)
    layout = _LAYOUTS.get(len(columns), ())
    if not layout or set(columns) != set(layout):
        raise ValueError(f"{_EXPECTED_COLUMNS}, and optionally strata; got {list(columns)}: rename or drop them")
    fields = {name: _read_column(name, columns[name]) for name in layout}
    row_count = fields["event"].size
    if any(values.shape != (row_count,) for values in fields.values()):
        raise ValueError(f"the columns of y must be vectors of one length, got {[v.shape for v in fields.values()]}")
    if strata is not None:
        fields["strata"] = read_strata(strata, row_count)
    records = np.empty(row_count, [(name, values.dtype) for name, values in fields.items()])
    for name, values in fields.items():
        records[name] = values
    return records


def _split_columns(y: Any) -> dict[Any, Any]:
    """The columns by name. Those of an array, or of a frame with the labels 0, 1, ..., are named by position."""
    labels = list(y) if isinstance(y, Mapping) else get_column_labels(y)
    labels = labels or getattr(getattr(y, "dtype", None), "names", None)
    if labels is not None and list(labels) != list(range(len(labels))):
        if len(set(labels)) < len(labels):
            raise ValueError(f"{_EXPECTED_COLUMNS}; got the duplicate labels {list(labels)}")
        return {label: y[label] for label in labels}
    array = read_targets(y)
    if array.ndim != 2 or array.shape[1] not in _LAYOUTS:
        raise ValueError(f"{_EXPECTED_COLUMNS}; got shape {array.shape}")
    return dict(zip(_LAYOUTS[array.shape[1]], array.T, strict=True))


def _read_column(name: str, values: Any) -> Floats:
    require_numeric_dtype(f"column {name!r} of y", values)
    try:
        return read_targets(values)
    except ValueError as error:
        raise ValueError(f"in column {name!r}: {error}") from None


def read_strata(strata: Any, row_count: int) -> Array:
    """One label per row, as numbers or strings."""
    # NumPy would turn the numbers or NaNs in a list of strings into text.
    labels = np.asarray(move_to_host(strata), object if isinstance(strata, list | tuple) else None)
    if labels.shape != (row_count,):
        raise ValueError(f"strata must have one label for each of the {row_count} samples, got shape {labels.shape}")
    if labels.dtype.kind in "OT":
        entries = labels.tolist()
        is_text = all(isinstance(label, str) for label in entries)
        if not (is_text or all(isinstance(label, int | float | np.number | np.bool_) for label in entries)):
            raise ValueError("strata must be all strings or all numbers, without missing labels")
        labels = np.array(entries)
    if np.ma.is_masked(strata) or (labels != labels).any():
        raise ValueError("strata has missing labels; fill or remove them")
    return labels


def validate_survival_rows(y: Array, weights: Floats) -> Array:
    """Check the rows of positive weight, and return ``y`` with a Boolean ``event``."""
    if (is_invalid := (y["event"] != 0) & (y["event"] != 1) & (weights > 0)).any():
        raise ValueError(
            f"the event column of y must be 1 or True for an event and 0 or False for censoring, got "
            f"{y['event'][is_invalid][0]:g}. In an array, it is the last column"
        )
    if "start" in y.dtype.names and (is_invalid := (y["start"] >= y["stop"]) & (weights > 0)).any():
        row = int(is_invalid.argmax())
        raise ValueError(f"y must have start < stop, got {y['start'][row]:g} and {y['stop'][row]:g} in row {row}")
    return y.astype([(name, np.bool_ if name == "event" else y.dtype[name]) for name in y.dtype.names])
