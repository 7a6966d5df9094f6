"""Recognition of the penalties that the clustered engine solves."""

from collections.abc import Sequence

import numpy as np

from proxkit.catalog.maxima import LinfNorm, SortedL1
from proxkit.catalog.total_variation import TotalVariation1D
from proxkit.core.types import Floats
from proxkit.engines.clustered.fused import FusedNorm
from proxkit.engines.clustered.problem import ClusterPenalty
from proxkit.engines.clustered.sorted_l1 import SortedNorm
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import merge_terms
from proxkit.functions.elastic_net import ElasticNetFunction

_MAX_NULL_SPACE_DIMENSION = 100  # Each dimension stores a vector of predictions.


def is_clustering_term(term: Function) -> bool:
    return isinstance(split_scale_factor(term)[1], SortedL1 | LinfNorm | TotalVariation1D)


def canonicalize_cluster_penalty(terms: Sequence[Function], scales: Floats) -> ClusterPenalty | None:
    """Sorted norms or total variations of the vector ``scales * w``, plus scalar L1, ridge and nonnegativity terms."""
    separable, size = merge_terms([term for term in terms if not is_clustering_term(term)]), len(scales)
    if not isinstance(separable, ElasticNetFunction):
        return None
    parameters = np.array(separable.broadcast_parameters(np.zeros(size)))
    l1, ridge, lower, upper = parameters[:, 0].tolist()
    if np.count_nonzero(parameters != parameters[:, :1]) or lower not in (0, -np.inf) or upper < np.inf:
        return None
    weights, edge_weights, is_nonnegative = np.zeros(size), np.zeros(size - 1), lower == 0
    for factor, term in map(split_scale_factor, filter(is_clustering_term, terms)):
        if isinstance(term, TotalVariation1D):
            edge_weights += factor * term.weights
        elif isinstance(term, SortedL1):
            weights += factor * term.weights
        elif isinstance(term, LinfNorm):
            weights[0] += factor * term.weight
    is_sorted, is_fused = np.count_nonzero(weights) > 0, np.count_nonzero(edge_weights) > 0
    if is_sorted == is_fused or (is_nonnegative and not scales.all()):
        return None
    if is_sorted:
        return ClusterPenalty(SortedNorm(weights + l1, is_nonnegative), ridge, scales)
    if not scales.all() or (not l1 and (is_nonnegative or (edge_weights == 0).sum() >= _MAX_NULL_SPACE_DIMENSION)):
        return None
    return ClusterPenalty(FusedNorm(edge_weights, l1, is_nonnegative), ridge, scales)
