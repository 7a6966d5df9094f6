"""The operators of total variation on arrays of shape (channels, *axes), for NumPy and for devices.

The orthonormal DCT-II diagonalizes the Laplacian ``D' D`` of forward differences with Neumann boundary conditions.
A vector field has shape (axis_count, channels, *axes), and each component is zero at the last index of its axis.
"""

import functools
import math
from abc import ABC, abstractmethod

import numpy as np
import scipy  # It loads `scipy.fft`, which is slow to import, on first use.

from proxkit.core.arrays import (
    cast_like,
    clip,
    compute_nonnegative_max,
    divide_or_zero,
    freeze_array,
    get_namespace,
    sum_entries,
)
from proxkit.core.kernel import vector_kernel
from proxkit.core.threads import get_thread_count
from proxkit.core.types import Array, Floats
from proxkit.engines.total_variation.dual_update import DualPair, DualUpdate
from proxkit.engines.total_variation.pointwise import compute_projection_factor
from proxkit.linops.builtin import Gradient

_MIN_PARALLEL_SIZE = 200_000
_MAX_MATRIX_DCT_LENGTH = 64  # Up to it, two matrix products are faster than the FFT.


def compute_means(u: Array, axes: tuple[int, ...]) -> Array:
    """Average along ``axes``, which are kept. It takes one at a time, since CuPy uses one block per output entry."""
    for axis in reversed(axes):
        u = get_namespace(u).mean(u, axis=axis, keepdims=True)
    return u


class TVOperators(ABC):
    """The gradient ``D``, with the abstract methods that each back end implements."""

    def __init__(self, shape: tuple[int, ...], is_isotropic: bool) -> None:
        self.axes, self._is_isotropic = tuple(range(1, len(shape))), is_isotropic
        self.gradient = Gradient(shape, self.axes)

    def compute_laplacian_eigenvalues(self, u: Array) -> Array:
        """The result has the precision and the device of ``u``."""
        angles = np.ix_(*(np.pi * np.arange(size) / size for size in self.gradient.dims[1:]))
        return sum(cast_like(4 * np.sin(angle[None] / 2) ** 2, u) for angle in angles)

    @abstractmethod
    def apply_dct(self, u: Array, inverse: bool = False, overwrite: bool = False) -> Array:
        """Apply the orthonormal DCT-II, or its inverse, along the spatial axes. ``overwrite`` lets it destroy ``u``."""

    @abstractmethod
    def compute_pointwise_norms(self, field: Array) -> Array:
        """Return the norms that total variation sums: per point if isotropic, otherwise per axis and point."""

    @abstractmethod
    def update_dual_field(self, pair: DualPair, u: Array, update: DualUpdate, radius: float) -> DualPair:
        """Apply ``update`` with the image ``D u`` and the projection onto the dual ball of this ``radius``.

        It may overwrite ``pair``, whose two fields must not share memory.
        """

    def apply_gradient_adjoint(self, field: Array) -> Array:
        return self.gradient.apply_adjoint(field, field[0, ...])

    def compute_variation(self, u: Array) -> float:
        """Return the total variation of a float64 image."""
        return sum_entries(self.compute_pointwise_norms(self.gradient.apply_forward(u)))

    def compute_max_norm(self, field: Array) -> float:
        return compute_nonnegative_max(self.compute_pointwise_norms(field))

    def compute_min_norm_field(self, sources_dct: Array) -> Array:
        """Return the minimum-norm solution of ``D' field = sources``. Each channel of ``sources`` must sum to zero."""
        potential = divide_or_zero(sources_dct, self.compute_laplacian_eigenvalues(sources_dct))
        return self.gradient.apply_forward(self.apply_dct(potential, inverse=True))

    def has_feasible_dual_field(self, sources: Array, weight: float) -> bool:
        """Test a sufficient condition for ``D' field = sources`` to have a solution in the ball of radius ``weight``.

        If ``sources`` is the negative gradient of the data term at a constant image, that image is then optimal.
        """
        xp = get_namespace(sources)
        # Two necessary conditions come first, because they need no transform.
        cut_flows = xp.cumulative_sum(xp.mean(xp.reshape(sources, (*sources.shape[:2], -1)), axis=2), axis=1)
        return (
            compute_nonnegative_max(abs(cut_flows)) <= weight
            and compute_nonnegative_max(abs(sources)) <= 2 * len(self.axes) * weight
            and self.compute_max_norm(self.compute_min_norm_field(self.apply_dct(sources))) <= weight
        )


