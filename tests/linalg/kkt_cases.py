"""Random KKT systems, and a reference solver in 57-digit decimal arithmetic."""

import decimal

import numpy as np
import scipy.sparse as sp

from proxkit.linalg.kkt.augmented import AugmentedGraph
from proxkit.linalg.kkt.base import KKTScaling, KKTStructure
from proxkit.linalg.kkt.rows import RowStack
from proxkit.linalg.kkt.selection import plan_banded_solver, plan_dense_solver, plan_low_rank_solver, plan_sparse_solver

PLANNERS = {
    "dense": lambda structure: plan_dense_solver(RowStack(structure)),
    "low-rank": lambda structure: plan_low_rank_solver(RowStack(structure)),
    "banded": lambda structure: plan_banded_solver(AugmentedGraph(RowStack(structure))),
    "sparse": lambda structure: plan_sparse_solver(AugmentedGraph(RowStack(structure))),
}


def make_structure(*blocks, P=None, groups=()):
    row_count = sum(block.shape[0] for block in blocks)
    indptr, indices = np.cumsum([0, *map(len, groups)]), np.concatenate([np.empty(0, int), *groups])
    pattern = sp.csr_array((np.ones(len(indices)), indices, indptr), (len(groups), row_count))
    blocks = tuple(block if isinstance(block, np.ndarray) else sp.csr_array(block) for block in blocks)
    return KKTStructure((blocks[0] if blocks else P).shape[1], P, blocks, pattern)


def make_difference_matrix(n, order):
    stencil = np.diff(np.eye(order + 1), order, axis=0)[0]
    return sp.diags_array(stencil, offsets=range(order + 1), shape=(n - order, n), format="csr")


def draw_structure(rng, solver_name):
    """Dense and sparse blocks, singletons, empty rows, and disjoint couplings, in a pattern that the solver accepts."""
    n = int(rng.integers(4, 30))
    if solver_name == "banded":
        permutation = rng.permutation(n) if rng.random() < 0.5 else np.arange(n)
        differences = make_difference_matrix(n, int(rng.integers(1, 3))).toarray()
        A = (differences * rng.uniform(0.5, 1.5, differences.shape))[:, permutation]
        first = make_difference_matrix(n, 1)[:, permutation]
        groups = [[i, i + 1] for i in range(0, len(A) - 1, 2) if rng.random() < 0.3]
        P = sp.csr_array(first.T @ first) if rng.random() < 0.3 else None
        return make_structure(sp.csr_array(A), sp.eye_array(n), P=P, groups=groups)
    blocks = [
        rng.standard_normal((rng.integers(0, n), n)) * (rng.random() < 0.8),
        sp.random_array((rng.integers(1, 2 * n), n), density=min(rng.uniform(1, 4) / n, 1), rng=rng),
        sp.diags_array(rng.uniform(0.5, 2, n)),
        rng.standard_normal((3, n)) * (rng.random((3, n)) < 0.2),
    ]
    blocks = [blocks[i] for i in rng.permutation(4)[: rng.integers(1, 5)]]
    root = sp.random_array((n, n), density=1.5 / n, rng=rng, format="csr")
    P = sp.csr_array(sp.diags_array(root.diagonal()) if solver_name == "low-rank" else root.T @ root)
    rows = rng.permutation(sum(block.shape[0] for block in blocks))
    groups = np.split(rows, np.sort(rng.integers(0, len(rows) + 1, rng.integers(0, 8))))[:-1]
    return make_structure(*blocks, P=[None, P, P.toarray()][rng.integers(3)], groups=groups)


def draw_scaling(rng, structure, exponent):
    """Weights are log-uniform within ``10**-exponent`` and ``10**exponent``. The rows of a coupling share a scale."""
    V = structure.coupling_pattern
    row_weights = 10 ** rng.uniform(-exponent, exponent, V.shape[1])
    values, coupling_weights = rng.standard_normal(V.nnz), 10 ** rng.uniform(-exponent, exponent, V.shape[0])
    for k in range(V.shape[0]):
        entries = slice(V.indptr[k], V.indptr[k + 1])
        rows = V.indices[entries]
        if len(rows) and rng.random() < 0.5:
            row_weights[rows] = row_weights[rows[0]] * rng.uniform(0.5, 2, len(rows))
            margin = 10 ** rng.uniform(-exponent / 2, 0)  # The relative distance from a singular matrix.
            coupling_weights[k] = (margin - 1) / np.sum(values[entries] ** 2 / row_weights[rows])
        elif rng.random() < 0.1:
            coupling_weights[k] = 0.0
    diagonal = 10 ** rng.uniform(-min(exponent, 10), exponent, structure.column_count)
    return KKTScaling(diagonal, row_weights, values, coupling_weights)


def _convert_to_decimal(array):
    array = array.toarray() if sp.issparse(array) else array
    return np.frompyfunc(decimal.Decimal, 1, 1)(array)


class ReferenceSystem:
    """The normal equations, formed and solved without significant rounding."""

    def __init__(self, structure, scaling):
        n, pattern = structure.column_count, structure.coupling_pattern
        V = sp.csr_array((scaling.coupling_values, pattern.indices, pattern.indptr), pattern.shape)
        self.A = np.concatenate([_convert_to_decimal(block) for block in (np.empty((0, n)), *structure.blocks)])
        self.weights = _convert_to_decimal(scaling.row_weights)
        with decimal.localcontext(prec=57):
            C = _convert_to_decimal(V) @ self.A
            self.H = np.diag(_convert_to_decimal(scaling.diagonal))
            self.H += (C.T * _convert_to_decimal(scaling.coupling_weights)) @ C
            self.H += 0 if structure.P is None else _convert_to_decimal(structure.P)

    def solve_system(self, r, s):
        r, s = _convert_to_decimal(r), _convert_to_decimal(s)
        with decimal.localcontext(prec=57):
            weighted = self.A.T * self.weights
            tableau = np.column_stack([self.H + weighted @ self.A, r + weighted @ s])
            for k in range(len(r)):
                pivot_row = tableau[k] / tableau[k, k]
                tableau -= np.outer(tableau[:, k], pivot_row)
                tableau[k] = pivot_row
            dx = tableau[:, -1]
            return dx.astype(float), (self.weights * (self.A @ dx - s)).astype(float)

    def compute_residuals(self, r, s, dx, dy):
        r, s, dx, dy = map(_convert_to_decimal, (r, s, dx, dy))
        with decimal.localcontext(prec=57):
            return (r - self.H @ dx - dy @ self.A).astype(float), (s - self.A @ dx + dy / self.weights).astype(float)


def solve_with_refinement(solver, reference, r, s, step_count):
    dx, dy = solver.solve_system(r, s)
    for _ in range(step_count):
        dx_correction, dy_correction = solver.solve_system(*reference.compute_residuals(r, s, dx, dy))
        dx, dy = dx + dx_correction, dy + dy_correction
    return dx, dy
