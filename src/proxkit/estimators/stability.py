"""Stability selection on complementary pairs of subsamples.

Meinshausen and Buehlmann (2010), "Stability selection".
Shah and Samworth (2013), "Variable selection with error control: another look at stability selection".
"""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, clone
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from proxkit.core import validation
from proxkit.core.labels import check_column_labels, require_same_row_order
from proxkit.core.threads import limit_blas_threads, map_threads
from proxkit.core.types import Floats, Indices, Mask
from proxkit.design.sparse import convert_to_canonical_csc
from proxkit.estimators.base import PathEstimator, require_path_estimator
from proxkit.estimators.folds import select_worker_count
from proxkit.estimators.frames import create_fold_problem
from proxkit.estimators.lasso import Lasso
from proxkit.glm.data import Dataset, encode_labels, is_dask, record_features, require_host_matrix
from proxkit.glm.factor_groups import FactorGroupProblem
from proxkit.glm.path_solution import ConvergenceFailure, report_convergence_failures
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.scales import PenaltyScales, make_alpha_grid
from proxkit.glm.settings import Settings, read_elastic_net_settings
from proxkit.tabular.frames import get_frame_library

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A path is solved in segments, until enough features have entered. Beyond that point, noise features enter so quickly
# that a long segment would cost more than the rest of the path.
_SEGMENT_LENGTH = 12


