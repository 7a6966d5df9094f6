"""Frames as the features of a linear model: their encoding in ``fit``, in each fold, and in ``predict``."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.core.arrays import move_to_host
from proxkit.core.labels import get_column_labels, is_pandas
from proxkit.core.types import Array, Floats
from proxkit.core.validation import is_finite
from proxkit.design.device_features import DeviceFeatures
from proxkit.glm.data import Dataset, read_matrix
from proxkit.glm.problems.base import GLMProblem
from proxkit.tabular.encoder import ColumnEncoding, Encoder
from proxkit.tabular.frames import get_frame_library, is_numeric_frame, read_matching_variables, read_variables
from proxkit.tabular.variable import Variable


def reject_lazy_frame(X: Any) -> None:
    if type(X).__name__ == "LazyFrame":
        raise ValueError("X is a LazyFrame, but must be in memory: pass X.collect()")


def read_training_data(model: Any, X: Any, read: Callable[[Any], Dataset]) -> Dataset:
    """``read(X)``, with a frame encoded if it has a factor or a missing value."""
    reject_lazy_frame(X)
    if get_frame_library(X) is None:
        return read(X)
    if is_numeric_frame(X):
        data = read(X)
        if np.isfinite(means := compute_column_means(data.X, data.weights)).all():
            return data._replace(column_means=means)
    factor = model.penalty_factor
    entries = factor.items() if isinstance(factor, Mapping) or is_pandas(factor) else ()
    variables = read_variables(X, [label for label, value in entries if np.array_equal(value, np.inf)])
    data = read(np.empty((len(X), 1)))
    return encode_dataset(data, Encoder.fit(variables, data.weights, model._uses_reference_levels()), variables)


def read_further_data(model: Any, X: Any, read: Callable[[Any], Dataset]) -> Dataset:
    """``read(X)``, with a frame encoded as the earlier training rows of ``model`` were."""
    if (matrix := _read_unencoded_matrix(model, X)) is not None:
        return read(matrix)._replace(column_labels=get_column_labels(X))
    encoder = get_encoder(model)
    variables = read_matching_variables(X, encoder)
    for index in encoder.factor_indices:
        if description := _describe_new_values(encoder.columns[index], variables[index]):
            raise ValueError(f"{description}, but the first batch fixed the levels: include every level in that batch")
    return encode_dataset(read(np.empty((len(X), 1))), encoder, variables)


def compute_column_means(X: Array, weights: Floats) -> Floats:
    fractions = weights / (float(np.add.reduce(weights)) or 1.0)
    if isinstance(X, DeviceFeatures):
        return move_to_host(X.multiply_transposed(X.upload(fractions[None])))[0]
    with np.errstate(all="ignore"):  # Unlike a product, einsum does not copy X to float64.
        return fractions @ X if X.dtype.char == "d" or sp.issparse(X) else np.einsum("i,ij->j", fractions, X)


def encode_dataset(data: Dataset, encoder: Encoder, variables: Sequence[Variable]) -> Dataset:
    labels = [variable.name for variable in variables]
    X = encoder.encode(variables)
    return data._replace(X=X, is_copy=True, column_labels=labels, encoder=encoder, variables=variables)


def create_fold_problem(problem: GLMProblem, weights: Floats) -> GLMProblem:
    """The problem with other row weights, and with the levels and imputed means of the rows that have weight."""
    data = problem.data
    if data.encoder is None or (encoder := data.encoder.refit(data.variables, weights)) is data.encoder:
        return problem.replace_weights(weights)
    return type(problem)(encode_dataset(data._replace(weights=weights), encoder, data.variables), problem.settings)


def get_encoder(model: Any) -> Encoder:
    """The encoder of a fitted model. For a matrix or a complete numeric frame, it is built only when it is needed."""
    if model._encoder is not None:
        return model._encoder
    labels = model._column_labels or [f"x{index}" for index in range(model.n_features_in_)]
    means = np.full(len(labels), np.nan) if model._column_means is None else model._column_means
    return Encoder([ColumnEncoding(label, "number", [mean]) for label, mean in zip(labels, means, strict=True)])


def has_factors(model: Any) -> bool:
    return getattr(model, "_encoder", None) is not None and bool(model._encoder.factor_indices)


def _read_unencoded_matrix(model: Any, X: Any) -> Any:
    """``X``, or a frame's values, if new rows need no encoding or ``model`` was not fitted on a frame; else None."""
    if get_frame_library(X) is None or getattr(model, "_frame_library", None) is None:
        if has_factors(model):
            raise ValueError(f"X must be a pandas, Polars or Arrow frame, since fit had factors; got a {type(X)}")
        return X
    if has_factors(model) or not is_numeric_frame(X):
        return None
    matrix = read_matrix(X)
    return matrix if is_finite(matrix.data if sp.issparse(matrix) else matrix) else None


def multiply_frame(model: Any, X: Any) -> Floats | None:
    """``X @ coef_.T`` if ``X`` is a frame and ``model`` was fitted on one; else None."""
    if (matrix := _read_unencoded_matrix(model, X)) is not None:
        return None if matrix is X else matrix @ model.coef_.T
    encoder = get_encoder(model)
    variables = read_matching_variables(X, encoder)
    _warn_about_new_values(encoder, variables, np.atleast_2d(model.coef_).any(axis=0))
    return encoder.multiply(variables, model.coef_.T)


def _describe_new_values(column: ColumnEncoding, variable: Variable) -> str | None:
    """The levels or missing values of ``variable`` that the training rows did not have, if any."""
    if (column.has_missing and not column.levels) or not (is_new := column.find_imputed_rows(variable)).any():
        return None
    codes = np.unique(variable.values[is_new]) if column.levels else [-1]
    values = ", ".join("a missing value" if code < 0 else repr(variable.levels[code]) for code in codes[:5])
    return f"column {variable.name!r} of X has {values}{', ...' * (len(codes) > 5)} in {is_new.sum()} row(s)"


def _warn_about_new_values(encoder: Encoder, variables: Sequence[Variable], is_selected: Array) -> None:
    indices = np.unique(encoder.column_indices[is_selected])
    descriptions = [_describe_new_values(encoder.columns[index], variables[index]) for index in indices]
    if summary := "; ".join([description for description in descriptions if description][:5]):
        message = f"{summary}. The training rows had no such value, so it gets the mean effect of its column."
        warnings.warn(message, UserWarning, skip_file_prefixes=(__file__.rpartition("estimators")[0],), stacklevel=2)
