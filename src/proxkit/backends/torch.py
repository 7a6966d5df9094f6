"""The back ends for PyTorch's dense and sparse tensors."""

import functools
import sys
import warnings
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat as compat

from proxkit.backends.cuda import CUDABackend, is_compiler_installed
from proxkit.backends.device_csr import DeviceCSR, SparseBackend
from proxkit.core.arrays import reject_tracked_tensor
from proxkit.core.types import Array


class TorchBackend(SparseBackend):
    def accepts_array(self, x: object) -> bool:
        return compat.is_torch_array(x)

    def is_sparse_matrix(self, x: Any) -> bool:
        return x.layout != sys.modules["torch"].strided

    def get_coordinates(self, matrix: Any) -> tuple[Array, Array, Array]:
        reject_tracked_tensor("a sparse tensor argument", matrix)
        coo = matrix.detach().to_sparse_coo()
        if coo.dense_dim():  # A hybrid tensor, which stores whole rows.
            coo = coo.to_dense().to_sparse_coo()
        rows, columns = coo._indices()  # Unlike `indices`, it accepts duplicates.
        return rows, columns, coo._values().resolve_conj().contiguous()

    def build_native_matrix(self, matrix: DeviceCSR, template: Any) -> Any:
        parts = matrix.indptr, matrix.indices, matrix.data
        return _get_csr_constructor()(*parts, size=matrix.shape, device=matrix.data.device, check_invariants=False)


class TorchKernelBackend(CUDABackend, TorchBackend):
    def accepts_array(self, x: Any) -> bool:
        return super().accepts_array(x) and x.is_cuda and is_compiler_installed()

    def activate_device(self, x: Array) -> AbstractContextManager[Any]:
        return sys.modules["torch"].cuda.device(x.device.index)

    def get_current_stream(self) -> tuple[int, int]:
        stream = sys.modules["torch"].cuda.current_stream()
        return stream.device_index, stream.cuda_stream


@functools.cache
def _get_csr_constructor() -> Any:
    """PyTorch warns once per process that CSR tensors are in beta, which a caller with SciPy input cannot act on."""
    torch = sys.modules["torch"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.sparse_csr_tensor([0, 1], [0], [1.0], size=(1, 1), device="cpu", check_invariants=False)
    return torch.sparse_csr_tensor
