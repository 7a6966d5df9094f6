"""Atoms, constraints, variable attributes and random expression trees, against CVXPY's own reduction."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from proxkit.cvxpy.expressions import ExpressionTranslator, GenerationalCache
from tests.cvxpy_front_end.comparison import assert_matches_clarabel

RNG = np.random.default_rng(0)
A, B, C = RNG.standard_normal((6, 4)), RNG.standard_normal((3, 4)), RNG.standard_normal((4, 4))
b, w, Q = RNG.standard_normal(6), RNG.uniform(0.5, 2, 6), C.T @ C


def draw_affine_expression(rng, variables, depth):
    """A random matrix-valued expression."""
    if depth == 0:
        variable = variables[rng.integers(len(variables))]
        return variable if variable.ndim == 2 else cp.reshape(variable, (variable.size, 1), order="C")
    e = draw_affine_expression(rng, variables, depth - 1)
    (m, n), draw, k = e.shape, rng.standard_normal, int(rng.integers(1, 4))

    def draw_like():
        other = draw_affine_expression(rng, variables, depth - 1)
        return draw((m, other.shape[0])) @ other @ draw((other.shape[1], n))

    operations = [
        lambda: draw((k, m)) @ e,
        lambda: e @ draw((n, k)),
        lambda: sp.random_array((k, m), density=0.7, rng=rng) @ e,
        lambda: e @ sp.random_array((n, k), density=0.7, rng=rng),
        lambda: (draw(m) @ e)[None, :],
        lambda: (draw((k, m)) @ e[:, 0] - e[0] @ draw(n))[:, None],
        lambda: draw((m, n)) - e.T.T,
        lambda: e.T / 3,
        lambda: cp.multiply(draw((1, n)), e),
        lambda: cp.multiply(e, rng.integers(2, size=(m, n))) + 1,
        lambda: e + draw_like(),
        lambda: e - e[:1] + e[:, -1:] + e[0, 0] + 2 * e,
        lambda: e[rng.integers(m, size=k)],
        lambda: e[::-1, ::2],
        lambda: cp.reshape(e, (n, m), order=rng.choice(["C", "F"])),
        lambda: cp.vstack([e, draw((1, n)), draw_like()]),
        lambda: cp.hstack([draw((m, 1)), e]),
        lambda: cp.concatenate([e, -e], axis=int(rng.integers(2))),
        lambda: cp.sum(e, axis=int(rng.integers(2)), keepdims=True),
        lambda: cp.sum(cp.transpose(draw((2, k, m)) @ e, (1, 2, 0)), axis=-1),
        lambda: cp.diag(e[:, 0], k - 1),
        lambda: cp.trace(cp.hstack([e] * m)[:, :m]) * np.ones((1, 2)),
        lambda: cp.kron(draw((2, 1)), e),
        lambda: cp.convolve(draw(2), e[0])[:, None],
    ]
    return operations[rng.integers(len(operations))]()


def test_affine_map_equals_the_value_of_a_random_tree(seed):
    rng, variables = np.random.default_rng(seed), [cp.Variable(3), cp.Variable((2, 3)), cp.Variable()]
    for variable in variables:
        variable.value = rng.standard_normal(variable.shape)
    x = np.concatenate([variable.value for variable in variables], axis=None)
    for depth in (1, 2, 3, 4):
        expression = draw_affine_expression(rng, variables, depth)
        z = ExpressionTranslator(variables, GenerationalCache()).translate(expression)
        matrix, weights = z.convert_to_matrix(len(x)), rng.standard_normal(z.size)
        assert z.shape == expression.shape
        np.testing.assert_allclose(matrix @ x + z.offset.ravel(), np.ravel(expression.value), atol=1e-9)
        np.testing.assert_allclose(z.apply_adjoint(weights, len(x)), weights @ matrix, atol=1e-9)


def draw_convex_expression(rng, variables, depth):
    """A random nonnegative convex scalar."""
    if depth:
        first, second = (draw_convex_expression(rng, variables, depth - 1) for _ in range(2))
        options = [first + 2 * second, cp.maximum(first, second), cp.norm(cp.hstack([first, second]))]
        return options[rng.integers(len(options))]
    e = draw_affine_expression(rng, variables, int(rng.integers(3)))
    e, axis = e + rng.standard_normal(e.shape), int(rng.integers(2))
    weights = rng.uniform(0.5, 2, e.shape)
    operations = [
        lambda: cp.sum_squares(e),
        lambda: cp.norm1(e),
        lambda: cp.norm_inf(e),
        lambda: cp.norm(e, "fro"),
        lambda: cp.sum(cp.norm(e, 2, axis=axis)),
        lambda: cp.max(cp.norm1(e, axis=axis)),
        lambda: cp.sum(cp.multiply(weights, cp.abs(e))),
        lambda: cp.sum(cp.multiply(weights, cp.square(e))),
        lambda: cp.sum(cp.multiply(weights, cp.pos(e))),
        lambda: cp.sum(cp.neg(e)),
        lambda: cp.sum(cp.huber(e, 0.5)),
        lambda: cp.sum_largest(cp.abs(e), 1),
    ]
    return operations[rng.integers(len(operations))]()


def test_random_problem(seed):
    rng = np.random.default_rng(seed)
    variables = [cp.Variable(3, nonneg=seed % 3 == 0), cp.Variable((2, 3)), cp.Variable(bounds=[-1, 1])][: 1 + seed % 3]
    for variable in variables:
        variable.value = rng.random(variable.shape)  # A strictly feasible point.
    cost = sum(cp.sum_squares(variable - rng.standard_normal(variable.shape)) for variable in variables)
    cost += draw_convex_expression(rng, variables, int(rng.integers(2)))
    rows, level = draw_affine_expression(rng, variables, 2), draw_convex_expression(rng, variables, seed % 2)
    total = cp.sum(draw_affine_expression(rng, variables, 1)) + np.pi * variables[0][0]
    constraints = [rows <= rows.value + 0.1, level <= 1.05 * level.value + 0.01, total == total.value]
    objective = cp.Minimize(cost) if seed % 4 else cp.Maximize(-cost)
    assert_matches_clarabel(cp.Problem(objective, constraints), has_unique_duals=False, tol=1e-7)


OBJECTIVE_TERMS = {
    "squared norm": lambda x: cp.norm(A @ x - b) ** 2,
    "squared hinge": lambda x: cp.sum_squares(cp.pos(b - A @ x)),
    "quad_over_lin": lambda x: cp.quad_over_lin(b - A @ x, 3) + cp.quad_over_lin(x[1:], x[0]),
    "quad_form": lambda x: cp.quad_form(x, Q) + cp.sum(x) + cp.quad_form(1 - x, np.diag(w[:4])),
    "quad_form in a loop": lambda x: sum(cp.quad_form(k * x - 1, Q) for k in range(1, 9)),
    "norms in a loop": lambda x: sum(cp.norm(x[: 2 + k % 3] - k) + cp.abs(A[k % 6] @ x - k) for k in range(8)),
    "groups": lambda x: cp.norm(x[:2] - 1) + 2 * cp.norm(x[2:3] + x[3:]) + cp.norm(x[2:]),
    "maximum": lambda x: w @ cp.maximum(A @ x, b + x[0]) - w @ cp.minimum(1, A @ x),
    "largest": lambda x: cp.max(A @ x) - cp.min(A @ x + b) + cp.sum_largest(A @ x, 2.5) + cp.max(cp.abs(x - 2)),
    "total variation": lambda x: 0.1 * cp.tv(x) + w[:3] @ cp.abs(cp.diff(x)),
    "cumsum": lambda x: cp.norm1(cp.cumsum(x) - 1),
    "logistic": lambda x: cp.sum(cp.logistic(b - A @ x)),
    "logistic likelihood": lambda x: -cp.sum(cp.multiply(b > 0, A @ x + 1) - cp.logistic(A @ x + 1)) / 3,
    "soft labels": lambda x: cp.sum(cp.logistic(A @ x)) - w / 2 @ (A @ x),
    "another predictor": lambda x: cp.sum(cp.logistic(A @ x)) - (b > 0) @ (A**2 @ x),
    "Poisson likelihood": lambda x: 2 * cp.sum(cp.exp(A @ x)) - w @ (A @ x),
    "complex": lambda x: cp.norm1((A + 1j * A**2) @ x - b) + cp.norm(x - 1j) + cp.sum_squares(1j * x + C[0] * x[0]),
    "complex matrix": lambda x: w[:3] @ cp.norm((B + 1j) @ cp.diag(x) - B, 2, axis=1),
    "exp": lambda x: w @ cp.exp(A @ x),
    "log_sum_exp": lambda x: cp.log_sum_exp(A @ x) + cp.sum(cp.log_sum_exp(cp.vstack([A @ x, b, -A @ x]), axis=0)),
    "log": lambda x: -w[:4] @ cp.log(x) - cp.sum(cp.log1p(A @ x)),
    "entropy": lambda x: -cp.sum(cp.entr(x)) + cp.sum(cp.kl_div(x, w[:4])) + 2 * cp.sum(cp.rel_entr(w[:4], x)),
    "powers": lambda x: cp.sum(cp.inv_pos(x)) - cp.geo_mean(x) + cp.pnorm(x, 3) - cp.sqrt(x[0]),
    "indicator": lambda x: cp.transforms.indicator([x >= 1]),
    "nuclear": lambda x: cp.normNuc(B @ cp.diag(x) - 1) + cp.sigma_max(cp.diag(x) + C),
    "eigenvalues": lambda x: cp.lambda_max(cp.diag(x) + Q) - cp.log_det(cp.diag(x) + Q),
    "exponential cones": lambda x: cp.max(cp.exp(A @ x)),
    "power cones": lambda x: cp.pnorm(x, 2.5, approx=False) - cp.geo_mean(x, approx=False),
    "matrix_frac": lambda x: cp.matrix_frac(b[:4], cp.diag(x) + Q),
}


@pytest.mark.parametrize("name", OBJECTIVE_TERMS)
def test_objective_term(name):
    x = cp.Variable(4)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x - C[0]) + OBJECTIVE_TERMS[name](x)), [x <= 1.5])
    assert (assert_matches_clarabel(problem).method == "clarabel") == name.endswith("cones")


CONSTRAINTS = {
    "bounds": lambda x: [x >= -0.5, -2 * x[1:] >= -0.4, x[0] <= np.array([0.3, 0.1]), x[2] == 0.05],
    "constant on the left": lambda x: [cp.Constant(0.1) == A[0] @ x, b[:3] / 9 <= B @ x],
    "two sides": lambda x: [A @ x <= 0.3, b / 9 - A @ x <= 0.4, x[0] <= x[1]],
    "loop": lambda x: [A[k % 6] @ x + k * x[k % 4] <= 0.1 * k + 0.1 for k in range(10)],
    "signs": lambda x: [cp.Zero(cp.sum(x) - 1), cp.NonNeg(B @ x + 0.1)],
    "abs": lambda x: [2 * cp.abs(A @ x) + 0.1 <= w, cp.norm_inf(x - 0.1) <= 0.5],
    "l1 ball": lambda x: [3 * cp.norm1(0.1 - x) <= 1],
    "l2 ball": lambda x: [cp.norm(b / 9 - A @ x) <= 1],
    "sum_squares": lambda x: [cp.sum_squares(A @ x) / 2 <= 0.3],
    "complex ball": lambda x: [cp.norm((B + 1j) @ x - 0.1j) <= 0.5],
    "complex equation": lambda x: [(B[0] + 1j * B[1]) @ x == 0.1 - 0.2j],
    "epigraphs": lambda x: [cp.norm(x[1:]) <= x[0] + 0.2, cp.quad_form(x, Q) <= 0.5, cp.sqrt(x[1] + 1) >= 1],
    "cones": lambda x: [cp.SOC(x[:2] + 0.2, cp.vstack([B @ x, -B @ x / 2]), axis=1), cp.SOC(x[3] + 0.5, x[:3])],
    "rotated cone": lambda x: [cp.RSOC(x[0], x[1], x[2:])],
    "matrix inequality": lambda x: [cp.diag(x) + C / 9 >> 0],
    "crossed bounds": lambda x: [x >= 1, x[0] <= 0],
    "crossed rows": lambda x: [A @ x >= 1, A @ x <= 0],
    "negative radius": lambda x: [cp.norm(x) <= -1],
    "constant": lambda x: [cp.Constant(1.0) <= 0],
    "infeasible cones": lambda x: [cp.exp(x) <= 1, x >= 1],
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_constraint_and_its_dual(name):
    x = cp.Variable(4)
    assert_matches_clarabel(cp.Problem(cp.Maximize(-cp.sum_squares(x - 2 * C[1])), CONSTRAINTS[name](x)))


@pytest.mark.parametrize(
    "attributes",
    [{name: True} for name in ("symmetric", "PSD", "NSD", "diag", "nonneg", "nonpos", "complex", "hermitian", "imag")]
    + [{"bounds": [-abs(C) / 2, 0.3]}, {"sparsity": ([0, 1, 3], [1, 1, 2])}],
    ids=lambda attributes: next(iter(attributes)),
)
@pytest.mark.filterwarnings("ignore:.* a sparse CVXPY expression")
def test_variable_attribute(attributes):
    X = cp.Variable((4, 4), **attributes)
    target = C + 1j * Q if X.is_complex() else C
    constraints = [cp.abs(X[0, 1]) <= 0.01, cp.real(X[1, 1]) >= -0.05] if X.is_complex() else [X[1, 1] >= -0.05]
    assert_matches_clarabel(cp.Problem(cp.Minimize(cp.sum_squares(X - target) + cp.norm1(B @ X)), constraints))
    np.testing.assert_allclose(sp.csr_array(X.project(X.value)).toarray(), sp.csr_array(X.value).toarray(), atol=1e-6)
