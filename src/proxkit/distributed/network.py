"""Decentralized minimization of a sum whose terms belong to nodes that communicate only with their neighbors."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from proxkit.canonical.composite import CompositeProblem
from proxkit.core import validation
from proxkit.core.arrays import norm
from proxkit.core.driver import SolverOptions, run_solver
from proxkit.core.result import History, Result, State
from proxkit.core.types import Array, Floats
from proxkit.distributed.graphs import compute_metropolis_weights
from proxkit.distributed.nodes import NetworkIterate, generate_subgradient_iterates, generate_tracking_iterates
from proxkit.functions.base import Function, require_convex
from proxkit.planning.duality_gap import DualityGapCertifier
from proxkit.planning.evaluation import evaluate_state
from proxkit.planning.minimize import validate_initial_point, validate_options
from proxkit.solvers import steps
from proxkit.solvers.forward_backward import ForwardBackward, SmoothEvaluation

_METHOD_REASONS = {
    "tracking": "each node's terms have a gradient or an exact prox",
    "subgradient": "some node has non-smooth terms without an exact prox",
}
_STEP_SCHEDULES = steps.Constant | steps.Diminishing | steps.SquareSummable
_CHECK_INTERVAL = 10  # Iterations between convergence checks, without a callback or a history.
_DEFAULT_MAX_ITER = {"tracking": 100_000, "subgradient": 10_000}


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkHistory(History):
    """A `History` with the ``disagreement`` of the nodes at each iteration."""

    disagreement: Floats | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class NetworkResult(Result):
    """The result of `minimize_network`: a `Result` with two more fields.

    Attributes
    ----------
    nodes : ndarray of shape (n_nodes, *x.shape)
        The last iterate of each node.
    disagreement : float
        The largest Euclidean distance of a node's iterate from the mean of ``nodes``.
    """

    nodes: Array
    disagreement: float


def minimize_network(
    objectives: Sequence[Function], graph: Any, x0: Any = None, *, method: str = "auto", step: Any = None,
    batch_size: int | None = None, seed: int = 0, tol: float = 1e-6, max_iter: int | None = None,
    max_time: float | None = None, callback: Any = None, history: bool = False, progress: bool | None = None,
) -> NetworkResult:  # fmt: skip
    """Minimize ``sum_i objectives[i](x)`` over a network of nodes, simulated in this process.

    Node ``i`` evaluates only ``objectives[i]``, and exchanges one vector per iteration with its neighbors.

    Parameters
    ----------
    objectives : sequence of Function
        One objective per node.
    graph : array-like, sparse matrix, dict or networkx.Graph
        An adjacency matrix, a list of edges, or a mapping from each node to its neighbors. The graph must be
        undirected and connected, with nodes numbered from 0. Its edges get Metropolis weights.
    x0 : array-like, default=None
        Initial point of every node. Required if the objectives do not determine the shape of ``x``.
    method : {"auto", "tracking", "subgradient"}, default="auto"
        "tracking" is proximal gradient tracking (NIDS), which converges with a constant step. "subgradient" is the
        projected subgradient method, which accepts any non-smooth terms but is slow. "auto" selects "tracking" if
        every objective is a smooth term plus a term with an exact prox.
    step : float or step rule, default=None
        Step size; estimated from the objectives by default. The subgradient method also accepts `steps.Constant`,
        `steps.Diminishing` and `steps.SquareSummable`.
    batch_size : int, default=None
        Rows that "tracking" samples per node and iteration for an SVRG gradient. None uses the full gradient.
    seed : int, default=0
        Seed of the row sampling.
    tol : float, default=1e-6
        Relative tolerance on optimality, as in `minimize`, and on the disagreement of the nodes.
    max_iter : int, default=None
        Iteration limit. None means 100,000 for "tracking" and 10,000 for "subgradient".
    max_time : float, default=None
        Time limit in seconds.
    callback : callable, default=None
        Called at each iteration, as in `minimize`.
    history : bool, default=False
        Whether to record each iteration, including the disagreement, in ``result.history``.
    progress : bool, default=None
        Whether to display progress, as in `minimize`.

    Returns
    -------
    NetworkResult
        A `Result` for the mean of the nodes, with the additional fields ``nodes`` and ``disagreement``.

    Examples
    --------
    >>> from proxkit import SquaredL2, minimize_network
    >>> objectives = [SquaredL2().shift([center]) for center in (1.0, 2.0, 6.0)]
    >>> result = minimize_network(objectives, [(0, 1), (1, 2)])
    >>> result.x.round(3), result.nodes.shape
    (array([3.]), (3, 1))
    """
    objectives = list(objectives) if hasattr(objectives, "__iter__") else []
    if not objectives or not all(isinstance(f, Function) for f in objectives):
        raise ValueError("objectives must be a list of proxkit functions, one per node")
    for f in objectives:
        require_convex(f, "minimize_network")
    weights = compute_metropolis_weights(graph, len(objectives))
    common_options = validate_options(tol, max_time, callback, history, progress)
    objective, x = validate_initial_point(functools.reduce(operator.add, objectives), x0)
    if not isinstance(x, np.ndarray):
        raise ValueError("minimize_network needs NumPy arrays")
    nodes = [CompositeProblem(f.validate_input("x0", x)[0], x) for f in objectives]
    nodes = [dataclasses.replace(node, x0=node.objective.project_onto_domain(x)) for node in nodes]
    can_track = all(node.smooth_prox_split is not None for node in nodes)
    is_auto = validation.validate_choice("method", method, ("auto", *_METHOD_REASONS)) == "auto"
    if is_auto:
        method = "tracking" if can_track else "subgradient"
    if step is not None and not (method == "subgradient" and isinstance(step, _STEP_SCHEDULES)):
        step = validation.validate_number("step", step, positive=True)

    def mix(x: Array) -> Array:
        return (weights @ x.reshape(len(x), -1)).reshape(x.shape)

    if method == "tracking":
        if not can_track:
            raise ValueError(f"method 'tracking' does not fit: {_METHOD_REASONS['subgradient']}. Use 'subgradient'")
        batch_size = None if batch_size is None else validation.validate_integer("batch_size", batch_size)
        seed = validation.validate_integer("seed", seed, min_value=0)
        iterates = generate_tracking_iterates(nodes, mix, step, batch_size, seed)
    elif batch_size is not None or any(node.constraint_indicator is None for node in nodes):
        raise ValueError("method 'subgradient' takes no batch_size, and needs an exact projection at each node")
    else:
        iterates = generate_subgradient_iterates(nodes, mix, step)
    max_iter = _DEFAULT_MAX_ITER[method] if max_iter is None else max_iter
    options = SolverOptions(max_iter=validation.validate_integer("max_iter", max_iter, min_value=0), **common_options)
    monitor = _ConvergenceMonitor(CompositeProblem(objective, x, options.tol), options)
    reason = _METHOD_REASONS[method] if is_auto else "the method argument selected it"
    return monitor.run_method(iterates, method, reason)


class _ConvergenceMonitor:
    """Evaluates the nodes' mean on the global objective. No information flows back to the nodes."""

    def __init__(self, problem: CompositeProblem, options: SolverOptions) -> None:
        self._problem, self._options = problem, options
        self._certifier = DualityGapCertifier(problem) if problem.fenchel_form else None
        self._disagreements: list[float] = []

    def run_method(self, iterates: Iterator[NetworkIterate], method: str, reason: str) -> NetworkResult:
        evaluate = functools.partial(evaluate_state, self._problem)
        result = run_solver(self._generate_states(iterates), None, self._options, method, reason, evaluate)
        if result.history:
            disagreement = np.array(self._disagreements[: len(result.history)])
            history = NetworkHistory(**vars(result.history), disagreement=disagreement)
            result = dataclasses.replace(result, history=history)
        return NetworkResult(**vars(result), nodes=self._points, disagreement=self._disagreements[-1])

    def _generate_states(self, iterates: Iterator[NetworkIterate]) -> Iterator[State]:
        options, max_norm = self._options, 0.0
        for nit, (self._points, residual) in enumerate(iterates):
            if nit % _CHECK_INTERVAL == 0 or nit == options.max_iter or options.history or options.callback:
                mean = self._points.mean(axis=0)
                self._disagreements.append(disagreement := max(map(norm, self._points - mean)))
                max_norm = max(max_norm, *map(norm, self._points))
                scale = max(norm(mean), 1e-6 * max_norm)
                state = self._evaluate_mean(mean, residual, nit, is_near_consensus=disagreement <= 1e-3 * scale)
                if state.gap is not None and disagreement > options.tol * scale and nit < options.max_iter:
                    state = state._replace(gap=None, residual=None)  # Success also requires consensus.
            yield state

    def _evaluate_mean(self, mean: Array, residual: float | None, nit: int, is_near_consensus: bool) -> State:
        """Near consensus, one proximal gradient step restores the exact zeros that averaging loses."""
        objective, split = self._problem.objective, self._problem.smooth_prox_split
        x = objective.project_onto_domain(mean)
        if split is not None and is_near_consensus and nit:
            point = SmoothEvaluation.evaluate_function(split.smooth_term, x)
            if point.is_finite():
                x = ForwardBackward(split, point, None, backtracking=True, precondition=True)(point).evaluation.x
        state = State(x, objective.compute_value(x), residual, violation=objective.compute_violation(x), nit=nit)
        if self._certifier is None or state.violation:
            return state
        return self._certifier(state, nit == self._options.max_iter)
