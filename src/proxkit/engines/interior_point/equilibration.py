"""Scaling of the rows, the columns and the objective by powers of two, which introduce no rounding error."""

from typing import NamedTuple

import numpy as np

from proxkit.core.csr import replace_entries
from proxkit.core.types import Floats, Indices
from proxkit.engines.interior_point.cones import Cones
from proxkit.engines.interior_point.problem import QuadraticTerm, RowBlocks, ShiftedForm, StandardForm
from proxkit.engines.interior_point.sublevel import SublevelConstraint
from proxkit.engines.interior_point.terms import Scales
from proxkit.linalg.kkt.base import Matrix

_SWEEP_COUNT, _NOISE_RTOL = 4, 1e-12
_DISTANT_BOUND = 1e8  # Larger bounds often stand in for infinity, so they set the initial scale only as a last resort.


class Equilibration(NamedTuple):
    """The scaled problem has the variable ``x / columns``, the rows ``rows * z``, and ``cost`` times the objective."""

    rows: Floats
    columns: Floats
    cost: float
    scales: Scales = Scales(1.0, 1.0)  # Estimated for the scaled problem.

    def scale_problem(self, form: StandardForm, scaled_matrix: RowBlocks | None = None) -> StandardForm:
        """``scaled_matrix`` is the result for an equal matrix, if there is one."""
        A, (P, q, constant, F, g, forms), root = form.A, form.quadratic, self.cost**0.5
        if scaled_matrix is None:
            pairs = zip(A.blocks, A.slices, strict=True)
            *dense, sparse = (_scale_matrix(block, self.rows[rows], self.columns) for block, rows in pairs)
            scaled_matrix = RowBlocks(dense, sparse)
        P = None if P is None else _scale_matrix(P, self.cost * self.columns, self.columns)
        F, g = (None, None) if F is None or g is None else (F * (root * self.columns), root * g)
        forms = tuple(
            ShiftedForm(Q, _scale_matrix(matrix, np.full(len(offset), root), self.columns), root * offset)
            for Q, matrix, offset in forms
        )
        quadratic = QuadraticTerm(P, self.cost * self.columns * q, self.cost * constant, F, g, forms)
        return StandardForm(scaled_matrix, quadratic, tuple(term.rescale(self.rows, self.cost) for term in form.terms))


def equilibrate_problem(form: StandardForm) -> tuple[Equilibration, StandardForm]:
    """Scale the nonzeros of each row and column to a root mean square near one, and the duals to the primal scale."""
    rows, columns = _equilibrate_matrix(form)
    scaled = Equilibration(rows, columns, 1.0).scale_problem(form)
    primal_scale, dual_scale = estimate_scales(scaled)
    cost = float(_round_to_power_of_two(np.sqrt(primal_scale / dual_scale))) ** 2
    equilibration = Equilibration(rows, columns, cost, Scales(primal_scale, cost * dual_scale))
    return equilibration, equilibration.scale_problem(form, scaled.A)


def estimate_scales(form: StandardForm) -> Scales:
    """Estimate the magnitudes of the variables from the offsets, the slopes and the curvatures."""
    forcing, slack = _split_offsets(form)
    primal_scale, slack_scale = map(_compute_typical_magnitude, (forcing, slack[slack < _DISTANT_BOUND]))
    primal_scale = primal_scale if primal_scale > _NOISE_RTOL * slack_scale else slack_scale
    if not primal_scale:
        primal_scale = min(
            filter(None, [_estimate_curvature_scale(form), _compute_typical_magnitude(slack)]), default=1.0
        )
    return Scales(primal_scale, max(_estimate_linear_slope(form), _estimate_slope(form, primal_scale)) or primal_scale)


def estimate_smallest_scale(form: StandardForm) -> float:
    """The smallest magnitude that the data suggest for a nonzero solution, or inf if they suggest none."""
    forcing, slack = _split_offsets(form)
    scales = _compute_typical_magnitude(forcing), _estimate_curvature_scale(form), slack[slack > 0].min(initial=np.inf)
    return float(min(filter(None, scales)))


def _split_offsets(form: StandardForm) -> tuple[Floats, Floats]:
    """Return the magnitudes of the offsets that force the solution from zero, and of the bounds that zero satisfies.

    The latter may be huge stand-ins for infinity, and the former may be rounding error.
    """
    offsets = np.abs(np.concatenate([np.zeros(0), *(term.offsets for term in form.terms)]))
    is_slack = np.concatenate([np.zeros(0, bool), *(term.is_inactive_at_zero for term in form.terms)])
    return offsets[~is_slack], offsets[is_slack]


def _estimate_linear_slope(form: StandardForm) -> float:
    shifts = ((Q @ offset) @ matrix for Q, matrix, offset in form.quadratic.forms)
    return _compute_typical_magnitude(form.quadratic.q - sum(shifts))


