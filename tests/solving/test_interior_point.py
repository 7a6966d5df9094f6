"""The interior-point method, against CVXPY and SciPy."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning

import proxkit as pk
from proxkit.engines.interior_point import compiled_loop
from proxkit.engines.interior_point.engine import InteriorPointRun
from tests.functions.cases import CASES
from tests.reference import solve_with_cvxpy

METHOD = "interior-point"


@pytest.fixture(params=["compiled", "safeguarded"])
def each_loop(request, monkeypatch):
    """Run a small problem with the compiled loop, and with the iteration that large problems get."""
    if request.param == "safeguarded":
        monkeypatch.setattr(compiled_loop, "plan_compiled_loop", lambda _: None)


def assert_certified(result, optimum, tol=1e-6, atol=1e-9):
    assert result.success and result.method == METHOD
    assert result.fun == pytest.approx(optimum, rel=tol, abs=atol)
    assert result.fun - optimum <= result.gap + 1e-9 * abs(optimum) + atol


def is_supported(objective, shape):
    problem = pk.CompositeProblem(*objective.validate_input("x0", np.zeros(shape)))
    return pk.InteriorPoint().get_unsupported_reason(problem) is None


SUPPORTED = [name for name, case in CASES.items() if is_supported(case.f, case.shape)]


def test_most_of_the_catalog_is_supported():
    assert len(SUPPORTED) > 0.7 * len(CASES)


@pytest.mark.parametrize("name", SUPPORTED)
def test_catalog_function_of_a_linear_map(name):
    f, formula, constraints, shape = CASES[name]
    rng, size = np.random.default_rng(1), np.prod(shape)
    A, b, c = rng.standard_normal((size, size + 2)), rng.standard_normal(size), rng.standard_normal(size + 2)
    x, u = cp.Variable(size + 2), cp.Variable(shape)
    link = A @ x - b == cp.vec(u, order="C")
    expected = solve_with_cvxpy(0.7 * formula(u) + cp.sum_squares(x - c) + cp.norm1(x), [link, *constraints(u)])

    term = (0.7 * f).compose(A, b, output_shape=shape)
    result = pk.minimize(term + pk.SquaredL2().shift(c) + pk.L1(), method=METHOD, tol=1e-8)

    assert_certified(result, expected, tol=1e-7, atol=1e-7)
    if (
        len(term.terms) == 1
        and not isinstance(f, pk.Sublevel)
        and f.convert_to_row_bounds(np.zeros(shape)).convert_to_composition(np.zeros(shape))[1] is None
    ):
        stationarity = 2 * (result.x - c) + np.ravel(result.multiplier(term)) @ A
        assert np.abs(stationarity).max() <= 1 + 1e-3


SUBLEVEL_SETS = {
    "cvar": (pk.CVaR(0.7), lambda z: cp.sum_largest(z, 3) / 3),
    "huber": (pk.Huber(0.5), lambda z: cp.sum(cp.huber(z, 0.5)) / 2),
    "groups": (pk.GroupL2(5), lambda z: cp.norm(z[:5]) + cp.norm(z[5:])),
    "epsilon": (pk.EpsilonInsensitive(0.1), lambda z: cp.sum(cp.pos(cp.abs(z) - 0.1))),
    "elastic net": (pk.L1() + pk.SquaredL2(), lambda z: cp.norm1(z) + cp.sum_squares(z)),
    "variation": (pk.TotalVariation(), cp.tv),
    "squared hinge": (0.1 * pk.SquaredHinge(), lambda z: 0.1 * cp.sum_squares(cp.pos(1 - z))),
    "quadratic": (pk.Quadratic(np.eye(10) + 1, np.ones(10)), lambda z: cp.quad_form(z, np.eye(10) + 1) / 2 + cp.sum(z)),
}


@pytest.mark.parametrize("name", SUBLEVEL_SETS)
def test_sublevel_set(name):
    f, formula = SUBLEVEL_SETS[name]
    rng, x = np.random.default_rng(2), cp.Variable(6)
    A, c = rng.standard_normal((10, 6)), 5 * rng.standard_normal(6)
    expected = solve_with_cvxpy(cp.sum_squares(x - c), [formula(A @ x) <= 1.1])
    assert_certified(pk.minimize(pk.SquaredL2().shift(c) + (f.compose(A) <= 1.1), method=METHOD), expected)


def generate_linear_program(rng):
    """Degenerate, with dependent equations and free variables. About half are infeasible or unbounded."""
    n = rng.integers(2, 12)
    E, G = (rng.integers(-3, 4, (rng.integers(1, count), n)) * 1.0 for count in (n, 2 * n))
    E, point = np.vstack([E, E[0] + E[-1]]), rng.integers(-2, 3, n)
    h = G @ point + rng.integers(-1 if rng.random() < 0.4 else 0, 3, len(G))
    lower, upper = np.where(rng.random((2, n)) < 0.6, point + np.array([[-1], [1]]), np.array([[-np.inf], [np.inf]]))
    return rng.integers(-3, 4, n) * 1.0, G, h, E, E @ point, lower, upper


def test_random_linear_program_in_random_units(seed, each_loop):
    rng = np.random.default_rng(seed)
    c, G, h, E, e, lower, upper = generate_linear_program(rng)
    bounds = list(zip(lower, upper, strict=True))
    reference, feasibility = (linprog(cost, G, h, E, e, bounds) for cost in (c, 0 * c))
    units, cost_unit = 10.0 ** (rng.uniform(-6, 6) + rng.uniform(-2, 2, len(c))), 10.0 ** rng.uniform(-8, 8)
    objective = pk.Linear(cost_unit * c / units) + pk.Box(None, h).compose(G / units) + pk.Affine(E / units, e)
    objective += pk.Box(lower * units, upper * units)

    if reference.status == 0:
        result = pk.minimize(objective, method=METHOD)
        assert_certified(result, cost_unit * reference.fun, atol=1e-9 * cost_unit)
        assert (lower * units <= result.x).all() and (result.x <= upper * units).all()
    else:
        with pytest.warns(ConvergenceWarning):
            result = pk.minimize(objective, method=METHOD)
        assert result.status == ("unbounded" if feasibility.status == 0 else "infeasible")


@pytest.mark.parametrize(
    ("objective", "status"),
    [
        (pk.L1() + pk.Box(None, [-1, -1.0]).compose(np.array([[1, 1.0], [-1, -1]])), "infeasible"),
        (pk.L2Ball(1).compose(np.eye(2), [3.0, 0]) + pk.L1Ball(1.9), "infeasible"),
        (pk.LogBarrier().compose(np.array([[1.0, 1], [-1, -1]]), [1.0, 0]) + pk.SquaredL2(), "infeasible"),
        (pk.Linear([-2.0, 1]) + pk.L2Norm().compose(np.array([[1.0, 0], [0, 3]])), "unbounded"),
        (pk.Linear([-2.0, 0]) + pk.Softplus().compose(np.eye(2)) + pk.L1([0, 1.0]), "unbounded"),
        (pk.Quadratic(np.ones((2, 2)), [1.0, -1]) + pk.Huber(0.5).compose(np.eye(2)), "unbounded"),
    ],
)
def test_failure_is_proved(objective, status):
    with pytest.warns(ConvergenceWarning, match=status):
        assert pk.minimize(objective, method=METHOD).status == status


@pytest.mark.parametrize("upper_bound", [30.0, 31.0, 1e-3])
def test_infeasibility_with_affine_halfspace_and_box(upper_bound):
    constraints = pk.Affine([[1.0, 0, 0], [-1, 1, 1]], [4.0, 0]) + pk.Halfspace([0, 7.0, 8], upper_bound)
    constraints += pk.Box([-np.inf, -np.inf, 0], [np.inf, 0, np.inf])
    with pytest.warns(ConvergenceWarning):
        assert pk.minimize(pk.Linear([-1.0, 0, 0]) + constraints).status == "infeasible"


@pytest.mark.parametrize("epsilon", [0.1, 0.01])
def test_entropic_transport_matches_sinkhorn(epsilon):
    rng, grid = np.random.default_rng(1), np.linspace(0, 1, 12)
    source, target = rng.dirichlet(np.ones(12), 2)
    cost, column_scale = (grid[:, None] - grid) ** 2, np.ones(12)
    for _ in range(5000):
        row_scale = source / (np.exp(-cost / epsilon) @ column_scale)
        column_scale = target / (row_scale @ np.exp(-cost / epsilon))
    plan = row_scale[:, None] * np.exp(-cost / epsilon) * column_scale
    marginals = pk.Affine(np.r_[np.kron(np.eye(12), np.ones(12)), np.kron(np.ones(12), np.eye(12))], [*source, *target])
    result = pk.minimize(pk.Linear(cost.ravel()) + epsilon * pk.NegativeEntropy() + marginals)
    assert_certified(result, (plan * (cost + epsilon * np.log(plan))).sum())


def build_sparse_recovery(target_shift=0.0, weight=1.0):
    rng = np.random.default_rng(3)
    A, truth = rng.standard_normal((30, 80)), np.r_[rng.uniform(0.5, 2, 4), np.zeros(76)]
    return weight * pk.L1() + pk.Affine(A, A @ (truth * (1 + target_shift))) + pk.Box(-1, 2), truth


def test_zeros_are_exact(each_loop):
    objective, truth = build_sparse_recovery()
    result = pk.minimize(objective, method=METHOD)
    np.testing.assert_array_equal(result.x == 0, truth == 0)
    assert result.fun == objective(result.x) == pytest.approx(truth.sum(), rel=1e-9)


def test_warm_start_saves_iterations_and_leaves_the_result_unchanged(each_loop):
    first = pk.minimize(build_sparse_recovery()[0], method=METHOD)
    changed, truth = build_sparse_recovery(0.01, 1.02)
    second, third = (pk.minimize(changed, method=METHOD, warm_start=first) for _ in range(2))
    assert_certified(second, 1.02 * 1.01 * truth.sum())
    assert second.nit < first.nit and second.x.tolist() == third.x.tolist()


@pytest.mark.parametrize("change", [1e-3, 0.1, 3.0])
@pytest.mark.parametrize("seed", range(4))
def test_warm_start_of_a_quadratic_program_matches_cvxpy(seed, change, each_loop):
    rng, x = np.random.default_rng(seed), cp.Variable(20)
    A, G, (b, noise) = rng.standard_normal((30, 20)), rng.standard_normal((8, 20)), 3 * rng.standard_normal((2, 30))
    limit = pk.Box(None, 0.2).compose(G)

    def build_objective(b, weight):
        return pk.Huber(2.0).compose(A, b) + pk.L1(weight) + pk.Box(-0.4, 0.6) + pk.Hyperplane(1, 1) + limit

    first, b = pk.minimize(build_objective(b, 3.0), method=METHOD), b + change * noise
    result = pk.minimize(build_objective(b, 3.0 + change), method=METHOD, warm_start=first)
    formula = cp.sum(cp.huber(A @ x - b, 2.0)) / 2 + (3.0 + change) * cp.norm1(x)
    constraints = [G @ x <= 0.2, x >= -0.4, x <= 0.6, cp.sum(x) == 1]
    assert_certified(result, solve_with_cvxpy(formula, constraints), atol=1e-7)
    np.testing.assert_allclose(result.multiplier(limit), constraints[0].dual_value, atol=1e-2)
    assert result.x.min() >= -0.4 and np.array_equal(result.x == 0, np.abs(x.value) < 1e-6)
    assert result.nit == 1 or change > 1e-3  # Active-set steps solve a small change.


def test_banded_dynamics_match_cvxpy():
    rng, horizon, state_count = np.random.default_rng(0), 40, 16
    transition = np.linalg.qr(rng.standard_normal((state_count, state_count)))[0]
    dynamics = sp.csr_array(sp.eye_array(horizon * state_count) - sp.kron(sp.eye_array(horizon, k=-1), transition))
    observed, x = rng.standard_normal(horizon * state_count), cp.Variable(horizon * state_count)
    result = pk.minimize(pk.SquaredL2().shift(observed) + pk.Box(-0.1, 0.1).compose(dynamics), method=METHOD)
    assert_certified(result, solve_with_cvxpy(cp.sum_squares(x - observed), [cp.abs(dynamics @ x) <= 0.1]))


@pytest.mark.parametrize("max_iter", range(1, 6))
def test_gap_is_valid_at_the_iteration_limit(max_iter):
    objective, truth = build_sparse_recovery()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = pk.minimize(objective, method=METHOD, max_iter=max_iter)
    assert result.fun - result.gap <= truth.sum() * (1 + 1e-12)


def test_limits_are_checked_before_the_factorization():
    objective, _ = build_sparse_recovery()
    with pytest.raises(ValueError, match="max_memory=1e\\+03"):
        pk.minimize(objective, method=pk.InteriorPoint(max_memory=1000))
    with pytest.warns(ConvergenceWarning, match="time limit"):
        assert pk.minimize(objective, method=METHOD, max_time=1e-6).nit == 0


def test_unsupported_term_is_named():
    with pytest.raises(ValueError, match="Nuclear is not piecewise"):
        pk.minimize(pk.Nuclear() + pk.L1(), np.eye(2), method=METHOD)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["simplex", "fused"])
def test_small_problem_is_solved_exactly_by_the_compiled_loop(seed, name, monkeypatch):
    monkeypatch.setattr(InteriorPointRun, "generate_reports", lambda *_: iter(()))
    rng, x = np.random.default_rng(seed), cp.Variable(12)
    A, b = rng.standard_normal((25, 12)) + rng.standard_normal((25, 1)), rng.standard_normal(25)
    objective, formula, constraints = {
        "simplex": (pk.LeastSquares(A, b) + pk.Simplex(), cp.sum_squares(A @ x - b) / 2, [x >= 0, cp.sum(x) == 1]),
        "fused": (pk.L1().compose(A, b) + 2 * pk.TotalVariation(), cp.norm1(A @ x - b) + 2 * cp.tv(x), []),
    }[name]
    result, recorded = pk.minimize(objective), pk.minimize(objective, history=True)
    assert_certified(result, solve_with_cvxpy(formula, constraints), atol=1e-7)
    assert result.gap <= 1e-10 * result.fun and result.x.tolist() == recorded.x.tolist()
    assert len(np.unique(recorded.history.x, axis=0)) == result.nit + 1 > 3


@pytest.mark.parametrize("seed", range(4))
def test_exact_mixture_has_exact_zeros(seed):
    rng, count = np.random.default_rng(seed), seed + 1
    A = rng.random((60, 12))
    loss = pk.LeastSquares(A, A[:, :count] @ rng.dirichlet(np.ones(count)))
    for constraint in (pk.Simplex(), pk.Box(0, 1) + pk.Slab(np.ones(12), 1, 1)):
        result = pk.minimize(loss + constraint)
        assert result.success and result.method == METHOD
        assert np.flatnonzero(result.x).tolist() == list(range(count))


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_time": 1e-9}])
def test_small_problem_with_a_limit_retains_feasible_iterates(limit):
    rng = np.random.default_rng(0)
    objective = pk.LeastSquares(rng.standard_normal((25, 12)), rng.standard_normal(25)) + pk.Simplex()
    with pytest.warns(ConvergenceWarning):
        result = pk.minimize(objective, **limit)
    assert result.method == "fista" and result.fun == objective(result.x)


def test_solution_is_returned_if_the_compiled_loop_exceeds_max_time(monkeypatch):
    clock, advance_iterate = [0.0], compiled_loop.CompiledLoop.advance_iterate

    def advance_after_compilation(*arguments):
        clock[0] += 5.0
        return advance_iterate(*arguments)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(compiled_loop.CompiledLoop, "advance_iterate", advance_after_compilation)
    objective, truth = build_sparse_recovery()
    assert_certified(pk.minimize(objective, max_time=1.0), truth.sum())
    assert clock[0] > 1.0


def test_safeguarded_iteration_continues_if_the_compiled_loop_fails(monkeypatch):
    monkeypatch.setattr(compiled_loop.CompiledLoop, "advance_iterate", lambda *_: None)
    objective, truth = build_sparse_recovery()
    assert_certified(pk.minimize(objective), truth.sum())


def test_slow_first_order_method_is_replaced():
    rng, x = np.random.default_rng(4), cp.Variable(30)
    basis = np.linalg.qr(rng.standard_normal((30, 30)))[0]
    A, b = np.logspace(0, -5, 30)[:, None] * basis, rng.standard_normal(30)
    objective = pk.LeastSquares(A, b) + pk.L1Ball(1e4)
    assert pk.explain(objective).method != METHOD
    assert_certified(pk.minimize(objective), solve_with_cvxpy(cp.sum_squares(A @ x - b) / 2, [cp.norm1(x) <= 1e4]))


def test_failed_fallback_does_not_replace_a_better_point():
    """The minimum of x + 1e-12 y with x y >= 1 is 2e-6, at y = 1e6."""
    objective = pk.Linear([1, 1e-12, 0]) + pk.RotatedCone() + pk.Affine([[0, 0, 1.0]], [2**0.5])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        alone, automatic = (pk.minimize(objective, method=method, max_iter=1000) for method in (METHOD, "auto"))
    assert automatic.fun == pytest.approx(2e-6, abs=1e-9 + abs(alone.fun - 2e-6))


# The optimal values that Maros and Meszaros (1999) published.
PUBLISHED_OPTIMA = {
    "HS21": -99.96,
    "QCAPRI": 6.6793293e7,
    "QSCSD1": 8.6666667,
    "QPCBLEND": -7.8425409e-3,
    "YAO": 197.70426,
}


@pytest.mark.parametrize("name", PUBLISHED_OPTIMA)
def test_maros_meszaros_problem(real_data, name):
    data = scipy.io.loadmat(real_data / "maros_meszaros" / f"{name}.mat", spmatrix=False)
    lower, upper = (
        np.where(abs(data[key] * 1.0) < 9e19, data[key], np.copysign(np.inf, data[key])).ravel() for key in "lu"
    )
    objective = pk.Quadratic(sp.csr_array(data["P"]), data["q"].ravel()) + float(data["r"][0, 0])
    result = pk.minimize(objective + pk.Box(lower, upper).compose(data["A"]))
    assert result.success and result.gap is not None
    assert result.fun == pytest.approx(PUBLISHED_OPTIMA[name], rel=1e-6)
