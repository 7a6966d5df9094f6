"""The back ends for CuPy arrays and ``cupyx`` sparse matrices."""

import copy
import importlib
import sys
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat as compat

from proxkit.backends.cuda import CUDABackend, is_compiler_installed
from proxkit.backends.device_csr import DeviceCSR, SparseBackend
from proxkit.core.types import Array

_SPARSE_MODULE = "cupyx.scipy.sparse"


class CuPyBackend(SparseBackend):
    def accepts_array(self, x: object) -> bool:
        return compat.is_cupy_array(x) or self.is_sparse_matrix(x)

    def is_sparse_matrix(self, x: object) -> bool:
        return _SPARSE_MODULE in sys.modules and sys.modules[_SPARSE_MODULE].issparse(x)

    def get_coordinates(self, matrix: Any) -> tuple[Array, Array, Array]:
        coo = matrix.tocoo()
        return coo.row, coo.col, sys.modules["cupy"].ascontiguousarray(coo.data)

    def build_native_matrix(self, matrix: DeviceCSR, template: Any) -> Any:
        if template is not None:  # The constructor synchronizes.
            native = copy.copy(template)
            native.data = matrix.data
            return native
        parts = matrix.data, matrix.indices, matrix.indptr
        native = importlib.import_module(_SPARSE_MODULE).csr_matrix(parts, shape=matrix.shape)
        native.has_canonical_format = True
        return native


class CuPyKernelBackend(CUDABackend, CuPyBackend):
    def accepts_array(self, x: object) -> bool:
        return super().accepts_array(x) and is_compiler_installed()

    def activate_device(self, x: Array) -> AbstractContextManager[Any]:
        return sys.modules["cupy"].cuda.Device(x.device.id)

    def get_current_stream(self) -> tuple[int, int]:
        cuda = sys.modules["cupy"].cuda
        return cuda.runtime.getDevice(), cuda.get_current_stream().ptr
