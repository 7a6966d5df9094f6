"""Base classes of the linear models: prediction, scoring, and fitting at one alpha."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from proxkit.backends import get_backend
from proxkit.core import validation
from proxkit.core.arrays import get_namespace, move_to_device, move_to_host
from proxkit.core.device_memory import MemoryErrorTranslator
from proxkit.core.labels import check_column_labels, get_column_labels, require_numeric_dtype, require_same_row_order
from proxkit.core.types import Floats
from proxkit.design.block_executor import BlockExecutor
from proxkit.design.device_features import DeviceFeatures
from proxkit.estimators.blockwise import LinearPredictions, predict_blockwise, score_blockwise
from proxkit.estimators.coefficients import build_coefficient_table
from proxkit.estimators.frames import multiply_frame, read_training_data, reject_lazy_frame
from proxkit.estimators.summary import Summary, summarize_model
from proxkit.glm.data import (
    Dataset,
    is_dask,
    read_binomial_data,
    read_data,
    read_labels,
    read_matrix,
    read_offset,
    read_targets,
    record_features,
)
from proxkit.glm.factor_groups import FactorGroupProblem
from proxkit.glm.path_solution import PathSolution, report_convergence_failures
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.reductions import absorb_offset
from proxkit.glm.scales import PenaltyScales
from proxkit.glm.selection import create_problem
from proxkit.glm.settings import Settings
from proxkit.losses.base import PiecewiseLinearFamily


class LinearModel(MemoryErrorTranslator, BaseEstimator):
    """A model whose predictions are a function of ``X @ coef_.T + intercept_``."""

    coef_: Floats
    intercept_: Any

    def _uses_reference_levels(self) -> bool:
        """Whether a constant shift of the linear predictor is free, so that each factor needs one column less."""
        return bool(self.get_params(deep=False).get("fit_intercept", True))

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's ``locals()`` as attributes, unchanged, as scikit-learn requires."""
        self.__dict__.update(arguments)
        self.__dict__.pop("self", None)

    def _predict_linear(self, X: Any) -> Floats:
        """``X @ coef_.T + intercept_``. The columns of a frame must be those of ``fit``, in order."""
        check_is_fitted(self, "coef_")
        if isinstance(X, LinearPredictions):
            return X.values
        reject_lazy_frame(X)
        if hasattr(X, "columns"):  # Check the names first, since a missing column may be the cause of a NaN.
            validate_data(self, X, skip_check_array=True, reset=False)
            check_column_labels(X, getattr(self, "_column_labels", None))
        if (product := multiply_frame(self, X)) is not None:
            return product + self.intercept_
        matrix = read_matrix(X, check_finite=True)
        if not hasattr(X, "columns"):
            placeholder = np.broadcast_to(0.0, matrix.shape) if isinstance(matrix, DeviceFeatures) else matrix
            validate_data(self, placeholder, skip_check_array=True, reset=False)
        if isinstance(matrix, DeviceFeatures):
            product = matrix.multiply(matrix.upload(np.atleast_2d(np.asarray(self.coef_, np.float64)))).T
            product = product + matrix.upload(np.atleast_1d(np.asarray(self.intercept_, np.float64)))
            return product[:, 0] if self.coef_.ndim == 1 else product
        return matrix @ self.coef_.T + self.intercept_

    def _predict_with_offset(self, X: Any, offset: Any) -> Floats:
        """`_predict_linear`, plus ``offset`` in each output."""
        if offset is None:
            return self._predict_linear(X)
        require_same_row_order(X=X, offset=offset)
        linear = self._predict_linear(X)
        _check_offset_classes(getattr(self, "classes_", None))
        offset = move_to_device(read_offset(offset, linear.shape[0]), linear)
        return linear + (offset if linear.ndim == 1 else offset[:, None])

    def _validate_score_input(self, X: Any, y: Any, sample_weight: Any, offset: Any = None) -> None:
        """Raise if the labels or dtypes of the arguments of ``score`` contradict each other or the training data."""
        require_same_row_order(X=X, y=y, sample_weight=sample_weight, offset=offset)
        require_numeric_dtype("sample_weight", sample_weight)
        if not hasattr(self, "classes_"):
            require_numeric_dtype("y", y)
        labels, expected = get_column_labels(y), getattr(self, "_target_labels", None)
        if labels and expected and labels != expected and set(labels) == set(expected):
            raise ValueError(f"y has the columns {labels}, but fit had them in the order {expected}")
        if offset is None and getattr(self, "_has_offset", False):
            raise ValueError(
                "score needs the offset of these rows, since fit had one: pass offset=0 to score without it. "
                "In scikit-learn's model selection, enable metadata routing and request offset for fit and score"
            )

    @property
    def selected_(self) -> Any:
        """The features with a non-zero coefficient: names for a frame, else indices."""
        check_is_fitted(self, "coef_")
        indices = np.flatnonzero(np.atleast_2d(self.coef_).any(axis=0))
        if (encoder := getattr(self, "_encoder", None)) is not None:
            indices = np.unique(encoder.column_indices[indices])
        return self.feature_names_in_[indices] if hasattr(self, "feature_names_in_") else indices

    @property
    def sparse_coef_(self) -> Any:
        """``coef_`` with one row per target, as the sparse type that scikit-learn's ``sparse_interface`` selects."""
        check_is_fitted(self, "coef_")
        sparse_type = sp.csr_array if get_config()["sparse_interface"] == "sparray" else sp.csr_matrix
        return sparse_type(np.atleast_2d(self.coef_))

    def coefficients(self, *, selected_only: bool = False, include_intercept: bool = False) -> Any:
        """Return the coefficients as a frame, with a row per numeric column and per level of a factor.

        Parameters
        ----------
        selected_only : bool, default=False
            Whether to list only the columns in ``selected_``.
        include_intercept : bool, default=False
            Whether to start with a row for the intercept, whose ``feature`` is "(intercept)".

        Returns
        -------
        table : frame
            In the library of the frame given to ``fit``; after any other input, pandas if it is installed. It has
            the columns ``feature``, ``level``, ``is_reference``, ``coefficient``, then ``exp(coefficient)`` under its
            name for the loss, such as ``odds_ratio``, and ``standardized_coefficient``. With several outputs, a
            first column ``output`` names them.
        """
        check_is_fitted(self, "coef_")
        return build_coefficient_table(self, selected_only, include_intercept)

    def summary(self, max_features: int = 30) -> Summary:
        """Summarize the fit as text, with a table of the selected features.

        Parameters
        ----------
        max_features : int, default=30
            The maximum number of features in the table.

        Returns
        -------
        summary : str
            The text, which a console or notebook displays without ``print``.
        """
        check_is_fitted(self, "coef_")
        return summarize_model(self, validation.validate_integer("max_features", max_features))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _check_offset_classes(classes: Any) -> None:
    if classes is not None and len(classes) > 2:
        raise ValueError(f"offset needs two classes, since it shifts the score of the second; y has {len(classes)}")


