"""Flows and transport, and two models that have no solution."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

import proxkit as pk
from benchmarks.convex_models.model import Model, build_neighbor_incidence, formulate_problem, scale_dimensions


def _build_flow_model(rng, node_count, is_overloaded):
    edges = build_neighbor_incidence(rng.random((node_count, 2)), 5)
    incidence = sp.hstack([edges.T, -edges.T], format="csr")  # An arc in each direction.
    capacities = rng.uniform(5, 50, incidence.shape[1])
    supplies = incidence @ (capacities * rng.random(len(capacities)) ** 3)
    if is_overloaded:
        excess = 1.1 * incidence[[0]].maximum(0).dot(capacities)[0] - supplies[0]
        supplies += np.append(excess, np.full(node_count - 1, -excess / (node_count - 1)))

    def build_objective(prices):
        return pk.Linear(prices) + pk.Box(0, capacities) + pk.Affine(incidence, supplies)

    def build_formulation(prices):
        flow = cp.Variable(len(prices))
        return formulate_problem([flow], prices @ flow, flow >= 0, flow <= capacities, incidence @ flow == supplies)

    return Model(rng.uniform(1, 100, len(capacities)), build_objective, build_formulation)


def build_network_flow(rng, size):
    """A minimum-cost flow on a nearest-neighbor graph."""
    return _build_flow_model(rng, *scale_dimensions(size, 2000), is_overloaded=False)


def build_optimal_transport(rng, size):
    """The transport plan between two weighted point clouds in the plane, at squared Euclidean cost."""
    m, n = scale_dimensions(size, 200, 200)
    costs = cdist(rng.standard_normal((m, 2)), rng.standard_normal((n, 2)) * [1.5, 0.5] + 1, "sqeuclidean")
    source, target = rng.dirichlet(np.full(m, 5)), rng.dirichlet(np.full(n, 5))
    row_sums = sp.kron(sp.eye_array(m), np.ones((1, n)), format="csr")
    column_sums = sp.kron(np.ones((1, m)), sp.eye_array(n), format="csr")

    def build_objective(costs):
        return pk.Linear(costs) + pk.NonNegative() + pk.Affine(row_sums, source) + pk.Affine(column_sums, target)

    def build_formulation(costs):
        plan = cp.Variable((m, n))
        marginals = [cp.sum(plan, axis=1) == source, cp.sum(plan, axis=0) == target]
        return formulate_problem([plan], cp.sum(cp.multiply(costs, plan)), plan >= 0, *marginals)

    return Model(costs, build_objective, build_formulation)


def build_infeasible(rng, size):
    """A flow in which the supply of one node exceeds the capacity of its arcs by 10%."""
    model = _build_flow_model(rng, *scale_dimensions(size, 300), is_overloaded=True)
    return model._replace(expected_status="infeasible")


def build_unbounded(rng, size):
    """A long-short portfolio with neither specific risk nor a limit on leverage."""
    n, factor_count = scale_dimensions(size, 200, 20)
    loadings, returns = 0.1 * rng.standard_normal((factor_count, n)), 0.05 * rng.standard_normal(n)
    sectors = np.eye(10)[:, rng.integers(10, size=n)]

    def build_objective(returns):
        return pk.Linear(-returns) + pk.LeastSquares(loadings) + 0.002 * pk.L1() + pk.Box(-0.2, 0.2).compose(sectors)

    def build_formulation(returns):
        w = cp.Variable(n)
        cost = -returns @ w + cp.sum_squares(loadings @ w) / 2 + 0.002 * cp.norm1(w)
        return formulate_problem([w], cost, cp.abs(sectors @ w) <= 0.2)

    return Model(returns, build_objective, build_formulation, expected_status="unbounded")


BUILDERS = [build_network_flow, build_optimal_transport, build_infeasible, build_unbounded]
