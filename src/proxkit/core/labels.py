"""The labels and dtypes of frames, Series and mappings, which a conversion to an array would discard."""

import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# Patterns for the dtype names of pandas, Polars and Arrow, none of which is a required dependency.
_CATEGORICAL_DTYPE = re.compile("categor|enum|dictionary", re.IGNORECASE)
_TEMPORAL_DTYPE = re.compile("date|time|duration|period", re.IGNORECASE)
_NON_NUMERIC_DTYPE = re.compile(f"{_CATEGORICAL_DTYPE.pattern}|{_TEMPORAL_DTYPE.pattern}|str|interval", re.IGNORECASE)


def is_pandas(value: Any) -> bool:
    """Whether ``value`` is a pandas Series or DataFrame, and therefore has an index."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame))


def get_column_labels(table: Any) -> list[Any] | None:
    """The column labels of a frame or an Arrow table; None for any other ``table``."""
    is_arrow = hasattr(type(table), "column_names")
    labels = table.column_names if is_arrow else getattr(table, "columns", None)
    if is_arrow and "__index_level_0__" in table.column_names:  # As a feature, a row number could leak the target.
        raise ValueError(
            "the Arrow table has the column '__index_level_0__', which is a stored pandas index: drop or rename it"
        )
    return None if labels is None else labels.tolist() if hasattr(labels, "tolist") else list(labels)


def require_numeric_dtype(name: str, value: Any) -> None:
    """Raise for a categorical or temporal Series, or a frame with a categorical, text or temporal column.

    NumPy would convert numeric categories, digit strings and dates to quantities without an error.
    """
    if isinstance(value, np.ndarray):
        return
    if not hasattr(value, "columns"):
        dtype_name = str(getattr(value, "dtype", getattr(value, "type", "")))
        is_categorical = bool(_CATEGORICAL_DTYPE.match(dtype_name))
        if is_categorical or _TEMPORAL_DTYPE.match(dtype_name):
            kind = "a categorical dtype" if is_categorical else f"the dtype {dtype_name}"
            raise ValueError(f"{name} has {kind}, but must be numeric; cast it if its values are quantities")
        return
    dtypes = list(value.dtypes if hasattr(value, "dtypes") else getattr(getattr(value, "schema", None), "types", ()))
    if rejected := [dtype for dtype in set(dtypes) if _NON_NUMERIC_DTYPE.match(str(dtype))]:
        index = next(index for index, dtype in enumerate(dtypes) if any(dtype is other for other in rejected))
        raise ValueError(
            f"column {(get_column_labels(value) or [])[index]!r} of {name} has the dtype {dtypes[index]}, but must be "
            "numeric: encode it, as OneHotEncoder does, or cast it if its values are quantities"
        )


def require_same_row_order(**arguments: Any) -> None:
    """Raise if two pandas ``arguments`` have the same index labels in different orders.

    Rows are paired by position. Indexes with different labels, as after ``reset_index``, imply no other pairing.
    """
    indexes = [(name, value.index) for name, value in arguments.items() if is_pandas(value)]
    for (first_name, first), (name, index) in itertools.combinations(indexes, 2):
        is_comparable = len(index) == len(first) and index.nlevels == first.nlevels
        if is_comparable and not index.equals(first) and index.isin(first).all() and first.isin(index).all():
            raise ValueError(
                f"{name} has the index labels of {first_name} in a different order: pass {name}.loc[{first_name}.index]"
                f" to pair the rows by label, or {name}.to_numpy() to pair them by position"
            )


def require_same_column_order(**arguments: Any) -> None:
    """Raise if two pandas frames have the same column labels in different orders."""
    frames = [(name, get_column_labels(value)) for name, value in arguments.items() if is_pandas(value)]
    for (first_name, first), (name, labels) in itertools.combinations(frames, 2):
        if first and labels and labels != first and set(labels) == set(first):
            raise ValueError(
                f"{name} has the columns of {first_name} in a different order: pass {name}[{first_name}.columns]"
            )


def check_column_labels(X: Any, fitted_labels: Sequence[Any] | np.ndarray | None) -> None:
    """Refuse a frame whose columns are not the fitted ones. scikit-learn checks only names that are strings."""
    given = get_column_labels(X)
    if given is None or fitted_labels is None or len(given) != len(fitted_labels):
        return
    fitted = list(fitted_labels)
    if given != fitted and (list(range(len(fitted))) not in (given, fitted) or set(given) == set(fitted)):
        raise ValueError("The feature names should match those that were passed during fit, in the same order")


def align_to_labels(name: str, value: Any, labels: Sequence[Any], default: Any = None, kind: str = "column") -> Any:
    """A mapping or Series as a list in the order of ``labels``. Any other ``value`` is returned unchanged.

    A label that a mapping omits gets ``default``; with None it is an error, as it always is for a Series. An array has
    a ``range`` as its ``labels``. An increasing integer index is positional unless ``labels`` are explicit integers.
    """
    if is_pandas(value) and value.ndim == 1:
        has_integer_labels = not isinstance(labels, range) and all(isinstance(label, int) for label in labels)
        if value.index.dtype.kind in "iu" and not (has_integer_labels and value.index.isin(labels).all()):
            if not value.index.is_monotonic_increasing:
                raise ValueError(
                    f"{name} has an unsorted integer index that does not name the {kind}s: index it by {kind} name, "
                    f"or pass {name}.to_numpy() to use its order"
                )
            return value
        if not value.index.is_unique:
            raise ValueError(f"{name} has the duplicate labels {value.index[value.index.duplicated()].tolist()[:5]}")
        value, default = dict(value.items()), None
    if not isinstance(value, Mapping):
        return value
    known = set(labels)
    if unknown := [key for key in value if key not in known]:
        remedy = "; X has no column names, so pass a frame or use an array" if isinstance(labels, range) else ""
        raise ValueError(f"{name} has the labels {unknown[:5]}, which name no {kind}{remedy}")
    if default is None and (missing := [label for label in labels if value.get(label) is None]):
        raise ValueError(f"{name} has no entry for the {kind}s {missing[:5]}")
    return [default if (entry := value.get(label)) is None else entry for label in labels]
