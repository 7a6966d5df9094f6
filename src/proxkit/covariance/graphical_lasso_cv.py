"""The `GraphicalLassoCV` estimator."""

import functools
import math
import numbers
from typing import Any, Self

import joblib
import numpy as np
from sklearn import get_config
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from proxkit.core import validation
from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.threads import get_thread_count, limit_blas_threads, map_threads
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.covariance.base import BaseGraphicalLasso, compute_sample_covariance, regularize_constant_columns
from proxkit.covariance.solution import Options, solve_graphical_lasso
from proxkit.engines.graphical_lasso.engine import NoSolutionError

_GRID_RATIO = 0.01  # The smallest alpha of a grid over its largest, in the first round and in each extension.
_MIN_THREADED_FEATURES = 30
_DEFAULT_FOLD_COUNT = 5

type _Split = tuple[Indices, Indices]


class GraphicalLassoCV(BaseGraphicalLasso):
    """`GraphicalLasso` with the ``alpha`` that maximizes the cross-validated log-likelihood, as in scikit-learn.

    Parameters
    ----------
    alphas : int or array-like, default=4
        The number of alphas in each round of the grid search, at least 2; or the positive alphas to try. The first
        grid descends from the smallest alpha that gives no edge to a hundredth of it.
    n_refinements : int, default=4
        The number of rounds, each of which refines the grid around the best alpha. Unused with explicit ``alphas``.
    cv : int, splitter, iterable or None, default=None
        The folds, as in scikit-learn. None means five consecutive folds.
    n_jobs : int or None, default=None
        Number of threads for the folds. None means as many as BLAS may use.
    tol : float, default=1e-4
        Largest accepted ``dual_gap_``, relative to the objective of the standardized variables. That magnitude is
        clipped to lie between 1 and the number of variables.
    enet_tol, mode, eps
        Accepted for compatibility with scikit-learn, and without effect.
    max_iter : int, default=100
        Maximum number of iterations. Each has up to ``min(max_iter, 20)`` sweeps over the columns, and computes a gap.
    verbose : bool or int, default=False
        Whether to print the objective and the gap of each iteration, and the best alpha of each round.
    assume_centered : bool, default=False
        Whether the mean is known to be zero.

    Attributes
    ----------
    alpha_ : float
        The selected alpha.
    cv_results_ : dict of ndarray
        ``alphas`` in decreasing order, and their log-likelihoods in ``split0_test_score`` and so on,
        ``mean_test_score`` and ``std_test_score``. The last alpha is 0, for comparison only; its score is ``-inf``
        if the sample covariance is singular.
    precision_ : ndarray of shape (n_features, n_features)
        The symmetric positive definite estimate, with exact zeros.
    covariance_ : ndarray of shape (n_features, n_features)
        The inverse of ``precision_``, computed on first access.
    partial_correlation_ : ndarray of shape (n_features, n_features)
        The correlation of each pair of variables given all others.
    location_ : ndarray of shape (n_features,)
        The mean.
    dual_gap_ : float
        Upper bound on the objective at ``precision_`` minus its minimum.
    costs_ : list of (float, float)
        The objective plus ``2 * n_features * log(2 * pi)``, and its gap, after each iteration.
    n_iter_ : int
        Number of iterations.
    n_features_in_ : int
        Number of variables.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names. Defined only if ``X`` has column names that are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import GraphicalLassoCV
    >>> X = np.random.default_rng(0).standard_normal((500, 4))
    >>> X[:, 1] += X[:, 0]
    >>> model = GraphicalLassoCV().fit(X)
    >>> round(float(model.partial_correlation_[0, 1]), 1)
    0.7
    """

    def __init__(
        self, *, alphas: Any = 4, n_refinements: int = 4, cv: Any = None, tol: float = 1e-4, enet_tol: float = 1e-4,
        max_iter: int = 100, mode: str = "cd", n_jobs: int | None = None, verbose: bool | int = False,
        eps: float = EPS, assume_centered: bool = False,
    ) -> None:  # fmt: skip
        self.alphas, self.n_refinements, self.cv, self.tol, self.enet_tol = alphas, n_refinements, cv, tol, enet_tol
        self.max_iter, self.mode, self.n_jobs, self.verbose, self.eps = max_iter, mode, n_jobs, verbose, eps
        self.assume_centered = assume_centered

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Select ``alpha_``, and estimate the precision matrix from all samples.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The samples.
        y : array-like or None, default=None
            Passed to the splitter only.
        **params
            Passed to the splitter. If ``cv`` is None or a number, ``groups`` keeps each group within one fold.

        Returns
        -------
        self : GraphicalLassoCV
            The fitted estimator.
        """
        options, matrix = self._read_options(), self._read_matrix(X)
        if get_config()["enable_metadata_routing"]:
            params = process_routing(self, "fit", **params).splitter.split
        splits = list(_create_splitter(self.cv, params.get("groups")).split(matrix, y, **params))
        if not splits or any(len(rows) == 0 for split in splits for rows in split):
            raise ValueError("cv must give at least one split, each with training and test samples")
        location, covariance = compute_sample_covariance(matrix, self.assume_centered)
        alphas, scores = self._search_alphas(matrix, splits, float(np.abs(np.triu(covariance, 1)).max()), options)
        alpha = float(alphas[_find_best_index(scores)])
        scores = np.vstack([scores, self._score_alphas(matrix, splits, np.zeros(1), options)[0]])
        self._fit_covariance(covariance, alpha, options)
        with np.errstate(invalid="ignore"):  # The deviation of infinite scores is NaN.
            summary = {"mean_test_score": scores.mean(axis=1), "std_test_score": scores.std(axis=1)}
        split_scores = {f"split{index}_test_score": column for index, column in enumerate(scores.T)}
        self.cv_results_ = {"alphas": np.append(alphas, 0.0), **split_scores, **summary}
        self.alpha_, self.location_ = alpha, location
        return self

    def _search_alphas(
        self, X: Floats, splits: list[_Split], alpha_max: float, options: Options
    ) -> tuple[Floats, Floats]:
        """All alphas tried, in decreasing order, and their scores with a column per fold."""
        round_count = validation.validate_integer("n_refinements", self.n_refinements)
        if isinstance(self.alphas, numbers.Integral):
            count = validation.validate_integer("alphas", self.alphas, min_value=2)
            grid = (alpha_max or 1.0) * np.geomspace(1, _GRID_RATIO, count)
        else:
            grid, round_count = validation.validate_array("alphas", self.alphas, real=True, infinite=True), 1
            if grid.ndim != 1 or not grid.size or (grid <= 0).any():
                raise ValueError(f"alphas must be an integer or a list of positive numbers, got {self.alphas!r}")
            grid = np.sort(grid.astype(np.float64))[::-1]
        alphas, scores, failure_count = np.zeros(0), np.zeros((0, len(splits))), 0
        for round_index in range(round_count):
            if round_index:
                grid = _refine_grid(alphas, _find_best_index(scores), len(grid))
            new_scores, new_failure_count = self._score_alphas(X, splits, grid, options)
            alphas, failure_count = np.append(alphas, grid), failure_count + new_failure_count
            order = np.argsort(-alphas, kind="stable")
            alphas, scores = alphas[order], np.vstack([scores, new_scores])[order]
            if self.verbose:
                print(f"[GraphicalLassoCV] Round {round_index + 1}: best alpha {alphas[_find_best_index(scores)]:.4g}")
        if failure_count:
            warn_unconverged(
                f"GraphicalLassoCV: {failure_count} of {scores.size} fits to the folds missed tol={options.tol:g}: "
                "raise max_iter or tol, or standardize the columns."
            )
        return alphas, scores

    def _score_alphas(self, X: Floats, splits: list[_Split], alphas: Floats, options: Options) -> tuple[Floats, int]:
        """The scores with a column per fold, and the number of fits that did not converge."""
        if self.n_jobs is not None:
            thread_count = joblib.effective_n_jobs(self.n_jobs)
        else:
            thread_count = get_thread_count() if X.shape[1] >= _MIN_THREADED_FEATURES else 1
        options = options._replace(keeps_warm_start=len(alphas) > 1)
        score_fold = functools.partial(_score_fold, X, alphas, options, self.assume_centered)
        with limit_blas_threads():
            scores, failure_counts = zip(*map_threads(score_fold, splits, thread_count), strict=True)
        return np.column_stack(scores), sum(failure_counts)

    def get_metadata_routing(self) -> MetadataRouter:
        """Route the metadata of ``fit`` to the splitter."""
        mapping = MethodMapping().add(caller="fit", callee="split")
        return MetadataRouter(owner=self).add(splitter=check_cv(self.cv), method_mapping=mapping)


def _create_splitter(cv: Any, groups: Any) -> Any:
    if groups is None or not (cv is None or isinstance(cv, numbers.Integral)):
        return check_cv(cv)
    return GroupKFold(max(min(_DEFAULT_FOLD_COUNT, len(np.unique(groups))), 2) if cv is None else cv)


def _score_fold(
    X: Floats, alphas: Floats, options: Options, assume_centered: bool, split: _Split
) -> tuple[Floats, int]:
    """The test log-likelihoods along a warm-started path of decreasing ``alphas``, and the number of failures."""
    location, covariance = compute_sample_covariance(X[split[0]], assume_centered)
    test = X[split[1]] - location
    # The arbitrary variance of a constant column would add a huge term that is the same for every alpha.
    test[:, regularize_constant_columns(covariance)] = 0.0
    if alphas[0] > 0 and not assume_centered and len(test) > 1:  # scikit-learn's convention.
        test -= test.mean(axis=0)
    scores, failure_count, start = np.full(len(alphas), -np.inf), 0, None
    for index, alpha in enumerate(alphas.tolist()):
        try:
            solution = solve_graphical_lasso(covariance, alpha, options, start)
        except NoSolutionError:
            break
        scores[index] = solution.compute_log_likelihood(test)
        failure_count += solution.status != "converged"
        start = solution.build_warm_start(alpha) if options.keeps_warm_start and solution.blocks else None
    return scores, failure_count


def _find_best_index(scores: Floats) -> int:
    """Ties go to the smallest alpha, as in scikit-learn."""
    means = scores.mean(axis=1)
    return 0 if means.max() == -math.inf else len(means) - 1 - int(means[::-1].argmax())


def _refine_grid(alphas: Floats, best_index: int, count: int) -> Floats:
    """``count`` alphas strictly between the neighbors of the best one, or below it if it is the smallest."""
    if best_index == len(alphas) - 1:
        upper, lower = alphas[-1], _GRID_RATIO * alphas[-1]
    else:
        upper, lower = alphas[max(best_index - 1, 0)], alphas[best_index + 1]
    return np.geomspace(upper, lower, count + 2)[1:-1]
