"""Constants, subtraction, sublevel sets and output shapes, against CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import proxkit as pk
from tests.functions.cases import CASES, A, B, Case, b, c, w
from tests.reference import solve_with_cvxpy

LASSO = pk.LeastSquares(A, b) + 0.3 * pk.L1()
SUBLEVEL_CASES = CASES | {
    "factor-risk": Case(
        pk.LeastSquares(A, b) + pk.SquaredL2(w).shift(c) + pk.Quadratic(B.T @ B, c),
        lambda u: cp.sum_squares(A @ u - b) / 2 + w @ cp.square(u - c) + cp.sum_squares(B @ u) / 2 + c @ u,
    ),
    "weighted-squares": Case(pk.SquaredL2(w), lambda u: w @ cp.square(u)),
}
SUBLEVEL_NAMES = [
    "l1", "l1-weights", "squared", "weighted-squares", "linear", "least-squares", "quadratic", "factor-risk", "l2",
    "linf", "l2-cubed", "maximum", "nuclear", "hinge", "entropy", "log-barrier", "log-sum-exp", "cvar", "tv",
    "groups-size", "groups-overlap", "elastic-box", "affine-difference", "composed-twice", "lasso", "own-smooth",
]  # fmt: skip


def build_active_constraint(name):
    """A point outside the set, the set, and its CVXPY constraints. The level is the value at a prox of the point."""
    f, formula, constraints, shape = SUBLEVEL_CASES[name]
    v, u = 2 * np.random.default_rng(3).standard_normal(shape), cp.Variable(shape)
    level = f(f.prox(v, 0.4))
    return v, f, level, u, [formula(u) <= level, *constraints(u)]


@pytest.mark.parametrize("name", SUBLEVEL_NAMES)
def test_projection_onto_a_sublevel_set(name):
    v, f, level, u, constraints = build_active_constraint(name)
    optimum, projection = solve_with_cvxpy(cp.sum_squares(u - v), constraints), (f <= level).prox(v)
    assert np.sum((projection - v) ** 2) == pytest.approx(optimum, rel=1e-6)
    assert (f <= level)(projection) == 0 and (f <= level)(v) == np.inf


@pytest.mark.parametrize("name", ["l1-weights", "hinge", "entropy", "log-barrier", "log-sum-exp", "cvar", "tv"])
def test_support_function_of_a_sublevel_set(name):
    v, f, level, *_ = build_active_constraint(name)
    projection = (f <= level).prox(v)
    for scale in (1e-8, 1, 1e8):  # A normal vector attains its maximum over the set at the projection.
        normal = scale * (v - projection)
        assert (f <= level).conjugate()(normal) == pytest.approx(normal @ projection, rel=1e-8)


@pytest.mark.parametrize("name", ["l1-weights", "factor-risk", "entropy", "cvar", "composed-twice", "lasso"])
def test_minimize_under_a_sublevel_constraint(name):
    v, f, level, u, constraints = build_active_constraint(name)
    optimum = solve_with_cvxpy(cp.norm1(B @ (u - v)), constraints)
    result = pk.minimize(pk.L1().compose(B, B @ v) + (f <= level))
    assert result.success and result.fun == pytest.approx(optimum, rel=1e-5)
    assert f(result.x) <= level + 3e-6 * abs(level)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_sublevel_projection_has_no_units(scale):
    assert_allclose((pk.Huber(scale) <= 0.5 * scale**2).prox(scale * c), scale * (pk.Huber() <= 0.5).prox(c))


def test_sublevel_projection_of_a_point_with_a_huge_value():
    assert_allclose((pk.LogPoisson() <= 2).prox([300.0, 300.0]), 0, atol=1e-11)


def test_sublevel_set_at_and_below_the_minimum():
    assert_allclose((pk.Huber() <= 0).prox(c), 0, atol=1e-15)
    assert_allclose((pk.Hinge() <= 0).prox(c), np.maximum(c, 1))
    with pytest.warns(pk.ConvergenceWarning, match="infeasible"):
        assert pk.minimize(LASSO + (pk.NegativeEntropy() <= -3)).status == "infeasible"


@pytest.mark.parametrize(
    "objective",
    [
        LASSO,
        pk.Pinball(0.3).compose(B, 1.0) + pk.L1(),
        pk.SquaredL2(0.5).shift(B) + 0.2 * pk.TotalVariation(),
        pk.LeastSquares(A, b) + pk.Simplex(),
    ],
)
def test_constant_does_not_change_the_selected_method(objective):
    assert pk.explain(2 * (objective + 3.0) - 1).method == pk.explain(objective).method


@pytest.mark.parametrize("constant", [1e15, -1e9])
def test_constant_does_not_loosen_tol(constant):
    bounds, values = pk.Box(-0.1, 0.1), []
    expected, objective = pk.minimize(LASSO + bounds, method="fista"), constant + LASSO + 1 + bounds
    result = pk.minimize(objective, method="fista", history=True, callback=lambda state: values.append(state.fun))
    assert_array_equal(result.x, expected.x)
    assert result.success and result.gap == expected.gap
    assert result.fun == objective(result.x) == result.history.fun[-1] == values[-1]
    assert_allclose(result.multiplier(bounds), expected.multiplier(bounds))


def test_constant_that_cancels_the_objective_tightens_tol():
    result = pk.minimize(LASSO - 0.999 * pk.minimize(LASSO, method="fista").fun, method="fista")
    assert result.success and result.gap <= 1e-6 * result.fun


def test_constant_stays_outside_compositions_and_blocks():
    assert (pk.L1() + 2).compose(A, b)(c) == pytest.approx(np.abs(A @ c - b).sum() + 2)
    blocks = pk.SeparableSum([pk.L1() + 1e12, pk.L1()], [2, 4])
    assert pk.explain(pk.LeastSquares(A, b) + blocks).method == pk.explain(pk.LeastSquares(A, b) + (blocks + 1)).method
    assert pk.minimize(pk.LeastSquares(A, b) + blocks).gap < 1e-5


def test_affine_functions_can_be_negated():
    f = pk.Linear(b).compose(A, 1.0).shift(w) + 2
    assert (-f)(c) == (-1 * f)(c) == (0 - f)(c) == pytest.approx(-(b @ (A @ (c - w) - 1) + 2))


def test_output_shape():
    f = pk.L21().compose(B, 0.5, output_shape=(-1, 3))
    assert f(c) == pytest.approx(np.linalg.norm((B @ c - 0.5).reshape(3, 3), axis=1).sum())
    f = (pk.Nuclear() + pk.SquaredL2()).compose(A, b, output_shape=(2, 2))
    assert f(c) == pytest.approx(np.linalg.norm((A @ c - b).reshape(2, 2), "nuc") + np.sum((A @ c - b) ** 2))


@pytest.mark.parametrize(("level", "expected"), [(0, 2.25), (0.5, 4), (0.625, 13 / 3), (0.9, 5), (1, 5)])
def test_cvar_weighs_a_fractional_entry(level, expected):
    assert pk.CVaR(level)([1.0, 5.0, 3.0, 0.0]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.L1() - pk.L2Norm(), "not convex"),
        (lambda: 1 - pk.L1(), "not convex"),
        (lambda: 0 <= pk.Linear(c) <= 1, "Slab"),
        (lambda: pk.L1() + np.nan, "constant"),
        (lambda: pk.L1() + c, "constant"),
        (lambda: pk.L1() <= c, "level"),
        (lambda: pk.L1().compose(A, b) <= -1, "empty"),
        (lambda: (pk.NegativeEntropy() <= -3).prox(c), "empty"),
        (lambda: pk.L21().compose(A, output_shape=(3, 2)), "output_shape"),
        (lambda: pk.Affine(A, B), "one entry per row"),
        (lambda: pk.CVaR(95), "level"),
        (lambda: pk.Smooth(np.sum, np.sign, lower_bound=np.nan), "lower_bound"),
    ],
)
def test_error_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
