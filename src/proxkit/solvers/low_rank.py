"""Matrix completion and robust PCA, by the engines of their estimators."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from proxkit.canonical.composite import CompositeProblem
from proxkit.canonical.low_rank import canonicalize_low_rank
from proxkit.core.arrays import get_namespace, make_contiguous
from proxkit.core.result import State
from proxkit.engines.low_rank.completion import CompletionEngine
from proxkit.engines.low_rank.robust_pca import generate_robust_pca_iterates
from proxkit.solvers.base import Solver


@dataclass(frozen=True)
class LowRank(Solver):
    """The engines of `MatrixCompletion` and `RobustPCA`, for a nuclear norm plus a squared or L1 loss.

    The loss may cover all entries or a `Mask` of them. The engines compute no full SVD, and select their own initial
    point.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import LowRank, Nuclear, SquaredL2, minimize
    >>> objective = SquaredL2(0.5).shift(np.ones((2, 2))) + Nuclear()
    >>> minimize(objective, method=LowRank()).x.round(2)
    array([[0.5, 0.5],
           [0.5, 0.5]])
    """

    name: ClassVar[str] = "low-rank"
    rate: ClassVar[str] = "linear in practice, with a few thin matrix products per iteration"
    max_iter: ClassVar[int] = 10_000
    provides_gap: ClassVar[bool] = True
    is_descent_method: ClassVar[bool] = False

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        if canonicalize_low_rank(problem) is None:
            return "it needs Nuclear, and the squared or absolute residuals of a real matrix or a Mask of it"
        return None

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        form, tol, max_iter = canonicalize_low_rank(problem), problem.tol, problem.max_iter or self.max_iter
        assert form is not None
        is_wide = form.matrix.shape[0] < form.matrix.shape[1]
        matrix, mask = (make_contiguous(array.T if is_wide else array) for array in (form.matrix, form.observed_mask))
        if form.has_squared_loss:
            scale, (rows, columns) = 2 * form.loss_weight, get_namespace(mask).nonzero(mask)
            engine = CompletionEngine(rows, columns, matrix[rows, columns], tuple(matrix.shape))
            states = engine.generate_iterates(form.nuclear_weight / scale, tol, max_iter)
        else:
            scale = form.nuclear_weight
            states = generate_robust_pca_iterates(matrix, mask, form.loss_weight / scale, tol, max_iter)
        for state in states:
            assert state.gap is not None
            U, singular_values, V = state.x.transpose() if is_wide else state.x
            x, gap = (U * singular_values) @ V.T, float(scale * state.gap)
            yield State(x, scale * state.fun, gap=gap, rounding_error=scale * state.rounding_error)
