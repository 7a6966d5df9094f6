"""ADMM, PD3O, Davis-Yin and Douglas-Rachford splitting. Each treats a missing term as zero.

All solve ``f(x) + g(x) + sum_i h_i(A_i x - b_i)`` by `RestartedIteration`, and differ in the primal update and in how
they assign the terms:

================  ==============  ========================================================
Solver            Primal update   Terms
================  ==============  ========================================================
PrimalDual        `PD3OUpdate`    ``f`` smooth, ``g`` proximable, any blocks
DavisYin          `PD3OUpdate`    the same, with one block and ``A = I``
DouglasRachford   `PD3OUpdate`    ``f = 0``; the smooth terms are a block with ``A = I``
ADMM              `ADMMUpdate`    ``f`` quadratic, ``g = 0``; every other term is a block
================  ==============  ========================================================

References
----------
Boyd, Parikh, Chu, Peleato and Eckstein (2011), Distributed optimization and statistical learning via the alternating
direction method of multipliers.
Chen, Sun, Yuan, Zhang and Zhao (2024), HPR-LP: An implementation of an HPR method for solving linear programming.
Yan (2018), A new primal-dual algorithm for minimizing the sum of three functions with a linear operator.
Davis and Yin (2017), A three-operator splitting scheme and its optimization applications.
Lions and Mercier (1979), Splitting algorithms for the sum of two nonlinear operators.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from proxkit.canonical.composite import BlockSplit, CompositeProblem
from proxkit.catalog.iterative_prox import IterativeProxFunction
from proxkit.core import validation
from proxkit.core.result import State
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.decomposition import ComposedTerm, merge_terms, sum_functions
from proxkit.functions.elastic_net import ZERO_FUNCTION
from proxkit.linalg.kkt.selection import KKTPlan
from proxkit.linops.operators import Operator
from proxkit.solvers.base import Solver, validate_positive_options
from proxkit.solvers.splitting import log_det
from proxkit.solvers.splitting.fixed_point import SplittingOperator
from proxkit.solvers.splitting.flat_space import FlatSpace
from proxkit.solvers.splitting.iteration import RestartedIteration, SplittingOptions
from proxkit.solvers.splitting.linear_system import PenalizedSystem, estimate_iteration_seconds, plan_factorization
from proxkit.solvers.splitting.monitor import ProgressMonitor
from proxkit.solvers.splitting.primal_updates import ADMMUpdate, PD3OUpdate
from proxkit.solvers.splitting.scaling import equilibrate_blocks, get_explicit_matrix
from proxkit.solvers.splitting.term_assignment import (
    ZERO_BLOCK,
    ADMMTerms,
    PD3OTerms,
    assign_admm_terms,
    assign_pd3o_terms,
    get_nonzero_terms,
    has_diagonal_gram,
)

_MIN_COMPILED_SIZE = 500  # Of x and all blocks together. A smaller problem does not repay the first compilation.
_MAX_CHEAP_FACTORIZATION, _MAX_CHEAP_SOLVE = 30, 1.5  # In iterations of `PrimalDual`.


class _SplittingSolver(Solver):
    max_iter: ClassVar[int] = 200_000
    rate_exponent: ClassVar[float | None] = 1.0
    rate: ClassVar[str] = "O(1/k), and linear if the terms are piecewise linear-quadratic"

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        return "neither a non-smooth term nor its outer function has a prox" if problem.block_split is None else None


def _build_space(problem: CompositeProblem, terms: list[ComposedTerm]) -> FlatSpace:
    x = problem.x0
    size = math.prod(x.shape) + sum(math.prod(x.shape) if A is None else A.shape[0] for _, A, _ in terms)
    is_double = isinstance(x, np.ndarray) and x.dtype in (np.float64, np.complex128)
    return FlatSpace(x, is_compiled=is_double and size >= _MIN_COMPILED_SIZE)


def _generate_pd3o_iterates(
    problem: CompositeProblem, split: BlockSplit, options: SplittingOptions, dual_count: int, *,
    step: float | None = None, precondition: bool = True,
) -> Iterator[State]:  # fmt: skip
    (f, g, terms), x = split, problem.x0
    assigned = assign_pd3o_terms(split, x) if dual_count else PD3OTerms(f, g)
    all_terms = [*(terms or [ZERO_BLOCK]), *assigned.extra_blocks]
    if assigned.metric is not None:
        estimate = log_det.estimate_solution(g, assigned.linear_coefficient)
        if problem.objective(estimate) < problem.objective(x):
            problem = replace(problem, x0=(x := estimate))
    curvatures = f.compute_hessian_diagonal(x) if assigned.metric is None else assigned.metric
    blocks = equilibrate_blocks(all_terms, x, curvatures, precondition)
    operator = SplittingOperator(PD3OUpdate(assigned, blocks, _build_space(problem, all_terms), step), blocks)
    monitor = ProgressMonitor(problem, operator, BlockSplit(f, g, terms or (ZERO_BLOCK,)), dual_count)
    return RestartedIteration(problem, operator, monitor, options).generate_iterates()


@dataclass(frozen=True, kw_only=True)
class PrimalDual(_SplittingSolver):
    """The primal-dual method PD3O (Yan, 2018) for ``f(x) + g(x) + sum_i h_i(A_i x - b_i)``.

    It needs the gradient of ``f``, the prox of ``g`` and of each ``h_i``, and products with each ``A_i`` and its
    adjoint, but no linear solve. Without ``f`` it is the Chambolle-Pock method (PDHG). The primal and dual step sizes
    are rebalanced at each restart.

    Parameters
    ----------
    precondition : bool, default=True
        Equilibrate the matrices, so that separable terms get one step size per entry.

    Examples
    --------
    >>> from proxkit import L1, Difference, PrimalDual, SquaredL2, minimize
    >>> objective = SquaredL2(0.5).shift([1.0, 1.0, 4.0, 4.0]) + L1().compose(Difference(4))
    >>> minimize(objective, method=PrimalDual()).x.round(2)
    array([1.5, 1.5, 3.5, 3.5])
    """

    name: ClassVar[str] = "primal-dual"
    precondition: bool = True

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        split, options = problem.block_split, SplittingOptions()
        assert split is not None
        return _generate_pd3o_iterates(problem, split, options, len(split.blocks), precondition=self.precondition)


class _ADMMPlan(NamedTuple):
    terms: ADMMTerms
    matrices: list[Array]
    factorization: KKTPlan


def _plan_admm(problem: CompositeProblem) -> _ADMMPlan | None:
    """Return None unless every block has a prox and the linear system can be factorized. The result is cached."""
    if problem not in _ADMM_PLANS:
        assert problem.block_split is not None
        x, plan = problem.x0, None
        if problem.backend.is_host and (terms := assign_admm_terms(problem.block_split, x)):
            operators: list[Operator | None] = [form.operator for form in terms.least_squares_forms]
            operators += [block.A for block in (*problem.block_split.blocks, *terms.extra_blocks)]
            matrices: list[Array] = [get_explicit_matrix(A, x) for A in operators]
            has_matrices = all(matrix is not None for matrix in matrices)
            if has_matrices and (factorization := plan_factorization(matrices, x, problem.max_time)):
                plan = _ADMMPlan(terms, matrices, factorization)
        _ADMM_PLANS[problem] = plan
    return _ADMM_PLANS[problem]


_ADMM_PLANS: weakref.WeakKeyDictionary[CompositeProblem, _ADMMPlan | None] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class ADMM(_SplittingSolver):
    """The alternating direction method of multipliers, for ``f(x) + sum_i h_i(z_i)`` with ``z_i = A_i x - b_i``.

    ``f`` is the sum of the quadratic terms, and every other term gets its own variable ``z_i``. The update of ``x``
    solves a factorized linear system. If no factorization is possible, as for a large matrix-free operator or a black
    box, that update is linearized as in `PrimalDual`.

    This is not textbook ADMM. A large problem starts with Anderson acceleration, and the relaxation is at most 1.9
    until the iterates oscillate. From then on each is averaged with the point of the last restart, which gives the
    restarted Halpern Peaceman-Rachford method (Chen et al., 2024) at ``relaxation=2``.

    A factorization may take 1 GiB of memory and a tenth of ``max_time``, both as estimated from its fill.

    Parameters
    ----------
    rho : float or None, default=None
        The initial penalty parameter; by default it is derived from the data. The solution does not depend on it.
    adaptive : bool, default=True
        Rebalance the penalty parameter of each term at restarts.
    relaxation : float, default=2.0
        The over-relaxation parameter, from 1 (none) to 2.

    Examples
    --------
    >>> from proxkit import ADMM, L1, LeastSquares, minimize
    >>> minimize(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1(), method=ADMM(rho=1.0)).x.round(2)
    array([ 2.  , -0.75])
    """

    name: ClassVar[str] = "admm"
    rho: float | None = None
    adaptive: bool = True
    relaxation: float = 2.0

    def __post_init__(self) -> None:
        validate_positive_options(rho=self.rho)
        validation.validate_bool("adaptive", self.adaptive)
        validation.validate_number("relaxation", self.relaxation, min_value=1, max_value=2)

    def can_factorize(self, problem: CompositeProblem) -> bool:
        """Return whether the problem has a matrix to factorize, at an acceptable cost."""
        if (split := problem.block_split) is None:
            return False
        has_matrix = not split.smooth_term.traits.is_zero or any(block.A for block in split.blocks)
        return has_matrix and _plan_admm(problem) is not None

    def is_faster_than_products(self, problem: CompositeProblem) -> bool:
        """Return whether a factorization has ill-conditioning to remove, and costs little against `PrimalDual`."""
        if not self.can_factorize(problem) or (plan := _plan_admm(problem)) is None:
            return False
        seconds, cost = estimate_iteration_seconds(plan.matrices), plan.factorization
        is_cheap = cost.factorization_seconds <= _MAX_CHEAP_FACTORIZATION * seconds
        is_cheap = is_cheap and cost.solve_seconds <= _MAX_CHEAP_SOLVE * seconds
        return is_cheap and not all(map(has_diagonal_gram, plan.matrices))

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        assert problem.block_split is not None
        (smooth, _, terms), x = problem.block_split, problem.x0
        options = SplittingOptions(self.rho, self.adaptive, self.relaxation)
        if (plan := _plan_admm(problem)) is None:
            return _generate_pd3o_iterates(problem, problem.block_split, options, len(terms))
        (quadratic_terms, forms, extra_blocks), matrices, factorization = plan
        f, all_terms = sum_functions(quadratic_terms), [*terms, *extra_blocks]
        blocks = equilibrate_blocks(all_terms, x, smooth.compute_hessian_diagonal(x))
        system = PenalizedSystem(factorization, matrices, forms, blocks, x)
        operator = SplittingOperator(ADMMUpdate(f, system, blocks, _build_space(problem, all_terms)), blocks)
        monitor = ProgressMonitor(problem, operator, BlockSplit(f, ZERO_FUNCTION, tuple(all_terms)), len(terms))
        return RestartedIteration(problem, operator, monitor, options).generate_iterates()


@dataclass(frozen=True, kw_only=True)
class _ProxSplittingSolver(_SplittingSolver):
    """PD3O with ``A = I`` in every block. A block without an exact prox gets an iterative one."""

    provides_duals: ClassVar[bool] = False
    step: float | None = None
    inner_tol: float | None = None

    def __post_init__(self) -> None:
        validate_positive_options(inner_tol=self.inner_tol, step=self.step)

    def _group_terms(self, problem: CompositeProblem) -> tuple[Function, list[list[Function]]]:
        """Return the function that enters by its gradient, and the terms of each block."""
        assert problem.block_split is not None
        return problem.block_split.smooth_term, [problem.split_off_terms]

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        assert problem.block_split is not None
        (f, groups), g, tol = self._group_terms(problem), problem.block_split.proximable_term, self.inner_tol or 1e-2
        hs = [merge_terms(terms) or IterativeProxFunction(sum_functions(terms), tol) for terms in groups if terms]
        split, options = BlockSplit(f, g, tuple(ComposedTerm(h, None, 0.0) for h in hs)), SplittingOptions()
        if self.step is not None:
            options = SplittingOptions(rho=1 / self.step, is_adaptive=False, relaxation=1.0, is_restarted=False)
        inexact = [h for h in hs if isinstance(h, IterativeProxFunction) and self.inner_tol is None]
        previous = reported = None
        for state in _generate_pd3o_iterates(problem, split, options, dual_count=0, step=self.step):
            if state is not previous or reported is None:  # A repeated state must remain the same object.
                previous, reported = state, state._replace(duals=None)
                for h in inexact if state.residual is not None else ():
                    h.tighten_tolerance(1e-3 * (state.residual or 0.0) ** 2)
            yield reported


@dataclass(frozen=True, kw_only=True)
class DavisYin(_ProxSplittingSolver):
    """Three-operator splitting (Davis and Yin, 2017) for ``f(x) + g(x) + h(x)``, by the gradient of ``f``.

    ``g`` has an exact prox. If ``h`` has none, its prox is computed iteratively.

    Parameters
    ----------
    step : float or None, default=None
        A fixed step size, below ``2 / L`` for a gradient with Lipschitz constant ``L``. It gives the textbook method,
        without restarts.
    inner_tol : float or None, default=None
        A fixed tolerance for an iterative prox. By default that tolerance decreases with the residual.

    Examples
    --------
    >>> from proxkit import Box, DavisYin, L2Norm, LeastSquares, minimize
    >>> objective = LeastSquares([[1, 0], [0, 1]], [3, 4]) + L2Norm() + Box(0, 1)
    >>> minimize(objective, method=DavisYin()).x.round(2)
    array([1., 1.])
    """

    name: ClassVar[str] = "davis-yin"


@dataclass(frozen=True, kw_only=True)
class DouglasRachford(_ProxSplittingSolver):
    """Douglas-Rachford splitting (Lions and Mercier, 1979) for ``g(x) + h(x)``, by the prox of each.

    It is `DavisYin` without a gradient step: the smooth terms also enter by their prox. If they are quadratic and
    can be factorized, and ``step`` is None, the equivalent iteration of `ADMM` runs instead.

    Parameters
    ----------
    step : float or None, default=None
        A fixed step size. It gives the textbook method, without restarts.
    inner_tol : float or None, default=None
        A fixed tolerance for an iterative prox. By default that tolerance decreases with the residual.

    Examples
    --------
    >>> from proxkit import L1, DouglasRachford, LeastSquares, minimize
    >>> minimize(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1(), method=DouglasRachford(step=1.0)).x.round(2)
    array([ 2.  , -0.75])
    """

    name: ClassVar[str] = "douglas-rachford"

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        assert problem.block_split is not None
        smooth, _, blocks = problem.block_split
        if self.step is None and not blocks and smooth.traits.is_quadratic and ADMM().can_factorize(problem):
            return ADMM().generate_iterates(problem)  # The same iteration, but with a step size for each variable.
        return super().generate_iterates(problem)

    def _group_terms(self, problem: CompositeProblem) -> tuple[Function, list[list[Function]]]:
        smooth, groups = super()._group_terms(problem)
        return ZERO_FUNCTION, [*groups, get_nonzero_terms(smooth)]
