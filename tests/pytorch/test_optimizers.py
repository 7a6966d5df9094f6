"""The proximal optimizers, against PyTorch's own and against CVXPY."""

import copy
import io

import cvxpy as cp
import numpy as np
import pytest
import torch

import proxkit as pk
from proxkit.torch import ProxAdam, ProxSGD
from proxkit.torch.metric_prox import find_metric_prox
from tests.functions.cases import CASES

CONFIGURATIONS = [
    (ProxSGD, {"lr": 0.1}),
    (ProxSGD, {"lr": 0.1, "momentum": 0.7, "dampening": 0.3, "weight_decay": 0.1}),
    (ProxSGD, {"lr": 0.05, "momentum": 0.7, "nesterov": True}),
    (ProxAdam, {"lr": 0.05, "betas": (0.7, 0.999)}),
    (ProxAdam, {"lr": 0.1, "betas": (0.7, 0.999), "amsgrad": True, "weight_decay": 0.1}),
]
rng = np.random.default_rng(0)
A = torch.tensor(rng.standard_normal((20, 6)) * [1, 2, 0.7, 1, 1.5, 1] / 20**0.5)
b = A @ torch.tensor([2.0, -1.0, 1.0, 0.0, 0.1, 0.0], dtype=torch.float64)


def run_steps(optimizer, step_count, scheduler=None):
    w = optimizer.param_groups[0]["params"][0]

    def compute_loss():
        optimizer.zero_grad()
        (loss := (A @ w - b).square().sum() / 2).backward()
        return loss

    for _ in range(step_count):
        assert optimizer.step(compute_loss) >= 0
        if scheduler:
            scheduler.step()
    return w.detach()


def make_parameter():
    return torch.zeros(6, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(("cls", "options"), CONFIGURATIONS)
def test_no_penalty_equals_pytorch(cls, options):
    results, hook_calls = [], []
    for optimizer_class in (torch.optim.SGD if cls is ProxSGD else torch.optim.Adam, cls):
        optimizer = optimizer_class([make_parameter()], **options)
        optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))
        results.append(run_steps(optimizer, 5, torch.optim.lr_scheduler.StepLR(optimizer, 2)))
    assert torch.equal(*results) and len(hook_calls) == 10


@pytest.mark.parametrize(
    ("cls", "options", "name"),
    [
        *((*configuration, "sparse-group") for configuration in CONFIGURATIONS),
        *((*CONFIGURATIONS[3], name) for name in ("l1", "simplex", "tv")),
    ],
)
def test_fixed_point_is_the_minimizer(cls, options, name):
    case, u = CASES[name], cp.Variable(6)
    loss = cp.sum_squares(A.numpy() @ u - b.numpy()) / 2 + options.get("weight_decay", 0) * cp.sum_squares(u) / 2
    cp.Problem(cp.Minimize(loss + case.formula(u)), case.constraints(u)).solve(cp.CLARABEL)
    w = run_steps(cls([make_parameter()], penalty=case.f, **options), 200)
    np.testing.assert_allclose(w, u.value, atol=2e-4)
    np.testing.assert_array_equal(w == 0, np.abs(u.value) < 1e-6)


@pytest.mark.parametrize(
    "name",
    [
        *("l2", "l21", "groups-labels", "groups-partial", "sparse-group", "group-ridge", "shifted-sum", "turnover"),
        *("l2-ball", "l1-ball", "simplex", "simplex-rows", "slab", "elastic-box"),
    ],
)
def test_metric_prox_is_exact(name):
    case = CASES[name]
    v, steps = 2 * torch.randn(case.shape).double(), 10 ** (3 * torch.rand(case.shape).double() - 2)
    u = cp.Variable(case.shape)
    distance = cp.sum(cp.multiply(0.5 / steps.numpy(), cp.square(u - v.numpy())))
    optimum = cp.Problem(cp.Minimize(case.formula(u) + distance), case.constraints(u)).solve(cp.CLARABEL)
    x = find_metric_prox(case.f.specialize_for(v))(v, steps)
    assert case.f(x) + ((x - v) ** 2 / steps).sum().item() / 2 == pytest.approx(optimum, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(("cls", "options"), [CONFIGURATIONS[1], CONFIGURATIONS[4]])
def test_checkpoint_resumes_exactly(cls, options):
    optimizer, buffer = cls([make_parameter()], penalty=pk.GroupL2(2, 0.3), **options), io.BytesIO()
    w = run_steps(optimizer, 3)
    torch.save(optimizer.state_dict(), buffer)
    state = torch.load(io.BytesIO(buffer.getvalue()))
    resumed, clone = cls([w.clone().requires_grad_()], penalty=pk.GroupL2(2, 0.3)), copy.deepcopy(optimizer)
    resumed.load_state_dict(state)
    expected = run_steps(optimizer, 3)
    assert torch.equal(run_steps(resumed, 3), expected) and torch.equal(run_steps(clone, 3), expected)
    with pytest.raises(ValueError, match="saved with penalty=GroupL2"):
        cls([make_parameter()]).load_state_dict(state)


@pytest.mark.parametrize("cls", [ProxSGD, ProxAdam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_group_has_its_own_penalty(cls, dtype):
    default, free, rows, frozen = (torch.ones(2, 3, dtype=dtype, requires_grad=True) for _ in range(4))
    optimizer = cls([{"params": [default, frozen]}, {"params": [free], "penalty": None}], 0.25, penalty=pk.Box(0, 0.5))
    optimizer.add_param_group({"params": [rows], "penalty": pk.L21(weight=100)})
    (default + free + rows).sum().backward()
    optimizer.step()
    assert [x.unique().item() for x in (default, free, rows, frozen)] == pytest.approx([0.5, 0.75, 0, 1], abs=1e-6)
    with pytest.raises(ValueError, match="penalty must be a proxkit function"):
        optimizer.add_param_group({"params": [make_parameter()], "penalty": 0.1})
