"""One iteration of cyclic coordinate descent with subspace acceleration. The penalty includes alpha.

Sweeps identify the face of the solution, and a Newton step minimizes on that face.
"""

import numpy as np

from proxkit.core.kernel import kernel, shared_kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.quadratic.face_newton import build_face, run_conjugate_gradient, run_projected_search
from proxkit.engines.quadratic.group_kernels import compute_group_kkt_slacks, sweep_groups
from proxkit.engines.quadratic.hessian_operator import HessianOperator, add_hessian_column, compute_correlation
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import compute_subdifferential, minimize_coordinate


@shared_kernel
def run_descent_iteration(
    hessian: HessianOperator, gram: Floats | None, iterate: Iterate, state: Floats, groups: Groups | None,
    reduction: float, max_passes: int,
) -> int:  # fmt: skip
    """Try to reduce the largest KKT violation by the factor ``reduction``; return the number of passes taken.

    The correlations are current on entry and on return. With a non-empty ``gram``, the Newton step factorizes it.
    """
    w, correlation, norms, (l1, l2, lower, upper) = iterate
    candidates, count, max_violation, scratch = np.empty(len(w), np.intp), 0, 0.0, np.empty((3, len(w)))
    if groups is None:
        slack = scratch[0]
        for j in range(len(w)):
            left, right = compute_subdifferential(w[j], l1[j], l2[j], lower[j], upper[j])
            slack[j] = min(correlation[j] - left, right - correlation[j]) / norms[j] if norms[j] > 0 else np.inf
    else:
        slack = scratch[0, : len(groups.indptr) - 1]
        compute_group_kkt_slacks(iterate, groups, slack)
    for value in slack:
        max_violation = max(max_violation, -value)
    for j in range(len(slack)):  # A small slack can become a violation during the sweeps.
        candidates[count] = j
        count += slack[j] <= max_violation / 2
    tol, passes, max_step, squared_step, previous = reduction * max_violation, 1, np.inf, 0.0, 0.0
    # Sweeps continue while they converge as fast as conjugate gradients would.
    while max_step > tol and (passes < 3 or 2 * squared_step < previous) and passes < max_passes + 3:
        previous, passes = squared_step, passes + 1
        if groups is None:
            max_step, squared_step = _sweep_coordinates(hessian, iterate, state, candidates[:count])
        else:
            max_step = sweep_groups(hessian, iterate, state, groups, candidates[:count], scratch)
            break  # A group sweep costs two Hessian products, and gains less than two conjugate gradient steps.
    if max_step > tol:
        face = build_face(hessian, gram, iterate, state, groups, candidates[:count])
        products, decrease = run_conjugate_gradient(hessian, iterate, groups, face, tol, max_passes)
        passes += products + run_projected_search(hessian, iterate, state, groups, face, decrease)
    for j in range(len(w)):
        correlation[j] = compute_correlation(hessian, j, state) if norms[j] > 0 else 0.0
    return passes


@kernel
def _sweep_coordinates(
    hessian: HessianOperator, iterate: Iterate, state: Floats, candidates: Indices
) -> tuple[float, float]:
    """Minimize over each candidate in turn; return the largest scaled step and the sum of their squares."""
    w, _, norms, (l1, l2, lower, upper) = iterate
    max_step = squared_step = 0.0
    for j in candidates:
        linear = compute_correlation(hessian, j, state) + norms[j] ** 2 * w[j]
        new = minimize_coordinate(linear, l1[j], norms[j] ** 2 + l2[j], lower[j], upper[j])
        if new != w[j]:
            add_hessian_column(hessian, j, w[j] - new, state)
            step = abs(new - w[j]) * (norms[j] + l2[j] / norms[j])
            max_step, squared_step = max(max_step, step), squared_step + step * step
            w[j] = new
    return max_step, squared_step
