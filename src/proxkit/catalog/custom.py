"""Functions defined by a user's callables."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from proxkit.backends import get_backend
from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.functions.base import Function, Traits, has_user_callable, set_frozen_fields
from proxkit.functions.subdifferential import estimate_nearest_subgradient

Oracle = Callable[..., Any]  # A user's callable. Its result is validated on every call.


@dataclass(frozen=True, eq=False)
class Smooth(Function):
    """A user-defined convex ``fun(x)`` with its gradient ``grad(x)`` and, optionally, the gradient's Lipschitz
    constant.

    Convexity is assumed until a solver observes a violation. Return ``inf`` or NaN outside the domain.

    Prox: by L-BFGS, to about 1e-7.

    Parameters
    ----------
    fun : callable
        Maps an array to the value.
    grad : callable, default=None
        Maps an array to the gradient, of the same shape. None uses autograd, so the variable must be a PyTorch tensor.
    lipschitz : float, default=None
        Lipschitz constant of the gradient, if known.
    lower_bound : float, default=None
        A lower bound on ``fun`` over all points, if known, such as 0 for a loss. It is assumed, not checked.
        With it, the sum of this function and a norm has a duality gap.

    Examples
    --------
    >>> from proxkit import Smooth
    >>> f = Smooth(lambda x: x @ x, lambda x: 2 * x, lipschitz=2)
    >>> f.prox([3.0, 6.0]).round(3)
    array([1., 2.])
    """

    fun: Oracle
    gradient: Oracle | None
    lipschitz: float | None
    lower_bound: float | None
    traits = Traits(is_smooth=True)
    wraps_user_callable = True

    def __init__(
        self, fun: Oracle, grad: Oracle | None = None, lipschitz: float | None = None, lower_bound: float | None = None
    ) -> None:
        validation.require_callable("fun", fun)
        if grad is not None:
            validation.require_callable("grad", grad)
        lipschitz = None if lipschitz is None else validation.validate_number("lipschitz", lipschitz)
        if lower_bound is not None:
            lower_bound = validation.validate_number("lower_bound", lower_bound, min_value=-math.inf)
        set_frozen_fields(self, fun=fun, gradient=grad, lipschitz=lipschitz, lower_bound=lower_bound)

    def compute_value(self, x: Array) -> float:
        if self.gradient is None:
            _require_tensor(x)
        return call_scalar_function("fun", self.fun, x)

    def compute_subgradient(self, x: Array) -> Array:
        if self.gradient is None:
            return _differentiate_with_autograd(self.fun, x)[1]
        return call_array_function("grad", self.gradient, x)

    def compute_value_and_subgradient(self, x: Array) -> tuple[float, Array]:
        if self.gradient is None:
            return _differentiate_with_autograd(self.fun, x)
        return super().compute_value_and_subgradient(x)

    def get_gradient_lipschitz_constant(self) -> float | None:
        return self.lipschitz


@dataclass(frozen=True, eq=False)
class Nonsmooth(Function):
    """A user-defined convex ``fun(x)`` with one ``subgradient(x)`` and, optionally, ``prox(v, step)``.

    Prox: the given callable.

    Parameters
    ----------
    fun : callable
        Maps an array to the value.
    subgradient : callable
        Maps an array to one subgradient, of the same shape.
    prox : callable, default=None
        Maps ``(v, step)`` to the exact prox. Without it, only subgradient-based methods apply.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Nonsmooth
    >>> f = Nonsmooth(lambda x: np.abs(x).sum(), np.sign)
    >>> f.subgradient([3.0, -4.0])
    array([ 1., -1.])
    """

    fun: Oracle
    subgradient_oracle: Oracle
    prox_oracle: Oracle | None
    wraps_user_callable = True

    def __init__(self, fun: Oracle, subgradient: Oracle, prox: Oracle | None = None) -> None:
        validation.require_callable("fun", fun)
        validation.require_callable("subgradient", subgradient)
        if prox is not None:
            validation.require_callable("prox", prox)
        set_frozen_fields(self, fun=fun, subgradient_oracle=subgradient, prox_oracle=prox)

    @property
    def traits(self) -> Traits:
        return Traits(has_prox=self.prox_oracle is not None)

    def compute_value(self, x: Array) -> float:
        return call_scalar_function("fun", self.fun, x)

    def compute_subgradient(self, x: Array) -> Array:
        return call_array_function("subgradient", self.subgradient_oracle, x)

    def compute_prox(self, v: Array, step: Array) -> Array:
        if self.prox_oracle is None:
            return super().compute_prox(v, step)
        return call_array_function("prox", self.prox_oracle, v, step)

    def project_onto_subdifferential(self, x: Array, g: Array) -> Array:
        """Without a prox, use Gilbert's (1966) algorithm: a small step toward ``g`` gives the extreme subgradient."""
        from scipy.optimize import nnls

        if self.prox_oracle is not None:
            return estimate_nearest_subgradient(self.compute_prox, x, g)
        nearest = self.compute_subgradient(x)
        vertices, perturbation = [nearest], arrays.get_epsilon(x) ** 0.6 * (arrays.norm(x) or 1e-20)
        for _ in range(100 + 10 * math.prod(x.shape)):
            scale = max(arrays.norm(g), arrays.norm(vertices[-1]))
            if (distance := arrays.norm(g - nearest)) <= 1e-9 * scale:
                break
            vertices.append(self.compute_subgradient(x + (g - nearest) * (perturbation / distance)))
            if arrays.compute_inner(g - nearest, vertices[-1] - nearest) <= 1e-9 * scale * distance:
                break
            differences = np.array([np.ravel(arrays.move_to_host(vertex - g)) for vertex in vertices])
            offsets = (differences.view(differences.real.dtype) / scale).T  # A complex entry becomes two real ones.
            weights = nnls(np.vstack([offsets, np.ones(len(vertices))]), np.append(np.zeros(len(offsets)), 1.0))[0]
            host_vertices = list(map(arrays.move_to_host, vertices))
            nearest = arrays.cast_like(np.tensordot(weights / weights.sum(), host_vertices, 1), g)
            vertices = [vertex for vertex, weight in zip(vertices, weights, strict=True) if weight > 0]
        return nearest


