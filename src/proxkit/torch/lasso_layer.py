"""The lasso as an autograd function.

On the support ``S``, the solution satisfies ``X_S'(y - X_S w_S) / n = alpha sign(w_S)``. The backward pass
differentiates this equation, which takes one solve with the Gram matrix of the support.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from proxkit.core import validation
from proxkit.core.threads import get_thread_count, map_threads
from proxkit.core.tolerances import compute_gap_threshold, estimate_squares_rounding
from proxkit.core.types import Array, Floats, Mask
from proxkit.torch.lasso_kernels import solve_gram_lassos, solve_on_supports
from proxkit.torch.tensors import (
    convert_to_host,
    convert_to_tensor,
    copy_to_tensor,
    read_output_gradient,
    select_output_options,
)

_MAX_GRAM_COLUMNS = 1000  # With more columns, the working sets of `Lasso` cost less than the Gram matrix.
_MIN_SELECTION_COLUMNS = 32  # With fewer columns, selecting the support costs more than it saves.
_CHUNK_ENTRIES = 1 << 20  # The number of Gram entries that one task reads.


def lasso(X: Any, y: Any, alpha: Any, *, tol: float = 1e-9) -> Any:
    """Minimize ``|y - X w|^2 / (2 n) + alpha |w|_1``, with gradients for ``X``, ``y`` and ``alpha``.

    The batch shapes of the three arguments broadcast against each other. There is no intercept.

    Parameters
    ----------
    X : Tensor of shape (*batch, n, p)
        The design matrix. One without batch axes is shared, and so is its Gram matrix.
    y : Tensor of shape (*batch, n)
        The target.
    alpha : float or Tensor of shape (*batch,)
        Non-negative weight of the penalty.
    tol : float, default=1e-9
        Largest accepted duality gap, relative to the objective, before rounding to the output dtype.

    Returns
    -------
    Tensor of shape (*batch, p)
        The coefficients, with exact zeros, in the promoted dtype and on the device of ``X`` and ``y``.

    Examples
    --------
    >>> import torch
    >>> alpha = torch.tensor(0.5, requires_grad=True)
    >>> w = lasso(torch.eye(2), torch.tensor([3.0, 0.5]), alpha)
    >>> w.sum().backward()
    >>> w.detach(), alpha.grad
    (tensor([2., 0.]), tensor(-2.))
    """
    options, tol = select_output_options(X, y), validation.validate_number("tol", tol)
    X, y, alpha = convert_to_tensor("X", X), convert_to_tensor("y", y), convert_to_tensor("alpha", alpha)
    X_shape, y_shape = tuple(X.shape), tuple(y.shape)
    if len(X_shape) < 2 or X_shape[-2:-1] != y_shape[-1:] or 0 in X_shape[-2:]:
        shapes = f"{X_shape} and {y_shape}"
        raise ValueError(f"X and y must have shapes (*batch, n, p) and (*batch, n) with n, p >= 1, got {shapes}")
    batch_shapes = [X_shape[:-2], y_shape[:-1], tuple(alpha.shape)]
    try:
        batch_shape = np.broadcast_shapes(*batch_shapes) if any(batch_shapes) else ()
    except ValueError:
        raise ValueError(f"the batch shapes of X, y and alpha must broadcast, got {batch_shapes}") from None
    return _LassoFunction.apply(X, y, alpha, batch_shape, tol, options)


def _flatten_batch(array: Floats, batch_shape: tuple[int, ...], core_ndim: int) -> Floats:
    """Broadcast to ``batch_shape``, and merge the batch axes into one."""
    core_shape = array.shape[array.ndim - core_ndim :]
    if array.shape != batch_shape + core_shape:
        array = np.broadcast_to(array, batch_shape + core_shape)
    return array.reshape(-1, *core_shape)


def _flatten_design(X: Floats, batch_shape: tuple[int, ...]) -> Floats:
    """A shared matrix keeps a batch axis of length one."""
    return X.reshape(1, *X.shape[-2:]) if math.prod(X.shape[:-2]) == 1 else _flatten_batch(X, batch_shape, 2)


def _multiply_rows(rows: Floats, matrices: Floats) -> Floats:
    return rows @ matrices[0] if len(matrices) == 1 else np.vecmat(rows, matrices)


def _map_chunks(function: Callable[[slice, Floats], None], X: Floats, count: int) -> None:
    """Call ``function`` with each chunk of the samples and its matrices, on threads if there are several chunks."""
    size = max(_CHUNK_ENTRIES // X.shape[2] ** 2, 1)
    if count <= size:
        return function(slice(None), X)
    if len(X) == 1 and X.shape[2] <= _MAX_GRAM_COLUMNS:  # Each chunk computes the shared Gram matrix.
        size = max(size, math.ceil(count / 4))
    chunks = [slice(start, start + size) for start in range(0, count, size)]
    map_threads(lambda chunk: function(chunk, X if len(X) == 1 else X[chunk]), chunks, get_thread_count())


def _certify_coefs(X: Floats, y: Floats, weights: Floats, coefs: Floats, norms: Array, tol: float) -> Mask:
    """Whether each duality gap meets ``tol``. It comes from the data, and not from the Gram matrix."""
    residuals = y - _multiply_rows(coefs, X.mT)
    correlations, squares = _multiply_rows(residuals, X), np.vecdot(residuals, residuals)
    scales = weights / np.maximum(np.abs(correlations).max(axis=1, initial=1e-300), weights)
    penalties = weights * np.vecdot(coefs, np.sign(coefs))
    gaps = (1 - scales) ** 2 * squares / 2 + penalties - scales * np.vecdot(coefs, correlations)
    thresholds = compute_gap_threshold(squares / 2 + penalties, gaps, tol, 0.0)
    is_certified = gaps <= thresholds
    return is_certified if is_certified.all() else gaps <= thresholds + estimate_squares_rounding(norms, squares**0.5)


def _solve_batch(X: Floats, y: Floats, alphas: Floats, tol: float) -> Floats:
    """`Lasso` solves the samples that the Gram matrix does not, and warns if it fails too."""
    n, p = X.shape[1:]
    coefs, weights, norms = _multiply_rows(y, X), n * alphas, np.sqrt(np.vecdot(y, y))

    def solve_chunk(chunk: slice, matrices: Floats) -> None:
        solve_gram_lassos(matrices.mT @ matrices, norms[chunk], weights[chunk], coefs[chunk])

    if can_use_gram := p <= _MAX_GRAM_COLUMNS:
        _map_chunks(solve_chunk, X, len(y))
    for i in (~_certify_coefs(X, y, weights, coefs, norms, tol)).nonzero()[0] if can_use_gram else range(len(y)):
        from proxkit.estimators.lasso import Lasso  # It imports scikit-learn, which is slow.

        coefs[i] = Lasso(float(alphas[i]), fit_intercept=False, tol=tol).fit(X[i % len(X)], y[i]).coef_
    return coefs


def _solve_adjoint_systems(X: Floats, coefs: Floats, gradients: Floats) -> Floats:
    """Return ``z`` with ``X_S'X_S z_S = gradients_S`` for each sample. A dependent column of ``S`` is held fixed."""
    z = gradients.copy()

    def solve_chunk(chunk: slice, matrices: Floats) -> None:
        if matrices.shape[2] <= _MIN_SELECTION_COLUMNS:
            return solve_on_supports(matrices.mT @ matrices, coefs[chunk], z[chunk])
        columns = np.flatnonzero(coefs[chunk].any(axis=0))
        matrices, rhs = matrices.take(columns, axis=2), z[chunk].take(columns, axis=1)
        solve_on_supports(matrices.mT @ matrices, coefs[chunk].take(columns, axis=1), rhs)
        z[chunk] = 0.0
        z[chunk, columns] = rhs

    _map_chunks(solve_chunk, X, len(coefs))
    return z


