"""The partial likelihood and the concordance index by their definitions, in quadratic time."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy.special import logsumexp


class Sample(NamedTuple):
    X: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    event: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    strata: np.ndarray

    @property
    def y(self):
        return np.c_[self.start, self.stop, self.event]

    @property
    def fit_params(self):
        return {"sample_weight": self.weights, "offset": self.offset, "strata": self.strata}

    def take(self, rows):
        return Sample(*(values[rows] for values in self))


def draw_sample(seed, row_count=30, column_count=4):
    """The bits of ``seed`` select ties, start times, strata, and weights with an offset."""
    rng, (has_ties, has_start, has_strata, has_weights) = np.random.default_rng(seed), seed >> np.arange(4) & 1
    X = rng.standard_normal((row_count, column_count))
    stop = rng.exponential(np.exp(-X[:, 0])) + 0.01
    stop = np.ceil(4 * stop) if has_ties else stop
    start = stop * rng.random(row_count) ** 2 * has_start
    weights = rng.choice([0.0, 0.3, 1.0, 2.5], row_count) if has_weights else np.ones(row_count)
    offset, strata = rng.standard_normal(row_count) / 2 * has_weights, rng.integers(3, size=row_count) * has_strata
    return Sample(
        X, np.floor(start) if has_ties else start, stop, rng.random(row_count) < 0.75, weights, offset, strata
    )


def list_terms(sample, ties):
    """For each logarithm of the partial likelihood: its weight, its rows, and the log of their multipliers."""
    is_event, terms = sample.event & (sample.weights > 0), []
    for stratum, time in sorted(set(zip(sample.strata[is_event], sample.stop[is_event], strict=True))):
        is_member = (sample.strata == stratum) & (sample.weights > 0)
        rows = np.flatnonzero(is_member & (sample.start < time) & (time <= sample.stop))
        is_tied = is_event[rows] & (sample.stop[rows] == time)
        for index in range(is_tied.sum()):
            multipliers = sample.weights[rows] * (1 - is_tied * index / is_tied.sum() * (ties == "efron"))
            terms.append((sample.weights[rows][is_tied].mean(), rows, np.log(multipliers)))
    return terms


def compute_loss(sample, ties, predictions):
    """The negative log partial likelihood of an array or of a CVXPY expression."""
    log_sum_exp = logsumexp if isinstance(predictions, np.ndarray) else cp.log_sum_exp
    total = sum(weight * log_sum_exp(predictions[rows] + shifts) for weight, rows, shifts in list_terms(sample, ties))
    return total - (sample.weights * sample.event) @ predictions


def compute_gradient(sample, ties, predictions):
    gradient = -sample.weights * sample.event
    for weight, rows, shifts in list_terms(sample, ties):
        gradient[rows] += weight * np.exp(predictions[rows] + shifts - logsumexp(predictions[rows] + shifts))
    return gradient


def compute_concordance(sample, risks):
    start, stop, event, strata = sample.start, sample.stop, sample.event, sample.strata
    survives = (stop > stop[:, None]) | ((stop == stop[:, None]) & ~event)
    is_comparable = event[:, None] & (strata == strata[:, None]) & (start < stop[:, None]) & survives
    pair_weights = np.outer(sample.weights, sample.weights) * is_comparable
    return np.average((1 + np.sign(risks[:, None] - risks)) / 2, weights=pair_weights)