def cast_to_working_precision(f: Function, x: Array) -> Array:
    """Cast to double precision, except a device array for a user's callable: PyTorch rejects mixed precisions."""
    return arrays.cast_to_double(x) if get_backend(x).supports_mixed_precision or not has_user_callable(f) else x


def _require_tensor(x: Array) -> None:
    if not is_torch_array(x):
        raise ValueError("Smooth needs grad unless the variable is a PyTorch tensor: pass grad, or a tensor as x0")


def _differentiate_with_autograd(fun: Oracle, x: Array) -> tuple[float, Array]:
    """Return the value and the gradient from one call of ``fun``, in any grad mode. No ``.grad`` attribute changes."""
    _require_tensor(x)
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        leaf = x.detach().clone().requires_grad_()
        result = fun(leaf.clone())  # A copy, since the callable may write to it.
        if not math.isfinite(value := _convert_to_scalar("fun", result, x)):
            return value, torch.full_like(x, math.nan)
        is_tracked = getattr(result, "requires_grad", False)
        gradient = torch.autograd.grad(result.real, leaf, allow_unused=True)[0] if is_tracked else None
    if gradient is None:
        raise ValueError("autograd finds no path from x to the result of fun: use only torch operations, or pass grad")
    return value, gradient.resolve_conj().contiguous()


def call_scalar_function(name: str, function: Oracle, x: Array) -> float:
    result = function(arrays.get_namespace(x).asarray(x, copy=True))  # A copy, since the callable may write to it.
    return _convert_to_scalar(name, result, x)


def _convert_to_scalar(name: str, result: Any, x: Array) -> float:
    try:
        entries = arrays.flatten_array(arrays.get_namespace(x).asarray(arrays.detach_tensor(result)))
        if entries.shape == (1,):
            return float(arrays.get_real_part(entries[0]))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must return one number, got {result!r}")


def call_array_function(name: str, function: Oracle, x: Array, *arguments: Any) -> Array:
    xp = arrays.get_namespace(x)
    result = arrays.detach_tensor(function(xp.asarray(x, copy=True), *arguments))
    result = xp.asarray(result, copy=True)  # The callable may reuse its output.
    if result.shape != x.shape and not (arrays.flatten_array(result).shape == arrays.flatten_array(x).shape == (1,)):
        raise ValueError(f"{name} must return an array of shape {tuple(x.shape)}, got {tuple(result.shape)}")
    if arrays.is_complex(result) and not arrays.is_complex(x):
        raise ValueError(f"{name} returned complex values for a real variable: pass a complex x0")
    return xp.reshape(xp.astype(result, x.dtype, copy=False), x.shape)
