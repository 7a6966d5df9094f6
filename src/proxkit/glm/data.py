"""Validation of the arguments of ``fit`` and ``predict``."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from proxkit.backends.device_matrix import is_device_sparse
from proxkit.core import validation
from proxkit.core.arrays import divide_or_zero, make_constant_vector, move_to_host
from proxkit.core.labels import get_column_labels, require_numeric_dtype, require_same_row_order
from proxkit.core.types import Array, Floats
from proxkit.design.centering import NON_FINITE_MESSAGE
from proxkit.design.device_features import is_device_matrix, wrap_device_matrix
from proxkit.design.partitioned import PartitionedDesign
from proxkit.tabular.encoder import Encoder
from proxkit.tabular.frames import get_frame_library
from proxkit.tabular.variable import Variable

_SPARSE_FORMATS = ("csc", "csr", "coo")


class Dataset(NamedTuple):
    """Validated training data.

    For partitioned data, ``y`` and ``weights`` are aggregates: the mean target and the total weight, or one entry per
    class. For a matrix on a device, ``X`` is a `DeviceFeatures`, and all other arrays are NumPy's.
    """

    X: Array | PartitionedDesign  # In memory, a real dense or sparse matrix. `Design` checks that it is finite.
    y: Array  # A vector, one column per target, or the index of each row's class.
    weights: Floats  # At most 1, so that their sums cannot overflow.
    sample_count: float  # See `count_samples`.
    is_copy: bool  # Whether X was converted from the caller's object.
    weight_sum: float  # The sum of the weights before they were rescaled.
    classes: Any = None
    class_weights: Floats | None = None  # Already multiplied into `weights`.
    offset: Floats | None = None
    column_labels: list[Any] | None = None  # Set if X is a frame.
    target_labels: list[Any] | None = None  # Set if y is a frame.
    absorbed_offset: Floats | None = None  # An offset that has been subtracted from y; `offset` is then None.
    has_trials: bool = False  # Whether y holds proportions of successes, and the weights include the trials.
    encoder: Encoder | None = None  # Set if X encodes `variables`, from a frame with a factor or a missing value.
    variables: Sequence[Variable] = ()
    column_means: Floats | None = None  # Set for any other frame in memory, to impute in `predict`.


def read_matrix(X: Any, check_finite: bool = False) -> Any:
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiub" and not check_finite:
        return X  # scikit-learn's checks would take longer than a small fit.
    if is_device_matrix(X):
        features = wrap_device_matrix(X)
        if check_finite and not validation.is_finite(features.values):
            raise ValueError(NON_FINITE_MESSAGE)
        return features
    if np.ma.is_masked(X):
        raise ValueError("X has masked entries; fill or remove them")
    require_numeric_dtype("X", X)
    try:
        array = check_array(X, accept_sparse=_SPARSE_FORMATS, ensure_all_finite=check_finite, input_name="X")
        return array if array.dtype.kind in "fiub" else validation.validate_array("X", array, real=True)
    except ValueError as error:
        raise ValueError(f"X is not a matrix of numbers: {error}") from error


def require_host_matrix(X: Any, model_name: str) -> Any:
    """Return ``X`` as it is, or as a NumPy or SciPy matrix if it is a tensor in host memory."""
    if not is_device_matrix(X):
        return X
    if (matrix := wrap_device_matrix(X).get_host_matrix()) is None:
        raise ValueError(
            f"X is on a device, but {model_name} is fitted on the host only: pass X.get() for CuPy, or X.cpu() for "
            "PyTorch"
        )
    return matrix


def read_data(X: Any, y: Any, sample_weight: Any, is_single_target: bool = False) -> Dataset:
    """Validate in-memory data with numeric targets. If ``is_single_target``, ``y`` must have one column."""
    require_same_row_order(X=X, y=y, sample_weight=sample_weight)
    matrix, targets = read_matrix(X), read_targets(y)
    if is_single_target and targets.ndim == 2:
        targets = column_or_1d(targets, warn=True)
    data = _create_dataset(X, matrix, targets, read_weights(sample_weight, matrix, targets))
    return data._replace(target_labels=get_column_labels(y)) if targets.ndim == 2 else data


def read_targets(y: Any) -> Floats:
    require_numeric_dtype("y", y)
    return np.asarray(validation.validate_array("y", _require_dense_target(y), real=True), dtype=np.float64)


def read_labels(X: Any, y: Any, sample_weight: Any, class_weight: Any, classes: Any = None) -> Dataset:
    """Validate in-memory data with class labels. ``classes`` defaults to the labels that have non-zero weight."""
    require_same_row_order(X=X, y=y, sample_weight=sample_weight)
    matrix, (labels, codes) = read_matrix(X), encode_labels(y)
    weights = read_weights(sample_weight, matrix, codes)
    totals: Array = np.bincount(codes, None if weights is None else weights / weights.max())
    factors = read_class_weight(class_weight, labels, totals, labels if classes is None else classes)
    if class_weight is not None:
        weights = factors[codes] if weights is None else weights * factors[codes]
    is_present = totals * factors > 0
    if classes is None:
        require_two_classes(classes := labels[is_present])
    elif len(unknown := np.setdiff1d(labels[is_present], classes)):
        raise ValueError(f"y has the labels {unknown.tolist()}, which are not among the classes {classes.tolist()}")
    class_indices = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    class_weights = np.ones(len(classes))
    class_weights[class_indices[is_present]] = factors[is_present]
    data = _create_dataset(X, matrix, class_indices[codes], weights)
    return data._replace(classes=classes, class_weights=None if class_weight is None else class_weights)


def require_two_classes(present: Array) -> None:
    if len(present) < 2:
        raise ValueError(f"y must have at least two classes with weight, but has {len(present)} class: {present}")


def encode_labels(y: Any) -> tuple[Array, Array]:
    """The sorted unique labels, and the index of each row's label."""
    labels = _read_label_column(y)
    try:
        is_binary = labels.dtype.kind in "biu" and labels.size > 0 and int(labels.max()) - int(labels.min()) == 1
        unique = np.array([labels.min(), labels.max()]) if is_binary else np.unique(labels)  # np.unique is slow.
        return unique, unique.searchsorted(labels) if len(unique) != 2 else (labels == unique[1]).astype(np.intp)
    except TypeError as error:
        raise ValueError(f"y has labels that cannot be compared, perhaps missing ones: {error}") from error


