"""Reuse of a solve's scaling, symbolic factorization and final iterate, for a problem with the same structure."""

from typing import NamedTuple

import numpy as np

from proxkit.engines.interior_point.cones import Cones
from proxkit.engines.interior_point.engine import PreparedProblem, SavedIterate, select_plan
from proxkit.engines.interior_point.pieces import Pieces
from proxkit.engines.interior_point.problem import StandardForm
from proxkit.engines.interior_point.terms import Term
from proxkit.linalg.kkt.base import Matrix


class SavedSolve(NamedTuple):
    prepared: PreparedProblem
    iterate: SavedIterate


def prepare_nearby_problem(form: StandardForm, saved: SavedSolve) -> PreparedProblem | None:
    """Return ``form`` in the scaling of ``saved``, or None if the saved iterate does not fit it."""
    previous, equilibration, plan = saved.prepared
    if form.A.shape != previous.A.shape or len(form.terms) != len(previous.terms):
        return None
    if not all(map(_have_same_structure, form.terms, previous.terms)):
        return None
    with np.errstate(all="ignore"):
        scaled = equilibration.scale_problem(form)
    matrices, previous_matrices = (scaled.hessian, *scaled.A.blocks), (previous.hessian, *previous.A.blocks)
    if len(matrices) != len(previous_matrices) or not all(map(_are_equal, matrices, previous_matrices)):
        plan = select_plan(scaled)
    return PreparedProblem(scaled, equilibration, plan)


def _have_same_structure(term: Term, other: Term) -> bool:
    if type(term) is not type(other) or not np.array_equal(term.rows, other.rows):
        return False
    if isinstance(term, Pieces) and isinstance(other, Pieces):
        return np.array_equal(np.isinf([term.lower, term.upper]), np.isinf([other.lower, other.upper]))
    if isinstance(term, Cones) and isinstance(other, Cones):
        return np.array_equal(term.indptr, other.indptr) and (term.weights is None) == (other.weights is None)
    return True


def _are_equal(matrix: Matrix | None, other: Matrix | None) -> bool:
    if matrix is None or other is None or type(matrix) is not type(other):
        return matrix is other
    if isinstance(matrix, np.ndarray):
        return np.array_equal(matrix, other)
    return all(np.array_equal(getattr(matrix, name), getattr(other, name)) for name in ("indptr", "indices", "data"))
