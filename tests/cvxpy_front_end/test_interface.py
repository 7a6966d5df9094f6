"""Selected engines, statuses, statistics, errors and repeated solves."""

import functools
import pickle
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest

import proxkit as pk
from benchmarks import convex_solvers, convex_sweep
from benchmarks.convex_models import BUILDERS, build_model, imaging
from proxkit.catalog import product_cones
from proxkit.cvxpy import conic
from proxkit.cvxpy.expressions import GenerationalCache
from proxkit.cvxpy.translation import translate_problem
from tests.cvxpy_front_end.comparison import assert_matches_clarabel, solve_with_clarabel

RNG = np.random.default_rng(0)
A, b = RNG.standard_normal((20, 8)), RNG.standard_normal(20)


def explain_problem(problem):
    translation = translate_problem(problem, GenerationalCache())
    return pk.explain(translation.objective, np.zeros(translation.shape))


@pytest.mark.parametrize(
    ("build_cost", "expected_method"),
    [
        (lambda x, _: cp.sum_squares(b - A @ x) + cp.norm1(x), "coordinate"),
        (lambda x, c: cp.norm(A @ x + c - b) ** 2 + cp.norm(x[:4]) + cp.norm(x[4:]), "coordinate"),
        (lambda x, c: cp.sum(cp.logistic(cp.multiply(-np.sign(b), A @ x + c))) + cp.norm1(x), "coordinate"),
        (lambda x, c: cp.norm1(x) - cp.sum(cp.multiply(b > 0, A @ x + c) - cp.logistic(A @ x + c)), "coordinate"),
        (lambda x, _: cp.sum(cp.exp(A @ x)) - b**2 @ (A @ x) + cp.norm1(x), "coordinate"),
        (lambda x, _: cp.sum(cp.pos(1 - cp.multiply(np.sign(b), A @ x))) + cp.sum_squares(x), "piecewise"),
        (lambda x, _: cp.sum_squares(x - b[:8]) + cp.tv(x), "variation"),
    ],
)
def test_model_reaches_its_engine(build_cost, expected_method):
    assert explain_problem(cp.Problem(cp.Minimize(build_cost(cp.Variable(8), cp.Variable())))).method == expected_method


@pytest.mark.parametrize("name", [name for name, builder in BUILDERS.items() if builder not in imaging.BUILDERS])
def test_standard_model_has_the_value_of_its_objective(name):
    model = build_model(name, size=0.05)
    translation = translate_problem(model.build_formulation().problem, GenerationalCache())
    x = np.random.default_rng(0).random(translation.shape)
    x = x @ x.T if name in ("graphical_lasso", "nearest_correlation") else x
    translated, expected = (f.specialize_for(x) for f in (translation.objective, model.build_objective()))
    assert translated.compute_value(x) == pytest.approx(expected.compute_value(x))


def test_pixel_norms_of_a_flat_image_reach_the_restoration_engine():
    gradient, u = pk.Gradient((4, 5)).convert_to_matrix(), cp.Variable(20)
    variation = cp.sum(cp.norm(cp.vstack([gradient[:20] @ u, gradient[20:] @ u]), 2, axis=0))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(u - b) + variation), [u >= -0.2])
    assert explain_problem(problem).method == "variation"


def test_dense_matrix_is_not_copied():
    x, matrix = cp.Variable(8), cp.Constant(A)
    objective = translate_problem(cp.Problem(cp.Minimize(cp.norm1(b - matrix @ x))), GenerationalCache()).objective
    assert np.shares_memory(objective.A.matrix, matrix.value)


def test_parameters_reuse_the_operator_and_warm_start():
    x, target, weight, upper = cp.Variable(8), cp.Parameter(20), cp.Parameter(nonneg=True), cp.Parameter()
    problem = cp.Problem(cp.Minimize(cp.norm1(A @ x - target) + weight * cp.norm(x)), [A[:3] @ x <= upper])
    cache, operators = GenerationalCache(), []
    for scale in (1.0, 1.01, 3.0):
        target.value, weight.value, upper.value = scale * b, scale, -0.1 * scale
        assert_matches_clarabel(problem)
        operators.append(translate_problem(problem, cache).objective.terms[0].A)
    assert operators[0] is operators[1] is operators[2]
    problem.solve(method="proxkit", warm_start=False)
    cold_count = problem.solver_stats.num_iters
    problem.solve(method="proxkit")
    assert problem.solver_stats.num_iters < cold_count


def test_matrix_parameter_is_read_at_each_solve():
    x, matrix = cp.Variable(8), cp.Parameter((20, 8))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(matrix @ x - b)))
    for matrix.value in (A, A**2):
        problem.solve(method="proxkit", tol=1e-12)
        np.testing.assert_allclose(x.value, np.linalg.lstsq(matrix.value, b)[0], atol=1e-5)


def test_statistics_and_verbose_output(capsys):
    x = cp.Variable(8)
    problem = cp.Problem(cp.Minimize(cp.norm1(A @ x - b) + 5), [x >= 0])
    value = problem.solve(method="proxkit", solver="interior-point", verbose=True)
    statistics, result = problem.solver_stats, problem.solver_stats.extra_stats
    assert (statistics.solver_name, statistics.num_iters, result.method) == ("PROXKIT", result.nit, "interior-point")
    assert value == pytest.approx(result.fun) and result.gap <= 1e-6 * value and statistics.solve_time > 0
    assert "status optimal" in capsys.readouterr().out


