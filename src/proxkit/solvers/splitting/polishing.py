"""Primal points with the exact zeros and ties that the proxes of the blocks have identified.

A nonsmooth term is first order in the distance from its kink, so small violations of a zero or a tie dominate
the error of the iterate long after the duals have converged.
"""

from collections.abc import Iterator

import numpy as np

from proxkit.core.types import Array, Indices
from proxkit.functions.base import Function
from proxkit.solvers.splitting.kernels import merge_components
from proxkit.solvers.splitting.scaling import ScaledBlock
from proxkit.solvers.splitting.sparse_products import find_edges


class Polisher:
    """Proposes points near the iterate. The caller keeps one only if its feasibility and objective are as good."""

    def __init__(self, g: Function, blocks: list[ScaledBlock], is_host: bool) -> None:
        self._g = g
        nonsmooth = [(i, block) for i, block in enumerate(blocks) if not block.term.outer_function.traits.is_smooth]
        # The prox of a barrier has no zeros, so those of a penalty are in a block.
        is_barrier = g.traits.is_smooth and g.traits.has_restricted_domain
        self._copies = [(i, block.term.b) for i, block in nonsmooth if is_barrier and block.term.A is None]
        graphs = [(i, find_edges(block.matrix)) for i, block in nonsmooth if is_host and not np.any(block.term.b)]
        self._graphs = [(i, edges) for i, edges in graphs if edges is not None]

    def generate_candidates(self, x: Array, block_points: list[Array], weights: Array) -> Iterator[Array]:
        """``weights`` is the metric in which tied entries are averaged."""
        for index, offset in self._copies:
            yield block_points[index] + offset
        if self._graphs:
            labels = np.arange(x.size)
            for index, (tails, heads, _) in self._graphs:
                merge_components(tails, heads, np.ravel(block_points[index] == 0), labels)
            yield self._g.project_onto_domain(_average_components(x, labels, weights))


def _average_components(x: Array, labels: Indices, weights: Array) -> Array:
    """Replace each entry by the weighted mean of the entries with its label."""
    weights = np.ravel(weights + np.zeros(x.shape))
    weights = np.where(np.bincount(labels, weights)[labels] > 0, weights, 1.0)
    np.add.at(means := np.zeros(x.size, x.dtype), labels, weights / np.bincount(labels, weights)[labels] * x.ravel())
    return means[labels].reshape(x.shape)
