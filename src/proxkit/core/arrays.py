"""Array operations that the array API standard lacks, and transfers between the host and devices.

Other packages choose between algorithms through `proxkit.backends`, not with `is_on_device`.
"""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import array_api_compat as compat
import numpy as np

from proxkit.core.types import Array

# Tuples, because building a union in each call would take ten times as long as the `isinstance` test.
NUMPY_TYPES, NUMBER_TYPES = (np.ndarray, np.generic), (float, int)
_NUMPY_NAMESPACE_TYPES = *NUMPY_TYPES, float
_HOST_TYPES = *NUMPY_TYPES, *NUMBER_TYPES, type(None)
_NAMESPACES: dict[type, Any] = {}
_EPSILONS: dict[tuple[type, Any], float] = {}
_ARRAY_CACHES: dict[int, dict[Any, Any]] = {}  # Keyed by the id of each live read-only array.
MIN_THREADED_DOT_LENGTH = 4096  # BLAS runs a shorter product in the calling thread.


def get_namespace(x: Array) -> Any:
    """Return the array API namespace of ``x``, for code that runs on NumPy, CuPy and PyTorch arrays alike.

    Parameters
    ----------
    x : array or float
        An array of any library that follows the array API standard.

    Returns
    -------
    module
        ``numpy`` for a NumPy array or a float; otherwise the namespace that ``array_api_compat`` provides.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import get_namespace
    >>> x = np.array([4.0, 9.0])
    >>> get_namespace(x).sqrt(x)
    array([2., 3.])
    """
    if isinstance(x, _NUMPY_NAMESPACE_TYPES):
        return np
    if type(x) not in _NAMESPACES:  # The lookup takes longer than a GPU kernel launch.
        _NAMESPACES[type(x)] = compat.array_namespace(x)
    return _NAMESPACES[type(x)]


def is_on_device(x: Any) -> bool:
    """Return whether ``x`` is a mutable array of a library other than NumPy, such as CuPy or PyTorch."""
    if isinstance(x, _HOST_TYPES):
        return False
    return compat.is_array_api_obj(x) and not (compat.is_dask_array(x) or compat.is_jax_array(x))


def find_device_array(arrays: Iterable[Any]) -> Array:
    """Return the first device array among ``arrays``, or None."""
    return next(filter(is_on_device, arrays), None)


def get_array_key(x: Array) -> tuple[Any, ...]:
    """Return the library, device and dtype of ``x`` as a cache key."""
    if type(x) is np.ndarray:  # Formatting its dtype takes longer than a cheap prox.
        return np.ndarray, "cpu", x.dtype
    return type(x), str(compat.device(x)), str(x.dtype)


def get_array_cache(array: Array) -> dict[Any, Any]:
    """Return a cache that lives as long as a read-only NumPy ``array``. A writable array gets a new, empty one."""
    if any(np.asarray(part).flags.writeable for part in (array, array.base) if part is not None):
        return {}
    if id(array) not in _ARRAY_CACHES:
        weakref.finalize(array, _ARRAY_CACHES.pop, id(array), None)
    return _ARRAY_CACHES.setdefault(id(array), {})


def reject_tracked_tensor(name: str, x: Any) -> None:
    """Raise a ValueError if autograd tracks ``x``, since the result of the call would have no gradient."""
    if compat.is_torch_array(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which this call would drop. Use the differentiable prox, lasso or denoise_tv "
            "of proxkit.torch, where a weight to learn is the step; or pass tensor.detach(), or use torch.no_grad()"
        )


def detach_tensor(x: Any) -> Any:
    """Return a tensor without its autograd graph. Any other object is returned unchanged."""
    return x.detach() if compat.is_torch_array(x) else x


def move_to_host(x: Any) -> Any:
    """Copy a device array to NumPy. Any other object is returned unchanged."""
    if not is_on_device(x):
        return x
    if compat.is_cupy_array(x):
        return x.get()
    if compat.is_torch_array(x):
        reject_tracked_tensor("a tensor argument", x)
        return (x.float() if x.dtype == get_namespace(x).bfloat16 else x).numpy(force=True)  # NumPy has no bfloat16.
    return np.asarray(x.to_device(get_namespace(x).__array_namespace_info__().default_device()))


def freeze_array(array: Array) -> Array:
    """Make a new NumPy array read-only, so that its copies on devices can be cached."""
    array.flags.writeable = False
    return array


