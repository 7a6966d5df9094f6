"""Selection of alpha by cross-validation."""

from __future__ import annotations

import copy
import numbers
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.metrics import check_scoring
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from proxkit.core import validation
from proxkit.core.labels import require_same_row_order
from proxkit.core.types import Floats
from proxkit.design.sparse import convert_to_canonical_csc
from proxkit.estimators.base import LinearModel, PathEstimator, require_path_estimator
from proxkit.estimators.coefficients import build_coefficient_table
from proxkit.estimators.cv_curve import CVCurves, needs_smaller_alphas, summarize_folds
from proxkit.estimators.folds import FoldRunner, ScoredPath, find_unattained_alphas, make_folds, select_worker_count
from proxkit.glm.data import Dataset, is_partitioned, record_features
from proxkit.glm.path_solution import ConvergenceFailure, report_convergence_failures
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.reductions import sum_subset_weights
from proxkit.glm.scales import PenaltyScales, make_alpha_grid
from proxkit.losses.base import Family

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_EXTENSION_LENGTH = 20  # Alphas added at a time to a default grid.


class _Refit(NamedTuple):
    estimator: Any
    selection_frequency: Floats
    failures: list[ConvergenceFailure]


def _expose_if_available(method: str) -> Any:
    return available_if(lambda model: hasattr(model._get_prototype(), method))