class _LassoFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, X: torch.Tensor, y: torch.Tensor, alpha: torch.Tensor, batch_shape: Any, tol: float, options: Any
    ) -> torch.Tensor:
        design, targets, alphas = map(convert_to_host, (X, y, alpha))
        if not math.isfinite(np.vdot(design, design) + np.vdot(targets, targets) + np.vdot(alphas, alphas)):
            for name, array in {"X": design, "y": targets, "alpha": alphas}.items():
                validation.validate_array(name, array)
        if np.count_nonzero(alphas < 0):
            raise ValueError("alpha must not be negative")
        design, targets = _flatten_design(design, batch_shape), _flatten_batch(targets, batch_shape, 1)
        coefs = _solve_batch(design, targets, _flatten_batch(alphas, batch_shape, 0), tol)
        ctx.arrays = design, targets, coefs, batch_shape
        ctx.save_for_backward(X, y, alpha)  # Autograd then detects an in-place change to the arrays that they share.
        return copy_to_tensor(coefs.reshape(*batch_shape, design.shape[2]), options)

    @staticmethod
    def backward(ctx: Any, output_gradient: torch.Tensor) -> tuple[Any, ...]:
        (X, y, alpha), (design, targets, coefs, batch_shape) = ctx.saved_tensors, ctx.arrays
        (n, p), (needs_X, needs_y, needs_alpha) = design.shape[1:], ctx.needs_input_grad[:3]
        z = _solve_adjoint_systems(design, coefs, read_output_gradient(output_gradient).reshape(coefs.shape))
        images, gradients = _multiply_rows(z, design.mT), [None] * 6
        if needs_X:
            residuals = targets - _multiply_rows(coefs, design.mT)
            if len(design) == 1:
                products = (residuals.T @ z - images.T @ coefs).reshape(X.shape)
            else:
                products = np.stack([residuals, -images], axis=2) @ np.stack([z, coefs], axis=1)
                products = products.reshape(*batch_shape, n, p)
            gradients[0] = _reduce_gradient(products, X)
        if needs_y:
            gradients[1] = _reduce_gradient(images.reshape(*batch_shape, n), y)
        if needs_alpha:
            gradients[2] = _reduce_gradient((-n * np.vecdot(np.sign(coefs), z)).reshape(batch_shape), alpha)
        return tuple(gradients)


def _reduce_gradient(gradient: Floats, tensor: torch.Tensor) -> Any:
    """Sum over the axes along which ``tensor`` was broadcast, and convert to its dtype and device."""
    result = torch.from_numpy(gradient)
    result = result if gradient.shape == tensor.shape else result.sum_to_size(tensor.shape)
    return result if tensor.is_cpu and tensor.dtype is torch.float64 else result.to(tensor)
