"""The array libraries under test. An absent library or GPU has no test cases, and one skip in test_backends.py."""

import contextlib
import functools
import importlib.util
import warnings

import numpy as np
import pytest

from tests.devices.simulator import use_simulator

READ_METHODS = ("__float__", "__bool__", "__int__", "__index__", "__complex__", "item", "tolist", "numpy", "to_device")


class Device:
    def __init__(self, to_device, to_host):
        self._to_device, self._to_host, self.example = to_device, to_host, to_device(np.zeros(1))

    def to_device(self, array, dtype=None):
        return self._to_device(np.array(array, dtype=dtype))

    def to_sparse(self, matrix):
        """Return a SciPy CSR, CSC or COO ``matrix`` in the library's type of that format, with duplicates kept."""
        data, is_coo = self.to_device(matrix.data), matrix.format == "coo"
        index = [self.to_device(part) for part in (matrix.coords if is_coo else (matrix.indices, matrix.indptr))]
        if type(data).__module__.startswith("cupy"):
            constructor = getattr(importlib.import_module("cupyx.scipy.sparse"), f"{matrix.format}_matrix")
            return constructor((data, tuple(index)) if is_coo else (data, *index), shape=matrix.shape)
        torch = importlib.import_module("torch")
        constructor, index = getattr(torch, f"sparse_{matrix.format}_tensor"), [torch.stack(index)] if is_coo else index
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Compressed layouts are in beta.
            return constructor(*index[::-1], data, size=matrix.shape, check_invariants=False)

    def to_host(self, array, dtype=np.float64):
        """Assert that ``array`` is on this device and has this ``dtype``, and return it as a NumPy array."""
        assert type(array) is type(self.example) and array.device == self.example.device
        actual = self._to_host(array)
        assert actual.dtype == dtype
        return actual

    @contextlib.contextmanager
    def record_syncs(self):
        """Yield a list that receives the method name of each host read of an array."""
        array_type, reads = type(self.example), []

        def wrap_method(name, method):
            return lambda *arguments, **options: (reads.append(name), method(*arguments, **options))[1]

        with pytest.MonkeyPatch.context() as patch:
            for name in filter(functools.partial(hasattr, array_type), READ_METHODS):
                patch.setattr(array_type, name, wrap_method(name, getattr(array_type, name)))
            yield reads


def make_strict_device():
    import array_api_strict as xp

    device = xp.Device("device1")  # Its arrays raise on conversion to NumPy and in cross-device operations.
    return Device(lambda a: xp.asarray(a, device=device), lambda a: np.asarray(a.to_device(xp.Device("CPU_DEVICE"))))


def make_torch_device(name):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    torch.set_num_threads(1)
    return Device(lambda a: torch.asarray(a, device=name), lambda a: a.numpy(force=True))


def make_cupy_device():
    cp = pytest.importorskip("cupy", reason="CuPy is not installed")
    return Device(cp.asarray, cp.asnumpy)


DEVICES = {
    "strict": make_strict_device,
    "torch": lambda: make_torch_device("cpu"),
    "torch-cuda": lambda: make_torch_device("cuda"),
    "cupy": make_cupy_device,
}


def is_available(name):
    if name == "strict":
        return True
    if not importlib.util.find_spec(module_name := name.partition("-")[0]):
        return False
    module = importlib.import_module(module_name)
    return name == "torch" or (module if name == "cupy" else module.cuda).is_available()


AVAILABLE_DEVICES = list(filter(is_available, DEVICES))


@pytest.fixture(autouse=True)
def isolate_tensor_memory(monkeypatch):
    """Make CPU tensors behave like CUDA tensors: NumPy cannot convert them, and a host copy shares no memory."""
    if "torch" not in AVAILABLE_DEVICES:
        return
    tensor_type = importlib.import_module("torch").Tensor
    to_numpy = tensor_type.numpy

    def reject_conversion(*arguments, **options):
        raise TypeError("implicit conversion of a tensor to a NumPy array")

    monkeypatch.setattr(tensor_type, "__array__", reject_conversion)
    monkeypatch.setattr(
        tensor_type, "numpy", lambda x, force=False: to_numpy(x, force=True).copy("K") if force else reject_conversion()
    )


@pytest.fixture(scope="session", params=AVAILABLE_DEVICES)
def device(request):
    return DEVICES[request.param]()


@pytest.fixture(scope="session")
def sync_device():
    """Counting synchronizations takes long runs, so it uses one library: PyTorch if installed, since it is faster."""
    return make_torch_device("cpu") if importlib.util.find_spec("torch") else make_strict_device()


@pytest.fixture(params=["simulator", *(name for name in ("torch-cuda", "cupy") if name in AVAILABLE_DEVICES)])
def kernel_device(request):
    """A device whose back end launches fused kernels. The simulator is slow: use tiny inputs and blocks."""
    if request.param != "simulator":
        yield DEVICES[request.param]()
        return
    with use_simulator():
        yield make_torch_device("cpu")


@pytest.fixture(scope="session", params=[name for name in AVAILABLE_DEVICES if name != "strict"])
def library_device(request):
    """A device whose library has sparse matrices and assignment through indices. It is also faster than "strict"."""
    return DEVICES[request.param]()
