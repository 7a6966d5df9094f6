"""Smooth and piecewise-linear losses with separable or group penalties, on blocks of rows."""

import functools
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.base import Design
from proxkit.design.partitioned import BlockTransform, DataBlock, PartitionedDesign, RowChunk
from proxkit.engines.batch import PathBatch
from proxkit.engines.partitioned import block_reductions as reductions
from proxkit.engines.partitioned.engine import select_engine_tolerance, solve_partitioned_path
from proxkit.engines.partitioned.losses import BarrierChunkLoss, ChunkLoss, SmoothChunkLoss
from proxkit.engines.partitioned.problem import FiniteSumProblem, LossTraits, Solution, append_intercepts
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss
from proxkit.glm.alpha_max import compute_ridge_grid_weights, compute_ridge_start
from proxkit.glm.data import Dataset
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import Concavity, Settings
from proxkit.losses.base import Family, PiecewiseLinearFamily, SmoothFamily, Task
from proxkit.terms.datafit import Datafit
from proxkit.terms.groups import add_group_penalty
from proxkit.terms.penalty import Penalty
from proxkit.terms.subdifferential import compute_entry_alphas

_MAX_PREDICTION_ENTRIES = 1 << 20  # Bounds the memory of a chunk's predictions.


def create_chunk_loss(family: Family, classes: Array, task: Task, chunk: RowChunk) -> ChunkLoss:
    """Restrict the loss of ``task`` to the rows of ``chunk``."""
    y = chunk.y[:, 0] if chunk.y.shape[1:] == (1,) else chunk.y
    tasks = _create_tasks(family, Dataset(None, y, chunk.sqrt_weights**2, len(y), False, len(y), classes))
    chunk_task = next(candidate for candidate in tasks if candidate.first_output == task.first_output)
    if np.any(task.target_offset):
        chunk_task = chunk_task._replace(target=(chunk_task.target.T - task.target_offset).T)
    if isinstance(family, PiecewiseLinearFamily):
        low, high = (slope + np.zeros(len(y)) for slope in family.get_piece_slopes(chunk_task))
        return BarrierChunkLoss(PiecewiseLinearLoss(chunk_task.target, low, high), chunk.sqrt_weights)
    assert isinstance(family, SmoothFamily)
    datafit = family.create_datafit(chunk_task, chunk.sqrt_weights, chunk.offset)
    return SmoothChunkLoss(datafit) if isinstance(datafit, Datafit) else datafit.reshape(task.output_count, -1)


def _create_tasks(family: Family, data: Dataset) -> list[Task]:
    """A validation error loses its ", got ..." clause, which would disclose a value of the data."""
    try:
        return family.create_tasks(data, is_centered=False)
    except ValueError as error:
        message = str(error).partition(", got ")[0]
    raise ValueError(message)  # Outside the handler, since Dask also sends an exception's context.


