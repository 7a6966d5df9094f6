"""Running out of GPU memory, simulated by making one operation after another fail."""

import weakref

import numpy as np
import pytest

import proxkit as pk
from proxkit.core.device_memory import translate_memory_errors

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

CuPyOutOfMemoryError = type("OutOfMemoryError", (MemoryError,), {"__module__": "cupy.cuda.memory"})
X = torch.asarray(np.random.default_rng(0).standard_normal((8, 6)))
y = X[:, 0].clone()

CALLS = {
    "constructor": lambda: pk.LeastSquares(X, y),
    "parameter": lambda: pk.L1(X),
    "value": lambda: pk.L1()(X),
    "prox": lambda: pk.Nuclear().prox(X),
    "grad": lambda: pk.SquaredL2().grad(X),
    "subgradient": lambda: pk.L1().subgradient(X),
    "shift": lambda: pk.L1().shift(X),
    "operator": lambda: pk.Gradient((8, 6)) @ X,
    "minimize": lambda: pk.minimize(pk.L1(), X),
    "explain": lambda: pk.explain(pk.L1(), X),
    "denoise_tv": lambda: pk.denoise_tv(X, 0.1),
    "inpaint": lambda: pk.inpaint(X, np.eye(8, 6, dtype=bool), 0.1),
    "deblur": lambda: pk.deblur(X, np.ones((3, 3)) / 9, 0.1),
    "RobustPCA": lambda: pk.RobustPCA().fit(X),
    "MatrixCompletion": lambda: pk.MatrixCompletion().fit_transform(X),
}


class FailingAllocator(torch.overrides.TorchFunctionMode):
    """Fails each operation that returns a tensor."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if isinstance(result := function(*args, **(kwargs or {})), torch.Tensor):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return result


@pytest.mark.parametrize("name", CALLS)
def test_entry_point_raises_memory_error(name):
    with (
        pytest.raises(MemoryError, match=r"^The GPU ran out of memory.*NumPy.*2\.00 GiB$") as raised,
        FailingAllocator(),
    ):
        CALLS[name]()
    assert str(raised.value).count("ran out") == 1 and isinstance(raised.value.__cause__, torch.OutOfMemoryError)


@pytest.mark.parametrize("name", ["Lasso", "LassoCV", "LogisticLasso", "PathCV", "SparseGLM", "GroupLasso"])
def test_estimator_translates_memory_errors(name):
    class FailingArray:
        def __array__(self, *_, **__):
            raise CuPyOutOfMemoryError("Out of memory allocating 8 bytes")

    model = pk.PathCV(pk.Lasso()) if name == "PathCV" else getattr(pk, name)()
    with pytest.raises(MemoryError, match="The GPU ran out of memory"):
        model.fit(FailingArray(), np.arange(8.0) % 2)


@pytest.mark.parametrize(
    "error",
    [
        CuPyOutOfMemoryError("Out of memory allocating 8 bytes"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cudaErrorMemoryAllocation: out of memory"),
    ],
)
def test_work_arrays_are_released_before_the_caller_handles_the_error(error):
    references = []

    def allocate_work_array():
        work_array = np.zeros(3)
        references.append(weakref.ref(work_array))
        raise ValueError("A must map device arrays to device arrays") from error

    with pytest.raises(MemoryError, match="The GPU ran out of memory") as raised:
        translate_memory_errors(allocate_work_array)()
    assert raised.value.__cause__ is error and references[0]() is None


@pytest.mark.parametrize("error", [MemoryError("Unable to allocate 8 TiB"), RuntimeError("shape mismatch")])
def test_other_errors_are_unchanged(error):
    def raise_error(_):
        raise error

    with pytest.raises(type(error)) as raised:
        pk.minimize(pk.Smooth(raise_error, raise_error), np.zeros(2))
    assert raised.value is error
