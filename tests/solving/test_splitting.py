"""The operator-splitting methods, `admm`, `compare` and the plots of a run."""

import functools

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator
from sklearn.exceptions import ConvergenceWarning

import proxkit as pk
from tests.reference import generate_correlated_data, solve_with_cvxpy

SPLITTING_METHODS = ["admm", "primal-dual", "douglas-rachford", "davis-yin"]
each_method = pytest.mark.parametrize("method", SPLITTING_METHODS)
A, b = generate_correlated_data(40, 12)
u = cp.Variable(12)
LASSO = pk.LeastSquares(A, b) + pk.L1(8)


@pytest.mark.parametrize("method", [*SPLITTING_METHODS, pk.DavisYin(step=0.003), pk.DouglasRachford(step=0.05)])
def test_a_lasso_is_certified_with_exact_zeros(method):
    result, exact = pk.minimize(LASSO, method=method), pk.minimize(LASSO)
    assert result.fun - exact.fun <= result.gap <= 1e-6 * result.fun
    assert_array_equal(result.x == 0, exact.x == 0)


@each_method
def test_missing_terms_are_zero(method):
    assert_allclose(pk.minimize(pk.L1().shift(2), np.zeros(3), method=method).x, 2)
    assert pk.minimize(pk.LeastSquares(A, b), method=method).fun == pytest.approx(np.linalg.lstsq(A, b)[1][0] / 2)


@functools.cache
def solve_three_term_reference():
    formula = cp.sum(cp.norm(cp.vstack([np.ones(40), A @ u - b]), axis=0)) + cp.tv(u)
    return solve_with_cvxpy(formula, [u >= -0.3, u <= 0.4])


@functools.cache
def solve_lad_lasso_reference():
    return solve_with_cvxpy(cp.norm1(A @ u - b) + cp.norm1(u))


@each_method
def test_three_terms_with_a_black_box_and_an_inner_prox(method):
    loss = pk.Smooth(lambda x: np.sum(np.hypot(1, A @ x - b)), lambda x: A.T @ ((z := A @ x - b) / np.hypot(1, z)))
    result = pk.minimize(loss + pk.L1().compose(pk.Difference(12)) + pk.Box(-0.3, 0.4), method=method)
    assert result.fun == pytest.approx(solve_three_term_reference(), rel=1e-6)
    assert result.x.min() == -0.3


@pytest.mark.parametrize("rho", [None, 1e-8, 1e8])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_solution_is_independent_of_rho_and_scaling(rho, scale):
    result = pk.minimize(pk.L1().compose(A * scale, b) + pk.L1(scale), method=pk.ADMM(rho=rho))
    assert -1e-8 <= result.fun - solve_lad_lasso_reference() <= result.gap + 1e-8


@pytest.mark.parametrize("convert_matrix", [np.array, sp.csr_array, aslinearoperator])
def test_admm_with_general_operators(convert_matrix):
    rng, z = np.random.default_rng(0), cp.Variable(9)
    left, right, c = rng.standard_normal((7, 12)), rng.standard_normal((7, 9)), 5 * rng.standard_normal(7)
    optimum = solve_with_cvxpy(
        cp.sum_squares(A @ u - b) / 2 + 3 * cp.norm1(z), [constraint := left @ u + right @ z == c]
    )
    result = pk.admm(pk.LeastSquares(A, b), pk.L1(3), convert_matrix(left), convert_matrix(right), c)
    assert result.fun == pytest.approx(optimum, rel=3e-6) and result.primal_residual < 1e-5 * np.linalg.norm(c)
    assert_allclose(result.dual, constraint.dual_value, atol=1e-3)
    assert_array_equal(result.z == 0, np.abs(z.value) < 1e-6)


def test_admm_defaults_to_equal_variables():
    result = pk.admm(pk.LeastSquares(A, b), pk.L1(8))
    assert_allclose([result.x, result.z], [pk.minimize(LASSO).x] * 2, atol=1e-4)


