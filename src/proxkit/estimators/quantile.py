"""Quantile regression."""

from typing import Any

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import get_namespace, move_to_device
from proxkit.core.types import Floats
from proxkit.estimators.base import LinearRegressor, PathEstimator, subtract_offset
from proxkit.estimators.blockwise import predict_blockwise, score_blockwise
from proxkit.glm.data import Dataset
from proxkit.glm.path_solution import PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import MAX_ITER, Settings, read_penalty, read_settings
from proxkit.losses.pinball import PinballFamily


class QuantileRegressor(LinearRegressor, PathEstimator):
    """Linear regression of conditional quantiles, with an L1 penalty.

    Minimizes the mean pinball loss plus the penalty::

        mean(max(quantile * r, (quantile - 1) * r)) + alpha * |w|_1

    where ``r = y - X w - b``.

    Parameters
    ----------
    quantile : float or list of float, default=0.5
        The quantile, strictly between 0 and 1. The quantiles of a list are fitted independently.
    alpha : float, default=0.0
        Non-negative multiplier of the penalty. The default differs from scikit-learn's 1, which sets most coefficients
        to zero.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalized.
    standardize : bool, default=False
        Whether to penalize as if each column had unit standard deviation. ``coef_`` keeps the original units.
    penalty_factor : array-like of shape (n_features,) or mapping, default=None
        Non-negative multiplier of each feature's penalty, used without normalization; 0 leaves the feature unpenalized.
        A mapping or a Series is keyed by column name, and an omitted column has the factor 1; inf excludes a column.
    positive : bool, default=False
        Whether to constrain the coefficients to be non-negative.
    bounds : tuple of (lower, upper), default=None
        Bounds on ``coef_``, which hold exactly. Each is None, a number, an array of shape (n_features,), or a mapping
        or Series keyed by column name.
    relax : bool, default=False
        Whether to refit the selected features without the penalty, which removes their shrinkage (the relaxed lasso).
        ``dual_gap_`` then refers to the refit.
    warm_start : bool, default=False
        Whether to initialize the solver with the ``coef_`` of the previous call to ``fit``.
    tol : float, default=1e-6
        The largest accepted ``dual_gap_``, relative to the objective. A fit that does not reach it emits a
        ``ConvergenceWarning``.
    max_iter : int or None, default=10000
        The maximum number of solver iterations per alpha; None is the default.
    solver : str, default="highs"
        Ignored. Accepted for compatibility with scikit-learn.
    solver_options : dict, default=None
        Ignored. Accepted for compatibility with scikit-learn.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_quantiles, n_features)
        The coefficients ``w``, in the original units of the features.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    intercept_ : float or ndarray of shape (n_quantiles,)
        The intercept ``b``; zero if ``fit_intercept=False``.
    alpha_ : float
        The alpha of the fit.
    dual_gap_ : float or ndarray of shape (n_quantiles,)
        The duality gap: an upper bound on the objective minus its minimum.
    n_iter_ : int or list of int
        The number of iterations; a list if several outputs are fitted independently.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names if ``feature_names_in_`` is defined, else indices.
    n_features_in_ : int
        The number of features seen during ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen during ``fit``. Defined only if ``X`` is a frame whose column names are all strings.
    n_rounds_ : int
        The number of communication rounds. Defined only after a fit on Dask collections or by `fit_sites`.
    bytes_sent_ : int
        The total size of the workers' responses. Defined together with ``n_rounds_``.

    References
    ----------
    Koenker and Bassett (1978), "Regression Quantiles".

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import QuantileRegressor
    >>> X = np.arange(7.0).reshape(-1, 1)
    >>> y = np.array([1.0, 3.0, 5.0, 100.0, 9.0, 11.0, 13.0])
    >>> model = QuantileRegressor(quantile=0.5).fit(X, y)
    >>> model.predict([[3.0], [10.0]]).round(3)
    array([ 7., 21.])
    """

    _has_default_alpha = False
    penalty = "l1"  # `SelectFromModel` then keeps every non-zero coefficient.

    def __init__(
        self,
        quantile: Any = 0.5,
        *,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        warm_start: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        solver: str = "highs",
        solver_options: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def _read_settings(self, data: Dataset) -> Settings:
        quantiles = validation.validate_array("quantile", self.quantile, real=True)
        if quantiles.ndim > 1 or not quantiles.size or not ((quantiles > 0) & (quantiles < 1)).all():
            raise ValueError(f"quantile must be a number strictly between 0 and 1, or a list; got {self.quantile!r}")
        family = PinballFamily(tuple(np.ravel(quantiles).tolist()))
        return read_settings(self, family, read_penalty(self, data, 1.0))

    def _has_one_output(self, problem: GLMProblem) -> bool:
        return np.ndim(self.quantile) == 0

    def _store_solution(self, solution: PathSolution, index: int, alpha: float, problem: GLMProblem) -> None:
        super()._store_solution(solution, index, alpha, problem)
        self._family: Any = problem.settings.family

    @predict_blockwise
    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Predict the conditional quantiles.

        Where the fitted quantiles cross, the predictions of a row are rearranged to increase with the quantile.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,) or (n_samples, n_quantiles)
            The predictions; a lazy Dask array if ``X`` is a Dask collection.
        """
        predictions = self._predict_with_offset(X, offset)
        ranks = np.argsort(self._family.quantiles).argsort()
        if predictions.ndim == 1:
            return predictions
        xp = get_namespace(predictions)
        return xp.take(xp.sort(predictions, axis=1), move_to_device(ranks, predictions), axis=1)

    @score_blockwise
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return D^2, the fraction of the pinball loss that the features explain.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        y : array-like of shape (n_samples,)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        score : float
            D^2, averaged over the quantiles. The best value is 1.
        """
        self._validate_score_input(X, y, sample_weight, offset)
        predicted = self.predict(X)  # Raises if the model is not fitted.
        return self._family.compute_score(subtract_offset(y, offset), predicted, sample_weight, None)
