"""Conversion of a fitted estimator to the saved-model format."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from proxkit.cli.modeling.estimators import get_link
from proxkit.cli.modeling.fitting import FittedModel, Fitter
from proxkit.cli.modeling.serialization import BaselineHazard, SavedModel, create_term, get_output_names
from proxkit.cli.modeling.training_data import TrainingData
from proxkit.estimators.frames import get_encoder


def create_saved_model(data: TrainingData, fitter: Fitter, fitted: FittedModel, na: Sequence[str]) -> SavedModel:
    (estimator, target_scale), link = fitted, get_link(fitter.model, fitter.options.loss)
    names = [target.name for target in data.targets]
    classes = ["failure", "success"] if "trials" in data.auxiliary else list(data.targets[0].levels)
    encoder, coefs, terms = get_encoder(estimator), np.atleast_2d(estimator.coef_).T * target_scale, []
    for index in np.unique(encoder.column_indices[coefs.any(axis=1)]):
        variable, rows = data.predictors[index], slice(*encoder.offsets[index : index + 2])
        terms.append(create_term(variable, encoder.columns[index], coefs[rows], data.date_orders.get(variable.name)))
    extras: dict[str, Any] = {k: v.name for k, v in data.auxiliary.items() if k in ("offset", "exposure", "strata")}
    if link == "hazard":
        extras["baselines"] = _create_baselines(estimator, data)
    return SavedModel(
        version=2 if extras else 1,  # A reader of version 1 would ignore the further fields.
        model=fitter.model, link=link, targets=names, classes=classes,
        outputs=get_output_names(link, names, classes, fitter.options.quantiles), alpha=float(estimator.alpha_),
        intercept=np.atleast_1d(estimator.intercept_ * target_scale).tolist(), terms=terms,
        is_sparse=not isinstance(data.sample.X, pl.DataFrame), na=list(na), decimal=data.decimal_separator, **extras,
    )  # fmt: skip


def _create_baselines(estimator: Any, data: TrainingData) -> list[BaselineHazard]:
    hazard, baselines = estimator._baseline, []
    labels = [None] if hazard.strata is None else [data.auxiliary["strata"].levels[code] for code in hazard.strata]
    for index, label in enumerate(labels):
        times = hazard.times[slice(*hazard.time_strata.searchsorted([index, index + 1]))]
        baselines.append(BaselineHazard(label, times.tolist(), hazard.compute_log_cumulative(index, times).tolist()))
    return baselines
