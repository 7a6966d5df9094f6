"""Linear models for data streams, fitted by stochastic proximal gradient steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from proxkit.catalog.elastic_net import SquaredL2
from proxkit.core import validation
from proxkit.core.arrays import compute_nonnegative_max, divide_or_zero, move_to_host
from proxkit.core.labels import check_column_labels, require_same_row_order
from proxkit.core.types import Floats
from proxkit.design.factory import make_design
from proxkit.estimators.base import LinearClassifier, LinearModel, LinearRegressor, compute_probabilities
from proxkit.estimators.blockwise import score_blockwise
from proxkit.estimators.frames import read_further_data, read_training_data
from proxkit.estimators.logistic import LogisticLasso
from proxkit.estimators.online_state import OnlineLoss, OnlineState, SampleBatch
from proxkit.functions.elastic_net import ElasticNetSum
from proxkit.glm.alpha_max import RIDGE_GRID_RATIO
from proxkit.glm.data import Dataset, read_data, read_labels, read_matrix, record_features, require_host_matrix
from proxkit.glm.huber_delta import estimate_huber_delta
from proxkit.glm.scales import compute_feature_units, select_default_alpha
from proxkit.glm.settings import read_penalty
from proxkit.losses.hinge import Hinge
from proxkit.losses.huber import Huber
from proxkit.losses.logistic import LOSS, Softplus
from proxkit.losses.pinball import Pinball, PinballFamily
from proxkit.terms.penalty import Penalty

_MIN_INITIAL_ROW_COUNT = 32  # A smaller first batch gives poor estimates, so it is merged with the next.
_MAX_PILOT_ROW_COUNT = 1000  # Enough to estimate the default delta to about 5%.


class _FitState(NamedTuple):
    """The state between calls. An estimate is zero until some batch has varied enough to give it."""

    online_state: OnlineState
    initial_batch: SampleBatch | None
    initial_intercepts: Floats
    target_scale: float = 0.0  # The median distance of the targets from `initial_intercepts`.
    default_alpha: float = 0.0
    default_delta: float = 0.0  # The default of the Huber loss.


class _OnlineModel(LinearModel, ABC):
    _fit_state: _FitState

    @abstractmethod
    def _create_loss(self, baseline: Floats, scale: float, default_delta: float) -> OnlineLoss: ...

    def _estimate_delta(self, rows: SampleBatch) -> float:
        """The default ``delta``, or zero if the loss needs none."""
        return 0.0

    @abstractmethod
    def _estimate_intercepts(self, rows: SampleBatch) -> Floats:
        """For each output, approximately the optimal intercept without features."""

    @abstractmethod
    def _fit_batch(self, X: Any, y: Any, weights: Any, state: _FitState | None, epochs: int) -> Dataset: ...

    def _read_batch(self, X: Any, read: Callable[[Any], Dataset], state: _FitState | None) -> Dataset:
        """The first batch fixes the levels and the imputed means of a frame."""
        return read_training_data(self, X, read) if state is None else read_further_data(self, X, read)

    @property
    def penalty(self) -> str:
        """Whether the model selects features, as "l1" or "l2". ``SelectFromModel`` derives its threshold from it."""
        return "l1" if self.l1_ratio else "l2"

    @property
    def _feature_scales(self) -> Floats:
        moments = self._fit_state.online_state.moments
        return np.sqrt(moments.square_sum / moments.weight_sum)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Discard any earlier state, and make ``n_passes`` passes over the rows in random order.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights, relative to those of all other rows of the stream.

        Returns
        -------
        self
        """
        pass_count = validation.validate_integer("n_passes", self.n_passes)
        X = require_host_matrix(X, type(self).__name__)
        require_same_row_order(X=X, y=y, sample_weight=sample_weight)
        record_features(self, X, self._fit_batch(X, y, sample_weight, None, pass_count))
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> Self:
        X = require_host_matrix(X, type(self).__name__)
        require_same_row_order(X=X, y=y, sample_weight=sample_weight)
        if state := getattr(self, "_fit_state", None):
            validate_data(self, X if hasattr(X, "columns") else read_matrix(X), skip_check_array=True, reset=False)
            check_column_labels(X, getattr(self, "_column_labels", None))
        data = self._fit_batch(X, y, sample_weight, state, 1, **options)
        if not state:
            record_features(self, X, data)
        return self

    def _resume_state(self, rows: SampleBatch, state: _FitState | None) -> tuple[SampleBatch, _FitState]:
        """The rows to process, which include a small first batch, and the state to start from."""
        is_centered = validation.validate_bool("fit_intercept", self.fit_intercept)
        if state and is_centered != state.online_state.is_centered:
            raise ValueError("fit_intercept cannot change between calls of partial_fit; call fit to restart")
        if state and not state.initial_batch:
            return rows, state
        rows = state.initial_batch.concatenate_rows(rows) if state and state.initial_batch else rows
        baseline, count = self._estimate_intercepts(rows) * is_centered, len(rows.y)
        initial_batch = rows.select_rows(np.arange(count)) if count < _MIN_INITIAL_ROW_COUNT else None
        return rows, _FitState(OnlineState.create_initial(rows, baseline, is_centered), initial_batch, baseline)

    def _run_epochs(self, data: Dataset, y: Floats, state: _FitState | None, epochs: int) -> tuple[Floats, Floats]:
        """The coefficients and intercepts after these rows. The model is unchanged if this raises."""
        alpha = None if self.alpha is None else validation.validate_number("alpha", self.alpha)
        terms, rng = read_penalty(self, data, self.l1_ratio), check_random_state(self.random_state)
        rows, state = self._resume_state(_create_batch(data, y), state)
        online, initial_batch, baseline, scale, default_alpha, delta = state
        with np.errstate(all="ignore"):
            scale = scale or _compute_positive_median(np.abs(rows.y - baseline))
            delta = delta or (self._estimate_delta(rows) if scale else 0.0)
            loss = self._create_loss(baseline, scale, delta)
            if alpha is None and not default_alpha:
                gradient = _compute_null_gradient(rows, loss, baseline, online.is_centered)
                predictor_scale = 1.0 if is_classifier(self) else scale
                default_alpha = _estimate_alpha(rows, gradient, terms, predictor_scale, online.is_centered)
            alpha = default_alpha if alpha is None else alpha
            # The intercept is unpenalized and unbounded.
            penalty = ElasticNetSum(*map(np.append, terms.scale_weights(alpha), (0.0, 0.0, -np.inf, np.inf)))
            for _ in range(epochs):
                online = online.run_epoch(rows, rng.permutation(len(rows.y)), loss, penalty)
            coefs, intercepts = online.extract_coefficients(penalty)
        sums = intercepts, online.moments.square_sum, online.optimizer_state.squared_gradient_sum
        if not all(np.isfinite(part).all() for part in sums):
            raise ValueError("X, y or sample_weight has values too large to square")
        self.alpha_, self._fit_state = alpha, _FitState(online, initial_batch, baseline, scale, default_alpha, delta)
        return coefs, intercepts


