"""Numerical tests of a user's own gradient, subgradient, prox and conjugate."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.core.arrays import compute_inner, is_complex, norm, reject_tracked_tensor
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.linops.builtin import adjoint_error

_MAX_CHECKED_ENTRIES = 200  # A larger gradient is tested on a random sample of this many entries.
_PERTURBATION_SCALES = (1e-4, 1e-2, 0.3, 3.0)  # Relative to the size of x.


@dataclass(frozen=True)
class Report:
    """The result of `check`. It is truthy if no test failed, and prints as a list of the failures.

    Parameters
    ----------
    tested : tuple of str
        Names of the tested properties.
    problems : tuple of str
        One message per failed test.

    Attributes
    ----------
    ok : bool
        Whether ``problems`` is empty.

    Examples
    --------
    >>> from proxkit import Smooth, check
    >>> report = check(Smooth(lambda x: x @ x, lambda x: 2 * x), [1.0, 2.0])
    >>> report.ok, report.problems
    (True, ())
    """

    tested: tuple[str, ...]
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self.problems) or f"No fault found in: {', '.join(self.tested)}."


def check(f: Function, x: Any) -> Report:
    """Test a function's convexity, derivatives, prox, conjugate and adjoints numerically. Passing is not a proof.

    Parameters
    ----------
    f : Function
        The function to test.
    x : array_like
        A point in the interior of the domain, on the host. The tests sample around it.

    Returns
    -------
    Report
        The tested properties and a message for each failure.

    Examples
    --------
    >>> from proxkit import Smooth, check
    >>> print(check(Smooth(lambda x: x @ x, lambda x: -2 * x), [1.0, 2.0]))
    The gradient has the wrong sign.
    """
    if not isinstance(f, Function):
        raise ValueError(f"f must be a proxkit function, such as Smooth(fun, grad); got {f!r}")
    reject_tracked_tensor("x", x)
    if not get_backend(x).is_host:
        raise ValueError("x must be a NumPy array: check does not run on a device")
    f, x = f.validate_input("x", x)
    x = np.asarray(x, dtype=np.result_type(x, np.float64))
    tests = {"adjoints": check_adjoints, "convexity": _check_convexity}
    smooth_tests = {"gradient": _check_gradient, "Lipschitz constant": _check_lipschitz_constant}
    tests |= smooth_tests if f.traits.is_smooth else {"subgradient": _check_subgradient}
    tests |= {"prox": _check_prox} if f.traits.has_prox else {}
    tests |= {"conjugate": _check_conjugate} if f.traits.has_conjugate else {}
    with np.errstate(all="ignore"):
        if not np.isfinite(f(x)) or not np.isfinite(f.compute_subgradient(x)).all():
            return Report(("value",), ("The value or its (sub)gradient is not finite at x: test inside the domain.",))
        messages = [next(test(f, x), None) for test in tests.values()]
    return Report(tuple(tests), tuple(problem for problem in messages if problem))


def _generate_perturbations(x: Array, count: int = 8) -> Iterator[Array]:
    """Seeded perturbations of several scales and both signs, alternately dense and in a single entry."""
    rng = np.random.default_rng(0)
    for scale in _PERTURBATION_SCALES:
        for i in range(count):
            delta = rng.standard_normal(x.shape) + (1j * rng.standard_normal(x.shape) if is_complex(x) else 0)
            delta = delta * (np.arange(x.size) == rng.integers(x.size)).reshape(x.shape) if i % 2 else delta
            delta = delta * scale * (np.abs(x).max() or 1.0)
            yield from (delta, -delta)


def _is_significantly_less(value: float, bound: float, *terms: float) -> bool:
    """Whether ``value < bound`` by more than the single-precision rounding error of the ``terms``."""
    return value < bound - 1e-6 * sum(map(abs, (value, bound, *terms)))


def check_adjoints(f: Function, x: Array) -> Iterator[str]:
    for term in f.terms:
        A = term.convert_to_composition(x)[1]
        if A is not None and A.matrix is None and (error := adjoint_error(A, real=not is_complex(x))) > 1e-4:
            yield f"rmatvec is not the adjoint of matvec in A, a {A!r}: their products differ by {error:.1e}."


def _check_convexity(f: Function, x: Array) -> Iterator[str]:
    value = f(x)
    for delta in _generate_perturbations(x):
        left, right = f(x - delta), f(x + delta)
        if np.isfinite(left + right) and _is_significantly_less((left + right) / 2, value, left, right):
            yield f"The function is not convex: it is {value:.6g} at x, between values of {left:.6g} and {right:.6g}."


def _check_gradient(f: Function, x: Array) -> Iterator[str]:
    entries = np.sort(np.random.default_rng(0).permutation(x.size)[:_MAX_CHECKED_ENTRIES])
    declared = f.compute_subgradient(x).ravel()[entries]
    estimate, errors = np.zeros(len(entries), x.dtype), np.zeros(len(entries))
    for i, j in enumerate(entries):
        for axis in (1, 1j) if is_complex(x) else (1,):
            slope, error = _estimate_derivative(f, x, axis * (np.arange(x.size) == j).reshape(x.shape), abs(x.flat[j]))
            estimate[i], errors[i] = estimate[i] + axis * slope, errors[i] + error

    def find_mismatches(gradient: Array) -> Array:
        return np.abs(gradient - estimate) > 10 * errors + 1e-5 * np.abs(estimate) + 1e-9 * np.abs(estimate).max()

    if (is_wrong := find_mismatches(declared)).any():
        factor = compute_inner(declared, estimate) / (compute_inner(estimate, estimate) or np.inf)
        if factor and len(entries) > 1 and not find_mismatches(declared / factor).any():
            description = "has the wrong sign" if abs(factor + 1) < 1e-3 else f"is {factor:.4g} times what it should be"
            yield f"The gradient {description}."
        i = is_wrong.argmax()
        index = ", ".join(map(str, np.unravel_index(entries[i], x.shape)))
        yield (
            f"The gradient is wrong in {is_wrong.sum()} of {len(entries)} entries tested: at [{index}] it is "
            f"{declared[i]:.6g}, but finite differences give {estimate[i]:.6g}."
        )


def _estimate_derivative(f: Function, x: Array, direction: Array, size: float) -> tuple[float, float]:
    """A central difference and its error estimate, at the step where neighboring steps agree best."""
    steps = (size or np.abs(x).max() or 1.0) * 10.0 ** np.arange(-7, 1)
    forward, backward = (np.array([f.compute_value(x + side * step * direction) for step in steps]) for side in (1, -1))
    derivatives = (forward - backward) / (2 * steps)
    errors = np.abs(np.diff(derivatives)) + (1e-15 * np.abs(forward) / steps)[:-1]
    best = np.where(np.isfinite(errors), errors, np.inf).argmin()
    return (derivatives[best], errors[best]) if np.isfinite(errors[best]) else (0.0, np.inf)


def _check_lipschitz_constant(f: Function, x: Array) -> Iterator[str]:
    if (bound := f.get_gradient_lipschitz_constant()) is None:
        return
    gradient = f.compute_subgradient(x)
    for delta in _generate_perturbations(x, count=1):
        for _ in range(8):  # Power iteration finds the direction of largest curvature.
            change = f.compute_subgradient(x + delta) - gradient
            if not 0 < norm(change) < np.inf:
                break
            if norm(change) > 1.001 * bound * norm(delta) + 1e-6 * norm(gradient):
                yield f"lipschitz={bound:.4g} is too small: the gradient changes at {norm(change) / norm(delta):.4g}."
            delta = change * (norm(delta) / norm(change))


def _check_subgradient(f: Function, x: Array) -> Iterator[str]:
    for center in (x, *(x + delta for delta in list(_generate_perturbations(x, count=1))[2::2])):
        if not np.isfinite(value := f(center)):
            continue
        g = f.compute_subgradient(center)
        lengths = [side * scale * (norm(center) or 1.0) for scale in _PERTURBATION_SCALES for side in (1, -1)]
        directed_deltas = [length * g / (norm(g) or 1.0) for length in lengths]
        for delta in (*directed_deltas, *_generate_perturbations(center)):
            trial_value, tangent = f(center + delta), value + compute_inner(g, delta)
            if _is_significantly_less(trial_value, tangent, value):
                yield (
                    f"The subgradient {'at' if center is x else 'near'} x is invalid: its tangent reaches "
                    f"{tangent:.6g} where the function is {trial_value:.6g}, and must stay below."
                )


def _check_prox(f: Function, x: Array) -> Iterator[str]:
    natural_step = norm(x) / norm(g) if norm(x) and norm(g := f.compute_subgradient(x)) else 1.0
    for step in (1.0, 0.1 * natural_step, 3 * natural_step):
        for v in (x, *(x + delta for delta in list(_generate_perturbations(x, count=1))[4:])):
            p = f.compute_prox(v, step)
            if not np.isfinite(value := f(p) if np.isfinite(p).all() else np.nan):
                yield f"The prox with step {step:.3g} returns a point where the function is not finite."
            # (v - p) / step must be a subgradient at p.
            directions = v - p, p - v, -p, -step * f.compute_subgradient(p)
            directed_deltas = [fraction * direction for direction in directions for fraction in (1.0, 0.1, 1e-3)]
            for delta in (*directed_deltas, *_generate_perturbations(p, count=4)):
                tangent, scale = value + compute_inner(v - p, delta) / step, norm(v) * norm(delta) / step
                if np.isfinite(delta).all() and _is_significantly_less(f(p + delta), tangent, value, 1e-3 * scale):
                    hint = "" if step == 1 else " It is correct with step 1, so check how it uses the step."
                    yield f"The prox with step {step:.3g} does not minimize f(z) + |z - v|^2 / (2 step).{hint}"


def _check_conjugate(f: Function, x: Array) -> Iterator[str]:
    """Test the Fenchel-Young equality ``f(z) + f*(y) = <z, y>``, which holds for each subgradient ``y`` at ``z``."""
    for v in (x, *(x + delta for delta in _generate_perturbations(x, count=1))):
        z = f.compute_prox(v, 1.0) if f.traits.has_prox else v  # The prox also reaches breakpoints and boundaries.
        y = v - z if f.traits.has_prox else f.compute_subgradient(z)
        if not np.isfinite(norm(y)) or not np.isfinite(value := f(z)):
            continue
        try:
            declared = f.compute_conjugate_value(f.project_onto_dual_domain(y))
        except ValueError:  # The conjugate is unavailable for these data, as for a matrix-free `Quadratic`.
            return
        expected = compute_inner(z, y) - value
        # The last term allows for cancellation in v - z, and in formulas such as log(1 + t) near zero.
        if not abs(declared - expected) <= 1e-6 * (abs(value) + norm(z) * norm(y)) + 1e-12 * (norm(v) ** 2 + v.size):
            yield (
                f"The conjugate is {declared:.6g} at a subgradient y from the "
                f"{'prox' if f.traits.has_prox else 'function'}, but the Fenchel-Young equality gives {expected:.6g}."
            )
