"""The total-variation primitives as fused GPU kernels."""

import math
from concurrent.futures import Executor
from typing import Any, cast

import numpy as np

from proxkit.backends import get_backend
from proxkit.backends.cuda import CUDABackend
from proxkit.core.arrays import cast_to_double, clip, get_namespace, move_to_host
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation import cuda_kernels as kernels
from proxkit.engines.total_variation.cuda_kernels import DATA, FIRST_BUFFER, PRIMAL
from proxkit.engines.total_variation.dual_update import DualPair, DualUpdate
from proxkit.engines.total_variation.operators import DeviceTVOperators
from proxkit.engines.total_variation.problem import TVProblem, compute_dual_scale, get_batch_size

_BLOCK_SIZE = 256
_MAX_BLOCK_COUNT = 2**22
_MAX_REDUCTION_BLOCK_COUNT = 1024  # Enough threads to occupy a large GPU.


class _Launcher:
    """Launches the kernels for images of shape (channels, *axes)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._point_count = math.prod(shape[1:])
        if self._point_count >= 2**31:  # The kernels index points in 32 bits.
            raise ValueError(f"an image on a GPU must have fewer than 2**31 points per channel, got shape {shape[1:]}")
        self.image_shape, self.strides = (shape[0], self._point_count), (math.prod(shape[2:]), math.prod(shape[3:]))
        self._block_size = min(_BLOCK_SIZE, self._point_count)
        self._block_count = min(-(-self._point_count // self._block_size), _MAX_BLOCK_COUNT)

    def flatten_points(self, array: Array, *leading_shape: int) -> Array:
        return get_namespace(array).reshape(array, (*leading_shape, *self.image_shape))

    def launch_kernel(self, function: Any, array: Array, *arguments: Any) -> None:
        backend = cast(CUDABackend, get_backend(array))
        backend.launch_kernel(function, self._block_count, self._block_size, array, *arguments)

    def compute_sums(self, function: Any, sum_count: int, array: Array, *arguments: Any) -> list[float]:
        """Run a reduction kernel, whose first argument receives the partial sums. This synchronizes once."""
        xp, backend = get_namespace(array), cast(CUDABackend, get_backend(array))
        grid_shape = min(self._block_count, _MAX_REDUCTION_BLOCK_COUNT), self._block_size
        sums = xp.empty((sum_count, math.prod(grid_shape)), dtype=xp.float64, device=array.device)
        backend.launch_kernel(function, *grid_shape, sums, array, *arguments)
        # CuPy reduces each output in one block, so the last stage is left to the host.
        return move_to_host(xp.sum(xp.reshape(sums, (sum_count, *grid_shape)), axis=2)).sum(axis=1).tolist()


class CUDAGridIterates:
    """`GridIterates` on arrays of shape (channels, *axes), with one launch per iteration. The pool is not used."""

    def __init__(self, problem: TVProblem, dtype: type, pool: Executor) -> None:
        y, mask = problem.y, problem.observed_mask
        self._problem, self._launcher, self.axis_count = problem, _Launcher(tuple(y.shape)), y.ndim - 1
        self._y, self.batch_size = self._launcher.flatten_points(y), get_batch_size(self.axis_count)
        self._source, self._target = FIRST_BUFFER, FIRST_BUFFER + y.ndim
        self._mask_field = 0 if mask is None else FIRST_BUFFER + 2 * y.ndim
        self._kernel = kernels.specialize_iteration(self.axis_count, y.shape[0], problem.is_isotropic)
        xp, self.dtype = get_namespace(y), dtype
        shape = FIRST_BUFFER + 2 * y.ndim + (mask is not None), *self._y.shape
        self._state = state = xp.zeros(shape, dtype=getattr(xp, np.dtype(dtype).name), device=y.device)
        state[DATA, ...] = self._y
        start = state[DATA, ...] if mask is None else clip(state[DATA, ...], *problem.bounds)
        state[PRIMAL : FIRST_BUFFER + 1, ...] = start  # The first buffer starts with the extrapolated image.
        if mask is not None:
            state[self._mask_field, ...] = self._launcher.flatten_points(mask)

    def convert_to_float64(self) -> None:
        self.dtype, self._state = np.float64, cast_to_double(self._state)
        self._state[DATA, ...] = self._y

    def run_iterations(self, steps: Floats) -> None:
        launcher, radius, one = self._launcher, self.dtype(self._problem.bounds[1]), self.dtype(1)
        for step_sizes in steps.astype(self.dtype):
            fields = self._source, self._target, self._mask_field
            launcher.launch_kernel(self._kernel, self._state, *launcher.strides, *fields, *step_sizes, radius, one)
            self._source, self._target = self._target, self._source

    def compute_objective_and_gap(self) -> tuple[float, float]:
        problem, dual_scale = self._problem, compute_dual_scale(self.axis_count * self._y.shape[0], self.dtype)
        layout = *self._launcher.strides, self._source, self._mask_field, self.axis_count
        constants = problem.is_isotropic, problem.bounds[1], dual_scale
        arguments = self._y, self._state, *layout, *constants
        fun, gap = self._launcher.compute_sums(kernels.sum_objective_and_gap, 2, *arguments)
        return fun, max(gap, 0.0)

    def get_image(self) -> Array:
        xp = get_namespace(self._y)
        return xp.reshape(xp.astype(self._state[PRIMAL, ...], xp.float64, copy=True), self._problem.y.shape)


class CUDATVOperators(DeviceTVOperators):
    def __init__(self, shape: tuple[int, ...], is_isotropic: bool) -> None:
        super().__init__(shape, is_isotropic)
        self._launcher = _Launcher(shape)

    def compute_variation(self, u: Array) -> float:
        arguments = self._launcher.flatten_points(u), *self._launcher.strides, len(self.axes), self._is_isotropic
        return self._launcher.compute_sums(kernels.sum_variation, 1, *arguments)[0]

    def apply_gradient_adjoint(self, field: Array) -> Array:
        xp, launcher = get_namespace(field), self._launcher
        out = xp.empty(launcher.image_shape, dtype=field.dtype, device=field.device)
        flat_field = launcher.flatten_points(field, len(self.axes))
        launcher.launch_kernel(kernels.apply_gradient_adjoint, out, flat_field, *launcher.strides)
        return xp.reshape(out, field.shape[1:])

    def update_dual_field(self, pair: DualPair, u: Array, update: DualUpdate, radius: float) -> DualPair:
        xp, launcher, axis_count = get_namespace(u), self._launcher, len(self.axes)
        outputs = [xp.empty((axis_count, *launcher.image_shape), dtype=u.dtype, device=u.device) for _ in pair]
        inputs = *(launcher.flatten_points(field, axis_count) for field in pair), launcher.flatten_points(u)
        scalars = np.array([radius, *update], np.float32 if u.dtype == xp.float32 else np.float64)
        group_size = axis_count if self._is_isotropic else 1
        launcher.launch_kernel(kernels.update_dual_field, *outputs, *inputs, *launcher.strides, group_size, *scalars)
        return DualPair(*(xp.reshape(field, pair.dual.shape) for field in outputs))