def subtract_offset(y: Any, offset: Any) -> Any:
    """The targets of a regression that the features have to explain."""
    return y if offset is None else ((y := read_targets(y)).T - read_offset(offset, len(y))).T


class LinearRegressor(RegressorMixin, LinearModel):
    @predict_blockwise
    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Predict ``X @ coef_.T + intercept_``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions; a lazy Dask array if ``X`` is a Dask collection.
        """
        return self._predict_with_offset(X, offset)

    @score_blockwise
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the coefficient of determination of the predictions.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets or class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        score : float
            R^2 of ``y - offset``, averaged over the targets. The best value is 1.
        """
        self._validate_score_input(X, y, sample_weight, offset)
        return float(super().score(X, subtract_offset(y, offset), sample_weight))


class LinearClassifier(ClassifierMixin, LinearModel):
    classes_: Any

    @predict_blockwise
    def decision_function(self, X: Any, offset: Any = None) -> Floats:
        """Return the class scores ``X @ coef_.T + intercept_``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            One column per class; with two classes, only the score of ``classes_[1]``.
        """
        scores = self._predict_with_offset(X, offset)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @predict_blockwise
    def predict(self, X: Any, offset: Any = None) -> Any:
        """Predict the class with the highest score.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            Labels from ``classes_``; a lazy Dask array if ``X`` is a Dask collection.
        """
        scores = LinearClassifier.decision_function(self, X, offset)
        xp = get_namespace(scores)
        indices = xp.astype(scores > 0, xp.int64) if scores.ndim == 1 else xp.argmax(scores, axis=1)
        if get_backend(scores).is_host or (self.classes_.dtype.kind not in "bif" and self.classes_.dtype != np.uint8):
            return self.classes_[move_to_host(indices)]  # Not every device has arrays of any other dtype.
        return xp.take(move_to_device(self.classes_, scores), indices)

    @score_blockwise
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy of the predictions.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        y : array-like of shape (n_samples,)
            The true class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        score : float
            The weighted fraction of correctly classified samples.
        """
        from sklearn.metrics import accuracy_score

        self._validate_score_input(X, y, sample_weight, offset)
        return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))


def compute_probabilities(scores: Floats, log: bool = False) -> Floats:
    """One column per class, from a classifier's ``decision_function``."""
    if not get_backend(scores).is_host:
        xp = get_namespace(scores)
        if scores.ndim == 1:
            scores = xp.stack([-scores, scores], axis=1)
            logarithms = -xp.logaddexp(-scores, xp.zeros_like(scores))
        else:
            scores = scores - xp.max(scores, axis=1, keepdims=True)
            logarithms = scores - xp.log(xp.sum(xp.exp(scores), axis=1, keepdims=True))
        return logarithms if log else xp.exp(logarithms)
    if scores.ndim == 1:
        return (log_expit if log else expit)(np.column_stack([-scores, scores]))
    return (log_softmax if log else softmax)(scores, axis=1)


