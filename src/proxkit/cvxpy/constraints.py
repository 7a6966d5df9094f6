"""The table of CVXPY's constraints. Each row adds one to the model, and returns the reader of its dual value."""

import math
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy import constraints

from proxkit.catalog.sets import L1Ball, L2Ball
from proxkit.catalog.spectral import PSDCone
from proxkit.core.types import Array, Floats
from proxkit.cvxpy.affine_atoms import evaluate_constant, label_reduction
from proxkit.cvxpy.affine_expression import AffineExpression, Triplets, concatenate_expressions, make_indices
from proxkit.cvxpy.expressions import ExpressionTranslator, split_nonlinear_atoms
from proxkit.cvxpy.model import ConeRows, DualReader, FunctionTerm, Model, RowBounds, UnsupportedExpressionError
from proxkit.cvxpy.objective_atoms import add_symmetric_function, is_euclidean_norm, translate_magnitudes

_ROUNDING_RTOL = 1e-13
_MAX_BALL_COUNT = 6  # Each ball is a term of its own, whereas all cones share one.


def add_constraints(user_constraints: list[Any], translator: ExpressionTranslator) -> None:
    """Add the user's constraints, then those that variables and epigraphs imply."""
    model = translator.model
    for constraint in user_constraints:
        if constraint.id not in model.dual_readers:
            model.dual_readers[constraint.id] = _add_constraint(constraint, translator)
    while translator.pending_constraints:
        _add_constraint(translator.pending_constraints.pop(), translator)
    for columns in model.symmetric_columns.values():
        first, second = np.triu_indices(columns.shape[-1], 1)
        upper, lower = columns[..., first, second].ravel(), columns[..., second, first].ravel()
        parts = Triplets(None, upper, np.ones(len(upper))), Triplets(None, lower, -np.ones(len(upper)))
        model.row_bounds.append(RowBounds(AffineExpression(parts, np.zeros(len(upper))), 0.0, 0.0))


def _add_constraint(constraint: Any, translator: ExpressionTranslator) -> DualReader:
    if _is_redundant(constraint):
        return lambda _: _format_dual(np.zeros(constraint.shape), constraint.shape)
    if (rule := _CONSTRAINTS.get(type(constraint))) is None:
        raise UnsupportedExpressionError(f"{type(constraint).__name__} is not a linear, second-order or PSD constraint")
    return rule(constraint, translator)


def _is_redundant(constraint: Any) -> bool:
    """Whether a comparison is empty, or has no variable and holds within CVXPY's tolerance for rounding errors."""
    if not isinstance(constraint, constraints.Inequality | constraints.Equality):
        return False
    return not constraint.size or (not constraint.variables() and bool(constraint.value()))


def _add_symmetric_comparison(constraint: Any, translator: ExpressionTranslator) -> DualReader:
    """A symmetric expression determines only the symmetric part of its dual value, which is what CVXPY returns."""
    reader = _add_comparison(constraint, translator)
    if len(constraint.shape) != 2 or constraint.shape[0] != constraint.shape[1] or not constraint.expr.is_symmetric():
        return reader
    return lambda get_multiplier: ((dual := reader(get_multiplier)) + dual.T) / 2


def _format_dual(values: Array, shape: tuple[int, ...]) -> Array:
    return np.reshape(values, shape) if shape else float(np.ravel(values)[0])


def _add_bounds(z: AffineExpression, lower: Array, upper: Array, sign: float, model: Model) -> DualReader:
    model.row_bounds.append(bounds := _relax_constant_rows(RowBounds(z, lower, upper), model.width))
    return lambda get_multiplier: _format_dual(sign * get_multiplier(bounds), z.shape)


def _relax_constant_rows(bounds: RowBounds, width: int) -> RowBounds:
    """Remove the bounds of each row that has no variable and violates them by a rounding error, as in 0 = 1e-17."""
    z, nearest = bounds.argument, np.clip(bounds.argument.offset, bounds.lower, bounds.upper)
    violations, scale = abs(nearest - z.offset), np.max(abs(nearest), where=np.isfinite(nearest), initial=0.0)
    if not np.any(is_relaxed := (violations > 0) & (violations <= _ROUNDING_RTOL * scale)):
        return bounds
    is_relaxed = is_relaxed & (abs(z.convert_to_matrix(width)).sum(axis=1).reshape(z.shape) == 0)
    return RowBounds(z, np.where(is_relaxed, -math.inf, bounds.lower), np.where(is_relaxed, math.inf, bounds.upper))


def _add_comparison(constraint: Any, translator: ExpressionTranslator) -> DualReader:
    """A constant side becomes the bound, so that the other side keeps its matrix."""
    (left, right), is_equation = constraint.args, isinstance(constraint, constraints.Equality)
    if right.is_constant() and not left.is_affine() and (reader := _add_sublevel_set(constraint, translator)):
        return reader
    if left.is_constant() and not right.is_constant():
        z, bound = translator.translate(right).broadcast(constraint.shape), evaluate_constant(left)
        return _add_bounds(z, bound, bound if is_equation else math.inf, -1.0, translator.model)
    side, bound = (left, evaluate_constant(right)) if right.is_constant() else (constraint.expr, np.zeros(()))
    z = translator.translate(side).broadcast(constraint.shape)
    return _add_bounds(z, bound if is_equation else -math.inf, bound, 1.0, translator.model)


