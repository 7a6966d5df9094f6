"""Input validation and output conversion for the imaging functions."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from proxkit.backends import get_backend
from proxkit.core import validation
from proxkit.core.arrays import clip, compute_serial_inner, get_namespace, make_contiguous
from proxkit.core.certification import Evaluation
from proxkit.core.driver import SolverOptions, make_solver_options
from proxkit.core.labels import require_numeric_dtype
from proxkit.core.result import State
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.engine import MAX_BATCHES, RestorationProblem
from proxkit.engines.total_variation.problem import UNBOUNDED
from proxkit.imaging.objectives import evaluate_restoration
from proxkit.imaging.verification import run_engine

_MAX_ENTRY_COUNT = 2**30


def check_entry_count(name: str, value: Any) -> None:
    """Raise ValueError for an oversized input from its shape alone, before a conversion allocates it."""
    lengths, item = [], value
    while isinstance(item, list | tuple | range) and len(item):
        lengths.append(len(item))
        item = item[0]
    shape = (*lengths, *getattr(item, "shape", ()))
    if math.prod(shape) > _MAX_ENTRY_COUNT:
        raise ValueError(f"{name} must have at most {_MAX_ENTRY_COUNT} entries, got shape {shape}")


class InputImage:
    """A validated image. ``values`` has the output dtype and the shape (channels, *axes), without length-one axes."""

    def __init__(self, y: Any, channel_axis: int | None, allows_nan: bool = False) -> None:
        check_entry_count("y", y)
        require_numeric_dtype("y", y)
        array = validation.validate_array("y", y, real=True, check_finite=False)
        self.backend = get_backend(array)
        array = np.asarray(array) if self.backend.is_host else array
        xp = self._xp = get_namespace(array)
        self._is_integer = np.asarray(y).dtype.kind in "iu" if self.backend.is_host else xp.isdtype(y.dtype, "integral")
        if 0 in array.shape:
            raise ValueError(f"y must have at least one entry, got shape {array.shape}")
        if channel_axis is not None:
            channel_axis = validation.validate_axes("channel_axis", [channel_axis], array.ndim)[0]
        self.shape, self.channel_axis = tuple(array.shape), channel_axis
        self.spatial_shape = tuple(size for axis, size in enumerate(self.shape) if axis != channel_axis)
        self.dtype_name = "float32" if xp.finfo(array.dtype).bits <= 32 else "float64"
        self.dtype = getattr(xp, self.dtype_name)
        array = xp.astype(array, self.dtype, copy=False)
        flat = array.ravel("K") if self.backend.is_host else array
        self.norm = compute_serial_inner(flat, flat) ** 0.5
        if not (allows_nan or math.isfinite(self.norm)):
            validation.validate_array("y", array)
        self.values = self.normalize_layout(array)
        if array.ndim == 0 or self.values.ndim > 4:
            raise ValueError(f"y must have 1 to 3 axes beside channel_axis, got shape {array.shape}")

    def normalize_layout(self, array: Array) -> Array:
        moved = array[None, ...] if self.channel_axis is None else self._xp.moveaxis(array, self.channel_axis, 0)
        self._moved_shape = moved.shape
        return self._xp.reshape(moved, (moved.shape[0], *([size for size in moved.shape[1:] if size > 1] or [1])))

    def restore_layout(self, values: Floats) -> Array:
        moved = self._xp.reshape(values, self._moved_shape)
        original = moved[0, ...] if self.channel_axis is None else self._xp.moveaxis(moved, 0, self.channel_axis)
        return make_contiguous(self._xp.astype(original, self.dtype, copy=False))

    def read_signal_values(self) -> Floats:
        """A float64 copy of a 1-D NumPy signal, in which NaN marks a missing value."""
        if self.values.ndim != 2:
            raise ValueError(f"y must be 1-D, got shape {self.shape}")
        y = self.values[0].astype(np.float64)
        if np.isnan(y).all():
            raise ValueError("y has no entry that is not NaN")
        validation.validate_array("y", y[~np.isnan(y)])
        return y

    def validate_weight(self, weight: Any) -> float:
        weight, values, xp = validation.validate_number("weight", weight), self.values, self._xp
        if self._is_integer and values.ndim > 2 and 0 < weight < 0.5 and xp.max(values) - xp.min(values) > 16:
            warnings.warn(
                f"weight={weight:g} is below half a gray level of this integer image, so little changes. weight has "
                "the units of y. scikit-image rescales y to [0, 1], so multiply its weight by the dtype's maximum.",
                stacklevel=4,
            )
        return weight

    def solve_problem(self, problem: RestorationProblem, options: SolverOptions, full_output: bool) -> Any:
        full_output = validation.validate_bool("full_output", full_output)
        bounds = _round_bounds_inward(problem.bounds, self.dtype_name)

        def evaluate_state(state: State) -> Evaluation:
            rounded = self._xp.astype(state.x(), self.dtype, copy=False)
            return evaluate_restoration(problem, rounded if bounds == UNBOUNDED else clip(rounded, *bounds))

        states = problem.generate_iterates(options.tol, options.max_iter)
        method = "exact" if problem.is_1d else "primal-dual"
        result = run_engine(states, evaluate_state, self.dtype_name, options, method)
        u = self.restore_layout(result.x)
        change_points = 1 + np.flatnonzero(np.diff(result.x[0])) if problem.is_1d and full_output else None
        return (u, replace(result, x=u, weight=problem.weight, change_points=change_points)) if full_output else u


def _round_bounds_inward(bounds: tuple[float, float], dtype_name: str) -> tuple[float, float]:
    with np.errstate(over="ignore"):
        lower, upper = np.array(bounds, dtype_name)
    lower = np.nextafter(lower, np.inf) if float(lower) < bounds[0] else lower
    upper = np.nextafter(upper, -np.inf) if float(upper) > bounds[1] else upper
    if lower > upper:
        raise ValueError(f"bounds={bounds} contain no {dtype_name} value: widen them, or convert y to float64")
    return float(lower), float(upper)


def read_bounds(bounds: Any) -> tuple[float, float]:
    if bounds is None:
        return UNBOUNDED
    if not hasattr(bounds, "__len__") or len(bounds) != 2 or any(map(np.ndim, bounds)):
        raise ValueError(f"bounds must be a pair of numbers (lower, upper), got {bounds!r}")
    lower, upper = validation.validate_interval("bounds: ", *bounds)
    return float(lower), float(upper)


def read_solver_options(tol: float | None, max_iter: int | None, is_signal: bool) -> SolverOptions:
    tol = (1e-6 if is_signal else 1e-4) if tol is None else tol
    return make_solver_options(tol, MAX_BATCHES if max_iter is None else max_iter)
