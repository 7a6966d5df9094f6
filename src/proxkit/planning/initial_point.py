"""An initial point inside the domain of every barrier, entropy and likelihood, at the scale of the data."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.arrays import divide_or_zero, norm
from proxkit.core.types import Array
from proxkit.functions.base import Function, has_user_callable
from proxkit.functions.feasibility import project_onto_effective_domain
from proxkit.planning.dual.domains import build_tracking_minimizer
from proxkit.planning.dual.lagrangian import build_lagrangian_form

_MAX_ROUNDS, _MAX_ITERATIONS_PER_ROUND = 12, 40
_SCALE_FACTOR, _MAX_SCALE_STEPS = 4.0, 40


def find_initial_point(problem: CompositeProblem, is_default: bool) -> Array:
    """Project ``problem.x0`` onto the constraints that have a projection, and move it to where the objective is finite.

    A default point that is outside a domain carries no information, so it is also rescaled.
    """
    objective = problem.objective
    if not problem.is_convex:  # The initial point selects the local minimum, so it is only projected.
        return functools.reduce(lambda x, term: project_onto_effective_domain(term, x), objective.terms, problem.x0)
    if not any(term.traits.has_restricted_domain or has_user_callable(term) for term in objective.terms):
        return problem.x0
    x = _project_point(problem, problem.x0)
    if not objective.traits.has_restricted_domain:
        return x
    with np.errstate(all="ignore"):
        if _is_finite_at(objective, problem.x0) if is_default else math.isfinite(objective.compute_value(x)):
            return x
        guesses = [problem.x0, problem.x0 + 1] if is_default else []
        candidates = itertools.chain(guesses, _generate_interior_candidates(problem, x))
        points = (_project_point(problem, candidate) for candidate in candidates)
        x = next((point for point in points if _is_finite_at(objective, point)), x)
        return _rescale_point(problem, x) if is_default and not has_user_callable(objective) else x


def _project_point(problem: CompositeProblem, x: Array) -> Array:
    x = functools.reduce(lambda point, term: project_onto_effective_domain(term, point), problem.objective.terms, x)
    split = problem.smooth_prox_split or problem.block_split
    is_outside = split is not None and split.proximable_term.compute_violation(x) > 0
    return split.proximable_term.project_onto_domain(x) if split and is_outside else x


def _is_finite_at(objective: Function, x: Array) -> bool:
    value, subgradient = objective.compute_value_and_subgradient(x)
    return math.isfinite(value + norm(subgradient))


def _generate_interior_candidates(problem: CompositeProblem, x: Array) -> Iterator[Array]:
    """Run the method of multipliers on the terms with a domain. Barriers and entropies have an interior minimizer."""
    if (form := build_lagrangian_form(problem)) is None:
        return
    blocks = [block for block in form.blocks if block.outer_function.traits.has_restricted_domain]
    minimizer = build_tracking_minimizer(blocks, x)
    lagrangian = minimizer.lagrangian
    images = lagrangian.compute_images(x)
    points = [h.project_onto_domain(z) for (h, _, _), z in zip(lagrangian.blocks, images, strict=True)]
    gradients = lagrangian.complete_duals(points, [None] * len(points))
    rho = divide_or_zero(lagrangian.measure_dual_norm(gradients), lagrangian.measure_image_norm(points)) or 1.0
    duals = [z * 0 for z in images]
    for k in range(_MAX_ROUNDS):
        lagrangian.set_rho(rho * 10.0**k)
        start = lagrangian.evaluate_point(lagrangian.shift_images(lagrangian.compute_images(x), duals))
        for point in itertools.islice(minimizer.generate_points(start), _MAX_ITERATIONS_PER_ROUND):
            yield (x := point.arguments[-1])
        duals = point.duals


def _rescale_point(problem: CompositeProblem, x: Array) -> Array:
    """Return a multiple of ``x`` near the one of least violation and objective, or ``x`` if there is no such one."""

    def measure_point(point: Array) -> tuple[float, float]:
        value = problem.objective.compute_value(point)
        return (problem.objective.compute_violation(point), value) if math.isfinite(value) else (math.inf, math.inf)

    initial_merit = measure_point(x)
    for factor in (_SCALE_FACTOR, 1 / _SCALE_FACTOR):
        best, best_merit = x, initial_merit
        for _ in range(_MAX_SCALE_STEPS):
            point = _project_point(problem, factor * best)
            if not (merit := measure_point(point)) < best_merit:
                if best is not x:
                    return best
                break
            best, best_merit = point, merit
    return x
