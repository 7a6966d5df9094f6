"""The operations of `SparsityPattern` on a device, as sparse products over all rows at once."""

from typing import Any

from proxkit.backends import get_backend
from proxkit.backends.device_csr import DeviceCSR, SparseBackend
from proxkit.core.arrays import divide_or_zero, flatten_array, get_namespace
from proxkit.core.types import Array
from proxkit.engines.low_rank.sparsity_pattern import RowSolverOptions, SparsityPattern

MAX_TEMPORARY_SIZE = 2**25  # Entries of a dense intermediate result.


def make_sparsity_pattern(rows: Array, columns: Array, shape: tuple[int, int]) -> Any:
    """Return the pattern for the device of ``rows``."""
    return (SparsityPattern if get_backend(rows).is_host else DeviceSparsityPattern)(rows, columns, shape)


def sample_device_product(left: Array, right: Array, rows: Array, columns: Array) -> Array:
    """Return ``(left @ right.T)[rows, columns]``, from the dense product only if that takes less memory."""
    xp, count, rank = get_namespace(left), rows.shape[0], left.shape[1]
    if not count * rank:
        return xp.zeros(count, dtype=left.dtype, device=left.device)
    if left.shape[0] * right.shape[0] <= min(count * rank, MAX_TEMPORARY_SIZE):
        return flatten_array(left @ right.T)[rows * right.shape[0] + columns]
    chunk_size = max(MAX_TEMPORARY_SIZE // rank, 1)
    chunks = (slice(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size))
    return xp.concat([_dot_rows(xp.take(left, rows[k], axis=0), xp.take(right, columns[k], axis=0)) for k in chunks])


class DeviceSparsityPattern:
    """No entry may occur twice. No method synchronizes with the device."""

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        xp, backend = get_namespace(rows), get_backend(rows)
        assert isinstance(backend, SparseBackend)
        self.permutation, self.shape = xp.argsort(rows * shape[1] + columns), shape
        self._rows, self._columns = rows[self.permutation], columns[self.permutation]
        self._ones = backend.assemble_csr(self._rows, self._columns, xp.ones_like(rows, dtype=xp.float64), shape)

    def build_matrix(self, values: Array) -> DeviceCSR:
        return self._ones.replace_data(values)

    def sample_product(self, left: Array, right: Array) -> Array:
        return sample_device_product(left, right, self._rows, self._columns)

    def apply_matrix(self, values: Array, block: Array) -> Array:
        return self.build_matrix(values) @ block

    def solve_rows(self, values: Array, A: Array, B: Array, options: RowSolverOptions) -> None:
        """Jacobi-preconditioned conjugate gradients, with the step sizes of each row. ``A`` is updated in place."""
        ridge, step_count, relaxation = options
        residual = self.apply_matrix(values - self.sample_product(A, B), B) - ridge * A
        diagonal, direction, previous_rho = self._ones @ (B * B) + ridge, None, None
        for _ in range(step_count):
            preconditioned = residual / diagonal
            rho = _dot_rows(residual, preconditioned)[:, None]
            if direction is not None:
                preconditioned += divide_or_zero(rho, previous_rho) * direction
            direction, previous_rho = preconditioned, rho
            product = self.apply_matrix(self.sample_product(direction, B), B) + ridge * direction
            step_size = divide_or_zero(rho, _dot_rows(direction, product)[:, None])
            A += (relaxation * step_size) * direction
            residual -= step_size * product


def _dot_rows(a: Array, b: Array) -> Array:
    return get_namespace(a).sum(a * b, axis=1)
