"""Smooth losses with separable or group penalties, on the path engine."""

import functools
from collections.abc import Iterator

import numpy as np

from proxkit.core.types import Floats
from proxkit.design.base import Design
from proxkit.design.multi_output import MultiOutputDesign
from proxkit.engines.batch import InitialPoint, PathBatch
from proxkit.engines.glm_path.alpha_max import compute_alpha_max
from proxkit.engines.glm_path.engine import solve_path
from proxkit.glm.alpha_max import compute_ridge_grid_weights
from proxkit.glm.data import Dataset
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import Settings
from proxkit.losses.base import SmoothFamily, Task
from proxkit.terms.datafit import Datafit
from proxkit.terms.groups import Groups, add_group_penalty
from proxkit.terms.penalty import Penalty


class SmoothProblem(GLMProblem):
    certifies_batches = True
    _solve_engine_path = staticmethod(solve_path)

    def __init__(self, data: Dataset, settings: Settings, design: Design | None = None) -> None:
        super().__init__(data, settings, design)
        assert isinstance(settings.family, SmoothFamily)
        self._datafits = {
            task.first_output: settings.family.create_datafit(task, self.design.sqrt_weights, data.offset)
            for task in self.tasks
        }

    def _get_engine_input(self, task: Task) -> tuple[Design, Penalty, Groups | None]:
        """The tasks differ only in their adaptive weights."""
        return self._build_engine_input(task) if self.settings.concavity.name == "adaptive" else self._shared_input

    @functools.cached_property
    def _shared_input(self) -> tuple[Design, Penalty, Groups | None]:
        return self._build_engine_input(self.tasks[0])

    def _build_engine_input(self, task: Task) -> tuple[Design, Penalty, Groups | None]:
        design, penalty, count = self.design, self.build_separable_penalty(task), task.output_count
        if count > 1:
            design, penalty = MultiOutputDesign(design, count), penalty.take(np.tile(np.arange(design.shape[1]), count))
        if self.settings.grouping is None:
            return design, penalty, None
        return design, *add_group_penalty(penalty, *map(np.ravel, self.build_group_terms(count, task)))

    def _compute_task_alpha_max(self, task: Task) -> float:
        design, penalty, groups = self._get_engine_input(task)
        if groups is None and not penalty.l1.any():
            penalty = penalty._replace(l1=compute_ridge_grid_weights(penalty.l2, self.standardization_scale))
        return compute_alpha_max(design, self._datafits[task.first_output], penalty, groups, self._solve_engine_path)[0]

    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        (design, penalty, groups), datafit = self._get_engine_input(task), self._datafits[task.first_output]
        has_classes = isinstance(datafit, Datafit) and datafit.output_count > 1
        if has_classes and alphas[0] == 0 and groups is None:
            penalty, start = _fix_reference_class(penalty, start, task.output_count)
        initial_point = None if start is None else InitialPoint(start)
        tol, max_iter = self.settings.tol, self.settings.max_iter
        if alphas[0] > 0 and (groups is not None or isinstance(datafit, Datafit)):
            thresholds = penalty.l1 if groups is None else penalty.l1 + groups.weights
            # At or above alpha_max, only a start at the null model guarantees exact zeros.
            if thresholds.any() and (start is not None or (design.column_norms[thresholds == 0] > 0).any()):
                alpha_max, null_model = compute_alpha_max(design, datafit, penalty, groups, self._solve_engine_path)
                initial_point = null_model if start is None or alphas[0] >= alpha_max else initial_point
        batches = self._solve_engine_path(design, datafit, penalty, groups, alphas, initial_point, tol, max_iter)
        return self._center_class_coefficients(task, batches, alphas) if has_classes else batches

    def _center_class_coefficients(
        self, task: Task, batches: Iterator[PathBatch], alphas: Floats
    ) -> Iterator[PathBatch]:
        """Make the unpenalized, unbounded coefficients sum to zero over the classes, which changes no probability."""
        (design, penalty, groups), feature_count, alpha_index = self._get_engine_input(task), self.design.shape[1], 0
        is_unbounded = (penalty.lower == -np.inf) & (penalty.upper == np.inf)
        is_unpenalized = penalty.l1 + penalty.l2 + (0.0 if groups is None else groups.weights) == 0
        for batch in batches:
            batch = batch._replace(intercepts=batch.intercepts - batch.intercepts.mean(axis=1, keepdims=True))
            is_free = (is_unbounded & (is_unpenalized | (alphas[alpha_index] == 0)))[:feature_count]
            if batch.finalized_count and is_free.any():
                coefs = np.zeros((len(batch.coefs), design.shape[1]))
                coefs[:, batch.columns] = batch.coefs
                by_class = coefs.reshape(len(coefs), -1, feature_count)
                by_class -= by_class.mean(axis=1, keepdims=True) * is_free
                support = np.flatnonzero(coefs.any(axis=0))
                batch = batch._replace(columns=support, coefs=coefs.take(support, axis=1))
            alpha_index += batch.finalized_count
            yield batch


def _fix_reference_class(penalty: Penalty, start: Floats | None, class_count: int) -> tuple[Penalty, Floats | None]:
    """Fix the first class's unbounded coefficients at zero, which changes no probability.

    Without a penalty, the Hessian is otherwise singular, and near separation its rounding errors ruin Newton steps.
    """
    feature_count = len(penalty.lower) // class_count
    is_fixed = (penalty.lower == -np.inf) & (penalty.upper == np.inf)
    is_fixed[feature_count:] = False
    if start is not None:
        start = start - np.tile((start * is_fixed)[:feature_count], class_count)
    lower, upper = (np.where(is_fixed, 0.0, bounds) for bounds in (penalty.lower, penalty.upper))
    return penalty._replace(lower=lower, upper=upper), start
