"""The fixed-point operator ``T`` of the splitting methods: a primal update, then a proximal update of each dual."""

import functools
from typing import NamedTuple

import numpy as np

from proxkit.catalog.spectral import Spectral
from proxkit.core.arrays import compute_device_inner
from proxkit.core.types import Array
from proxkit.functions.addition import SumBase
from proxkit.functions.base import Function
from proxkit.functions.calculus import FunctionWrapper
from proxkit.solvers.splitting import kernels
from proxkit.solvers.splitting.flat_space import FlatSpace
from proxkit.solvers.splitting.primal_updates import PrimalUpdate
from proxkit.solvers.splitting.scaling import ScaledBlock, compute_mean
from proxkit.solvers.splitting.sparse_products import build_sparse_products

_MIN_EXPENSIVE_DENSITY = 30  # Matrix entries per entry of the iterate, from which products dominate an iteration.


class Iterate(NamedTuple):
    """The fixed-point variable ``(z, duals)``, and the primal point ``x`` of the last update, as flat vectors."""

    z: Array
    duals: list[Array]
    x: Array


class ProxSteps(NamedTuple):
    """The argument and the result of each prox in one application of ``T``."""

    primal_argument: Array
    x: Array
    z: Array
    block_arguments: list[Array]
    block_points: list[Array]


class _DualUpdate:
    """The products and the prox of one block, on flat vectors."""

    def __init__(self, block: ScaledBlock, domain: FlatSpace) -> None:
        self._block, self._domain, (_, self._A, b) = block, domain, block.term
        self.space = FlatSpace(block.term.apply_affine_map(domain.example), domain.is_compiled)
        self._b = self.space.flatten_offset(b)
        self._is_flat = self.space.example.dtype == domain.example.dtype
        can_compile = domain.is_compiled and self._A is not None and self._is_flat
        self._products = build_sparse_products(block.matrix, domain.width) if can_compile else None

    def set_rho(self, rho: float) -> None:
        step = rho * self._block.row_weights
        self.step, self.inverse_step = self.space.flatten_weights(step), self.space.flatten_weights(1 / step)
        self.compute_prox = self.space.build_prox(self._block.term.outer_function, 1 / step)

    def compute_prox_argument(self, x: Array, dual: Array) -> Array:
        """Return ``A x - b + dual / step``."""
        if self._products:
            argument = self.space.combine(self.inverse_step, dual, 0.0, dual, -1.0, self._b)
            self._products[0](x, argument)
            return argument
        if self._A is not None:
            x = self.space.flatten(self._A.matvec(x.view(complex) if self._domain.width == 2 else x))
        elif not self._is_flat:
            x = self.space.flatten(self._domain.restore(x))
        return self.space.combine(self.inverse_step, dual, 1.0, x, -1.0, self._b)

    def add_adjoint(self, dual: Array, total: Array) -> Array:
        """Return ``total + A' dual``. A ``total`` of None is zero, and any other may be overwritten."""
        domain = self._domain
        if self._products:
            self._products[1](dual, total := np.zeros(domain.size) if total is None else total)
            return total
        product = domain.flatten(self._block.term.apply_adjoint(self.space.restore(dual), domain.example))
        return product if total is None else total + product

    @property
    def is_compiled(self) -> bool:
        return self._products is not None


def _has_spectral_prox(f: Function) -> bool:
    parts = f.summands if isinstance(f, SumBase) else (f.inner,) if isinstance(f, FunctionWrapper) else ()
    return isinstance(f, Spectral) or any(map(_has_spectral_prox, parts))


