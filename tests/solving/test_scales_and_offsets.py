"""Transformations that leave the optimum unchanged: offsets, units and distant bounds. And problems near failure."""

import functools
import operator
import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator
from sklearn.exceptions import ConvergenceWarning

import proxkit as pk
from proxkit.solvers.splitting import scaling
from tests.reference import solve_with_cvxpy

METHOD = "interior-point"
rng = np.random.default_rng(0)
A, c, b = rng.standard_normal((6, 4)), 3 * rng.standard_normal(4), rng.standard_normal(6)
IDENTITY = np.eye(4)
# Each term is a function, its matrix, and its CVXPY formula: an expression or a constraint.
L1_TERM = pk.L1(), A, cp.norm1
MODELS = {
    "quadratic": [(pk.Quadratic(A.T @ A, c), IDENTITY, lambda z: cp.sum_squares(A @ z) / 2 + c @ z), L1_TERM],
    "squares": [(pk.SquaredL2().shift(b), A, lambda z: cp.sum_squares(z - b)), (pk.LinfNorm(), A, cp.norm_inf)],
    "log-sum-exp": [(pk.LogSumExp(), A, cp.log_sum_exp), (pk.L2Norm().shift(c), IDENTITY, lambda z: cp.norm(z - c))],
    "maximum": [
        (
            pk.Max([pk.SquaredL2().shift(b), pk.SquaredL2().shift(b[::-1])]),
            A,
            lambda z: cp.maximum(cp.sum_squares(z - b), cp.sum_squares(z - b[::-1])),
        ),
        L1_TERM,
    ],
    "l1-ball": [(pk.LogSumExp(), A, cp.log_sum_exp), (pk.L1Ball(1).shift(c), IDENTITY, lambda z: cp.norm1(z - c) <= 1)],
    "sublevel": [
        (pk.Linear(c), IDENTITY, lambda z: c @ z),
        (pk.Distance(pk.Box(-1, 1)) <= 0.5, A, lambda z: cp.norm(cp.pos(cp.abs(z) - 1)) <= 0.5),
    ],
}


@functools.cache
def compute_optimum(name):
    x = cp.Variable(4)
    formulas = [formula(matrix @ x) for _, matrix, formula in MODELS[name]]
    constraints = [formula for formula in formulas if isinstance(formula, cp.Constraint)]
    return solve_with_cvxpy(sum(f for f in formulas if not isinstance(f, cp.Constraint)), constraints)


def build_objective(name, unit=1.0, offset=0.0):
    terms = (f.compose(matrix / unit, matrix @ np.full(4, offset)) for f, matrix, _ in MODELS[name])
    return functools.reduce(operator.add, terms)


def assert_certified(result, optimum, rounding_error=0.0):
    assert result.success
    assert result.fun == pytest.approx(optimum, rel=1e-6, abs=rounding_error)
    assert result.fun - optimum <= result.gap + 1e-8 * abs(optimum) + rounding_error


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("unit", "offset"), [(1e-8, 0), (1e8, 0), (1, 1e3), (1, 1e6)])
def test_optimum_is_invariant_to_units_and_offsets(name, unit, offset):
    result = pk.minimize(build_objective(name, unit, offset), method=METHOD)
    assert_certified(result, compute_optimum(name), 1e-14 * offset)


def test_shifted_quadratic_is_not_expanded():
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = pk.minimize(build_objective("quadratic", offset=1e9), method=METHOD)
    assert result.fun == pytest.approx(compute_optimum("quadratic"), abs=1e-5)


@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize("bound", [pk.Box(-1e10, 1e10), pk.Box(-1e20, 1e20), pk.L2Ball(1e10), pk.L1Ball(1e10)])
def test_distant_bound_does_not_set_the_scale(bound, scale):
    objective = pk.Quadratic(A.T @ A, scale * c) + scale * pk.L1().compose(A) + bound
    assert_certified(pk.minimize(objective, method=METHOD), scale**2 * compute_optimum("quadratic"))


