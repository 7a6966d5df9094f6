"""Deblurring with total variation."""

from typing import Any

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.device_memory import translate_memory_errors
from proxkit.engines.total_variation.engine import RestorationProblem, can_deblur
from proxkit.imaging.image_validation import InputImage, check_entry_count, read_bounds, read_solver_options


@translate_memory_errors
def deblur(
    y: Any,
    psf: Any,
    weight: float,
    *,
    bounds: Any = None,
    isotropic: bool = True,
    channel_axis: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    full_output: bool = False,
) -> Any:
    """Deblur a signal, an image or a volume with a total-variation penalty.

    It minimizes ``|scipy.ndimage.convolve(u, psf, mode="reflect") - y|^2 / 2 + weight * TV(u)``.

    Parameters
    ----------
    y : array-like
        Blurred data, with 1 to 3 axes besides ``channel_axis``.
    psf : array-like
        Point spread function, with the axes of ``y`` except ``channel_axis``. Its sum must be nonzero. It need not be
        symmetric or sum to one.
    weight : float
        Positive weight of the total variation, in the units of ``y``.
    bounds : (float, float) or None, default=None
        Lower and upper bounds on ``u``, which hold exactly.
    isotropic : bool, default=True
        Whether ``TV`` sums the Euclidean norm of the gradient at each point. Otherwise each axis is summed separately.
    channel_axis : int or None, default=None
        Axis of the color channels. The channels share one norm, so that their edges coincide.
    tol : float or None, default=None
        Largest accepted duality gap, relative to the objective. None means 1e-4, or 1e-6 for a single-axis signal.
    max_iter : int or None, default=None
        Maximum number of batches; None means 10,000. Each has 20 iterations.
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
    >>> from proxkit import deblur
    >>> deblur([1.0, 1.0, 2.0, 4.0, 5.0, 5.0], [0.25, 0.5, 0.25], 0.01).round(1)
    array([1., 1., 1., 5., 5., 5.])
    """
    check_entry_count("psf", psf)
    image = InputImage(y, channel_axis)
    psf = np.asarray(validation.validate_array("psf", move_to_host(psf), real=True), dtype=np.float64)
    shape = image.spatial_shape
    if psf.ndim != len(shape) or not psf.size:
        raise ValueError(f"psf must have {len(shape)} axes, like y without its channels; got shape {psf.shape}")
    if not can_deblur(psf):
        raise ValueError("psf sums to zero, so the mean of the image is undetermined")
    psf = np.atleast_1d(psf.sum(axis=tuple(axis for axis, size in enumerate(shape) if size == 1)))
    weight = image.validate_weight(validation.validate_number("weight", weight, positive=True))
    isotropic = validation.validate_bool("isotropic", isotropic)
    problem = RestorationProblem(image.values, weight, isotropic, psf=psf, bounds=read_bounds(bounds))
    return image.solve_problem(problem, read_solver_options(tol, max_iter, image.values.ndim == 2), full_output)
