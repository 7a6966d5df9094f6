"""Regularization paths."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.device_memory import translate_memory_errors
from proxkit.core.labels import require_same_row_order
from proxkit.core.threads import reserve_threads
from proxkit.core.types import Floats
from proxkit.design.narrow_gram import MAX_NARROW_COLUMNS
from proxkit.estimators.base import require_path_estimator
from proxkit.estimators.blockwise import LinearPredictions
from proxkit.estimators.coefficients import build_path_table
from proxkit.estimators.frames import compute_column_means
from proxkit.glm.data import Dataset, get_feature_names, is_dask, is_partitioned, record_features
from proxkit.glm.path_solution import report_convergence_failures
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.scales import PenaltyScales, make_alpha_grid
from proxkit.glm.settings import Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHECKSUM_RTOL, _CACHED_FACTOR_COUNT = 1e-11, 1 << 16
_MIN_THREADED_ENTRIES = 1 << 19


class _TrainingSource(NamedTuple):
    """What a fit at another alpha needs. Unlike a problem, it holds no factorization and no further copy of X."""

    problem_class: type[GLMProblem]
    data: Dataset
    settings: Settings
    checksums: Floats  # The matrix may be the caller's buffer.

    def create_problem(self, feature_scales: Floats) -> GLMProblem:
        """Raise if a column has changed by more than the rounding error, which depends on the number of threads."""
        tolerances = _CHECKSUM_RTOL * (feature_scales + np.abs(self.checksums))
        with np.errstate(all="ignore"):
            changes = np.abs(_compute_checksums(self.data) - self.checksums)
        if not (changes <= tolerances).all():
            raise ValueError("X was modified after fit_path, so the path cannot be refitted: call fit_path again")
        return self.problem_class(self.data, self.settings)


def _compute_checksums(data: Dataset) -> Floats:
    """The column means under seeded random weights. Unlike plain moments, they detect permutations and sign flips."""
    row_count = len(data.weights)
    factors = _draw_cached_factors()[:row_count] if row_count <= _CACHED_FACTOR_COUNT else _draw_factors(row_count)
    weights = data.weights * factors
    if type(data.X) is np.ndarray and data.X.dtype.char == "d" and data.X.flags.forc:  # In half the time.
        return weights.dot(data.X) / np.add.reduce(weights)
    return compute_column_means(data.X, weights)


def _is_narrow_least_squares(problem: GLMProblem) -> bool:
    """Whether the path costs little more than one Gram kernel, which is large enough to run on threads."""
    X = problem.data.X
    is_narrow = isinstance(X, np.ndarray) and X.size > _MIN_THREADED_ENTRIES and X.shape[1] <= MAX_NARROW_COLUMNS
    return is_narrow and problem.settings.family.is_squared_error and problem.output_count == 1


def _draw_factors(count: int) -> Floats:
    return np.random.default_rng(0).random(count)


@functools.cache
def _draw_cached_factors() -> Floats:
    """Seeding a generator takes a tenth as long as a small path."""
    return _draw_factors(_CACHED_FACTOR_COUNT)


@dataclass(frozen=True, eq=False)
class Path:
    """A regularization path: one fit per alpha, as returned by `fit_path`.

    It refers to in-memory training data, so that results at an alpha outside ``alphas`` are solved to ``tol`` rather
    than interpolated. A pickle or a copy of the path omits the data.

    Attributes
    ----------
    alphas : ndarray of shape (n_alphas,)
        The alphas, in decreasing order.
    coefs : scipy.sparse.csr_array of shape (n_alphas, n_outputs * n_features)
        ``coef_.ravel()`` at each alpha.
    intercepts : ndarray of shape (n_alphas,) or (n_alphas, n_outputs)
        The intercepts, with a column per target, class or quantile if there are several.
    gaps : ndarray of shape (n_alphas,)
        The duality gaps, summed over the outputs that are fitted independently; NaN where there is none.
    feature_names : ndarray of shape (n_features,) or None
        The column names of a frame, if they are all strings. The indicator of a factor's level is "column=level".
    output_names : sequence of str
        The class, quantile or target of each row of ``coef_``.
    stationarity : ndarray of shape (n_alphas,) or None
        For MCP and SCAD, which have no gap, the ``stationarity_`` of each fit. None for a convex penalty.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Lasso, fit_path
    >>> X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
    >>> y = X @ [3.0, -1.0] + 5.0
    >>> path = fit_path(Lasso(), X, y, alphas=[2.0, 0.5])
    >>> path.coefs.toarray().round(3)
    array([[ 1. ,  0. ],
           [ 2.5, -0.5]])
    >>> path.intercepts.round(3)
    array([5., 5.])
    """

    alphas: Floats
    coefs: Any
    intercepts: Floats
    gaps: Floats
    feature_names: Any = None
    output_names: Sequence[str] = ("target 0",)
    stationarity: Floats | None = None
    _model: Any = field(default=None, repr=False)  # Fitted at the last alpha.
    _source: _TrainingSource | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None}

    def refit(self, alpha: float) -> Any:
        """Fit the estimator at any alpha, warm-started from the path.

        Parameters
        ----------
        alpha : float
            Non-negative multiplier of the penalty.

        Returns
        -------
        estimator : estimator
            A fitted model, certified to its ``tol``.
        """
        alpha = validation.validate_number("alpha", alpha)
        if self._source is None:
            raise ValueError(
                f"a fit at alpha={alpha:g} needs the training data, which a path does not keep after pickling or for "
                "partitioned data: use one of its alphas, or pass this alpha to fit_path"
            )
        problem, model = self._source.create_problem(self._model._feature_scales), copy.copy(self._model)
        index = max(int(np.count_nonzero(self.alphas >= alpha)) - 1, 0)
        start = self.coefs[[index]].toarray().reshape(problem.output_count, -1)
        solution = problem.solve_path(np.array([alpha]), start)
        model.set_params(**model._get_alpha_parameters(alpha, problem.data))
        model._store_solution(solution, 0, alpha, problem)
        report_convergence_failures(solution.failures, problem.settings.tol)
        return model

    def _get_model(self, alpha: float) -> Any:
        """A model whose ``coef_`` and ``intercept_`` are those at ``alpha``."""
        if not len(indices := np.flatnonzero(self.alphas == validation.validate_number("alpha", alpha))):
            return self.refit(alpha)
        model, intercepts = copy.copy(self._model), self.intercepts[indices[0]]
        model.coef_ = self.coefs[indices[:1]].toarray().reshape(model.coef_.shape)
        model.intercept_ = intercepts if np.ndim(model.intercept_) else np.ravel(intercepts)[0]
        return model

    def predict(self, X: Any, alpha: Any = None, **predict_params: Any) -> Any:
        """Predict as the estimator does, at one alpha or at all ``alphas``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of `fit_path`, in the same order.
        alpha : float or array-like of shape (n_alphas,), default=None
            Any non-negative alphas. None is all ``alphas``.
        **predict_params : dict
            Other arguments of the estimator's ``predict``, such as ``offset``.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions. Unless ``alpha`` is a number, they have a further, last axis of length ``n_alphas``.
        """
        return self._call_method("predict", X, alpha, predict_params)

    def predict_proba(self, X: Any, alpha: Any = None, **predict_params: Any) -> Any:
        """Predict the class probabilities of a logistic model, at one alpha or at all ``alphas``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of `fit_path`, in the same order.
        alpha : float or array-like of shape (n_alphas,), default=None
            Any non-negative alphas. None is all ``alphas``.
        **predict_params : dict
            Other arguments of the estimator's ``predict_proba``, such as ``offset``.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The probabilities. Unless ``alpha`` is a number, they have a further, last axis of length ``n_alphas``.
        """
        return self._call_method("predict_proba", X, alpha, predict_params)

    def _call_method(self, name: str, X: Any, alpha: Any, options: dict[str, Any]) -> Any:
        if alpha is not None and np.ndim(alpha) != 1:
            return getattr(self._get_model(alpha), name)(X, **options)
        if is_dask(X):
            raise ValueError("alpha must be a number if X is a Dask collection")
        if alpha is not None:
            return np.stack([move_to_host(self._call_method(name, X, value, options)) for value in alpha], axis=-1)
        require_same_row_order(X=X, **options)
        method, stacked = getattr(self._model, name), copy.copy(self._model)  # One product serves all alphas.
        stacked.coef_ = self._get_dense_coefs().reshape(self.intercepts.size, -1)
        stacked.intercept_ = self.intercepts.ravel()
        linear = move_to_host(stacked._predict_linear(X)).reshape(-1, len(self.alphas), *self._model.coef_.shape[:-1])
        return np.stack([method(LinearPredictions(linear[:, i]), **options) for i in range(len(self.alphas))], axis=-1)

    def _get_dense_coefs(self) -> Floats:
        return self.coefs.toarray().reshape(len(self.alphas), len(self.output_names), -1)

    def coefficients(self, alpha: float, *, selected_only: bool = False, include_intercept: bool = False) -> Any:
        """Return the estimator's table of coefficients at one alpha.

        Parameters
        ----------
        alpha : float
            Any non-negative alpha.
        selected_only : bool, default=False
            Whether to list only the columns that have a non-zero coefficient.
        include_intercept : bool, default=False
            Whether to start with a row for the intercept, whose ``feature`` is "(intercept)".

        Returns
        -------
        table : frame
            A row per numeric column and per level of a factor.
        """
        return self._get_model(alpha).coefficients(selected_only=selected_only, include_intercept=include_intercept)

    def to_frame(self, *, selected_only: bool = False, include_intercept: bool = False) -> Any:
        """Return the tables of `coefficients` at all ``alphas`` as one long frame.

        Parameters
        ----------
        selected_only : bool, default=False
            Whether to list, at each alpha, only the columns that have a non-zero coefficient.
        include_intercept : bool, default=False
            Whether to start each alpha with a row for the intercept, whose ``feature`` is "(intercept)".

        Returns
        -------
        table : frame
            A column ``alpha``, followed by the columns of `coefficients`.
        """
        coefs = self._get_dense_coefs()
        return build_path_table(self._model, self.alphas, coefs, self.intercepts, selected_only, include_intercept)

    def plot(self, ax: Axes | None = None, labels: int = 10, *, standardize: bool = True) -> Axes:
        """Plot the coefficients against alpha.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. None creates a figure.
        labels : int, default=10
            The number of coefficients to label: those with the largest magnitude at the smallest alpha.
        standardize : bool, default=True
            Whether to multiply each coefficient by the standard deviation of its column, so that the curves are
            comparable. False shows the original units.

        Returns
        -------
        ax : matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from proxkit.plotting.paths import plot_path

        coefs = self.coefs
        standardize = validation.validate_bool("standardize", standardize) and self._model is not None
        if standardize:
            coefs = coefs.multiply(np.tile(self._model._feature_scales, len(self.output_names))).tocsr()
        ax = plot_path(self.alphas, coefs, self.feature_names, self.output_names, labels, ax)
        ax.set_ylabel("standardized coefficient" if standardize else "coefficient")
        return ax


