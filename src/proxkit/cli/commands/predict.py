"""``proxkit predict``: predictions of a saved model for a table or a LIBSVM file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from proxkit.cli.io.console import InputError, format_count, format_list, quote_text
from proxkit.cli.io.csv_writer import check_csv_name, create_unique_name, write_csv
from proxkit.cli.io.files import check_outputs, read_bytes
from proxkit.cli.modeling import serialization
from proxkit.cli.modeling.auxiliary import compute_offset, read_auxiliary
from proxkit.cli.modeling.estimators import is_classification
from proxkit.cli.modeling.serialization import FORMAT_NAME, FORMAT_VERSION, SavedModel
from proxkit.cli.reading.columns import ColumnReader, DateHints
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.libsvm import is_libsvm, read_libsvm
from proxkit.cli.reading.numbers import parse_codes
from proxkit.cli.reading.table import Table, read_table
from proxkit.core.types import Floats
from proxkit.tabular.variable import Variable


class _FormatHeader(msgspec.Struct):
    format: str
    version: int


def read_model(path: Path) -> SavedModel:
    try:
        text = read_bytes(path).decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_FormatHeader)
        if header.format == FORMAT_NAME and 1 <= header.version <= FORMAT_VERSION:
            return msgspec.json.decode(text, type=SavedModel)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not a model ({error}): write one with proxkit fit --save") from error
    if header.format == FORMAT_NAME and header.version > FORMAT_VERSION:
        problem = f"has format version {header.version}, and this proxkit reads up to {FORMAT_VERSION}"
        raise InputError(f"{path} {problem}: upgrade proxkit")
    raise InputError(f"{path} is not a model: write one with proxkit fit --save")


def run_command(
    model: Path, file: Path, output: Path | None, times: Sequence[float], read_options: ReadOptions
) -> None:
    check_outputs([output], [model, file])
    check_csv_name(output)
    saved_model = read_model(model)
    if saved_model.is_sparse != is_libsvm(file):
        expected_format = "a LIBSVM file" if saved_model.is_sparse else "a table"
        raise InputError(f"{model} was fitted on {expected_format}, which {file} is not: give one")
    if times and not saved_model.baselines:
        raise InputError(f"{model} is not a survival model: leave out --at, or fit with --event")
    titles, cells, survival_columns = [], [], {}
    if saved_model.is_sparse:
        linear_predictor = saved_model.compute_sparse_linear_predictor(read_libsvm(file)[0])
    else:
        read_options = dataclasses.replace(read_options, na=[*saved_model.na, *read_options.na])
        names = [*(term.name for term in saved_model.terms), saved_model.offset, saved_model.exposure]
        required_names = [name for name in [*names, times and saved_model.strata] if isinstance(name, str)]
        table = read_table(file, read_options, required_names, "all")
        if missing_names := [quote_text(name) for name in required_names if table.find_name(name) is None]:
            remedy = "add it" if len(required_names) > len(saved_model.terms) else "add it, empty if necessary"
            problem = f"lacks {format_list(missing_names)}, which the model uses"
            raise InputError(f"{file} {problem}: {remedy}{table.inference_notes}")
        table.check_supported(table.names)
        titles = [title or name for title, name in zip(table.titles or table.names, table.names, strict=True)]
        reader, cells = ColumnReader(table, saved_model.decimal), list(table.cells)
        linear_predictor = _compute_linear_predictor(saved_model, reader)
        survival_columns = _create_survival_columns(saved_model, reader, linear_predictor, times) if times else {}
        table.print_notes()
    new_columns = _create_prediction_columns(saved_model, linear_predictor) | survival_columns
    new_titles = [create_unique_name(name, titles) for name in new_columns]
    write_csv(output, [*titles, *new_titles], [*cells, *new_columns.values()], ",")


def _read_complete_column(reader: ColumnReader, option: str, name: str) -> Variable:
    variable = read_auxiliary(reader, option, reader.table.resolve_name(name))
    if variable.is_missing.any():
        problem = f"is missing, and the {option} cannot be imputed: fill it in"
        raise reader.table.create_cell_error(variable.name, int(variable.is_missing.argmax()), problem)
    return variable


def _compute_linear_predictor(saved_model: SavedModel, reader: ColumnReader) -> Floats:
    table, names = reader.table, {"offset": saved_model.offset, "exposure": saved_model.exposure}
    linear_predictor = np.tile(saved_model.intercept, (len(table.cells), 1))
    auxiliary = {option: _read_complete_column(reader, option, name) for option, name in names.items() if name}
    if (offset := compute_offset(auxiliary)) is not None:
        linear_predictor += offset[:, None]
    for term in saved_model.terms:
        hints = DateHints(term.date_order, term.means[0]) if term.kind == "date" else None
        variable = reader.read_column(table.resolve_name(term.name), term.kind, hints)
        if term.kind == "category":
            variable = _match_codes_by_value(variable, term.levels, table)
        contribution, is_imputed = term.compute_contribution(variable)
        linear_predictor += contribution
        name, is_missing = quote_text(term.name), variable.is_missing
        if is_missing.any():
            treatment = "imputed with the training mean" if is_imputed[is_missing].all() else "a separate level"
            table.notes.append(f"{name} has {format_count(int(is_missing.sum()), 'missing value')}: {treatment}.")
        if (is_unseen := is_imputed & ~is_missing).any():
            levels = format_list(quote_text(variable.levels[code]) for code in np.unique(variable.values[is_unseen]))
            rows = format_count(int(is_unseen.sum()), "row")
            table.notes.append(f"{name} has unseen categories in {rows} ({levels}): imputed with the training mean.")
    return linear_predictor


def _create_survival_columns(
    saved_model: SavedModel, reader: ColumnReader, risks: Floats, times: Sequence[float]
) -> dict[str, pl.Series]:
    baselines = {baseline.stratum: baseline for baseline in saved_model.baselines or ()}
    survival = np.empty((len(risks), len(times)))
    if not saved_model.strata:
        survival = next(iter(baselines.values())).compute_survival(risks, times)
    else:
        strata = _read_complete_column(reader, "strata", saved_model.strata)
        strata = _match_codes_by_value(strata, list(map(str, baselines)), reader.table)
        stratum_rows = np.split(strata.values.argsort(kind="stable"), np.bincount(strata.values).cumsum()[:-1])
        for level, rows in zip(strata.levels, stratum_rows, strict=True):
            if level not in baselines:
                raise reader.table.create_cell_error(strata.name, rows[0], "is not a stratum of the model: correct it")
            survival[rows] = baselines[level].compute_survival(risks[rows], times)
    if max(times) > (last_time := max(t for baseline in baselines.values() for t in baseline.times[-1:])):
        reader.table.notes.append(f"The last event in training was at {last_time:g}; survival is constant after it.")
    return {f"survival at {time:.15g}": pl.Series(values) for time, values in zip(times, survival.T, strict=True)}


def _match_codes_by_value(variable: Variable, model_levels: Sequence[str], table: Table) -> Variable:
    """Rename each unseen code to the model's level with the same value, as a spreadsheet saves 01 as 1.

    If two of the model's levels have the same value, the spelling is significant and nothing is renamed.
    """
    model_keys, known_levels = _create_level_keys(model_levels), set(model_levels)
    if len(level_by_key := dict(zip(model_keys, model_levels, strict=True))) < len(model_levels):
        return variable
    key_by_level = dict(zip(variable.levels, _create_level_keys(variable.levels), strict=True))
    unseen = [level for level in variable.levels if level not in known_levels]
    replacements = {level: level_by_key[key] for level in unseen if (key := key_by_level[level]) in level_by_key}
    if replacements:
        pairs = format_list(f"{quote_text(old)} as {quote_text(new)}" for old, new in replacements.items())
        table.notes.append(f"{quote_text(variable.name)} spells categories differently from the model: read {pairs}.")
    return variable._replace(levels=tuple(replacements.get(level, level) for level in variable.levels))


def _create_level_keys(levels: Sequence[str]) -> list[float | str]:
    labels = pl.Series(levels, dtype=pl.String).str.replace(r"^'(.+)'$", "$1")
    return [label if value is None else value for label, value in zip(labels, parse_codes(labels), strict=True)]


def _create_prediction_columns(saved_model: SavedModel, linear_predictor: Floats) -> dict[str, pl.Series]:
    predicted = serialization.compute_predictions(saved_model.link, linear_predictor)
    if not is_classification(saved_model.link):
        names = [f"prediction {name}" for name in saved_model.outputs] if saved_model.outputs[1:] else ["prediction"]
        return dict(zip(names, map(pl.Series, predicted.T), strict=True))
    columns = {"prediction": pl.Series(saved_model.classes)[predicted]}
    if saved_model.link == "logistic":
        probabilities = map(pl.Series, serialization.compute_probabilities(linear_predictor).T)
        columns |= {f"probability {name}": p for name, p in zip(saved_model.classes, probabilities, strict=True)}
    return columns
