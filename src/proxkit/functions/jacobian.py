"""Jacobians of a user's map: adaptive central differences, and the check of a supplied Jacobian."""

import functools
from collections.abc import Callable

import numpy as np

from proxkit.core.tolerances import EPS
from proxkit.core.types import Array, Floats
from proxkit.linops.operators import Operator

type VectorMap = Callable[[Floats], Floats]  # Of a flat variable, with a flat result in the map's own dtype.


def get_output_epsilon(value: Array) -> float:
    """Return the relative rounding error of a value of a map, once it is converted to float64."""
    return max(float(np.finfo(value.dtype).eps), EPS) if value.dtype.kind == "f" else EPS


def compute_absolute_product(J: Array, x: Floats) -> Floats:
    """Return ``|J| |x|``, or for an operator an estimate from two random probes."""
    if not isinstance(J, Operator):
        return abs(J) @ np.abs(x)
    first, second = np.random.default_rng(0).standard_normal((2, len(x)))
    return np.abs(J.matvec(x * first)) + np.abs(J.matvec(x * second))


def estimate_jacobian(c: VectorMap, x: Floats) -> Floats:
    """Differentiate ``c`` at ``x``, with a step per variable that adapts to its units and to the precision of ``c``."""
    eps, value = get_output_epsilon(value := c(x)), value.astype(float)
    steps = eps ** (1 / 3) * np.where(x != 0, np.abs(x), 1.0)
    differentiators = [functools.partial(_compute_differences, c, x, value, j) for j in range(len(x))]
    differences = [differentiate(step) for differentiate, step in zip(differentiators, steps, strict=True)]
    slopes = np.nan_to_num([slope for slope, _ in differences], posinf=0.0, neginf=0.0)
    noise = eps * (np.abs(value) + np.abs(x) @ np.abs(slopes))
    noise = np.where(noise > 0, noise, noise.max() or 1e-150)
    triples = zip(differentiators, steps, differences, strict=True)
    return np.array([_refine_slope(*triple, noise, eps) for triple in triples]).T


def _compute_differences(c: VectorMap, x: Floats, value: Floats, j: int, step: float) -> tuple[Floats, Floats]:
    """Return the slope along ``x[j]`` and the second difference. At the boundary of a domain it is one-sided."""

    def compute_change(displacement: float) -> Floats:
        point = x.copy()
        point[j] += displacement
        return c(point) - value

    step = (x[j] + max(step, 2 * EPS * abs(x[j]))) - x[j]
    forward, backward = compute_change(step), compute_change(-step)
    if np.isfinite(curvature := forward + backward).all():
        return (forward - backward) / (2 * step), curvature
    step, near = (step, forward) if np.isfinite(forward).all() else (-step, backward)
    far = compute_change(2 * step)
    return (4 * near - far) / (2 * step), far - 2 * near


def _refine_slope(
    differentiate: Callable[[float], tuple[Floats, Floats]], step: float, first: tuple[Floats, Floats], noise: Floats,
    eps: float,
) -> Floats:  # fmt: skip
    """Shorten a step that shows curvature, or lengthen one whose difference is lost to rounding."""
    (slope, curvature), previous_slope, is_shortened, initial_step = first, None, False, step
    for _ in range(8):
        signal, nonlinearity = step * (np.abs(slope) / noise).max(), (np.abs(curvature) / noise).max()
        if not nonlinearity <= max(eps**0.25 * signal, eps ** (-1 / 3)):  # Also for NaN.
            if previous_slope is not None:
                return previous_slope
            step, is_shortened = step / 30, True
            new_slope, new_curvature = differentiate(step)
            # A central difference is exact for a quadratic, whose curvature hides the slope only near its minimum.
            is_unchanged = np.abs(new_slope - slope) <= 1e-7 * np.abs(slope) + 10 * noise / step
            if is_unchanged.all() and (np.abs(new_curvature) <= np.abs(curvature) / 100 + 10 * noise).all():
                break
            if not (new_slope.any() or new_curvature.any()):  # The curvature was rounding to float32 inside c.
                return differentiate(1e3 * initial_step)[0]
            slope, curvature = new_slope, new_curvature
        elif signal < eps**-0.5 and nonlinearity < 10 and not is_shortened:
            step, previous_slope = step * (1e3 if signal < eps**-0.25 else 30), slope
            slope, curvature = differentiate(step)
        else:
            break
    return slope


def check_jacobian(c: VectorMap, x: Floats, J: Array) -> None:
    """Raise a ValueError unless each row of ``J`` matches a central difference along a random direction."""
    direction = np.where(x != 0, np.abs(x), 1.0) * (1.5 + np.sin(np.arange(1.0, len(x) + 1) ** 2))
    product = J.matvec(direction) if isinstance(J, Operator) else J @ direction
    eps = get_output_epsilon(value := c(x))
    tolerance = eps**0.25 * compute_absolute_product(J, direction) + eps**0.5 * np.abs(value)
    is_wrong, estimates = np.ones(len(value), bool), []
    for step in (1e-6, 1e-2, 1e-4, 1e-8, 1e-10, 1e-13):
        estimates.append((c(x + step * direction).astype(float) - c(x - step * direction)) / (2 * step))
        if len(estimates) == 2:  # For a row whose derivative vanishes at x.
            tolerance = tolerance + 1e-7 * np.nan_to_num(np.minimum(np.abs(estimates[1]), 1e9 * np.abs(estimates[0])))
        is_wrong &= ~(np.abs(np.array(estimates) - product) <= tolerance).any(axis=0)
        if not is_wrong.any():
            return
    is_wrong &= np.isfinite(estimates[0])  # At the boundary of the domain of c, a central difference shows nothing.
    for row in np.flatnonzero(is_wrong)[:1]:
        raise ValueError(
            f"jacobian does not match c: along a test direction near x0, row {row} gives {product[row]:.6g} and finite "
            f"differences give {estimates[0][row]:.6g}. Correct jacobian, or omit it"
        )
