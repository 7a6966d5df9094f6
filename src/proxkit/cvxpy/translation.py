"""Translation of a real DCP problem to an objective for `minimize`, and of a result back to CVXPY's values."""

import math
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from proxkit.core.types import Array, Floats
from proxkit.cvxpy.affine_expression import AffineExpression
from proxkit.cvxpy.assembly import assemble_model
from proxkit.cvxpy.bounds import AssembledTerm
from proxkit.cvxpy.constraints import add_constraints
from proxkit.cvxpy.expressions import ExpressionTranslator, GenerationalCache, is_symmetric_variable
from proxkit.cvxpy.model import Model
from proxkit.cvxpy.objective_atoms import add_objective
from proxkit.functions.base import Function
from proxkit.functions.constant import Constant
from proxkit.functions.decomposition import sum_functions


class Translation(NamedTuple):
    objective: Function
    shape: tuple[int, ...]
    terms: list[AssembledTerm]
    model: Model
    variables: dict[int, AffineExpression]  # By the id of each variable.

    def extract_value(self, variable: Any, x: Floats) -> Array:
        selection = self.variables[variable.id].selection
        assert selection is not None
        value = (selection.values * x.ravel()[selection.columns]).reshape(variable.shape)
        if variable.attributes["diag"]:
            return sp.diags_array(value.diagonal(), format="csr")
        return (value + value.mT) / 2 if is_symmetric_variable(variable) else value


def translate_problem(problem: Any, cache: GenerationalCache) -> Translation:
    """Translate at the current values of the parameters, or raise `UnsupportedExpressionError`."""
    cache.start_generation()
    variables = problem.variables()
    translator = ExpressionTranslator(variables, cache)
    expression, sign = problem.objective.expr, -1.0 if isinstance(problem.objective, cp.Maximize) else 1.0
    add_objective(expression, np.full(expression.shape, sign), translator)
    add_constraints(problem.constraints, translator)
    model, shape = translator.model, variables[0].shape
    terms, shape = assemble_model(model, shape if shape and math.prod(shape) == model.width else (model.width,), cache)
    functions = [f for term in terms for f in term.function.terms if not isinstance(f, Constant) or f.value]
    return Translation(sum_functions(functions), shape, terms, model, translator.variables)
