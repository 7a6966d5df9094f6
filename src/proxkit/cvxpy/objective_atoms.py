"""The table of CVXPY's nonlinear atoms in an objective.

Each row adds ``sum(weights * atom)`` to the model as catalog functions, or returns False if it does not apply. By the
DCP rules, the weights of a convex atom are nonnegative and those of a concave atom nonpositive.
"""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power, PowerApprox
from cvxpy.atoms.pnorm import Pnorm, PnormApprox
from cvxpy.atoms.quad_form import QuadForm
from scipy.special import xlogy

from proxkit.catalog import entropic, maxima, spectral
from proxkit.catalog.piecewise import ReLU
from proxkit.core.types import Floats, Indices
from proxkit.cvxpy.affine_atoms import evaluate_constant, evaluate_matrix, label_reduction
from proxkit.cvxpy.affine_expression import AffineExpression, add_expressions, compress_uniform, is_range
from proxkit.cvxpy.expressions import ExpressionTranslator, split_nonlinear_atoms
from proxkit.cvxpy.likelihoods import add_likelihood, find_predictor_path
from proxkit.cvxpy.model import FunctionTerm, Model, NormTerm, QuadraticTerm, WeightedTerm
from proxkit.functions.base import Function
from proxkit.losses.hinge import SquaredHinge
from proxkit.losses.huber import Huber
from proxkit.losses.logistic import Softplus
from proxkit.losses.multinomial import SoftmaxLoss
from proxkit.losses.poisson import LogPoisson

type Rule = Callable[[Any, Floats, ExpressionTranslator], bool]


def add_objective(expression: Any, weights: Floats, translator: ExpressionTranslator) -> None:
    """Add ``sum(weights * expression)``."""
    combination, leaves = split_nonlinear_atoms(expression)
    losses = [leaf for leaf, _ in leaves if type(leaf) in (cp.logistic, cp.exp) and leaf.args[0].is_affine()]
    paths = (find_predictor_path(leaf, losses[0].args[0], translator) for leaf, _ in leaves if leaf.is_affine())
    if path := next(filter(None, paths), None) if len(losses) == 1 else None:
        combination, leaves = split_nonlinear_atoms(expression, set(map(id, path[:-1])))
    translator.model.constant += float(np.vdot(weights, combination.offset))
    gradient = combination.apply_adjoint(weights, leaves[-1][1].stop if leaves else 0)
    leaf_weights = {id(leaf): gradient[columns].reshape(leaf.shape) for leaf, columns in leaves}
    if path and add_likelihood(losses[0], leaf_weights[id(losses[0])], leaf_weights[id(path[-1])], translator):
        leaves = [(leaf, columns) for leaf, columns in leaves if leaf is not losses[0] and leaf is not path[-1]]
    for leaf, _ in leaves:
        rule = _OBJECTIVE_ATOMS.get(type(leaf))
        if rule is None or not rule(leaf, leaf_weights[id(leaf)], translator):
            _add_linear(translator.translate(leaf), leaf_weights[id(leaf)], translator.model)


def translate_magnitudes(argument: Any, translator: ExpressionTranslator) -> tuple[AffineExpression, Indices]:
    """Return ``z`` and ``labels`` such that entry i of ``argument`` has the magnitude ``|z[labels == i]|_2``.

    The square or the norm of a norm, such as the modulus of a complex number, then needs no epigraph.
    """
    if not argument.is_affine():
        combination, leaves = split_nonlinear_atoms(argument)
        atom, selection = leaves[0][0], combination.selection
        is_norm = len(leaves) == 1 and (is_euclidean_norm(atom) or type(atom) is cp.abs)
        if is_norm and selection is not None and not combination.offset.any() and (selection.values == 1).all():
            positions = np.argsort(selection.columns)
            if is_range(selection.columns[positions], atom.size):
                z, labels = translate_magnitudes(atom.args[0], translator)
                return z, positions[labels if type(atom) is cp.abs else label_reduction(atom)[labels]]
    return translator.translate(argument), np.arange(argument.size)


def is_euclidean_norm(expression: Any) -> bool:
    return isinstance(expression, Pnorm) and expression.p == 2


def add_symmetric_function(function: Function, z: AffineExpression, model: Model) -> FunctionTerm:
    """Add a spectral function of the symmetric part of the matrix ``z``."""
    selection = z.selection
    columns = None if selection is None else model.symmetric_columns.get(int(selection.columns[0]))
    if (
        selection is not None
        and np.array_equal(columns, selection.columns.reshape(z.shape))  # type: ignore[arg-type]
        and not np.ndim(factor := compress_uniform(selection.values))
        and factor
    ):
        del model.symmetric_columns[int(selection.columns[0])]  # The domain of the function enforces the symmetry.
        z = AffineExpression(z.parts, (z.offset + z.offset.T) / 2)
    else:
        z = add_expressions([z, z.transpose()]).scale(0.5)
    model.has_spectral_terms = True
    model.function_terms.append(term := FunctionTerm(function, z))
    return term


