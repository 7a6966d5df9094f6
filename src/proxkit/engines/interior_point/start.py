"""The initial iterate: a least-squares point with centered slacks, or a blend with the solution of a nearby problem.

References
----------
Skajaa, Andersen and Ye (2013), Warmstarting the homogeneous and self-dual interior point method for linear and conic
quadratic problems.
"""

import numpy as np

from proxkit.core.types import Floats
from proxkit.engines.interior_point.equilibration import estimate_scales
from proxkit.engines.interior_point.iteration import Iterate, Regularization, StepOptions
from proxkit.engines.interior_point.newton_system import NewtonSystem
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.engines.interior_point.terms import Scales, TermState

_INITIAL_REGULARIZATION, _MIN_COLD_FRACTION = 1e-6, 1e-7


def create_cold_iterate(
    form: StandardForm, system: NewtonSystem, scales: Scales, options: StepOptions
) -> tuple[Iterate, Scales]:
    """Minimize the quadratic plus each term's quadratic model, and center the slacks at the scale of the result."""
    models = [term.build_initial_model(scales) for term in form.terms]
    x, z = _minimize_models(form, system, scales, models)
    arguments = [term.compute_arguments(z) for term in form.terms]
    duals = [w * a + slopes for a, (w, slopes) in zip(arguments, models, strict=True)]
    violation = max((term.evaluate(a)[1].max() for term, a in zip(form.terms, arguments, strict=True)), default=0.0)
    magnitudes = np.abs(np.concatenate([np.zeros(1), *arguments]))
    typical = float(np.minimum(magnitudes, 100 * scales.primal).sum()) / len(magnitudes)
    primal = max(violation, typical, 0.1 * scales.primal)
    dual = max(scales.dual, sum(float(np.abs(u).sum()) for u in duals) / len(magnitudes))
    scales = Scales(primal, dual)
    states = [term.create_state(a, u, scales) for term, a, u in zip(form.terms, arguments, duals, strict=True)]
    return Iterate(system, form.quadratic, states, x, options), scales


def find_center(form: StandardForm, system: NewtonSystem) -> Floats:
    """Return a least-squares point for the offsets. Its residuals show the scale of a solution far from zero."""
    center = np.zeros(form.A.shape[1])
    for _ in range(2):  # The second pass removes the bias from the regularization and from distant bounds.
        scales = estimate_scales(moved := form.move_origin(center))
        models = [(term.build_initial_model(scales)[0], np.zeros(len(term.rows))) for term in moved.terms]
        center = center + _minimize_models(moved, system, scales, models)[0]
    return center


def _minimize_models(
    form: StandardForm, system: NewtonSystem, scales: Scales, models: list[tuple[Floats, Floats]]
) -> tuple[Floats, Floats]:
    """Return ``x`` and ``A x``, given the curvatures and the slopes of a quadratic model of each term."""
    column_count, ratio = form.A.shape[1], scales.dual / scales.primal
    weights = form.sum_duals(curvatures for curvatures, _ in models) + 1e-30 * ratio
    rhs = form.sum_duals(slopes - w * term.offsets for term, (w, slopes) in zip(form.terms, models, strict=True))
    system.factorize_uncoupled(np.full(column_count, _INITIAL_REGULARIZATION * ratio), weights, ratio)
    return system.solve_system(-form.quadratic.compute_value_and_gradient(np.zeros(column_count))[1], rhs, 1)


def create_warm_iterate(
    form: StandardForm, system: NewtonSystem, scales: Scales, options: StepOptions, x: Floats, previous: list[TermState]
) -> Iterate:
    """Blend in more of a centered point, the larger the residuals of the previous solution are for the new data."""
    z = form.A.apply_forward(x)

    def blend_states(fraction: float) -> Iterate:
        states = []
        for term, previous_state in zip(form.terms, previous, strict=True):
            states.append(state := term.create_state(term.compute_arguments(z), previous_state.u.copy(), scales))
            state.blend_with(previous_state, fraction)
        return Iterate(system, form.quadratic, states, x, options)

    (probe := blend_states(_MIN_COLD_FRACTION)).linearize(Regularization(1.0, 1.0))
    _, dual_residual, primal_residual = probe.get_residuals()
    change = max(
        dual_residual / max(scales.dual, np.abs(probe.y).max()), primal_residual / max(scales.primal, np.abs(z).max())
    )
    return blend_states(min(max(0.3 * change, _MIN_COLD_FRACTION), 1.0))
