"""A smooth loss of a design plus a clustering norm: its objective, its null model and its duality gap."""

from typing import NamedTuple

import numpy as np

from proxkit.core.tolerances import ROUNDING_RTOL, estimate_dot_rounding, estimate_squares_rounding
from proxkit.core.types import Floats
from proxkit.design.base import Design
from proxkit.engines.clustered.active_set import ClusterNorm
from proxkit.engines.clustered.columns import ScaledColumns, Subspace
from proxkit.engines.clustered.hessian import ReducedHessian
from proxkit.terms.datafit import Datafit, LossEvaluation, compute_fenchel_young_gap, compute_hessian_weights

_MAX_BACKTRACKS = 60
_MAX_NULL_MODEL_STEPS = 60


class ClusterPenalty(NamedTuple):
    """``norm(u) + ridge |u|^2 / 2`` of ``u = scales * w``. A coefficient of zero scale is not penalized."""

    norm: ClusterNorm
    ridge: float
    scales: Floats

    def compute_value(self, u: Floats) -> float:
        return self.norm.compute_value(u) + (self.ridge * float(u @ u) / 2 if self.ridge else 0.0)


class Iterate(NamedTuple):
    u: Floats
    coordinates: Floats  # In the subspace of the intercept and the unpenalized columns.
    product: Floats  # The predictions of `u` alone.
    penalty: float
    loss: float
    rounding_error: float
    residual: Floats
    evaluation: LossEvaluation | None

    def compute_objective(self, alpha: float) -> float:
        return self.loss + alpha * self.penalty


class DualPoint(NamedTuple):
    theta: Floats
    correlation: Floats
    fenchel_young_gap: float


