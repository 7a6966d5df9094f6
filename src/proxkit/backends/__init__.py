"""Back ends: the primitives and policies that differ between array libraries.

To specialize for a library, subclass `ArrayAPIBackend` in a new module, override `accepts_array` and the primitives
that the library does faster, and put an instance first in `_BACKENDS`.
"""

from proxkit.backends.array_api import ArrayAPIBackend
from proxkit.backends.base import Backend
from proxkit.backends.cupy import CuPyBackend, CuPyKernelBackend
from proxkit.backends.numpy import NumPyBackend
from proxkit.backends.torch import TorchBackend, TorchKernelBackend

# The first that accepts an array is selected.
_BACKENDS = CuPyKernelBackend(), CuPyBackend(), TorchKernelBackend(), TorchBackend(), ArrayAPIBackend(), NumPyBackend()
_BACKENDS_BY_TYPE: dict[tuple[type, bool], Backend] = {}


def get_backend(x: object) -> Backend:
    """Return the back end for ``x``. Anything but a dense or sparse device array gets the NumPy back end."""
    key = type(x), getattr(x, "is_cuda", False) is True  # PyTorch has one type for all devices.
    if (backend := _BACKENDS_BY_TYPE.get(key)) is None:
        backend = _BACKENDS_BY_TYPE[key] = next(backend for backend in _BACKENDS if backend.accepts_array(x))
    return backend
