"""Delimited text. ``"`` is the only quote character. Arrow parses any file, and Polars a large, regular one."""

import codecs
import collections
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from proxkit.cli.io.console import InputError
from proxkit.cli.io.files import read_bytes, wrap_read_errors
from proxkit.cli.reading.delimiters import detect_delimiter, find_modal_count, sample_lines
from proxkit.cli.reading.grid import CellGrid, ReadOptions, check_column_count
from proxkit.cli.reading.quoting import check_multiline_cells, normalize_quotes
from proxkit.core.types import Indices

# A table has too few words to distinguish one code page from another.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MIN_BLOCK_SIZE = 1 << 22
_CACHE_BLOCK_SIZE = 1 << 18
# A title is a comment, or is followed by a blank line.
_TITLE_PATTERN = re.compile(rb"\s*(#|[^\r\n]+\r?\n[ \t]*\r?\n[^\r\n]+\r?\n[^\r\n])")
_FIELD_PATTERN = re.compile(rb'(?:"(?:\\"|[^"])*"|\S)+')


def read_delimited(path: Path, options: ReadOptions, is_column_name: Callable[[str], bool]) -> CellGrid:
    text, note = _read_utf8(path, options.encoding)
    if not (lines := sample_lines(text)):
        raise InputError(f"{path} is empty")
    has_title = options.header != 1 and (options.header is not None or bool(_TITLE_PATTERN.match(text)))
    if (delimiter := options.delimiter or detect_delimiter(lines, is_column_name, has_title, options.decimal)) is None:
        raise InputError(
            f"{path}: {lines[1].strip()!r} may be one number with a decimal comma, or two integers below a title: "
            "give --decimal , for one column, or --delimiter , for two"
        )
    if delimiter == " " and _is_aligned(lines):
        text = _remove_alignment(text, find_modal_count([len(line.split()) for line in lines]))
        lines = sample_lines(text)
    sample_counts = [line.count(delimiter) + 1 for line in lines]
    check_column_count(path, column_count := find_modal_count(sample_counts))
    if has_quotes := b'"' in text:
        text = normalize_quotes(path, text, delimiter)
    elif len(text) > _MIN_BLOCK_SIZE and (cells := _parse_regular_table(text, delimiter, column_count)) is not None:
        return CellGrid(cells, delimiter, note, (), np.full(len(cells), column_count))
    with wrap_read_errors(path, "a table"):
        cells, field_counts = _parse_table(path, text, delimiter, column_count, len(set(sample_counts)) == 1)
    if has_quotes and _count_lines(text) > len(cells):
        check_multiline_cells(path, cells, delimiter, column_count)
    return CellGrid(cells, delimiter, note, _find_blank_lines(text, delimiter), field_counts)


def _read_utf8(path: Path, encoding: str | None) -> tuple[bytes, str | None]:
    """Return the file as UTF-8 that ends in one line break, and a note if a code page was assumed."""
    with wrap_read_errors(path, "text"):
        text = read_bytes(path)
    is_detected = encoding is None
    # If all bytes are ASCII, the first block suffices to rule out UTF-16 and binary data.
    head = text[:_CACHE_BLOCK_SIZE] if text.isascii() else text
    encoding = encoding or chardet.detect(head, max_bytes=len(head) or 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text: give a CSV, TSV, XLSX, Parquet or LIBSVM file its usual extension")
    try:
        text = text if encoding in ("ascii", "utf-8") else text.decode(encoding).encode()
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} is not in {encoding} ({error}): name its encoding with --encoding") from error
    text = text.removeprefix(codecs.BOM_UTF8)
    if not re.fullmatch(rb"(?s).*[^\r\n\x1a]\r?\n", text[-3:]):  # Most files need no copy.
        text = text.rstrip(b"\r\n\x1a") + b"\n"
    is_assumed = is_detected and "1252" in encoding
    return text, "Read the text as Windows-1252; --encoding names another code page." if is_assumed else None


def _is_aligned(lines: Sequence[str]) -> bool:
    """Return whether consecutive spaces are padding. Otherwise they delimit an empty cell."""
    header, *rows = (line.split(" ") for line in lines)
    return "" in header[1:] or not {len(row) - len(header) for row in rows} <= {0, int(header[0] != "")}


