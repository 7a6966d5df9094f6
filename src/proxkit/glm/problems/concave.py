"""Smooth losses with MCP or SCAD, of single coefficients or of groups."""

import functools
from collections.abc import Iterator

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.certification import SolverReport, certify_solution
from proxkit.core.types import Floats
from proxkit.engines.batch import PathBatch
from proxkit.engines.concave.engine import ConcaveSolver, Continuation, solve_concave_path
from proxkit.engines.glm_path.alpha_max import compute_alpha_max
from proxkit.glm.problems.evaluation import evaluate_fit
from proxkit.glm.problems.smooth import SmoothProblem
from proxkit.losses.base import Task
from proxkit.losses.poisson import PoissonFamily
from proxkit.terms.concave import ConcavePenalty, build_singleton_groups
from proxkit.terms.datafit import Datafit

_DEFAULT_ALPHA_COUNT = 100
_MIN_CONTINUATION_RATIO = 1e-9


class ConcaveProblem(SmoothProblem):
    """The convex penalty of `SmoothProblem` is the tangent at zero, so the two share ``alpha_max``."""

    def _compute_curvature_unit(self) -> float:
        """The divisor of ``gamma``: 1, unless the second derivative of the loss scales with the unit of ``y``."""
        family = self.settings.family
        if not isinstance(family, PoissonFamily):
            return 1.0
        y = np.where(self.data.weights > 0, self.data.y, 0.0)
        return float(np.average(y, weights=self.data.weights)) ** (2 - family.power) or 1.0

    @functools.cached_property
    def _concave_penalty(self) -> ConcavePenalty:
        """A term ``f |w|``, in standardized units, has its knots at multiples of ``f * alpha / curvature``."""
        _, penalty, groups = self._get_engine_input(self.tasks[0])
        groups, grouping, shape = (
            groups or build_singleton_groups(len(penalty.l1)),
            self.settings.grouping,
            penalty.l1.shape,
        )
        group_factors = np.zeros(self.data.X.shape[1])
        if grouping is not None:
            weights = grouping.weights if grouping.nominal_weights is None else grouping.nominal_weights
            mean_squares = divide_or_zero(
                np.bincount(grouping.labels, weights**2), np.bincount(grouping.labels, weights > 0)
            )
            group_factors[grouping.feature_indices] = np.sqrt(mean_squares)[grouping.labels] * (weights > 0)
        group_factors = np.resize(group_factors, shape)
        l1_factors = np.resize(self.settings.penalty.l1, shape) + group_factors * (groups.weights == 0)
        scale = self._compute_curvature_unit() / self.objective_multiplier
        l1_rates, group_rates = (divide_or_zero(scale, factors**2) for factors in (l1_factors, group_factors))
        name, gamma = self.settings.concavity
        return ConcavePenalty(penalty, groups, l1_rates, group_rates, 1.0 if name == "scad" else 0.0, gamma)

    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        """``start`` is used only at ``alpha=0``, where the problem is convex."""
        if count := np.count_nonzero(alphas):
            (design, penalty, groups), datafit = self._get_engine_input(task), self._datafits[task.first_output]
            alpha_max, null_model = compute_alpha_max(design, datafit, penalty, groups, self._solve_engine_path)
            log_ratio = np.log(self.default_eps) / (_DEFAULT_ALPHA_COUNT - 1)  # A default path adds no points.
            grid = alpha_max * np.exp(np.arange(0.0, np.log(_MIN_CONTINUATION_RATIO), log_ratio))
            solver = ConcaveSolver(design, datafit, self._concave_penalty, self.settings.tol)
            batches = solve_concave_path(solver, Continuation(null_model, grid), alphas[:count], self.settings.max_iter)
            has_classes = isinstance(datafit, Datafit) and datafit.output_count > 1
            yield from self._center_class_coefficients(task, batches, alphas) if has_classes else batches
        if count < len(alphas):
            yield from super()._generate_batches(task, alphas[count:], start)

    def _certify_batch(self, task: Task, alpha: float, batch: PathBatch) -> PathBatch:
        if batch.stationarity is None:
            return super()._certify_batch(task, alpha, batch)
        coef = np.zeros((task.output_count, self.data.X.shape[1]))
        coef.flat[batch.columns] = batch.coefs[0]
        penalty = self._concave_penalty.compute_value(coef.ravel(), float(alpha))
        evaluation = evaluate_fit(self.data, self.settings.family, task, coef, batch.intercepts[0, :, None], penalty)
        report = SolverReport(batch.fun[0], residual=batch.stationarity[0])
        is_refuted = batch.status == "converged" and not certify_solution(evaluation, report, self.settings.tol).success
        return batch._replace(status="stalled") if is_refuted else batch
