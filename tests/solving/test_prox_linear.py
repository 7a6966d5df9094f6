"""Convex functions of nonlinear maps: published optima, recovery, constraints, units and bad input."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import proxkit as pk
from benchmarks.nonlinear_problems import MINIMAX_PROBLEMS, evaluate_wong, make_curve_fit, make_phase_retrieval


def solve(objective, x0, **options):
    result = pk.minimize(objective, x0, **options)
    assert (result.success, result.status, result.gap, result.method) == (True, "stationary", None, "prox-linear")
    return result


def evaluate_rosenbrock(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


@pytest.mark.parametrize("name", MINIMAX_PROBLEMS)
def test_minimax_problem_reaches_published_optimum_in_any_units(name):
    outer, c, x0, optimum = MINIMAX_PROBLEMS[name]
    result = solve(objective := outer.compose(c), x0)
    assert result.fun == objective(result.x) == pytest.approx(optimum, rel=3e-7) and result.nit < 50
    units = 10.0 ** np.resize([6, -5, 0], len(x0))
    rescaled = solve(1e-7 * outer.compose(lambda x: c(x / units)), units * x0)
    assert rescaled.fun == pytest.approx(1e-7 * optimum, rel=3e-7) and rescaled.nit < 50


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, aslinearoperator, None])
@pytest.mark.parametrize("make_fit", [lambda: make_curve_fit(100), lambda: make_phase_retrieval(15)])
def test_robust_fit_recovers_truth(make_fit, convert):
    fit = make_fit()
    result = solve(pk.L1().compose(fit.c, fit.b, convert and (lambda x: convert(fit.jacobian(x)))), fit.x0)
    np.testing.assert_allclose(result.x, fit.truth, atol=1e-7)
    assert result.nit < 20


@pytest.mark.parametrize("outer", [pk.L1(), pk.LinfNorm(), pk.SquaredL2(), pk.Huber(0.1), pk.Pinball(0.3), pk.L2Norm()])
def test_curved_valley_with_zero_minimum(outer):
    np.testing.assert_allclose(solve(outer.compose(evaluate_rosenbrock), [-1.2, 1.0]).x, 1, atol=1e-7)


@pytest.mark.parametrize(("outer", "loss"), [(pk.Huber(1.0), "huber"), (pk.L2Norm(), "linear")])
def test_bounded_fit_matches_scipy(outer, loss):
    fit, upper = make_curve_fit(60), np.array([9, 9, 9, 9, 0.9])
    x0, tolerances = np.minimum(fit.truth, upper), dict.fromkeys(["ftol", "xtol", "gtol"], 1e-14)
    expected = scipy.optimize.least_squares(lambda x: fit.c(x) - fit.b, x0, bounds=(-9, upper), loss=loss, **tolerances)
    result = solve(outer.compose(fit.c, fit.b) + pk.Box(-9, upper), fit.truth)
    np.testing.assert_allclose(result.x, expected.x, atol=1e-3)
    assert result.x[4] == 0.9 and result.fun <= outer(fit.c(expected.x) - fit.b) * (1 + 1e-7)


def test_nonlinear_constraints_reach_published_optima():
    wong = pk.Linear([1.0]).compose(lambda x: evaluate_wong(x)[0]) + pk.Box(None, 0).compose(
        lambda x: evaluate_wong(x)[1]
    )
    assert solve(wong, MINIMAX_PROBLEMS["Wong 1"].x0).fun == pytest.approx(680.6300573, rel=1e-7)
    # Problem 71 of Hock and Schittkowski.
    cost = pk.Linear([1.0]).compose(lambda x: x[0] * x[3] * x[:3].sum() + x[2])
    constraints = pk.Box([25, 40], [np.inf, 40]).compose(lambda x: np.array([x.prod(), x @ x]))
    result = solve(cost + constraints + pk.Box(1, 5), [1, 5, 5, 1])
    assert result.fun == pytest.approx(17.0140173, rel=1e-7) and result.x[0] == 1
    np.testing.assert_allclose(result.multiplier(constraints), [-0.55229366, 0.16146857], rtol=1e-4)


def test_affine_changes_of_variable_and_convex_constraints():
    term = pk.L1().compose(evaluate_rosenbrock)
    np.testing.assert_allclose(solve(2 * term.shift([1.0, 2.0]) + 3.0, [0.0, 0.0]).x, [2, 3], atol=1e-7)
    np.testing.assert_allclose(solve(term.compose(np.diag([2.0, 4.0])), [0.0, 0.0]).x, [0.5, 0.25], atol=1e-7)
    np.testing.assert_allclose(solve(term + pk.Box(None, 0.75).compose([[1.0, 1.0]]), [2, 2]).x, [0.5, 0.25], atol=1e-7)


def test_degenerate_objectives():
    assert np.linalg.norm(solve(pk.Box(1, 1).compose(lambda x: x @ x), [3.0, 4.0]).x) == pytest.approx(1)
    assert solve(pk.LinfNorm().compose(np.square), np.arange(1.0, 21)).fun < 1e-20
    smooth = pk.Linear([1.0]).compose(lambda x: np.sum(evaluate_rosenbrock(x) ** 2) + 1)
    np.testing.assert_allclose(solve(smooth, [-1.2, 1.0]).x, 1, atol=1e-4)


def test_l1_penalty_gives_exact_zeros():
    result = solve(pk.SquaredL2(0.5).compose(np.exp, [5.0, 1.05, 0.99]) + pk.L1(0.1), [1.0, 1.0, 1.0])
    np.testing.assert_allclose(np.exp(result.x[0]), 2.5 + 6.15**0.5, rtol=1e-6)
    assert not result.x[1:].any()


def test_trial_point_outside_the_domain_is_rejected():
    assert solve(pk.L1().compose(np.log, -8.0), [50.0]).x[0] == pytest.approx(np.exp(-8))


TIMES = np.linspace(0, 4, 30)


def evaluate_decay(x):
    return x[0] * np.exp(-x[1] * TIMES)


@pytest.mark.parametrize("outer", [pk.L1(), pk.SquaredL2(), pk.LinfNorm()])
@pytest.mark.parametrize(
    ("c", "x0", "unit"),
    [
        (evaluate_decay, [1e-14, 1e-14], 1.0),
        (lambda x: evaluate_decay(x / 1e12), [0.0, 0.0], 1e12),
        (lambda x: evaluate_decay(x).astype(np.float32), [1.0, 1.0], 1.0),
        (lambda x: evaluate_decay(x) + 1e6, [1.0, 1.0], 1.0),
    ],
    ids=["tiny-start", "zero-start-in-large-units", "float32-map", "offset"],
)
def test_badly_scaled_fit_recovers_truth(outer, c, x0, unit):
    expected = unit * np.array([2, 0.7])
    np.testing.assert_allclose(solve(outer.compose(c, c(expected)), x0).x, expected, rtol=1e-5)


@pytest.mark.parametrize(("outlier", "dtype"), [(1e10, np.float64), (5.0, np.float32)])
def test_huge_outlier_or_rounding_inside_the_map_does_not_stop_the_fit(outlier, dtype):
    b = evaluate_decay([2, 0.7]) + outlier * np.eye(30)[7]
    result = solve(pk.L1().compose(lambda x: evaluate_decay(x).astype(dtype).astype(float), b), [1.0, 1.0])
    np.testing.assert_allclose(result.x, [2, 0.7], rtol=1e-3)


@pytest.mark.parametrize("jacobian", [None, lambda x: -np.exp(-x)])
def test_start_on_a_plateau(jacobian):
    assert solve(pk.L1().compose(lambda x: np.exp(-x), 0.5, jacobian), 30.0).x == pytest.approx(np.log(2))


def test_published_least_squares_problems():
    times, demands = np.array([1, 2, 3, 5, 7, 10]), [109, 149, 149, 191, 213, 224]  # BoxBOD, from NIST.
    result = solve(pk.SquaredL2().compose(lambda x: x[0] * (1 - np.exp(-x[1] * times)), demands), [1.0, 1.0])
    assert result.fun == pytest.approx(1168.0088766, rel=1e-6)

    def evaluate_powell(x):
        return [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2]

    assert solve(pk.SquaredL2().compose(evaluate_powell), [3, -1, 0, 1]).fun < 1e-20


def test_infinite_slope_at_a_bound_does_not_stop_the_fit():
    np.testing.assert_allclose(solve(pk.L1().compose(np.sqrt, [1, -1]) + pk.NonNegative(), [4, 4]).x, [1, 0], atol=1e-6)


@pytest.mark.filterwarnings("ignore::proxkit.ConvergenceWarning")
@pytest.mark.parametrize(
    ("objective", "x0"),
    [
        (pk.L1().compose(lambda x: [1e12 * (x[0] - x[1]), np.exp(x[1]) - 2]), [3.0, 3.0]),
        (pk.L1().compose(evaluate_decay, evaluate_decay([2, 0.7])), [1.0, -10.0]),
        (pk.L1().compose(np.square, 4.0), [1e20]),
    ],
)
def test_short_step_is_not_a_success(objective, x0):
    result = pk.minimize(objective, x0, max_iter=100)
    assert not result.success or result.fun < 1e-9


def test_jacobian_that_is_right_only_at_x0_is_refused():
    term = pk.SquaredL2().compose(evaluate_decay, 1.0, lambda x: np.c_[np.exp(-x[1] * TIMES), 0 * TIMES])
    with pytest.raises(ValueError, match="does not match"):
        pk.minimize(term, [0.0, 1.0])


@pytest.mark.parametrize(
    "objective",
    [
        pk.Box(None, -1).compose(lambda x: x @ x) + pk.L1(),  # Infeasible.
        pk.Linear([1.0, 1.0]).compose(lambda x: -(x**2)),  # Unbounded.
    ],
)
def test_unsolvable_problem_is_not_a_success(objective):
    with pytest.warns(pk.ConvergenceWarning):
        assert not pk.minimize(objective, [1.0, 2.0], max_iter=100).success


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.minimize(pk.L1().compose(np.sin, jacobian=lambda x: np.diag(np.sin(x))), [1, 2]), "does not match"),
        (lambda: pk.minimize(pk.L1().compose(np.sin, jacobian=lambda x: np.eye(3)), [1, 2]), r"shape \(2, 2\)"),
        (lambda: pk.minimize(pk.L1().compose(lambda x: x * np.nan), [1.0]), "not finite at x0"),
        (lambda: pk.minimize(pk.L1().compose(np.abs), [1j]), "real NumPy variable"),
        (lambda: pk.minimize(pk.L1().compose(np.sin), [1.0], method="admm"), "convex objective.*prox-linear"),
        (lambda: pk.L0().compose(np.sin), "needs a convex function"),
        (lambda: pk.L1().compose(np.eye(2), jacobian=np.cos), "only to a callable"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
