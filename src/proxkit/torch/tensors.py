"""Conversions between the layers' tensor arguments and the float64 host arrays on which they compute."""

import functools
from typing import Any

import numpy as np
import torch

from proxkit.core import validation
from proxkit.core.types import Floats

_HOST_OPTIONS = {"dtype": torch.float64, "device": torch.device("cpu")}


def convert_to_tensor(name: str, value: Any) -> torch.Tensor:
    """Return a dense real tensor. Any other input becomes one on the CPU, in float64 unless it is a float array."""
    if isinstance(value, float):
        return torch.scalar_tensor(value, **_HOST_OPTIONS)
    if not isinstance(value, torch.Tensor):
        return torch.from_numpy(np.array(validation.validate_array(name, value, real=True), order="C"))
    if value.layout != torch.strided or value.is_complex():
        raise ValueError(f"{name} must be a dense real tensor, got {value.dtype} with layout {value.layout}")
    return value


def select_output_options(*arguments: Any) -> dict[str, Any]:
    """Return the ``dtype`` and ``device`` of a result: those of the tensors among ``arguments``, promoted."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()} or {torch.float64}
    devices = {tensor.device for tensor in tensors} or {torch.device("cpu")}
    if len(devices) > 1:
        raise ValueError(f"the tensors must be on one device, got {sorted(map(str, devices))}")
    return {"dtype": functools.reduce(torch.promote_types, dtypes), "device": devices.pop()}


def convert_to_host(tensor: torch.Tensor) -> Floats:
    """Return a C-ordered float64 array, which may share memory with ``tensor``."""
    array = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)  # NumPy has no bfloat16.
    return np.asarray(array, np.float64, order="C")


def read_output_gradient(gradient: torch.Tensor) -> Floats:
    """Convert the argument of a backward pass. With ``once_differentiable``, some Hessians would silently be zero."""
    if torch.is_grad_enabled():
        raise RuntimeError("the layers of proxkit.torch have no second derivatives: use create_graph=False")
    return convert_to_host(gradient)


def copy_to_tensor(array: Floats, options: dict[str, Any]) -> torch.Tensor:
    """Return a new tensor with the ``dtype`` and ``device`` in ``options``."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor if options == _HOST_OPTIONS else tensor.to(**options)
