"""The augmented Lagrangian of ``sum_i h_i(A_i x - b_i)``, as a function of ``x`` alone.

For dual variables ``y0`` and penalty parameters ``sigma``, it is the sum of the Moreau envelopes of each ``h_i`` at
``v_i = A_i x - b_i + y0_i / sigma_i``. With ``p_i = prox(v_i, 1 / sigma_i)``, the array ``y_i = sigma_i (v_i - p_i)``
is a subgradient of ``h_i`` at ``p_i``, so it lies in the domain of the conjugate. The gradient is ``sum_i A_i' y_i``,
so at a minimizer ``y`` is dual feasible. A small ``sigma`` makes that ``y`` the projection of ``y0`` onto the dual
feasible set, and a large one makes it the dual solution.

References
----------
Rockafellar (1976), Augmented Lagrangians and applications of the proximal point algorithm in convex programming.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from proxkit.backends import get_backend
from proxkit.canonical.composite import CompositeProblem
from proxkit.catalog.elastic_net import SquaredL2
from proxkit.catalog.quadratic import Linear
from proxkit.core import arrays
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.functions.decomposition import ComposedTerm, decompose_terms
from proxkit.linops.operators import Operator, square_entries


class LagrangianPoint(NamedTuple):
    arguments: list[Array]  # v_i
    points: list[Array]  # p_i
    duals: list[Array]  # y_i
    residual: Array  # sum_i A_i' y_i


class LagrangianForm(NamedTuple):
    """A sum of blocks and a constant."""

    blocks: list[ComposedTerm]
    constant: float = 0.0
    factorized_operators: tuple[Operator, ...] = ()  # The factors of quadratic forms, which have a rounding error.
    block_count: int = 0  # The last blocks are this many of `BlockSplit.blocks`.


def build_lagrangian_form(problem: CompositeProblem) -> LagrangianForm | None:
    """Return None unless each term is smooth or has a prox."""
    if problem.block_split is None:
        return None
    (f, g, blocks), x = problem.block_split, problem.x0
    forms = [decompose_smooth_term(term, x) for term in f.terms if not term.traits.is_zero]
    forms.append(LagrangianForm([] if g.traits.is_zero else [ComposedTerm(g, None, 0.0)]))
    constant = sum(block.outer_function.compute_value(block.apply_affine_map(x)) for block in problem.constant_blocks)
    return LagrangianForm(
        [block for form in forms for block in form.blocks] + list(blocks),
        constant + sum(form.constant for form in forms),
        tuple(A for form in forms for A in form.factorized_operators),
        len(blocks),
    )


def decompose_smooth_term(term: Function, x: Array) -> LagrangianForm:
    """`decompose_terms`, with a quadratic form as a sum of squares, a linear term and a constant."""
    blocks = decompose_terms(term, x)
    is_quadratic_form = any(block.outer_function.traits.is_quadratic and uses_gradient(block) for block in blocks)
    form = term.convert_to_least_squares(x) if is_quadratic_form and not term.traits.is_separable else None
    if form is None:
        return LagrangianForm(blocks)
    xp = arrays.get_namespace(x)
    blocks = [ComposedTerm(SquaredL2(form.weight / 2), form.operator, xp.reshape(form.target, form.operator.dimsd))]
    if form.linear_coefficient is not None:
        blocks.append(ComposedTerm(Linear(xp.reshape(form.linear_coefficient, x.shape)), None, 0.0))
    return LagrangianForm(blocks, form.constant, (form.operator,))


def uses_gradient(block: ComposedTerm) -> bool:
    """Whether the dual variable is the gradient at ``v = A x - b``, since a prox is missing or needs a linear solve."""
    traits = block.outer_function.traits
    if not traits.is_smooth or traits.has_restricted_domain:
        return False
    return not traits.has_prox or (traits.is_quadratic and (traits.is_homogeneous or not traits.is_separable))


class AugmentedLagrangian:
    """``sigma_i = rho * W_i`` with ``W_i = row_weights[i]``, and ``column_weights[i] = diag(A_i' W_i A_i)``."""

    def __init__(self, blocks: Sequence[ComposedTerm], x: Array) -> None:
        self.blocks, self.x0, self.rho = list(blocks), x, 1.0
        self.uses_gradient = [uses_gradient(block) for block in blocks]
        self.row_weights, self.column_weights = _equilibrate_blocks(self.blocks, x)
        self.diagonal = sum(self.column_weights, abs(x) * 0)
        self._penalties, self.step_fractions = self.row_weights, [1.0] * len(self.blocks)

    def set_rho(self, rho: float, damps_gradients: bool = False) -> None:
        """A damped block takes its gradient at a fraction of the step, so that its curvature is at most ``sigma``."""
        self.rho, self._penalties = rho, [rho * weights for weights in self.row_weights]
        self.step_fractions = [
            min(sigma / self._lipschitz_constants[i], 1.0)
            if damps_gradients and i in self._lipschitz_constants
            else 1.0
            for i, sigma in enumerate(self._penalties)
        ]

    @functools.cached_property
    def _lipschitz_constants(self) -> dict[int, float]:
        functions = {
            i: h for i, (h, _, _) in enumerate(self.blocks) if self.uses_gradient[i] and not h.traits.is_separable
        }
        return {i: constant for i, h in functions.items() if (constant := h.get_gradient_lipschitz_constant())}

    def compute_images(self, x: Array) -> list[Array]:
        return [block.apply_affine_map(x) for block in self.blocks]

    def apply_forward(self, direction: Array) -> list[Array]:
        """Return the change of each argument ``v_i``."""
        images = [direction if A is None else A.apply_forward(direction) for _, A, _ in self.blocks]
        return [z if fraction == 1 else fraction * z for z, fraction in zip(images, self.step_fractions, strict=True)]

    def apply_adjoint(self, duals: Sequence[Array]) -> Array:
        pairs = zip(self.blocks, duals, strict=True)
        return sum((block.apply_adjoint(y, self.x0) for block, y in pairs), self.x0 * 0)

    def measure_dual_norm(self, duals: Sequence[Array]) -> float:
        return sum(arrays.compute_inner(y, y / w) for y, w in zip(duals, self.row_weights, strict=True)) ** 0.5

    def measure_image_norm(self, images: Sequence[Array]) -> float:
        return sum(arrays.compute_inner(z, w * z) for z, w in zip(images, self.row_weights, strict=True)) ** 0.5

    def measure_residual_norm(self, residual: Array) -> float:
        return arrays.compute_inner(residual, arrays.divide_or_zero(residual, self.diagonal)) ** 0.5

    def shift_images(self, images: Sequence[Array], duals: Sequence[Array]) -> list[Array]:
        """Return the arguments ``v_i = z_i + y_i / sigma_i``."""
        rows = zip(images, duals, self._penalties, self.uses_gradient, strict=True)
        return [z if is_gradient else z + y / sigma for z, y, sigma, is_gradient in rows]

    def evaluate_block(self, index: int, v: Array) -> tuple[Array, Array]:
        """Return a point ``p`` and a subgradient of the outer function there."""
        h, sigma = self.blocks[index].outer_function, self._penalties[index]
        if self.uses_gradient[index]:
            return v, h.compute_subgradient(v)
        point = h.compute_prox(v, 1 / sigma)
        return point, sigma * (v - point)

    def evaluate_point(self, arguments: list[Array]) -> LagrangianPoint:
        points, duals = map(list, zip(*map(self.evaluate_block, range(len(arguments)), arguments), strict=True))
        return LagrangianPoint(arguments, points, duals, self.apply_adjoint(duals))

    def complete_duals(self, images: list[Array], duals: Sequence[Array | None]) -> list[Array]:
        """Replace each None by a subgradient. In a block without an operator, it is chosen to reduce the residual."""
        functions = [block.outer_function for block in self.blocks]
        is_free = [y is None and not h.traits.is_smooth for y, h in zip(duals, functions, strict=True)]
        rows = zip(functions, images, duals, strict=True)
        completed = [_compute_finite_subgradient(h, z) if y is None else y for h, z, y in rows]
        indices = [i for i, block in enumerate(self.blocks) if is_free[i] and block.A is None]
        if not indices:
            return completed
        residual = self.apply_adjoint(completed)
        dual_norm = max(self.measure_dual_norm(completed), self.measure_residual_norm(residual))
        self.set_rho(1e3 * arrays.divide_or_zero(dual_norm, self.measure_image_norm(images)) or 1.0)
        for i in indices * (1 if len(indices) == 1 else 3):  # Block coordinate ascent on the dual problem.
            if functions[i].traits.has_prox:
                y = self.evaluate_block(i, images[i] + (completed[i] - residual) / self._penalties[i])[1]
                residual, completed[i] = residual + self.blocks[i].apply_adjoint(y - completed[i], self.x0), y
        return completed


def _compute_finite_subgradient(h: Function, z: Array) -> Array:
    if h.traits.is_indicator:
        return z * 0
    xp, subgradient = arrays.get_namespace(z), h.compute_subgradient(z)
    return xp.where(xp.isfinite(subgradient), subgradient, xp.zeros_like(subgradient))


def _equilibrate_blocks(blocks: list[ComposedTerm], x: Array) -> tuple[list[Array], list[Array]]:
    """Return row and column weights that give each block the same share of the diagonal, in any units of ``x``."""
    operators = {i: A for i, (_, A, _) in enumerate(blocks) if A is not None}
    squared_matrices = {
        i: square_entries(A.matrix)
        for i, A in operators.items()
        if A.matrix is not None and get_backend(x).is_host and blocks[i].outer_function.traits.is_separable
    }
    xp, diagonal = arrays.get_namespace(x), abs(x) * 0 + 1
    weights: dict[int, tuple[Array, Array]] = {}
    for _ in range(3 if operators else 0):
        for i, A in operators.items():
            if i in squared_matrices:
                row_sums = squared_matrices[i] @ np.ravel(1 / diagonal)
                if blocks[i].outer_function.traits.is_smooth:  # Its curvature sets the units, so tiny rows stay tiny.
                    row_sums = np.maximum(row_sums, 1e-2 * row_sums.mean())
                rows = _compute_row_weights(row_sums, blocks[i].b)
                weights[i] = _normalize_weights(rows.reshape(A.dimsd), rows @ squared_matrices[i], diagonal)
            else:
                weights[i] = _normalize_weights(1.0, arrays.cast_like(A.column_norms, x) ** 2, diagonal)
        diagonal = sum(columns for _, columns in weights.values()) / len(weights)
        diagonal = xp.where(diagonal > 0, diagonal, arrays.compute_nonnegative_max(diagonal) or 1.0)
    for i, (h, operator, _) in enumerate(blocks):
        if operator is None:
            is_entrywise = h.traits.is_separable and bool(operators)
            weights[i] = (diagonal,) * 2 if is_entrywise else _normalize_weights(1.0, diagonal * 0 + 1, diagonal)
    return [weights[i][0] for i in range(len(blocks))], [weights[i][1] for i in range(len(blocks))]


def _compute_row_weights(squared_norms: Floats, b: Array) -> Floats:
    """Normalize the rows, except those that are negligible next to their offset, such as rounding errors."""
    squared_offsets = np.ravel(abs(b) ** 2) + np.zeros_like(squared_norms)
    if (is_typical := (squared_norms > 0) & (squared_offsets > 0)).any():
        typical_ratio = np.median(squared_offsets[is_typical] / squared_norms[is_typical])
        squared_norms = squared_norms + 1e-2 * squared_offsets / typical_ratio
    return 1 / np.where(squared_norms > 0, squared_norms, squared_norms.max() or 1.0)


def _normalize_weights(rows: Array, columns: Array, diagonal: Array) -> tuple[Array, Array]:
    columns = arrays.get_namespace(diagonal).reshape(columns, diagonal.shape)
    share = arrays.sum_entries(columns / diagonal) / math.prod(diagonal.shape) or 1.0
    return rows / share, columns / share
