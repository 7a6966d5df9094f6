"""Solvers that pass a linear model, written as a sum, to the engine of its estimator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from proxkit.canonical.composite import CompositeProblem
from proxkit.canonical.glm import LinearModel, get_linear_model
from proxkit.core.arrays import move_to_device, move_to_host
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL, estimate_factorization_rounding
from proxkit.core.types import Floats
from proxkit.design.base import CapacityError, Design
from proxkit.design.factory import make_design
from proxkit.design.multi_output import MultiOutputDesign
from proxkit.engines.batch import InitialPoint, PathBatch
from proxkit.engines.clustered.engine import ClusteredPathSolver
from proxkit.engines.clustered.problem import ClusteredProblem
from proxkit.engines.clustered.small_problem import solve_small_problem
from proxkit.engines.clustered.sorted_l1 import SortedNorm
from proxkit.engines.glm_path.engine import solve_path
from proxkit.engines.partitioned.device_path import DevicePathSolver
from proxkit.engines.piecewise_linear.engine import PiecewiseLinearModel, solve_piecewise_path
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss
from proxkit.losses.array_losses import create_array_loss
from proxkit.solvers.base import Solver
from proxkit.solvers.proximal_gradient import continue_with_fista
from proxkit.terms.datafit import Datafit
from proxkit.terms.groups import add_group_penalty

_MAX_FACTORIZATION_SIZE = 3000

_Batches = Iterator[tuple[PathBatch, float]]


class _GLMSolver(Solver):
    """An iteration is one bounded batch of the engine's work, of at most ``max_iter`` rounds."""

    max_iter: ClassVar[int] = 10_000
    provides_gap: ClassVar[bool] = True

    def _generate_batches(self, model: LinearModel, start: Floats, tol: float, max_iter: int) -> _Batches:
        """Each batch, with a bound on the difference between the objective and the engine's form of it."""
        raise NotImplementedError

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        model, x = get_linear_model(problem), problem.x0
        assert not isinstance(model, str)
        fun = problem.objective.compute_value(x)
        yield State(x, fun, gap=fun - model.constant)  # Without its constant, the objective is never negative.
        factor, max_iter = model.scale_factor, problem.max_iter or self.max_iter
        # The engine's tol is relative to the objective without its constant, so it may have to be tightened.
        for tol in (problem.tol, 1e-3 * problem.tol, 0.0):
            start = model.pack_coefficients(move_to_host(x))
            for batch, form_error in self._generate_batches(model, start, tol, max_iter):
                x = move_to_device(model.unpack_solution(batch, x.shape), x)
                fun, gap = factor * float(batch.fun[0]) + model.constant, factor * float(batch.gap[0] + form_error)
                error = factor * float(batch.objective_rounding_error[0] + 2 * form_error)
                # The engine's objective may be that of an intermediate alpha, or exceed the maximum that it bounds.
                if model.has_epigraph_variable or problem.records_iterates:
                    lower_bound, fun = fun - gap, problem.objective.compute_value(x)
                    gap = gap if batch.finalized_count else max(fun - lower_bound, 0.0)
                state = State(x, fun, gap=gap, rounding_error=error + ROUNDING_RTOL * abs(model.constant))
                yield state._replace(status=None if batch.status == "converged" else batch.status)
        yield state._replace(status="stalled")


@dataclass(frozen=True)
class Coordinate(_GLMSolver):
    """The engine behind `Lasso` and the other smooth models: working sets, with exact active-set steps or descent.

    It takes least squares or a smooth loss of a real matrix, plus L1, ridge, bound and group terms. A loss other than
    least squares takes proximal Newton steps (Lee, Sun and Saunders, 2014, "Proximal Newton-type methods for minimizing
    composite functions"). A matrix on a device stays there; beyond 4,000 coefficients at once, `FISTA` continues.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import L1, Coordinate, LeastSquares, minimize
    >>> minimize(LeastSquares(np.eye(2), [3.0, 0.5]) + L1(), method=Coordinate()).x.round(6)
    array([2., 0.])
    """

    name: ClassVar[str] = "coordinate"
    rate: ClassVar[str] = "exact in finitely many steps, or linear on large working sets"

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        model = get_linear_model(problem)
        if isinstance(model, str):
            return model
        if model.cluster_penalty is not None:
            return "it needs a penalty of L1, ridge, bound and group terms"
        return "it needs a smooth loss" if isinstance(model.loss, PiecewiseLinearLoss) else None

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        try:
            for state in super().generate_iterates(problem):
                yield state
        except CapacityError:
            yield from continue_with_fista(problem, state.x)

    def _generate_batches(self, model: LinearModel, start: Floats, tol: float, max_iter: int) -> _Batches:
        design, loss = make_design(model.matrix, model.row_weights, model.intercept_column is not None), model.loss
        assert not isinstance(loss, PiecewiseLinearLoss)
        design = design if model.output_count == 1 else MultiOutputDesign(design, model.output_count)
        penalty, groups = add_group_penalty(model.penalty, model.group_labels, model.group_weights)
        solve = solve_path if design.has_storage else DevicePathSolver(create_array_loss).solve_path
        for batch in solve(design, loss, penalty, groups, np.ones(1), InitialPoint(start), tol, max_iter):
            yield batch, _estimate_form_error(model, design, batch)


