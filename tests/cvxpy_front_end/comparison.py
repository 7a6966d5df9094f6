"""Comparison of a solve by proxkit with one by CVXPY's own reduction and Clarabel."""

import warnings

import cvxpy as cp
import numpy as np
import pytest

import proxkit.cvxpy  # noqa: F401


def solve_with_clarabel(problem):
    with warnings.catch_warnings(action="ignore"):
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)


def assert_matches_clarabel(problem, has_unique_duals=True, tol=1e-8):
    """Return proxkit's result."""
    solve_with_clarabel(problem)
    expected_status, expected_value = problem.status.removesuffix("_inaccurate"), problem.value
    expected_duals = [dual.value for constraint in problem.constraints for dual in constraint.dual_variables]
    assert problem.solve(method="proxkit", tol=tol, max_time=20) == pytest.approx(
        expected_value, rel=100 * tol, abs=100 * tol
    )
    assert problem.status == expected_status
    if expected_status == cp.OPTIMAL:
        assert all(constraint.violation() <= 1000 * tol for constraint in problem.constraints)
        duals = [dual for constraint in problem.constraints for dual in constraint.dual_variables]
        for dual, expected in zip(duals, expected_duals, strict=True):
            assert np.shape(dual.value) in (dual.shape, np.shape(expected))
            if has_unique_duals:
                np.testing.assert_allclose(dual.value, expected, rtol=2e-3, atol=2e-3)
    return problem.solver_stats.extra_stats
