"""The implementations of the total-variation primitives for each back end."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

import scipy

from proxkit.backends.array_api import ArrayAPIBackend
from proxkit.backends.cuda import CUDABackend
from proxkit.backends.numpy import NumPyBackend
from proxkit.core.arrays import get_namespace
from proxkit.core.types import Array, Mask
from proxkit.engines.total_variation.cuda import CUDAGridIterates, CUDATVOperators
from proxkit.engines.total_variation.device import DeviceGridIterates, DeviceLayout
from proxkit.engines.total_variation.grid import NumPyGridIterates, NumPyLayout
from proxkit.engines.total_variation.operators import DeviceTVOperators, NumPyTVOperators, TVOperators
from proxkit.engines.total_variation.problem import GridIterates, TVProblem


class TVPrimitives(NamedTuple):
    make_operators: Callable[[tuple[int, ...], bool], TVOperators]  # From the shape and `is_isotropic`.
    make_layout: Callable[[tuple[int, ...]], NumPyLayout | DeviceLayout]
    make_grid: Callable[[TVProblem, type, Executor], GridIterates]  # The type is the working precision.
    impute_missing: Callable[[Array, Mask], Array]
    has_1d_solver: bool = False  # Whether `denoise_tv_1d` accepts the arrays.


def _impute_nearest(y: Array, observed_mask: Mask) -> Array:
    indices = scipy.ndimage.distance_transform_edt(~observed_mask, return_distances=False, return_indices=True)
    return y[tuple(indices)]


def _impute_mean(y: Array, observed_mask: Mask) -> Array:
    return get_namespace(y).where(observed_mask, y, get_namespace(y).mean(y[observed_mask]))


TV_PRIMITIVES: dict[type, TVPrimitives] = {
    NumPyBackend: TVPrimitives(NumPyTVOperators, NumPyLayout, NumPyGridIterates, _impute_nearest, has_1d_solver=True),
    ArrayAPIBackend: TVPrimitives(DeviceTVOperators, DeviceLayout, DeviceGridIterates, _impute_mean),
    CUDABackend: TVPrimitives(CUDATVOperators, DeviceLayout, CUDAGridIterates, _impute_mean),
}
