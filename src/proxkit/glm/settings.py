"""Validation of an estimator's parameters other than ``alpha``."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import make_constant_vector, move_to_host
from proxkit.core.labels import align_to_labels, is_pandas
from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.functions.base import Function
from proxkit.glm.data import Dataset, get_feature_labels
from proxkit.losses.base import Family, PiecewiseLinearFamily, SmoothFamily
from proxkit.terms.penalty import Penalty

MAX_ITER = 10_000
_GAMMA_DEFAULTS_AND_LIMITS = {"lasso": (1.0, 0), "mcp": (3.0, 1), "scad": (3.7, 2), "adaptive": (1.0, 0)}


class Grouping(NamedTuple):
    """``sum_g |weights * w|_2`` over the members of each group. A feature may be in several groups."""

    feature_indices: Indices
    labels: Indices
    weights: Floats
    spans_outputs: bool = True  # Otherwise each output has groups of its own.
    nominal_weights: Floats | None = None  # `weights` before any rescaling of single columns within their group.


class Concavity(NamedTuple):
    """The function of each L1 term and group norm, and its parameter."""

    name: str = "lasso"
    gamma: float = 1.0

    @property
    def is_convex(self) -> bool:
        return self.name in ("lasso", "adaptive")


class Settings(NamedTuple):
    """The objective is ``scale_factor * mean(loss) + alpha * (penalty + grouping + penalty_function)``.

    Arrays have one entry per feature.
    """

    family: Family
    penalty: Penalty
    grouping: Grouping | None
    fit_intercept: bool
    standardize: bool
    relax: bool
    tol: float
    max_iter: int
    scale_factor: float = 1.0
    penalty_function: Function | None = None  # A function of `penalty_factor * w` that no engine supports.
    penalty_factor: Floats | None = None
    constraint: Function | None = None  # An indicator of `w`; `penalty_factor` and `standardize` do not rescale it.
    concavity: Concavity = Concavity()

    @property
    def has_engine(self) -> bool:
        """Whether a specialized engine solves the problem. Otherwise `minimize` does."""
        if self.penalty_function is not None or self.grouping is None:
            return self.penalty_function is None and isinstance(self.family, (SmoothFamily, PiecewiseLinearFamily))
        has_overlap = np.bincount(self.grouping.feature_indices).max() > 1
        return isinstance(self.family, SmoothFamily) and not has_overlap

    def compute_l1_weights(self) -> Floats:
        """For each feature, its L1 weight plus its weights in the group norms."""
        weights = self.penalty.l1.copy()
        if self.grouping is not None:
            np.add.at(weights, self.grouping.feature_indices, self.grouping.weights)
        return weights

    def fix_unselected_features(self, selected: Indices) -> Settings:
        """Set both bounds to zero for each feature that is not in ``selected``."""
        l1, l2, *bounds = self.penalty
        return self._replace(penalty=Penalty(l1, l2, *np.where(np.isin(np.arange(len(l1)), selected), bounds, 0.0)))


def read_settings(estimator: Any, family: Family, penalty: Penalty, grouping: Grouping | None = None) -> Settings:
    fit_intercept = validation.validate_bool("fit_intercept", estimator.fit_intercept)
    standardize = validation.validate_bool("standardize", estimator.standardize)
    relax = validation.validate_bool("relax", estimator.relax)
    tol = validation.validate_number("tol", estimator.tol)
    max_iter = MAX_ITER if estimator.max_iter is None else validation.validate_integer("max_iter", estimator.max_iter)
    settings = Settings(family, penalty, grouping, fit_intercept, standardize, relax, tol, max_iter)
    return _attach_concavity(settings, estimator.penalty, estimator.gamma) if hasattr(estimator, "gamma") else settings


def _attach_concavity(settings: Settings, name: Any, gamma: Any) -> Settings:
    name = validation.validate_choice("penalty", name, _GAMMA_DEFAULTS_AND_LIMITS)
    default, limit = _GAMMA_DEFAULTS_AND_LIMITS[name]
    if not (value := default if gamma is None else validation.validate_number("gamma", gamma)) > limit:
        raise ValueError(f"gamma must be greater than {limit} for penalty={name!r}, got {gamma!r}")
    if name == "lasso" or not settings.compute_l1_weights().any():
        return settings
    if not settings.has_engine:
        raise ValueError(f"groups must not overlap for penalty={name!r}; repeat a shared column in each of its groups")
    return settings._replace(concavity=Concavity(name, value))


def read_elastic_net_settings(estimator: Any, family: Family, groups: Any, data: Dataset) -> Settings:
    """Settings for the elastic net. With ``groups``, the group norms replace the L1 norm."""
    if groups is None:
        return read_settings(estimator, family, read_penalty(estimator, data, estimator.l1_ratio))
    l1_ratio = validation.validate_number("l1_ratio", estimator.l1_ratio, max_value=1)
    grouping, factor, bounds = read_grouping(estimator, groups, data)
    penalty = Penalty(0 * factor, (1 - l1_ratio) * factor, *bounds)
    grouping = grouping._replace(weights=l1_ratio * grouping.weights)
    return read_settings(estimator, family, penalty, grouping if l1_ratio else None)


def read_penalty_factor(estimator: Any, data: Dataset) -> Floats:
    """``penalty_factor`` with one finite entry per encoded column. `read_bounds` excludes those that were infinite."""
    if estimator.penalty_factor is None:
        return make_constant_vector(data.X.shape[1], 1.0)
    return _replace_infinity(_read_extended_factor(estimator, data))


def _read_extended_factor(estimator: Any, data: Dataset) -> Floats:
    factor = align_to_labels("penalty_factor", estimator.penalty_factor, get_feature_labels(data), default=1.0)
    return _broadcast_to_columns("penalty_factor", _validate_penalty_factor(factor), data)


def _validate_penalty_factor(factor: Any) -> Floats:
    factor = 1.0 if factor is None else move_to_host(factor)
    factor = validation.validate_array("penalty_factor", factor, real=True, infinite=True)
    if (factor < 0).any():
        raise ValueError("penalty_factor must not be negative")
    return factor


def _replace_infinity(factor: Floats) -> Floats:
    return np.where(np.isinf(factor), 1.0, factor)


def _broadcast_to_columns(name: str, values: Array, data: Dataset) -> Floats:
    """A number, or an entry per column of the frame or per encoded column, as the last."""
    if data.encoder is None:
        return validation.broadcast_to_vector(name, values, data.X.shape[1], "feature")
    column_count = len(data.encoder.columns)
    values = values[data.encoder.column_indices] if values.shape == (column_count,) else values
    entry_name = f"column of X ({column_count}) or per encoded column"
    return validation.broadcast_to_vector(name, values, data.X.shape[1], entry_name)


def read_penalty(estimator: Any, data: Dataset, l1_ratio: Any) -> Penalty:
    """The elastic net, with the estimator's ``penalty_factor``, ``positive`` and ``bounds``."""
    l1_ratio = validation.validate_number("l1_ratio", l1_ratio, max_value=1)
    factor = read_penalty_factor(estimator, data)
    return Penalty(l1_ratio * factor, (1 - l1_ratio) * factor, *read_bounds(estimator, data))