def _create_dataset(rows: SampleBatch) -> Dataset:
    """With the first output as the target. Weights are relative across batches, so they do not count rows."""
    return read_data(rows.X, rows.y[:, 0], rows.weights)._replace(sample_count=len(rows.y))


def _estimate_alpha(
    rows: SampleBatch, gradient: Floats, penalty: Penalty, predictor_scale: float, is_centered: bool
) -> float:
    """The default alpha of the batch estimators, from the absolute ``gradient`` at the empty model."""
    data = _create_dataset(rows)
    norms = make_design(rows.X, data.weights, is_centered).column_norms
    scales = norms / data.weights.sum() ** 0.5 * (penalty.l1 + penalty.l2 > 0)
    coefficient_scale = float(divide_or_zero(predictor_scale, scales.max()))
    l1 = penalty.l1 if penalty.l1.any() else RIDGE_GRID_RATIO * coefficient_scale * penalty.l2
    ridge_ratio = float(divide_or_zero(penalty.l2.sum() * coefficient_scale, l1.sum()))
    alpha_max, units = compute_nonnegative_max(divide_or_zero(gradient, l1)), compute_feature_units(data, scales)
    return select_default_alpha(data, alpha_max, ridge_ratio, units, lambda: divide_or_zero(gradient, scales))


