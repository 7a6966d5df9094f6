"""Auxiliary problems whose solutions prove that a problem is infeasible or unbounded. Both always have a solution."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.engines.interior_point.cones import Cones
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.problem import QuadraticTerm, RowBlocks, StandardForm

_MIN_RELATIVE_SLOPE = 1e-7


def build_feasibility_problem(form: StandardForm) -> StandardForm | None:
    """Minimize the total violation. A positive lower bound is a Farkas certificate. None if there is no constraint."""
    terms = [penalty for term in form.terms if (penalty := term.build_domain_penalty()) is not None]
    if not terms:
        return None
    A, (row_count, column_count) = form.A, form.A.shape
    if not (constraints := [term for term in terms if isinstance(term, Cones)]):
        return StandardForm(A, QuadraticTerm(None, np.zeros(column_count)), tuple(terms))
    # Copy each head to a new row, and add one nonnegative variable to all of them.
    heads = np.concatenate([term.rows[term.heads] for term in constraints])
    head_rows = sp.vstack([sp.csr_array(block) for block in A.blocks], "csr")[heads]
    parts = [[A.sparse_block, None], [head_rows, np.ones((len(heads), 1))], [None, np.ones((1, 1))]]
    A = RowBlocks((np.pad(block, ((0, 0), (0, 1))) for block in A.dense_blocks), sp.block_array(parts, format="csr"))
    terms = [term for term in terms if not isinstance(term, Cones)]
    for term in constraints:
        rows = term.rows.copy()
        rows[term.heads] = row_count + np.arange(len(term.heads))
        terms.append(replace(term, rows=rows))
        row_count += len(term.heads)
    terms.append(Pieces(np.array([row_count]), *np.array([[0.0], [-np.inf], [1.0], [0.0]])))
    return StandardForm(A, QuadraticTerm(None, np.zeros(column_count + 1)), tuple(terms))


def build_recession_problem(form: StandardForm) -> StandardForm:
    """Minimize the asymptotic slope over the directions in the unit box along which the quadratic is linear."""
    P, q, F, A = form.quadratic.P, form.quadratic.q, form.quadratic.F, form.A
    dense = [matrix for matrix in (P, F) if isinstance(matrix, np.ndarray)]
    sparse = [A.sparse_block, *([P] if sp.issparse(P) else []), sp.eye_array(len(q), format="csr")]
    extended, shift = RowBlocks([*dense, *A.dense_blocks], sp.vstack(sparse, "csr")), sum(map(len, dense))
    terms = [replace(term.build_recession_term(), rows=term.rows + shift) for term in form.terms]
    box = np.arange(extended.shape[0] - len(q), extended.shape[0])
    equations = np.concatenate([np.arange(shift), np.arange(shift + A.shape[0], box[0])])
    parameters = [[0.0, 1.0, -1.0], [-np.inf, 0.0, -np.inf], [np.inf, np.inf, 0.0], [0.0, 0.0, 0.0]]
    counts = len(equations), len(q), len(q)
    terms.append(Pieces(np.concatenate([equations, box, box]), *np.repeat(parameters, counts, axis=1)))
    return StandardForm(extended, QuadraticTerm(None, q), tuple(terms))


def is_descent_ray(recession_form: StandardForm, direction: Floats) -> bool:
    """Whether the slope along ``direction`` is clearly negative, and its constraints hold to rounding error."""
    A, q = recession_form.A, recession_form.quadratic.q
    z, row_sizes = A.apply_forward(direction), A.magnitudes.apply_forward(np.full(len(q), np.abs(direction).max()))
    slope, magnitude = float(q @ direction), float(np.abs(q) @ np.abs(direction))
    for term in recession_form.terms:
        value, violations = term.evaluate(term.compute_arguments(z))
        sizes = row_sizes[term.rows] if type(term) is Pieces else row_sizes[term.rows].max()
        if (violations > ROUNDING_RTOL * sizes).any():
            return False
        slope, magnitude = slope + value, magnitude + abs(value)
    return np.abs(direction).max() > 0.5 and slope < -_MIN_RELATIVE_SLOPE * magnitude
