"""The rule table that selects a solver for an objective. The first matching rule applies."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from proxkit.canonical.composite import CompositeProblem
from proxkit.canonical.glm import get_linear_model
from proxkit.canonical.total_variation import canonicalize_restoration
from proxkit.catalog.affine import Slab
from proxkit.catalog.maxima import Max
from proxkit.catalog.spectral import Spectral
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import merge_terms
from proxkit.planning.switching import is_interior_point_faster
from proxkit.solvers.base import Solver
from proxkit.solvers.best_subset import BestSubset
from proxkit.solvers.bundle import Bundle
from proxkit.solvers.glm_solvers import Clustered, Coordinate, Piecewise
from proxkit.solvers.interior_point import InteriorPoint, can_use_compiled_loop
from proxkit.solvers.low_rank import LowRank
from proxkit.solvers.matrix_free_lasso import Products
from proxkit.solvers.prox_linear.method import ProxLinear
from proxkit.solvers.proximal_gradient import FISTA, ProximalGradient
from proxkit.solvers.proximal_point import ProximalPoint
from proxkit.solvers.semismooth_newton import Newton
from proxkit.solvers.smoothing import Smoothing
from proxkit.solvers.splitting.methods import ADMM, DavisYin, DouglasRachford, PrimalDual
from proxkit.solvers.stochastic import Stochastic
from proxkit.solvers.subgradient import Subgradient
from proxkit.solvers.total_variation import Variation

_SOLVERS = (
    ProximalGradient(), FISTA(), ProximalPoint(), Coordinate(), Piecewise(), Variation(), LowRank(), Products(),
    Clustered(), Newton(), ADMM(), DouglasRachford(), DavisYin(), PrimalDual(), Subgradient(), Stochastic(), Bundle(),
    Smoothing(), InteriorPoint(),
)  # fmt: skip
_MAX_SMALL_VARIABLES, _MAX_SMALL_ENTRIES = 200, 1_000_000
METHODS: dict[str, Solver] = {solver.name: solver for solver in _SOLVERS}


class Rule(NamedTuple):
    structure: str
    solver: Solver
    reason: str
    predicate: Callable[[CompositeProblem], bool] = lambda _: True  # In addition to the solver's own requirements.
    fallback: Solver | None = None  # It takes over if the solver stalls, or proves to be the more expensive one.


def _can_use_uniform_step(problem: CompositeProblem) -> bool:
    """A projection that mixes variables of different units would limit them all to the smallest step size."""
    is_unchanged_by_splitting = all(term.convert_for_splitting() is term for term in problem.objective.terms)
    return is_unchanged_by_splitting or not ADMM().can_factorize(problem)


def _suits_proximal_gradient(problem: CompositeProblem) -> bool:
    """A barrier or an entropy allows only short steps, and a prox with a linear equation needs an inner solve."""
    if (split := problem.smooth_prox_split) is None:  # A splitting method is faster than an iterative prox.
        return False
    has_barrier = split.smooth_term.traits.has_restricted_domain
    is_slow = has_barrier or (len(terms := problem.objective.terms) > 2 and any(isinstance(f, Slab) for f in terms))
    is_excluded = _has_spectral_barrier(problem) or (is_slow and is_interior_point_faster(problem))
    is_excluded = is_excluded or (_is_small_coupled_loss(problem, split.smooth_term) and can_use_compiled_loop(problem))
    return not is_excluded and _can_use_uniform_step(problem)


def _is_small_coupled_loss(problem: CompositeProblem, loss: Function) -> bool:
    """Whether ``loss`` has a small matrix. Its Hessian is then not diagonal, and gradient steps converge slowly."""
    if math.prod(problem.x0.shape) > _MAX_SMALL_VARIABLES:
        return False
    operators = [A for term in loss.terms if (A := term.convert_to_composition(problem.x0)[1]) is not None]
    is_coupled = bool(operators) or any(term.is_quadratic_form for term in loss.terms)
    return is_coupled and sum(math.prod(A.shape) for A in operators) <= _MAX_SMALL_ENTRIES


def _has_cheap_large_factorization(problem: CompositeProblem) -> bool:
    """Whether thousands of unpenalized columns form a band or a mesh, where factorizing is faster than pivoting."""
    model, solver = get_linear_model(problem), InteriorPoint()
    assert not isinstance(model, str)
    is_large = min(model.matrix.shape[0], (model.penalty.l1 == 0).sum()) > 3000 and not model.penalty.l2.any()
    if not is_large or solver.get_unsupported_reason(problem):
        return False
    return solver.estimate_costs(problem).iteration_seconds < 5e-7 * model.matrix.size


def _has_heavy_truncated_variation(problem: CompositeProblem) -> bool:
    """Whether CVXPY's ``tv`` has a weight that flattens large regions, for which the general methods are faster."""
    form = canonicalize_restoration(problem)
    if form is None or not (image := form.restoration).omits_border or image.fixes_observed:
        return False
    observed, max_ratio = (image.y, 2.0) if image.observed_mask is None else (image.y[image.observed_mask], 0.04)
    return bool(image.weight > max_ratio * (observed.max() - observed.min()))