def move_to_device(array: Array, x: Array, dtype: Any = None) -> Array:
    """Return ``array`` on the device of ``x``. Its dtype is kept unless ``dtype`` is given."""
    if not is_on_device(x):
        return np.asarray(move_to_host(array), dtype=dtype)
    xp, device = get_namespace(x), compat.device(x)
    if is_on_device(array):
        return xp.asarray(array, dtype=dtype, device=device)
    copies = get_array_cache(array := np.asarray(array))
    if (key := (get_array_key(x), str(dtype))) not in copies:
        copies[key] = xp.asarray(array.copy(), dtype=dtype, device=device)  # PyTorch rejects negative strides.
    return copies[key]


def take(x: Array, indices: Array) -> Array:
    """Return ``x[indices]`` for a vector ``x`` on any device and NumPy ``indices`` of any shape."""
    return x[move_to_device(indices, x, get_namespace(x).int64) if is_on_device(x) else indices]


def make_contiguous(x: Array) -> Array:
    """Return ``x`` in C order, if its library exposes the layout."""
    if not is_on_device(x):
        return np.ascontiguousarray(x)
    if compat.is_torch_array(x):
        return x.contiguous()
    return x.astype(x.dtype, order="C", copy=False) if compat.is_cupy_array(x) else x


def copy_array(x: Array) -> Array:
    return get_namespace(x).asarray(x, copy=True) if is_on_device(x) else x.copy()


def cast_to_double(x: Array) -> Array:
    xp = get_namespace(x)
    return xp.astype(x, xp.complex128 if is_complex(x) else xp.float64, copy=False)


def is_complex(x: Array) -> bool:
    if isinstance(x, NUMPY_TYPES):
        return x.dtype.kind == "c"
    return not isinstance(x, float) and bool(get_namespace(x).isdtype(x.dtype, "complex floating"))


def get_real_part(x: Array) -> Array:
    return get_namespace(x).real(x) if is_complex(x) else x


def get_epsilon(x: Array) -> float:
    if (epsilon := _EPSILONS.get(key := (type(x), x.dtype))) is None:
        epsilon = _EPSILONS[key] = float(get_namespace(x).finfo(x.dtype).eps)
    return epsilon


def cast_like(parameter: Array, x: Array) -> Array:
    """Convert ``parameter`` to the precision and device of ``x``. A Python float needs no conversion."""
    if isinstance(parameter, float):
        return parameter
    if type(parameter) is type(x) is np.ndarray and parameter.dtype is x.dtype:
        return parameter
    xp = get_namespace(x)
    dtype = xp.result_type(x.dtype, xp.complex64) if is_complex(parameter) else get_real_part(x).dtype
    return move_to_device(parameter, x, dtype)


def broadcast_like(value: Array, x: Array) -> Array:
    """Broadcast a float or an array against ``x``. The result has their promoted dtype and the device of ``x``."""
    return x * 0 + value


