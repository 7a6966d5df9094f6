"""The Chambolle-Pock iterates as whole-array operations, for an image on a device."""

from concurrent.futures import Executor

import numpy as np

from proxkit.core.arrays import cast_to_double, clip, compute_device_inner, copy_array, get_namespace, make_zeros
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.operators import DeviceTVOperators
from proxkit.engines.total_variation.problem import TVProblem, get_batch_size


class DeviceLayout:
    """The counterpart of `NumPyLayout` that keeps the shape (channels, *axes)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.spatial_axes = tuple(range(1, len(shape)))

    def to_grid(self, values: Array, center: float | None = None) -> Array:
        return values if center is None else cast_to_double(values) - center

    def from_grid(self, values: Array, bounds: tuple[float, float] | None = None) -> Array:
        return values if bounds is None else clip(values, *bounds)


class DeviceGridIterates:
    """`GridIterates` on arrays of shape (channels, *axes). The thread pool is not used."""

    def __init__(self, problem: TVProblem, dtype: type, pool: Executor) -> None:
        y, xp = problem.y, get_namespace(problem.y)
        self._problem, self.dtype, self.axis_count = problem, dtype, y.ndim - 1
        self.batch_size = get_batch_size(self.axis_count)
        self._operators = DeviceTVOperators(tuple(y.shape), problem.is_isotropic)
        self._data = xp.astype(y, getattr(xp, np.dtype(dtype).name))
        self._u = self._extrapolated = clip(self._data, *problem.bounds)
        self._duals = make_zeros(self._operators.gradient.dimsd, self._data)

    def convert_to_float64(self) -> None:
        self.dtype, self._data = np.float64, self._problem.y
        self._u, self._extrapolated, self._duals = map(cast_to_double, (self._u, self._extrapolated, self._duals))

    def _select_observed(self, if_observed: Array, if_missing: Array) -> Array:
        mask = self._problem.observed_mask
        return if_observed if mask is None else get_namespace(if_observed).where(mask, if_observed, if_missing)

    def run_iterations(self, steps: Floats) -> None:
        D, project = self._operators.gradient, self._operators.project_onto_dual_ball
        for tau, sigma, theta in steps.tolist():
            self._duals = project(self._duals + D.apply_forward(sigma * self._extrapolated), 1.0)
            v = self._u - tau * D.apply_adjoint(self._duals, self._u)
            u = clip(self._select_observed((v + tau * self._data) / (1 + tau), v), *self._problem.bounds)
            self._extrapolated, self._u = u + theta * (u - self._u), u

    def compute_objective_and_gap(self) -> tuple[float, float]:
        y, u, (lower, upper) = self._problem.y, cast_to_double(self._u), self._problem.bounds
        xp, D = get_namespace(y), self._operators.gradient
        field, duals = D.apply_forward(u), self._operators.project_onto_dual_ball(cast_to_double(self._duals), 1.0)
        divergence, variation = -D.apply_adjoint(duals, u), xp.sum(self._operators.compute_pointwise_norms(field))
        # The Fenchel-Young gap of the data term, from the point that attains its conjugate at `divergence`.
        active_bound = xp.where(divergence > 0, upper, u * 0 + lower)
        maximizer = clip(self._select_observed(y + divergence, active_bound), lower, upper)
        data_gap = compute_device_inner(u - maximizer, self._select_observed((u + maximizer) / 2 - y, 0.0) - divergence)
        fun = float(xp.sum(self._select_observed(u - y, 0.0) ** 2) / 2 + variation)
        return fun, max(float(variation - compute_device_inner(field, duals) + data_gap), 0.0)

    def get_image(self) -> Array:
        return copy_array(cast_to_double(self._u))
