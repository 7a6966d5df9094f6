"""The family of a ``loss`` parameter, found among the modules of this package."""

import importlib
from typing import Any

import numpy as np

from proxkit.catalog.base_classes import SeparableFunction
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor
from proxkit.losses import base, list_loss_names
from proxkit.losses.smooth_loss import ScalarFamily, SmoothLoss


class GenericFamily(base.Family):
    """Any function of the residuals ``y - prediction``, or of the one-versus-rest margins. No engine supports it."""

    def __init__(self, loss: Function) -> None:
        self.loss = loss
        while hasattr(loss, "inner"):
            loss = loss.inner
        self.link = "margin" if getattr(loss, "is_margin_loss", False) else "identity"

    def create_tasks(self, data: base.Targets, is_centered: bool) -> list[base.Task]:
        if self.is_classifier:
            return base.create_one_vs_rest_tasks(data)
        return [base.create_residual_task(data, is_centered)]

    def compute_errors(self, y: Array, predictions: Floats) -> Floats:
        """Unless the loss is a sum over the rows, each row gets the mean."""
        is_margin = self.is_classifier
        arguments = base.encode_signs(y, len(predictions)) * predictions if is_margin else y[:, None] - predictions
        if isinstance(self.loss, SeparableFunction):
            return self.loss.compute_elementwise_values(arguments).mean(axis=0)
        totals = [np.mean([self.loss(output) for output in outputs]) for outputs in arguments.transpose(2, 0, 1)]
        return np.broadcast_to(np.divide(totals, len(y)), predictions.shape[1:])

    def create_function(self, task: base.Task) -> tuple[Function, Array, Array]:
        return (self.loss, task.target, 0.0) if self.is_classifier else (self.loss, -1.0, -task.target)


def load_family(name: str) -> base.Family:
    """The family of one of `list_loss_names`."""
    loss = importlib.import_module(f"proxkit.losses.{name}").LOSS
    if not isinstance(loss, SmoothLoss | base.Family):
        raise TypeError(f"LOSS in losses/{name}.py must be an instance of SmoothLoss or Family, got {loss!r}")
    return ScalarFamily(loss) if isinstance(loss, SmoothLoss) else loss


def find_family(loss: Any) -> tuple[base.Family, float] | None:
    """A name, a class of the catalog, a family or a function without data, as a family and its multiplier."""
    if isinstance(loss, str):
        return (load_family(loss), 1.0) if loss in list_loss_names() else None
    if isinstance(loss, base.Family):
        return loss, 1.0
    families = map(load_family, reversed(list_loss_names()))  # The class `Tweedie` means "tweedie", not "gamma".
    if isinstance(loss, type):
        return next(((family, 1.0) for family in families if loss in family.function_classes), None)
    if not isinstance(loss, Function) or loss.domain.shape is not None:
        return None
    factor, function = split_scale_factor(loss)
    matches = filter(None, (family.match_function(function, factor) for family in families))
    if isinstance(function, SmoothLoss):
        return next(matches, (ScalarFamily(function), factor)) if factor > 0 else None
    if function.terms[0] is not function:  # A sum, or a user's subclass that may override its parent's formula.
        return GenericFamily(loss), 1.0
    return next(matches, (GenericFamily(loss), 1.0))
