"""CVXPY's own tests of a continuous solver."""

import pytest
from cvxpy.tests import solver_test_helpers as helpers

import proxkit.cvxpy  # noqa: F401

SUITES = [getattr(helpers, f"StandardTest{name}s") for name in ("LP", "QP", "SOCP", "SDP", "ECP", "MixedCP", "PCP")]
# These need the multiple-precision solver SDPA, or inspect the matrices that CVXPY passes to a solver.
EXCLUDED = ("test_lp_7", "test_lp_bound_attr", "test_qp_bound_attr")
TESTS = {
    name: getattr(suite, name)
    for suite in SUITES
    for name in vars(suite)
    if name.startswith("test_") and "_mi_" not in name and name not in EXCLUDED
}


@pytest.mark.parametrize("name", TESTS)
def test_standard_problem(name):
    TESTS[name](None, method="proxkit")


@pytest.mark.parametrize("build_helper", [helpers.lp_bound_attr, helpers.qp_bound_attr])
def test_bounds_attribute(build_helper):
    helper = build_helper()
    helper.solve(None, method="proxkit")
    helper.verify_objective(places=4)
    helper.verify_primal_values(places=4)
