"""The saved-model format: a JSON document that holds everything a prediction needs."""

from collections.abc import Sequence

import msgspec
import numpy as np
from scipy.special import expit, softmax

from proxkit.cli.modeling.estimators import Link, is_classification
from proxkit.core.types import Array, Floats, Mask
from proxkit.tabular.encoder import MISSING_LEVEL_NAME, ColumnEncoding, Encoder
from proxkit.tabular.variable import Variable, VariableKind

FORMAT_NAME, FORMAT_VERSION = "proxkit model", 2


class Term(msgspec.Struct, omit_defaults=True):
    """A selected variable. ``coefficients`` has a row per level, or a single one, with an entry per output."""

    name: str
    kind: VariableKind
    coefficients: list[list[float]]
    means: list[float]  # The mean or level frequencies, imputed for missing values and unseen levels.
    levels: list[str] = []  # The empty string stands for a missing value.
    date_order: str | None = None

    def __post_init__(self) -> None:
        if not len(self.coefficients) == len(self.means) == (len(self.levels) if self.kind == "category" else 1):
            raise ValueError("coefficients, means and levels differ in length")
        if not self.means:
            raise ValueError("a category has no levels")

    def get_labels(self) -> list[str]:
        return [f"{self.name}={level or MISSING_LEVEL_NAME}" for level in self.levels] or [self.name]

    def compute_contribution(self, variable: Variable) -> tuple[Floats, Mask]:
        """Return the term's contribution to the linear predictor of each row, and the mask of imputed rows."""
        levels = [level or None for level in self.levels] if self.kind == "category" else []
        column = ColumnEncoding(self.name, self.kind, self.means, levels)
        return Encoder([column]).multiply([variable], np.array(self.coefficients)), column.find_imputed_rows(variable)


class BaselineHazard(msgspec.Struct):
    """The log of the cumulative hazard from each event time onward, at a linear predictor of zero."""

    stratum: str | None
    times: list[float]
    log_cumulative: list[float]

    def __post_init__(self) -> None:
        if len(self.times) != len(self.log_cumulative) or self.times != sorted(self.times):
            raise ValueError("times must be sorted, and have the length of log_cumulative")

    def compute_survival(self, risks: Floats, times: Sequence[float]) -> Floats:
        """Return an array of shape (rows, times), for ``risks`` of shape (rows, 1)."""
        log_hazards = np.append(-np.inf, self.log_cumulative)[np.searchsorted(self.times, times, "right")]
        with np.errstate(over="ignore"):
            return np.exp(-np.exp(risks + log_hazards))


class SavedModel(msgspec.Struct, kw_only=True):
    format: str = FORMAT_NAME
    version: int = FORMAT_VERSION
    model: str
    link: Link
    targets: list[str]
    classes: list[str]
    outputs: list[str]  # The name of each entry of the intercept: a target, a class or a quantile.
    alpha: float
    intercept: list[float]
    terms: list[Term]
    is_sparse: bool  # The terms are then named by their LIBSVM indices.
    na: list[str]
    decimal: str | None = None  # The decimal separator of the training file, which resolves ambiguous numbers.
    # Version 2 adds these fields and the link "hazard".
    offset: str | msgspec.UnsetType = msgspec.UNSET  # The name of a column.
    exposure: str | msgspec.UnsetType = msgspec.UNSET
    strata: str | msgspec.UnsetType = msgspec.UNSET
    baselines: list[BaselineHazard] | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        widths = {len(self.intercept), *(len(row) for term in self.terms for row in term.coefficients)}
        class_output_count = 1 if len(self.classes) == 2 else len(self.classes)
        expected = class_output_count if is_classification(self.link) else len(self.outputs)
        if widths | {len(self.outputs)} != {expected} or not expected:
            raise ValueError("the intercept, coefficients, classes and outputs differ in length")
        if self.is_sparse and not all(term.name.isdecimal() and term.kind == "number" for term in self.terms):
            raise ValueError("a sparse model's terms must be named by their indices")
        if (self.link == "hazard") != bool(self.baselines):
            raise ValueError('baselines must be present if and only if the link is "hazard"')

    def compute_sparse_linear_predictor(self, X: Array) -> Floats:
        terms = [term for term in self.terms if int(term.name) < X.shape[1]]
        coefs = np.reshape([term.coefficients[0] for term in terms], (len(terms), len(self.outputs)))
        return X[:, [int(term.name) for term in terms]] @ coefs + self.intercept


def create_term(variable: Variable, column: ColumnEncoding, coefs: Floats, date_order: str | None) -> Term:
    """``coefs`` has a row per encoded column. The term has a row of zeros for the reference level too."""
    coefs = np.pad(coefs, ((int(column.has_reference), 0), (0, 0))) + 0.0
    means, levels = np.nan_to_num(column.means).tolist(), [level or "" for level in column.levels]
    return Term(variable.name, variable.kind, coefs.tolist(), means, levels, date_order)


def compute_probabilities(linear_predictor: Floats) -> Floats:
    """Return the class probabilities, with one column per class."""
    return expit(linear_predictor * [-1, 1]) if linear_predictor.shape[1] == 1 else softmax(linear_predictor, axis=1)


def compute_predictions(link: Link, linear_predictor: Floats) -> Array:
    """Return the class index of each row or, for regression, one column per output."""
    if is_classification(link):
        return (linear_predictor[:, 0] > 0) * 1 if linear_predictor.shape[1] == 1 else linear_predictor.argmax(axis=1)
    if link == "quantiles":
        return np.sort(linear_predictor, axis=1)
    return np.exp(linear_predictor) if link == "exp" else linear_predictor


def get_output_names(link: Link, targets: list[str], classes: Sequence[str], quantiles: Sequence[float]) -> list[str]:
    if is_classification(link):
        return list(classes[1:] if len(classes) == 2 else classes)
    return [f"quantile {quantile:g}" for quantile in quantiles] if link == "quantiles" else list(targets)
