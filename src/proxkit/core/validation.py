"""Argument validation. Each raises a ValueError that names the argument."""

import cmath
import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_torch_array
from numpy.lib.array_utils import normalize_axis_tuple

from proxkit.core import arrays
from proxkit.core.types import Array, Floats


def validate_number(
    name: str, value: Any, min_value: float = 0.0, max_value: float = math.inf, *, positive: bool = False
) -> float:
    """A finite real number in ``[min_value, max_value]``; above zero if ``positive``."""
    if type(value) is float and min_value <= value <= max_value and 0 < value < math.inf:  # The usual case.
        return value
    if (isinstance(value, np.ndarray) or arrays.is_on_device(value)) and value.ndim == 0:
        arrays.reject_tracked_tensor(name, value)
        value = arrays.move_to_host(value).item()
    real = float(value) if isinstance(value, (float, int, numbers.Real)) else math.nan
    if math.isfinite(real) and min_value <= real <= max_value and (real > 0 or not positive):
        return real
    limits = "> 0" if positive else f">= {min_value:g}" if min_value > -math.inf else ""
    limits += f" and <= {max_value:g}" if max_value < math.inf else ""
    raise ValueError(f"{name} must be a finite number {limits}".rstrip() + f", got {value!r}")


def validate_integer(name: str, value: Any, min_value: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or int(value) < min_value:
        raise ValueError(f"{name} must be an integer >= {min_value}, got {value!r}")
    return int(value)


def validate_bool(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def validate_choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def validate_array(
    name: str, value: Any, *, real: bool = False, infinite: bool = False, check_finite: bool = True
) -> Array:
    """An array without NaN, on its own device. Floating dtypes are kept and the others become float64."""
    if type(value) is np.ndarray and value.dtype.char == "d" and (not check_finite or is_finite(value)):
        return value
    if isinstance(value, arrays.NUMPY_TYPES) or not is_array_api_obj(value):
        value = _convert_to_numeric(name, value)
    elif is_torch_array(value) and str(value.layout) != "torch.strided":
        raise ValueError(f"{name} must be a dense tensor, got layout {value.layout}")
    elif not arrays.get_namespace(value).isdtype(value.dtype, ("real floating", "complex floating")):
        value = arrays.get_namespace(value).astype(value, arrays.get_namespace(value).float64)
    elif is_torch_array(value):
        arrays.reject_tracked_tensor(name, value)
        value = value.detach()
    if real and arrays.is_complex(value):
        raise ValueError(f"{name} must be real. Complex data not supported")
    if not check_finite:  # The caller detects NaN itself.
        return value
    xp = arrays.get_namespace(value)
    if infinite and xp.any(xp.isnan(value)):
        raise ValueError(f"{name} contains NaN")
    if not infinite and not is_finite(value):
        raise ValueError(f"{name} contains NaN or infinity")
    return value


def is_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray) and (array.ndim == 1 or array.flags.forc):
        entries = array if array.ndim == 1 else array.ravel("K")
        # One fast pass, with nothing to allocate. At a medium size, BLAS threads would save less than they then spin.
        is_medium = arrays.MIN_THREADED_DOT_LENGTH < len(entries) < 1 << 18 and entries.dtype == np.float64
        if cmath.isfinite((arrays.compute_serial_inner if is_medium else np.vdot)(entries, entries)):
            return True
    xp = arrays.get_namespace(array)
    if arrays.is_on_device(array):
        with np.errstate(all="ignore"):  # A sum of finite entries may overflow.
            if math.isfinite(float(abs(xp.sum(array)))):  # One pass, where PyTorch's `isfinite` takes four.
                return True
    return bool(xp.all(xp.isfinite(array)))


def _convert_to_numeric(name: str, value: Any) -> Array:
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or remove them")
    if type(value).__module__.startswith("cupyx.scipy.sparse"):
        raise ValueError(f"{name} must be a dense array, got {type(value).__name__}")
    try:
        array = np.asarray(value)
        if array.dtype.kind in "mM":
            raise TypeError(f"got {array.dtype}")
        return array if array.dtype.kind in "fc" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    except RuntimeError:  # PyTorch refuses to convert a tensor that requires a gradient.
        for entry in value if isinstance(value, list | tuple) else ():
            arrays.reject_tracked_tensor(f"an entry of {name}", entry)
        raise


def validate_nonnegative(name: str, value: Any) -> Array:
    array = validate_array(name, value, real=True)
    if arrays.get_namespace(array).count_nonzero(array < 0):
        raise ValueError(f"{name} must not be negative")
    return array


def broadcast_to_vector(name: str, array: Array, length: int, entry_name: str) -> Floats:
    """A number or ``length`` of them, as a new float64 vector. ``entry_name`` is for the error message."""
    if array.shape not in ((), (length,)):
        expected = f"a number or have one entry per {entry_name} ({length})"
        raise ValueError(f"{name} must be {expected}, got shape {array.shape}")
    return np.full(length, array, dtype=np.float64)


def validate_interval(name: str, lower: Any, upper: Any) -> tuple[Array, Array]:
    """Bounds whose interval contains a finite point. None is no bound."""
    lower = validate_array(f"{name}lower", -math.inf if lower is None else lower, real=True, infinite=True)
    upper = validate_array(f"{name}upper", math.inf if upper is None else upper, real=True, infinite=True)
    lower, upper = move_to_common_device(lower, upper) if lower.ndim and upper.ndim else (lower, upper)
    low, high = (float(bound) if bound.ndim == 0 else bound for bound in (lower, upper))
    try:
        is_empty = (low > high) | (low == math.inf) | (high == -math.inf)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name}lower and upper have shapes {lower.shape} and {upper.shape}") from error
    if is_empty if isinstance(is_empty, bool) else arrays.get_namespace(is_empty).any(is_empty):
        raise ValueError(f"{name}lower must not exceed upper, and the interval must contain a finite value")
    return lower, upper