class CVEstimator(LinearModel, ABC):
    """Cross-validates the paths of one or more candidates, then refits the best on all rows."""

    @abstractmethod
    def _create_candidates(self) -> list[PathEstimator]:
        """Estimators that differ in their penalty alone."""

    @abstractmethod
    def _get_prototype(self) -> Any:
        """An estimator of the candidates' class, for tags and available methods. It validates no parameter."""

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, offset: Any = None, **fit_params: Any
    ) -> Self:
        """Select alpha by cross-validation, and refit on all rows.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The training data. It is never modified. A frame may have text, categories and missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets or class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample, in both the fits and the scores.
        groups : array-like of shape (n_samples,), default=None
            Group labels of the samples. If ``cv`` is None or a number, each group stays within one fold; a splitter
            receives them.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.
        **fit_params : dict
            Other arguments of the estimator's ``fit`` that have one entry per sample.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        rule = validation.validate_choice("rule", self.rule, ("min", "1se"))
        candidates = self._create_candidates()
        require_same_row_order(X=X, y=y, groups=groups)
        data = candidates[0]._prepare_forwarded_data(X, y, sample_weight, offset, **fit_params)
        problems = _create_problems(candidates, data)
        scales = list(map(PenaltyScales, problems))
        curves = self._cross_validate(candidates[0], problems, scales, groups)

        best, min_index, one_se_index = curves.find_minimum()
        indices = {"min": min_index, "1se": one_se_index}
        refits = {}
        for index in sorted(set(indices.values()), key=indices[rule].__eq__):  # The last one counts all rounds.
            refits[index] = _refit(candidates[best], problems[best], X, curves, (best, index))
        self._refits = {name: refits[index] for name, index in indices.items()}

        self._store_estimator(self._refits[rule].estimator)
        self._store_curves(curves, problems[0].settings.family)
        self.alpha_min_, self.alpha_1se_ = curves.alphas[best, [min_index, one_se_index]].tolist()
        self.selection_frequency_ = self._refits[rule].selection_frequency
        self._best_candidate_index, self._is_sparse = best, scales[best].is_sparse
        failures = [failure for fold in curves.paths for path in fold for failure in path.failures]
        if not problems[0].settings.concavity.is_convex:  # A flat penalty lets the end of most paths separate classes.
            failures = [
                failure for failure in failures if failure.status != "unattained" or failure.alpha >= self.alpha_
            ]
        report_convergence_failures(failures + self._refits[rule].failures, problems[0].settings.tol)
        return self

    def _create_fold_runner(self, estimator: PathEstimator, problem: GLMProblem, groups: Any) -> FoldRunner:
        split_rows, runner_class = make_folds, FoldRunner
        if is_partitioned(problem.data):
            from proxkit.estimators.partitioned_folds import PartitionedFoldRunner, make_partitioned_folds

            if self.scoring is not None:
                raise ValueError("scoring must be None on partitioned data, since a scorer needs all rows at once")
            split_rows, runner_class = make_partitioned_folds, PartitionedFoldRunner
        folds = split_rows(self.cv, problem.data, groups, getattr(self, "random_state", None))
        scorer = None if self.scoring is None else check_scoring(estimator, self.scoring)
        worker_count, verbose = select_worker_count(self.n_jobs, problem), bool(getattr(self, "verbose", False))
        return runner_class(estimator, problem, folds, scorer, worker_count, verbose)

    def _cross_validate(
        self, estimator: PathEstimator, problems: list[GLMProblem], scales: list[PenaltyScales], groups: Any
    ) -> CVCurves:
        """Score each candidate's path on each fold. A default grid grows while a smaller alpha may score better."""
        alphas = 100 if self.alphas is None else self.alphas
        grids = np.array([make_alpha_grid(scale, alphas, self.eps) for scale in scales])
        runner = self._create_fold_runner(estimator, problems[0], groups)
        data, settings = runner.problem.data, [problem.settings for problem in problems]
        paths = runner.run_folds(settings, grids)
        if self.scoring is not None and data.class_weights is not None:  # A scorer does not use the class weights.
            data = data._replace(weights=data.weights / data.class_weights[data.y])
        fold_weights, losses = sum_subset_weights(data, [fold.test for fold in runner.folds]), _stack_losses(paths)
        while (self.alphas is None and self.eps is None) and any(
            needs_smaller_alphas(scale, grids[i], [fold[i] for fold in paths], fold_weights)
            for i, scale in enumerate(scales)
        ):
            extension = grids[:, -1:] * (grids[:, -1:] / grids[:, -2:-1]) ** np.arange(1, _GRID_EXTENSION_LENGTH + 1)
            new_paths = runner.run_folds(settings, extension, paths)
            paths = [list(map(ScoredPath.concatenate, old, new)) for old, new in zip(paths, new_paths, strict=True)]
            grids, losses = np.hstack([grids, extension]), _stack_losses(paths)
        return CVCurves(grids, paths, *summarize_folds(losses, fold_weights, data.weights.sum()))

    def _store_estimator(self, estimator: PathEstimator) -> None:
        """Replace all fitted attributes by those of ``estimator``."""
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        for name in [name for name in vars(estimator) if name.endswith("_")]:
            setattr(self, name, getattr(estimator, name))
        self.estimator_, self._encoder = estimator, estimator._encoder

    def _store_curves(self, curves: CVCurves, family: Family) -> None:
        rows = 0 if len(curves.alphas) == 1 else slice(None)  # A single candidate gets no candidate axis.
        self.alphas_ = curves.alphas[rows if self.alphas is None or isinstance(self.alphas, numbers.Number) else 0]
        self.cv_mean_ = (curves.mean if self.scoring is None else -curves.mean)[rows]
        self.cv_se_, self.n_splits_ = curves.standard_error[rows], len(curves.paths)
        if family.is_squared_error:
            errors = np.array([[path.errors for path in fold] for fold in curves.paths])
            self.mse_path_ = errors.transpose(1, 2, 0).squeeze()
        scorer_name = self.scoring if isinstance(self.scoring, str) else "score"
        self._score_name = family.score_name if self.scoring is None else scorer_name

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the cross-validated score and its standard error against alpha.

        The plot marks ``alpha_min_`` and ``alpha_1se_``.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        ax : matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from proxkit.plotting.paths import plot_cv

        alphas, mean, error = self._get_cv_curves()
        return plot_cv(alphas, mean, error, self.alpha_min_, self.alpha_1se_, self._score_name, ax)

    def _get_cv_curves(self) -> list[Floats]:
        """The alphas, scores and standard errors of the best candidate."""
        check_is_fitted(self, "coef_")
        curves = self.alphas_, self.cv_mean_, self.cv_se_
        return [curve[self._best_candidate_index] if curve.ndim == 2 else curve for curve in curves]

    def get_estimator(self, rule: str) -> Any:
        """Return the model, refitted on all rows, at the alpha of either rule. ``fit`` has computed both.

        Parameters
        ----------
        rule : {"min", "1se"}
            "min" is the model at ``alpha_min_``, and "1se" the model at ``alpha_1se_``.

        Returns
        -------
        estimator : estimator
            A fitted model, with its own ``predict``, ``coef_`` and ``coefficients``.
        """
        check_is_fitted(self, "coef_")
        refit = self._refits[validation.validate_choice("rule", rule, ("min", "1se"))]
        if refit.estimator is not self.estimator_:  # `fit` has warned about that one.
            report_convergence_failures(refit.failures, refit.estimator.tol)
        return refit.estimator

    def coefficients(
        self, rule: str | None = None, *, selected_only: bool = False, include_intercept: bool = False
    ) -> Any:
        """Return the coefficients as a frame, with a row per numeric column and per level of a factor.

        Parameters
        ----------
        rule : {"min", "1se"}, default=None
            The rule that selects alpha. None is that of ``estimator_``.
        selected_only : bool, default=False
            Whether to list only the columns that have a non-zero coefficient.
        include_intercept : bool, default=False
            Whether to start with a row for the intercept, whose ``feature`` is "(intercept)".

        Returns
        -------
        table : frame
            The table of the refitted model, and a column ``selection_frequency``: the fraction of the folds in which
            the coefficient is not zero.
        """
        estimator = self._get_best_estimator() if rule is None else self.get_estimator(rule)
        frequency = self.selection_frequency_ if rule is None else self._refits[rule].selection_frequency
        return build_coefficient_table(estimator, selected_only, include_intercept, frequency)

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self, "coef_")
        return self.estimator_

    def predict(self, X: Any, offset: Any = None) -> Any:
        """Predict with ``estimator_``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions; a lazy Dask array if ``X`` is a Dask collection.
        """
        return self._get_best_estimator().predict(X, **({} if offset is None else {"offset": offset}))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, **params: Any) -> float:
        """Return the score of ``estimator_``, which does not depend on ``scoring``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets or class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.
        **params : dict
            Other arguments of ``estimator_.score``, such as ``trials``.

        Returns
        -------
        score : float
            R^2, D^2 or the accuracy, as ``estimator_.score`` defines it.
        """
        options = {} if offset is None else {"offset": offset}
        return float(self._get_best_estimator().score(X, y, sample_weight, **options, **params))

    @_expose_if_available("decision_function")
    def decision_function(self, X: Any, offset: Any = None) -> Floats:
        """Return the class scores of ``estimator_``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            One column per class; with two classes, only the score of ``classes_[1]``.
        """
        return self._get_best_estimator().decision_function(X, offset)

    @_expose_if_available("predict_proba")
    def predict_proba(self, X: Any, offset: Any = None) -> Floats:
        """Predict the class probabilities with ``estimator_``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            One column per class, in the order of ``classes_``.
        """
        return self._get_best_estimator().predict_proba(X, offset)

    @_expose_if_available("predict_log_proba")
    def predict_log_proba(self, X: Any, offset: Any = None) -> Floats:
        """Predict the logarithms of the class probabilities with ``estimator_``.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Dask collection} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor, such as the log of each row's exposure under a log link.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            One column per class, in the order of ``classes_``.
        """
        return self._get_best_estimator().predict_log_proba(X, offset)

    @_expose_if_available("predict_survival")
    def predict_survival(self, X: Any, times: Any = None, offset: Any = None, strata: Any = None) -> Floats:
        """Predict survival probabilities with ``estimator_``, as in `CoxLasso.predict_survival`.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.
        times : float or array-like of shape (n_times,), default=None
            The times. None means ``event_times_``.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of the linear predictor.
        strata : label or array-like of shape (n_samples,), default=None
            The stratum of all rows or of each row, if ``fit`` had strata.

        Returns
        -------
        survival : ndarray of shape (n_samples, n_times), or (n_samples,) for a scalar ``times``
            The probability of no event up to each time.
        """
        return self._get_best_estimator().predict_survival(X, times, offset, strata)

    def get_metadata_routing(self) -> Any:
        """The metadata requests. Unless set explicitly, ``fit`` requests ``groups`` if the splitter does."""
        request = super().get_metadata_routing()
        if request.fit.requests.get("groups") is None:
            request = copy.deepcopy(request)
            has_groups = hasattr(self.cv, "split") and get_routing_for_object(self.cv).consumes("split", ["groups"])
            request.fit.add_request(param="groups", alias=bool(has_groups))
        return request

    def __sklearn_tags__(self) -> Any:
        model = self._get_prototype()
        return get_tags(model) if isinstance(model, PathEstimator) else super().__sklearn_tags__()


