"""``proxkit graph``: the conditional dependences among numeric columns, by the graphical lasso."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.model_selection import KFold

import proxkit as pk
from proxkit.cli.io.console import InputError, align_rows, format_count, print_message, quote_text, truncate_text
from proxkit.cli.io.csv_writer import check_csv_name, write_csv
from proxkit.cli.io.files import check_outputs, require_memory
from proxkit.cli.modeling.predictors import select_predictors
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.table import Table, read_table
from proxkit.core.types import Floats
from proxkit.tabular.variable import Variable

_MIN_CROSS_VALIDATED_ROWS = 10
_BYTES_PER_PAIR = 8 * 12  # The solver holds about a dozen matrices.


def run_command(
    file: Path, output: Path | None, drop: Sequence[str], keep: Sequence[str], alpha: float | None,
    read_options: ReadOptions,
) -> None:  # fmt: skip
    check_outputs([output], [file])
    check_csv_name(output)
    table = read_table(file, read_options, [*drop, *keep])
    variables = _select_numeric_columns(table, drop, keep)
    require_memory(_BYTES_PER_PAIR * len(variables) ** 2, file)
    X = _standardize_complete_rows(table, variables, _MIN_CROSS_VALIDATED_ROWS if alpha is None else 2)
    table.print_notes()
    folds = KFold(5, shuffle=True, random_state=0)  # Files are often sorted.
    model = (pk.GraphicalLassoCV(cv=folds) if alpha is None else pk.GraphicalLasso(alpha)).fit(X)
    edges, names = model.edges(), pl.Series([variable.name for variable in variables])
    selection = f"the cross-validated alpha={model.alpha_:.4g}" if alpha is None else f"alpha={alpha:g}"
    print_message(
        f"{len(names):,} columns of {len(X):,} rows have {format_count(len(edges['source']), 'edge')} at {selection}, "
        f"and the objective is within {model.dual_gap_:.1e} of its minimum. A larger --alpha gives fewer edges."
    )
    columns = [names.gather(edges["source"]), names.gather(edges["target"]), pl.Series(edges["partial_correlation"])]
    write_csv(output, ["source", "target", "partial_correlation"], columns, ",")


def _select_numeric_columns(table: Table, drop: Sequence[str], keep: Sequence[str]) -> list[Variable]:
    roles = dict.fromkeys(table.names, "") | dict.fromkeys(table.resolve_names(drop, True), "left out: --drop")
    kept_names, variables = set(table.resolve_names(keep)), []
    for variable in select_predictors(ColumnReader(table), roles, kept_names, ()):
        if variable.kind == "number" or (variable.name in kept_names and not variable.levels):
            variables.append(variable)
        elif variable.name in kept_names:
            raise table.create_column_error(variable.name, "holds text, and a graph needs numbers: leave out --keep")
        else:
            roles[variable.name] = f"left out: {variable.kind}"
    for line in align_rows([[truncate_text(name), role] for name, role in roles.items() if role.startswith("left")]):
        print_message(line)
    if len(variables) < 2:
        raise InputError(f"{table.path} has {format_count(len(variables), 'numeric column')}, and a graph needs 2")
    return variables


def _standardize_complete_rows(table: Table, variables: list[Variable], min_row_count: int) -> Floats:
    """Mean imputation would distort the partial correlations, so a row with a missing value is dropped."""
    X = np.column_stack([variable.values for variable in variables])
    missing_counts, is_complete = np.isnan(X).sum(axis=0), ~np.isnan(X).any(axis=1)
    sparsest = quote_text(variables[missing_counts.argmax()].name)
    table.drop_rows(table.row_numbers[~is_complete], f"with a missing value, most often in {sparsest}")
    if len(X := X[is_complete]) < min_row_count:
        remedy = f"--drop {sparsest}, or run proxkit complete" if missing_counts.any() else "add rows"
        raise InputError(
            f"{table.path} has {format_count(len(X), 'complete row')}, and needs {min_row_count}: {remedy}"
        )
    if (is_constant := np.ptp(X, axis=0) == 0).any():
        raise table.create_column_error(
            variables[is_constant.argmax()].name, "is constant in the complete rows: --drop it"
        )
    X -= X.mean(axis=0)
    X /= np.abs(X).max(axis=0)  # Tiny values would underflow when squared.
    return X / X.std(axis=0)
