"""Detection of the rows that are not data: titles above the header, and totals and notes below the table."""

import itertools
import re
from typing import Any

import numpy as np
import polars as pl

from proxkit.cli.reading.grid import CellGrid
from proxkit.cli.reading.numbers import infer_decimal_separators, parse_number_column
from proxkit.core.types import Floats, Indices, Mask

HEAD_ROW_COUNT = 100  # Rows searched for the header.
_TAIL_ROW_COUNT = 20  # Rows searched for totals and notes.
_NUMBER_PATTERN = r"^\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*$"
_FRACTION_PATTERN = r"^-?\d*\.\d+$"
_MISSING_PATTERN = r"(?i)^\s*(na|nan|n/a|null|\?)\s*$"
_TOTAL_PATTERN = r"(?i)\s*(grand |sub)?(totals?|totale|sum|summe|gesamt|somme|suma|average|mean)"
_AGGREGATE_PATTERN = (
    _TOTAL_PATTERN + r"\b|\s*(all|overall|avg|median|min(imum)?|max(imum)?|count|n|sd|std\.? ?(dev\w*)?|variance)\W*$"
)
_FOOTNOTE_PATTERN = r"^#|^```|^\(\d+ rows?\)$|[^\W\d].* |[^\W\d]:"


def is_nonblank(cells: Any) -> Any:
    return (cells.str.strip_chars_start() != "").fill_null(False)


def _match_cells(cells: pl.DataFrame, pattern: str) -> Mask:
    """One search over all columns, since Polars takes about 50 microseconds to plan an expression for each."""
    matches = pl.concat(cells.get_columns()).str.contains(pattern).fill_null(False)
    return matches.to_numpy().reshape(cells.width, len(cells)).T


def find_numeric_cells(cells: pl.DataFrame) -> Mask:
    return _match_cells(cells, _NUMBER_PATTERN)


def is_numeric_text(text: str) -> bool:
    return re.match(_NUMBER_PATTERN, text) is not None


def find_empty_rows(cells: pl.DataFrame) -> Mask:
    """Return the mask of the rows whose cells are all blank."""
    # A cell that starts with a visible ASCII character is not blank, and comparing is faster than stripping.
    is_empty = ~cells.to_series(0).is_between(pl.lit("!"), pl.lit("\x7f"), "left").fill_null(False).to_numpy()
    if is_empty.any():
        is_empty[is_empty] = ~_match_cells(cells.filter(is_empty), r"\S").any(axis=1)
    return is_empty


def find_header_row(head: pl.DataFrame, match_counts: list[int]) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header.

    ``match_counts`` holds the number of requested column names in each row of ``head``.
    """
    patterns = r"\S", _NUMBER_PATTERN, _MISSING_PATTERN
    widths, number_counts, missing_counts = (_match_cells(head, pattern).sum(axis=1) for pattern in patterns)
    wide = np.flatnonzero(widths >= max(np.percentile(widths[widths > 0], 75) / 2 + 0.25, 1) if widths.any() else [1])
    # Only text counts: below an unnamed index, a data row is wider than the header, and may hold a name as a value.
    if ranks := [(match_counts[i], int(widths[i]) - int(number_counts[i]), -i) for i in wide if match_counts[i]]:
        return -int(max(ranks)[2]), True
    # A title may be wide too, so take the widest row before the first with a number.
    first = int(wide[np.argmax(widths[wide[: max(int(np.argmax(number_counts[wide] > 0)), 1)]])])
    value_counts = number_counts + missing_counts
    if value_counts[first] < widths[first] or _is_numeric_header(head, first):
        return first, True
    while first and value_counts[first - 1] == widths[first - 1] and widths[:first].any():
        first -= 1
    return first, False


def _is_numeric_header(head: pl.DataFrame, index: int) -> bool:
    """Integers are a header if consecutive (years), or evenly increasing above fractional data (wavelengths)."""
    cells = [cell.strip() for cell in head.row(index) if cell]
    if len(cells) < 3 or not all(map(str.isdecimal, cells)) or len(steps := set(np.diff(list(map(int, cells))))) > 1:
        return False
    fractional_rate = head[index + 1 :].select(pl.all().str.contains(r"[.,]\d").mean()).mean_horizontal()[0] or 0
    return steps == {1} or (steps.pop() > 0 and fractional_rate > 0.7)


def has_row_names(grid: CellGrid, header_index: int, is_empty: Mask) -> bool:
    """Return whether each row starts with a unique name that the header omits, as R's ``write.table`` writes it."""
    if grid.field_counts is None or not 0 < grid.field_counts[header_index] == grid.cells.width - 1:
        return False
    is_data = ~is_empty[header_index + 1 :]
    cells = grid.cells[header_index + 1 :].filter(is_data)
    if (grid.field_counts[header_index + 1 :][is_data] != cells.width).any():
        return False
    if 2 * is_nonblank(cells[:, -1]).sum() <= len(cells):  # The rows end in a delimiter.
        return False
    if grid.delimiter == "," and _may_have_unquoted_commas(cells.head(HEAD_ROW_COUNT)):
        return False
    names = cells.to_series(0)
    return not names.has_nulls() and names.n_unique() == len(names) and not names.str.contains(_FRACTION_PATTERN).all()