def test_deferred_dual_survives_pickling_and_yields_to_a_later_solve():
    x, target = cp.Variable(), cp.Parameter(value=-1.0)
    problem = cp.Problem(cp.Minimize((x - target) ** 2), [x >= 0])
    problem.solve(method="proxkit")
    assert pickle.loads(pickle.dumps(problem)).constraints[0].dual_value == pytest.approx(2)
    problem.solve(method="proxkit")
    target.value = -2.0
    solve_with_clarabel(problem)
    assert problem.constraints[0].dual_value == pytest.approx(4)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("is_conic", [False, True])
def test_unbounded_problem(sense, is_conic):
    x = cp.Variable(2)
    objective = (cp.Minimize if sense > 0 else cp.Maximize)(sense * x[0])
    problem = cp.Problem(objective, [(cp.exp(x[0]) if is_conic else x[0]) <= x[1]])
    assert problem.solve(method="proxkit") == -sense * np.inf
    assert problem.status == cp.UNBOUNDED and x.value is None


def test_iteration_limit_is_reported():
    x = cp.Variable(8)
    problem = cp.Problem(cp.Minimize(cp.norm(A @ x - b) + cp.norm1(x)))
    with pytest.warns(pk.ConvergenceWarning, match="max_iter"), pytest.warns(UserWarning, match="inaccurate"):
        problem.solve(method="proxkit", max_iter=1)
    assert problem.status == cp.USER_LIMIT and x.value is not None


@pytest.mark.parametrize("shift", [-0.5, 0.5], ids=["suboptimal", "infeasible"])
def test_wrong_answer_of_clarabel_is_rejected(shift, monkeypatch):
    def run_clarabel(program, options, run_original=conic.ConeProgram.run_clarabel):
        solution = run_original(program, options)
        return conic.SimpleNamespace(x=np.add(solution.x, shift), z=solution.z, status="Solved", iterations=1)

    monkeypatch.setattr(conic.ConeProgram, "run_clarabel", run_clarabel)
    x = cp.Variable()
    with pytest.raises(cp.SolverError):
        cp.Problem(cp.Maximize(x), [cp.ExpCone(x, 1, 2)]).solve(method="proxkit")


def test_slightly_indefinite_quadratic_form_is_accepted():
    x, matrix = cp.Variable(2), 1e-2 * np.ones((2, 2)) - 5e-11 * np.eye(2)
    assert_matches_clarabel(cp.Problem(cp.Minimize(cp.quad_form(x, matrix)), [x >= 1]), has_unique_duals=False)
    with pytest.raises(ValueError, match="semidefinite"):
        cp.Problem(cp.Minimize(cp.quad_form(x, cp.psd_wrap(np.diag([1, -1]))))).solve(method="proxkit")


@pytest.mark.parametrize("name", convex_sweep.SWEEPS)
def test_sweep_benchmark_rejects_a_wrong_value(name):
    build_formulation, values = convex_sweep.SWEEPS[name](np.random.default_rng(0), 0.02)
    run_sweep = functools.partial(convex_sweep.time_sweep, build_formulation, values[50:53])
    answers = run_sweep(functools.partial(convex_solvers.solve_with_peer, tol=1e-10, solver="CLARABEL"))[2]
    references = np.array([value for value, _ in answers])
    solve = functools.partial(convex_solvers.solve_with_front_end, tol=1e-6, max_time=None)
    assert run_sweep(solve, references)[0] < np.inf == run_sweep(solve, 1.0001 * references)[0]


def test_geometric_program():
    x = cp.Variable(2, pos=True)
    assert cp.Problem(cp.Maximize(cp.prod(x)), [cp.sum(x) <= 4]).solve(method="proxkit", gp=True) == pytest.approx(4)


@pytest.mark.parametrize(
    ("build_problem", "options", "error", "message"),
    [
        (lambda x: cp.Problem(cp.Minimize(x + cp.Variable(integer=True))), {}, cp.SolverError, "integer"),
        (lambda x: cp.Problem(cp.Minimize(x), [cp.abs(x) >= 1]), {}, cp.DCPError, r"abs\(x\)"),
        (lambda x: cp.Problem(cp.Minimize(x), [x >= cp.Parameter(name="p")]), {}, cp.error.ParameterError, "p has"),
        (lambda x: cp.Problem(cp.Minimize(x), [x >= np.nan]), {}, ValueError, "NaN"),
        (lambda x: cp.Problem(cp.Minimize(x**2)), {"eps": 1e-3}, ValueError, "got .*eps"),
        (lambda x: cp.Problem(cp.Minimize(x**2)), {"solver": cp.SCS}, ValueError, "got 'SCS'"),
    ],
)
def test_error_names_its_cause(build_problem, options, error, message):
    with pytest.raises(error, match=message):
        build_problem(cp.Variable(name="x")).solve(method="proxkit", **options)


@pytest.mark.parametrize(
    ("cone", "constrain"),
    [
        (product_cones.SecondOrderCones(np.array([3, 3])), lambda u: cp.SOC(u[:, 0], u[:, 1:], axis=1)),
        (product_cones.ExponentialCones(), lambda u: cp.ExpCone(u[:, 0], u[:, 1], u[:, 2])),
        (
            product_cones.PowerCones(np.array([[0.3, 0.7], [0.9, 0.1]])),
            lambda u: cp.PowCone3D(u[:, 0], u[:, 1], u[:, 2], [0.3, 0.9]),
        ),
    ],
)
def test_projection_onto_product_of_cones(cone, constrain):
    u, point = cp.Variable((2, 3)), cp.Parameter((2, 3))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(u - point)), [constrain(u)])
    for point.value in np.random.default_rng(0).standard_normal((15, 2, 3)):
        solve_with_clarabel(problem)
        np.testing.assert_allclose(cone.prox(point.value.ravel()), u.value.ravel(), atol=1e-4)


def test_proxkit_does_not_import_cvxpy():
    script = "import sys, proxkit; assert 'cvxpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
