"""ADMM for two functions and a linear constraint between their variables."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.backends.device_matrix import is_device_sparse
from proxkit.catalog.derived import SeparableSum
from proxkit.catalog.quadratic import LeastSquares
from proxkit.catalog.sets import LinfBall
from proxkit.core import validation
from proxkit.core.arrays import find_device_array, norm
from proxkit.core.device_memory import translate_memory_errors
from proxkit.core.result import Result
from proxkit.core.types import Array
from proxkit.functions.base import Function, Shape
from proxkit.linops.algebra import Block
from proxkit.linops.operators import Operator, convert_to_operator
from proxkit.planning.minimize import minimize, minimize_subproblem
from proxkit.solvers.base import Solver
from proxkit.solvers.splitting.methods import ADMM
from proxkit.solvers.splitting.two_block import TwoBlockADMM


@dataclass(frozen=True, eq=False, kw_only=True)
class ADMMResult(Result):
    """The result of `admm`. ``x`` is the first block of variables.

    Attributes
    ----------
    x, fun, success, status, message, nit, gap, residual, violation, method, reason, history, duals
        As in `Result`.
    z : array
        The second block of variables.
    dual : array
        The Lagrange multiplier of the constraint ``A x + B z = c``.
    primal_residual : float
        The norm of ``A x + B z - c``.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, admm
    >>> admm(LeastSquares([[1, 0], [0, 2]], [3, -2]), L1()).dual.round(2)
    array([ 1., -1.])
    """

    z: Array
    dual: Array
    primal_residual: float


@translate_memory_errors
def admm(
    f: Function, g: Function, A: Any = 1.0, B: Any = -1.0, c: Any = 0.0, x0: Any = None, *, rho: float | None = None,
    adaptive: bool = True, relaxation: float = 2.0, **options: Any,
) -> ADMMResult:  # fmt: skip
    """Minimize ``f(x) + g(z)`` subject to ``A x + B z = c``, by the alternating direction method of multipliers.

    The Lagrangian is ``f(x) + g(z) + dual'(A x + B z - c)``. With a ``rho``, ``adaptive=False`` and a ``relaxation``
    below 2, the iterates are those of the textbook method (Boyd et al., 2011).

    Parameters
    ----------
    f, g : Function
        The functions of ``x`` and of ``z``.
    A : float, matrix or operator, default=1.0
        The coefficient of ``x`` in the constraint. A number is that multiple of the identity.
    B : float, matrix or operator, default=-1.0
        The coefficient of ``z``, likewise.
    c : float or array-like, default=0.0
        The right-hand side of the constraint.
    x0 : array-like or None, default=None
        The initial ``x``; by default zero. The initial ``z`` is zero.
    rho : float or None, default=None
        The initial penalty parameter; by default it is derived from the data.
    adaptive : bool, default=True
        Rebalance the penalty parameter at restarts.
    relaxation : float, default=2.0
        The over-relaxation parameter, from 1 (none) to 2.
    **options
        Passed to `minimize`, whose history and callback see ``x`` and ``z`` concatenated.

    Returns
    -------
    ADMMResult
        Its scale-free ``residual`` covers both the primal and the dual residual.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, admm
    >>> admm(LeastSquares([[1, 0], [0, 2]], [3, -2]), L1()).z.round(2)
    array([ 2.  , -0.75])
    """
    for name, term in (("f", f), ("g", g)):
        if not isinstance(term, Function):
            raise ValueError(f"{name} must be a proxkit function, got {term!r}")
    device_array = find_device_array([A, B, c, x0, f.domain.device_array, g.domain.device_array])
    if device_array is not None or is_device_sparse(A) or is_device_sparse(B):
        raise ValueError("admm needs NumPy arrays: on a device, write the objective as a sum for minimize")
    c, x0 = validation.validate_array("c", c), None if x0 is None else validation.validate_array("x0", x0)
    shapes = [f.domain.shape if x0 is None else x0.shape, g.domain.shape]
    operators = _build_operators({"A": A, "B": B}, shapes, c.shape)
    (A_rows, A_columns), (B_rows, B_columns) = (M.shape for M in operators)
    if c.size not in (1, A_rows) or A_rows != B_rows:
        raise ValueError(f"A, B and c must have the same number of rows, got {A_rows}, {B_rows} and {c.size}")
    block_indices, size = [], A_columns + B_columns
    for name, M, shape, offset in zip("AB", operators, shapes, (0, A_columns), strict=True):
        if shape and math.prod(shape) != M.shape[1]:
            raise ValueError(f"{name} has {M.shape[1]} columns, but its function or x0 has the shape {shape}")
        block_indices.append(offset + np.arange(M.shape[1]).reshape(shape or M.dims))
    stacked = _hstack_operators(operators)
    constraint = LinfBall(0.0).compose(stacked, c.ravel() if c.size > 1 else c.item())
    method: Solver = ADMM(rho=rho, adaptive=adaptive, relaxation=relaxation)
    if rho is not None and not adaptive and relaxation < 2:  # At 2, only the Halpern iteration converges.
        minimizers = tuple(
            functools.partial(_solve_subproblem, function, M, coefficient, rho, indices.shape, options.get("tol", 1e-6))
            for function, M, coefficient, indices in zip((f, g), operators, (A, B), block_indices, strict=True)
        )
        method = TwoBlockADMM(operators=tuple(operators), block_minimizers=minimizers, rho=rho, relaxation=relaxation)
    start = np.zeros(size) if x0 is None else np.append(x0, np.zeros(size - x0.size))
    result = minimize(constraint + SeparableSum([f, g], block_indices), start, method=method, **options)
    x, z = (result.x[indices] for indices in block_indices)
    dual = result.duals[0].reshape(operators[0].dimsd) if result.duals else np.zeros(operators[0].dimsd)
    primal_residual = norm(stacked.matvec(result.x) - c.ravel())
    return ADMMResult(**vars(result) | {"x": x}, z=z, dual=dual, primal_residual=primal_residual)


def _solve_subproblem(
    function: Function, M: Operator, scalar: Any, rho: float, shape: Shape, tol: float, target: Array, previous: Array
) -> Array:
    """Minimize ``function(v) + rho |M v - target|^2 / 2``. This is a prox if ``M`` was given as a ``scalar``."""
    inner_tol = max(tol**2, 1e-14)  # An error of e in the objective allows sqrt(e) in the point.
    if isinstance(scalar, numbers.Real) and scalar != 0:
        return function.prox((target / scalar).reshape(shape), 1 / (rho * float(scalar) ** 2), tol=inner_tol).ravel()
    objective = function + rho * LeastSquares(M, target)
    return minimize_subproblem(objective, previous.reshape(shape), inner_tol, 10_000).x.ravel()


def _build_operators(coefficients: dict[str, Any], shapes: list[Shape | None], c_shape: Shape) -> list[Operator]:
    """Convert each coefficient to an operator. A number takes its shape from the other one, or from the variables."""
    names = [name for name, M in coefficients.items() if hasattr(M, "matvec") or np.ndim(M) or sp.issparse(M)]
    operators = {name: convert_to_operator(name, coefficients[name]) for name in names}
    if not (shape := next(iter([*(M.dimsd for M in operators.values()), *filter(None, shapes)]), c_shape)):
        raise ValueError("x0 is needed, since no other argument gives the variable's shape")
    for name in coefficients.keys() - operators.keys():
        scalar = validation.validate_number(name, coefficients[name], min_value=-math.inf)
        operators[name] = convert_to_operator(name, scalar * sp.eye_array(math.prod(shape)))
        vars(operators[name]).update(dims=shape, dimsd=shape)
    return [operators[name] for name in coefficients]


def _hstack_operators(operators: list[Operator]) -> Operator:
    matrices = [M.matrix for M in operators]
    if any(M is None for M in matrices):
        return Block([operators])
    if all(map(sp.issparse, matrices)) or max(math.prod(M.shape) for M in operators) > 1 << 24:
        return convert_to_operator("A", sp.hstack(list(map(sp.csr_array, matrices)), format="csr"))
    return convert_to_operator("A", np.hstack([M.toarray() if sp.issparse(M) else M for M in matrices]))
