"""Bounds on the Fenchel-Young gap of the Cox partial likelihood, in the terms of `cox_kernels`.

The conjugate of a log-sum-exp is a negative entropy. So if other walks give the rows the expected events of a dual
point, their Kullback-Leibler divergence from the softmax bounds the Fenchel-Young gap. Both gap kernels construct such
walks, bound their divergence by the chi-squared divergence, and move the dual point to what the walks attain.
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.losses.cox_kernels import (
    TIME_COUNT,
    TREE_EDGE_COUNT,
    GraphState,
    add_to_node,
    apply_coupling,
    compute_inner,
    fill_vector,
    get_graph_state,
    read_node,
)
from proxkit.terms.datafit import DatafitParameters, LossEvaluation, compute_dual_tolerance
from proxkit.terms.penalty import clip

CG_VECTOR_COUNT = 6  # The last rows of the workspace, for risk sets that are not nested.
_MAX_CG_ITERATIONS = 500
_MAX_RESIDUAL_GROWTH = 1e4  # Beyond this growth of the squared residual, the system is taken to be inconsistent.


@kernel
def _get_tolerance(point: LossEvaluation) -> float:
    """The rounding error of an entry of the residual, which is a difference of terms of order one."""
    return compute_dual_tolerance(point.residual) + 64 * EPS


@kernel
def _move_dual_point(datafit: DatafitParameters, point: LossEvaluation, changes: Floats, theta: Floats) -> float:
    """Move ``theta`` to the point that adds ``changes`` to the expected events, and return the L1 distance.

    The gap includes the distance, so that the Newton method continues until its own dual point is attained.
    """
    r, scale, tolerance, distance = point.residual[0], datafit.inverse_sqrt_weights, _get_tolerance(point), 0.0
    for i in range(len(r)):
        attained = r[i] - changes[i] * scale[i]
        if not abs(attained - theta[i]) <= tolerance:
            distance, theta[i] = distance + abs(attained - theta[i]) * datafit.sqrt_weights[i], attained
    return distance


@kernel
def compute_nested_gap(datafit: DatafitParameters, point: LossEvaluation, theta: Floats) -> float:
    """Route the change of each row's expected events along the spanning forest, which determines the walks.

    What an edge cannot carry, or what remains at a root, returns to the rows in proportion to the probabilities.
    """
    sources, targets, _, probabilities, flows, requested, attained = get_graph_state(datafit, point.workspace)
    r, dual, edge_count, total = point.residual[0], theta[0], int(datafit.constants[TREE_EDGE_COUNT]), 0.0
    fill_vector(requested[len(r) :], 0.0)
    fill_vector(attained, 0.0)
    for i in range(len(r)):
        requested[i] = (r[i] - dual[i]) * datafit.sqrt_weights[i]
    node, value = -1, 0.0
    for e in range(edge_count):
        flow, change = probabilities[e] * flows[np.uint64(targets[e])], read_node(requested, sources[e], node, value)
        attained[np.uint64(sources[e])] = change = clip(change, -0.9 * flow, 4 * flow)
        node, value = targets[e], add_to_node(requested, targets[e], change)
    node, min_flow = -1, 0.0
    for k in range(edge_count):
        edge = np.uint64(edge_count - 1 - k)
        source, target, probability = np.uint64(sources[edge]), np.uint64(targets[edge]), probabilities[edge]
        deviation = attained[source] - probability * requested[target]
        change = read_node(attained, targets[edge], node, value)
        expected = probability * (flows[target] + change)  # The new flow under the softmax's probability.
        node, value = sources[edge], deviation + probability * change
        attained[source] = value
        total += deviation * (deviation / expected) if expected > 0 else 0.0
        min_flow = expected + deviation if expected + deviation < min_flow else min_flow
    return total + _move_dual_point(datafit, point, attained, dual) if min_flow >= -EPS else np.inf


@kernel
def compute_interval_gap(datafit: DatafitParameters, point: LossEvaluation, theta: Floats) -> float:
    """Multiply each softmax by ``1 + a - mean(a)``, which adds ``H a`` to the expected events, for the Hessian ``H``.

    The factors are non-negative if ``|a| <= 1 / 2``, and the chi-squared divergence is ``a' H a``.
    """
    graph, r, dual, n = get_graph_state(datafit, point.workspace), point.residual[0], theta[0], len(datafit.target)
    flows, vectors = graph.flows, point.workspace[-CG_VECTOR_COUNT:]
    for i in range(n):
        vectors[0, i] = clip((r[i] - dual[i]) * datafit.sqrt_weights[i], -flows[i] / 2, flows[i] / 2)
    _solve_hessian_system(datafit, graph, _get_tolerance(point) / 4, vectors)
    a, changes, total = graph.first_scratch, graph.second_scratch, 0.0
    for i in range(n):
        a[i] = clip(vectors[1, i], -0.5, 0.5)
    apply_coupling(graph, n, 0.0)
    for i in range(n):
        changes[i] = flows[i] * a[i] - changes[i]
        total += a[i] * changes[i]
    return abs(total) + _move_dual_point(datafit, point, changes, dual)


@kernel
def _solve_hessian_system(datafit: DatafitParameters, graph: GraphState, tolerance: float, vectors: Floats) -> None:
    """Conjugate gradients with a two-level preconditioner, from the right-hand side in row 0 to a solution in row 1."""
    residual, best, solution, preconditioned = vectors[0], vectors[1], vectors[2], vectors[3]
    flows, direction, product, n = graph.flows, graph.first_scratch, graph.second_scratch, len(residual)
    scale, time_count = datafit.inverse_sqrt_weights, int(datafit.constants[TIME_COUNT])
    intervals, resistances, potentials = datafit.indices[-2 * n :], vectors[4, :time_count], vectors[5, :time_count]
    _write_resistances(flows, intervals, resistances)
    previous_rho = min_rho = np.inf
    for i in range(n):
        best[i] = solution[i] = direction[i] = 0.0
    for _ in range(_MAX_CG_ITERATIONS):
        violation_count = 0
        for i in range(n):
            preconditioned[i] = residual[i] / flows[i] if flows[i] > 0 else 0.0
            violation_count += abs(residual[i]) * scale[i] > tolerance
        _add_coarse_correction(resistances, intervals, residual, potentials, preconditioned)
        rho = compute_inner(residual, preconditioned)
        if rho < min_rho or violation_count == 0:
            min_rho = rho
            for i in range(n):
                best[i] = solution[i]
        if violation_count == 0 or not rho < _MAX_RESIDUAL_GROWTH * min_rho:
            return
        for i in range(n):
            direction[i] = preconditioned[i] + rho / previous_rho * direction[i]
        apply_coupling(graph, n, 0.0)
        for i in range(n):
            product[i] = flows[i] * direction[i] - product[i]
        step, previous_rho = rho / compute_inner(direction[:n], product), rho
        for i in range(n):
            solution[i], residual[i] = solution[i] + step * direction[i], residual[i] - step * product[i]


@kernel
def _write_resistances(flows: Floats, intervals: Indices, out: Floats) -> None:
    """Approximate the Hessian by a path Laplacian over the times, on vectors that vary slowly with a row's midpoint.

    A row adds its flow times the variance of its times, spread over its interval. Zero marks a missing link.
    """
    fill_vector(out, 0.0)
    total = conductance = 0.0
    for i in range(len(intervals) // 2):
        first, last = intervals[2 * i], intervals[2 * i + 1]
        if first < last:
            value = flows[i] * (last - first + 2) / 12
            out[first], out[last], total = out[first] + value, out[last] - value, total + value
    for k in range(len(out)):
        conductance += out[k]
        out[k] = 1 / conductance if conductance > 1e-12 * total else 0.0


@kernel
def _add_coarse_correction(
    resistances: Floats, intervals: Indices, residual: Floats, potentials: Floats, out: Floats
) -> None:
    """Solve with the path Laplacian by two cumulative sums. Without it, short intervals need many iterations."""
    fill_vector(potentials, 0.0)
    for i in range(len(out)):
        potentials[np.uint64((intervals[2 * i] + intervals[2 * i + 1]) // 2)] += residual[i]
    current = potential = 0.0
    for k in range(len(potentials)):
        current = current + potentials[k] if resistances[k] > 0 else 0.0
        potentials[k] = current * resistances[k]
    for k in range(len(potentials) - 1, -1, -1):
        potentials[k] = potential = potential + potentials[k] if resistances[k] > 0 else 0.0
    for i in range(len(out)):
        out[i] += potentials[np.uint64((intervals[2 * i] + intervals[2 * i + 1]) // 2)]
