"""`Result.multiplier` against CVXPY's dual values, and `minimize(..., warm_start=)`."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import proxkit as pk
from proxkit.planning.rules import METHODS
from tests.reference import solve_with_cvxpy

rng = np.random.default_rng(0)
A, G, E = rng.standard_normal((20, 6)), rng.standard_normal((5, 6)), rng.standard_normal((2, 6))
b, h, e = 4 * rng.standard_normal(20), rng.uniform(0, 0.3, 5), 0.1 * rng.standard_normal(2)
LOSS = pk.LeastSquares(A, b)


def build_constrained_case(u):
    terms = [pk.Box(None, h).compose(G), pk.Affine(E, e), pk.Halfspace(-1, -0.2), pk.Box(-0.2, None)]
    constraints = [G @ u <= h, E @ u == e, -cp.sum(u) <= -0.2, u >= -0.2]
    solve_with_cvxpy(2 * (cp.sum_squares(A @ u - b) / 2 + cp.norm1(u)), constraints)
    duals = [constraint.dual_value for constraint in constraints]
    return 2 * (LOSS + pk.L1() + sum(terms)), zip(terms, [*duals[:3], -duals[3]], strict=True)


def build_shared_prox_case(u):
    terms, z = [pk.Hyperplane(1, 1), pk.Box(None, 0.3), pk.L1(0.5)], cp.Variable(6)
    constraints = [cp.sum(u) == 1, u <= 0.3, u == z]
    solve_with_cvxpy(cp.sum_squares(A @ u - b) / 2 + cp.norm1(z), constraints)
    return LOSS + terms[0] + terms[1] + 2 * terms[2], zip(terms, [c.dual_value for c in constraints], strict=True)


def build_lasso_case(u):
    terms, z = [pk.Box(None, 0.2), pk.L1(5.0), LOSS], cp.Variable(6)
    constraints = [u <= 0.2, u == z]
    solve_with_cvxpy(cp.sum_squares(A @ u - b) / 2 + 5 * cp.norm1(z), constraints)
    return sum(terms), zip(terms, [*(c.dual_value for c in constraints), A @ u.value - b], strict=True)


def build_median_case(u):
    terms, z = [pk.L1().compose(A, b), pk.Box(None, 0.2)], cp.Variable(20)
    constraints = [A @ u - b == z, u <= 0.2]
    solve_with_cvxpy(cp.norm1(z), constraints)
    return sum(terms), zip(terms, [c.dual_value for c in constraints], strict=True)


@pytest.mark.parametrize("build", [build_constrained_case, build_shared_prox_case, build_lasso_case, build_median_case])
def test_multipliers_equal_the_dual_values_of_cvxpy_under_every_method(build):
    objective, pairs = build(cp.Variable(6))
    pairs, problem = list(pairs), pk.CompositeProblem(objective, np.zeros(6))
    methods = [name for name, solver in METHODS.items() if solver.get_unsupported_reason(problem) is None]
    for method in sorted(set(methods) - {"subgradient", "stochastic"}):  # Those two do not reach tol.
        result = pk.minimize(objective, method=method, tol=1e-8 if method != "smoothing" else 1e-6)
        for term, expected in pairs:
            assert np.shape(result.multiplier(term)) == np.shape(expected)
            np.testing.assert_allclose(result.multiplier(term), expected, atol=2e-3, rtol=1e-4, err_msg=method)


@pytest.mark.parametrize(
    "penalty", [pk.TotalVariation(), pk.TotalVariation(isotropic=False), pk.L1() + pk.L2Norm(), pk.GroupL2(2)]
)
def test_multiplier_of_a_specialized_term_or_a_sum_has_the_shape_of_x(penalty):
    image = A[:4, :3]
    result = pk.minimize(pk.SquaredL2(0.5).shift(image) + 0.3 * penalty, method="primal-dual", tol=1e-10)
    np.testing.assert_allclose(result.multiplier(penalty), image - result.x, atol=1e-4)


@pytest.mark.parametrize(
    "outer",
    [
        pk.TotalVariation(),
        pk.GroupL2([[0, 1, 2], [2, 3]]),
        pk.Huber(0.5) + pk.Box(-0.1, 0.1),
        pk.L1().compose(np.eye(5)[::2]) + pk.LinfNorm(),
    ],
)
def test_multiplier_of_a_composed_sum_has_one_entry_per_row(outer):
    term = outer.compose(sp.csr_array(G), h)
    result = pk.minimize(LOSS + term / 2, tol=1e-10)
    np.testing.assert_allclose(G.T @ result.multiplier(term), -LOSS.grad(result.x), atol=1e-3)


def test_multiplier_rejects_a_foreign_term_and_a_result_without_a_solution():
    result = pk.minimize(LOSS + pk.L1())
    with pytest.raises(ValueError, match="not part of the objective"):
        result.multiplier(pk.L1())
    with pytest.raises(ValueError, match="must be a proxkit function"):
        result.multiplier(0)
    with pytest.warns(pk.ConvergenceWarning), pytest.raises(ValueError, match="'infeasible' has no multipliers"):
        pk.minimize(LOSS + pk.Box(0, 1) + pk.Box(2, 3)).multiplier(LOSS)


def test_warm_start_begins_at_the_earlier_solution_and_leaves_it_unchanged():
    first = pk.minimize(LOSS + pk.L1().compose(G), method="admm")
    x, state = first.x.copy(), first._solve_record.warm_start_cache.solver_state
    changed = pk.LeastSquares(A, 1.01 * b) + pk.L1().compose(G)
    second = pk.minimize(changed, warm_start=first, method="admm", history=True)
    assert second.fun == pytest.approx(pk.minimize(changed).fun, rel=2e-6)
    assert np.array_equal(second.history.x[0], x) and np.array_equal(first.x, x)
    assert first._solve_record.warm_start_cache.solver_state is state
    third = pk.minimize(changed, np.ones(6), warm_start=first, method="admm", history=True)
    assert np.array_equal(third.history.x[0], np.ones(6))


def test_warm_start_rejects_another_shape():
    result = pk.minimize(LOSS + pk.L1())
    with pytest.raises(ValueError, match=r"warm_start.x must have 5 entries"):
        pk.minimize(pk.LeastSquares(G.T), warm_start=result)
    with pytest.raises(ValueError, match=r"x0 has the shape \(2, 3\)"):
        pk.minimize(LOSS, np.zeros((2, 3)), warm_start=result)
    with pytest.raises(ValueError, match="warm_start must be a Result"):
        pk.minimize(LOSS, warm_start=result.x)


def test_pickled_result_still_gives_a_warm_start():
    objective = pk.Smooth(lambda x: x @ x, lambda x: 2 * x) + LOSS
    result = pickle.loads(pickle.dumps(pk.minimize(objective)))
    assert pk.minimize(objective, warm_start=result).fun == pytest.approx(result.fun)
    with pytest.raises(ValueError, match="pickled"):
        result.multiplier(LOSS)


@pytest.mark.parametrize(
    ("f", "formula", "level"),
    [
        (pk.L1(2.0), lambda u: 2 * cp.norm1(u), 1.0),
        (pk.LeastSquares(G, h), lambda u: cp.sum_squares(G @ u - h) / 2, 0.1),
        (pk.Huber(0.2).compose(G) + pk.L1(), lambda u: cp.sum(cp.huber(G @ u, 0.2)) / 2 + cp.norm1(u), 0.5),
        (pk.SumLargest(2).compose(G, h), lambda u: cp.sum_largest(G @ u - h, 2), 0.0),
        (pk.Linear(E[0]) + 3.0, lambda u: E[0] @ u + 3, -1.0),
        (pk.TotalVariation(), cp.tv, 100.0),
    ],
)
def test_sublevel_set_has_a_scalar_multiplier(f, formula, level):
    u, limit = cp.Variable(6), f <= level
    solve_with_cvxpy(cp.sum_squares(A @ u - b) / 2, [constraint := formula(u) <= level])
    multiplier = pk.minimize(LOSS + limit, tol=1e-9).multiplier(limit)
    assert isinstance(multiplier, float)
    assert multiplier == pytest.approx(constraint.dual_value, rel=1e-3, abs=1e-6)
