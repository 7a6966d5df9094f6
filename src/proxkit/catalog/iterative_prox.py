"""Iterative proxes of functions that have no exact formula.

Sums and compositions use FISTA on the dual problem, and smooth functions use L-BFGS.

Beck and Teboulle (2014), A fast dual proximal gradient algorithm for convex minimization and applications.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from proxkit.backends import get_backend
from proxkit.catalog.custom import cast_to_working_precision
from proxkit.catalog.total_variation import match_total_variation
from proxkit.core import arrays
from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.driver import SolverOptions, run_solver
from proxkit.core.fista import generate_fista_iterates
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.engine import MAX_BATCHES, RestorationProblem
from proxkit.functions.base import Function, Traits, require_convex
from proxkit.functions.calculus import ForwardingWrapper
from proxkit.functions.decomposition import ComposedTerm, decompose_terms, split_proximable_term
from proxkit.functions.warm_start import WarmStart

_MAX_ITERATIONS, _MAX_INEXACT_ITERATIONS = 50_000, 500


def compute_iterative_prox(f: Function, v: Array, step: Array, tol: float, warm_start: WarmStart | None) -> Array:
    """Compute the prox of ``f`` to a relative duality gap of ``tol``."""
    require_convex(f, "a prox without an exact formula")
    if warm_start is not None and not isinstance(warm_start, WarmStart):
        raise ValueError(f"warm_start must be a WarmStart, got {warm_start!r}")
    v = cast_to_working_precision(f, v)
    is_device_signal = v.ndim == 1 and not get_backend(v).is_host  # Restarted FISTA is then faster than the engine.
    can_use_engine = warm_start is None and isinstance(step, float) and not is_device_signal
    if can_use_engine and (match := match_total_variation(f.terms, v)):
        states = RestorationProblem(v[None, ...], step * match[0], match[1]).generate_iterates(tol, MAX_BATCHES)
        options = SolverOptions(tol=tol, max_iter=MAX_BATCHES, progress=False, is_resumable=False)
        return arrays.make_contiguous(run_solver(states, None, options, "the prox of TotalVariation", "").x()[0, ...])
    proximable_term, other_terms = split_proximable_term(list(f.terms), v)
    blocks = [block for term in other_terms for block in decompose_terms(term, v) if block.operator_norm > 0]
    if proximable_term is None and len(blocks) == 1 and blocks[0].A is None:
        return blocks[0].outer_function.compute_prox(v - blocks[0].b, step) + blocks[0].b
    return _solve_dual(f, _DualProblem(proximable_term, blocks, v, step), tol, warm_start or WarmStart())


class _DualProblem:
    """The dual of the prox of ``proximable_term + sum(blocks)``, with one dual variable per block."""

    def __init__(self, proximable_term: Function | None, blocks: list[ComposedTerm], v: Array, step: Array) -> None:
        self.proximable_term, self.blocks, self.v, self.step = proximable_term, blocks, v, step
        self.dual_steps = [block.compute_dual_step_sizes(v, step) / len(blocks) for block in blocks]

    def initialize_duals(self, previous: list[Array]) -> list[Array]:
        zeros = [block.apply_affine_map(self.v) * 0 for block in self.blocks]
        if [u.shape for u in previous] != [u.shape for u in zeros]:
            return zeros
        pairs = zip(zeros, previous, strict=True)
        return [zero + (u if arrays.is_complex(zero) else arrays.get_real_part(u)) for zero, u in pairs]

    def recover_primal(self, duals: list[Array]) -> Array:
        adjoints = (block.apply_adjoint(u, self.v) for block, u in zip(self.blocks, duals, strict=True))
        x = self.v - self.step * sum(adjoints)
        return x if self.proximable_term is None else self.proximable_term.compute_prox(x, self.step)

    def take_step(self, duals: list[Array]) -> tuple[list[Array], list[Array]]:
        """One proximal gradient step, by Moreau's identity. Also returns the point where each dual is a subgradient."""
        x, new_duals, points = self.recover_primal(duals), [], []
        for block, u, sigma in zip(self.blocks, duals, self.dual_steps, strict=True):
            z = block.apply_affine_map(x) + u / sigma
            points.append(block.outer_function.compute_prox(z, 1 / sigma))
            new_duals.append(sigma * (z - points[-1]))
        return new_duals, points


def _solve_dual(f: Function, problem: _DualProblem, tol: float, state: WarmStart) -> Array:
    v, last_iteration = problem.v, 0
    rounding_error, check_interval = ROUNDING_RTOL * arrays.norm(v), 100 if get_backend(v).is_asynchronous else 10
    iterates = generate_fista_iterates(problem.take_step, problem.initialize_duals(state.duals), problem.dual_steps)
    for state.steps, (duals, points) in enumerate(itertools.islice(iterates, _MAX_ITERATIONS), start=1):
        if state.steps % check_interval and state.steps > 1:
            continue
        x, state.duals = problem.recover_primal(duals), duals
        triples = zip(problem.blocks, duals, points, strict=True)
        gaps = [block.compute_fenchel_young_gap(x, u, point) for block, u, point in triples]
        state.gap, gap_scale = sum(gap for gap, _ in gaps), sum(scale for _, scale in gaps)
        fun = abs(f.compute_value(x)) + arrays.compute_inner(x - v, (x - v) / problem.step) / 2
        if math.isfinite(allowed_gap := tol * fun + ROUNDING_RTOL * gap_scale) and state.gap <= allowed_gap:
            if (feasible_point := _find_feasible_point(f, x, rounding_error)) is not None:
                return feasible_point
            # If the violation is only rounding error, allow as many iterations again to reach a feasible point.
            last_iteration = last_iteration or (2 * state.steps if f.compute_violation(x) <= rounding_error else 0)
            if 0 < last_iteration <= state.steps:
                return x
    warn_unconverged(
        f"The prox reached {_MAX_ITERATIONS} steps with a gap of {state.gap:.1e} on an objective of {fun:.3g}, and a "
        f"violation of {f.compute_violation(x):.1e}: raise tol, continue with a warm_start, or check that the "
        "constraints are feasible."
    )
    return x