class StabilitySelection(SelectorMixin, BaseEstimator):
    """Select the features that a sparse model selects on most halves of the data, with a bound on false selections.

    The rows are split at random into two disjoint halves, ``n_pairs`` times. Each half selects the first ``q``
    features to enter its own regularization path. A feature is kept if at least ``threshold`` of the halves select it.
    With ``p`` penalized features, the expected number of false selections is then at most
    ``q^2 / ((2 * threshold - 1) * p)``.

    The bound holds for any ``n_pairs``. It needs independent rows, or independent ``groups``. It counts each feature
    that a half selects with a probability of at most ``q / p``. That covers all irrelevant features if they are
    exchangeable and the model is no worse than random guessing, but not one that is correlated with a relevant feature.

    Parameters
    ----------
    estimator : estimator, default=None
        A proxkit model with a sparse penalty; None is ``Lasso()``. It is not modified. Its ``alpha`` and ``relax`` are
        ignored. So that no column is favored, it is standardized, and the levels of a factor form a group if its loss
        is smooth and it has an ``l1_ratio``.
    max_false_selections : float, default=1.0
        The limit on the expected number of false selections. ``q`` is the largest count that meets it.
    threshold : float, default=0.75
        The fraction of the halves that must select a feature, in (0.5, 1].
    n_pairs : int, default=50
        The number of splits. They are stratified by class, and by event for `CoxLasso`.
    random_state : int, RandomState instance or None, default=None
        The seed of the splits; None is 0.
    n_jobs : int, default=None
        The number of threads; -1 is one per CPU. None is the BLAS thread limit, or 1 for small data.

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The kept features: names if ``feature_names_in_`` is defined, else indices. They include the unpenalized ones,
        which the bound does not count.
    selection_frequency_ : ndarray of shape (n_features_in_,)
        The fraction of the halves that selected each feature. A factor of a frame is one feature.
    n_features_per_fit_ : int
        ``q``.
    false_selection_bound_ : float
        The bound on the expected number of false selections. It is at most ``max_false_selections``.
    n_features_in_ : int
        The number of features seen during ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen during ``fit``. Defined only if ``X`` is a frame whose column names are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Lasso, StabilitySelection
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((100, 50))
    >>> y = 2 * X[:, 3] - X[:, 7] + rng.standard_normal(100)
    >>> selector = StabilitySelection(Lasso(), n_pairs=20).fit(X, y)
    >>> selector.selected_, selector.false_selection_bound_
    (array([3, 7]), 1.0)
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        max_false_selections: float = 1.0,
        threshold: float = 0.75,
        n_pairs: int = 50,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator, self.max_false_selections, self.threshold = estimator, max_false_selections, threshold
        self.n_pairs, self.random_state, self.n_jobs = n_pairs, random_state, n_jobs

    def fit(self, X: Any, y: Any, groups: Any = None, **fit_params: Any) -> Self:
        """Count the selections on the subsamples.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame} of shape (n_samples, n_features)
            The training data, in host memory. It is never modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets of ``estimator``.
        groups : array-like of shape (n_samples,), default=None
            Labels of dependent rows, such as those of one patient. A split then keeps each group whole, and is not
            stratified.
        **fit_params : dict
            Other arguments of the estimator's ``fit``, such as ``sample_weight`` and ``offset``. A split keeps a
            weighted row whole.

        Returns
        -------
        self : object
            The fitted selector.
        """
        limit = validation.validate_number("max_false_selections", self.max_false_selections, positive=True)
        if not 0.5 < (threshold := validation.validate_number("threshold", self.threshold)) <= 1:
            raise ValueError(f"threshold must be above 0.5 and at most 1, got {self.threshold!r}")
        pair_count = validation.validate_integer("n_pairs", self.n_pairs)
        require_same_row_order(X=X, y=y, groups=groups)
        selector = _create_base_selector(Lasso() if self.estimator is None else self.estimator, X, y, fit_params)
        problem, is_candidate = selector.problem, selector.is_candidate
        count, bound = _select_feature_count(limit, threshold, int(is_candidate.sum()))
        halves = _draw_halves(problem.data, groups, pair_count, self.random_state)
        worker_count = select_worker_count(self.n_jobs, problem)
        with limit_blas_threads() if worker_count > 1 else contextlib.nullcontext():
            results = map_threads(lambda half: selector.select_features(half, count), halves, worker_count)
        record_features(self, X, problem.data)
        self.selection_frequency_: Floats = np.mean([mask for mask, _ in results], axis=0)
        self.n_features_per_fit_, self.false_selection_bound_, self._threshold = count, bound, threshold
        report_convergence_failures([item for _, failures in results for item in failures], problem.settings.tol)
        return self

    def _get_support_mask(self) -> Mask:
        check_is_fitted(self, "selection_frequency_")
        return self.selection_frequency_ >= self._threshold

    @property
    def selected_(self) -> Any:
        indices = self.get_support(indices=True)
        return self.feature_names_in_[indices] if hasattr(self, "feature_names_in_") else indices

    def transform(self, X: Any) -> Any:
        """Keep the selected features. A frame stays a frame, with its factors and missing values.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame} of shape (n_samples, n_features)
            The features. The columns of a frame must be those of ``fit``, in the same order.

        Returns
        -------
        X_selected : {ndarray, sparse matrix, frame} of shape (n_samples, n_selected)
            The selected columns.
        """
        if (library := get_frame_library(X)) is None:
            return super().transform(X)
        indices = self.get_support(indices=True).tolist()
        validate_data(self, X, skip_check_array=True, reset=False)
        check_column_labels(X, self._column_labels)
        return (
            X.iloc[:, indices] if library == "pandas" else X.select(indices) if library == "pyarrow" else X[:, indices]
        )

    def plot(self, ax: Axes | None = None, max_features: int = 20) -> Axes:
        """Plot the highest selection frequencies and the threshold.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. None creates a figure.
        max_features : int, default=20
            The number of features to show.

        Returns
        -------
        ax : matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from proxkit.plotting.stability import plot_selection_frequencies

        check_is_fitted(self, "selection_frequency_")
        frequencies, labels = self.selection_frequency_, self._column_labels
        indices = np.argsort(-frequencies, kind="stable")[: validation.validate_integer("max_features", max_features)]
        names = [f"x{index}" if labels is None else labels[index] for index in indices]
        return plot_selection_frequencies(names, frequencies[indices], self._threshold, self.false_selection_bound_, ax)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        return tags


class _BaseSelector(NamedTuple):
    """The selection on one subsample. Nothing that it computes depends on the other rows."""

    estimator: PathEstimator
    problem: GLMProblem
    groups_factors: bool

    def read_settings(self, data: Dataset) -> Settings:
        settings = self.estimator._read_settings(data)
        return (
            read_elastic_net_settings(self.estimator, settings.family, "columns", data)
            if self.groups_factors
            else settings
        )

    def _reduce_columns(self, values: Floats) -> Floats:
        """From an entry per encoded column to the largest for each column of ``X``."""
        encoder = self.problem.data.encoder
        if encoder is None:
            return values
        np.maximum.at(reduced := np.zeros(len(encoder.columns)), encoder.column_indices, values)
        return reduced

    @property
    def is_candidate(self) -> Mask:
        """A constant or excluded column could never be a false selection, so counting it would understate the bound."""
        return self._reduce_columns(self.problem.penalized_scales) > 0

    def select_features(self, is_included: Mask, count: int) -> tuple[Mask, list[ConvergenceFailure]]:
        """The unpenalized features, and the first ``count`` others to enter. Standardized magnitudes break ties."""
        problem = create_fold_problem(self.problem, self.problem.data.weights * is_included)
        problem = problem.replace_settings(self.read_settings(problem.data))  # A default Huber delta depends on rows.
        alphas, scales = make_alpha_grid(PenaltyScales(problem), 100, None), problem.compute_feature_scales()
        is_candidate, coef, failures = self.is_candidate, None, []
        is_selected = np.zeros(len(is_candidate), bool)
        for segment in np.split(alphas, range(_SEGMENT_LENGTH, len(alphas), _SEGMENT_LENGTH)):
            solution = problem.solve_path(segment, coef)
            for index, alpha in enumerate(segment):
                failures += [failure for failure in solution.failures if failure.alpha == alpha]
                coef = solution.get_coef(index)
                magnitudes = self._reduce_columns(np.abs(coef).max(axis=0) * scales) * ~is_selected
                new = np.flatnonzero(magnitudes * is_candidate)
                new = new[np.argsort(-magnitudes[new], kind="stable")[:count]]
                is_selected |= (magnitudes > 0) & ~is_candidate
                is_selected[new], count = True, count - len(new)
                if not count:
                    return is_selected, failures
        return is_selected, failures


