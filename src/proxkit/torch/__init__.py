"""Differentiable layers and proximal optimizers for PyTorch. No other part of proxkit imports this package."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError('proxkit.torch needs PyTorch: pip install "proxkit[torch]"', name="torch") from error

from proxkit.torch.lasso_layer import lasso
from proxkit.torch.optimizers import ProxAdam, ProxSGD
from proxkit.torch.prox_layer import denoise_tv, prox

__all__ = ["ProxAdam", "ProxSGD", "denoise_tv", "lasso", "prox"]