def _compute_positive_median(distances: Floats) -> float:
    return float(np.median(distances[distances > 0])) if distances.any() else 0.0


def _compute_null_gradient(rows: SampleBatch, loss: OnlineLoss, baseline: Floats, is_centered: bool) -> Floats:
    """The absolute gradient of the mean loss with respect to each coefficient, where all are zero."""
    gradients = loss.compute_gradients(np.full(rows.y.shape, baseline), rows.y)
    fractions = rows.weights / rows.weights.sum()
    if is_centered:  # In two steps, so that equal gradients cancel exactly.
        gradients = gradients - gradients[0]
        gradients -= fractions @ gradients
    return np.abs(rows.X.T @ (gradients * fractions[:, None])).max(axis=1)


def _create_batch(data: Dataset, targets: Floats) -> SampleBatch:
    """The rows that have weight, with the weights in their original scale, since they are relative across batches."""
    if not data.weight_sum:
        raise ValueError("class_weight and sample_weight leave no row of this batch with any weight")
    X = read_matrix(data.X, check_finite=True)
    weights = data.weights * (data.weight_sum / data.weights.sum())
    rows = SampleBatch(sp.csr_array(X) if sp.issparse(X) else X, targets, weights)
    return rows if rows.weights.all() else rows.select_rows(rows.weights > 0)


