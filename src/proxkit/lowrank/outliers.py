"""Separating the outliers of a robust PCA from dense noise."""

import math

import numpy as np

from proxkit.core.arrays import move_to_host
from proxkit.core.types import Array, Floats
from proxkit.engines.low_rank.subspace import Factors

_OUTLIER_THRESHOLD = 4.0  # Standard deviations of the noise.
_NORMAL_MEDIAN_DEVIATION = 0.6745
_SAMPLE_SIZE = 2**15


def find_large_residuals(sparse: Array, observed_mask: Array, factors: Factors) -> Array:
    """Mark the entries where the data minus the signal components of ``factors`` exceed the noise threshold."""
    sigma, signal_rank = _estimate_noise(sparse, observed_mask, factors)
    if signal_rank < factors.rank:
        left, values, right = (part[..., signal_rank:] for part in factors)
        sparse = sparse + (left * values) @ right.T
    return abs(sparse) > _OUTLIER_THRESHOLD * sigma


def _estimate_noise(sparse: Array, observed_mask: Array, factors: Factors) -> tuple[float, int]:
    """The standard deviation of the noise, and the number of singular values above those of such noise.

    The decomposition splits dense noise between ``sparse`` and the trailing singular values, so the two estimates
    depend on each other. The iteration starts at half the full rank, above which no signal is recoverable.
    """
    row_count, column_count = sparse.shape
    row_stride = math.ceil(row_count / max(_SAMPLE_SIZE**0.5, _SAMPLE_SIZE / column_count))
    column_stride = math.ceil(column_count / max(_SAMPLE_SIZE**0.5, _SAMPLE_SIZE / row_count))
    sample, sample_mask = (move_to_host(part[::row_stride, ::column_stride]) for part in (sparse, observed_mask))
    left, right = move_to_host(factors.left[::row_stride, :]), move_to_host(factors.right[::column_stride, :])
    values = move_to_host(factors.singular_values)
    rank = min(len(values), (min(row_count, column_count) + 1) // 2)
    while True:
        noise: Floats = sample + (left[:, rank:] * values[rank:]) @ right[:, rank:].T
        sigma = float(np.median(np.abs(noise[sample_mask]))) / _NORMAL_MEDIAN_DEVIATION if sample_mask.any() else 0.0
        signal_rank = int(np.count_nonzero(values > sigma * (row_count**0.5 + column_count**0.5)))
        if signal_rank >= rank:
            return sigma, rank
        rank = signal_rank
