"""The Newton system of trend filtering, solved by a square-root-free Riccati recursion.

The system is ``diag(curvatures) du + D' dv = r`` and ``D du - compliances * dv = s``. It is a control problem: the
state at a point holds the divided differences of ``du`` up to ``order``, and the control is the jump of the highest.
The cost to go is kept as ``sum(d * t^2 / 2 - w * t)``, where ``t = L @ state`` and ``L`` is unit lower triangular. No
update of ``d`` subtracts, so long pieces, uneven spacing and missing values lose no accuracy, unlike in either form
of the normal equations.

References
----------
Gentleman (1973), "Least squares computations by Givens transformations without square roots".
Bierman (1977), "Factorization methods for discrete sequential estimation".
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats

_TERMINAL_CURVATURE = 1e-60  # Of the state beyond the last point, which avoids a division of zero by zero.


class TrendSystem:
    """The difference operator ``D`` at positions ``x`` of about unit spacing, where ``D u = diff(u, order + 1)``."""

    def __init__(self, x: Floats, order: int) -> None:
        self._spacings = [(x[k:] - x[:-k]) / k for k in range(1, order + 1)]
        self._rotations, self._controls = np.ones((len(x), order, 4)), np.empty((len(x), 3))
        for k, spacings in enumerate(self._spacings):
            self._rotations[: len(spacings), k, 0] = spacings
        self._divisors = [] if (np.diff(x) == 1).all() else self._spacings
        self._order, self._curvatures = order, np.empty(order + 1)

    def apply_differences(self, u: Floats, combine: np.ufunc = np.subtract) -> Floats:
        """``D u``, or ``abs(D) u`` with ``combine=np.add``."""
        for k in range(self._order + 1):
            u = combine(u[1:], u[:-1])
            if k < len(self._divisors):
                u /= self._divisors[k]
        return u

    def apply_adjoint(self, dual: Floats) -> Floats:
        """``D' dual`` by successive differences, which annihilate polynomials exactly, unlike rounded rows."""
        for k in range(self._order, -1, -1):
            scaled = dual / self._divisors[k] if k < len(self._divisors) else dual
            dual = np.empty(len(scaled) + 1)
            dual[0], dual[-1] = -scaled[0], scaled[-1]
            np.subtract(scaled[:-1], scaled[1:], out=dual[1:-1])
        return dual

    def factorize(self, curvatures: Floats, compliances: Floats) -> None:
        self._curvatures.fill(_TERMINAL_CURVATURE)
        _factorize(curvatures, compliances, self._rotations, self._controls, self._curvatures, np.eye(self._order + 1))

    def solve_system(self, r: Floats, s: Floats) -> tuple[Floats, Floats]:
        du, dv, state = np.empty(len(r)), np.empty(len(s)), np.zeros(self._order + 1)
        _propagate_gradient(r, s, self._rotations, self._controls, state, dv)
        _propagate_state(s, self._rotations, self._controls, state / self._curvatures, du, dv)
        return du, dv


@kernel
def _factorize(
    curvatures: Floats, compliances: Floats, rotations: Floats, controls: Floats, d: Floats, L: Floats
) -> None:
    """Each spacing ``h`` puts one entry above the diagonal of ``L``, and a rotation of determinant one removes it."""
    top = np.uint64(len(d) - 1)
    for i in range(len(curvatures) - 1, -1, -1):
        compliance, control = compliances[np.uint64(i)] if i < len(compliances) else 0.0, controls[np.uint64(i)]
        damping, upper_d = 1 / (1 + compliance * d[top]), d[top]
        control[0], control[1], control[2] = damping, damping * upper_d, damping * compliance
        upper_d *= damping
        for k in range(len(d) - 2, -1, -1):
            j, upper = np.uint64(k), np.uint64(k + 1)
            rotation = rotations[np.uint64(i), j]
            h, lower_d = rotation[0], d[j]
            a = 1 + h * L[upper, j]
            d[upper] = combined_d = upper_d * (a * a) + lower_d * (h * h)
            inverse = 1 / combined_d
            alpha, beta, upper_d = upper_d * a * inverse, lower_d * h * inverse, upper_d * lower_d * inverse
            rotation[1], rotation[2], rotation[3], L[upper, j] = a, alpha, beta, alpha * L[upper, j] + beta
            for row in range(k + 2, len(d)):
                L[np.uint64(row), upper] += h * L[np.uint64(row), j]
            for column in range(k):
                first, second = L[upper, column], L[j, column]
                L[upper, column], L[j, column] = alpha * first + beta * second, a * second - h * first
        d[0] = upper_d + curvatures[np.uint64(i)]


@kernel
def _propagate_gradient(r: Floats, s: Floats, rotations: Floats, controls: Floats, w: Floats, top_w: Floats) -> None:
    """The backward pass. It leaves ``w`` at the first point, and its last entry after each jump in ``top_w``."""
    top = np.uint64(len(w) - 1)
    for i in range(len(r) - 1, -1, -1):
        index, upper_w = np.uint64(i), w[top]
        if i < len(s):
            top_w[index], upper_w = upper_w, controls[index, 0] * upper_w - controls[index, 1] * s[index]
        for k in range(len(w) - 2, -1, -1):
            rotation, lower_w = rotations[index, np.uint64(k)], w[np.uint64(k)]
            w[np.uint64(k + 1)] = rotation[1] * upper_w + rotation[0] * lower_w
            upper_w = rotation[2] * lower_w - rotation[3] * upper_w
        w[0] = upper_w + r[index]


@kernel
def _propagate_state(s: Floats, rotations: Floats, controls: Floats, t: Floats, du: Floats, dv: Floats) -> None:
    """The forward pass. On entry ``dv`` is the ``top_w`` of the backward pass."""
    top = np.uint64(len(t) - 1)
    for i in range(len(du)):
        du[i] = lower_t = t[0]
        for k in range(len(t) - 1):
            rotation, upper_t = rotations[i, k], t[np.uint64(k + 1)]
            t[k] = rotation[0] * upper_t + rotation[2] * lower_t
            lower_t = rotation[1] * upper_t - rotation[3] * lower_t
        if i < len(s):
            shifted, top_w, control = lower_t + s[i], dv[i], controls[i]
            lower_t, dv[i] = control[0] * shifted + control[2] * top_w, control[0] * top_w - control[1] * shifted
        t[top] = lower_t