def _has_spectral_barrier(problem: CompositeProblem) -> bool:
    split = problem.smooth_prox_split
    terms = () if split is None else (split_scale_factor(term)[1] for term in split.smooth_term.terms)
    return any(isinstance(term, Spectral) and term.traits.has_restricted_domain for term in terms)


def _has_nonseparable_penalty(problem: CompositeProblem) -> bool:
    return problem.smooth_prox_split is not None and not problem.smooth_prox_split.proximable_term.traits.is_separable


def _is_large_maximum(problem: CompositeProblem) -> bool:
    outer_functions = (term.convert_to_composition(problem.x0)[0] for term in problem.objective.terms)
    is_large = math.prod(problem.x0.shape) > 200 or not problem.backend.is_host  # The bundle method needs NumPy.
    return is_large and any(isinstance(getattr(f, "inner", f), Max) for f in outer_functions)


RULES = (
    Rule(
        "lasso",
        Coordinate(),
        "the path engine solves least squares on a real or banded matrix with L1, ridge, bound and group terms",
        lambda problem: bool(problem.quadratic_partition[0]),
    ),
    Rule(
        "generalized linear model",
        Coordinate(),
        "the path engine takes proximal Newton steps on a smooth GLM loss with L1, ridge, bound and group terms",
    ),
    Rule(
        "quantile or SVM",
        Piecewise(),
        "the piecewise-linear engine solves such a loss of a real matrix with L1, ridge and bound terms",
        lambda problem: not _has_cheap_large_factorization(problem),
    ),
    Rule(
        "restoration",
        Variation(),
        "total-variation denoising, inpainting and deblurring of a signal or an image have a specialized engine",
        lambda problem: not _has_heavy_truncated_variation(problem),
    ),
    Rule(
        "low rank",
        LowRank(),
        "a nuclear norm with a squared or L1 loss of a large matrix has engines that compute no full SVD",
        lambda problem: min(problem.x0.shape) >= 50 and merge_terms(problem.objective.terms) is None,
    ),
    Rule(
        "matrix-free lasso",
        Products(),
        "least squares on a large operator, with L1, ridge and bound terms, needs only two products per iteration",
        lambda problem: problem.x0.size >= 2000,
    ),
    Rule(
        "sorted or fused",
        Clustered(),
        "the penalty ties coefficients, so the clustered engine takes exact steps with one unknown per cluster",
    ),
    Rule(
        "other clustering penalties",
        Newton(),
        "the penalty zeroes and clusters coefficients, so a semismooth Newton step has one unknown per cluster",
        _has_nonseparable_penalty,
        InteriorPoint(),
    ),
    Rule(
        "smooth + proximable",
        FISTA(),
        "the smooth terms have a gradient and the others have an exact prox, so no linear solve is needed",
        _suits_proximal_gradient,
        InteriorPoint(),
    ),
    Rule(
        "composite or constrained, with a cheap factorization",
        InteriorPoint(),
        "every term is piecewise linear-quadratic, conic or smooth, and 10 to 30 factorizations reach any tolerance",
        is_interior_point_faster,
        ADMM(),
    ),
    Rule(
        "composite or constrained, with matrices",
        ADMM(),
        "each term is a proximable function of a matrix product, and a factorization removes any ill-conditioning",
        ADMM().is_faster_than_products,
        InteriorPoint(),
    ),
    Rule(
        "composite or constrained",
        PrimalDual(),
        "each non-smooth term is proximable or such a function of an operator, so products and proxes suffice",
        fallback=InteriorPoint(),
    ),
    Rule("maximum", Smoothing(), "log-sum-exp approximates a maximum of smooth functions", _is_large_maximum),
    Rule("black box", Bundle(), "a term has only values and subgradients, and a bundle method reuses each evaluation"),
)


