"""The splitting methods on large problems: compiled passes, polishing, limits on factorizations, and warm starts."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator

import proxkit as pk
from proxkit.planning.minimize import validate_initial_point
from proxkit.solvers.splitting import fixed_point, linear_system, methods
from proxkit.solvers.splitting.flat_space import FlatSpace
from proxkit.solvers.splitting.sparse_products import build_sparse_products
from tests.reference import solve_with_cvxpy

rng = np.random.default_rng(0)
IMAGE = np.kron(rng.random((3, 2)), np.ones((6, 10))) + 0.1 * rng.standard_normal((18, 20))
COMPLEX_IMAGE, WEIGHTS = IMAGE * np.exp(1j * IMAGE[::-1]), rng.uniform(0.5, 2, IMAGE.shape)
MIXING = sp.random_array((200, IMAGE.size), density=0.1, rng=rng, format="csr")
FOURIER_ROWS = np.exp(2j * np.pi * rng.random((40, IMAGE.size))) / 20


def build_incidence_matrix(tails, heads, node_count):
    identity = sp.eye_array(node_count, format="csr")
    return identity[tails] - identity[heads]


EDGES = build_incidence_matrix(*rng.integers(90, size=(2, 200)), 90)
WEIGHTED_EDGES = sp.diags_array(10 ** rng.uniform(-3, 0, 200)) @ EDGES
TOTAL_VARIATION = 0.1 * pk.TotalVariation()
OBJECTIVES = {
    "tv-l1": pk.L1(WEIGHTS).shift(IMAGE) + 7 * TOTAL_VARIATION,
    "weighted-box": pk.SquaredL2(WEIGHTS).shift(IMAGE) + TOTAL_VARIATION + pk.Box(0.3 * WEIGHTS, 0.8),
    "tomography": pk.LeastSquares(MIXING, MIXING @ IMAGE.ravel()) + TOTAL_VARIATION + pk.NonNegative(),
    "gradient-step": pk.Huber(0.1).shift(IMAGE) + TOTAL_VARIATION + pk.Linear(0.01 * WEIGHTS),
    "complex": pk.SquaredL2().shift(COMPLEX_IMAGE) + TOTAL_VARIATION + pk.L1(0.1 * WEIGHTS),
    "complex-data": pk.L1().compose(FOURIER_ROWS, FOURIER_ROWS @ IMAGE.ravel()) + TOTAL_VARIATION + pk.Box(0, 1),
    "operator": pk.L2Norm().compose(aslinearoperator(MIXING), 1.0) + pk.L1(0.01).shift(IMAGE),
    "clustering": pk.SquaredL2().shift(IMAGE.reshape(90, 4)) + pk.L21().compose(WEIGHTED_EDGES, np.zeros((200, 4))),
}


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("solver", [pk.PrimalDual(), pk.ADMM()], ids=["primal-dual", "admm"])
def test_compiled_passes_match_array_operations(name, solver, monkeypatch):
    monkeypatch.setattr(fixed_point.SplittingOperator, "is_expensive", False)  # Anderson amplifies rounding errors.
    x0 = np.zeros((90, 4) if name == "clustering" else IMAGE.shape)
    states = []
    for min_size in (0, np.inf):
        monkeypatch.setattr(methods, "_MIN_COMPILED_SIZE", min_size)
        problem = pk.CompositeProblem(*validate_initial_point(OBJECTIVES[name], x0), max_iter=25)
        states.append(next(itertools.islice(solver.generate_iterates(problem), 25, None)))
    assert states[0].fun == pytest.approx(states[1].fun, rel=1e-7)
    for actual, expected in zip(*((state.x, *state.duals) for state in states), strict=True):
        assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 2500), (3, 1500, 1), (1, 700, 3), (2, 5, 4)])
def test_group_prox_matches_its_formula(shape):
    v = np.random.default_rng(1).standard_normal(shape) * (np.arange(shape[1])[:, None] != 1)
    step, space = 0.5 + np.arange(shape[1])[:, None] % 3 + np.zeros(shape), FlatSpace(v, is_compiled=True)
    norms = np.sqrt((v**2).sum(axis=(0, 2), keepdims=True))
    expected = v * np.maximum(1 - 0.7 * step / np.maximum(norms, 1e-300), 0)
    assert_allclose(space.build_prox(pk.L21((0, 2), 0.7), step)(v.ravel()), expected.ravel(), atol=1e-14)


@pytest.mark.parametrize(
    "matrix", [MIXING, WEIGHTED_EDGES, pk.Gradient((30, 20)).convert_to_matrix(), sp.eye_array(40, 50, k=-3)]
)
def test_sparse_products_match_scipy(matrix):
    for add_product, A in zip(build_sparse_products(matrix, 1), (matrix, matrix.T), strict=True):
        x, total = np.random.default_rng(2).standard_normal(A.shape[1]), np.ones(A.shape[0])
        add_product(x, total)
        assert_allclose(total, 1 + A @ x, atol=1e-13)


@pytest.mark.parametrize("method", ["primal-dual", "admm"])
def test_fused_groups_are_exactly_equal(method):
    points, centers = IMAGE.reshape(90, 4), cp.Variable((90, 4))
    penalty = cp.sum(cp.norm(WEIGHTED_EDGES @ centers, axis=1))
    optimum = solve_with_cvxpy(cp.sum_squares(centers - points) + penalty)
    result = pk.minimize(OBJECTIVES["clustering"], method=method)
    assert -1e-7 <= result.fun - optimum <= result.gap + 1e-7 and result.nit < 500
    is_tied = np.linalg.norm(EDGES @ centers.value, axis=1) < 1e-7
    assert is_tied.any() and not (EDGES @ result.x)[is_tied].any()


def test_rows_of_rounding_errors_in_a_loss_do_not_prevent_a_gap():
    A = sp.diags_array(np.where(np.arange(200) % 10, 1.0, 1e-15)) @ MIXING
    loss = pk.LeastSquares(A, A @ IMAGE.ravel() + WEIGHTS.ravel()[:200])
    objective = loss + TOTAL_VARIATION + pk.NonNegative()
    result = pk.minimize(objective, np.zeros(IMAGE.shape), method="primal-dual", tol=1e-4, max_iter=2000)
    assert result.success and result.gap <= 1e-4 * result.fun


def test_factorization_respects_max_time_and_memory(monkeypatch):
    def build_problem(node_count, **options):
        generator = np.random.default_rng(0)
        D = build_incidence_matrix(*generator.integers(node_count, size=(2, 2 * node_count)), node_count)
        objective = pk.SquaredL2(0.5).shift(generator.standard_normal(node_count)) + 0.1 * pk.L1().compose(D)
        return pk.CompositeProblem(objective, np.zeros(node_count), **options)

    expander = build_problem(20_000)  # Its Cholesky factor is nearly dense.
    assert not pk.ADMM().can_factorize(expander)
    assert pk.minimize(expander.objective, method="admm", max_iter=300).success
    assert pk.ADMM().can_factorize(build_problem(4000))
    assert not pk.ADMM().can_factorize(build_problem(4000, max_time=0.02))
    monkeypatch.setattr(linear_system, "MAX_FACTORIZATION_BYTES", 1 << 20)
    assert not pk.ADMM().can_factorize(build_problem(4000))


def draw_covariance(dimension):
    generator = np.random.default_rng(0)
    mixing = np.eye(dimension) + generator.standard_normal((dimension, dimension)) / dimension**0.5
    return np.cov((generator.standard_normal((8 * dimension, dimension)) @ mixing).T), 0.1 * (1 - np.eye(dimension))


@pytest.mark.parametrize("dimension", [5, 17])
def test_graphical_lasso_is_invariant_to_covariance_scale(dimension):
    (covariance, weights), X = draw_covariance(dimension), cp.Variable((dimension, dimension), symmetric=True)
    optimum = solve_with_cvxpy(cp.trace(covariance @ X) - cp.log_det(X) + cp.sum(cp.multiply(weights, cp.abs(X))))
    units = np.logspace(-1.5, 1.5, dimension)
    for scale in (1e-8, 1e-4, 1, 1e4, 1e8, np.outer(units, units)):
        objective = pk.NegativeLogDet() + pk.Linear(scale * covariance) + pk.L1(scale * weights)
        result = pk.minimize(objective, max_iter=200)
        assert result.success and result.fun == pytest.approx(
            optimum + np.log(scale * np.ones_like(weights)).trace(), rel=2e-6
        )
        assert (result.x[abs(X.value) < 1e-8] == 0).all() and (result.x == 0).any()


@pytest.mark.parametrize("method", ["primal-dual", "admm"])
def test_warm_start_resumes_and_is_not_modified(method):
    first = pk.minimize(OBJECTIVES["weighted-box"], method=method, tol=1e-5)
    changed = pk.SquaredL2(WEIGHTS).shift(IMAGE + 1e-4 * WEIGHTS) + TOTAL_VARIATION + pk.Box(0.3 * WEIGHTS, 0.8)
    cold = pk.minimize(changed, method=method, tol=1e-5)
    warm, repeated = (pk.minimize(changed, method=method, tol=1e-5, warm_start=first) for _ in range(2))
    assert warm.fun == pytest.approx(cold.fun, rel=1e-5) and 2 * warm.nit <= cold.nit
    assert_array_equal(warm.x, repeated.x)
    other = pk.minimize(OBJECTIVES["tomography"], method=method, tol=1e-3, warm_start=first)  # Other blocks.
    assert other.success


def test_factorization_is_reused_only_for_equal_matrices(monkeypatch):
    factorized, update_scaling = [], linear_system._update_scaling
    monkeypatch.setattr(linear_system, "_update_scaling", lambda *a: (factorized.append(1), update_scaling(*a)))
    A, b = np.random.default_rng(3).standard_normal((30, 8)), np.arange(30.0)

    def solve_problem(target, warm_start=None):
        factorized.clear()
        objective = pk.LeastSquares(A, target) + 5 * pk.L1().compose(pk.Difference(8))
        return pk.minimize(objective, method=pk.ADMM(adaptive=False), warm_start=warm_start)

    first = solve_problem(b)
    assert solve_problem(1.01 * b, first).success and not factorized
    A[0, 0] += 1  # In place, so only the values show the change.
    assert solve_problem(b, first).success and len(factorized) == 1
