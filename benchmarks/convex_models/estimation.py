"""Sparse and structured estimation."""

import cvxpy as cp
import numpy as np
from scipy.spatial import KDTree

import proxkit as pk
from benchmarks.convex_models.model import Model, build_neighbor_incidence, formulate_problem, scale_dimensions

_NOISE = 0.05


def _draw_sparse_regression(rng, m, n, support_size):
    A, coefficients = rng.standard_normal((m, n)) / m**0.5, np.zeros(n)
    values = rng.standard_normal(support_size) + rng.choice([-1, 1], support_size)
    coefficients[rng.choice(n, support_size, replace=False)] = values
    return A, A @ coefficients + _NOISE * rng.standard_normal(m)


def build_dantzig(rng, size):
    """The Dantzig selector."""
    m, n = scale_dimensions(size, 200, 800)
    A, b = _draw_sparse_regression(rng, m, n, m // 10)
    gram, threshold = A.T @ A, _NOISE * np.sqrt(2 * np.log(n))

    def build_objective(b):
        return pk.L1() + pk.LinfBall(threshold).compose(gram, A.T @ b)

    def build_formulation(b):
        x = cp.Variable(n)
        return formulate_problem([x], cp.norm1(x), cp.norm_inf(gram @ x - A.T @ b) <= threshold)

    return Model(b, build_objective, build_formulation)


def build_bpdn(rng, size):
    """Basis pursuit denoising."""
    m, n = scale_dimensions(size, 400, 2000)
    (A, b), radius = _draw_sparse_regression(rng, m, n, m // 10), _NOISE * m**0.5

    def build_formulation(b):
        x = cp.Variable(n)
        return formulate_problem([x], cp.norm1(x), cp.norm2(A @ x - b) <= radius)

    return Model(b, lambda b: pk.L1() + pk.L2Ball(radius).compose(A, b), build_formulation)


def build_square_root_lasso(rng, size):
    """The square-root lasso, with a weight that does not depend on the noise level."""
    m, n = scale_dimensions(size, 300, 1500)
    (A, b), weight = _draw_sparse_regression(rng, m, n, m // 15), 0.6 * np.sqrt(2 * np.log(n) / m)

    def build_formulation(b):
        x = cp.Variable(n)
        return formulate_problem([x], cp.norm2(A @ x - b) + weight * cp.norm1(x))

    return Model(b, lambda b: pk.L2Norm().compose(A, b) + weight * pk.L1(), build_formulation)


def build_overlapping_groups(rng, size):
    """The group lasso with groups of 10 adjacent columns, of which consecutive groups share 3."""
    m, group_count = scale_dimensions(size, 300, 150)
    groups, n = 7 * np.arange(group_count)[:, None] + np.arange(10), 7 * group_count + 3
    A, coefficients = rng.standard_normal((m, n)) / m**0.5, np.zeros(n)
    support = np.unique(rng.choice(groups, max(2, group_count // 25), replace=False))
    coefficients[support] = rng.standard_normal(len(support))

    def build_objective(b):
        return pk.LeastSquares(A, b) + 0.2 * pk.GroupL2(groups.tolist())

    def build_formulation(b):
        x = cp.Variable(n)
        penalty = cp.sum(cp.norm(cp.reshape(x[groups.ravel()], groups.shape, order="C"), 2, axis=1))
        return formulate_problem([x], cp.sum_squares(A @ x - b) / 2 + 0.2 * penalty)

    return Model(A @ coefficients + _NOISE * rng.standard_normal(m), build_objective, build_formulation)


def build_graph_fused(rng, size):
    """The fused lasso on a nearest-neighbor graph, for a signal that is constant on 12 regions."""
    (n,) = scale_dimensions(size, 20_000)
    points = rng.random((n, 2))
    incidence, levels = build_neighbor_incidence(points, 6), rng.standard_normal(12)
    signal = levels[KDTree(rng.random((12, 2))).query(points)[1]]

    def build_objective(y):
        return pk.SquaredL2(0.5).shift(y) + 0.5 * pk.L1().compose(incidence)

    def build_formulation(y):
        x = cp.Variable(n)
        return formulate_problem([x], cp.sum_squares(x - y) / 2 + 0.5 * cp.norm1(incidence @ x))

    return Model(signal + 0.5 * rng.standard_normal(n), build_objective, build_formulation)


BUILDERS = [build_dantzig, build_bpdn, build_square_root_lasso, build_overlapping_groups, build_graph_fused]
