"""Fitting a path on each training fold and scoring it on the held-out rows."""

import contextlib
import functools
import numbers
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.utils import check_random_state

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.progress import ProgressBar
from proxkit.core.threads import get_cpu_count, get_thread_count, limit_blas_threads, map_threads
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.device_features import CHUNK_ENTRIES, DeviceFeatures
from proxkit.design.partitioned import PartitionedDesign
from proxkit.estimators.base import PathEstimator
from proxkit.estimators.blockwise import LinearPredictions
from proxkit.estimators.frames import create_fold_problem
from proxkit.glm.data import Dataset, has_missing_label
from proxkit.glm.path_solution import ConvergenceFailure, PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import Settings
from proxkit.losses.base import Family

DEFAULT_FOLD_COUNT = 5
MAX_PREDICTION_ENTRIES = 1 << 21  # Bounds the memory of a block of predictions.
_MAX_STRATIFIED_GROUP_COUNT = 2000  # StratifiedGroupKFold loops over the groups in Python.


class Fold(NamedTuple):
    train: Any  # Row indices; for partitioned data, see `make_partitioned_folds`.
    test: Any


class ScoredPath(NamedTuple):
    """The path of one candidate on one fold, with its test scores."""

    coefs: sp.csr_array  # One row of raveled coefficients per alpha.
    errors: Floats  # The family's mean test error per alpha.
    scores: Floats | None  # The user's scorer per alpha.
    failures: list[ConvergenceFailure]

    @property
    def losses(self) -> Floats:
        """The criterion that selects alpha; lower is better."""
        return self.errors if self.scores is None else -self.scores

    def get_coef(self, index: int, data: Dataset) -> Floats:
        """The (outputs, features) coefficients at one alpha."""
        entries = slice(self.coefs.indptr[:-1][index], self.coefs.indptr[1:][index])
        coef = np.zeros(self.coefs.shape[1])
        coef[self.coefs.indices[entries]] = self.coefs.data[entries]
        return coef.reshape(-1, data.X.shape[1])

    def concatenate(self, other: "ScoredPath", rows: Indices | slice = slice(None)) -> "ScoredPath":
        """Append ``other`` along the alpha axis, and select ``rows`` of the result."""
        scores = None if self.scores is None or other.scores is None else np.append(self.scores, other.scores)[rows]
        coefs = sp.vstack([self.coefs, other.coefs], format="csr")[rows]
        return ScoredPath(coefs, np.append(self.errors, other.errors)[rows], scores, self.failures + other.failures)


type FoldPaths = list[list[ScoredPath]]  # By fold and candidate.


def make_folds(cv: Any, data: Dataset, groups: Any, seed: Any) -> list[Fold]:
    """The folds, without rows of zero weight. The default folds are drawn as if such rows were absent."""
    rows, active_rows, has_classes = np.arange(len(data.y)), np.flatnonzero(data.weights), data.classes is not None
    if has_classes and (cv is None or isinstance(cv, numbers.Integral | StratifiedKFold)):
        count = DEFAULT_FOLD_COUNT if cv is None else cv.n_splits if isinstance(cv, StratifiedKFold) else int(cv)
        # With very few rows, it suffices that each class occurs in every training fold.
        min_count = 2 if cv is None and len(active_rows) < 10 * count else count
        _check_class_counts(data, active_rows, min_count, f"{count} folds")
    if is_survival := data.y.dtype.names is not None:  # The splitters stratify by event.
        data = data._replace(y=data.y["event"].astype(np.intp), classes=np.array([False, True]))
    try:
        if groups is not None and (cv is None or isinstance(cv, numbers.Integral)):
            pairs = _make_grouped_splits(cv, data, np.asarray(move_to_host(groups)), seed)
            splits = [(active_rows[i], active_rows[j]) for i, j in pairs]
        elif cv is None:
            splits = [(active_rows[i], active_rows[j]) for i, j in _make_default_splits(data, active_rows, seed)]
        else:
            splitter = check_cv(cv, data.y, classifier=has_classes or is_survival)
            X = np.empty((len(rows), 0)) if isinstance(data.X, DeviceFeatures) else data.X
            pairs = (map(move_to_host, pair) for pair in splitter.split(X, data.y, move_to_host(groups)))
            splits = [(rows[train], rows[test]) for train, test in pairs]
    except (ValueError, IndexError, TypeError) as error:
        raise ValueError(f"cv cannot split these {len(rows)} samples: {error}") from error
    folds = [Fold(*(indices[data.weights[indices] > 0] for indices in split)) for split in splits]
    folds = [fold for fold in folds if len(fold.test)]
    if not folds or not all(len(fold.train) for fold in folds):
        raise ValueError("cv must give folds with training and test samples of non-zero weight")
    if is_survival and not all(data.y[fold.train].any() for fold in folds):
        event_count = data.y[active_rows].sum()
        raise ValueError(f"cv leaves a training fold without events, of which y has {event_count}: change cv")
    for fold in folds if has_classes else ():
        _check_class_counts(data, fold.train, 1, "cv, which leaves it out of a training fold")
    return folds


