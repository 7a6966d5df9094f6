"""The entrywise part of an ADMM iteration of robust PCA, for each back end.

The splitting is ``L = Z``, with the nuclear norm on ``L`` and the L1 loss on ``Z``. ``Z`` is stored implicitly, as
``prox_argument - threshold * dual``.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from proxkit.backends import get_backend
from proxkit.backends.array_api import ArrayAPIBackend
from proxkit.backends.cuda import CUDABackend
from proxkit.backends.cuda_kernel import cuda
from proxkit.backends.numpy import NumPyBackend
from proxkit.core.arrays import clip_modulus, copy_array, flatten_array, get_namespace, make_zeros, move_to_host
from proxkit.core.kernel import specialize_kernel, vector_kernel
from proxkit.core.threads import limit_blas_threads, map_range_chunks
from proxkit.core.types import Array, Floats

_TILE_SIZE = 2**14  # Entries of the low-rank part that are formed at a time, and stay in the cache.
_BLOCK_SIZE, _MAX_BLOCK_COUNT = 128, 1024
_MIN_ENTRIES_PER_THREAD = 16


class StepSizes(NamedTuple):
    threshold: float
    next_threshold: float
    relaxation: float


def _update_entry(data: Any, bound: Any, fit: Any, v: Any, dual: Any, step: tuple[float, float, float]) -> Any:
    """Return the new dual and prox argument, and the terms of the four sums. The operands are scalars or arrays."""
    threshold, next_threshold, relaxation = step
    z = v - threshold * dual
    relaxed = z + relaxation * (fit - z) - threshold * dual
    dual = clip_modulus((data - relaxed) / threshold, bound)
    z, dual_residual = relaxed + threshold * dual, (v - fit) / threshold - dual
    terms = bound * abs(data - fit), dual * data, abs(z - fit), dual_residual * dual_residual
    return dual, z + next_threshold * dual, terms


@vector_kernel
def _clip_scalar(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)


_update_scalar_entry = specialize_kernel(_update_entry, clip_modulus=_clip_scalar)


class EntryStep:
    """Whole-array operations, for any array library. ``M`` and ``observed_mask`` are C-ordered."""

    def __init__(self, M: Array, observed_mask: Array, alpha: float) -> None:
        self._M, self._observed_mask, self._alpha = M, observed_mask, alpha
        self.dual, self.prox_argument = make_zeros(M.shape, M), copy_array(M)

    def update_entries(self, left: Array, right: Array, step: StepSizes) -> Floats:
        """Update the dual for ``L = left @ right.T``, and form the prox argument for ``step.next_threshold``.

        Returns ``alpha * |observed_mask * (M - L)|_1``, ``<dual, M>``, ``|Z - L|_1`` and the squared norm of the dual
        residual, on the host.
        """
        xp = get_namespace(self._M)
        bound = self._alpha * xp.astype(self._observed_mask, self._M.dtype)
        operands = self._M, bound, left @ right.T, self.prox_argument, self.dual
        self.dual, self.prox_argument, terms = _update_entry(*operands, step)
        return move_to_host(xp.stack([xp.sum(term) for term in terms]))


class _NumPyStep(EntryStep):
    """One fused pass over the entries, in place."""

    def update_entries(self, left: Array, right: Array, step: StepSizes) -> Floats:
        M, height = self._M, max(_TILE_SIZE // len(right), 32, right.shape[1])

        def update_tile(rows: slice) -> tuple[float, ...]:
            arrays = M[rows], self._observed_mask[rows], left[rows] @ right.T, self.prox_argument[rows], self.dual[rows]
            return _update_rows(arrays, self._alpha, step)

        def update_chunk(start: int, stop: int) -> list[tuple[float, ...]]:
            with limit_blas_threads() if stop - start < len(M) else contextlib.nullcontext():
                return [update_tile(slice(row, min(row + height, stop))) for row in range(start, stop, height)]

        return np.concatenate(map_range_chunks(update_chunk, len(M), 8 * M.size)).sum(axis=0)


class _CUDAStep(EntryStep):
    """One kernel, in place. Each thread writes its own partial sums, so the totals are deterministic."""

    def update_entries(self, left: Array, right: Array, step: StepSizes) -> Floats:
        backend, xp = get_backend(self._M), get_namespace(self._M)
        assert isinstance(backend, CUDABackend)
        arrays = self._M, self._observed_mask, left @ right.T, self.prox_argument, self.dual
        thread_count = -(-self._M.shape[0] * self._M.shape[1] // _MIN_ENTRIES_PER_THREAD)
        grid, block = min(-(-thread_count // _BLOCK_SIZE), _MAX_BLOCK_COUNT), min(thread_count, _BLOCK_SIZE)
        sums = xp.empty((4, grid * block), dtype=self._M.dtype, device=self._M.device)
        backend.launch_kernel(
            _update_strided_entries, grid, block, *map(flatten_array, arrays), sums, self._alpha, *step
        )
        return move_to_host(xp.sum(sums, axis=1))


def make_entry_step(M: Array, observed_mask: Array, alpha: float) -> EntryStep:
    classes: dict[type, Any] = {NumPyBackend: _NumPyStep, ArrayAPIBackend: EntryStep, CUDABackend: _CUDAStep}
    return get_backend(M).select_implementation(classes)(M, observed_mask, alpha)


@vector_kernel
def _update_rows(arrays: tuple[Array, ...], alpha: float, step: StepSizes) -> tuple[float, ...]:
    M, observed_mask, L, prox_argument, duals = arrays
    loss = dual_objective = primal_residual = dual_residual = 0.0
    for i in range(len(M)):
        data, mask, fit, v, dual = M[i], observed_mask[i], L[i], prox_argument[i], duals[i]
        for j in range(len(data)):
            dual[j], v[j], terms = _update_scalar_entry(data[j], alpha * mask[j], fit[j], v[j], dual[j], step)
            loss, dual_objective = loss + terms[0], dual_objective + terms[1]
            primal_residual, dual_residual = primal_residual + terms[2], dual_residual + terms[3]
    return loss, dual_objective, primal_residual, dual_residual


def _update_strided_entries(
    data: Array, mask: Array, fit: Array, v: Array, dual: Array, sums: Array, alpha: float, threshold: float,
    next_threshold: float, relaxation: float,
) -> None:  # fmt: skip
    thread, step = cuda.grid(1), (threshold, next_threshold, relaxation)
    loss = dual_objective = primal_residual = dual_residual = 0.0
    for j in range(thread, data.shape[0], cuda.gridsize(1)):
        bound = alpha if mask[j] else 0.0
        dual[j], v[j], terms = _update_scalar_entry(data[j], bound, fit[j], v[j], dual[j], step)
        loss, dual_objective = loss + terms[0], dual_objective + terms[1]
        primal_residual, dual_residual = primal_residual + terms[2], dual_residual + terms[3]
    sums[0, thread], sums[1, thread] = loss, dual_objective
    sums[2, thread], sums[3, thread] = primal_residual, dual_residual
