"""Denoising and inpainting with total variation."""

import math
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.core import validation
from proxkit.core.arrays import get_epsilon, get_namespace, move_to_device, move_to_host, norm
from proxkit.core.device_memory import translate_memory_errors
from proxkit.core.labels import require_numeric_dtype, require_same_column_order, require_same_row_order
from proxkit.core.types import Floats, Mask
from proxkit.engines.total_variation.engine import RestorationProblem
from proxkit.engines.total_variation.tv_1d import denoise_tv_1d
from proxkit.imaging.image_validation import InputImage, check_entry_count, read_bounds, read_solver_options
from proxkit.imaging.noise import estimate_noise, select_weight

_SAMPLE_SIZE = 2048


@translate_memory_errors
def denoise_tv(
    y: Any,
    weight: Any = None,
    *,
    noise: float | None = None,
    isotropic: bool = True,
    channel_axis: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    full_output: bool = False,
) -> Any:
    """Denoise a signal, an image or a volume with a total-variation penalty.

    It minimizes ``|u - y|^2 / 2 + weight * TV(u)``. A single-channel NumPy signal is solved exactly.

    Parameters
    ----------
    y : array-like
        Noisy data, with 1 to 3 axes besides ``channel_axis``.
    weight : float, array-like or None, default=None
        Non-negative weight of the total variation, in the units of ``y``. A NumPy signal may have one per edge. None
        selects it from ``noise``.
    noise : float or None, default=None
        Standard deviation of the noise, which is only allowed if ``weight`` is None. None estimates it from ``y``.
    isotropic : bool, default=True
        Whether ``TV`` sums the Euclidean norm of the gradient at each point. Otherwise each axis is summed separately.
    channel_axis : int or None, default=None
        Axis of the color channels. The channels share one norm, so that their edges coincide.
    tol : float or None, default=None
        Largest accepted duality gap, relative to the objective. None means 1e-4, or 1e-6 for a single-axis signal.
    max_iter : int or None, default=None
        Maximum number of batches; None means 10,000. Each has 16 iterations, or 8 for a volume.
    full_output : bool, default=False
        Whether to also return a `Restoration`.

    Returns
    -------
    u : ndarray
        The minimizer, with the shape of ``y``. It is float32 for floats of at most 32 bits, and otherwise float64.
    result : Restoration
        Only if ``full_output`` is True.

    Examples
    --------
    >>> from proxkit import denoise_tv
    >>> denoise_tv([0.0, 0.0, 1.0, 1.0], 0.2).round(3)
    array([0.1, 0.1, 0.9, 0.9])
    """
    image, isotropic = InputImage(y, channel_axis), validation.validate_bool("isotropic", isotropic)
    values = image.values
    options = read_solver_options(tol, max_iter, values.ndim == 2)
    if weight is None:
        host_values = move_to_host(values)
        sigma = estimate_noise(host_values) if noise is None else validation.validate_number("noise", noise)
        weight = select_weight(host_values, sigma, isotropic)
    elif noise is not None:
        raise ValueError("give weight or noise, not both")
    check_entry_count("weight", weight)
    require_numeric_dtype("weight", weight)
    problem = RestorationProblem(values, weight, isotropic)
    weight = move_to_host(weight)
    if not image.backend.is_host and np.ndim(weight):
        raise ValueError("weight must be one number on a device; TotalVariation(weights=...).prox takes one per edge")
    if problem.is_1d and np.ndim(weight):
        weight = validation.validate_nonnegative("weight", weight)
        weight = validation.broadcast_to_vector("weight", weight, values.size - 1, "edge")
    else:
        weight = image.validate_weight(weight)
    if problem.is_1d and not validation.validate_bool("full_output", full_output):
        u = denoise_tv_1d(values[0], weight, 0)
        if _is_rounding_negligible(u, image, options.tol):  # Certifying the exact solution would double the time.
            return image.restore_layout(u)
    return image.solve_problem(problem._replace(weight=weight), options, full_output)


