"""Models with a spectral function of a matrix variable."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

import proxkit as pk
from benchmarks.convex_models.model import IMAGE_TOL, Model, formulate_problem, scale_dimensions


def build_graphical_lasso(rng, size):
    """A sparse inverse correlation matrix, from twice as many samples as variables."""
    p, _ = scale_dimensions(size, 100, 100)
    factor = np.eye(p) + sp.random_array((p, p), density=2 / p, rng=rng).toarray()
    weights = 0.1 * (1 - np.eye(p))

    def build_objective(samples):
        return pk.NegativeLogDet() + pk.Linear(np.corrcoef(samples)) + pk.L1(weights)

    def build_formulation(samples):
        X = cp.Variable((p, p), symmetric=True)
        entries = cp.multiply(np.corrcoef(samples), X) + cp.multiply(weights, cp.abs(X))
        return formulate_problem([X], cp.sum(entries) - cp.log_det(X))

    return Model(np.linalg.solve(factor, rng.standard_normal((p, 2 * p))), build_objective, build_formulation)


def build_nearest_correlation(rng, size):
    """The correlation matrix nearest to an indefinite estimate."""
    p, _ = scale_dimensions(size, 150, 150)
    samples = rng.standard_normal((p, 5)) @ rng.standard_normal((5, 2 * p)) + rng.standard_normal((p, 2 * p))
    upper_triangle = np.triu(np.clip(np.corrcoef(samples) + 0.1 * rng.standard_normal((p, p)), -1, 1), 1)

    def build_objective(upper_triangle):
        distance = pk.SquaredL2(0.5).shift(upper_triangle + upper_triangle.T + np.eye(p))
        return distance + pk.PSDCone() + pk.Box(1, 1).compose(pk.Mask(np.eye(p, dtype=bool)))

    def build_formulation(upper_triangle):
        X = cp.Variable((p, p), symmetric=True)
        distance = cp.sum_squares(X - (upper_triangle + upper_triangle.T + np.eye(p))) / 2
        return formulate_problem([X], distance, X >> 0, cp.diag(X) == 1)

    return Model(upper_triangle, build_objective, build_formulation)


def build_low_rank_plus_sparse(rng, size):
    """Principal component pursuit on a matrix with 5% of gross errors and a little noise."""
    m, n = scale_dimensions(size, 100, 60)
    rank, weight = max(1, n // 15), m**-0.5
    low_rank = rng.standard_normal((m, rank)) @ rng.standard_normal((rank, n))
    errors = rng.uniform(-10, 10, (m, n)) * (rng.random((m, n)) < 0.05) + 0.01 * rng.standard_normal((m, n))

    def build_formulation(M):
        L = cp.Variable((m, n))
        return formulate_problem([L], cp.normNuc(L) + weight * cp.sum(cp.abs(L - M)))

    return Model(
        low_rank + errors, lambda M: pk.Nuclear() + weight * pk.L1().shift(M), build_formulation, tol=IMAGE_TOL
    )


BUILDERS = [build_graphical_lasso, build_nearest_correlation, build_low_rank_plus_sparse]
