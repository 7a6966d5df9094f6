"""The dual variable of each term of an objective, for `Result.multiplier`.

Unless the solver reports them, they are recovered by the method of multipliers, started from the solution and from the
dual variables that the solver has. That method tolerates a solution that misses a breakpoint by a small distance.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.affine import Slab
from proxkit.catalog.quadratic import Linear
from proxkit.catalog.sublevel import Sublevel
from proxkit.core import arrays
from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.result import State
from proxkit.core.types import Array
from proxkit.functions.base import Function, get_unscaled_terms
from proxkit.functions.constant import separate_constants
from proxkit.functions.decomposition import ComposedTerm, decompose_terms, split_constant
from proxkit.functions.opaque import OpaqueFunction
from proxkit.planning.dual.lagrangian import AugmentedLagrangian, decompose_smooth_term
from proxkit.planning.dual.quasi_newton import LagrangianMinimizer

_MAX_ROUNDS = 12
_MAX_ITERATIONS = 3000
_MAX_ESTIMATED_SECONDS = 10.0
_MAX_RELATIVE_RHO = 1e6  # A larger penalty parameter would amplify the rounding error of a prox too much.


class DualSolution:
    """What a `Result` keeps of its solve. ``objective`` is the user's, before its specialization for the variable."""

    def __init__(self, objective: Function, problem: CompositeProblem, state: State) -> None:
        self._objective, self._problem, self._state = split_constant(objective)[0], problem, state
        self._x = arrays.copy_array(state.x)  # The user may modify `Result.x`.
        self.warm_start_cache = problem.warm_start_cache

    def compute_multiplier(self, term: Function) -> Array:
        if not isinstance(term, Function):
            raise ValueError(f"term must be a proxkit function that is part of the objective, got {term!r}")
        x, indices = self._x, [index for part in split_constant(term)[0].terms for index in self._find_indices(part)]
        if not self._problem.is_convex:
            return sum(map(self._get_nonlinear_dual, indices))
        blocks = [_convert_to_rows(self._objective.terms[index], x) for index in indices]
        with np.errstate(all="ignore"):
            if len(blocks) == 1 and isinstance(blocks[0].outer_function, Sublevel):
                return self._compute_level_multiplier(indices[0], blocks[0])
            duals = list(map(self._compute_user_term_dual, indices, blocks))
        if len(blocks) > 1 and not _have_same_operator(blocks, x):
            return sum(block.apply_adjoint(y, x) for block, y in zip(blocks, duals, strict=True))
        is_slab = isinstance(self._objective.terms[indices[0]].convert_to_composition(x)[0], Slab)
        return arrays.sum_entries(sum(duals)) if is_slab else sum(duals)

    def _get_nonlinear_dual(self, index: int) -> Array:
        """The prox-linear method reports one dual variable per non-convex term."""
        is_nonlinear = [not term.traits.is_convex for term in self._objective.terms]
        if self._state.duals is None or not is_nonlinear[index]:
            raise ValueError("in a non-convex objective, only a term h.compose(c) with a callable c has a multiplier")
        return self._state.duals[sum(is_nonlinear[:index])]

    def _find_indices(self, term: Function) -> list[int]:
        """The positions of ``term`` in the objective, or else those of its multiples."""
        target, terms = _unwrap_term(term), self._objective.terms
        indices = [i for i, other in enumerate(terms) if _unwrap_term(other) is target]
        originals = (map(_unwrap_term, get_unscaled_terms(other)) for other in terms)
        indices = indices or [i for i, others in enumerate(originals) if any(other is target for other in others)]
        if not indices:
            raise ValueError(
                f"term {term!r} is not part of the objective: pass the object that was added to the sum, "
                "including its compose or shift, and not an equal copy"
            )
        return indices

    def _compute_user_term_dual(self, index: int, block: ComposedTerm) -> Array:
        indices, outer = self._find_specialized_indices(index), block.outer_function
        if not outer.traits.is_deferred:
            return self._get_term_dual(indices[0])
        z = block.apply_affine_map(self._x)
        pairs = zip(_specialize_parts(outer, z, len(indices)), indices, strict=True)
        return sum((part.apply_adjoint(self._get_term_dual(i), z) for part, i in pairs), z * 0)

    def _find_specialized_indices(self, index: int) -> range:
        terms = self._objective.terms[: index + 1]
        counts = [len(separate_constants(term.specialize_for(self._x).terms)[0]) for term in terms]
        return range(sum(counts[:-1]), sum(counts))

    def _compute_level_multiplier(self, index: int, block: ComposedTerm) -> float:
        """For ``f <= t``, the derivative in ``t`` of the set's support function at the dual variable."""
        sublevel, z = block.outer_function, block.apply_affine_map(self._x)
        assert isinstance(sublevel, Sublevel)
        indices, subgradient = (
            self._find_specialized_indices(index),
            sublevel.inner.specialize_for(z).compute_subgradient(z),
        )
        increment = 1e-6 * (abs(sublevel.level) or arrays.compute_inner(abs(z), abs(subgradient)) or 1.0)
        relaxed = Sublevel(sublevel.inner, sublevel.level + increment)
        part, relaxed_part = (_specialize_parts(f, z, len(indices))[0] for f in (sublevel, relaxed))
        y, image = self._get_term_dual(indices[0]), part.apply_affine_map(z)
        v = image + y * arrays.divide_or_zero(arrays.norm(image) or increment, arrays.norm(y))
        change = relaxed_part.outer_function.prox(v, tol=1e-14) - part.outer_function.prox(v, tol=1e-14)
        return max(arrays.compute_inner(y, change) / increment, 0.0)

    def _get_term_dual(self, index: int) -> Array:
        """The dual variable of a term of the specialized objective."""
        block = _convert_to_rows(self._problem.objective.terms[index], self._x)
        h, z = block.outer_function, block.apply_affine_map(self._x)
        if _is_differentiable(h):
            return h.compute_subgradient(z)
        return arrays.get_namespace(z).reshape(self._nonsmooth_duals[index], z.shape)

    @functools.cached_property
    def _nonsmooth_duals(self) -> dict[int, Array]:
        if self._state.compute_multipliers is not None:
            return dict(enumerate(self._state.compute_multipliers()))
        x, blocks, outer_blocks = self._x, [], {}
        initial_duals: list[Array] = []
        for index, (term, duals) in enumerate(zip(self._problem.objective.terms, self._group_duals(), strict=True)):
            if _is_differentiable(term):
                blocks += decompose_smooth_term(term, x).blocks
                initial_duals += [None] * (len(blocks) - len(initial_duals))
                continue
            outer, A, b = block = _convert_to_rows(term, x)
            z = block.apply_affine_map(x)
            parts = [ComposedTerm(outer, None, 0.0)] if outer.traits.has_prox else decompose_terms(outer, z)
            outer_blocks[index] = len(blocks), parts, z
            for (h, B, c), y in zip(parts, duals if len(duals) == len(parts) else itertools.repeat(None), strict=False):
                operator = B.compose_with(A) if A and B else A or B
                blocks.append(ComposedTerm(h, operator, c + (b if B is None else B.apply_forward(z * 0 + b))))
                initial_duals.append(y if y is not None and y.shape == blocks[-1].apply_affine_map(x).shape else None)
        lagrangian, tol = (
            AugmentedLagrangian([_linearize_black_box(block, x) for block in blocks], x),
            self._problem.tol,
        )
        solution, error = solve_dual_problem(LagrangianMinimizer(lagrangian), x, initial_duals, tol)
        if error > max(tol, 1e-6) ** 0.5:
            warn_unconverged(f"The multipliers have a relative optimality residual of {error:.2g}: lower tol.")
        return {
            index: sum(part.apply_adjoint(y, z) for part, y in zip(parts, solution[start:], strict=False))
            for index, (start, parts, z) in outer_blocks.items()
        }

    def _group_duals(self) -> Iterator[tuple[Array, ...]]:
        """Yield the entries of ``State.duals`` that belong to each term. They only serve as a starting point."""
        problem, duals = self._problem, self._state.duals
        ranges = problem.block_ranges if duals and problem.block_split else {}
        for index in range(len(problem.objective.terms)):
            yield duals[ranges[index]] if duals and index in ranges else ()


