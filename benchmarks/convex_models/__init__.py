"""Standard convex models, each written for proxkit and for CVXPY.

>>> model = build_model("portfolio", seed=0, size=0.1)
>>> result = pk.minimize(model.build_objective(), model.x0, tol=model.tol)
>>> value, violation = model.build_formulation().evaluate_solution(result.x)
"""

import numpy as np

from benchmarks.convex_models import design, estimation, finance, imaging, learning, matrices, networks
from benchmarks.convex_models.model import Model

_MODULES = (finance, design, estimation, learning, matrices, networks, imaging)
BUILDERS = {builder.__name__.removeprefix("build_"): builder for module in _MODULES for builder in module.BUILDERS}


def build_model(name, seed=0, size=1.0) -> Model:
    """Draw the data of a model. ``size`` multiplies the number of entries in the data."""
    if name not in BUILDERS:
        raise ValueError(f"name must be one of {', '.join(BUILDERS)}; got {name!r}")
    return BUILDERS[name](np.random.default_rng(seed), size)
