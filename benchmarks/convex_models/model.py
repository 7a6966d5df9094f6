"""The record that describes a model, and data generators that several fields share."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

import proxkit as pk

IMAGE_TOL = 1e-4  # The required accuracy for images and low-rank matrices.


class Formulation(NamedTuple):
    """A CVXPY problem. proxkit's ``x``, flattened in C order, is the concatenation of ``variables``."""

    problem: cp.Problem
    variables: list[cp.Variable]

    def get_solution(self):
        """The values that a solve left in the variables, as a flat array, or None."""
        values = [variable.value for variable in self.variables]
        return None if any(value is None for value in values) else np.concatenate([np.ravel(v) for v in values])

    def evaluate_solution(self, x):
        """The objective at ``x``, and the largest violation of a constraint, relative to its sides if they exceed 1."""
        boundaries = np.cumsum([variable.size for variable in self.variables])[:-1]
        for variable, entries in zip(self.variables, np.split(np.ravel(x), boundaries), strict=True):
            variable.value = variable.project(entries.reshape(variable.shape))  # Symmetrizes a symmetric variable.
        violations = [
            np.max(constraint.violation()) / max(1.0, *(np.max(np.abs(side.value)) for side in constraint.args))
            for constraint in self.problem.constraints
        ]
        return float(self.problem.objective.value), float(max(violations, default=0.0))


class Model(NamedTuple):
    """One instance of a model. Both factories take ``data``, the array that changes between re-solves."""

    data: np.ndarray
    objective_factory: Callable[[np.ndarray], pk.Function]
    formulation_factory: Callable[[np.ndarray], Formulation]
    x0: np.ndarray | None = None  # Zeros, given only where the objective does not imply the shape of the variable.
    tol: float = 1e-6  # The required relative objective error and constraint violation.
    expected_status: str = "optimal"  # Or "infeasible", or "unbounded".

    def build_objective(self):
        return self.objective_factory(self.data)

    def build_formulation(self):
        return self.formulation_factory(self.data)

    def perturb_data(self, fraction=0.01, seed=0):
        """The model with each entry of ``data`` changed by a random relative amount of this standard deviation."""
        noise = np.random.default_rng(seed).standard_normal(self.data.shape)
        return self._replace(data=self.data * (1 + fraction * noise))


def formulate_problem(variables, cost, *constraints):
    return Formulation(cp.Problem(cp.Minimize(cost), list(constraints)), variables)


def scale_dimensions(size, *dimensions):
    """Scale the dimensions equally, so that their product grows by the factor ``size``."""
    return [round(dimension * size ** (1 / len(dimensions))) for dimension in dimensions]


def build_neighbor_incidence(points, neighbor_count):
    """The incidence matrix of a nearest-neighbor graph, with a row per undirected edge."""
    neighbors = KDTree(points).query(points, neighbor_count + 1)[1][:, 1:]
    pairs = np.column_stack([np.arange(len(points)).repeat(neighbor_count), neighbors.ravel()])
    edges = np.unique(np.sort(pairs, axis=1), axis=0)
    entries = np.tile([1.0, -1.0], len(edges)), edges.ravel(), np.arange(0, edges.size + 1, 2)
    return sp.csr_array(entries, shape=(len(edges), len(points)))
