"""Recognition of ``sum(logistic(z) - y * z)`` and ``sum(exp(z) - y * z)`` as one loss, which the path engine needs."""

from typing import Any

import cvxpy as cp
import numpy as np

from proxkit.core.types import Floats
from proxkit.cvxpy.affine_atoms import is_affine_atom
from proxkit.cvxpy.affine_expression import compress_uniform
from proxkit.cvxpy.composition import are_matrices_equal
from proxkit.cvxpy.expressions import ExpressionTranslator
from proxkit.cvxpy.model import FunctionTerm
from proxkit.losses.logistic import Softplus
from proxkit.losses.poisson import LogPoisson


def find_predictor_path(root: Any, predictor: Any, translator: ExpressionTranslator) -> list[Any]:
    """The nodes from the affine tree ``root`` down to a copy of ``predictor``, or an empty list."""
    if type(root) is type(predictor) and root.shape == predictor.shape:
        first, second, width = translator.translate(root), translator.translate(predictor), translator.model.width
        is_offset_equal = np.array_equal(first.offset, second.offset)
        if is_offset_equal and are_matrices_equal(first.convert_to_matrix(width), second.convert_to_matrix(width)):
            return [root]
    for child in root.args if is_affine_atom(root) and not root.is_constant() else ():
        if path := find_predictor_path(child, predictor, translator):
            return [root, *path]
    return []


def add_likelihood(atom: Any, weights: Floats, slopes: Floats, translator: ExpressionTranslator) -> bool:
    """Add ``sum(weights * atom + slopes * z)`` for the argument ``z``, if the slopes are minus valid targets."""
    if np.ndim(weight := compress_uniform(weights)) or not weight:
        return False
    z, targets = translator.translate(atom.args[0]), -slopes / weight
    if type(atom) is cp.exp and targets.min() >= 0:
        term = FunctionTerm(weight * LogPoisson(targets), z)
    elif type(atom) is cp.logistic and np.isin(targets, (0, 1)).all():
        term = FunctionTerm(weight * Softplus(), z.scale(1 - 2 * targets))
    else:
        return False
    translator.model.function_terms.append(term)
    translator.model.has_exponential_terms = True
    return True
