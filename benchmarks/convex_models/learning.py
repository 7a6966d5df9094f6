"""Regression under constraints, classification, clustering and density estimation."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

import proxkit as pk
from benchmarks.convex_models.model import Model, build_neighbor_incidence, formulate_problem, scale_dimensions


def build_convex_regression(rng, size):
    """The convex sequence nearest to a noisy parabola."""
    (n,) = scale_dimensions(size, 1000)

    def build_objective(y):
        return pk.SquaredL2().shift(y) + pk.NonNegative().compose(pk.Difference(n, order=2))

    def build_formulation(y):
        x = cp.Variable(n)
        return formulate_problem([x], cp.sum_squares(x - y), cp.diff(x, 2) >= 0)

    return Model(np.linspace(-1, 2, n) ** 2 + 0.3 * rng.standard_normal(n), build_objective, build_formulation)


def build_isotonic_regression(rng, size):
    """A dose-response surface that is nondecreasing in both doses. Unlike a chain, a grid has no direct algorithm."""
    shape = tuple(scale_dimensions(size, 100, 100))
    first, second = np.meshgrid(*(np.linspace(0, 1, length) for length in shape), indexing="ij")
    surface = np.tanh(4 * (first + second - 1)) + first * second

    def build_objective(y):
        return pk.SquaredL2().shift(y) + sum(pk.NonNegative().compose(pk.Difference(shape, axis=k)) for k in (0, 1))

    def build_formulation(y):
        x = cp.Variable(shape)
        return formulate_problem([x], cp.sum_squares(x - y), *(cp.diff(x, axis=k) >= 0 for k in (0, 1)))

    return Model(surface + 0.3 * rng.standard_normal(shape), build_objective, build_formulation)


def build_huber_inequalities(rng, size):
    """Robust regression under linear inequalities."""
    m, n = scale_dimensions(size, 4000, 150)
    A, G = rng.standard_normal((m, n)), rng.standard_normal((2 * n // 3, n))
    b, h = A @ rng.standard_normal(n) + rng.standard_t(2, m), rng.uniform(0, 5, len(G))

    def build_formulation(b):
        x = cp.Variable(n)
        return formulate_problem([x], cp.sum(cp.huber(A @ x - b, 1.345)) / 2, G @ x <= h)

    return Model(b, lambda b: pk.Huber(1.345).compose(A, b) + pk.Box(None, h).compose(G), build_formulation)


def build_svm_dual(rng, size, feature_count=10):
    """The dual of a support vector machine with a Gaussian kernel and a cost per sample."""
    m, _ = scale_dimensions(size, 1000, 1000)
    labels = rng.choice([-1.0, 1.0], m)
    features = rng.standard_normal((m, feature_count)) + 0.35 * labels[:, None]
    Q = np.outer(labels, labels) * np.exp(-cdist(features, features, "sqeuclidean") / feature_count)

    def build_objective(costs):
        return pk.Quadratic(Q, -np.ones(m)) + pk.Box(0, costs) + pk.Hyperplane(labels, 0)

    def build_formulation(costs):
        alpha = cp.Variable(m)
        cost = cp.quad_form(alpha, cp.psd_wrap(Q)) / 2 - cp.sum(alpha)
        return formulate_problem([alpha], cost, alpha >= 0, alpha <= costs, labels @ alpha == 0)

    return Model(np.ones(m), build_objective, build_formulation)


def build_convex_clustering(rng, size, dimension=4):
    """Sum-of-norms clustering on a nearest-neighbor graph with Gaussian weights."""
    (n,) = scale_dimensions(size, 1000)
    points = 3 * rng.standard_normal((8, dimension))[rng.integers(8, size=n)] + rng.standard_normal((n, dimension))
    incidence = build_neighbor_incidence(points, 5)
    differences = sp.csr_array(sp.diags_array(np.exp(-((incidence @ points) ** 2).sum(axis=1) / 4)) @ incidence)

    def build_objective(points):
        penalty = pk.L21().compose(differences, np.zeros((differences.shape[0], dimension)))
        return pk.SquaredL2(0.5).shift(points) + penalty

    def build_formulation(points):
        centers = cp.Variable((n, dimension))
        penalty = cp.sum(cp.norm(differences @ centers, 2, axis=1))
        return formulate_problem([centers], cp.sum_squares(centers - points) / 2 + penalty)

    return Model(points, build_objective, build_formulation)


def build_maximum_entropy(rng, size):
    """The distribution of greatest entropy with some moments given and others bounded."""
    n, moment_count = scale_dimensions(size, 3000, 30)
    A, G = rng.standard_normal((2, moment_count, n))
    feasible = rng.dirichlet(np.full(n, 0.05))

    def build_objective(b):
        return pk.NegativeEntropy() + pk.Hyperplane(1, 1) + pk.Affine(A, b) + pk.Box(None, G @ feasible).compose(G)

    def build_formulation(b):
        p = cp.Variable(n)
        return formulate_problem([p], -cp.sum(cp.entr(p)), cp.sum(p) == 1, A @ p == b, G @ p <= G @ feasible)

    return Model(A @ feasible, build_objective, build_formulation)


BUILDERS = [
    build_convex_regression,
    build_isotonic_regression,
    build_huber_inequalities,
    build_svm_dual,
    build_convex_clustering,
    build_maximum_entropy,
]