class ClusteredProblem:
    """An array ``loss`` means ``|loss - Z w|^2 / 2``. A centered ``design`` implies an intercept."""

    def __init__(self, design: Design, loss: Datafit | Floats, penalty: ClusterPenalty) -> None:
        self.design, self.loss, self.penalty = design, loss, penalty
        self.columns, self.is_quadratic = ScaledColumns(design, penalty.scales), not isinstance(loss, Datafit)
        self._free = np.flatnonzero((penalty.scales == 0) & (design.column_norms > 0))
        vectors = design.sqrt_weights[None][: int(design.is_centered)]
        if len(self._free):
            vectors = np.vstack([vectors, design.take_columns(self._free).apply_forward(np.eye(len(self._free)))])
        norms = np.linalg.norm(vectors, axis=1)
        self.unpenalized = self._null_space = Subspace(vectors, norms)
        self._null_indptr = indptr = penalty.norm.get_null_space()
        if len(indptr) > 1:
            labels = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
            images = design.apply_forward((labels == np.arange(len(indptr) - 1)[:, None]) * self.columns.factors)
            norms = np.append(norms, np.bincount(labels, self.columns.norms))
            self._null_space = Subspace(np.vstack([vectors, images]), norms)
        self.hessian = ReducedHessian(self.columns, self.unpenalized, self.is_quadratic and not len(self._free))
        self.is_residual_feasible = self.is_quadratic and not len(self._free) and len(indptr) == 1
        self.damping = 1e-3

    def evaluate_point(self, u: Floats, coordinates: Floats, product: Floats | None = None) -> Iterate:
        product = self.columns.apply_forward(u) if product is None else product
        predictions, penalty = product + coordinates @ self.unpenalized.basis, self.penalty.compute_value(u)
        if isinstance(self.loss, Datafit):
            point = self.loss.evaluate_loss((predictions + self.loss.offset)[None], np.zeros(1))
            value, error = float(point.value[0]), float(point.rounding_error[0])
            return Iterate(u, coordinates, product, penalty, value, error, point.residual[0], point)
        residual = self.loss - predictions
        square = float(residual @ residual)
        error = estimate_squares_rounding(float(self.loss @ self.loss) ** 0.5, square**0.5)
        return Iterate(u, coordinates, product, penalty, square / 2, error, residual, None)

    def update_hessian(self, point: Iterate) -> None:
        if isinstance(self.loss, Datafit) and point.evaluation is not None:
            curvatures, damping = np.empty((1, len(point.residual))), max(self.damping, self.loss.min_damping)
            compute_hessian_weights(self.loss.parameters, point.evaluation, damping, curvatures)
            self.hessian.set_curvatures(curvatures[0])
            if self._null_space is not self.unpenalized:
                self._null_space.set_curvatures(curvatures[0])

    def search_line(self, start: Iterate, end: Iterate, alpha: float) -> tuple[Iterate, float]:
        """Backtrack from ``end`` by Armijo's rule, and adapt the damping of the Hessian to the step size."""
        fun, changes = start.compute_objective(alpha), [new - old for new, old in zip(end[:3], start[:3], strict=True)]
        linear_decrease = start.residual @ (changes[2] + changes[1] @ self.unpenalized.basis)
        predicted = max(linear_decrease + alpha * (start.penalty - end.penalty), 0.0)
        step, error = 1.0, start.rounding_error + ROUNDING_RTOL * fun
        for _ in range(_MAX_BACKTRACKS):
            if end.compute_objective(alpha) <= fun - 1e-3 * step * predicted + error:
                break
            step /= 2
            end = self.evaluate_point(*(old + step * change for old, change in zip(start[:3], changes, strict=True)))
        else:
            end, step = start, 0.0
        self.damping = self.damping / 10 if step == 1 else min(max(self.damping, 1e-8) * max(10, 1 / (step or 1)), 1.0)
        return end, step

    def fit_null_model(self) -> tuple[Iterate, bool]:
        """Minimize the loss where the norm is zero, by Newton's method. Also return whether a minimum is attained."""
        point, is_attained = self._minimize_on_subspace(self._null_space)
        if not is_attained and self.penalty.ridge:  # The ridge bounds the coefficients in the norm's null space.
            return self._minimize_on_subspace(self.unpenalized)
        return point, is_attained

    def _minimize_on_subspace(self, space: Subspace) -> tuple[Iterate, bool]:
        design, loss = self.design, self.loss
        count, coordinates = self.unpenalized.transform.shape[1], np.zeros(len(self.unpenalized.basis))
        if isinstance(loss, Datafit) and design.is_centered:
            coordinates = self.unpenalized.basis @ design.sqrt_weights * loss.fit_intercepts(loss.offset[None])[0]
        point, is_moving = self.evaluate_point(np.zeros(design.shape[1]), coordinates), False
        for _ in range(_MAX_NULL_MODEL_STEPS if len(space.basis) > design.is_centered else 0):
            self.update_hessian(point)
            step = space.compute_newton_step(point.residual)
            levels = (step @ space.transform)[count:]
            u = point.u + np.repeat(levels, np.diff(self._null_indptr)) if len(levels) else point.u
            product, change = self.columns.apply_forward(u), step @ space.basis
            coordinates = point.coordinates + self.unpenalized.basis @ (change - (product - point.product))
            is_moving = bool((np.abs(change) > 0.1 * design.sqrt_weights).any())
            is_final = change @ point.residual <= 1e-9 * point.rounding_error
            point = self.search_line(point, self.evaluate_point(u, coordinates, product), 0.0)[0]
            if is_final:
                break
        return point, not (is_moving and isinstance(loss, Datafit) and loss.can_have_separation)

    def project_residual(self, point: Iterate, residual: Floats) -> tuple[Floats, float]:
        """Make ``residual`` orthogonal to the directions in which the penalty is constant; also return its gap."""
        theta, space = residual, self.unpenalized if self.penalty.ridge else self._null_space
        if not self.is_residual_feasible:
            theta = space.project_residual(space.project_residual(residual))
        if isinstance(self.loss, Datafit) and point.evaluation is not None:
            theta = theta.copy()
            gap = compute_fenchel_young_gap(self.loss.parameters, point.evaluation, theta[None])
        else:
            gap = float((theta - point.residual) @ (theta - point.residual)) / 2
        if not self.is_residual_feasible and not np.linalg.norm(space.basis @ theta) <= 1e-11 * np.linalg.norm(theta):
            gap = np.inf
        return theta, gap

    def create_dual_point(self, theta: Floats, fenchel_young_gap: float) -> DualPoint:
        return DualPoint(theta, self.columns.apply_adjoint(theta), fenchel_young_gap)

    def compute_dual_norm(self, dual: DualPoint, ridge_gradient: Floats | float = 0.0) -> float:
        """Violations within the rounding error of the correlations do not count."""
        errors = self.columns.norms * (estimate_dot_rounding(len(dual.theta)) * float(dual.theta @ dual.theta) ** 0.5)
        return self.penalty.norm.compute_dual_norm(dual.correlation - ridge_gradient, errors)

    def compute_null_dual_norm(self, null_model: Iterate, dual: DualPoint) -> float:
        """The alpha below which ``null_model`` is not optimal, if the penalty has no ridge."""
        if self.penalty.ridge and len(self._null_indptr) > 1:
            dual = self.create_dual_point(self._null_space.project_residual(null_model.residual), 0.0)
        return self.compute_dual_norm(dual)

    def estimate_model_gap(self, u: Floats, correlation: Floats, loss: float, alpha: float) -> float:
        """The gap of a subproblem with this negative gradient, ignoring its small component in the null space."""
        if len(indptr := self._null_indptr) > 1:
            sizes = np.diff(indptr)
            correlation = correlation - np.repeat(np.add.reduceat(correlation, indptr[:-1]) / sizes, sizes)
        norm = self.penalty.norm
        scaling = alpha / max(norm.compute_dual_norm(correlation, ROUNDING_RTOL * np.abs(correlation)), alpha)
        loss_gap = (1 - scaling) ** (2 if self.is_quadratic else 1) * loss
        return loss_gap + alpha * norm.compute_value(u) - scaling * float(correlation @ u)

    def compute_gap(self, point: Iterate, dual: DualPoint, alpha: float) -> float:
        """The sum of the Fenchel-Young gaps of the loss, the ridge and the norm, at a feasible multiple of ``dual``."""
        norm, u, ridge = self.penalty.norm, point.u, alpha * self.penalty.ridge
        scaling = alpha / max(self.compute_dual_norm(dual, ridge * u if ridge else 0.0), alpha)
        value = alpha * (norm.compute_value(u) if ridge else point.penalty)
        if self.is_quadratic and dual.fenchel_young_gap < np.inf:
            difference = point.residual - scaling * dual.theta
            gap = float(difference @ difference) / 2
        else:  # By convexity, since the gap at zero is the loss.
            gap = dual.fenchel_young_gap + (1 - scaling) * point.loss
        ridge_term = ridge * float(u @ u) if ridge else 0.0
        gap += (
            max(value - scaling * (float(dual.correlation @ u) - ridge_term), 0.0) + (1 - scaling) ** 2 * ridge_term / 2
        )
        if ridge:  # The ridge can instead absorb the part of the correlations outside the dual ball.
            excess = norm.compute_prox(dual.correlation, alpha)
            ridge_gap = float((ridge * u - excess) @ (ridge * u - excess)) / (2 * ridge)
            gap = min(
                gap, dual.fenchel_young_gap + ridge_gap + max(value - float((dual.correlation - excess) @ u), 0.0)
            )
        fun = point.loss + value + ridge_term / 2
        return float(gap if gap < fun else fun)  # The objective is nonnegative.

    def unpack_point(self, point: Iterate) -> tuple[Floats, float]:
        """The coefficients, and the intercept for uncentered columns."""
        w, free_values = point.u * self.columns.inverse_scales, point.coordinates @ self.unpenalized.transform
        w[self._free] = free_values[int(self.design.is_centered) :]
        return w, float(free_values[0] - w @ self.design.column_means) if self.design.is_centered else 0.0
