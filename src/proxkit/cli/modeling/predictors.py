"""Selection of the columns that serve as predictors, with a description of each column's role."""

from collections.abc import Sequence

import numpy as np

from proxkit.cli.io.console import InputError, format_count, format_list, quote_text, suggest_names
from proxkit.cli.reading import roles as rules
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.table import Table
from proxkit.tabular.variable import Variable

KIND_LABELS = {"number": "number", "date": "date, as days since 1970", "time": "time of day or duration, in hours"}


def _read_optional_column(reader: ColumnReader, name: str) -> Variable:
    """An invalid or ambiguous cell is an error only in a column that the fit would use."""
    try:
        return reader.read_column(name)
    except InputError:
        variable = reader.read_column(name, "category")
        if rules.is_identifier_name(name) or rules.is_identifier(variable) or rules.get_unusable_reason(variable):
            return variable
        raise


def _describe_predictor(variable: Variable) -> str:
    if variable.kind == "category":
        role, imputation = f"category, {format_count(len(variable.levels), 'level')}", "as a further level"
    else:
        role, imputation = KIND_LABELS[variable.kind], "filled with the mean"
    missing_count = variable.is_missing.sum()
    return f"{role}; {missing_count:,} missing, {imputation}" if missing_count else role


def select_predictors(
    reader: ColumnReader, roles: dict[str, str], forced: set[str], categorical: Sequence[str]
) -> list[Variable]:
    """Read the columns that have no entry in ``roles``, assign their roles, and return the predictors."""
    table, variables = reader.table, []
    for name in [name for name, role in roles.items() if not role]:
        if name in table.unsupported_types and name not in forced:
            roles[name] = f"left out: unsupported type {table.unsupported_types[name]}"
            continue
        if name in forced:
            variable = reader.read_column(name, "category" if name in categorical else None)
        else:
            variable = _read_optional_column(reader, name)
        if (
            variable.kind == "number"
            and rules.get_unusable_reason(variable) == "constant"
            and variable.is_missing.any()
        ):
            # One value among missing values is an indicator.
            variable, forced = reader.read_column(name, "category"), {*forced, name}
        if reason := rules.get_unusable_reason(variable):
            roles[name] = f"left out: {reason}"
        elif name not in forced and (reason := rules.get_exclusion_reason(variable)):
            roles[name] = f"left out: {reason} (--keep uses it)"
        else:
            variables.append(variable)
            roles[name] = _describe_predictor(variable)
    if not variables:
        excluded = [f"{quote_text(name)} is {role}" for name, role in roles.items() if role.startswith("left")]
        detail = format_list(excluded) or "add one, or give --delimiter"
        raise InputError(f"{table.path} has no column to predict from: {detail}")
    return variables


def set_reference_levels(table: Table, variables: list[Variable], references: Sequence[str]) -> list[Variable]:
    """Return ``variables`` with the level of each ``COLUMN=LEVEL`` in ``references`` as the first."""
    by_name = {variable.name: variable for variable in variables}
    for reference in references:
        if not (separators := [index for index, char in enumerate(reference) if char == "="]):
            raise InputError(f"--reference must have the form COLUMN=LEVEL, got {quote_text(reference)}")
        separator = next((index for index in separators if table.find_name(reference[:index])), separators[0])
        name, level = table.resolve_name(reference[:separator]), reference[separator + 1 :]
        if name not in by_name or not (variable := by_name[name]).levels:
            raise table.create_column_error(name, "is not a categorical predictor for --reference: give --categorical")
        if level not in variable.levels:
            suggestion = suggest_names(level, variable.levels)
            raise table.create_column_error(name, f"has no level {quote_text(level)} for --reference; {suggestion}")
        order = sorted(range(len(variable.levels)), key=lambda code: variable.levels[code] != level)
        codes, levels = np.append(np.argsort(order), -1)[variable.values], (variable.levels[code] for code in order)
        by_name[name] = variable._replace(values=codes, levels=tuple(levels))
    return list(by_name.values())