class SplittingOperator:
    """``T``, for the current penalty parameters ``rhos``."""

    def __init__(self, update: PrimalUpdate, blocks: list[ScaledBlock]) -> None:
        self.update, self.blocks, self.space = update, blocks, update.space
        self._dual_updates = [_DualUpdate(block, self.space) for block in blocks]
        self.dual_spaces = [dual_update.space for dual_update in self._dual_updates]
        self.mean_row_weights = [compute_mean(block.row_weights) for block in blocks]
        # The compiled products come first, since they add to a vector that no one else may hold.
        self._adjoint_order = sorted(range(len(blocks)), key=lambda i: not self._dual_updates[i].is_compiled)

    @property
    def is_expensive(self) -> bool:
        """Whether a factorization, a spectral prox or dense products cost much more than the vector passes."""
        functions = [self.update.proximable_term, *(block.term.outer_function for block in self.blocks)]
        entry_count = sum(block.matrix.size for block in self.blocks if block.matrix is not None)
        is_dense = entry_count >= _MIN_EXPENSIVE_DENSITY * sum(space.size for space in (self.space, *self.dual_spaces))
        is_expensive = self.update.system is not None or is_dense or any(map(_has_spectral_prox, functions))
        return self.space.is_compiled and is_expensive

    def set_rhos(self, rhos: list[float]) -> None:
        self.update.set_rhos(rhos)
        self.rhos, self._inverse_step = rhos, self.space.flatten_weights(self.update.inverse_step_size)
        for dual_update, rho in zip(self._dual_updates, rhos, strict=True):
            dual_update.set_rho(rho)
        self._metric_weights = [self._inverse_step, *(dual_update.inverse_step for dual_update in self._dual_updates)]
        vars(self).pop("metric_scales", None)

    def take_prox_steps(self, iterate: Iterate) -> ProxSteps:
        z, duals, _ = iterate
        adjoint = None
        for i in self._adjoint_order:
            adjoint = self._dual_updates[i].add_adjoint(duals[i], adjoint)
        argument, x, next_z = self.update.update_primal(z, adjoint)
        combine = self.space.combine
        extrapolated = combine(2.0, x, -1.0, z) if next_z is x else combine(1.0, x, 1.0, next_z, -1.0, z)
        steps = ProxSteps(argument, x, next_z, [], [])
        for dual_update, dual in zip(self._dual_updates, duals, strict=True):
            steps.block_arguments.append(v := dual_update.compute_prox_argument(extrapolated, dual))
            steps.block_points.append(dual_update.compute_prox(v))
        return steps

    def combine_iterates(
        self, steps: ProxSteps, iterate: Iterate, anchor: Iterate, weights: tuple[float, float, float]
    ) -> Iterate:
        """Return the sum of ``T(iterate)``, ``iterate`` and ``anchor`` with these ``weights``."""
        (a, b, c), duals = weights, []
        for i, dual_update in enumerate(self._dual_updates):
            # The new dual is the prox of the conjugate, `step * (v - point)` by Moreau's identity.
            step, v, point = dual_update.step, steps.block_arguments[i], steps.block_points[i]
            if self.space.is_compiled:
                dual = np.empty(len(v))
                kernels.combine_duals(a, step, v, point, b, iterate.duals[i], c, anchor.duals[i], dual)
            else:
                dual = self.space.combine(a * step, v - point, b, iterate.duals[i], c, anchor.duals[i])
            duals.append(dual)
        return Iterate(self.space.combine(a, steps.z, b, iterate.z, c, anchor.z), duals, steps.x)

    @functools.cached_property
    def metric_scales(self) -> Array:
        """The factors of ``z`` and the duals, end to end, that make `measure_squared_distance` Euclidean."""
        pairs = zip(self._metric_weights, [self.space, *self.dual_spaces], strict=True)
        return np.concatenate([np.sqrt(weights + np.zeros(space.size)) for weights, space in pairs])

    def measure_squared_distance(self, first: Iterate, second: Iterate) -> Array:
        """Return the squared norm with the inverse step sizes as weights. The result stays on the device."""
        triples = zip([first.z, *first.duals], [second.z, *second.duals], self._metric_weights, strict=True)
        return sum(compute_device_inner(change := u - v, weights * change) for u, v, weights in triples)

    def restore_duals(self, vectors: list[Array]) -> list[Array]:
        return [space.restore(vector) for space, vector in zip(self.dual_spaces, vectors, strict=True)]
