"""`PathCV` for the lasso, the elastic net and logistic regression, with scikit-learn's names."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from proxkit.core.arrays import move_to_host
from proxkit.estimators.base import PathEstimator
from proxkit.estimators.cv import CVEstimator
from proxkit.estimators.lasso import ElasticNet, Lasso
from proxkit.estimators.logistic import LogisticLasso
from proxkit.glm.settings import MAX_ITER

_FORWARDED_PARAMETERS = (
    "groups", "class_weight", "fit_intercept", "standardize", "penalty_factor", "positive", "bounds", "relax", "tol",
    "max_iter", "penalty", "gamma",
)  # fmt: skip


# The classes here only declare parameters. `CVEstimator.fit` runs the cross-validation and refits `_estimator_class`.
class _LinearModelCV(CVEstimator):
    """A `CVEstimator` that takes the estimator's parameters directly, and has one candidate per ``l1_ratio``."""

    _estimator_class: type[PathEstimator]

    def _get_prototype(self) -> PathEstimator:
        return self._estimator_class()

    def _create_candidates(self) -> list[PathEstimator]:
        parameters = {name: getattr(self, name) for name in _FORWARDED_PARAMETERS if hasattr(self, name)}
        if not hasattr(self, "l1_ratio"):
            return [self._estimator_class(**parameters)]
        if not (ratios := np.ravel(move_to_host(self.l1_ratio)).tolist()):
            raise ValueError("l1_ratio must not be empty")
        return [self._estimator_class(l1_ratio=ratio, **parameters) for ratio in ratios]

    @property
    def l1_ratio_(self) -> float:
        return self.estimator_.l1_ratio


class LassoCV(RegressorMixin, _LinearModelCV):
    """`Lasso` with ``alpha`` selected by cross-validation.

    It computes the regularization path on each fold, and refits the selected alpha on all rows.

    Parameters
    ----------
    alphas : int or array-like, default=None
        The alphas to try, or the length of a geometric grid from ``alpha_max``, the smallest alpha at which all
        penalized coefficients are zero. None is a grid of 100, which, if ``eps`` is also None, is extended while a
        smaller alpha may score better.
    eps : float, default=None
        The ratio of the smallest alpha of a grid to ``alpha_max``. None is 1e-2 with more features than samples and
        1e-3 otherwise, or less if a ridge term would still dominate there in the units of the data.
    cv : int, cross-validation splitter or iterable of splits, default=None
        None is five seeded, shuffled folds, stratified for a classifier. Other values have their scikit-learn meaning.
    rule : {"min", "1se"}, default="min"
        "min" selects the alpha with the best score, and "1se" the largest alpha whose score is within one standard
        error of the best.
    scoring : str or callable, default=None
        A scikit-learn scorer or its name, for which higher is better. None is the model's own loss (the mean squared
        error for least squares), for which lower is better. It must be None on partitioned data.
    n_jobs : int, default=None
        The number of threads for the folds; -1 is one per CPU. None is the BLAS thread limit, or 1 for small data.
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
    tol : float, default=1e-6
        The largest accepted ``dual_gap_``, relative to the objective. A fit that does not reach it emits a
        ``ConvergenceWarning``.
    max_iter : int or None, default=10000
        The maximum number of iterations per alpha; None is the default. An iteration is one Newton step, or a few
        epochs of coordinate descent and conjugate gradient steps.
    random_state : int, RandomState instance or None, default=None
        The seed of the default folds; None is 0. It has no effect if ``cv`` is given.
    verbose : bool or int, default=False
        Whether to show a progress bar.
    precompute : bool, "auto" or array-like, default="auto"
        Ignored. Accepted for compatibility with scikit-learn.
    copy_X : bool, default=True
        Ignored. Accepted for compatibility with scikit-learn. ``X`` is never modified.
    selection : str, default="cyclic"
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
        The alpha that ``rule`` selected.
    dual_gap_ : float or ndarray of shape (n_targets,)
        The duality gap: an upper bound on the objective minus its minimum.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
    n_iter_ : int or list of int
        The number of iterations; a list if several outputs are fitted independently.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names if ``feature_names_in_`` is defined, else indices.
    alpha_min_ : float
        The alpha with the best cross-validated score.
    alpha_1se_ : float
        The largest alpha whose score is within one standard error of the best.
    alphas_ : ndarray of shape (n_alphas,)
        The grid, in decreasing order.
    cv_mean_ : ndarray of shape (n_alphas,)
        The mean score over the folds, each weighted by its total sample weight. It selected alpha, so it is an
        optimistic estimate of the test score.
    cv_se_ : ndarray of shape (n_alphas,)
        The standard error of ``cv_mean_``.
    mse_path_ : ndarray of shape (n_alphas, n_splits)
        The mean squared error on each test fold.
    n_splits_ : int
        The number of folds.
    selection_frequency_ : ndarray of shape (n_features,)
        The fraction of the folds that selected each feature at ``alpha_``.
    estimator_ : estimator
        The estimator with the selected parameters, refitted on all rows.
    l1_ratio_ : float
        Always 1.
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
    >>> from proxkit import LassoCV
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 5))
    >>> y = 2 * X[:, 0] - X[:, 1] + 0.5 * rng.standard_normal(100)
    >>> model = LassoCV(rule="1se").fit(X, y)
    >>> model.selected_
    array([0, 1])
    >>> model.alpha_1se_ > model.alpha_min_
    True
    """

    path, _estimator_class = Lasso.path, Lasso
    score = CVEstimator.score

    def __init__(
        self,
        *,
        alphas: Any = None,
        eps: float | None = None,
        cv: Any = None,
        rule: str = "min",
        scoring: Any = None,
        n_jobs: int | None = None,
        penalty: str = "lasso",
        gamma: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        random_state: Any = None,
        verbose: int = False,
        precompute: Any = "auto",
        copy_X: bool = True,
        selection: str = "cyclic",
    ) -> None:
        self._store_parameters(locals())


