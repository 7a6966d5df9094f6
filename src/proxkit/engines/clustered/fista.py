"""FISTA with backtracking and restarts on a quadratic model, for patterns with too many clusters to factorize cheaply.

Beck and Teboulle (2009), "A fast iterative shrinkage-thresholding algorithm for linear inverse problems".
O'Donoghue and Candès (2015), "Adaptive restart for accelerated gradient schemes".
"""

from collections.abc import Callable, Iterator

import numpy as np

from proxkit.core.types import Floats


def generate_fista_iterates(
    multiply: Callable[[Floats], Floats], prox: Callable[[Floats, float], Floats], alpha: float, start: Floats,
    correlation: Floats,
) -> Iterator[tuple[Floats, Floats]]:  # fmt: skip
    """Yield each iterate with its negative gradient, which is ``correlation - multiply(x - start)``.

    ``alpha`` multiplies the penalty.
    """
    direction = correlation / (np.abs(correlation).max() or 1.0) + 1e-3
    curvature = float(direction @ multiply(direction) / (direction @ direction)) or 1.0
    x, x_correlation, y, y_correlation, momentum_count = start, correlation, start, correlation, 0
    while np.isfinite(curvature):
        z = prox(y + y_correlation / curvature, alpha / curvature)
        change = z - y
        product = multiply(change)
        if not change @ product <= curvature * (change @ change):
            curvature *= 1.6
            continue
        z_correlation = y_correlation - product
        momentum_count = momentum_count + 1 if change @ (z - x) >= 0 else 0
        momentum = momentum_count / (momentum_count + 3)
        y, y_correlation = z + momentum * (z - x), z_correlation + momentum * (z_correlation - x_correlation)
        x, x_correlation, curvature = z, z_correlation, curvature * (0.97 if change.any() else 1.0)
        yield x, x_correlation
