"""Products of many cones as one set, on the concatenation of their entries, for translated cone programs."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from proxkit.catalog.base_classes import Cone
from proxkit.catalog.spectral import PSDCone
from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices


@dataclass(frozen=True, eq=False)
class SecondOrderCones(Cone):
    """``|block[1:]|_2 <= block[0]`` for consecutive blocks of these ``sizes``."""

    sizes: Indices

    @functools.cached_property
    def heads(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    def project(self, v: Floats) -> Floats:
        squares, heights = v * v, v[self.heads]
        squares[self.heads] = 0.0
        norms = np.sqrt(np.add.reduceat(squares, self.heads))
        new_heights = np.where(norms <= heights, heights, np.maximum(norms + heights, 0.0) / 2)
        factors = np.minimum(np.divide(new_heights, norms, out=np.zeros(len(norms)), where=norms > 0), 1.0)
        projection = v * factors.repeat(self.sizes)
        projection[self.heads] = new_heights
        return projection


@dataclass(frozen=True)
class SemidefiniteTriangle(Cone):
    """A positive semidefinite matrix as its lower triangle by rows, with off-diagonal entries times ``sqrt(2)``."""

    side: int

    def project(self, v: Floats) -> Floats:
        rows, columns = np.tril_indices(self.side)
        scales, matrix = np.where(rows == columns, 1.0, math.sqrt(2)), np.empty((self.side, self.side))
        matrix[rows, columns] = matrix[columns, rows] = v / scales
        return PSDCone().compute_prox(matrix, 1.0)[rows, columns] * scales


@dataclass(frozen=True, eq=False)
class PowerCones(Cone):
    """``prod(block[:-1] ** row) >= |block[-1]|`` with ``block[:-1] >= 0``, for each row of ``exponents``.

    The projection solves a scalar equation (Hien, 2015, "Differential properties of Euclidean projection onto power
    cone").
    """

    exponents: Floats

    def project(self, v: Floats) -> Floats:
        return _project_power_cones(np.array(v, float).reshape(len(self.exponents), -1), self.exponents).ravel()


@dataclass(frozen=True)
class ExponentialCones(Cone):
    """The closure of ``s exp(r / s) <= t`` with ``s > 0``, for consecutive triples ``(r, s, t)``."""

    def project(self, v: Floats) -> Floats:
        return _project_exponential_cones(np.array(v, float).reshape(-1, 3)).reshape(v.shape)


@kernel
def _compute_power_base(base: float, product: float) -> float:
    """The nonnegative root of ``u (u - base) = product``, without cancellation."""
    root = math.sqrt(base * base + 4 * product)
    return (base + root) / 2 if base >= 0 else 2 * product / (root - base)


@kernel
def _project_power_cones(points: Floats, exponents: Floats) -> Floats:
    """Overwrite each row by its projection. Bisection finds the magnitude ``low`` of its last entry."""
    for i in range(len(points)):
        magnitude, count = abs(points[i, -1]), exponents.shape[1]
        low, high, trial = 0.0, magnitude, magnitude
        for _ in range(64):
            mean = 1.0
            for j in range(count):
                base = _compute_power_base(points[i, j], exponents[i, j] * trial * (magnitude - trial))
                mean *= base ** exponents[i, j]
            low, high = (trial, high) if mean >= trial else (low, trial)
            if low == high:
                break
            trial = (low + high) / 2
        for j in range(count):
            points[i, j] = _compute_power_base(points[i, j], exponents[i, j] * low * (magnitude - low))
        points[i, -1] = math.copysign(low, points[i, -1])
    return points


@kernel
def _find_nearest_ray(r: float, s: float, t: float) -> float:
    """Bisect for the ``u`` at which ``(r, s, t)`` is a positive combination of ``(u, 1, exp(u))`` and its normal.

    Friberg (2023), Projection onto the exponential cone: a univariate root-finding problem.
    """
    low = max(1 - s / r, -700.0) if r > 0 else -700.0
    high = min(r / s, 700.0) if s > 0 else 700.0
    low, high, u = min(low, 700.0), max(high, -700.0), 0.0
    for _ in range(100):
        u = (low + high) / 2
        if u in (low, high):
            break
        lhs = ((u - 1) * r + s) * math.exp(u) - (r - u * s) * math.exp(-u)
        low, high = (u, high) if lhs < (u * (u - 1) + 1) * t else (low, u)
    return u


@kernel
def _project_exponential_cones(points: Floats) -> Floats:
    """Overwrite each row by the nearest of three candidates: on the face ``s = 0``, above it, and on a boundary ray."""
    for i in range(len(points)):
        scale = max(abs(points[i, 0]), abs(points[i, 1]), abs(points[i, 2]), 1e-300)
        r, s, t = points[i, 0] / scale, points[i, 1] / scale, points[i, 2] / scale
        if s > 0 and t > 0 and r <= s * math.log(t / s):
            continue
        face = (min(r, 0.0), 0.0, max(t, 0.0))
        above, ray = face, face
        if s > 0 and r < 0:
            above = (r, s, max(t, s * math.exp(r / s)))
        if (r > 0 or s > 0) and not (r > 0 and t < 0 and s <= r * (1 + math.log(-t / r))):
            u = _find_nearest_ray(r, s, t)
            b, c = math.exp(-max(u, 0.0)), math.exp(min(u, 0.0))
            length = max(u * b * r + b * s + c * t, 0.0) / (u * b * u * b + b * b + c * c)
            ray = (length * u * b, length * b, length * c)
        min_distance = math.inf
        for point in (face, above, ray):
            distance = math.hypot(math.hypot(point[0] - r, point[1] - s), point[2] - t)
            if distance < min_distance:
                min_distance = distance
                points[i, 0], points[i, 1], points[i, 2] = scale * point[0], scale * point[1], scale * point[2]
    return points
