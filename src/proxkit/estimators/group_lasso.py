"""The group lasso, the sparse-group lasso and the multi-task lasso."""

from typing import Any

import numpy as np

from proxkit.core import validation
from proxkit.estimators.lasso import LeastSquaresRegressor
from proxkit.glm import settings
from proxkit.glm.data import Dataset
from proxkit.glm.problems.base import GLMProblem
from proxkit.losses.squared import SquaredError
from proxkit.terms.penalty import Penalty


class GroupLasso(LeastSquaresRegressor):
    """Linear regression that selects whole groups of features.

    Minimizes::

        |y - X w - b|_2^2 / (2 n) + alpha * ((1 - l1_ratio) * sum_g sqrt(size_g) * |w_g|_2 + l1_ratio * |w|_1)

    where ``n`` is the number of samples and ``w_g`` holds the coefficients of group ``g``. Several targets are
    fitted independently.

    Parameters
    ----------
    groups : array-like of shape (n_features,), mapping, list of lists, int or "columns", default=None
        One group label per feature, a mapping or Series from column name to label, lists of feature indices, or the
        size of consecutive groups. None and "columns" are one group per feature. A factor of a frame counts as one
        feature, and the fit does not depend on its reference level. A feature in no list has no group term. Lists may
        overlap, which is slower and may leave ``dual_gap_`` None.
    alpha : float, default=None
        Non-negative multiplier of the penalty. None is ``0.01 * alpha_max``, where ``alpha_max`` is the smallest alpha
        at which all penalized coefficients are zero.
    l1_ratio : float, default=0.0
        Mixing parameter in [0, 1]. Above 0, features are also selected within a group (the sparse-group lasso).
    penalty : {"lasso", "mcp", "scad", "adaptive"}, default="lasso"
        "mcp" and "scad" stop shrinking large coefficients, and are not convex. "adaptive" divides each weight of the
        lasso by the magnitude of a pilot fit's coefficient, to the power ``gamma``.
    gamma : float, default=None
        For MCP (over 1; None is 3) and SCAD (over 2; None is 3.7), larger is closer to the lasso. For "adaptive", None
        is 1.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalized.
    standardize : bool, default=True
        Whether to penalize as if each column had unit standard deviation. ``coef_`` keeps the original units.
    penalty_factor : array-like of shape (n_groups,) or (n_features,), or mapping, default=None
        Non-negative multipliers of the penalty: one per group, in the order of the sorted labels or of the lists; or
        one per feature, applied inside the norms. A mapping or a Series is keyed by group label or by column name.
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
    dual_gap_ : float, ndarray of shape (n_targets,) or None
        The duality gap: an upper bound on the objective minus its minimum. It may be None if groups overlap.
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
    Yuan and Lin (2006), "Model Selection and Estimation in Regression with Grouped Variables".

    Simon, Friedman, Hastie and Tibshirani (2013), "A Sparse-Group Lasso".

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import GroupLasso
    >>> X = np.random.default_rng(0).standard_normal((50, 4))
    >>> y = X @ [3.0, 1.0, 0.0, 0.1]
    >>> GroupLasso(groups=["a", "a", "b", "b"], alpha=0.5).fit(X, y).selected_
    array([0, 1])
    """

    def __init__(
        self,
        groups: Any = None,
        *,
        alpha: float | None = None,
        l1_ratio: float = 0.0,
        penalty: str = "lasso",
        gamma: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        warm_start: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = settings.MAX_ITER,
    ) -> None:
        self._store_parameters(locals())

    def _has_groups(self) -> bool:
        return True

    def _read_settings(self, data: Dataset) -> settings.Settings:
        l1_ratio = validation.validate_number("l1_ratio", self.l1_ratio, max_value=1)
        grouping, factor, bounds = settings.read_grouping(self, 1 if self.groups is None else self.groups, data)
        penalty = Penalty(l1_ratio * factor, 0 * factor, *bounds)
        grouping = grouping._replace(weights=(1 - l1_ratio) * grouping.weights)
        return settings.read_settings(self, SquaredError(), penalty, grouping if l1_ratio < 1 else None)


class MultiTaskLasso(LeastSquaresRegressor):
    """Linear regression of several targets that all select the same features.

    Minimizes::

        |Y - X W' - b|_F^2 / (2 n) + alpha * sum_j |W[:, j]|_2

    where ``n`` is the number of samples, and ``Y`` has one column per target.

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
    copy_X : bool, default=True
        Ignored. Accepted for compatibility with scikit-learn. ``X`` is never modified.
    selection : str, default="cyclic"
        Ignored. Accepted for compatibility with scikit-learn.
    random_state : int, RandomState instance or None, default=None
        Ignored. Accepted for compatibility with scikit-learn.

    Attributes
    ----------
    coef_ : ndarray of shape (n_targets, n_features)
        The coefficients ``W``, in the original units of the features.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept ``b``; zero if ``fit_intercept=False``.
    alpha_ : float
        The alpha of the fit.
    dual_gap_ : float
        The duality gap: an upper bound on the objective minus its minimum.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
    n_iter_ : int
        The number of iterations.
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

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import MultiTaskLasso
    >>> X = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
    >>> Y = X @ [[3.0, 4.0], [0.5, 0.5]]
    >>> MultiTaskLasso(alpha=1.0).fit(X, Y).coef_.round(3)
    array([[2.4, 0. ],
           [3.2, 0. ]])
    """

    _has_default_alpha = False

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
        max_iter: int | None = settings.MAX_ITER,
        copy_X: bool = True,
        selection: str = "cyclic",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def _read_settings(self, data: Dataset) -> settings.Settings:
        if data.y.ndim == 1:
            raise ValueError("y must have a column per target; for a single target, use Lasso")
        features, zeros = np.arange(data.X.shape[1]), np.zeros(data.X.shape[1])
        penalty = Penalty(zeros, zeros, *settings.read_bounds(self, data))
        grouping = settings.Grouping(features, features, settings.read_penalty_factor(self, data))
        return settings.read_settings(self, SquaredError(is_multi_task=True), penalty, grouping)

    def _has_one_output(self, problem: GLMProblem) -> bool:
        return False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.single_output = False
        return tags
