"""The observations of a trend, grouped by position."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.labels import require_numeric_dtype
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices, Mask

_TIE_RTOL = 8 * EPS
_MAX_TIE_FRACTION = 1e-12  # Of the range of the positions, so that a large offset creates no ties.


class TrendData(NamedTuple):
    y: Floats  # In the caller's order, with NaN for a missing value.
    position_indices: Indices  # The index into `x` of each entry of `y`.
    x: Floats  # The distinct positions, increasing. The next three fields have an entry for each.
    first_indices: Indices  # The first entry of `y` at the position.
    counts: Floats  # The number of observed values.
    means: Floats
    tie_loss: float  # Half the sum of squares around `means`, which no trend can reduce.


def group_observations(y: Floats, x: Any) -> TrendData:
    indices, is_observed = np.arange(len(y)), ~np.isnan(y)
    positions = indices.astype(np.float64) if x is None else _read_positions(x, len(y))
    if _find_distinct_neighbors(positions).all():
        return TrendData(y, indices, positions, indices, is_observed.astype(np.float64), y, 0.0)
    distinct, ranks = np.unique(positions, return_inverse=True)
    is_first = np.append(True, _find_distinct_neighbors(distinct))
    positions, position_indices = distinct[is_first], (np.cumsum(is_first) - 1)[ranks]
    first_indices = np.unique(position_indices, return_index=True)[1]
    groups, observed, means = position_indices[is_observed], y[is_observed], np.full(len(positions), np.nan)
    counts = np.bincount(groups, minlength=len(positions)).astype(np.float64)
    means[groups] = observed  # Summing relative to one member avoids the rounding error of an offset.
    means += np.bincount(groups, observed - means[groups], len(positions)) / counts.clip(min=1)
    tie_loss = float(np.sum((observed - means[groups]) ** 2)) / 2
    return TrendData(y, position_indices, positions, first_indices, counts, means, tie_loss)


def _find_distinct_neighbors(positions: Floats) -> Mask:
    """Whether each position exceeds the previous one by more than rounding error, unlike ``0.1 + 0.2`` and ``0.3``."""
    max_tie_spacing = _MAX_TIE_FRACTION * np.ptp(positions)
    return np.diff(positions) > np.minimum(_TIE_RTOL * np.abs(positions[1:]), max_tie_spacing)


def _read_positions(x: Any, length: int) -> Floats:
    if getattr(getattr(x, "dtype", None), "tz", None):  # NumPy would convert these pandas timestamps to objects.
        x = np.asarray(x, "datetime64[us]")
    dates = np.asarray(move_to_host(x))
    if dates.dtype.kind == "O" and all(isinstance(date, datetime.date) for date in dates.flat):
        dates = dates.astype("datetime64[us]")
    if dates.dtype.kind in "mM":
        x = (dates - dates.min()) / np.timedelta64(1, "D")
    require_numeric_dtype("x", x)
    positions = np.asarray(validation.validate_array("x", move_to_host(x), real=True), dtype=np.float64)
    if positions.shape != (length,):
        raise ValueError(f"x must have one position per entry of y ({length}), got shape {positions.shape}")
    return positions
