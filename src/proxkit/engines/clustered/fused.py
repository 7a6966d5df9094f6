"""The fused lasso penalty for the active-set method. A cluster is a run of equal, consecutive coefficients.

References
----------
Tibshirani, Saunders, Rosset, Zhu and Knight (2005), "Sparsity and smoothness via the fused lasso".
Friedman, Hastie, Höfling and Tibshirani (2007), "Pathwise coordinate optimization", for the prox.
"""

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.clustered.active_set import Blocks, ClusterNorm, Pattern
from proxkit.engines.clustered.factor import ClusterFactor, compute_newton_direction, merge_factor_rows
from proxkit.engines.total_variation.tv_1d import denoise_tv_1d

_MIN_SPARE_BLOCKS = 100
_SCREENING_RATIO = 0.9  # A jump is a candidate if it would appear at this fraction of alpha.


class FusedNorm(ClusterNorm):
    """``edge_weights @ |diff(u)| + l1 * sum(|u|)``. ``is_nonnegative`` requires ``l1 > 0``."""

    def __init__(self, edge_weights: Floats, l1: float, is_nonnegative: bool) -> None:
        self.edge_weights, self.l1, self.is_nonnegative = edge_weights, l1, is_nonnegative
        self._padded_weights = np.concatenate(
            [[0.0], edge_weights, [0.0]]
        )  # Entry j is that of the edge before coefficient j.

    def compute_value(self, u: Floats) -> float:
        return float(self.edge_weights @ np.abs(np.diff(u)) + self.l1 * np.abs(u).sum())

    def compute_prox(self, v: Floats, step: float) -> Floats:
        fused = denoise_tv_1d(v, step * self.edge_weights, 0)
        return fused - np.clip(fused, -np.inf if self.is_nonnegative else -step * self.l1, step * self.l1)

    def compute_dual_norm(self, correlation: Floats, errors: Floats) -> float:
        """The largest ratio of a range's correlation to the norm of its indicator, by Dinkelbach's method."""
        ratio, weights = 0.0, self._padded_weights
        for sign in (1.0,) if self.is_nonnegative else (1.0, -1.0):
            gains = sign * correlation - errors
            while True:
                excess, start, stop = _find_best_range(gains - ratio * self.l1, ratio * weights)
                cost = self.l1 * (stop - start) + weights[start] + weights[stop]
                if not (excess > 0 and (gain := gains[start:stop].sum()) > ratio * cost * (1 + 1e-15)):
                    break
                if not cost:
                    return np.inf
                ratio = float(gain / cost)
        return ratio

    def get_null_space(self) -> Indices:
        return super().get_null_space() if self.l1 else np.flatnonzero(self._padded_weights == 0)

    def select_blocks(self, u: Floats, correlation: Floats, alpha: float) -> Blocks:
        """Cut at the jumps of ``u``, beside them, and at the largest jumps of the steepest descent direction."""
        size, jumps = len(u), 1 + np.flatnonzero(u[1:] != u[:-1])
        spare_count = max(_MIN_SPARE_BLOCKS, len(jumps))
        if size <= len(jumps) + 2 * spare_count:
            return Blocks(np.arange(size), np.ones(size), np.arange(size + 1))
        # Ranks have the same subdifferential as u, and no differences that a short step would close.
        levels = np.append(u[0], u[jumps])
        ranks = np.sign(levels) * (1 + np.searchsorted(np.sort(np.abs(levels)), np.abs(levels)))
        ranks = np.repeat(ranks, np.diff(jumps, prepend=0, append=size))
        step = 0.2 / (np.abs(correlation).max() + alpha * (self.l1 + 2 * self.edge_weights.max()))
        cuts = [self.get_null_space(), np.array([0, size]), jumps]
        for ratio in (1.0, _SCREENING_RATIO):
            changes = np.abs(np.diff(self.compute_prox(ranks + step * correlation, step * alpha * ratio)))
            changes[jumps - 1] = 0.0
            edges = np.flatnonzero(changes > 0)
            cuts.append(1 + edges[np.argsort(-changes[edges], kind="stable")[: spare_count // 2]])
        centers = np.append(jumps, cuts[-2])
        radius = spare_count // (2 * len(centers) + 1)
        cuts.append((centers[:, None] + np.arange(-radius, radius + 1)).ravel().clip(0, size))
        return Blocks(np.arange(size), np.ones(size), np.unique(np.concatenate(cuts)))

    def create_pattern(self, x: Floats, blocks: Blocks, alpha: float) -> Pattern:
        weights = alpha * self._padded_weights[blocks.indptr], alpha * self.l1 * np.diff(blocks.indptr)
        return _FusedPattern(x, weights, self.is_nonnegative)


class _FusedPattern(Pattern):
    """``weights`` are those of the edges, padded with zeros, and the L1 weights. A label is a cluster's first block."""

    def __init__(self, x: Floats, weights: tuple[Floats, Floats], is_nonnegative: bool) -> None:
        self.x, self.signs, self.labels = x, np.ones(len(x)), np.empty(len(x), np.intp)
        self._weights, self._sign_count, self._residual = weights, 2 - is_nonnegative, np.empty(len(x) + 1)
        # The signs of the jump before each block and of its value. Without L1, zero is no breakpoint.
        jump_signs = np.sign(np.diff(x, prepend=x[0], append=x[-1]))
        self._face = jump_signs, np.sign(x) if weights[1][0] else np.ones(len(x))

    def minimize_on_face(self, factor: ClusterFactor, correlation: Floats, direction: Floats, max_steps: int) -> float:
        clusters = self.x, self.labels, self.signs, self._residual
        return _minimize_on_face(clusters, self._face, self._weights, factor, correlation, direction, max_steps)

    def split_clusters(self, correlation: Floats, min_violation: float, fraction: float) -> bool:
        arguments = self._face, self._weights, correlation, self._sign_count, np.empty((2, len(self.x) + 1))
        violation = _split_clusters(*arguments, np.inf)
        if violation > min_violation:
            _split_clusters(*arguments, max(min_violation, fraction * violation))
        return violation > min_violation


@kernel
def _minimize_on_face(
    clusters: tuple[Floats, Indices, Floats, Floats], face: tuple[Floats, Floats], weights: tuple[Floats, Floats],
    factor: ClusterFactor, correlation: Floats, direction: Floats, max_steps: int,
) -> float:  # fmt: skip
    """Each step ends at the first breakpoint. Only the sums of ``correlation`` over the clusters stay current."""
    (x, labels, ones, residual), (jump_signs, signs), (edge_weights, l1), decrease = clusters, face, weights, 0.0
    for step_index in range(max_steps + 1):
        first = 0
        for b in range(len(x)):
            first = b if jump_signs[b] else first
            x[b], labels[b], residual[b] = x[first] if signs[b] else 0.0, first if signs[b] else -1, 0.0
            edge_slope = jump_signs[b] * edge_weights[b] - jump_signs[b + 1] * edge_weights[b + 1]
            residual[first] += correlation[b] - l1[b] * signs[b] - edge_slope
        curvature = compute_newton_direction(factor, labels, ones, residual, direction)
        if step_index == max_steps or not curvature > 0:
            break
        step, index, is_merge = 1.0, -1, False
        for b in range(len(x)):
            if labels[b] != b:
                continue
            if l1[b] and signs[b] * direction[b] < 0 and -x[b] / direction[b] < step:
                step, index, is_merge = max(-x[b] / direction[b], 0.0), b, False
            if b and signs[b - 1] == signs[b]:
                speed = jump_signs[b] * (direction[labels[b - 1]] - direction[b])
                if speed > 0 and jump_signs[b] * (x[b] - x[b - 1]) < step * speed:
                    step, index, is_merge = max(jump_signs[b] * (x[b] - x[b - 1]) / speed, 0.0), b, True
        decrease += step * step * curvature / 2
        for b in range(len(x)):
            if labels[b] >= 0:
                x[b] += step * direction[labels[b]]
                x[b] = 0.0 if l1[b] and signs[b] * x[b] < 0 else x[b]
                correlation[b] -= step * residual[b]
        if index < 0:
            break
        if is_merge:
            jump_signs[index] = 0.0
            merge_factor_rows(factor, index, labels[index - 1])
            continue
        for b in range(index, len(x)):
            signs[b] = 0.0 if labels[b] == index else signs[b]
        for b in range(1, len(x)):
            jump_signs[b] = jump_signs[b] if signs[b] * signs[b - 1] else signs[b] - signs[b - 1]
    return decrease


@kernel
def _split_clusters(
    face: tuple[Floats, Floats], weights: tuple[Floats, Floats], correlation: Floats, sign_count: int, scratch: Floats,
    threshold: float,
) -> float:  # fmt: skip
    """Move the range of each cluster whose correlation most exceeds its cost; return the largest violation."""
    (jump_signs, signs), (edge_weights, l1), gains, costs = face, weights, scratch[0], scratch[1]
    start, max_violation = 0, 0.0
    while start < len(signs):
        stop, value_sign = start + 1, signs[start]
        while stop < len(signs) and not jump_signs[stop]:
            stop += 1
        best, best_sign, first, last = 0.0, 0.0, start, stop
        for sign_index in range(2 if value_sign else sign_count):
            sign = 1.0 - 2 * sign_index
            for b in range(start, stop):
                gains[b], costs[b] = sign * correlation[b] - l1[b] * (sign * value_sign or 1.0), edge_weights[b]
            costs[start] *= sign * jump_signs[start]
            costs[stop] = -sign * jump_signs[stop] * edge_weights[stop]
            excess, left, right = _find_best_range(gains[start:stop], costs[start : stop + 1])
            if excess > best and (right - left < stop - start or not value_sign):
                best, best_sign, first, last = excess, sign, start + left, start + right
        cost = edge_weights[first] + edge_weights[last] + l1[first] + l1[last - 1]
        violation = best / (cost + 1e-3 * best) if best > 0 else 0.0
        max_violation = max(max_violation, violation)
        if violation >= threshold:
            jump_signs[first] = best_sign if first > start else jump_signs[first]
            jump_signs[last] = -best_sign if last < stop else jump_signs[last]
            for b in range(first, last):
                signs[b] = value_sign or best_sign
        start = stop
    return max_violation


@kernel
def _find_best_range(gains: Floats, costs: Floats) -> tuple[float, int, int]:
    """Maximize ``sum(gains[start:stop]) - costs[start] - costs[stop]`` by Kadane's algorithm."""
    best, best_start, best_stop, total, start = -np.inf, 0, 0, -np.inf, 0
    for j in range(len(gains)):
        if -costs[j] > total:
            total, start = -costs[j], j
        total += gains[j]
        if total - costs[j + 1] > best:
            best, best_start, best_stop = total - costs[j + 1], start, j + 1
    return best, best_start, best_stop
