"""Translation of any DCP expression to an affine one, with epigraph variables for its nonlinear atoms."""

from collections.abc import Callable, Container, Hashable
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.reductions.dcp2cone.canonicalizers import CANON_METHODS

from proxkit.cvxpy.affine_atoms import evaluate_constant, is_affine_atom, translate_affine_atom
from proxkit.cvxpy.affine_expression import AffineExpression, Triplets, make_indices, make_variable
from proxkit.cvxpy.model import Model, UnsupportedExpressionError


class GenerationalCache:
    """Keeps the entries that the current or the previous solve used. ``owner`` keeps an ``id`` in a key unique."""

    def __init__(self) -> None:
        self._current: dict[Hashable, tuple[Any, Any]] = {}
        self._previous: dict[Hashable, tuple[Any, Any]] = {}

    def start_generation(self) -> None:
        self._previous, self._current = self._current, {}

    def get_value(self, key: Hashable) -> Any:
        if (entry := self._current.get(key) or self._previous.get(key)) is None:
            return None
        self._current[key] = entry
        return entry[1]

    def set_value(self, key: Hashable, owner: Any, value: Any) -> None:
        self._current[key] = owner, value


def is_symmetric_variable(variable: Any) -> bool:
    return any(variable.attributes[name] for name in ("symmetric", "PSD", "NSD"))


class ExpressionTranslator:
    """Fills ``model``. ``cache`` keeps, between solves, the affine subtrees that have no parameter."""

    def __init__(self, variables: list[Any], cache: GenerationalCache) -> None:
        self.model, self._cache = Model(0), cache
        self.pending_constraints: list[Any] = []  # The domains of variables, and the epigraphs of atoms.
        self._translations: dict[int, tuple[Any, AffineExpression]] = {}
        self._uncacheable_count = 0
        self.variables = {variable.id: self._add_variable(variable) for variable in variables}

    def translate(self, expression: Any) -> AffineExpression:
        if isinstance(expression, cp.Variable) and expression.id in self.variables:
            return self.variables[expression.id]
        if (cached := self._cache.get_value(id(expression))) is not None:
            return cached
        if id(expression) not in self._translations:
            count_before, result = self._uncacheable_count, self._translate_node(expression)
            if count_before == self._uncacheable_count and not expression.parameters():
                self._cache.set_value(id(expression), expression, result)
                return result
            self._translations[id(expression)] = expression, result
        self._uncacheable_count += 1
        return self._translations[id(expression)][1]

    def _translate_node(self, expression: Any) -> AffineExpression:
        if 0 in expression.shape:
            raise UnsupportedExpressionError(f"{expression} has no entries")
        if expression.is_constant():
            return AffineExpression((), evaluate_constant(expression))
        if is_affine_atom(expression):
            return translate_affine_atom(expression, self.translate)
        self._uncacheable_count += 1
        if isinstance(expression, cp.Variable):
            return self._add_variable(expression)
        return self.translate(self.canonicalize_atom(expression)).reshape(expression.shape)

    def canonicalize_atom(self, atom: Any) -> Any:
        """Return the expression by which CVXPY replaces ``atom``, and queue the constraints that define it."""
        if (canonicalize := CANON_METHODS.get(type(atom))) is None:
            raise UnsupportedExpressionError(f"{type(atom).__name__} has no canonicalizer of its own")
        arguments = list(map(self._make_affine_argument, atom.args))
        try:
            with np.errstate(all="ignore"):  # Some evaluate the atom at the current values of the variables.
                replacement, constraints = canonicalize(atom, arguments)
        except ValueError as error:  # That value is NaN, or the canonicalizer needs a conic solver's context.
            raise UnsupportedExpressionError(str(error)) from error
        self.pending_constraints += constraints
        return replacement

    def _make_affine_argument(self, argument: Any) -> Any:
        if not isinstance(argument, cp.Expression):  # The arguments of an indicator are constraints.
            return argument
        if argument.is_constant():
            return cp.Constant(argument.value) if argument.args else argument
        if argument.is_affine():
            return argument
        placeholder = cp.Variable(argument.shape)
        self._translations[id(placeholder)] = placeholder, self.translate(argument)
        return placeholder

    def _add_variable(self, variable: Any) -> AffineExpression:
        if not variable.size:
            raise UnsupportedExpressionError(f"{variable} has no entries")
        first_column = self.model.width
        self.pending_constraints += variable.domain
        support = np.diag_indices(variable.shape[0]) if variable.attributes["diag"] else variable.sparse_idx
        if support is None:
            self.model.width += variable.size
            if is_symmetric_variable(variable) and variable.shape[-1] > 1:
                self.model.symmetric_columns[first_column] = first_column + make_indices(variable.shape)
            return make_variable(first_column, variable.shape)
        columns, values = np.zeros(variable.shape, int), np.zeros(variable.shape)
        columns[support], values[support] = first_column + np.arange(len(support[0])), 1.0
        self.model.width += len(support[0])
        return AffineExpression((Triplets(None, columns.ravel(), values.ravel()),), np.zeros(variable.shape))


def split_nonlinear_atoms(
    expression: Any, inner_ids: Container[int] = ()
) -> tuple[AffineExpression, list[tuple[Any, slice]]]:
    """Write ``expression`` as an affine function of its outermost nonlinear atoms and its largest affine subtrees.

    Return that function, and each such leaf with the columns that represent it. An affine atom whose id is in
    ``inner_ids`` is not a leaf.
    """
    leaves: list[tuple[Any, slice]] = []
    translations: dict[int, AffineExpression] = {}

    def translate_node(node: Any, translate: Callable[[Any], AffineExpression]) -> AffineExpression:
        if 0 in node.shape:
            raise UnsupportedExpressionError(f"{node} has no entries")
        if node.is_constant():
            return AffineExpression((), evaluate_constant(node))
        if is_affine_atom(node) and (id(node) in inner_ids or not node.is_affine()):
            return translate_affine_atom(node, translate)
        start = leaves[-1][1].stop if leaves else 0
        leaves.append((node, slice(start, start + node.size)))
        return make_variable(start, node.shape)

    def translate_once(node: Any) -> AffineExpression:
        if id(node) not in translations:
            translations[id(node)] = translate_node(node, translate_once)
        return translations[id(node)]

    return translate_once(expression), leaves
