"""The update of one supernode by another, as a register-tiled matrix product.

Columns of a sparse factor have tens of entries. At that length, a BLAS call or an automatically vectorized loop spends
more time on its prologue and its remainder than on arithmetic.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices

TILE_HEIGHT, TILE_WIDTH = 8, 4


class Panel(NamedTuple):
    """A column-major matrix ``B`` within the values of a factor."""

    start: int
    stride: int
    row_count: int
    leading_row_count: int  # These rows correspond to columns of the target.


@kernel
def subtract_update(
    values: Floats, source: Panel, pivots: Floats, target: int, height: int, target_rows: Indices, tile: Floats
) -> None:
    """Subtract ``B diag(pivots) B[:leading_row_count]'`` from the panel at ``target``, which has ``height`` rows.

    ``target_rows`` increases, and has the row in that panel of each row of ``B``. The panel's entries above its
    diagonal become undefined. Up to `TILE_HEIGHT` values after ``B`` are read, and ignored.
    """
    start, stride, row_count, column_count = source
    if len(pivots) == 1:
        for j in range(column_count):
            offset, factor = target + target_rows[j] * height, values[np.uint64(start + j)] * pivots[0]
            for i in range(j, row_count):
                values[np.uint64(offset + target_rows[np.uint64(i)])] -= factor * values[np.uint64(start + i)]
        return
    for j in range(0, column_count, TILE_WIDTH):
        width = min(TILE_WIDTH, column_count - j)
        a, b = target + height * target_rows[j], target + height * target_rows[j + min(width - 1, 1)]
        c, d = target + height * target_rows[j + min(width - 1, 2)], target + height * target_rows[j + width - 1]
        for i in range(j, row_count, TILE_HEIGHT):
            length = min(TILE_HEIGHT, row_count - i)
            is_full = width == TILE_WIDTH and length == TILE_HEIGHT
            if is_full and d - a == 3 * height and target_rows[i + length - 1] - target_rows[i] == length - 1:
                _subtract_tile(values, start + i, start + j, stride, pivots, values, a + target_rows[i], height)
                continue
            for k in range(TILE_HEIGHT * TILE_WIDTH):
                tile[k] = 0.0
            _subtract_tile(values, start + i, start + j, stride, pivots, tile, 0, TILE_HEIGHT)
            for k in range(length):
                row = target_rows[np.uint64(i + k)]
                values[np.uint64(a + row)] += tile[k]
                if width > 1:
                    values[np.uint64(b + row)] += tile[k + TILE_HEIGHT]
                if width > 2:
                    values[np.uint64(c + row)] += tile[k + 2 * TILE_HEIGHT]
                if width > 3:
                    values[np.uint64(d + row)] += tile[k + 3 * TILE_HEIGHT]


@intrinsic
def _subtract_tile(
    _: Any, values: Any, left: Any, right: Any, stride: Any, pivots: Any, out: Any, start: Any, out_stride: Any
) -> Any:
    """For each ``(i, j)`` of a tile, subtract from ``out[start + j * out_stride + i]`` the sum over ``k`` of
    ``values[left + k * stride + i] * pivots[k] * values[right + k * stride + j]``.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, pivots, out = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 4, 5))
        _, left, right, stride, _, _, start, out_stride = arguments
        vector_type, index_type = ir.VectorType(ir.DoubleType(), TILE_HEIGHT), start.type

        def get_vector_pointer(array: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [index]), vector_type.as_pointer())

        def load_broadcast(array: Any, index: Any) -> Any:
            vector = builder.insert_element(
                vector_type(None), builder.load(builder.gep(array.data, [index])), index_type(0)
            )
            return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), TILE_HEIGHT)(None))

        sums = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in range(TILE_WIDTH)]
        with cgutils.for_range(builder, builder.extract_value(pivots.shape, 0)) as loop:
            offset = builder.mul(loop.index, stride)
            column = builder.load(get_vector_pointer(values, builder.add(left, offset)), align=8)
            column = builder.fmul(column, load_broadcast(pivots, loop.index))
            for j, total in enumerate(sums):
                factor = load_broadcast(values, builder.add(builder.add(right, offset), index_type(j)))
                product = builder.fmul(column, factor, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for j, total in enumerate(sums):
            pointer = get_vector_pointer(out, builder.add(start, builder.mul(out_stride, index_type(j))))
            builder.store(builder.fsub(builder.load(pointer, align=8), builder.load(total)), pointer, align=8)

    index = types.intp
    return types.void(values, index, index, index, pivots, out, index, index), generate_code
