"""The solvers of the convex benchmarks, as a worker process calls them.

Each run starts from a newly built model, so that no solver finds a canonicalization or a factorization in a cache.
"""

import functools
import signal
from typing import NamedTuple

import cvxpy as cp
import numpy as np

import proxkit as pk
from benchmarks.convex_models import build_model
from benchmarks.runner import SolverAdapter

_PEER_OPTIONS = {  # name: (the options that take the tolerance, the option that takes the time limit, other options)
    "PIQP": (["eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel"], None, {}),
    "HIGHS": (["primal_feasibility_tolerance", "dual_feasibility_tolerance"], "time_limit", {}),
    "SCS": (["eps_abs", "eps_rel"], "time_limit_secs", {"max_iters": 10**7}),
    "OSQP": (["eps_abs", "eps_rel"], "time_limit", {"max_iter": 10**7}),
    "QOCO": (["abstol", "reltol"], None, {}),
    "CLARABEL": (["tol_gap_abs", "tol_gap_rel", "tol_feas"], "time_limit", {}),
}
_build_cached_model = functools.lru_cache(maxsize=1)(build_model)


class Answer(NamedTuple):
    x: np.ndarray | None
    status: str  # "optimal" for a reported success.
    gap: float | None = None
    method: str = ""


class ModelJob(NamedTuple):
    name: str
    seed: int
    size: float

    def load_model(self):
        return _build_cached_model(*self)


class ProxkitInput(NamedTuple):
    objective: pk.Function
    x0: np.ndarray | None
    warm_start: pk.Result | None = None


def prepare_objective(job):
    model = job.load_model()
    return ProxkitInput(model.build_objective(), model.x0)


def prepare_formulation(job):
    return job.load_model().build_formulation()


def prepare_resolve(job, is_warm, max_time):
    """The model after a 1% change in its data, with the result for the original data if ``is_warm``."""
    model = job.load_model()
    changed = model.perturb_data().build_objective()
    if not is_warm:
        return ProxkitInput(changed, model.x0)
    return ProxkitInput(changed, None, pk.minimize(model.build_objective(), model.x0, tol=model.tol, max_time=max_time))


def solve_with_minimize(arguments, tol, max_time):
    result = pk.minimize(arguments.objective, arguments.x0, tol=tol, max_time=max_time, warm_start=arguments.warm_start)
    return Answer(result.x, "optimal" if result.success else result.status, result.gap, result.method)


def solve_with_front_end(formulation, tol, max_time):
    import proxkit.cvxpy  # noqa: F401

    formulation.problem.solve(method="proxkit", tol=tol, max_time=max_time)
    result = formulation.problem.solver_stats.extra_stats
    return Answer(formulation.get_solution(), formulation.problem.status, result.gap, result.method)


def build_peer_options(solver, tol):
    tolerance_options, _, options = _PEER_OPTIONS[solver]
    return options | dict.fromkeys(tolerance_options, tol)


def solve_with_peer(formulation, tol, solver):
    time_option, options = _PEER_OPTIONS[solver][1], build_peer_options(solver, tol)
    # Compiled code does not handle the worker's alarm, and killing the worker costs a restart.
    if time_option and (remaining_seconds := signal.getitimer(signal.ITIMER_REAL)[0]):
        options[time_option] = remaining_seconds
    formulation.problem.solve(solver, **options)
    return Answer(formulation.get_solution(), formulation.problem.status)


def warm_up_peer(_, solver):
    """Load the solver's library. Preparing the job for this call also loads the model."""
    x = cp.Variable(2)
    cp.Problem(cp.Minimize(cp.norm1(x - 1)), [x <= 0]).solve(solver)


def list_tolerances(loosest):
    """Half a decade apart, down to 1e-10."""
    return [10 ** (-half / 2) for half in range(round(-2 * np.log10(loosest)), 21)]


def make_peer_adapter(solver, accuracy):
    """A first-order solver is sometimes far more accurate than its tolerance, and its loose runs are cheap."""
    settings = list_tolerances(1e-2 if solver in ("SCS", "OSQP") else 100 * accuracy)
    return SolverAdapter(
        solver, functools.partial(solve_with_peer, solver=solver), settings, prepare=prepare_formulation
    )


def list_peers(problem):
    """The installed solvers whose class of problems can include ``problem``."""
    candidates = set(cp.installed_solvers()) - (set() if problem.is_qp() else {"PIQP", "HIGHS", "OSQP"})
    return [name for name in _PEER_OPTIONS if name in candidates]
