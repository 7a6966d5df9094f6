"""The lasso layer, against scikit-learn and finite differences."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LassoLars
from torch.autograd import gradcheck

from proxkit.torch import lasso, lasso_layer


def make_inputs(X_shape, y_shape, alpha_shape=(), dtype=torch.float64):
    tensors = torch.randn(X_shape), torch.randn(y_shape), 0.05 + 0.1 * torch.rand(alpha_shape)
    return tuple(tensor.to(dtype).requires_grad_() for tensor in tensors)


def solve_reference(X, y, alpha):
    return LassoLars(alpha, fit_intercept=False).fit(X.detach().numpy(), y.detach().numpy()).coef_


@pytest.mark.parametrize(
    "shapes",
    [
        [(8, 4), (8,), ()],
        [(4, 7), (4,), ()],
        [(6, 3), (2, 6), (2,)],
        [(6, 3), (6,), (3,)],
        [(2, 6, 3), (6,), ()],
        [(1, 6, 3), (2, 6), (1,)],
        [(2, 1, 5, 3), (3, 5), (2, 1)],
    ],
)
def test_gradcheck_and_broadcasting(shapes):
    X, y, alpha = inputs = make_inputs(*shapes)
    assert gradcheck(lasso, inputs)
    w = lasso(*inputs)
    batch_shape = w.shape[:-1]
    X, y, alpha = X.expand(*batch_shape, -1, -1), y.expand(*batch_shape, -1), alpha.expand(batch_shape)
    for i in np.ndindex(batch_shape):
        np.testing.assert_allclose(w[i].detach(), solve_reference(X[i], y[i], alpha[i].item()), atol=1e-9)


@pytest.mark.parametrize("name", ["_CHUNK_ENTRIES", "_MAX_GRAM_COLUMNS", "_MIN_SELECTION_COLUMNS"])
@pytest.mark.parametrize("X_shape", [(9, 5), (3, 9, 5)])
def test_large_problem_code_paths_agree(name, X_shape, monkeypatch):
    inputs = make_inputs(X_shape, (3, 9), (3,))
    expected = torch.autograd.grad(lasso(*inputs).square().sum(), inputs)
    monkeypatch.setattr(lasso_layer, name, 1)
    torch.testing.assert_close(torch.autograd.grad(lasso(*inputs).square().sum(), inputs), expected)


@pytest.mark.parametrize("alpha", [0.0, 1e-7, 0.05, 100.0])
@pytest.mark.parametrize("n", [1, 4, 20])
def test_degenerate_designs_have_finite_gradients(alpha, n):
    X, y, _ = make_inputs((n, 5), (n,))
    alpha = torch.tensor(alpha, requires_grad=True)
    design = torch.cat([X, X, -X[:, :1], torch.zeros(n, 1)], dim=1)
    w = lasso(design, y, alpha)
    assert all(g.isfinite().all() for g in torch.autograd.grad(w.square().sum(), (X, y, alpha), retain_graph=True))
    # The predictions are unique, and duplicate columns do not change them.
    actual, expected = (torch.autograd.grad(z.sum(), y) for z in (design @ w, X @ lasso(X, y, alpha)))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_units_scale_the_solution(scale):
    X, y, alpha = make_inputs((10, 15), (10,))
    torch.testing.assert_close(scale * lasso(scale * X, y, scale * alpha), lasso(X, y, alpha))
    torch.testing.assert_close(lasso(X, scale * y, scale * alpha) / scale, lasso(X, y, alpha))


def test_float32_and_constant_arguments():
    X, y, alpha = make_inputs((10, 4), (10,), dtype=torch.float32)
    w = lasso(X, y, alpha)
    assert {tensor.dtype for tensor in (w, *torch.autograd.grad(w.sum(), (X, y, alpha)))} == {torch.float32}
    assert torch.equal(lasso(X.detach().numpy(), y, alpha.item()), w)
    empty = lasso(X, torch.ones(0, 10), alpha)
    assert empty.shape == (0, 4) and not torch.autograd.grad(empty.sum(), X)[0].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3, 2), torch.ones(4), 1.0), "must have shapes"),
        ((torch.ones(3, 2), torch.ones(2, 3), torch.ones(3)), "must broadcast"),
        ((torch.ones(3, 2), torch.ones(3), -1.0), "alpha must not be negative"),
        ((torch.full((3, 2), np.inf), torch.ones(3), 1.0), "X contains NaN"),
        ((torch.ones(3, 2), torch.ones(3, device="meta"), 1.0), "one device"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        lasso(*arguments)
