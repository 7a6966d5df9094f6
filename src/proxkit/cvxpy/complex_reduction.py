"""CVXPY's reduction of a complex problem to a real one."""

import functools
from typing import Any

import cvxpy as cp
from cvxpy.reductions.complex2real.complex2real import Complex2Real
from cvxpy.reductions.solution import Solution

from proxkit.cvxpy.duals import DeferredValues


class ComplexReduction(Complex2Real):
    """Keeps a complex sum of squares vectorized. CVXPY's own rule creates one expression per entry."""

    def canonicalize_expr(self, expr: Any, real_args: list[Any], imag_args: list[Any], *arguments: Any) -> Any:
        if type(expr) is cp.quad_over_lin and expr.axis is None and not expr.shape and imag_args[1] is None:
            parts = [cp.vec(part, order="C") for part in (real_args[0], imag_args[0]) if part is not None]
            return cp.quad_over_lin(cp.hstack(parts), real_args[1]), None
        return super().canonicalize_expr(expr, real_args, imag_args, *arguments)

    def invert_lazily(self, solution: Any, duals: DeferredValues, inverse_data: Any) -> tuple[Any, DeferredValues]:
        """Like ``invert``, for dual values that are not computed yet."""

        @functools.cache
        def invert_duals() -> Any:
            values = {key: compute_dual() for key, compute_dual in duals.items()}
            return self.invert(Solution(solution.status, 0.0, solution.primal_vars, values, {}), inverse_data).dual_vars

        keys = [
            key
            for key, constraint in inverse_data.id2cons.items()
            if duals and (constraint.is_real() or not isinstance(constraint, self.UNIMPLEMENTED_COMPLEX_DUALS))
        ]
        complex_duals = {key: functools.partial(lambda key: invert_duals()[key], key) for key in keys}
        return self.invert(solution, inverse_data), complex_duals
