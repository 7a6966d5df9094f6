"""The prox as an autograd function.

With the Jacobian ``J`` of ``x = prox(v, step)`` and the subgradient ``s = (v - x) / step``, the derivative in ``step``
is ``-J s``, because ``prox(x + t s, t) = x`` for every ``t``.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from proxkit.catalog.total_variation import TotalVariation
from proxkit.core import validation
from proxkit.core.arrays import is_complex
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.torch.composite_prox import CompositeProx
from proxkit.torch.jacobians import LinearMap, linearize_prox, require_builtin_function
from proxkit.torch.tensors import (
    convert_to_host,
    convert_to_tensor,
    copy_to_tensor,
    read_output_gradient,
    select_output_options,
)


class _ProxRequest(NamedTuple):
    f: Function
    batch_dims: int | None
    tol: float | None
    names: tuple[str, str]  # Of the point and the step, for error messages.


def prox(f: Function, v: Any, step: Any = 1.0, *, batch_dims: int | None = None, tol: float | None = None) -> Any:
    """Compute ``argmin_x f(x) + |x - v|^2 / (2 step)``, with gradients for ``v`` and ``step``.

    Parameters
    ----------
    f : Function
        A function from the catalog or its calculus. Its own parameters are constants: to learn a weight, use ``step``.
    v : Tensor
        The point, with shape ``(*batch, *variable)``.
    step : float or Tensor, default=1.0
        Non-negative step size; zero only if ``f`` is finite everywhere. A tensor's axes align with the leading axes
        of ``v``. It holds one step per sample or, if ``f`` is separable, per entry.
    batch_dims : int, default=None
        The number of leading axes of ``v`` that index independent samples. None means the axes along which ``step``
        varies, so that with one step ``v`` is one variable, as in ``f.prox(v)``.
    tol : float, default=None
        Relative duality gap of a prox without a formula. None means 1e-12, or as in `denoise_tv` for an image.

    Returns
    -------
    Tensor
        The minimizer, with the shape, dtype and device of ``v``.

    Examples
    --------
    >>> import torch
    >>> from proxkit import L1
    >>> step = torch.tensor(1.0, requires_grad=True)
    >>> x = prox(L1(), torch.tensor([3.0, 2.0, 0.5]), step)
    >>> x.sum().backward()
    >>> x.detach(), step.grad
    (tensor([2., 1., 0.]), tensor(-2.))
    """
    if not isinstance(f, Function):
        raise ValueError(f"f must be a proxkit function, got {f!r}")
    return _apply_prox(_ProxRequest(f, batch_dims, tol, ("v", "step")), v, step)


def denoise_tv(
    y: Any, weight: Any, *, isotropic: bool = True, batch_dims: int | None = None, tol: float | None = None
) -> Any:
    """Minimize ``|u - y|^2 / 2 + weight * TV(u)``, with gradients for ``y`` and ``weight``.

    Parameters
    ----------
    y : Tensor
        Noisy data, with shape ``(*batch, *spatial)`` and 1 to 3 spatial axes.
    weight : float or Tensor
        Non-negative weight of the total variation. A tensor's axes align with the leading axes of ``y``, and it holds
        one weight per sample.
    isotropic : bool, default=True
        Whether ``TV`` sums the Euclidean norm of the gradient at each point. Otherwise each axis is summed separately.
    batch_dims : int, default=None
        The number of leading axes of ``y`` that index independent samples: 1 for ``(N, L)`` or ``(N, H, W)``, and 2
        for ``(N, C, H, W)``. None means the axes along which ``weight`` varies, so that with one weight ``y`` is one
        signal, image or volume.
    tol : float, default=None
        Relative duality gap of an image or a volume; a signal is solved exactly. None means 1e-12 for a float64 sample
        of at most 1,024 entries, and otherwise 1e-7. Below 1e-10, a slower second-order method runs.

    Returns
    -------
    Tensor
        The minimizer, with the shape, dtype and device of ``y``.

    Examples
    --------
    >>> import torch
    >>> weight = torch.tensor(0.2, requires_grad=True)
    >>> u = denoise_tv(torch.tensor([0.0, 0.0, 1.0, 1.0]), weight)
    >>> u[0].backward()
    >>> u.detach(), weight.grad
    (tensor([0.1000, 0.1000, 0.9000, 0.9000]), tensor(0.5000))
    """
    return _apply_prox(_ProxRequest(TotalVariation(isotropic), batch_dims, tol, ("y", "weight")), y, weight)


def _apply_prox(request: _ProxRequest, v: Any, step: Any) -> Any:
    """Validate the shapes, and give ``step`` the axes of ``v``."""
    (f, batch_dims, tol, (v_name, step_name)), options = request, select_output_options(v)
    v, step = convert_to_tensor(v_name, v), convert_to_tensor(step_name, step)
    varying_dims = max((axis + 1 for axis, length in enumerate(step.shape) if length != 1), default=0)
    if varying_dims > v.ndim or any(a not in (1, b) for a, b in zip(step.shape, v.shape, strict=False)):
        shapes = f"{tuple(step.shape)} and {tuple(v.shape)}"
        raise ValueError(f"the axes of {step_name} must match the leading axes of {v_name}, got shapes {shapes}")
    if batch_dims is None:
        batch_dims = 0 if f.traits.is_separable else min(varying_dims, max(v.ndim - 1, 0))
    if (batch_dims := validation.validate_integer("batch_dims", batch_dims, 0)) >= max(v.ndim, 1):
        raise ValueError(f"batch_dims must be less than {v_name}.ndim={v.ndim}, got {batch_dims}")
    if varying_dims > batch_dims and not f.traits.is_separable:
        raise ValueError(f"{step_name} must be one number per sample, got shape {tuple(step.shape)} for {f!r}")
    if v_name == "y" and not 1 <= v.ndim - batch_dims <= 3:
        raise ValueError(f"y must have 1 to 3 axes after batch_dims={batch_dims}, got shape {tuple(v.shape)}")
    tol = None if tol is None else validation.validate_number("tol", tol)
    step = step.reshape((*step.shape[:varying_dims], *[1] * (v.ndim - varying_dims)))
    needs_jacobian = torch.is_grad_enabled() and (v.requires_grad or step.requires_grad)
    return _ProxFunction.apply(v, step, request._replace(batch_dims=batch_dims, tol=tol), options, needs_jacobian)


def _make_sample_solver(
    f: Function, example: Floats, tol: float | None, is_double: bool, needs_jacobian: bool
) -> Callable[[Floats, Array], tuple[Floats, LinearMap]]:
    """Return the map from ``(v, step)`` to the prox and its Jacobian, for ``f`` specialized for ``example``."""
    composite = None if f.traits.has_prox else CompositeProx(f, example)

    def solve_sample(v: Floats, step: Array) -> tuple[Floats, LinearMap]:
        if isinstance(step, float) and step == 0:
            return v, np.copy
        if composite is not None:
            return composite.solve(v, step, tol, is_double)
        x = f.compute_prox(v, step)
        return x, linearize_prox(f, v, step, x) if needs_jacobian else np.copy

    return solve_sample


def _split_samples(request: _ProxRequest, v: Floats, step: Floats) -> tuple[Function, Floats, list[Array]]:
    """Return the specialized function, the stacked samples, and the step of each."""
    f, batch_dims, _, (v_name, step_name) = request
    validation.validate_array(v_name, v)
    validation.validate_nonnegative(step_name, step)
    require_builtin_function(f)
    batch_shape, shape = v.shape[:batch_dims], v.shape[batch_dims:] or (1,)
    f, example = f.validate_input(v_name, np.zeros(shape))
    if is_complex(example):
        raise ValueError(f"proxkit.torch needs a function with real data, got {f!r}")
    if not step.all() and f.traits.has_restricted_domain:
        raise ValueError(f"{step_name} must be positive, since {f!r} is not finite everywhere")
    if f.traits.is_separable and not request.f.traits.is_deferred:  # One call broadcasts over the batch.
        return f, np.atleast_1d(v)[None], [np.maximum(np.atleast_1d(step), 1e-300)]
    count = math.prod(batch_shape)
    steps = np.broadcast_to(step, batch_shape + step.shape[len(batch_shape) :]).reshape(count, *step.shape[batch_dims:])
    return f, v.reshape(count, *shape), [each.item() if each.size == 1 else each for each in steps]


class _ProxFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, v: torch.Tensor, step: torch.Tensor, request: _ProxRequest, options: Any, needs_jacobian: bool
    ) -> torch.Tensor:
        f, samples, steps = _split_samples(request, convert_to_host(v).copy(), convert_to_host(step).copy())
        is_double = options["dtype"] == torch.float64
        solve_sample = _make_sample_solver(f, np.zeros(samples.shape[1:]), request.tol, is_double, needs_jacobian)
        x, ctx.subgradients, ctx.jacobians = np.empty_like(samples), np.empty_like(samples), []
        for index, (sample, sample_step) in enumerate(zip(samples, steps, strict=True)):
            x[index], jacobian = solve_sample(sample, sample_step)
            ctx.jacobians.append(jacobian)
            if needs_jacobian and ctx.needs_input_grad[1]:
                ctx.subgradients[index] = _compute_subgradient(f, sample, sample_step, x[index])
        ctx.step_shape, ctx.options = step.shape, [select_output_options(v), select_output_options(step)]
        return copy_to_tensor(x.reshape(v.shape), options)

    @staticmethod
    def backward(ctx: Any, output_gradient: torch.Tensor) -> tuple[Any, ...]:
        shape, gradients = output_gradient.shape, np.empty_like(ctx.subgradients)
        for index, g in enumerate(read_output_gradient(output_gradient).reshape(gradients.shape)):
            gradients[index] = ctx.jacobians[index](g)
        step_gradient = None
        if ctx.needs_input_grad[1]:
            products = torch.from_numpy((-gradients * ctx.subgradients).reshape(shape))
            step_gradient = products.sum_to_size(ctx.step_shape).to(**ctx.options[1])
        return copy_to_tensor(gradients.reshape(shape), ctx.options[0]), step_gradient, None, None, None


def _compute_subgradient(f: Function, v: Floats, step: Array, x: Floats) -> Floats:
    """Return ``(v - x) / step``, or a subgradient from ``f`` where a small step leaves no digits in the difference."""
    is_separable = f.traits.is_separable
    is_lost = np.abs(v - x) <= 1e-8 * np.abs(v)
    if f.traits.has_restricted_domain or not (is_lost.any() if is_separable else is_lost.all()):
        return (v - x) / step
    return np.where(is_lost, f.compute_subgradient(x), (v - x) / np.maximum(step, 1e-300))
