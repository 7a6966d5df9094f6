"""Logistic and multinomial regression with an elastic-net or group penalty."""

from typing import Any, Self

import numpy as np

from proxkit.core.labels import require_same_row_order
from proxkit.core.types import Floats
from proxkit.estimators.base import LinearClassifier, PathEstimator, compute_probabilities
from proxkit.estimators.blockwise import predict_blockwise, score_blockwise
from proxkit.glm.data import Dataset, convert_trials, read_targets, read_weights
from proxkit.glm.path_solution import PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import MAX_ITER, Settings, read_elastic_net_settings
from proxkit.losses import logistic
from proxkit.losses.binomial import BinomialFamily


class LogisticLasso(LinearClassifier, PathEstimator):
    """Logistic regression with an elastic-net or group penalty.

    It minimizes the mean negative log-likelihood plus ``alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|^2 / 2)``.

    With three or more classes it is multinomial, with a row of ``coef_`` per class. A group spans all classes, so
    ``groups=1`` selects the same features for each.

    Parameters
    ----------
    alpha : float, default=None
        The weight of the penalty. None shrinks the relevant coefficients by about 1%, which for an L1 penalty is
        ``0.01 * alpha_max``.
    l1_ratio : float, default=1.0
        The fraction of the penalty that is L1, in [0, 1]. The rest is ridge.
    groups : int, array-like or list of index lists, default=None
        As in `GroupLasso`. Replaces ``|w|_1`` by ``sum_g sqrt(size_g) |w_g|_2``.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights of each class.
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
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two classes
        The coefficients.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
        The intercepts.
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
    >>> from proxkit import LogisticLasso
    >>> X = np.array([[-2.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [2.0, 1.0]])
    >>> model = LogisticLasso(alpha=0.1).fit(X, ["no", "no", "yes", "yes"])
    >>> model.selected_.tolist(), model.predict([[3.0, 0.0]]).tolist()
    ([0], ['yes'])
    """

    _accepts_trials = True

    def __init__(
        self,
        alpha: float | None = None,
        *,
        l1_ratio: float = 1.0,
        groups: Any = None,
        class_weight: Any = None,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, trials: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The class labels, or the numbers of successes if ``trials`` is given.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the log odds. It needs two classes.
        trials : int or array-like of shape (n_samples,), default=None
            The number of trials of each row. The fit equals that of one row per trial, with the classes 0 and 1.

        Returns
        -------
        self
        """
        return self._fit(X, self._prepare_data(X, y, sample_weight, offset, trials))

    def _read_settings(self, data: Dataset) -> Settings:
        family = BinomialFamily() if data.has_trials else logistic.LOSS
        return read_elastic_net_settings(self, family, self.groups, data)

    def _get_output_names(self, problem: GLMProblem) -> list[str]:
        return ["1"] if problem.data.has_trials else super()._get_output_names(problem)

    def _store_solution(self, solution: PathSolution, index: int, alpha: float, problem: GLMProblem) -> None:
        super()._store_solution(solution, index, alpha, problem)
        if problem.data.has_trials:
            self.classes_, self.coef_, self.intercept_ = np.arange(2), self.coef_[None], solution.intercepts[index]

    @score_blockwise
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, trials: Any = None) -> float:
        """Return the weighted fraction of the samples, or of the trials, that are classified correctly.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The class labels, or the numbers of successes if ``trials`` is given.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the log odds. It is required after a fit with one.
        trials : int or array-like of shape (n_samples,), default=None
            The number of trials of each row. A success is the class ``classes_[1]``.

        Returns
        -------
        float
        """
        if trials is None:
            return super().score(X, y, sample_weight, offset)
        self._validate_score_input(X, y, sample_weight, offset)
        require_same_row_order(X=X, y=y, trials=trials)
        scores, successes = self.decision_function(X, offset), read_targets(y)
        if scores.ndim > 1:
            raise ValueError(f"trials needs a model of two classes, but it has {len(self.classes_)}")
        proportions, weights = convert_trials(successes, trials, read_weights(sample_weight, scores, successes))
        return float(np.average(np.where(scores > 0, proportions, 1 - proportions), weights=weights))

    @predict_blockwise
    def predict_proba(self, X: Any, offset: Any = None) -> Floats:
        """Return the probability of each class, in the order of ``classes_``.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return compute_probabilities(self.decision_function(X, offset))

    @predict_blockwise
    def predict_log_proba(self, X: Any, offset: Any = None) -> Floats:
        """Return the logarithm of `predict_proba`, without underflow.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return compute_probabilities(self.decision_function(X, offset), log=True)
