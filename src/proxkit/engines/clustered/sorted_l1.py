"""The sorted L1 norm for the active-set method. A cluster is a set of coefficients of equal magnitude.

The line search passes through changes in the order of the clusters, which leave the factorization valid.

References
----------
Bogdan, van den Berg, Sabatti, Su and Candès (2015), "SLOPE: adaptive variable selection via convex optimization".
"""

import numpy as np

from proxkit.backends import get_backend
from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.clustered.active_set import Blocks, ClusterNorm, Pattern
from proxkit.engines.clustered.factor import ClusterFactor, compute_newton_direction, merge_factor_rows
from proxkit.engines.clustered.sorted_warm_start import approximate_minimizer

_SPARE_CANDIDATE_COUNT = 10  # Beyond the zero coefficients that violate the optimality conditions.
_MIN_SPARE_BLOCKS = 100  # Coefficients beyond this many, or beyond one per cluster, share blocks.
_MIN_WARM_START_CLUSTERS = 40  # With fewer, a warm start saves too little.
_WARM_START_ITERATIONS = 0.6  # Per cluster, which costs about a quarter of a solve without it.
_MAX_CURVATURE_RATIO = 10  # Of the largest diagonal entry of the Hessian to the median; beyond it FISTA is too slow.


class SortedNorm(ClusterNorm):
    """``weights @ sorted(|u|)``, both in decreasing order, with ``weights[0] > 0``."""

    def __init__(self, weights: Floats, is_nonnegative: bool) -> None:
        self.weights, self.is_nonnegative = weights, is_nonnegative
        self.cumulative_weights = np.concatenate(((0.0,), np.add.accumulate(weights)))

    def _compute_magnitudes(self, v: Floats) -> Floats:
        return np.maximum(v, 0.0) if self.is_nonnegative else np.abs(v)

    def compute_value(self, u: Floats) -> float:
        magnitudes = np.sort(np.abs(u[u != 0]))
        return float(magnitudes[::-1] @ self.weights[: len(magnitudes)])

    def compute_prox(self, v: Floats, step: float) -> Floats:
        magnitudes = self._compute_magnitudes(v)
        order = np.argsort(-magnitudes)
        shrunk = get_backend(v).project_isotonic(magnitudes[order] - step * self.weights[: len(v)], increasing=False)
        magnitudes[order] = np.maximum(shrunk, 0.0)
        return magnitudes * np.sign(v)

    def compute_dual_norm(self, correlation: Floats, errors: Floats) -> float:
        sums = np.sort(self._compute_magnitudes(correlation) - errors)[::-1].cumsum()
        return max(float((sums / self.cumulative_weights[1 : len(sums) + 1]).max()), 0.0)

    def select_blocks(self, u: Floats, correlation: Floats, alpha: float) -> Blocks:
        """Order the coefficients as they would be after a short gradient step, and cut that sequence."""
        support = np.flatnonzero(u != 0)
        keys, signs = -np.abs(u[support]), np.sign(u[support])
        order = np.lexsort((-signs * correlation[support], keys))
        support, keys, signs, count = support[order], keys[order], signs[order], len(support)
        candidates, entering_count = self._select_candidates(correlation, support, alpha)
        is_cut = np.ones(count + len(candidates) + 1, bool)
        is_cut[1:count] = keys[1:] != keys[:-1]
        starts = np.flatnonzero(is_cut[:count])
        spare_count = max(_MIN_SPARE_BLOCKS, len(starts) // 2)
        is_cut[: count : (stride := 1 + (count - len(starts)) // (3 * spare_count))] = True
        if stride > 1:  # Also cut each cluster at its largest violation.
            excess = np.cumsum(signs * correlation[support] - alpha * self.weights[:count])
            maxima = np.repeat(np.maximum.reduceat(excess, starts), np.diff(starts, append=count))
            is_cut[1 + np.flatnonzero(excess == maxima)[: 2 * len(starts)]] = True
        if len(candidates) > spare_count:  # The other candidates form blocks of growing size.
            is_cut[count + spare_count : -1] = False
            is_cut[count + np.geomspace(spare_count, len(candidates), 20).astype(np.intp)] = True
            is_cut[count + entering_count] = True
        signs = np.concatenate([signs, np.sign(correlation[candidates])])
        return Blocks(np.concatenate([support, candidates]), signs, np.flatnonzero(is_cut))

    def _select_candidates(self, correlation: Floats, support: Indices, alpha: float) -> tuple[Indices, int]:
        """The zero coefficients of largest correlation, in decreasing order; and how many of them would enter."""
        magnitudes, weights = self._compute_magnitudes(correlation), alpha * self.weights[len(support) :]
        magnitudes[support] = 0.0
        if len(magnitudes) <= _MIN_SPARE_BLOCKS:
            return np.flatnonzero(magnitudes > 0), 0
        descending = np.sort(magnitudes[magnitudes > 0.8 * alpha * self.weights[-1]])[::-1]
        if not len(descending):
            return support[:0], 0
        entering_count = 1 + int(np.cumsum(descending - weights[: len(descending)]).argmax())
        count = min(entering_count + _SPARE_CANDIDATE_COUNT, len(descending))
        candidates = np.flatnonzero(magnitudes >= descending[count - 1])
        return candidates[np.argsort(-magnitudes[candidates], kind="stable")[:count]], entering_count

    def select_start(
        self, x: Floats, guess: Floats, hessian: Floats, correlation: Floats, blocks: Blocks, alpha: float
    ) -> Floats:  # fmt: skip
        if len(x) < _MIN_WARM_START_CLUSTERS:
            return x
        count, sizes = int(np.count_nonzero(np.diff(np.sort(x)))), np.diff(blocks.indptr)
        curvatures, guess = np.sort(hessian.diagonal() / sizes), np.maximum(guess, 0.0) * (x > 0)
        is_well_scaled = curvatures[-1] < _MAX_CURVATURE_RATIO * curvatures[len(x) // 2]
        if count < _MIN_WARM_START_CLUSTERS or not (is_well_scaled and guess.any()):
            return x
        limits, max_iter = alpha * self.cumulative_weights, int(_WARM_START_ITERATIONS * count)
        correlation = correlation - hessian @ (guess - x)
        start = approximate_minimizer(hessian, correlation, guess, sizes, limits, self.is_nonnegative, max_iter)
        return start if np.isfinite(start).all() else x

    def create_pattern(self, x: Floats, blocks: Blocks, alpha: float) -> Pattern:
        limits = alpha * self.cumulative_weights[: len(blocks.members) + 1]
        return _SortedPattern(x, np.diff(blocks.indptr), limits, self.is_nonnegative)


class _SortedPattern(Pattern):
    """``limits[k]`` is the sum of the ``k`` largest weights."""

    def __init__(self, x: Floats, sizes: Indices, limits: Floats, is_nonnegative: bool) -> None:
        self.x, self._sizes, self._limits, self._is_nonnegative = x, sizes, limits, is_nonnegative
        self.signs, keys = np.where(x < 0, -1.0, 1.0), -np.abs(x)
        self._order = keys.argsort(kind="stable")  # The blocks by decreasing magnitude, with each cluster contiguous.
        self.labels = np.where(x != 0, self._order[keys[self._order].searchsorted(keys)], -1)
        self._ranks = np.arange(len(x) + 1)  # Of the clusters, by label. Index -1 stays the largest.
        self._scratch = np.empty((3, len(x) + 1)), np.empty((3, len(x) + 1), np.intp)

    def minimize_on_face(self, factor: ClusterFactor, correlation: Floats, direction: Floats, max_steps: int) -> float:
        clusters = self.x, self.labels, self.signs, self._sizes, self._order, self._ranks
        return _minimize_on_face(clusters, self._limits, factor, correlation, direction, max_steps, self._scratch)

    def split_clusters(self, correlation: Floats, min_violation: float, fraction: float) -> bool:
        if not self._is_nonnegative:
            np.copysign(1.0, correlation, out=self.signs, where=self.labels < 0)
        gains = self.signs * correlation
        _sort_blocks(self._order, self._ranks[self.labels], gains / self._sizes)
        arguments = self.labels, self._order, self._sizes, self._limits, gains
        violation = _split_clusters(*arguments, np.inf)
        if violation > min_violation:
            _split_clusters(*arguments, max(min_violation, fraction * violation))
        return violation > min_violation


@kernel
def _minimize_on_face(
    clusters: tuple[Floats, Indices, Floats, Indices, Indices, Indices], limits: Floats, factor: ClusterFactor,
    correlation: Floats, direction: Floats, max_steps: int, scratch: tuple[Floats, Indices],
) -> float:  # fmt: skip
    """``chain`` lists the labels by decreasing magnitude. The other arrays of clusters are indexed by label."""
    (x, labels, signs, block_sizes, order, ranks), (floats, integers) = clusters, scratch
    magnitudes, residual, times = floats[0], floats[1], floats[2]
    chain, offsets, sizes, count, decrease = integers[0], integers[1], integers[2], 0, 0.0
    for b in range(len(x)):
        magnitudes[b], correlation[b], sizes[b] = abs(x[b]), signs[b] * correlation[b], block_sizes[b]
    for b in order:
        if labels[b] == b:
            chain[count], count = b, count + 1
        elif labels[b] >= 0:
            correlation[labels[b]] += correlation[b]
            sizes[labels[b]] += sizes[b]
    for step_index in range(max_steps + 1):
        offset = 0
        for i in range(count):
            c = chain[i]
            offsets[i], residual[c] = offset, correlation[c] - (limits[offset + sizes[c]] - limits[offset])
            offset += sizes[c]
        curvature = compute_newton_direction(factor, labels, signs, residual, direction)
        if step_index == max_steps or not curvature > 0:
            break
        step, index = _search_line((chain, offsets, sizes), count, limits, magnitudes, direction, curvature, times)
        decrease += step * step * curvature / 2
        for c in chain[:count]:
            magnitudes[c] = max(magnitudes[c] + step * direction[c], 0.0)
            correlation[c] -= step * residual[c]
        if step == 1 and index < 0:
            break
        if index >= 0:
            source, target, count = chain[index], -1, count - 1
            if index < count:
                target = chain[index + 1]
                correlation[target] += correlation[source]
                sizes[target] += sizes[source]
                merge_factor_rows(factor, source, target)
            for i in range(index, count):
                chain[i] = chain[i + 1]
            for b in range(len(x)):
                labels[b] = target if labels[b] == source else labels[b]
    for i in range(count):
        ranks[chain[i]] = i
    for b in range(len(x)):
        x[b] = signs[b] * magnitudes[labels[b]] if labels[b] >= 0 else 0.0
    return decrease


@kernel
def _search_line(
    clusters: tuple[Indices, Indices, Indices], count: int, limits: Floats, magnitudes: Floats, direction: Floats,
    curvature: float, times: Floats,
) -> tuple[float, int]:  # fmt: skip
    """Minimize along the Newton ``direction``, reordering ``chain``, until a cluster reaches zero.

    Returns the step size, and the index in ``chain`` of a cluster that meets the next one or zero there, or else -1.
    """
    chain, offsets, sizes = clusters
    free_step, start, stop = 1.0, 0, count  # `free_step` is the minimizer if the order stays as it is.
    while True:
        for i in range(start, stop):
            distance, speed = magnitudes[chain[i]], -direction[chain[i]]
            if i + 1 < count:
                distance, speed = distance - magnitudes[chain[i + 1]], speed + direction[chain[i + 1]]
            times[i] = max(distance / speed, 0.0) if speed > 0 else np.inf
        step, index = free_step, -1
        for i in range(count):
            if times[i] < step:
                step, index = times[i], i
        if index < 0 or index == count - 1:
            return step, index
        a, b, offset = chain[index], chain[index + 1], offsets[index]
        upper_weight = limits[offset + sizes[b]] - limits[offset]
        lower_weight = limits[offset + sizes[a] + sizes[b]] - limits[offset + sizes[a]]
        free_step -= (direction[b] - direction[a]) * max(upper_weight - lower_weight, 0.0) / curvature
        if free_step <= step:
            return step, index
        chain[index], chain[index + 1], offsets[index + 1] = b, a, offset + sizes[b]
        start, stop = max(index - 1, 0), index + 2


@kernel
def _sort_blocks(order: Indices, ranks: Indices, scores: Floats) -> None:
    """Sort by increasing rank and then decreasing score. Insertion is fastest, since ``order`` is nearly sorted."""
    for i in range(1, len(order)):
        b, j = order[i], i
        while j and (
            ranks[order[j - 1]] > ranks[b] or (ranks[order[j - 1]] == ranks[b] and scores[order[j - 1]] < scores[b])
        ):
            order[j], j = order[j - 1], j - 1
        order[j] = b


@kernel
def _split_clusters(
    labels: Indices, order: Indices, sizes: Indices, limits: Floats, gains: Floats, threshold: float
) -> float:
    """Split off the prefix of each cluster whose ``gains`` most exceed its weights; return the largest violation.

    The zero cluster releases several clusters, as the prox would, in decreasing order of their mean excess.
    """
    start, offset, entry_count, max_violation = 0, 0, 0, 0.0
    while start < len(order):
        label, stop, size, gain = labels[order[start]], start, 0, 0.0
        best, best_stop, best_size = 0.0, start, 0
        while stop < len(order) and labels[order[stop]] == label:
            size, gain, stop = size + sizes[order[stop]], gain + gains[order[stop]], stop + 1
            excess = (gain - (limits[offset + size] - limits[offset])) / (size if label < 0 else 1)
            if excess > best and (label < 0 or (stop < len(order) and labels[order[stop]] == label)):
                best, best_stop, best_size = excess, stop, size
        violation = best * (offset + size) / limits[offset + size]  # Relative to the mean weight so far.
        max_violation = max(max_violation, violation)
        if violation >= threshold:
            if label < 0:
                stop, size, entry_count = best_stop, best_size, entry_count + 1
            for i in range(start, stop):
                labels[order[i]] = order[start if i < best_stop else best_stop]
        if label < 0 and entry_count > 4 + start // 16:
            break
        start, offset = stop, offset + size
    return max_violation