def _make_default_splits(data: Dataset, rows: Indices, seed: Any) -> Iterable[tuple[Indices, Indices]]:
    is_stratified = data.classes is not None
    splitter_class = StratifiedKFold if is_stratified else KFold
    splitter = splitter_class(DEFAULT_FOLD_COUNT, shuffle=True, random_state=0 if seed is None else seed)
    if not is_stratified or np.bincount(data.y[rows]).min() >= DEFAULT_FOLD_COUNT:
        return splitter.split(rows, data.y[rows])
    # StratifiedKFold warns about a class with fewer rows than folds, so assign the rows round-robin by class.
    shuffled = check_random_state(splitter.random_state).permutation(len(rows))
    fold_indices = shuffled[data.y[rows[shuffled]].argsort(kind="stable")].argsort() % DEFAULT_FOLD_COUNT
    return PredefinedSplit(fold_indices).split()


def _make_grouped_splits(cv: Any, data: Dataset, groups: Array, seed: Any) -> Iterable[Any]:
    """Splits of the rows that have weight, in which each group stays within one fold."""
    if groups.shape != data.weights.shape:
        raise ValueError(f"groups must have one label per sample, got shape {groups.shape}")
    groups, y = groups[data.weights > 0], data.y[data.weights > 0]
    if has_missing_label(groups):
        raise ValueError("groups has missing labels")
    labels, codes = np.unique(groups, return_inverse=True)
    count = max(min(DEFAULT_FOLD_COUNT, len(labels)), 2) if cv is None else cv
    is_stratified = data.classes is not None and len(labels) <= _MAX_STRATIFIED_GROUP_COUNT
    splitter_class = StratifiedGroupKFold if is_stratified and np.bincount(y).min() >= count else GroupKFold
    return splitter_class(count, shuffle=seed is not None, random_state=seed).split(codes, y, codes)


def _check_class_counts(data: Dataset, rows: Indices, min_count: int, description: str) -> None:
    counts = np.bincount(data.y[rows], minlength=len(data.classes))
    if counts.min() < min_count:
        rarest = counts.argmin()
        raise ValueError(
            f"class {data.classes.tolist()[rarest]!r} of y has {np.count_nonzero(data.weights[data.y == rarest])} "
            f"sample(s), too few for {description}: merge or drop that class, or change cv "
            f"(n_samples={len(data.y)}, n_features={data.X.shape[1]})"
        )


def select_worker_count(n_jobs: Any, problem: GLMProblem) -> int:
    if n_jobs is None:  # A small fit runs mostly Python code, which holds the GIL.
        return get_thread_count() if problem.data.X.size > (8e4 if sp.issparse(problem.data.X) else 2.5e5) else 1
    if n_jobs == 0:
        raise ValueError("n_jobs must be None, positive or negative, got 0")
    jobs = validation.validate_integer("n_jobs", n_jobs, min_value=-1024)
    return jobs if jobs > 0 else max(get_cpu_count() + 1 + jobs, 1)