def read_grouping(estimator: Any, groups: Any, data: Dataset) -> tuple[Grouping, Floats, tuple[Floats, Floats]]:
    """The groups, weighted by ``sqrt(size) * penalty_factor``; and the factor and bounds of each encoded column."""
    (members, labels, member_factor, *_), factor = _read_column_groups(estimator, groups, data)
    if (encoder := data.encoder) is not None:  # A factor brings all its columns into its groups.
        widths, factor = np.diff(encoder.offsets)[members], factor[encoder.column_indices]
        members = np.repeat(encoder.offsets[members + 1] - widths.cumsum(), widths) + np.arange(widths.sum())
        labels, member_factor = np.repeat(labels, widths), np.repeat(member_factor, widths)
    is_excluded = np.isinf(factor)
    sizes = np.maximum(np.bincount(labels, ~is_excluded[members]), 1)
    grouping = Grouping(members, labels, np.sqrt(sizes)[labels] * _replace_infinity(member_factor))
    return grouping, _replace_infinity(factor), read_bounds(estimator, data, is_excluded)


def _read_column_groups(estimator: Any, groups: Any, data: Dataset) -> tuple[Grouping, Floats]:
    """The groups of the columns of ``X`` before encoding, weighted by their factors; and each column's factor."""
    from proxkit.catalog.group_norms import GroupL2

    feature_count = len(get_feature_labels(data))
    if isinstance(groups, Set) or hasattr(groups, "columns") or (isinstance(groups, str) and groups != "columns"):
        expected = "one label per feature, in order or by column name, or be 'columns'"
        raise ValueError(f"groups must have {expected}; got a {type(groups)}")
    groups = 1 if isinstance(groups, str) else move_to_host(groups)
    aligned_groups = align_to_labels("groups", groups, get_feature_labels(data))
    if aligned_groups is not groups and any(np.ndim(label) for label in aligned_groups):
        raise ValueError("groups must map each column to one group label")
    try:
        members, labels = GroupL2(aligned_groups).get_group_members(feature_count)
    except ValueError as error:
        raise ValueError(f"groups does not fit the {feature_count} features: {error}") from None
    aligned_factor = _align_group_factor(estimator.penalty_factor, aligned_groups, labels, data)
    is_positional, group_count = aligned_factor is estimator.penalty_factor, int(labels.max()) + 1
    values = _validate_penalty_factor(aligned_factor)
    if values.shape == (feature_count,):
        factor = values.astype(np.float64)
        if is_positional and group_count == feature_count and (factor[members] != factor[labels]).any():
            raise ValueError(
                "penalty_factor could be per feature or per group, since there are as many of each: "
                "list the groups in the order of their features"
            )
        return Grouping(members, labels, factor[members]), factor
    categories = getattr(getattr(groups, "dtype", None), "categories", None)
    if values.ndim and not getattr(categories, "is_monotonic_increasing", True):
        raise ValueError(
            "penalty_factor could follow the sorted labels of groups or the order of its categories: "
            "pass a mapping from group to factor"
        )
    group_factor = validation.broadcast_to_vector("penalty_factor", values, group_count, "feature, or per group")
    factor = np.ones(feature_count)
    factor[members] = 0.0
    np.maximum.at(factor, members, group_factor[labels])
    return Grouping(members, labels, group_factor[labels]), factor