@pytest.mark.parametrize("method", ["admm", "primal-dual"])
def test_basis_pursuit_on_wide_data_recovers_the_signal(method):
    rng, signal = np.random.default_rng(0), np.r_[np.ones(8), np.zeros(292)]
    wide = rng.standard_normal((80, 300))
    result = pk.minimize(pk.L1() + pk.Affine(wide, wide @ signal), method=method)
    assert_allclose(result.x, signal, atol=1e-5)
    assert np.count_nonzero(result.x) == 8


@pytest.mark.parametrize("method", ["admm", "primal-dual"])
def test_image_denoising_has_a_gap(method):
    image, U = np.random.default_rng(0).random((8, 8)), cp.Variable((8, 8))
    result = pk.minimize(0.5 * pk.SquaredL2().shift(image) + 0.1 * pk.TotalVariation(), method=method)
    differences = [cp.vstack([cp.diff(V, axis=0), np.zeros((1, 8))]) for V in (U, U.T)]
    variation = cp.sum(
        cp.norm(cp.vstack([cp.vec(differences[0], order="C"), cp.vec(differences[1], order="F")]), axis=0)
    )
    assert -1e-8 <= result.fun - solve_with_cvxpy(cp.sum_squares(U - image) / 2 + 0.1 * variation) <= result.gap + 1e-8


@pytest.mark.parametrize("method", ["admm", "primal-dual"])
def test_infeasible_and_unbounded_never_succeed(method):
    infeasible = pk.L2Ball(1) + pk.Box(1, None).compose(np.abs(A[:3]), 50) + pk.L1()
    with pytest.warns(pk.ConvergenceWarning, match="infeasible"):
        assert pk.minimize(infeasible, method=method).status == "infeasible"
    with pytest.warns(pk.ConvergenceWarning, match="unbounded"):
        assert pk.minimize(pk.Linear(b[:12]) + pk.L1().compose(A[:3]), method=method).status == "unbounded"
    bounded = pk.Linear(b[:12]) + pk.L1().compose(A[:3]) + pk.Box(-1e9, 1e9)
    assert pk.minimize(bounded, method=method).success


def test_feasibility_problem_returns_a_feasible_point():
    sets = pk.L2Ball(3) + pk.Box(1, None).compose(A[:3]) + pk.L1Ball(6)
    x = pk.minimize(sets).x
    assert (A[:3] @ x > 1 - 1e-5).all() and np.linalg.norm(x) < 3 + 1e-5


def test_compare_tabulates_and_plots():
    comparison = pk.compare(LASSO, ["subgradient", "ista", pk.FISTA(monotone=True), "admm"], max_iter=500)
    lines = comparison.table().splitlines()
    assert len(lines) == 5 and "max_iter" in lines[1] and "converged" in lines[4]
    assert comparison.best == pytest.approx(pk.minimize(LASSO).fun, rel=1e-12)
    left, right = comparison.plot()
    assert (len(left.lines), len(right.lines)) == (8, 4)
    with pytest.raises(ValueError, match="coordinate"):
        pk.compare(pk.L1().compose(A, b), ["admm", "coordinate"])
    plt.close("all")


def test_plots_of_one_run():
    f = pk.LeastSquares(np.diag([1, 2]), [3, -2]) + pk.L1()
    result = pk.minimize(f, method=pk.ProximalGradient(step=0.25), history=True)
    gradient, prox = result.plot_iterates(f).lines[:2]
    assert_array_equal(gradient.get_xydata()[:2], [[0, 0], [0.75, -1]])
    assert_array_equal(prox.get_xydata()[:2], [[0.75, -1], [0.5, -0.75]])
    assert len(result.plot().lines) == 3
    with pytest.raises(ValueError, match="history"):
        pk.minimize(f).plot()
    plt.close("all")


