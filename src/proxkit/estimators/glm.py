"""Generalized linear models with a link: their base class, and Poisson and Tweedie regression."""

from typing import Any

from proxkit.core.arrays import get_namespace
from proxkit.estimators.base import LinearClassifier, LinearRegressor, PathEstimator, subtract_offset
from proxkit.estimators.blockwise import predict_blockwise, score_blockwise
from proxkit.glm.data import Dataset, read_offset
from proxkit.glm.settings import MAX_ITER, Settings, read_elastic_net_settings
from proxkit.losses import list_loss_names, poisson
from proxkit.losses.base import Family
from proxkit.losses.registry import find_family
from proxkit.losses.tweedie import TweedieFamily


class GeneralizedLinearModel(PathEstimator):
    """An estimator whose ``loss`` determines its link, predictions and score."""

    def _select_family(self) -> tuple[Family, float]:
        """The loss, as a family and its multiplier."""
        if (match := find_family(self.loss)) is None:
            names = ", ".join(map(repr, list_loss_names()))
            expected = f"one of {names}, or a function without data, such as Huber(1)"
            raise ValueError(f"loss must be {expected}; got {self.loss!r}")
        return match

    def _get_link(self) -> str:
        """An invalid ``loss`` raises only in ``fit``, as scikit-learn requires."""
        match = find_family(self.loss)
        return "identity" if match is None else match[0].link

    def _has_classes(self) -> bool:
        return self._get_link() in ("logit", "margin")

    def _is_translation_invariant(self) -> bool:
        return self._select_family()[0].is_translation_invariant

    @predict_blockwise
    def predict(self, X: Any, offset: Any = None) -> Any:
        """Return expected values under a log link, the labels of a classifier, and the linear predictor otherwise.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        if self._has_classes():
            return LinearClassifier.predict(self, X, offset)
        linear = self._predict_with_offset(X, offset)
        return get_namespace(linear).exp(linear) if self._get_link() == "log" else linear

    @score_blockwise
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy of a classifier, D2 under a Poisson, Tweedie or pinball loss, and R2 otherwise.

        D2 and R2 are the fraction of the deviance that is explained beyond an intercept and the offset.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        float
        """
        family = self._select_family()[0]
        self._validate_score_input(X, y, sample_weight, offset)
        if family.link == "identity":
            y, offset = subtract_offset(y, offset), None
        predicted = self.predict(X, offset)
        offset = None if offset is None else read_offset(offset, len(predicted))
        return family.compute_score(y, predicted, sample_weight, offset)


class _LogLinkModel(GeneralizedLinearModel, LinearRegressor):
    def _get_link(self) -> str:
        return "log"

    def _read_settings(self, data: Dataset) -> Settings:
        return read_elastic_net_settings(self, self._select_family()[0], self.groups, data)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags


class PoissonLasso(_LogLinkModel):
    """Poisson regression with an elastic-net or group penalty.

    It minimizes half the mean Poisson deviance of ``exp(X w + b + offset)``, plus the penalty of `LogisticLasso`.

    ``y`` holds counts or rates. ``offset``, such as the log of each row's exposure, goes to `fit`, `predict` and
    `score`. After a fit with one, `score` requires it, and `predict` without it returns the rate at an offset of zero.

    Parameters
    ----------
    alpha : float, default=None
        The weight of the penalty. None shrinks the relevant coefficients by about 1%, which for an L1 penalty is
        ``0.01 * alpha_max``.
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
    >>> from proxkit import PoissonLasso
    >>> X = np.array([[0.0], [0.0], [1.0], [1.0]])
    >>> PoissonLasso(alpha=0).fit(X, [1, 3, 5, 7]).predict([[0.0], [1.0]]).round(3)
    array([2., 6.])
    """

    loss = poisson.LOSS

    def __init__(
        self,
        alpha: float | None = None,
        *,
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


class TweedieLasso(_LogLinkModel):
    """Tweedie or Gamma regression with an elastic-net or group penalty.

    It minimizes half the mean Tweedie deviance of ``exp(X w + b + offset)``, plus the penalty of `LogisticLasso`.

    ``y`` holds non-negative amounts, such as insurance claims. ``offset`` is used as in `PoissonLasso`.

    Parameters
    ----------
    alpha : float, default=None
        The weight of the penalty. None shrinks the relevant coefficients by about 1%, which for an L1 penalty is
        ``0.01 * alpha_max``.
    power : float, default=1.5
        The variance is proportional to ``mean ** power``, with ``1 <= power <= 2``. 1 is Poisson. 2 is Gamma, which
        needs positive ``y``. The values between them are compound Poisson-Gamma distributions, which have exact zeros.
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
    >>> from proxkit import TweedieLasso
    >>> X = np.array([[0.0], [0.0], [1.0], [1.0]])
    >>> TweedieLasso(alpha=0).fit(X, [0.0, 4.0, 4.5, 7.5]).predict([[0.0], [1.0]]).round(3)
    array([2., 6.])
    """

    def __init__(
        self,
        alpha: float | None = None,
        *,
        power: float = 1.5,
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

    def _select_family(self) -> tuple[Family, float]:
        return TweedieFamily(self.power), 1.0
