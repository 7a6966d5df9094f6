"""The base of the back ends that launch fused kernels on NVIDIA GPUs."""

import abc
import importlib.util
import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from proxkit.backends.cuda_kernel import COMPILER_MODULE, Dimensions, configure_kernel
from proxkit.backends.device_csr import SparseBackend
from proxkit.core.types import Array

# The launcher's signature cache misses on a Python int and on a NumPy float64.
_SCALAR_CONVERTERS: dict[type, Any] = {int: np.int64, np.float64: float}


def is_compiler_installed() -> bool:
    """Return whether kernels can be compiled. Warn if the compiler is installed without CUDA's NVVM library."""
    if importlib.util.find_spec(COMPILER_MODULE) is None:
        return False
    pathfinder = importlib.import_module("cuda.pathfinder")  # The compiler depends on it.
    try:
        pathfinder.load_nvidia_dynamic_lib("nvvm")
    except RuntimeError:
        remedy = "Install proxkit[gpu] for CUDA 13, or proxkit[gpu-cu12] for CUDA 12"
        warnings.warn(f"The NVVM library is missing, so array operations replace GPU kernels. {remedy}", stacklevel=2)
        return False
    return True


class CUDABackend(SparseBackend):
    """The kernels need the ``gpu`` extra. Without it, arrays get their library's back end, which has no kernels."""

    @abc.abstractmethod
    def activate_device(self, x: Array) -> AbstractContextManager[Any]:
        """Return a context in which the GPU that holds ``x`` is current."""

    @abc.abstractmethod
    def get_current_stream(self) -> tuple[int, int]:
        """Return the index of the current GPU, and the handle of the stream on which the library queues work there."""

    def launch_kernel(self, function: Any, grid: Dimensions, block: Dimensions, *arguments: Any) -> None:
        """Queue ``function`` on ``grid`` blocks of ``block`` threads, in order with the library's operations.

        It does not synchronize. Tuples among ``arguments`` are slower, because their types are inferred in each launch.
        """
        arrays: list[Array] = []
        converted = [_convert_argument(value, arrays) for value in arguments]
        with self.activate_device(arrays[0]):
            configure_kernel(function, grid, block, *self.get_current_stream())(*converted)


class _ArrayView:
    """An array's CUDA array interface, without its stream.

    The launcher reads the interface several times per launch, and the libraries rebuild it on each read. It also
    synchronizes any stream that the interface names, as CuPy's does, although the kernel is queued on that stream.
    """

    def __init__(self, interface: dict[str, Any]) -> None:
        self.__cuda_array_interface__ = interface | {"stream": None}
        self.shape, self.ndim = interface["shape"], len(interface["shape"])


def _convert_argument(value: Any, arrays: list[Array]) -> Any:
    """Replace each device array by a view, and append it to ``arrays``."""
    if type(value) in _SCALAR_CONVERTERS:
        return _SCALAR_CONVERTERS[type(value)](value)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_convert_argument(item, arrays) for item in value])
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return value
    arrays.append(value)
    return _ArrayView(interface)