@pytest.mark.parametrize("bound", [pk.L2Ball(1e20), pk.L1Ball(1e20)])
def test_minimum_is_not_rounded_to_zero_at_the_scale_of_a_distant_bound(bound):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = pk.minimize(build_objective("quadratic") + bound, method=METHOD)
    assert result.gap is None or result.fun - result.gap <= compute_optimum("quadratic") + 1e-8


def test_infeasibility_is_proved_beside_distant_bounds():
    objective = pk.L1() + pk.Box(-1e10, 1e10) + pk.Box([1, -1e10], [1e10, 0.5]).compose(np.ones((2, 4)))
    with pytest.warns(ConvergenceWarning):
        assert pk.minimize(objective, method=METHOD).status == "infeasible"


def test_nearly_parallel_rows_do_not_prove_unboundedness():
    objective = pk.Linear([0, -1.0]) + pk.Box(None, [1, 0.0]).compose(np.array([[-1, 1 + 1e-12], [1, -1]]))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        assert pk.minimize(objective).status != "unbounded"


def test_sublevel_set_of_a_maximum():
    objective = pk.Linear([1.0, 0]) + (pk.Max([pk.SquaredL2().shift([0, y]) for y in (-3.0, 3.0)]) <= 25)
    assert_certified(pk.minimize(objective, method=METHOD), -4)


def test_maximum_of_quadratics_at_a_small_tolerance():
    objective = pk.Max([pk.SquaredL2().shift(b[:3]), pk.SquaredL2().shift(b[3:])])
    assert_certified(pk.minimize(objective, method=METHOD, tol=1e-9), np.sum((b[:3] - b[3:]) ** 2) / 4)


@pytest.mark.parametrize("unit", [1e6, 1e9, 1e12])
def test_step_lost_in_a_shift_is_not_convergence(unit):
    objective = pk.L1([1, 1 / unit]).shift([1, unit]) + pk.Box(None, [0.5, unit / 2])
    objective += pk.L2Norm().compose(np.array([[1e-3, 0]]), [5e-4])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = pk.minimize(objective, method="primal-dual", max_iter=150)
    assert not result.success or result.fun == pytest.approx(1)


def test_auto_solves_a_graph_with_a_dense_factor_in_few_iterations():
    node_count, generator = 20_000, np.random.default_rng(0)
    columns, rows = generator.integers(node_count, size=4 * node_count), np.tile(np.arange(2 * node_count), 2)
    D = sp.csr_array((np.repeat([1.0, -1.0], 2 * node_count), (rows, columns)))
    objective = pk.LeastSquares(sp.eye_array(node_count), generator.standard_normal(node_count))
    result = pk.minimize(objective + 0.1 * pk.L1().compose(D), max_iter=200)
    assert result.success and result.method == "primal-dual"


def test_warm_start_at_which_a_term_overflows_is_abandoned():
    def build_shifted_objective(offset):
        return (pk.LogPoisson(2.0).compose(A) + pk.L1().compose(A, b)).shift(np.full(4, offset))

    first = pk.minimize(build_shifted_objective(0.0), method=METHOD, tol=1e-9)
    assert_certified(pk.minimize(build_shifted_objective(1e4), method=METHOD, warm_start=first), first.fun)


@pytest.mark.parametrize("outer", [pk.L1(), pk.Box(-1, 1)])
def test_overflowing_splitting_run_is_not_converged(outer, monkeypatch):
    """With an underestimated operator norm the steps are too long, and the iterates diverge."""
    estimate = scaling.estimate_max_eigenvalue
    monkeypatch.setattr(scaling, "estimate_max_eigenvalue", lambda *a, **options: estimate(*a, **options) / 30)
    objective = outer.compose(aslinearoperator(A), 0.1 * b) + pk.Linear(0.01 * c) + pk.L1(1e-3)
    with pytest.warns(ConvergenceWarning):
        result = pk.minimize(objective, method="primal-dual", max_iter=5000)
    assert result.status in ("diverged", "max_iter")
