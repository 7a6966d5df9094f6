"""A partitioned problem as the client sees it, and the solution that an engine returns for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from proxkit.core.certification import Evaluation, SolverReport, certify_solution
from proxkit.core.tolerances import ROUNDING_RTOL, compute_gap_threshold, estimate_dot_rounding
from proxkit.core.types import Floats, Indices, Mask
from proxkit.engines.batch import PathBatch, PathStatus
from proxkit.engines.partitioned import block_reductions as reductions
from proxkit.terms.duality_gap import build_dual_summary, compute_objective_and_gap
from proxkit.terms.groups import NO_GROUPS, Groups, compute_penalty_value, compute_sparsity_weights
from proxkit.terms.penalty import Penalty


class LossTraits(NamedTuple):
    is_quadratic: bool
    is_piecewise_linear: bool
    can_have_separation: bool


def append_intercepts(penalty: Penalty, is_constant: Mask, output_count: int, has_intercept: bool) -> Penalty:
    """Add an intercept after each output's features, and fix the coefficients of the constant features."""
    l1, l2, lower, upper, null_coef = np.reshape([*penalty, penalty.project_zero_onto_bounds()], (5, output_count, -1))
    terms, bound = [l1, l2, *np.where(is_constant, null_coef, [lower, upper])], np.inf if has_intercept else 0.0
    intercept_terms = np.tile(np.reshape([0.0, 0.0, -bound, bound], (4, 1, 1)), (1, output_count, 1))
    return Penalty(*np.concatenate([terms, intercept_terms], axis=2).reshape(4, -1))


class FiniteSumProblem(NamedTuple):
    """A sum of losses over blocks of rows, plus a penalty.

    Coefficients are flat: all columns of the first output, then of the second. The last column is the intercept's.
    """

    reduce_blocks: Callable[[reductions.ReductionRequest], reductions.BlockReductions]
    loss: LossTraits
    row_count: int
    output_count: int
    column_norms: Floats  # Per coefficient.
    penalty: Penalty
    groups: Groups | None

    @property
    def weight_sum(self) -> float:
        return float(self.column_norms[-1] ** 2)

    @property
    def sparsity_weights(self) -> Floats:
        return compute_sparsity_weights(self.penalty, self.groups)

    @property
    def variable_mask(self) -> Mask:
        """The coefficients that the bounds do not fix."""
        return self.penalty.lower < self.penalty.upper

    def get_unpenalized_mask(self, alpha: float) -> Mask:
        return ((self.sparsity_weights + self.penalty.l2) * alpha == 0) & self.variable_mask

    def get_column_mask(self, coef_mask: Mask) -> Mask:
        """The columns that ``coef_mask`` selects for any output."""
        return np.any(coef_mask.reshape(self.output_count, -1), axis=0)

    def evaluate_points(
        self, points: list[Floats], evaluations: list[reductions.EvaluationRequest], working_set: Indices
    ) -> reductions.BlockReductions:
        """Run one round."""
        stacked = np.reshape(points, (len(points), self.output_count, -1))
        return self.reduce_blocks(reductions.ReductionRequest(stacked, evaluations, working_set))

    def evaluate_loss(
        self, points: list[Floats], barrier_parameter: float = 0.0, needs_hessian: bool = False
    ) -> reductions.BlockReductions:
        """Run one round that evaluates ``points`` without reference to a step."""
        trials = [reductions.EvaluationPoint(index, 0.0, barrier_parameter) for index in range(len(points))]
        requests = [reductions.EvaluationRequest(trial, trial.point_index, trial, needs_hessian) for trial in trials]
        return self.evaluate_points(points, requests, np.arange(len(points[0]) // self.output_count))

    def compute_penalty(self, w: Floats, alpha: float) -> float:
        return alpha * compute_penalty_value(self.penalty, self.groups or NO_GROUPS, w)

    def compute_gap(
        self, w: Floats, alpha: float, loss: float, fenchel_young_gap: float, correlation: Floats, dual_norm: float
    ) -> float:
        """The duality gap of ``w`` and a dual point with this ``correlation``. The loss must be non-negative."""
        tolerances = estimate_dot_rounding(self.row_count) * dual_norm * self.column_norms
        dual = build_dual_summary(np.array([correlation]), loss=loss, correlation_tolerance=1.0)
        dual.fenchel_young_gap[0], dual.gap_scaling_derivative[0] = fenchel_young_gap, loss
        alphas, ones = np.array([[alpha], [1.0]])
        _, gap = compute_objective_and_gap(w[None], dual, alphas, ones, self.penalty, self.groups, tolerances)
        return float(gap[0])

    def estimate_rounding_error(self, w: Floats, fun: float, dual_norm: float) -> float:
        """The error of the objective ``fun`` from its summation and from the rounding of the predictions."""
        prediction_norm = float(np.abs(w) @ self.column_norms)
        gradient_norm = np.nan_to_num(min(dual_norm, 1e150) + ROUNDING_RTOL * prediction_norm)
        slope = self.weight_sum**0.5 if self.loss.is_piecewise_linear else gradient_norm
        return ROUNDING_RTOL * (fun + prediction_norm * slope)

    def create_batch(self, solution: "Solution", alpha: float, shift: Floats, tol: float) -> PathBatch:
        """Decide success at ``solution.w``, whose intercepts are for columns with ``shift`` subtracted.

        This takes no round, since an engine returns a point whose loss the blocks have summed.
        """
        w, (_, _, lower, upper) = solution.w, self.penalty
        fun = solution.loss + self.compute_penalty(w, alpha) if ((lower <= w) & (w <= upper)).all() else np.inf
        evaluation, proposal = Evaluation(w, fun, solution.rounding_error), SolverReport(solution.fun, solution.gap)
        gap, success = certify_solution(evaluation, proposal, tol)
        status = "converged" if success and solution.status != "unattained" else solution.status
        w = w.reshape(self.output_count, -1)
        coefs, intercepts = w[:, :-1].reshape(1, -1), (w[:, -1] - w[:, :-1] @ shift)[None]
        funs, gaps, errors = np.array([[fun], [gap], [solution.rounding_error]])
        columns, counts = np.flatnonzero(coefs), np.array([solution.round_count])
        return PathBatch(columns, coefs[:, columns], funs, gaps, errors, counts, 1, status, intercepts)


class Solution(NamedTuple):
    """An engine's proposal. ``status`` says why the engine stopped, and is reported only if certification fails."""

    w: Floats
    loss: float  # Summed over the blocks at `w`.
    fun: float
    gap: float
    rounding_error: float
    correlation: Floats  # Of the best dual point.
    round_count: int = 0
    status: PathStatus = "stalled"

    def is_within_tolerance(self, tol: float) -> bool:
        return bool(self.gap <= compute_gap_threshold(self.fun, self.gap, tol, self.rounding_error))