def _unwrap_term(term: Function) -> Function:
    return term.inner if isinstance(term, OpaqueFunction) else term


def _is_differentiable(function: Function) -> bool:
    return function.traits.is_smooth and not function.traits.has_restricted_domain


def _convert_to_rows(term: Function, x: Array) -> ComposedTerm:
    """Return the innermost affine map of ``term``, which for a linear constraint is its matrix."""
    outer, A, b = block = ComposedTerm(*term.convert_to_composition(x))
    z = block.apply_affine_map(x)
    if (rows := outer.convert_to_row_bounds(z)) is outer:
        return block
    h, B, c = rows.convert_to_composition(z)
    assert B is not None
    return ComposedTerm(h, B if A is None else B.compose_with(A), c + B.apply_forward(z * 0 + b))


def _specialize_parts(function: Function, z: Array, count: int) -> list[ComposedTerm]:
    """The ``count`` terms of the specialization. Each may have an operator, as the total variation has a gradient."""
    specialized = function.specialize_for(z)
    variable_terms = separate_constants(specialized.terms)[0]
    return [_convert_to_rows(part, z) for part in (variable_terms if len(variable_terms) == count else [specialized])]


def _have_same_operator(blocks: list[ComposedTerm], x: Array) -> bool:
    probe = arrays.sample_normal_like(x, 0)
    first, *others = (block._replace(b=0.0).apply_affine_map(probe) for block in blocks)
    return all(z.shape == first.shape and arrays.norm(z - first) <= 1e-12 * arrays.norm(first) for z in others)


