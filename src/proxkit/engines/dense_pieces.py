"""A small dense quadratic plus scalar piecewise linear-quadratic terms, in one warm-started compiled call.

The proximal method of multipliers runs semismooth Newton steps with an exact line search. Term ``i`` is
``max over lower <= u <= upper of u (A[i] d - offset) - curvature u^2 / 2``, as in the interior-point engine.

References
----------
Hermans, Themelis and Patrinos (2022), QPALM: a proximal augmented Lagrangian method for nonconvex quadratic programs.
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats

_MAX_ROUNDS, _MAX_NEWTON_STEPS, _MAX_PENALTY = 30, 200, 1e7
_PROXIMAL_WEIGHT = 1e-4


@kernel
def solve_dense_pieces(A: Floats, H: Floats, q: Floats, pieces: Floats, d: Floats, u: Floats) -> None:
    """Minimize ``d'Hd / 2 + q'd`` plus the terms, from and into ``d`` and ``u``.

    The rows of ``pieces`` are the offsets, lower bounds, upper bounds and curvatures. The problem must be scaled so
    that the rows of ``A`` have unit norm, and the objective changes by about 1 over a unit step.
    """
    m, n = A.shape
    z, trial, center, sigma = np.empty(m), np.empty(m), np.empty(n), 1.0 / m
    for i in range(m):
        z[i] = -pieces[0, i]
        for j in range(n):
            z[i] += A[i, j] * d[j]
    for _ in range(_MAX_ROUNDS):
        for j in range(n):
            center[j] = d[j]
        _minimize_lagrangian(A, H, q, pieces, d, u, z, trial, center, sigma)
        change = 0.0
        for i in range(m):
            change, u[i] = max(change, abs(trial[i] - u[i]) / sigma), trial[i]
        for j in range(n):
            change = max(change, abs(d[j] - center[j]) * _PROXIMAL_WEIGHT / (1 + sigma))
        if change < 1e-14:
            break
        sigma = min(10 * sigma, _MAX_PENALTY)


@kernel
def _minimize_lagrangian(
    A: Floats, H: Floats, q: Floats, pieces: Floats, d: Floats, u: Floats, z: Floats, trial: Floats, center: Floats,
    sigma: float,
) -> None:  # fmt: skip
    """Update ``d`` and its arguments ``z``, and store the next multipliers in ``trial``."""
    (m, n), ridge = A.shape, _PROXIMAL_WEIGHT / (1 + sigma)
    system, gradient, step, dz = np.empty((n, n)), np.empty(n), np.empty(n), np.zeros(m)
    _compute_multipliers(pieces, u, z, dz, 0.0, sigma, trial)
    for _ in range(_MAX_NEWTON_STEPS):
        for j in range(n):
            gradient[j] = q[j] + ridge * (d[j] - center[j])
            for k in range(n):
                gradient[j] += H[j, k] * d[k]
                system[j, k] = H[j, k]
            system[j, j] += ridge
            step[j] = -gradient[j]
        for i in range(m):
            for j in range(n):
                step[j] -= trial[i] * A[i, j]
            if pieces[1, i] < trial[i] < pieces[2, i]:
                for j in range(n):
                    factor = A[i, j] * sigma / (1 + sigma * pieces[3, i])
                    for k in range(j + 1):
                        system[j, k] += factor * A[i, k]
        _solve_positive_system(system, step)
        slope = curvature = 0.0
        for j in range(n):
            slope, curvature = slope + gradient[j] * step[j], curvature + ridge * step[j] ** 2
            for k in range(n):
                curvature += step[j] * H[j, k] * step[k]
        for i in range(m):
            total = 0.0
            for j in range(n):
                total += A[i, j] * step[j]
            dz[i] = total
        length = _search_line(pieces, u, z, dz, sigma, trial, slope, curvature)
        for j in range(n):
            d[j] += length * step[j]
        for i in range(m):
            z[i] += length * dz[i]
        if length == 1.0 or length == 0.0:
            return


@kernel
def _compute_multipliers(
    pieces: Floats, u: Floats, z: Floats, dz: Floats, length: float, sigma: float, trial: Floats
) -> tuple[float, float]:
    """Store the multipliers at ``z + length * dz``, and return the terms' slope and curvature along ``dz``."""
    slope = curvature = 0.0
    for i in range(len(u)):
        damping = 1 / (1 + sigma * pieces[3, i])
        value = (u[i] + sigma * (z[i] + length * dz[i])) * damping
        trial[i] = min(max(value, pieces[1, i]), pieces[2, i])
        slope += trial[i] * dz[i]
        curvature += sigma * damping * dz[i] ** 2 if trial[i] == value else 0.0
    return slope, curvature


@kernel
def _search_line(
    pieces: Floats, u: Floats, z: Floats, dz: Floats, sigma: float, trial: Floats, slope: float, curvature: float
) -> float:
    """Find the root of the piecewise-linear derivative, by Newton's method within a bracket."""
    initial_slope = slope + _compute_multipliers(pieces, u, z, dz, 0.0, sigma, trial)[0]
    if not initial_slope < -1e-24:
        return 0.0
    lower, upper, length = 0.0, np.inf, 1.0
    for count in range(60):
        term_slope, term_curvature = _compute_multipliers(pieces, u, z, dz, length, sigma, trial)
        derivative = slope + length * curvature + term_slope
        if abs(derivative) <= -1e-7 * initial_slope or count == 59 or upper - lower < 1e-9 * length:
            break
        lower, upper = (length, upper) if derivative < 0 else (lower, length)
        length -= derivative / (curvature + term_curvature)
        if not lower < length < upper:
            length = (lower * upper) ** 0.5 if lower else upper / 10
    return length


@kernel
def _solve_positive_system(system: Floats, rhs: Floats) -> None:
    """Cholesky's method on the lower triangle, in place. A pivot that is lost to rounding is raised."""
    n = len(rhs)
    for j in range(n):
        for k in range(j + 1):
            total = system[j, k]
            for p in range(k):
                total -= system[j, p] * system[k, p]
            system[j, k] = total / system[k, k] if k < j else max(total, 1e-15 * system[j, j]) ** 0.5
        for k in range(j):
            rhs[j] -= system[j, k] * rhs[k]
        rhs[j] /= system[j, j]
    for j in range(n - 1, -1, -1):
        rhs[j] /= system[j, j]
        for k in range(j):
            rhs[k] -= system[j, k] * rhs[j]