class OnlineRegressor(_OnlineModel, LinearRegressor):
    """Penalized regression by stochastic proximal steps, for a data stream. It has no ``dual_gap_``.

    Approaches the minimum of ``mean(loss(r)) + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|^2 / 2)`` over all rows
    so far, where ``r = y - X w - b``. The steps adapt to the units of ``X`` and ``y``, and need no tuning.

    Parameters
    ----------
    loss : {"squared", "huber", "quantile"}, default="squared"
        ``r^2 / 2``, `Huber` or `Pinball`.
    alpha : float, default=None
        The weight of the penalty. None estimates the default of `LogisticLasso` from the first batch.
    l1_ratio : float, default=1.0
        The fraction of the penalty that is L1, in [0, 1]. The rest is ridge.
    quantile : float, default=0.5
        The quantile of the quantile loss, in (0, 1).
    delta : float, default=None
        The threshold of the Huber loss. None estimates it as in `HuberLasso`, from up to 1000 rows of the first batch.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept.
    penalty_factor : array-like of shape (n_features,) or mapping, default=None
        A non-negative multiplier of each feature's penalty. Zero leaves the feature unpenalized.
    positive : bool, default=False
        Whether the coefficients must be non-negative.
    bounds : tuple of (lower, upper), default=None
        Bounds on ``coef_``, which hold exactly. Each is None, a number, an array of shape (n_features,), or a mapping
        or Series keyed by column name.
    n_passes : int, default=1
        The number of passes of ``fit`` over its rows. ``partial_fit`` makes one.
    random_state : int, RandomState or None, default=0
        Seeds the shuffling of each batch.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients.
    intercept_ : float
        The intercept.
    alpha_ : float
        The penalty weight that was used.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names for a data frame, otherwise indices.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    n_features_in_ : int
        The number of features seen by `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if ``X`` is a data frame with string names.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import OnlineRegressor
    >>> model = OnlineRegressor(alpha=0.01)
    >>> for X in np.random.default_rng(0).standard_normal((10, 200, 2)):
    ...     model = model.partial_fit(X, 2 * X[:, 0])
    >>> model.coef_.round(1)
    array([2., 0.])
    """

    def __init__(
        self,
        loss: str = "squared",
        *,
        alpha: float | None = None,
        l1_ratio: float = 1.0,
        quantile: float = 0.5,
        delta: float | None = None,
        fit_intercept: bool = True,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        n_passes: int = 1,
        random_state: Any = 0,
    ) -> None:
        self._store_parameters(locals())

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the model with one batch of any size. If this raises, the model is unchanged.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights, relative to those of all other rows of the stream.

        Returns
        -------
        self
        """
        return self._partial_fit(X, y, sample_weight)

    def _fit_batch(self, X: Any, y: Any, weights: Any, state: _FitState | None, epochs: int) -> Dataset:
        data = self._read_batch(X, lambda X: read_data(X, y, weights, is_single_target=True), state)
        (self.coef_,), (self.intercept_,) = self._run_epochs(data, data.y[:, None], state, epochs)
        return data

    def _read_quantile(self) -> float:
        quantile = validation.validate_number("quantile", self.quantile, max_value=1)
        if quantile in (0, 1):
            raise ValueError(f"quantile must lie strictly between 0 and 1, got {self.quantile!r}")
        return quantile if self.loss == "quantile" else 0.5

    def _estimate_intercepts(self, rows: SampleBatch) -> Floats:
        return np.quantile(rows.y, self._read_quantile(), axis=0, weights=rows.weights, method="inverted_cdf")

    @score_blockwise
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R2, or under the quantile loss D2, the fraction of that loss that the features explain.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights, relative to those of all other rows of the stream.

        Returns
        -------
        float
        """
        if self.loss != "quantile":
            return super().score(X, y, sample_weight)
        self._validate_score_input(X, y, sample_weight)
        return PinballFamily((self._read_quantile(),)).compute_score(y, self.predict(X), sample_weight, None)

    def _estimate_delta(self, rows: SampleBatch) -> float:
        if self.loss != "huber" or self.delta is not None:
            return 0.0
        sample = np.sort(np.random.default_rng(0).permutation(len(rows.y))[:_MAX_PILOT_ROW_COUNT])
        return estimate_huber_delta(_create_dataset(rows.select_rows(sample)), self.fit_intercept)

    def _create_loss(self, baseline: Floats, scale: float, default_delta: float) -> OnlineLoss:
        delta = default_delta if self.delta is None else validation.validate_number("delta", self.delta, positive=True)
        losses = {"squared": SquaredL2(0.5), "huber": Huber(delta), "quantile": Pinball(self._read_quantile())}
        loss = losses[validation.validate_choice("loss", self.loss, losses)]

        def estimate_distances(scores: Floats, y: Floats) -> Floats:
            # The gradient of a smooth loss vanishes as the fit improves. For a nonsmooth loss, the step size must.
            distances = np.abs(y - baseline) if loss.traits.is_smooth else 1.5 * np.abs(y - scores)
            if isinstance(loss, Huber):  # On a scale far above delta, the loss is nonsmooth too.
                distances = np.minimum(distances, 1.5 * np.abs(y - scores).clip(max=scale) + 2 * delta)
            limit = np.inf if loss.traits.is_quadratic else 5 * (scale + np.abs(scores - baseline))
            return np.minimum(distances, limit)  # Outliers must not set the step size of a robust loss.

        return OnlineLoss(lambda scores, y: -loss.compute_subgradient(y - scores), estimate_distances)


def _compute_logistic_gradients(scores: Floats, y: Floats) -> Floats:
    return (Softplus().compute_subgradient(scores) if y.shape[1] == 1 else compute_probabilities(scores)) - y


def _compute_hinge_subgradients(scores: Floats, y: Floats) -> Floats:
    signs = 2 * y - 1
    return signs * Hinge().compute_subgradient(signs * scores)


