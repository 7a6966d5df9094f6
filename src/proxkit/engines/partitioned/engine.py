"""The scheduler that minimizes rounds: a window of alphas slides along the path, and a round steps all of them."""

import math
from collections.abc import Iterator

import numpy as np

from proxkit.core.types import Floats, Indices
from proxkit.design.base import CapacityError
from proxkit.engines.partitioned.barrier import BarrierSolver
from proxkit.engines.partitioned.block_reductions import BlockReductions, EvaluationPoint, EvaluationRequest
from proxkit.engines.partitioned.problem import FiniteSumProblem, Solution
from proxkit.engines.partitioned.prox_newton import ProxNewtonSolver
from proxkit.engines.partitioned.quadratic_model import QuadraticModel, RegularizedPoint
from proxkit.terms.groups import complete_groups
from proxkit.terms.subdifferential import compute_entry_alphas

MAX_COEFFICIENTS = 4000  # In one Hessian.
_WORKING_SET_THRESHOLD = 256  # Up to so many coefficients, all are used. A constant Hessian allows 4 times as many.
_MAX_WINDOW_ENTRIES = 1 << 21
_WINDOW_SIZE, _EXACT_MODEL_WINDOW_SIZE = 24, 128
_ALPHAS_PER_HESSIAN = 8  # So many neighboring alphas share a Hessian in their first _MAX_HESSIAN_REUSE_ROUNDS rounds.
_MAX_HESSIAN_REUSE_ROUNDS = 4
_MIN_WINDOW_ALPHA_RATIO = 0.5  # An alpha joins the window if it is at least this fraction of the last one evaluated.