@dataclass
class FoldRunner:
    """Runs the folds on threads, which share the validated data and any cached Gram matrix or copy of a dense X."""

    estimator: PathEstimator
    problem: GLMProblem
    folds: list[Fold]
    scorer: Any
    worker_count: int
    show_progress: bool

    def run_folds(self, candidates: Sequence[Settings], grids: Floats, previous: FoldPaths | None = None) -> FoldPaths:
        """The paths by fold and candidate. Each is warm-started from the end of its ``previous`` path, if given."""

        def run_fold(index: int) -> list[ScoredPath]:
            (train, test), X = self.folds[index], self.problem.data.X
            with X.activate_device() if isinstance(X, DeviceFeatures) else contextlib.nullcontext():
                problem, paths = self._create_training_problem(train), []
                for candidate, (settings, grid) in enumerate(zip(candidates, grids, strict=True)):
                    start = None if previous is None else previous[index][candidate].get_coef(-1, problem.data)
                    paths.append(self._fit_and_score_path(problem.replace_settings(settings), grid, start, test))
            progress.advance()
            return paths

        is_parallel = min(self.worker_count, len(self.folds)) > 1
        blas_limit = limit_blas_threads if is_parallel else contextlib.nullcontext
        with ProgressBar(self.show_progress, total=len(self.folds), unit="fold") as progress, blas_limit():
            return map_threads(run_fold, range(len(self.folds)), self.worker_count)

    def _fit_and_score_path(self, problem: GLMProblem, alphas: Floats, start: Floats | None, test: Any) -> ScoredPath:
        """Where a relaxed fit has no optimum, as on separable classes, the penalized fit is scored instead."""
        solution = problem.solve_path(alphas, start)
        data = self.problem.data._replace(X=problem.data.X, encoder=problem.data.encoder)
        coefs = solution.build_sparse_coefs()
        scores = None if self.scorer is None else self._apply_scorer(problem, data, solution, alphas, test)
        if problem.settings.family.is_partial_likelihood:
            errors = self._compute_added_errors(data, solution, coefs, Fold(np.flatnonzero(problem.data.weights), test))
        else:
            errors = self._compute_test_errors(data, solution, coefs, test)
        path = ScoredPath(coefs, errors, scores, solution.failures)
        unattained = find_unattained_alphas(path.failures)
        if not (problem.settings.relax and unattained):
            return path
        unrelaxed = problem.replace_settings(problem.settings._replace(relax=False))
        penalized_path = self._fit_and_score_path(unrelaxed, alphas, start, test)
        rows = np.arange(len(alphas)) + len(alphas) * np.isin(alphas, unattained)
        failures = [failure for failure in path.failures if failure.alpha not in unattained]
        return path._replace(failures=failures).concatenate(penalized_path, rows)

    def _create_training_problem(self, train: Any) -> GLMProblem:
        weights = self.problem.data.weights
        return create_fold_problem(self.problem, weights * np.bincount(train, minlength=len(weights)))

    def _compute_added_errors(self, data: Dataset, solution: PathSolution, coefs: sp.csr_array, fold: Fold) -> Floats:
        """What the test rows add to the error of the training rows, per unit of test weight.

        Verweij and van Houwelingen (1993), "Cross-validation in survival analysis".
        """
        errors, block_size = np.zeros(len(solution.intercepts)), 2 * MAX_PREDICTION_ENTRIES // len(data.y) + 1
        for block in (slice(first, first + block_size) for first in range(0, len(errors), block_size)):
            part = solution._replace(intercepts=solution.intercepts[block])
            for sign, rows in ((1, np.concatenate(fold)), (-1, fold.train)):
                weight = sign * data.weights[rows].sum()
                errors[block] += weight * self._compute_test_errors(data, part, coefs[block], rows)
        return errors / data.weights[fold.test].sum()

    def _compute_test_errors(self, data: Dataset, solution: PathSolution, coefs: sp.csr_array, test: Any) -> Floats:
        """The weighted mean error per alpha, from linear predictions on the features that the path selects."""
        X: Array = data.X
        (alpha_count, output_count), errors = solution.intercepts.shape, np.zeros(len(solution.intercepts))
        outputs, features = np.divmod(coefs.indices, solution.feature_count)
        support = np.flatnonzero(np.bincount(features, minlength=solution.feature_count))
        dense_coefs = np.zeros((len(support), output_count * alpha_count))
        alpha_indices = np.repeat(np.arange(alpha_count), np.diff(coefs.indptr))
        dense_coefs[support.searchsorted(features), outputs * alpha_count + alpha_indices] = coefs.data
        if isinstance(X, DeviceFeatures):
            return _compute_device_errors(data, self.problem.settings.family, solution, support, dense_coefs.T, test)
        sparse_X = X[:, support].tocsr() if sp.issparse(X) else None
        step = MAX_PREDICTION_ENTRIES // max(output_count * alpha_count, len(support) * (sparse_X is None)) + 1
        family = self.problem.settings.family
        step = step if family.is_row_separable else len(test)
        unseen = self._find_unseen_levels(data, test)
        for rows in np.split(test, range(step, len(test), step)):
            predicted = (X[np.ix_(rows, support)] if sparse_X is None else sparse_X[rows]) @ dense_coefs
            predicted += solution.intercepts.T.ravel()
            if unseen is not None:
                predicted += unseen[0][rows] @ (unseen[1][:, support] @ dense_coefs)
            if data.offset is not None:
                predicted += data.offset[rows, None]
            by_output = predicted.reshape(len(rows), output_count, alpha_count).transpose(1, 0, 2)
            errors += family.sum_errors(data.y[rows], by_output, data.weights[rows])
        return errors / data.weights[test].sum()

    def _find_unseen_levels(self, data: Dataset, test: Indices) -> tuple[sp.csr_array, sp.csr_array] | None:
        """`Encoder.find_unseen_levels` of a fold's ``data``; None if its training rows have all levels of ``test``."""
        if data.encoder is None or data.encoder is self.problem.data.encoder:
            return None
        is_unseen, frequencies = data.encoder.find_unseen_levels(data.variables)
        return (is_unseen, frequencies) if is_unseen[test].nnz else None

    def _apply_scorer(
        self, problem: GLMProblem, data: Dataset, solution: PathSolution, alphas: Floats, test: Indices
    ) -> Floats:
        assert not isinstance(data.X, PartitionedDesign)
        is_on_device, y, weights = isinstance(data.X, DeviceFeatures), data.y[test], data.weights[test]
        offset = data.offset if data.absorbed_offset is None else data.absorbed_offset
        if data.absorbed_offset is not None:
            y = (y.T + data.absorbed_offset[test]).T
        if data.has_trials:  # A scorer needs labels, so each row becomes one failure and one success.
            test, weights, y = np.tile(test, 2), np.append(weights * (1 - y), weights * y), np.repeat([0, 1], len(y))
        X = data.X.take_rows(test) if is_on_device else data.X[test]
        if data.classes is not None:  # Class weights apply to the fit, but not to the user's scorer.
            weights, y = weights if data.class_weights is None else weights / data.class_weights[y], data.classes[y]
        options = {"sample_weight": weights} if np.ptp(weights) > 1e-12 * weights[0] else {}
        model, scores = clone(self.estimator), np.empty(len(alphas))
        scored_model = model if offset is None else _ModelWithOffset(model, offset[test])
        unseen = self._find_unseen_levels(data, test)
        for index, alpha in enumerate(alphas):
            model._store_solution(solution, index, alpha, problem)
            # A scorer compares with NumPy targets, so it gets predictions on the host in place of a device's matrix.
            rows = LinearPredictions(X @ model.coef_.T + model.intercept_) if is_on_device else X
            if unseen is not None:  # The effect of such a level is not in the matrix.
                effects = unseen[0][test] @ (unseen[1] @ model.coef_.T)
                rows = LinearPredictions(X @ model.coef_.T + model.intercept_ + effects)
            scores[index] = _call_scorer(self.scorer, scored_model, rows, y, **options)
        return scores


