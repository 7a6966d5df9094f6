"""Conversion between pandas, Polars or Arrow frames and variables."""

import re
import sys
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np

from proxkit.core.labels import get_column_labels
from proxkit.core.types import Floats, Indices
from proxkit.tabular.encoder import Encoder
from proxkit.tabular.variable import Variable

type FrameLibrary = Literal["pandas", "polars", "pyarrow"]

_FRAME_CLASSES: dict[FrameLibrary, tuple[str, ...]] = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame",),
    "pyarrow": ("Table", "RecordBatch"),
}
_NUMERIC_DTYPE_NAME = re.compile(r"u?int(8|16|32|64)|float(32|64)?|double|bool(ean)?")  # In Polars and Arrow.
_NUMERIC_OBJECT_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_MIN_IDENTIFIER_LEVEL_COUNT = 20
_MIN_IDENTIFIER_DISTINCT_FRACTION = 0.9


def get_frame_library(X: Any) -> FrameLibrary | None:
    """The library of an in-memory frame; None for any other ``X``."""
    if type(X) is np.ndarray:
        return None
    for library, class_names in _FRAME_CLASSES.items():
        if any(isinstance(X, getattr(sys.modules.get(library), name, ())) for name in class_names):
            return library
    return None


def select_frame_library(library: FrameLibrary | None) -> FrameLibrary:
    """``library``, or else the first that is installed."""
    if (library := library or next((name for name in _FRAME_CLASSES if find_spec(name)), None)) is None:
        raise ImportError("a table of results needs pandas, Polars or PyArrow: install one of them")
    return library


def is_numeric_frame(X: Any) -> bool:
    """Whether ``X`` converts to a numeric array, in which any missing value is NaN. It reads no cell."""
    if get_frame_library(X) == "pandas":
        return all(dtype.kind in "fiub" for dtype in set(X.dtypes))
    # For a wide frame, translating its schema would take as long as a fit.
    names = {str(dtype).lower() for dtype in set(X.dtypes if hasattr(X, "dtypes") else X.schema.types)}
    if not all(map(_NUMERIC_DTYPE_NAME.fullmatch, names)):
        return False
    return names.isdisjoint(("bool", "boolean")) or not any(_wrap_frame(X).null_count().row(0))


def _wrap_frame(X: Any) -> Any:
    """Narwhals takes an Arrow table, but no record batch."""
    return nw.from_native(sys.modules["pyarrow"].table(X) if get_frame_library(X) == "pyarrow" else X, eager_only=True)


def read_variables(X: Any, excluded_labels: Collection[Any] | None = None) -> list[Variable]:
    """One variable per column. With ``excluded_labels``, any other column that looks like an identifier raises."""
    labels = get_column_labels(X) or []
    if not (len(X) and labels):
        raise ValueError(f"X must have at least one row and one column, got the shape {X.shape}")
    if len(set(labels)) < len(labels):
        raise ValueError(f"X has several columns named {next(x for x in labels if labels.count(x) > 1)!r}")
    columns = _read_pandas_columns(X) if get_frame_library(X) == "pandas" else _read_typed_columns(X)
    variables = []
    for label, column in zip(labels, columns, strict=True):
        if isinstance(column, str):
            raise ValueError(
                f"column {label!r} of X has {column}, but must hold numbers, Booleans, text or categories: drop it, "
                "or convert it, such as a date to the days since a start date"
            )
        if isinstance(column, tuple):
            variables.append(_create_factor(label, *column))
            if not column[2] and excluded_labels is not None and label not in excluded_labels:
                _reject_identifier(variables[-1])
        elif np.isinf(column).any():
            raise ValueError(f"column {label!r} of X contains infinity: replace it by a number or a missing value")
        else:
            variables.append(Variable(label, "number", column))
    return variables


# Numbers; or the codes, the values and whether their dtype is categorical; or a description of an unsupported column.
type _Column = Floats | tuple[Indices, list[Any], bool] | str


def _read_pandas_columns(X: Any) -> list[_Column]:
    is_numeric = [dtype.kind in "fiub" for dtype in X.dtypes]
    numbers = iter(X.loc[:, is_numeric].to_numpy(np.float64, na_value=np.nan).T)  # In one call, for wide frames.
    return [next(numbers) if flag else _read_pandas_column(X.iloc[:, j]) for j, flag in enumerate(is_numeric)]


