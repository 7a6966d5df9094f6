"""The Cox proportional hazards model with an elastic-net or group penalty.

Simon, Friedman, Hastie and Tibshirani (2011), "Regularization paths for Cox's proportional hazards model via coordinate
descent".
"""

from typing import Any, NamedTuple, Self

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.labels import require_numeric_dtype, require_same_row_order
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.block_executor import BlockExecutor
from proxkit.estimators.base import PathEstimator
from proxkit.estimators.blockwise import predict_blockwise
from proxkit.estimators.cox_targets import read_strata, read_survival_targets, validate_survival_rows
from proxkit.glm.data import Dataset, is_dask, read_weights, require_host_matrix
from proxkit.glm.path_solution import PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.problems.evaluation import multiply_coef
from proxkit.glm.settings import MAX_ITER, Settings, read_elastic_net_settings
from proxkit.losses.cox import CoxDatafit, CoxFamily
from proxkit.losses.cox_concordance import compute_concordance


class _BaselineHazard(NamedTuple):
    """The hazard at a linear predictor of zero. Its logarithm stays finite where features have large means."""

    times: Floats  # Sorted within each stratum.
    log_increments: Floats
    time_strata: Indices
    strata: Array

    def compute_log_cumulative(self, stratum: int, times: Floats) -> Floats:
        steps = slice(*self.time_strata.searchsorted([stratum, stratum + 1]))
        log_sums = np.append(-np.inf, np.logaddexp.accumulate(self.log_increments[steps]))
        return log_sums[self.times[steps].searchsorted(times, "right")]

    def find_strata(self, strata: Any, row_count: int) -> Indices:
        """The index of each row's stratum."""
        if (strata is None) != (self.strata is None):
            raise ValueError(f"strata must be {'given' if strata is None else 'None'}, as it was in fit")
        if strata is None:
            return np.zeros(row_count, np.intp)
        strata = np.full(row_count, strata) if np.isscalar(strata) else strata
        labels, codes = np.unique(read_strata(strata, row_count), return_inverse=True)
        indices = {label: index for index, label in enumerate(self.strata.tolist())}
        if unknown := [label for label in labels.tolist() if label not in indices]:
            raise ValueError(f"strata has the labels {unknown[:5]}, which fit did not see")
        return np.array([indices[label] for label in labels.tolist()])[codes]


def _refuse_partitioned(X: Any) -> None:
    if is_dask(X) or isinstance(X, BlockExecutor):
        raise ValueError("CoxLasso needs X in memory, since its risk sets span all rows: pass X.compute() for Dask")


