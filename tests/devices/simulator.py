"""A back end that runs the GPU kernels on CPU tensors, in Numba's CUDA simulator.

The simulator interprets the kernels, so each signature is also compiled to PTX, which needs no GPU.
"""

import contextlib
import functools

import array_api_compat as compat
import numba.cuda
import numpy as np
import pytest
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
from numba.cuda.simulator.kernel import FakeCUDAKernel

from proxkit import backends
from proxkit.backends.cuda import CUDABackend
from proxkit.backends.cuda_kernel import bind_kernel, compile_kernel
from proxkit.backends.torch import TorchBackend


class SimulatorBackend(CUDABackend, TorchBackend):
    def activate_device(self, x):
        return contextlib.nullcontext()

    def get_current_stream(self):
        return 0, 0

    def launch_kernel(self, function, grid, block, *arguments):
        from numba_cuda_mlir.numba_cuda.typing.typeof import typeof

        arguments = [np.from_dlpack(value) if compat.is_torch_array(value) else value for value in arguments]
        compile_to_ptx(function, tuple(map(typeof, arguments)))
        bound = bind_kernel(function, numba.cuda, make_device_function)
        arguments = [FakeCUDAArray(value) if isinstance(value, np.ndarray) else value for value in arguments]
        FakeCUDAKernel(bound, device=False)[grid, block](*arguments)


def make_device_function(function):
    return FakeCUDAKernel(function, device=True)


@functools.cache
def compile_to_ptx(function, signature):
    from numba_cuda_mlir import cuda

    return cuda.compile_ptx(compile_kernel(function).py_func, signature, cc=(9, 0))[0]


@contextlib.contextmanager
def use_simulator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "_BACKENDS", (SimulatorBackend(), *backends._BACKENDS))
        patch.setattr(backends, "_BACKENDS_BY_TYPE", {})
        yield