def _create_base_selector(estimator: Any, X: Any, y: Any, fit_params: dict[str, Any]) -> _BaseSelector:
    estimator = clone(require_path_estimator(estimator)).set_params(standardize=True, relax=False)
    if is_dask(X):
        raise ValueError("StabilitySelection needs X in memory: pass X.compute() for Dask")
    arguments = {"sample_weight": None, "offset": None} | fit_params
    data = estimator._prepare_forwarded_data(require_host_matrix(X, "StabilitySelection"), y, **arguments)
    problem = estimator._create_problem(
        data._replace(X=convert_to_canonical_csc(data.X)) if sp.issparse(data.X) else data
    )
    if not PenaltyScales(problem).is_sparse:
        raise ValueError(f"estimator must have a penalty that sets coefficients to zero, got {estimator!r}")
    has_factors = data.encoder is not None and bool(data.encoder.factor_indices)
    groups_factors = has_factors and hasattr(estimator, "l1_ratio") and not estimator._has_groups()
    selector = _BaseSelector(estimator, problem, groups_factors)
    return (
        selector._replace(problem=FactorGroupProblem(problem.data, selector.read_settings(data)))
        if groups_factors
        else selector
    )


def _select_feature_count(limit: float, threshold: float, candidate_count: int) -> tuple[int, float]:
    """The largest ``q`` whose bound is within ``limit``, and that bound."""
    if candidate_count <= 1 <= limit or not candidate_count:
        return candidate_count, float(candidate_count)
    scale = (2 * threshold - 1) * candidate_count
    if not (count := min(math.floor(math.sqrt(limit * scale) + 1e-9), candidate_count)):
        raise ValueError(
            f"max_false_selections must be at least {1 / scale:.3g} for {candidate_count} penalized features at "
            f"threshold={threshold:g}, got {limit:g}"
        )
    return count, min(count**2 / scale, limit)


def _draw_halves(data: Dataset, groups: Any, pair_count: int, seed: Any) -> list[Mask]:
    """Pairs of disjoint row masks. Each has half of the units of each stratum, rounded down."""
    has_weight = data.weights > 0
    if groups is None:
        strata = data.y["event"] if data.y.dtype.names else data.y if data.classes is not None else 0 * data.weights
        units, strata = np.arange(has_weight.sum()), strata[has_weight]
    else:
        if np.shape(groups) != has_weight.shape:
            raise ValueError(
                f"groups must have one label for each of the {len(has_weight)} rows, got {np.shape(groups)}"
            )
        labels, units = np.unique(encode_labels(groups)[1][has_weight], return_inverse=True)
        strata = np.zeros(len(labels))
    members: list[Indices] = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    if data.classes is not None and groups is None and min(sizes := list(map(len, members))) < 2:
        raise ValueError(
            f"class {data.classes.tolist()[np.argmin(sizes)]!r} of y has 1 sample, but each half needs one"
        )
    if len(strata) < 4:
        raise ValueError(f"StabilitySelection needs at least 4 rows or groups with weight, got n_samples={len(strata)}")
    rng = check_random_state(0 if seed is None else seed)
    halves: list[Mask] = []
    for _ in range(pair_count):
        sides = np.zeros(len(strata), np.int8)
        for indices in members:
            sides[rng.permutation(indices)[: len(indices) // 2 * 2]] = np.tile([1, 2], len(indices) // 2)
        row_sides = np.zeros(len(has_weight), np.int8)
        row_sides[has_weight] = sides[units]
        halves += row_sides == 1, row_sides == 2
    return halves