class NumPyTVOperators(TVOperators):
    def __init__(self, shape: tuple[int, ...], is_isotropic: bool) -> None:
        super().__init__(shape, is_isotropic)
        self._thread_count = get_thread_count() if np.prod(shape) > _MIN_PARALLEL_SIZE else 1
        self._strides = np.array([math.prod(shape[axis + 1 :]) for axis in self.axes])

    def apply_dct(self, u: Floats, inverse: bool = False, overwrite: bool = False) -> Floats:
        if u.ndim == 3 and max(u.shape[1:]) <= _MAX_MATRIX_DCT_LENGTH:
            left, right = _build_dct_matrix(u.shape[1], u.dtype), _build_dct_matrix(u.shape[2], u.dtype)
            return left.T @ u @ right if inverse else left @ u @ right.T
        transform = scipy.fft.idctn if inverse else scipy.fft.dctn
        return transform(u, axes=self.axes, norm="ortho", overwrite_x=overwrite, workers=self._thread_count)

    def apply_gradient_adjoint(self, field: Floats) -> Floats:
        """Shift the flattened components, which needs no temporary array."""
        components = field.reshape(len(field), -1)
        out = np.negative(components[0])
        for index, (component, stride) in enumerate(zip(components, self._strides, strict=True)):
            if index:
                out -= component
            out[stride:] += component[:-stride]
        return out.reshape(field.shape[1:])

    def compute_pointwise_norms(self, field: Floats) -> Floats:
        squares = np.einsum("ac...,ac...->..." if self._is_isotropic else "ac...,ac...->a...", field, field)
        return np.sqrt(squares, out=squares)

    @functools.cached_property
    def _has_neighbor(self) -> Array:
        """Whether each point has a successor along each axis, as uint8 of shape (axis_count, point_count)."""
        flags = np.ones((len(self.axes), *self.gradient.dims[1:]), np.uint8)
        for axis, component in enumerate(flags):
            component.swapaxes(0, axis)[-1] = 0
        return flags.reshape(len(flags), -1)

    def update_dual_field(self, pair: DualPair, u: Floats, update: DualUpdate, radius: float) -> DualPair:
        dual, trial = (field.reshape(-1, u[0].size) for field in pair)
        group_size = len(u) * (len(self.axes) if self._is_isotropic else 1)
        constants, scratch = np.array([radius, *update], u.dtype), np.empty(1024, u.dtype)
        grid = self._strides, self._has_neighbor
        _update_dual_field(
            (dual, trial), np.ascontiguousarray(u).reshape(len(u), -1), grid, group_size, constants, scratch
        )
        return DualPair(dual.reshape(pair.dual.shape), trial.reshape(pair.dual.shape))


@functools.lru_cache(8)
def _build_dct_matrix(length: int, dtype: np.dtype) -> Array:
    return scipy.fft.dct(np.eye(length), norm="ortho", axis=0).astype(dtype)


@vector_kernel
def _update_dual_field(
    pair: tuple[Array, Array], u: Array, grid: tuple[Array, Array], group_size: int, constants: Array, factors: Array
) -> None:
    """Update ``pair`` in place. It has a row per axis and channel, and ``group_size`` rows are projected together."""
    (dual, trial), (strides, has_neighbor) = pair, grid
    radius, dual_weight, trial_weight, image_weight = constants[0], constants[1], constants[2], constants[3]
    result_weight, argument_weight, previous_weight = constants[4], constants[5], constants[6]
    for first_row in range(0, len(dual), group_size):
        for start in range(0, dual.shape[1], len(factors)):  # A block stays in the cache for all three passes.
            count = min(len(factors), dual.shape[1] - start)
            for j in range(count):
                factors[j] = 0.0
            for row in range(first_row, first_row + group_size):
                previous, block, axis, line = dual[row, start:], trial[row, start:], row // len(u), u[row % len(u)]
                values, neighbors, flags = line[start:], line[start + strides[axis] :], has_neighbor[axis, start:]
                for j in range(min(count, len(neighbors))):  # Beyond that, the field stays zero.
                    difference = np.float32(flags[j]) * (neighbors[j] - values[j])
                    argument = dual_weight * previous[j] + trial_weight * block[j] + image_weight * difference
                    block[j], factors[j] = argument, factors[j] + argument * argument
            for j in range(count):
                factors[j] = compute_projection_factor(factors[j], radius)
            for row in range(first_row, first_row + group_size):
                previous, block = dual[row, start:], trial[row, start:]
                for j in range(count):
                    result = factors[j] * block[j]
                    block[j] = result_weight * result + argument_weight * block[j] + previous_weight * previous[j]
                    previous[j] = result


class DeviceTVOperators(TVOperators):
    """The array API has no DCT, so it is computed from the FFT of each line and its mirror image."""

    def __init__(self, shape: tuple[int, ...], is_isotropic: bool) -> None:
        super().__init__(shape, is_isotropic)
        self._twiddle_factors = [
            freeze_array(np.exp(-0.5j * np.pi * k / len(k)) / np.sqrt(np.where(k, 2, 4) * len(k)))
            for k in map(np.arange, shape[1:])
        ]

    def apply_dct(self, u: Array, inverse: bool = False, overwrite: bool = False) -> Array:
        xp = get_namespace(u)
        for axis, factors in zip(self.axes, self._twiddle_factors, strict=True):
            lines, factors, length = xp.moveaxis(u, axis, -1), cast_like(factors, u), len(factors)
            if inverse:
                lines = xp.fft.irfft(lines / factors, n=2 * length)[..., :length]
            else:
                lines = xp.real(xp.fft.rfft(xp.concat([lines, xp.flip(lines, axis=-1)], axis=-1))[..., :-1] * factors)
            u = xp.moveaxis(lines, -1, axis)
        return u

    def compute_pointwise_norms(self, field: Array) -> Array:
        return get_namespace(field).sum(field * field, axis=(0, 1) if self._is_isotropic else 1) ** 0.5

    def project_onto_dual_ball(self, field: Array, radius: float) -> Array:
        factors = radius / clip(self.compute_pointwise_norms(field), radius)
        return field * (factors if self._is_isotropic else factors[:, None, ...])

    def update_dual_field(self, pair: DualPair, u: Array, update: DualUpdate, radius: float) -> DualPair:
        image = self.gradient.apply_forward(u)
        return update.apply_update(pair, image, lambda field: self.project_onto_dual_ball(field, radius))
