"""Selection of the model from the options and the targets, and checks that they are compatible."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proxkit.cli.io.console import InputError, quote_text
from proxkit.cli.modeling.estimators import MODELS, SMOOTH_MODEL_PENALTIES, Link, is_classification
from proxkit.cli.modeling.training_data import TrainingData

_MAX_CLASSES = 200
_MODEL_BY_OPTION = {
    "event": "cox",
    "trials": "logistic",
    "power": "tweedie",
    "exposure": "poisson",
    "quantiles": "quantile",
}
_EXCLUSIVE_OPTIONS = ("group_by", "time"), ("alpha", "rule"), ("alpha", "full_search")
_REQUIRED_OPTIONS = {"event_value": "event", "start": "event", "strata": "event", "max_false_selections": "stability"}


def _format_flag(name: str) -> str:
    return "--quantile" if name == "quantiles" else f"--{name.replace('_', '-')}"


def check_options(given: Mapping[str, Any]) -> str | None:
    """Return the model that the ``given`` options name or imply, if any. ``given`` omits the unset options."""
    for pair in _EXCLUSIVE_OPTIONS:
        if given.keys() >= set(pair):
            raise InputError(f"give {' or '.join(map(_format_flag, pair))}, not both")
    for name, required in _REQUIRED_OPTIONS.items():
        if name in given and required not in given:
            raise InputError(f"{_format_flag(name)} needs {_format_flag(required)}")
    model = given.get("model") or next((model for name, model in _MODEL_BY_OPTION.items() if name in given), None)
    if given.get("alpha") == 0 and model in ("svm", "svm-l1"):
        raise InputError("--alpha must be above 0 for a support vector machine")
    if model == "cox" and "event" not in given:
        raise InputError("--model cox needs --event, the column that tells an event from censoring")
    if "gamma" in given and given.get("penalty") not in SMOOTH_MODEL_PENALTIES[1:]:
        raise InputError("--gamma needs --penalty mcp, scad or adaptive; for Gamma regression, give --model gamma")
    if model is not None:
        _check_model_options(model, given)
    return model


def select_model_name(data: TrainingData, model: str | None, given: Mapping[str, Any]) -> str:
    has_classes, is_multi_task = any(target.levels for target in data.targets), len(data.targets) > 1
    numeric = "elastic-net" if "l1_ratio" in given else "lasso"
    model = model or ("multi-task" if is_multi_task else "logistic" if has_classes else numeric)
    if is_multi_task and (model != "multi-task" or has_classes):
        raise InputError("several targets need --model multi-task, and must all be numbers")
    _check_model_options(model, given)
    return model


def _check_model_options(model: str, given: Mapping[str, Any]) -> None:
    for name in given:
        models = [other for other, spec in MODELS.items() if name in spec.option_names]
        label = _format_flag(name)
        if name == "penalty":
            is_smooth, label = given[name] in SMOOTH_MODEL_PENALTIES, f"{label} {given[name]}"
            models = [other for other in models if (other != "sparse-glm") == is_smooth]
        if models and model not in models:
            raise InputError(f"{label} does not apply to {model}: give --model {', '.join(models)}")


def check_targets(file: Path, data: TrainingData, link: Link, power: float) -> None:
    if "exposure" in data.auxiliary and link != "exp":
        raise InputError("--exposure needs a log link: give --loss poisson, tweedie or gamma")
    if "event" in data.auxiliary and not data.auxiliary["event"].values.any():
        raise InputError(f"{file}, column {quote_text(data.auxiliary['event'].name)} has no event: check --event-value")
    for name, _, values, levels in data.targets:
        location = f"{file}, column {quote_text(name)}"
        if levels and (not is_classification(link) or "trials" in data.auxiliary):
            raise InputError(f"{location} is given as categories, and this model needs numbers: use --model logistic")
        outcomes = values / data.auxiliary["trials"].values if "trials" in data.auxiliary else values
        if (
            outcomes.min() == outcomes.max()
            and link != "hazard"
            and not ("exposure" in data.auxiliary and values.any())
        ):
            raise InputError(f"{location} has one value only, so there is nothing to predict: choose another --target")
        if len(levels) > _MAX_CLASSES:
            problem = f"has {len(levels):,} classes, and the limit is {_MAX_CLASSES}"
            raise InputError(f"{location} {problem}: choose another --target or --model")
        if len(levels) > 2 and data.sample.offset is not None:
            raise InputError(f"{location} has {len(levels)} classes, and --offset needs 2: choose another --model")
        row = data.row_numbers[values.argmin()]
        if link == "exp" and values.min() < 0:
            raise InputError(f"{location} is negative in row {row}, which a log link excludes: choose another --model")
        if link == "exp" and power == 2 and values.min() == 0:
            raise InputError(f"{location} is 0 in row {row}, which a Gamma model excludes: give --model tweedie")