def reshape_array(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(shape) if type(x) is np.ndarray else get_namespace(x).reshape(x, shape)


def flatten_array(x: Array) -> Array:
    return reshape_array(x, (-1,))


def compute_inner(a: Array, b: Array) -> float:
    """Return the real part of the inner product over all entries."""
    if isinstance(a, np.ndarray):
        return float(np.vdot(a, b).real)
    return float(compute_device_inner(a, b))


def compute_serial_inner(a: Array, b: Array) -> float:
    """Return the inner product of real vectors without the host's BLAS, whose spinning threads compete with ours."""
    if type(a) is np.ndarray and len(a) < MIN_THREADED_DOT_LENGTH:
        return float(np.vdot(a, b))
    return compute_inner(a, b) if is_on_device(a) else float(np.einsum("i,i", a, b))


def compute_device_inner(a: Array, b: Array) -> Array:
    """Like `compute_inner`, but the result stays on the device, which avoids a synchronization."""
    if isinstance(a, np.ndarray):
        return compute_inner(a, b)
    xp = get_namespace(a)
    return xp.sum(get_real_part((xp.conj(a) if is_complex(a) else a) * b))


def select_branch(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Return ``if_true if condition else if_false`` without synchronizing with the device of ``condition``."""
    if is_on_device(condition):
        return get_namespace(condition).where(condition, if_true, if_false)
    return if_true if condition else if_false


def norm(x: Array) -> float:
    return compute_inner(x, x) ** 0.5


def sum_entries(x: Array) -> float:
    """Return the sum of all entries as a Python float.

    Parameters
    ----------
    x : array
        A real array of any shape, on any device.

    Returns
    -------
    float
        The sum. Reading it synchronizes with the device of ``x``.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import sum_entries
    >>> sum_entries(np.array([[1.0, 2.0], [3.0, 4.0]]))
    10.0
    """
    return float(np.add.reduce(x, None) if type(x) is np.ndarray else get_namespace(x).sum(x))


def compute_nonnegative_max(x: Array) -> float:
    """Return ``max(max(x), 0)`` as a Python float.

    Parameters
    ----------
    x : array
        A real array of any shape, on any device. It may be empty.

    Returns
    -------
    float
        The largest entry, or zero if ``x`` has no positive entry.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import compute_nonnegative_max
    >>> compute_nonnegative_max(np.array([-1.0, 2.0])), compute_nonnegative_max(np.array([-1.0, -2.0]))
    (2.0, 0.0)
    """
    return max(float(x.max() if type(x) is np.ndarray else get_namespace(x).max(x)), 0.0) if 0 not in x.shape else 0.0


def divide_or_zero(a: Array, b: Array) -> Array:
    """Return ``a / b``, with zero where ``b`` is zero."""
    return a / (b or np.inf) if isinstance(b, float) else a / get_namespace(b).where(b != 0, b, np.inf)


def sign(x: Array) -> Array:
    """Return ``x / |x|``, with zero where ``x`` is zero."""
    return divide_or_zero(x, abs(x)) if is_complex(x) else get_namespace(x).sign(x)


def clip(x: Array, lower: Array = None, upper: Array = None) -> Array:
    """Limit each entry of ``x`` to ``[lower, upper]`` without synchronizing with its device.

    Parameters
    ----------
    x : array
        A real array on any device.
    lower : float or array, default=None
        The lower bound, which broadcasts against ``x``. None means no bound.
    upper : float or array, default=None
        The upper bound, which broadcasts against ``x``. None means no bound.

    Returns
    -------
    array
        A new array, or ``x`` itself if both bounds are None.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import clip
    >>> clip(np.array([-2.0, 0.5, 3.0]), 0.0, 1.0)
    array([0. , 0.5, 1. ])
    """
    if lower is None and upper is None:
        return x
    if type(x) is np.ndarray:
        return np.maximum(x, lower) if upper is None else x.clip(lower, upper)
    if not is_on_device(x):
        return get_namespace(x).clip(x, lower, upper)
    where = get_namespace(x).where  # The `clip` of array_api_compat may index by a mask, which synchronizes.
    x = x if lower is None else where(x < lower, lower, x)
    return x if upper is None else where(x > upper, upper, x)


def compute_maximum(a: Array, b: Array) -> Array:
    """Return the entrywise maximum. Unlike ``xp.maximum``, it accepts Python floats in every array library."""
    if isinstance(a, float):
        return max(a, b) if isinstance(b, float) else clip(b, a)
    return clip(a, b)


def clip_modulus(x: Array, radius: Array) -> Array:
    """Project each real or complex entry onto ``|x| <= radius``."""
    return sign(x) * clip(abs(x), None, radius) if is_complex(x) else clip(x, -radius, radius)


def sample_normal_like(x: Array, seed: int) -> Array:
    """Return seeded standard normal entries with the shape, precision and device of ``x``."""
    return cast_like(np.asarray(np.random.default_rng(seed).standard_normal(x.shape)), x)


def get_feasibility_rtol(x: Array) -> float:
    """Return the relative distance from a set within which a computed point is feasible: 4e-10 in float64."""
    return get_epsilon(x) ** 0.6


def compute_significant_distance(x: Array, nearest: Array, rounding_error: Array = 0.0) -> float:
    """Return ``|x - nearest|``, or zero if it is within the feasibility tolerance and ``rounding_error``."""
    distance = norm(x - nearest)
    return (
        distance if distance > get_feasibility_rtol(x) * norm(x) + norm(broadcast_like(rounding_error, abs(x))) else 0.0
    )


def make_constant_vector(length: int, value: float) -> Array:
    """``np.full`` for a float, in a third of the time."""
    vector = np.empty(length)
    vector.fill(value)
    return vector


def make_zeros(shape: tuple[int, ...], x: Array) -> Array:
    """Return zeros with the dtype and device of ``x``."""
    if type(x) is np.ndarray:
        return np.zeros(shape, x.dtype)
    return get_namespace(x).zeros(shape, dtype=x.dtype, device=compat.device(x))
