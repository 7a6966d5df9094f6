"""Passes over scalar piecewise linear-quadratic terms, ``max over lower <= u <= upper of u z - m u^2 / 2``.

Row 0 of ``dual`` is ``u - lower`` and row 1 is ``upper - u``. The same rows of ``primal`` hold their multipliers, so
that ``z = m u - primal[0] + primal[1]`` at a solution. Both are zero at an infinite bound.

So that the arithmetic vectorizes, gathers and scatters have their own loops, and a maximum is taken over bit patterns,
which have the same order as the non-negative floats.
"""

import math
from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import copy_function, kernel, vector_kernel
from proxkit.core.types import Floats, Indices, Mask

STORAGE_ROW_COUNT = 19


class PieceArrays(NamedTuple):
    """Views of one ``storage`` array. The kernels take that array, since Numba dispatches slowly on a tuple."""

    offsets: Floats
    curvatures: Floats
    primal: Floats
    dual: Floats
    u: Floats
    primal_step: Floats
    dual_step: Floats
    u_step: Floats
    reciprocals: Floats  # Of `dual`, and zero at an infinite bound.
    targets: Floats  # The requested changes of the complementarity products.
    residuals: Floats
    weights: Floats
    rhs: Floats  # The step of u is weights * (dz + rhs).


def split_storage(s: Floats) -> PieceArrays:
    return PieceArrays(
        s[0], s[1], s[2:4], s[4:6], s[6], s[7:9], s[9:11], s[11], s[12:14], s[14:16], s[16], s[17], s[18]
    )


_split_storage = kernel(copy_function(split_storage))


@kernel
def center_pieces(z: Floats, lower: Floats, upper: Floats, mu: float, one_sided_slack: float, out: Floats) -> None:
    """Write ``primal``, ``dual`` and ``u`` to the five rows of ``out``. Without bounds, ``u`` is left unchanged."""
    for k in range(len(z)):
        has_lower, has_upper, width = lower[k] > -np.inf, upper[k] < np.inf, upper[k] - lower[k]
        ratio = abs(z[k]) * width / mu
        # With two bounds, the smaller primal slack solves a quadratic equation.
        smaller = mu / width * (1 + 2 / (math.sqrt(ratio * ratio + 4) + ratio)) if width < np.inf else one_sided_slack
        negative, positive = max(-z[k], 0.0) + smaller, max(z[k], 0.0) + smaller
        out[0, k], out[2, k] = (negative, mu / negative) if has_lower else (0.0, 0.0)
        out[1, k], out[3, k] = (positive, mu / positive) if has_upper else (0.0, 0.0)
        u = upper[k] - out[3, k] if has_upper else out[4, k]
        out[4, k] = lower[k] + out[2, k] if has_lower & ((z[k] < 0) | (not has_upper)) else u


@vector_kernel
def linearize_pieces(
    storage: Floats, rows: Indices, z: Floats, regularization: float, y: Floats, row_weights: Floats
) -> tuple[float, float, float]:
    a = _split_storage(storage)
    complementarity, objective, max_residual = 0.0, 0.0, np.int64(0)
    for k in range(len(rows)):
        a.residuals[k] = z[np.uint64(rows[k])] - a.offsets[k]
    for k in range(len(rows)):
        u, m, negative, positive = a.u[k], a.curvatures[k], a.primal[0, k], a.primal[1, k]
        products = negative * a.dual[0, k] + positive * a.dual[1, k]
        below, above = 1 / a.dual[0, k], 1 / a.dual[1, k]
        below = a.reciprocals[0, k] = below if negative > 0 else 0.0
        above = a.reciprocals[1, k] = above if positive > 0 else 0.0
        residual = a.residuals[k] = a.residuals[k] - m * u + negative - positive
        a.weights[k] = 1 / max(m + negative * below + positive * above, regularization)
        complementarity += products
        objective += u * (m * u / 2 + positive - negative) + products
        max_residual = max(max_residual, np.float64(abs(residual)).view(np.int64))
    for k in range(len(rows)):
        y[np.uint64(rows[k])] += a.u[k]
        row_weights[np.uint64(rows[k])] += a.weights[k]
    return complementarity, objective, np.int64(max_residual).view(np.float64)