class IterativeProxFunction(ForwardingWrapper):
    """Presents an iterative prox as exact to a solver, and warm-starts each call from the previous one."""

    def __init__(self, inner: Function, tol: float = 1e-2) -> None:
        self.inner, self._tol, self._warm_start = inner, tol, WarmStart()

    def tighten_tolerance(self, tol: float) -> None:
        self._tol = max(min(self._tol, tol), 1e-15)

    def _derive_traits(self, traits: Traits) -> Traits:
        return Traits(has_restricted_domain=traits.has_restricted_domain, has_prox=True)

    def project_onto_domain(self, x: Array) -> Array:
        if not self.compute_violation(x):
            return x
        return compute_iterative_prox(self.inner.scale_by(0.0), x, 1.0, self._tol, None)

    def compute_prox(self, v: Array, step: Array) -> Array:
        return compute_iterative_prox(self.inner, v, step, self._tol, self._warm_start)


class InexactProx(ForwardingWrapper):
    """``inner = proximable_term + sum(blocks)``, with a warm-started prox that stops at the absolute gap ``max_gap``.

    ``duals`` and ``gap`` are those of the last call, whose iteration limit may leave ``gap`` above ``max_gap``.
    """

    def __init__(self, inner: Function, proximable_term: Function, blocks: list[ComposedTerm], x: Array) -> None:
        self.inner, self._problem = inner, _DualProblem(proximable_term, blocks, x, 1.0)
        self._unit_steps, self.duals = self._problem.dual_steps, self._problem.initialize_duals([])
        self.gap, self.max_gap = 0.0, math.inf

    def _derive_traits(self, traits: Traits) -> Traits:
        return Traits(has_restricted_domain=traits.has_restricted_domain, has_prox=True)

    def compute_prox(self, v: Array, step: Array) -> Array:
        problem = self._problem
        problem.v, problem.step, problem.dual_steps = v, step, [sigma / step for sigma in self._unit_steps]
        iterates = generate_fista_iterates(problem.take_step, self.duals, problem.dual_steps)
        for duals, points in itertools.islice(iterates, 4, _MAX_INEXACT_ITERATIONS, 5):
            x = problem.recover_primal(duals)
            triples = zip(problem.blocks, duals, points, strict=True)
            gaps = [block.compute_fenchel_young_gap(x, u, point) for block, u, point in triples]
            gap = max(sum(gap - ROUNDING_RTOL * scale for gap, scale in gaps), 0.0)
            if not math.isfinite(gap):  # An overflow at a trial step must not reach the warm start.
                break
            self.duals, self.gap = duals, gap
            if gap <= self.max_gap:
                break
        return x


def _find_feasible_point(f: Function, x: Array, threshold: float) -> Array | None:
    """Return ``x``, or ``x`` with its entries up to ``threshold`` set to zero, if either is feasible."""
    candidates = x, arrays.get_namespace(x).where(abs(x) <= threshold, x * 0, x)
    return next((z for z in candidates if f.compute_violation(z) == 0), None)


def compute_smooth_prox(f: Function, v: Array, step: float) -> Array:
    """Compute the prox by L-BFGS, in variables scaled by the first gradient step. Its vectors are on the host."""
    from scipy.optimize import minimize

    x0 = cast_to_working_precision(f, f.project_onto_domain(v))
    origin = np.ravel(arrays.cast_to_double(arrays.move_to_host(x0)) * 0)
    initial_value, gradient = f.compute_value_and_subgradient(x0)
    scale = arrays.norm(step * gradient + x0 - v)
    if not math.isfinite(initial_value + scale):
        raise ValueError("the smooth function must be finite at v, which is the initial point of its prox")
    if scale == 0:
        return x0

    def map_to_primal(u: Floats) -> Array:
        return x0 + scale * arrays.cast_like(u.view(origin.dtype).reshape(x0.shape), x0)

    def evaluate_objective(u: Floats) -> tuple[float, Array]:
        z = map_to_primal(u)
        value, gradient = f.compute_value_and_subgradient(z)
        objective = (step * (value - initial_value) + arrays.compute_inner(z - x0, (z + x0) / 2 - v)) / scale**2
        if not math.isfinite(objective):  # A large finite value makes the line search backtrack.
            return 1e3 * (1 + float(u @ u)), 2e3 * u
        gradient = arrays.cast_to_double(arrays.move_to_host(step * gradient + z - v))
        return objective, np.ravel(gradient / scale).view(np.float64)

    with np.errstate(all="ignore"):
        options = {"ftol": 0, "gtol": 1e-13, "maxcor": 30, "maxls": 60}
        result = minimize(evaluate_objective, origin.view(np.float64), jac=True, method="L-BFGS-B", options=options)
    if not arrays.norm(result.jac) < max(1e-4, 10 * arrays.get_epsilon(x0) ** 0.5):
        warn_unconverged("The prox of a smooth function did not converge: check its gradient with proxkit.check.")
    return map_to_primal(result.x)
