"""PyTorch's SGD and Adam, each followed by a prox in the metric of its own update.

References
----------
Yun, Lozano and Yang (2021), Adaptive proximal gradient methods for structured neural networks.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from proxkit.functions.base import Function
from proxkit.torch.metric_prox import approximate_metric_prox, compute_euclidean_prox, find_metric_prox


class _BoundPenalty:
    """A penalty, specialized once for the shape and the device of a parameter."""

    def __init__(self, penalty: Function, parameter: Tensor) -> None:
        if parameter.is_complex() or penalty.domain.has_complex_data:
            raise ValueError(f"penalty={penalty!r} needs real parameters and real data")
        self.penalty, self.device = penalty, parameter.device
        example = parameter.new_zeros(parameter.shape, dtype=torch.float32)
        specialized, _ = penalty.validate_input("a parameter with a penalty", example)
        self.euclidean_prox = functools.partial(compute_euclidean_prox, penalty, specialized)
        self.metric_prox = find_metric_prox(specialized)


class _ProximalOptimizer(torch.optim.Optimizer):
    """Adds the option ``penalty`` to the optimizer that follows it in the method resolution order."""

    def __init__(self, params: Any, *arguments: Any, penalty: Function | None = None, **options: Any) -> None:
        if options.get("differentiable"):
            raise ValueError("differentiable=True is not supported: write the update with proxkit.torch.prox")
        self._initial_penalty = penalty  # The base class adds the first groups before `defaults` can be extended.
        super().__init__(params, *arguments, **options)
        self.defaults["penalty"] = penalty
        del self._initial_penalty

    @functools.cached_property
    def _bound_penalties(self) -> dict[Tensor, _BoundPenalty]:
        return {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            default = self.defaults.get("penalty", vars(self).get("_initial_penalty"))
            if not isinstance(penalty := param_group.setdefault("penalty", default), Function | None):
                raise ValueError(f"penalty must be a proxkit function or None, got {penalty!r}")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with each penalty as its ``repr``, so that ``torch.load`` need not unpickle a class."""
        state = super().state_dict()
        for group in state["param_groups"]:
            group["penalty"] = None if group["penalty"] is None else repr(group["penalty"])
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state and the options, and keep the penalties of this optimizer."""
        penalties = [group["penalty"] for group in self.param_groups]
        for penalty, saved in zip(penalties, state_dict["param_groups"], strict=False):
            if penalty is None and saved.get("penalty") is not None:
                raise ValueError(f"the state was saved with penalty={saved['penalty']}: pass it to this optimizer too")
        super().load_state_dict(state_dict)
        for group, penalty in zip(self.param_groups, penalties, strict=True):
            group["penalty"] = penalty

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return the result of ``closure``, if one is given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            updates = [
                (group, parameter, self._bind_penalty(group["penalty"], parameter))
                for group in self.param_groups
                for parameter in (group["params"] if group["penalty"] is not None else ())
                if parameter.grad is not None and parameter.numel()
            ]
            starts: list[Any] = [
                None if penalty.metric_prox else parameter.clone() for _, parameter, penalty in updates
            ]
            base_step: Any = super().step.__func__
            # PyTorch wraps the `step` of each instantiated class to run the hooks, which must run only once.
            (base_step.__wrapped__ if getattr(base_step, "hooked", False) else base_step)(self)
            if getattr(self, "found_inf", None):  # A GradScaler made a fused optimizer skip the update.
                return loss
            for (group, parameter, penalty), start in zip(updates, starts, strict=True):
                v = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
                steps = self._compute_prox_steps(group, self.state[parameter], v)
                if not group["lr"]:
                    continue
                if isinstance(steps, float):
                    parameter.copy_(penalty.euclidean_prox(v, steps))
                elif penalty.metric_prox:
                    parameter.copy_(penalty.metric_prox(v, steps))
                else:
                    parameter.copy_(approximate_metric_prox(penalty.euclidean_prox, v, steps, start.to(v.dtype)))
        return loss

    def _bind_penalty(self, penalty: Function, parameter: Tensor) -> _BoundPenalty:
        bound = self._bound_penalties.get(parameter)
        if bound is None or bound.penalty is not penalty or bound.device != parameter.device:
            bound = self._bound_penalties[parameter] = _BoundPenalty(penalty, parameter)
        return bound

    def _compute_prox_steps(self, group: dict[str, Any], state: dict[str, Any], v: Tensor) -> Any:
        """Return the factor, a float or one per entry, by which the last update multiplied a constant gradient."""
        raise NotImplementedError


class ProxSGD(_ProximalOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` followed by the prox of a penalty, which minimizes the loss plus the penalty of each parameter.

    With momentum, the step of the prox grows like that of the gradient, to ``lr / (1 - momentum)``, so that the
    momentum does not change the minimizer.

    Parameters
    ----------
    params : iterable
        The parameters, or dictionaries that define parameter groups. A group may have its own ``"penalty"``.
    *arguments
        The positional arguments of `torch.optim.SGD`, from ``lr`` on.
    penalty : Function, default=None
        A penalty or a constraint, which applies to each parameter tensor separately. Leave it out of the loss.
    **options
        The keyword arguments of `torch.optim.SGD`, such as ``lr``, ``momentum`` and ``weight_decay``.

    Examples
    --------
    >>> import torch
    >>> from proxkit import L1
    >>> w = torch.tensor([3.0, 0.5], requires_grad=True)
    >>> w.grad = torch.zeros(2)
    >>> ProxSGD([w], lr=0.5, penalty=L1(2.0)).step()
    >>> w.detach()
    tensor([2., 0.])
    """

    def _compute_prox_steps(self, group: dict[str, Any], state: dict[str, Any], v: Tensor) -> float:
        if not (momentum := group["momentum"]):
            return float(group["lr"])
        # The sum of the weights of the gradients in the momentum buffer.
        total = momentum * state["momentum_sum"] + 1 - group["dampening"] if "momentum_sum" in state else 1.0
        state["momentum_sum"] = total
        return float(group["lr"] * (1 + momentum * total if group["nesterov"] else total))


class ProxAdam(_ProximalOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` followed by the prox of a penalty in Adam's diagonal metric.

    Its fixed points are therefore the stationary points of the loss plus the penalty of each parameter.

    Parameters
    ----------
    params : iterable
        The parameters, or dictionaries that define parameter groups. A group may have its own ``"penalty"``.
    *arguments
        The positional arguments of `torch.optim.Adam`, from ``lr`` on.
    penalty : Function, default=None
        A penalty or a constraint, which applies to each parameter tensor separately. Leave it out of the loss.
    **options
        The keyword arguments of `torch.optim.Adam`, such as ``lr``, ``betas``, ``weight_decay`` and ``amsgrad``.

    Examples
    --------
    >>> import torch
    >>> from proxkit import L1
    >>> w = torch.tensor([3.0, 0.5], requires_grad=True)
    >>> w.grad = torch.tensor([1.0, -1.0])
    >>> ProxAdam([w], lr=0.5, penalty=L1(3.0)).step()
    >>> w.detach()
    tensor([1., 0.])
    """

    def _compute_prox_steps(self, group: dict[str, Any], state: dict[str, Any], v: Tensor) -> Tensor:
        squares = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"].to(v.dtype)
        bias_correction = 1 - float(group["betas"][1]) ** float(state["step"])
        return float(group["lr"]) / ((squares / bias_correction).sqrt() + group["eps"])
