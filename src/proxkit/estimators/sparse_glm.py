"""A linear model with any loss and any penalty of the catalog."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if

from proxkit.canonical.glm import canonicalize_penalty
from proxkit.catalog.elastic_net import L1
from proxkit.core import validation
from proxkit.core.types import Floats
from proxkit.estimators.base import LinearClassifier
from proxkit.estimators.glm import GeneralizedLinearModel
from proxkit.estimators.logistic import LogisticLasso
from proxkit.functions.base import Function, require_convex
from proxkit.functions.decomposition import sum_functions
from proxkit.glm.data import Dataset, is_partitioned
from proxkit.glm.huber_delta import estimate_huber_delta
from proxkit.glm.settings import MAX_ITER, Grouping, Settings, read_bounds, read_penalty_factor, read_settings
from proxkit.losses.base import PiecewiseLinearFamily, SmoothFamily
from proxkit.terms.penalty import Penalty


def _intersect_bounds(penalty: Penalty, other: Penalty) -> Penalty:
    lower, upper = np.maximum(penalty.lower, other.lower), np.minimum(penalty.upper, other.upper)
    if (lower > upper).any():
        raise ValueError("bounds and positive are incompatible with the constraints of the penalty")
    return penalty._replace(lower=lower, upper=upper)


def _separate_constraints(settings: Settings, terms: Sequence[Function]) -> Settings:
    """Move the indicators among ``terms`` from the rescaled penalty function to the bounds or the ``constraint``."""
    penalty, constraints = settings.penalty, []
    for term in (term for term in terms if term.traits.is_indicator):
        if (record := canonicalize_penalty([term], np.zeros(len(penalty.lower)))) is None:
            constraints.append(term)
        else:
            penalty = _intersect_bounds(penalty, record[0])
    function = sum_functions([term for term in terms if not term.traits.is_indicator])
    constraint = sum_functions(constraints) if constraints else None
    return settings._replace(penalty=penalty, penalty_function=function, constraint=constraint)


def _attach_penalty(settings: Settings, function: Function, factor: Floats) -> Settings:
    """Add ``function`` of ``factor * coef``, in the form of an engine if an engine supports it."""
    zeros, family = np.zeros(len(factor)), settings.family
    terms = function.validate_input("penalty: coef_", zeros)[0].terms
    if (record := canonicalize_penalty(terms, zeros)) is not None:
        separable, labels, weights = record
        if isinstance(family, SmoothFamily) or (isinstance(family, PiecewiseLinearFamily) and not weights.any()):
            penalty = _intersect_bounds(settings.penalty, separable)
            penalty = penalty._replace(l1=separable.l1 * factor, l2=separable.l2 * factor**2)
            grouping = Grouping(np.arange(len(zeros)), labels, weights * factor, False) if weights.any() else None
            return settings._replace(penalty=penalty, grouping=grouping)
    if all(term.traits.is_indicator for term in terms):  # Nothing is rescaled, so the prox stays exact.
        return settings._replace(penalty_function=function, standardize=False)
    settings = settings._replace(penalty_function=function, penalty_factor=factor if (factor != 1).any() else None)
    is_rescaled = settings.standardize or settings.penalty_factor is not None
    return _separate_constraints(settings, terms) if is_rescaled else settings


class SparseGLM(GeneralizedLinearModel):
    """A linear model with any loss and penalty of the catalog, or your own: ``loss / n + alpha * penalty(w)``.

    A loss and a penalty that a specialized engine supports always give a ``dual_gap_``. `minimize` solves the others.

    Parameters
    ----------
    loss : str, Function, SmoothLoss or SmoothFamily, default="squared"
        A name is "squared", "logistic", "poisson", "gamma", "tweedie" (of power 1.5; see `Tweedie`), "huber", "hinge"
        or "pinball" (the median). A function of the catalog, such as ``Huber(2)``, ``Pinball(0.9)`` or
        ``EpsilonInsensitive(0.1)``, takes the residuals ``y - X w - b``. ``Hinge()`` and ``SquaredHinge()`` take the
        margins, and make a classifier.
    penalty : Function, default=None
        A function of one row of ``coef_``. It may be a sum, and hold constraints, which ``standardize`` and
        ``penalty_factor`` do not rescale. None means ``L1()``.
    alpha : float, default=None
        The weight of the penalty. None shrinks the relevant coefficients by about 1%. Pass 1 to use the penalty's own
        weights.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights of each class, for a classifier.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept.
    standardize : bool, default=False
        Whether the penalty applies to each coefficient times the standard deviation of its feature. ``coef_`` is
        always in the original units.
    penalty_factor : array-like of shape (n_features,) or mapping, default=None
        The penalty applies to each coefficient times its factor. Zero leaves the feature unpenalized.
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
    coef_ : ndarray of shape (n_features,), or (n_outputs, n_features) for a classifier
        The coefficients.
    intercept_ : float, or ndarray of shape (n_outputs,) for a classifier
        The intercept.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of a classifier.
    alpha_ : float
        The penalty weight that was used.
    dual_gap_ : float, ndarray or None
        An upper bound on the suboptimality, per one-versus-rest fit. None if the solver provides no bound.
    n_iter_ : int or list of int
        The number of iterations; a list for several one-versus-rest fits.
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
    >>> from proxkit import Huber, Simplex, SparseGLM
    >>> model = SparseGLM(Huber(1.0), Simplex(), fit_intercept=False).fit(np.eye(3), [0.8, 0.4, -0.5])
    >>> model.coef_.round(2)
    array([0.7, 0.3, 0. ])
    """

    def __init__(
        self,
        loss: Any = "squared",
        penalty: Any = None,
        *,
        alpha: float | None = None,
        class_weight: Any = None,
        fit_intercept: bool = True,
        standardize: bool = False,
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
        function, zeros = L1() if self.penalty is None else self.penalty, np.zeros(data.X.shape[1])
        if not isinstance(function, Function):
            raise ValueError(f"penalty must be a function of the catalog, such as L1(); got {function!r}")
        require_convex(function, "the penalty of SparseGLM (unlike minimize, or penalty='mcp' in Lasso)")
        if isinstance(self.loss, Function):
            require_convex(self.loss, "the loss of SparseGLM")
        family, scale_factor = self._select_family()
        if is_partitioned(data) and not family.is_row_separable:
            name = type(family).__name__
            raise ValueError(f"partitioned data need a loss that is a sum over the rows, which {name} is not")
        fit_intercept = validation.validate_bool("fit_intercept", self.fit_intercept)
        family = family.fill_default_scale(lambda: estimate_huber_delta(data, fit_intercept))
        settings = read_settings(self, family, Penalty(zeros, zeros, *read_bounds(self, data)))
        return _attach_penalty(settings._replace(scale_factor=scale_factor), function, read_penalty_factor(self, data))

    decision_function = available_if(lambda model: model._has_classes())(LinearClassifier.decision_function)
    predict_proba = available_if(lambda model: model._get_link() == "logit")(LogisticLasso.predict_proba)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.target_tags.positive_only = True, self._get_link() == "log"
        if self._has_classes():
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags
