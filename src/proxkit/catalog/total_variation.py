"""Total variation (Rudin, Osher and Fatemi, 1992, "Nonlinear total variation based noise removal algorithms")."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from proxkit.backends import get_backend
from proxkit.catalog.base_classes import BoundedSupportFunction, validate_field
from proxkit.catalog.elastic_net import L1
from proxkit.catalog.group_norms import L21
from proxkit.core import arrays, validation
from proxkit.core.types import Array
from proxkit.engines.total_variation.tv_1d import denoise_tv_1d
from proxkit.functions.base import Function, Traits, set_frozen_fields
from proxkit.functions.calculus import DeferredFunction, split_scale_factor
from proxkit.functions.decomposition import sum_functions
from proxkit.linops.builtin import Difference, Gradient
from proxkit.linops.operators import Operator


@dataclass(frozen=True, eq=False)
class TotalVariation(DeferredFunction):
    """The sum of the magnitudes of the forward differences along ``axes`` (all by default), without wraparound.

    If isotropic, the magnitude is the Euclidean norm of the differences at a point; otherwise their L1 norm. Along one
    axis, ``weights`` may give one weight per edge.

    Prox: along one axis of a real array, exact, O(n); otherwise iterative, for a whole image as in `denoise_tv`.

    Parameters
    ----------
    isotropic : bool, default=True
        Whether to take the Euclidean norm across axes at each point.
    axes : int or tuple of int, default=None
        The axes to difference. None is all axes.
    weights : float or array_like, default=1.0
        Nonnegative weight or, for a single axis, one weight per edge.

    Examples
    --------
    >>> from proxkit import TotalVariation
    >>> TotalVariation().prox([0.0, 0.0, 1.0, 1.0], step=0.2).round(3)
    array([0.1, 0.1, 0.9, 0.9])
    """

    isotropic: bool = True
    axes: Any = None
    weights: Any = 1.0
    traits = Traits(is_homogeneous=True, is_deferred=True)

    def __post_init__(self) -> None:
        validate_field(self, "isotropic", validation.validate_bool)
        set_frozen_fields(self, weights=validation.validate_weights("weights", arrays.move_to_host(self.weights)))

    def build_specialization(self, x: Array) -> Function:
        axes = [axis for axis in validation.validate_axes("axes", self.axes, x.ndim) if x.shape[axis] > 1]
        weights = self.weights
        if not isinstance(weights, float):
            if len(axes) != 1 or weights.shape != (x.shape[axes[0]] - 1,):
                raise ValueError(f"weights must be a number, or one per edge along a single axis; got {weights.shape}")
            weights = weights.reshape(-1, *[1] * (x.ndim - 1 - axes[0]))
        if not axes:
            return L1(0.0)
        if len(axes) > 1 and self.isotropic:
            return L21(axis=0, weight=weights).compose(Gradient(x.shape, axes))
        if not get_backend(x).is_host and isinstance(weights, float):
            return L1(weights).compose(Gradient(x.shape, axes))
        if isinstance(x, np.ndarray) and not arrays.is_complex(x):
            return sum_functions([TotalVariation1D(axis, weights) for axis in axes])
        return sum_functions([L1(weights).compose(Difference(x.shape, axis=axis)) for axis in axes])


@dataclass(frozen=True, eq=False)
class TotalVariation1D(BoundedSupportFunction):
    """Total variation along one axis. ``weights`` broadcasts against the differences."""

    axis: int
    weights: Array
    has_clustering_prox = True

    def compute_value(self, x: Array) -> float:
        return arrays.sum_entries(arrays.cast_like(self.weights, x) * abs(np.diff(x, axis=self.axis)))

    def _apply_difference_adjoint(self, edge_values: Array) -> Array:
        return -np.diff(edge_values, axis=self.axis, prepend=0, append=0)

    def compute_subgradient(self, x: Array) -> Array:
        return self._apply_difference_adjoint(self.weights * np.sign(np.diff(x, axis=self.axis)))

    def compute_prox(self, v: Array, step: Array) -> Array:
        return denoise_tv_1d(v, step * np.squeeze(self.weights), self.axis)

    def get_lipschitz_constant(self, x: Array) -> float:
        return 2 * arrays.norm(arrays.broadcast_like(self.weights, np.diff(x, axis=self.axis)))

    def project_onto_dual_domain(self, y: Array) -> Array:
        """The dual domain holds the arrays whose cumulative sums are bounded by the weights and end at zero."""
        centered = y - y.mean(axis=self.axis, keepdims=True)
        edge_values = -np.delete(centered.cumsum(axis=self.axis), -1, self.axis)
        return self._apply_difference_adjoint(arrays.clip(edge_values, -self.weights, self.weights))


class TruncatedGradient(Operator):
    """The differences of CVXPY's ``tv``, which omit the last row and column of a (channels, rows, columns) image.

    The output has a horizontal and a vertical difference per channel, and the pixels in column-major order.
    """

    image_shape: tuple[int, int, int]

    def __init__(self, image_shape: tuple[int, int, int], dims: tuple[int, ...]) -> None:
        channel_count, _, row_length = image_shape
        indices = np.arange(np.prod(image_shape)).reshape(image_shape)[:, :-1, :-1].mT.reshape(channel_count, 1, -1, 1)
        columns = (indices + np.array([[[0, 1]], [[0, row_length]]])).ravel()
        entries = np.tile([-1.0, 1.0], len(columns) // 2), columns, np.arange(0, len(columns) + 1, 2)
        matrix = sp.csr_array(entries, (len(columns) // 2, np.prod(image_shape)))
        dimsd = 2 * channel_count, indices.shape[2]
        super().__init__(matrix.dot, matrix.T.dot, dims, dimsd, matrix=matrix, norm_bound=8**0.5, is_sparse=True)
        vars(self).update(image_shape=image_shape)


def match_truncated_variation(terms: Sequence[Function], x: Array) -> tuple[float, tuple[int, int, int]] | None:
    """Return ``(weight, image_shape)`` if ``terms`` sum to the weighted pixel norms of a `TruncatedGradient`."""
    if len(terms) != 1:
        return None
    outer, A, b = terms[0].convert_to_composition(x)
    factor, norm = split_scale_factor(outer)
    if not (isinstance(A, TruncatedGradient) and isinstance(norm, L21) and norm.axis == 0) or np.any(b):
        return None
    return (factor * norm.weight, A.image_shape) if factor * norm.weight > 0 else None


def match_total_variation(terms: Sequence[Function], x: Array) -> tuple[float, bool] | None:
    """Return ``(weight, isotropic)`` if ``terms`` sum to the total variation along all axes of a real ``x``."""
    if not (1 <= x.ndim <= 3 and min(x.shape) > 1) or arrays.is_complex(x):
        return None
    compositions = [term.convert_to_composition(x) for term in terms]
    scaled = [split_scale_factor(term) for outer, _, _ in compositions for term in outer.terms]
    if not scaled or any(arrays.get_namespace(b).any(b != 0) for _, _, b in compositions):
        return None
    # Either one norm of the gradient,
    (factor, first), A = scaled[0], compositions[0][1]
    is_norm = first.axis == 0 if isinstance(first, L21) else isinstance(first, L1) and not get_backend(x).is_host
    if len(scaled) == 1 and is_norm and isinstance(A, Gradient) and isinstance(weight := vars(first)["weight"], float):
        is_match = A.dimsd == (x.ndim, *x.shape) and factor * weight > 0
        return (factor * weight, isinstance(first, L21)) if is_match else None
    # or one 1-D term per axis, all with the same weight.
    pairs = [(f.axis, c * f.weights) for c, f in scaled if isinstance(f, TotalVariation1D) and not np.ndim(f.weights)]
    if len(pairs) < len(scaled) or any(A is not None for _, A, _ in compositions) or not (weight := pairs[0][1]):
        return None
    return (weight, False) if sorted(pairs) == [(axis, weight) for axis in range(x.ndim)] else None
