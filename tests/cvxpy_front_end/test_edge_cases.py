"""Degenerate models, and state that is shared between solves."""

import pickle

import cvxpy as cp
import numpy as np
import pytest

from tests.cvxpy_front_end.comparison import assert_matches_clarabel, solve_with_clarabel

RNG = np.random.default_rng(0)
A, b, center = RNG.standard_normal((6, 4)), RNG.standard_normal(6), RNG.standard_normal(4)


def test_mutated_parameter_does_not_change_a_deferred_dual():
    x, matrix = cp.Variable(4), cp.Parameter((6, 4), value=A.copy())
    problem = cp.Problem(cp.Minimize(cp.sum_squares(matrix @ x - b)), [x >= 1])
    solve_with_clarabel(problem)
    expected = problem.constraints[0].dual_value
    problem.solve(method="proxkit")
    matrix.value[:] *= 2
    np.testing.assert_allclose(problem.constraints[0].dual_value, expected, atol=1e-4)


def test_value_with_zero_weights_on_logarithms():
    x = cp.Variable(4)
    problem = cp.Problem(cp.Maximize(np.array([1, 0, 2, 0]) @ cp.log(x)), [cp.sum(x) == 1])
    assert problem.solve(method="proxkit") == pytest.approx(np.log(4 / 27))


@pytest.mark.parametrize("target", [np.diag([2.0, -1.0]), -np.eye(2)])
def test_value_of_matrix_frac_with_a_singular_matrix(target):
    x, matrix = cp.Variable(2), cp.Variable((2, 2), symmetric=True)
    cost = cp.matrix_frac(x, matrix) + cp.sum_squares(matrix - target) + cp.sum_squares(x - [0.5, 0.5])
    assert_matches_clarabel(cp.Problem(cp.Minimize(cost)), tol=1e-7)


def test_log_det_of_an_asymmetric_variable():
    matrix, target = cp.Variable((3, 3)), np.random.default_rng(1).standard_normal((3, 3)) + 0.5
    assert_matches_clarabel(cp.Problem(cp.Minimize(cp.sum_squares(matrix - target) - 0.5 * cp.log_det(matrix))))


def build_support_constraint(x):
    y = cp.Variable(4)
    return cp.suppfunc(y, [cp.norm(y) <= 1])(x) <= 0.1


@pytest.mark.parametrize(
    "build_constraint",
    [
        lambda _: cp.Constant(0.1) + 0.2 == 0.3,
        lambda _: cp.Constant(1) <= 0.3,
        lambda x: cp.hstack([x, 0.1 + 0.2]) <= 0.3,
        lambda x: np.vstack([A[0], np.zeros(4)]) @ x == np.array([1, 1e-17]),
        lambda x: np.vstack([A[0], np.zeros(4)]) @ x == np.array([1, 1e-3]),
        lambda x: x[:0] >= 1,
        lambda x: cp.exp(x) <= 100,
        build_support_constraint,
    ],
)
def test_degenerate_constraint(build_constraint):
    x = cp.Variable(4)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x - center)), [build_constraint(x)])
    solve_with_clarabel(problem)
    expected_status, expected_value = problem.status, problem.value
    assert problem.solve(method="proxkit", max_time=5) == pytest.approx(expected_value, abs=1e-6)
    assert problem.status == expected_status


def test_conic_problem_whose_solution_is_the_origin():
    x = cp.Variable(3)
    assert cp.Problem(cp.Minimize(x[0] ** 2), [cp.ExpCone(x[0], 1, 2)]).solve(method="proxkit") == 0
    assert cp.Problem(cp.Minimize(x[0] + x[1]), [cp.PowCone3D(*x, 0.3)]).solve(method="proxkit") == 0


def test_real_and_imaginary_parts_of_a_real_variable():
    x = cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.real(x) + cp.imag(x)), [cp.conj(x) >= 2])
    assert problem.solve(method="proxkit", qcp=False) == pytest.approx(2)


def test_dual_of_a_symmetric_equation_is_symmetric():
    matrix = cp.Variable((4, 4), symmetric=True)
    assert_matches_clarabel(cp.Problem(cp.Minimize(cp.sum_squares(matrix - A[:4])), [matrix == A.T @ A]))


def test_initial_value_outside_the_domain_is_ignored():
    x = cp.Variable(value=-1.0)
    assert cp.Problem(cp.Minimize(x), [cp.maximum(-cp.log(x), -1) <= 0]).solve(method="proxkit") == pytest.approx(1)


def test_conic_problem_can_be_pickled_after_a_solve():
    x = cp.Variable()
    problem = cp.Problem(cp.Maximize(x), [cp.exp(x) <= 2])
    problem.solve(method="proxkit")
    assert pickle.loads(pickle.dumps(problem)).solve(method="proxkit") == pytest.approx(np.log(2))