class OnlineClassifier(_OnlineModel, LinearClassifier):
    """Penalized classification by stochastic proximal steps, for a data stream. It has no ``dual_gap_``.

    Approaches the minimum of the mean loss over all rows so far, plus the elastic-net penalty of `OnlineRegressor`.

    Parameters
    ----------
    loss : {"logistic", "hinge"}, default="logistic"
        For three classes or more, the first is multinomial and the second one-versus-rest.
    alpha : float, default=None
        The weight of the penalty. None estimates the default of `LogisticLasso` from the first batch.
    l1_ratio : float, default=1.0
        The fraction of the penalty that is L1, in [0, 1]. The rest is ridge.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights of each class. ``partial_fit`` needs a dict.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept.
    penalty_factor : array-like of shape (n_features,) or mapping, default=None
        A non-negative multiplier of each feature's penalty. Zero leaves the feature unpenalized.
    positive : bool, default=False
        Whether the coefficients must be non-negative.
    bounds : tuple of (lower, upper), default=None
        Bounds on ``coef_``, which hold exactly. Each is None, a number, an array of shape (n_features,), or a mapping
        or Series keyed by column name.
    n_passes : int, default=1
        The number of passes of ``fit`` over its rows. ``partial_fit`` makes one.
    random_state : int, RandomState or None, default=0
        Seeds the shuffling of each batch.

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
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names for a data frame, otherwise indices.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    n_features_in_ : int
        The number of features seen by `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if ``X`` is a data frame with string names.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import OnlineClassifier
    >>> X = np.random.default_rng(0).standard_normal((200, 2))
    >>> model = OnlineClassifier().partial_fit(X, X[:, 0] > 0, classes=[False, True])
    >>> model.predict([[2.0, 0.0], [-2.0, 0.0]])
    array([ True, False])
    """

    def __init__(
        self,
        loss: str = "logistic",
        *,
        alpha: float | None = None,
        l1_ratio: float = 1.0,
        class_weight: Any = None,
        fit_intercept: bool = True,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        n_passes: int = 1,
        random_state: Any = 0,
    ) -> None:
        self._store_parameters(locals())

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the model with one batch of any size. If this raises, the model is unchanged.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The targets.
        classes : array-like, default=None
            Every label that will occur. The first call requires it.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights, relative to those of all other rows of the stream.

        Returns
        -------
        self
        """
        previous = getattr(self, "classes_", None)
        if previous is None and classes is None:
            raise ValueError("classes must be given on the first call of partial_fit: every label that will occur")
        classes = previous if classes is None else np.unique(move_to_host(classes))
        if previous is not None and not np.array_equal(classes, previous):
            raise ValueError(f"classes must stay {previous.tolist()}, as on the first call, got {classes.tolist()}")
        if len(classes) < 2:
            raise ValueError(f"classes must hold at least two labels, got {classes.tolist()}")
        if isinstance(self.class_weight, str):
            raise ValueError("class_weight must be a dict for partial_fit, since one batch cannot show the balance")
        return self._partial_fit(X, y, sample_weight, classes=classes)

    def _fit_batch(
        self, X: Any, y: Any, weights: Any, state: _FitState | None, epochs: int, classes: Any = None
    ) -> Dataset:
        data = self._read_batch(X, lambda X: read_labels(X, y, weights, self.class_weight, classes), state)
        outputs = np.arange(len(data.classes)) if len(data.classes) > 2 else 1
        self.coef_, self.intercept_ = self._run_epochs(data, 1.0 * (data.y[:, None] == outputs), state, epochs)
        self.classes_, self._output_names = data.classes, list(map(str, data.classes[-len(self.coef_) :]))
        self._ratio_name = LOSS.ratio_name if self.loss == "logistic" else None
        return data

    def _estimate_intercepts(self, rows: SampleBatch) -> Floats:
        count = len(rows.y)
        priors = (count * np.average(rows.y, 0, rows.weights) + 1) / (count + 2)  # Positive for an unseen class.
        return np.log(priors / (1 - priors) if len(priors) == 1 else priors) * (self.loss == "logistic")

    def _create_loss(self, baseline: Floats, scale: float, default_delta: float) -> OnlineLoss:
        if validation.validate_choice("loss", self.loss, ("logistic", "hinge")) == "hinge":
            return OnlineLoss(_compute_hinge_subgradients, lambda _, y: np.ones_like(y))
        # This loss flattens as the scores grow, so the steps grow with them, within a bound that keeps them stable.
        return OnlineLoss(_compute_logistic_gradients, lambda scores, _: 1 + np.abs(scores - baseline).clip(max=10) / 2)

    predict_proba = available_if(lambda model: model.loss == "logistic")(LogisticLasso.predict_proba)
