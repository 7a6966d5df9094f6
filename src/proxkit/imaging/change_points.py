"""Detection of changes in the level of a signal, with the noise and the penalty estimated from it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.labels import is_pandas
from proxkit.core.types import Floats, Indices, Mask
from proxkit.imaging.change_points_kernels import partition_signal
from proxkit.imaging.change_points_noise import NoiseModel, compute_default_penalty, estimate_noise_model
from proxkit.imaging.image_validation import InputImage

_MIN_OUTLIER_THRESHOLD = 3.0  # In standard deviations.
_OUTLIER_RUN_LENGTH = 3.5  # A longer run of gross outliers pays for two changes, if the noise is independent.
_MAX_AUTOCORRELATION_UPDATES = 8
_MAX_STANDARDIZED_VALUE = 1e14  # Beyond it, the spacing of floats approaches the noise.


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The result of `change_points`.

    Attributes
    ----------
    positions : ndarray of int
        The index that starts each segment after the first, in increasing order.
    labels : ndarray or pandas.Index
        The index labels at ``positions`` if ``y`` is a pandas Series, and otherwise ``positions``.
    means : ndarray of shape (len(positions) + 1,)
        The mean of each segment, without its outliers.
    fitted : ndarray or pandas.Series of shape (n_points,)
        The mean of each point's segment, also where ``y`` is missing.
    outliers : ndarray of int
        The indices of the points that are too far from their segment's level to affect it.
    noise : float
        The standard deviation of the noise, or its median if it varies along the signal.
    penalty : float
        The cost of a change, in units of the noise variance.

    Examples
    --------
    >>> from proxkit import change_points
    >>> change_points([1, 1, 1, 5, 5, 5]).fitted
    array([1., 1., 1., 5., 5., 5.])
    """

    positions: Indices
    labels: Any = field(repr=False)
    means: Floats
    fitted: Any = field(repr=False)
    outliers: Indices = field(repr=False)
    noise: float
    penalty: float
    _y: Floats = field(repr=False)

    def plot(self, ax: Any = None) -> Any:
        """Plot the signal, its outliers and the segment means.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on; by default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.
        """
        from proxkit.plotting.segments import plot_segments

        x, names = np.arange(len(self._y)), ("index", None)
        if is_pandas(self.fitted):
            index, names = self.fitted.index, ("index", self.fitted.name)
            if index.dtype.kind in "iufM" and index.is_monotonic_increasing:
                x, names = index, (index.name, self.fitted.name)
        return plot_segments(x, self._y, np.asarray(self.fitted), self.outliers, names, ax)


class _Partition(NamedTuple):
    starts: Indices
    segment_ids: Indices
    is_inlier: Mask
    noise: float
    penalty: float


def change_points(y: Any, penalty: float | None = None, *, noise: float | None = None) -> Segmentation:
    """Find where the level of a signal changes.

    The segments minimize the sum of squared standardized residuals plus ``penalty`` per change. Each square is
    truncated at three or more standard deviations, so that outliers do not become segments.

    Parameters
    ----------
    y : array-like or Series of shape (n_points,)
        The signal. NaN marks a missing value. A segment starts at an observed value.
    penalty : float or None, default=None
        Positive cost of a change, in units of the noise variance. None means about ``2 * log(n_points) + 3``, raised if
        the noise is autocorrelated.
    noise : float or None, default=None
        Positive standard deviation of independent noise. None estimates it from the differences of ``y``, with its
        autocorrelation, and separately for intervals in which it differs.

    Returns
    -------
    Segmentation
        The ``positions`` of the changes, the segment ``means`` and the ``fitted`` signal.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import change_points
    >>> y = np.repeat([0.0, 2.0, 1.0], 100) + np.random.default_rng(0).normal(0, 0.2, 300)
    >>> result = change_points(y)
    >>> result.positions.tolist(), result.means.round(1).tolist()
    ([100, 200], [0.0, 2.0, 1.0])
    """
    penalty = None if penalty is None else validation.validate_number("penalty", penalty, positive=True)
    signal = InputImage(move_to_host(y), None, allows_nan=True)
    values = signal.read_signal_values()
    observed_indices = np.flatnonzero(~np.isnan(values))
    observed = values[observed_indices]
    if noise is None:
        noise_model = estimate_noise_model(observed, float(np.finfo(signal.dtype).eps))
    else:
        noise_model = NoiseModel(
            np.full(len(observed), validation.validate_number("noise", noise, positive=True)), float(noise)
        )
    partition = _partition_signal(observed - np.median(observed), noise_model, penalty)
    positions, means = observed_indices[partition.starts[1:]], _compute_means(observed, partition)
    fitted, labels = np.repeat(means, np.diff(positions, prepend=0, append=len(values))), positions
    if is_pandas(y) and y.ndim == 1:
        fitted, labels = type(y)(fitted, index=y.index, name=y.name), y.index[positions]
    outliers = observed_indices[~partition.is_inlier]
    return Segmentation(positions, labels, means, fitted, outliers, partition.noise, partition.penalty, values)


def _compute_means(y: Floats, partition: _Partition) -> Floats:
    """Relative to one inlier of each segment, so that a constant segment has its exact value."""
    ids, inliers = partition.segment_ids[partition.is_inlier], y[partition.is_inlier]
    references, segment_count = y[partition.starts], len(partition.starts)
    references[ids] = inliers
    counts = np.bincount(ids, minlength=segment_count).clip(min=1)
    return references + np.bincount(ids, inliers - references[ids], segment_count) / counts


def _partition_signal(y: Floats, noise: NoiseModel, penalty: float | None) -> _Partition:
    """Raise the assumed autocorrelation until it is consistent with the residuals. Spurious changes would hide it."""
    default_penalty = compute_default_penalty(len(y))
    threshold = max(math.sqrt(2 * default_penalty / _OUTLIER_RUN_LENGTH), _MIN_OUTLIER_THRESHOLD)
    unit, autocorrelation = noise.deviations.max(), 0.0
    with np.errstate(over="ignore"):
        y = (y / unit).clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE)
    for _ in range(_MAX_AUTOCORRELATION_UPDATES):
        # For AR(1) noise, these factors convert the variance of differences to the marginal and the long-run one.
        scale, inflation = (1 - autocorrelation) ** -0.5, (1 + autocorrelation) / (1 - autocorrelation)
        change_cost = penalty or (1.0 if noise.is_exact else default_penalty * inflation)
        starts, levels = partition_signal(y, deviations := noise.deviations * (scale / unit), threshold, change_cost)
        segment_ids = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(y)))
        residuals = (y - levels[segment_ids]) / deviations
        is_inlier, residuals = np.abs(residuals) <= threshold, residuals.clip(-threshold, threshold)
        estimate = min(
            float(residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1.0)), noise.max_autocorrelation
        )
        if 1 - estimate > 0.97 * (1 - autocorrelation):
            break
        autocorrelation = estimate
    return _Partition(starts, segment_ids, is_inlier, noise.level * scale, change_cost)
