"""The extension of an array beyond its boundary, and its adjoint, as copies of slices on any device."""

from collections.abc import Iterator
from typing import Any

from proxkit.core.arrays import get_namespace, make_zeros
from proxkit.core.types import Array


class Padding:
    """Pads the shape ``dims`` by ``(before, after)`` entries per axis, in a boundary ``mode`` of `Convolution`."""

    def __init__(self, dims: tuple[int, ...], widths: list[tuple[int, int]], mode: str) -> None:
        self._shape = tuple(before + length + after for length, (before, after) in zip(dims, widths, strict=True))
        self._interior = tuple(slice(before, before + length) for length, (before, _) in zip(dims, widths, strict=True))
        self._dims = dims
        self._copies = [copy for axis in range(len(dims)) for copy in self._generate_copies(axis, mode)]

    def _generate_copies(self, axis: int, mode: str) -> Iterator[tuple[Any, Any, int | None]]:
        """Yield the border index, the interior index and the flipped axis of each period of the extension."""
        length, origin, size = self._dims[axis], self._interior[axis].start, self._shape[axis]
        for start in range(origin % -length, size if mode != "constant" else -size, length):
            if (period := (start - origin) // length) != 0:
                first, stop = max(-start, 0), min(size - start, length)
                is_flipped = mode == "reflect" and period % 2 == 1
                source = (length - stop, length - first) if is_flipped else (first, stop)
                slices = slice(start + first, start + stop), slice(origin + source[0], origin + source[1])
                border, interior = ((*[slice(None)] * axis, part, ...) for part in slices)
                yield border, interior, axis if is_flipped else None

    def pad_array(self, x: Array) -> Array:
        xp, padded = get_namespace(x), make_zeros(self._shape, x)
        padded[self._interior] = xp.reshape(x, self._dims)
        for border, interior, axis in self._copies:
            padded[border] = padded[interior] if axis is None else xp.flip(padded[interior], axis=axis)
        return padded

    def fold_borders(self, padded: Array) -> Array:
        """Apply the adjoint of `pad_array`. ``padded`` is overwritten."""
        xp = get_namespace(padded)
        for border, interior, axis in self._copies:
            padded[interior] += padded[border] if axis is None else xp.flip(padded[border], axis=axis)
        return padded[self._interior]
