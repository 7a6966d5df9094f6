"""Prox algorithms that the catalog registers, so that this layer need not import the catalog."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ProxAlgorithms(NamedTuple):
    apply_sum_rule: Callable[..., Any]  # (terms) -> equivalent terms with one pair merged, or None
    compute_iterative_prox: Callable[..., Any]  # (f, v, step, tol, warm_start) -> prox
    compute_smooth_prox: Callable[..., Any]  # (f, v, step) -> prox
    make_sublevel: Callable[..., Any]  # (f, level) -> the indicator of f <= level


_loader: Callable[[], ProxAlgorithms]


def register_prox_algorithms(loader: Callable[[], ProxAlgorithms]) -> None:
    """Register a ``loader``, which runs only when an algorithm is needed, so that imports stay lazy."""
    global _loader
    _loader = loader


def load_prox_algorithms() -> ProxAlgorithms:
    return _loader()
