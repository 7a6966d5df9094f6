"""General convex objectives: 28 models against CVXPY's solvers, the Maros-Meszaros QPs against PIQP, and re-solves.

Each section yields the rows of a table, and last its summary. Times run from the built model to the answer.
"""

import contextlib
import functools
import math
import statistics

from benchmarks import convex_solvers, convex_sweep, qp_set
from benchmarks.convex_models import BUILDERS
from benchmarks.convex_runner import MIN_SECONDS, Comparison, ConvexRunner, PeerTiming, Scorer
from benchmarks.convex_solvers import ModelJob
from benchmarks.report import format_duration
from benchmarks.runner import SolverAdapter

HEADER = ["Model", "proxkit", "Baseline", "Ratio", "Status", "Error", "Gap", "Method"]
HEADERS = {"cvxpy-sweep": convex_sweep.HEADER}
_MODEL_TIME_LIMIT, _QP_TIME_LIMIT = 10.0, 5.0  # Seconds. The former grows with the size factor.


def _make_proxkit_adapter(runner, tol, prepare, solve=convex_solvers.solve_with_minimize):
    return SolverAdapter("proxkit", functools.partial(solve, max_time=runner.max_time), [tol], prepare=prepare)


def _select_names(names, options):
    return [name for name in names if not options.models or name in options.models]


def _compare_model(runner, job, uses_cvxpy=False):
    model, prepare, solve = job.load_model(), convex_solvers.prepare_objective, convex_solvers.solve_with_minimize
    if uses_cvxpy:
        prepare, solve = convex_solvers.prepare_formulation, convex_solvers.solve_with_front_end
    names = convex_solvers.list_peers(model.build_formulation().problem)
    peers = [convex_solvers.make_peer_adapter(name, model.tol) for name in names]
    return runner.compare_solvers(job, _make_proxkit_adapter(runner, model.tol, prepare, solve), peers)


def _compare_resolve(runner, job):
    """The baseline is proxkit's cold solve of the changed model, whose certified value is also the reference."""
    if (model := job.load_model().perturb_data()).expected_status != "optimal":
        return None
    prepare = functools.partial(convex_solvers.prepare_resolve, max_time=runner.max_time)
    (cold, cold_seconds), warm = (
        runner.time_answer(_make_proxkit_adapter(runner, model.tol, functools.partial(prepare, is_warm=is_warm)), job)
        for is_warm in (False, True)
    )
    is_cold_solved = cold.status == "optimal"
    reference_value = model.build_formulation().evaluate_solution(cold.x)[0] if is_cold_solved else None
    baseline = PeerTiming("cold start", model.tol, cold_seconds) if is_cold_solved else None
    return Comparison(job.name, Scorer(model, reference_value).score_answer(*warm), baseline, runner.max_time)


def _compare_program(runner, job):
    settings = convex_solvers.list_tolerances(1e-4)
    piqp = SolverAdapter("PIQP", qp_set.solve_with_piqp, settings, prepare=qp_set.prepare_piqp)
    return runner.compare_solvers(job, _make_proxkit_adapter(runner, 1e-6, convex_solvers.prepare_objective), [piqp])


def _format_row(comparison, min_seconds):
    name, (answer, seconds, error, _, is_wrong), peer, _ = comparison
    baseline = f"{peer.name} {format_duration(peer.seconds)}" if peer else "none reached the accuracy"
    ratio = f"**{comparison.compute_ratio(min_seconds):.2f}x**" if peer else ""
    status, gap = answer.status + " (WRONG)" * is_wrong, "" if answer.gap is None else f"{answer.gap:.1e}"
    return [name, format_duration(seconds), baseline, ratio, status, f"{error:.1e}", gap, answer.method]


def _format_summary(comparisons, min_seconds):
    outcomes, timed = [each.outcome for each in comparisons], [each for each in comparisons if each.peer]
    ratios, raw_ratios = ([each.compute_ratio(floor) for each in timed] or [math.nan] for floor in (min_seconds, 0))
    ratio = f"geometric mean **{statistics.geometric_mean(ratios):.2f}x**, minimum {min(ratios):.2f}x"
    ratio += f"; mean {statistics.geometric_mean(raw_ratios):.2f}x without the minimum time" * bool(min_seconds)
    status = f"{sum(each.is_solved for each in outcomes)} solved, {sum(each.is_wrong for each in outcomes)} wrong"
    gap_count = sum(each.answer.status == "optimal" and each.answer.gap is None for each in outcomes)
    return [
        f"All {len(outcomes)}",
        "",
        f"{len(timed)} solved",
        ratio,
        status,
        "",
        f"{gap_count} successes lack one",
        "",
    ]


def _generate_rows(runner, compare, jobs, min_seconds):
    comparisons = []
    with contextlib.closing(runner):
        for job in jobs:
            if (comparison := compare(runner, job)) is not None:
                comparisons.append(comparison)
                yield _format_row(comparison, min_seconds)
    if comparisons:
        yield _format_summary(comparisons, min_seconds)


def _generate_model_rows(compare, min_seconds, options):
    jobs = [ModelJob(name, options.seed, options.size) for name in _select_names(BUILDERS, options)]
    return _generate_rows(ConvexRunner(_MODEL_TIME_LIMIT * max(options.size, 1)), compare, jobs, min_seconds)


def _generate_program_rows(options):
    jobs = [qp_set.ProgramJob(name) for name in _select_names(qp_set.list_programs(), options)]
    # The constant of some QPs cancels four digits of the objective, which the peers' tolerances do not see.
    runner = ConvexRunner(_QP_TIME_LIMIT, min_scale=1.0, reference_factors=(1e-5, 1e-3, 1e-2))
    return _generate_rows(runner, _compare_program, jobs, MIN_SECONDS)


SECTIONS = {
    "convex": functools.partial(_generate_model_rows, _compare_model, MIN_SECONDS),
    "convex-cvxpy": functools.partial(
        _generate_model_rows, functools.partial(_compare_model, uses_cvxpy=True), MIN_SECONDS
    ),
    "maros-meszaros": _generate_program_rows,
    "re-solve": functools.partial(_generate_model_rows, _compare_resolve, 0.0),
    "cvxpy-sweep": convex_sweep.generate_rows,
}
