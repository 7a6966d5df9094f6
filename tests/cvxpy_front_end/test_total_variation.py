"""Denoising and inpainting with ``cp.tv`` of matrices, which omits the last row and column."""

import cvxpy as cp
import numpy as np
import pytest

import proxkit.cvxpy  # noqa: F401
from proxkit.engines.total_variation import grid

TERMS = {  # name: (loss, constraints) of one channel
    "denoising": lambda U, Y, known: (cp.sum_squares(U - Y), []),
    "bounds": lambda U, Y, known: (cp.sum_squares(U - Y), [U >= 2.2, U <= 2.9]),
    "mask": lambda U, Y, known: (4 * cp.sum_squares(cp.multiply(known, U - Y)), [U >= 2.2]),
    "equality": lambda U, Y, known: (0, [cp.multiply(known, U) == known * Y]),
}


def build_problem(name, shape, channel_count=1, weight=0.2):
    rng = np.random.default_rng(0)
    channels, known = [cp.Variable(shape) for _ in range(channel_count)], rng.random(shape) < 0.6
    losses, constraints = zip(*(TERMS[name](U, 2 + rng.random(shape), known) for U in channels), strict=True)
    return cp.Problem(cp.Minimize(weight * cp.tv(*channels) + sum(losses)), [c for part in constraints for c in part])


def assert_valid_gap(problem, tol, **options):
    optimum = problem.solve(cp.CLARABEL)
    problem.solve(method="proxkit", tol=tol, **options)
    result = problem.solver_stats.extra_stats
    assert result.success
    assert problem.objective.value == pytest.approx(result.fun, rel=1e-12)
    assert -1e-7 * optimum <= result.fun - optimum <= result.gap + 1e-7 * optimum
    assert result.gap <= tol * result.fun
    assert all(np.max(constraint.violation()) == 0 for constraint in problem.constraints)
    return result


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize(("shape", "channel_count"), [((7, 11), 1), ((9, 2), 1), ((8, 6), 3)])
@pytest.mark.parametrize("tol", [1e-3, 1e-6])
def test_engine_certifies_the_truncated_variation(name, shape, channel_count, tol):
    assert assert_valid_gap(build_problem(name, shape, channel_count), tol).method == "variation"


@pytest.mark.parametrize("name", ["denoising", "equality"])
def test_only_the_last_chunk_omits_its_last_row(name, monkeypatch):
    monkeypatch.setattr(grid, "_MIN_CHUNK_SIZE", 1)
    monkeypatch.setattr(grid, "_SUFFICIENT_INNER_LENGTH", 4)
    monkeypatch.setattr(grid, "get_thread_count", lambda: 2)
    assert assert_valid_gap(build_problem(name, (100, 5)), 1e-6).method == "variation"


def test_large_weight_uses_the_engine_only_on_request():
    problem = build_problem("denoising", (6, 7), weight=50.0)
    assert assert_valid_gap(problem, 1e-6).method != "variation"
    assert assert_valid_gap(problem, 1e-6, solver="variation").method == "variation"


def test_fixed_pixels_have_dual_values():
    problem = build_problem("equality", (7, 11))
    problem.solve(method="proxkit", tol=1e-6)
    constraint = problem.constraints[0]
    dual_objective = -np.sum(constraint.dual_value * constraint.args[1].value)
    assert dual_objective == pytest.approx(problem.value, rel=1e-4)


def test_variation_of_a_submatrix_is_a_general_term():
    U, Y = cp.Variable((7, 8)), np.random.default_rng(0).random((7, 8))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(U - Y) + 0.2 * cp.tv(U[1:])))
    assert assert_valid_gap(problem, 1e-6).method != "variation"
