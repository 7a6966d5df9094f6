"""What `launch_kernel` passes to the compiler's launcher, and the key of the disk cache. No GPU is needed."""

from typing import NamedTuple

import numpy as np
import pytest

from proxkit.backends import cuda as cuda_backend
from proxkit.backends.cuda import CUDABackend
from proxkit.backends.cuda_kernel import compile_kernel, configure_kernel, cuda, hash_kernel
from proxkit.core.kernel import copy_function, kernel
from tests.devices.simulator import SimulatorBackend

SCALE = 2.0


class Operands(NamedTuple):
    x: object
    factor: float


class FakeCuPyArray:
    def __init__(self):
        interface = {"shape": (4, 3), "typestr": "<f4", "strides": None, "data": (256, False), "version": 3}
        self.__cuda_array_interface__ = interface | {"stream": 1}


def scale_value(value):
    return SCALE * value


transform_value = kernel(scale_value)


def transform_entries(x):
    x[cuda.grid(1)] = transform_value(x[cuda.grid(1)])


def test_launch_does_not_synchronize_the_stream_of_an_array(monkeypatch):
    descriptor = pytest.importorskip("numba_cuda_mlir.descriptor", reason="the gpu extra is not installed")
    received = []
    monkeypatch.setattr(cuda_backend, "configure_kernel", lambda *_: lambda *arguments: received.extend(arguments))
    monkeypatch.setattr(descriptor._ArgMarshaller, "_launch", lambda self, types, *_: types)
    monkeypatch.setattr("numba_cuda_mlir.numba_cuda.cudadrv.devices.get_context", lambda: pytest.fail("synchronized"))
    arguments = FakeCuPyArray(), Operands(FakeCuPyArray(), np.float64(2)), np.float32(1), 3

    CUDABackend.launch_kernel(SimulatorBackend(), transform_entries, 1, 1, *arguments)

    launch = configure_kernel(transform_entries, 1, 32, 0, 7)  # A small grid would warn.
    assert list(launch(*received)) == [descriptor.typeof(value) for value in arguments]
    with pytest.raises(pytest.fail.Exception, match="synchronized"):
        launch(*arguments)


def test_cache_key_depends_on_the_globals_of_a_callee():
    pytest.importorskip("numba_cuda_mlir", reason="the gpu extra is not installed")
    variants = [
        copy_function(transform_entries, transform_value=kernel(copy_function(scale_value, SCALE=scale)))
        for scale in (2.0, 2.0, 3.0)
    ]
    assert hash_kernel(variants[0]) == hash_kernel(variants[1]) != hash_kernel(variants[2])
    names = [compile_kernel(variant)._cache._disk_cache._impl.filename_base for variant in variants]
    assert names[0] == names[1] != names[2]


def test_compiler_without_nvvm_is_not_used(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder", reason="the gpu extra is not installed")
    assert cuda_backend.is_compiler_installed()

    def raise_not_found(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", raise_not_found)
    with pytest.warns(UserWarning, match=r"NVVM.*proxkit\[gpu\]"):
        assert not cuda_backend.is_compiler_installed()
