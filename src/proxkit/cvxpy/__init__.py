"""Importing this package registers ``problem.solve(method="proxkit")`` with CVXPY."""

try:
    import cvxpy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("proxkit.cvxpy needs CVXPY: pip install 'proxkit[cvxpy]'", name="cvxpy") from error

from proxkit.cvxpy.solve import solve_problem

cvxpy.Problem.register_solve("proxkit", solve_problem)