@kernel
def set_targets(storage: Floats, mu: float, decrease: float, second_order: float) -> None:
    a = _split_storage(storage)
    for side in range(2):
        for k in range(a.targets.shape[1]):
            correction = second_order * a.primal_step[side, k] * a.dual_step[side, k] if second_order else 0.0
            a.targets[side, k] = mu - decrease * a.primal[side, k] * a.dual[side, k] - correction


@kernel
def add_gondzio_corrector(storage: Floats, primal_length: float, dual_length: float, mu: float) -> None:
    a = _split_storage(storage)
    for side in range(2):
        for k in range(a.targets.shape[1]):
            product = a.primal[side, k] + primal_length * a.primal_step[side, k]
            product *= a.dual[side, k] + dual_length * a.dual_step[side, k]
            a.targets[side, k] += max(min(max(product, 0.1 * mu), 10 * mu) - product, -10 * mu)


@kernel
def add_piece_rhs(storage: Floats, rows: Indices, residual_factor: float, rhs: Floats) -> None:
    a = _split_storage(storage)
    for k in range(len(rows)):
        centering = a.targets[0, k] * a.reciprocals[0, k] - a.targets[1, k] * a.reciprocals[1, k]
        a.rhs[k] = residual_factor * a.residuals[k] + centering
        rhs[np.uint64(rows[k])] += a.weights[k] * a.rhs[k]


@kernel
def recover_dual_steps(storage: Floats, rows: Indices, dz: Floats) -> None:
    a = _split_storage(storage)
    for k in range(len(rows)):
        step = a.u_step[k] = a.weights[k] * (dz[np.uint64(rows[k])] + a.rhs[k])
        a.dual_step[0, k] = step if a.primal[0, k] > 0 else 0.0
        a.dual_step[1, k] = -step if a.primal[1, k] > 0 else 0.0


@kernel
def recover_primal_steps(storage: Floats) -> tuple[float, float]:
    """Return the reciprocals of the primal and dual step lengths at which a slack reaches zero."""
    a = _split_storage(storage)
    inverse_primal = inverse_dual = np.int64(0)
    for side in range(2):
        for k in range(a.targets.shape[1]):
            slack, reciprocal, dual_step = a.primal[side, k], a.reciprocals[side, k], a.dual_step[side, k]
            step = a.primal_step[side, k] = (a.targets[side, k] - slack * dual_step) * reciprocal
            inverse_primal = max(inverse_primal, np.float64(-step / slack if step < 0 else 0.0).view(np.int64))
            inverse_dual = max(inverse_dual, np.float64(-dual_step * reciprocal).view(np.int64))
    return np.int64(inverse_primal).view(np.float64), np.int64(inverse_dual).view(np.float64)


@vector_kernel
def predict_complementarity(storage: Floats, primal_length: float, dual_length: float) -> float:
    a = _split_storage(storage)
    total = 0.0
    for side in range(2):
        for k in range(len(a.u)):
            primal = a.primal[side, k] + primal_length * a.primal_step[side, k]
            total += primal * (a.dual[side, k] + dual_length * a.dual_step[side, k])
    return total


@kernel
def apply_step(storage: Floats, primal_length: float, dual_length: float, is_primal_vanishing: Mask) -> None:
    a = _split_storage(storage)
    for side in range(2):
        for k in range(len(a.u)):
            primal, dual = a.primal[side, k], a.dual[side, k]
            primal_step, dual_step = a.primal_step[side, k], a.dual_step[side, k]
            # The Tapia indicator: of two complementary slacks, the vanishing one has the larger relative decrease.
            is_primal_vanishing[side, k] = primal_step * dual <= dual_step * primal
            a.primal[side, k], a.dual[side, k] = primal + primal_length * primal_step, dual + dual_length * dual_step
    for k in range(len(a.u)):
        a.u[k] += dual_length * a.u_step[k]


@kernel
def absorb_residual(
    pieces: Indices, columns: Indices, entries: Floats, lower: Floats, upper: Floats, u: Floats, residual: Floats
) -> None:
    """Change the dual variable of each of ``pieces``, whose row has one entry, to cancel its column's residual."""
    for i in range(len(pieces)):
        k, j = pieces[i], columns[i]
        exact = u[k] - residual[j] / entries[i]
        u[k] = min(max(exact, lower[k]), upper[k])
        residual[j] = (u[k] - exact) * entries[i]
