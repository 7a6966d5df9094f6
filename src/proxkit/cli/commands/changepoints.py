"""``proxkit changepoints``: the segments of constant level in table columns."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

import proxkit as pk
from proxkit.cli.io.console import format_count, format_list, print_message, quote_text
from proxkit.cli.io.csv_writer import check_csv_name, write_csv
from proxkit.cli.io.files import check_outputs
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.signals import read_signals
from proxkit.cli.reading.table import read_table


def run_command(
    file: Path, output: Path | None, columns: Sequence[str], label: str | None, penalty: float | None,
    noise: float | None, read_options: ReadOptions,
) -> None:  # fmt: skip
    check_outputs([output], [file])
    check_csv_name(output)
    table = read_table(file, read_options, columns, "inner")
    labels = None if label is None else table.get_column(table.resolve_name(label))
    variables, frames = read_signals(ColumnReader(table), columns), []
    table.print_notes()
    for name, _, values, _ in variables:
        result = pk.change_points(values, penalty, noise=noise)
        first, last = np.append(0, result.positions), np.append(result.positions, len(values)) - 1
        segments = {"column": name, "first_row": table.row_numbers[first], "last_row": table.row_numbers[last]}
        segments |= {} if labels is None else {"first_label": labels.gather(first), "last_label": labels.gather(last)}
        frames.append(pl.DataFrame(segments | {"length": last - first + 1, "mean": result.means}))
        message = f"{quote_text(name)} has {format_count(len(result.positions), 'change point')}."
        message += f" The noise is {result.noise:.4g}, and the penalty {result.penalty:.4g}."
        if len(outliers := table.row_numbers[result.outliers]):
            message += (
                f" The means exclude the outliers in {format_count(len(outliers), 'row')}: {format_list(outliers)}."
            )
        print_message(message)
    frame = pl.concat(frames)
    write_csv(output, frame.columns, list(frame), ",")