NONCONVEX_RULES = (
    Rule("nonlinear composite", ProxLinear(), "linearizing each smooth map leaves a convex subproblem"),
    Rule("best subset", BestSubset(), "exchanging columns escapes most fixed points of hard thresholding"),
    Rule("smooth + non-convex", FISTA(), "one term has a prox and the others are smooth, so safeguarded steps descend"),
)
_ALL_METHODS = METHODS | {rule.solver.name: rule.solver for rule in NONCONVEX_RULES}


@dataclass(frozen=True)
class Plan:
    """The solver selected for an objective, as `explain` returns it.

    Attributes
    ----------
    structure : str
        The structure that was detected in the objective.
    solver : Solver
        The selected solver.
    reason : str
        Why that solver was selected.
    fallback : Solver or None
        The solver that takes over, where it applies, if the first stalls or proves to be the more expensive one.
    method : str
        The name of the solver.
    rate : str
        Its expected convergence rate.

    Examples
    --------
    >>> from proxkit import L1, LeastSquares, explain
    >>> plan = explain(LeastSquares([[1, 0], [0, 2]], [3, -2]) + L1())
    >>> plan.structure, plan.method
    ('lasso', 'coordinate')
    """

    structure: str
    solver: Solver
    reason: str
    fallback: Solver | None = None

    @property
    def method(self) -> str:
        return self.solver.name

    @property
    def rate(self) -> str:
        return self.solver.rate

    def __str__(self) -> str:
        return f"{self.method}: {self.reason}\nstructure: {self.structure}\nexpected rate: {self.rate}"


def _get_unsupported_reason(solver: Solver, problem: CompositeProblem) -> str | None:
    if problem.is_convex or solver.accepts_nonconvex:
        return solver.get_unsupported_reason(problem)
    return "it needs a convex objective"


def select_solver(problem: CompositeProblem, method: Any) -> Plan:
    """Raise a ValueError that lists the applicable methods if ``method`` does not apply to ``problem``."""
    is_auto = isinstance(method, str) and method == "auto"
    requested = _ALL_METHODS.get(method) if isinstance(method, str) else method
    if not is_auto and not isinstance(requested, Solver):
        names = ", ".join(map(repr, _ALL_METHODS))
        raise ValueError(f"method must be 'auto', one of {names}, or a solver; got {method!r}")
    if requested is not None:
        if not (unsupported_reason := _get_unsupported_reason(requested, problem)):
            return Plan("not examined", requested, "the method argument selected it")
    else:
        for rule in RULES if problem.is_convex else NONCONVEX_RULES:
            if not (unsupported_reason := rule.solver.get_unsupported_reason(problem)) and rule.predicate(problem):
                return Plan(rule.structure, rule.solver, rule.reason, rule.fallback)
    applicable = ", ".join(
        name for name, solver in _ALL_METHODS.items() if not _get_unsupported_reason(solver, problem)
    )
    name = "auto" if requested is None else requested.name
    raise ValueError(f"method {name!r} does not fit: {unsupported_reason}. Methods that do: {applicable or 'none'}")