@translate_memory_errors
def fit_path(
    estimator: Any,
    X: Any,
    y: Any,
    alphas: Any = 100,
    eps: float | None = None,
    sample_weight: Any = None,
    *,
    offset: Any = None,
    **fit_params: Any,
) -> Path:
    """Compute the regularization path of an estimator.

    Each fit is warm-started from the previous one, and certified to the ``tol`` of ``estimator``.

    Parameters
    ----------
    estimator : estimator
        A proxkit model that has a regularization path, such as ``Lasso()``. Its own ``alpha`` is ignored, and it is not
        modified.
    X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
        The training data. It is never modified. A frame may have text, categories and missing values.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The targets or class labels.
    alphas : int or array-like, default=100
        The alphas, or the length of a geometric grid from ``alpha_max``, the smallest alpha at which all penalized
        coefficients are zero, down to ``eps * alpha_max``.
    eps : float, default=None
        The ratio of the smallest alpha of a grid to ``alpha_max``. None is 1e-2 with more features than samples and
        1e-3 otherwise, or less if a ridge term would still dominate there in the units of the data.
    sample_weight : array-like of shape (n_samples,), default=None
        Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
    offset : float or array-like of shape (n_samples,), default=None
        A known term of the linear predictor, such as the log of each row's exposure under a log link.
    **fit_params : dict
        Other arguments of the ``fit`` of ``estimator`` that have one entry per sample.

    Returns
    -------
    path : Path
        The coefficients, intercepts and duality gaps at each alpha.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Lasso, fit_path
    >>> X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
    >>> y = X @ [3.0, -1.0] + 5.0
    >>> path = fit_path(Lasso(), X, y, alphas=3, eps=0.25)
    >>> path.alphas.round(3)
    array([3.  , 1.5 , 0.75])
    >>> path.coefs.count_nonzero(axis=1).tolist()
    [0, 1, 2]
    """
    data = require_path_estimator(estimator)._prepare_forwarded_data(X, y, sample_weight, offset, **fit_params)
    problem = estimator._create_problem(data)
    source = None
    with reserve_threads() if _is_narrow_least_squares(problem) else contextlib.nullcontext():
        grid = make_alpha_grid(PenaltyScales(problem), alphas, eps)
        solution = problem.solve_path(grid)
        if not is_partitioned(data):  # y may be the caller's buffer.
            kept = problem.data._replace(y=problem.data.y.copy())
            source = _TrainingSource(type(problem), kept, problem.settings, _compute_checksums(kept))
    report_convergence_failures(solution.failures, problem.settings.tol)
    intercepts = solution.intercepts[:, 0] if data.y.ndim == 1 == problem.output_count else solution.intercepts
    model = object.__new__(type(estimator))  # `copy.copy` is slow, since it goes through the pickling protocol.
    vars(model).update(vars(estimator))
    record_features(model, X, data)
    model._store_solution(solution, len(grid) - 1, grid[-1], problem)
    names = get_feature_names(X) if data.encoder is None else np.array(data.encoder.get_encoded_names(), object)
    gaps = solution.gaps.sum(axis=1) if len(problem.tasks) > 1 else solution.gaps[:, 0]
    coefs = solution.build_sparse_coefs()
    stationarity = None if problem.settings.concavity.is_convex else solution.stationarity.max(axis=1)
    return Path(grid, coefs, intercepts, gaps, names, model._output_names, stationarity, model, source)
