"""The interface between the estimators and the engines: a loss and a penalty on a dataset, solved along a path."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.certification import SolverReport, certify_solution
from proxkit.core.threads import raise_if_canceled
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import Design
from proxkit.design.device_features import DeviceFeatures
from proxkit.design.factory import make_design
from proxkit.engines.batch import PathBatch
from proxkit.glm.alpha_max import compute_penalty_derivatives
from proxkit.glm.data import Dataset
from proxkit.glm.path_solution import ConvergenceFailure, PathSegment, PathSolution
from proxkit.glm.problems.evaluation import evaluate_fit
from proxkit.glm.reductions import compute_target_scale
from proxkit.glm.settings import Concavity, Grouping, Settings
from proxkit.losses.base import PiecewiseLinearFamily, Task
from proxkit.terms.penalty import Penalty

_PILOT_ALPHA_FRACTION = 0.01
_MAX_PILOT_TOL = 1e-9
_MIN_PILOT_RATIO = 1e-3  # To the largest standardized coefficient.


class GLMProblem(ABC):
    """Engines minimize a weighted sum over the rows, which is ``objective_multiplier`` times the user's objective.

    The outputs are split into `Task` objects, which are solved independently.
    """

    certifies_batches: ClassVar[bool] = False  # If False, `_generate_batches` must call `certify_solution` itself.

    def __init__(self, data: Dataset, settings: Settings, design: Design | None = None) -> None:
        self.data, self.settings, self._design = data, settings, design
        self._weight_sum = float(np.add.reduce(data.weights))
        self.objective_multiplier = self._weight_sum / settings.scale_factor
        settings.family.check_targets(data)
        self.tasks = settings.family.create_tasks(data, settings.fit_intercept)
        self.output_count = self.tasks[-1].first_output + self.tasks[-1].output_count

    @property
    def design(self) -> Design:
        if self._design is None:
            self._design = make_design(self.data.X, self.data.weights, self.settings.fit_intercept, self.data.is_copy)
        return self._design

    @property
    def grid_exponent(self) -> int:
        """The exponent of a default grid's range.

        Under a piecewise-linear loss, the alpha of a pure ridge scales with the square of the column norms. Under
        adaptive weights, the alpha at which a feature enters scales with the square of its effect.
        """
        settings = self.settings
        is_squared = isinstance(settings.family, PiecewiseLinearFamily) and not settings.penalty.l1.any()
        return 2 if is_squared or settings.concavity.name == "adaptive" else 1

    @property
    def default_eps(self) -> float:
        """The ratio of the last alpha of a default grid to the first, before any correction for a ridge term."""
        return (1e-2 if self.data.X.shape[1] > self.data.sample_count else 1e-3) ** self.grid_exponent

    @functools.cached_property
    def standardization_scale(self) -> Floats | float:
        """The weighted standard deviation of each column if ``standardize`` is set; else 1."""
        return self._compute_column_norms() / self._weight_sum**0.5 if self.settings.standardize else 1.0

    @functools.cached_property
    def penalized_scales(self) -> Floats:
        """The feature scales after any standardization; zero for a feature that is constant, fixed or not penalized."""
        settings, weights = self.settings, self.settings.compute_l1_weights() + self.settings.penalty.l2
        if settings.penalty_function is not None:
            weights = np.ones(len(weights)) if settings.penalty_factor is None else settings.penalty_factor
        is_penalized = (weights > 0) & (settings.penalty.lower < settings.penalty.upper)
        return divide_or_zero(self.compute_feature_scales(), self.standardization_scale) * is_penalized

    @functools.cached_property
    def coefficient_scale(self) -> float:
        """The coefficient with which the largest feature alone spans the range of the linear predictor."""
        has_identity_link = self.data.classes is None and self.settings.family.link == "identity"
        predictor_scale = compute_target_scale(self.data, self.settings.fit_intercept) if has_identity_link else 1.0
        return float(divide_or_zero(predictor_scale, self.penalized_scales.max())) or 1.0

    def compute_feature_scales(self) -> Floats:
        """The root mean square of each feature in its own unit; about its mean if the model has an intercept."""
        return self._get_feature_norms() / self._weight_sum**0.5

    def _get_feature_norms(self) -> Floats:
        """The weighted column norms; about the means if the model has an intercept."""
        return self.design.column_norms

    def _compute_column_norms(self) -> Floats:
        """The centered column norms. A constant column, which matters only without an intercept, is not centered."""
        design, weights = self.design, self.data.weights
        centered = design if design.is_centered else make_design(self.data.X, weights, is_centered=True)
        return np.where(centered.column_norms > 0, centered.column_norms, design.column_norms)

    @functools.cached_property
    def _pilot_coefs(self) -> Floats:
        """The standardized lasso that the adaptive weights come from. Each fold computes its own."""
        penalty = self.settings.penalty._replace(l2=0 * self.settings.penalty.l2)
        settings = self.settings._replace(penalty=penalty, standardize=True, relax=False, concavity=Concavity())
        pilot = self.replace_settings(settings._replace(tol=min(settings.tol, _MAX_PILOT_TOL)))
        coefs = np.zeros((self.output_count, self.data.X.shape[1]))
        for task in self.tasks:
            alphas = np.array([_PILOT_ALPHA_FRACTION * pilot._compute_task_alpha_max(task) or 1.0])
            *_, batch = pilot._generate_batches(task, alphas, None)
            coefs[task.first_output :].flat[batch.columns] = batch.coefs[0]
        return coefs

    def _compute_adaptive_factors(self, task: Task | None, grouping: Grouping | None) -> Floats | float:
        """For each feature, the multiplier of its L1 term, or of its group's norm if ``grouping`` is given.

        Zou (2006), "The adaptive lasso and its oracle properties". The largest pilot coefficient gets the factor 1, so
        that alpha keeps its units, and a floor on the others keeps their factors finite.
        """
        if task is None or self.settings.concavity.name != "adaptive":
            return 1.0
        labels, scales = np.arange(self.data.X.shape[1]), self.compute_feature_scales() * (self.penalized_scales > 0)
        multipliers = np.ones(len(labels))
        if grouping is not None:
            labels[grouping.feature_indices] = len(labels) + grouping.labels
            if grouping.nominal_weights is not None:
                multipliers[grouping.feature_indices] = divide_or_zero(grouping.weights, grouping.nominal_weights)
        coefs = self._pilot_coefs[task.first_output : task.first_output + task.output_count]
        magnitudes = np.linalg.norm(coefs, axis=0) * multipliers
        floors = divide_or_zero(_MIN_PILOT_RATIO * (magnitudes * scales).max() or 1.0, scales)
        terms = np.hypot(magnitudes, floors) * self.standardization_scale * (scales > 0)
        norms = np.sqrt(np.bincount(labels, terms**2))[labels]
        return np.where(norms > 0, divide_or_zero(norms.max(), norms), 1.0) ** self.settings.concavity.gamma

    def build_separable_penalty(self, task: Task | None = None) -> Penalty:
        """The engine's penalty. Standardization rescales only the penalty, so coefficients keep their units."""
        l1, l2, lower, upper = self.settings.penalty
        factor = self.objective_multiplier * self.standardization_scale
        l1 = l1 * self._compute_adaptive_factors(task, None)
        return Penalty(l1 * factor, l2 * (factor * self.standardization_scale), lower, upper)

    def build_group_terms(self, output_count: int, task: Task | None = None) -> list[Array]:
        """The label and weight of each coefficient, as (outputs, features), for groups that do not overlap."""
        grouping, feature_count = self.settings.grouping, self.data.X.shape[1]
        assert grouping is not None
        labels, weights = np.zeros(feature_count, np.intp), np.zeros(feature_count)
        labels[grouping.feature_indices], weights[grouping.feature_indices] = grouping.labels, grouping.weights
        weights *= self._compute_adaptive_factors(task, grouping)
        labels = labels + np.arange(output_count)[:, None] * (0 if grouping.spans_outputs else labels.max() + 1)
        return [labels, np.tile(weights * (self.objective_multiplier * self.standardization_scale), (output_count, 1))]

    def replace_weights(self, weights: Floats) -> Self:
        design = None if self._design is None else self._design.reweight_rows(weights)
        return type(self)(self.data._replace(weights=weights), self.settings, design)

    def replace_settings(self, settings: Settings) -> Self:
        """The problem with other ``settings``. It shares the design, and so its cached results."""
        return self if settings is self.settings else type(self)(self.data, settings, self._design)

    def compute_alpha_max(self) -> float:
        """The smallest alpha at which every penalized coefficient is zero, or at its bound nearest zero."""
        return max(map(self._compute_task_alpha_max, self.tasks))

    def compute_penalty_derivatives(self, coef: Floats) -> tuple[float, float]:
        """The linear and the quadratic part of ``penalty_function`` along ``coef``, consistent with ``alpha_max``."""
        assert self.settings.penalty_function is not None
        return compute_penalty_derivatives(self.settings.penalty_function, coef)

    @abstractmethod
    def _compute_task_alpha_max(self, task: Task) -> float: ...

    @abstractmethod
    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        """Run the engine. The batches' columns and ``start`` index the task's raveled (outputs, features) array."""

    def solve_path(self, alphas: Floats, start: Floats | None = None) -> PathSolution:
        """Solve for decreasing ``alphas``, warm-started from the (outputs, features) coefficients ``start``."""
        shape, feature_count = (len(alphas), len(self.tasks)), self.data.X.shape[1]
        intercepts = np.empty((len(alphas), self.output_count))
        gaps, stationarity = np.empty(shape), np.empty(shape)
        gaps.fill(np.nan)
        stationarity.fill(np.nan)
        path = PathSolution([], feature_count, intercepts, gaps, np.empty(shape, np.intp), [], stationarity)
        for task_index, task in enumerate(self.tasks):
            alpha_index, outputs = 0, slice(task.first_output, task.first_output + task.output_count)
            batches = self._solve_task(task, alphas, None if start is None else start[outputs].ravel())
            for batch in self._refit_on_support(task_index, batches) if self.settings.relax else batches:
                raise_if_canceled()
                if batch.status != "converged":
                    relative_gap = batch.gap[0] / (batch.fun[0] or 1.0)
                    path.failures.append(ConvergenceFailure(alphas[alpha_index], relative_gap, batch.status))
                if not (count := batch.finalized_count):
                    continue
                rows, columns = slice(alpha_index, alpha_index + count), batch.columns + outputs.start * feature_count
                path.segments.append(PathSegment(alpha_index, columns, batch.coefs[:count]))
                path.intercepts[rows, outputs] = task.target_offset + batch.intercepts[:count]
                path.gaps[rows, task_index] = batch.gap[:count] / self.objective_multiplier
                path.iteration_counts[rows, task_index] = batch.iteration_counts[:count]
                if batch.stationarity is not None:
                    path.stationarity[rows, task_index] = batch.stationarity[:count]
                alpha_index += count
        if self.settings.family.is_partial_likelihood:  # The engine's intercept only centers the predictions.
            intercepts.fill(0.0)
        return path

    def _solve_task(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        """The engine's batches, with a single fit or an unconverged point certified independently of the engine.

        Along a path, the engine's batched product with the data has already evaluated each point that it finalizes.
        """
        alpha_index = 0
        for batch in self._generate_batches(task, alphas, start):
            needs_check = (batch.finalized_count and len(alphas) == 1) or batch.status != "converged"
            if needs_check and self.certifies_batches and batch.status != "unattained":
                batch = self._certify_batch(task, alphas[alpha_index], batch)
            alpha_index += batch.finalized_count
            yield batch

    def _certify_batch(self, task: Task, alpha: float, batch: PathBatch) -> PathBatch:
        """Recompute the objective, the gap and the status of the first point of ``batch``."""
        coef = np.zeros((task.output_count, self.data.X.shape[1]))
        coef.flat[batch.columns] = batch.coefs[0]
        with np.errstate(all="ignore"):
            penalty = alpha * self._compute_penalty(task, coef)
        # The engine removes a large offset from y, so it can resolve an objective that looks like an exact fit here.
        intercepts, may_be_exact = batch.intercepts[0, :, None], batch.status != "max_iter"
        evaluation = evaluate_fit(self.data, self.settings.family, task, coef, intercepts, penalty, may_be_exact)
        gap, success = certify_solution(evaluation, SolverReport(batch.fun[0], batch.gap[0]), self.settings.tol)
        status = "converged" if success else "stalled" if batch.status == "converged" else batch.status
        return batch._replace(fun=np.array([evaluation.fun]), gap=np.array([gap]), status=status)

    def _compute_penalty(self, task: Task, coef: Floats) -> float:
        (l1, l2, _, _), magnitudes = self.settings.penalty, np.abs(coef) * self.standardization_scale
        l1 = l1 * self._compute_adaptive_factors(task, None)
        value = self.objective_multiplier * float(np.add.reduce(magnitudes * (l1 + 0.5 * l2 * magnitudes), axis=None))
        if self.settings.grouping is not None:
            labels, weights = self.build_group_terms(len(coef), task)
            value += float(np.sqrt(np.bincount(labels.ravel(), (weights * coef).ravel() ** 2)).sum())
        return value

    def _refit_on_support(self, task_index: int, batches: Iterator[PathBatch]) -> Iterator[PathBatch]:
        """Refit each point on its support at ``alpha=0`` (Meinshausen, 2007, "Relaxed Lasso")."""
        feature_count, output_count, cache = self.data.X.shape[1], self.tasks[task_index].output_count, {}
        for batch in batches:
            if batch.status != "converged":
                yield batch._replace(finalized_count=0)
            for coefs in batch.coefs[: batch.finalized_count]:
                coef = np.zeros((output_count, feature_count))
                coef.flat[batch.columns] = coefs
                support = np.flatnonzero(coef.any(axis=0))
                if (key := support.tobytes()) not in cache:
                    problem, retained = self._restrict_features(support)
                    *_, refit = problem._solve_task(problem.tasks[task_index], np.zeros(1), coef[:, retained].ravel())
                    output, indices = np.divmod(refit.columns, len(retained))
                    cache = {key: refit._replace(columns=output * feature_count + retained[indices])}
                yield cache[key]

    def _restrict_features(self, selected: Indices) -> tuple[Self, Indices]:
        """The problem with the unselected features fixed at zero, and the indices of the features that it retains."""
        retained = selected if len(selected) else np.zeros(1, np.intp)
        penalty = self.settings.penalty.take(retained)
        if not len(selected):
            penalty = penalty._replace(lower=np.zeros(1), upper=np.zeros(1))
        X: Array = self.data.X
        X = X.tocsr() if getattr(X, "format", None) == "coo" else X
        X = X.take_columns(retained) if isinstance(X, DeviceFeatures) else X[:, retained]
        settings = self.settings._replace(penalty=penalty, grouping=None, standardize=False, concavity=Concavity())
        return type(self)(self.data._replace(X=X, is_copy=True), settings), retained
