"""Smooth losses with a sorted or fused penalty, on the clustered engine."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from proxkit.canonical.clustered import canonicalize_cluster_penalty
from proxkit.catalog.elastic_net import Box
from proxkit.core.types import Floats, Indices
from proxkit.design.device_features import DeviceFeatures
from proxkit.engines.batch import PathBatch
from proxkit.engines.clustered.engine import ClusteredPathSolver
from proxkit.engines.clustered.problem import ClusteredProblem, ClusterPenalty
from proxkit.glm.data import Dataset
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.problems.smooth import SmoothProblem
from proxkit.glm.settings import Settings
from proxkit.losses.base import SmoothFamily, Task


def match_cluster_penalty(data: Dataset, settings: Settings) -> ClusterPenalty | None:
    """The engine's penalty before standardization, if the engine supports the loss and the penalty of ``settings``."""
    function, (_, _, lower, upper) = settings.penalty_function, settings.penalty
    if function is None or settings.constraint is not None or not isinstance(settings.family, SmoothFamily):
        return None
    if isinstance(data.X, DeviceFeatures):
        return None
    terms = list(function.validate_input("penalty: coef_", np.zeros(len(lower)))[0].terms)
    terms += [Box(lower, upper)] if np.isfinite(lower).any() or np.isfinite(upper).any() else []
    factor = np.ones(len(lower)) if settings.penalty_factor is None else settings.penalty_factor
    return canonicalize_cluster_penalty(terms, factor)


class ClusteredGLMProblem(GLMProblem):
    certifies_batches = True

    @functools.cached_property
    def _penalty(self) -> ClusterPenalty:
        penalty = match_cluster_penalty(self.data, self.settings)
        assert penalty is not None
        deviations = np.where(self.standardization_scale > 0, self.standardization_scale, 1.0)
        return penalty._replace(scales=penalty.scales * deviations)

    def _create_solver(self, task: Task) -> ClusteredPathSolver:
        assert isinstance(self.settings.family, SmoothFamily)
        loss = self.settings.family.create_datafit(task, self.design.sqrt_weights, self.data.offset)
        return ClusteredPathSolver(ClusteredProblem(self.design, loss, self._penalty))

    def _create_unpenalized_problem(self) -> SmoothProblem:
        lower = np.full(self.data.X.shape[1], 0.0 if self._penalty.norm.is_nonnegative else -np.inf)
        penalty = self.settings.penalty._replace(lower=lower)
        settings = self.settings._replace(penalty=penalty, penalty_function=None, penalty_factor=None)
        return SmoothProblem(self.data, settings, self.design)

    def compute_penalty_derivatives(self, coef: Floats) -> tuple[float, float]:
        """The engine's alpha_max is exact, so the linear part has no floor."""
        return self._penalty.norm.compute_value(coef), self._penalty.ridge * float(coef @ coef)

    def _compute_task_alpha_max(self, task: Task) -> float:
        return self._create_solver(task).alpha_max / self.objective_multiplier

    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        if count := np.count_nonzero(alphas):
            solver, engine_alphas = self._create_solver(task), self.objective_multiplier * alphas[:count]
            yield from solver.solve_path(engine_alphas, start, self.settings.tol, self.settings.max_iter)
        if count < len(alphas):
            yield from self._create_unpenalized_problem()._generate_batches(task, alphas[count:], start)

    def _compute_penalty(self, task: Task, coef: Floats) -> float:
        return self.objective_multiplier * self._penalty.compute_value(coef[0] * self._penalty.scales)

    def _restrict_features(self, selected: Indices) -> tuple[Any, Indices]:
        return self._create_unpenalized_problem()._restrict_features(selected)