class CoxLasso(PathEstimator):
    """The Cox proportional hazards model with an elastic-net or group penalty.

    It minimizes the mean negative log partial likelihood of ``X w + offset``, plus the penalty of `LogisticLasso`. The
    mean divides by the total sample weight, as in glmnet. ``exp(coef_)`` holds the hazard ratios.

    ``y`` is a frame, structured array or mapping with the columns ``time`` and ``event``, or ``start``, ``stop`` and
    ``event``, or an array with these columns in this order. ``event`` is 1 or True for an event, and 0 or False for
    censoring. A row is at risk at the times ``start < t <= stop``. A named column ``strata`` may replace that argument.

    Parameters
    ----------
    alpha : float, default=None
        The weight of the penalty. None shrinks the relevant coefficients by about 1%, which for an L1 penalty is
        ``0.01 * alpha_max``.
    ties : {"efron", "breslow"}, default="efron"
        The approximation of the partial likelihood at tied event times.
    l1_ratio : float, default=1.0
        The fraction of the penalty that is L1, in [0, 1]. The rest is ridge.
    groups : int, array-like or list of index lists, default=None
        As in `GroupLasso`, but without overlaps. Replaces ``|w|_1`` by ``sum_g sqrt(size_g) |w_g|_2``.
    penalty : {"lasso", "mcp", "scad", "adaptive"}, default="lasso"
        "mcp" and "scad" stop shrinking large coefficients, and are not convex. "adaptive" divides each weight of the
        lasso by the magnitude of a pilot fit's coefficient, to the power ``gamma``.
    gamma : float, default=None
        For MCP (over 1; None is 3) and SCAD (over 2; None is 3.7), larger is closer to the lasso. For "adaptive", None
        is 1.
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
        The tolerance on the duality gap, relative to the objective minus the loss of the saturated model.
    max_iter : int or None, default=10000
        The maximum number of iterations. None means the default.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients, which are log hazard ratios.
    intercept_ : float
        Zero, since the baseline hazard absorbs any constant.
    alpha_ : float
        The penalty weight that was used.
    dual_gap_ : float
        The duality gap: an upper bound on the objective minus its minimum.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
    n_iter_ : int
        The number of iterations.
    event_times_ : ndarray of shape (n_times,)
        The sorted distinct event times of the training data, at which the survival curves step.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names for a data frame, otherwise indices.
    sparse_coef_ : sparse matrix or array of shape (1, n_features)
        ``coef_`` in CSR format.
    n_features_in_ : int
        The number of features seen by `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if ``X`` is a data frame with string names.

    Examples
    --------
    >>> from proxkit import CoxLasso
    >>> X = [[1.0], [0.0], [1.0], [1.0], [0.0], [0.0]]
    >>> y = {"time": [1, 2, 3, 4, 5, 6], "event": [1, 1, 1, 0, 1, 0]}
    >>> model = CoxLasso(alpha=0).fit(X, y)
    >>> model.coef_.round(3)
    array([0.834])
    >>> model.predict_survival([[0.0], [1.0]], times=[2, 5]).round(2)
    array([[0.79, 0.41],
           [0.59, 0.13]])
    """

    fit_intercept = True  # The engine centers the features, which leaves the partial likelihood unchanged.

    def __init__(
        self,
        alpha: float | None = None,
        *,
        ties: str = "efron",
        l1_ratio: float = 1.0,
        groups: Any = None,
        penalty: str = "lasso",
        gamma: float | None = None,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, strata: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        y : array-like, structured array, data frame or mapping of shape (n_samples, 2) or (n_samples, 3)
            The columns ``time`` and ``event``, or ``start``, ``stop`` and ``event``.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights, as in R's ``coxph``. With ``ties="breslow"``, an integer weight is equivalent to
            repeating the row. With "efron" it is not, since the repeats would be tied events.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor.
        strata : array-like of shape (n_samples,), default=None
            Labels of the strata. Each stratum has its own risk sets and baseline hazard.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, self._prepare_data(X, y, sample_weight, offset, strata))

    def _prepare_data(self, X: Any, y: Any, sample_weight: Any, offset: Any = None, strata: Any = None) -> Dataset:
        _refuse_partitioned(X)
        require_same_row_order(X=X, y=y, sample_weight=sample_weight, offset=offset, strata=strata)
        targets = read_survival_targets(y, strata)
        data = super()._prepare_data(require_host_matrix(X, "CoxLasso"), targets["event"], sample_weight, offset)
        return data._replace(y=validate_survival_rows(targets, data.weights))

    def _read_settings(self, data: Dataset) -> Settings:
        ties = validation.validate_choice("ties", self.ties, ("efron", "breslow"))
        settings = read_elastic_net_settings(self, CoxFamily(ties == "efron"), self.groups, data)
        if not settings.has_engine:
            raise ValueError("groups must not overlap in CoxLasso")
        return settings

    def _store_solution(self, solution: PathSolution, index: int, alpha: float, problem: GLMProblem) -> None:
        super()._store_solution(solution, index, alpha, problem)
        data = problem.data
        datafit = CoxDatafit(data.y, np.sqrt(data.weights), None, self.ties == "efron")
        with np.errstate(all="ignore"):  # A row of zero weight may hold any finite value.
            predictions = multiply_coef(data.X, self.coef_[None])[0] + (0.0 if data.offset is None else data.offset)
        times, time_strata, strata, *_ = datafit.intervals
        self._baseline = _BaselineHazard(times, datafit.compute_log_hazards(predictions), time_strata, strata)
        self.event_times_ = np.unique(times)

    @predict_blockwise
    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Return the risk score ``X @ coef_ + offset``, the log of the hazard relative to the baseline.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor.

        Returns
        -------
        risks : ndarray of shape (n_samples,)
            A higher score means an earlier event.
        """
        return self._predict_with_offset(X, offset)

    def predict_survival(self, X: Any, times: Any = None, offset: Any = None, strata: Any = None) -> Floats:
        """Return the probability of no event up to each time, for features that stay constant.

        It is ``exp(-H(t) * exp(predict(X, offset)))``, where ``H`` is the cumulative baseline hazard under the rule
        ``ties``, as in R's ``survfit``. After the last event of the training data, it stays constant.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        times : float or array-like of shape (n_times,), default=None
            The times, in any order. None means ``event_times_``.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor.
        strata : label or array-like of shape (n_samples,), default=None
            The stratum of all rows or of each row. It is required if, and only if, `fit` had strata.

        Returns
        -------
        survival : ndarray of shape (n_samples, n_times), or (n_samples,) for a scalar ``times``
            The survival probabilities, as a NumPy array.
        """
        _refuse_partitioned(X)
        require_same_row_order(X=X, offset=offset, strata=strata)
        require_numeric_dtype("times", times)
        risks = move_to_host(self.predict(X, offset))
        times = self.event_times_ if times is None else move_to_host(times)
        times = validation.validate_array("times", times, real=True)
        if times.ndim > 1:
            raise ValueError(f"times must be a number or a vector, got shape {times.shape}")
        present, codes = np.unique(self._baseline.find_strata(strata, len(risks)), return_inverse=True)
        values = np.array([self._baseline.compute_log_cumulative(index, times) for index in present])[codes]
        values += risks[:, None] if times.ndim else risks
        with np.errstate(over="ignore"):
            return np.exp(np.negative(np.exp(values, out=values), out=values), out=values)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, strata: Any = None) -> float:
        """Return Harrell's concordance index of the risk scores, as R's ``concordance`` computes it.

        An event is compared with each row of its stratum that is at risk at its time and has no event at that time.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        y : array-like, structured array, data frame or mapping of shape (n_samples, 2) or (n_samples, 3)
            The columns ``time`` and ``event``, or ``start``, ``stop`` and ``event``.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. The weight of a pair is the product of those of its rows.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor. It is required if `fit` had one.
        strata : array-like of shape (n_samples,), default=None
            Labels of the strata. They are required if `fit` had strata.

        Returns
        -------
        score : float
            The fraction of the pairs in which the event has the higher risk score; equal scores count half.
        """
        _refuse_partitioned(X)
        require_same_row_order(X=X, y=y, sample_weight=sample_weight, offset=offset, strata=strata)
        risks, targets = move_to_host(self.predict(X, offset)), read_survival_targets(y, strata)
        self._validate_score_input(X, None, sample_weight, offset)
        if self._baseline.strata is not None and "strata" not in targets.dtype.names:
            raise ValueError("score needs the strata of these rows, since fit had strata: pass strata, or add it to y")
        weights = read_weights(1.0 if sample_weight is None else sample_weight, risks, targets)
        assert weights is not None
        return compute_concordance(validate_survival_rows(targets, weights), risks, weights)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
