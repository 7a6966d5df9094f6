"""``alpha_max``, the first alpha of a regularization path: the dual norm of the correlations at the null model."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats
from proxkit.design.base import Design
from proxkit.engines.batch import InitialPoint, PathBatch
from proxkit.engines.glm_path.newton_working_set import evaluate_initial_loss
from proxkit.terms.datafit import Datafit
from proxkit.terms.groups import Groups, compute_sparsity_weights
from proxkit.terms.penalty import Penalty
from proxkit.terms.subdifferential import compute_entry_alphas


def compute_alpha_max(
    design: Design, loss: Datafit | Floats, penalty: Penalty, groups: Groups | None,
    solve_path: Callable[..., Iterator[PathBatch]],
) -> tuple[float, InitialPoint | None]:  # fmt: skip
    """The smallest alpha at which every penalized coefficient is zero, or at its bound nearest zero.

    Also returns the null model, the solution at that alpha, unless all its coefficients are zero. The engine
    ``solve_path`` fits it.
    """
    weights, w, null_model = compute_sparsity_weights(penalty, groups), penalty.project_zero_onto_bounds(), None
    is_penalized = (weights > 0) & (design.column_norms > 0)
    if w.any() or (design.column_norms[~is_penalized] > 0).any():
        lower, upper = np.where(is_penalized, w, penalty.lower), np.where(is_penalized, w, penalty.upper)
        restricted, tol = Penalty(weights, penalty.l2, lower, upper), 0.0 if isinstance(loss, Datafit) else 1e-12
        (last,) = deque(solve_path(design, loss, restricted, None, np.ones(1), None, tol, 1000), maxlen=1)
        w[last.columns] = last.coefs[0]
        null_model = InitialPoint(w.copy(), last.intercepts[0])
    if isinstance(loss, Datafit):
        point = evaluate_initial_loss(design, loss, null_model)
        residual = point.residual.ravel() * (point.value[0] > point.rounding_error[0])
    else:
        residual = loss if null_model is None else loss - design.apply_forward(w[None])[0]
    entry_alphas = compute_entry_alphas(design.apply_adjoint(residual[None])[0] * is_penalized, penalty, groups)
    # The margin keeps the error of an iterative fit from making a coefficient nonzero at alpha_max.
    is_lasso = groups is None and not isinstance(loss, Datafit)
    margin = 4 * EPS if is_lasso else 1e-12 if null_model is None else 1e-9
    return float(entry_alphas.max(initial=0.0)) * (1 + margin), null_model
