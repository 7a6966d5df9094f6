"""Selection of the numeric columns that a command treats as signals."""

from collections.abc import Sequence

from proxkit.cli.io.console import InputError, format_list, quote_text
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.roles import get_exclusion_reason, get_unusable_reason
from proxkit.tabular.variable import Variable


def read_signals(reader: ColumnReader, names: Sequence[str]) -> list[Variable]:
    """Return the columns ``names``, or by default the table's only column of measurements."""
    table = reader.table
    variables = [reader.read_column(name, "number") for name in table.resolve_names(names)]
    if not names:
        variables = [v for v in map(reader.read_column, table.names) if v.kind == "number"]
        if len(variables) > 1:
            variables = [v for v in variables if not (get_unusable_reason(v) or get_exclusion_reason(v))]
        if len(variables) != 1:
            choices = format_list(map(quote_text, table.names), 12)
            raise InputError(f"{table.path}: choose with --column among {choices}")
    for variable in variables:
        if variable.is_missing.all():
            raise table.create_column_error(variable.name, "has no numbers: choose another")
    return variables
