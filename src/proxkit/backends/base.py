"""The interface of a back end. An operation with one algorithm for all arrays belongs in `proxkit.core.arrays`."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from proxkit.core.arrays import cast_like
from proxkit.core.types import Array, Indices


class Backend(Protocol):
    """The policies of an array library, and the primitives whose best algorithm depends on it.

    Attributes
    ----------
    is_host : bool
        Whether the arrays are in host memory, so that SciPy, LAPACK factorizations and Numba kernels accept them.
    is_asynchronous : bool
        Whether reading a scalar waits for all queued work. If so, iterations run in batches, convergence is tested
        rarely, and an algorithm without data-dependent branches is preferred.
    supports_mixed_precision : bool
        Whether every operation accepts operands of different precisions. PyTorch's matrix product does not.
    """

    is_host: bool
    is_asynchronous: bool
    supports_mixed_precision: bool

    def select_implementation[T](self, table: Mapping[type, T]) -> T:
        """Return the entry of ``table`` for this back end's class, or else for its nearest base class."""
        return next(table[cls] for cls in type(self).__mro__ if cls in table)

    def accepts_array(self, x: object) -> bool:
        """Return whether this back end handles ``x``. The result may depend only on its type and kind of device."""

    def is_sparse_matrix(self, x: Any) -> bool:
        """Return whether ``x``, which this back end accepts, has one of the library's sparse types."""

    def cast_operand(self, parameter: Array, x: Array) -> Array:
        """Convert a NumPy ``parameter`` as little as arithmetic with ``x`` requires."""
        return parameter if self.supports_mixed_precision else cast_like(parameter, x)

    def convert_matrix(self, matrix: Any, x: Array, cache: dict[Any, Any]) -> Any:
        """Return a dense or SciPy ``matrix`` in a form that supports ``@ x``. ``cache`` stores any copy."""

    def convolve_valid(self, x: Array, kernel: Array) -> Array:
        """Compute ``scipy.signal.convolve(x, kernel, "valid")`` for a NumPy ``kernel``."""

    def compute_axis_norms(self, x: Array, axes: tuple[int, ...]) -> Array:
        """Return the Euclidean norms along ``axes``, which are kept with length one."""

    def compute_group_norms(self, x: Array, labels: Indices, group_count: int) -> Array:
        """Return the Euclidean norm of each group of the vector ``x``. ``labels`` holds the group of each entry."""

    def compute_wright_omega(self, z: Array) -> Array:
        """Return the solution ``w`` of ``w + log(w) = z`` for each entry."""

    def project_onto_simplex(self, v: Array, total: float) -> Array:
        """Return the nearest nonnegative array whose entries sum to ``total``."""

    def project_isotonic(self, v: Array, increasing: bool) -> Array:
        """Return the nearest monotone vector."""

    def project_hankel(self, v: Array) -> Array:
        """Replace each entry of a matrix by the mean of its antidiagonal."""

    def scatter_permuted(self, values: Array, permutation: Array, out: Array) -> Array:
        """Return the vector with ``result[permutation] = values``. ``out`` may be overwritten and returned."""

    def scatter_blocks(self, blocks: Iterable[tuple[Indices, Array]], inverse_permutation: Indices, x: Array) -> Array:
        """Return an array like ``x`` with ``result.flat[indices] = values`` for each block ``(indices, values)``.

        The concatenated indices are a permutation, whose inverse is ``inverse_permutation``.
        """
