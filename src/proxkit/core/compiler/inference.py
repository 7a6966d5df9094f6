"""Type inference that resolves each operation once. Numba resolves it in each pass over each function."""

from typing import Any

import numpy as np
from numba.core import types

_SIGNATURES: dict[Any, Any] = {}
_PLAIN_TYPES = types.Number | types.Boolean | types.Array | types.SliceType | types.RangeType | types.NoneType


def get_builtin(function_type: Any, arguments: Any) -> Any:
    """Return the function of a call that `KernelLower` translates itself, or else None."""
    function = getattr(function_type, "typing_key", None)
    if not arguments:
        return None
    if function is min or function is max:
        is_supported = len(arguments) > 1 and all(isinstance(t, types.Integer | types.Float) for t in arguments)
    elif function is np.empty or function is np.zeros:
        shape, *dtypes = arguments
        is_supported = len(list_members(shape)) > 0 and all(
            types.unliteral(t) == types.intp for t in list_members(shape)
        )
        is_supported &= len(dtypes) < 2 and all(isinstance(dtype, types.NumberClass | types.DType) for dtype in dtypes)
    else:
        is_supported = function is len and isinstance(arguments[0], types.Array)
        is_supported |= function is range and len(arguments) < 3
    return function if is_supported else None


def list_members(value_type: Any) -> list[Any]:
    """The member types of a tuple. Any other type is its own single member."""
    return list(value_type) if isinstance(value_type, types.BaseTuple) else [value_type]


class CachingTypingContext:
    """A proxy for Numba's typing context."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return self._context.resolve_function_type(function, arguments, keywords)
        builtin = get_builtin(function, arguments)
        # For these two kinds, Numba would compile a separate function for each signature.
        if builtin is min or builtin is max:
            arguments = tuple(map(types.unliteral, arguments))
            return self._context.unify_types(*arguments)(*arguments)
        if builtin is np.empty or builtin is np.zeros:
            dtype = arguments[1].dtype if len(arguments) > 1 else types.float64
            return types.Array(dtype, len(list_members(arguments[0])), "C")(*map(types.unliteral, arguments))
        module = getattr(getattr(function, "typing_key", function), "__module__", None)
        is_plain = all(isinstance(member, _PLAIN_TYPES) for argument in arguments for member in list_members(argument))
        if not (is_plain and (isinstance(function, str) or module == "_operator" or builtin)):
            return self._context.resolve_function_type(function, arguments, keywords)
        if (key := (function, *arguments)) not in _SIGNATURES:
            _SIGNATURES[key] = self._context.resolve_function_type(function, arguments, keywords)
        return _SIGNATURES[key]
