"""The kernels of the Cox partial likelihood, as passes over the edges of a `RiskSetGraph`.

Each term is a log-sum-exp. Its softmax is the distribution of a random walk from the term's node down to a row, which
takes each edge with the *probability* that is the edge's fraction of the sum at its node. The *flow* through a node is
the term weight that these walks carry through it. At a row, that is the expected number of events.
"""

import math
from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, shared_kernel, shared_vector_kernel, vector_kernel
from proxkit.core.types import Floats, Indices
from proxkit.core.vector_math import compute_exp_inplace
from proxkit.terms.datafit import DatafitParameters, LossEvaluation

_MAX_UNSHIFTED_LOG_RISK = 20.0  # A larger one would cancel digits in the value.
# The entries of `DatafitParameters.constants`.
NODE_COUNT, EDGE_COUNT, TREE_EDGE_COUNT, TERM_COUNT, TIME_COUNT, EVENT_WEIGHT, EVENT_RATE = range(7)


class GraphState(NamedTuple):
    """Views of a datafit and of its workspace, in the layout of `CoxDatafit`."""

    sources: Indices
    targets: Indices
    term_weights: Floats
    probabilities: Floats  # By edge. The remaining fields are by node.
    flows: Floats
    first_scratch: Floats  # After the value kernel, the node's shift.
    second_scratch: Floats  # After the value kernel, the sum of the weighted risks, times exp(-shift).


@kernel
def get_graph_state(datafit: DatafitParameters, workspace: Floats) -> GraphState:
    """The views hold no references, so a caller must not allocate: it would then count references, and free them."""
    indices, values, n = datafit.indices, workspace.reshape(-1), len(datafit.target)
    sizes = datafit.constants
    edges, nodes, terms = int(sizes[EDGE_COUNT]), int(sizes[NODE_COUNT]), int(sizes[TERM_COUNT])
    return GraphState(
        indices[n : n + edges], indices[n + edges : n + 2 * edges], datafit.auxiliary_values[n : n + terms],
        values[3 * nodes : 3 * nodes + edges], values[:nodes], values[nodes : 2 * nodes], values[2 * nodes : 3 * nodes],
    )  # fmt: skip


@shared_kernel
def fill_vector(values: Floats, value: float) -> None:
    for i in range(len(values)):
        values[i] = value


@kernel
def read_node(values: Floats, node: int, last_node: int, last_value: float) -> float:
    """Along a chain, each edge reads the node just written. Its value is then in a register, with far less latency."""
    return last_value if node == last_node else values[np.uint64(node)]


@kernel
def add_to_node(values: Floats, node: int, change: float) -> float:
    values[np.uint64(node)] = value = values[np.uint64(node)] + change
    return value


@shared_vector_kernel
def _propagate_values(sources: Indices, targets: Indices, factors: Floats, is_reversed: bool, values: Floats) -> None:
    """For each edge in turn, add its factor times the value of its source to that of its target."""
    node, value = -1, 0.0
    for k in range(len(sources)):
        edge = np.uint64(len(sources) - 1 - k if is_reversed else k)
        change = factors[edge] * read_node(values, sources[edge], node, value)
        node, value = targets[edge], add_to_node(values, targets[edge], change)


@vector_kernel
def _write_log_risks(datafit: DatafitParameters, z: Floats, out: Floats) -> bool:
    """Write the logarithms of the weighted risks, and return whether all are small enough to need no shift."""
    large_count = 0
    for i in range(len(z)):
        out[i] = z[i] * datafit.inverse_sqrt_weights[i] + datafit.auxiliary_values[i]
        large_count += not abs(out[i]) <= _MAX_UNSHIFTED_LOG_RISK
    return large_count == 0


@kernel
def _write_shifted_risks(datafit: DatafitParameters, z: Floats, graph: GraphState) -> None:
    """Write the nodes' shifts, the rows' sums, and in place of each edge's probability, the factor that it applies.

    The risks may span more than the range of floats, so in general a node's shift is the largest among its rows.
    """
    (sources, targets, term_weights, factors, _, shifts, sums), n = graph, len(z)
    tie_fractions = datafit.auxiliary_values[n + len(term_weights) :]
    tied_factors = factors[len(factors) - len(tie_fractions) :]
    if _write_log_risks(datafit, z, sums):
        compute_exp_inplace(sums[:n])
        fill_vector(shifts, 0.0)
        fill_vector(factors, 1.0)
    else:
        for i in range(n):
            shifts[i], sums[i] = sums[i], 1.0
        fill_vector(shifts[n:], -np.inf)
        for e in range(len(sources)):
            source, target = shifts[np.uint64(sources[e])], shifts[np.uint64(targets[e])]
            shifts[np.uint64(targets[e])] = source if source > target else target
        for e in range(len(sources)):
            factors[e] = shifts[np.uint64(sources[e])] - shifts[np.uint64(targets[e])]
        compute_exp_inplace(factors)
    for e in range(len(tied_factors)):
        tied_factors[e] *= tie_fractions[e]