def _compute_device_errors(
    data: Dataset, family: Family, solution: PathSolution, support: Indices, coefs: Floats, test: Indices
) -> Floats:
    """``coefs`` is (outputs * alphas, support). Only squared errors are summed on the device."""
    (alpha_count, output_count), X = solution.intercepts.shape, data.X
    assert isinstance(X, DeviceFeatures)
    if not len(support):
        support, coefs = np.zeros(1, np.intp), np.zeros((len(coefs), 1))
    coefs, intercepts = X.upload(coefs), X.upload(solution.intercepts.T.reshape(-1, 1))
    step = CHUNK_ENTRIES // max(coefs.shape[0], X.size // X.shape[0]) + 1 if family.is_row_separable else len(test)
    errors = np.zeros(alpha_count)
    for rows in np.split(test, range(step, len(test), step)):
        predicted = X.take_rows(rows).take_columns(support).multiply(coefs) + intercepts
        by_output = X.xp.permute_dims(X.xp.reshape(predicted, (output_count, alpha_count, -1)), (0, 2, 1))
        y, weights = data.y[rows], data.weights[rows]
        if family.is_squared_error:
            errors += move_to_host(family.sum_errors(X.upload(y), by_output, X.upload(weights)))
        else:
            offset = 0.0 if data.offset is None else data.offset[rows, None]
            errors += family.sum_errors(y, move_to_host(by_output) + offset, weights)
    return errors / data.weights[test].sum()


class _ModelWithOffset(NamedTuple):
    """A proxy that passes the offset of the test rows to a model, since scikit-learn's scorers cannot."""

    model: Any
    offset: Floats

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.model, name)
        if name not in ("predict", "predict_proba", "predict_log_proba", "decision_function", "score"):
            return attribute
        return functools.update_wrapper(functools.partial(attribute, offset=self.offset), attribute)


def _call_scorer(scorer: Any, model: Any, X: Any, y: Any, **weights: Floats) -> float:
    try:
        return scorer(model, X, y, **weights)
    except TypeError as error:  # scikit-learn has no public way to ask a scorer for its parameters.
        if not weights or "unexpected keyword argument 'sample_weight'" not in str(error):
            raise
    warnings.warn(f"scoring={scorer!r} takes no sample_weight, so each fold is scored without weights", stacklevel=1)
    return scorer(model, X, y)


def find_unattained_alphas(failures: Iterable[ConvergenceFailure]) -> list[float]:
    """The alphas whose fits found no optimum. Under complete separation, a fit may stall before it proves that."""
    return [failure.alpha for failure in failures if failure.status in ("unattained", "stalled")]