def _read_label_column(y: Any) -> Array:
    if np.ma.is_masked(y):
        raise ValueError("y has masked entries; fill or remove them")
    labels = np.asarray(_require_dense_target(y))
    if labels.ndim not in (1, 2):
        raise ValueError(f"y must have one label per sample, got shape {labels.shape}")
    labels = labels if labels.ndim == 1 else column_or_1d(labels, warn=True)
    if labels.dtype.kind == "O" and has_missing_label(labels):
        raise ValueError("y has missing labels; fill or remove them")
    if labels.dtype.kind in "fc" and (validation.validate_array("y", labels, real=True) % 1 != 0).any():
        raise ValueError("Unknown label type: continuous. y must hold classes; for numbers, use a regressor")
    return labels


def has_missing_label(labels: Array) -> bool:
    """Whether a vector holds None, NaN, NaT or ``pandas.NA``, whose comparisons are not Boolean."""
    return any(x is None or not isinstance(x == x, bool | np.bool_) or x != x for x in set(labels.tolist()))


def read_class_weight(class_weight: Any, labels: Array, totals: Floats, classes: Array) -> Floats:
    """The weight factor of each of ``labels``, whose total sample weights are ``totals``."""
    if class_weight is None:
        return np.ones(len(labels))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return divide_or_zero(totals.sum() / np.count_nonzero(totals), totals * 1.0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, got {class_weight!r}")
    class_list = classes.tolist()
    # A fold may lack a class, so an unknown key is an error only if some class has no key.
    unknown = [key for key in class_weight if key not in class_list]
    if unknown and any(label not in class_weight for label in class_list):
        raise ValueError(f"class_weight has the keys {unknown}, which are not among the classes {class_list}")
    factors = (class_weight.get(label, 1.0) for label in labels.tolist())
    return np.array([validation.validate_number("class_weight", factor) for factor in factors])


def _require_dense_target(y: Any) -> Any:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    if sp.issparse(y) or is_device_sparse(y):
        raise ValueError("y must be dense, got a sparse matrix")
    return move_to_host(y)


def read_weights(sample_weight: Any, matrix: Any, y: Array, allow_all_zero: bool = False) -> Floats | None:
    n = matrix.shape[0]
    if y.ndim not in (1, 2) or len(y) != n or not y.size:
        raise ValueError(f"y must have one row for each of the {n} samples of X, got shape {y.shape}")
    if sample_weight is None:
        return None
    require_numeric_dtype("sample_weight", sample_weight)
    weights = validation.validate_nonnegative("sample_weight", move_to_host(sample_weight))
    weights = validation.broadcast_to_vector("sample_weight", weights, n, "sample")
    if not (weights.any() or allow_all_zero):
        raise ValueError("sample_weight must have at least one non-zero weight; all are zero")
    return weights


def _create_dataset(X: Any, matrix: Any, y: Array, weights: Floats | None) -> Dataset:
    is_copy, labels = not isinstance(X, np.ndarray), get_column_labels(X)
    if weights is None:
        return Dataset(matrix, y, make_constant_vector(len(y), 1.0), len(y), is_copy, len(y), column_labels=labels)
    scaled = weights / (max_weight := float(weights.max() or 1.0))
    weight_sum = float(scaled.sum()) * max_weight
    return Dataset(matrix, y, scaled, count_samples(weights), is_copy, weight_sum, column_labels=labels)


def count_samples(weights: Floats) -> float:
    """The sum of ``weights`` if they are integers, which act as repeat counts; else the number of non-zero weights."""
    are_counts = (weights == np.round(weights)).all() and weights.max() < 2**53
    return float(weights.sum() if are_counts else np.count_nonzero(weights))


def read_offset(offset: Any, row_count: int) -> Floats:
    require_numeric_dtype("offset", offset)
    offset = validation.validate_array("offset", move_to_host(offset), real=True)
    return validation.broadcast_to_vector("offset", offset, row_count, "sample")


def convert_trials(successes: Floats, trials: Any, weights: Floats | None) -> tuple[Floats, Floats]:
    """Binomial counts as the proportion of successes, and the product of the trials and ``weights``."""
    require_numeric_dtype("trials", trials)
    trials = validation.validate_nonnegative("trials", move_to_host(trials))
    trials = validation.broadcast_to_vector("trials", trials, len(successes), "sample")
    if successes.size != len(trials):
        raise ValueError(f"y must have one number of successes per row if trials is given, got shape {successes.shape}")
    counts = np.array([successes.ravel(), trials])
    successes, trials = rounded = counts.round()
    if not np.allclose(counts, rounded, rtol=1e-6, atol=0):
        raise ValueError("y and trials must be whole numbers; if y holds proportions, multiply it by trials")
    if (is_invalid := (successes < 0) | (successes > trials)).any():
        row = is_invalid.argmax()
        raise ValueError(f"y must be between 0 and trials, got {successes[row]:g} of {trials[row]:g} in row {row}")
    return divide_or_zero(successes, trials), trials if weights is None else trials * weights


def read_binomial_data(X: Any, y: Any, sample_weight: Any, trials: Any) -> Dataset:
    """Validate in-memory data whose ``y`` holds the number of successes among each row's ``trials``."""
    require_same_row_order(X=X, y=y, sample_weight=sample_weight, trials=trials)
    matrix, successes = read_matrix(X), read_targets(y)
    proportions, weights = convert_trials(successes, trials, read_weights(sample_weight, matrix, successes))
    if not weights.any():
        raise ValueError("trials must be positive in at least one row of non-zero sample_weight")
    return _create_dataset(X, matrix, proportions, weights)


def is_dask(X: Any) -> bool:
    return type(X) is not np.ndarray and hasattr(type(X), "__dask_graph__") and hasattr(X, "to_delayed")


def is_partitioned(data: Dataset) -> bool:
    return isinstance(data.X, PartitionedDesign)


def get_feature_labels(data: Dataset) -> Sequence[Any]:
    """The keys of a per-feature option: the column labels of a frame, else the column indices."""
    return range(data.X.shape[1]) if data.column_labels is None else data.column_labels


def record_features(estimator: Any, X: Any, data: Dataset) -> None:
    """Set ``n_features_in_`` and ``feature_names_in_``. Call it after solving, so a failed refit changes nothing."""
    if "n_rounds_" in vars(estimator):
        del estimator.n_rounds_, estimator.bytes_sent_
    if is_partitioned(data):
        estimator.n_rounds_, estimator.bytes_sent_ = data.X.executor.round_count, data.X.executor.bytes_sent
    if is_partitioned(data) and data.X.feature_names is not None:
        estimator.feature_names_in_ = data.X.feature_names
    elif isinstance(X, np.ndarray) or is_partitioned(data) or is_device_matrix(X):
        vars(estimator).pop("feature_names_in_", None)
    else:
        validate_data(estimator, X, skip_check_array=True)
    estimator.n_features_in_, estimator._column_labels = len(get_feature_labels(data)), data.column_labels
    estimator._encoder, estimator._column_means = data.encoder, data.column_means
    estimator._frame_library = get_frame_library(X)


def get_feature_names(X: Any) -> Any:
    """The column names of a frame if they are all strings, as in scikit-learn; else None."""
    names = get_column_labels(X)
    return np.array(names, dtype=object) if names and all(isinstance(name, str) for name in names) else None
