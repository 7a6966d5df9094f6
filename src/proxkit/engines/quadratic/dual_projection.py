"""Dual feasibility for columns whose penalty is zero or nearly so.

Such a column constrains its correlation with the dual point to an interval of (nearly) zero width, which rescaling
cannot reach. The dual point is projected instead, onto constraints that are selected by constraint generation.
Each least-squares projection is computed by `linalg.cgls.Projector`.
"""

import numpy as np

from proxkit.core.tolerances import EPS, ROUNDING_RTOL
from proxkit.core.types import Floats, Mask
from proxkit.engines.quadratic.working_set import WorkingSet
from proxkit.terms.duality_gap import DualSummary
from proxkit.terms.subdifferential import compute_subdifferential_bounds

_MAX_PROJECTIONS = 4  # A projection can make another constraint violated.


def find_weakly_penalized(problem: WorkingSet, alpha: float, tol: float) -> Mask:
    """Mark the columns whose penalty is so small that rounding in their correlation would spoil the dual rescaling."""
    l1, l2, norms = problem.thresholds, problem.penalty.l2, problem.column_norms
    is_weak = l1 * (alpha * max(tol, ROUNDING_RTOL)) < (ROUNDING_RTOL * problem.target_norm) * norms
    return is_weak & (alpha * l2 <= EPS**0.5 * norms**2) if is_weak.any() else is_weak


def project_dual_point(
    problem: WorkingSet, dual: DualSummary, thetas: Floats, coefs: Floats, alphas: Floats, failed: Mask, tol: float
) -> Floats | None:
    """Project the ``failed`` rows of ``thetas`` onto the constraints of weakly penalized columns, and update ``dual``.

    Returns the corresponding step for each row of ``coefs``, or None if nothing was projected. This is a Newton step
    whose accuracy does not depend on the conditioning of the Gram matrix.
    """
    steps, projector_columns = np.zeros_like(coefs), np.empty(0, np.intp)
    for b in np.flatnonzero(failed):
        w, correlation, theta, residual = coefs[b], dual.correlations[b], thetas[b], thetas[b].copy()
        is_weak, distance = find_weakly_penalized(problem, alphas[b], tol), dual.residual_distance[b]
        is_active = is_weak & problem.penalty.get_free_mask(w)
        bounds = compute_subdifferential_bounds(problem.penalty, w, alphas[b], problem.groups)
        tolerance = dual.correlation_tolerance[b] * problem.submatrix.column_norms
        target = np.clip(correlation, *bounds)  # The correlations that the projected point must have where active.
        for attempt in range(_MAX_PROJECTIONS):
            nearest = np.clip(correlation, *bounds)
            is_violated = is_weak & ~is_active & (np.abs(correlation - nearest) > tolerance)
            if not (is_violated.any() or (attempt == 0 and is_active.any())):
                break
            target[is_violated], is_active = nearest[is_violated], is_active | is_violated
            columns = np.flatnonzero(is_active)
            if not np.array_equal(projector_columns, columns):
                projector_columns, projector = columns, problem.build_projector(columns)
            theta[:], steps[b, columns] = projector.project_residual(residual, target[columns])
            correlation[:] = problem.submatrix.apply_adjoint(theta[None])[0]
            dual.squared_norm[b], dual.residual_distance[b] = theta @ theta, distance + np.linalg.norm(theta - residual)
    return steps if len(projector_columns) else None