class PartitionedProblem(GLMProblem):
    """Coefficients are flat, with an intercept after each output's features.

    ``data.y`` and ``data.weights`` summarize the blocks: they hold the mean target, or one row per class.
    """

    def __init__(self, data: Dataset, settings: Settings, design: Design | None = None) -> None:
        family = settings.family
        if not settings.has_engine:
            raise ValueError(
                "partitioned data need a loss that the path engines support, with L1, ridge and bound terms or "
                "disjoint groups; load the data into memory for this model"
            )
        if (is_piecewise_linear := isinstance(family, PiecewiseLinearFamily)) and data.X.executor.min_count:
            raise ValueError(
                "a pinball or hinge loss interpolates a few rows, which the sites' responses would disclose: use "
                "HuberLasso or LogisticLasso, or pass min_count=0 to accept the disclosure"
            )
        super().__init__(data, settings)
        self.X: PartitionedDesign = data.X.center_columns(settings.fit_intercept)
        if is_piecewise_linear and data.classes is None and settings.fit_intercept:
            self.tasks = [task._replace(target_offset=data.y[0]) for task in self.tasks]
        self._loss = LossTraits(family.is_squared_error, is_piecewise_linear, family.can_have_separation)
        self._null_models: dict[int, tuple[float, Solution]] = {}  # By task: alpha_max, and the solution there.

    def _get_feature_norms(self) -> Floats:
        return self.X.column_norms

    def _compute_column_norms(self) -> Floats:
        norms = self.X.moments.centered_norms
        return np.where(norms > 0, norms, self.X.column_norms)

    def build_engine_problem(self, task: Task) -> FiniteSumProblem:
        X, count, create_loss = self.X, task.output_count, self.make_loss_factory(task)
        penalty, groups = self.build_separable_penalty(task).take(np.tile(np.arange(X.shape[1]), count)), None
        penalty = append_intercepts(penalty, self._compute_column_norms() == 0, count, self.settings.fit_intercept)
        if self.settings.grouping is not None:
            labels, weights = (np.pad(terms, [(0, 0), (0, 1)]).ravel() for terms in self.build_group_terms(count, task))
            penalty, groups = add_group_penalty(penalty, labels, weights)

        def reduce_blocks(request: reductions.ReductionRequest) -> reductions.BlockReductions:
            reducer = functools.partial(reductions.compute_reductions, create_loss, request)
            max_rows = max(_MAX_PREDICTION_ENTRIES // (len(request.points) * count), 512)
            return reductions.BlockReductions(*X.sum_blocks(reducer, max_rows))

        norms = np.tile(X.chunk_column_norms, count)
        return FiniteSumProblem(reduce_blocks, self._loss, X.shape[0], count, norms, penalty, groups)

    def make_loss_factory(self, task: Task) -> reductions.LossFactory:
        return functools.partial(create_chunk_loss, self.settings.family, self.data.classes, task)

    def _compute_initial_point(self, task: Task, problem: FiniteSumProblem, coefs: Floats | None) -> Floats:
        """A smooth loss starts from the intercepts that are optimal at the mean of the features."""
        w = problem.penalty.project_zero_onto_bounds().reshape(problem.output_count, -1)
        if coefs is not None:
            w[:, :-1] = coefs.reshape(len(w), -1)
        family, sqrt_weights = self.settings.family, np.sqrt(self.data.weights)
        datafit = family.create_datafit(task, sqrt_weights, None) if isinstance(family, SmoothFamily) else None
        if isinstance(datafit, Datafit):
            intercepts = datafit.fit_intercepts(np.zeros((len(w), len(self.data.weights))))
            w[:, -1] = intercepts - w[:, :-1] @ (self.X.moments.mean - self.X.transform.shift)
        return np.clip(w.ravel(), problem.penalty.lower, problem.penalty.upper)

    def _compute_task_alpha_max(self, task: Task) -> float:
        if task.first_output in self._null_models:
            return self._null_models[task.first_output][0]
        problem = self.build_engine_problem(task)
        (l1, l2, lower, upper), null_coef = problem.penalty, problem.penalty.project_zero_onto_bounds()
        if is_ridge := not problem.sparsity_weights.any():
            l1 = compute_ridge_grid_weights(l2, np.append(self.standardization_scale + np.zeros(self.X.shape[1]), 1.0))
        is_fixed = (l1 if is_ridge else problem.sparsity_weights) > 0
        null_penalty = Penalty(0 * l1, l2, *np.where(is_fixed, null_coef, [lower, upper]))
        null_problem = problem._replace(penalty=null_penalty, groups=None)
        start, tol = self._compute_initial_point(task, null_problem, None), 1e-10 * self._loss.is_piecewise_linear
        (null_model,) = self._run_engine(task, null_problem, np.ones(1), start, tol)
        if is_ridge and self._loss.is_piecewise_linear:
            return self._compute_ridge_start(task, divide_or_zero(null_model.correlation, l2))
        entry_alphas = compute_entry_alphas(null_model.correlation, problem.penalty._replace(l1=l1), problem.groups)
        alpha_max = float(entry_alphas.max()) * (1 + 1e-12)
        if not (is_ridge or null_coef.any() or l2[~is_fixed].any()):
            self._null_models[task.first_output] = alpha_max, null_model
        return alpha_max

    def _compute_ridge_start(self, task: Task, w: Floats) -> float:
        w[-1] = -w[:-1] @ (self.X.moments.mean - self.X.transform.shift) * self.settings.fit_intercept
        reducer = functools.partial(_sum_squares, w, task.target_offset)
        return compute_ridge_start(*np.sum(self.X.executor.map_blocks(reducer, self.X.block_transforms), axis=0))

    def generate_solutions(
        self, task: Task, problem: FiniteSumProblem, alphas: Floats, start: Floats | None
    ) -> Iterable[Solution]:
        alpha_max, null_model = self._null_models.get(task.first_output, (np.inf, None))
        if null_model is not None:
            yield from [null_model] * int((alphas >= alpha_max).sum())
        tol = select_engine_tolerance(self.settings.tol, len(alphas))
        if self._loss.is_piecewise_linear:  # A barrier's gap counts all rows; its error, only those at a breakpoint.
            tol = min(tol * max(self.X.shape[0] / self.X.shape[1], 1), self.settings.tol)
        if len(alphas := alphas[alphas < alpha_max]):
            w = null_model.w if null_model and start is None else self._compute_initial_point(task, problem, start)
            yield from self._run_engine(task, problem, alphas, w, tol)

    def _run_engine(
        self, task: Task, problem: FiniteSumProblem, alphas: Floats, start: Floats, tol: float
    ) -> Iterable[Solution]:
        return solve_partitioned_path(problem, alphas, start, tol, self.settings.max_iter)

    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        problem = self.build_engine_problem(task)
        has_coupled_outputs = task.output_count > 1 and not self._loss.is_quadratic
        for alpha, solution in zip(alphas, self.generate_solutions(task, problem, alphas, start), strict=True):
            w = solution.w.reshape(task.output_count, -1)
            if has_coupled_outputs:  # As in memory, the free coefficients sum to zero over the classes, at equal loss.
                is_free = problem.get_unpenalized_mask(alpha) & np.isinf(problem.penalty[2:]).all(axis=0)
                w = w - w.mean(axis=0) * is_free[: w.shape[1]]
            solution = solution._replace(w=w.ravel())
            batch = problem.create_batch(solution, alpha, self.X.transform.shift, self.settings.tol)
            yield batch._replace(intercepts=batch.intercepts - (batch.intercepts.mean() if has_coupled_outputs else 0))

    def restrict_rows(self, X: PartitionedDesign) -> Self:
        """Return the same problem on a subset of the rows, from `select_rows`."""
        weights = self.data.weights * (X.moments.weight_sum / self.data.weights.sum())
        return type(self)(self.data._replace(X=X, weights=weights), self.settings)

    def _restrict_features(self, selected: Indices) -> tuple[Self, Indices]:
        settings = self.settings.fix_unselected_features(selected)._replace(grouping=None, concavity=Concavity())
        return self.replace_settings(settings), np.arange(self.X.shape[1])


def _sum_squares(w: Floats, target_offset: Array, block: DataBlock, transform: BlockTransform) -> Floats:
    """The weighted sums of squares of the predictions and of the targets, which are -1 or 1 for classes."""
    sums = np.zeros(2)
    for chunk in transform.iterate_chunks(block, _MAX_PREDICTION_ENTRIES):
        targets = chunk.y.ravel() - target_offset if transform.classes is None else 1.0
        sums += np.square([chunk.Z @ w, chunk.sqrt_weights * targets]).sum(axis=1)
    return sums
