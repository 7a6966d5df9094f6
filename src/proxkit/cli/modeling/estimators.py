"""The command line's estimators, by name."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import proxkit as pk

Link = Literal["identity", "exp", "logistic", "margin", "quantiles", "hazard"]
SMOOTH_MODEL_PENALTIES = "lasso", "mcp", "scad", "adaptive"


class ModelOptions(NamedTuple):
    """The options of a model. The command line sets those up to ``relax``, and None means that it did not."""

    l1_ratio: float | None = None
    quantiles: tuple[float, ...] = ()
    loss: str | None = None
    penalty: str | None = None
    gamma: float | None = None
    power: float | None = None
    ties: str | None = None
    relax: bool | None = None
    standardize: bool = True
    unpenalized: Sequence[str] = ()
    groups: str | None = None  # "columns" selects the coefficients of each variable together.
    encoded_column_count: int = 0

    def get_l1_ratio(self, default: float) -> float:
        return default if self.l1_ratio is None else self.l1_ratio


class ModelSpec(NamedTuple):
    link: Link
    factory: Callable[[ModelOptions], Any]
    option_names: tuple[str, ...]  # The model-specific options that it accepts.


def _build_lasso(options: ModelOptions) -> Any:
    if options.groups is None and not options.l1_ratio:
        return pk.Lasso()
    return pk.GroupLasso(options.groups, l1_ratio=options.get_l1_ratio(0))


def _create_grouped_spec(link: Link, class_name: str, *option_names: str, **parameters: Any) -> ModelSpec:
    def build_estimator(options: ModelOptions) -> Any:
        return getattr(pk, class_name)(groups=options.groups, l1_ratio=options.get_l1_ratio(1), **parameters)

    return ModelSpec(link, build_estimator, (*_SMOOTH, "l1_ratio", *option_names))


def _build_sparse_glm(options: ModelOptions) -> Any:
    penalties = {
        "ridge": lambda: pk.SquaredL2(0.5),
        "sorted-l1": lambda: pk.SortedL1(np.linspace(1, 0.5, options.encoded_column_count)),
        "fused": lambda: pk.L1() + pk.TotalVariation(),
    }
    return pk.SparseGLM(options.loss or "squared", penalties.get(options.penalty or "l1", pk.L1)())


_PATH = "relax", "stability"
_SMOOTH = (*_PATH, "offset", "penalty", "gamma")
MODELS = {
    "lasso": ModelSpec("identity", _build_lasso, _SMOOTH),
    "elastic-net": ModelSpec("identity", lambda o: pk.ElasticNet(l1_ratio=o.get_l1_ratio(0.5)), (*_SMOOTH, "l1_ratio")),
    "group-lasso": ModelSpec("identity", _build_lasso, (*_SMOOTH, "l1_ratio")),
    "multi-task": ModelSpec("identity", lambda _: pk.MultiTaskLasso(), (*_PATH, "penalty", "gamma")),
    "huber": _create_grouped_spec("identity", "HuberLasso"),
    "quantile": ModelSpec(
        "quantiles", lambda o: pk.QuantileRegressor(list(o.quantiles)), (*_PATH, "offset", "quantiles")
    ),
    "poisson": _create_grouped_spec("exp", "PoissonLasso", "exposure"),
    "tweedie": _create_grouped_spec("exp", "TweedieLasso", "exposure", "power"),
    "gamma": _create_grouped_spec("exp", "TweedieLasso", "exposure", power=2.0),
    "cox": _create_grouped_spec("hazard", "CoxLasso", "event", "start", "strata", "ties"),
    "logistic": _create_grouped_spec("logistic", "LogisticLasso", "trials"),
    "svm": ModelSpec("margin", lambda _: pk.LinearSVC(), ()),
    "svm-l1": ModelSpec("margin", lambda _: pk.LinearSVC(penalty="l1"), _PATH),
    "sparse-glm": ModelSpec("identity", _build_sparse_glm, (*_PATH, "offset", "exposure", "loss", "penalty")),
    "online-regressor": ModelSpec("identity", lambda _: pk.OnlineRegressor(), ()),
    "online-classifier": ModelSpec("margin", lambda _: pk.OnlineClassifier(), ()),
}
_SAVED_LINK_NAMES: dict[str, Link] = {"identity": "identity", "log": "exp", "logit": "logistic", "margin": "margin"}


def build_estimator(model: str, options: ModelOptions) -> Any:
    estimator = MODELS[model].factory(options)
    parameters = {name: getattr(options, name) for name in ("gamma", "power", "ties", "relax", "standardize")}
    parameters["penalty"] = options.penalty if hasattr(estimator, "gamma") else None
    parameters["penalty_factor"] = dict.fromkeys(options.unpenalized, 0.0) or None
    names = estimator.get_params(deep=False)
    return estimator.set_params(**{k: value for k, value in parameters.items() if value is not None and k in names})


def get_link(model: str, loss: str | None) -> Link:
    if loss is None or "loss" not in MODELS[model].option_names:
        return MODELS[model].link
    from proxkit.losses.registry import load_family  # Importing Numba would slow down `proxkit predict`.

    return _SAVED_LINK_NAMES[load_family(loss).link]


def get_variance_power(model: str, options: ModelOptions) -> float:
    """Return the Tweedie power of a model with a log link."""
    return float(getattr(build_estimator(model, options._replace(penalty=None))._select_family()[0], "power", 1.0))


def is_classification(link: Link) -> bool:
    return link in ("logistic", "margin")