def _is_rounding_negligible(u: Floats, image: InputImage, tol: float) -> bool:
    """Whether the exact solution ``u`` for a signal still meets ``tol`` in the output dtype.

    Rounding is monotone, so it flips no jump and adds at most half its squared norm to the objective. That is
    compared with the objective's terms at a sample of the points, whose sum is a lower bound.
    """
    stride = len(u) // _SAMPLE_SIZE + 1
    rounding_norm = 4 * get_epsilon(image.values) * image.norm
    return bool(rounding_norm <= tol**0.5 * norm(u[::stride] - image.values[0, ::stride]) < math.inf)


@translate_memory_errors
def inpaint(
    y: Any,
    missing: Any,
    weight: float,
    *,
    bounds: Any = None,
    isotropic: bool = True,
    channel_axis: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    full_output: bool = False,
) -> Any:
    """Impute the missing entries of a signal, an image or a volume with a total-variation penalty.

    It minimizes ``|u - y|^2 / 2`` over the observed entries, plus ``weight * TV(u)``.

    Parameters
    ----------
    y : array-like
        Data, with 1 to 3 axes besides ``channel_axis``.
    missing : array-like of bool or None
        True at the missing entries. It has the shape of ``y``, with or without ``channel_axis``. None marks the
        entries where ``y`` is NaN.
    weight : float
        Non-negative weight of the total variation, in the units of ``y``.
    bounds : (float, float) or None, default=None
        Lower and upper bounds on ``u``, which hold exactly.
    isotropic : bool, default=True
        Whether ``TV`` sums the Euclidean norm of the gradient at each point. Otherwise each axis is summed separately.
    channel_axis : int or None, default=None
        Axis of the color channels. The channels share one norm, so that their edges coincide.
    tol : float or None, default=None
        Largest accepted duality gap, relative to the objective. None means 1e-4, or 1e-6 for a single-axis signal.
    max_iter : int or None, default=None
        Maximum number of batches; None means 10,000. Each has 16 iterations, or 8 for a volume.
    full_output : bool, default=False
        Whether to also return a `Restoration`.

    Returns
    -------
    u : ndarray
        The minimizer, with the shape of ``y``. It is float32 for floats of at most 32 bits, and otherwise float64.
    result : Restoration
        Only if ``full_output`` is True.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import inpaint
    >>> inpaint([1.0, np.nan, 1.0, 5.0, 5.0], None, 0.2).round(3)
    array([1.1, 1.1, 1.1, 4.9, 4.9])
    """
    require_same_row_order(y=y, missing=missing)
    require_same_column_order(y=y, missing=missing)
    image, isotropic = InputImage(y, channel_axis, allows_nan=True), validation.validate_bool("isotropic", isotropic)
    xp, values = get_namespace(image.values), image.values
    mask = ~(xp.isnan(values) if missing is None else image.normalize_layout(_read_mask(missing, image)))
    if not xp.all(xp.any(xp.reshape(mask, (mask.shape[0], -1)), axis=1)):
        raise ValueError("missing must leave at least one observed entry in each channel")
    validation.validate_array("y, where it is not missing,", values[mask])
    problem = RestorationProblem(values, image.validate_weight(weight), isotropic, mask, bounds=read_bounds(bounds))
    return image.solve_problem(problem, read_solver_options(tol, max_iter, values.ndim == 2), full_output)


def _read_mask(missing: Any, image: InputImage) -> Mask:
    xp, shape, mask = get_namespace(image.values), image.shape, missing
    check_entry_count("missing", missing)
    if get_backend(mask).is_host or mask.dtype != get_namespace(mask).bool:
        mask = np.asarray(move_to_host(mask))
        if mask.dtype.kind != "b" and not (mask.dtype.kind in "iuf" and np.isin(mask, [0, 1, 255]).all()):
            raise ValueError("missing must hold True where y is missing, and False elsewhere")
        mask = mask != 0
    mask = move_to_device(mask, image.values)
    if image.channel_axis is not None and mask.shape == image.spatial_shape:
        mask = xp.broadcast_to(xp.expand_dims(mask, axis=image.channel_axis), shape)
    if mask.shape != shape:
        raise ValueError(f"missing must have the shape of y, {shape}, got {mask.shape}")
    return mask
