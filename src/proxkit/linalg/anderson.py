"""Anderson acceleration (type II) of a fixed-point iteration.

See Walker and Ni (2011), "Anderson acceleration for fixed-point iterations".
"""

import numpy as np

from proxkit.core.types import Floats

_REGULARIZATION = 1e-13  # Of the Gram matrix of the normalized differences.
_MAX_EXTRAPOLATION = 1e4  # Relative to the step.


class AndersonAccelerator:
    """Extrapolate a firmly nonexpansive iteration ``x -> x + step`` from its last ``history_length`` iterates."""

    def __init__(self, history_length: int) -> None:
        self._capacity = history_length - 1
        self._gram = np.empty((self._capacity, self._capacity))
        self._step_changes = self._image_changes = np.empty((0, 0))  # Ring buffers of normalized differences.
        self.clear_history()

    def clear_history(self) -> None:
        self._previous: tuple[Floats, Floats, float] | None = None  # The last `x + step`, `step` and its norm.
        self._count = 0

    def extrapolate_iterate(self, x: Floats, step: Floats) -> Floats:
        """Return the next iterate. If the last extrapolation doubled the step, return the plain iterate it replaced."""
        image, step_norm, previous = x + step, float(np.linalg.norm(step)), self._previous
        if previous is not None and self._count and not step_norm <= 2 * previous[2]:
            self.clear_history()
            return previous[0]
        self._previous = image, step, step_norm
        if previous is None:
            return image
        count = self._append_changes(np.ravel(image - previous[0]), np.ravel(step - previous[1]))
        weights = np.linalg.solve(self._gram[:count, :count], self._step_changes[:count] @ step.ravel())
        if not np.linalg.norm(correction := weights @ self._image_changes[:count]) <= _MAX_EXTRAPOLATION * step_norm:
            return image  # The iterates drift without a fixed point nearby.
        return image - correction.reshape(x.shape)

    def _append_changes(self, image_change: Floats, step_change: Floats) -> int:
        """Overwrite the oldest pair of differences, update the Gram matrix, and return the number of pairs."""
        if self._step_changes.shape[1] != step_change.size:
            self._step_changes, self._image_changes = np.empty((2, self._capacity, step_change.size))
        index, count = self._count % self._capacity, min(self._count + 1, self._capacity)
        factor = 1 / (np.linalg.norm(step_change) or np.inf)
        np.multiply(step_change, factor, out=self._step_changes[index])
        np.multiply(image_change, factor, out=self._image_changes[index])
        self._gram[index, :count] = self._gram[:count, index] = self._step_changes[:count] @ self._step_changes[index]
        self._gram[index, index] = 1 + _REGULARIZATION
        self._count += 1
        return count
