"""Huber regression with an elastic-net or group penalty."""

from typing import Any

from proxkit.core import validation
from proxkit.estimators.base import LinearRegressor, PathEstimator
from proxkit.glm.data import Dataset
from proxkit.glm.huber_delta import estimate_huber_delta
from proxkit.glm.path_solution import PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import MAX_ITER, Settings, read_elastic_net_settings
from proxkit.losses.huber import HuberFamily


class HuberLasso(LinearRegressor, PathEstimator):
    """Regression that is robust to outliers in ``y``, with an elastic-net or group penalty.

    It minimizes the mean Huber loss of the residuals, plus the penalty of `LogisticLasso`.

    The loss is ``r^2 / 2`` within ``delta``, and linear beyond.

    Parameters
    ----------
    alpha : float, default=None
        The weight of the penalty. None shrinks the relevant coefficients by about 1%, which for an L1 penalty is
        ``0.01 * alpha_max``.
    delta : float, default=None
        The threshold, in the units of ``y``. None is twice the median absolute residual of a robust pilot fit.
    l1_ratio : float, default=1.0
        The fraction of the penalty that is L1, in [0, 1]. The rest is ridge.
    groups : int, array-like or list of index lists, default=None
        As in `GroupLasso`. Replaces ``|w|_1`` by ``sum_g sqrt(size_g) |w_g|_2``.
    penalty : {"lasso", "mcp", "scad", "adaptive"}, default="lasso"
        "mcp" and "scad" stop shrinking large coefficients, and are not convex. "adaptive" divides each weight of the
        lasso by the magnitude of a pilot fit's coefficient, to the power ``gamma``.
    gamma : float, default=None
        For MCP (over 1; None is 3) and SCAD (over 2; None is 3.7), larger is closer to the lasso. For "adaptive", None
        is 1.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept.
    standardize : bool, default=True
        Whether the penalty applies to each coefficient times the standard deviation of its feature. ``coef_`` is
        always in the original units.
    penalty_factor : array-like of shape (n_features,) or mapping, default=None
        A non-negative multiplier of each feature's penalty. Zero leaves the feature unpenalized.
    positive : bool, default=False
        Whether the coefficients must be non-negative.
    bounds : tuple of (lower, upper), default=None
        Bounds on ``coef_``, which hold exactly. Each is None, a number, an array of shape (n_features,), or a mapping
        or Series keyed by column name.
    relax : bool, default=False
        Whether to refit the selected features without the penalty.
    warm_start : bool, default=False
        Whether `fit` starts from the current ``coef_``.
    tol : float, default=1e-6
        The tolerance on the duality gap, relative to the objective.
    max_iter : int or None, default=10000
        The maximum number of iterations. None means the default.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients.
    intercept_ : float
        The intercept.
    delta_ : float
        The threshold that was used.
    alpha_ : float
        The penalty weight that was used.
    dual_gap_ : float or None
        The duality gap: an upper bound on the objective minus its minimum. It may be None if groups overlap.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
    n_iter_ : int
        The number of iterations.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names for a data frame, otherwise indices.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    n_features_in_ : int
        The number of features seen by `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if ``X`` is a data frame with string names.
    n_rounds_ : int
        The number of communication rounds. Defined only after a fit on Dask collections or by `fit_sites`.
    bytes_sent_ : int
        The total size of the workers' responses. Defined together with ``n_rounds_``.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import HuberLasso
    >>> X = np.arange(9.0)[:, None]
    >>> y = np.where(X[:, 0] == 4, 1000.0, 2 * X[:, 0])
    >>> HuberLasso(alpha=0, delta=1.0).fit(X, y).coef_.round(3)
    array([2.])
    """

    def __init__(
        self,
        alpha: float | None = None,
        *,
        delta: float | None = None,
        l1_ratio: float = 1.0,
        groups: Any = None,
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
        max_iter: int | None = MAX_ITER,
    ) -> None:
        self._store_parameters(locals())

    def _read_settings(self, data: Dataset) -> Settings:
        if self.delta is None:
            fit_intercept = validation.validate_bool("fit_intercept", self.fit_intercept)
            delta = estimate_huber_delta(data, fit_intercept, self._has_factor_groups(data))
        else:
            delta = validation.validate_number("delta", self.delta, positive=True)
        return read_elastic_net_settings(self, HuberFamily(delta), self.groups, data)

    def _store_solution(self, solution: PathSolution, index: int, alpha: float, problem: GLMProblem) -> None:
        super()._store_solution(solution, index, alpha, problem)
        assert isinstance(problem.settings.family, HuberFamily)
        self.delta_ = problem.settings.family.delta