def solve_dual_problem(
    minimizer: LagrangianMinimizer, x: Array, initial_duals: list[Array], tol: float
) -> tuple[list[Array], float]:
    """Run the method of multipliers. Return the dual variables with the smallest relative KKT residual, and that."""
    lagrangian, images = minimizer.lagrangian, minimizer.lagrangian.compute_images(x)
    best_duals = duals = lagrangian.complete_duals(images, initial_duals)
    if not (dual_norm := lagrangian.measure_dual_norm(duals)):
        return duals, 0.0
    image_norm = max(map(lagrangian.measure_image_norm, (images, lagrangian.compute_images(x * 0)))) or 1.0
    remaining_count = min(_MAX_ITERATIONS, 100 + int(_MAX_ESTIMATED_SECONDS / minimizer.iteration_seconds))
    target, min_error = min(max(tol / 10, 1e-9), 1e-6), math.inf
    for k in range(_MAX_ROUNDS):
        lagrangian.set_rho(min(10.0 ** (k + 1), _MAX_RELATIVE_RHO) * dual_norm / image_norm)
        start = lagrangian.evaluate_point(lagrangian.shift_images(images, duals))
        for point in itertools.islice(minimizer.generate_points(start), remaining_count):
            remaining_count -= 1
            scale = max(dual_norm, lagrangian.measure_dual_norm(point.duals))
            error = lagrangian.measure_residual_norm(point.residual) / scale
            if error <= max(target, 0.1 ** (k + 3)):
                break
        images = [z + v - v0 for z, v, v0 in zip(images, point.arguments, start.arguments, strict=True)]
        distance = lagrangian.measure_image_norm([z - p for z, p in zip(images, point.points, strict=True)])
        duals, error = point.duals, max(error, distance / image_norm)
        if error < min_error:
            best_duals, min_error = duals, error
        if error <= target or not remaining_count:
            break
    return best_duals, min_error


def _linearize_black_box(block: ComposedTerm, x: Array) -> ComposedTerm:
    """A non-smooth function without a prox has only its subgradient at the solution to offer."""
    h = block.outer_function
    if h.traits.has_prox or _is_differentiable(h):
        return block
    return block._replace(outer_function=Linear(h.compute_subgradient(block.apply_affine_map(x))))