def solve_partitioned_path(
    problem: FiniteSumProblem, alphas: Floats, start: Floats, tol: float, max_iter: int
) -> Iterator[Solution]:
    """Yield one solution for each of the decreasing ``alphas``."""
    is_quadratic, has_barrier = problem.loss.is_quadratic, problem.loss.is_piecewise_linear
    columns = np.flatnonzero(problem.get_column_mask(problem.variable_mask))
    uses_all_columns = len(columns) * (1 / 4 if is_quadratic else problem.output_count) <= _WORKING_SET_THRESHOLD
    is_exact = is_quadratic and uses_all_columns
    capacity = max(min(_EXACT_MODEL_WINDOW_SIZE if is_exact else _WINDOW_SIZE, _MAX_WINDOW_ENTRIES // len(start)), 1)
    solver_type = BarrierSolver if has_barrier else ProxNewtonSolver
    pending = [solver_type(problem, alpha, start, tol, max_iter) for alpha in alphas.tolist()]
    window, leader = [pending.pop(0)], None
    while window or pending:
        active = [solver for solver in window if not solver.state.is_finished]
        joining = pending[: max(capacity - len(active), 0)]
        if not has_barrier:  # The central paths of two alphas have too little in common for a warm start.
            joining = [] if leader is None else _warm_start_solvers(leader, joining, is_exact, not active)
        window, active, pending = window + joining, active + joining, pending[len(joining) :]
        next_alpha = max(_MIN_WINDOW_ALPHA_RATIO * active[-1].alpha, float(alphas[-1]))
        working_set = columns if uses_all_columns else _select_working_set(problem, active, next_alpha)
        check_coefficient_count(len(working_set) * problem.output_count)
        if has_barrier:  # Every alpha has its own Hessian.
            capacity = min(capacity, max(16 * _MAX_WINDOW_ENTRIES // (len(working_set) + 1) ** 2, 1))
        _run_round(problem, active, working_set)
        leader = next((solver for solver in reversed(active) if solver.model is not None), leader)
        while window and window[0].state.is_finished:
            yield window.pop(0).best_solution


def select_engine_tolerance(tol: float, alpha_count: int) -> float:
    """A single fit is solved further, in few extra rounds, so that its coefficients do not depend on the start."""
    return tol / (1e4 if alpha_count == 1 and tol <= 1e-6 else 1)


def check_coefficient_count(count: int) -> None:
    """Raise before a Hessian of ``count`` coefficients is allocated, if that exceeds the limit."""
    if count > MAX_COEFFICIENTS:
        raise CapacityError(
            f"this fit needs more than {MAX_COEFFICIENTS} coefficients at once, too many for the Gram blocks of "
            "partitioned data; use a stronger L1 penalty or fewer features"
        )


def _warm_start_solvers(
    leader: ProxNewtonSolver, candidates: list[ProxNewtonSolver], is_exact: bool, is_window_empty: bool
) -> list[ProxNewtonSolver]:
    """Start the ``candidates`` that are close enough to ``leader`` from its model, and return them."""
    min_alpha = 0.0 if is_exact else _MIN_WINDOW_ALPHA_RATIO * leader.alpha
    joining = [solver for solver in candidates if solver.alpha > 0 and solver.alpha >= min_alpha]
    joining, iterate = joining or candidates[:is_window_empty], leader.iterate
    if joining and iterate is not None and leader.model is not None:
        alphas = np.array([solver.alpha for solver in joining])
        minimizers = leader.model.compute_minimizers(iterate.w, iterate.reductions.correlation, alphas)
        for solver, minimizer in zip(joining, minimizers, strict=True):
            solver.iterate, solver.state.hessian_damping = iterate, leader.state.hessian_damping
            solver.propose_step(leader.model, minimizer)
    return joining


def _run_round(problem: FiniteSumProblem, active: list[ProxNewtonSolver], working_set: Indices) -> None:
    """Evaluate the trial point of every solver, and propose its next one."""
    sources, points = _assign_hessian_sources(problem, active, working_set), [solver.trial_point for solver in active]
    reductions = _evaluate_trial_points(problem, active, sources, working_set)
    accepted = [solver.process_evaluation(trial) for solver, trial in zip(active, reductions.unstack(), strict=True)]
    owners = [index for index, source in enumerate(sources) if source == index]
    models: dict[int | None, QuadraticModel] = {
        index: QuadraticModel(problem, points[index], working_set, hessian)
        for index, hessian in zip(owners, reductions.hessians, strict=True)
        if accepted[index]
    }
    for solver, source, is_accepted in zip(active, sources, accepted, strict=True):
        model = models.get(source, solver.model)
        if solver.state.is_finished:
            solver.model = model
        elif is_accepted and model is not None:
            solver.propose_step(model)


def _evaluate_trial_points(
    problem: FiniteSumProblem, active: list[ProxNewtonSolver], sources: list[int | None], working_set: Indices
) -> BlockReductions:
    coefs: dict[int, Floats] = {}  # By identity, so that a point that solvers share is sent once.

    def register_point(point: RegularizedPoint) -> EvaluationPoint:
        coefs.setdefault(id(point.w), point.w)
        return EvaluationPoint(list(coefs).index(id(point.w)), point.hessian_damping, point.barrier_parameter)

    requests = []
    for index, solver in enumerate(active):
        trial = base = hessian_point = register_point(point := solver.trial_point)
        if solver.iterate is not None and solver.model is not None and not problem.loss.is_quadratic:
            base = register_point(point._replace(w=solver.iterate.w))
            hessian_point = register_point(solver.model.hessian_point)
        needs_hessian, needs_line_search = sources[index] == index, solver.needs_line_search
        requests.append(EvaluationRequest(trial, base.point_index, hessian_point, needs_hessian, needs_line_search))
    return problem.evaluate_points(list(coefs.values()), requests, working_set)


def _assign_hessian_sources(
    problem: FiniteSumProblem, active: list[ProxNewtonSolver], working_set: Indices
) -> list[int | None]:
    """For each solver, the index of the solver whose new Hessian it takes, or None to keep its present Hessian."""
    if problem.loss.is_quadratic:
        is_current = all(solver.model and np.array_equal(solver.model.working_set, working_set) for solver in active)
        return [None if is_current else 0] * len(active)
    round_counts = [solver.state.iteration_count for solver in active]
    if problem.loss.is_piecewise_linear:  # The first round only scales the barrier.
        return [index if count else None for index, count in enumerate(round_counts)]
    clusters = np.array_split(np.arange(len(active)), math.ceil(len(active) / _ALPHAS_PER_HESSIAN))
    centers = [int(cluster[len(cluster) // 2]) for cluster in clusters for _ in cluster]
    return [index if count >= _MAX_HESSIAN_REUSE_ROUNDS else centers[index] for index, count in enumerate(round_counts)]


def _select_working_set(problem: FiniteSumProblem, active: list[ProxNewtonSolver], alpha: float) -> Indices:
    """Return the columns in the support, and those most likely to enter it by ``alpha``."""
    selected = np.any([solver.trial_coef for solver in active], axis=0)
    selected |= problem.variable_mask & (problem.sparsity_weights * alpha == 0)
    priorities = np.zeros(len(selected))
    for solver in active:
        if solver.iterate is not None and solver.alpha:
            entry_alphas = compute_entry_alphas(solver.iterate.reductions.correlation, problem.penalty, problem.groups)
            priorities = np.maximum(priorities, entry_alphas / solver.alpha * ~selected)
    candidates = np.flatnonzero(priorities > 0.8 * alpha / (active[-1].alpha or 1.0))
    capacity = MAX_COEFFICIENTS // problem.output_count - int(problem.get_column_mask(selected).sum())
    capacity //= 1 if problem.groups is None else 2  # Completing the groups adds more columns.
    count = max(min(100 + int(selected.sum()), capacity), 1)
    selected[candidates[np.argsort(-priorities[candidates])[:count]]] = True
    return np.flatnonzero(problem.get_column_mask(complete_groups(problem.groups, selected)))