def _align_group_factor(factor: Any, groups: Any, group_indices: Indices, data: Dataset) -> Any:
    """A ``factor`` that is keyed by column name or by group label, as a list per feature; any other, unchanged."""
    if not (isinstance(factor, Mapping) or is_pandas(factor)):
        return factor
    keys_by_kind = {"column": get_feature_labels(data)}
    if hasattr(groups, "__len__") and np.isscalar(next(iter(groups))):  # One label per feature.
        keys_by_kind["group"] = np.unique(list(groups)).tolist()
    candidates, errors = [], []
    for kind, keys in keys_by_kind.items():
        try:
            aligned = align_to_labels("penalty_factor", factor, keys, default=1.0, kind=kind)
        except ValueError as error:
            errors.append(str(error))
            continue
        if aligned is not factor:
            candidates.append(aligned if kind == "column" else [aligned[index] for index in group_indices])
    if len(errors) == len(keys_by_kind):
        raise ValueError("; and ".join(errors))
    if candidates and candidates[0] != candidates[-1]:
        raise ValueError("penalty_factor has keys that name both columns and groups: pass one entry per feature")
    return candidates[0] if candidates else factor


def read_bounds(estimator: Any, data: Dataset, is_excluded: Mask | None = None) -> tuple[Floats, Floats]:
    """The bounds of each encoded column. Both are zero where ``penalty_factor`` is infinite."""
    lower, upper = _read_given_bounds(estimator, data)
    if estimator.penalty_factor is None:
        return lower, upper
    is_excluded = np.isinf(_read_extended_factor(estimator, data)) if is_excluded is None else is_excluded
    if len(conflicts := np.flatnonzero(is_excluded & ((lower > 0) | (upper < 0)))):
        index = conflicts[0] if data.encoder is None else data.encoder.column_indices[conflicts[0]]
        raise ValueError(f"penalty_factor excludes column {get_feature_labels(data)[index]!r}, but bounds exclude zero")
    return np.where(is_excluded, 0.0, lower), np.where(is_excluded, 0.0, upper)


def _read_given_bounds(estimator: Any, data: Dataset) -> tuple[Floats, Floats]:
    feature_count, bounds = data.X.shape[1], estimator.bounds
    positive = validation.validate_bool("positive", estimator.positive)
    if bounds is None:
        lower = make_constant_vector(feature_count, 0.0 if positive else -np.inf)
        return lower, make_constant_vector(feature_count, np.inf)
    if not hasattr(bounds, "__len__") or len(bounds) != 2 or isinstance(bounds, Mapping | Set) or is_pandas(bounds):
        raise ValueError(f"bounds must be a pair (lower, upper), got {bounds!r}")
    labels, (lower, upper) = get_feature_labels(data), bounds
    lower, upper = align_to_labels("bounds", lower, labels, -np.inf), align_to_labels("bounds", upper, labels, np.inf)
    limits = validation.validate_interval("bounds: ", move_to_host(lower), move_to_host(upper))
    lower, upper = (_broadcast_to_columns("bounds", limit, data) for limit in limits)
    if positive and (upper < 0).any():
        raise ValueError("bounds has an upper limit below zero, which contradicts positive=True")
    return np.maximum(lower, 0.0) if positive else lower, upper