def freeze_parameter(array: Array) -> Array:
    """A validated array as a function stores it: a Python float, or a copy that the caller cannot modify."""
    if array.ndim == 0 and not arrays.is_complex(array):
        return float(array)
    if not isinstance(array, np.ndarray):
        return arrays.get_namespace(array).asarray(arrays.cast_to_double(array), copy=True)
    return arrays.freeze_array(array.astype(np.result_type(array, np.float64)))


def require_broadcastable(name: str, array: Array, shape: tuple[int, ...]) -> None:
    """``array`` must broadcast to a variable of this shape without enlarging it."""
    array_shape = tuple(getattr(array, "shape", ()))
    if len(array_shape) > len(shape) or any(
        a not in (1, b) for a, b in zip(array_shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {array_shape}, which does not fit a variable of shape {tuple(shape)}")


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be callable, got {value!r}")


def validate_shape(name: str, value: Any) -> tuple[int, ...]:
    """One length or several."""
    return tuple(validate_integer(name, length) for length in (value if np.ndim(value) and len(value) else [value]))


def validate_axes(name: str, value: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes, as non-negative indices. None is all of them."""
    if type(value) is int and -ndim <= value < ndim:
        return (value % ndim,)
    try:
        return tuple(range(ndim)) if value is None else normalize_axis_tuple(value, ndim)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be distinct axes of an array with ndim={ndim}, got {value!r}") from error


def validate_parameter(name: str, value: Any, *, real: bool = True) -> Array:
    """A finite array, frozen by `freeze_parameter`."""
    if type(value) is float and math.isfinite(value):
        return value
    return freeze_parameter(validate_array(name, value, real=real))


def validate_weights(name: str, value: Any) -> Array:
    """A non-negative array, frozen by `freeze_parameter`."""
    if type(value) is float and 0 <= value < math.inf:
        return value
    return freeze_parameter(validate_nonnegative(name, value))


class EmptyDomainError(ValueError):
    """Raised on a proof that the constraints are infeasible."""


def require_matrix_shape(dims: tuple[int, ...], square: bool = False) -> None:
    if len(dims) != 2 or (square and dims[0] != dims[1]):
        raise ValueError(f"a {'square ' * square}matrix is needed, got shape {dims}")


def move_to_common_device(a: Array, b: Array) -> tuple[Array, Array]:
    """Two parameters, on a device if either is."""
    if arrays.is_on_device(a) == arrays.is_on_device(b):
        return a, b
    return (a, arrays.cast_like(b, a)) if arrays.is_on_device(a) else (arrays.cast_like(a, b), b)
