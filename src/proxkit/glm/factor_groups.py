"""A group penalty on factors that does not depend on their reference levels.

Each reference level gets a column too, and the intercept absorbs a common shift of a factor's coefficients. Minimized
over that shift, ``|sqrt(frequencies) * w|_2`` is the standard deviation of the factor's effect. That is the penalty
on an orthonormalized group (Simon and Tibshirani, 2012, "Standardization and the Group Lasso Penalty"), but the
matrix stays sparse.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats, Indices, Mask
from proxkit.engines.batch import PathBatch
from proxkit.glm.path_solution import PathSegment, PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.selection import create_problem
from proxkit.glm.settings import Grouping
from proxkit.losses.base import Task


class _Expansion(NamedTuple):
    problem: GLMProblem  # The reference columns follow all others.
    membership: sp.csr_array  # For each reference column, the indicators of the other levels that occur.
    means: Floats  # Of the columns other than the references.


class FactorGroupProblem(GLMProblem):
    """Its data and its solutions have no reference columns; only the problem that it solves does."""

    @functools.cached_property
    def _expansion(self) -> _Expansion:
        X: Array = self.data.X
        data, settings, fractions = self.data, self.settings, self.data.weights / self.data.weights.sum()
        membership, is_absent = self._find_factors(means := fractions @ X)
        references = 1.0 - (X @ membership.T.tocsc()).toarray() if sp.issparse(X) else 1.0 - (membership @ X.T).T
        X = sp.hstack([X, sp.csc_array(references)], format="csc") if sp.issparse(X) else np.hstack([X, references])
        sources = np.append(np.arange(len(is_absent)), membership.indices[membership.indptr[:-1]])
        # `standardize` scales an indicator by sqrt(frequency * (1 - frequency)); this removes the second factor.
        is_level = np.append(membership.sum(axis=0), np.ones(membership.shape[0])) > 0
        scales = np.ones(len(sources))
        if settings.standardize:
            scales[is_level] = np.maximum(1 - (fractions @ X)[is_level], np.finfo(float).eps) ** -0.5
        penalty, grouping = settings.penalty.take(sources), settings.grouping
        if grouping is not None:
            grouping = _expand_grouping(grouping, sources, is_absent, np.less(*settings.penalty[2:]))
            weights = grouping.weights
            grouping = grouping._replace(weights=weights * scales[grouping.feature_indices], nominal_weights=weights)
        settings = settings._replace(penalty=penalty._replace(l2=penalty.l2 * scales**2), grouping=grouping)
        return _Expansion(create_problem(data._replace(X=X, encoder=None), settings), membership, means)

    def _find_factors(self, means: Floats) -> tuple[sp.csr_array, Mask]:
        """The columns of each factor that needs a reference column, and the levels that no row has.

        The reference has no effect on a factor with two levels or without a penalty, and a bound refers to it.
        """
        encoder, penalty = self.data.encoder, self.settings.penalty
        assert encoder is not None
        is_symmetric = (self.settings.compute_l1_weights() + penalty.l2 > 0) & np.isinf([penalty.lower, penalty.upper])
        is_absent, factors = np.zeros(len(means), bool), []
        for index in encoder.factor_indices:
            columns = np.arange(*encoder.offsets[index : index + 2])
            is_absent[columns] = means[columns] == 0
            present = columns[means[columns] > 0]
            if encoder.columns[index].has_reference and len(present) > 1 and is_symmetric[:, columns].all():
                factors.append(present)
        indices, indptr = np.concatenate([np.empty(0, np.intp), *factors]), np.cumsum([0, *map(len, factors)])
        return sp.csr_array((np.ones(len(indices)), indices, indptr), (len(factors), len(means))), is_absent

    def replace_weights(self, weights: Floats) -> Self:
        return type(self)(self.data._replace(weights=weights), self.settings)

    def _compute_task_alpha_max(self, task: Task) -> float:
        return self._expansion.problem._compute_task_alpha_max(task)

    def _generate_batches(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        raise NotImplementedError("solve_path runs the engine of the expanded problem")

    def solve_path(self, alphas: Floats, start: Floats | None = None) -> PathSolution:
        problem, membership, means = self._expansion
        feature_count, output_count = membership.shape[1], self.output_count
        if start is not None:  # The optimal shift gives each factor a mean effect of zero.
            shifts = membership @ (start * means).T
            start = np.hstack([start - (membership.T @ shifts).T, -shifts.T])
        solution = problem.solve_path(alphas, start)
        expanded: Array = solution.build_sparse_coefs().reshape(len(alphas) * output_count, -1).tocsr()
        shifts = expanded[:, feature_count:]
        coefs = (expanded[:, :feature_count] - shifts @ membership).reshape(len(alphas), -1).tocsr()
        support = np.unique(coefs.indices).astype(np.intp)
        intercepts = solution.intercepts
        if not self.settings.family.is_partial_likelihood:  # That loss ignores a shift, and its intercept is zero.
            intercepts = intercepts + shifts.sum(axis=1).reshape(intercepts.shape)
        segment = PathSegment(0, support, coefs[:, support].toarray())
        return solution._replace(segments=[segment], feature_count=feature_count, intercepts=intercepts)


def _expand_grouping(grouping: Grouping, sources: Indices, is_absent: Mask, is_free: Mask) -> Grouping:
    """Add each reference column to the groups of its source. A level that a fold lacks does not count in a size."""
    members, labels, feature_count = grouping.feature_indices, grouping.labels, len(is_absent)
    sizes, absent_counts = np.bincount(labels, is_free[members]), np.bincount(labels, (is_free & is_absent)[members])
    weights = grouping.weights * np.sqrt(np.maximum(sizes - absent_counts, 1) / np.maximum(sizes, 1))[labels]
    references = np.full(feature_count, -1)
    references[sources[feature_count:]] = np.arange(feature_count, len(sources))
    is_source = references[members] >= 0
    return grouping._replace(
        feature_indices=np.append(members, references[members[is_source]]),
        labels=np.append(labels, labels[is_source]),
        weights=np.append(weights, weights[is_source]),
    )
