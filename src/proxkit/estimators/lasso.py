"""The lasso and the elastic net."""

from typing import Any, Self

import numpy as np

from proxkit.core.arrays import move_to_host
from proxkit.core.types import Floats
from proxkit.estimators.base import LinearRegressor, PathEstimator
from proxkit.estimators.path import fit_path
from proxkit.glm.data import Dataset
from proxkit.glm.settings import MAX_ITER, Settings, read_elastic_net_settings, read_penalty, read_settings
from proxkit.losses.squared import SquaredError


class LeastSquaresRegressor(LinearRegressor, PathEstimator):
    """Base class of the least-squares models, which accept one target or several."""

    _is_multi_target = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class ElasticNet(LeastSquaresRegressor):
    """Linear regression with combined L1 and L2 penalties.

    Minimizes::

        |y - X w - b|_2^2 / (2 n) + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|_2^2 / 2)

    where ``n`` is the number of samples. Sample weights replace the mean over the rows by a weighted mean. Several
    targets are fitted independently. A duality gap certifies the accuracy of each fit.

    Parameters
    ----------
    alpha : float, default=1.0
        Non-negative multiplier of the penalty. 0 gives an unpenalized fit.
    l1_ratio : float, default=0.5
        Mixing parameter in [0, 1]: 1 is the lasso and 0 is ridge regression.
    penalty : {"lasso", "mcp", "scad", "adaptive"}, default="lasso"
        "mcp" and "scad" stop shrinking large coefficients, and are not convex. "adaptive" divides each weight of the
        lasso by the magnitude of a pilot fit's coefficient, to the power ``gamma``.
    gamma : float, default=None
        For MCP (over 1; None is 3) and SCAD (over 2; None is 3.7), larger is closer to the lasso. For "adaptive", None
        is 1.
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
        The maximum number of iterations per alpha; None is the default. An iteration is one Newton step, or a few
        epochs of coordinate descent and conjugate gradient steps.
    precompute : bool, "auto" or array-like, default=False
        Ignored. Accepted for compatibility with scikit-learn.
    copy_X : bool, default=True
        Ignored. Accepted for compatibility with scikit-learn. ``X`` is never modified.
    selection : str, default="cyclic"
        Ignored. Accepted for compatibility with scikit-learn.
    random_state : int, RandomState instance or None, default=None
        Ignored. Accepted for compatibility with scikit-learn.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients ``w``, in the original units of the features.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept ``b``; zero if ``fit_intercept=False``.
    alpha_ : float
        The alpha of the fit.
    dual_gap_ : float or ndarray of shape (n_targets,)
        The duality gap: an upper bound on the objective minus its minimum.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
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
    Zou and Hastie (2005), "Regularization and Variable Selection via the Elastic Net".

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import ElasticNet
    >>> X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
    >>> y = X @ [3.0, -1.0] + 5.0
    >>> model = ElasticNet(alpha=1.0, l1_ratio=0.5).fit(X, y)
    >>> model.coef_.round(3)
    array([ 1.667, -0.333])
    """

    _has_default_alpha = False

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        penalty: str = "lasso",
        gamma: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        warm_start: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        precompute: Any = False,
        copy_X: bool = True,
        selection: str = "cyclic",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(  # type: ignore[override]  # `check_input` has its position in scikit-learn.
        self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True, offset: Any = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The training data. It is never modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
        check_input : bool, default=True
            Ignored. Accepted for compatibility with scikit-learn. The input is always validated.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return super().fit(X, y, sample_weight, offset)

    def _read_settings(self, data: Dataset) -> Settings:
        return read_settings(self, SquaredError(), read_penalty(self, data, self.l1_ratio))

    @classmethod
    def path(cls, X: Any, y: Any, *, alphas: Any = 100, eps: float = 1e-3, **params: Any) -> tuple[Floats, ...]:
        """Compute the regularization path without an intercept, in scikit-learn's format.

        As in scikit-learn, the targets of a two-dimensional ``y`` share their selected features, as in
        `MultiTaskLasso`. See `fit_path` for a path with an intercept, or of another model.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The training data. It is never modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        alphas : int or array-like, default=100
            The alphas, or the length of a geometric grid from ``alpha_max``, the smallest alpha at which all penalized
            coefficients are zero, down to ``eps * alpha_max``.
        eps : float, default=0.001
            The ratio of the smallest alpha of a grid to ``alpha_max``.
        **params : dict
            Constructor parameters other than ``fit_intercept``, such as ``tol``.

        Returns
        -------
        alphas : ndarray of shape (n_alphas,)
            The alphas, in decreasing order.
        coefs : ndarray of shape (n_features, n_alphas) or (n_targets, n_features, n_alphas)
            The coefficients at each alpha.
        dual_gaps : ndarray of shape (n_alphas,)
            The duality gap at each alpha.

        Examples
        --------
        >>> import numpy as np
        >>> from proxkit import Lasso
        >>> X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
        >>> y = X @ [3.0, -1.0] + 5.0
        >>> alphas, coefs, dual_gaps = Lasso.path(X, y, alphas=[2.0, 0.5])
        >>> coefs.round(3)
        array([[ 1. ,  2.5],
               [ 0. , -0.5]])
        """
        model = cls(fit_intercept=False, **params)
        if np.ndim(y := move_to_host(y)) == 2:
            model = _MultiTaskElasticNet(**model.get_params() | {"l1_ratio": model.l1_ratio})
        path = fit_path(model, X, y, alphas, eps)
        coefs = path.coefs.toarray().T.reshape(*np.shape(y)[1:], -1, len(path.alphas))
        return path.alphas, coefs, path.gaps


class _MultiTaskElasticNet(ElasticNet):
    def _read_settings(self, data: Dataset) -> Settings:
        return read_elastic_net_settings(self, SquaredError(is_multi_task=True), 1, data)


class Lasso(ElasticNet):
    """Linear regression with an L1 penalty: `ElasticNet` with ``l1_ratio=1``.

    Minimizes::

        |y - X w - b|_2^2 / (2 n) + alpha * |w|_1

    where ``n`` is the number of samples. Sample weights replace the mean over the rows by a weighted mean. Several
    targets are fitted independently. A duality gap certifies the accuracy of each fit.

    Parameters
    ----------
    alpha : float, default=1.0
        Non-negative multiplier of the penalty. 0 gives an unpenalized fit.
    penalty : {"lasso", "mcp", "scad", "adaptive"}, default="lasso"
        "mcp" and "scad" stop shrinking large coefficients, and are not convex. "adaptive" divides each weight of the
        lasso by the magnitude of a pilot fit's coefficient, to the power ``gamma``.
    gamma : float, default=None
        For MCP (over 1; None is 3) and SCAD (over 2; None is 3.7), larger is closer to the lasso. For "adaptive", None
        is 1.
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
        The maximum number of iterations per alpha; None is the default. An iteration is one Newton step, or a few
        epochs of coordinate descent and conjugate gradient steps.
    precompute : bool, "auto" or array-like, default=False
        Ignored. Accepted for compatibility with scikit-learn.
    copy_X : bool, default=True
        Ignored. Accepted for compatibility with scikit-learn. ``X`` is never modified.
    selection : str, default="cyclic"
        Ignored. Accepted for compatibility with scikit-learn.
    random_state : int, RandomState instance or None, default=None
        Ignored. Accepted for compatibility with scikit-learn.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients ``w``, in the original units of the features.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept ``b``; zero if ``fit_intercept=False``.
    alpha_ : float
        The alpha of the fit.
    dual_gap_ : float or ndarray of shape (n_targets,)
        The duality gap: an upper bound on the objective minus its minimum.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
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
    Tibshirani (1996), "Regression Shrinkage and Selection via the Lasso".

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Lasso
    >>> X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
    >>> y = X @ [3.0, -1.0] + 5.0
    >>> model = Lasso(alpha=1.5).fit(X, y)
    >>> model.coef_.round(3)
    array([1.5, 0. ])
    >>> model.predict([[2.0, 0.0]]).round(3)
    array([8.])
    """

    l1_ratio = 1.0

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        penalty: str = "lasso",
        gamma: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        warm_start: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        precompute: Any = False,
        copy_X: bool = True,
        selection: str = "cyclic",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())
