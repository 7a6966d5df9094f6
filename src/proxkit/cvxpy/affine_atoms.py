"""The table of CVXPY's affine atoms. Each row builds an `AffineExpression` from those of the arguments."""

import itertools
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine import add_expr, binary_operators, concatenate, diag, hstack, index, promote, vstack, wraps
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.trace import Trace
from cvxpy.atoms.affine.unary_operators import NegExpression

from proxkit.core.types import Floats, Indices
from proxkit.cvxpy.affine_expression import AffineExpression, add_expressions, concatenate_expressions, make_indices
from proxkit.linalg.kkt.base import Matrix

type Translate = Callable[[Any], AffineExpression]


def evaluate_matrix(constant: Any) -> Matrix:
    """The value of a constant expression, in double precision. A sparse matrix stays sparse."""
    value = constant.value if getattr(constant, "sparse_idx", None) is None else constant.value_sparse
    if constant.parameters():
        value = deepcopy(value)  # It may be mutated before a dual is read.
    if not sp.issparse(value):
        return np.asarray(value, float).reshape(constant.shape)
    if constant.ndim != 2:
        return value.toarray().astype(float).reshape(constant.shape)
    return (
        value if isinstance(value, sp.csr_array | sp.csc_array) and value.dtype == float else sp.csr_array(value) * 1.0
    )


def evaluate_constant(constant: Any) -> Floats:
    return value if isinstance(value := evaluate_matrix(constant), np.ndarray) else value.toarray()


def label_reduction(atom: Any) -> Indices:
    """For each entry of the argument of a reduction along ``atom.axis``, the flat index of its result."""
    shape = atom.args[0].shape
    if atom.axis is None or not shape:
        return np.zeros(atom.args[0].size, int)
    axes = np.atleast_1d(atom.axis) % len(shape)
    reduced_shape = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return np.broadcast_to(make_indices(reduced_shape), shape).ravel()


def _translate_rearrangement(atom: Any, translate: Translate) -> AffineExpression:
    """An atom that moves entries, and may insert zeros, does the same to their 1-based positions."""
    arguments = list(map(translate, atom.args))
    starts = itertools.accumulate((z.size for z in arguments), initial=1)
    positions = [np.asarray(start + make_indices(z.shape)) for z, start in zip(arguments, starts, strict=False)]
    indices = np.asarray(atom.numeric(positions)).astype(np.intp).reshape(atom.shape) - 1
    entries = concatenate_expressions(arguments)
    return entries.select(indices) if indices.min() >= 0 else entries.select(indices.clip(0)).scale(indices >= 0)


def _translate_elementwise_product(atom: Any, translate: Translate) -> AffineExpression:
    constant, other = atom.args if atom.args[0].is_constant() else atom.args[::-1]
    return translate(other).broadcast(atom.shape).scale(np.broadcast_to(evaluate_constant(constant), atom.shape))


def _translate_quotient(atom: Any, translate: Translate) -> AffineExpression:
    if not (divisor := evaluate_constant(atom.args[1])).all():
        raise ValueError(f"the divisor {atom.args[1]} has an entry that is zero")
    return translate(atom.args[0]).broadcast(atom.shape).scale(np.broadcast_to(1 / divisor, atom.shape))


def _translate_matrix_product(atom: Any, translate: Translate) -> AffineExpression:
    left, right = atom.args
    if not (left.ndim and right.ndim):
        return _translate_elementwise_product(atom, translate)
    if max(left.ndim, right.ndim) > 2:
        return _translate_by_jacobian(atom, translate)
    if left.is_constant():
        matrix = evaluate_matrix(left)
        return translate(right).premultiply(matrix if left.ndim == 2 else matrix[None]).reshape(atom.shape)
    matrix = evaluate_matrix(right)
    product = translate(left).transpose().premultiply(matrix.T if right.ndim == 2 else matrix[None])
    return product.transpose().reshape(atom.shape)


def _translate_trace(atom: Any, translate: Translate) -> AffineExpression:
    diagonals = translate(atom.args[0]).select(make_indices(atom.args[0].shape).diagonal(0, -2, -1))
    return diagonals.sum_groups(np.arange(atom.size).repeat(diagonals.shape[-1]), atom.shape)


def _translate_by_jacobian(atom: Any, translate: Translate) -> AffineExpression:
    """Use CVXPY's own coefficients, which ``grad`` returns transposed and in Fortran order."""
    placeholders = [
        cp.Constant(evaluate_constant(arg)) if arg.is_constant() else cp.Variable(arg.shape, value=np.zeros(arg.shape))
        for arg in atom.args
    ]
    copy = atom.copy(placeholders)
    jacobians, summands = copy.grad, [AffineExpression((), evaluate_constant(copy))]
    for argument, placeholder in zip(atom.args, placeholders, strict=True):
        if not argument.is_constant():
            jacobian = jacobians[placeholder]
            matrix = sp.csr_array(jacobian.T if sp.issparse(jacobian) else np.reshape(jacobian, (1, 1)))
            image = translate(argument).transpose().reshape((-1,)).premultiply(matrix)
            summands.append(image.reshape(atom.shape[::-1]).transpose())
    return add_expressions(summands)


_REARRANGEMENTS = (
    index.index, index.special_index, cp.transpose, cp.reshape, promote.Promote, cp.broadcast_to, hstack.Hstack,
    vstack.Vstack, concatenate.Concatenate, diag.diag_vec, diag.diag_mat, cp.upper_tri,
)  # fmt: skip
_AFFINE_ATOMS: dict[type, Callable[[Any, Translate], AffineExpression]] = {
    add_expr.AddExpression: lambda atom, translate: add_expressions(list(map(translate, atom.args))),
    NegExpression: lambda atom, translate: translate(atom.args[0]).scale(-1.0),
    Sum: lambda atom, translate: translate(atom.args[0]).sum_groups(label_reduction(atom), atom.shape),
    Trace: _translate_trace,
    binary_operators.multiply: _translate_elementwise_product,
    binary_operators.DivExpression: _translate_quotient,
    binary_operators.MulExpression: _translate_matrix_product,
    **dict.fromkeys(_REARRANGEMENTS, _translate_rearrangement),
    **dict.fromkeys((*wraps.Wrap.__subclasses__(), cp.real, cp.conj), lambda atom, translate: translate(atom.args[0])),
    cp.imag: lambda atom, translate: translate(atom.args[0]).scale(0.0),  # The problem is real by now.
}


def is_affine_atom(expression: Any) -> bool:
    """``cumsum`` is left to CVXPY's canonicalizer, whose auxiliary variables keep the matrix sparse."""
    return isinstance(expression, AffAtom) and not isinstance(expression, cp.cumsum)


def translate_affine_atom(atom: Any, translate: Translate) -> AffineExpression:
    return _AFFINE_ATOMS.get(type(atom), _translate_by_jacobian)(atom, translate)
