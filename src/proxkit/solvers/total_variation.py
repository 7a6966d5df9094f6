"""Total-variation denoising, inpainting and deblurring, by the engine of `denoise_tv`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from proxkit.canonical.composite import CompositeProblem
from proxkit.canonical.total_variation import canonicalize_restoration
from proxkit.core.arrays import get_namespace, make_contiguous
from proxkit.core.result import State
from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.engines.total_variation.engine import MAX_BATCHES
from proxkit.solvers.base import Solver


@dataclass(frozen=True)
class Variation(Solver):
    """The engine of `denoise_tv`, `inpaint` and `deblur`, for ``|A x - b|^2 / 2 + weight * TV(x)`` within bounds.

    ``A`` is the identity, a `Mask` or a `Convolution`. The engine selects its own initial point, and one iteration is
    a batch of its steps.

    Examples
    --------
    >>> from proxkit import SquaredL2, TotalVariation, Variation, minimize
    >>> objective = SquaredL2(0.5).shift([1.0, 1.0, 4.0, 4.0]) + TotalVariation()
    >>> minimize(objective, method=Variation()).x.round(2)
    array([1.5, 1.5, 3.5, 3.5])
    """

    name: ClassVar[str] = "variation"
    rate: ClassVar[str] = "exact for a 1-D signal, and O(1/k^2) for image denoising"
    max_iter: ClassVar[int] = MAX_BATCHES
    provides_gap: ClassVar[bool] = True

    def get_unsupported_reason(self, problem: CompositeProblem) -> str | None:
        if canonicalize_restoration(problem) is None:
            return "it needs TotalVariation over all axes and one least-squares term of x, a Mask or a Convolution"
        return None

    def generate_iterates(self, problem: CompositeProblem) -> Iterator[State]:
        form, fun = canonicalize_restoration(problem), problem.objective.compute_value(problem.x0)
        assert form is not None
        restoration, scale, constant = form
        yield State(problem.x0, fun, gap=fun - constant)
        for state in restoration.generate_iterates(problem.tol, problem.max_iter or self.max_iter):
            if state.gap is not None and state.gap < math.inf:
                image, fun = make_contiguous(state.x()), scale * state.fun + constant
                x = get_namespace(image).reshape(image, problem.x0.shape)
                rounding_error = scale * state.rounding_error + ROUNDING_RTOL * abs(constant)
                yield State(x, fun, gap=scale * state.gap, rounding_error=rounding_error, status=state.status)