def _add_linear(z: AffineExpression, weights: Floats, model: Model) -> None:
    model.linear_terms.append(WeightedTerm(z, np.broadcast_to(weights, z.shape)))


def _add_function(
    function: Function, z: AffineExpression, weights: Floats, model: Model, is_even: bool = False
) -> bool:
    """Add a function that takes one weight for all entries."""
    if np.ndim(weight := compress_uniform(weights)):
        return False
    model.function_terms.append(FunctionTerm(abs(weight) * function, z, is_even))
    return True


def _expand_weights(atom: Any, weights: Floats) -> Floats:
    """One weight per entry of the argument of an elementwise atom or of a reduction."""
    return weights.ravel()[label_reduction(atom)] if hasattr(atom, "axis") else weights.ravel()


def _add_absolute_values(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    argument, weights = atom.args[0], _expand_weights(atom, weights)
    if argument.is_nonneg() and not argument.is_affine():
        add_objective(argument, weights.reshape(argument.shape), translator)
    else:
        translator.model.absolute_terms.append(WeightedTerm(translator.translate(argument), weights))
    return True


def _add_squares(argument: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if type(argument) is cp.maximum and len(argument.args) == 2 and not np.ndim(compress_uniform(weights)):
        inner, bound = argument.args
        if bound.is_constant() and not evaluate_constant(bound).any():
            margin = translator.translate(inner).broadcast(argument.shape).scale(-1.0).shift(1.0)
            return _add_function(SquaredHinge(), margin, weights, translator.model)
    z, labels = translate_magnitudes(argument, translator)
    translator.model.square_terms.append(WeightedTerm(z, weights[labels]))
    return True


def _add_power(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    return atom.p_used == 2 and _add_squares(atom.args[0], weights.ravel(), translator)


def _add_quad_over_lin(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if not atom.args[1].is_constant() or not (divisor := evaluate_constant(atom.args[1]).item()) > 0:
        return False
    return _add_squares(atom.args[0], _expand_weights(atom, weights) / divisor, translator)


def _add_quad_form(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if not atom.args[1].is_constant():
        return False
    matrix, z = evaluate_matrix(atom.args[1]), translator.translate(atom.args[0])
    diagonal = weights.item() * matrix.diagonal()
    nonzero_count = np.count_nonzero(matrix if isinstance(matrix, np.ndarray) else matrix.data)
    if nonzero_count == np.count_nonzero(diagonal) and diagonal.min() >= 0:
        translator.model.square_terms.append(WeightedTerm(z, diagonal))
    else:
        translator.model.quadratic_terms.append(QuadraticTerm(z, 2 * weights.item() * matrix))
    return True


def _add_euclidean_norms(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if is_applicable := is_euclidean_norm(atom):
        z, labels = translate_magnitudes(atom.args[0], translator)
        axis = atom.axis if isinstance(atom.axis, int) and atom.args[0].is_affine() else None
        translator.model.norm_terms.append(NormTerm(z, label_reduction(atom)[labels], weights.ravel(), axis))
    return is_applicable


def _add_positive_part(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    """``max(a, b) = b + max(a - b, 0)``, and ``min(a, b) = -max(-a, -b)``."""
    if len(atom.args) != 2:
        return False
    arguments = atom.args[::-1] if atom.args[0].is_constant() else atom.args
    first, second = (translator.translate(argument).broadcast(atom.shape) for argument in arguments)
    _add_linear(second, weights, translator.model)
    difference = add_expressions([first, second.scale(-1.0)])
    if np.ndim(compress_uniform(weights)):
        return _add_function(ReLU(), difference.scale(weights), np.ones(1), translator.model)
    return _add_function(ReLU(), difference.scale(1.0 if type(atom) is cp.maximum else -1.0), weights, translator.model)


def _add_largest(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    """The maximum, the minimum, the infinity norm, or the sum of the k largest entries."""
    argument, count = atom.args[0], getattr(atom, "k", 1)
    if atom.size > 1 or isinstance(count, cp.Expression) or count < 1:
        return False
    if type(atom) is cp.norm_inf or (type(atom) is cp.max and type(argument) is cp.abs):
        z = translator.translate(argument if type(atom) is cp.norm_inf else argument.args[0])
        return _add_function(maxima.LinfNorm(), z, weights, translator.model, is_even=True)
    z = translator.translate(argument).scale(-1.0 if type(atom) is cp.min else 1.0)
    return _add_function(maxima.SumLargest(min(count, z.size)), z, weights, translator.model)


def _add_sorted_magnitudes(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    """``dotsort(abs(z), ranks)``, where missing ranks are zero."""
    if type(atom.args[0]) is not cp.abs or (ranks := np.ravel(evaluate_constant(atom.args[1]))).min() < 0:
        return False
    z = translator.translate(atom.args[0].args[0])
    ranks = np.pad(np.sort(ranks)[::-1], (0, z.size - len(ranks)))
    return _add_function(maxima.SortedL1(ranks), z.select(np.arange(z.size)), weights, translator.model, is_even=True)


def _add_huber(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if not (delta := evaluate_constant(atom.M).item()):
        return False
    return _add_function(Huber(delta), translator.translate(atom.args[0]), 2 * weights, translator.model, is_even=True)


def _add_exponential_function(function: Function, z: AffineExpression, weights: Floats, model: Model) -> bool:
    model.has_exponential_terms = True
    return bool(weights.all()) and _add_function(function, z, weights, model)


def _make_exponential_rule(function: Function) -> Rule:
    return lambda atom, weights, translator: _add_exponential_function(
        function, translator.translate(atom.args[0]), weights, translator.model
    )


def _add_exp(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if not weights.all():
        return False
    z = translator.translate(atom.args[0]).shift(np.log(weights / weights.max()))
    return _add_exponential_function(LogPoisson(), z, weights.max(keepdims=True), translator.model)


def _add_log_sum_exp(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    z, model = translator.translate(atom.args[0]), translator.model
    if atom.size == 1:
        return _add_exponential_function(maxima.LogSumExp(), z, weights, model)
    rows = z.select(np.argsort(label_reduction(atom), kind="stable").reshape(atom.size, -1))
    if is_added := _add_exponential_function(SoftmaxLoss(np.zeros(atom.size, int)), rows, weights, model):
        _add_linear(rows, weights.max() * np.eye(1, rows.shape[1]), model)  # The loss subtracts the first column.
    return is_added


def _add_logarithm(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    z = translator.translate(atom.args[0]).shift(float(type(atom) is cp.log1p))
    if not _add_exponential_function(entropic.LogBarrier(), z, weights, translator.model):
        _add_exponential_function(entropic._WeightedLogBarrier(abs(weights)), z, np.ones(1), translator.model)
    return True


def _add_divergence(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    """``kl_div(p, q) = p log(p / q) - p + q`` with one constant argument; ``rel_entr`` lacks the linear terms."""
    p, q = (translator.translate(argument).broadcast(atom.shape) for argument in atom.args)
    model = translator.model
    if not p.parts and p.offset.min() >= 0:
        if not _add_exponential_function(entropic.Poisson(p.offset), q, weights, model):
            return False
        model.constant += float(np.vdot(weights, xlogy(p.offset, p.offset) - p.offset))
    elif (
        q.parts
        or q.offset.min() <= 0
        or not _add_exponential_function(entropic.KullbackLeibler(q.offset), p, weights, model)
    ):
        return False
    if type(atom) is cp.rel_entr:
        _add_linear(add_expressions([p, q.scale(-1.0)]), weights, model)
    return True


def _make_spectral_rule(function: Function, is_even: bool) -> Rule:
    def add_spectral_function(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
        translator.model.has_spectral_terms = True
        z = translator.translate(atom.args[0])
        return len(z.shape) == 2 and _add_function(function, z, weights, translator.model, is_even)

    return add_spectral_function


def _add_log_det(atom: Any, weights: Floats, translator: ExpressionTranslator) -> bool:
    if weight := abs(weights.item()):
        add_symmetric_function(weight * spectral.NegativeLogDet(), translator.translate(atom.args[0]), translator.model)
    return bool(weight)


_OBJECTIVE_ATOMS: dict[type, Rule] = {
    cp.abs: _add_absolute_values,
    cp.norm1: _add_absolute_values,
    Power: _add_power,
    PowerApprox: _add_power,
    cp.quad_over_lin: _add_quad_over_lin,
    QuadForm: _add_quad_form,
    Pnorm: _add_euclidean_norms,
    PnormApprox: _add_euclidean_norms,
    cp.maximum: _add_positive_part,
    cp.minimum: _add_positive_part,
    cp.max: _add_largest,
    cp.min: _add_largest,
    cp.norm_inf: _add_largest,
    cp.sum_largest: _add_largest,
    cp.dotsort: _add_sorted_magnitudes,
    HuberAtom: _add_huber,
    cp.logistic: _make_exponential_rule(Softplus()),
    cp.entr: _make_exponential_rule(entropic.NegativeEntropy()),
    cp.exp: _add_exp,
    cp.log_sum_exp: _add_log_sum_exp,
    cp.log: _add_logarithm,
    cp.log1p: _add_logarithm,
    cp.kl_div: _add_divergence,
    cp.rel_entr: _add_divergence,
    cp.normNuc: _make_spectral_rule(spectral.Nuclear(), is_even=True),
    cp.sigma_max: _make_spectral_rule(spectral.SpectralNorm(), is_even=True),
    cp.lambda_max: _make_spectral_rule(spectral.LargestEigenvalue(), is_even=False),
    cp.log_det: _add_log_det,
}