def _remove_alignment(text: bytes, column_count: int) -> bytes:
    """Separate the fields by single spaces. A comment is one field, unless it names the columns."""

    def join_fields(line: bytes) -> bytes:
        words = _FIELD_PATTERN.findall(line) if b'"' in line else line.split()
        if words[:1] == [b"#"] and len(words) != column_count:
            word_count = 2 if len(words) == column_count + 1 else len(words)
            words[:word_count] = [b'"%b"' % b" ".join(words[:word_count]).replace(b'"', b'""')]
        return b" ".join(words) + b"\n"

    return b"".join(map(join_fields, text.splitlines()))


def _parse_regular_table(text: bytes, delimiter: str, column_count: int) -> pl.DataFrame | None:
    """Return the cells of unquoted ``text`` if each line has ``column_count`` fields, and otherwise None.

    This avoids the conversion of Arrow's strings, which takes longer than parsing them.
    """
    line_count = _count_lines(text)
    if column_count < 2 or _count_byte(text, delimiter) != line_count * (column_count - 1):
        return None
    schema = dict.fromkeys(map(str, range(column_count)), pl.String)
    try:
        cells = pl.read_csv(text, has_header=False, separator=delimiter, quote_char=None, schema=schema)
    except (pl.exceptions.PolarsError, OSError):  # Given the count of delimiters, a short row implies a long one.
        return None
    return cells if len(cells) == line_count else None


def _parse_rows(text: bytes, delimiter: str, field_count: int, use_threads: bool) -> tuple[pl.DataFrame, list[Any]]:
    """Return the rows that have ``field_count`` fields, and Arrow's ``InvalidRow`` for each other row."""
    other_rows = []

    def collect_row(row: Any) -> str:
        other_rows.append(row)
        return "skip"

    names = list(map(str, range(field_count)))
    # A row must fit in a block.
    block_size = max(_MIN_BLOCK_SIZE, 256 * field_count) if use_threads else min(len(text) + 1, 1 << 28)
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=use_threads, block_size=block_size, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, quote_char='"', newlines_in_values=True, ignore_empty_lines=False,
            invalid_row_handler=collect_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )  # fmt: skip
    pa.default_memory_pool().release_unused()
    return pl.DataFrame(pl.from_arrow(table, rechunk=False)), other_rows


def _parse_table(
    path: Path, text: bytes, delimiter: str, column_count: int, is_sample_regular: bool
) -> tuple[pl.DataFrame, Indices]:
    """Return every row, padded with nulls to the widest, and the number of fields in each."""
    use_threads = is_sample_regular and len(text) > _MIN_BLOCK_SIZE
    cells, other_rows = _parse_rows(text, delimiter, column_count, use_threads)
    if other_rows and use_threads:  # Only a serial read numbers the rows.
        cells, other_rows = _parse_rows(text, delimiter, column_count, use_threads=False)
    field_counts = np.full(len(cells) + len(other_rows), column_count)
    if not other_rows:
        return cells, field_counts
    lines_by_count = collections.defaultdict(list)
    for row in other_rows:
        field_counts[row.number - 1] = row.actual_columns
        lines_by_count[row.actual_columns].append(f"{row.text}\n")
    check_column_count(path, max(lines_by_count))
    parts = {column_count: cells}
    for count, lines in lines_by_count.items():
        parts[count], _ = _parse_rows("".join(lines).encode(), delimiter, count, use_threads=False)
    indexed_parts = [part.with_columns(row=np.flatnonzero(field_counts == count)) for count, part in parts.items()]
    return pl.concat(indexed_parts, how="diagonal").sort("row").drop("row"), field_counts


def _count_byte(text: bytes, char: str) -> int:
    """Several times faster than ``bytes.count``."""
    data, starts = np.frombuffer(text, np.uint8), range(0, len(text), _CACHE_BLOCK_SIZE)
    return sum(int(np.count_nonzero(data[start : start + _CACHE_BLOCK_SIZE] == ord(char))) for start in starts)


def _count_lines(text: bytes) -> int:
    return _count_byte(text, "\n") + (_count_byte(text, "\r") - text.count(b"\r\n") if b"\r" in text else 0)


def _find_blank_lines(text: bytes, delimiter: str) -> list[bool]:
    """Return, for each line without cells, whether it has no delimiter either."""
    empty_line = rb'([ \t"%b]*)\r?(?=\n)' % re.escape(delimiter.encode())
    first_line = re.match(empty_line, text)
    lines = ([first_line[1]] if first_line else []) + re.findall(rb"\n" + empty_line, text)
    return [delimiter.encode() not in line for line in lines]
