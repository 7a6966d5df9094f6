"""Loading of the targets, predictors and fold labels, with a record of each column's role and each excluded row."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from proxkit.cli.io.console import InputError, format_count, format_list, quote_text
from proxkit.cli.io.files import require_memory
from proxkit.cli.modeling.auxiliary import check_against_target, convert_events, describe_auxiliary, read_auxiliary
from proxkit.cli.modeling.predictors import KIND_LABELS, select_predictors, set_reference_levels
from proxkit.cli.modeling.sample import Sample, create_sample
from proxkit.cli.reading import roles as rules
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.libsvm import read_libsvm
from proxkit.cli.reading.numbers import format_numbers, parse_codes
from proxkit.cli.reading.table import Table, read_table
from proxkit.core.types import Array, Floats
from proxkit.tabular.variable import Variable

_CLASS_NAME_KEYWORDS = {"class", "label", "category", "type", "species", "group", "cluster", "digit"}
_ZERO_PADDED_PATTERN = r"^0\d"


class ColumnOptions(NamedTuple):
    """The options that name columns."""

    targets: Sequence[str]
    drop: Sequence[str]
    keep: Sequence[str]
    categorical: Sequence[str]
    unpenalized: Sequence[str]
    references: Sequence[str]
    group_by: str | None
    time: str | None
    auxiliary: Mapping[str, str]  # The column of each option in `AUXILIARY_ROLES` that was given.
    event_value: str | None


class TrainingData(NamedTuple):
    sample: Sample
    predictors: list[Variable]  # One per column of `sample.X`. Those of a LIBSVM file have no values.
    targets: list[Variable]
    roles: dict[str, str]
    notes: list[str]
    row_numbers: Array  # One-based, in the file.
    auxiliary: Mapping[str, Variable] = {}  # By option.
    unpenalized: Sequence[str] = ()
    groups: Array | None = None
    times: Array | None = None
    date_orders: Mapping[str, str] = {}
    decimal_separator: str | None = None
    identifiers: Sequence[Variable] = ()  # Identifier columns that have repeated values and are not predictors.


def _has_class_labels(name: str, values: Floats) -> bool:
    if (values[:100] % 1).any() and len(np.unique(values[:100])) > 2:
        return False
    distinct = np.unique(values[~np.isnan(values)])
    are_codes = 0 < len(distinct) <= 20 and not (distinct % 1).any() and 5 * len(distinct) <= len(values)
    has_class_name = bool(_CLASS_NAME_KEYWORDS & set(rules.tokenize_name(name)[-1:]))
    return len(distinct) == 2 or (are_codes and (has_class_name or np.ptp(distinct) == 2))


def _convert_to_classes(target: Variable) -> Variable:
    """Return a class for each distinct number, named by its value."""
    values, codes = np.unique(target.values + 0.0, return_inverse=True)
    levels = tuple(format_numbers(pl.Series(values[~np.isnan(values)]), "."))
    return Variable(target.name, "category", np.where(target.is_missing, -1, codes), levels)


def load_libsvm_data(path: Path, columns: ColumnOptions, expects_classes: bool | None) -> TrainingData:
    if any(columns[1:]):
        raise InputError(f"{path} has no named columns: leave out the options that name one, such as --drop")
    X, y, line_numbers = read_libsvm(path)
    if not X.nnz:
        raise InputError(f"{path} has labels but no features: check that it is in the LIBSVM format")
    target, indices = Variable("label", "number", y), np.unique(X.indices)
    if _has_class_labels("label", y) if expects_classes is None else expects_classes:
        target = _convert_to_classes(target)
    roles = {"label": _describe_target(target), format_count(len(indices), "feature"): "sparse numbers, named by index"}
    predictors = [Variable(str(index), "number", None) for index in indices]
    return TrainingData(Sample(X[:, indices], target.values), predictors, [target], roles, [], line_numbers)


def load_table_data(
    path: Path, read_options: ReadOptions, columns: ColumnOptions, expects_classes: bool | None
) -> TrainingData:
    reader = ColumnReader(table := read_table(path, read_options, columns.targets))
    columns = _resolve_columns(table, columns)
    targets, auxiliary, fold_values = _read_required_columns(reader, columns, expects_classes)
    roles = dict.fromkeys(table.names, "") | dict.fromkeys(columns.drop, "left out: --drop")
    if (fold_column := columns.group_by or columns.time) and fold_column not in (*columns.keep, *columns.unpenalized):
        roles[fold_column] = f"left out: it {'groups' if columns.group_by else 'orders'} the folds"
    roles |= {target.name: _describe_target(target) for target in targets}
    roles |= {variable.name: describe_auxiliary(option, variable) for option, variable in auxiliary.items()}
    forced = {*columns.keep, *columns.categorical, *columns.unpenalized}
    predictors = select_predictors(reader, roles, forced, columns.categorical)
    predictors = set_reference_levels(table, predictors, columns.references)
    for name in columns.unpenalized:
        if roles[name].startswith("left out"):
            raise table.create_column_error(name, f"is {roles[name]}, so --unpenalized cannot include it")
        roles[name] += "; unpenalized"
    sample = create_sample(predictors, targets, auxiliary)
    require_memory(8 * 6 * sample.entry_count, path)
    return TrainingData(
        sample, predictors, targets, roles, table.notes, table.row_numbers, auxiliary, columns.unpenalized,
        groups=fold_values if columns.group_by else None, times=fold_values if columns.time else None,
        date_orders=reader.date_orders, decimal_separator=reader.decimal_separator,
        identifiers=[] if fold_column else _find_repeated_identifiers(reader, roles),
    )  # fmt: skip


def _resolve_columns(table: Table, columns: ColumnOptions) -> ColumnOptions:
    """Return ``columns`` with each name as ``table`` spells it."""
    if not columns.targets:
        raise InputError(f"{table.path}: choose with --target among {format_list(map(quote_text, table.names), 12)}")
    lists = columns.targets, columns.keep, columns.categorical, columns.unpenalized
    targets, keep, categorical, unpenalized = map(table.resolve_names, lists)
    drop = table.resolve_names(columns.drop, allow_duplicates=True)
    group_by, time = (name and table.resolve_name(name) for name in (columns.group_by, columns.time))
    auxiliary = {option: table.resolve_name(name) for option, name in columns.auxiliary.items()}
    exclusive_names = [*targets, *auxiliary.values(), *unpenalized]
    for name in [*keep, *categorical, *exclusive_names]:
        is_kept_auxiliary = name in keep and name in auxiliary.values()
        is_fold_target = name in targets and name in (group_by, time)
        if name in drop or exclusive_names.count(name) > 1 or is_kept_auxiliary or is_fold_target:
            raise table.create_column_error(name, "is given two roles that conflict: choose one")
    return columns._replace(
        targets=targets, drop=drop, keep=keep, categorical=categorical, unpenalized=unpenalized, group_by=group_by,
        time=time, auxiliary=auxiliary,
    )  # fmt: skip


def _read_required_columns(
    reader: ColumnReader, columns: ColumnOptions, expects_classes: bool | None
) -> tuple[list[Variable], dict[str, Variable], Array]:
    """Return the targets, the auxiliary columns and the fold labels, and drop the rows that cannot be fitted."""
    table, row_numbers = reader.table, reader.table.row_numbers
    targets = [
        reader.read_column(name, "category")
        if name in columns.categorical
        else _read_target(reader, name, expects_classes, "event" in columns.auxiliary)
        for name in columns.targets
    ]
    auxiliary = {option: read_auxiliary(reader, option, name) for option, name in columns.auxiliary.items()}
    if "event" in auxiliary:
        auxiliary["event"] = convert_events(table, auxiliary["event"], columns.event_value)
    check_against_target(table, targets[0], auxiliary)
    required = [*targets, *auxiliary.values()]
    if fold_column := columns.group_by or columns.time:
        required.append(reader.read_column(fold_column, "category" if columns.group_by else None))
    if columns.time and required[-1].kind == "category":
        raise table.create_column_error(columns.time, "holds neither dates nor numbers: choose another for --time")
    exclusions = [(variable.name, variable.is_missing, "without") for variable in required]
    exclusions += [(v.name, v.values == 0, "with 0 in") for k, v in auxiliary.items() if k in ("weights", "trials")]
    for name, is_excluded, reason in exclusions:
        table.drop_rows(row_numbers[is_excluded], f"{reason} {quote_text(name)}")
        if not len(table.row_numbers):
            raise table.create_column_error(name, "has no values in the remaining rows: choose another")
    is_retained = ~np.any([is_excluded for _, is_excluded, _ in exclusions], axis=0)
    required = [variable.select_rows(is_retained) for variable in required]
    return required[: len(targets)], dict(zip(auxiliary, required[len(targets) :], strict=False)), required[-1].values


def _read_target(reader: ColumnReader, name: str, expects_classes: bool | None, is_survival: bool) -> Variable:
    if expects_classes:
        return _normalize_integer_classes(reader.read_column(name, "category"))
    target = reader.read_column(name)
    if is_survival and target.kind in ("category", "date"):
        raise reader.table.create_column_error(
            name, "must hold the follow-up time as a number, such as days from entry"
        )
    if target.kind == "category" and expects_classes is False:
        raise reader.table.create_column_error(name, "holds text, and this model needs numbers: use --model logistic")
    if expects_classes is None and target.kind == "number" and _has_class_labels(name, target.values):
        is_zero_padded = reader.table.get_column(name).cast(pl.String).str.contains(_ZERO_PADDED_PATTERN).any()
        return reader.read_column(name, "category") if is_zero_padded else _convert_to_classes(target)
    return target


def _normalize_integer_classes(target: Variable) -> Variable:
    """Name the classes +1 and 1.000e+00 as 1, unless that would merge two classes or remove leading zeros."""
    levels = pl.Series(target.levels, dtype=pl.String)
    values = parse_codes(levels)
    are_distinct_integers = not (values.has_nulls() or (values % 1 != 0).any() or values.is_duplicated().any())
    if not are_distinct_integers or levels.str.contains(_ZERO_PADDED_PATTERN).any():
        return target
    return target._replace(levels=tuple(format_numbers(values, ".")))


def _find_repeated_identifiers(reader: ColumnReader, roles: dict[str, str]) -> list[Variable]:
    """A column that ``--drop`` excludes counts too, since its rows are still related."""
    identifiers = []
    for name, role in roles.items():
        if (
            not (role.startswith("left out") and rules.can_be_identifier(name))
            or name in reader.table.unsupported_types
        ):
            continue
        cells = reader.table.get_column(name).drop_nulls()
        if cells.n_unique() == len(cells):
            continue
        labels = reader.read_column(name, "category")
        values = parse_codes(pl.Series(labels.levels, dtype=pl.String)).to_numpy()
        is_numeric = not np.isnan(values).any()
        variable = Variable(name, "number", np.append(values, np.nan)[labels.values]) if is_numeric else labels
        if rules.is_identifier(variable) and len(labels.levels) < np.count_nonzero(~labels.is_missing):
            identifiers.append(labels)
    return identifiers


def _describe_target(target: Variable) -> str:
    return "target, " + (f"{len(target.levels):,} classes" if target.kind == "category" else KIND_LABELS[target.kind])