class PathCV(CVEstimator):
    """Select the ``alpha`` of any proxkit linear model by cross-validation.

    It computes the regularization path on each fold, and refits the selected alpha on all rows.

    Parameters
    ----------
    estimator : estimator
        A proxkit model that has a regularization path, such as ``Lasso(standardize=True)``. Its own ``alpha`` is
        ignored, and it is not modified.
    cv : int, cross-validation splitter or iterable of splits, default=None
        None is five seeded, shuffled folds, stratified for a classifier, and grouped if ``fit`` gets ``groups``. Other
        values have their scikit-learn meaning.
    rule : {"min", "1se"}, default="min"
        "min" selects the alpha with the best score, and "1se" the largest alpha whose score is within one standard
        error of the best.
    scoring : str or callable, default=None
        A scikit-learn scorer or its name, for which higher is better. None is the model's own loss (the mean squared
        error for least squares), for which lower is better. It must be None on partitioned data.
    n_jobs : int, default=None
        The number of threads for the folds; -1 is one per CPU. None is the BLAS thread limit, or 1 for small data.
    alphas : int or array-like, default=None
        The alphas to try, or the length of a geometric grid from ``alpha_max``, the smallest alpha at which all
        penalized coefficients are zero. None is a grid of 100, which, if ``eps`` is also None, is extended while a
        smaller alpha may score better.
    eps : float, default=None
        The ratio of the smallest alpha of a grid to ``alpha_max``. None is 1e-2 with more features than samples and
        1e-3 otherwise, or less if a ridge term would still dominate there in the units of the data.

    Attributes
    ----------
    alpha_ : float
        The alpha that ``rule`` selected.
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
        The mean squared error on each test fold. Defined only for least squares.
    n_splits_ : int
        The number of folds.
    selection_frequency_ : ndarray of shape (n_features,)
        The fraction of the folds that selected each feature at ``alpha_``, with one entry per column of ``coef_``.
    estimator_ : estimator
        The estimator with the selected parameters, refitted on all rows.
    coef_ : ndarray of shape (n_features,) or (n_outputs, n_features)
        The coefficients of ``estimator_``. Its other fitted attributes, such as ``delta_``, are also copied.
    intercept_ : float or ndarray of shape (n_outputs,)
        The intercept of ``estimator_``.
    dual_gap_ : float, ndarray or None
        The duality gap of ``estimator_``.
    stationarity_ : float or None
        That of ``estimator_``, if it has the parameter ``gamma``.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels. Defined only for a classifier.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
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

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Lasso, PathCV
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 5))
    >>> y = 2 * X[:, 0] - X[:, 1] + 0.5 * rng.standard_normal(100)
    >>> search = PathCV(Lasso(standardize=True), rule="1se").fit(X, y)
    >>> search.selected_
    array([0, 1])
    >>> search.estimator_.alpha == search.alpha_
    True
    """

    def __init__(
        self,
        estimator: Any,
        cv: Any = None,
        rule: str = "min",
        scoring: Any = None,
        n_jobs: int | None = None,
        *,
        alphas: Any = None,
        eps: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    @property
    def penalty(self) -> str:
        """Whether the fit selects features, as "l1" or "l2". ``SelectFromModel`` derives its threshold from it."""
        return "l1" if self._is_sparse else "l2"

    def _create_candidates(self) -> list[PathEstimator]:
        return [require_path_estimator(self.estimator)]

    def _get_prototype(self) -> Any:
        return self.estimator


def _create_problems(candidates: list[PathEstimator], data: Dataset) -> list[GLMProblem]:
    """One problem per candidate. They share one design."""
    if data.y.shape[1:] == (1,) and get_tags(candidates[0]).target_tags.single_output:  # As in scikit-learn.
        data = data._replace(y=data.y[:, 0])
    if sp.issparse(data.X):
        data = data._replace(X=convert_to_canonical_csc(data.X))
    first = candidates[0]._create_problem(data)
    return [first, *(first.replace_settings(other._read_settings(data)) for other in candidates[1:])]


def _refit(candidate: PathEstimator, problem: GLMProblem, X: Any, curves: CVCurves, point: tuple[int, int]) -> _Refit:
    """A clone of ``candidate``, fitted on all rows at ``point``: the indices of the candidate and of the alpha."""
    alpha, support_counts = float(curves.alphas[point]), np.zeros(problem.data.X.shape[1])
    for fold in curves.paths:
        start = fold[point[0]].get_coef(point[1], problem.data)  # The last fold's solution is the warm start.
        support_counts += start.any(axis=0)
    solution = problem.solve_path(np.array([alpha]), start)
    estimator = clone(candidate).set_params(**candidate._get_alpha_parameters(alpha, problem.data))
    if problem.settings.relax and find_unattained_alphas(solution.failures):  # The same fallback as in the folds.
        estimator.set_params(relax=False)
        solution = problem.replace_settings(problem.settings._replace(relax=False)).solve_path(np.array([alpha]), start)
    record_features(estimator, X, problem.data)
    estimator._store_solution(solution, 0, alpha, problem)
    return _Refit(estimator, support_counts / len(curves.paths), solution.failures)


def _stack_losses(paths: list[list[ScoredPath]]) -> Floats:
    """The losses as (candidates, alphas, folds), where lower is better."""
    losses = np.array([[path.losses for path in fold] for fold in paths])
    if not np.isfinite(losses).all():
        raise ValueError("scoring is not finite on some fold; use larger folds or another score")
    return losses.transpose(1, 2, 0)