@dataclass(frozen=True)
class Clustered(_GLMSolver):
    """The engine for sorted and fused penalties: an active-set method with one unknown per cluster of coefficients.

    It takes least squares or a smooth loss of a real matrix, plus `SortedL1`, `LinfNorm` or 1-D `TotalVariation`, and
    any of `L1` and `SquaredL2` with scalar weights and `NonNegative`. Zeros and ties in the solution are exact.

    Examples
    --------
    >>> from proxkit import Clustered, LeastSquares, SortedL1, minimize
    >>> objective = LeastSquares([[1, 0], [0, 1]], [4, -3.5]) + SortedL1([2, 1])
    >>> minimize(objective, method=Clustered()).x.round(6)
    array([ 2.25, -2.25])
    """

    name: ClassVar[str] = "clustered"
    rate: ClassVar[str] = "exact in finitely many steps, or that of FISTA with thousands of clusters"
    has_exact_zeros: ClassVar[bool] = True

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        model = get_linear_model(problem)
        if isinstance(model, str) or model.cluster_penalty is None or isinstance(model.loss, PiecewiseLinearLoss):
            return "it needs one smooth loss of a real matrix, and a sorted or fused penalty with a scalar L1 weight"
        return None

    def _generate_batches(self, model: LinearModel, start: Floats, tol: float, max_iter: int) -> _Batches:
        assert model.cluster_penalty is not None and not isinstance(model.loss, PiecewiseLinearLoss)
        (norm, ridge, _), X, y = model.cluster_penalty, model.matrix, model.loss
        is_plain = type(X) is np.ndarray and type(y) is np.ndarray and not (ridge or model.constant)
        if is_plain and isinstance(norm, SortedNorm) and model.row_weights.min() == 1:
            assert isinstance(y, np.ndarray)
            if small_batch := solve_small_problem(X, y, norm, 1 / model.scale_factor, start, tol):
                yield small_batch, 0.0
                return
        design = make_design(model.matrix, model.row_weights, is_centered=False)
        solver = ClusteredPathSolver(ClusteredProblem(design, model.loss, model.cluster_penalty))
        for batch in solver.solve_path(np.array([1 / model.scale_factor]), start, tol, max_iter):
            yield batch, _estimate_form_error(model, design, batch)


def _estimate_form_error(model: LinearModel, design: Design, batch: PathBatch) -> float:
    """The error of writing a quadratic form as least squares."""
    if model.constant == 0 or isinstance(model.loss, Datafit):
        return 0.0
    return estimate_factorization_rounding(float(np.abs(batch.coefs[0]) @ design.column_norms[batch.columns]))


@dataclass(frozen=True)
class Piecewise(_GLMSolver):
    """The engine behind `QuantileRegressor` and `LinearSVC`: simplex pivots, PDHG or interior points, on working sets.

    It takes one piecewise-linear loss of a real matrix, plus L1, ridge and bound terms.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import L1, Piecewise, minimize
    >>> minimize(L1().compose(np.ones((3, 1)), [1.0, 2.0, 9.0]), method=Piecewise()).x.round(6)
    array([2.])
    """

    name: ClassVar[str] = "piecewise"
    rate: ClassVar[str] = (
        "a few pivots per coefficient or tens of factorizations; linear with a ridge on large sparse data"
    )

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        model = get_linear_model(problem)
        if isinstance(model, str):
            return model
        if not isinstance(model.loss, PiecewiseLinearLoss) or model.group_weights.any() or model.cluster_penalty:
            return "it needs one absolute, pinball, hinge, ReLU or LinfNorm loss, plus any of L1, SquaredL2 and Box"
        l1, l2, lower, upper = model.penalty
        is_ridge = ((l1 == 0) & (l2 > 0) & (lower == -np.inf) & (upper == np.inf)).sum() >= len(l1) - 1
        if l2.any() and not is_ridge and min(*model.matrix.shape, (l1 == 0).sum()) > _MAX_FACTORIZATION_SIZE:
            return f"beside a ridge, it needs at most {_MAX_FACTORIZATION_SIZE} rows or columns without an L1 term"
        return None

    def _generate_batches(self, model: LinearModel, start: Floats, tol: float, max_iter: int) -> _Batches:
        assert isinstance(model.loss, PiecewiseLinearLoss)
        problem = PiecewiseLinearModel(model.matrix, model.loss, model.penalty, model.intercept_column is not None)
        return ((batch, 0.0) for batch in solve_piecewise_path(problem, np.ones(1), start, tol, max_iter))