@kernel
def compute_value(datafit: DatafitParameters, point: LossEvaluation) -> float:
    graph, n = get_graph_state(datafit, point.workspace), len(datafit.target)
    sources, targets, term_weights, probabilities, flows, shifts, sums = graph
    _write_shifted_risks(datafit, point.predictions[0], graph)
    fill_vector(sums[n:], 0.0)
    node, value = -1, 0.0
    for e in range(len(sources)):
        probabilities[e] *= read_node(sums, sources[e], node, value)
        node, value = targets[e], add_to_node(sums, targets[e], probabilities[e])
    fill_vector(flows, 0.0)
    for t in range(len(term_weights)):
        flows[np.uint64(n + t)] = term_weights[t]
    for e in range(len(sources)):
        probabilities[e] /= sums[np.uint64(targets[e])]
    _propagate_values(targets, sources, probabilities, True, flows)
    return _write_residual(datafit, point, flows, shifts) + _sum_weighted_logs(term_weights, sums[n:])


@vector_kernel
def _write_residual(datafit: DatafitParameters, point: LossEvaluation, flows: Floats, shifts: Floats) -> float:
    """Also return the weighted sum over the events of the shift of the risk set minus the event's prediction."""
    z, residual, scale, total = point.predictions[0], point.residual[0], datafit.inverse_sqrt_weights, 0.0
    for i in range(len(z)):
        residual[i] = (datafit.target[i] - flows[i]) * scale[i]
    for i in range(len(z)):
        total += datafit.target[i] * (shifts[np.uint64(datafit.indices[i])] - z[i] * scale[i])
    return total


@kernel
def _sum_weighted_logs(weights: Floats, values: Floats) -> float:
    """Consecutive values of equal weight share one logarithm."""
    total, product = 0.0, 1.0
    for t in range(len(weights)):
        product *= values[t]
        if t + 1 == len(weights) or weights[t + 1] != weights[t] or not 1e-200 < product < 1e200:
            total, product = total + weights[t] * math.log(product), 1.0
    return total


@kernel
def compute_hessian(datafit: DatafitParameters, point: LossEvaluation, damping: float, out: Floats) -> float:
    """The expected events per unit of weight. `add_coupling` has the rest of the Hessian."""
    flows, scale, curvatures = point.workspace[0], datafit.inverse_sqrt_weights, out[0]
    floor = damping * datafit.constants[EVENT_RATE]
    for i in range(len(curvatures)):
        curvatures[i] = (flows[i] + damping * datafit.target[i]) * scale[i] * scale[i] + floor
    return 0.0


@kernel
def apply_coupling(graph: GraphState, row_count: int, centering_scale: float) -> None:
    """Map ``v`` in the first scratch array to ``sum_t W_t p_t (p_t' v - m)`` in the second, for softmaxes ``p_t``.

    The mean ``m`` is ``centering_scale * sum_t W_t p_t' v``.
    """
    sources, targets, term_weights, probabilities, _, means, out = graph
    fill_vector(means[row_count:], 0.0)
    _propagate_values(sources, targets, probabilities, False, means)
    term_means, term_out = means[row_count:], out[row_count:]
    mean = centering_scale * compute_inner(term_weights, term_means)
    fill_vector(out, 0.0)
    for t in range(len(term_weights)):
        term_out[t] = term_weights[t] * (term_means[t] - mean)
    _propagate_values(targets, sources, probabilities, True, out)


@vector_kernel
def compute_inner(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel
def add_coupling(datafit: DatafitParameters, workspace: Floats, vector: Floats, out: Floats) -> float:
    graph, scale, v, product = get_graph_state(datafit, workspace), datafit.inverse_sqrt_weights, vector[0], out[0]
    for i in range(len(v)):
        graph.first_scratch[i] = v[i] * scale[i]
    apply_coupling(graph, len(v), 1 / datafit.constants[EVENT_WEIGHT])
    for i in range(len(v)):
        product[i] += graph.second_scratch[i] * scale[i]
    return 0.0