class PathEstimator(LinearModel, ABC):
    """An estimator with an ``alpha``, which `fit_path` and `PathCV` can vary."""

    _has_default_alpha = True  # Whether alpha=None is allowed.
    _is_multi_target = False  # Whether y may have several columns.
    _accepts_trials = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The training data. It is never modified. A frame may have text, categories and missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets or class labels. Only least-squares models accept several targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, self._prepare_data(X, y, sample_weight, offset))

    def _fit(self, X: Any, data: Dataset, problem: GLMProblem | None = None) -> Self:
        alpha = self._read_alpha(data)
        is_warm_start = validation.validate_bool("warm_start", self.warm_start) and hasattr(self, "coef_")
        problem = problem or self._create_problem(data)
        alpha = PenaltyScales(problem).select_default_alpha() if alpha is None else alpha
        start = np.atleast_2d(validation.validate_array("coef_", self.coef_)) if is_warm_start else None
        if start is not None and start.shape != (problem.output_count, data.X.shape[1]):
            start = None
        solution = problem.solve_path(np.array([alpha]), start)
        record_features(self, X, data)
        self._store_solution(solution, 0, alpha, problem)
        report_convergence_failures(solution.failures, problem.settings.tol)
        return self

    def _prepare_forwarded_data(self, X: Any, y: Any, sample_weight: Any, offset: Any, **fit_params: Any) -> Dataset:
        """`_prepare_data` for a caller other than ``fit``. An override of it declares further per-row arguments."""
        fit_params = {name: value for name, value in fit_params.items() if value is not None}
        if fit_params and (unknown := fit_params.keys() - inspect.signature(self._prepare_data).parameters.keys()):
            raise TypeError(f"{type(self).__name__}.fit has no parameter {min(unknown)!r}")
        require_same_row_order(X=X, y=y, **fit_params)
        return self._prepare_data(X, y, sample_weight, offset, **fit_params)

    def _prepare_data(self, X: Any, y: Any, sample_weight: Any, offset: Any = None, trials: Any = None) -> Dataset:
        """Validate the arguments of ``fit``. ``X`` is in memory, a Dask collection, or the executor of `fit_sites`."""
        if trials is not None and not self._accepts_trials:
            raise TypeError(f"{type(self).__name__}.fit has no parameter 'trials'")
        data = self._read_data(X, y, sample_weight, offset, trials)
        data = data if trials is None else data._replace(has_trials=True)
        return absorb_offset(data) if data.offset is not None and self._is_translation_invariant() else data

    def _read_data(self, X: Any, y: Any, sample_weight: Any, offset: Any, trials: Any) -> Dataset:
        class_weight, has_classes = getattr(self, "class_weight", None), self._has_classes() and trials is None
        if class_weight is not None and trials is not None:
            raise ValueError("class_weight must be None if trials is given; use sample_weight to weight whole rows")
        if class_weight is not None and not has_classes:
            raise ValueError(f"class_weight needs a loss for classes, got {self.loss!r}")
        if is_dask(X):
            from proxkit.glm.partitioned.dask_input import partition_input

            row_arguments = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
            X = partition_input(X, row_arguments, has_classes)
        if isinstance(X, BlockExecutor):
            from proxkit.glm.partitioned.blocks import summarize_blocks

            return summarize_blocks(X, not self._is_multi_target, class_weight)
        require_same_row_order(X=X, y=y, sample_weight=sample_weight, offset=offset, trials=trials)
        if has_classes:
            read = functools.partial(read_labels, y=y, sample_weight=sample_weight, class_weight=class_weight)
        elif trials is not None:
            read = functools.partial(read_binomial_data, y=y, sample_weight=sample_weight, trials=trials)
        else:
            is_single = not self._is_multi_target
            read = functools.partial(read_data, y=y, sample_weight=sample_weight, is_single_target=is_single)
        data = read_training_data(self, X, read)
        return data if offset is None else data._replace(offset=read_offset(offset, len(data.y)))

    def _has_groups(self) -> bool:
        return getattr(self, "groups", None) is not None

    def _has_factor_groups(self, data: Dataset) -> bool:
        """Whether the fit must not depend on the reference levels."""
        return data.encoder is not None and bool(data.encoder.factor_indices) and self._has_groups()

    def _has_classes(self) -> bool:
        return isinstance(self, LinearClassifier)

    def _is_translation_invariant(self) -> bool:
        """Whether the loss depends only on the residuals, so that an offset can be subtracted from ``y``."""
        return isinstance(self, LinearRegressor)

    def _read_alpha(self, data: Dataset) -> float | None:
        is_default = self.alpha is None and self._has_default_alpha
        return None if is_default else validation.validate_number("alpha", self.alpha)

    def _get_alpha_parameters(self, alpha: float, data: Dataset) -> dict[str, Any]:
        """The constructor parameters that correspond to ``alpha``."""
        return {"alpha": alpha}

    @abstractmethod
    def _read_settings(self, data: Dataset) -> Settings:
        """Validate the parameters other than ``alpha``."""

    def _create_problem(self, data: Dataset) -> GLMProblem:
        settings = self._read_settings(data)
        if data.offset is not None:
            _check_offset_classes(data.classes)
            if isinstance(settings.family, PiecewiseLinearFamily):
                raise ValueError("offset must be None under the hinge loss; LogisticLasso accepts one")
        if self._has_factor_groups(data):
            return FactorGroupProblem(data, settings)
        return create_problem(data, settings)

    def _get_output_names(self, problem: GLMProblem) -> list[str]:
        """A name for each row of ``coef_``."""
        data = problem.data
        labels = data.target_labels if data.classes is None else data.classes[-problem.output_count :]
        names = [f"target {i}" for i in range(problem.output_count)] if labels is None else list(map(str, labels))
        return problem.settings.family.get_output_names() or names

    def _has_one_output(self, problem: GLMProblem) -> bool:
        """Whether ``coef_`` is a vector."""
        return problem.output_count == 1 and problem.data.classes is None

    def _store_solution(self, solution: PathSolution, index: int, alpha: float, problem: GLMProblem) -> None:
        """Set the fitted attributes from the point ``index`` of a path, with scikit-learn's shapes."""
        coef, intercept = solution.get_coef(index), solution.intercepts[index]
        gap, n_iter = solution.gaps[index], solution.iteration_counts[index]
        is_vector, data = self._has_one_output(problem), problem.data
        self.alpha_ = float(alpha)
        self._feature_scales = problem.compute_feature_scales()
        self._has_offset = data.offset is not None or data.absorbed_offset is not None
        self._target_labels = data.target_labels
        self._output_names, self._ratio_name = self._get_output_names(problem), problem.settings.family.ratio_name
        self.coef_ = coef[0] if is_vector else coef
        is_scalar = (is_vector and data.y.ndim == 1) or (not problem.settings.fit_intercept and data.classes is None)
        self.intercept_ = intercept[0] if is_scalar else intercept
        self.dual_gap_ = None if math.isnan(sum(gap.tolist())) else gap[0] if len(gap) == 1 else gap
        if hasattr(self, "gamma"):
            residuals = solution.stationarity[index].tolist()
            self.stationarity_ = None if math.isnan(sum(residuals)) else max(residuals)
        self.n_iter_ = int(n_iter[0]) if len(n_iter) == 1 else n_iter.tolist()
        if data.classes is not None:
            self.classes_ = data.classes
        elif hasattr(self, "classes_"):
            del self.classes_


def require_path_estimator(estimator: Any) -> PathEstimator:
    if not isinstance(estimator, PathEstimator):
        raise ValueError(f"estimator must be a proxkit model with an alpha, such as Lasso(), got {estimator!r}")
    return estimator
