"""The penalty parameter ``rho`` of each block: its initial value, and its update at a restart, as in PDLP.

Applegate et al. (2021), Practical large-scale linear programming using primal-dual hybrid gradient.
"""

import math
import time

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import compute_inner, divide_or_zero, norm
from proxkit.core.types import Array
from proxkit.solvers.splitting.fixed_point import SplittingOperator
from proxkit.solvers.splitting.scaling import ScaledBlock, compute_mean

# The dual of a smooth block converges by its own strong convexity, so it leaves most of the step size to the others.
_SMOOTH_DUAL_WEIGHT = 0.15


class PenaltyBalancer:
    """``rho`` is the caller's initial value for every block, or None."""

    def __init__(self, problem: CompositeProblem, operator: SplittingOperator, rho: float | None) -> None:
        self._problem, self._operator, self.has_given_rho = problem, operator, rho is not None
        self._deadline = time.perf_counter() + problem.max_time
        self._mean_column_weights = [compute_mean(block.column_weights) for block in operator.blocks]
        are_smooth = [block.term.outer_function.traits.is_smooth for block in operator.blocks]
        is_discounted = operator.update.system is None and not all(are_smooth)
        self._dual_weights = [_SMOOTH_DUAL_WEIGHT if is_discounted and smooth else 1.0 for smooth in are_smooth]
        self.initial_rhos = [rho / mean for mean in operator.mean_row_weights] if rho else self._estimate_rhos()

    def _estimate_rhos(self) -> list[float]:
        """Give each block the curvature of the smooth term, or else of the first term that has a scale."""
        operator, curvature = self._operator, compute_mean(self._operator.update.curvatures)
        for block, space, weight in zip(operator.blocks, operator.dual_spaces, self._mean_column_weights, strict=True):
            h, image = block.term.outer_function, space.example
            if not curvature and norm(image):
                subgradient_norm = block.measure_dual_norm(h.compute_subgradient(h.project_onto_domain(image)))
                if subgradient_norm < math.inf:
                    curvature = subgradient_norm / block.measure_image_norm(image) * weight
        if not curvature and (split := self._problem.block_split) is not None:
            x = self._problem.x0
            curvature = divide_or_zero(norm(split.smooth_term.compute_subgradient(x)), norm(x))
        return [(curvature or 1.0) / (weight or 1.0) for weight in self._mean_column_weights]

    def balance_rhos(self, dx: Array, dual_changes: list[Array], has_history: bool) -> list[float]:
        """Move each ``rho`` toward the ratio of the dual to the primal distance in an epoch, by a geometric mean."""
        operator, system, rhos = self._operator, self._operator.update.system, []
        if system is not None and not system.can_finish_by(self._deadline):
            return operator.rhos
        rows = zip(operator.blocks, operator.rhos, self.initial_rhos, dual_changes, strict=True)
        for index, (block, rho, initial, dy) in enumerate(rows):
            primal, dual = self._measure_primal_distance(index, block, dx), block.measure_dual_norm(dy)
            ratio = self._dual_weights[index] * dual / (rho * primal) if primal else math.inf if dual else 1.0
            factor = min(max(ratio, 1e-2), 1e2) ** 0.5
            # A small change does not pay for a new factorization, or for the loss of Anderson's history.
            is_significant = math.isfinite(factor) and not ((has_history or system) and 0.6 < factor < 1.6)
            rhos.append(min(max(rho * factor, 1e-40 * initial), 1e40 * initial) if is_significant else rho)
        # The lower limit lets an inactive block become active again quickly.
        pairs = list(zip(rhos, self._mean_column_weights, strict=True))
        max_weight = max(rho * weight for rho, weight in pairs)
        return [max(rho, 1e-7 * max_weight / (weight or 1.0)) for rho, weight in pairs]

    def _measure_primal_distance(self, index: int, block: ScaledBlock, dx: Array) -> float:
        update = self._operator.update
        distance = compute_inner(dx, update.primal_weights[index] * dx) ** 0.5
        if update.system is None:
            return distance
        return max(block.measure_image_norm(block.term.apply_affine_map(dx) + block.term.b), distance / 100)
