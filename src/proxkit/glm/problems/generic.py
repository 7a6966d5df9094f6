"""Any loss with any penalty, expressed as a sum of functions and solved by `minimize`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from proxkit.canonical.composite import WarmStartCache
from proxkit.catalog.derived import SeparableSum
from proxkit.catalog.elastic_net import L1, Box, SquaredL2
from proxkit.catalog.group_norms import GroupL2
from proxkit.core.arrays import move_to_host
from proxkit.core.result import Result
from proxkit.core.types import Array, Floats, Indices
from proxkit.design.device_features import DeviceFeatures, SparseFeatures
from proxkit.design.sparse import convert_to_canonical_csc
from proxkit.engines.batch import PathBatch
from proxkit.functions.base import Function
from proxkit.functions.decomposition import sum_functions
from proxkit.glm.alpha_max import bisect_alpha_max, estimate_alpha_max
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import Grouping
from proxkit.linops.operators import make_columnwise_operator
from proxkit.losses.base import Task
from proxkit.losses.weighted import build_weighted_loss
from proxkit.planning.minimize import minimize_subproblem
from proxkit.planning.rules import METHODS


def _build_group_term(grouping: Grouping, feature_count: int, output_count: int) -> Function:
    """The sum of the group norms, as a function of the raveled (features, outputs) coefficients."""
    members, labels, weights, spans_outputs, _ = grouping
    indices = (members[:, None] * output_count + np.arange(output_count)).ravel()
    outputs = np.arange(output_count) * (not spans_outputs)
    labels, weights = (labels[:, None] * (outputs[-1] + 1) + outputs).ravel(), np.repeat(weights, output_count)
    group_weights = np.zeros(labels.max() + 1)
    group_weights[labels] = weights
    size = feature_count * output_count
    if np.array_equal(np.sort(indices), np.arange(size)) and (group_weights[labels] == weights).all():  # It has a prox.
        return GroupL2(labels[indices.argsort()], group_weights)
    selector = sp.csr_array((weights, (np.arange(len(indices)), indices)), (len(indices), size))
    return GroupL2(labels).compose(selector)


class GenericProblem(GLMProblem):
    """The variable has a column per output, a row per standardized feature, and a last row for the intercept."""

    @functools.cached_property
    def _scales(self) -> Floats:
        return np.where(self.standardization_scale > 0, self.standardization_scale, 1.0) * np.ones(self.data.X.shape[1])

    @functools.cached_property
    def _matrix_and_centers(self) -> tuple[Array, Floats]:
        """The centered, scaled rows of non-zero weight with an intercept column; and the subtracted centers."""
        X: Array = self.data.X
        means, norms, rows = self.design.column_means, self.design.column_norms, np.flatnonzero(self.data.weights)
        ones = np.full((len(rows), 1), self.settings.fit_intercept * 1.0)
        if isinstance(X, np.ndarray):
            return np.hstack([(X[rows] - means) * ((norms > 0) / self._scales), ones]), means
        # A column whose mean exceeds its standard deviation is at least half full, so centering adds few entries.
        centers = means * (np.abs(means) * self.data.weights.sum() ** 0.5 > norms)
        if isinstance(X, DeviceFeatures):
            centers = centers if isinstance(X, SparseFeatures) else means
            X = (X if len(rows) == X.shape[0] else X.take_rows(rows)).shift_columns(centers)
            return X.scale((norms > 0) / self._scales, axis=1).append_column(ones[:, 0]), centers
        X = convert_to_canonical_csc(X)[rows] - sp.csc_array(ones) @ sp.csr_array(centers[None])
        return sp.hstack([X @ sp.diags_array(1 / self._scales), ones], format="csr"), centers

    def _scale_rows(self, factors: Floats) -> Any:
        """The matrix with its rows multiplied by ``factors``, in a form that `compose` accepts."""
        matrix, is_unscaled = self._matrix_and_centers[0], (factors == 1).all()
        if isinstance(matrix, DeviceFeatures):
            return (matrix if is_unscaled else matrix.scale(factors, axis=0)).array
        return matrix if is_unscaled else sp.diags_array(factors) @ matrix

    def _build_loss(self, task: Task) -> Function:
        (function, signs, b), rows = self.settings.family.create_function(task), np.flatnonzero(self.data.weights)
        if self.settings.family.is_squared_error and task.output_count > 1:
            sqrt_weights = np.sqrt(self.data.weights[rows])
            operator = make_columnwise_operator(self._scale_rows(sqrt_weights), task.output_count)
            return function.compose(operator, (task.target[:, rows] * sqrt_weights).T)
        zeros = np.zeros(len(self.data.weights))
        signs, b = (
            (zeros + signs)[rows],
            (zeros + b - (0.0 if self.data.offset is None else signs * self.data.offset))[rows],
        )
        function = build_weighted_loss(function, rows, self.data.weights)
        if task.output_count > 1:
            return function.compose(make_columnwise_operator(self._scale_rows(signs), task.output_count))
        return function.compose(self._scale_rows(signs), b)

    def _build_penalty(self, output_count: int) -> Function:
        """The penalty of one output's coefficients; or, for groups that span the outputs, of all of them."""
        settings, (l1, l2, _, _) = self.settings, self.settings.penalty
        if (function := settings.penalty_function) is not None:
            factor = settings.penalty_factor
            return function if factor is None else function.compose(sp.diags_array(factor))
        terms = [] if settings.grouping is None else [_build_group_term(settings.grouping, len(l1), output_count)]
        l1, l2 = np.repeat(l1, output_count), np.repeat(l2, output_count)
        terms += [cls(weight) for cls, weight in ((L1, l1), (SquaredL2, l2 / 2)) if weight.any()]
        return sum_functions(terms or [L1(0.0)])

    def _embed_coefficient_term(self, function: Function, output_count: int) -> Function:
        """Extend a function of the coefficients to the whole variable, which includes the intercepts."""
        feature_count = len(self._scales)
        indices = np.arange(feature_count * output_count).reshape(feature_count, output_count)
        blocks = list(indices.T) if self.settings.penalty_function is not None else [indices.ravel()]
        return SeparableSum([function] * len(blocks), blocks)

    def _minimize_with_bounds(
        self, objective: Function, x: Floats, lower: Floats, upper: Floats, cache: WarmStartCache
    ) -> Result:
        output_count = len(x) // (len(lower) + 1)
        if np.isfinite(lower).any() or np.isfinite(upper).any():
            lower, upper = np.append(lower * self._scales, -np.inf), np.append(upper * self._scales, np.inf)
            objective += Box(np.repeat(lower, output_count), np.repeat(upper, output_count))
        result = minimize_subproblem(objective, x, self.settings.tol, 10 * self.settings.max_iter, cache)
        return dataclasses.replace(result, x=move_to_host(result.x))

    def _compute_task_alpha_max(self, task: Task) -> float:
        """Computed from the gradient of the loss at the intercept-only model."""
        loss, zeros = self._build_loss(task), np.zeros(len(self._scales))
        x0, (_, _, lower, upper) = np.zeros((len(zeros) + 1) * task.output_count), self.settings.penalty
        null_model = self._minimize_with_bounds(loss, x0, zeros, zeros, WarmStartCache()).x
        gradient = move_to_host(loss.subgradient(null_model))
        descent = -gradient.reshape(-1, task.output_count)[:-1] / self.objective_multiplier
        descent *= np.where(descent > 0, upper[:, None] > 0, lower[:, None] < 0)  # Drop infeasible directions.
        directions = descent.T if self.settings.penalty_function is not None else [descent.ravel()]
        if not (penalty := self._build_penalty(task.output_count)).traits.is_homogeneous:
            return max(estimate_alpha_max(penalty, direction, self.coefficient_scale) for direction in directions)
        return max(bisect_alpha_max(penalty, direction) for direction in directions)

    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        output_count, lower, upper = task.output_count, self.settings.penalty.lower, self.settings.penalty.upper
        loss, penalty = self._build_loss(task), self._build_penalty(output_count)
        x = np.zeros((len(lower) + 1, output_count))
        if start is not None:
            x[:-1] = (start.reshape(output_count, -1) * self._scales).T
        if (constraint := self.settings.constraint) is not None:
            if self.settings.standardize:  # The constraint applies to the unstandardized coefficients.
                constraint = constraint.compose(sp.diags_array(1 / self._scales))
            loss += self._embed_coefficient_term(constraint, output_count)
        previous_x, cache = x, WarmStartCache()
        for i, alpha in enumerate(alphas):
            objective = loss + self._embed_coefficient_term(alpha * self.objective_multiplier * penalty, output_count)
            x0 = x
            if i > 1 and penalty.traits.is_homogeneous and alphas[i - 2] > alphas[i - 1]:
                # The path of a homogeneous penalty is nearly linear, so extrapolate without changing any sign.
                x0 = x + (x - previous_x) * min((alphas[i - 1] - alpha) / (alphas[i - 2] - alphas[i - 1]), 1.0)
                x0 = np.where(x0 * x > 0, x0, 0.0)
            result = self._minimize_with_bounds(objective, x0.ravel(), lower, upper, cache)
            if result.status in ("infeasible", "unbounded"):
                raise ValueError(f"loss and penalty have no minimum together. {result.message}")
            has_exact_zeros = METHODS[result.method].has_exact_zeros
            solution = result.x if has_exact_zeros else self._threshold_coefficients(objective, result)
            previous_x, x = x, solution.reshape(x.shape)
            yield self._create_batch(x, result)

    def _create_batch(self, x: Floats, result: Result) -> PathBatch:
        """The solution ``x`` in the original units of the features."""
        coefs = np.clip(x[:-1].T / self._scales, self.settings.penalty.lower, self.settings.penalty.upper)
        intercepts = x[-1:] * self.settings.fit_intercept - coefs @ self._matrix_and_centers[1]
        fun, gap = np.array([[result.fun], [np.nan if result.gap is None else result.gap]])
        status: Any = result.status
        columns, n_iter = np.arange(coefs.size), np.array([result.nit or 1])
        return PathBatch(columns, coefs.reshape(1, -1), fun, gap, np.zeros(1), n_iter, 1, status, intercepts)

    def _threshold_coefficients(self, objective: Function, result: Result) -> Floats:
        """Zero as many small effects as possible without increasing the objective or the constraint violation.

        The iterates of a splitting method are sparse only in the limit.
        """
        x, (_, _, lower, upper) = result.x.reshape(len(self._scales) + 1, -1), self.settings.penalty
        can_be_zero = (lower <= 0) & (upper >= 0)
        effects = np.abs(x[:-1]) * np.where(can_be_zero, self.design.column_norms / self._scales, np.nan)[:, None]
        objective, max_effect = objective.validate_input("x", result.x)[0], np.nanmax(effects, initial=0.0)
        for fraction in 10.0 ** -np.arange(9):
            trial = np.vstack([np.where(effects <= fraction * max_effect, 0.0, x[:-1]), x[-1:]]).ravel()
            if objective.compute_value(trial) <= result.fun and objective.compute_violation(trial) <= result.violation:
                return trial
        return result.x

    def _restrict_features(self, selected: Indices) -> tuple[Self, Indices]:
        """The penalty's constraints need every feature, so bounds fix the unselected features at zero."""
        return self.replace_settings(self.settings.fix_unselected_features(selected)), np.arange(len(self._scales))