def _estimate_slope(form: StandardForm, primal_scale: float) -> float:
    slopes = (_compute_typical_magnitude(term.compute_typical_slopes(primal_scale)) for term in form.terms)
    return max(_compute_typical_magnitude(_get_hessian_diagonal(form.quadratic)) * primal_scale, *slopes, 0.0)


def _estimate_curvature_scale(form: StandardForm) -> float:
    """The scale at which curvature balances the linear term or a target, or zero if there is no such scale."""
    if (g := form.quadratic.g) is not None and g.any():
        curvature = _compute_typical_magnitude(_get_hessian_diagonal(form.quadratic))
        return float(np.linalg.norm(g)) / (curvature * form.A.shape[1]) ** 0.5
    slope = _estimate_slope(form, 2.0**100)
    if _estimate_slope(form, 2.0**101) > 1.5 * slope:
        return _estimate_linear_slope(form) * 2.0**100 / slope
    scales = (term.estimate_curvature_scale(_estimate_linear_slope(form)) for term in form.terms)
    return min(filter(None, scales), default=0.0)


def _equilibrate_matrix(form: StandardForm) -> tuple[Floats, Floats]:
    """Rows with one entry, such as bounds, say nothing about the units of their column, so they are scaled last."""
    A = form.A
    columns, is_general = np.ones(A.shape[1]), (A.singletons[0] < 0).astype(float)
    pattern = A.map_entries(lambda entries: 1.0 * (entries != 0))
    row_counts, column_counts = pattern.apply_forward(columns), pattern.apply_adjoint(is_general)
    del pattern
    squares, labels = A.map_entries(np.square), _label_rows(form, row_counts)
    label_counts = np.bincount(labels, row_counts)

    def compute_row_scales() -> Floats:
        return _divide_or_one(label_counts, np.bincount(labels, squares.apply_forward(columns)))[labels]

    for _ in range(_SWEEP_COUNT):
        previous = columns
        columns = _divide_or_one(column_counts, squares.apply_adjoint(compute_row_scales() * is_general))
        if np.abs(columns / previous - 1).max() < 1e-3:
            break
    curvatures = _get_hessian_diagonal(form.quadratic)
    if (is_isolated := column_counts == 0).any():
        typical = _compute_typical_magnitude((curvatures * columns)[~is_isolated]) or 1.0
        fallback = _compute_typical_magnitude(columns[~is_isolated]) or 1.0
        columns[is_isolated] = np.where(curvatures > 0, typical / curvatures, fallback)[is_isolated]
    columns = _round_to_power_of_two(np.sqrt(columns)) ** 2
    return _round_to_power_of_two(np.sqrt(compute_row_scales())), np.sqrt(columns)


def _label_rows(form: StandardForm, row_counts: Floats) -> Indices:
    """Give the rows of each cone one label, since only a uniform scaling preserves a cone."""
    labels = np.arange(form.A.shape[0])
    for term in form.terms:
        if isinstance(term, Cones):
            labels[term.rows] = np.repeat(term.rows[term.heads + 1], term.sizes)
        elif isinstance(term, SublevelConstraint) and not row_counts[term.rows[-1]]:
            labels[term.rows[-1]] = term.rows[row_counts[term.rows].argmax()]  # A constant level has no entry to scale.
    return labels


def _get_hessian_diagonal(quadratic: QuadraticTerm) -> Floats:
    diagonal = np.zeros(len(quadratic.q)) if quadratic.P is None else quadratic.P.diagonal()
    return diagonal if quadratic.F is None else diagonal + np.einsum("ij,ij->j", quadratic.F, quadratic.F)


def _scale_matrix(matrix: Matrix, rows: Floats, columns: Floats) -> Matrix:
    if isinstance(matrix, np.ndarray):
        scaled = np.multiply(matrix, columns, order="C")
        scaled *= rows[:, None]
        return scaled
    row_counts = matrix.indptr[1:] - matrix.indptr[:-1]
    return replace_entries(matrix, matrix.data * columns[matrix.indices] * rows.repeat(row_counts))


def _compute_typical_magnitude(vector: Floats) -> float:
    """The median of the magnitudes that are not negligible, or zero if all are zero."""
    magnitudes = np.abs(vector)
    if not len(magnitudes) or not len(magnitudes := magnitudes[magnitudes > _NOISE_RTOL * magnitudes.max()]):
        return 0.0
    magnitudes.partition(middle := len(magnitudes) // 2)
    return float(magnitudes[middle])


def _divide_or_one(numerators: Floats, denominators: Floats) -> Floats:
    return np.where(denominators > 0, numerators / denominators, 1.0)


def _round_to_power_of_two(values: Floats) -> Floats:
    return np.exp2(np.rint(np.log2(values)))
