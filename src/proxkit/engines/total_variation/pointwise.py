"""The per-entry formulas that the CPU and the GPU kernels share.

They contain no float literal where they run in float32, since it would promote the arithmetic to float64.
"""

import math

from proxkit.core.kernel import vector_kernel


@vector_kernel
def clip_value(value: float, lower: float, upper: float) -> float:
    value = lower if value < lower else value
    return upper if value > upper else value


@vector_kernel
def compute_projection_factor(squared_norm: float, radius: float) -> float:
    """Return the factor that projects a vector onto the ball of this ``radius``."""
    squared_radius = radius * radius
    return radius / math.sqrt(squared_norm if squared_norm > squared_radius else squared_radius)


@vector_kernel
def compute_primal_update(u: float, divergence: float, y: float, is_observed: bool, tau: float, one: float) -> float:
    """Return the prox of the data term at ``u + tau * divergence``, before clipping to the bounds."""
    v = u + tau * divergence
    observed_value = (v + tau * y) * (one / (one + tau))
    return observed_value if is_observed else v


@vector_kernel
def compute_data_term_and_gap(
    u: float, divergence: float, y: float, is_observed: bool, lower: float, upper: float
) -> tuple[float, float]:
    """Return the data term and its Fenchel-Young gap, from the point that attains its conjugate at ``divergence``."""
    weight, active_bound = 1.0 if is_observed else 0.0, upper if divergence > 0 else lower
    maximizer = clip_value(y + divergence if is_observed else active_bound, lower, upper)
    return weight * (u - y) * (u - y) / 2, (u - maximizer) * (weight * ((u + maximizer) / 2 - y) - divergence)