@pytest.mark.parametrize("method", ["auto", "primal-dual", "bundle"])
@pytest.mark.parametrize(
    ("name", "target", "published", "digits"),
    [("engel", 1, [81.482, 0.56018], [3, 5]), ("stackloss", 0, [-39.690, 0.832, 0.574, -0.061], 3)],
)
def test_published_median_regressions(real_data, method, name, target, published, digits):
    table = np.loadtxt(real_data / f"{name}.csv", delimiter=",", skiprows=1)
    design = np.column_stack([np.ones(len(table)), np.delete(table, target, axis=1)])
    result = pk.minimize(pk.L1().compose(design, table[:, target]), method=method, tol=1e-9)
    assert (np.abs(result.x - published) <= 0.51 * 0.1 ** np.array(digits)).all()


@pytest.mark.parametrize(("mode", "method"), [("same", "coordinate"), ("full", "coordinate"), ("wrap", "products")])
def test_a_large_banded_operator_reaches_the_lasso_engine(mode, method):
    rng, size = np.random.default_rng(0), 2500
    offsets = {"same": [-1, 0, 2], "full": [0, -1, -3], "wrap": [-1, 0, 1 - size]}[mode]
    matrix = sp.diags_array([0.5, 1, -0.3], offsets=offsets, shape=(size + 3 * (mode == "full"), size))
    matrix = matrix @ sp.diags_array(rng.uniform(0.5, 2, size))
    target, x = rng.standard_normal(matrix.shape[0]), cp.Variable(size)
    result = pk.minimize(pk.LeastSquares(aslinearoperator(matrix), target) + pk.L1())
    assert result.method == method
    assert (
        -1e-5
        < result.fun - solve_with_cvxpy(cp.sum_squares(matrix @ x - target) / 2 + cp.norm1(x))
        <= result.gap + 1e-6
    )


@pytest.mark.parametrize("perturbation", [1, 1e-2, 1e-5, 0])
def test_projection_onto_many_rows_that_are_close_to_dependent(perturbation):
    rng = np.random.default_rng(0)
    rows, (feasible_point, v) = rng.standard_normal((60, 90)), rng.standard_normal((2, 90))
    rows[1] = rows[0] + perturbation * rows[1]
    expected = v + np.linalg.lstsq(rows, rows @ (feasible_point - v))[0]
    assert_allclose(pk.Affine(rows, rows @ feasible_point).prox(v), expected, atol=1e-9)


@pytest.mark.parametrize("relaxation", [1.0, 1.5])
@pytest.mark.parametrize("has_matrix", [False, True])
def test_admm_with_a_fixed_rho_has_the_textbook_iterates(relaxation, has_matrix):
    rho, size = 20.0, A.shape[1]
    D = np.diff(np.eye(size), axis=0) if has_matrix else np.eye(size)
    options = {"rho": rho, "adaptive": False, "relaxation": relaxation, "history": True}
    result = pk.admm(pk.LeastSquares(A, b), pk.L1(5), D if has_matrix else 1.0, **options)
    z = dual = np.zeros(len(D))
    for iterate in result.history.x[1:6]:
        x = np.linalg.solve(A.T @ A + rho * D.T @ D, A.T @ b + rho * D.T @ (z - dual))
        shifted = relaxation * D @ x + (1 - relaxation) * z + dual
        dual = shifted.clip(-5 / rho, 5 / rho)
        z = shifted - dual
        assert iterate == pytest.approx(np.r_[x, z], abs=1e-9)
    x = cp.Variable(size)
    optimum = solve_with_cvxpy(cp.sum_squares(A @ x - b) / 2 + 5 * cp.norm1(D @ x))
    assert result.success and result.fun == pytest.approx(optimum, rel=1e-6)


@pytest.mark.parametrize("method", ["admm", "primal-dual"])
@pytest.mark.parametrize(("upper", "expected"), [([0.0, -1.0], "infeasible"), ([1.0, 0.0], "unbounded")])
def test_huge_initial_point_is_no_proof_of_feasibility(method, upper, expected):
    objective = pk.Linear([-1.0, -1.0]) + pk.Box(None, upper).compose(np.array([[1.0, -1.0], [-1.0, 1.0]]))
    with pytest.warns(ConvergenceWarning):
        assert pk.minimize(objective, x0=np.full(2, 1e30), method=method).status == expected