class ElasticNetCV(RegressorMixin, _LinearModelCV):
    """`ElasticNet` with ``alpha``, and optionally ``l1_ratio``, selected by cross-validation.

    It computes the regularization path on each fold, and refits the selected alpha on all rows.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
        Mixing parameter in [0, 1]: 1 is the lasso and 0 is ridge regression. With a list, cross-validation also selects
        among its values.
    alphas : int or array-like, default=None
        The alphas to try, or the length of a geometric grid from ``alpha_max``, the smallest alpha at which all
        penalized coefficients are zero. None is a grid of 100, which, if ``eps`` is also None, is extended while a
        smaller alpha may score better.
    eps : float, default=None
        The ratio of the smallest alpha of a grid to ``alpha_max``. None is 1e-2 with more features than samples and
        1e-3 otherwise, or less if a ridge term would still dominate there in the units of the data.
    cv : int, cross-validation splitter or iterable of splits, default=None
        None is five seeded, shuffled folds, stratified for a classifier. Other values have their scikit-learn meaning.
    rule : {"min", "1se"}, default="min"
        "min" selects the alpha with the best score, and "1se" the largest alpha whose score is within one standard
        error of the best.
    scoring : str or callable, default=None
        A scikit-learn scorer or its name, for which higher is better. None is the model's own loss (the mean squared
        error for least squares), for which lower is better. It must be None on partitioned data.
    n_jobs : int, default=None
        The number of threads for the folds; -1 is one per CPU. None is the BLAS thread limit, or 1 for small data.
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
    tol : float, default=1e-6
        The largest accepted ``dual_gap_``, relative to the objective. A fit that does not reach it emits a
        ``ConvergenceWarning``.
    max_iter : int or None, default=10000
        The maximum number of iterations per alpha; None is the default. An iteration is one Newton step, or a few
        epochs of coordinate descent and conjugate gradient steps.
    random_state : int, RandomState instance or None, default=None
        The seed of the default folds; None is 0. It has no effect if ``cv`` is given.
    verbose : bool or int, default=False
        Whether to show a progress bar.
    precompute : bool, "auto" or array-like, default="auto"
        Ignored. Accepted for compatibility with scikit-learn.
    copy_X : bool, default=True
        Ignored. Accepted for compatibility with scikit-learn. ``X`` is never modified.
    selection : str, default="cyclic"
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
        The alpha that ``rule`` selected.
    dual_gap_ : float or ndarray of shape (n_targets,)
        The duality gap: an upper bound on the objective minus its minimum.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
    n_iter_ : int or list of int
        The number of iterations; a list if several outputs are fitted independently.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names if ``feature_names_in_`` is defined, else indices.
    alpha_min_ : float
        The alpha with the best cross-validated score.
    alpha_1se_ : float
        The largest alpha whose score is within one standard error of the best.
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The grid, in decreasing order. An explicit grid is shared, and has no ``l1_ratio`` axis.
    cv_mean_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The mean score over the folds, each weighted by its total sample weight. It selected alpha, so it is an
        optimistic estimate of the test score.
    cv_se_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The standard error of ``cv_mean_``.
    mse_path_ : ndarray of shape (n_alphas, n_splits) or (n_l1_ratios, n_alphas, n_splits)
        The mean squared error on each test fold.
    n_splits_ : int
        The number of folds.
    selection_frequency_ : ndarray of shape (n_features,)
        The fraction of the folds that selected each feature at ``alpha_``.
    estimator_ : estimator
        The estimator with the selected parameters, refitted on all rows.
    l1_ratio_ : float
        The selected ``l1_ratio``.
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
    >>> from proxkit import ElasticNetCV
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 5))
    >>> y = 2 * X[:, 0] - X[:, 1] + 0.5 * rng.standard_normal(100)
    >>> model = ElasticNetCV(l1_ratio=[0.5, 1.0], alphas=20).fit(X, y)
    >>> model.cv_mean_.shape
    (2, 20)
    >>> model.coef_[:2].round()
    array([ 2., -1.])
    """

    path, _estimator_class = ElasticNet.path, ElasticNet
    score = CVEstimator.score

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        alphas: Any = None,
        eps: float | None = None,
        cv: Any = None,
        rule: str = "min",
        scoring: Any = None,
        n_jobs: int | None = None,
        penalty: str = "lasso",
        gamma: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        random_state: Any = None,
        verbose: int = False,
        precompute: Any = "auto",
        copy_X: bool = True,
        selection: str = "cyclic",
    ) -> None:
        self._store_parameters(locals())


