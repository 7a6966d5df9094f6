"""Smooth losses with separable or group penalties, on a matrix that stays on its device."""

from collections.abc import Iterator

import numpy as np

from proxkit.core.types import Floats
from proxkit.design.base import CapacityError
from proxkit.engines.batch import PathBatch
from proxkit.engines.partitioned.device_path import DevicePathSolver
from proxkit.glm.problems.smooth import SmoothProblem
from proxkit.losses.array_losses import create_array_loss
from proxkit.losses.base import Task


class DeviceProblem(SmoothProblem):
    """Where the working set outgrows its Gram matrix, first-order iterations on the device continue the path."""

    _solve_engine_path = staticmethod(DevicePathSolver(create_array_loss).solve_path)

    def _solve_task(self, task: Task, alphas: Floats, start: Floats | None) -> Iterator[PathBatch]:
        try:
            for batch in super()._solve_task(task, alphas, start):
                if count := batch.finalized_count:
                    alphas, start = alphas[count:], np.zeros(task.output_count * self.data.X.shape[1])
                    start[batch.columns] = batch.coefs[count - 1]
                yield batch
        except CapacityError:
            if self.settings.concavity.name == "adaptive":  # The first-order solver has no adaptive weights.
                raise
            from proxkit.glm.problems.generic import GenericProblem

            yield from GenericProblem(self.data, self.settings, self.design)._solve_task(task, alphas, start)