def _read_pandas_column(series: Any) -> _Column:
    pandas = sys.modules["pandas"]
    if isinstance(series.dtype, pandas.CategoricalDtype):
        return series.cat.codes.to_numpy(np.intp), series.cat.categories.tolist(), True
    if isinstance(series.dtype, pandas.ArrowDtype):
        return _read_typed_columns(sys.modules["pyarrow"].table({"": series.array}))[0]
    is_missing = series.isna().to_numpy()
    kind = "empty" if is_missing.all() else pandas.api.types.infer_dtype(series[~is_missing])
    if kind == "string":
        return *_sort_levels(*series.factorize()), False
    if kind in _NUMERIC_OBJECT_KINDS:
        return np.where(is_missing, np.nan, series.to_numpy(object)).astype(np.float64)
    return f"{kind} values" if series.dtype == object else f"the dtype {series.dtype}"


def _read_typed_columns(X: Any) -> list[_Column]:
    # Polars reads a name such as "^a$" as a pattern.
    return [_read_typed_column(series.alias("")) for series in _wrap_frame(X).iter_columns()]


def _read_typed_column(series: nw.Series) -> _Column:
    dtype = series.dtype
    if series.null_count() == len(series):
        return np.full(len(series), np.nan)
    if dtype.is_numeric() or dtype == nw.Boolean:
        return np.asarray((series.cast(nw.Float64) if dtype == nw.Int128 else series).to_numpy(), np.float64)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return f"the dtype {dtype}"
    if series.implementation.is_pyarrow():
        array = series.to_native().dictionary_encode().combine_chunks()
        codes, values = array.indices.cast("int64").fill_null(-1).to_numpy(), array.dictionary.to_pylist()
    else:
        values = list(dtype.categories) if isinstance(dtype, nw.Enum) else series.drop_nulls().unique().to_list()
        enum = series.cast(nw.String).cast(nw.Enum(values)).to_native()
        codes = enum.to_physical().cast(int).fill_null(-1).to_numpy()
    # A Categorical of Polars, unlike its Enum, declares no order.
    has_order = dtype == (nw.Categorical if series.implementation.is_pyarrow() else nw.Enum)
    codes, values = (codes, values) if has_order else _sort_levels(codes, values)
    return codes, values, dtype != nw.String


def _sort_levels(codes: Indices, values: Any) -> tuple[Indices, list[Any]]:
    values = list(values)
    order = sorted(range(len(values)), key=values.__getitem__)
    return np.append(np.argsort(order), -1)[codes], [values[index] for index in order]


def _create_factor(label: Any, codes: Indices, values: Sequence[Any], is_categorical: bool = True) -> Variable:
    """Levels are named by text, so that 1, 1.0 and "1" in ``fit`` and in ``predict`` are the same level."""
    if None in values:  # An Arrow dictionary may hold the null.
        codes = np.where(codes == values.index(None), -1, codes)
    levels = tuple(str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values)
    if len(set(levels)) < len(levels):
        raise ValueError(f"column {label!r} of X has different categories with the same text: rename them")
    return Variable(label, "category", codes, levels)


def _reject_identifier(variable: Variable) -> None:
    level_count, row_count = len(variable.levels), np.count_nonzero(~variable.is_missing)
    if level_count >= max(_MIN_IDENTIFIER_LEVEL_COUNT, _MIN_IDENTIFIER_DISTINCT_FRACTION * row_count):
        raise ValueError(
            f"column {variable.name!r} of X has {level_count} different texts in {row_count} rows, like an identifier: "
            "drop it, cast it to numbers, or give it a categorical dtype to use it as a factor"
        )


def read_matching_variables(X: Any, encoder: Encoder) -> list[Variable]:
    """The variables of new rows, each of the kind that ``encoder`` was fitted on."""
    variables = read_variables(X)
    for index, (variable, column) in enumerate(zip(variables, encoder.columns, strict=True)):
        if column.is_empty or (variable.kind == "category" and not column.levels):
            if not (column.is_empty or variable.is_missing.all()):
                raise ValueError(f"column {variable.name!r} of X has text or categories, but had numbers in fit")
            variables[index] = Variable(variable.name, "number", np.full(len(X), np.nan))
        elif variable.kind != "category" and column.levels:  # Numeric categories, without their dtype.
            values, codes = np.unique(variable.values, return_inverse=True)
            values, codes = values[~np.isnan(values)], np.where(variable.is_missing, -1, codes)
            is_boolean = {"False", "True"} >= set(column.levels) - {None} and np.isin(values, (0, 1)).all()
            variables[index] = _create_factor(variable.name, codes, (values > 0 if is_boolean else values).tolist())
            if len(values) and set(variables[index].levels).isdisjoint(column.levels):
                raise ValueError(f"column {variable.name!r} of X has numbers, none of which was a level in fit")
    return variables