class LogisticLassoCV(ClassifierMixin, _LinearModelCV):
    """`LogisticLasso` with ``alpha``, and optionally ``l1_ratio``, selected by cross-validation.

    It computes the regularization path on each fold, and refits the selected alpha on all rows. The default folds
    are stratified, and the default score is the log loss.

    Parameters
    ----------
    l1_ratio : float or list of float, default=1.0
        Mixing parameter in [0, 1]: 1 is the lasso and 0 is ridge regression. With a list, cross-validation also selects
        among its values.
    groups : array-like of shape (n_features,), mapping, list of lists or int, default=None
        Groups of features, whose norms ``sum_g sqrt(size_g) * |w_g|_2`` replace ``|w|_1``. One group label per feature,
        a mapping or Series from column name to label, lists of feature indices, or the size of consecutive groups. A
        group spans all classes, so ``groups=1`` selects the same features for each.
    class_weight : dict or "balanced", default=None
        Multiplier of the sample weights of each class. "balanced" gives all classes the same total weight.
    alphas : int or array-like, default=None
        The alphas to try, or the length of a geometric grid from ``alpha_max``, the smallest alpha at which all
        penalized coefficients are zero. None is a grid of 100, which, if ``eps`` is also None, is extended while a
        smaller alpha may score better.
    eps : float, default=None
        The ratio of the smallest alpha of a grid to ``alpha_max``. None is 1e-2 with more features than samples and
        1e-3 otherwise, or less if a ridge term would still dominate there in the units of the data.
    cv : int, cross-validation splitter or iterable of splits, default=None
        None is five seeded, shuffled folds, stratified for a classifier. Other values have their scikit-learn meaning.
    rule : {"min", "1se"}, default="min"
        "min" selects the alpha with the best score, and "1se" the largest alpha whose score is within one standard
        error of the best.
    scoring : str or callable, default=None
        A scikit-learn scorer or its name, for which higher is better. None is the log loss, for which lower is better.
        It must be None on partitioned data.
    n_jobs : int, default=None
        The number of threads for the folds; -1 is one per CPU. None is the BLAS thread limit, or 1 for small data.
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
    tol : float, default=1e-6
        The largest accepted ``dual_gap_``, relative to the objective. A fit that does not reach it emits a
        ``ConvergenceWarning``.
    max_iter : int or None, default=10000
        The maximum number of iterations per alpha; None is the default. An iteration is one Newton step, or a few
        epochs of coordinate descent and conjugate gradient steps.
    random_state : int, RandomState instance or None, default=None
        The seed of the default folds; None is 0. It has no effect if ``cv`` is given.
    verbose : bool or int, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients ``w``, in the original units of the features. With two classes, the row is for ``classes_[1]``.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercept ``b``; zero if ``fit_intercept=False``.
    alpha_ : float
        The alpha that ``rule`` selected.
    dual_gap_ : float or None
        The duality gap: an upper bound on the objective minus its minimum. It may be None if groups overlap.
    stationarity_ : float or None
        For MCP and SCAD, whose ``dual_gap_`` is None, the relative violation of the first-order conditions. ``tol``
        bounds it. None for a convex penalty.
    n_iter_ : int
        The number of iterations.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names if ``feature_names_in_`` is defined, else indices.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    alpha_min_ : float
        The alpha with the best cross-validated score.
    alpha_1se_ : float
        The largest alpha whose score is within one standard error of the best.
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The grid, in decreasing order. An explicit grid is shared, and has no ``l1_ratio`` axis.
    cv_mean_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The mean score over the folds, each weighted by its total sample weight. It selected alpha, so it is an
        optimistic estimate of the test score.
    cv_se_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        The standard error of ``cv_mean_``.
    n_splits_ : int
        The number of folds.
    selection_frequency_ : ndarray of shape (n_features,)
        The fraction of the folds that selected each feature at ``alpha_``.
    estimator_ : estimator
        The estimator with the selected parameters, refitted on all rows.
    l1_ratio_ : float
        The selected ``l1_ratio``.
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
    >>> from proxkit import LogisticLassoCV
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 5))
    >>> y = 2 * X[:, 0] - X[:, 1] + 0.5 * rng.standard_normal(100)
    >>> model = LogisticLassoCV(alphas=20).fit(X, y > 0)
    >>> model.predict([[2.0, 0, 0, 0, 0], [-2.0, 0, 0, 0, 0]])
    array([ True, False])
    """

    _estimator_class = LogisticLasso
    score = CVEstimator.score

    def __init__(
        self,
        *,
        l1_ratio: Any = 1.0,
        groups: Any = None,
        class_weight: Any = None,
        alphas: Any = None,
        eps: float | None = None,
        cv: Any = None,
        rule: str = "min",
        scoring: Any = None,
        n_jobs: int | None = None,
        penalty: str = "lasso",
        gamma: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        random_state: Any = None,
        verbose: int = False,
    ) -> None:
        self._store_parameters(locals())
