"""``proxkit fit``."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import polars as pl
import pyarrow

from proxkit.cli.io.console import print_message
from proxkit.cli.io.csv_writer import check_csv_name, write_csv
from proxkit.cli.io.files import check_outputs, write_atomically
from proxkit.cli.modeling.auxiliary import AUXILIARY_ROLES
from proxkit.cli.modeling.checks import check_options, select_model_name
from proxkit.cli.modeling.estimators import get_link, is_classification
from proxkit.cli.modeling.training_data import ColumnOptions, TrainingData, load_libsvm_data, load_table_data
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.libsvm import is_libsvm

_MIN_CONCURRENT_IMPORT_BYTES = 1 << 24


def run_command(
    file: Path, as_json: bool, report: Path | None, table: Path | None, save: Path | None, read_options: ReadOptions,
    **options: Any,
) -> None:  # fmt: skip
    check_outputs([report, table, save], [file])
    check_csv_name(table)
    given = {name: value for name, value in options.items() if value is not False and value not in (None, ())}
    data = _load_data(file, model := check_options(given), options, read_options)
    from proxkit.cli.commands.fit_pipeline import fit_model
    from proxkit.cli.reporting.fit_summary import format_json, format_text

    summary = fit_model(file, data, select_model_name(data, model, given), options, read_options)
    if save:
        with write_atomically(save) as temporary:
            temporary.write_bytes(msgspec.json.format(msgspec.json.encode(summary.saved_model)))
        print_message(f"Wrote {save}.")
    if table:
        names, records = summary.coefficient_table.get_field_names(), summary.coefficient_table.create_records()
        write_csv(table, names, [pl.Series([record[name] for record in records]) for name in names], ",")
    if report:
        from proxkit.cli.reporting.report import render_report

        with write_atomically(report) as temporary:
            temporary.write_text(render_report(summary), encoding="utf-8")
        print_message(f"Wrote {report}.")
    print(format_json(summary) if as_json else format_text(summary))


def _load_data(file: Path, model: str | None, options: Mapping[str, Any], read_options: ReadOptions) -> TrainingData:
    auxiliary = {option: options[option] for option in AUXILIARY_ROLES if options[option] is not None}
    columns = ColumnOptions._make(options.get(name, auxiliary) for name in ColumnOptions._fields)
    needs_classes = None if model is None else is_classification(get_link(model, options["loss"]))
    needs_classes = needs_classes and "trials" not in auxiliary
    if is_libsvm(file):
        return load_libsvm_data(file, columns, needs_classes)
    is_large = file.stat().st_size > _MIN_CONCURRENT_IMPORT_BYTES
    with _import_concurrently("proxkit.cli.commands.fit_pipeline") if is_large else contextlib.nullcontext():
        data = load_table_data(file, read_options, columns, needs_classes)
    pyarrow.default_memory_pool().release_unused()  # The parsed text would add to the peak memory of the fit.
    return data


@contextlib.contextmanager
def _import_concurrently(module_name: str) -> Iterator[None]:
    """Importing scikit-learn and Numba takes as long as parsing a large file, which mostly releases the GIL."""
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # Otherwise each call of the parser waits 5 ms to reacquire the GIL.
    try:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(importlib.import_module, module_name)  # The caller's own import repeats any error.
            yield
    finally:
        sys.setswitchinterval(switch_interval)
