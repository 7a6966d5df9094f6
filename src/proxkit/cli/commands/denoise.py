"""``proxkit denoise``: total-variation denoising of an image or of table columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import proxkit as pk
from proxkit.cli.commands.table_output import write_table
from proxkit.cli.io.console import InputError, format_count, print_message, quote_text
from proxkit.cli.io.csv_writer import check_csv_name, create_unique_name
from proxkit.cli.io.files import check_outputs, get_suffix
from proxkit.cli.reading.columns import ColumnReader
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.numbers import format_numbers
from proxkit.cli.reading.signals import read_signals
from proxkit.cli.reading.table import read_table


def run_command(
    file: Path, output: Path | None, columns: Sequence[str], weight: float | None, noise: float | None,
    anisotropic: bool, read_options: ReadOptions,
) -> None:  # fmt: skip
    check_outputs([output], [file])
    if weight is not None and noise is not None:
        raise InputError("give --weight or --noise, not both")
    options = {"weight": weight, "noise": noise, "isotropic": not anisotropic, "full_output": True}
    if get_suffix(file) in (".jpg", ".jpeg", ".gif", ".bmp", ".webp"):
        raise InputError(f"{file} is neither PNG nor TIFF: convert it to one of them")
    if get_suffix(file) not in (".png", ".tif", ".tiff"):
        _denoise_table(file, output, columns, read_options, options)
    elif output is None or columns:
        raise InputError(f"{file} is an image: give --output, and no --column")
    else:
        _denoise_image(file, output, options)


def _denoise_image(file: Path, output: Path, options: dict[str, Any]) -> None:
    from proxkit.cli.images.formats import check_writable, read_image, write_image

    check_writable(output, image := read_image(file))
    colors = image.extract_colors()
    if colors.ndim > 4 or colors.dtype.kind == "c" or not np.isfinite(colors).all():
        raise InputError(f"{file} must have finite, real values on at most three axes: impute or split it")
    denoised, result = pk.denoise_tv(colors, channel_axis=-1, **options)
    write_image(output, image.replace_colors(denoised))
    print_message(f"Wrote {output}, as {image.samples.dtype}. {_format_result(result)}")


def _denoise_table(
    file: Path, output: Path | None, columns: Sequence[str], read_options: ReadOptions, options: dict[str, Any]
) -> None:
    check_csv_name(output)
    reader = ColumnReader(table := read_table(file, read_options, columns, "inner"))
    table.check_supported(table.names)
    variables = read_signals(reader, columns)
    table.print_notes()
    added_columns = {}
    for variable in variables:
        observed, values = np.flatnonzero(~variable.is_missing), variable.values.copy()
        values[observed], result = pk.denoise_tv(values[observed], **options)
        message = f"{quote_text(variable.name)} has {format_count(len(result.change_points) + 1, 'level')}."
        if missing_count := len(values) - len(observed):
            message += f" It keeps its {format_count(missing_count, 'missing value')}."
        print_message(f"{message} {_format_result(result)}")
        title = create_unique_name(f"{variable.name}_denoised", table.names)
        added_columns[title] = format_numbers(pl.Series(values).fill_nan(None), reader.output_decimal_separator)
    write_table(output, table, added_columns)


def _format_result(result: Any) -> str:
    if not result.weight:
        return "Nothing changed, since the weight is 0: if there is noise, give --noise or --weight."
    bound = f"the objective of {result.fun:.6g} is within {result.gap:.1e} of its minimum"
    return f"The weight is {result.weight:.4g}, and {bound}."
