"""Outside `proxkit.torch`, a tensor that requires a gradient raises; `Smooth` uses autograd; PyTorch stays optional."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator

import proxkit as pk
from docs.generate import SAMPLE_ARGUMENTS, get_public_objects, is_catalog_function

rng = np.random.default_rng(0)
X, y, x = rng.standard_normal((20, 3)), np.arange(20.0) % 2, np.ones(3)
EXPORTS = get_public_objects()
ESTIMATOR_ARGUMENTS = {"PathCV": (pk.Lasso(),), "GroupLasso": (1,), "SparseGLM": ("squared", pk.L1())}
ESTIMATORS = [name for name, cls in EXPORTS.items() if inspect.isclass(cls) and issubclass(cls, BaseEstimator)]


def track(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def expect_guard():
    return pytest.raises(ValueError, match=r"requires a gradient.*proxkit\.torch")


CALLS = {
    "value": lambda: pk.L1()(track(x)),
    "prox": lambda: pk.L1().prox(track(x)),
    "prox-step": lambda: pk.L1().prox(x, track(1.0)),
    "grad": lambda: pk.SquaredL2().grad(track(x)),
    "subdifferential": lambda: pk.L1().subdifferential(track(x)),
    "factor": lambda: track(2.0) * pk.L1(),
    "constant": lambda: pk.L1() + track(2.0),
    "level": lambda: pk.L1() <= track(2.0),
    "shift": lambda: pk.L1().shift(track(x)),
    "list": lambda: pk.L1([track(1.0), track(2.0)]),
    "compose-A": lambda: pk.L1().compose(track(X)),
    "compose-b": lambda: pk.L1().compose(X, track(y)),
    "compose-sparse": lambda: pk.L1().compose(track(X).to_sparse()),
    "check": lambda: pk.check(pk.L1(), track(x)),
    "operator": lambda: pk.Difference(3) @ track(x),
    "operator-left": lambda: track([1.0, 2.0]) @ pk.Difference(3),
    "operator-factor": lambda: pk.Difference(3) * track(2.0),
    "convolution": lambda: pk.Convolution(track(x), 5),
    "stack": lambda: pk.Stack([track(X), X]),
    "block": lambda: pk.Block([[track(X), X]]),
    "minimize": lambda: pk.minimize(pk.L1(), x0=track(x)),
    "explain": lambda: pk.explain(pk.L1(), x0=track(x)),
    "compare": lambda: pk.compare(pk.L1(), ["fista"], x0=track(x)),
    "fit_path": lambda: pk.fit_path(pk.Lasso(), track(X), y),
    "alpha": lambda: pk.Lasso(track(0.1)).fit(X, y),
    "sample_weight": lambda: pk.Lasso().fit(X, y, sample_weight=track(y)),
    "predict": lambda: pk.Lasso().fit(X, y).predict(track(X)),
    "score": lambda: pk.Lasso().fit(X, y).score(X, track(y)),
    "partial_fit": lambda: pk.OnlineRegressor().partial_fit(track(X), y),
    "denoise_tv": lambda: pk.denoise_tv(track(X), 1.0),
    "denoise_tv-weight": lambda: pk.denoise_tv(y, track(1.0)),
    "inpaint": lambda: pk.inpaint(track(X), X > 1, 1.0),
    "deblur": lambda: pk.deblur(track(X), np.ones((2, 2)), 1.0),
    "deblur-psf": lambda: pk.deblur(X, track(np.ones((2, 2))), 1.0),
    "trend_filter": lambda: pk.trend_filter(track(y), 1.0),
    "trend_filter-weight": lambda: pk.trend_filter(y, track(1.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_rejects_tracked_tensor(name):
    with expect_guard():
        CALLS[name]()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_rejects_tracked_tensors(name):
    estimator = EXPORTS[name](*ESTIMATOR_ARGUMENTS.get(name, ()))
    target = np.column_stack([1 + y, y]) if name.startswith(("MultiTask", "Cox")) else y
    with expect_guard():
        estimator.fit(track(X), target)
    if inspect.signature(estimator.fit).parameters["y"].default is not None:
        with expect_guard():
            estimator.fit(X, track(target))


@pytest.mark.parametrize("name", [name for name, cls in EXPORTS.items() if is_catalog_function(cls)])
def test_function_rejects_tracked_parameters(name):
    parameters = inspect.signature(EXPORTS[name]).parameters.values()
    arguments = {p.name: SAMPLE_ARGUMENTS.get(p.name, 0.5) if p.default is p.empty else p.default for p in parameters}
    for key, value in arguments.items():
        if isinstance(value, float | np.ndarray) or key in ("b", "q", "lower", "upper"):
            with expect_guard():
                EXPORTS[name](**arguments | {key: track(1.0 if value is None else value)})


def test_no_grad_mode_accepts_tracked_tensors():
    with torch.no_grad():
        assert pk.L1(track(0.25)).prox(track(x)).tolist() == [0.75] * 3
        np.testing.assert_allclose(pk.Lasso(0.01).fit(track(X), track(y)).coef_, pk.Lasso(0.01).fit(X, y).coef_)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_smooth_takes_its_gradient_from_autograd(mode):
    matrix, target = track(X), torch.tensor(y)
    f = pk.Smooth(lambda w: (matrix @ w - target).square().sum() / 2)
    with mode():
        result = pk.minimize(f + pk.L1(), x0=torch.zeros(3, dtype=torch.float64), tol=1e-9)
    np.testing.assert_allclose(result.x, pk.Lasso(1 / 20, fit_intercept=False, tol=1e-12).fit(X, y).coef_, atol=1e-6)
    assert result.success and matrix.grad is None and not result.x.requires_grad


def test_smooth_without_a_gradient_raises():
    with pytest.raises(ValueError, match="needs grad unless the variable is a PyTorch tensor"):
        pk.minimize(pk.Smooth(np.sum), x0=x)
    with pytest.raises(ValueError, match="no path from x"):
        pk.Smooth(lambda w: w.detach().sum()).grad(torch.ones(3))


def test_package_works_without_pytorch():
    script = """
import sys
class Blocker:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Blocker())
from proxkit import *
L1().prox([1.0])
try:
    import proxkit.torch
except ImportError as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert 'pip install "proxkit[torch]"' in output