def _add_sublevel_set(constraint: Any, translator: ExpressionTranslator) -> DualReader | None:
    """Add ``factor * norm + constant <= level`` as a box or a ball, which needs no epigraph variable."""
    combination, leaves = split_nonlinear_atoms(constraint.args[0])
    if len(leaves) != 1 or leaves[0][0].size != constraint.size or combination.size != constraint.size:
        return None
    atom, selection = leaves[0][0], combination.selection
    if selection is None or (selection.columns != np.arange(atom.size)).any() or selection.values.min() <= 0:
        return None
    levels = np.broadcast_to(evaluate_constant(constraint.args[1]) - combination.offset, constraint.shape)
    if not (levels.min() > 0 and levels.max() < math.inf):
        return None
    add_set = _add_box if type(atom) in (cp.abs, cp.norm_inf) else _add_ball
    if (reader := add_set(atom, levels.ravel() / selection.values, translator)) is None:
        return None
    return lambda get_multiplier: _format_dual(reader(get_multiplier) / selection.values, constraint.shape)


def _add_box(atom: Any, radii: Floats, translator: ExpressionTranslator) -> DualReader:
    z = translator.translate(atom.args[0]).reshape((-1,))
    labels = np.arange(z.size) if type(atom) is cp.abs else label_reduction(atom)
    translator.model.row_bounds.append(bounds := RowBounds(z, -radii[labels], radii[labels]))
    return lambda get_multiplier: np.bincount(labels, abs(get_multiplier(bounds)))


def _add_ball(atom: Any, levels: Floats, translator: ExpressionTranslator) -> DualReader | None:
    """The dual value is the dual norm of the multiplier, times the derivative of the radius in the level."""
    if atom.size > 1 or len(translator.model.function_terms) >= _MAX_BALL_COUNT:
        return None
    radius, derivative = levels.item(), 1.0
    if type(atom) is cp.quad_over_lin and atom.args[1].is_constant() and evaluate_constant(atom.args[1]).item() > 0:
        radius = math.sqrt(radius * evaluate_constant(atom.args[1]).item())
        derivative = radius / (2 * levels.item())
    elif not (type(atom) is cp.norm1 or is_euclidean_norm(atom)):
        return None
    if type(atom) is cp.norm1:
        term, dual_order = FunctionTerm(L1Ball(radius), translator.translate(atom.args[0]), is_even=True), math.inf
    else:
        term, dual_order = FunctionTerm(L2Ball(radius), translate_magnitudes(atom.args[0], translator)[0], True), 2
    translator.model.function_terms.append(term)
    return lambda get_multiplier: derivative * np.linalg.norm(get_multiplier(term), dual_order)


def _make_sign_rule(lower: float, upper: float, sign: float) -> Callable[[Any, ExpressionTranslator], DualReader]:
    return lambda constraint, translator: _add_bounds(
        translator.translate(constraint.args[0]), lower, upper, sign, translator.model
    )


def _add_second_order_cones(constraint: Any, translator: ExpressionTranslator) -> DualReader:
    heads, tails = map(translator.translate, constraint.args)
    tail_indices = heads.size + make_indices(tails.shape)
    tail_indices = (tail_indices.T if constraint.axis == 0 else tail_indices).reshape(heads.size, -1)
    rows = concatenate_expressions([heads, tails]).select(np.column_stack([np.arange(heads.size), tail_indices]))
    translator.model.cone_rows.append(cones := ConeRows(rows))
    return lambda get_multiplier: -get_multiplier(cones)


def _add_semidefinite_cones(constraint: Any, translator: ExpressionTranslator) -> DualReader:
    z = translator.translate(constraint.args[0])
    batch = make_indices(z.shape).reshape(-1, *z.shape[-2:])
    terms = [add_symmetric_function(PSDCone(), z.select(indices), translator.model) for indices in batch]

    def read_dual(get_multiplier: Callable[[Any], Floats]) -> Floats:
        multipliers = np.reshape(list(map(get_multiplier, terms)), z.shape)
        return -(multipliers + multipliers.mT) / 2

    return read_dual


_CONSTRAINTS: dict[type, Callable[[Any, ExpressionTranslator], DualReader]] = {
    constraints.Inequality: _add_symmetric_comparison,
    constraints.Equality: _add_symmetric_comparison,
    constraints.Zero: _make_sign_rule(0.0, 0.0, 1.0),
    constraints.NonNeg: _make_sign_rule(0.0, math.inf, -1.0),
    constraints.NonPos: _make_sign_rule(-math.inf, 0.0, 1.0),
    constraints.SOC: _add_second_order_cones,
    constraints.PSD: _add_semidefinite_cones,
}
