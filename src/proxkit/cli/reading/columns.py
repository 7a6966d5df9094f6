"""Type inference and parsing of columns: numbers, dates, times of day and categories."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from proxkit.cli.io.console import format_list, quote_text
from proxkit.cli.reading import numbers
from proxkit.cli.reading.dates import DATE_ORDERS, infer_date_orders, parse_dates, parse_times
from proxkit.cli.reading.numbers import infer_decimal_separators, parse_codes, parse_numbers
from proxkit.cli.reading.table import Table
from proxkit.core.types import Floats
from proxkit.tabular.variable import Variable, VariableKind

_MISSING_MARKERS = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"]
_NUMERIC_MISSING_MARKERS = [  # Valid as categories, but missing values in a numeric column.
    *_MISSING_MARKERS, "-", "--", "\u2013", "\u2014", "?", ".", "..", "...", "none", "nil", "missing", "unknown",
    "n.a.", "n.a", "n.d.", "nat", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!", "#nv",
]  # fmt: skip
_GROUPED_PATTERN = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"  # The point may group thousands.
_SAMPLE_SIZE = 500
_MAX_COMPARED_LEVELS = 100


class DateHints(NamedTuple):
    """Properties of a date column in the training data, which resolve ambiguous dates at prediction time."""

    order: str | None
    mean: float  # Days since 1970.


def _has_decimal_point(cells: pl.Series) -> bool:
    """Return whether one of the first cells has a point that cannot group thousands."""
    return any("." in cell and not re.match(_GROUPED_PATTERN, cell) for cell in cells.head(20).to_list() if cell)


class ColumnReader:
    """Parser of a table's columns. A format that is ambiguous in one column is inferred from the other columns."""

    def __init__(self, table: Table, default_decimal: str | None = None) -> None:
        self.table, self._options, self._default_decimal = table, table.read_options, default_decimal
        self.date_orders: dict[str, str] = {}  # By name, for the columns that determine an order.
        markers = pl.Series([marker.strip() for marker in table.read_options.na], dtype=pl.String)
        self._missing_markers = markers.to_list()
        self._missing_numbers = parse_numbers(markers, ".").fill_null(parse_numbers(markers, ",")).drop_nulls()

    def read_column(self, name: str, kind: VariableKind | None = None, hints: DateHints | None = None) -> Variable:
        """Parse a column as ``kind``, by default the kind that most cells match. Raise if a cell does not match."""
        values = self._parse_plain_numbers(name) if kind in (None, "number") else None
        kind = kind or self._infer_kind(name, values)
        if kind == "category":
            return self._read_categories(name)
        if values is None or kind != "number":
            values = self._parse_column(name, kind, hints)
        if (values > 1e100).any() or (values < -1e100).any():
            index = int(np.nanargmax(np.abs(values)))
            raise self.table.create_cell_error(name, index, "is too large: correct it, or mark it as missing with --na")
        return Variable(name, kind, values)

    def _clean_text(self, cells: pl.Series) -> pl.Series:
        cells = cells.cast(pl.String).str.strip_chars()
        is_missing = cells.is_in(self._missing_markers) | cells.str.to_lowercase().is_in(_NUMERIC_MISSING_MARKERS)
        return pl.select(pl.when(~is_missing).then(cells)).to_series()

    def _mask_missing_numbers(self, values: pl.Series) -> Floats:
        array = values.to_numpy()
        return np.where(np.isin(array, self._missing_numbers), np.nan, array) if len(self._missing_numbers) else array

    def _parse_plain_numbers(self, name: str) -> Floats | None:
        """Fast path: return the values of a numeric column that needs no cleaning, or else None."""
        cells = self.table.get_column(name)
        if (typed_numbers := self.table.get_typed_numbers(name)) is not None and typed_numbers.count():
            return self._mask_missing_numbers(typed_numbers) if typed_numbers.count() == cells.count() else None
        if cells.dtype.is_numeric():
            cells = cells.cast(pl.String) if cells.dtype == pl.Float32 else cells  # Keeps the shortest decimal form.
            return self._mask_missing_numbers(cells.cast(pl.Float64))
        head = cells.head(_SAMPLE_SIZE)
        may_have_commas = self._options.decimal != "." and head.cast(pl.Float64, strict=False).count() < head.count()
        if may_have_commas and head.str.contains(r"^-?\d+,(\d\d?|\d{4,})$").any():
            values = numbers.replace_decimal_comma(cells).cast(pl.Float64, strict=False)
            return None if values.null_count() > cells.null_count() else self._mask_missing_numbers(values)
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() > cells.null_count():
            return None
        may_group = self.table.delimiter not in (None, ",") or self._default_decimal == ","
        if self._options.decimal == "," or (may_group and not (self._options.decimal or _has_decimal_point(head))):
            dotted = cells.filter(cells.str.contains(".", literal=True))
            if len(dotted) and (self._options.decimal or dotted.str.contains(_GROUPED_PATTERN).all()):
                return None
        return self._mask_missing_numbers(values)

    def _sample_cells(self, name: str) -> pl.Series:
        column = self.table.get_column(name)
        cells = self._clean_text(column.gather_every(len(column) // (20 * _SAMPLE_SIZE) + 1)).drop_nulls()
        cells = cells if len(cells) >= _SAMPLE_SIZE else self._clean_text(column).drop_nulls()
        return cells.gather_every(len(cells) // _SAMPLE_SIZE + 1)

    def _infer_kind(self, name: str, plain_values: Floats | None) -> VariableKind:
        if plain_values is not None:
            is_missing = np.isnan(plain_values)
            observed = (plain_values[~is_missing] if is_missing.any() else plain_values)[:_SAMPLE_SIZE]
            is_yyyymmdd = len(observed) and 19e6 < observed.min() <= observed.max() < 21e6 and not (observed % 1).any()
            return "date" if is_yyyymmdd and not parse_dates(self._sample_cells(name), "dmy").has_nulls() else "number"
        sample = self._sample_cells(name)
        if not len(sample):
            return "number"
        if sample.str.contains(r"\d").mean() < 0.5:  # type: ignore[operator]
            return "category"
        candidates: dict[VariableKind, list[pl.Series]] = {
            "number": [parse_numbers(sample, separator) for separator in ".,"],
            "time": [parse_times(sample)],
            "date": [parse_dates(sample, order) for order in DATE_ORDERS],
        }
        is_parsed = {kind: functools.reduce(pl.Series.fill_null, candidates[kind]).is_not_null() for kind in candidates}
        if (is_parsed["time"] & is_parsed["date"]).all() and sample.str.contains(r"^0\d\.00|\.00\.|\.00$").any():
            return "time"
        kind = max(is_parsed, key=lambda kind: (is_parsed[kind].sum(), kind == "date"))
        valid, invalid = sample.filter(is_parsed[kind]), sample.filter(~is_parsed[kind])
        fraction = len(valid) / len(sample)
        # A few distinct numbers mixed with words are categories, as are codes of which only some are numeric.
        is_mostly_valid = fraction > 0.8 or (fraction > 0.5 and invalid.n_unique() <= 10)
        return kind if fraction > 0.97 or (is_mostly_valid and valid.n_unique() > 10) else "category"

    def _parse_column(self, name: str, kind: VariableKind, hints: DateHints | None) -> Floats:
        cells = self._clean_text(self.table.get_column(name))
        if kind == "time":
            values = parse_times(cells)
        elif kind == "date":
            values = self._parse_date_column(name, cells, hints)
        elif (typed_numbers := self.table.get_typed_numbers(name)) is not None:
            text_cells = cells.set(typed_numbers.is_not_null(), None)
            values = typed_numbers.fill_null(self._parse_localized_numbers(name, text_cells))
        else:
            values = self._parse_localized_numbers(name, cells)
        if (is_invalid := values.is_null() & cells.is_not_null()).any():
            index = is_invalid.arg_true()[0]
            remedy = f"correct it, mark it as missing with --na {quote_text(cells[index])}, or leave the column out"
            remedy = "remove the row if it holds units; or " * (index == 0) + remedy
            raise self.table.create_cell_error(name, index, f"is not a {kind} like the column's other cells: {remedy}")
        return self._mask_missing_numbers(values) if kind == "number" else values.to_numpy()

    def _parse_localized_numbers(self, name: str, cells: pl.Series) -> pl.Series:
        decimal = self._options.decimal
        separators = {decimal} if decimal else infer_decimal_separators(cells.head(_SAMPLE_SIZE))
        if len(separators) != 1:
            separators = infer_decimal_separators(cells.filter(cells.str.contains("[.,]")).unique())
        if len(separators) == 2:
            index = cells.str.contains("[.,]").arg_true()[0]
            decimal = self.decimal_separator
            if decimal is None:
                is_ambiguous = "," in cells[index] or self.table.delimiter not in (None, ",")
            else:  # Next to 955, the cell 1,046 is unlikely to be a fraction, whatever the other columns use.
                is_ambiguous = decimal in cells[index] and cells.str.contains(r"^[1-9]\d\d$").sum() > 2
            if is_ambiguous:
                problem = 'may have a decimal separator or grouped digits: give --decimal "." or ","'
                raise self.table.create_cell_error(name, index, problem)
        decimal = separators.pop() if len(separators) == 1 else self.decimal_separator
        return numbers.parse_number_column(cells, decimal or ".")

    @functools.cached_property
    def decimal_separator(self) -> str | None:
        """The decimal separator given as an option, or else the one on which the table's columns agree."""
        head = self.table.cells.head(_SAMPLE_SIZE)
        columns = (column.drop_nulls() for column in head[:, :100] if column.dtype == pl.String)
        inferred = {separators.pop() for separators in map(infer_decimal_separators, columns) if len(separators) == 1}
        return self._options.decimal or (inferred.pop() if len(inferred) == 1 else self._default_decimal)

    @property
    def output_decimal_separator(self) -> str:
        """The decimal separator for new cells. Typed numbers are always written with a point."""
        has_typed_numbers = any(numbers.count() for numbers in self.table.typed_numbers.values())
        return "." if has_typed_numbers or self.table.raw_cells is None else self.decimal_separator or "."

    def _parse_date_column(self, name: str, cells: pl.Series, hints: DateHints | None) -> pl.Series:
        center_year = None if hints is None else 1970 + hints.mean / 365.25
        parse: Callable[[str], pl.Series] = functools.cache(lambda order: parse_dates(cells, order, center_year))
        requested = self._options.date_order
        orders = [requested] if requested else infer_date_orders(cells, parse, hints.order if hints else None)
        if len(orders) > 1:
            known = [hints.order] if hints else list(set(self.date_orders.values()))
            if len(known) != 1 or known[0] not in orders:
                index = (parse(orders[0]) != parse(orders[1])).arg_true()[0]
                problem = f"is ambiguous: give --date-order {' or '.join(orders)}"
                raise self.table.create_cell_error(name, index, problem)
            orders = [str(known[0])]
            self.table.notes.append(f"Read the dates in {quote_text(name)} as {orders[0]}; --date-order changes that.")
        if orders:
            self.date_orders[name] = orders[0]
        return parse(orders[0] if orders else "dmy")

    def _read_categories(self, name: str) -> Variable:
        """A level is the text of a cell, whatever the other cells hold: 01 is not 1, and 1.10 is not 1.1."""
        cells = self.table.get_column(name).cast(pl.String)
        spellings = cells.drop_nulls().unique()
        labels = spellings.str.normalize("NFC").str.replace_all(r"\s+", " ").str.strip_chars()
        labels = labels.str.replace(r"^(?i:true)$", "True").str.replace(r"^(?i:false)$", "False")
        labels = labels.str.replace(r"^(0|-?[1-9]\d*)\.0$", "$1")  # pandas writes 1.0 in a column with missing cells.
        is_missing = labels.is_in(self._missing_markers) | labels.str.to_lowercase().is_in(_MISSING_MARKERS)
        if len(self._missing_numbers):
            is_missing |= pl.Series(np.isin(parse_codes(labels).to_numpy(), self._missing_numbers))
        spellings, labels = spellings.filter(~is_missing), labels.filter(~is_missing)
        levels = labels.unique().sort()
        if not (values := parse_codes(levels)).has_nulls():
            levels = levels.gather(np.argsort(values.to_numpy(), kind="stable"))
        self._report_similar_levels(name, levels)
        level_indices = labels.replace_strict(levels, pl.int_range(len(levels), eager=True), return_dtype=pl.Int64)
        codes = cells.replace_strict(spellings, level_indices, default=-1, return_dtype=pl.Int64)
        return Variable(name, "category", codes.fill_null(-1).to_numpy(), tuple(levels))

    def _report_similar_levels(self, name: str, levels: pl.Series) -> None:
        if len(levels) >= _MAX_COMPARED_LEVELS:
            return
        values = parse_codes(levels)
        keys = values.cast(pl.String).fill_null(levels.str.normalize("NFKC").str.to_lowercase().str.strip_suffix("."))
        if len(similar_levels := levels.filter(keys.is_duplicated())):
            note = (
                f"{quote_text(name)} has categories that differ only in case, punctuation or number format, "
                f"and are kept distinct: {format_list(map(quote_text, similar_levels))}."
            )
            if note not in self.table.notes:
                self.table.notes.append(note)