def _may_have_unquoted_commas(cells: pl.DataFrame) -> bool:
    """A decimal comma, or the comma in "Lee, Ann", adds a cell to each row as a row name does."""
    is_integer = cells.select(pl.all().str.contains(r"^-?\d+$").all()).row(0)
    has_decimal_point = any(cells.select(pl.all().str.contains(_FRACTION_PATTERN).any()).row(0))
    has_leading_space = any(cells.select(pl.all().str.starts_with(" ").all()).row(0))
    return has_leading_space or (not has_decimal_point and any(map(all, itertools.pairwise(is_integer))))


def is_numeric_table(cells: pl.DataFrame) -> bool:
    is_value = pl.all().str.contains(f"{_NUMBER_PATTERN}|{_MISSING_PATTERN}")
    return all(cells.head(HEAD_ROW_COUNT).select(is_value.mean().fill_null(1) > 0.8).row(0))


def find_footer_rows(cells: pl.DataFrame, is_empty: Mask, is_strict: bool) -> Mask:
    """Return the mask of totals and notes. ``is_empty`` is the result of `find_empty_rows`.

    With ``is_strict``, a label such as "Total" is not sufficient, since a misclassified row would get no output.
    """
    is_footer, tail = np.zeros(len(cells), bool), np.flatnonzero(~is_empty)[1:][-_TAIL_ROW_COUNT:]
    is_filled, is_detached = _match_cells(cells[tail], r"\S"), False
    label_indices, widths = is_filled.argmax(axis=1).tolist(), is_filled.sum(axis=1)
    labels = [cells.item(*position) for position in zip(tail.tolist(), label_indices, strict=True)]
    aggregates = _detect_aggregate_rows(cells, tail, any(re.match(_AGGREGATE_PATTERN, label) for label in labels))
    rows = zip(tail.tolist(), labels, label_indices, widths, aggregates, strict=True)
    for index, label, label_index, width, (is_sum, is_mean) in rows:
        above = cells.to_series(label_index).head(min(index, HEAD_ROW_COUNT)).drop_nulls()
        is_detached = is_detached or is_empty[index - 1]
        is_outside_data = is_detached or above.str.contains(r"^\s*[-+]?\d").sum() > 0.9 * len(above)
        is_sparse = cells.width > 1 and (width == 1 or (is_detached and width <= cells.width / 2))
        is_total = not is_strict and re.match(_TOTAL_PATTERN + r"\W*$", label)
        if re.match(_AGGREGATE_PATTERN, label) and (is_outside_data or is_mean or is_total):
            is_footer[index] = cells[:, label_index].eq(label).sum() == 1
        elif is_sparse and label_index == 0 and re.search(_FOOTNOTE_PATTERN, label):
            is_footer[index] = is_outside_data or bool(re.match(r"(?i)#|```|\(\d+ rows?\)$|(source|note)s?\b", label))
        is_footer[index] |= is_sum
        is_detached = bool(is_footer[index])
    return is_footer


def _detect_aggregate_rows(cells: pl.DataFrame, tail: Indices, needs_means: bool) -> list[tuple[bool, bool]]:
    """Return, for each row in ``tail``, whether it holds the sums and whether it holds the means of the rows above."""
    last_rows, votes = cells[-HEAD_ROW_COUNT:], np.zeros((len(tail), 3))
    is_numeric = find_numeric_cells(last_rows).sum(axis=0) > 0.7 * (
        len(last_rows) - np.array(last_rows.null_count().row(0))
    )
    columns = [cells.to_series(index) for index in np.flatnonzero(is_numeric)[-3:].tolist()]
    for column in columns if needs_means or any(_may_end_in_sum(column, tail) for column in columns) else ():
        values = _parse_numeric_column(column)
        sums, counts, peaks = np.nancumsum(values), np.cumsum(~np.isnan(values)), np.fmax.accumulate(np.abs(values))
        value, total, count, peak = values[tail], sums[tail - 1], np.maximum(counts[tail - 1], 1), peaks[tail - 1]
        is_sum = (np.abs(value - total) <= 1e-3 * np.abs(total)) & (np.abs(total) > 2 * peak)
        votes += np.column_stack([~np.isnan(value), is_sum, np.abs(value - total / count) <= 5e-3 * peak])
    return [(2 * sums > count, 2 * means > count) for count, sums, means in votes]


def _may_end_in_sum(column: pl.Series, tail: Indices) -> bool:
    """A sum is about twice the largest value above it, or more. The first rows usually rule that out."""
    if len(column) < 100 * HEAD_ROW_COUNT or not len(tail) or tail[0] < 10 * HEAD_ROW_COUNT:
        return True
    magnitudes = np.nan_to_num(np.abs(_parse_numeric_column(column[np.r_[: 10 * HEAD_ROW_COUNT, tail]])))
    return bool(magnitudes[-len(tail) :].max() > 1.99 * magnitudes[: -len(tail)].max())


def _parse_numeric_column(cells: pl.Series) -> Floats:
    has_comma = infer_decimal_separators(cells.head(HEAD_ROW_COUNT).drop_nulls()) == {","}
    values = parse_number_column(cells, "," if has_comma else ".").to_numpy()
    return np.where(np.abs(values) < 1e100, values, np.nan)
