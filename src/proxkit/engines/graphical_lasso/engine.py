"""The iterates of the graphical lasso on standardized variables, and its split into independent blocks.

The primal objective is ``<R, P> - log det P + sum(penalties * abs(P))``, without a penalty on the diagonal. Every
positive definite ``W`` with ``diag(W) = 1`` and ``|W - R| <= penalties`` gives the lower bound ``size + log det W``.

Mazumder and Hastie (2012), "Exact covariance thresholding into connected components for large-scale graphical lasso".
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components

from proxkit.core.threads import raise_if_canceled
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats, Indices
from proxkit.engines.graphical_lasso.kernels import DualState, Lasso, Workspace, build_primal_dual_pair, sweep_columns

_MIN_BLOCK_SIZE = 32  # Smaller components are solved together, since each block has a fixed overhead.
_MAX_SPLIT_FRACTION = 0.93  # Splitting off fewer variables saves less than the copies cost.
_INITIAL_TOLERANCE = 0.03
_TOLERANCE_FRACTION = 0.05  # Of the root mean square change per nonzero coefficient in the previous sweep.
_MAX_RELAXATION = 0.5
_RELAXATION_STEP = 0.2
_MAX_CONTINUATION_STEPS = 20
_MAX_CENTERING_SWEEPS = 20


class NoSolutionError(ValueError):
    """No numerically positive definite matrix satisfies the dual constraints."""


class WarmStart(NamedTuple):
    """A positive definite ``W`` that is dual feasible for ``alpha``, and the regression of each variable in a row."""

    alpha: float
    W: Floats
    coefs: Floats


def find_blocks(covariance: Floats, alpha: float) -> list[Indices]:
    """Unions of the components of ``abs(covariance) > alpha``, largest first. Isolated variables may be omitted."""
    size = len(covariance)
    rows, columns = np.divmod(np.flatnonzero((covariance > alpha) | (covariance < -alpha)), size)
    graph = sp.csr_array((np.ones(len(rows)), columns, np.searchsorted(rows, np.arange(size + 1))), (size, size))
    labels = connected_components(graph, connection="strong")[1]  # The graph is symmetric, so this saves a transpose.
    sizes = np.bincount(labels)[labels]
    if sizes.max() > max(_MAX_SPLIT_FRACTION * size, 1):
        return [np.arange(size)]
    order = np.lexsort((labels, sizes))[np.count_nonzero(sizes == 1) :]
    blocks, start = [], 0
    for stop in (np.flatnonzero(np.diff(labels[order], append=-1)) + 1).tolist():
        if stop == len(order) or stop - start + sizes[order[stop]] > _MIN_BLOCK_SIZE:
            blocks.append(np.sort(order[start:stop]))
            start = stop
    return blocks[::-1]


def factorize_symmetric(matrix: Floats, overwrite: bool = False) -> Floats | None:
    """The upper Cholesky factor from the lower triangle of ``matrix``, or None if it is not positive definite."""
    factor, info = lapack.dpotrf(matrix.T, overwrite_a=overwrite)
    return factor if info == 0 and np.isfinite(factor.diagonal()).all() else None


def invert_factor(factor: Floats) -> Floats:
    """The inverse of ``factor.T @ factor``, exactly symmetric. ``factor`` is overwritten."""
    upper = lapack.dpotri(factor, overwrite_c=True)[0]
    inverse = upper.T + upper
    np.fill_diagonal(inverse, upper.diagonal())
    return inverse


class BlockSolver:
    """Over-relaxed block coordinate ascent for a ``covariance`` with a positive diagonal."""

    def __init__(self, covariance: Floats, alpha: float, start: WarmStart | None) -> None:
        size, self._inverse_scales = len(covariance), covariance.diagonal() ** -0.5
        R, W, coefs, gram, factor = np.empty((5, size, size))
        self.state = DualState(R, math.sqrt(alpha) * self._inverse_scales, W, coefs, np.empty(size))
        _scale_to_unit_diagonal(covariance, self._inverse_scales, R)
        np.fill_diagonal(np.abs(covariance, out=W), 0.0)
        self._shrinkage = alpha / np.maximum(W.max(axis=1), alpha) if alpha else np.zeros(size)
        self._reset_state()
        if start is not None:
            W[:], coefs[:] = R + min(alpha / start.alpha, 1.0) * (start.W - R), start.coefs
        indices = np.empty(size + 1, np.uintp), np.empty(size + 1, np.intp)
        subproblem, words = Lasso(gram, *np.empty((4, size))), np.zeros(-(-size // 8), np.uint64)
        self._workspace = Workspace(subproblem, *indices, words.view(np.uint8), words, factor, np.empty((6, size)))
        self._max_relaxation = _MAX_RELAXATION

    def _reset_state(self) -> None:
        """Shrink each variable's correlations as far as the bounds allow, which makes ``R`` positive definite."""
        R, _, W, coefs, deviations = self.state
        _scale_to_unit_diagonal(R, np.sqrt(1 - self._shrinkage), W)
        coefs[:], deviations[:] = 0.0, np.sqrt(self._shrinkage + EPS)
        self._tolerance, self._relaxation, self.change = _INITIAL_TOLERANCE, 0.0, math.inf

    def sweep_columns(self) -> None:
        """Afterwards ``change`` is roughly proportional to the duality gap."""
        raise_if_canceled()
        previous_change, size = self.change, len(self.state.R)
        self.change = sweep_columns(self.state, self._tolerance, self._relaxation, self._workspace)
        if self._relaxation and not self.change < 4 * previous_change:  # Over-relaxation is not provably an ascent.
            self._relaxation = self._max_relaxation = 0.0
            if factorize_symmetric(self.state.W) is None:
                self._reset_state()
        if self.change < size / 2:
            self._relaxation = min(self._relaxation + _RELAXATION_STEP, self._max_relaxation)
        entry_count = 8 * np.count_nonzero(self.state.coefs[::8] != 0) + size
        tolerance = _TOLERANCE_FRACTION * math.sqrt(self.change / entry_count)
        self._tolerance = min(self._tolerance / 1.3, max(self._tolerance / 100, tolerance))

    def build_proposal(self) -> tuple[Floats, float]:
        """A sparse precision matrix in the original units, and a lower bound on the standardized objective."""
        precision, dual = np.zeros(self.state.R.shape), self._workspace.factor
        build_primal_dual_pair(self.state, self._inverse_scales, precision, dual)
        return precision, _compute_lower_bound(factorize_symmetric(dual, overwrite=True))

    def build_dense_proposal(self) -> tuple[Floats, float]:
        """The same from the inverse of ``W``, which is exact at ``alpha=0`` and otherwise has no zeros."""
        R, penalty_factors, W, _, _ = self.state
        penalties = np.outer(penalty_factors, penalty_factors)
        if (factor := factorize_symmetric(W)) is None:
            raise NoSolutionError
        lower_bound = _compute_lower_bound(factorize_symmetric(R + (W - R).clip(-penalties, penalties)))
        return invert_factor(factor) * np.outer(self._inverse_scales, self._inverse_scales), lower_bound

    def ensure_positive_definite_start(self) -> None:
        """For an indefinite ``R``, continue from ``(1 - shift) * R + shift * I`` with a decreasing ``shift``."""
        R, penalty_factors, W, coefs, deviations = self.state
        if factorize_symmetric(W) is not None:
            return
        identity, shift = np.eye(len(R)), 1.0
        for _ in range(_MAX_CONTINUATION_STEPS):
            if (min_eigenvalue := np.linalg.eigvalsh(W)[0]) > len(R) * EPS:
                self._max_relaxation = 0.0  # `_reset_state` would discard this start.
                return
            shift = (shift + min_eigenvalue / (min_eigenvalue - 1)) / 2  # Halfway to where W is singular.
            shifted_R, shifted_W = ((1 - shift) * matrix + shift * identity for matrix in (R, W))
            shifted = DualState(shifted_R, math.sqrt(1 - shift) * penalty_factors, shifted_W, coefs, deviations)
            for _ in range(_MAX_CENTERING_SWEEPS):  # Far from the optimum, the next step would end on the boundary.
                if sweep_columns(shifted, 1e-4, 0.0, self._workspace) < 1e-2:
                    break
            W[:] = (shifted_W - shift * identity) / (1 - shift)
        raise NoSolutionError


def _scale_to_unit_diagonal(matrix: Floats, factors: Floats, out: Floats) -> None:
    """Scale the rows and the columns by ``factors``, and set the diagonal to one."""
    np.multiply(matrix, factors, out=out)
    out *= factors[:, None]
    np.fill_diagonal(out, 1.0)


def _compute_lower_bound(dual_factor: Floats | None) -> float:
    return -math.inf if dual_factor is None else len(dual_factor) + 2 * float(np.log(dual_factor.diagonal()).sum())
