"""The restarted iteration on the fixed-point operator ``T`` of a splitting method, with adaptive penalties.

A run moves through up to three schemes, and leaves each when it no longer suits the problem:

1. Anderson acceleration, if ``T`` is expensive, as with a spectral term. It ends when the residual stalls.
2. The over-relaxed iteration, which is the fastest on images and under strong convexity. It ends when the iterates
   circle around the solution, as on linear programs.
3. The reflected Halpern iteration, which averages such oscillations out. After ``j`` steps since the last restart, at
   the point ``anchor``, the next iterate is::

       w = (1 - 1 / (j + 1)) * (relaxation * T(w) + (1 - relaxation) * w) + anchor / (j + 1)

   Restarts make its rate linear on piecewise linear-quadratic problems. Lu and Yang analyze this scheme for PDHG, and
   Chen et al. for the ADMM update, both on linear programs only.

Each restart rebalances the penalty parameters ``rho``. The restart criteria follow those of PDLP.

References
----------
Halpern (1967), Fixed points of nonexpanding maps.
Lu and Yang (2024), Restarted Halpern PDHG for linear programming.
Chen, Sun, Yuan, Zhang and Zhao (2024), HPR-LP: An implementation of an HPR method for solving linear programming.
Applegate et al. (2021), Practical large-scale linear programming using primal-dual hybrid gradient.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.canonical.composite import CompositeProblem
from proxkit.core.result import State
from proxkit.core.types import Array
from proxkit.linalg.anderson import AndersonAccelerator
from proxkit.solvers.device_fista import compute_batch_length
from proxkit.solvers.splitting.fixed_point import Iterate, ProxSteps, SplittingOperator
from proxkit.solvers.splitting.monitor import ProgressMonitor
from proxkit.solvers.splitting.penalties import PenaltyBalancer
from proxkit.solvers.splitting.warm_start import load_warm_start, save_warm_start

_MIN_TEST_INTERVAL = 10  # Iterations between two tests of the restart criteria; half as many with an expensive T.
# The restart criteria: two decay factors of the squared fixed-point residual, and a fraction of all iterations.
_SUFFICIENT_DECAY, _NECESSARY_DECAY, _MAX_EPOCH_FRACTION = 0.04, 0.5, 0.25
_MAX_SEARCH_LENGTH = 400
_UNANCHORED_DAMPING = 0.95  # Of the relaxation, since a reflection converges only with an anchor.
_ANDERSON_HISTORY_LENGTH = 11
_MAX_ANDERSON_STALL = 100  # Iterations without a sufficient decay.
# The iterates circle if the displacement in an epoch of this length is below this fraction of the path's length.
_MIN_CIRCLING_LENGTH, _MAX_CIRCLING_FRACTION = 30, 0.3


class SplittingOptions(NamedTuple):
    rho: float | None = None  # The initial penalty parameter of every block; None derives it from the data.
    is_adaptive: bool = True
    relaxation: float = 2.0  # 2 is the reflection of T.
    is_restarted: bool = True  # False gives the Krasnosel'skii-Mann iteration with exactly this relaxation.


class RestartedIteration:
    """The mutable state of one solve."""

    def __init__(
        self, problem: CompositeProblem, operator: SplittingOperator, monitor: ProgressMonitor,
        options: SplittingOptions,
    ) -> None:  # fmt: skip
        self._problem, self._operator, self._monitor, self._options = problem, operator, monitor, options
        self._update = operator.update
        # With a gradient step of size 1 / L, T is only 2/3-averaged (Yan, 2018), which limits the relaxation to 3/2.
        max_relaxation = 1.5 if self._update.has_gradient else 2.0
        self._anchored_relaxation = min(options.relaxation, max_relaxation)
        self._relaxation = min(options.relaxation, _UNANCHORED_DAMPING * max_relaxation)
        is_accelerated = options.is_restarted and operator.is_expensive
        self._accelerator = AndersonAccelerator(_ANDERSON_HISTORY_LENGTH) if is_accelerated else None
        self._is_anchored = False
        self._search_length = 0  # The first iterations, in which `rho` is far from its scale, so epochs stay short.
        self._epoch_length = self._last_decay = 0  # Steps since the last restart; the last k of a sufficient decay.
        self._first_residual: Array = math.inf  # Squared fixed-point residuals of the current epoch.
        self._last_residual = math.inf

    def generate_iterates(self) -> Iterator[State]:
        """Between two optimality tests the last state repeats, unless the problem records its iterates."""
        problem, operator, monitor = self._problem, self._operator, self._monitor
        yield (state := monitor.state)
        self._balancer = PenaltyBalancer(problem, operator, self._options.rho)
        self._iterate = self._anchor = load_warm_start(problem, operator, self._balancer)
        next_test = self._schedule_test(0)
        for k in itertools.count(1):
            steps, image, is_tested = operator.take_prox_steps(self._iterate), None, k == next_test
            if monitor.is_check_due(k, is_tested):
                state = monitor.check_iterate(k, steps, image := self._compute_image(steps))
                save_warm_start(problem, operator, image)
            elif problem.records_iterates:
                state = monitor.describe_iterate(steps)
            yield state
            self._epoch_length += 1
            next_test = self._schedule_test(k) if is_tested else next_test
            if self._options.is_restarted and self._update.is_step_too_large:
                self._update.is_step_too_large = False
                self._restart(self._anchor, operator.rhos, has_new_curvature=True)  # Long steps may have diverged.
                continue
            if self._options.is_restarted and (is_tested or self._epoch_length == 1):
                image = image or self._compute_image(steps)
                if self._should_restart(image, k, is_tested):
                    self._end_epoch(image, k)
                    continue
            self._iterate = self._extrapolate(steps) if self._accelerator else self._take_relaxed_step(steps)

    def _schedule_test(self, k: int) -> int:
        if k and self._problem.backend.is_asynchronous and not self._problem.records_iterates:
            return k + compute_batch_length(k // 3)
        return k + (_MIN_TEST_INTERVAL // 2 if self._accelerator else max(_MIN_TEST_INTERVAL, k // 20))

    def _compute_image(self, steps: ProxSteps) -> Iterate:
        return self._operator.combine_iterates(steps, self._iterate, self._iterate, (1.0, 0.0, 0.0))

    def _take_relaxed_step(self, steps: ProxSteps) -> Iterate:
        if self._is_anchored:
            anchor, weight, relaxation = self._anchor, 1 / (self._epoch_length + 1), self._anchored_relaxation
        else:
            anchor, weight, relaxation = self._iterate, 0.0, self._relaxation
        weights = (1 - weight) * relaxation, (1 - weight) * (1 - relaxation), weight
        return self._operator.combine_iterates(steps, self._iterate, anchor, weights)

    def _extrapolate(self, steps: ProxSteps) -> Iterate:
        """Take a step of Anderson acceleration, in the norm of the fixed-point residual."""
        assert self._accelerator is not None
        relaxed, scales = self._take_relaxed_step(steps), self._operator.metric_scales
        point, target = (np.concatenate([w.z, *w.duals]) * scales for w in (self._iterate, relaxed))
        point = self._accelerator.extrapolate_iterate(point, target - point) / scales
        ends = itertools.accumulate(map(len, (relaxed.z, *relaxed.duals)), initial=0)
        z, *duals = (point[start:stop] for start, stop in itertools.pairwise(ends))
        return Iterate(z, duals, relaxed.x)

    def _should_restart(self, image: Iterate, k: int, is_tested: bool) -> bool:
        """The first step of an epoch only records its residual, which stays on the device until the next test."""
        residual = self._operator.measure_squared_distance(image, self._iterate)
        if self._epoch_length == 1:
            self._first_residual, self._last_residual = residual, math.inf
        if not is_tested:
            return False
        residual, self._first_residual = float(residual), float(self._first_residual)
        has_stagnated = self._last_residual < residual <= _NECESSARY_DECAY * self._first_residual
        self._last_residual = residual
        if residual <= _SUFFICIENT_DECAY * self._first_residual:
            self._last_decay = k
            return True
        return has_stagnated or self._epoch_length >= _MAX_EPOCH_FRACTION * (k - self._search_length)

    def _select_scheme(self, image: Iterate, k: int) -> None:
        if self._accelerator:
            self._accelerator = None if k - self._last_decay > _MAX_ANDERSON_STALL else self._accelerator
        elif not self._is_anchored and self._epoch_length >= _MIN_CIRCLING_LENGTH:
            displacement = float(self._operator.measure_squared_distance(image, self._anchor)) ** 0.5
            path_length = self._epoch_length * self._relaxation * self._last_residual**0.5
            self._is_anchored = displacement < _MAX_CIRCLING_FRACTION * path_length

    def _end_epoch(self, image: Iterate, k: int) -> None:
        """Restart at ``image``, with new penalties."""
        operator, anchor, rhos = self._operator, self._anchor, self._operator.rhos
        dx = operator.space.restore(image.x - anchor.x)
        dual_changes = operator.restore_duals([y - old for y, old in zip(image.duals, anchor.duals, strict=True)])
        self._select_scheme(image, k)
        if self._options.is_adaptive:
            rhos = self._balancer.balance_rhos(dx, dual_changes, has_history=self._accelerator is not None)
        has_jumped = any(not 0.25 < new / old < 4 for new, old in zip(rhos, operator.rhos, strict=True))
        if has_jumped and k <= min(self._search_length + 4 * _MIN_TEST_INTERVAL, _MAX_SEARCH_LENGTH):
            self._search_length = self._last_decay = k
        self._restart(image, rhos)
        save_warm_start(self._problem, operator, image)

    def _restart(self, anchor: Iterate, rhos: list[float], has_new_curvature: bool = False) -> None:
        if has_new_curvature or rhos != self._operator.rhos:
            old_inverse = self._update.inverse_step_size
            self._operator.set_rhos(rhos)
            if self._update.has_gradient:  # z - x is a gradient step with the old step size.
                ratio = self._operator.space.flatten_weights(old_inverse / self._update.inverse_step_size)
                anchor = anchor._replace(z=anchor.x + (anchor.z - anchor.x) * ratio)
            if self._accelerator:
                self._accelerator.clear_history()
        self._iterate, self._anchor, self._epoch_length = anchor, anchor, 0
