"""Extraction of the table from a file's cells: the header and the data rows."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from proxkit.cli.io.console import InputError, format_count, format_list, print_message, quote_text, suggest_names
from proxkit.cli.io.files import WORKBOOK_SUFFIXES, get_suffix
from proxkit.cli.reading import layout
from proxkit.cli.reading.grid import CellGrid, ReadOptions
from proxkit.cli.reading.layout import HEAD_ROW_COUNT, find_empty_rows, find_header_row, is_nonblank
from proxkit.core.types import Indices, Mask

# Which rows without cells count as data: none, those before the last row with cells, or all but blank lines.
EmptyRowPolicy = Literal["none", "inner", "all"]


@dataclass
class Table:
    path: Path
    read_options: ReadOptions
    cells: pl.DataFrame  # As in `CellGrid`; Parquet columns may also be numeric.
    names: list[str]  # Unique, one per column.
    row_numbers: Indices  # One-based, in the file.
    titles: list[str] | None  # The header as it was written, if there is one.
    delimiter: str | None = None
    raw_cells: pl.DataFrame | None = None  # Every row of the file, as it was read.
    header_row_number: int = 0  # 0 without a header.
    notes: list[str] = field(default_factory=list)
    typed_numbers: Mapping[str, pl.Series] = field(default_factory=dict)  # As in `CellGrid`.
    unsupported_types: dict[str, str] = field(default_factory=dict)  # By column name.

    @functools.cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def get_column(self, name: str) -> pl.Series:
        self.check_supported([name])
        return self.cells.to_series(self._index_by_name[name])

    def get_typed_numbers(self, name: str) -> pl.Series | None:
        """Return the cells that the file stores as numbers, to which no decimal separator applies."""
        numbers = self.typed_numbers.get(self.get_column(name).name)
        return None if numbers is None else numbers.gather(self.row_numbers - 1)

    def check_supported(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.unsupported_types:
                problem = f"has the type {self.unsupported_types[name]}, whose values cannot be preserved"
                raise self.create_column_error(name, f"{problem}: convert the column to text or numbers, or remove it")

    def print_notes(self) -> None:
        for note in self.notes:
            print_message(note)

    @property
    def inference_notes(self) -> str:
        """The notes on inferred formats, for appending to an error that a wrong inference may have caused."""
        return "".join(f" ({note})" for note in self.notes if note.startswith(("Read the", "Found no", "Skipped")))

    @functools.cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names = collections.defaultdict(list)
        for name in self.names:
            names[_create_name_key(name)].append(name)
        return names

    def find_name(self, name: str) -> str | None:
        """Return the matching column name, or None. Case and spacing are ignored unless they distinguish columns."""
        candidates = self._names_by_key.get(key := _create_name_key(name), [])
        matches = candidates if len(candidates) < 2 else [c for c in candidates if c == _normalize_name(name)]
        if len(matches) != min(len(candidates), 1) or (matches and f"{key} (2)" in self._generated_keys):
            raise InputError(f"{self.path} has several columns named {quote_text(name)}: rename all but one")
        return matches[0] if matches else None

    @functools.cached_property
    def _generated_keys(self) -> set[str]:
        return self._names_by_key.keys() - set(map(_create_name_key, self.titles or ()))

    def resolve_name(self, name: str) -> str:
        if (match := self.find_name(name)) is None:
            suggestion = suggest_names(name, self.names)
            raise InputError(f"{self.path} has no column {quote_text(name)}; {suggestion}{self.inference_notes}")
        return match

    def resolve_names(self, names: Sequence[str], allow_duplicates: bool = False) -> list[str]:
        """Resolve names and comma-separated lists of names. ``allow_duplicates`` selects all columns with a title."""
        columns: list[str] = []
        for name in names:
            for part in [name] if _create_name_key(name) in self._names_by_key else name.split(","):
                titled_columns = zip(self.names, self.titles or (), strict=False) if allow_duplicates else ()
                matches = [column for column, title in titled_columns if _normalize_name(title) == part]
                columns += matches or [self.resolve_name(part)]
        return list(dict.fromkeys(columns))

    def create_column_error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}, column {quote_text(name)} {problem}")

    def create_cell_error(self, name: str, index: int, problem: str) -> InputError:
        cell = quote_text(self.get_column(name).cast(pl.String)[int(index)] or "")
        return InputError(f"{self.path}, row {self.row_numbers[index]}, column {quote_text(name)}: {cell} {problem}")

    def drop_rows(self, row_numbers: Indices, reason: str) -> None:
        """Drop those of ``row_numbers`` that the table still has, and add a note that gives ``reason``."""
        if len(row_numbers) and (is_dropped := np.isin(self.row_numbers, row_numbers)).any():
            dropped = self.row_numbers[is_dropped]
            self.notes.append(f"Left out {format_count(len(dropped), 'row')} {reason}: {format_list(dropped)}.")
            self.cells, self.row_numbers = self.cells.filter(~is_dropped), self.row_numbers[~is_dropped]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\xa0", " ").splitlines()).strip())


def _create_name_key(name: str) -> str:
    """Case, spacing, a comment marker and enclosing apostrophes do not distinguish names."""
    key = " ".join(unicodedata.normalize("NFKC", _normalize_name(name)).split()).casefold()
    return key[1:-1] if len(key) > 2 and key[0] == key[-1] == "'" else key.removeprefix("#").lstrip() or key


def read_table(path: Path, options: ReadOptions, names: Sequence[str] = (), policy: EmptyRowPolicy = "none") -> Table:
    """Read a table in any supported format. The requested column ``names`` help to locate the sheet and the header."""
    keys, suffix = {_create_name_key(part) for name in names for part in (name, *name.split(","))}, get_suffix(path)
    if options.sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is not a workbook: omit --sheet")
    if suffix in (".parquet", ".pq"):
        table = _read_parquet_table(path, options)
    elif suffix in WORKBOOK_SUFFIXES:
        table = _extract_table(path, options, _select_sheet(path, options.sheet, keys), keys, policy)
    else:
        from proxkit.cli.reading.delimited import read_delimited

        grid = read_delimited(path, options, lambda text: _create_name_key(text) in keys)
        table = _extract_table(path, options, grid, keys, policy)
    if not len(table.cells):
        raise InputError(f"{path} has no rows of data{table.inference_notes}")
    return table


def _read_parquet_table(path: Path, options: ReadOptions) -> Table:
    from proxkit.cli.reading.parquet import read_parquet

    grid, titles, unsupported_types = read_parquet(path)
    names = _create_names(titles)
    return Table(
        path, options, grid.cells, names, np.arange(1, len(grid.cells) + 1), titles, typed_numbers=grid.typed_numbers,
        unsupported_types={names[index]: dtype for index, dtype in unsupported_types.items()},
    )  # fmt: skip


def _select_sheet(path: Path, sheet: str | None, keys: set[str]) -> CellGrid:
    """Return the first sheet with one of ``keys`` in its header, or else in any row. A codebook has them in rows."""
    from proxkit.cli.reading.workbook import read_sheets

    ranked = []
    for grid in read_sheets(path, sheet):
        head = grid.cells.head(HEAD_ROW_COUNT)
        matches = _count_name_matches(head, keys)
        first, _ = find_header_row(head, [0] * len(head))
        if not keys or (matches[first] and first + 1 < len(head)):
            return grid
        ranked.append((any(matches), grid))
    if not ranked:
        raise InputError(f"{path} is empty" if sheet is None else f"{path}: that sheet is empty")
    return max(ranked, key=lambda pair: pair[0])[1]


def _count_name_matches(head: pl.DataFrame, keys: set[str]) -> list[int]:
    """Return the number of ``keys`` in each row, or 0 for a row with duplicate cells."""
    counts = [0] * len(head)
    may_match = ~layout.find_numeric_cells(head) | any(map(layout.is_numeric_text, keys))
    for index in np.flatnonzero(may_match.any(axis=1)).tolist() if keys else ():
        row = head.row(index)
        candidates = filter(None, itertools.compress(row, may_match[index]))
        if count := len(keys.intersection(map(_create_name_key, candidates))):
            names = [cell for cell in row if cell and cell.strip()]
            counts[index] = count * (len(set(names)) == len(names))
    return counts


def _locate_header(path: Path, cells: pl.DataFrame, keys: set[str], header: int | None) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    if header is None:
        head = cells.head(HEAD_ROW_COUNT)
        return find_header_row(head, _count_name_matches(head, keys))
    if header > len(cells):
        raise InputError(f"{path} has only {format_count(len(cells), 'row')}: lower --header")
    return max(header - 1, 0), header > 0


def _extract_table(path: Path, options: ReadOptions, grid: CellGrid, keys: set[str], policy: EmptyRowPolicy) -> Table:
    cells, is_empty, notes = grid.cells, find_empty_rows(grid.cells), [grid.note] if grid.note else []
    first_index, has_header = _locate_header(path, cells, keys, options.header)
    if not is_empty[:first_index].all():
        notes.append(f"Skipped {format_count(first_index, 'row')} above the table.")
    if not has_header:
        notes.append("Found no header, so the columns are numbered; --header names its row.")
    elif layout.has_row_names(grid, first_index, is_empty):
        shifted_header = pl.DataFrame([(None, *cells.row(first_index)[:-1])], cells.schema, orient="row")
        cells = pl.concat([cells[:first_index], shifted_header, cells[first_index + 1 :]])
        notes.append("Read the first column as row names, since the header has one cell fewer than the rows.")
    titles = [title or "" for title in cells.row(first_index)] if has_header else [""] * cells.width
    start = first_index + has_header
    used_indices = [j for j, title in enumerate(titles) if title.strip() or is_nonblank(cells[start:, j]).any()]
    titles, raw_cells = [titles[index] for index in used_indices], cells[:, used_indices]
    names = _create_names(_remove_comment_marker(titles, raw_cells[start:]))
    table = Table(
        path, options, raw_cells[start:], names, np.arange(start, len(cells)) + 1, titles if has_header else None,
        grid.delimiter, raw_cells, start * has_header, notes, grid.typed_numbers,
    )  # fmt: skip
    if len(table.cells):
        is_blank = np.zeros(len(cells), bool)
        is_aligned = len(grid.is_blank_line) == is_empty.sum()
        is_blank[is_empty] = grid.is_blank_line if is_aligned else any(grid.is_blank_line)
        _drop_non_data_rows(table, is_empty[start:], is_blank[start:] & (raw_cells.width > 1), policy)
        if grid.delimiter == " " and grid.field_counts is not None:
            _check_field_counts(table, grid.field_counts[table.row_numbers - 1])
        _check_extra_cells(table)
    return table


def _remove_comment_marker(titles: list[str], cells: pl.DataFrame) -> list[str]:
    """``numpy.savetxt`` writes "# " before the header of a numeric table. In "# of rooms", it is part of the name."""
    match = re.fullmatch(r"# (\S+)", titles[0]) if titles else None
    return [match[1], *titles[1:]] if match and match[1] not in titles and layout.is_numeric_table(cells) else titles


def _create_names(titles: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, title in enumerate(titles, 1):
        name = base_name = _normalize_name(title) or f"column {number}"
        copy_number = 1
        while name in names:
            copy_number += 1
            name = f"{base_name} ({copy_number})"
        names[name] = None
    return list(names)


def _check_field_counts(table: Table, field_counts: Indices) -> None:
    """Between spaces, an empty cell or an unquoted space shifts the rest of its row."""
    title_numbers = [number for number, title in enumerate(table.titles or (), 1) if title]
    expected_count = max(title_numbers, default=int(field_counts.max(initial=0)))
    if len(indices := np.flatnonzero(field_counts != expected_count)):
        row, cell_count = table.row_numbers[indices[0]], format_count(field_counts[indices[0]], "cell")
        raise InputError(
            f"{table.path}, row {row} has {cell_count} between spaces, and the table has "
            f"{format_count(expected_count, 'column')}: write NA in an empty cell, and quote text that has a space"
        )


def _drop_non_data_rows(table: Table, is_empty: Mask, is_blank: Mask, policy: EmptyRowPolicy) -> None:
    cells, rows = table.cells, table.row_numbers
    pairs = [(column, title) for column, title in zip(cells, table.titles or (), strict=False) if title][:20]
    is_repeat = np.full(len(rows), bool(pairs))
    for column, title in pairs:
        if is_repeat.any():
            is_repeat &= column.eq_missing(title).to_numpy()
    is_footer = layout.find_footer_rows(cells, is_empty, is_strict=policy != "none")
    if policy != "none":
        keeps_trailing_rows = policy == "all" and not is_footer.any()
        last = len(rows) if keeps_trailing_rows else np.flatnonzero(~is_empty & ~is_footer).max(initial=0)
        is_empty = np.append(is_blank[:last], is_empty[last:])
    is_rule = np.zeros(len(rows), bool)  # Markdown and database clients underline the header.
    is_rule[0] = bool(re.fullmatch(r"(?=.*[-=]{3})[-=+:\s]+", " ".join(filter(None, cells.row(0)))))
    table.drop_rows(rows[is_empty], "without cells")
    table.drop_rows(rows[is_repeat], "repeating the header")
    table.drop_rows(rows[is_footer], "of notes or totals")
    table.drop_rows(rows[is_rule], "underlining the header")


def _check_extra_cells(table: Table) -> None:
    """Raise if rows have cells beyond the header, which indicates that they are shifted."""
    if not (table.titles and table.delimiter) or table.titles[-1].strip():
        return
    rows = table.row_numbers[is_nonblank(table.cells[:, -1]).to_numpy()]
    if 0 < len(rows) <= len(table.cells) / 2:
        remedy = f"put quotes around a cell that holds {table.delimiter!r}, or name the extra column"
        raise InputError(f"{table.path}, row {rows[0]} has more cells than the header: {remedy}")
    if len(rows) and table.titles[0].strip():
        remedy = "name every column, or give --delimiter"
        raise InputError(f"{table.path} has fewer names in its header than cells in row {rows[0]}: {remedy}")
