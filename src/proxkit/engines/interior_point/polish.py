"""Candidates for the solution near an interior iterate, with exact zeros and bounds.

References
----------
Ye (1992), On the finite convergence of interior-point algorithms for linear programming.
"""

from collections.abc import Iterator

import numpy as np

from proxkit.core.types import Floats, Mask
from proxkit.engines.interior_point.iteration import AFFINE_SCALING, NO_CENTERING, Iterate
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.problem import StandardForm


def generate_polished_points(form: StandardForm, iterate: Iterate, solves_face: bool) -> Iterator[Floats]:
    """Yield points from the most exact to the least. The iterate is left unchanged, except for its steps.

    The first, with ``solves_face``, minimizes over the face that is predicted to be optimal. The others set variables
    to their predicted kinks and bounds, without and with a projection that restores the constraints.
    """
    columns, _ = form.A.singletons
    pairs = zip(form.terms, iterate.states, strict=True)
    masks = [state.find_zero_arguments() & (columns[term.rows] >= 0) for term, state in pairs]
    if solves_face and (x := _step_onto_face(iterate, masks, True)) is not None:
        yield _round_variables(form, x, masks)
    yield _round_variables(form, iterate.x, masks)
    if any(mask.any() for mask in masks) and (x := _step_onto_face(iterate, masks, False)) is not None:
        yield _round_variables(form, x, masks)


def clip_to_bounds(form: StandardForm, x: Floats) -> Floats:
    """Project onto the constraints that involve a single variable."""
    x, (columns, entries) = x.copy(), form.A.singletons
    for term in form.terms:
        if type(term) is Pieces:
            is_bound = (columns[term.rows] >= 0) & (term.curvatures == 0)
            for sign, is_infinite in ((1, term.upper == np.inf), (-1, term.lower == -np.inf)):
                rows, offsets = term.rows[is_bound & is_infinite], term.offsets[is_bound & is_infinite]
                is_upper, limits = sign * entries[rows] > 0, offsets / entries[rows]
                np.minimum.at(x, columns[rows[is_upper]], limits[is_upper])
                np.maximum.at(x, columns[rows[~is_upper]], limits[~is_upper])
    return x + 0.0  # No negative zeros.


def _round_variables(form: StandardForm, x: Floats, masks: list[Mask]) -> Floats:
    x, (columns, entries) = x.copy(), form.A.singletons
    for term, mask in zip(form.terms, masks, strict=True):
        x[columns[term.rows[mask]]] = term.offsets[mask] / entries[term.rows[mask]]
    return clip_to_bounds(form, x)


def _step_onto_face(iterate: Iterate, masks: list[Mask], minimizes: bool) -> Floats | None:
    """Take a full Newton step from a state whose vanishing slacks are negligible, or return None on a breakdown."""
    saved = [(state.primal.copy(), state.dual.copy(), state.u.copy()) for state in iterate.states]
    regularization = iterate.regularization
    for state, mask in zip(iterate.states, masks, strict=True):
        state.move_to_face(mask, minimizes)
    iterate.linearize(regularization)
    try:
        centering, residual = (AFFINE_SCALING, iterate.dual_residual) if minimizes else (NO_CENTERING, 0 * iterate.x)
        return iterate.x + iterate.compute_direction(centering, residual).dx
    except np.linalg.LinAlgError:
        return None
    finally:
        for state, (primal, dual, u) in zip(iterate.states, saved, strict=True):
            state.primal[:], state.dual[:], state.u[:] = primal, dual, u
        iterate.linearize(regularization)
