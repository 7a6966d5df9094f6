"""The Chambolle-Pock iterates on a 2-D or 3-D NumPy grid, in overlapping chunks that threads update in parallel."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from proxkit.core.threads import get_thread_count
from proxkit.core.types import Array, Floats, Mask
from proxkit.engines.total_variation import grid_kernels as kernels
from proxkit.engines.total_variation.grid_kernels import DATA, DUALS, EXTRAPOLATED, PAD, PRIMAL, GridConstants
from proxkit.engines.total_variation.problem import TVProblem, compute_dual_scale, get_batch_size

_MIN_CHUNK_SIZE = 30_000
_SUFFICIENT_INNER_LENGTH = 256  # A longer inner axis does not vectorize any better.


class NumPyLayout:
    """Permutes (channels, *axes) to the kernels' (outer, middle, channels, inner), with a long inner axis."""

    spatial_axes = (0, 1, 3)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._padded_shape = shape, (shape[0], *[1] * (4 - len(shape)), *shape[1:])
        inner = max((3, 2, 1), key=lambda axis: min(self._padded_shape[axis], _SUFFICIENT_INNER_LENGTH))
        outer, middle = sorted({1, 2, 3} - {inner}, key=lambda axis: -self._padded_shape[axis])
        self._axis_order = outer, middle, 0, inner

    def to_grid(self, values: Array, center: float | None = None) -> Array:
        """Return a C-ordered array. With ``center``, it is a new float64 array of ``values - center``."""
        view = values.reshape(self._padded_shape).transpose(self._axis_order)
        return np.ascontiguousarray(view) if center is None else np.subtract(view, center, dtype=np.float64, order="C")

    def from_grid(self, values: Floats, bounds: tuple[float, float] | None = None) -> Floats:
        """With ``bounds``, ``values`` is first clipped in place."""
        values = values if bounds is None else np.clip(values, *bounds, out=values)
        return values.transpose(np.argsort(self._axis_order)).reshape(self._shape)


class _GridChunk(NamedTuple):
    """A range of outer indices. Each iteration invalidates one more index of the halo around ``interior``."""

    span: slice  # In the image, including the halo.
    interior: slice  # Relative to `span`.
    observed_mask: Mask | None
    state: Array
    scratch: Array


class NumPyGridIterates:
    """`GridIterates` on arrays of shape (outer, middle, channels, inner). Halos are exchanged after each batch."""

    def __init__(self, problem: TVProblem, dtype: type, pool: Executor) -> None:
        y = problem.y
        self._problem, self._pool, self.dtype = problem, pool, dtype
        self.axis_count, self._inner_slice = 2 + (y.shape[1] > 1), slice(PAD, PAD + y.shape[-1])
        self.batch_size = get_batch_size(self.axis_count)
        self._halo_width = self.batch_size + 1
        options = y.shape[-1], problem.is_isotropic, int(problem.omits_border), problem.fixes_observed
        self._constants: dict[type, GridConstants] = {
            precision: GridConstants(*options, *np.array([*problem.bounds, 0, 1], precision))
            for precision in {dtype, np.float64}
        }
        chunk_count = max(min(get_thread_count(), y.size // _MIN_CHUNK_SIZE, len(y) // (3 * self.batch_size)), 1)
        boundaries = (len(y) * index // chunk_count for index in range(chunk_count + 1))
        self._chunks = self._map_parallel(self._create_chunk, list(itertools.pairwise(boundaries)))

    def _create_chunk(self, boundaries: tuple[int, int]) -> _GridChunk:
        (start, stop), mask = boundaries, self._problem.observed_mask
        span = slice(max(start - self._halo_width, 0), min(stop + self._halo_width, len(self._problem.y)))
        state, scratch = self._allocate_storage(span)
        state[..., EXTRAPOLATED, :] = state[..., PRIMAL, :] = state[..., DATA, :]
        if mask is not None:
            np.clip(primal := state[..., PRIMAL, self._inner_slice], *self._problem.bounds, out=primal)
        interior = slice(start - span.start, stop - span.start)
        return _GridChunk(span, interior, None if mask is None else mask[span], state, scratch)

    def _allocate_storage(self, span: slice) -> tuple[Array, Array]:
        y = self._problem.y[span]
        padded_length = PAD * (y.shape[-1] // PAD + 2)
        state = _allocate_aligned_zeros((*y.shape[:-1], DUALS + self.axis_count, padded_length), self.dtype)
        state[..., DATA, self._inner_slice] = y
        return state, _allocate_aligned_zeros((4, padded_length), self.dtype)

    def _map_parallel[T, R](self, function: Callable[[T], R], items: list[T]) -> list[R]:
        futures = [self._pool.submit(function, item) for item in items[1:]]
        return [function(items[0]), *(future.result() for future in futures)]

    def convert_to_float64(self) -> None:
        self.dtype = np.float64
        for index, chunk in enumerate(self._chunks):
            state, scratch = self._allocate_storage(chunk.span)
            state[..., PRIMAL:, :] = chunk.state[..., PRIMAL:, :]
            self._chunks[index] = chunk._replace(state=state, scratch=scratch)

    def run_iterations(self, steps: Floats) -> None:
        steps, constants, halo = steps.astype(self.dtype), self._constants[self.dtype], self._halo_width

        def update_chunk(chunk: _GridChunk) -> None:
            kernels.run_iterations(chunk.state, chunk.observed_mask, steps, constants, chunk.scratch)

        self._map_parallel(update_chunk, self._chunks)
        for first, second in itertools.pairwise(self._chunks):
            stop = first.interior.stop
            first.state[stop:], second.state[:halo] = second.state[halo : 2 * halo], first.state[stop - halo : stop]
            first.state[-1, :, :, DUALS] = 0.0

    def compute_objective_and_gap(self) -> tuple[float, float]:
        y, constants = self._problem.y, self._constants[np.float64]
        dual_scale = compute_dual_scale(self.axis_count * y.shape[2], self.dtype)

        def evaluate_chunk(chunk: _GridChunk) -> tuple[float, float]:
            span, interior, mask, state, scratch = chunk
            rows, scratch = (interior.start, interior.stop), _allocate_aligned_zeros(scratch.shape, np.float64)
            return kernels.compute_objective_and_gap(y[span], mask, state, rows, constants, dual_scale, scratch)

        fun, gap = np.sum(self._map_parallel(evaluate_chunk, self._chunks), axis=0)
        return float(fun), max(float(gap), 0.0)

    def get_image(self) -> Floats:
        parts = [chunk.state[chunk.interior, ..., PRIMAL, self._inner_slice] for chunk in self._chunks]
        return np.concatenate(parts, dtype=np.float64)


def _allocate_aligned_zeros(shape: tuple[int, ...], dtype: type) -> Array:
    """Align to 64 bytes, since a vector load that spans two cache lines takes twice as long."""
    buffer: Array = np.zeros(math.prod(shape) + PAD, dtype)
    return buffer[-buffer.ctypes.data % 64 // buffer.itemsize :][: math.prod(shape)].reshape(shape)
