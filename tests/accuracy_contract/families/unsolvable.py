"""Infeasible and unbounded problems. Their matrices hold small integers, so each certificate is exact."""

import numpy as np

import proxkit as pk
from tests.accuracy_contract import atoms
from tests.accuracy_contract.datasets import draw_log_uniform, select_option
from tests.accuracy_contract.families.sums import build_least_squares, draw_penalty
from tests.accuracy_contract.interfaces import LOOSE_TOL, build_box, build_minimize_solves
from tests.accuracy_contract.problem import Constraint, Problem, Term


def _draw_annihilator(rng, row_count, direction):
    """Return an integer matrix `A` with `A @ direction == 0`. The last entry of `direction` is 1."""
    A = rng.integers(-3, 4, (row_count, len(direction))).astype(float)
    A[:, 0] += A[:, 0] == 0
    A[:, -1] = -A[:, :-1] @ direction[:-1]
    return A


def draw_unbounded(rng, _seed):
    """Along `direction`, the loss and the constraints are constant and the linear term outweighs the penalty."""
    size = int(rng.integers(3, 20))
    direction = np.append(rng.integers(-2, 3, size - 1), 1).astype(float)
    A = _draw_annihilator(rng, int(rng.integers(1, size)), direction)
    b, weight = rng.standard_normal(len(A)), draw_log_uniform(rng, 1e-3, 1)
    penalty = draw_penalty(rng, size, weight)
    recession_slope = penalty.evaluate(penalty.map.apply(direction)) + select_option(rng, 1, 1, 1e-2)
    coefficients = rng.standard_normal(size)
    coefficients -= (coefficients @ direction + recession_slope) / (direction @ direction) * direction
    constraints = select_option(
        rng,
        [],
        [],
        [build_box(_draw_annihilator(rng, 2, direction), -1.0, 1.0)],
        [build_box(size, np.where(direction >= 0, -1.0, -np.inf), np.where(direction <= 0, 1.0, np.inf))],
    )
    if rng.random() < 0.5:
        terms = [Term(atoms.build_quadratic(A, coefficients), size), penalty]
    else:
        loss = select_option(rng, build_least_squares(A, b), Term(atoms.L1_NORM, A, b))
        terms = [loss, Term(atoms.build_linear(coefficients), size), penalty]
    return build_minimize_solves(Problem(terms, constraints, np.zeros(size), status="unbounded"), rng)


def draw_infeasible(rng, _seed):
    """The sets are `margin` times their own scale apart, so no point satisfies them all within `tol`."""
    size, unit = int(rng.integers(3, 12)), select_option(rng, 1.0, 1.0, 2.0**-26, 2.0**26)
    margin = select_option(rng, 1, 1e-1, 1e-3)
    G = rng.integers(1, 4, (3, size)) * rng.choice([-1.0, 1.0], (3, size))
    match select_option(rng, "farkas", "box", "balls"):
        case "farkas":  # The rows add up to zero, and the limits to a negative number.
            limits = unit * np.array([1, 1, 1, -3 * (1 + margin)])
            constraints = [build_box(np.vstack([G, -G.sum(axis=0)]), -np.inf, limits)]
        case "box":
            lower = unit * np.abs(G[0]).sum() * (1 + margin)
            constraints = [build_box(size, -unit, unit), build_box(G[:1], lower, np.inf)]
        case _:
            center = 2 * unit * (1 + margin) * G[0] / np.linalg.norm(G[0])
            constraints = [
                Constraint(pk.L2Ball(unit), size, upper=unit, offset=offset, norm=2) for offset in (0.0, center)
            ]
    A = rng.standard_normal((20, size))
    b = unit * select_option(rng, 1, 1e6) * rng.standard_normal(20)
    terms = [select_option(rng, build_least_squares(A, b), Term(atoms.L1_NORM, A, b, weight=unit))]
    terms += [Term(atoms.L1_NORM, size, weight=0.1 * unit)] if rng.random() < 0.5 else []
    solves = build_minimize_solves(Problem(terms, constraints, np.zeros(size), unit, status="infeasible"), rng)
    if margin < 10 * LOOSE_TOL:
        del solves["minimize/auto/loose"], solves["minimize/interior-point/loose"]
    return solves
