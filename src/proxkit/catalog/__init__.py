"""The named functions. Each docstring gives the formula and the cost of the prox."""

import functools

from proxkit.functions.registry import ProxAlgorithms, register_prox_algorithms


@functools.cache
def _import_prox_algorithms() -> ProxAlgorithms:
    from proxkit.catalog.iterative_prox import compute_iterative_prox, compute_smooth_prox
    from proxkit.catalog.sublevel import Sublevel
    from proxkit.catalog.sum_rules import apply_sum_rule

    return ProxAlgorithms(apply_sum_rule, compute_iterative_prox, compute_smooth_prox, Sublevel)


register_prox_algorithms(_import_prox_algorithms)
