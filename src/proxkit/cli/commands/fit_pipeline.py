"""The steps of ``proxkit fit`` from the loaded data to the summary."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from proxkit.cli.io.console import print_message
from proxkit.cli.modeling.checks import check_targets
from proxkit.cli.modeling.estimators import ModelOptions, get_link, get_variance_power
from proxkit.cli.modeling.export import create_saved_model
from proxkit.cli.modeling.fitting import Fitter
from proxkit.cli.modeling.folds import create_outer_splits, group_by_identifiers
from proxkit.cli.modeling.scores import Scorer
from proxkit.cli.modeling.splits import Splitter
from proxkit.cli.modeling.training_data import TrainingData
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reporting.coefficients import rank_terms
from proxkit.cli.reporting.fit_summary import FitSummary, describe_data


def _create_model_options(data: TrainingData, options: Mapping[str, Any]) -> ModelOptions:
    is_table = isinstance(data.sample.X, pl.DataFrame)
    # With several classes, a variable is selected for all or none.
    has_groups = data.sample.count_encoded_columns() > len(data.predictors) or len(data.targets[0].levels) > 2
    return ModelOptions(**{name: options[name] for name in ModelOptions._fields if name in options})._replace(
        quantiles=tuple(sorted(set(options["quantiles"]))) or (0.5,),
        standardize=is_table if options["standardize"] is None else options["standardize"],
        unpenalized=data.unpenalized,
        groups="columns" if has_groups else None,
    )


def _create_splitter(data: TrainingData, options: Mapping[str, Any]) -> tuple[TrainingData, Splitter]:
    classes = data.sample.y if data.targets[0].levels else None
    classes = data.sample.y["event"].astype(np.intp) if "event" in data.auxiliary else classes
    splitter = Splitter(options["folds"], options["seed"], classes, data.groups, data.times)
    if options["auto_group"]:
        data, splitter = group_by_identifiers(data, splitter, options["alpha"] is None)
    if "start" in data.auxiliary and data.groups is None:
        data.notes.append("The folds treat each interval as a subject; if subjects have several, give --group-by.")
    return data, splitter


def fit_model(
    file: Path, data: TrainingData, model: str, options: Mapping[str, Any], read_options: ReadOptions
) -> FitSummary:
    if model == "multi-task":
        data = data._replace(sample=data.sample._replace(y=data.sample.y.reshape(data.sample.row_count, -1)))
    link, model_options = get_link(model, options["loss"]), _create_model_options(data, options)
    power = get_variance_power(model, model_options) if link == "exp" else 0.0
    check_targets(file, data, link, power)
    data, splitter = _create_splitter(data, options)
    outer_splits = create_outer_splits(file, data, splitter, options["alpha"] is None)
    for line in describe_data(file, data):
        print_message(line)

    search_options = options["alpha"], options["rule"] or "min", options["full_search"]
    fitter, stability = Fitter(model, model_options, data.sample, splitter, *search_options), None
    if options["stability"]:
        names = [variable.name for variable in data.predictors]
        stability = fitter.run_stability_selection(names, options["max_false_selections"] or 1.0)
    shows_progress = sys.stderr.isatty() or data.sample.entry_count > 1e6
    result = fitter.run_nested_cv(outer_splits, lambda step: print_message(f"{step}...") if shows_progress else None)
    saved = create_saved_model(data, fitter, result.final_model, read_options.na)
    scorer = Scorer(link, saved.targets, model_options.quantiles, power)
    held_out = scorer.compute_scores(data.sample, result.held_out_predictions) if outer_splits else None
    return FitSummary(file, data, fitter, result, saved, rank_terms(saved.terms, result), held_out, stability)
