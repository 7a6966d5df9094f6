"""``proxkit complete``: imputation of missing values by low-rank matrix completion."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

import proxkit as pk
from proxkit.cli.commands.table_output import write_table
from proxkit.cli.io.console import InputError, align_rows, format_count, print_message, quote_text, truncate_text
from proxkit.cli.io.csv_writer import check_csv_name
from proxkit.cli.io.files import check_outputs, require_memory
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.numbers import format_numbers
from proxkit.cli.reading.roles import get_exclusion_reason, is_identifier_name
from proxkit.cli.reading.table import Table, read_table
from proxkit.core.types import Floats, Indices, Mask
from proxkit.tabular.variable import Variable

_MAX_PAIRS = 20_000_000
_INDEX_COLUMN_NAMES = ("row", "col", "column", "user", "item")


def run_command(
    file: Path, output: Path | None, triples: bool | None, row: str | None, column: str | None,
    value: str | None, drop: Sequence[str], keep: Sequence[str], alpha: float | None, read_options: ReadOptions,
) -> None:  # fmt: skip
    check_outputs([output], [file])
    check_csv_name(output)
    names = [name for name in (row, column, value) if name is not None]
    if len(set(map(str.lower, names))) in (1, 2):
        raise InputError("give three different columns for --row, --column and --value, or none")
    if (names or triples) and (drop or keep or triples is False):
        raise InputError("--drop, --keep and --wide do not apply to triples: leave them out")
    reader = ColumnReader(table := read_table(file, read_options, names, "inner"))
    table.check_supported(table.names)
    table.print_notes()
    if triples and not names and table.cells.width != 3:
        column_count = format_count(table.cells.width, "column")
        raise InputError(f"{file} has {column_count}: name three with --row, --column and --value")
    model: pk.MatrixCompletion | None
    if names or triples or (triples is None and not (drop or keep) and _has_triples_layout(reader)):
        model = _complete_triples(reader, list(map(table.resolve_name, names)) or table.names, alpha)
    else:
        model = _complete_wide_table(reader, table.resolve_names(drop), table.resolve_names(keep), alpha)
    if model is not None:
        _print_fit_summary(model)
    write_table(output, table)


def _print_fit_summary(model: pk.MatrixCompletion) -> None:
    bound = f"the objective is within {model.dual_gap_:.1e} of its minimum"
    print_message(f"The rank is {model.rank_} at alpha={model.alpha_:.4g}, and {bound}.")
    if model.validation_rmse_ is not None and model.baseline_rmse_:
        ratio = model.validation_rmse_ / model.baseline_rmse_
        print_message(f"The validation RMSE (a tenth of the cells) is {ratio:.0%} of that of row and column offsets.")


def _has_triples_layout(reader: ColumnReader) -> bool:
    """Return whether the first two of three columns hold repeated labels, none missing, in mostly unique pairs."""
    cells = reader.table.cells
    if cells.width != 3 or cells[:, :2].null_count().sum_horizontal()[0]:
        return False
    labels = [reader.read_column(name) for name in reader.table.names[:2]]
    are_labels = all(v.kind != "number" or not (v.values % 1).any() for v in labels)
    # Integers may be measurements, unless they have an index name or start at 0 or 1.
    if all(v.kind == "number" for v in labels):
        is_named = any(is_identifier_name(v.name) or v.name.lower() in _INDEX_COLUMN_NAMES for v in labels)
        are_labels &= is_named or all(v.values.min() in (0, 1) for v in labels)
    return are_labels and max(v.n_unique() for v in cells[:, :2]) < 0.9 * len(cells) < cells[:, :2].n_unique()


def _fill_missing_cells(reader: ColumnReader, name: str, is_missing: Mask, values: Floats) -> None:
    cells = reader.table.get_column(name).cast(pl.String)
    is_percentage = 2 * cells.str.contains("%", literal=True).sum() > int((~is_missing).sum())
    numbers = pl.Series(values * 100**is_percentage).round_sig_figs(12)
    text = format_numbers(numbers, reader.output_decimal_separator) + "%" * is_percentage
    reader.table.cells = reader.table.cells.with_columns(cells.scatter(np.flatnonzero(is_missing), text))


def _complete_wide_table(
    reader: ColumnReader, drop: list[str], keep: list[str], alpha: float | None
) -> pk.MatrixCompletion | None:
    table, variables, roles = reader.table, [], []
    for name in table.names:
        variable = None if name in drop else reader.read_column(name, "number" if name in keep else None)
        if variable is None or variable.kind != "number" or variable.is_missing.all():
            role = f"unchanged: {'--drop' if variable is None else 'no numbers'}"
        elif name not in keep and not variable.is_missing.any() and (reason := get_exclusion_reason(variable)):
            role = f"unchanged: {reason}"
        else:
            variables.append(variable)
            role = f"filled {format_count(int(variable.is_missing.sum()), 'cell')}"
        roles.append([truncate_text(name), role])
    if not variables:
        raise InputError(f"{table.path} has no column of numbers to complete: for triples, give --triples")
    for line in align_rows(roles[:100]):
        print_message(line)
    values = np.column_stack([variable.values for variable in variables])
    if not np.isnan(values).any():
        hint = " For row, column, value triples, give --triples." if table.cells.width == 3 else ""
        print_message(f"No value is missing.{hint}")
        return None
    model = pk.MatrixCompletion(alpha, standardize=True)
    for variable, column in zip(variables, model.fit_transform(values).T, strict=True):
        _fill_missing_cells(reader, variable.name, variable.is_missing, column[variable.is_missing])
    return model


def _read_labels(reader: ColumnReader, name: str) -> Variable:
    """Read a column as literal text, so that 007 differs from 7 and NA is a label."""
    cells = reader.table.get_column(name).cast(pl.String).str.strip_chars().fill_null("")
    if len(empty := (cells == "").arg_true()):
        raise reader.table.create_cell_error(name, empty[0], "is not a label: fill it in, or remove the row")
    return Variable(name, "category", cells.rank("dense").cast(pl.Int64).to_numpy() - 1, tuple(cells.unique().sort()))


def _complete_triples(reader: ColumnReader, names: list[str], alpha: float | None) -> pk.MatrixCompletion:
    """Impute the missing values. If there are none, append a row for every unobserved pair."""
    table = reader.table
    rows, columns = (_read_labels(reader, name) for name in names[:2])
    values = reader.read_column(names[2], "number")
    row, column, value = map(quote_text, names)
    print_message(f"Read triples: the value {value} at the row {row} and the column {column}.")
    if (is_missing := values.is_missing).all():
        raise table.create_column_error(values.name, "has no numbers: choose another with --value")
    if is_missing.any():
        indices = rows.values[is_missing], columns.values[is_missing]
    else:
        indices = _append_unobserved_pairs(table, rows, columns)
        is_missing = np.arange(len(table.cells)) >= len(is_missing)
    model = pk.MatrixCompletion(alpha).fit_triples(rows.values, columns.values, values.values)
    _fill_missing_cells(reader, values.name, is_missing, model.predict(*indices))
    print_message(f"Filled {format_count(len(indices[0]), 'value')}.")
    return model


def _append_unobserved_pairs(table: Table, rows: Variable, columns: Variable) -> tuple[Indices, Indices]:
    """Append a row without a value for each pair of labels that ``table`` lacks, and return the pairs' codes."""
    if (pair_count := len(rows.levels) * len(columns.levels)) > _MAX_PAIRS:
        raise InputError(f"{table.path} has {pair_count:,} pairs, too many to list: add rows without a value to impute")
    require_memory(200 * pair_count, table.path)
    is_unobserved = np.ones((len(rows.levels), len(columns.levels)), bool)
    is_unobserved[rows.values, columns.values] = False
    i, j = np.nonzero(is_unobserved)
    labels = [table.get_column(v.name)[np.unique(v.values, return_index=True)[1]] for v in (rows, columns)]
    table.cells = pl.concat([table.cells, pl.DataFrame([labels[0][i], labels[1][j]])], how="diagonal")
    return i, j
