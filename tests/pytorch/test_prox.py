"""The differentiable prox and denoiser, against finite differences and CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import proxkit as pk
from proxkit.torch import denoise_tv, prox
from tests.functions.cases import CASES, CATALOG, compute_isotropic_tv

UNSUPPORTED = ["multinomial", "max", "own-smooth", "own-prox"]
DIFFERENTIABLE = [name for name in CASES if name not in UNSUPPORTED]


def make_leaf(values):
    return torch.as_tensor(values, dtype=torch.float64).clone().requires_grad_()


def sample_leaf(*shape, scale=1.0):
    return make_leaf(scale * torch.randn(shape, dtype=torch.float64))


def check_gradients(function, *inputs):
    """Compare one random directional derivative per input, which takes three calls instead of two per entry."""
    output = function(*inputs)
    cotangent = torch.randn_like(output)
    for index, gradient in enumerate(torch.autograd.grad(output, inputs, cotangent)):
        direction = torch.randn_like(gradient)
        with torch.no_grad():
            upper, lower = (
                function(*(x + h * direction if k == index else x for k, x in enumerate(inputs))) for h in (1e-6, -1e-6)
            )
        expected = ((upper - lower) * cotangent).sum().item() / 2e-6
        assert (gradient * direction).sum().item() == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_prox_and_its_gradients(name):
    f, shape = CASES[name].f, CASES[name].shape
    scales = torch.tensor([0.1, 1.0, 3.0]).reshape(-1, *[1] * len(shape))
    v, step = sample_leaf(3, *shape, scale=scales), make_leaf([0.15, 0.7, 1.3])
    check_gradients(lambda v, step: prox(f, v, step, batch_dims=1), v, step)
    sample = v[1].detach()
    np.testing.assert_allclose(prox(f, sample, 0.7), f.prox(sample.numpy(), 0.7, tol=1e-12), atol=1e-5)


@pytest.mark.parametrize("name", ["l1-weights", "huber", "l2", "simplex", "nuclear", "sorted-l1", "tv", "psd"])
def test_conjugates_and_envelopes(name):
    f, v, step = CATALOG[name].f, sample_leaf(*CATALOG[name].shape, scale=2), make_leaf(0.8)
    assert gradcheck(lambda v, step: prox(f.conjugate(), v, step), (v, step), fast_mode=True)
    assert gradcheck(lambda v, step: prox(f.smoothed(0.3), v, step), (v, step), fast_mode=True)


@pytest.mark.parametrize(
    ("f", "v"),
    [
        (pk.Nuclear(), np.diag([2.0, 2.0, 0.0])),
        (pk.Nuclear(), 2 * np.eye(4, 2)),
        (pk.Nuclear(), np.zeros((2, 3))),
        (pk.SpectralNorm(), np.diag([2.0, 2.0, 0.0, 0.0])[:3]),
        (pk.NuclearBall(), np.diag([2.0, 2.0, 0.1])),
        (pk.PSDCone(), np.diag([1.0, 1.0, -2.0, -2.0])),
        (pk.NegativeLogDet(), np.eye(3)),
        (pk.LargestEigenvalue(), np.eye(3)),
        (pk.LinfNorm(), [3.0, 1.0, 1.0, 0.0]),
        (pk.SortedL1([1.0, 0.5, 0.5, 0.0]), [4.0, 2.0, -2.0, 0.0]),
        (pk.SortedL1([1.0, 0.5, 0.2]), [2.0, -2.0, 0.0]),
        (pk.GroupL2([[0, 1]]), [0.0, 0.0, 0.0]),
        (pk.L1([0.0, 1.0]), [0.0, 0.0]),
        (pk.TotalVariation(weights=[0.0, 1.0]), [1.0, 1.0, 1.0]),
        (pk.TotalVariation(), np.ones((2, 3))),
        *[(pk.ExponentialCone(), v) for v in ([-1, 1, 2], [-1, -1, 1], [-1, -1, -1], [1, -1, -3], [1, 1, 1])],
    ],
)
def test_gradcheck_at_ties_and_zeros(f, v):
    assert gradcheck(lambda v, step: prox(f, v, step), (make_leaf(v), make_leaf(0.6)))


@pytest.mark.parametrize(
    "f",
    [
        pk.L0(0.5), pk.MCP(0.8, 2.0), pk.SCAD([0.0, 0.5, 1.0, 1.5]), pk.Cardinality(5), pk.Rank(2),
        2 * pk.MCP().shift(1.0) + pk.SquaredL2(0.1),
    ],
)  # fmt: skip
def test_nonconvex_prox_has_gradients(f):
    v, step = sample_leaf(3, 3, 4, scale=2), make_leaf([0.2, 0.9, 3.5])
    assert gradcheck(lambda v, step: prox(f, v, step, batch_dims=1), (v, step))


def test_nonconvex_sum_without_a_formula_is_refused():
    with pytest.raises(ValueError, match="needs a convex function"):
        prox(pk.MCP() + pk.TotalVariation(), sample_leaf(5))


def test_separable_function_takes_a_step_per_entry():
    v, step = sample_leaf(3, 4), make_leaf(torch.rand(3, 4))
    for f in (pk.L1() + pk.SquaredL2(), pk.SeparableSum([pk.Hinge(), pk.Huber()], [1, 2])):
        assert gradcheck(lambda v, step, f=f: prox(f, v, step), (v, step))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batch_equals_loop(dtype):
    v, step = torch.randn(2, 3, 5, dtype=dtype), torch.rand(2, 3, dtype=dtype)
    for f in (pk.L1(np.arange(5.0)), pk.L2Norm()):
        expected = torch.stack([prox(f, *pair) for pair in zip(v.flatten(0, 1), step.flatten(), strict=True)])
        for result in (prox(f, v, step), prox(f, v, step[..., None]), prox(f, v, step, batch_dims=2)):
            torch.testing.assert_close(result, expected.reshape(v.shape))
        assert prox(f, v[:0], 1.0, batch_dims=2).shape == (0, 3, 5)


def test_inputs_and_gradients_survive_in_place_changes():
    v = sample_leaf(4)
    original, copy = v.detach().clone(), v.clone()
    (expected,) = torch.autograd.grad(prox(pk.L2Ball(9.0), v).sum(), v)
    x = prox(pk.L2Ball(9.0), copy)
    x += 100
    assert torch.equal(copy, original)
    copy *= 100
    assert torch.equal(torch.autograd.grad(x.sum(), v)[0], expected)


def test_function_may_hold_tensors():
    A, b = torch.randn(3, 4, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    for f in (pk.L1().compose(A, b), pk.LeastSquares(A, b), pk.L1(A[0].abs()).shift(A[1]) + pk.L2Norm()):
        check_gradients(lambda v, step, f=f: prox(f, v, step), sample_leaf(4), make_leaf(0.5))


def test_scalar_variable():
    assert gradcheck(lambda v, step: prox(pk.L1(), v, step), (make_leaf(2.0), make_leaf(0.5)))


def test_second_derivative_raises():
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.hessian(lambda v: prox(pk.L2Norm(), v).sum(), torch.ones(2))


class DoubledL1(pk.L1):
    def compute_prox(self, v, step):
        return super().compute_prox(v, 2 * step)


@pytest.mark.parametrize(
    ("f", "shape"), [*((CASES[name].f, CASES[name].shape) for name in UNSUPPORTED), (2 * DoubledL1(), (3,))]
)
def test_unknown_jacobian_raises(f, shape):
    with pytest.raises(ValueError, match="cannot differentiate"):
        prox(f, sample_leaf(*shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prox(pk.L1(), torch.ones(2, 3), torch.ones(3)), "leading axes"),
        (lambda: prox(pk.L2Norm(), torch.ones(2, 3), torch.ones(2, 3)), "one number per sample"),
        (lambda: prox(pk.L1(), torch.ones(3), -1.0), "step must not be negative"),
        (lambda: prox(pk.Simplex(), torch.ones(3), 0.0), "step must be positive"),
        (lambda: prox(pk.L1(), torch.tensor([np.nan])), "v contains NaN"),
        (lambda: prox(pk.L1(), torch.ones(3) + 1j), "v must be a dense real"),
        (lambda: prox(pk.L1(np.ones(4)), torch.ones(3)), "v does not fit"),
        (lambda: prox(abs, torch.ones(3)), "f must be a proxkit function"),
        (lambda: denoise_tv(torch.ones(2, 2, 2, 2), 1.0), "batch_dims"),
        (lambda: denoise_tv(torch.ones(4), torch.ones(4)), "weight must be one number per sample"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("shape", "isotropic"), [((9,), True), ((3, 3), True), ((3, 3), False), ((2, 2, 2), True)])
def test_denoise_tv_passes_gradcheck(shape, isotropic):
    inputs = sample_leaf(2, *shape), make_leaf([0.2, 0.6])
    assert gradcheck(lambda y, weight: denoise_tv(y, weight, isotropic=isotropic), inputs, fast_mode=True)


def test_denoise_tv_matches_cvxpy():
    y, u = torch.randn(3, 4, dtype=torch.float64), cp.Variable((3, 4))
    cp.Problem(cp.Minimize(cp.sum_squares(u - y.numpy()) / 2 + 0.4 * compute_isotropic_tv(u))).solve(cp.CLARABEL)
    np.testing.assert_allclose(denoise_tv(y, 0.4), u.value, atol=1e-4)


@pytest.mark.parametrize("shape", [(6,), (3, 3)])
def test_denoise_tv_at_extreme_weights(shape):
    y, weight = sample_leaf(*shape), make_leaf(0.0)
    u = denoise_tv(y, weight)
    assert torch.equal(u, y)
    expected = ((denoise_tv(y, 1e-6) - y) * y).sum().item() / 1e-6
    assert torch.autograd.grad(u, weight, y.detach())[0].item() == pytest.approx(expected, rel=1e-4)
    u = denoise_tv(y, 1e12)
    torch.testing.assert_close(u, y.mean().expand(shape))
    torch.testing.assert_close(torch.autograd.grad(u.flatten()[0], y)[0], torch.full_like(y, 1 / y.numel()))


@pytest.mark.parametrize("isotropic", [True, False])
def test_first_order_image_has_nearly_exact_gradients(isotropic):
    clean = torch.zeros(16, 16, dtype=torch.float64)
    clean[4:11, 5:] = 1
    y, weight = make_leaf(clean + 0.2 * torch.randn(16, 16)), make_leaf(0.1)
    exact, inexact = (
        torch.autograd.grad((denoise_tv(y.to(dtype), weight, isotropic=isotropic) - clean).square().sum(), (y, weight))
        for dtype in (torch.float64, torch.float32)
    )
    for expected, actual in zip(exact, inexact, strict=True):
        assert (actual - expected).norm() <= 0.02 * expected.norm()
