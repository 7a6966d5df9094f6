"""The Maros-Meszaros problems, ``x'Px / 2 + q'x + r`` subject to ``lower <= Ax <= upper``, for proxkit and PIQP."""

import errno
import functools
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.io import loadmat

import proxkit as pk
from benchmarks.convex_models.model import Formulation, Model, formulate_problem
from benchmarks.convex_solvers import Answer
from benchmarks.data import get_data_path


class QuadraticProgram(NamedTuple):
    P: sp.csc_array
    q: np.ndarray
    r: float
    A: sp.csr_array
    lower: np.ndarray
    upper: np.ndarray


class _RowScaledFormulation(Formulation):
    """The bounds span many orders of magnitude, so each row's violation is relative to its own bound, or to 1."""

    program: Any

    def evaluate_solution(self, x):
        P, q, r, A, lower, upper = self.program
        nearest = np.clip(rows := A @ x, lower, upper)
        excess = np.abs(rows - nearest) - 1e-14 * (abs(A) @ np.abs(x))
        return float(x @ (P @ x) / 2 + q @ x + r), float(np.max(excess / np.maximum(np.abs(nearest), 1), initial=0))


class ProgramJob(NamedTuple):
    name: str

    def load_model(self):
        program = _load_program(self.name)
        return Model(program.q, functools.partial(_build_objective, program), functools.partial(_formulate, program))


def list_programs():
    if not (directory := get_data_path("maros_meszaros")).is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(directory))
    return sorted(path.stem for path in directory.glob("*.mat"))


@functools.lru_cache(maxsize=1)
def _load_program(name):
    fields = loadmat(get_data_path("maros_meszaros") / f"{name}.mat")
    q, r, lower, upper = (fields[key].astype(float).ravel() for key in "qrlu")
    lower, upper = np.where(lower > -9e19, lower, -np.inf), np.where(upper < 9e19, upper, np.inf)
    P, A = sp.csc_array(fields["P"], dtype=float), sp.csr_array(fields["A"], dtype=float)
    return QuadraticProgram(P, q, float(r[0]), A, lower, upper)


def _build_objective(program, q):
    return pk.Quadratic(program.P, q) + program.r + pk.Box(program.lower, program.upper).compose(program.A)


def _formulate(program, q):
    P, _, r, A, lower, upper = program
    x, is_equation = cp.Variable(len(q)), lower == upper
    sides = [(A, upper, np.isfinite(upper) & ~is_equation), (-A, -lower, np.isfinite(lower) & ~is_equation)]
    constraints = [matrix[rows] @ x <= bound[rows] for matrix, bound, rows in sides if rows.any()]
    constraints += [A[is_equation] @ x == lower[is_equation]] if is_equation.any() else []
    cost = cp.quad_form(x, cp.psd_wrap(P)) / 2 + q @ x + r
    formulation = _RowScaledFormulation(*formulate_problem([x], cost, *constraints))
    formulation.program = program._replace(q=q)
    return formulation


def prepare_piqp(job):
    """PIQP's own arguments: equations, inequalities, and the bounds that the last rows of ``A`` hold."""
    P, q, _, A, lower, upper = _load_program(job.name)
    is_general = np.arange(len(lower)) < len(lower) - len(q)
    assert not (A[~is_general] - sp.eye_array(len(q))).count_nonzero()
    equations, inequalities = is_general & (lower == upper), is_general & (lower != upper)
    E, G = sp.csc_matrix(A[equations]), sp.csc_matrix(A[inequalities])
    bounds = lower[inequalities], upper[inequalities], lower[~is_general], upper[~is_general]
    return sp.csc_matrix(P), q, E, lower[equations], G, *bounds


def solve_with_piqp(arguments, tol):
    import piqp

    solver = piqp.SparseSolver()
    settings = solver.settings
    settings.eps_abs = settings.eps_rel = settings.eps_duality_gap_abs = settings.eps_duality_gap_rel = tol
    solver.setup(*arguments)
    is_solved = solver.solve() == piqp.PIQP_SOLVED
    return Answer(np.array(solver.result.x), "optimal" if is_solved else "failed")
